"""The axes of a torus: where their nodes lie, and the way from nodes to cells and back."""

import functools
import math

import numpy as np

from gpcox.backend.arrays import Array, Module, cut, fft, namespace, pad, sparse_product, static

_SHORT = (160, 512)  # nodes and cells, up to which one dense product is the quickest
_BLOCK = 8  # nodes interpolated by one matrix product


def taps(share: Array, cubic: bool) -> dict[int, Array]:
    """Interpolation weights by node, at a `share` of the way from node 0 to node 1."""
    nodes = (-1, 0, 1, 2) if cubic else (0, 1)
    return {i: math.prod((share - j) / (i - j) for j in nodes if j != i) for i in nodes}


@functools.cache
def _blend(stride: int, cubic: bool) -> np.ndarray:
    """The matrix to a block's cells from its nodes, with one node before it and two after."""
    left, offset = np.divmod(np.arange(_BLOCK * stride), stride)
    matrix = np.zeros((len(left), _BLOCK + 3))
    for node, weights in taps(offset / stride, cubic).items():
        matrix[range(len(left)), left + node + 1] = weights
    return matrix


@functools.lru_cache(64)
def _kept(size: int, stride: int, cubic: bool) -> np.ndarray:
    """By frequency, the share of a wave's root mean square that survives interpolation."""
    share, angle = (np.arange(min(stride, 16)) / min(stride, 16))[:, None], np.fft.fftfreq(size)
    wave = sum(w * np.exp(2j * np.pi * angle * node) for node, w in taps(share, cubic).items())
    return np.sqrt(np.mean(abs(wave) ** 2, axis=0))


@functools.lru_cache(64)
def _dense(size: int, cells: int, stride: int, cubic: bool) -> np.ndarray:
    """The matrix to all cells from all nodes."""
    left, offset = np.divmod(np.arange(cells), stride)
    matrix = np.zeros((cells, size))
    for node, weights in taps(offset / stride, cubic).items():
        matrix[range(cells), (left + node) % size] += weights
    return matrix


def _multiply(matrix: np.ndarray, x: Array, axis: int) -> Array:
    matrix, after = matrix.astype(x.dtype), x.shape[axis:][1:]
    if math.prod(after) == 1:
        product = x.reshape(-1, x.shape[axis]) @ matrix.T
    else:
        product = matrix @ x.reshape(-1, x.shape[axis], math.prod(after))
    return product.reshape(*x.shape[:axis], len(matrix), *after)


def _regroup(x: Array, first: int, last: int, *sizes: int) -> Array:
    """Reshape the axes from `first` to `last`."""
    return x.reshape(*x.shape[:first], *sizes, *x.shape[last:][1:])


