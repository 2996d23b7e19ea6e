"""The automatic model: what the user left out, chosen from the data and written as they could."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import numpyro.distributions as dist
from numpyro.distributions.constraints import unit_interval
from numpyro.distributions.transforms import AffineTransform, SigmoidTransform

from gpcox.data.axes import MICROSECONDS, Axis
from gpcox.data.counts import Counts
from gpcox.data.events import Events
from gpcox.data.grid import is_even
from gpcox.kernels import Kernel, Matern12, Matern32
from gpcox.model import contagion, specification
from gpcox.model.screening import Periodogram, Series, scatter
from gpcox.model.specification import Options
from gpcox.observation.noise import Noise, Outliers
from gpcox.terms.factor import RegionEffect
from gpcox.terms.holidays import Holidays
from gpcox.terms.season import Season
from gpcox.triggering.response import Triggering

# Each period, with the bins in which it is tested, which average out the shorter seasons.
_CALENDAR = {"1 day": "1 hour", "1 week": "1 day", "1 year": "1 week"}
_LEAST_PERIODS, _LEAST_BINS = 1.8, 3.5  # a season must be seen about twice, and span some bins
_CLEAR = 3.0  # nats of evidence for a pattern; chance gives this about once in a hundred
_BURSTY = 4.0  # times as much for a season of a cascade, where two bursts can pass for one
_SCATTERED = 2.5  # sd of scatter beyond Poisson's that call for noise; chance gives this as seldom
_LONGEST = (2**13, 2**12)  # bins that are screened: for a series, and for a season or a map
_FEWEST = 8  # bins along an axis, under which nothing can be told apart
_CLEANINGS = 4  # times that a series is screened, each without the outliers of the last
_MOST_BINS, _PHASES = 12_000, (24, 8)  # for events that clump: in all, and across a season
_EVENT_BINS = 4  # per event, in which their clumping is sought
# Log-normal priors: the median, and the sd in logs. Lengths are in windows.
_TREND = ((0.5, 1.0), (0.6, 0.5))  # scale and length: it outlasts a forecast, and may bend
_SHORT = ((0.3, 1.3), (1 / 30, 1.0))
_BENEATH = ((0.2, 0.7), (0.25, 0.8))  # the one curve under triggering, which explains much change
# Changes to a map reach and last at most so far, in windows. Longer ones belong to the trend or
# the lasting map, and would need much padding.
_CHANGES = (0.25, 1.0)
_BOUNDED_SD = 1.2  # of the logit of a length scale between its bounds
_REGIONAL = -1.4  # that logit's mean, for one between a region's width and half the map's
# A rough term can pass for noise, and leave the dispersion free to wander towards 0. So where the
# bins' scatter is well measured, the dispersion's prior is this share of it.
_NOISE = (0.7, 0.3)
_REACH = 5.0  # the furthest outlier's factor, over the variance that is expected of outliers
_UNSEEN = 1.5  # outliers that are assumed for each one that is plain to see
_MOST_WILD = 0.05  # the largest share of the bins that may be outliers


class Findings(NamedTuple):
    varies: bool = False  # whether the rate changes, apart from any seasons
    layered: bool = False  # and on more than one scale
    excess: float = 0.0  # the variance of a bin's log rate given all others, if it is clear
    wild: np.ndarray = np.zeros(0)  # by bin, how far out any outlier lies, in logs


def choose(data: Any, options: Options) -> tuple[Options, str]:
    """The options with nothing left to choose, and what was found, in words."""
    if options.kernel is not None:
        return options, ""
    inputs = specification.inputs_of(data)
    (name, first), *_ = inputs.items()
    counts = specification.binned(first, specification.own(options.bins, name, inputs))
    time, ndim = counts.frame.time, len(counts.cuts)
    periods = [] if time is None else _periods(first, counts, time, options)
    series, width = _series(first, counts, time)
    lengths = [] if time is None else [counts.frame.axes[time].length(p) / width for p in periods]
    found, triggering = _screen(series, lengths), options.triggering
    terms = specification.by_name(options.covariates)
    # The test for triggering knows nothing of other likelihoods, observers or covariates.
    others = (options.likelihood, options.dispersion, options.observation, options.holidays)
    left = triggering is None and not terms and all(other is None for other in others)
    if isinstance(first, Events) and (left or isinstance(triggering, Triggering)):
        clear, earlier = contagion.test(first, [n * width for n in lengths])
        triggering = Triggering() if left and clear else triggering
        if earlier and triggering.earlier is None:
            triggering = dataclasses.replace(triggering, earlier=True)
    if triggering:  # which takes the place of what is short-lived
        found = Findings(excess=found.excess) if isinstance(first, Counts) else Findings()
    options = dataclasses.replace(options, triggering=triggering)
    changes = _noise(inputs, options, counts, periods, found)
    noisy = any(isinstance(f, Noise) for f in changes.get("likelihood", {}).values())
    stated, hidden = options.season is not None, []
    if time is not None and isinstance(first, Events) and changes["likelihood"][name] is not None:
        # A likelihood other than Poisson's sees only the bins, and no season finer than they are.
        cuts = first.bin(specification.own(changes["bins"], name, inputs)).cuts[time]
        least = _LEAST_BINS * np.median(np.diff(cuts)) * (not _poisson(changes["likelihood"][name]))
        hidden = [p for p in periods if counts.frame.axes[time].length(p) < least and not stated]
        periods = [period for period in periods if period not in hidden]
    given = specification.periods(options.season) if stated else periods
    changes |= {
        "season": [p if isinstance(p, Season) else Season(p) for p in given],
        "drift": options.drift and not given,  # each Season drifts; without one it is a mistake
    }
    added = _regions(inputs, counts, terms, options) | _dates(counts, found, options, terms)
    rich = noisy or bool(periods) or found.layered or bool(triggering)
    short = found.layered or (time is not None and (bool(periods) or (noisy and found.varies)))
    short = short and not triggering
    words = [
        ("events that trigger others", bool(triggering) and left),
        ("a fading burst at the start", getattr(triggering, "earlier", 0) is True),
        ("a trend" if time is not None else "a smooth map", found.varies or ndim > 2),
        ("short-lived variation" if time is not None else "finer patches", found.layered),
        ("a lasting map and its changes", ndim > 1 and time is not None and not triggering),
        ("a lasting map", ndim > 1 and bool(triggering)),
        ("a smooth background", ndim == 1 and bool(triggering)),
        *((f"a season of {period}", not stated) for period in periods),
        ("dates that stand out each year", "dates" in added),
        ("a level and a curve for each group", counts.rows > 1),
        ("effects of the regions", "region" in added),
        ("noise in each bin" + " with outliers" * bool(found.wild.any()), noisy),
    ]
    changes |= {
        "kernel": _kernel(counts, rich, short, "region" in added, not triggering, terms),
        "covariates": terms | added,
    }
    phrases = [phrase for phrase, present in words if present]
    text = _sentence(phrases, plain=not rich and not terms)
    text += "".join(f" A season of {period} needs finer bins= to be fitted." for period in hidden)
    return dataclasses.replace(options, **changes), text


def _poisson(likelihood: Any) -> bool:
    return likelihood is None or str(likelihood).lower() == "poisson"


def _sentence(parts: list[str], plain: bool) -> str:
    if not parts and not plain:
        return "The automatic model found no further clear pattern."
    if not parts:
        return "The automatic model found no clear pattern, and is one smooth curve."
    listed = ", ".join(parts[:-1]) + " and " * (len(parts) > 1) + parts[-1]
    return f"The automatic model found {listed}."


def _kernel(
    counts: Counts, rich: bool, short: bool, regional: bool, changing: bool, taken: Any
) -> Kernel | bool:
    time, ndim = counts.frame.time, len(counts.cuts)
    if ndim == 1 and not rich:
        return True
    lasting = _between_regions(counts) if regional else None
    if time is None and short:
        return Matern32(name="") + Matern12(name="short")
    if time is None:
        return Matern32(lengthscale=lasting) if lasting else True
    span = float(np.ptp(counts.window.bounds[time]))

    def free(name: str) -> str:
        return f"{name}_gp" if name in taken else name

    def term(family: Any, priors: Any, name: str) -> Kernel:
        (scale, scale_sd), (length, length_sd) = priors
        scale, length = math.log(scale), math.log(length * span)
        own = dist.LogNormal(scale, scale_sd), dist.LogNormal(length, length_sd)
        return family(*own, dims=(time,), name=name)

    kernel = term(Matern32, _TREND if changing else _BENEATH, "")
    if short:
        kernel += term(Matern12, _SHORT, "short")
    if ndim > 1:
        space = tuple(axis for axis in range(ndim) if axis != time)
        size = dist.LogNormal(math.log(_SHORT[0][0]), _SHORT[0][1])
        kernel += Matern32(lengthscale=lasting, dims=space, name=free("map"))
        # As a product, its parameters act one by one, which makes the chains far quicker.
        reach = lasting or _bounded(0.0, _CHANGES[0] * _width(counts), 0.0)
        changes: Kernel = Matern32(size, reach, dims=space, name=free("interaction"))
        lasts = _bounded(0.0, _CHANGES[1] * span, 0.0)
        changes *= Matern32(1.0, lasts, dims=(time,), name="interaction_time")
        kernel = kernel + changes if changing else kernel
    return kernel


def _width(counts: Counts) -> float:
    """Of the map."""
    spans = np.delete(
        np.diff(counts.window.bounds), [] if counts.frame.time is None else counts.frame.time
    )
    return float(spans.prod() ** (1 / len(spans)))


def _bounded(low: float, high: float, middle: float) -> Any:
    """Logit-normal about `middle`."""
    steps = [SigmoidTransform(), AffineTransform(low, high - low, unit_interval)]
    return dist.TransformedDistribution(dist.Normal(middle, _BOUNDED_SD), steps)


def _between_regions(counts: Counts) -> Any:
    """A prior on length scales that are longer than a region, whose own effect holds the rest."""
    side = math.sqrt(np.median([region.area for region in counts.regions]))
    return _bounded(side, max(_width(counts) / 2, 2 * side), _REGIONAL)


def _series(first: Any, counts: Counts, time: int | None, step: Any = None) -> tuple[Series, float]:
    """All groups together: over time if there is any, or else the map. Also a bin's duration."""
    if isinstance(first, Events) and time is not None:
        low, high = counts.window.bounds[time]
        size = int(np.clip(len(first), 8 * _FEWEST, _LONGEST[0]))
        edges = np.linspace(low, high, size + 1)
        if step is not None:  # the latest stretch, by the calendar
            axis = counts.frame.axes[time]
            edges = axis.steps(max(low, high - axis.length(step) * 2**17), high, step)
            edges[0] = min(edges[0], low)
        cuts = [edges if i == time else c[[0, -1]] for i, c in enumerate(counts.cuts)]
        counts = first.spread().tally(cuts)
    effort = np.where(counts.informative, counts.effort, 0)
    if time is None:
        shape = (-1, *counts.bin_shape) if counts.regions is None else (-1, 1)
        return Series(*(a.reshape(shape).sum(0) for a in (counts.rough_counts, effort))), 1.0
    rows = [
        np.moveaxis(a, time - len(counts.cuts), -1).reshape(-1, len(counts.cuts[time]) - 1)
        for a in (counts.rough_counts, effort)
    ]
    # Weighed by its own rate, a group that drops out makes no step.
    rates = rows[0].sum(1) / (rows[1].sum(1) + 1e-300)
    series = Series(rows[0].sum(0), (rates + 1e-9 * rates.max() + 1e-300) @ rows[1])
    return series, float(np.median(np.diff(counts.cuts[time])))


