"""What lets one formula serve both NumPy (no compilation) and JAX (compiled, differentiated)."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ParamSpec, Self, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np

Array = Any  # a NumPy or a JAX array
P = ParamSpec("P")
R = TypeVar("R")


def namespace(*values: Any) -> Any:
    """Return `jax.numpy` if any value is a JAX array, and NumPy otherwise."""
    return jnp if any(isinstance(v, jax.Array) for v in jax.tree.leaves(values)) else np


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
        fields = dataclasses.fields(dataclasses.dataclass(frozen=True, eq=False)(cls))  # type: ignore[arg-type]
        fixed = [f.name for f in fields if f.metadata.get("static")]
        traced = [f.name for f in fields if f.name not in fixed]

        def flatten(module: Any) -> tuple[list[Any], tuple[Any, ...]]:
            return [getattr(module, n) for n in traced], tuple(getattr(module, n) for n in fixed)

        def unflatten(structure: tuple[Any, ...], leaves: Any) -> Any:
            module = object.__new__(cls)  # tracers would fail the checks of __post_init__
            module.__dict__.update(zip(fixed + traced, [*structure, *leaves]))
            return module

        jax.tree_util.register_pytree_node(cls, flatten, unflatten)

    def replace(self, **changes: Any) -> Self:
        """Return a copy with some fields changed."""
        copy = object.__new__(type(self))
        copy.__dict__.update(self.__dict__, **changes)
        return copy
