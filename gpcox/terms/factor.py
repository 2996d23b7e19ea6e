"""An effect for each class of a covariate, or for each region."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from gpcox.backend.maps import Centred, Sparse
from gpcox.data import covariates
from gpcox.data.covariates import PerBin
from gpcox.kernels import Constant
from gpcox.kernels.resolve import resolve
from gpcox.observation.support import Support
from gpcox.terms.base import Block, Context, Placed, Reader, Term
from gpcox.terms.bases import Independent
from gpcox.terms.slope import WIDE

MANY = 8  # with more levels than this, the data can tell how much they differ
MOST = 100_000


@dataclasses.dataclass(frozen=True, eq=False)
class Factor(Term):
    """An effect for each of the `classes`: one per bin, a raster, or a function of the coordinates.

    The effects are normal with sd `scale`. If it is left out, a few levels get a wide prior, and
    many are shrunk together by a fitted one.
    """

    classes: Any
    scale: Any = None
    only: Any = dataclasses.field(default=None, kw_only=True)

    def blocks(self, name: str, context: Context) -> list[Block]:
        only = context.limit(self.only)
        levels = covariates.levels_of(self.classes, context.data(only))
        if not 1 < len(levels) <= MOST:
            raise ValueError(
                f"The factor {name!r} has {len(levels):,} levels, but needs 2 to {MOST:,}. Leave "
                "it out, or for a measured quantity, use Smooth."
            )
        scale = WIDE if self.scale is None and len(levels) <= MANY else self.scale
        covariate = context.read(name, self.classes, only, levels)
        return [_levels(name, context, scale, covariate, levels, only)]


@dataclasses.dataclass(frozen=True, eq=False)
class RegionEffect(Term):
    """Each region's own lasting effect, apart from its neighbours'. Their sd is `scale`.

    On a map of boxes, each box is a region.
    """

    scale: Any = None
    only: Any = dataclasses.field(default=None, kw_only=True)

    def blocks(self, name: str, context: Context) -> list[Block]:
        only = context.limit(self.only)
        data = context.data(only)
        if len(data.cuts) < 2 or data.frame.time in (0, 1):
            raise ValueError(f"{name!r} is a RegionEffect, which needs counts in regions or a map.")
        periods = 1 if len(data.cuts) == 2 else data.bin_shape[-1]
        codes = np.arange(np.prod(data.bin_shape) // periods)
        named = data.regions is not None and data.names and data.names[0]
        levels = named if named and len(set(named)) == len(codes) else tuple(codes.tolist())
        covariate = PerBin(codes.repeat(periods)[None] * 1.0, data, lasting=True)
        return [_levels(name, context, self.scale, covariate, levels, only)]


def _levels(
    name: str, context: Context, scale: Any, covariate: Any, levels: Any, only: Any
) -> Block:
    return Levels(
        name=name,
        basis=Independent(1, len(levels)),
        kernel=resolve(Constant(scale, name=name), context.domain, context.parameters),
        only=only,
        label=name,
        covariate=covariate,
        levels=levels,
    )


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Levels(Reader):
    """Effects that sum to 0. A cell that holds several classes takes each by its share."""

    levels: tuple[Any, ...]

    @property
    def points(self) -> tuple[Any, ...]:
        return self.levels

    def place(self, support: Support) -> Placed:
        codes, on_bins = support.read(self.label, self.covariate, self.levels)
        known, shape = ~np.isnan(codes), codes.shape[:2]
        rows = np.arange(np.prod(shape)).reshape(*shape, 1)
        shares = known / known.sum(axis=-1, keepdims=True)
        columns = np.nan_to_num(codes).astype(int)
        return Placed(Centred(Sparse.of(rows, columns, shares, shape, len(self.levels))), on_bins)
