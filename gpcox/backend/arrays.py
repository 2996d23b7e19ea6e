"""What lets one formula serve both NumPy (no compilation) and JAX (compiled, differentiated)."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ParamSpec, Self, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np
import scipy.fft
import scipy.sparse

Array = Any  # a NumPy or a JAX array
P = ParamSpec("P")
R = TypeVar("R")


def namespace(*values: Any) -> Any:
    """Return `jax.numpy` if any value is a JAX array, and NumPy otherwise."""
    for value in values:
        if type(value) is not np.ndarray:  # the usual case, and often asked, so it is kept quick
            for leaf in jax.tree.leaves(value):
                if type(leaf) is not np.ndarray and isinstance(leaf, jax.Array):
                    return jnp
    return np


def fft(x: Array) -> Any:
    """The module whose transforms suit `x`."""
    return scipy.fft if namespace(x) is np else jnp.fft


def doubled(x: Array) -> Array:
    """A NumPy array in double precision. JAX keeps to the precision that it was compiled for."""
    return x.astype(float, copy=False) if type(x) is np.ndarray else x


def while_loop(unfinished: Callable[[R], Array], step: Callable[[R], R], state: R) -> R:
    if namespace(state) is not np:
        return jax.lax.while_loop(unfinished, step, state)
    while unfinished(state):
        state = step(state)
    return state


def with_columns(x: Array, columns: Array, values: Array) -> Array:
    """`x` with some columns replaced. A NumPy array is changed in place."""
    if namespace(x, values) is not np:
        return jnp.asarray(x).at[..., columns].set(values, unique_indices=True)
    x[..., columns] = values
    return x


def sparse_product(rows: Array, columns: Array, entries: Array, size: int, x: Array) -> Array:
    """A sparse matrix with `size` rows, applied along the last axis of `x`."""
    lead = x.shape[:-1]
    if namespace(x, entries) is not np:
        pieces = jnp.take(x, columns, axis=-1, mode="clip") * entries
        return jnp.zeros((*lead, size), pieces.dtype).at[..., rows].add(pieces)
    matrix = scipy.sparse.coo_array((entries, (rows, columns)), shape=(size, x.shape[-1]))
    return (matrix @ x.reshape(-1, x.shape[-1]).T).T.reshape(*lead, size)


def pad(x: Array, axis: int, before: int, after: int) -> Array:
    """Zeros at each end of one axis. On small arrays, NumPy's own `pad` is far slower."""
    xp = namespace(x)
    ends = [xp.zeros((*x.shape[:axis], n, *x.shape[axis:][1:]), x.dtype) for n in (before, after)]
    return xp.concatenate([ends[0], x, ends[1]], axis) if before or after else x


def cut(x: Array, axis: int, *limits: int | None) -> Array:
    """A slice along an axis that is counted from the end."""
    return x[(..., slice(*limits), *[slice(None)] * (-1 - axis))]


def in_float64(function: Callable[P, R]) -> Callable[P, R]:
    """Run an entry point in double precision, leaving the caller's JAX settings alone."""

    @functools.wraps(function)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> R:
        with jax.enable_x64(True), jax.numpy_rank_promotion("allow"):
            return function(*args, **kwargs)

    return wrapped


def static(*, default: Any = dataclasses.MISSING, kw_only: bool = False) -> Any:
    """Mark a field as structure: a new value means a new compilation."""
    return dataclasses.field(default=default, kw_only=kw_only, metadata={"static": True})


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(static,))
class Module:
    """A frozen dataclass that is also a JAX pytree, so its numbers reach `jit` as arguments."""

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True, eq=False)(cls)

        @functools.cache  # on first use, since a class sent to a worker gets its fields late
        def names(fixed: bool) -> list[str]:
            fields = dataclasses.fields(cls)  # type: ignore[arg-type]
            return [f.name for f in fields if f.metadata.get("static", False) == fixed]

        def flatten(module: Any) -> tuple[list[Any], tuple[Any, ...]]:
            structure = tuple([getattr(module, name) for name in names(True)])
            return [getattr(module, name) for name in names(False)], structure

        def unflatten(structure: tuple[Any, ...], leaves: Any) -> Any:
            module = object.__new__(cls)  # tracers would fail the checks of __post_init__
            module.__dict__.update(zip(names(True) + names(False), [*structure, *leaves]))
            return module

        jax.tree_util.register_pytree_node(cls, flatten, unflatten)

    def replace(self, **changes: Any) -> Self:
        """Return a copy with some fields changed."""
        copy = object.__new__(type(self))
        copy.__dict__.update(self.__dict__, **changes)
        return copy
