"""A model on one particular grid, and the one judgement of whether that grid suits it."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpcox.data.counts import Counts
from gpcox.data.grid import MAX_CELLS, check_size
from gpcox.model import cells as cell_choice
from gpcox.model.cells import Cells
from gpcox.model.graph import Model
from gpcox.model.specification import Specification
from gpcox.observation.likelihoods import NegativeBinomial
from gpcox.observation.predictor import Predictor, Sum
from gpcox.observation.support import Support
from gpcox.priors.parameters import Values
from gpcox.terms.base import Block
from gpcox.terms.bases import Scalars
from gpcox.terms.gp import Field
from gpcox.terms.sizing import WRAP, Flaws, Plan

# Cells within which the fastest term's correlation may halve, on one axis, two, and more.
_EVENTS_RESOLUTION = (4.0, 1.5, 1.0)
_SEASON_RESOLUTION = 1.5  # every period repeats a season's cells, so it can do with fewer
_COUNTS_RESOLUTION = (2.0, 0.4, 0.4)
_COUNTS_GRAIN = 2  # counts cannot tell how the rate varies on finer cells than this
_RICH = 200  # counts this large fix each bin's mean rate, and so need one cell a bin
_WRAP_TAIL = 0.05  # of the variance may wrap round, for the longer of the likely length scales
PROMISED_WRAP, WORST_BLUR = 0.01, 3.0  # what draws that have been made may have
_LIGHTER = 0.7  # a layout must save this much work to repay starting again


class Judgement(NamedTuple):
    wrap_error: float
    wrap_tail: float
    blur: float
    resolution: tuple[float, ...]  # per axis, the cells over which the fastest term changes


@dataclasses.dataclass(frozen=True)
class Layout:
    spec: Specification
    cells: Cells
    plan: Plan
    blocks: tuple[Block, ...]  # sized, in the model's order: numbers first, the largest field last
    supports: tuple[Support, ...]  # per data set, the bins of its likelihood
    model: Model

    @classmethod
    def first(cls, spec: Specification, values: Values) -> Layout:
        """For a sample of likely parameter values."""
        return cls.of(spec, _refined(spec, cell_choice.first(spec), values), values)

    @classmethod
    def of(cls, spec: Specification, cells: Cells, values: Values) -> Layout:
        plan = _plan(spec, cells)
        blocks, canvas = _sized(spec, plan, values), cell_choice.canvas(spec, plan.grid)
        supports = []
        for source in spec.sources:
            by_cell = source.events is not None and source.pointwise
            bins = source.events.spread().tally(plan.grid.edges) if by_cell else source.data  # type: ignore[union-attr]
            supports.append(Support.of_cells(canvas, source.name, bins))
        return cls(spec, cells, plan, blocks, tuple(supports), _model(spec, blocks, supports))

    def with_blocks(self, blocks: tuple[Block, ...]) -> Layout:
        model = _model(self.spec, blocks, self.supports)
        return dataclasses.replace(self, blocks=blocks, model=model)

    @property
    def bins(self) -> Counts:
        """Those of the first data set's likelihood."""
        assert self.supports[0].bins is not None
        return self.supports[0].bins

    def judge(self, values: Values) -> Judgement:
        flaws = [Flaws(), *filter(None, (b.flaws(self.plan, values) for b in self.blocks))]
        wrap, tail, blur = np.max(flaws, axis=0).tolist()
        return Judgement(wrap, tail, blur, _resolution(self.spec, self.cells, values))

    def revised(self, values: Values, drawn: bool = False) -> Layout:
        """A layout that suits the values: this one, if it will do. Less is asked once `drawn`."""
        spec, (wrap, tail, blur, _) = self.spec, self.judge(values)
        if drawn and wrap < PROMISED_WRAP and blur < WORST_BLUR:
            return self
        cells = _refined(spec, self.cells, values)
        padded = spec.padding is not None or (wrap < WRAP and tail < _WRAP_TAIL)
        if cells is self.cells and padded and blur <= 1:
            return self
        size = sum(block.sized(_plan(spec, cells), values).basis.size for block in spec.blocks)
        return self if size > MAX_CELLS else Layout.of(spec, cells, values)

    def trimmed(self, values: Values) -> Layout:
        """On the same cells, a layout with far fewer latents: this one, if there is none."""
        blocks, fixed = _sized(self.spec, self.plan, values, False), self.cells.size / 2
        size = sum(block.basis.size for block in blocks)
        lighter = size + fixed < _LIGHTER * (self.model.traits.size + fixed)
        return self.with_blocks(blocks) if lighter else self


