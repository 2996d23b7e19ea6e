"""Figures of single terms: their effects, and the time of a step."""

from typing import Any

import numpy as np

from gpcox.plots import maps
from gpcox.plots.style import BLUE, GREY, LEVELS, along, bands, canvas, legend, plain_ratios, text
from gpcox.posterior import effects
from gpcox.posterior.answers import Answers
from gpcox.posterior.estimate import quantiles
from gpcox.terms.factor import Levels

_LABELLED = 40  # levels, beyond which their names would overlap
_POINTS = 400


def effect(fit: Answers, name: str, ax: Any = None, *, reference: Any = None) -> Any:
    """A term's `posterior.effect`: intervals by level, a curve by value or in time, or a map.

    It is over the average, or over a `reference` level or value.
    """
    blocks = [fit.blocks[index] for index in effects.named(fit, name)]
    first, frame = blocks[0], fit.data.frame
    by_place = first.points is None and (len(blocks) > 1 or name not in fit.parameters)
    regional = isinstance(first, Levels) and getattr(first.covariate, "lasting", False)
    if regional or (by_place and len(frame.axes) > 1):
        return maps.ratio_map(fit, ax, f"effect of {name}", _log_effect(fit, name, regional))
    ax = canvas(ax)
    if by_place or (first.points is not None and not isinstance(first, Levels)):
        x = np.linspace(*fit.data.window.bounds[0], _POINTS) if by_place else np.array(first.points)
        estimate = fit.effect(name, frame.axes[0].decode(x) if by_place else x, reference)
        ax.set_xlabel(text(name))
        x = along(ax, frame.axes[0], x) if by_place else x
        bands(ax, x, estimate.draws, LEVELS[:2])
        if not by_place:
            marks = first.quantiles[::4]  # type: ignore[attr-defined]
            ax.plot(
                marks,
                0.02 + 0 * marks,
                "|",
                color=GREY,
                transform=ax.get_xaxis_transform(),
                label="data",
            )
        ax.axhline(1, color=GREY, lw=0.8)
        ax.set(yscale="log", ylabel=text(f"{name}: {estimate.unit}"), xlim=(x[0], x[-1]))
        plain_ratios(ax.yaxis)
        legend(ax)
        return ax
    estimate = fit.effect(name, reference=reference)
    names = np.array([text(label) for label in first.points or [name]])
    ends = quantiles(estimate.draws.reshape(fit.draws, -1), [0.025, 0.25, 0.5, 0.75, 0.975])
    order = np.argsort(-ends[2]) if len(names) > _LABELLED else np.arange(len(names))
    ends, rows = ends[:, order], np.arange(len(names))
    ax.axvline(1, color=GREY, lw=0.8)
    ax.hlines(rows, ends[0], ends[4], color=BLUE, lw=1, label="95%")
    ax.hlines(rows, ends[1], ends[3], color=BLUE, lw=3, label="50%")
    ax.plot(
        ends[2],
        rows,
        "o",
        color=BLUE,
        mfc="white",
        ms=5 if len(rows) <= _LABELLED else 2,
        label="median",
    )
    every = -(-len(rows) // _LABELLED)
    ax.set_yticks(rows[::every], names[order][::every])
    ax.set(xscale="log", xlabel=text(f"{name}: {estimate.unit}"), ylim=(len(rows) - 0.5, -0.5))
    plain_ratios(ax.xaxis)
    legend(ax)
    return ax


def _log_effect(fit: Answers, name: str, regional: bool) -> Any:
    if regional:
        return lambda x: fit.component_at(
            name, x, fit.blocks[effects.named(fit, name)[0]].only if fit.data.groups else None
        )
    return lambda x: np.log(fit.effect(name, fit.data.frame.decode(x)).draws)


def when(fit: Answers, name: str, ax: Any = None) -> Any:
    """The probability that a step lies in each of the data's bins."""
    ax, index = canvas(ax), fit.data.frame.time_for("A step")
    cuts = fit.data.cuts[index]
    cuts = np.r_[cuts[: -1 : 1 + len(cuts) // _POINTS], cuts[-1]]
    shares = np.histogram(fit.when(name).draws, cuts)[0] / fit.draws
    x = along(ax, fit.data.frame.axes[index], cuts)
    ax.fill_between(x, np.r_[shares, 0], step="post", color=BLUE, lw=0)
    ax.set(ylabel=text(f"probability of {name}"), xlim=(x[0], x[-1]), ylim=(0, None))
    return ax
