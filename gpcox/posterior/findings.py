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
        elif block.points is not None and block.name in getattr(block, "covariates", ()):
            lines.append(_extremes(fit, block.name))
        if isinstance(block, Change) and block.time is None:
            lines.append(repr(fit.when(block.name)))
    return lines


def _extremes(fit: Answers, name: str) -> str:
    """A factor or a smooth in one number: where it is highest, against where it is lowest."""
    effect = fit.effect(name)
    (values,), order = effect.coords.values(), np.argsort(effect.median)
    low, high = (
        significant(value) if isinstance(value, float) and value % 1 else f"{value}".removesuffix(".0")
        for value in np.asarray(values, object)[order[[0, -1]]]
    )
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


def triggering(fit: Answers) -> list[str]:
    if "branching" not in fit.free:
        return []
    return [
        repr(
            Estimate(
                100 * fit.parameters["branching"], "share of events that others triggered", "%"
            )
        )
    ]


def course(fit: Answers) -> list[str]:
    """Where the trend is heading, and when it and each season peak."""
    if (index := fit.data.frame.time) is None:
        return []
    growth, axis = fit.growth_rate(), fit.data.frame.axes[index]
    span, rising = np.ptp(fit.data.window.bounds[index]), float(growth.probability(0))
    lines = [f"probability that the trend is rising at the end: {rising:.0%}"]
    # In a unit of time over which the change is large enough to read.
    unit = axis.unit or "unit"
    if axis.dated:
        units = ("year", "month", "week", "day", "hour", "minute", "second")
        unit = next((u for u in units if axis.length(u) < span / 5), "second")
    length = axis.length(unit) if axis.dated else 1.0
    ratio = Estimate(np.exp(growth.draws * length), "growth of the trend at the end")
    lines.append(repr(dataclasses.replace(ratio.percent(), unit=f"% per {unit}")))
    if min(rising, 1 - rising) < _CLEAR:
        name = "doubling time" if rising > 0.5 else "halving time"
        lines.append(repr(Estimate(np.log(2) / abs(growth.draws) / length, name, f"{unit}s")))
    peaks = [(dataclasses.replace(fit.peak(), name="peak of the trend"), span)]
    peaks += [(fit.season_peak(name), period) for name, period in trend.seasons(fit).items()]
    for peak, room in peaks:
        if np.ptp(np.quantile(peak.draws, [0.025, 0.975])) < _SHARP * room:
            lines.append(repr(peak))
    return lines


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
        f"Alarm, at {rate}: {row.observed} events from {str(row.start).removesuffix(' 00:00:00')}"
        + (f" in {row.group}" if "group" in table else "")
        + f", where the earlier bins predict {significant(row.low)} to {significant(row.high)}."
        for row in table[table["alarm"]].itertuples()
    ]
    return lines or [f"The latest bin raises no alarm, at {rate}."]
