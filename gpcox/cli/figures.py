"""The figures of the report: which suit a model, and how each is drawn."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure

from gpcox import plots
from gpcox.data.counts import Counts
from gpcox.plots.style import text
from gpcox.posterior.posterior import Posterior
from gpcox.terms.factor import Factor
from gpcox.terms.smooth import Smooth
from gpcox.terms.step import Step

_GROUPS = 12  # that are drawn, at most
_WIDE, _TALL = (9, 4), (9, 6.2)


class Picture(NamedTuple):
    caption: str
    draw: Callable[[Posterior, Figure], Any]
    size: tuple[float, float] = _WIDE


def _one(function: Any, *arguments: Any, **options: Any) -> Any:
    return lambda fit, page: function(fit, *arguments, page.subplots(), **options)


def _per_bin(function: Any) -> Any:
    """Counts by the month are shown by the month, whatever the unit of the rate."""

    def draw(fit: Posterior, page: Figure) -> None:
        ax, index = function(fit, page.subplots()), fit.data.frame.time_for("A series")
        axis, width = fit.data.frame.axes[index], np.median(np.diff(fit.data.cuts[index]))
        units = (
            ("hour", "day", "week", "month", "year") if axis.dated and fit.events is None else ()
        )
        for unit in (u for u in units if u != axis.unit and abs(width / axis.length(u) - 1) < 0.05):
            if not fit.data.relative:
                factor = axis.length(unit)
                scales = (
                    functools.partial(np.multiply, factor),
                    functools.partial(np.multiply, 1 / factor),
                )
                ax.yaxis.set_visible(False)
                ax.secondary_yaxis("left", scales).set_ylabel(
                    text(fit.unit.replace(axis.unit, unit))
                )

    return draw


def _groups(fit: Posterior, page: Figure) -> None:
    """The busiest, on one scale."""
    totals = np.nansum(fit.data.counts.reshape(fit.data.rows, -1), axis=1)
    chosen = np.sort(np.argsort(-totals, kind="stable")[:_GROUPS])
    columns = min(len(chosen), 2 + (len(chosen) > 4))
    axes = page.subplots(
        -(-len(chosen) // columns), columns, sharex=True, sharey=True, squeeze=False
    )
    for ax, row in zip(axes.flat, chosen):
        group = fit.data.groups[row]  # type: ignore[index]
        fit.plot(ax, group=group).set_title(text(group), loc="left")
        ax.legend([], frameon=False)
        ax.label_outer()
        if len(fit.grid.shape) == 1:
            ax.set_ylabel("")
            page.supylabel(text(fit.unit), fontsize="medium")
    for ax in axes.flat[len(chosen) :]:
        ax.remove()
    if len(fit.grid.shape) > 1:
        images = [ax.collections[0] for ax in page.axes]
        limits = np.array([image.get_clim() for image in images])
        for image in images:
            image.set_norm(images[0].norm)
        images[0].set_clim(limits.min(), limits.max())
    else:
        axes[0, 0].set_ylim(0, max(ax.dataLim.y1 for ax in page.axes))


def _season(name: str, fit: Posterior, page: Figure) -> None:
    period, index = fit.parameters[f"{name}_period"][0], fit.data.frame.time_for("A season")
    window: list[Any] = [None] * len(fit.grid.shape)
    end = fit.data.window.bounds[index][1]
    window[index] = tuple(fit.data.frame.axes[index].decode([end - 2 * period, end]))
    plots.component(fit, name, page.subplots(), window=window[0] if len(window) == 1 else window)


def _forecast_map(horizon: Any, fit: Posterior, page: Figure) -> None:
    cuts, axis = fit.forecast(horizon).bins.cuts[2], fit.data.frame.axes[2]
    plots.mean_map(fit, page.subplots(), time=axis.decode([cuts[[0, -1]].mean()])[0])


def pictures(
    data: Counts, terms: dict[str, Any], components: Sequence[str], horizon: Any, triggered: bool
) -> dict[str, Picture]:
    """By file name, in the report's order: first what was asked for."""
    found, timed, mapped = {}, data.frame.time is not None, len(data.cuts) > 1
    for number, (name, term) in enumerate(terms.items(), 1):
        if isinstance(term, Step) and term.unknown:
            found[f"effect{number}"] = Picture(f"The time of {name}", _one(plots.when, name))
        elif isinstance(term, Factor | Smooth):
            found[f"effect{number}"] = Picture(f"The effect of {name}", _one(plots.effect, name))
    if horizon is not None:
        found["forecast"] = Picture(
            "The forecast",
            lambda fit, page: plots.forecast(fit, fit.forecast(horizon), page.subplots()),
        )
        if len(data.cuts) == 3:
            found["forecast_map"] = Picture(
                "The map in the middle of the forecast",
                functools.partial(_forecast_map, horizon),
                _TALL,
            )
    if data.regions is not None:
        found["risk"] = Picture("Each region's relative risk", _one(plots.choropleth), _TALL)
        found["exceedance"] = Picture(
            "The probability that it is above 1", _one(plots.choropleth, show="exceedance"), _TALL
        )
    seasons = [name for name in components if name.startswith("season") and name not in terms]
    if timed and (seasons or "short" in components or triggered):
        found["trend"] = Picture(
            "The trend, without seasons and short-lived changes", _per_bin(plots.trend)
        )
    if timed:
        found["rate"] = Picture("The rate over time", _per_bin(plots.rate))
    if mapped:
        found["map"] = Picture("The mean rate", _one(plots.mean_map), _TALL)
        found["uncertainty"] = Picture("Its uncertainty", _one(plots.uncertainty_map), _TALL)
    for name in seasons:
        found[name] = Picture(
            f"The {name}, over its last two periods", functools.partial(_season, name)
        )
    if data.groups:
        caption = (
            f"The {_GROUPS} busiest of {data.rows} groups" if data.rows > _GROUPS else "The groups"
        )
        found["groups"] = Picture(caption, _groups, (10, 2.2 + 0.7 * min(data.rows, _GROUPS)))
    found["checks"] = Picture(
        "Checks of the model", lambda fit, page: plots.checks(fit, page, fit.check()), _TALL
    )
    return found