def _periods(first: Any, counts: Counts, time: int, options: Options) -> list[Any]:
    """Those that were stated, or else those of the calendar that the data show."""
    if options.season is not None:
        return [getattr(p, "period", p) for p in specification.periods(options.season)]
    axis, widths = counts.frame.axes[time], np.diff(counts.cuts[time])
    finest = float(np.median(widths))
    if isinstance(first, Events):
        finest = axis.length(first.ticks[time]) if first.ticks[time] else 0.0
    elif not is_even(counts.cuts[time]) and np.ptp(widths) > finest / 2:
        return []  # the periodogram needs bins that are about even
    clear = _CLEAR * (_BURSTY if options.triggering else 1)
    observed = np.moveaxis(counts.informative, time - len(counts.cuts), 0)
    span = widths @ observed.reshape(len(widths), -1).any(axis=1)
    return [
        period
        for period, step in (_CALENDAR.items() if axis.unit in MICROSECONDS else ())
        if _LEAST_BINS * finest < axis.length(period) < span / _LEAST_PERIODS
        and _evidence(axis, period, step, *_series(first, counts, time, step)) > clear
    ]


def _evidence(axis: Axis, period: str, step: str, series: Series, width: float) -> float:
    factor = max(1, round(axis.length(step) / width))
    series, bins = series.pooled([factor]), axis.length(period) / width / factor
    if not series.counts.any():
        return 0.0
    # The stretch with the most events stands for a long series.
    totals = np.cumsum(np.r_[0, series.counts])
    start = (
        (totals[_LONGEST[1] :] - totals[: -_LONGEST[1]]).argmax()
        if totals[_LONGEST[1] :].size
        else 0
    )
    periodogram = Periodogram(Series(*(a[start : start + _LONGEST[1]] for a in series)))
    background = periodogram.background()
    seasonal = periodogram.fit(background + periodogram.season(bins))[0]
    return seasonal - periodogram.fit(background)[0]


