"""Answers that fit the model again: without some bins, or with new ones."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy.special import logsumexp

from gpcox.data.counts import Counts
from gpcox.posterior import future
from gpcox.posterior.estimate import Estimate
from gpcox.posterior.fit import Fit
from gpcox.posterior.tables import places

_REPLICAS = 20_000  # simulated counts for a bin's tail probability


def model_of(fit: Fit) -> Any:
    if fit.model is None:
        raise ValueError("This fit holds no model that can be refitted. Build its CoxProcess anew.")
    return fit.model


def periods(data: Counts) -> np.ndarray:
    """For each count, the number of its bin along the time axis."""
    index = data.frame.time_for("Holding out the latest bins")
    period = np.searchsorted(data.cuts[index], data.centres[:, index]).reshape(data.bin_shape) - 1
    return np.broadcast_to(period, data.shape)


def _before(model: Any, hidden: np.ndarray, options: Any) -> tuple[Any, np.ndarray]:
    """Where events trigger events, the hidden bins can only be forecast."""
    data, events = model.data, model._specification.sources[0].events
    first = periods(data)[hidden].min()
    if not np.array_equal(hidden, periods(data) >= first):
        raise ValueError(
            "In this model events trigger events, so only the latest bins can be held out. Use "
            "backtest or score, or build the model with triggering=False."
        )
    start, end = data.cuts[-1][first], data.window.bounds[-1][1]
    fit = model.with_data(data.without(hidden) if events is None else events.before(start)).fit(
        **options
    )
    bins = Counts.blank(
        data,
        [*data.cuts[:-1], data.cuts[-1][first:]],
        data.window.along(-1, start, end),
        data.regions,
    )
    bins = bins.replace(exposure=data.exposure[..., first:], live=data.live[..., first:])
    return fit, future.forecast(fit, bins, None, 0).expected.draws.reshape(fit.draws, -1)


def held_out(model: Any, hidden: np.ndarray, options: Any) -> tuple[Any, Any, np.ndarray]:
    """Fit without the `hidden` bins. Return the fit, and their expected counts and log scores."""
    data = model.data
    options = {"progress": False, **options}
    if model._specification.sources[0].cascade is None:
        fit = model.with_data(data.without(hidden)).fit(**options)
        expected = fit.collect(fit.expected(hidden))
    else:
        fit, expected = _before(model, hidden, options)
    density = fit.log_density(np.nan_to_num(data.counts[hidden]), expected)
    return fit, expected, logsumexp(density, axis=0) - np.log(fit.draws)


def alarms(fit: Fit, last: int, false_alarm: float) -> Any:
    import pandas as pd

    model = model_of(fit)
    data, period = model.data, periods(model.data)
    seen = np.unique(period[data.observed])
    if not (isinstance(last, int | np.integer) and 0 < last <= len(seen) - 2):
        raise ValueError(f"last={last!r} must be a number of bins, from 1 to {len(seen) - 2}.")
    if not 10 / _REPLICAS <= false_alarm < 0.5:
        raise ValueError(f"false_alarm={false_alarm!r} must lie between {10 / _REPLICAS} and 0.5.")
    hidden = period >= seen[-last]
    earlier, expected, _ = held_out(model, hidden, {"seed": fit.seed})
    counts, turns = data.counts[hidden], -(-_REPLICAS // earlier.draws)
    higher = sum((earlier.sample_counts(expected, k) >= counts).sum(0) for k in range(turns))
    chance = (higher + 1) / (turns * earlier.draws + 1)
    low, high = Estimate(earlier.sample_counts(expected, 0), "count").interval()
    table = pd.DataFrame(places(data))[hidden.ravel()].assign(
        observed=counts,
        expected=np.median(expected, axis=0),
        low=low,
        high=high,
        probability=chance,
        alarm=chance <= false_alarm,
    )
    return table[data.observed[hidden]].astype({"observed": int}).reset_index(drop=True)
