"""From what the user wrote to a model apart from its grid: data sets, blocks and parameters."""

from __future__ import annotations

import dataclasses
import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import numpyro.distributions as dist

from gpcox.data import covariates, labels
from gpcox.data.axes import Frame, is_duration
from gpcox.data.counts import Counts
from gpcox.data.events import Events
from gpcox.data.reframe import reframe
from gpcox.kernels import Constant, Kernel, Matern32, Periodic, SquaredExponential
from gpcox.kernels.resolve import Domain, named, resolve
from gpcox.observation import likelihoods
from gpcox.observation.detection import Detection
from gpcox.observation.likelihoods import Likelihood
from gpcox.observation.noise import NAMED, Outliers
from gpcox.observation.observers import Observer, Several
from gpcox.observation.source import Source
from gpcox.priors.parameters import Parameters, Values
from gpcox.priors.prior import Prior
from gpcox.terms import gp, slope, summands
from gpcox.terms.base import Block, Context, Term, Unknown
from gpcox.terms.bases import Independent, Scalars
from gpcox.terms.factor import Factor
from gpcox.terms.holidays import Holidays
from gpcox.terms.season import Repeating, Season
from gpcox.terms.slope import Slope
from gpcox.terms.step import Step
from gpcox.triggering.likelihood import Cascade
from gpcox.triggering.response import Triggering

RESERVED = ("intercept", "latent", "counts", "expected", "chain", "draw", "bin", "", ".")
# Groups can each absorb a shared rate, whose scale would then drift towards 0 for ever.
_SHARED_SCALE = (-1.0, 0.6)  # so it gets a log-normal prior
_BESIDE_STEP = 0.2  # the GP's mean scale beside an unknown step, which it must not stand in for
_ORDINARY = 0.95  # the share of the bins that are surely no outliers
_DRIFT = (3, 0.5)  # a season keeps its shape for at least this many periods, with this sd in logs


@dataclasses.dataclass(frozen=True)
class Options:
    """The arguments of `CoxProcess`, apart from the data."""

    kernel: Any = None
    intercept: Any = None
    covariates: Any = None
    coefficients: Any = None
    season: Any = None
    drift: bool = False
    group_kernel: Any = None
    holidays: Any = None
    triggering: Any = None
    likelihood: Any = None
    dispersion: Any = None
    observation: Any = None
    bins: Any = None
    grain: Any = None
    padding: Any = None


@dataclasses.dataclass(frozen=True)
class Specification:
    sources: tuple[Source, ...]
    blocks: tuple[Block, ...]  # not yet sized
    parameters: Parameters
    terms: Mapping[str, Term]  # the covariates, each as a term
    grain: tuple[int, ...] | None
    padding: tuple[float, ...] | None
    found: str = ""  # what the automatic model holds, in words

    @property
    def data(self) -> Counts:
        return self.sources[0].data

    def offset(self, values: Values) -> Any:
        """What triggering adds to the intercept."""
        cascade = self.sources[0].cascade
        return 0.0 if cascade is None else cascade.offset(values)

    @property
    def summands(self) -> list[summands.Summand]:
        return [block.summand for block in self.blocks if isinstance(block, gp.Field)]

    @property
    def periods(self) -> list[float]:
        """Of the `Season`s, which lie along the time axis."""
        return [block.period for block in self.blocks if isinstance(block, Repeating)]


