"""MGVI on the field given the parameters, with Newton steps on their marginal likelihood.

With `s = d log(amplitude) / dt`, the negative log marginal posterior of `t` has the gradient

    t + d energy / dt - sum over latents of s * (mean^2 + variance - 1).

Its curvature is the "average information" of restricted maximum likelihood.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gpcox.backend import devices
from gpcox.backend.arrays import Array
from gpcox.inference import gaussian, settings
from gpcox.inference.gaussian import Centre, Gaussian, Marginal, Solver
from gpcox.inference.problem import Problem, Report
from gpcox.inference.settings import DIFFERENCE


class Start(NamedTuple):
    t: np.ndarray
    mean: Any = 0.0
    radius: float = 1.0  # the furthest that one step moves a parameter


def approximate(
    problem: Problem,
    start: Start,
    rng: np.random.Generator,
    limit: int,
    report: Report = lambda text: None,
    interrupt: Callable[[Gaussian], bool] = lambda fit: False,
    precise: bool = False,
) -> Gaussian:
    """Fit in at most `limit` iterations, or until `interrupt` says so. A mode must be `precise`."""
    problem, traits, free = devices.cast(problem, float), problem.traits, len(start.t)
    mean, scale = start.mean + np.zeros(traits.size), gaussian.amplitude(problem, start.t)
    centre = Centre(problem, start.t, scale, mean, np.zeros(traits.bins), True).moved()
    if not np.isfinite(centre.energy):
        raise ValueError(
            "The expected counts overflow at the centre of the prior. The intercept is the log "
            "of a rate per unit of the data's coordinates: check its prior, or leave it out."
        )
    marginal = Marginal(np.eye(free), np.zeros((free, traits.size)), np.zeros(free), np.ones(free))
    fit = Gaussian(centre, Solver.at(centre, precise), marginal, 0.0)
    large = traits.width >= settings.LARGE
    count = settings.PROBES[large] * (settings.MODE_PROBES if precise and not large else 1)
    probes = [(np.sign(a), b) for a, b in (gaussian.noise(problem, rng) for _ in range(count))]
    guesses: list[Any] = [0.0] * (count + free + 1)
    walk, near, updates = Walk(np.zeros(free), np.zeros(free), 1.0, start.radius), False, 0
    slack, spent = settings.FIRST_SLACK, 0  # products with the metric, by the latest block
    for iteration in range(limit):
        if near and fit.centre.far:
            fit, spent = _arrived(fit, precise), 0
        elif fit.solver.staleness(fit.centre) > settings.STALE[near] and (
            traits.width < settings.LARGE or spent > fit.solver.preconditioner.price
        ):  # a large problem keeps its block until the solves have cost as much as a new one
            fit, spent = fit._replace(solver=Solver.at(fit.centre, precise)), 0
        centre, solver = fit.centre, fit.solver
        sharpness = np.sqrt(1 + centre.scale**2 * solver.preconditioner.gain)
        # Where eta is curved and the counts are large, a loose step's error takes many to undo.
        stiffness = 1 if traits.linear else max(centre.weights.max() / 10, 1)
        rows = [(-centre.gradient, 0.0, 0.0, (1e-5, settings.NEWTON_TOLERANCE / stiffness))]
        if near:  # until the mean is near, these would be wasted
            pulls = _Pulls.at(centre)
            tight = (settings.TRACE_TOLERANCE * slack * math.sqrt(1 + fit.informed), 0.0)
            lift = (0.0, np.sqrt(centre.weights) * centre.variance / 2)
            loose = (1e-8, settings.NEWTON_TOLERANCE)
            others = [(*p, tight) for p in probes] + [(*p, loose) for p in [*pulls.rows(), lift]]
            rows += [(a, b, x / sharpness, bound) for (a, b, bound), x in zip(others, guesses)]
        newton, *solved = solutions = list(solver.solve(centre, rows))
        spent += sum(int(solution.iterations) for solution in solutions)
        diagonal = solver.preconditioner.diagonal * solver.stretch(centre) ** 2
        informed = min(_determined(problem, diagonal), traits.bins)
        field_change = math.sqrt(max(-centre.gradient @ newton.x, 0) / (1 + informed))
        # A Newton step is as good as exact if it barely changes the log rate.
        seen = np.minimum(centre.weights, 1)
        bend, change = math.sqrt(seen @ newton.eta**2 / (seen.sum() + 1e-300)), math.inf
        fit = fit._replace(centre=centre.descended(newton.x), informed=informed)
        if near:
            guesses, updates = [solution.x * sharpness for solution in solved], updates + 1
            fit, gradient = _updated(fit, centre, pulls, diagonal, probes, solved)
            step = -fit.marginal.covariance @ gradient
            change = math.sqrt(abs(gradient @ step))
            tolerance = settings.MODE_CONVERGED if precise else settings.CONVERGED
            tolerance *= 1 if fit.narrow and not precise else max(1, updates / settings.PATIENCE)
            converged = max(2 * field_change, change) < tolerance and slack < 10
            slack = max(0.01 if precise else 1.0, min(slack / 4, 4 * change**2))
            walk = walk.onward(step * (bend < settings.NEAR[0]), gradient, start.radius)
            fit = fit._replace(centre=fit.centre.shifted(walk.step), converged=converged)
        near = bend < settings.NEAR[near]
        record = {"t": centre.t, "field_change": field_change, "hyper_change": change}
        record["cg_iterations"] = max(int(solution.iterations) for solution in solutions)
        fit = fit._replace(history=(*fit.history, record))
        report(f"approximating, step {iteration + 1}, change {max(field_change, change):.2g}")
        if fit.converged:
            break
        if interrupt(fit):
            return fit
    return _arrived(fit, precise)


def _arrived(fit: Gaussian, double: bool) -> Gaussian:
    """With the true metric, and a preconditioner that is worth its cost from here."""
    centre = fit.centre.moved(far=False) if fit.centre.far else fit.centre
    return fit._replace(centre=centre, solver=Solver.at(centre, double))


class _Pulls(NamedTuple):
    """How each parameter acts: on the log amplitudes, and on the bins' log information."""

    slopes: Array
    latent: Array
    noise_slopes: Array
    data: Array
    bends: Array  # the energy's Hessian among those that move the likelihood's mean

    @classmethod
    def at(cls, centre: Centre) -> "_Pulls":
        problem, t, eta = centre.problem, centre.t, centre.eta
        steps = t + DIFFERENCE * np.eye(len(t))
        moved = np.reshape([gaussian.amplitude(problem, s) for s in steps], (-1, len(centre.mean)))
        slopes = (moved / centre.scale - 1) / DIFFERENCE
        noise_slopes, data = np.zeros((2, len(t), len(eta)))
        for i in problem.traits.noise_parameters:
            weights = problem.fisher(eta, t) + 1e-300
            noise_slopes[i] = ((problem.fisher(eta, steps[i]) + 1e-300) / weights - 1) / DIFFERENCE
            data[i] = noise_slopes[i] * problem.score(eta, t) / np.sqrt(weights) / 2
        own = list(problem.traits.mean_parameters)
        bends = np.zeros((len(own), len(own)))
        if own:
            score, gradient = problem.gradients(
                np.tile(eta, (1 + len(own), 1)), np.vstack([t, steps[own]])
            )
            data[own] = (score[1:] - score[0]) / DIFFERENCE / np.sqrt(centre.weights + 1e-300) / 2
            bends = (gradient[1:] - gradient[0])[:, own] / DIFFERENCE
        return cls(slopes, slopes * centre.mean, noise_slopes, data, bends)

    def rows(self) -> list[tuple[Array, Array]]:
        return list(zip(self.latent, self.data))


