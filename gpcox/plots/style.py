"""What the figures share: colours, bands, labels and date axes."""

from typing import Any

import numpy as np

from gpcox.data.axes import Axis
from gpcox.posterior.estimate import quantiles

BLUE, ORANGE, GREY, INK = "#1f5fa8", "#d9601a", "#b4b4b4", "#333333"
LEVELS = (0.683, 0.955, 0.997)


def canvas(ax: Any, size: tuple[float, float] = (8.0, 3.8)) -> Any:
    if ax is None:
        import matplotlib.pyplot as plt

        ax = plt.subplots(figsize=size, layout="compressed")[1]
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def text(label: Any) -> str:
    """A user's words, safe from matplotlib's reading of dollar signs as mathematics."""
    return str(label).replace("$", r"\$")


def label(axis: Axis) -> str:
    unit = axis.zone if axis.dated else axis.unit
    return text(f"{axis.name} ({unit})" if unit else axis.name)


def along(ax: Any, axis: Axis, x: Any) -> Any:
    """Label the horizontal axis, and return model coordinates as what it shows."""
    values = axis.decode(x, clock=True)
    ax.set_xlabel(label(axis))
    if axis.dated:
        from matplotlib import dates

        ax.xaxis.update_units(values)
        locator = dates.AutoDateLocator()
        days = "%a %d %b" if np.size(x) and np.ptp(x) < axis.length("16 days") else "%d %b"
        formats = ["%Y", "%b", days, "%H:%M", "%H:%M", "%S.%f"]
        zeros = ["", "%Y", days if "a" in days else "%b", "%a %d %b", "%H:%M", "%H:%M"]
        formatter = dates.ConciseDateFormatter(locator, formats=formats, zero_formats=zeros)
        ax.xaxis.set(major_locator=locator, major_formatter=formatter)
    return values


def bands(
    ax: Any,
    x: Any,
    draws: np.ndarray,
    levels: Any = LEVELS,
    color: str = BLUE,
    name: str = "median",
) -> np.ndarray:
    """Draw the median and central bands. Returns the upper edge of the widest."""
    tails = [(1 - level) / 2 for level in levels]
    median, *edges = quantiles(draws, [0.5, *(p for tail in tails for p in (tail, 1 - tail))])
    ax.plot(x, median, color=color, lw=1.6, label=name if len(draws) > 1 else "mode", zorder=4)
    for i, level in enumerate(levels if len(draws) > 1 else ()):
        title = f"{100 * level:.3g}%" if name == "median" else None
        style = {"color": color, "alpha": 0.3 / 1.5**i, "lw": 0, "zorder": 2}
        ax.fill_between(x, edges[2 * i], edges[2 * i + 1], label=title, **style)
    return np.max([median, *edges], axis=0)


def legend(ax: Any) -> None:
    """Above the axes, where it hides no data."""
    place = {"loc": "lower right", "bbox_to_anchor": (1, 1), "borderaxespad": 0.1, "ncols": 7}
    ax.legend(frameon=False, fontsize="small", columnspacing=1, handlelength=1.4, **place)


def plain_ratios(axis: Any) -> None:
    """Plain numbers on a logarithmic axis of ratios."""
    from matplotlib import ticker

    low, high = axis.get_view_interval()
    steps = (1,) if high / low > 300 else (1, 2, 5)
    axis.set_major_locator(
        ticker.LogLocator(subs=steps) if high / low > 6 else ticker.MaxNLocator(6)
    )
    axis.set(major_formatter=ticker.StrMethodFormatter("{x:g}"), minor_locator=ticker.NullLocator())
