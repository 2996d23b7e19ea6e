"""The spectral GP: a stationary field on a torus, drawn by the Hartley transform."""

from __future__ import annotations

import functools
import itertools
import math
from typing import Any

import numpy as np

from gpcox.backend.arrays import Array, namespace
from gpcox.backend.hartley import even_transform, hartley, unfold
from gpcox.backend.maps import LinearMap, Sparse
from gpcox.kernels.algebra import Kernel
from gpcox.priors.parameters import Values, bind
from gpcox.terms.bases import Basis, Seeds
from gpcox.terms.rings import Padded, Tiled, taps


class Torus(Basis):
    """A stationary term. It is constant along any axis of the grid whose ring is None."""

    rings: tuple[Any, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(ring.size for ring in self.rings if ring is not None)

    @property
    def cubic(self) -> list[bool]:
        return [getattr(ring, "cubic", False) for _, ring in self._active]

    @property
    def snapped(self) -> bool:
        return any(isinstance(ring, Tiled) for ring in self.rings)

    @property
    def _active(self) -> list[tuple[int, Any]]:
        return [(axis, ring) for axis, ring in enumerate(self.rings) if ring is not None]

    def spectrum(self, kernel: Kernel, values: Values = ()) -> Array:
        ndim, lags = len(self.shape), [0.0] * len(self.rings)
        for i, (axis, ring) in enumerate(self._active):
            lags[axis] = ring.lags().reshape(
                [-1 if j == i else 1 for j in range(ndim)]
                + [ring.size // 2 + 1 if j == i else 1 for j in range(ndim)]
            )
        covariance = bind(kernel, [v[(..., *[None] * 2 * ndim)] for v in values]).at_lag(lags)
        xp = namespace(covariance)
        row = xp.asarray(covariance).sum(tuple(range(-2 * ndim, -ndim)))
        power = even_transform(row, self.shape)
        # Below the floor lies only rounding noise, which would have wild gradients.
        peak = power.max(tuple(range(-ndim, 0)), keepdims=True)
        power = xp.maximum(power, max(xp.finfo(power.dtype).eps, 1e-13) * peak)
        kept = [ring.kept[: ring.size // 2 + 1] for _, ring in self._active]
        blur = functools.reduce(np.multiply.outer, kept, np.sqrt(math.prod(self.shape)))
        return xp.sqrt(power) / blur.astype(power.dtype)

    def amplitude(self, spectrum: Array) -> Array:
        return unfold(spectrum, self.shape)

    def nodes(self, coefficients: Array) -> Array:
        return hartley(coefficients, len(self.shape))

    def cells(self, coefficients: Array) -> Array:
        values, ndim = self.nodes(coefficients), len(self.rings)
        lead = values.shape[: values.ndim - len(self.shape)]
        values = values.reshape(*lead, *[1 if ring is None else ring.size for ring in self.rings])
        for axis, ring in reversed(self._active):  # the last axis is the slow one to interpolate
            values = ring.to_cells(values, axis - ndim)
        return values

    def _marginal(self, values: Array) -> Array:
        flat = tuple(axis for axis, ring in enumerate(self.rings, -len(self.rings)) if ring is None)
        if flat == (-1,):  # a product with ones is much the quickest sum over a short last axis
            ones = np.ones(values.shape[-1], values.dtype)
            return (values.reshape(-1, len(ones)) @ ones).reshape(values.shape[:-1])
        return values.sum(flat) if flat else values

    def transpose(self, values: Array) -> Array:
        return self.nodes(self.from_cells(values))

    def from_cells(self, values: Array) -> Array:
        """Share out values on the cells among the nodes."""
        values = self._marginal(values)
        for axis, (_, ring) in enumerate(self._active, -len(self.shape)):
            values = ring.from_cells(values, axis)
        return values

    def gain(self, weights: Array) -> Array:
        gain = weights.sum(tuple(range(1, weights.ndim)))
        for _, ring in self._active:
            gain = gain[..., None] * (ring.response * ring.kept**2)
        return gain

    def gram(self, weights: Array, modes: Array) -> Array:
        """`columns' diag(weights) columns` for one copy's flat `modes`.

        The product of two waves is the sum of two more, so one transform gives all the pairs.
        """
        waves, kept, index = self._marginal(weights), np.ones(len(modes)), 0 * modes
        places = zip(self._active, np.unravel_index(modes, self.shape))
        for axis, ((_, ring), place) in enumerate(places, -len(self.shape)):
            # Centred on frequency 0, the flat index of the waves is linear in the frequency.
            frequency = (place + ring.size // 2) % ring.size - ring.size // 2
            reach = 2 * abs(frequency).max()
            waves = ring.waves(waves, axis).take(np.arange(-reach, reach + 1), axis, mode="wrap")
            kept, index = kept * ring.kept[place], index * (2 * reach + 1) + frequency
        centred = index[:, None] + waves.size // 2
        gram = waves.real.take(centred - index) - waves.imag.take(centred + index)
        return gram * kept * kept[:, None]

    def at(self, latents: Array, spectrum: Array, x: Array, clock: Array, seeds: Seeds) -> Array:
        ndim = len(self.shape)
        nodes = np.zeros((len(x), ndim))
        tiles = np.full((len(x), ndim), np.inf)  # infinite on the axes where a point is inside
        trust = np.ones(len(x))
        for i, (axis, ring) in enumerate(self._active):
            nodes[:, i] = (x if isinstance(ring, Padded) else clock)[:, axis] - ring.first
            nodes[:, i] /= ring.spacing
            if isinstance(ring, Padded):
                margin = (ring.size - ring.used) // 2
                beyond = np.maximum(-nodes[:, i], nodes[:, i] - ring.used + 1) - 0.501
                tiles[beyond > 0, i] = (nodes[beyond > 0, i] + margin) // ring.size
                trust *= np.cos(np.pi / 2 * np.clip(2 * beyond / max(margin, 1), 0, 1)) ** 2
        coefficients = self.shaped(self.coefficients(latents, spectrum))
        values = _interpolate(self.nodes(coefficients), nodes, self.cubic)
        outside = np.isfinite(tiles).any(axis=1)
        for tile in np.unique(tiles[outside], axis=0) if outside.any() else ():
            chosen = (tiles == tile).all(axis=1)
            field, corner = self._unrolled(latents, spectrum, tile, seeds)
            line = _interpolate(field, nodes[chosen] - corner, self.cubic)
            values[..., chosen] = line + trust[chosen] * (values[..., chosen] - line)
        return values

    def _unrolled(self, latents: Array, spectrum: Array, tile: Array, seeds: Seeds) -> Any:
        """The field around one tile of unbounded space, and the node at its corner.

        The field is a filter applied to white noise. Cut open in the middle of its padding, the
        torus gives the noise of tile 0. Every other tile gets fresh noise, so nothing wraps round.
        """
        ndim, root = len(self.shape), math.sqrt(math.prod(self.shape))
        opened = np.isfinite(tile)
        sizes = np.array(self.shape)
        margins = [(r.size - r.used) // 2 if o else 0 for (_, r), o in zip(self._active, opened)]
        home, axes = np.where(opened, tile, 0).astype(int), tuple(range(-ndim, 0))
        shape = tuple(sizes * (1 + 2 * opened))
        noise = np.empty((len(latents), self.copies, *shape))
        for shift in itertools.product(*[(-1, 0, 1) if o else (0,) for o in opened]):
            if any(index := home + shift):
                key = (2 * abs(index) - (index < 0)).tolist()
                rngs = (np.random.default_rng([*seed, *key]) for seed in seeds)
                white = np.stack([rng.standard_normal((self.copies, *sizes)) for rng in rngs])
            else:
                white = hartley(latents.reshape(-1, self.copies, *sizes), ndim) / root
            block: list[Any] = [slice(s, s + n) for s, n in zip((shift + opened) * sizes, sizes)]
            noise[(..., *block)] = np.roll(white, margins, axes)
        kernel = even_transform(spectrum.astype(float), self.shape) / root
        kernel = np.pad(kernel, [(0, 0)] + [(0, m // 2 - n // 2) for m, n in zip(shape, sizes)])
        response = unfold(even_transform(kernel, shape), shape)[:, None] / math.prod(shape)
        return hartley(response * hartley(noise, ndim), ndim), (home - opened) * sizes - margins


class Interpolated(LinearMap):
    """A torus of one axis, read between its nodes."""

    torus: Torus
    matrix: Sparse

    @classmethod
    def of(cls, torus: Any, x: np.ndarray) -> Interpolated:
        (ring,), rows = torus.rings, np.arange(x.size).reshape(*x.shape, 1)
        if ring is None:
            return cls(torus, Sparse.of(rows, 0, 1.0, x.shape, 1))
        left, share = np.divmod((x - ring.first) / ring.spacing, 1)
        weights = taps(share, torus.cubic[0])
        nodes = (left[..., None].astype(int) + list(weights)) % ring.size
        entries = np.stack(list(weights.values()), -1)
        return cls(torus, Sparse.of(rows, nodes, entries, x.shape, ring.size))

    def apply(self, x: Array) -> Array:
        return self.matrix.apply(self.torus.nodes(x))

    def transpose(self, y: Array) -> Array:
        return self.torus.nodes(self.matrix.transpose(y))

    def gain(self, weights: Array) -> Array:
        return np.full(self.torus.size, weights.sum())


def _interpolate(values: Array, nodes: Array, cubic: list[bool]) -> Array:
    """Periodic interpolation of (draws, copies, *shape) at (n, ndim) node positions."""
    left, flat = np.floor(nodes).astype(int), values.reshape(*values.shape[:2], -1)
    result = np.zeros((*values.shape[:2], len(nodes)))
    weights = [taps(share, kind) for share, kind in zip((nodes - left).T, cubic)]
    for corner in itertools.product(*weights):
        weight = math.prod(along[node] for along, node in zip(weights, corner))
        if np.any(abs(weight) > 1e-9):
            index = corner and np.ravel_multi_index((left + corner).T, values.shape[2:], "wrap")
            result += weight * np.take(flat, index if corner else [0], axis=-1)
    return result
