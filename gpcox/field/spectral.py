"""The spectral GP: a stationary field on a torus, drawn by the Hartley transform."""

import functools
import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gpcox.arrays import Array, Module, namespace, static
from gpcox.field.bases import Basis, Seeds
from gpcox.field.hartley import even_transform, hartley, unfold
from gpcox.kernels.algebra import Kernel


def taps(share: Array, cubic: bool) -> dict[int, Array]:
    """Interpolation weights by node, at a `share` of the way from node 0 to node 1."""
    nodes = (-1, 0, 1, 2) if cubic else (0, 1)
    return {i: math.prod((share - j) / (i - j) for j in nodes if j != i) for i in nodes}


class Ring(Module):
    """One axis of the torus: `size` nodes, `spacing` apart, from the coordinate `first`."""

    first: float
    spacing: float
    response: Array  # by frequency, the share of a wave's power that survives binning
    size: int = static()

    def lags(self) -> Array:
        """The separations (images, size // 2 + 1) at which the kernel is summed."""
        return self.spacing * np.arange(self.size // 2 + 1)[None]

    def emphasis(self) -> Array:
        """By frequency, the factor that undoes the blur of interpolating between nodes."""
        return np.ones(self.size // 2 + 1)

    def to_cells(self, values: Array) -> Array:
        """From nodes to cell centres, along the last axis."""
        raise NotImplementedError


class Padded(Ring):
    """A node at every `stride`-th cell centre, and then padding."""

    cells: int = static()
    stride: int = static()
    cubic: bool = static()  # the interpolation between nodes, which is otherwise linear

    @property
    def used(self) -> int:
        return math.ceil((self.cells - 1) / self.stride) + 1

    @property
    def gap(self) -> float:
        """The distance from the last cell, round the back, to the first."""
        return (self.size - (self.cells - 1) / self.stride) * self.spacing

    def lags(self) -> Array:
        # Summing over the neighbouring images keeps the covariance smooth where the ring closes.
        images = self.size * np.array([[-1], [0], [1]])
        return self.spacing * (np.arange(self.size // 2 + 1) + images)

    def emphasis(self) -> Array:
        blur = 0 if self.cubic else (1 - self.stride**-2) / 3
        return 1 + blur * np.sin(np.pi * np.fft.rfftfreq(self.size)) ** 2

    def to_cells(self, values: Array) -> Array:
        if self.stride > 1:
            xp, weights = namespace(values), taps(np.arange(self.stride) / self.stride, self.cubic)
            near = [xp.roll(values, -node, -1)[..., : self.used] for node in weights]
            blend = np.stack(list(weights.values())).astype(values.dtype)
            values = (xp.stack(near, -1) @ blend).reshape(*values.shape[:-1], -1)
        return values[..., : self.cells]


class Cycle(Ring):
    """One period of a season, wound round the cells as often as it takes."""

    left: Array  # the node before each cell centre
    share: Array  # and how far past that node the centre lies

    def to_cells(self, values: Array) -> Array:
        xp = namespace(values)
        rise = xp.roll(values, -1, -1) - values
        return values[..., self.left] + self.share * rise[..., self.left]


class Tiled(Ring):
    """A season of a whole number of cells, which needs only copying. Clock changes cut it."""

    runs: tuple[tuple[int, int], ...] = static()  # the first node and length of each stretch

    def to_cells(self, values: Array) -> Array:
        xp, parts = namespace(values), []
        for first, length in self.runs:
            shape = (*values.shape[:-1], (first + length) // self.size + 1, self.size)
            repeated = xp.broadcast_to(values[..., None, :], shape).reshape(*shape[:-2], -1)
            parts.append(repeated[..., first : first + length])
        return xp.concatenate(parts, axis=-1)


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
    def _active(self) -> list[tuple[int, Any]]:
        return [(axis, ring) for axis, ring in enumerate(self.rings) if ring is not None]

    def spectrum(self, kernel: Kernel) -> Array:
        ndim, lags = len(self.shape), [0.0] * len(self.rings)
        for i, (axis, ring) in enumerate(self._active):
            lags[axis] = ring.lags().reshape(
                [-1 if j == i else 1 for j in range(ndim)]
                + [ring.size // 2 + 1 if j == i else 1 for j in range(ndim)]
            )
        value = kernel.at_lag(lags)
        xp = namespace(value)
        row = xp.asarray(value).sum(tuple(range(ndim)))
        power = even_transform(row, self.shape) / math.prod(self.shape)
        # Below the floor lies only rounding noise, which would have wild gradients.
        floor = max(xp.finfo(power.dtype).eps, 1e-13) * power.max()
        emphasis = functools.reduce(np.multiply.outer, [r.emphasis() for _, r in self._active], 1.0)
        return xp.sqrt(xp.maximum(power, floor)) * emphasis

    def amplitude(self, spectrum: Array) -> Array:
        return unfold(spectrum, self.shape)

    def nodes(self, coefficients: Array) -> Array:
        return hartley(coefficients, len(self.shape))

    def cells(self, coefficients: Array) -> Array:
        return self._to_cells(self.nodes(coefficients))

    def _to_cells(self, values: Array) -> Array:
        xp, lead = namespace(values), values.shape[: values.ndim - len(self.shape)]
        values = values.reshape(*lead, *[1 if ring is None else ring.size for ring in self.rings])
        for axis, ring in self._active:
            axis += len(lead)
            values = xp.moveaxis(ring.to_cells(xp.moveaxis(values, axis, -1)), -1, axis)
        return values

    def gain(self, weights: Array) -> Array:
        gain = weights.sum(tuple(range(1, weights.ndim)))
        for _, ring in self._active:
            gain = gain[..., None] * ring.response
        return gain

    def gram(self, weights: Array, modes: Array) -> Array:
        """`columns' diag(weights) columns` for flat `modes`, from a single FFT of the weights."""
        flat = tuple(axis for axis, ring in enumerate(self.rings) if ring is None)
        to_nodes = jax.linear_transpose(self._to_cells, jnp.zeros(self.shape))
        waves = jnp.fft.fftn(to_nodes(weights.sum(flat, keepdims=True))[0]).ravel()
        difference: Array = 0
        total: Array = 0
        for index, size in zip(jnp.unravel_index(modes, self.shape), self.shape):
            below, above = index[:, None] - index, index[:, None] + index
            difference = difference * size + jnp.where(below < 0, below + size, below)
            total = total * size + jnp.where(above >= size, above - size, above)
        return waves.real[difference] - waves.imag[total]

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
        values = _interpolate(self.nodes(self.coefficients(latents, spectrum)), nodes, self.cubic)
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
