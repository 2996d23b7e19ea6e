"""Coordinates `(u, z)` in which the whole posterior is nearly a standard normal.

`u` stands for the parameters and `z` for the field. The map is exact and has a known
Jacobian, so a poor fit costs a sampler time but no accuracy. With amplitudes `a(t)`, gain `g` and
`w = (1 + a^2 g)^(-1/2)`, mode by mode,

    t = centre + spread u,    xi = w (a w source + response (t - anchor) + root z).
"""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import numpy as np

from gpcox.backend.arrays import Array, namespace, with_columns
from gpcox.inference import settings
from gpcox.inference.gaussian import Gaussian, Marginal
from gpcox.inference.problem import Jacobian, Problem
from gpcox.inference.root import Root
from gpcox.inference.table import Table


class Point(NamedTuple):
    t: Array
    latents: Array
    spectra: tuple[Array, ...]


def excess_at(problem: Problem, u: Array, z: Array, point: Point, eta: Array) -> Array:
    """The negative log posterior at the `point`, less the standard normal's at `(u, z)`."""
    xp, (t, latents, _) = namespace(u, z), point
    prior = xp.vecdot(latents - z, latents + z) + xp.vecdot(t - u, t + u)
    return problem.energy(eta, t) + prior / 2


def differentiate(evaluate: Any, problem: Problem, u: Array, z: Array) -> Any:
    """What `evaluate` gives, and the gradient of its excess by JAX."""

    def total(position: Any) -> Any:
        values = evaluate(problem, *position)
        return values[0].sum(), values

    gradient, values = jax.grad(total, has_aux=True)((u, z))
    return *values, gradient


class _Parts(NamedTuple):
    latents: Array
    free: Array
    width: Array
    lean: Array
    shrink: Array
    room: Array
    inner: Array
    bend: Array


