"""Amplitudes by interpolation, far quicker than from the kernel. They steer the chains.

The accept step uses the true amplitudes, so an error here costs time but no accuracy.
"""

from __future__ import annotations

import functools
import itertools
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg

from gpcox.backend import cores
from gpcox.backend.arrays import Array, namespace
from gpcox.backend.maps import join
from gpcox.inference import settings
from gpcox.inference.gaussian import Gaussian, amplitude


def _stretches(patterns: np.ndarray) -> tuple[tuple[Array, Array], ...]:
    """A parameter acts on one term's latents, so in a large model most of the patterns are 0."""
    acting: Array = abs(patterns) > 1e-9
    cuts = [0, patterns.shape[1]]
    if patterns.shape[1] >= settings.LARGE:
        cuts += [*acting.argmax(axis=1), *(cuts[1] - acting[:, ::-1].argmax(axis=1))]
    spans = itertools.starmap(slice, itertools.pairwise(sorted(set(cuts))))
    pairs = [(acting[:, span].any(axis=1), span) for span in spans]
    return tuple((np.eye(len(rows))[rows], patterns[rows, span]) for rows, span in pairs)


class Table(NamedTuple):
    """The log amplitudes as a sum of piecewise-linear curves, one in each parameter."""

    scale: Array  # the amplitudes at the fitted parameters
    low: Array  # by parameter: its first knot,
    step: Array  # the distance between its knots,
    pieces: Array  # their number less one,
    first: Array  # and the first one's row
    rows: Array  # (knots, patterns)
    patterns: tuple[tuple[Array, Array], ...]  # by stretch of latents: which act, and those there

    @classmethod
    def of(cls, fit: Gaussian) -> Table:
        problem, t, scale, *_ = fit.centre
        at, gain = functools.partial(amplitude, problem), fit.solver.preconditioner.gain
        return cls.spanning(at, t, fit.marginal.covariance, scale, gain, fit.informed)

    @classmethod
    def spanning(
        cls, at: Any, t: Array, covariance: Array, scale: Array, gain: Array, informed: float
    ) -> Table:
        """Of the amplitudes `at` any parameters, which are `scale` at `t`."""
        reach = settings.TABLE_REACH * np.sqrt(np.diag(covariance))
        # The energy errs by the step's square, times the root of the number of informed modes.
        wanted = np.ceil(5 * reach * (1 + informed) ** 0.25)
        pieces = 2 * np.clip(wanted, 2, np.clip(settings.TABLE_VALUES // len(gain), 4, 40)).astype(
            np.int32
        )
        # Far weaker modes than this exert no force, and are often only rounding noise.
        floor = 1e-5 * np.minimum(1 / (gain + 1e-300), 1.0) + 1e-300
        rows, patterns = [np.zeros((0, 0))], [np.zeros((0, len(gain)))]
        for line, count in zip(np.diag(reach), pieces):
            knots = t + np.linspace(-line, line, count + 1)
            batches = np.array_split(knots, min(count + 1, 1 + count * len(gain) // cores.PIECE))
            power = np.concatenate(cores.each(at, batches)) ** 2
            curve = np.log((power + floor) / (scale**2 + floor)) / 2
            # Where it matters, a curve lies along very few patterns over the latents.
            values, vectors = np.linalg.eigh(curve * np.minimum(power.max(0) * gain, 1) @ curve.T)
            rows.append(vectors[:, values > 1e-3])
            patterns.append(rows[-1].T @ curve)
        first = np.cumsum(pieces + 1, dtype=np.int32) - pieces - 1
        arrays = (scipy.linalg.block_diag(*rows), _stretches(np.concatenate(patterns)))
        return cls(scale, t - reach, 2 * reach / pieces, pieces, first, *arrays)

    def _pieces(self, t: Array) -> tuple[Array, Array]:
        """By parameter, the weights of the patterns and their slopes."""
        xp, place = namespace(t), (t - self.low) / self.step
        index = xp.minimum(xp.maximum(place.astype(np.int32), 0), self.pieces - 1)
        left = self.rows[self.first + index]
        rise = self.rows[self.first + index + 1] - left
        return left + (place - index.astype(t.dtype))[..., None] * rise, rise

    def amplitude(self, t: Array) -> Array:
        weights = self._pieces(t)[0].sum(-2)
        logs = join([weights @ acting.T @ own for acting, own in self.patterns])
        return self.scale * namespace(t).exp(logs)

    def pull(self, t: Array, gradient: Array) -> Array:
        """From a gradient in the log amplitudes to one in `t`."""
        by_pattern: Array = 0
        first = 0
        for acting, own in self.patterns:
            by_pattern += gradient[..., first : first + own.shape[1]] @ own.T @ acting
            first += own.shape[1]
        return (self._pieces(t)[1] * by_pattern[..., None, :]).sum(-1) / self.step
