"""`CoxProcess`: the model that users build, fit, simulate from, or hand to NumPyro."""

from __future__ import annotations

import dataclasses
import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import numpyro

from gpcox.backend import cores
from gpcox.backend.arrays import in_float64
from gpcox.data.counts import Counts
from gpcox.data.covariates import PerBin
from gpcox.data.events import Events
from gpcox.data.joined import joined
from gpcox.kernels import Kernel
from gpcox.model import automatic, fitting, starts, view
from gpcox.model.layout import Layout
from gpcox.model.search import Attempt, Search
from gpcox.model.specification import Options, Specification, specify
from gpcox.posterior import future
from gpcox.posterior.diagnostics import UntrustedFitWarning
from gpcox.posterior.posterior import Posterior

Data = Events | Counts


class CoxProcess:
    """A log-Gaussian Cox process: `log rate = intercept + covariates + GP`.

    Every parameter is a number (fixed), a NumPyro distribution (its prior), or left out.

    Args:
        data: `Events` or `Counts`, or by name several data sets of one rate. For those,
            `likelihood`, `dispersion`, `observation` and `bins` may be given by name too.
        kernel: the GP's covariance; `True` is Matern 3/2, and `False` no GP. With one, the model
            is exactly what is written. Without, gpcox chooses all that is left out (see `found`).
        intercept: the log of a rate per unit of the data's coordinates.
        covariates: by name, a value per bin, an xarray raster, a function of the coordinates, or
            a term such as `Factor`, `Smooth`, `Step`, `Varying` or `RegionEffect`.
        coefficients: priors for the covariates, by name.
        season: a period or a `Season`, a list of them, or `False` for none.
        drift: with a kernel, whether the seasons may change their shape over time.
        group_kernel: the covariance of each group's deviation from the shared log rate.
        holidays: dates that share an effect, or by name several such sets.
        triggering: a `Triggering`, by which events trigger events, or `False` for none.
        likelihood: "poisson", "negative-binomial", "noise", "outliers", "zero-inflated",
            "presence" or a `Likelihood`.
        dispersion: of the negative binomial, whose variance is `m + dispersion * m^2`.
        observation: a `Background`, `Delay`, `Detection` or other `Observer`, or a list of them.
        bins: for `Events`, the bins in which results are reported (see `Events.bin`).
        grain: cells per bin and axis.
        padding: added to each side of the window, in the data's units.
    """

    @in_float64
    def __init__(
        self,
        data: Data | Mapping[str, Data],
        kernel: Kernel | bool | None = None,
        *,
        intercept: Any = None,
        covariates: Mapping[str, Any] | None = None,
        coefficients: Mapping[str, Any] | None = None,
        season: Any = None,
        drift: bool = False,
        group_kernel: Kernel | None = None,
        holidays: Any = None,
        triggering: Any = None,
        likelihood: Any = None,
        dispersion: Any = None,
        observation: Any = None,
        bins: Any = None,
        grain: int | Sequence[int] | None = None,
        padding: Any = None,
    ) -> None:
        self._options = Options(**{k: v for k, v in locals().items() if k not in ("self", "data")})
        self._given = data
        self._first  # noqa: B018  (a mistake should show now, and not in the fit)

    @functools.cached_property
    @in_float64
    def _specification(self) -> Specification:
        options, found = automatic.choose(self._given, self._options)
        return dataclasses.replace(specify(self._given, options), found=found)

    @functools.cached_property
    @in_float64
    def _first(self) -> Attempt:
        t, layout = starts.start(self._specification)
        return Attempt(layout, t)

    @property
    def data(self) -> Counts:
        """The bins in which results are reported: those of the first data set."""
        return self._specification.data

    @property
    def found(self) -> str:
        """What the automatic model found in the data, in words. Empty if a kernel was given."""
        return self._specification.found

    @functools.cached_property
    @in_float64
    def _prior_layout(self) -> Layout:
        with jax.ensure_compile_time_eval():  # NumPyro may be tracing when it first asks
            return starts.for_prior(self._first.layout)

    @property
    def _inputs(self) -> Any:
        inputs = {
            s.name: s.data if s.events is None else s.events for s in self._specification.sources
        }
        return inputs.get("", inputs)

    def with_data(self, data: Data | Mapping[str, Data]) -> CoxProcess:
        """The same model for other data. One data set replaces the first of several."""
        if isinstance(own := self._inputs, dict) and not isinstance(data, Mapping):
            data = own | {next(iter(own)): data}
        parts = data.values() if isinstance(data, Mapping) else [data]
        binned = all(isinstance(part, Counts) for part in parts)
        options = dataclasses.replace(self._options, bins=None) if binned else self._options
        return CoxProcess(data, **vars(options))

    def extended(self, new: Any, covariates: Mapping[str, Any] | None = None) -> CoxProcess:
        """The same model with later rows in its first data set. See `Posterior.update`."""
        source, given, options = (
            self._specification.sources[0],
            dict(covariates or {}),
            self._description(),
        )
        data, terms = (
            joined(source.data if source.events is None else source.events, new),
            dict(options.covariates),
        )
        for name, term in terms.items():
            for key, old in vars(term).items():
                if isinstance(old, PerBin) and not old.lasting:
                    longer = old.extended(name, data, given.pop(name, None))
                    terms[name] = dataclasses.replace(term, **{key: longer})
        if given:
            raise ValueError(f"The model has no covariates {[*given]} with a value per bin.")
        inputs = self._inputs
        inputs = inputs | {source.name: data} if isinstance(inputs, dict) else data
        changes = {"covariates": terms, "observation": self._options.observation}
        return CoxProcess(inputs, **vars(options) | changes)

    def __reduce__(self) -> tuple[Any, ...]:
        return rebuild, (self._given, self._options)

    @in_float64
    def fit(
        self,
        method: str = "mgvi",
        *,
        draws: int | None = None,
        seed: int = 0,
        progress: bool | None = None,
        max_iterations: int = 100,
    ) -> Posterior:
        """Fit by the `method` "mgvi", "nuts", "joint-mgvi" or "map" (one draw, the mode).

        By default there are 1,000 `draws`, or down to 100 on a large grid, and a `progress` bar on
        a terminal or in a notebook. Elsewhere a long fit writes a line every ten seconds. A `seed`
        repeats its draws. `max_iterations` limits the Gaussian's updates on one grid.
        """
        posterior = fitting.fit(self._first, method, draws, seed, max_iterations, progress)
        if not posterior.diagnostics.ok:
            warnings.warn(str(posterior.diagnostics), UntrustedFitWarning, stacklevel=3)
        return dataclasses.replace(posterior, model=self)

    @in_float64
    def prior(self, draws: int = 100, seed: int = 0) -> Posterior:
        """Some `draws` from the prior, by a `seed`. They answer and plot like a fit."""
        return fitting.prior(self._prior_layout, draws, seed)

    def simulate(self, seed: int = 0) -> tuple[Any, Posterior]:
        """New data like the model's own, and the one prior draw that is their truth.

        With an observer they are `Counts`, and what it measured apart from those stays as it was.
        Each `seed` gives another pair.
        """
        truth, new = self.prior(1, seed), dict[str, Data]()
        for number, source in enumerate(truth.sources):
            own, data = truth.of(source.name), source.data
            if source.events is not None and not source.observers:
                new[source.name] = own.simulate_events(seed=seed + number)
            else:
                counts = own.predictive_counts(seed + number)
                if source.cascade is not None:
                    counts = future.forecast(own, data, None, seed).counts.draws
                counts = np.where(data.informative, counts[0], np.nan)
                new[source.name] = data.replace(counts=counts, ranges=None)
        return new.get("", new), truth

    def __call__(self) -> None:
        """The model, for NumPyro's `MCMC`, `SVI` and `Predictive`, in the caller's precision."""
        # Predictive masks the whole model, and then wants new counts in place of the data.
        view.sample_counts(self._prior_layout, numpyro.get_mask() is not False)

    @in_float64
    def whitened(self, seed: int = 0) -> Callable[[], None]:
        """The same posterior as a NumPyro model that is nearly a standard normal, for `MCMC`.

        The `seed` is for the Gaussian fit that whitens it.
        """
        with cores.quiet():
            best = Search(np.random.default_rng(seed), 100, precise=True).best(self._first)
        return view.whitened(best.layout, best.fit)

    def _description(self) -> Options:
        """The options as a file holds them, with covariates and observers as they were read."""
        spec = self._specification
        stated = list(getattr(self._options.covariates, "keys", tuple)())
        terms: dict[str, Any] = {name: spec.terms[name] for name in stated}
        for name, covariate in (pair for block in spec.blocks for pair in block.covariates.items()):
            for key in {"values", "classes"} & getattr(terms.get(name), "__dict__", {}).keys():
                terms[name] = dataclasses.replace(terms[name], **{key: covariate})
        observers = {source.name: source.observers for source in spec.sources}
        return dataclasses.replace(
            self._options,
            covariates=terms,
            coefficients=None,
            observation=observers.get("", observers),
        )

    def __repr__(self) -> str:
        spec = self._specification
        names = dict.fromkeys(block.name for block in spec.blocks if block.in_rate)
        data = self._inputs if len(spec.sources) > 1 else self.data
        return f"<CoxProcess: {' + '.join(names)}, on {data!r}>"


def rebuild(data: Any, options: Options) -> CoxProcess:
    """A model that was checked when it was first made, and so is laid out only when it is used."""
    model = CoxProcess.__new__(CoxProcess)
    model._given, model._options = data, options
    return model
