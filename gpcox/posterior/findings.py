"""The answers that most readers came for, in sentences."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from gpcox.posterior import trend
from gpcox.posterior.answers import Answers
from gpcox.posterior.estimate import Estimate, significant
from gpcox.terms.holidays import Days
from gpcox.terms.slope import Coefficient
from gpcox.terms.step import Change

_CLEAR = 0.025  # the probability of the other sign, under which a change is stated as a fact
_EDGE = 0.03  # of the window; a peak this near to an end is no turning point
_CALENDAR = {"day": ("daily", "%H:%M"), "week": ("weekly", "%A"), "year": ("yearly", "%d %B")}
_SHARP = 0.5  # of the window or the period; a peak whose interval is wider says nothing


def effects(fit: Answers) -> list[str]:
    """Of each covariate, step and holiday."""
    lines = []
    for block in fit.blocks:
        single = isinstance(block, Change | Days) or (
            isinstance(block, Coefficient) and block.covariates
        )
        if single and block.name in fit.free:
            change = fit.effect(block.name)
            if change.draws.ndim == 1:
                lines.append(repr(change.percent()))
        elif block.points is not None and block.name in block.covariates and block.name != "region":
            lines.append(_extremes(fit, block.name))
        if isinstance(block, Change) and block.time is None:
            lines.append(repr(fit.when(block.name)))
    return lines


def _extremes(fit: Answers, name: str) -> str:
    """A factor or a smooth in one number: where it is highest, against where it is lowest."""
    effect = fit.effect(name)
    (values,), order = effect.coords.values(), np.argsort(effect.median)
    ends = np.asarray(values, object)[order[[0, -1]]]
    low, high = (significant(v).removesuffix(".00") if isinstance(v, float) else v for v in ends)
    ratio = effect.draws[:, order[-1]] / effect.draws[:, order[0]]
    title = f"effect of {name}, at its highest ({high}) over its lowest ({low})"
    return repr(Estimate(ratio, title, "times the rate"))


def regions(fit: Any) -> list[str]:
    if fit.data.regions is None:
        return []
    table = fit.by_region()
    above, below = (
        (chance > 0.95).sum() for chance in (table["exceedance"], 1 - table["exceedance"])
    )
    top, usual = (
        table.iloc[np.nanargmax(table["risk"])],
        "expected" if fit.data.relative else "the average",
    )
    return [
        f"Of {len(table)} regions, the risk is above {usual} in {above} and below it in {below}, "
        "each with a probability over 95%.",
        f"It is highest in {top.name}, at {top['risk']:.2f} times "
        f"(95% interval {top['risk_low']:.2f} to {top['risk_high']:.2f}).",
    ]


def groups(fit: Any) -> list[str]:
    if len(fit.data.groups or ()) < 2:
        return []
    table = fit.by_group()
    line = f"Of {len(table)} groups, the rate is highest in {table['rate'].idxmax()}"
    line += f", at {significant(table['rate'].max() / table['rate'].min())} times the lowest."
    if "growth" in table:
        up, down = (table["growth_low"] > 0).sum(), (table["growth_high"] < 0).sum()
        line += f" At the end, the trend is clearly rising in {up} and falling in {down}."
    return [f"{line} The other findings are for all groups together."]


def triggering(fit: Answers) -> list[str]:
    lines = []
    if "branching" in fit.free:
        share = 100 * fit.parameters["branching"]
        lines.append(repr(Estimate(share, "share of events that others triggered", "%")))
    if "mark_productivity" in fit.free:
        growth = np.exp(fit.parameters["mark_productivity"])
        lines.append(repr(Estimate(growth, "offspring for a mark higher by 1", "times as many")))
    return lines


def course(fit: Answers) -> list[str]:
    """Where the trend is heading, and when it and each season peak."""
    if (index := fit.data.frame.time) is None:
        return []
    growth, axis = fit.growth_rate(), fit.data.frame.axes[index]
    span, rising = np.ptp(fit.data.window.bounds[index]), float(growth.probability(0))
    what = "the trend" if fit.cascade is None else "the background rate"
    lines = [f"probability that {what} is rising at the end: {rising:.0%}"]
    # In a unit of time over which the change is large enough to read.
    unit = axis.unit or "unit"
    if axis.dated:
        units = ("year", "month", "week", "day", "hour", "minute", "second")
        unit = next((u for u in units if axis.length(u) < span / 5), "second")
    length = axis.length(unit) if axis.dated else 1.0
    ratio = Estimate(np.exp(growth.draws * length), f"growth of {what} at the end")
    lines.append(repr(dataclasses.replace(ratio.percent(), unit=f"% per {unit}")))
    if min(rising, 1 - rising) < _CLEAR:
        name = "doubling time" if rising > 0.5 else "halving time"
        lines.append(repr(Estimate(np.log(2) / abs(growth.draws) / length, name, f"{unit}s")))
    peak, bounds = fit.peak(), np.array(fit.data.window.bounds[index])
    if np.ptp(np.quantile(peak.draws, [0.025, 0.975])) < _SHARP * span:
        edges = np.array(["start", "end"])[abs(np.median(peak.draws) - bounds) < _EDGE * span]
        named = repr(dataclasses.replace(peak, name=f"peak of {what}"))
        lines.append(f"{what} is highest at the {edges[0]}" if len(edges) else named)
    for name, period in trend.seasons(fit).items():
        peak = fit.season_peak(name)
        if np.ptp(ends := np.quantile(peak.draws, [0.5, 0.025, 0.975])) < _SHARP * period:
            lines.append(_in_calendar(axis, period, ends) or repr(peak))
    return lines


def _in_calendar(axis: Any, period: float, times: np.ndarray) -> str:
    """The peak of a daily, weekly or yearly season, from its median and its interval."""
    for unit, (kind, form) in _CALENDAR.items() if axis.dated else ():
        if np.isclose(period, axis.length(unit)):
            usual, *ends = (f"{time.item():{form}}" for time in axis.decode(times, clock=True))
            doubt = f" (95% interval {ends[0]} to {ends[1]})" * (ends[0] != ends[1])
            return f"peak of the {kind} season: {usual}{doubt}"
    return ""


def contrast(fit: Answers, split: Any) -> str:
    """The rate before a time against the rate after it."""
    index = fit.data.frame.time_for("A split")
    windows: list[Any] = [[None] * len(fit.grid.shape) for _ in range(2)]
    windows[0][index], windows[1][index] = (None, split), (split, None)
    ratio = fit.ratio(*(window if window[1:] else window[0] for window in windows)).draws
    first, second = ("before", "after") if np.median(ratio) > 1 else ("after", "before")
    axis = fit.data.frame.axes[index]
    name = f"rate {first} {axis.show(float(axis.encode([split])[0]))} over the rate {second}"
    return repr(Estimate(ratio if first == "before" else 1 / ratio, name))


def alarm(table: Any, false_alarm: float) -> list[str]:
    """Of the table that `Posterior.alarms` gives."""
    rate = f"a false-alarm rate of {false_alarm:.0%} a bin"
    lines = [
        f"Alarm, at {rate}: {row.observed} events in the bin that starts "
        + str(row.start).removesuffix(" 00:00:00")
        + (f" in {row.group}" if "group" in table else "")
        + f", where the earlier bins predict {significant(row.low)} to {significant(row.high)}."
        for row in table[table["alarm"]].itertuples()
    ]
    return lines or [f"The latest count is not unusually high, at {rate}."]
