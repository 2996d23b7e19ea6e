"""MGVI on the field given the hyperparameters, with Newton steps on their marginal likelihood."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gpcox import cores
from gpcox.arrays import Array
from gpcox.inference import devices
from gpcox.inference.gaussian import Gaussian, Local, average
from gpcox.inference.problem import Problem, Report


class _Pulls(NamedTuple):
    """How each hyperparameter acts, through the amplitudes and through the likelihood."""

    slopes: Array
    latent: Array
    noise_slopes: Array
    data: Array

    @classmethod
    def of(cls, state: Gaussian) -> "_Pulls":
        slopes, (noise_slopes, residuals) = state.slopes(), state.noise_slopes()
        return cls(slopes, slopes * state.mean, noise_slopes, residuals / 2)


@cores.quiet()
def approximate(
    problem: Problem,
    t: np.ndarray,
    rng: np.random.Generator,
    limit: int,
    report: Report,
    interrupt: Callable[[Gaussian], bool] = lambda state: False,
    radius: float = 1.0,
) -> Gaussian:
    """Fit from the start `t`, in at most `limit` iterations, or until `interrupt` says so.

    No step moves a hyperparameter by more than `radius`.
    """
    state = Gaussian(devices.cast(problem, float), t)
    if not np.isfinite(state.local.energy):
        raise ValueError(
            "The expected counts overflow at the centre of the prior. The intercept is the log "
            "of a rate per unit of the data's coordinates: check its prior, or leave it out."
        )
    count = 12 if problem.width < 5000 else 4
    probes = [(np.sign(latent), data) for latent, data in (state.noise(rng) for _ in range(count))]
    starts: list[Any] = [0.0] * (count + len(t) + 1)
    walker, near, updates = _Walker(len(t), radius), False, 0
    slack = 60.0  # on the solves' tolerance, while the hyperparameters have far to go
    for iteration in range(limit):
        if near and state.far:
            state.arrive()
        elif not iteration or state.staleness() > (0.7 if near else 2.0):
            state.refactorise()
        local, t, before = state.local, state.t, len(state.solves)
        sharpness = np.sqrt(1 + local.amplitude**2 * state.preconditioner.gain)
        # What a loose solve leaves in the latents is hard to take out again round a sharp bend.
        accuracy = 1e-3 if problem.linear else 1e-3 / max(local.weights.max() / 10, 1)
        rows = [(-local.gradient, 0.0, 0.0, (1e-5, accuracy))]
        if near:  # until the mean is near, these would be wasted
            pulls = _Pulls.of(state)
            # An unfinished solve biases the trace, whose own noise is only the root of its size.
            tight = (0.005 * slack * math.sqrt(1 + state.informed), 0.0)
            others = [(*probe, tight) for probe in probes]
            others += [(*pull, (1e-8, 1e-3)) for pull in zip(pulls.latent, pulls.data)]
            others += [(0.0, np.sqrt(local.weights) * state.variance / 2, (1e-8, 1e-2))]
            starts = [start / sharpness for start in starts]
            rows += [(a, b, start, tolerance) for (a, b, tolerance), start in zip(others, starts)]
        newton, *solved = state.solve(rows)
        stretch = state.stretch() ** 2
        diagonal = state.preconditioner.diagonal * stretch
        state.informed = min(_determined(problem, diagonal), problem.bins)
        field_change = math.sqrt(max(-local.gradient @ newton.x, 0) / (1 + state.informed))
        # A Newton step is as good as exact if it barely changes the log rate.
        seen = np.minimum(local.weights, 1)
        bend = math.sqrt(seen @ newton.eta**2 / (seen.sum() + 1e-300))
        hyper_change = math.inf
        state.step_field(newton.x)
        if near:
            starts, updates = [solution.x * sharpness for solution in solved], updates + 1
            gradient = _update(state, local, pulls, stretch, probes, solved)
            step = -state.covariance @ gradient
            hyper_change = math.sqrt(abs(gradient @ step))
            # The step is still taken, so what remains is a fraction of this.
            tolerance = 0.25
            if not state.suffices():
                tolerance *= max(1, updates / 4)  # exact steps will follow, and finish the job
            state.converged = max(2 * field_change, hyper_change) < tolerance and slack < 10
            slack = max(1.0, min(slack / 4, 4 * hyper_change**2))
            if bend < 0.3 and len(t):
                state.step_hyperparameters(walker.step(step, gradient))
        near = bend < (0.6 if near else 0.3)
        changes = {"field_change": field_change, "hyper_change": hyper_change}
        state.history.append({"t": t, **changes, "cg_iterations": max(state.solves[before:])})
        report(f"iteration {iteration + 1}, change {max(changes.values()):.2g}")
        if state.converged:
            break
        if interrupt(state):
            return state
    state.arrive()
    return state


def _determined(problem: Problem, variances: Array) -> float:
    """The number of latents that the data fix. Wide bins make some rough variances exceed 1."""
    return float(abs((1 - (variances if problem.linear else np.minimum(variances, 1))).sum()))


def _update(
    state: Gaussian, local: Local, pulls: _Pulls, stretch: Array, probes: Any, solved: Any
) -> Array:
    """Refresh the variances and the Gaussian of `t`. Return the objective's gradient in `t`."""
    residuals, responses, lift = solved[: len(probes)], solved[len(probes) : -1], solved[-1].x
    problem, slopes, diagonal = state.problem, pulls.slopes, state.preconditioner.diagonal * stretch
    fresh = np.mean([r.eta**2 for r in residuals], axis=0, dtype=float)
    # Large variances feed back on themselves, and need damping.
    state.variance = fresh if fresh.max() < 0.5 else (state.variance + np.minimum(fresh, 9)) / 2
    moved = np.reshape([r.x for r in responses], slopes.shape)
    felt = np.reshape([r.eta for r in responses], pulls.data.shape) * np.sqrt(local.weights)
    # The "average information" of restricted maximum likelihood.
    curvature = pulls.latent @ (pulls.latent - moved).T + pulls.data @ (pulls.data - felt).T
    steps = 0.05 * np.eye(len(state.t))
    below, here, above = (problem.log_prior(state.t + sign * steps) for sign in (-1, 0, 1))
    prior = np.maximum(abs(above - 2 * here + below) / 0.05**2, 0.2) * np.eye(len(steps))
    values, vectors = np.linalg.eigh(curvature + curvature.T + prior)
    state.covariance = vectors / np.maximum(abs(values), 0.2) @ vectors.T
    share = np.maximum(1 - diagonal, 0) / max(_determined(problem, diagonal), 1e-9)
    state.reach = np.sqrt(np.diag(state.covariance) * (slopes**2 @ share))
    state.leverage = pulls.noise_slopes @ local.weights / (local.weights.sum() + 1e-300)
    # A wider field raises the mean rate, so the mean must fall as the variance grows.
    growth = 2 * slopes @ (diagonal * share)
    information = 1 + local.amplitude**2 * state.preconditioner.gain
    foreseen = (2 * pulls.latent + np.outer(state.leverage, state.mean)) / information
    state.drift = np.sqrt(information) * (2 * moved - foreseen - growth[:, None] * lift)
    own = average(problem.hyper_gradient, state.local.eta, state.variance, state.t)
    return own - slopes @ state.mean**2 - _trace(state, slopes, stretch, probes, residuals)