def specify(data: Any, options: Options) -> Specification:
    inputs = inputs_of(data)
    tallies = {name: binned(d, own(options.bins, name, inputs)) for name, d in inputs.items()}
    if options.bins is not None and not any(isinstance(d, Events) for d in inputs.values()):
        raise ValueError("bins= is for Events. Counts keep the bins that they come in.")
    first, parameters = next(iter(tallies.values())), Parameters()
    limits = np.array([counts.window.bounds for counts in tallies.values()])
    bounds = list(zip(limits[..., 0].min(axis=0).tolist(), limits[..., 1].max(axis=0).tolist()))
    context = Context(tallies, parameters, domain(first.frame, bounds), options.intercept is None)
    terms = _terms(options, first)
    fields = _fields(
        options, context, any(isinstance(t, Step) and t.unknown for t in terms.values())
    )
    kinds = {name: _likelihood(options, name, inputs, data) for name, data in tallies.items()}
    levels = {name: _level(data, kinds[name]) for name, data in tallies.items()}
    blocks = _levels(levels, options.intercept)
    for name, term in terms.items():
        blocks += term.blocks(name, context)
    by_bin = any(isinstance(c, covariates.PerBin) for b in blocks for c in b.covariates.values())
    sources = []
    for number, (name, counts) in enumerate(tallies.items()):
        prefix = f"{name}_" if number else ""
        likelihood = kinds[name].resolve(parameters, prefix)
        observers = _observers(own(options.observation, name, inputs), counts)
        blocks += [b for observer in observers for b in _unknowns(observer, prefix, context)]
        events = given if isinstance(given := inputs[name], Events) else None
        plain = type(likelihood) is likelihoods.Poisson and not observers and not by_bin
        pointwise = events is not None and plain
        source = Source(name, prefix, counts, events, pointwise, likelihood, observers)
        sources.append(source if number else _excited(source, options, parameters))
    blocks = _together([*blocks, *fields], len(bounds))
    _check_names(blocks, parameters, terms, {field.name for field in fields})
    grain, padding = (
        per_axis(key, getattr(options, key), first.frame) for key in ("grain", "padding")
    )
    return Specification(tuple(sources), tuple(blocks), parameters, terms, grain, padding)


def _excited(source: Source, options: Options, parameters: Parameters) -> Source:
    if (triggering := options.triggering) is None or triggering is False:
        return source
    if not isinstance(triggering, Triggering):
        raise TypeError(f"triggering={triggering!r:.60} must be gpcox.Triggering(), or False.")
    plain = source.events is None or type(source.likelihood) is likelihoods.Poisson
    if source.observers or not plain:
        raise ValueError("Triggering takes no observation=, and for Events no other likelihood=.")
    data = source.data if source.events is None else source.events.spread(untie=True)
    return dataclasses.replace(
        source,
        cascade=Cascade.of(data, triggering.resolve(data, parameters), options.intercept is None),
    )


def inputs_of(data: Any) -> dict[str, Events | Counts]:
    """The data sets by name, all in the coordinates of the first. A lone one is called ""."""
    inputs = dict(data) if isinstance(data, Mapping) and data else {"": data}
    for name, own in inputs.items():
        if not isinstance(own, Events | Counts) or not isinstance(name, str):
            raise TypeError(
                f"The data are a {type(own).__name__}. Wrap them in gpcox.Events or gpcox.Counts, "
                "or give a dict of those with text for names."
            )
    first = next(iter(inputs.values()))
    for name, own in inputs.items():
        if own.groups != first.groups or name in (first.groups or ()):
            raise ValueError(
                f"The data set {name!r} has the groups {own.groups}, and the first {first.groups}. "
                "Give all the same groups in the same order, and no group a data set's name."
            )
    return {name: reframe(name, own, first.frame) for name, own in inputs.items()}


def own(option: Any, name: str, inputs: Mapping[str, Any]) -> Any:
    """A data set's entry of an option, which is one for all or a dict by name."""
    if not isinstance(option, Mapping):
        return option
    for key in option:
        labels.find(list(inputs), key, "data set")
    return option.get(name)


def binned(data: Events | Counts, bins: Any) -> Counts:
    counts = data.bin(bins) if isinstance(data, Events) else data
    if not counts.informative.any():
        raise ValueError("No bin was observed: every count is NaN or has no exposure.")
    return counts


def domain(frame: Frame, bounds: Sequence[tuple[float, float]]) -> Domain:
    return Domain(
        bounds,
        [axis == frame.time for axis in range(len(bounds))],
        length=lambda value, axis: frame.axes[axis].length(value),
        place=lambda value, axis: float(frame.axes[axis].encode([value])[0]),
        anchored=True,
    )


