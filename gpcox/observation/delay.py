"""Recent counts that are incomplete, because reports take time to arrive."""

from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from gpcox.backend.arrays import Array
from gpcox.data import labels
from gpcox.data.axes import columns
from gpcox.data.counts import Counts
from gpcox.data.windows import bin_index, slack
from gpcox.observation.likelihoods import Binomial, Measurement
from gpcox.observation.observers import Observer, Several

# Priors on the logit of the chance that a report has delay d, given that it has at most d.
_TILT_SD = 1.5  # of its level and its slope in log d, about those of equally likely delays
_ROUGHNESS = 0.3  # its typical step from one delay to the next
_DRIFT = 1.0  # how far it typically wanders over the days that the reports span
_NOISE = 0.3  # its typical scatter between days of report, as from weekends and batches


class Delay(Observer):
    """A reporting delay, in bins of time. Give its known distribution, or `reports` to fit it.

    `complete[d]` is the share of a bin's events that are reported within `d` further bins.
    `reports` is a table of when each event happened and when it was reported, with an optional
    third column of counts. The fitted delay may drift. The data are the counts as known at the end
    of their last bin, and `posterior.nowcast()` gives what they will come to. gpcox sets `age` and
    `triangle` from the data.
    """

    complete: Any = None
    reports: Any = None
    age: Any = None  # once prepared: for each bin, the number of later periods
    triangle: Any = None  # and the reports by period and delay

    def prepare(self, data: Counts) -> Self:
        if self.age is not None and len(self.age) == data.counts.size:
            return self  # from a saved model
        if (self.complete is None) == (self.reports is None):
            raise ValueError("Give a Delay its known shares, complete=, or else the reports=.")
        time = data.frame.time_for("A reporting delay")
        cuts, axis = data.cuts[time], data.frame.axes[time]
        periods = len(cuts) - 1
        age = np.tile(periods - 1 - bin_index(cuts, data.centres[:, time]), data.rows)
        if self.reports is None:
            shares = np.r_[labels.numbers("shares", labels.as_array(self.complete)), 1.0]
            wrong = ~(shares > 0) | (np.diff(shares, prepend=0) < 0)
            labels.refuse("share", shares, wrong, "The shares must rise from above 0 to at most 1.")
            return self.replace(complete=shares[np.minimum(age, len(shares) - 1)], age=age)
        table = columns(self.reports)[1]
        if len(table) not in (2, 3):
            raise ValueError("reports= needs columns of when events happened and were reported.")
        happened, reported = (axis.encode(column) for column in table[:2])
        counts = labels.numbers("reports", labels.as_array(table[2] if table[2:] else 1))
        remedy = "Each row needs both times, and a report cannot come before its event."
        labels.refuse("delay", reported - happened, ~(reported >= happened), remedy)
        known = (happened >= cuts[0] - slack(cuts)) & (reported < cuts[-1] - slack(cuts))
        first, second = (bin_index(cuts, times[known]) for times in (happened, reported))
        if not (second > first).any():
            raise ValueError("No report in the window came after its event's bin: drop the Delay.")
        triangle = np.zeros((periods, (second - first).max() + 1))
        np.add.at(triangle, (first, second - first), np.broadcast_to(counts, known.shape)[known])
        return self.replace(reports=None, age=age, triangle=triangle)

    def unknowns(self) -> Mapping[str, Any]:
        if self.triangle is None:
            return {}
        periods, delays = self.triangle.shape
        return {
            "delay_tilt": Several(2, _TILT_SD),
            "delay_shape": Several(delays - 1, dist.Exponential(1 / _ROUGHNESS)),
            "delay_drift": Several(periods, dist.Exponential(periods**0.5 / _DRIFT)),
            "delay_noise": Several(periods + delays, dist.Exponential(1 / _NOISE)),
        }

    def _logits(self, unknowns: Mapping[str, Array]) -> Array:
        """(periods, delays from 1). Recent periods show these without bias (Lawless 1994)."""
        periods, delays = self.triangle.shape
        log_delay, (level, slope) = np.log(np.arange(1, delays)), unknowns["delay_tilt"]
        shape = jnp.cumsum(unknowns["delay_shape"]) + level + (slope - 1) * log_delay
        day = np.add.outer(np.arange(periods), np.arange(1, delays))
        return shape + jnp.cumsum(unknowns["delay_drift"])[:, None] + unknowns["delay_noise"][day]

    def _arrived(self) -> np.ndarray:
        periods, delays = self.triangle.shape
        return np.add.outer(np.arange(periods), np.arange(1, delays)) < periods

    def seen(self, eta: Array, unknowns: Mapping[str, Array]) -> Array:
        if self.triangle is None:
            return eta + jnp.log(self.complete)
        missed = (jax.nn.softplus(self._logits(unknowns)) * ~self._arrived()).sum(axis=1)
        return eta - missed[::-1][self.age]

    def measurement(self) -> Measurement | None:
        if self.triangle is None:
            return None
        trials = np.cumsum(self.triangle, axis=1)[:, 1:] * self._arrived()
        trials, counts = trials.ravel(), self.triangle[:, 1:].ravel()
        return Measurement(Binomial(trials), counts, 1.0 * (trials > 0))

    def predict(self, unknowns: Mapping[str, Array]) -> Array:
        if self.triangle is None:
            return super().predict(unknowns)
        return self._logits(unknowns).ravel()