def _determined(problem: Problem, variances: Array) -> float:
    """The number of latents that the data fix. Wide bins make some rough variances exceed 1."""
    return float(
        abs((1 - (variances if problem.traits.linear else np.minimum(variances, 1))).sum())
    )


def _updated(
    fit: Gaussian, old: Centre, pulls: _Pulls, diagonal: Array, probes: Any, solved: Any
) -> tuple[Gaussian, Array]:
    """With fresh variances and a fresh Gaussian of `t`; and the objective's gradient in `t`."""
    residuals, responses, lift = solved[: len(probes)], solved[len(probes) : -1], solved[-1].x
    centre, problem, slopes = fit.centre, old.problem, pulls.slopes
    variance = np.mean([r.eta**2 for r in residuals], axis=0, dtype=float)
    if variance.max() > settings.DAMPED_ABOVE:
        variance = (centre.variance + np.minimum(variance, settings.MOST_VARIANCE)) / 2
    moved = np.reshape([r.x for r in responses], slopes.shape)
    felt = np.reshape([r.eta for r in responses], pulls.data.shape) * np.sqrt(old.weights)
    curvature = pulls.latent @ (pulls.latent - moved).T + pulls.data @ (pulls.data - felt).T
    means = list(problem.traits.mean_parameters)
    curvature[np.ix_(means, means)] = pulls.bends / 2 - 2 * pulls.data[means] @ felt[means].T
    values, vectors = np.linalg.eigh(curvature + curvature.T + np.eye(len(slopes)))
    covariance = vectors / np.maximum(abs(values), settings.LEAST_CURVATURE) @ vectors.T
    share = np.maximum(1 - diagonal, 0) / max(_determined(problem, diagonal), 1e-9)
    reach = np.sqrt(np.diag(covariance) * (slopes**2 @ share))
    leverage = pulls.noise_slopes @ old.weights / (old.weights.sum() + 1e-300)
    # A wider field raises the mean rate, so the mean must fall as the variance grows.
    growth = 2 * slopes @ (diagonal * share)
    information = 1 + old.scale**2 * fit.solver.preconditioner.gain
    foreseen = (2 * pulls.latent + np.outer(leverage, centre.mean)) / information
    response = np.sqrt(information) * (2 * moved - foreseen - growth[:, None] * lift)
    own = gaussian.average(lambda *a: problem.gradients(*a)[1], centre.eta, variance, centre.t)
    # The sum of slopes times (variance - 1), by the steadier of two unbiased estimates. One
    # corrects the preconditioner's variances. The other corrects the prior's, as suits a weak term.
    known = fit.solver.preconditioner.own_diagonal() * fit.solver.stretch(old) ** 2 - 1
    pairs = [(sign, r) for (sign, _), r in zip(probes, residuals)]
    estimates = np.array(
        [
            [slopes @ (known + sign * (r.x - r.guess)), slopes @ (sign * r.x - 1)]
            for sign, r in pairs
        ]
    )
    trace = np.choose(estimates.var(axis=0).argmin(axis=0), estimates.mean(axis=0))
    marginal = Marginal(covariance, response, leverage, reach)
    fit = fit._replace(centre=centre._replace(variance=variance), marginal=marginal)
    return fit, centre.t + own - slopes @ centre.mean**2 - trace


class Walk(NamedTuple):
    """Corrects Newton steps by the secant rule, since their curvature is only approximate."""

    step: np.ndarray
    gradient: np.ndarray
    boost: float
    radius: float

    def onward(self, newton: np.ndarray, gradient: np.ndarray, most: float) -> "Walk":
        boost, radius, before = self.boost, self.radius, self.gradient @ self.step
        if before < 0:
            left = gradient @ self.step / before  # the share of the slope that the last step left
            boost = float(np.clip(boost / np.clip(1 - left, *settings.SECANT), *settings.BOOST))
            radius = radius / 2 if left < settings.OVERSHOT else min(most, radius * settings.REGAIN)
        step = boost * newton
        return Walk(step / max(1.0, abs(step).max(initial=0) / radius), gradient, boost, radius)
