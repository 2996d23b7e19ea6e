"""Maps between arrays, with the transposes that NumPy cannot find by itself.

Every map takes arrays with any leading axes, such as one of draws, in NumPy or JAX.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from gpcox.backend.arrays import Array, Module, namespace, sparse_product, static


class Map(Module):
    """A smooth function from coefficients (..., size) to values (..., groups, places).

    The values may have length 1 along an axis on which they do not vary.
    """

    def linearise(self, x: Array) -> tuple[Array, LinearMap]:
        """The values at `x`, and the Jacobian there."""
        raise NotImplementedError


class LinearMap(Map):
    def apply(self, x: Array) -> Array:
        raise NotImplementedError

    def transpose(self, y: Array) -> Array:
        """`y` has its full shape, whether or not the values vary along every axis."""
        raise NotImplementedError

    def gain(self, weights: Array) -> Array:
        """Roughly `sum(weights * column^2)` for each column of the map."""
        raise NotImplementedError

    def linearise(self, x: Array) -> tuple[Array, LinearMap]:
        return self.apply(x), self


def sum_to(y: Array, shape: tuple[int, ...]) -> Array:
    """The transpose of broadcasting the last axes from `shape`."""
    axes = tuple(axis for axis, n in enumerate(shape, -len(shape)) if n == 1 != y.shape[axis])
    return y.sum(axes, keepdims=True) if axes else y


class Dense(LinearMap):
    """A few columns, of shape (..., size, groups, places)."""

    columns: Array

    def apply(self, x: Array) -> Array:
        if x.shape[-1] == 1:  # the usual case, where a product is much the quickest
            return x[..., None] * self.columns[..., 0, :, :]
        *lead, size, rows, places = self.columns.shape
        product = x[..., None, :] @ self.columns.reshape(*lead, size, -1)
        return product.reshape(*product.shape[:-2], rows, places)

    def transpose(self, y: Array) -> Array:
        y = sum_to(y, self.columns.shape[-2:])
        columns = self.columns.reshape(*self.columns.shape[:-2], -1)
        return (columns @ y.reshape(*y.shape[:-2], -1, 1))[..., 0]

    def gain(self, weights: Array) -> Array:
        return Dense(self.columns**2).transpose(weights)


class Sparse(LinearMap):
    """A sparse matrix, whose rows run over the flattened `shape`."""

    rows: Array
    columns: Array
    entries: Array
    shape: tuple[int, ...] = static()
    size: int = static()

    @classmethod
    def of(cls, rows: Any, columns: Any, entries: Any, shape: tuple[int, ...], size: int) -> Sparse:
        """Entries in the same place add up."""
        from scipy import sparse

        rows, columns, entries = (a.ravel() for a in np.broadcast_arrays(rows, columns, entries))
        matrix = sparse.csr_array((entries, (rows, columns)), (math.prod(shape), size), float)
        matrix.eliminate_zeros()
        matrix = matrix.tocoo()
        return cls(*(i.astype(np.int32) for i in matrix.coords), matrix.data, shape, size)  # type: ignore[call-arg]

    def apply(self, x: Array) -> Array:
        values = sparse_product(self.rows, self.columns, self.entries, math.prod(self.shape), x)
        return values.reshape(*x.shape[:-1], *self.shape)

    def transpose(self, y: Array) -> Array:
        y = sum_to(y, self.shape).reshape(*y.shape[: -len(self.shape)], -1)
        return sparse_product(self.columns, self.rows, self.entries, self.size, y)

    def gain(self, weights: Array) -> Array:
        return self.replace(entries=self.entries**2).transpose(weights)


class Centred(LinearMap):
    """Another map, applied to the coefficients less their mean."""

    inner: LinearMap

    def apply(self, x: Array) -> Array:
        return self.inner.apply(x - x.mean(-1, keepdims=True))

    def transpose(self, y: Array) -> Array:
        x = self.inner.transpose(y)
        return x - x.mean(-1, keepdims=True)

    def gain(self, weights: Array) -> Array:
        return self.inner.gain(weights)


class Weighted(LinearMap):
    """Another map, with its values multiplied by `weights`."""

    inner: Any
    weights: Array

    def linearise(self, x: Array) -> tuple[Array, LinearMap]:
        values, jacobian = self.inner.linearise(x)
        return self.weights * values, Weighted(jacobian, self.weights)

    def apply(self, x: Array) -> Array:
        return self.weights * self.inner.apply(x)

    def transpose(self, y: Array) -> Array:
        return self.inner.transpose(self.weights * y)

    def gain(self, weights: Array) -> Array:
        return self.inner.gain(self.weights**2 * weights)


def is_linear(function: Map) -> bool:
    if isinstance(function, Weighted):
        return is_linear(function.inner)
    return isinstance(function, LinearMap)


def flat(x: Array, ndim: int) -> Array:
    """The last `ndim` axes as one."""
    return x.reshape(*x.shape[: x.ndim - ndim], -1)


def join(parts: list[Array]) -> Array:
    """End to end along the last axis."""
    return parts[0] if len(parts) == 1 else namespace(*parts).concatenate(parts, -1)
