"""What a term is. A `Term` is what the user writes, and it becomes one or more `Block`s.

log rate = sum over blocks of map(amplitude(parameters) * latents),    latents ~ Normal(0, 1)
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from gpcox.backend.maps import Map, Weighted
from gpcox.data import covariates, labels
from gpcox.data.counts import Counts
from gpcox.data.covariates import Covariate
from gpcox.kernels.resolve import Domain
from gpcox.observation.support import Support
from gpcox.priors.parameters import Parameters, Values
from gpcox.terms.bases import Basis, Scalars, Seeds

if TYPE_CHECKING:
    from gpcox.terms.sizing import Flaws, Plan

Sampler = Callable[[np.ndarray, np.ndarray, Seeds], np.ndarray]  # of latents, spectrum and seeds


@dataclasses.dataclass(frozen=True)
class Context:
    """What a term may know: the data, and the table in which to register its parameters."""

    sources: Mapping[str, Counts]
    parameters: Parameters
    domain: Domain
    centred: bool  # whether the intercept's prior holds at the covariates' means, and not at 0

    def data(self, only: Any) -> Counts:
        """The data set whose bins a term's per-bin values belong to."""
        return self.sources.get(only) or next(iter(self.sources.values()))

    def read(self, name: str, source: Any, only: Any, levels: Any = None) -> Covariate:
        return covariates.read(name, source, self.data(only), levels)

    def typical(self, name: str, covariate: Covariate, only: Any) -> np.ndarray:
        """A fair sample of a covariate's values where there are data."""
        return covariates.typical(name, covariate, self.data(only))

    def limit(self, only: Any) -> Any:
        """Check `only`, and return the label as the data have it."""
        if only is None:
            return None
        known = [*filter(None, self.sources), *(self.data(None).groups or ())]
        return known[labels.find(known, only, "data set or group")]


class Term:
    """A term of the log rate. To add your own, subclass it and write `columns`.

    `only` limits any term to one group or one data set.
    """

    only: Any = None

    def __init__(self, *, only: Any = None) -> None:
        self.only = self.only if only is None else only

    def columns(self, *coordinates: Any) -> Mapping[str, Any]:
        """By name, known functions of the coordinates. Each gets a fitted coefficient."""
        raise NotImplementedError

    def blocks(self, name: str, context: Context) -> list[Block]:
        """The blocks that make up this term. Write this one instead for a term of another form."""
        from gpcox.terms.slope import Column, Slope

        data = context.data(self.only)
        keys = self.columns(*data.frame.decode(data.centres[:1]).values())
        slopes = {f"{name}_{key}": Slope(Column(self, key), only=self.only) for key in keys}
        blocks = [block for key, slope in slopes.items() for block in slope.blocks(key, context)]
        return [block.replace(name=name) for block in blocks]


class Placed(NamedTuple):
    """A block's map to a support's cells or points, or else to its bins."""

    map: Any
    on_bins: bool


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Block:
    """Latents, with the `basis` and `kernel` that scale them and a map to any support."""

    name: str  # of the component to which it belongs
    basis: Basis
    kernel: Any = None
    only: Any = None
    in_rate = True

    def place(self, support: Support) -> Placed | None:
        """The map from the coefficients, as if the block held for all groups and data sets."""
        raise NotImplementedError

    def sampler(self, support: Support) -> tuple[Sampler, bool] | None:
        """As `place`, for draws. A block that needs fresh noise beyond its grid overrides it."""
        if (placed := self.place(support)) is None:
            return None
        return lambda xi, a, _: placed.map.linearise(self.basis.coefficients(xi, a))[0], placed[1]

    def sized(self, plan: Plan, values: Values) -> Self:
        """This block on a plan's grid, fit for the parameters' likely `values`."""
        return self

    def flaws(self, plan: Plan, values: Values) -> Flaws | None:
        """The errors of its discretisation, if it has any."""
        return None

    @property
    def covariates(self) -> Mapping[str, Covariate]:
        """Those that it reads, by name."""
        return {}

    @property
    def points(self) -> Sequence[Any] | None:
        """If its effect differs by the value of its covariate, the values at which to show it."""
        return None

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def fitted(self) -> Self:
        """Without its priors, which a posterior does not need."""
        changes = dict.fromkeys({"kernel", "summand"} & vars(self).keys())
        if isinstance(self.basis, Scalars):
            return self.replace(basis=self.basis.replace(priors=None))
        return self.replace(**changes)

    def mask(self, support: Support) -> Any:
        """1, 0, or by group (groups, 1) whether the block holds on this support."""
        groups = support.canvas.groups or ()
        if self.only is None or self.only == support.source:
            return 1
        return np.array([[float(g == self.only)] for g in groups]) if self.only in groups else 0

    def at(self, support: Support) -> Placed | None:
        """`place`, for the groups and data sets that the block belongs to."""
        mask = self.mask(support)
        placed = self.place(support) if np.any(mask) else None
        if placed is None or np.ndim(mask) == 0:
            return placed
        inner: Map = placed.map
        return Placed(Weighted(inner, mask), placed.on_bins)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Unknown(Block):
    """What an observer needs fitted. It has no part in the rate."""

    in_rate = False

    def place(self, support: Support) -> None:
        return None


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Reader(Block):
    """A block that reads one covariate, known to the user by `label`."""

    label: str = ""
    covariate: Any = None

    @property
    def covariates(self) -> Mapping[str, Covariate]:
        return {} if self.covariate is None else {self.label: self.covariate}