def _level(data: Counts, likelihood: Likelihood) -> float:
    """The log of the mean rate, which outliers must not raise."""
    counts, effort = data.rough_counts[data.informative], data.effort[data.informative]
    if isinstance(likelihood, Outliers):
        counts = np.minimum(counts, 1 + effort * np.quantile(counts / effort, _ORDINARY))
    return math.log((counts.sum() + 0.5) / effort.sum())


def _levels(levels: Mapping[str, float], intercept: Any) -> list[Block]:
    """The intercept, and each further data set's level beside the first's."""
    own, *others = levels.values()
    automatic = dist.Normal(own, slope.LEVEL_SD)
    blocks: list[Block] = [slope.level("intercept", automatic if intercept is None else intercept)]
    for name, level in zip(list(levels)[1:], others):
        blocks.append(slope.level(f"{name}_level", dist.Normal(level - own, slope.LEVEL_SD), name))
    return blocks


def _fields(options: Options, context: Context, searching: bool) -> list[Block]:
    """The GP, the seasons, and each group's own level and variation."""
    kernel, grouped = options.kernel, context.data(None).groups is not None
    scale = dist.Exponential(1 / _BESIDE_STEP) if searching else None
    default = Matern32(dist.LogNormal(*_SHARED_SCALE) if grouped else scale)
    parts = [] if kernel is False else [default if kernel in (None, True) else kernel]
    blocks = [block for part in parts for block in gp.fields(part, context)]
    blocks += _seasons(options, context)
    if not grouped:
        if options.group_kernel is not None:
            raise ValueError("group_kernel= needs data with groups.")
        return blocks
    own: Kernel = Constant(name="group_level")
    if options.group_kernel is not None or kernel is not False:
        own += named(options.group_kernel or Matern32(), "group")
    return blocks + gp.fields(own, context, grouped=True)


def periods(season: Any) -> list[Any]:
    if season is True:
        raise ValueError("season= takes a period, such as '1 year'. Leave it out to find any.")
    if season is None or season is False:
        return []
    return list(season) if isinstance(season, list | tuple) else [season]


def _seasons(options: Options, context: Context) -> list[Block]:
    given, drift, blocks = periods(options.season), options.drift, list[Block]()
    stem = "seasonal" if "season" in by_name(options.covariates) else "season"
    if drift and not given:
        raise ValueError("drift=True needs a season, as in season='1 year'.")
    for number, period in enumerate(given, 1):
        name = f"{stem}{number}" if len(given) > 1 else stem
        if isinstance(period, Season):
            blocks += period.blocks(name, context)
            continue
        axis = context.data(None).frame.time_for("A season")
        kernel: Kernel = Periodic(period=period, dims=(axis,), name=name)
        if drift:
            extent, length = context.domain.extent([axis]), context.domain.length(period, axis)
            prior = dist.LogNormal(np.log(max(extent / 2, _DRIFT[0] * length)), _DRIFT[1])
            kernel *= SquaredExponential(1.0, prior, dims=(axis,), name=f"{name}_drift")
        blocks += gp.fields(kernel, context)
    return blocks


def _together(blocks: list[Block], ndim: int) -> list[Block]:
    """Let each field know the others, against whose variance its errors count."""
    plain: list[Any] = [b for b in blocks if isinstance(b, gp.Field) and b.covariate is None]
    aware = dict(zip(plain, summands.together([block.summand for block in plain], ndim)))
    return [block.replace(summand=aware[block]) if block in aware else block for block in blocks]


def by_name(values: Any) -> dict[str, Any]:
    if values is not None and not hasattr(values, "keys"):
        raise TypeError("Give covariates and coefficients by name, as in {'height': values}.")
    return {} if values is None else {name: values[name] for name in values.keys()}  # noqa: SIM118


