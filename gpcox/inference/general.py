"""The nested Gaussian for any density, from gradients alone, and exact steps in its coordinates.

The Hessian, by secants about as long as the posterior is wide, stands in for the Fisher metric.
"""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from gpcox.backend import cores, devices
from gpcox.backend.arrays import Array, with_columns
from gpcox.inference import adaptation, population, settings
from gpcox.inference.chains import Chains
from gpcox.inference.density import Density, Scaled
from gpcox.inference.gaussian import Marginal
from gpcox.inference.nested import Walk
from gpcox.inference.preconditioner import Preconditioner
from gpcox.inference.problem import Draws, Report, Traits
from gpcox.inference.root import Root
from gpcox.inference.table import Table
from gpcox.inference.transitions import Target
from gpcox.inference.whitening import Whitening

_FIRST_PRECISION = 1e4  # for the first secants, which must not overflow under a vague prior
_STARTS, _ROUGH_STEPS = 16, 40  # of the search that passes over poor local optima
_REFRESHES = 12  # of the Hessian, at most, on the way to the mean for one value of the parameters


class State(NamedTuple):
    t: Array
    mean: Array
    precision: Array  # the Hessian's diagonal
    block: Any  # a Preconditioner, once there is one
    marginal: Marginal
    walk: Walk
    noise: Array  # mirrored, and the same at every update so that these can settle
    change: float = math.inf  # the last step, in posterior sd
    updates: int = 0


def _descend_roughly(objective: Any, x: Array) -> tuple[Array, Array]:
    """Each row's lowest point by Rprop (Riedmiller and Braun 1993), which needs no scales."""
    step, last, best, lowest = np.full(x.shape, 0.1), 0.0, x, np.full(len(x), np.inf)
    for _ in range(_ROUGH_STEPS):
        energy, gradient = objective(x)
        best, lowest = np.where((energy < lowest)[:, None], x, best), np.fmin(energy, lowest)
        sign = np.sign(np.nan_to_num(gradient, nan=0.0))
        step *= np.where(sign * last < 0, 0.5, np.where(sign * last > 0, 1.2, 1))
        x, last = np.where(np.isfinite(energy)[:, None], x - step * sign, x / 2), sign
    return best, lowest


def init(density: Density, pairs: int, rng: np.random.Generator) -> State:
    """The parameters start at their priors' mode, and the small sites at the best of some."""
    free, size = len(density.parameters), len(density.latents)
    named = np.isin(np.arange(size), density.named)

    def by_parameters(t: Array) -> tuple[Array, Array]:
        energy, gradient, _ = density(t, np.zeros((1, size)))
        return energy + np.vecdot(t, t) / 2, gradient + t

    def by_latents(x: Array) -> tuple[Array, Array]:
        energy, _, gradient = density(t, x)
        return energy + np.vecdot(x, x) / 2, (gradient + x) * named

    t, zeros = (
        _descend_roughly(by_parameters, np.zeros((1, free)))[0][0].clip(-8, 8),
        np.zeros(free),
    )
    starts = rng.uniform(-2, 2, (_STARTS, size)) * named * np.linspace(0, 1, _STARTS)[:, None]
    means, energies = _descend_roughly(by_latents, starts)
    marginal = Marginal(np.eye(free) / 4, np.zeros((free, size)), zeros, np.ones(free))
    own = (means[energies.argmin()], np.full(size, _FIRST_PRECISION), None, marginal)
    noise = rng.standard_normal((pairs, size))
    return State(t, *own, Walk(zeros, zeros, 1.0, 1.0), np.vstack([noise, -noise]))


def _secants(density: Density, state: State, steps: Array) -> Array:
    """The Hessian times each step."""

    def rows(own: Array) -> Array:
        ahead, behind = np.split(density(state.t, state.mean + np.vstack([own, -own]))[2], 2)
        return np.nan_to_num((ahead - behind) / 2, posinf=0.0, neginf=0.0) + own

    return cores.in_pieces(rows, steps, density.width)


def _hessian(density: Density, state: State, modes: Array) -> Array:
    lengths = settings.SECANT_STEP / np.sqrt(state.precision[modes])
    steps = lengths[:, None] * (modes[:, None] == np.arange(len(state.mean)))
    matrix = _secants(density, state, steps)[:, modes] / lengths[:, None]
    return (matrix + matrix.T) / 2