def _screen(series: Series, periods: list[float]) -> Findings:
    """`periods` are in bins."""
    shape = series.counts.shape
    if min(shape) < _FEWEST or not series.counts.any():
        return Findings()
    factor = math.ceil((math.prod(shape) / _LONGEST[len(shape) > 1]) ** (1 / len(shape)))
    series, wild, excess = series.pooled([factor] * len(shape)), np.zeros(1), 0.0
    for _ in range(_CLEANINGS):  # outliers hide the lesser ones, and every other pattern
        periodogram = Periodogram(series)
        seasons = [s for p in periods if p > 2 * factor for s in periodogram.season(p / factor)]
        free, spectrum = periodogram.fit(periodogram.background() + seasons)
        if len(shape) > 1:
            break
        excess, new = periodogram.misses(spectrum)
        if not new.any():
            break
        series, wild = (
            series._replace(counts=(series.counts + 0.5 * (new != 0)) * np.exp(-new)),
            wild + new,
        )
    lengths = np.outer(periodogram.lengths, [1, 0.58]).ravel()  # and halfway between them
    single = max(periodogram.fit([periodogram.smooth(n), *seasons])[0] for n in lengths)
    varies = max(free, single) - periodogram.fit(seasons)[0] > _CLEAR
    return Findings(varies, free - single > _CLEAR, excess * (factor == 1), wild)


