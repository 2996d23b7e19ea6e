"""MGVI on the field given the hyperparameters, with Newton steps on their marginal likelihood.

The compiled pieces do the work on the grid. The loop that steers them is plain NumPy.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gpcox.arrays import Array
from gpcox.inference import devices
from gpcox.inference.preconditioner import choose_modes, factorise
from gpcox.inference.problem import Problem, Report
from gpcox.inference.solver import Metric, conjugate_gradients

CG_LIMIT = 1000
# Three-point Gauss-Hermite: it averages the rate, not the log rate, over the residuals.
_NODES, _WEIGHTS = np.sqrt(3) * np.array([[-1], [0], [1]]), np.array([[1], [4], [1]]) / 6


class Local(NamedTuple):
    """The objective and its derivatives at one mean and one set of hyperparameters."""

    energy: Array
    gradient: Array
    weights: Array
    gain: Array
    amplitude: Array
    slopes: Array  # of the log amplitude in each hyperparameter
    hyper_gradient: Array  # these two hold only the prior's and the likelihood's own part
    hyper_curvature: Array
    spectra: tuple[Array, ...]


@jax.jit
def linearise(problem: Problem, t: Array, mean: Array, variance: Array) -> Local:
    def amplitude(t: Array) -> tuple[Array, Any]:
        spectra = problem.spectra(t)
        value = problem.amplitude(spectra)
        return value, (value, spectra)

    change, (scale, spectra) = jax.jacfwd(amplitude, has_aux=True)(t)
    eta, pull = jax.vjp(problem.log_expected, scale * mean)
    spread = _NODES * jnp.sqrt(variance)

    def energy(eta: Array, t: Array) -> Array:
        return (_WEIGHTS * problem.energy(eta + spread, t)).sum()

    def hyper_gradient(t: Array) -> tuple[Array, Array]:
        return (jax.grad(lambda t: energy(eta, t) - problem.log_prior(t))(t),) * 2

    value, score = jax.value_and_grad(energy)(eta, t)
    weights = (_WEIGHTS * problem.fisher(eta + spread, t)).sum(axis=0)
    curvature, gradient = jax.jacfwd(hyper_gradient, has_aux=True)(t)
    return Local(
        value + mean @ mean / 2,
        mean + scale * pull(score)[0],
        weights,
        problem.gain(weights),
        scale,
        change.T / jnp.where(scale > 0, scale, 1),
        gradient,
        jnp.diagonal(curvature),
        spectra,
    )


class Solution(NamedTuple):
    x: Array
    eta: Array  # the change that x makes in the log expected counts
    guess: Array  # what the preconditioner alone makes of the right-hand side
    iterations: Array


@devices.batched
def _solve(shared: Any, row: Any) -> Solution:
    problem, preconditioner, scale, mean, weights, stretch = shared
    latent, data, start, tolerance = row
    jacobian = Metric.at(lambda xi: problem.log_expected(scale * xi), mean, 1.0)
    metric = jacobian.weighted(jnp.sqrt(weights))
    target = metric.source(latent, data)

    def precondition(x: Array) -> Array:
        return stretch * preconditioner(stretch * x)

    guess = precondition(target)
    tolerance = tolerance[0] + tolerance[1] * (target @ guess)
    x, count = conjugate_gradients(metric, target, start, precondition, tolerance, CG_LIMIT)
    return Solution(x, jacobian.push(x), guess, count)


class Gaussian:
    """The MGVI approximation of the field at hyperparameters `t`, and theirs around `t`."""

    def __init__(self, problem: Problem, t: np.ndarray) -> None:
        self.problem = problem
        self.variance = np.zeros(problem.bins)  # of each bin's log expected count
        self.covariance = np.eye(len(t))  # of t
        self.drift = np.zeros((len(t), problem.size))  # see Whitening
        self.reach = np.ones(len(t))  # the change in log amplitude that one sd of each t makes
        self.informed = 0.0  # the effective number of latents that the data determine
        self.preconditioner: Any = None
        self.single = problem.size + problem.bins > 6000  # float32, until the fit proves too sharp
        self.converged = False
        self.history: list[dict[str, Any]] = []
        self.solves: list[int] = []  # the iterations of each
        self.move(t, np.zeros(problem.size))

    def suffices(self) -> bool:
        """Whether the posterior is narrow enough for its skew not to matter.

        Under a log link the skewness of a log rate is at most about its posterior sd.
        """
        variance = self.variance[self.local.weights > 0]
        if not (self.problem.gaussian_suffices and len(variance)):
            return False
        narrow = variance.mean() < 0.25**2 and (variance > 0.4).mean() < 0.01
        return bool(
            narrow and (self.reach < 0.16).all() and (np.diag(self.covariance) < 0.2**2).all()
        )

    def precision(self) -> Any:
        """The context in which to run the inner loops."""
        return jax.enable_x64(not self.single)

    def put(self, tree: Any) -> Any:
        """Arrays on the devices, in the precision of the inner loops."""
        with self.precision():
            return devices.put(devices.get(tree))

    @property
    def batch(self) -> int:
        """Rows solved at once: as many as stay in a processor's cache."""
        room = 2_000_000 if jax.default_backend() == "cpu" else 20_000_000
        fitting = room // max(self.problem.size, self.problem.bins)
        return devices.round_up(16 if fitting >= 200 else 4 if fitting >= 4 else 1)

    def solve(self, rows: list[Any]) -> Iterator[Solution]:
        """Solve for rows of (latent part, data part, start, (absolute, relative) tolerance)."""
        point = self.put((self.local.amplitude, self.mean, self.local.weights, self.stretch()))
        shapes = (self.problem.size, self.problem.bins, self.problem.size, 2)
        for first in range(0, len(rows), self.batch):
            chunk = rows[first : first + self.batch]
            arrays = tuple(np.zeros((self.batch, size), point[0].dtype) for size in shapes)
            for i, row in enumerate(chunk):
                for array, value in zip(arrays, row):
                    array[i] = value
            with self.precision():
                solved = devices.get(_solve((*self._working, *point), arrays))
            self.solves += solved.iterations[: len(chunk)].tolist()
            yield from (Solution(*parts) for parts in list(zip(*solved))[: len(chunk)])

    def noise(self, rng: np.random.Generator) -> tuple[Array, ...]:
        return tuple(
            rng.standard_normal(n, np.float32) for n in (self.problem.size, self.problem.bins)
        )

    @property
    def tolerance(self) -> tuple[float, float]:
        return 1e-3 * max(self.informed, 1.0), 0.0

    def residuals(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Draws (count, size) of the latents less their mean."""
        rows = [(*self.noise(rng), 0.0, self.tolerance) for _ in range(count)]
        return np.stack([solution.x for solution in self.solve(rows)])

    def move(self, t: np.ndarray, mean: np.ndarray) -> None:
        self.t, self.mean = t, mean
        self.local = devices.get(linearise(self.problem, t, mean, self.variance))

    def refactorise(self) -> None:
        local = self._factorised = self.local
        information = local.amplitude**2 * local.gain
        modes = choose_modes(self.problem, information)
        arguments = (local.amplitude, self.mean, local.weights, local.gain, modes)
        self.preconditioner = devices.get(factorise(self.problem, *arguments))
        self.single &= self.problem.tolerates_float32(information, local.weights)
        self._working = self.put((self.problem, self.preconditioner))

    def stretch(self) -> np.ndarray:
        """The factor on each latent that carries the preconditioner to the present amplitudes."""
        gain = self.preconditioner.gain
        old, new = (1 + local.amplitude**2 * gain for local in (self._factorised, self.local))
        return np.sqrt(old / new)

    def staleness(self) -> float:
        """How far the metric has moved, in logs, since the preconditioner was made."""
        old, new = (
            local.weights[:: 1 + self.problem.bins // 9999]
            for local in (self._factorised, self.local)
        )
        floor = 0.01 * new.mean() + 1e-300
        change = np.quantile(abs(np.log((new + floor) / (old + floor))), 0.99)
        return float(change + abs(np.log(self.stretch())).max())

    def step_field(self, direction: np.ndarray) -> None:
        """Take a Newton step, shortened until the objective falls."""
        start, energy = self.mean, self.local.energy
        for length in 0.4 ** np.arange(40):
            self.move(self.t, start + length * direction)
            if self.local.energy <= energy + 1e-10 * abs(energy):
                return
        self.move(self.t, start)

    def step_hyperparameters(self, step: np.ndarray) -> None:
        """Move `t`, and the latents against it, so that the fitted rate stays where it is."""
        old = self.local
        self.move(self.t + step, self.mean)
        ratio = self.local.amplitude / np.where(old.amplitude > 0, old.amplitude, 1)
        information = old.amplitude**2 * old.gain
        fading = ratio * (1 + information) / (1 + ratio**2 * information)
        self.move(self.t, self.mean * np.where(ratio > 1, 1 / np.maximum(ratio, 1), fading))


def approximate(
    problem: Problem, t: np.ndarray, rng: np.random.Generator, limit: int, report: Report
) -> Gaussian:
    """Fit from the start `t`, in at most `limit` iterations."""
    state = Gaussian(devices.put(problem), t)
    if not np.isfinite(state.local.energy):
        raise ValueError(
            "The expected counts overflow at the centre of the prior. The intercept is the log "
            "of a rate per unit of the data's coordinates: check its prior, or leave it out."
        )
    count = 12 if problem.size < 5000 else 4
    probes = [(np.sign(latent), data) for latent, data in (state.noise(rng) for _ in range(count))]
    starts: list[Any] = [0.0] * (count + len(t) + 1)
    walker, near, updates = _Walker(len(t)), False, 0
    slack = 60.0  # on the solves' tolerance, while the hyperparameters have far to go
    for iteration in range(limit):
        if state.preconditioner is None or state.staleness() > (0.7 if near else 2.0):
            state.refactorise()
        local, t, before = state.local, state.t, len(state.solves)
        pulls = local.slopes * state.mean
        sharpness = np.sqrt(1 + local.amplitude**2 * state.preconditioner.gain)
        rows = [(-local.gradient, 0.0, 0.0, (1e-5, 1e-3))]
        if near:  # until the mean is near, these would be wasted
            # An unfinished solve biases the trace, whose own noise is only the root of its size.
            tight = (0.005 * slack * math.sqrt(1 + state.informed), 0.0)
            others = [(*probe, tight) for probe in probes]
            others += [(pull, 0.0, (1e-8, 1e-3)) for pull in pulls]
            others += [(0.0, np.sqrt(local.weights) * state.variance / 2, (1e-8, 1e-2))]
            starts = [start / sharpness for start in starts]
            rows += [(a, b, start, tolerance) for (a, b, tolerance), start in zip(others, starts)]
        newton, *solved = state.solve(rows)
        diagonal = state.preconditioner.diagonal * state.stretch() ** 2
        state.informed = float(abs((1 - diagonal).sum()))
        field_change = math.sqrt(max(-local.gradient @ newton.x, 0) / (1 + state.informed))
        # A Newton step is as good as exact if it barely changes the log rate.
        seen = np.minimum(local.weights, 1)
        bend = math.sqrt(seen @ newton.eta**2 / (seen.sum() + 1e-300))
        hyper_change = math.inf
        state.step_field(newton.x)
        if near:
            starts, updates = [solution.x * sharpness for solution in solved], updates + 1
            gradient = _update(state, local, pulls, diagonal, probes, solved)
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
    state.refactorise()
    return state


def _update(
    state: Gaussian, local: Local, pulls: Array, diagonal: Array, probes: Any, solved: Any
) -> Array:
    """Refresh the variances and the Gaussian of `t`. Return the objective's gradient in `t`."""
    residuals, responses, lift = solved[: len(probes)], solved[len(probes) : -1], solved[-1].x
    # The latents' variances: the preconditioner's diagonal, corrected by how far its solves erred.
    errors = [sign * (r.x - r.guess) for (sign, _), r in zip(probes, residuals)]
    variances = diagonal + np.mean(errors, axis=0)
    fresh = np.mean([r.eta**2 for r in residuals], axis=0)
    # Large variances feed back on themselves, and need damping.
    state.variance = fresh if fresh.max() < 0.5 else (state.variance + np.minimum(fresh, 9)) / 2
    responses = np.reshape([r.x for r in responses], pulls.shape)
    average = 2 * pulls @ (pulls - responses).T
    curvature = np.diag(np.maximum(abs(local.hyper_curvature), 0.2))
    values, vectors = np.linalg.eigh((average + average.T) / 2 + curvature)
    state.covariance = vectors / np.maximum(abs(values), 0.2) @ vectors.T
    share = np.maximum(1 - diagonal, 0) / max(state.informed, 1e-9)
    state.reach = np.sqrt(np.diag(state.covariance) * (local.slopes**2 @ share))
    # A wider field raises the mean rate, so the mean must fall as the variance grows.
    growth = 2 * local.slopes @ (diagonal * share)
    information = 1 + local.amplitude**2 * state.preconditioner.gain
    change = 2 * (responses - pulls / information) - growth[:, None] * lift
    state.drift = np.sqrt(information) * change
    return state.local.hyper_gradient - local.slopes @ (state.mean**2 + variances - 1)


class _Walker:
    """Corrects Newton steps for a curvature that is only approximate."""

    def __init__(self, size: int) -> None:
        self.last, self.gradient, self.boost, self.radius = np.zeros(size), np.zeros(size), 1.0, 1.0

    def step(self, newton: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        before, after = self.gradient @ self.last, gradient @ self.last
        if before < 0:
            left = after / before  # the share of the slope that the last step left
            self.boost = float(np.clip(self.boost / np.clip(1 - left, 0.6, 3), 0.1, 3))
            self.radius = self.radius / 2 if left < -0.7 else min(1.0, self.radius * 1.3)
        step = self.boost * newton
        self.last = step / max(1.0, abs(step).max(initial=0) / self.radius)
        self.gradient = gradient
        return self.last
