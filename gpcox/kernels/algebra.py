"""The kernel interface, and the ways to combine kernels."""

from __future__ import annotations

import dataclasses
import itertools
import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from gpcox.backend.arrays import Array, Module, namespace, static

Columns = Sequence[Array]  # one array per input dimension; they broadcast against each other

# How a stationary kernel behaves far out along an axis. A number stands for an exact period.
FLAT, DECAYS, PERSISTS = "flat", "decays", "persists"


class Kernel(Module):
    """A covariance function. Combine kernels with `+`, `*`, `**` and the methods below."""

    __array_ufunc__ = None  # so that a NumPy number times a kernel is a kernel

    def covariance(self, a: Columns, b: Columns) -> Array:
        """Covariance between points `a` and `b`, elementwise."""
        raise NotImplementedError

    def far(self, axis: int) -> Any:
        """`FLAT`, `DECAYS`, `PERSISTS` or a period. None if the kernel is not stationary."""
        return None

    def summands(self) -> list[Kernel]:
        """Kernels that add up to this one, none of them a sum."""
        return [self]

    def __call__(self, x1: Any, x2: Any = None) -> Array:
        """The (n, m) covariance matrix of points (n,) or (n, d) and (m,) or (m, d)."""
        for leaf in self.leaves():
            leaf.require_numbers()
        xp = namespace(self, x1, x2)
        a, b = (xp.asarray(x, dtype=float) for x in (x1, x1 if x2 is None else x2))
        a, b = (x.reshape(-1, 1) if x.ndim < 2 else x for x in (a, b))
        if a.shape[1:] != b.shape[1:] or a.ndim != 2:
            raise ValueError(f"Points of shapes {a.shape} and {b.shape} differ in dimension.")
        if xp is not np:
            return self.matrix(a, b)
        # NumPy keeps every intermediate, so go by blocks. A user's kernel may call JAX.
        with jax.enable_x64(True):
            blocks = np.array_split(a, 1 + len(a) * len(b) // 200_000)
            return np.concatenate([self.matrix(block, b) for block in blocks])

    def matrix(self, a: Array, b: Array) -> Array:
        """`__call__` without its checks, for points (n, d) and (m, d)."""
        value = self.covariance(tuple(a.T[:, :, None]), tuple(b.T[:, None, :]))
        return namespace(value).broadcast_to(value, (len(a), len(b)))

    def at_lag(self, lags: Columns) -> Array:
        """A stationary kernel's value at the given separations."""
        return self.covariance(lags, [0.0] * len(lags))

    def leaves(self) -> list[Leaf]:
        """The named families inside this kernel, from left to right."""
        return jax.tree.leaves(self, is_leaf=lambda node: isinstance(node, Leaf))

    def map_leaves(self, function: Callable[[Any], Kernel]) -> Kernel:
        return jax.tree.map(function, self, is_leaf=lambda node: isinstance(node, Leaf))

    def __add__(self, other: Kernel | float) -> Kernel:
        return Sum((self, _as_kernel(other)))

    def __mul__(self, other: Kernel | float) -> Kernel:
        return Product((self, _as_kernel(other)))

    __radd__, __rmul__ = __add__, __mul__

    def __pow__(self, power: int) -> Kernel:
        if not isinstance(power, numbers.Integral) or power < 1:
            raise ValueError(f"The power {power!r} gives no kernel. Use a whole number from 1 up.")
        return Power(self, int(power))

    def exp(self) -> Kernel:
        """The kernel `exp(k(x, x'))`."""
        return Sum((Number(1.0), Expm1(self)))

    def modulate(self, function: Callable[[Array], Array]) -> Kernel:
        """The kernel `g(x) k(x, x') g(x')`. `g` maps points (..., d) to numbers (...)."""
        return Modulated(self, function)

    def warp(self, function: Callable[[Array], Array]) -> Kernel:
        """The kernel `k(g(x), g(x'))`. `g` maps points (..., d) to points (..., e)."""
        return Warped(self, function)

    def on(self, *dims: int) -> Kernel:
        """The same kernel, acting on the chosen input dimensions only."""
        return _restrict(self, dims)


class Leaf(Kernel):
    """A family with parameters: each a number, a NumPyro distribution, or None for automatic.

    `scale` is a standard deviation. `dims` picks input dimensions, and `name` labels the
    kernel's parameters and its component of a fit.
    """

    scale: Any = None
    dims: tuple[int, ...] | None = static(default=None, kw_only=True)
    name: str | None = static(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if self.dims is not None:
            object.__setattr__(self, "dims", tuple(np.atleast_1d(self.dims).tolist()))
        for key, value in self.parameters().items():
            if isinstance(value, list) or (isinstance(value, np.ndarray) and value.ndim):
                object.__setattr__(self, key, value := tuple(value))
            for part in value if isinstance(value, tuple) else (value,):
                low, high = self.bounds(key)
                plain = isinstance(part, numbers.Real) and not isinstance(part, np.timedelta64)
                if plain and not low < float(part) < high:
                    raise ValueError(
                        f"{type(self).__name__}: {key}={part} is out of range. Give a number "
                        f"between {low} and {high}, a NumPyro distribution, or None."
                    )

    def parameters(self) -> dict[str, Any]:
        fields = dataclasses.fields(self)
        return {f.name: getattr(self, f.name) for f in fields if not f.metadata.get("static")}

    def bounds(self, key: str) -> tuple[float, float]:
        """The open interval in which a parameter lies."""
        return {"rho": (-1.0, 1.0), "origin": (-math.inf, math.inf)}.get(key, (0.0, math.inf))

    def require_numbers(self) -> None:
        for key, value in self.parameters().items():
            for part in value if isinstance(value, tuple) else (value,):
                if key != "origin" and not isinstance(part, numbers.Real | np.ndarray | jax.Array):
                    raise ValueError(
                        f"{type(self).__name__} cannot be evaluated with {key}={part!r}. "
                        "Give a number, or fit the kernel first."
                    )

    def axes(self, ndim: int) -> tuple[int, ...]:
        if self.dims is not None and not all(0 <= dim < ndim for dim in self.dims):
            raise ValueError(f"dims={self.dims} is out of range for {ndim}-dimensional inputs.")
        return tuple(range(ndim)) if self.dims is None else self.dims

    def uses(self, axis: int) -> bool:
        return self.dims is None or axis in self.dims

    def on_axis(self, value: Any, axis: int) -> Any:
        """A parameter's entry for an axis in use, whether it has one in all or one per axis."""
        if not isinstance(value, tuple):
            return value
        return value[axis if self.dims is None else self.dims.index(axis)]

    def lags(self, a: Columns, b: Columns, lengths: Any = 1.0) -> list[Array]:
        """Separations along this kernel's axes, over one length or one length per axis."""
        axes = self.axes(len(a))
        if not isinstance(lengths, tuple):
            vector = isinstance(lengths, jax.Array) and lengths.ndim == 1
            lengths = tuple(lengths) if vector else (lengths,) * len(axes)
        if len(lengths) != len(axes):
            raise ValueError(
                f"{type(self).__name__} has {len(lengths)} length scales for {len(axes)} axes. "
                "Give one in all, or one per axis."
            )
        return [(a[axis] - b[axis]) / length for axis, length in zip(axes, lengths)]


class Number(Kernel):
    """A plain variance inside a sum or product."""

    value: float = static()

    def covariance(self, a: Columns, b: Columns) -> Array:
        return self.value

    def far(self, axis: int) -> Any:
        return FLAT


class Sum(Kernel):
    parts: tuple[Kernel, ...]

    def covariance(self, a: Columns, b: Columns) -> Array:
        return sum(part.covariance(a, b) for part in self.parts)

    def far(self, axis: int) -> Any:
        kinds = {part.far(axis) for part in self.parts}
        return None if None in kinds else kinds.pop() if len(kinds) == 1 else PERSISTS

    def summands(self) -> list[Kernel]:
        return [summand for part in self.parts for summand in part.summands()]


class Product(Kernel):
    parts: tuple[Kernel, ...]

    def covariance(self, a: Columns, b: Columns) -> Array:
        return math.prod(part.covariance(a, b) for part in self.parts)

    def far(self, axis: int) -> Any:
        kinds = {part.far(axis) for part in self.parts} - {FLAT} or {FLAT}
        if None in kinds:
            return None
        return DECAYS if DECAYS in kinds else kinds.pop() if len(kinds) == 1 else PERSISTS

    def summands(self) -> list[Kernel]:
        return [Product(p) for p in itertools.product(*(part.summands() for part in self.parts))]


class Power(Kernel):
    base: Kernel
    power: int = static()

    def covariance(self, a: Columns, b: Columns) -> Array:
        return self.base.covariance(a, b) ** self.power

    def far(self, axis: int) -> Any:
        return self.base.far(axis)

    def summands(self) -> list[Kernel]:
        return Product((self.base,) * self.power).summands()


class Expm1(Kernel):
    """The part of `exp(k)` that decays when `k` does."""

    base: Kernel

    def covariance(self, a: Columns, b: Columns) -> Array:
        value = self.base.covariance(a, b)
        return namespace(value).expm1(value)

    def far(self, axis: int) -> Any:
        return self.base.far(axis)


class Mapped(Kernel):
    """A kernel that passes its inputs, or those in `dims`, through a user's function."""

    base: Kernel
    function: Callable[[Array], Array] = static()
    dims: tuple[int, ...] | None = static(default=None)

    def chosen(self, columns: Columns) -> Columns:
        return columns if self.dims is None else [columns[dim] for dim in self.dims]

    def mapped(self, columns: Columns) -> Columns:
        xp = namespace(columns)
        points = xp.stack(xp.broadcast_arrays(*self.chosen(columns)), axis=-1)
        image = self.function(points).reshape(*points.shape[:-1], -1)
        return [image[..., i] for i in range(image.shape[-1])]


class Modulated(Mapped):
    def covariance(self, a: Columns, b: Columns) -> Array:
        inner = self.base.covariance(self.chosen(a), self.chosen(b))
        return self.mapped(a)[0] * inner * self.mapped(b)[0]


class Warped(Mapped):
    def covariance(self, a: Columns, b: Columns) -> Array:
        return self.base.covariance(self.mapped(a), self.mapped(b))


def _as_kernel(value: Any) -> Kernel:
    if isinstance(value, Kernel):
        return value
    if not isinstance(value, numbers.Real) or not 0 < float(value) < math.inf:
        raise ValueError(f"A kernel combines with a kernel or a positive number, not {value!r}.")
    return Number(float(value))


def _restrict(kernel: Kernel, dims: tuple[int, ...]) -> Kernel:
    def restrict(node: Any) -> Kernel:
        return node.replace(dims=dims if node.dims is None else tuple(dims[i] for i in node.dims))

    return jax.tree.map(restrict, kernel, is_leaf=lambda node: isinstance(node, Leaf | Mapped))