def _factorised(density: Density, state: State) -> State:
    size, precision, modes = len(state.mean), state.precision.copy(), np.arange(len(state.mean))
    if size > settings.HESSIAN_BLOCK:
        signs = np.random.default_rng(0).choice([-1.0, 1.0], (settings.HESSIAN_PROBES, size))
        steps = signs * settings.SECANT_STEP / np.sqrt(precision)
        precision = np.maximum((_secants(density, state, steps) / steps).mean(axis=0), 1)
        wanted = precision - 1 - settings.INFORMED
        wanted[density.named] = np.inf
        count = np.clip((wanted > 0).sum(), 1, settings.HESSIAN_BLOCK)
        modes = np.sort(np.argsort(-wanted)[:count])
    matrix = _hessian(density, state, modes)
    own = np.maximum(
        abs(matrix.diagonal()), np.minimum(state.precision[modes] / 16, settings.WIDEST)
    )
    floor = np.sqrt(np.minimum(own / 2, settings.WIDEST))
    try:
        np.linalg.cholesky(matrix - np.diag(floor**2))
    except np.linalg.LinAlgError:  # a saddle, or a flat stretch, says nothing of the width
        values, axes = np.linalg.eigh(matrix / np.outer(floor, floor))
        matrix = axes * np.maximum(abs(values), 1) @ axes.T * np.outer(floor, floor)
    precision[modes] = matrix.diagonal()
    root = Root.of(np.zeros((0, 0, 0)), np.zeros((0, len(modes))), matrix)
    variances = with_columns(1 / precision, modes, root.squared().apply(np.ones(len(modes))))
    block = Preconditioner(modes, root, variances, np.maximum(precision - 1, 0), None)
    return state._replace(precision=precision, block=block)


def _residuals(state: State, z: Array) -> Array:
    modes, root = state.block[:2]
    return with_columns(z / np.sqrt(state.precision), modes, root.apply(z[..., modes]))


def _descended(density: Density, state: State, offsets: Array, steps: int) -> tuple[State, float]:
    """After Newton steps on the energy averaged over `offsets`. Also their length, in sd."""

    def objective(mean: Array) -> tuple[float, Array]:
        energy, _, gradient = density(state.t, mean + offsets)
        return energy.mean() + mean @ mean / 2, gradient.mean(axis=0) + mean

    mean, (value, gradient), moved = state.mean, objective(state.mean), 0.0
    for _ in range(steps):
        direction = -state.block(gradient)
        moved = max(moved, -gradient @ direction)
        for length in 0.4 ** np.arange(30 * (-gradient @ direction > 1e-12)):
            if (trial := objective(mean + length * direction))[0] <= value:
                mean, (value, gradient) = mean + length * direction, trial
                break
    return state._replace(mean=mean), math.sqrt(moved / (1 + _informed(state)))


def _informed(state: State) -> float:
    return float((1 - state.block.diagonal).clip(0).sum())


def _tempered(density: Density, state: State) -> Array:
    """The noise, shrunk if the Gaussian's draws reach where the density is absurdly low."""
    z, middle = state.noise, density(state.t, state.mean[None])[0]
    for _ in range(20):
        if density(state.t, state.mean + _residuals(state, z))[0].mean() < middle + 2 * len(z.T):
            break
        z = z / 2
    return z


def _coordinates(density: Density, state: State) -> tuple[Any, Whitening]:
    t, size, covariance = state.t, len(state.mean), state.marginal.covariance
    at, ones = functools.partial(density.amplitudes, t), np.ones(size)
    table = Table.spanning(at, t, covariance, ones, state.block.gain, _informed(state))
    watched = tuple(map(int, density.named[: settings.MOST_PARAMETERS]))
    traits = Traits(size, size, size, False, False, watched, (), 1, (), (), compilable=False)
    whitening = Whitening.around(t, ones, state.mean, state.block, state.marginal, 0.0)
    return Scaled(table, density, traits), whitening


