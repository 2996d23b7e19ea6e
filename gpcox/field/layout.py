"""Choose the grid and the padding for a model, and revise them once a fit has shown more."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import numpyro.distributions as dist

from gpcox.field.binning import Binning
from gpcox.field.effects import Effect
from gpcox.field.grid import MAX_CELLS, Grid, check_size, is_even, subdivide
from gpcox.field.likelihoods import Poisson
from gpcox.field.model import Field, Model
from gpcox.field.terms import Site, Term, Values
from gpcox.kernels import Periodic
from gpcox.kernels.parameters import Parameters
from gpcox.observations import covariates
from gpcox.observations.counts import Counts
from gpcox.observations.events import Events

REFINED_CELLS = 100_000  # automatic refinement stops here; a user's grain may go further


def _seasonal(term: Term) -> bool:
    return any(isinstance(leaf, Periodic) for leaf in term.kernel.leaves())


@dataclasses.dataclass(frozen=True)
class Layout:
    """A model on one particular grid."""

    grain: tuple[int, ...]
    site: Site
    terms: tuple[Term, ...]  # in the order of the model's bases
    fitted: Counts  # the bins of the likelihood
    model: Model


@dataclasses.dataclass(frozen=True)
class Specification:
    """A model apart from its grid."""

    data: Counts  # the bins in which results are reported
    events: Events | None
    parameters: Parameters
    terms: Sequence[Term]
    likelihood: Poisson
    covariates: Mapping[str, Any]
    coefficients: Mapping[str, Any]  # with the intercept; None for an automatic prior
    grain: tuple[int, ...] | None
    padding: tuple[float, ...] | None

    @property
    def groups(self) -> int:
        return len(self.data.groups or [0])

    @property
    def pointwise(self) -> bool:
        """Whether the likelihood sees events cell by cell. Dispersion belongs to stated bins."""
        fields = all(map(covariates.is_field, self.covariates.values()))
        return self.events is not None and type(self.likelihood) is Poisson and fields

    @property
    def seasonal(self) -> bool:
        return any(map(_seasonal, self.terms))

    @property
    def _rich(self) -> bool:
        """Large counts fix each bin's mean rate, and cannot tell how it varies within the bin."""
        return not self.pointwise and bool(self.data.counts[self.data.observed].max() > 200)

    @functools.cached_property
    def _crowding(self) -> float:
        """The expected count in the bin of a typical event. Bright places need the most nodes."""
        counts = np.nan_to_num(self.data.counts).reshape(self.groups, -1).sum(axis=0)
        return float(max(counts.mean(), counts @ (counts - 1) / max(counts.sum(), 1)))

    def grid(self, grain: Sequence[int]) -> Grid:
        data, edges = self.data, []
        most = (REFINED_CELLS / self.groups) ** (1 / len(data.cuts))
        for axis, cuts in enumerate(data.cuts):
            if data.regions is not None and axis < 2:
                side = math.sqrt(np.median([region.area for region in data.regions])) / 3
                cuts = np.linspace(cuts[0], cuts[-1], int(np.clip(np.ptp(cuts) / side, 8, 160)) + 1)
            elif not is_even(cuts):
                count = min(np.ptp(cuts) / self._narrowest(axis), most)
                cuts = np.linspace(cuts[0], cuts[-1], round(max(count, len(cuts))) + 1)
            edges.append(cuts)
        cells = self.groups * math.prod(g * (len(cuts) - 1) for g, cuts in zip(grain, edges))
        check_size(cells, "The grid")
        return Grid(tuple(map(subdivide, edges, grain)))

    def _narrowest(self, axis: int) -> float:
        """The width that uneven bins need resolved. Those with few events can share a cell."""
        data, widths = self.data, np.diff(self.data.cuts[axis])
        counts, effort = (
            np.moveaxis(np.where(data.observed, a, 0), axis - len(data.cuts), 0)
            .reshape(len(widths), self.groups, -1)
            .sum(2)
            for a in (data.counts, data.effort)
        )
        order = np.argsort(widths)
        telling = np.cumsum(counts[order].sum(1)) > 20
        # So can a lone sliver, unless its rate stands out from its neighbours' in any group.
        rates = ((counts + 1) / (effort + 1e-300))[max(order[0] - 1, 0) : order[0] + 2]
        telling[0] &= (rates.max(0) > 1.5 * rates.min(0)).any()
        return float(widths[order][telling].min(initial=np.median(widths)))

    def crowded(self, grid: Grid) -> bool:
        """Whether uneven bins are so narrow that the grid cannot tell them apart."""
        axes = range(0 if self.data.regions is None else 2, len(grid.shape))
        return not self.pointwise and any(grid.spacing[a] > 3 * self._narrowest(a) for a in axes)

    def start(self, values: Values) -> Layout:
        """The first layout, for a sample of likely parameter values."""
        grain = self.grain
        if grain is None:
            ndim, shape = len(self.data.cuts), self.grid([1] * len(self.data.cuts)).shape
            least = (
                0 if self.events is None else 1500 if ndim > 1 or len(self.events) > 3000 else 400
            )
            if least and ndim == 1 and self.seasonal:
                least = max(least, min(int(np.nansum(self.data.counts)) // 4, 30_000))
            grain = (math.ceil((least / math.prod(shape)) ** (1 / ndim) - 0.2) or 1,) * ndim
            grain = self._refine(self._resolve_covariates(self._resolve_seasons(grain)), values)
        return self.build(grain, values)

    def revise(self, layout: Layout, values: Values) -> Layout:
        """A layout that suits the fitted values: `layout` itself, if it will do."""
        grain = self.grain or self._refine(layout.grain, values)
        pairs = zip(layout.terms, layout.model.field.bases)
        if grain == layout.grain and all(layout.site.suits(*pair, values) for pair in pairs):
            return layout
        site = self._site(grain)
        size = sum(site.basis(term, values).size for term in self.terms)
        return layout if size > MAX_CELLS else self.build(grain, values)

    def trim(self, layout: Layout, values: Values) -> Layout:
        """On the same cells, a layout with far fewer latents: `layout` itself, if there is none."""
        cells = math.prod(layout.model.field.shape)
        size = sum(layout.site.basis(term, values).size for term in self.terms)
        lighter = size + cells / 2 < 0.7 * (layout.model.size + cells / 2)
        return self.build(layout.grain, values) if lighter else layout

    def resolution(self, grid: Grid, values: Values) -> list[float]:
        """Per axis, the number of cells over which the fastest term changes."""
        # Counts show a season only bin by bin, however sharp it is.
        terms = [t for t in self.terms if self.pointwise or not _seasonal(t)]
        return [
            min((term.half_width(values, axis, grid) for term in terms), default=math.inf) / step
            for axis, step in enumerate(grid.spacing)
        ]

    @property
    def wanted_resolution(self) -> float:
        ndim = min(len(self.data.cuts), 3)
        if self.pointwise:
            # Every period repeats a season's cells, so it can do with fewer.
            return (1.5 if self.seasonal else 4.0, 1.5, 1.0)[ndim - 1]
        return 0.0 if self._rich else 2.0 if ndim == 1 else 0.4

    def _refine(self, grain: tuple[int, ...], values: Values) -> tuple[int, ...]:
        """Halve the cells along the worst-resolved axes, until all will do or the limit is met."""
        ndim, time = len(grain), self.data.frame.time
        most = math.inf if self.pointwise else 8 if ndim == 1 else 2
        while True:
            resolution = np.array(self.resolution(self.grid(grain), values))
            resolution[np.array(grain) >= most] = math.inf
            worst = resolution.argmin()
            if resolution[worst] >= self.wanted_resolution:
                return grain
            kin = (np.arange(ndim) == time) == (worst == time)
            coarse = kin & (resolution <= 1.5 * resolution[worst])
            if (finer := self._doubled(grain, coarse, REFINED_CELLS)) == grain:
                return grain
            grain = finer

    def _doubled(self, grain: tuple[int, ...], coarse: Any, limit: int) -> Any:
        cells = self.groups * math.prod(self.grid(grain).shape) * 2 ** sum(coarse)
        return grain if cells > limit else tuple(g * (1 + bool(c)) for g, c in zip(grain, coarse))

    def _resolve_seasons(self, grain: tuple[int, ...]) -> tuple[int, ...]:
        """Give each period enough cells for a bin's integral over it."""
        for leaf in (leaf for term in self.terms for leaf in term.kernel.leaves()):
            periods = [leaf.far(axis) for axis in range(len(grain))]
            while True:
                steps = self.grid(grain).spacing
                coarse = [
                    isinstance(p, float) and p < 6.5 * step for p, step in zip(periods, steps)
                ]
                if (finer := self._doubled(grain, coarse, REFINED_CELLS)) == grain:
                    break
                grain = finer
        return grain

    def _resolve_covariates(self, grain: tuple[int, ...]) -> tuple[int, ...]:
        """Refine until the cells hold nearly all the variation of each covariate."""
        allowed = 0.015 if self.terms else 0.003  # without a GP, coefficients are far more precise
        for name, covariate in self.covariates.items():
            while covariates.is_field(covariate):
                hidden = self._on_cells(name, self.grid(grain))[1]
                coarse = (hidden.sum() > allowed) & (hidden > hidden.max() / 4)
                if (finer := self._doubled(grain, coarse, 3 * REFINED_CELLS)) == grain:
                    break
                grain = finer
        return grain

    def _on_cells(self, name: str, grid: Grid) -> tuple[np.ndarray, np.ndarray]:
        data = self.data
        return covariates.on_cells(name, self.covariates[name], data.frame, data.window, grid.edges)

    def _site(self, grain: tuple[int, ...]) -> Site:
        grid, data = self.grid(grain), self.data
        widths = [g * step for g, step in zip(grain, grid.spacing)]
        if data.regions is not None:
            widths[:2] = [3 * width for width in widths[:2]]
        return Site(
            grid,
            self.groups,
            self.padding,
            None if self.pointwise else widths,
            self._crowding * math.prod(data.bin_shape) / math.prod(grid.shape),
            lambda axis, x: data.frame.axes[axis].clock(x),
        )

    def build(self, grain: tuple[int, ...], values: Values) -> Layout:
        site, fitted = self._site(grain), self.data
        bases = [site.basis(term, values) for term in self.terms]
        check_size(sum(basis.size for basis in bases), "The padded grid")
        order = np.argsort([basis.size for basis in bases], kind="stable")  # the largest last
        if self.pointwise and self.events is not None:
            fitted = self.events.spread().tally(site.grid.edges)
        observed = fitted.observed.ravel()
        effects = self._effects(site.grid)
        model = Model(
            Field(effects, tuple(bases[i] for i in order), (self.groups, *site.grid.shape)),
            tuple(self.terms[i].kernel for i in order),
            self.likelihood,
            tuple(self.parameters.priors),
            Binning.of(fitted, site.grid),
            np.where(observed, fitted.counts.ravel(), 0.0),
            observed.astype(float),
            np.log(np.where(fitted.effort > 0, fitted.effort, 1.0)).ravel(),
        )
        return Layout(grain, site, tuple(self.terms[i] for i in order), fitted, model)

    def _effects(self, grid: Grid) -> tuple[Effect, ...]:
        data, intercept = self.data, self.coefficients["intercept"]
        level = math.log(
            (data.counts[data.observed].sum() + 0.5) / data.effort[data.observed].sum()
        )
        prior = dist.Normal(level, 2.0) if intercept is None else intercept
        effects = [Effect.of("intercept", prior, np.ones((1, 1)), 0.0, True)]
        for name, covariate in self.covariates.items():
            on_bins = not covariates.is_field(covariate)
            if on_bins:
                values, weights = covariates.per_bin(name, covariate, data), data.observed
            else:
                values, weights = self._on_cells(name, grid)[0], data.window.measure(grid.edges)
            mean = float(np.average(values, weights=weights))
            sd = math.sqrt(np.average((values - mean) ** 2, weights=weights))
            prior = self.coefficients.get(name)
            if prior is None and sd <= 1e-12 * abs(mean):
                raise ValueError(
                    f"The covariate {name!r} is {mean:g} wherever there are data, so it cannot be "
                    "told from the intercept. Leave it out."
                )
            prior = dist.Normal(0.0, 2.5 / sd) if prior is None else prior
            # The automatic intercept prior holds at the covariates' means; a user's holds at 0.
            centre = mean if intercept is None else 0.0
            values = values.reshape(self.groups if on_bins else 1, -1)
            effects.append(Effect.of(name, prior, values, centre, on_bins))
        return tuple(effects)
