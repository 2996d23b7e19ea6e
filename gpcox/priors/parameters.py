"""The named parameters of a model, and the slots that stand for the free ones."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import numpyro
import numpyro.distributions as dist

from gpcox.backend.arrays import Array, Module, namespace, static
from gpcox.priors.prior import Prior

T = TypeVar("T")
Values = Sequence[Array]  # per free parameter, one value or a sample of them


class Slot(Module):
    """Stands in a kernel for the free parameter of this index."""

    index: int = static()


def bind(tree: T, values: Sequence[Array]) -> T:
    """Replace every slot in `tree` by its value."""

    def is_slot(node: Any) -> bool:
        return isinstance(node, Slot)

    return jax.tree.map(lambda n: values[n.index] if is_slot(n) else n, tree, is_leaf=is_slot)


def slots(tree: Any, every: bool = False) -> list[Any]:
    """The indices of the free parameters in `tree`. With `every`, None for its other leaves."""
    leaves = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, Slot))
    return [getattr(leaf, "index", None) for leaf in leaves if every or isinstance(leaf, Slot)]


class Parameters:
    """The table of a model's parameters, filled as its terms and likelihoods are resolved."""

    def __init__(self) -> None:
        self.named: dict[str, Any] = {}  # a slot or a number, or a tuple of them
        self.priors: list[Prior] = []
        self.sites: list[str] = []

    def add(self, name: str, value: Any, low: float = 0.0, high: float = math.inf) -> Any:
        """Register a number, a distribution or a tuple of them. Return what stands for it."""
        if name in self.named:
            raise ValueError(
                f"Two parameters are called {name!r}. Give each kernel or term its own name."
            )
        slots: dict[int, Slot] = {}

        def register(site: str, part: Any) -> Any:
            if not isinstance(part, dist.Distribution):
                return part
            if id(part) not in slots:
                slots[id(part)] = Slot(len(self.priors))
                self.priors.append(Prior.of(name, part, low, high))
                self.sites.append(site)
            return slots[id(part)]

        if isinstance(value, tuple):
            self.named[name] = tuple(register(f"{name}_{i}", p) for i, p in enumerate(value))
        else:
            self.named[name] = register(name, value)
        return self.named[name]

    def values(self, t: Array) -> list[Array]:
        """The free parameters at standardised coordinates `t`, of shape (..., free)."""
        return [prior.value(t[..., i]) for i, prior in enumerate(self.priors)]

    def sample(self, prefix: str = "") -> list[Array]:
        """The free parameters, as NumPyro sample sites."""
        values = [
            numpyro.sample(prefix + site, prior.distribution)
            for site, prior in zip(self.sites, self.priors)
        ]
        for name, value in self.table(values).items():
            if name not in self.sites and name in self.free():
                numpyro.deterministic(prefix + name, value)
        return values

    def free(self) -> list[str]:
        return [name for name in self.named if self.slots(name)]

    def slots(self, name: str) -> list[int]:
        return slots(self.named[name])

    def table(self, values: Sequence[Array], shape: tuple[int, ...] = ()) -> dict[str, Array]:
        """Every parameter by name, fixed ones included. Per-axis ones gain a last axis."""
        xp = namespace(values)

        def full(value: Any) -> Array:
            if isinstance(value, tuple):
                return xp.stack([full(part) for part in value], axis=-1)
            return value + xp.zeros(shape)

        return {name: full(bind(value, values)) for name, value in self.named.items()}