def _trace(state: Gaussian, slopes: Array, stretch: Array, probes: Any, residuals: Any) -> Array:
    """The slopes times the latents' variances less 1, by the steadier of two unbiased estimates.

    One corrects the prior's variances. The other corrects the preconditioner's, and is far the
    better unless that is poor, as it is for a few regions with huge counts.
    """
    known = slopes @ (state.preconditioner.own_diagonal() * stretch - 1)
    pairs = [(sign, r) for (sign, _), r in zip(probes, residuals)]
    estimates = [np.array([known + slopes @ (sign * (r.x - r.guess)) for sign, r in pairs])]
    if not state.problem.linear:
        estimates.append(np.array([slopes @ (sign * r.x - 1) for sign, r in pairs]))
    return min(estimates, key=lambda values: values.var(axis=0).sum()).mean(axis=0)


class _Walker:
    """Corrects Newton steps for a curvature that is only approximate."""

    def __init__(self, size: int, radius: float) -> None:
        self.last, self.gradient, self.boost = np.zeros(size), np.zeros(size), 1.0
        self.radius = self.most = radius

    def step(self, newton: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        before, after = self.gradient @ self.last, gradient @ self.last
        if before < 0:
            left = after / before  # the share of the slope that the last step left
            self.boost = float(np.clip(self.boost / np.clip(1 - left, 0.6, 3), 0.1, 3))
            self.radius = self.radius / 2 if left < -0.7 else min(self.most, self.radius * 1.3)
        step = self.boost * newton
        self.last = step / max(1.0, abs(step).max(initial=0) / self.radius)
        self.gradient = gradient
        return self.last
