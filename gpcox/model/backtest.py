"""Forecast the past from the data before it, beside the seasonal naive forecast."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from gpcox.model.process import CoxProcess
from gpcox.posterior import refits, trend
from gpcox.posterior.estimate import Estimate
from gpcox.posterior.tables import places


class Backtest(pd.DataFrame):
    """A row per forecast bin. It prints with its summary. What is made of it is plain pandas."""

    def summary(self) -> pd.DataFrame:
        """For both forecasts: the mean error, and their intervals' coverage, width and score.

        The interval score is the width, plus a penalty for each miss. Lower is better.
        """
        rows, observed = {}, self["observed"]
        for name, key in (("gpcox", "median"), ("seasonal naive", "naive")):
            low, high = (
                self[end if key == "median" else f"naive_{end}"] for end in ("low", "high")
            )
            missed = (low - observed).clip(lower=0) + (observed - high).clip(lower=0)
            rows[name] = {
                "mean absolute error": (self[key] - observed).abs().mean(),
                "coverage": (missed[missed.notna()] == 0).mean(),
                "width": (high - low).mean(),
                "interval score": (high - low + 2 / (1 - self.attrs["level"]) * missed).mean(),
            }
        return pd.DataFrame(rows).T

    def __repr__(self) -> str:
        summary = self.summary().to_string(float_format="{:.4g}".format)
        return f"{super().__repr__()}\n\nWith {self.attrs['level']:.0%} intervals:\n{summary}"

    def _repr_html_(self) -> str:
        return f"{super()._repr_html_()}{self.summary()._repr_html_()}"


def _naive(counts: np.ndarray, origin: int, season: int, level: float) -> np.ndarray:
    """From counts (periods, series): the value a season before, and limits from its past errors."""
    ahead = np.arange(origin, len(counts))
    back = season * ((ahead - origin) // season + 1)
    past, middle = pd.DataFrame(counts[:origin]), counts[ahead - back]
    limits = {
        lag: past.diff(lag).quantile([(1 - level) / 2, (1 + level) / 2]).to_numpy()
        for lag in np.unique(back).tolist()
    }
    low, high = np.maximum(middle + np.stack([limits[lag] for lag in back], axis=1), 0)
    return np.stack([middle, low, high])


def backtest(
    model: CoxProcess, horizon: Any, origins: int = 8, level: float = 0.9, **options: Any
) -> Backtest:
    """Forecast each of the last `origins` stretches of `horizon` from the data before it.

    Returns a row per forecast bin, with its `observed` count, the `expected` and `median` ones, the
    predictive interval from `low` to `high`, and the `log_score`. `naive` is the count one season
    earlier, or with no season the last one. Covariates are taken as known ahead. `model` is a
    `CoxProcess`, `level` is that of the interval, and `options` go to its `fit`.
    """
    data, index = model.data, model.data.frame.time_for("A backtest")
    cuts, axis, place = data.cuts[index], data.frame.axes[index], index - len(data.cuts)
    width = float(np.median(np.diff(cuts)))
    steps = round(axis.length(horizon) / width)
    if steps < 1 or origins < 1 or steps * origins > len(cuts) - 3:
        raise ValueError(
            f"{origins} forecasts of {steps} bins do not fit into {len(cuts) - 1} bins. "
            "Use fewer origins, or a horizon of at least one bin."
        )
    period, where, tables = refits.periods(data), pd.DataFrame(places(data)), []
    by_period = np.moveaxis(data.counts, place, 0)
    for origin in range(len(cuts) - 1 - steps * origins, len(cuts) - 1, steps):
        hidden = period >= origin
        fit, expected, scores = refits.held_out(model, hidden, options)
        counts = Estimate(fit.sample_counts(expected, 0), "count")
        # The longest season that is a whole number of bins repeats the shorter ones too.
        lags = sorted(p / width for p in trend.seasons(fit).values() if p / width <= origin)
        season = round(([lag for lag in lags if abs(lag - round(lag)) < 0.01] or lags or [1])[-1])
        rows = _naive(by_period.reshape(len(by_period), -1), origin, max(season, 1), level)
        naive = [np.moveaxis(a.reshape(-1, *by_period.shape[1:]), 0, place).ravel() for a in rows]
        table = where[hidden.ravel()].assign(
            origin=axis.decode([cuts[origin]])[0],
            observed=data.counts[hidden],
            expected=expected.mean(axis=0),
            median=counts.median,
            **dict(zip(("low", "high"), counts.interval(level))),
            log_score=scores,
            **dict(zip(("naive", "naive_low", "naive_high"), naive)),
        )
        tables.append(table[(data.observed & (period < origin + steps))[hidden]])
    result = Backtest(pd.concat(tables))
    result.attrs["level"] = level
    return result