class Ring(Module):
    """One axis of the torus: `size` nodes, `spacing` apart, from the coordinate `first`.

    An `axis` is counted from the end.
    """

    first: float
    spacing: float
    response: Array  # by frequency, the share of a wave's power that survives binning
    size: int = static()

    def lags(self) -> Array:
        """The separations (images, size // 2 + 1) at which the kernel is summed."""
        steps = np.arange(self.size // 2 + 1) + self.size * np.array(self.images)[:, None]
        kind = float if namespace(self.spacing) is np else np.result_type(self.spacing)
        return self.spacing * steps.astype(kind)

    @property
    def images(self) -> tuple[int, ...]:
        return (0,)

    @property
    def kept(self) -> np.ndarray:
        """By frequency, the share of a wave's amplitude that reaches the cells."""
        return np.ones(self.size)

    def to_cells(self, values: Array, axis: int) -> Array:
        """From nodes to cell centres."""
        raise NotImplementedError

    def from_cells(self, values: Array, axis: int) -> Array:
        """The transpose of `to_cells`."""
        raise NotImplementedError

    def waves(self, values: np.ndarray, axis: int) -> np.ndarray:
        """The Fourier transform of values on the cells, at the ring's frequencies."""
        return fft(values).fft(self.from_cells(values, axis), axis=axis)


class Padded(Ring):
    """A node at every `stride`-th cell centre, and then padding."""

    cells: int = static()
    stride: int = static()
    cubic: bool = static()  # or else linear, which saved fits may have between nodes

    @property
    def used(self) -> int:
        return math.ceil((self.cells - 1) / self.stride) + 1

    @property
    def gap(self) -> float:
        """The distance from the last cell, round the back, to the first."""
        return (self.size - (self.cells - 1) / self.stride) * self.spacing

    @property
    def images(self) -> tuple[int, ...]:
        return (-1, 0, 1)  # the neighbours keep the covariance smooth where the ring closes

    @property
    def kept(self) -> np.ndarray:
        return _kept(self.size, self.stride, self.cubic)

    @property
    def _matrix(self) -> np.ndarray | None:
        short = self.stride > 1 and self.size <= _SHORT[0] and self.cells <= _SHORT[1]
        return _dense(self.size, self.cells, self.stride, self.cubic) if short else None

    @property
    def _blocks(self) -> int:
        return -(-self.cells // (_BLOCK * self.stride))

    def to_cells(self, values: Array, axis: int) -> Array:
        if (matrix := self._matrix) is not None:
            return _multiply(matrix, values, axis)
        if self.stride > 1:
            near = _BLOCK * np.arange(self._blocks)[:, None] + np.arange(-1, _BLOCK + 2)
            values = values.take(near % self.size, axis)
            values = _multiply(_blend(self.stride, self.cubic), values, axis)
            values = _regroup(values, axis - 1, axis, -1)
        return cut(values, axis, self.cells)

    def from_cells(self, values: Array, axis: int) -> Array:
        if self.stride == 1:
            return pad(values, axis, 0, self.size - self.cells)
        if (matrix := self._matrix) is not None:
            return _multiply(matrix.T, values, axis)
        width = _BLOCK * self.stride
        values = pad(values, axis, 0, self._blocks * width - self.cells)
        values = _regroup(values, axis, axis, self._blocks, width)
        near = _multiply(_blend(self.stride, self.cubic).T, values, axis)
        # A block's last three nodes are the next one's first three.
        shared = pad(pad(cut(near, axis, _BLOCK, None), axis, 0, _BLOCK - 3), axis - 1, 1, 0)
        nodes = _regroup(pad(cut(near, axis, _BLOCK), axis - 1, 0, 1) + shared, axis - 1, axis, -1)
        rest = cut(nodes, axis, 1, self.size)
        return namespace(nodes).concatenate(
            [pad(rest, axis, 0, self.size - 1 - rest.shape[axis]), cut(nodes, axis, 1)], axis
        )

    def waves(self, values: np.ndarray, axis: int) -> np.ndarray:
        """Between nodes, this takes a mode for a pure wave, which it is wherever data inform it."""
        return fft(values).fft(values, self.size * self.stride, axis)


class Cycle(Ring):
    """One period of a season, wound round the cells as often as it takes."""

    left: Array  # the node before each cell centre
    share: Array  # and how far past that node the centre lies

    def _product(self, values: Array, axis: int, transpose: bool) -> Array:
        xp, count = namespace(values, self), len(self.left)
        cells = xp.arange(2 * count, dtype=np.int32) // 2
        nodes = xp.stack([self.left, (self.left + 1) % self.size], -1).ravel()
        entries = xp.stack([1 - self.share, self.share], -1).ravel()
        rows, columns, size = (nodes, cells, self.size) if transpose else (cells, nodes, count)
        product = sparse_product(rows, columns, entries, size, values.swapaxes(axis, -1))
        return product.swapaxes(axis, -1)

    def to_cells(self, values: Array, axis: int) -> Array:
        return self._product(values, axis, False)

    def from_cells(self, values: Array, axis: int) -> Array:
        return self._product(values, axis, True)


class Tiled(Ring):
    """A season of a whole number of cells, which needs only copying. Clock changes cut it."""

    runs: tuple[tuple[int, int], ...] = static()  # the first node and length of each stretch

    def to_cells(self, values: Array, axis: int) -> Array:
        xp, once, parts = namespace(values), _regroup(values, axis, axis, 1, self.size), []
        for first, length in self.runs:
            repeated = once.repeat((first + length) // self.size + 1, axis - 1)
            parts.append(cut(_regroup(repeated, axis - 1, axis, -1), axis, first, first + length))
        return xp.concatenate(parts, axis)

    def from_cells(self, values: Array, axis: int) -> Array:
        total, start = 0, 0
        for first, length in self.runs:
            run = cut(values, axis, start, start + length)
            run = pad(run, axis, first, -(first + length) % self.size)
            total += _regroup(run, axis, axis, -1, self.size).sum(axis - 1)
            start += length
        return total