def _stepped(density: Density, state: State, z: Array) -> State:
    """A Newton step of the parameters, on the energy averaged over draws that move with them."""
    (problem, whitening), free = _coordinates(density, state), len(state.t)
    steps = settings.SECANT_STEP * np.vstack([np.zeros(free), np.eye(free), -np.eye(free)])
    u, inverse = steps.repeat(len(z), axis=0), np.linalg.inv(whitening.spread)

    def derivatives(shifts: Array) -> tuple[Array, ...]:
        """The gradient in u, and its and z's by u, if each u moves the mean by its row in z."""
        white = with_columns(
            shifts.copy(), whitening.modes, whitening.root.apply(shifts[:, whitening.modes])
        )
        own = whitening._replace(response=inverse.T @ white)
        forces = own.force(problem, u, np.tile(z, (len(steps), 1)), problem.table)
        by_u, by_z = (np.nan_to_num(f).reshape(len(steps), len(z), -1).mean(1) for f in forces)
        changes = (f[1 : 1 + free] - f[1 + free :] for f in (by_u + steps, by_z))
        return own.response, by_u[0], *(change / (2 * settings.SECANT_STEP) for change in changes)

    # The mean must follow the parameters, as far as a secant along its pull says.
    pull = -derivatives(np.zeros((free, len(state.mean))))[3]
    stiffness = np.vecdot(pull, pull + derivatives(pull)[3]) / (np.vecdot(pull, pull) + 1e-300)
    response, by_u, within, _ = derivatives(pull / np.maximum(stiffness, 0.5)[:, None])
    # One update may widen the parameters' Gaussian only so far, since a secant can be misled.
    values, axes = np.linalg.eigh((within + within.T) / 2)
    curvature = inverse.T @ (axes * np.maximum(abs(values), 1 / 4)) @ axes.T @ inverse
    values, axes = np.linalg.eigh(curvature)
    covariance, gradient = axes / np.maximum(values, 1) @ axes.T, inverse.T @ by_u
    walk = state.walk.onward(-covariance @ gradient, gradient, 1.0)
    point = whitening._replace(response=response).place(
        problem, (inverse @ walk.step)[None], 0 * z[:1]
    )
    scale = problem.table.amplitude(point.t[0])
    return state._replace(
        t=point.t[0],
        mean=point.latents[0],
        precision=np.minimum(state.precision, 1) + scale**2 * state.block.gain,
        marginal=state.marginal._replace(covariance=covariance, response=response),
        walk=walk,
        change=max(state.change, math.sqrt(gradient @ covariance @ gradient)),
    )


def _rotated(density: Density, state: State) -> State:
    """Within a site that scales as a whole, the Hessian's own axes follow that scale exactly."""
    mean, precision = state.mean.copy(), state.precision.copy()
    for site in (site for site in density.uniform if len(site) <= 2 * settings.HESSIAN_BLOCK):
        matrix = _hessian(density, state, site)
        if abs(matrix - np.diag(matrix.diagonal())).max() > 1e-6 * matrix.max():
            values, axes = np.linalg.eigh(matrix)
            density.rotations.append((site, axes))
            mean[site], precision[site] = mean[site] @ axes, np.maximum(values, 1)
    return state._replace(mean=mean, precision=precision)


def settled(density: Density, state: State, steps: int) -> tuple[State, Array]:
    """With the Gaussian of the latents fitted at the state's parameters. Also its noise."""
    for _ in range(_REFRESHES):
        old, state = state.precision, _factorised(density, state)
        steady = np.quantile(abs(np.log(state.precision / old)), 0.95) < settings.STALE[0]
        z = _tempered(density, state) if steady else np.zeros((1, len(old)))
        state, moved = _descended(density, state, _residuals(state, z), steps)
        if steady and moved < 2:
            break
    return state._replace(change=moved / 2), z


def update(density: Density, state: State, steps: int) -> State:
    if not state.updates and density.uniform and not density.rotations:
        state = _rotated(density, state)
    state, z = settled(density, state, steps)
    state = _stepped(density, state, z) if len(state.t) else state
    return state._replace(updates=state.updates + 1)


def sample(
    density: Density, state: State, draws: int, rng: np.random.Generator, report: Report
) -> Draws:
    (problem, whitening), size = _coordinates(density, state), len(state.mean)
    count = population.size(problem.traits, len(state.t), draws)
    # The best-informed latents stand for what the data see, and others at random for the rest.
    half = settings.WATCHED_BINS // 2
    watched = np.r_[np.argsort(-state.precision)[:half], rng.choice(size, half)].astype(np.int32)
    target = Target(problem, whitening, problem.table, watched, None)  # type: ignore[arg-type]
    position = rng.standard_normal((count, len(state.t))), rng.standard_normal((count, size))
    cost = density.width + state.block.root.size // settings.BLOCK_COST
    chains = Chains(target, position, rng, cost, devices.Arithmetic(False, False))
    tuning = adaptation.init(state.t, state.marginal.covariance, settings.ACCEPTANCE[1])
    return population.rounds(chains, count, tuning, draws, report, float)
