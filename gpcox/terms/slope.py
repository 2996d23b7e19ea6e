"""The intercept, and a covariate times one coefficient."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpyro.distributions as dist

from gpcox.backend.arrays import namespace
from gpcox.backend.maps import Dense
from gpcox.observation.support import Support
from gpcox.priors.prior import Prior
from gpcox.terms.base import Block, Context, Placed, Reader, Term
from gpcox.terms.bases import Scalars

WIDE = 2.5  # the prior sd of a change in the log rate: a factor of 12 is no surprise
LEVEL_SD = 2.0  # that of an intercept, about the log of the data's mean rate


@dataclasses.dataclass(frozen=True, eq=False)
class Slope(Term):
    """`values` times a coefficient, which is a number, a NumPyro prior, or left out.

    `values` are one per bin, an xarray raster, or a function of the coordinates.
    """

    values: Any
    coefficient: Any = None
    only: Any = dataclasses.field(default=None, kw_only=True)

    def blocks(self, name: str, context: Context) -> list[Block]:
        only = context.limit(self.only)
        covariate = context.read(name, self.values, only)
        sample, prior = context.typical(name, covariate, only), self.coefficient
        mean, sd = float(sample.mean()), float(sample.std())
        if prior is None and sd <= 1e-12 * abs(mean):
            raise ValueError(
                f"The covariate {name!r} is {mean:g} wherever there are data, so it cannot be "
                "told from the intercept. Leave it out."
            )
        basis = Scalars.of(
            {name: Prior.of(name, dist.Normal(0.0, WIDE / sd) if prior is None else prior)}
        )
        centre = mean if context.centred or only is not None else 0.0
        return [
            Coefficient(
                name=name, basis=basis, only=only, label=name, covariate=covariate, centre=centre
            )
        ]


@dataclasses.dataclass(frozen=True, eq=False)
class Column:
    """One of a user's term's columns, as a function of the coordinates."""

    term: Term
    key: str

    def __call__(self, *coordinates: Any) -> Any:
        return self.term.columns(*coordinates)[self.key]


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Coefficient(Reader):
    """One number times a covariate less its `centre`. Without a covariate, a level."""

    centre: float = 0.0

    def place(self, support: Support) -> Placed:
        if self.covariate is None:
            return Placed(Dense(np.ones((1, 1, 1))), support.bins is not None)
        reading = support.read(self.label, self.covariate)
        return Placed(Dense(reading.mean[None] - self.centre), reading.on_bins)


def level(name: str, prior: Any, only: Any = None) -> Coefficient:
    return Coefficient(name=name, basis=Scalars.of({name: Prior.of(name, prior)}), only=only)


def _centres(blocks: Sequence[Block]) -> dict[str, float]:
    slopes: list[Any] = [b for b in blocks if isinstance(b, Coefficient) and b.only is None]
    return {block.basis.names[0]: block.centre for block in slopes if block.centre}


def is_centred(blocks: Sequence[Block]) -> bool:
    return bool(_centres(blocks))


def reported(blocks: Sequence[Block], values: dict[str, Any]) -> dict[str, Any]:
    """Coefficients by name, with the intercept moved to where every covariate is 0."""
    shift = sum(centre * values[name] for name, centre in _centres(blocks).items())
    return values | {"intercept": values["intercept"] - shift}


def moved(blocks: Sequence[Block], parts: Sequence[Any], offset: Any) -> list[Any]:
    """The blocks' values, with the first data set's level moved by `offset`, and no other's."""
    return [
        part + (1 if block.only is None else -1) * namespace(offset).asarray(offset)[..., None]
        if isinstance(block, Coefficient) and block.covariate is None
        else part
        for block, part in zip(blocks, parts)
    ]