def _sized(
    spec: Specification, plan: Plan, values: Values, check: bool = True
) -> tuple[Block, ...]:
    blocks = [block.sized(plan, values) for block in spec.blocks]
    check_size(check * sum(block.basis.size for block in blocks), "The padded grid")

    def rank(block: Block) -> tuple[bool, int]:
        field = isinstance(block, Field) and block.covariate is None and block.only is None
        return field, 0 if isinstance(block.basis, Scalars) else block.basis.size

    return tuple(sorted(blocks, key=rank))


def _model(spec: Specification, blocks: Sequence[Block], supports: Sequence[Support]) -> Model:
    observed = []
    for source, support in zip(spec.sources, supports):
        assert support.bins is not None
        maps, on_bins = zip(*(block.at(support) or (None, False) for block in blocks))
        total = Sum(support.binning, on_bins, (support.canvas.rows, support.size))
        log_effort = np.log(np.where(support.bins.effort > 0, support.bins.effort, 1.0)).ravel()
        predictor = Predictor(maps, total, log_effort, source.stages(blocks))
        observed.append((predictor, source.measurements(support.bins)))
    return Model.of(blocks, spec.parameters.priors, observed)


def _plan(spec: Specification, cells: Cells) -> Plan:
    grid, data = cells.grid, spec.data
    widths = [g * step for g, step in zip(cells.grain, grid.spacing)]
    if data.regions is not None:
        widths[:2] = [math.sqrt(np.median([region.area for region in data.regions]))] * 2
    density = 0.0
    for source in spec.sources:  # bright places need the most nodes, so weigh bins by their events
        counts = source.data.rough_counts.reshape(data.rows, -1).sum(axis=0)
        typical = max(counts.mean(), counts @ (counts - 1) / max(counts.sum(), 1))
        watched = source.data.volume[source.data.volume > 0].mean() / math.prod(grid.spacing)
        density += float(typical / max(watched, 1))
    pointwise = any(source.pointwise for source in spec.sources)
    return Plan(grid, data.rows, spec.padding, None if pointwise else widths, density, data.frame)


def wanted_resolution(spec: Specification) -> float:
    ndim = min(len(spec.data.cuts), 3) - 1
    if any(source.pointwise for source in spec.sources):
        seasonal = any(summand.seasonal for summand in spec.summands)
        return min(_EVENTS_RESOLUTION[ndim], _SEASON_RESOLUTION if seasonal else math.inf)
    rich = all(source.data.rough_counts.max() > _RICH for source in spec.sources)
    noisy = all(isinstance(source.likelihood, NegativeBinomial) for source in spec.sources)
    return 0.0 if rich or noisy else _COUNTS_RESOLUTION[ndim]


def _resolution(spec: Specification, cells: Cells, values: Values) -> tuple[float, ...]:
    grid, pointwise = cells.grid, any(source.pointwise for source in spec.sources)
    # Counts show a season only bin by bin, however sharp it is.
    seen = [summand for summand in spec.summands if pointwise or not summand.seasonal]
    return tuple(
        min((summand.half_width(values, axis, grid) for summand in seen), default=math.inf) / step
        for axis, step in enumerate(grid.spacing)
    )


def _refined(spec: Specification, cells: Cells, values: Values) -> Cells:
    """Halve the cells along the worst-resolved axes, until all will do or the limit is met."""
    ndim, time, wanted = len(cells.grain), spec.data.frame.time, wanted_resolution(spec)
    pointwise = any(source.pointwise for source in spec.sources)
    most = math.inf if pointwise else _COUNTS_GRAIN
    while spec.grain is None:
        resolution = np.array(_resolution(spec, cells, values))
        resolution[np.array(cells.grain) >= most] = math.inf
        worst = resolution.argmin()
        kin = (np.arange(ndim) == time) == (worst == time)  # axes of space stay alike
        finer = cells.halved(kin & (resolution <= 1.5 * resolution[worst]))
        if resolution[worst] >= wanted or finer is cells:
            break
        cells = finer
    return cells
