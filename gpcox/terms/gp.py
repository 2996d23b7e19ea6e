"""Gaussian processes over the data's coordinates: alone, or as a coefficient that varies."""

from __future__ import annotations

import dataclasses
from typing import Any, Self

import numpy as np
import numpyro.distributions as dist

from gpcox.backend.maps import Weighted
from gpcox.data.covariates import PerBin
from gpcox.kernels import Kernel, Matern32
from gpcox.kernels.resolve import named, resolve
from gpcox.observation.binning import Averaged
from gpcox.observation.support import Support
from gpcox.priors.parameters import Values
from gpcox.terms import summands
from gpcox.terms.base import Block, Context, Placed, Reader, Sampler, Term
from gpcox.terms.bases import Independent, OnCells
from gpcox.terms.sizing import Flaws, Plan
from gpcox.terms.slope import Slope

_VARIATION = 0.5  # the typical sd of a varying coefficient, for one sd of its covariate


@dataclasses.dataclass(frozen=True, eq=False)
class GP(Term):
    """A further Gaussian process, say for one group. Its `kernel` is by default Matern 3/2."""

    kernel: Kernel | None = None
    only: Any = dataclasses.field(default=None, kw_only=True)

    def blocks(self, name: str, context: Context) -> list[Block]:
        found = fields(named(self.kernel or Matern32(), name), context)
        return [field.replace(name=name, only=context.limit(self.only)) for field in found]


@dataclasses.dataclass(frozen=True, eq=False)
class Varying(Term):
    """`values` times a coefficient that varies over time or space, about its mean `coefficient`.

    `kernel` is the covariance of that variation, by default Matern 3/2.
    """

    values: Any
    kernel: Kernel | None = None
    coefficient: Any = None
    only: Any = dataclasses.field(default=None, kw_only=True)

    def blocks(self, name: str, context: Context) -> list[Block]:
        mean: Any = Slope(self.values, self.coefficient, only=self.only).blocks(name, context)[0]
        sample = context.typical(name, mean.covariate, mean.only)
        kernel = self.kernel or Matern32(dist.Exponential(float(sample.std()) / _VARIATION))
        own = {"label": name, "covariate": mean.covariate, "centre": float(sample.mean())}
        return [mean, *(f.replace(**own) for f in GP(kernel, only=self.only).blocks(name, context))]


def fields(kernel: Kernel, context: Context, grouped: bool = False) -> list[Block]:
    """A block for each summand of a kernel. If `grouped`, each group has a copy of its own."""
    kernel = resolve(kernel, context.domain, context.parameters)
    return [
        Field(name=part.name, basis=Independent(1, 0), kernel=part.kernel, summand=part)
        for part in summands.split(kernel, context.domain.bounds, grouped)
    ]


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class OnGrid(Reader):
    """A basis that is a function of the coordinates, times any covariate less its `centre`."""

    centre: float = 0.0

    def place(self, support: Support) -> Placed:
        """On all cells. Elsewhere the field takes fresh noise, so only `sampler` serves."""
        field = OnCells(self.basis, support.canvas.grid.shape)
        if self.covariate is None:
            return Placed(field, False)
        reading = support.read(self.label, self.covariate)
        inner = Averaged(field, support.binning) if reading.on_bins else field
        return Placed(Weighted(inner, reading.mean - self.centre), reading.on_bins)

    def sampler(self, support: Support) -> Any:
        if support.chosen is None:
            return super().sampler(support)
        own = self.covariate.bins if isinstance(self.covariate, PerBin) else None
        if (
            own
            and support.bins
            and self.label not in support.given
            and own.cuts is support.bins.cuts
        ):
            # A bin has one coefficient, its mean over the whole bin, wherever a window cuts it.
            support = Support.of_bins(support.canvas, support.source, own)
        field = self._anywhere(support)
        if self.covariate is None:
            return field, False
        reading = support.read(self.label, self.covariate)
        average = support.binning.mean if reading.on_bins else np.asarray
        return lambda *draws: average(field(*draws)) * (reading.mean - self.centre), reading.on_bins

    def _anywhere(self, support: Support) -> Sampler:
        basis, grid, x = self.basis, support.canvas.grid, support.boxes[0]
        cells = None if basis.snapped and support.bins is None else grid.centred(x)
        if cells is not None:
            field = OnCells(basis, grid.shape)
            return lambda xi, a, _: field.everywhere(basis.coefficients(xi, a)).take(cells, -1)
        clock = np.column_stack([a.clock(c) for a, c in zip(support.canvas.frame.axes, x.T)])
        return lambda xi, a, seeds: basis.at(xi, a, x, clock, seeds)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Field(OnGrid):
    """One summand of a kernel."""

    summand: Any = None

    def sized(self, plan: Plan, values: Values) -> Self:
        return self.replace(basis=plan.basis(self.summand, values))

    def flaws(self, plan: Plan, values: Values) -> Flaws:
        return plan.flaws(self.summand, self.basis, values)
