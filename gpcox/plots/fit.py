"""Figures about the fit itself: its grid, its kernel and its convergence."""

from typing import Any

import numpy as np

from gpcox.plots.style import BLUE, GREY, INK, LEVELS, ORANGE, along, bands, canvas, legend, text
from gpcox.posterior.answers import Answers
from gpcox.terms.rings import Padded


def padded(fit: Answers, ax: Any = None) -> Any:
    """The GP over its whole padded grid, where it should fall back to the prior."""
    parts: list[Any] = [
        (b.basis, *d) for b, *d in zip(fit.blocks, fit.parts, fit.spectra) if not b.covariates
    ]
    rings = [(b, xi, s) for b, xi, s in parts if isinstance(getattr(b, "rings", [0])[0], Padded)]
    if len(fit.grid.shape) > 1 or not rings:
        raise ValueError("The padded grid can be shown for a stationary GP in one dimension.")
    basis: Any
    basis, latents, spectrum = rings[-1]
    ax, ring, axis = canvas(ax), basis.rings[0], fit.data.frame.axes[0]
    nodes = np.arange(0, ring.size, 1 + ring.size // 2000) - (ring.size - ring.used) // 2
    values = [
        basis.nodes(basis.shaped(basis.coefficients(latents[c], spectrum[c])))[:, 0, nodes]
        for c in fit.chunks()
    ]
    x = along(ax, axis, ring.first + ring.spacing * nodes)
    ax.axvspan(
        *axis.decode(fit.data.window.bounds[0], clock=True),
        color=GREY,
        alpha=0.3,
        lw=0,
        label="data",
    )
    bands(ax, x, np.concatenate(values))
    ax.set(ylabel="GP, in log rate", xlim=(x[0], x[-1]))
    legend(ax)
    return ax


def _curves(fit: Answers, axis: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    if not fit.covariance:
        raise ValueError("The model has no stationary kernel to show.")
    return tuple(fit.covariance[key][axis] for key in ("lags", "prior", "posterior"))  # type: ignore[return-value]


def kernel(fit: Answers, ax: Any = None, *, axis: int = 0) -> Any:
    """The covariance of the log rate against lag, with its 68% band, prior and posterior."""
    ax, (lags, prior, posterior) = canvas(ax), _curves(fit, axis)
    bands(ax, lags, prior, LEVELS[:1], ORANGE, "prior")
    bands(ax, lags, posterior, LEVELS[:1], BLUE, "posterior")
    middle, unit = np.median(posterior, axis=0), fit.data.frame.axes[axis].unit
    reach = min(2 * lags[middle > 0.02 * middle[0]].max(), lags[-1]) or lags[-1]
    ax.set(xlabel=text(f"lag ({unit})" if unit else "lag"), ylabel="covariance", xlim=(0, reach))
    legend(ax)
    return ax


def covariance(fit: Answers, ax: Any = None, *, axis: int = 0, posterior: bool = False) -> Any:
    """The log rate's covariance matrix: under the fitted kernel, or under the `posterior`."""
    ax, bounds, own = canvas(ax, (5.6, 4.6)), fit.data.window.bounds, fit.data.frame.axes[axis]
    x = np.tile(np.mean(bounds, axis=1), (200, 1))
    x[:, axis] = line = np.linspace(*bounds[axis], 200)
    if posterior:
        matrix = np.cov(np.log(fit.rate_at(x)).T)
    else:
        lags, _, curves = _curves(fit, axis)
        matrix = np.interp(abs(line[:, None] - line), lags, np.median(curves, axis=0))
    shown = along(ax, own, line)
    image = ax.pcolormesh(shown, shown, matrix, cmap="viridis", rasterized=True)
    ax.set(ylabel=ax.get_xlabel(), aspect="equal")
    ax.invert_yaxis()
    ax.figure.colorbar(image, ax=ax, label="covariance of the log rate")
    return ax


def convergence(fit: Answers, ax: Any = None) -> Any:
    """How far each iteration moved the field and the hyperparameters."""
    from matplotlib.ticker import MaxNLocator

    ax = canvas(ax)
    for key, name, color in (
        ("field_change", "field", BLUE),
        ("hyper_change", "hyperparameters", ORANGE),
    ):
        values = fit.history.get(key, np.zeros(0))
        steps = np.flatnonzero(np.isfinite(values) & (values > 0))
        if len(steps):
            ax.semilogy(steps + 1, values[steps], "o-", color=color, ms=4, label=name)
    ax.axhline(0.1, color=INK, lw=0.6, ls=":", label="a tenth of an sd")
    ax.set(xlabel="iteration", ylabel="step, in posterior sd")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    legend(ax)
    return ax
