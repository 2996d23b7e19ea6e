"""The rate along time, or along the only axis."""

from typing import Any

import numpy as np

from gpcox.data.counts import Counts
from gpcox.data.windows import midpoints
from gpcox.plots import maps
from gpcox.plots.style import BLUE, GREY, INK, LEVELS, ORANGE, along, bands, canvas, legend, text
from gpcox.posterior.answers import Answers
from gpcox.posterior.estimate import Estimate
from gpcox.posterior.future import Forecast
from gpcox.posterior.trend import seasons

POINTS = 2000  # more than a figure can show

_WHOLE = 0.85  # of the usual width, from which a bin is shown beside a forecast


def _curve(fit: Answers, ax: Any, group: Any, window: Any = None) -> tuple[Any, np.ndarray]:
    """The horizontal axis and the rate's draws.

    A rate is averaged over space, and over each bin if it has more detail than a figure can show.
    """
    index = fit.data.frame.time_for("A plot against time")
    axis, (low, high) = fit.data.frame.axes[index], fit.region(window).bounds[index]
    detail = fit.diagnostics.facts.get("resolution", np.inf) * fit.grid.spacing[index]
    crowded = (
        detail < (high - low) / POINTS and len(fit.data.cuts[index]) < POINTS and window is None
    )
    if len(fit.grid.shape) > 1 or crowded or (fit.cascade is not None and window is None):
        rates, mass = fit.rates(), fit.data.mass * np.nan_to_num(fit.data.exposure, nan=1.0)
        values = fit.collect(lambda chunk: _mean(fit, rates(chunk) * mass, mass, group))
        return along(ax, axis, midpoints(fit.data.cuts[index])), values
    x = np.linspace(low, high, int(np.clip(2 * (high - low) / fit.grid.spacing[0], 300, POINTS)))
    return along(ax, axis, x), fit.rate_at(x[:, None], group)


def _by_period(fit: Answers, values: np.ndarray) -> np.ndarray:
    """From (draws, *counts.shape) to sums (draws, groups, periods)."""
    shape, index = fit.data.bin_shape, fit.data.frame.time_for("A plot against time")
    place = index - len(fit.grid.shape)
    values = np.moveaxis(values.reshape(len(values), -1, *shape), place, 2)
    return values.reshape(*values.shape[:3], -1).sum(axis=3)


def _over_time(fit: Answers, values: np.ndarray, group: Any) -> np.ndarray:
    return fit.pick(_by_period(fit, values), group)


def _mean(
    fit: Answers, counts: np.ndarray, effort: np.ndarray, group: Any, pool: Any = None
) -> Any:
    """The rate (draws, periods), with the groups weighted as in every answer."""
    counts, effort = (_by_period(fit, a) for a in (counts, effort[None]))
    if pool is not None:
        counts, effort = (np.apply_along_axis(pool, -1, a) for a in (counts, effort))
    return fit.pick(counts / np.where(effort > 0, effort, np.nan), group, fit.shares)


def _expected(fit: Answers, group: Any, periods: slice = slice(None)) -> np.ndarray:
    expected = fit.expected()
    return fit.collect(lambda chunk: _over_time(fit, expected(chunk), group)[:, periods])