def _terms(options: Options, data: Counts) -> dict[str, Term]:
    terms, coefficients = by_name(options.covariates), by_name(options.coefficients)
    if (days := options.holidays) is not None:
        # A calendar of the holidays package maps dates to names, and is a list of dates here.
        by_kind = isinstance(days, Mapping) and all(np.ndim(d) for d in days.values())
        for name, dates in (days if by_kind else {"holidays": days}).items():
            if name in terms:
                raise ValueError(f"{name!r} is both a covariate and a holiday. Rename one.")
            terms[name] = Holidays(dates)
    if unknown := coefficients.keys() - terms.keys():
        raise ValueError(f"coefficients names {unknown}, but the covariates are {[*terms]}.")
    for name, term in terms.items():
        if (
            not isinstance(name, str)
            or name in RESERVED
            or name.startswith("bin_")
            or not name.isprintable()
        ):
            raise ValueError(f"A covariate cannot be called {name!r}. Give it another name.")
        if not isinstance(term, Term):
            term = Factor(term) if covariates.is_factor(term, data) else Slope(term)
        if name in coefficients:
            if not hasattr(term, "coefficient"):
                raise ValueError(f"{name!r} is a {type(term).__name__}, which has no coefficient.")
            term = dataclasses.replace(term, coefficient=coefficients[name])
        terms[name] = term
    return terms


def _likelihood(options: Options, name: str, inputs: Any, data: Counts) -> Likelihood:
    given, dispersion = (own(o, name, inputs) for o in (options.likelihood, options.dispersion))
    if not isinstance(given, Likelihood):
        kind = str(given or "poisson").lower().replace("_", "-").replace(" ", "-")
        if kind not in NAMED:
            raise ValueError(f"likelihood={given!r} is unknown. Choose from {', '.join(NAMED)}.")
        given = NAMED[kind]()
    if dispersion is not None:
        if not hasattr(given, "dispersion"):
            raise ValueError("dispersion= needs likelihood='negative-binomial'.")
        given = given.replace(dispersion=dispersion)
    if isinstance(given, likelihoods.Presence):
        labels.refuse("presence", data.counts, data.counts > 1, "Give 0 or 1, as counts > 0.")
    return given


def _observers(given: Any, data: Counts) -> tuple[Observer, ...]:
    observers = [] if given is None else list(given) if isinstance(given, list | tuple) else [given]
    if not all(isinstance(observer, Observer) for observer in observers):
        raise TypeError(f"observation={given!r:.60} is no observer. Try gpcox.Background(...).")
    if data.distances is not None and not any(isinstance(o, Detection) for o in observers):
        observers.insert(0, Detection())
    return tuple(observer.prepare(data) for observer in observers)


def _unknowns(observer: Observer, prefix: str, context: Context) -> list[Block]:
    blocks: list[Block] = []
    for key, prior in observer.unknowns().items():
        name = prefix + key
        if isinstance(prior, Several):
            kernel = resolve(Constant(prior.scale, name=name), context.domain, context.parameters)
            blocks.append(Unknown(name=name, basis=Independent(1, prior.size), kernel=kernel))
        else:
            blocks.append(Unknown(name=name, basis=Scalars.of({name: Prior.of(name, prior)})))
    return blocks


def _check_names(blocks: Sequence[Block], parameters: Parameters, terms: Any, fields: Any) -> None:
    scalars = [name for b in blocks if isinstance(b.basis, Scalars) for name in b.basis.names]
    unknowns = [block.name for block in blocks if isinstance(block, Unknown)]
    for names in ([*parameters.named, *scalars], [*terms, *fields, *unknowns]):
        seen = set()
        for name in names:
            if (key := name.replace("/", "_per_")) in seen:  # as a file spells it
                raise ValueError(f"A covariate cannot be called {name!r}. Give it another name.")
            seen.add(key)


def per_axis(name: str, value: Any, frame: Frame) -> tuple[Any, ...] | None:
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
