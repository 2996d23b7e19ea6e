"""Figures of the checks in `posterior.check()`."""

from typing import Any

import numpy as np

from gpcox.data.windows import midpoints
from gpcox.plots.maps import residual_map
from gpcox.plots.style import BLUE, GREY, INK, ORANGE, along, canvas, legend
from gpcox.posterior.answers import Answers
from gpcox.posterior.checks import Checks, check


def dispersion(result: Checks, ax: Any = None) -> Any:
    """The mean squared Pearson residual of the data, and of replicas, over the draws."""
    ax, edges = canvas(ax), np.histogram_bin_edges(result.dispersion, 40)
    for values, color, name in zip(result.dispersion, (ORANGE, BLUE), ("data", "replicas")):
        ax.hist(values, edges, color=color, alpha=0.55, label=name)
    ax.set(xlabel="dispersion (mean squared Pearson residual)", yticks=[])
    legend(ax)
    return ax


def zeros(result: Checks, ax: Any = None) -> Any:
    """The number of empty bins in the data, against that in replicas."""
    ax, (observed, replicas) = canvas(ax), result.zeros
    step = 1 + np.ptp(replicas) // 40
    edges = np.arange(replicas.min(), replicas.max() + step + 1, step) - 0.5
    ax.hist(replicas, edges, color=BLUE, alpha=0.55, label="replicas")
    ax.axvline(observed[0], color=ORANGE, label="data")
    ax.set(xlabel="empty bins", yticks=[])
    ax.set_xlim(min(edges[0], observed[0]) - 3, max(edges[-1], observed[0]) + 3)
    legend(ax)
    return ax


def rescaling(result: Checks, ax: Any = None) -> Any:
    """A Q-Q plot of the gaps between events, in time rescaled by the fitted rate."""
    if result.rescaled is None:
        raise ValueError("Time rescaling needs a Poisson fit to Events in one dimension.")
    ax, size = canvas(ax), len(result.rescaled)
    uniform, ends, margin = (np.arange(size) + 0.5) / size, np.array([0, 1]), 1.36 / np.sqrt(size)
    ax.fill_between(
        ends, ends - margin, ends + margin, color=GREY, alpha=0.5, lw=0, label="95% band"
    )
    ax.plot(uniform, result.rescaled, color=BLUE, label="data")
    ax.set(xlabel="uniform quantile", ylabel="rescaled gap", xlim=(0, 1), ylim=(0, 1))
    legend(ax)
    return ax


def pairs(result: Checks, ax: Any = None) -> Any:
    """The events' K function over its mean in patterns simulated from the fit, and their range."""
    if result.pairs is None:
        raise ValueError("A K-function needs Events, with no exposure and no observer.")
    ax, (radii, observed, simulated, step) = canvas(ax), result.pairs
    mean = simulated.mean(axis=0) + step
    low, high = (simulated.min(axis=0) + step) / mean, (simulated.max(axis=0) + step) / mean
    ax.fill_between(radii, low, high, color=GREY, alpha=0.5, lw=0, label="95% envelope")
    ax.plot(radii, (observed + step) / mean, color=BLUE, label="data")
    ax.set(xlabel="distance", ylabel="K, over the fitted model's", xscale="log")
    legend(ax)
    return ax


def residuals(fit: Answers, result: Checks, ax: Any = None) -> Any:
    """Pearson residuals against time, or their smoothed map."""
    if len(fit.grid.shape) > 1:
        return residual_map(fit, result, ax)
    ax, every = canvas(ax), 1 + len(fit.data.cuts[0]) // 20_000
    x = along(ax, fit.data.frame.axes[0], midpoints(fit.data.cuts[0])[::every])
    pearson = result.residuals / np.sqrt(result.variances + 1e-300)
    ax.plot(x, pearson[..., ::every].T, ".", color=BLUE, ms=3)
    ax.axhline(0, color=INK, lw=0.6)
    ax.set_ylabel("Pearson residual")
    return ax


def checks(fit: Answers, figure: Any = None, result: Checks | None = None) -> Any:
    """Every check that applies, in one figure. Returns its axes."""
    if figure is None:
        import matplotlib.pyplot as plt

        figure = plt.figure(figsize=(9, 6.5), layout="constrained")
    result = result or check(fit)
    more = "d" * (result.rescaled is not None) + "e" * (result.pairs is not None)
    axes = figure.subplot_mosaic({0: "ab;cc", 1: f"ab;c{more}", 2: "aaabbb;ccddee"}[len(more)])
    dispersion(result, axes["a"])
    zeros(result, axes["b"])
    residuals(fit, result, axes["c"])
    if "d" in axes:
        rescaling(result, axes["d"])
    if "e" in axes:
        pairs(result, axes["e"])
    return np.array(list(axes.values()))
