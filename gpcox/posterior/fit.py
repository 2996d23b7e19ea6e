"""The draws of a fit, and the rate that they imply. NumPy only, so no question compiles."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Mapping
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

    def chunks(self, width: int = 0) -> Iterator[slice]:
        """The draws, a few at a time, for work that takes `width` numbers a draw."""
        size = max(1, 1_000_000 // max(width, self.field.size, math.prod(self.field.shape)))
        return (slice(start, start + size) for start in range(0, self.draws, size))

    def parts(self, chunk: slice) -> list[tuple[Basis, np.ndarray, np.ndarray]]:
        """Each basis, with its latents and its spectrum in these draws."""
        kind = self.latents.dtype if self.latents.size > LARGE else float
        latents = self.field.split(np.asarray(self.latents[chunk], kind))[1]
        spectra = [np.asarray(spectrum[chunk], kind) for spectrum in self.spectra]
        return list(zip(self.field.bases, latents, spectra))

    def bin_rates(self, by_cell: bool = False) -> np.ndarray:
        """The mean rate in each bin: (draws, *counts.shape), or `by_cell` (draws, groups, n)."""
        shape = (self.field.shape[0], math.prod(self.grid.shape)) if by_cell else self.data.shape
        binning = Direct() if by_cell else Binning.of(self.data, self.grid)
        rates = np.empty((self.draws, math.prod(shape)))

        def fill(chunk: slice) -> None:
            coefficients = [basis.coefficients(xi, a) for basis, xi, a in self.parts(chunk)]
            values = self.field.log_rate(list(self.slopes[chunk].T), coefficients, binning)[0]
            np.exp(values.reshape(len(values), -1), out=rates[chunk])

        with cores.quiet():
            cores.each(fill, list(self.chunks()))
        return rates.reshape(self.draws, *shape)

    def expected_counts(self) -> np.ndarray:
        """The expected count in each bin, observed or not: (draws, *counts.shape)."""
        expected = self.bin_rates()
        expected *= self.data.effort
        return expected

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

    def log_rate(
        self, x: np.ndarray, covariates: Covariates = None, only: str = "", draw: int | None = None
    ) -> np.ndarray:
        """(draws, groups, n) at model coordinates (n, d). Or `only` one component, or one draw."""
        if draw is not None and not 0 <= draw < self.draws:
            raise ValueError(f"draw={draw} is out of range. The fit has {self.draws} draws.")
        known = [effect.name for effect in self.field.effects[1:]]
        if unknown := set(covariates or ()) - set(known):
            raise ValueError(f"There is no covariate {unknown.pop()!r}. The model has {known}.")
        slopes = self.slopes if draw is None else self.slopes[[draw]]
        result = np.zeros((len(slopes), self.field.shape[0], len(x)))
        for effect, slope in zip(self.field.effects, slopes.T):
            if only in ("", effect.name) and len(x):
                result += slope[:, None, None] * self._covariate(effect, x, covariates or {})
        clock = np.column_stack([axis.clock(c) for axis, c in zip(self.data.frame.axes, x.T)])
        chunks = self.chunks(len(x)) if draw is None else [slice(draw, draw + 1)]
        for chunk in chunks if len(x) else ():
            rows = result[chunk] if draw is None else result
            for index, (basis, latents, spectrum) in enumerate(self.parts(chunk)):
                if only in ("", self.terms[index]):
                    seeds = [(self.seed, index, i) for i in range(self.draws)[chunk]]
                    rows += basis.at(latents, spectrum, x, clock, seeds)
        return result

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

    def predict(self, bins: Counts, covariates: Covariates = None) -> tuple[np.ndarray, np.ndarray]:
        """Expected counts (draws, *bins.shape) in any bins, and the effort in each."""
        low = np.maximum([cuts[0] for cuts in bins.cuts], np.array(bins.window.bounds)[:, 0])
        high = np.minimum([cuts[-1] for cuts in bins.cuts], np.array(bins.window.bounds)[:, 1])
        grid, centres = self.grid.covering(list(zip(low, np.maximum(low, high))))
        overlap = bins.window.overlap(bins.cuts, grid.edges, bins.regions)
        used = np.unique(overlap.indices)
        overlap, x = overlap[:, used], mesh(centres)[used]
        groups = self.field.shape[0]
        given, lift = dict(covariates or {}), np.zeros((self.draws, *bins.shape))
        for effect, slope in zip(self.field.effects, self.slopes.T):
            if effect.name in given and not covariate_values.is_field(given[effect.name]):
                values = covariate_values.per_bin(effect.name, given[effect.name], bins, True)
                lift += np.multiply.outer(slope, values - effect.centre)
                given[effect.name] = effect.centre
        expected = np.zeros((self.draws * groups, overlap.shape[0]))
        step = max(1, 20_000_000 // len(expected))
        for first in range(0, len(x), step):
            rate = np.exp(self.log_rate(x[first : first + step], given)).reshape(len(expected), -1)
            expected += (overlap[:, first : first + step] @ rate.T).T
        factor = bins.exposure * bins.live
        effort = overlap.sum(axis=1).reshape(bins.bin_shape) * factor
        return expected.reshape(lift.shape) * np.exp(lift) * factor, effort
