"""The lasting part of the rate, apart from its seasons and whatever else passes."""

from __future__ import annotations

import dataclasses
from typing import Any, TypeVar

import numpy as np

from gpcox.data.covariates import PerBin
from gpcox.posterior import totals
from gpcox.posterior.estimate import Estimate
from gpcox.posterior.fit import Fit
from gpcox.terms.gp import Field
from gpcox.terms.holidays import Days

F = TypeVar("F", bound=Fit)
_SPAN = 0.05  # of the window, over which a growth rate is measured
_PHASES = 1000  # at which a season's peak is sought


def seasons(fit: Fit) -> dict[str, float]:
    """The period of each component that repeats in time."""
    periods = {name: fit.parameters.get(f"{name}_period") for name in fit.components}
    timed = fit.data.frame.time is not None
    return {n: float(np.median(p)) for n, p in periods.items() if p is not None and timed}


def lasting(fit: F) -> F:
    """The fit without its seasons, holidays and the term "short", at the same average level.

    Covariates that change in time go too, unless there is no GP, and so no other trend.
    """
    names, time = {*seasons(fit), "short"}, fit.data.frame.time_for("A trend")
    # The groups' own curves are trend only if they are slow.
    length = np.median(fit.parameters.get("group_lengthscale", np.inf))
    if (
        len(fit.grid.shape) == 1
        and seasons(fit)
        and length < _SPAN * np.ptp(fit.data.window.bounds)
    ):
        names.add("group")
    smooth = any(isinstance(b, Field) and b.name not in names for b in fit.blocks)

    def passes(block: Any) -> bool:
        changing = any(
            not c.lasting
            and len(c.bins.cuts[time]) > 2
            and np.ptp(c.values.reshape(-1, c.bins.shape[-1]), axis=1).any()
            if isinstance(c, PerBin)
            else len(fit.grid.shape) == 1
            for c in block.covariates.values()
        )
        return block.name in names or isinstance(block, Days) or (smooth and changing)

    kept = [i for i, block in enumerate(fit.blocks) if not passes(block)]
    if len(kept) == len(fit.blocks):
        return fit
    own: dict = {
        key: tuple(getattr(fit, key)[i] for i in kept) for key in ("blocks", "parts", "spectra")
    }
    whole, rest = (
        totals.totals(f, None, None, None, None) for f in (fit, dataclasses.replace(fit, **own))
    )
    shared, parts = np.log(whole.sum(1) / rest.sum(1))[:, None], list(own["parts"])
    for index, (block, spectrum) in enumerate(zip(own["blocks"], own["spectra"])):
        if block.name == "intercept":
            parts[index] = parts[index] + shared
        if block.name == "group_level" and "group" in names:
            apart = np.nan_to_num(np.log(whole / rest) - shared)
            parts[index] = parts[index] + apart / spectrum.reshape(-1, 1)
    own["parts"] = tuple(parts)
    return dataclasses.replace(fit, **own)


def growth_rates(fit: Fit, at: Any, over: Any, pick: Any) -> np.ndarray:
    """Of what `pick` makes of the groups' mean rates (draws, groups)."""
    index = fit.data.frame.time_for("A growth rate")
    axis, (start, end) = fit.data.frame.axes[index], fit.data.window.bounds[index]
    widest = float(np.diff(fit.data.cuts[index]).max()) if not fit.pointwise else 0.0
    span = (
        np.clip(2 * widest, _SPAN * (end - start), end - start)
        if over is None
        else axis.length(over)
    )
    if not 0 < span <= (end - start) * (1 + 1e-9):
        raise ValueError(f"over={over!r} must be a positive length within the window.")
    middle = end if at is None else float(axis.encode([at])[0])
    if not start <= middle <= end:
        raise ValueError(f"at={at!r} must lie between {axis.show(start)} and {axis.show(end)}.")
    middle, rates = np.clip(middle, start + span / 2, end - span / 2), []
    for ends in ([middle - span / 2, middle], [middle, middle + span / 2]):
        window: list[Any] = [None] * len(fit.grid.shape)
        window[index] = tuple(axis.decode(ends))
        rates.append(pick(totals.mean_rates(fit, window if window[1:] else window[0], None)))
    return np.log(rates[1] / rates[0]) / (span / 2)


def season_peak(fit: Fit, name: str | None) -> Estimate:
    periods = seasons(fit)
    if not periods or name not in (None, *periods):
        raise ValueError(f"The fit has no season {name or ''!r}. Its seasons are {[*periods]}.")
    name, index = name or max(periods, key=periods.__getitem__), fit.data.frame.time_for("A season")
    x = np.tile(np.mean(fit.data.window.bounds, axis=1), (_PHASES, 1))
    x[:, index] = fit.data.window.bounds[index][1] - periods[name] * np.linspace(1, 0, _PHASES)
    values = fit.collect(fit.log_rates(x, only=name), _PHASES)[:, 0]
    # Draws that peak either side of the period's end belong together.
    usual, period = x[values.mean(0).argmax(), index], periods[name]
    times = usual + (x[values.argmax(1), index] - usual + period / 2) % period - period / 2
    return Estimate(times, f"latest peak of {name}", axis=fit.data.frame.axes[index])