def _noise(
    inputs: Mapping[str, Any], options: Options, counts: Counts, periods: Any, found: Findings
) -> dict[str, Any]:
    """Each data set's likelihood, and for events that clump, bins that show their seasons."""
    likelihoods, bins = {}, {}
    for number, (name, data) in enumerate(inputs.items()):
        given, dispersion, bins[name] = (
            specification.own(option, name, inputs)
            for option in (options.likelihood, options.dispersion, options.bins)
        )
        screened = not number and isinstance(data, Counts)
        wild = np.count_nonzero(found.wild) * screened
        excited = not number and options.triggering and isinstance(data, Events)
        noisy = (
            given is None and not excited and (dispersion is not None or wild or _scattered(data))
        )
        prior = None
        if screened and found.excess and len(data.shape) == 1 and options.covariates is None:
            prior = dist.LogNormal(math.log(_NOISE[0] * found.excess), _NOISE[1])
        share = min(_UNSEEN * (wild + 1) / len(found.wild), _MOST_WILD) if wild else 0.0
        # A gamma factor reaches to a few times its variance. What it cannot, the trend would chase.
        reach = math.exp(found.wild.max(initial=0)) / _REACH
        far = dist.LogNormal(math.log(reach), 1.0) if reach > 1 else None
        noise = Outliers(prior, share, far) if wild else Noise(prior)
        likelihoods[name] = noise if noisy else given
        if noisy and isinstance(data, Events) and bins[name] is None and len(counts.cuts) == 1:
            bins[name] = _step(counts, periods)
    stated = any(value is not None for value in bins.values())
    return {"likelihood": likelihoods, "bins": bins if stated else None}


