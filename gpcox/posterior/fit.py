"""The draws of a fit, and the rate that they imply. NumPy only, so no question compiles."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from gpcox import cores
from gpcox.field.bases import Basis
from gpcox.field.binning import Binning, Direct
from gpcox.field.grid import Grid
from gpcox.field.likelihoods import NegativeBinomial, Poisson
from gpcox.field.model import Field
from gpcox.observations import covariates as covariate_values
from gpcox.observations.counts import Counts
from gpcox.observations.events import Events
from gpcox.observations.windows import Window, mesh
from gpcox.posterior.diagnostics import Diagnostics

Covariates = Mapping[str, Any] | None
Sampler = Callable[[Any], np.ndarray]  # some values, in a slice or a list of the draws
CHUNK = 1_000_000  # numbers in an array of a chunk of draws
LARGE = 10_000_000  # from this many latents in all, they are worked on in single precision


@dataclasses.dataclass(eq=False, repr=False)
class Fit:
    """Everything that a fit leaves behind. Arrays have the draws on their first axis."""

    data: Counts
    events: Events | None
    pointwise: bool  # whether the likelihood saw where in its bin each event lies
    grid: Grid
    field: Field
    terms: tuple[str, ...]  # the name of each of the field's bases
    slopes: np.ndarray  # of each of the field's effects
    latents: np.ndarray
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

    @property
    def draws(self) -> int:
        return len(self.latents)

    @property
    def components(self) -> tuple[str, ...]:
        """The names of the parts that add up to the log rate."""
        return tuple(dict.fromkeys([*(effect.name for effect in self.field.effects), *self.terms]))

    @property
    def unit(self) -> str:
        """The unit of the rate, in words."""
        axes = self.data.frame.axes
        if self.data.regions is not None and self.data.weighted:
            axes = axes[2:]
        units = [axis.unit or "unit" for axis in axes]
        if len(units) > 1 and units[0] == units[1]:
            units[:2] = ["unit area" if units[0] == "unit" else f"{units[0]}²"]
        units += ["unit of exposure"] * self.data.weighted
        units += ["trial"] * (self.events is not None and self.events.trials > 1)
        return " per ".join(["events", *units])

    def chunks(self, width: int = 0) -> list[slice]:
        """The draws, a few at a time, for work that takes `width` numbers a draw."""
        size = max(1, CHUNK // max(width, self.field.size, math.prod(self.field.shape)))
        return [slice(start, start + size) for start in range(0, self.draws, size)]

    def collect(self, sampler: Sampler, width: int = 0) -> np.ndarray:
        """A sampler's values in every draw. Only those are kept, however large its work."""
        first, *rest = self.chunks(width)
        with cores.quiet():
            head = sampler(first)
            values = np.empty((self.draws, *head.shape[1:]))
            values[first] = head
            cores.each(lambda chunk: np.copyto(values[chunk], sampler(chunk)), rest)
        return values

    def average(self, sampler: Sampler) -> np.ndarray:
        """The mean of a sampler's values over the draws."""

        def total(share: int) -> Any:
            return sum(sampler(chunk).sum(axis=0, dtype=float) for chunk in self.chunks()[share::4])

        with cores.quiet():
            return np.divide(sum(cores.each(total, range(4))), self.draws)

    def parts(self, chunk: slice) -> list[tuple[Basis, np.ndarray, np.ndarray]]:
        """Each basis, with its latents and its spectrum in these draws."""
        kind = self.latents.dtype if self.latents.size > LARGE else float
        latents = self.field.split(np.asarray(self.latents[chunk], kind))[1]
        spectra = [np.asarray(spectrum[chunk], kind) for spectrum in self.spectra]
        return list(zip(self.field.bases, latents, spectra))

    @functools.cached_property
    def _binning(self) -> Binning:
        """Kept, since regions have to be cut by every cell."""
        return Binning.of(self.data, self.grid)

    def rates(self, by_cell: bool = False) -> Sampler:
        """The mean rate in each bin: (draws, *counts.shape), or `by_cell` (draws, groups, n)."""
        shape = (self.field.shape[0], math.prod(self.grid.shape)) if by_cell else self.data.shape
        binning = Direct() if by_cell else self._binning

        def sample(chunk: slice) -> np.ndarray:
            coefficients = [basis.coefficients(xi, a) for basis, xi, a in self.parts(chunk)]
            values = self.field.log_rate(list(self.slopes[chunk].T), coefficients, binning)[0]
            return np.exp(values, dtype=float).reshape(-1, *shape)

        return sample

    def expected(self, bins: np.ndarray | None = None) -> Sampler:
        """Expected counts: (draws, *counts.shape), or (draws, n) in a mask of `bins`."""
        rates, effort = self.rates(), self.data.effort
        if bins is None:
            return lambda chunk: rates(chunk) * effort
        chosen, effort = np.flatnonzero(bins), effort[bins]
        return lambda chunk: rates(chunk).reshape(-1, bins.size).take(chosen, axis=1) * effort

    def expected_counts(self) -> np.ndarray:
        """The expected count in each bin, observed or not: (draws, *counts.shape)."""
        return self.collect(self.expected(), self.data.counts.size)

    def likelihood(self, ndim: int, draws: Any = slice(None)) -> Poisson:
        """The likelihood, ready for arrays of `ndim` axes with the draws on the first."""
        if "dispersion" not in self.parameters:
            return Poisson()
        return NegativeBinomial(self.parameters["dispersion"][draws].reshape(-1, *[1] * (ndim - 1)))

    def sample_counts(self, expected: np.ndarray, seed: int) -> np.ndarray:
        rng = np.random.default_rng([self.seed, 2, seed])
        return self.likelihood(expected.ndim).sample(rng, expected)

    def predictive_counts(self, seed: int = 0) -> np.ndarray:
        """Counts simulated from each draw: (draws, *counts.shape)."""
        return self.sample_counts(self.expected_counts(), seed)

    def log_rates(self, x: np.ndarray, covariates: Covariates = None, only: str = "") -> Sampler:
        """(draws, groups, n) at model coordinates (n, d), of all components or `only` one."""
        known = [effect.name for effect in self.field.effects[1:]]
        if unknown := set(covariates or ()) - set(known):
            raise ValueError(f"There is no covariate {unknown.pop()!r}. The model has {known}.")
        columns = {
            index: self._covariate(effect, x, covariates or {})
            for index, effect in enumerate(self.field.effects)
            if only in ("", effect.name) and len(x)
        }
        clock = np.column_stack([axis.clock(c) for axis, c in zip(self.data.frame.axes, x.T)])
        cells = self.grid.centred(x)

        def sample(chunk: slice) -> np.ndarray:
            slopes = self.slopes[chunk]
            result = np.zeros((len(slopes), self.field.shape[0], len(x)))
            for index, values in columns.items():
                result += slopes[:, index, None, None] * values
            for index, (basis, latents, spectrum) in enumerate(self.parts(chunk)):
                if only not in ("", self.terms[index]) or not len(x):
                    continue
                if cells is None or basis.snapped:
                    seeds = [(self.seed, index, i) for i in np.arange(self.draws)[chunk]]
                    result += basis.at(latents, spectrum, x, clock, seeds)
                else:
                    values = basis.cells(basis.coefficients(latents, spectrum))
                    values = np.broadcast_to(values, (*values.shape[:2], *self.grid.shape))
                    result += values.reshape(*values.shape[:2], -1).take(cells, axis=2)
            return result

        return sample

    def _covariate(self, effect: Any, x: np.ndarray, given: Mapping[str, Any]) -> np.ndarray:
        if effect.name == "intercept":
            return effect.values
        if effect.name in given:
            source = given[effect.name]
            if not covariate_values.is_field(source):
                values = np.asarray(source, float)
                if values.shape[-1:] not in ((), (len(x),)) or not np.isfinite(values).all():
                    raise ValueError(f"The covariate {effect.name!r} needs a finite value a point.")
                return values - effect.centre
            frame = self.data.frame
            return covariate_values.at_points(effect.name, source, frame, x, True) - effect.centre
        if not Window(tuple(e[None, [0, -1]] for e in self.grid.edges)).contains(x).all():
            raise ValueError(
                f"The covariate {effect.name!r} is not known outside the window. "
                f"Pass its values there, as covariates={{{effect.name!r}: ...}}."
            )
        return effect.values[:, (self.data if effect.on_bins else self.grid).locate(x)]

    def predict(self, bins: Counts, covariates: Covariates = None) -> tuple[Sampler, np.ndarray]:
        """Expected counts (draws, *bins.shape) in any bins, and the effort in each."""
        low = np.maximum([cuts[0] for cuts in bins.cuts], np.array(bins.window.bounds)[:, 0])
        high = np.minimum([cuts[-1] for cuts in bins.cuts], np.array(bins.window.bounds)[:, 1])
        grid, centres = self.grid.covering(list(zip(low, np.maximum(low, high))))
        overlap = bins.window.overlap(bins.cuts, grid.edges, bins.regions)
        used = np.flatnonzero(np.bincount(overlap.indices))
        overlap, given, lifts = overlap[:, used], dict(covariates or {}), []
        for effect, slope in zip(self.field.effects, self.slopes.T):
            if effect.name in given and not covariate_values.is_field(given[effect.name]):
                values = covariate_values.per_bin(effect.name, given[effect.name], bins, True)
                lifts.append((slope, np.broadcast_to(values - effect.centre, bins.shape)))
                given[effect.name] = effect.centre
        log_rates, factor = self.log_rates(mesh(centres)[used], given), bins.exposure * bins.live
        step = max(1, CHUNK // max(len(used) * self.field.shape[0], 1))

        def piece(chunk: np.ndarray) -> np.ndarray:
            rate = np.exp(log_rates(chunk))
            expected = (overlap @ rate.reshape(math.prod(rate.shape[:2]), -1).T).T
            lift = sum(np.multiply.outer(slope[chunk], values) for slope, values in lifts)
            return expected.reshape(-1, *bins.shape) * np.exp(lift) * factor

        def sample(chunk: slice) -> np.ndarray:
            """In smaller pieces if the bins cover many more cells than the fit had."""
            rows = np.arange(self.draws)[chunk]
            return np.concatenate([piece(rows[i : i + step]) for i in range(0, len(rows), step)])

        return sample, overlap.sum(axis=1).reshape(bins.bin_shape) * factor
