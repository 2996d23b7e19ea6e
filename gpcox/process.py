"""`CoxProcess`: the model that users build, fit, simulate from, or hand to NumPyro."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import numpyro
import numpyro.distributions as dist

from gpcox import fitting, starts
from gpcox.arrays import in_float64
from gpcox.component import sample_counts, whitened_model
from gpcox.field import terms
from gpcox.field.layout import Specification
from gpcox.field.likelihoods import NegativeBinomial, Poisson
from gpcox.kernels import Constant, Kernel, Matern32, Periodic, SquaredExponential
from gpcox.kernels.parameters import Domain, Parameters
from gpcox.observations.axes import Frame, is_duration
from gpcox.observations.counts import Counts
from gpcox.observations.events import Events
from gpcox.results import Posterior

RESERVED = ("intercept", "dispersion", "latent", "counts", "expected", "chain", "draw", "bin")


class CoxProcess:
    """A log-Gaussian Cox process: `log rate = intercept + covariates + GP`.

    Every parameter is a number (fixed), a NumPyro distribution (its prior), or left out.

    Args:
        data: `Events` or `Counts`.
        kernel: the GP's covariance. By default Matern 3/2; `False` leaves the GP out.
        intercept: the log of a rate per unit of the data's coordinates.
        covariates: by name, a value per bin, an xarray raster, or a function of the coordinates.
        coefficients: priors for the covariates, by name.
        season: a period, or a list of periods, each of which adds a seasonal term.
        drift: whether the seasons may change their shape over time.
        group_kernel: the covariance of each group's deviation from the shared log rate.
        likelihood: "poisson" or "negative-binomial", whose variance is `m + dispersion * m^2`.
        bins: for `Events`, the bins in which results are reported (see `Events.bin`).
        grain: cells per bin and axis.
        padding: added to each side of the window, in the data's units.
    """

    @in_float64
    def __init__(
        self,
        data: Events | Counts,
        kernel: Kernel | bool | None = None,
        *,
        intercept: Any = None,
        covariates: Mapping[str, Any] | None = None,
        coefficients: Mapping[str, Any] | None = None,
        season: Any = None,
        drift: bool = False,
        group_kernel: Kernel | None = None,
        likelihood: str = "poisson",
        dispersion: Any = None,
        bins: Any = None,
        grain: int | Sequence[int] | None = None,
        padding: Any = None,
    ) -> None:
        self._options = {k: v for k, v in locals().items() if k not in ("self", "data")}
        if not isinstance(data, Events | Counts):
            raise TypeError(
                f"The data are a {type(data).__name__}. Wrap them in gpcox.Events or gpcox.Counts."
            )
        if bins is not None and isinstance(data, Counts):
            raise ValueError("bins= is for Events. Counts keep the bins that they come in.")
        events, self.data = (data, data.bin(bins)) if isinstance(data, Events) else (None, data)
        if not self.data.observed.any():
            raise ValueError("No bin was observed: every count is NaN or has no exposure.")
        frame, bounds = self.data.frame, self.data.window.bounds
        parameters, domain = Parameters(), _domain(frame, bounds)
        # Groups can each absorb a shared rate, whose scale would then drift towards 0 for ever.
        default = Matern32(None if self.data.groups is None else dist.LogNormal(-1.0, 0.6))
        parts = [] if kernel is False else [default if kernel in (None, True) else kernel]
        parts += _seasons(season, drift, frame, bounds)
        model_terms = []
        for part in parts:
            model_terms += terms.split(parameters.resolve(part, domain), bounds)
        if self.data.groups is not None:
            deviation = parameters.resolve(_deviation(group_kernel, kernel is not False), domain)
            model_terms += terms.split(deviation, bounds, grouped=True)
        elif group_kernel is not None:
            raise ValueError("group_kernel= needs data with groups.")
        noise = _likelihood(likelihood, dispersion, parameters)
        covariates, coefficients = _by_name(covariates), _by_name(coefficients)
        taken = {*RESERVED, *parameters.named}
        for name in covariates:
            if not isinstance(name, str) or name in taken | {term.name for term in model_terms}:
                raise ValueError(f"A covariate cannot be called {name!r}. Give it another name.")
        if unknown := coefficients.keys() - covariates.keys():
            raise ValueError(
                f"coefficients names {unknown}, but the covariates are {[*covariates]}."
            )
        self._specification = Specification(
            self.data,
            events,
            parameters,
            terms.together(model_terms, len(bounds)),
            noise,
            covariates,
            {"intercept": intercept, **coefficients},
            _per_axis("grain", grain, frame),
            _per_axis("padding", padding, frame),
        )
        self._start, self._layout = starts.start(self._specification)
        self._prior_layout = starts.for_prior(self._specification, self._layout)

    def with_data(self, data: Events | Counts) -> CoxProcess:
        """The same model for other data."""
        options: dict[str, Any] = dict(self._options)
        if isinstance(data, Counts):
            del options["bins"]
        return CoxProcess(data, **options)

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
        """Fit by "mgvi", "nuts", "joint-mgvi" or "map" (which gives one draw, the mode).

        By default there are 1,000 `draws`, or down to 100 on a large grid, and a progress bar
        on a terminal or in a notebook.
        """
        fit = fitting.Run(self._specification, self._layout, self._start, draws, seed)
        posterior = fit(method, max_iterations, progress)
        posterior.model = self
        return posterior

    @in_float64
    def prior(self, draws: int = 100, seed: int = 0) -> Posterior:
        """Draws from the prior, which answer and plot like a fit."""
        return fitting.Run(
            self._specification, self._prior_layout, self._start, draws, seed
        ).prior()

    def simulate(self, seed: int = 0) -> tuple[Events | Counts, Posterior]:
        """New data like the model's own, and the one prior draw that is their truth."""
        truth = self.prior(1, seed)
        if self._specification.events is not None:
            return truth.simulate_events(seed=seed), truth
        counts = np.where(self.data.observed, truth.predictive_counts(seed)[0], np.nan)
        return self.data.replace(counts=counts), truth

    def __call__(self) -> None:
        """The model, for NumPyro's `MCMC`, `SVI` and `Predictive`, in the caller's precision."""
        # Predictive masks the whole model, and then wants new counts in place of the data.
        sample_counts(self._specification, self._prior_layout, numpyro.get_mask() is not False)

    @in_float64
    def whitened(self, seed: int = 0) -> Callable[[], None]:
        """The same posterior as a NumPyro model that is nearly a standard normal, for `MCMC`."""
        run = fitting.Run(self._specification, self._layout, self._start, None, seed)
        fit = run.approximate(100, lambda text: None)
        return whitened_model(self._specification, run.layout, fit)

    def __repr__(self) -> str:
        names = dict.fromkeys(["intercept", *self._specification.covariates])
        names |= dict.fromkeys(term.name for term in self._specification.terms)
        return f"<CoxProcess: {' + '.join(names)}, on {self.data!r}>"


