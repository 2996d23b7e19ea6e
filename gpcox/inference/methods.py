"""From a fitted Gaussian to draws, by each method."""

from typing import Any

import jax
import numpy as np
from scipy.special import ndtri

from gpcox.inference import chains, devices
from gpcox.inference.gaussian import Gaussian
from gpcox.inference.problem import Draws, Report
from gpcox.inference.whitening import Point, Whitening


@devices.batched
def _place(shared: Any, position: Any) -> Point:
    problem, whitening = shared
    return whitening.place(problem, *position)


def mgvi(fit: Gaussian, draws: int, rng: np.random.Generator, report: Report, dtype: Any) -> Draws:
    """MGVI's own draws, each with its own hyperparameters. If they will not do, exact ones."""
    if not (fit.converged and fit.suffices()):
        return chains.sample(fit, draws, rng, report, False, dtype)
    whitening = Whitening.of(fit)
    shared = fit.put((fit.problem, whitening), fit.compiled)
    fields = jax.tree.map(
        lambda a: np.empty((draws, *np.shape(a)), dtype), (fit.mean, fit.problem.spectra(fit.t))
    )
    result = Point(np.empty((draws, len(fit.t))), *fields)
    # One value from each slice of the normal, so that few draws give the parameters' quantiles.
    slices = rng.permuted(np.tile(np.arange(draws), (len(fit.t), 1)), axis=1).T
    u = np.pad(ndtri((slices + rng.random(slices.shape)) / draws), [(0, 2 * fit.batch), (0, 0)])
    for first in range(0, draws, 2 * fit.batch):
        # A residual and its mirror image: two draws for one solve, and a mean without noise.
        pairs = min(fit.batch, devices.round_up((draws - first + 1) // 2))
        z = whitening.whiten(fit.residuals(rng, pairs))
        for side, sign in enumerate((1, -1)):
            with fit.precision():
                point = devices.get(_place(shared, (u[first + side :: 2][: len(z)], sign * z)))
            for whole, part in zip(jax.tree.leaves(result), jax.tree.leaves(point)):
                rows = whole[first + side : first + 2 * fit.batch : 2]
                rows[...] = part[: len(rows)]
        report(f"draw {min(first + 2 * fit.batch, draws)} of {draws}")
    return Draws(*result, facts={"rate_ess": draws / 2, "parameter_ess": draws})


def nuts(fit: Gaussian, draws: int, rng: np.random.Generator, report: Report, dtype: Any) -> Draws:
    return chains.sample(fit, draws, rng, report, True, dtype)


def mode(fit: Gaussian, draws: int, rng: np.random.Generator, report: Report, dtype: Any) -> Draws:
    """The most probable field, given the hyperparameters at their marginal mode."""
    fit.variance = np.zeros_like(fit.variance)
    fit.move(fit.mean)
    for _ in range(50):
        (newton,) = fit.solve([(-fit.local.gradient, 0.0, 0.0, (1e-12, 1e-4))])
        if -fit.local.gradient @ newton.x < 1e-8 * (1 + fit.informed):
            break
        fit.step_field(newton.x)
        report("finding the mode")
    else:
        fit.converged = False
    return Draws(fit.t[None], fit.mean[None], fit.problem.spectra(fit.t[None]))
