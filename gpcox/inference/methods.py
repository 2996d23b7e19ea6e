"""From a fitted Gaussian to draws, by each method."""

import math
from typing import Any

import jax
import numpy as np
from scipy.special import ndtri

from gpcox.backend import cores, devices
from gpcox.inference import population, settings
from gpcox.inference.gaussian import Gaussian, Solution
from gpcox.inference.problem import Draws, Report
from gpcox.inference.whitening import Point, Whitening


@devices.batched
def _place(shared: Any, position: Any) -> Point:
    problem, whitening = shared
    return whitening.place(problem, *position)


def errors(fit: Gaussian, residuals: Solution, rng: np.random.Generator) -> dict[str, float]:
    """Measure the Gaussian's error by exact log weights, which would be constant if it had none."""
    centre, whitening = fit.centre, Whitening.of(fit)
    x, eta = residuals.x.astype(float), residuals.eta.astype(float)
    z, u = whitening.whiten(x), rng.standard_normal((len(x), len(centre.t)))
    own = (np.vecdot(x, x) + eta**2 @ centre.weights - np.vecdot(z, z)) / 2

    def log_weights(position: Any) -> np.ndarray:
        return -whitening.evaluate(centre.problem, *position)[0]

    still, moved = (
        np.array(
            [cores.in_pieces(log_weights, (q, s * z), centre.problem.traits.width) for s in (1, -1)]
        )
        for q in (0 * u, u)
    )
    # Every informed latent adds noise to the change, by about its amplitude's.
    change, noise = (moved - still).mean(axis=0), 1 + fit.informed * (fit.marginal.reach**2).sum()
    return {
        "field_error": float((still + own).std(ddof=1) / math.sqrt(1 + fit.informed)),
        "parameter_error": math.sqrt((change**2).mean() / noise),
    }


def mgvi(fit: Gaussian, draws: int, rng: np.random.Generator, report: Report, dtype: Any) -> Draws:
    """MGVI's own draws, each with its own parameters. If they will not do, exact ones."""
    centre, arithmetic, batch = fit.centre, fit.solver.arithmetic, fit.solver.batch
    if not (fit.converged and fit.narrow):
        return population.sample(fit, draws, rng, report, dtype)
    residuals = fit.residuals(
        rng, settings.TEST_PAIRS[centre.problem.traits.width >= settings.LARGE]
    )
    facts = errors(fit, residuals, rng)
    limits = {"field_error": settings.FIELD_ERROR, "parameter_error": settings.PARAMETER_ERROR}
    if not all(facts[key] < limit for key, limit in limits.items()):
        return population.sample(fit, draws, rng, report, dtype)
    whitening, first, unsolved = Whitening.of(fit), 0, 0
    shared = arithmetic.put((centre.problem, whitening))
    fields = (centre.mean, centre.problem.spectra(centre.t))
    fields = jax.tree.map(lambda a: np.empty((draws, *np.shape(a)), dtype), fields)
    result = Point(np.empty((draws, len(centre.t))), *fields)
    # One value from each slice of the normal, so that few draws give the parameters' quantiles.
    slices = rng.permuted(np.tile(np.arange(draws), (len(centre.t), 1)), axis=1).T
    u = ndtri((slices + rng.random(slices.shape)) / draws)
    while first < draws:
        if first or arithmetic.compiled:
            residuals = fit.residuals(rng, min(batch, devices.round_up((draws - first + 1) // 2)))
        # A residual and its mirror image: two draws for one solve, and a mean without noise.
        z, rows = whitening.whiten(residuals.x), first + 2 * np.arange(len(residuals.x))
        for sign, own in ((1, rows), (-1, rows + 1)):
            with arithmetic.active():
                point = devices.get(_place(shared, (u[own % draws], sign * z)))
            for whole, part in zip(jax.tree.leaves(result), jax.tree.leaves(point)):
                whole[own[own < draws]] = part[: np.count_nonzero(own < draws)]
        first += 2 * len(z)
        unsolved += int((residuals.iterations >= settings.SOLVE_LIMIT).sum())
        report(f"draw {min(first, draws)} of {draws}")
    pairs = math.ceil(draws / 2)  # the solves are independent, and a mirror image adds no spread
    facts |= {"rate_ess": pairs, "parameter_ess": draws, "unsolved": unsolved}
    return Draws(*result, settings.BUNDLES if draws % (2 * settings.BUNDLES) == 0 else 1, {}, facts)


def mode(fit: Gaussian, draws: int, rng: np.random.Generator, report: Report, dtype: Any) -> Draws:
    """The most probable field, given the parameters at their marginal mode."""
    centre, found = fit.centre.moved(variance=np.zeros_like(fit.centre.variance)), False
    for _ in range(settings.MODE_STEPS):
        (newton,) = fit.solver.solve(centre, [(-centre.gradient, 0.0, 0.0, (1e-12, 1e-4))])
        before, centre = centre, centre.descended(newton.x)
        if found := before.energy - centre.energy < settings.MODE_TOLERANCE * (1 + fit.informed):
            break
        report("finding the mode")
    t = centre.t[None]
    mean = centre.mean if fit.held is None else fit.held.filled(centre.mean)
    return Draws(t, mean[None], centre.problem.spectra(t), facts={"settled": found})