def _data(fit: Answers, ax: Any, style: str | None, smooth: int | None, group: Any) -> None:
    if style not in ("bars", "rug", None):
        raise ValueError(f"data={style!r} must be 'bars', 'rug' or None.")
    data: Counts = fit.data
    index = fit.data.frame.time_for("A plot against time")
    axis, cuts = data.frame.axes[index], data.cuts[index]
    counts, effort = (np.where(data.observed, a, 0) for a in (data.counts, data.effort))
    if fit.sources[0].observers:  # show the data on the scale of the true rate
        effort = fit.average(fit.expected()) / fit.average(fit.rates()) * data.observed
    if style == "bars":
        starts = np.arange(0, len(cuts) - 1, 1 + (len(cuts) - 1) // POINTS)
        heights = _mean(fit, counts[None], effort, group, lambda a: np.add.reduceat(a, starts))
        heights = np.nan_to_num(heights[0])
        edges = along(ax, axis, np.clip(np.r_[cuts[starts], cuts[-1]], *data.window.bounds[index]))
        ax.fill_between(
            edges, np.r_[heights, 0], step="post", color=GREY, alpha=0.6, lw=0, label="data"
        )
    elif style == "rug":
        if fit.events is None:
            raise ValueError("A rug needs Events, and these data are Counts. Use data='bars'.")
        chosen = slice(None) if group is None else fit.events.member == fit.row(group)
        x = fit.events.x[chosen, index]
        x = along(ax, axis, x[:: 1 + len(x) // 5000])
        ax.plot(
            x,
            np.full(len(x), 0.02),
            "|",
            color=INK,
            transform=ax.get_xaxis_transform(),
            label="events",
        )
    if smooth:
        box = np.ones(min(smooth, len(cuts) - 1))
        x = along(ax, axis, np.convolve(midpoints(cuts), box / len(box), "valid"))
        average = _mean(fit, counts[None], effort, group, lambda a: np.convolve(a, box, "valid"))[0]
        ax.plot(x, average, color=ORANGE, lw=1.1, label=f"{len(box)}-bin average", zorder=3)


def _finish(fit: Answers, ax: Any, x: Any) -> Any:
    ax.set(ylabel=text(fit.unit), xlim=(x[0], x[-1]))
    if ax.get_yscale() == "linear":
        ax.set_ylim(bottom=0)
    legend(ax)
    return ax


def rate(
    fit: Answers,
    ax: Any = None,
    *,
    data: str | None = "bars",
    moving_average: int | None = None,
    levels: Any = LEVELS,
    simultaneous: float | None = None,
    group: Any = None,
    window: Any = None,
) -> Any:
    """The median and credible bands, over the `data` as "bars" or a "rug".

    `moving_average` is a number of bins, `simultaneous` the level of a band for the whole curve,
    and `window` the span to show. `levels` are those of the bands.
    """
    ax = canvas(ax)
    x, values = _curve(fit, ax, group, window)
    _data(fit, ax, data, moving_average, group)
    bands(ax, x, values, levels)
    if simultaneous:
        low, high = Estimate(values, "rate").interval(simultaneous, simultaneous=True)
        ax.plot(x, high, color=BLUE, lw=0.8, ls="--", label=f"{simultaneous:.0%} simultaneous")
        ax.plot(x, low, color=BLUE, lw=0.8, ls="--")
    return _finish(fit, ax, x)


def trend(fit: Answers, ax: Any = None, *, group: Any = None) -> Any:
    """The trend without its seasons, over the data."""
    ax = canvas(ax)
    x, values = _curve(fit.lasting, ax, group)
    _data(fit, ax, "bars", None, group)
    bands(ax, x, values, LEVELS[:2], name="trend")
    return _finish(fit, ax, x)


def draws(fit: Answers, ax: Any = None, *, count: int = 12, group: Any = None) -> Any:
    """A `count` of single draws of the rate, over the data."""
    ax = canvas(ax)
    x, values = _curve(fit, ax, group)
    _data(fit, ax, "bars", None, group)
    lines = ax.plot(
        x, values[:: max(1, len(values) // count)][:count].T, color=BLUE, lw=0.9, alpha=0.6
    )
    lines[0].set_label("prior draws" if fit.method == "prior" else "posterior draws")
    return _finish(fit, ax, x)


def prior_draws(model: Any, ax: Any = None, *, count: int = 12, seed: int = 0) -> Any:
    """Draws from a `CoxProcess`'s prior, on a log scale since they span decades.

    `model` gives a `count` of them, by a `seed`.
    """
    ax = canvas(ax)
    ax.set_yscale("log")
    return draws(model.prior(count, seed), ax, count=count)


def versus(fit: Answers, other: Answers, ax: Any = None, *, group: Any = None) -> Any:
    """One fit's bands against the median of an `other`: MGVI against MAP, say."""
    ax = canvas(ax)
    x, values = _curve(fit, ax, group)
    _data(fit, ax, "bars", None, group)
    bands(ax, x, values, name=f"{fit.method.upper()} median and bands")
    x, values = _curve(other, ax, group)
    ax.plot(
        x, np.median(values, axis=0), color=ORANGE, ls="--", label=other.method.upper(), zorder=5
    )
    return _finish(fit, ax, x)


def component(
    fit: Answers, name: str, ax: Any = None, *, group: Any = None, window: Any = None
) -> Any:
    """One of `fit.components` as a factor about its own average, or its map if it has one."""
    index, region = fit.data.frame.time, fit.region(window)
    rings = [
        getattr(b.basis, "rings", None) for b in fit.blocks if b.name == name and not b.covariates
    ]
    flat = bool(rings) and all(
        r and not any(r[i] for i in range(len(r)) if i != index) for r in rings
    )
    flat = flat or name in seasons(fit)
    if index is None or (len(fit.grid.shape) > 1 and not flat):
        return maps.component_map(fit, name, ax, group)
    ax, x = canvas(ax), np.tile(np.mean(region.bounds, axis=1), (POINTS, 1))
    x[:, index] = np.linspace(*region.bounds[index], POINTS)
    shown = along(ax, fit.data.frame.axes[index], x[:, index])
    values = fit.component_at(name, x, group)
    if np.ptp(values, axis=1).any():  # its level trades off with the intercept, so show its shape
        values = values - values.mean(axis=1, keepdims=True)
    bands(ax, shown, np.exp(values), LEVELS[:2])
    ax.axhline(1, color=GREY, lw=0.8)
    ax.set(ylabel=text(f"{name}: factor on the rate"), xlim=(shown[0], shown[-1]))
    legend(ax)
    return ax


def exceedance(fit: Answers, level: float, ax: Any = None, *, group: Any = None) -> Any:
    """The probability that the rate is above `level`."""
    ax = canvas(ax)
    x, values = _curve(fit, ax, group)
    ax.plot(x, (values > level).mean(axis=0), color=BLUE)
    ax.set(ylabel=f"P(rate > {level:g})", ylim=(-0.02, 1.02), xlim=(x[0], x[-1]))
    return ax


def forecast(fit: Answers, future: Forecast, ax: Any = None, *, group: Any = None) -> Any:
    """The recent counts per bin, continued by the bands of a forecast's counts.

    `future` is what `fit.forecast` gave.
    """
    ax, index = canvas(ax), fit.data.frame.time_for("A forecast")
    axis, ahead = fit.data.frame.axes[index], midpoints(future.bins.cuts[index])
    values = future.counts.draws.reshape(fit.draws, -1, *future.bins.bin_shape)
    values = np.moveaxis(fit.pick(values, group), index - len(fit.grid.shape), 1)
    past = slice(-max(60, 8 * len(ahead)), None)
    x = along(ax, axis, midpoints(fit.data.cuts[index])[past])
    seen = _over_time(fit, fit.data.observed[None], group)[0] > 0
    counts = _over_time(fit, np.nan_to_num(fit.data.counts)[None], group)[0]
    # A bin that the window cuts short would look like a plunge.
    lengths = np.diff(fit.data.window.elapsed(index, fit.data.cuts[index]))
    whole = np.where(lengths > _WHOLE * np.median(lengths), 1, np.nan)[past]
    ax.plot(x, whole * np.where(seen, counts, np.nan)[past], ".", color=INK, ms=4, label="data")
    bands(ax, x, whole * _expected(fit, group, past), [0.95], name="expected")
    shown = along(ax, axis, np.repeat(future.bins.cuts[index], 2)[1:-1])
    bands(
        ax,
        shown,
        np.repeat(values.reshape(fit.draws, len(ahead), -1).sum(2), 2, 1),
        [0.5, 0.95],
        ORANGE,
    )
    ax.set(ylabel="events per bin", ylim=(0, None))
    legend(ax)
    return ax
