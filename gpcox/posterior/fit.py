"""The draws of a fit, and the rate that they imply, by the blocks that the engine solved."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, Self

import jax
import numpy as np

from gpcox.backend import cores
from gpcox.backend.arrays import in_float64
from gpcox.data import labels
from gpcox.data.counts import Counts
from gpcox.data.events import Events
from gpcox.data.grid import Grid
from gpcox.observation.likelihoods import Likelihood
from gpcox.observation.noise import Noise
from gpcox.observation.predictor import Sum
from gpcox.observation.source import Source
from gpcox.observation.support import Canvas, Support
from gpcox.posterior.diagnostics import Diagnostics
from gpcox.terms.base import Block
from gpcox.terms.bases import Scalars
from gpcox.triggering import added

Covariates = Mapping[str, Any] | None
Sampler = Callable[[Any], np.ndarray]  # some values, in a slice or a list of the draws
CHUNK = 1_000_000  # numbers in an array of a chunk of draws
LARGE = 10_000_000  # from this many latents in all, they are worked on in single precision


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Fit:
    """Everything that a fit leaves behind. Arrays have the draws on their first axis."""

    sources: tuple[Source, ...]  # answers are for the first
    grid: Grid
    blocks: tuple[Block, ...]
    parts: tuple[np.ndarray, ...]  # each block's latents; for named numbers, those themselves
    spectra: tuple[np.ndarray, ...]
    parameters: dict[str, np.ndarray]
    free: tuple[str, ...]  # the parameters that were not fixed
    prior_parameters: dict[str, np.ndarray]
    covariance: dict[str, np.ndarray]  # "lags", and the kernel there: "prior" and "posterior"
    method: str
    seed: int
    chains: int
    sample_stats: dict[str, np.ndarray]
    history: dict[str, np.ndarray]
    diagnostics: Diagnostics
    found: str = ""  # what the automatic model holds, in words
    log_prior: Any = None  # by parameter, the density of each draw
    model: Any = None  # the CoxProcess

    def of(self, name: str) -> Self:
        """The same fit, answering for another of its data sets."""
        place = labels.find([source.name for source in self.sources], name, "data set")
        others = self.sources[:place] + self.sources[place + 1 :]
        return dataclasses.replace(self, sources=(self.sources[place], *others))

    @property
    def data(self) -> Counts:
        return self.sources[0].data

    @property
    def events(self) -> Events | None:
        return self.sources[0].events

    @property
    def pointwise(self) -> bool:
        return self.sources[0].pointwise

    @property
    def cascade(self) -> Any:
        return self.sources[0].cascade

    @functools.cached_property
    def background(self) -> Self:
        """The same fit without what events trigger. It gives every answer for the background."""
        if self.cascade is None:
            return self
        first = dataclasses.replace(self.sources[0], cascade=None)
        return dataclasses.replace(self, sources=(first, *self.sources[1:]))

    @property
    def draws(self) -> int:
        return len(self.parts[0])

    @property
    def latents(self) -> np.ndarray:
        return np.hstack(self.parts)

    @property
    def components(self) -> tuple[str, ...]:
        """The names of the parts that add up to the log rate."""
        return tuple(dict.fromkeys(block.name for block in self.blocks if block.in_rate))

    @property
    def unit(self) -> str:
        """The unit of the rate, in words."""
        data, axes = self.data, self.data.frame.axes
        if data.relative:
            return "relative risk"
        if data.weighted and data.regions is not None:
            axes = axes[2:]
        units = [axis.unit or "unit" for axis in axes]
        if len(units) > 1 and units[0] == units[1]:
            units[:2] = ["unit area" if units[0] == "unit" else f"{units[0]}²"]
        if data.weighted:
            units = ["unit of time" if unit == "unit" else unit for unit in units]
            units.append("unit of exposure")
        units += ["trial"] * (self.events is not None and self.events.trials > 1)
        return " per ".join(["events", *units])

    @functools.cached_property
    def canvas(self) -> Canvas:
        windows = tuple(source.data.window for source in self.sources)
        return Canvas(self.data.frame, self.grid, self.data.groups, windows)

    def chunks(self, width: int = 0) -> list[slice]:
        """The draws, a few at a time, for work that takes `width` numbers a draw."""
        cells = self.data.rows * math.prod(self.grid.shape)
        size = max(1, CHUNK // max(width, cells, sum(part.shape[1] for part in self.parts)))
        return [slice(start, start + size) for start in range(0, self.draws, size)]

    @in_float64
    def collect(self, sampler: Sampler, width: int = 0) -> np.ndarray:
        """A sampler's values in every draw. Only those are kept, however large its work."""
        first, *rest = self.chunks(width)
        with cores.quiet():
            head = sampler(first)
            values = np.empty((self.draws, *head.shape[1:]))
            values[first] = head
            cores.each(lambda chunk: np.copyto(values[chunk], sampler(chunk)), rest)
        return values

    @in_float64
    def average(self, sampler: Sampler) -> np.ndarray:
        """The mean of a sampler's values over the draws."""

        def total(share: int) -> Any:
            return sum(sampler(chunk).sum(axis=0, dtype=float) for chunk in self.chunks()[share::4])

        with cores.quiet():
            return np.divide(sum(cores.each(total, range(4))), self.draws)

    def support(self, where: Any = None, covariates: Covariates = None) -> Support:
        """For the data's bins, other bins, or model coordinates (n, d)."""
        known = [name for block in self.blocks for name in block.covariates]
        for name in covariates or ():
            labels.find(list(dict.fromkeys(known)), name, "covariate")
        if where is None:
            return dataclasses.replace(self._own, given=covariates) if covariates else self._own
        make: Any = Support.of_bins if isinstance(where, Counts) else Support.of_points
        return make(self.canvas, self.sources[0].name, where, covariates)

    @functools.cached_property
    def _own(self) -> Support:
        """Kept, since regions have to be cut by every cell."""
        return Support.of_cells(self.canvas, self.sources[0].name, self.data)

    def term(self, index: int, support: Support, masked: bool = True) -> tuple[Any, bool]:
        """A sampler of one block's values, or None; and whether they lie on the support's bins."""
        block, mask = self.blocks[index], self.blocks[index].mask(support) if masked else 1
        if not np.any(mask) or (found := block.sampler(support)) is None:
            return None, False
        stream = sum(not isinstance(b.basis, Scalars) for b in self.blocks[:index])
        large = sum(part.size for part in self.parts) > LARGE
        kind = self.parts[-1].dtype if large else float

        def sample(chunk: Any) -> np.ndarray:
            seeds = [(self.seed, stream, i) for i in np.arange(self.draws)[chunk]]
            latents, spectrum = (
                np.asarray(a[index][chunk], kind) for a in (self.parts, self.spectra)
            )
            values = found[0](latents, spectrum, seeds)
            return values * mask if np.ndim(mask) else values

        return sample, found[1]

    def log_rates(self, x: np.ndarray, covariates: Covariates = None, only: str = "") -> Sampler:
        """(draws, groups, n) at model coordinates (n, d), of all components or `only` one."""
        support = self.support(x, covariates)
        chosen = [i for i, block in enumerate(self.blocks) if only in ("", block.name) and len(x)]
        terms = [term for i in chosen if (term := self.term(i, support)[0])]

        def sample(chunk: Any) -> np.ndarray:
            result = np.zeros((len(self.parts[0][chunk]), self.data.rows, len(x)))
            for term in terms:
                result += term(chunk)
            return result

        return sample

    def rates(self, bins: Counts | None = None, covariates: Covariates = None) -> Sampler:
        """The mean rate (draws, *bins.shape) in any bins, by default the data's."""
        own = self.rates_on(self.support(bins, covariates))
        if self.cascade is None:
            return own
        triggered = self._triggered if bins is None else added.in_bins(self.cascade, bins)
        return lambda chunk: own(chunk) + triggered(chunk)

    @functools.cached_property
    def _triggered(self) -> Sampler:
        return added.in_bins(self.cascade, self.data)

    def rates_on(self, support: Support) -> Sampler:
        terms, on_bins = zip(*(self.term(index, support) for index in range(len(self.blocks))))
        total, bins = Sum(support.binning, on_bins, (self.data.rows, support.size)), support.bins
        step = max(1, CHUNK // (support.size * self.data.rows))

        def piece(rows: Any) -> np.ndarray:
            log_rate = total.log_rate([term and term(rows) for term in terms])[0]
            return np.exp(log_rate, dtype=float).reshape(-1, *bins.shape)  # type: ignore[union-attr]

        def sample(chunk: Any) -> np.ndarray:
            """In smaller pieces if the bins cover many more cells than the fit had."""
            rows = np.arange(self.draws)[chunk]
            pieces = [piece(rows[i : i + step]) for i in range(0, len(rows), step)]
            return np.concatenate(pieces) if pieces[1:] else pieces[0]

        return sample

    def cell_rates(self) -> tuple[Sampler, Counts]:
        """The background rate in each cell, and the cells as bins."""
        cells = Counts.blank(self.data, self.grid.edges, self.data.window)
        return self.rates_on(Support.of_cells(self.canvas, self.sources[0].name, cells)), cells

    def expected(self, bins: np.ndarray | None = None) -> Sampler:
        """Counts expected to be seen: (draws, *counts.shape), or (draws, n) in a mask of `bins`."""
        rates, effort, stages = self.rates(), self.data.effort, self.sources[0].stages(self.blocks)

        def sample(chunk: Any) -> np.ndarray:
            expected = (rates(chunk) * effort).reshape(-1, effort.size)
            if stages is not None:
                parts = [
                    None
                    if b.in_rate
                    else b.basis.coefficients(x[chunk] * 1.0, a[chunk]).astype(float)
                    for b, x, a in zip(self.blocks, self.parts, self.spectra)
                ]
                eta = stages.linearise(np.log(expected + 1e-300), parts)[0][:, : effort.size]
                expected = np.exp(eta) * (effort.ravel() > 0)
            return (
                expected.reshape(-1, *effort.shape) if bins is None else expected[:, bins.ravel()]
            )

        return sample

    def own_expected(self) -> Sampler:
        """As `expected`, times each observed bin's own factor if the likelihood has one."""
        expected, seen = self.expected(), self.data.observed
        if not isinstance(self.sources[0].likelihood, Noise):
            return expected

        def sample(chunk: Any) -> np.ndarray:
            mean, noise = expected(chunk), self.likelihood(1 + seen.ndim, chunk)
            rng = np.random.default_rng([self.seed, 7, np.arange(self.draws)[chunk][0]])
            factor = noise.factor(rng, np.where(seen, self.data.counts, 0), mean)  # type: ignore[attr-defined]
            return mean * np.where(seen, factor, 1)

        return sample

    def expected_counts(self) -> np.ndarray:
        """The expected count in each bin, observed or not: (draws, *counts.shape).

        Under `Noise`, an observed bin's includes that bin's own effect.
        """
        return self.collect(self.own_expected(), self.data.counts.size)

    def likelihood(self, ndim: int, draws: Any = slice(None)) -> Likelihood:
        """The likelihood, ready for arrays of `ndim` axes with the draws on the first."""
        shape = (-1, *[1] * (ndim - 1))
        return jax.tree.map(lambda value: value[draws].reshape(shape), self.sources[0].likelihood)

    @in_float64
    def log_density(
        self, counts: np.ndarray, expected: np.ndarray, draws: Any = slice(None)
    ) -> Any:
        """Of some counts (n,), given their `expected` values (draws, n)."""
        return np.asarray(self.likelihood(2, draws).log_density(counts, np.log(expected + 1e-300)))

    def sample_counts(self, expected: np.ndarray, seed: int) -> np.ndarray:
        rng = np.random.default_rng([self.seed, 2, seed])
        return self.likelihood(expected.ndim).sample(rng, expected)

    def predictive_counts(self, seed: int = 0) -> np.ndarray:
        """Counts simulated from each draw: (draws, *counts.shape)."""
        return self.sample_counts(self.collect(self.expected(), self.data.counts.size), seed)

    def pick(self, values: np.ndarray, group: Any, weights: Any = 1.0) -> np.ndarray:
        """From (draws, groups, ...), one group or the weighted sum of all."""
        if group is None:
            return values[:, 0] if values.shape[1] == 1 else (values * weights).sum(axis=1)
        return values[:, self.row(group)]

    def row(self, group: Any) -> int:
        return labels.find(self.data.groups or (), group, "group")

    @property
    def shares(self) -> np.ndarray:
        """Each group's weight (groups, 1) in every rate of all together.

        Rates add over groups. Rates per head average, by the groups' shares of all the exposure.
        """
        effort = self.data.effort.reshape(self.data.rows, -1).sum(axis=1, keepdims=True)
        return effort / effort.sum() if self.data.weighted else np.ones_like(effort)