def _step(counts: Counts, periods: Any) -> Any:
    """Bins that show the shortest season that they can, without being too many."""
    axis, span = counts.frame.axes[0], np.ptp(counts.window.bounds[0])
    for period in sorted(periods, key=axis.length):
        own = [_CALENDAR[period]] if isinstance(period, str) and period in _CALENDAR else []
        for step in [*own, *(axis.length(period) / phases for phases in _PHASES)]:
            if span / axis.length(step) < _MOST_BINS:
                return step if axis.length(step) < np.median(np.diff(counts.cuts[0])) else None
    return None


def _scattered(data: Events | Counts) -> bool:
    if isinstance(data, Events):
        if len(data.frame.axes) > 1:
            return False
        # Bins so short that a smooth rate hardly changes across three of them.
        size = int(np.clip(_EVENT_BINS * len(data), 1000, 2**16))
        data = data.spread().tally([np.linspace(*data.window.bounds[0], size + 1)])
    if data.regions is not None and len(data.cuts) == 2:
        return not _tiled(data)
    axis = -1 if data.frame.time is None else data.frame.time - len(data.cuts)
    rows = (np.moveaxis(a, axis, -1) for a in (data.rough_counts, data.effort * data.observed))
    return data.shape[axis] > 2 and scatter(Series(*rows)) > _SCATTERED


def _tiled(data: Counts) -> bool:
    """Whether regions divide up a map, as districts do and survey plots do not."""
    import shapely

    regions = np.array(data.regions)
    reach = 0.01 * math.sqrt(np.median(shapely.area(regions)))
    near = shapely.STRtree(regions).query(regions, "dwithin", reach)[0]
    return data.width is None and bool((np.bincount(near) > 1).mean() > 0.5)


def _regions(inputs: Any, counts: Counts, terms: Any, options: Options) -> dict[str, Any]:
    own = "region" in terms or any(isinstance(term, RegionEffect) for term in terms.values())
    noisy = len(counts.cuts) == 2 and not _poisson(options.likelihood)
    if counts.regions is None or own or noisy or len(inputs) > 1 or not _tiled(counts):
        return {}
    return {"region": RegionEffect()}


def _dates(counts: Counts, found: Findings, options: Options, terms: Any) -> dict[str, Any]:
    """In daily counts, the dates that were outliers on the same side in most years."""
    time = counts.frame.time
    if time is None or options.holidays is not None or "dates" in terms or not found.wild.any():
        return {}
    axis, cuts = counts.frame.axes[time], counts.cuts[time]
    if not axis.dated or len(cuts) != len(found.wild) + 1 or axis.step_of(cuts) != "1 days":
        return {}
    days = axis.decode(cuts[:-1], clock=True).astype("M8[D]")
    _, first, date = np.unique([str(day)[5:] for day in days], True, True)
    votes = abs(np.bincount(date, np.sign(found.wild)))
    chosen = days[first[(votes >= 2) & (votes > np.bincount(date) / 2)]]
    return {"dates": Holidays(list(map(str, chosen)), yearly=True)} if len(chosen) else {}