def _by_name(values: Any) -> dict[str, Any]:
    if values is not None and not hasattr(values, "keys"):
        raise TypeError("Give covariates and coefficients by name, as in {'height': values}.")
    return {} if values is None else {name: values[name] for name in values.keys()}  # noqa: SIM118


def _domain(frame: Frame, bounds: Sequence[tuple[float, float]]) -> Domain:
    return Domain(
        bounds,
        [axis == frame.time for axis in range(len(bounds))],
        length=lambda value, axis: frame.axes[axis].length(value),
        place=lambda value, axis: float(frame.axes[axis].encode([value])[0]),
        anchored=True,
    )


def _seasons(season: Any, drift: bool, frame: Frame, bounds: Any) -> list[Kernel]:
    periods = [] if season is None else season if isinstance(season, list | tuple) else [season]
    if not periods:
        if drift:
            raise ValueError("drift=True needs a season, as in season='1 year'.")
        return []
    axis, kernels = frame.time_for("A season"), []
    for number, period in enumerate(periods, 1):
        name = f"season{number}" if len(periods) > 1 else "season"
        if isinstance(period, bool):
            raise ValueError("season= takes a period, such as '1 year', not True or False.")
        kernel: Kernel = Periodic(period=period, dims=(axis,), name=name)
        if drift:
            slow = max(np.ptp(bounds[axis]) / 2, 3 * frame.axes[axis].length(period))
            prior = dist.LogNormal(np.log(slow), 0.5)
            kernel *= SquaredExponential(1.0, prior, dims=(axis,), name=f"{name}_drift")
        kernels.append(kernel)
    return kernels


def _deviation(kernel: Kernel | None, varying: bool) -> Kernel:
    """Each group's own level, plus its own variation."""
    level = Constant(name="group_level")
    if kernel is None:
        return level + Matern32(name="group") if varying else level
    names = iter(["group", *(f"group{i + 2}" for i in range(len(kernel.leaves())))])
    return level + kernel.map_leaves(lambda leaf: leaf.replace(name=leaf.name or next(names)))


def _likelihood(name: str, dispersion: Any, parameters: Parameters) -> Poisson:
    kind = str(name).lower().replace("_", "-").replace(" ", "-")
    if kind == "poisson" and dispersion is None:
        return Poisson()
    if kind != "negative-binomial":
        raise ValueError(
            f"likelihood={name!r} must be 'poisson' or 'negative-binomial'. "
            "Only the second has a dispersion."
        )
    if dispersion is None:
        dispersion = dist.LogNormal(np.log(0.1), 2.0)
    elif not isinstance(dispersion, dist.Distribution) and not 0 < dispersion < np.inf:
        raise ValueError(f"dispersion={dispersion!r} must be positive, or a NumPyro distribution.")
    return NegativeBinomial(parameters.add("dispersion", dispersion))


def _per_axis(name: str, value: Any, frame: Frame) -> tuple[Any, ...] | None:
    if value is None:
        return None
    ndim = len(frame.axes)
    values = [value] * ndim if is_duration(value) or np.ndim(value) == 0 else list(value)
    if name == "padding":
        values = [axis.length(v) for axis, v in zip(frame.axes, values)] + values[ndim:]
        valid, rule = all(0 <= v < np.inf for v in values), "a length of 0 or more"
    else:
        valid = all(isinstance(v, numbers.Integral) and int(v) > 0 for v in values)
        rule = "a whole number from 1 up"
    if not valid or len(values) != ndim:
        raise ValueError(f"{name}={value!r} must be {rule}, or one for each of the {ndim} axes.")
    return tuple(np.array(values).tolist())
