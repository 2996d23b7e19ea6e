"""Answers that take events one by one, each given those before it."""

from __future__ import annotations

from typing import Any

import numpy as np

from gpcox.data import precision
from gpcox.data.counts import Counts
from gpcox.data.events import Events
from gpcox.data.reframe import reframe
from gpcox.data.windows import slack
from gpcox.posterior.fit import Fit, Sampler
from gpcox.triggering import added
from gpcox.triggering.past import Past


def _background(fit: Fit, events: Events) -> Sampler:
    """At each event, with its exposure."""
    log_rates, rows = fit.log_rates(events.x), np.arange(len(events))
    exposure = 1.0 if events.density is None else events.density.at(events.frame, events.x)
    return lambda chunk: np.exp(log_rates(chunk)[:, events.member, rows]) * exposure * events.trials


def parts(fit: Fit) -> Any:
    """A sampler of the background and of the triggered rate, at the cascade's own events."""
    background, features, response = (
        _background(fit, fit.cascade.data),
        fit.cascade.features,
        fit.cascade.response,
    )
    return lambda c: (background(c), response.draws(c).weights().astype(np.float32) @ features.T)


def score(fit: Fit, later: Events) -> float:
    if not isinstance(later, Events) or not len(later) or later.groups != fit.data.groups:
        raise ValueError(f"Give one or more Events to score, with the groups {fit.data.groups}.")
    if fit.events is None and (
        fit.cascade is not None or (fit.data.weighted and fit.data.density is None)
    ):
        raise ValueError("These counts' rate holds only bin by bin. Use gpcox.backtest.")
    later = reframe("to be scored", later, fit.data.frame).spread(fit.cascade is not None)  # type: ignore[union-attr]
    later = Events.exact(fit.data, later.x, later.member, later.window, later.trials, later.marks)
    whole = Counts.blank(fit.data, list(np.array(later.window.bounds)), later.window)
    total = fit.average(fit.background.rates(whole)).sum() * whole.mass.sum() * later.trials
    rates = fit.collect(_background(fit, later), len(later) * fit.data.rows).mean(axis=0)
    if fit.cascade is not None:
        own = np.array(fit.data.window.bounds[-1])
        if later.window.bounds[-1][0] < own[1] - slack(own):
            raise ValueError("The events to score must have a window that starts after the data's.")
        decay, sizes = added.typical(fit.cascade)
        for row in range(fit.data.rows):
            past, rows = (
                Past.of(fit.cascade.response, row, fit.cascade.data, later),
                later.member == row,
            )
            rates[rows] += past.at(later.x[rows]) @ np.outer(decay, sizes).ravel()
            total += decay @ past.reach(later.window) @ sizes.ravel()
    return float((np.log(rates).sum() - total) / len(later))


def background_probability(fit: Fit) -> np.ndarray:
    if fit.events is None:
        raise ValueError(
            "These data are Counts. Compare background.expected_counts() with the whole."
        )
    if fit.cascade is None:
        return np.ones(len(fit.events))
    rates = parts(fit)

    def chance(chunk: slice) -> np.ndarray:
        background, triggered = rates(chunk)
        return background / (background + triggered)

    # The cascade's events were sorted again, once they were spread over their recording step.
    spread = precision.spread(fit.events, untie=True)
    keys = (fit.events.member, *spread.T[::-1])
    marks = [] if fit.events.marks is None else [-fit.events.marks]
    return fit.average(chance)[np.argsort(np.lexsort((*marks, *keys)))]
