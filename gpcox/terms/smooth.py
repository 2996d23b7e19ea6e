"""A smooth effect: a Gaussian process over the values of a covariate."""

from __future__ import annotations

import dataclasses
import math
from typing import Any, Self

import numpy as np
import numpyro.distributions as dist

from gpcox.data.grid import Grid
from gpcox.kernels import Kernel, Matern52
from gpcox.kernels.resolve import Domain, named, resolve
from gpcox.observation.support import Support
from gpcox.priors.parameters import Values
from gpcox.terms import summands
from gpcox.terms.base import Block, Context, Placed, Reader, Sampler, Term
from gpcox.terms.bases import Independent
from gpcox.terms.sizing import Flaws, Plan
from gpcox.terms.torus import Interpolated

_BEND = (0.4, 0.7)  # the length scale's median, as a share of the range, and its sd in logs
_SCALE_SD = 0.5  # in logs, about 1. A long length scale flattens the curve, so 0 is not needed
_CELLS = (64, 2048)  # over the range, at least and at most
_RESOLUTION = 8  # cells within which the effect's correlation halves


@dataclasses.dataclass(frozen=True, eq=False)
class Smooth(Term):
    """A smooth function of `values`: one per bin, a raster, or a function of the coordinates.

    `kernel` is its covariance, with length scales in the covariate's unit. By default Matern 5/2.
    """

    values: Any
    kernel: Kernel | None = None
    only: Any = dataclasses.field(default=None, kw_only=True)

    def blocks(self, name: str, context: Context) -> list[Block]:
        only = context.limit(self.only)
        covariate = context.read(name, self.values, only)
        sample = np.sort(context.typical(name, covariate, only))
        if not (span := float(np.ptp(sample))) > 0:
            raise ValueError(f"The covariate {name!r} never changes, so it has no smooth effect.")
        bounds = [(float(sample[0]), float(sample[-1]))]
        bend = dist.LogNormal(math.log(_BEND[0] * span), _BEND[1])
        kernel = self.kernel or Matern52(dist.LogNormal(0.0, _SCALE_SD), bend)
        kernel = resolve(
            named(kernel, name), Domain(bounds, [0], anchored=True), context.parameters
        )
        parts = summands.together(summands.split(kernel, bounds), 1)
        if any(part.trend for part in parts):
            raise ValueError(f"The kernel of {name!r} must be stationary. Add a slope separately.")
        quantiles = np.quantile(sample, np.linspace(0, 1, 201))
        shared = {"only": only, "label": name, "covariate": covariate, "quantiles": quantiles}
        return [
            Curve(name=name, basis=Independent(1, 0), kernel=part.kernel, summand=part, **shared)
            for part in parts
        ]


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Curve(Reader):
    quantiles: np.ndarray  # of the covariate where there are data
    summand: Any = None
    cells: int = 0

    @property
    def points(self) -> Any:
        return np.linspace(self.quantiles[0], self.quantiles[-1], 101)

    def _plan(self, cells: int) -> Plan:
        return Plan(
            Grid((np.linspace(self.quantiles[0], self.quantiles[-1], cells + 1),)), coarsen=False
        )

    def _wanted(self, values: Values) -> int:
        width = self.summand.half_width(values, 0, self._plan(_CELLS[0]).grid)
        return int(np.clip(_RESOLUTION * np.ptp(self.quantiles) / width, *_CELLS))

    def sized(self, plan: Plan, values: Values) -> Self:
        cells = self._wanted(values)
        return self.replace(basis=self._plan(cells).basis(self.summand, values), cells=cells)

    def flaws(self, plan: Plan, values: Values) -> Flaws:
        flaws = self._plan(self.cells).flaws(self.summand, self.basis, values)
        return flaws._replace(blur=self._wanted(values) / self.cells / 2)

    def place(self, support: Support) -> Placed:
        reading = support.read(self.label, self.covariate)
        return Placed(Interpolated.of(self.basis, reading.mean), reading.on_bins)

    def sampler(self, support: Support) -> tuple[Sampler, bool]:
        reading = support.read(self.label, self.covariate)
        shape, x = reading.mean.shape, reading.mean.reshape(-1, 1)

        def sample(latents: np.ndarray, spectrum: np.ndarray, seeds: Any) -> np.ndarray:
            return self.basis.at(latents, spectrum, x, x, seeds).reshape(-1, *shape)

        return sample, reading.on_bins
