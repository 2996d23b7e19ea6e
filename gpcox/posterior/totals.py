"""Integrals of the rate over a window. Totals, mean rates and ratios all come from here."""

from __future__ import annotations

from typing import Any

import numpy as np

from gpcox.data import surfaces
from gpcox.data.counts import Counts
from gpcox.data.covariates import PerBin
from gpcox.data.windows import Window, split
from gpcox.posterior.fit import Covariates, Fit

_SLIVER = 0.01  # of a window's area may lie outside the regions, as rounding or a rough outline


def region(fit: Fit, window: Any) -> Window:
    """A user's window. Where it leaves a limit in space open, it keeps to the study area."""
    own = fit.data.window
    asked = Window.of(window, fit.data.frame, own.bounds)
    polygon, limits = split(window, len(own.intervals))
    open_ended = any(end is None for pair in limits[:2] for end in pair or [None])
    if own.polygon is None or polygon is not None or not open_ended:
        return asked
    return Window(asked.intervals, own.polygon & asked.footprint())


def _within(data: Counts, asked: Window) -> bool:
    """Whether the data's bins cover a window."""
    inside = [
        low >= cuts[0] - 1e-9 * np.ptp(cuts) and high <= cuts[-1] + 1e-9 * np.ptp(cuts)
        for (low, high), cuts in zip(asked.bounds, data.cuts)
    ]
    if data.regions is None:
        return all(inside)
    area = asked.footprint() if asked.polygon is None else asked.polygon
    return all(inside[2:]) and (area - data.window.polygon).area <= _SLIVER * area.area


def _bins(fit: Fit, window: Any, covariates: Covariates, exposure: Any, total: bool) -> Counts:
    """Bins that make up a window: the data's own if anything differs by bin, and otherwise one."""
    data, given = fit.data, covariates or {}

    def by_bin(value: Any) -> bool:
        return np.ndim(value) > 0 and not surfaces.is_surface(value, data.frame, data.groups)

    if window is None:
        return data if exposure is None else data.exposed(exposure)
    asked = region(fit, window)
    own = {n for b in fit.blocks for n, c in b.covariates.items() if isinstance(c, PerBin)}
    binned = own - set(given) or any(map(by_bin, given.values()))
    weighted = data.weighted and data.density is None
    if _within(data, asked) and (
        binned or (by_bin(exposure) if exposure is not None else weighted)
    ):
        if data.regions is not None and asked.polygon is None:
            asked = Window(asked.intervals, asked.footprint())
        if exposure is not None and not by_bin(exposure):
            data = data.replace(exposure=np.ones(data.shape)).scaled(exposure)
        elif exposure is not None:
            data = data.exposed(exposure)
        return data.replace(window=asked, live=np.ones(data.shape))
    if binned:
        raise ValueError(
            f"The window reaches outside the data, where the covariates {sorted(own or given)} are "
            "not known. Give each one value or a function, as covariates={...}, or use forecast()."
        )
    if total and weighted and (exposure is None or by_bin(exposure)):
        raise ValueError(
            "The window reaches outside the data, where the exposure is not known. Give it as "
            "exposure=, a number or a raster; keep the window within the data; or use forecast()."
        )
    bins = Counts.blank(data, list(np.array(asked.bounds)), asked)
    bins = bins.replace(exposure=bins.exposure * (1 if fit.events is None else fit.events.trials))
    return bins if exposure is None else bins.scaled(exposure)


def _weighted_sums(fit: Fit, bins: Counts, covariates: Covariates, weights: np.ndarray) -> Any:
    rates = fit.rates(None if bins is fit.data else bins, covariates)
    return fit.collect(
        lambda c: (rates(c) * weights).reshape(-1, bins.rows, weights.size // bins.rows).sum(2)
    )


def totals(fit: Fit, window: Any, covariates: Covariates, exposure: Any, group: Any) -> np.ndarray:
    """The expected number of events, (draws, groups)."""
    bins = _bins(fit, window, covariates, exposure, True)
    if not bins.volume.any():
        raise ValueError(f"The window {window!r:.80} lies wholly outside the study region.")
    unknown = (np.isnan(bins.exposure) & (bins.volume > 0)).reshape(bins.rows, -1)
    if window is not None and (unknown if group is None else unknown[fit.row(group)]).any():
        raise ValueError(
            f"The exposure is missing in {unknown.sum()} bins of the window, so their events "
            "cannot be estimated. Give exposure= for every bin, or leave the window out for the "
            "total of what was observed."
        )
    seen = fit.data.informative if window is None else True
    return _weighted_sums(fit, bins, covariates, bins.effort * seen)


def mean_rates(fit: Fit, window: Any, covariates: Covariates) -> np.ndarray:
    """Each group's average rate (draws, groups), weighted by its exposure where it has any."""
    bins = _bins(fit, window, covariates, None, False)
    if not bins.mass.any():
        raise ValueError(f"The window {window!r:.80} lies wholly outside the study region.")
    rows, mass = bins.rows, np.broadcast_to(bins.mass, bins.shape)
    exposure = np.ma.masked_invalid(bins.exposure.reshape(rows, -1))
    usual = exposure.mean(axis=1, keepdims=True).filled(1.0)
    weights = np.where(exposure.mask, usual, exposure.data) * (mass * bins.live).reshape(rows, -1)
    if window is None:
        weights *= fit.data.informative.reshape(rows, -1)
    weights = np.where(weights.any(axis=1, keepdims=True), weights, mass.reshape(rows, -1))
    weights /= weights.sum(axis=1, keepdims=True)
    return _weighted_sums(fit, bins, covariates, weights.reshape(bins.shape))