class Whitening(NamedTuple):
    centre: Array  # t = centre + spread @ u
    spread: Array
    anchor: Array  # the t at which the Gaussian was fitted
    span: Array  # how far from there a linear term in t is trusted
    gain: Array
    sharpness: Array  # the root of the metric's diagonal at the anchor
    source: Array  # the mean is amplitude * source / diagonal, mode by mode
    response: Array  # and this is what that misses, to first order in t
    leverage: Array  # of t on the log of the gain
    modes: Array
    root: Root
    freedom: Array  # the share of each whitened mode of the block that answers to the prior
    baseline: Array  # the energy at the anchor, less which single precision can hold the excess

    @classmethod
    def of(cls, fit: Gaussian) -> Whitening:
        _, t, scale, mean, *_ = fit.centre
        return cls.around(
            t, scale, mean, fit.solver.preconditioner, fit.marginal, fit.centre.energy
        )

    @classmethod
    def around(
        cls, t: Array, scale: Array, mean: Array, block: Any, marginal: Marginal, energy: Array
    ) -> Whitening:
        modes, root, diagonal, gain, *_ = block
        information = 1 + scale**2 * gain
        sharpness = np.sqrt(information)
        source = mean * information / scale
        span = settings.TRUSTED_SPAN * np.sqrt(np.diag(marginal.covariance))
        seen = (1 / diagonal[modes] - 1) / np.maximum(information[modes] - 1, 1e-9)
        freedom = root.squared().transpose(np.clip(1 - seen, 0, 0.99))
        spread, root = np.linalg.cholesky(marginal.covariance), root.scaled(sharpness[modes])
        following = (source, marginal.response, marginal.leverage)
        return cls(t, spread, t, span, gain, sharpness, *following, modes, root, freedom, energy)

    def whiten(self, residuals: np.ndarray) -> np.ndarray:
        """The `z` of residuals drawn at the anchor."""
        z = residuals * self.sharpness
        z[:, self.modes] = self.root.solve(z[:, self.modes])
        return z

    def parameters(self, u: Array) -> Array:
        return self.centre + u @ self.spread.T

    def _map(self, t: Array, scale: Array, z: Array) -> _Parts:
        xp = namespace(t, z)
        bend = xp.tanh((t - self.anchor) / self.span)
        boosted = scale * xp.exp((self.span * bend) @ self.leverage)[..., None]
        # Modes that the data fix keep their coefficient as t moves; the others keep their latent.
        free = 1 / (1 + scale * boosted * self.gain)
        width = xp.sqrt(free)
        # Within the block, the combinations that live in the padding follow the prior.
        shrink = free.take(self.modes, -1) * self.sharpness[self.modes] ** 2
        room = 1 / xp.sqrt(1 + (shrink - 1) * self.freedom)
        inner = z.take(self.modes, -1) * room
        lean = boosted * width * self.source
        white = with_columns(z.copy(), self.modes, self.root.apply(inner))
        white += lean
        white += (self.span * bend) @ self.response
        return _Parts(width * white, free, width, lean, shrink, room, inner, bend)

    def place(self, problem: Problem, u: Array, z: Array) -> Point:
        t = self.parameters(u)
        spectra = problem.spectra(t)
        return Point(t, self._map(t, problem.amplitude(t, spectra), z).latents, spectra)

    def evaluate(self, problem: Problem, u: Array, z: Array) -> tuple[Array, Point, Array]:
        """The excess, which is the negative log posterior less the standard normal's.

        Also the point and its `eta`.
        """
        return self._evaluate(problem, u, z, None)[:3]

    def with_force(self, problem: Problem, u: Array, z: Array, table: Table | None) -> Any:
        """As `evaluate`, and the excess's gradient: by the `table`'s slopes, or else by JAX."""
        if table is None:
            return differentiate(self.evaluate, problem, u, z)
        *values, path = self._evaluate(problem, u, z, None)
        return *values, self._back(problem, table, (u, z), *path)

    def force(self, problem: Problem, u: Array, z: Array, table: Table | None) -> Any:
        """The gradient alone, with the amplitudes too from the `table` if there is one."""
        if table is None:
            return self.with_force(problem, u, z, None)[3]
        path = self._forward(problem, z, (t := self.parameters(u)), table.amplitude(t))
        return self._back(problem, table, (u, z), *path)

    def table_error(self, problem: Problem, u: Array, z: Array, table: Table) -> Array:
        return self._evaluate(problem, u, z, table)[0] - self.evaluate(problem, u, z)[0]

    def _forward(self, problem: Problem, z: Array, t: Array, scale: Array) -> Any:
        parts = self._map(t, scale, z)
        return scale, parts, *problem.linearise(scale * parts.latents)

    def _evaluate(self, problem: Problem, u: Array, z: Array, table: Table | None) -> Any:
        xp, t = namespace(u, z), self.parameters(u)
        spectra = problem.spectra(t)
        scale = problem.amplitude(t, spectra) if table is None else table.amplitude(t)
        path = self._forward(problem, z, t, scale)
        _, parts, eta, _ = path
        log_volume = xp.log(parts.width * self.sharpness).sum(-1) + xp.log(parts.room).sum(-1)
        point = Point(t, parts.latents, spectra)
        return excess_at(problem, u, z, point, eta) - self.baseline - log_volume, point, eta, path

    def _back(
        self,
        problem: Problem,
        table: Table,
        position: tuple[Array, Array],
        scale: Array,
        parts: _Parts,
        eta: Array,
        jacobian: Jacobian,
    ) -> tuple[Array, Array]:
        """The chain rule through `_map`. Each `by_x` is the energy's gradient in `x`."""
        (u, z), xi, t = position, parts.latents, self.parameters(position[0])
        score, by_noise = problem.gradients(eta, t)
        by_own = scale * jacobian.transpose(-score)
        by_xi = xi + by_own
        by_white = parts.width * by_xi
        by_inner = self.root.transpose(by_white.take(self.modes, -1))
        by_log_lean = by_white * parts.lean
        by_log_shrink = (1 - by_inner * parts.inner) * parts.room**2 * parts.shrink * self.freedom
        by_log_width = by_xi * xi + by_log_lean - 1
        block = by_log_width.take(self.modes, -1) + by_log_shrink
        by_root_gain = (parts.free - 1) * with_columns(by_log_width, self.modes, block)
        by_offset = by_white @ self.response.T
        if problem.traits.noise_parameters:
            by_offset += (by_log_lean + by_root_gain / 2).sum(-1)[..., None] * self.leverage
        by_t = table.pull(t, by_root_gain + by_log_lean + by_own * xi)
        by_t += by_offset * (1 - parts.bend**2) + t + by_noise
        return by_t @ self.spread - u, with_columns(by_white, self.modes, by_inner * parts.room) - z
