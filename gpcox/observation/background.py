"""Events that come from elsewhere, and are counted along with the source's."""

import math
from collections.abc import Mapping
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from gpcox.backend.arrays import Array, static
from gpcox.data import labels
from gpcox.data.counts import Counts
from gpcox.observation.likelihoods import Measurement, Poisson
from gpcox.observation.observers import Observer, Several

_LEVEL_SD = 2.0  # as for the intercept
_CHANGE = 0.5  # the typical sd of a measured background's log rate from bin to bin


class Background(Observer):
    """A background of known `rate`, in the unit of the source's, or one that was measured.

    `counts` are those of a region that holds only background, bin by bin. `ratio` is the background
    that the data hold over that which those counts hold: a ratio of areas, say. A measured
    background has a level, `background`, and varies about it from bin to bin. gpcox sets `effort`
    from the data.
    """

    rate: Any = None
    counts: Any = None
    ratio: Any = 1.0
    effort: Any = None  # the data's, once prepared
    level: float = static(default=0.0)  # the log of the measured mean rate

    def prepare(self, data: Counts) -> Self:
        if (self.rate is None) == (self.counts is None):
            raise ValueError("Give a Background its known rate=, or else its measured counts=.")
        needed, effort = data.informative, data.effort
        if self.counts is None:
            rate = data.per_bin("background rate", self.rate)
            labels.refuse("background rate", rate, needed & ~(rate >= 0), "It must be 0 or more.")
            return self.replace(rate=np.nan_to_num(rate), effort=effort)
        counts, ratio = data.per_bin("background", self.counts), data.per_bin("ratio", self.ratio)
        wrong = (counts < 0) | (counts % 1 > 0)
        labels.refuse("background count", counts, wrong, "Give whole numbers from 0 up.")
        labels.refuse("ratio", ratio, needed & ~(ratio > 0), "It must be positive.")
        usable = (ratio > 0) & (effort > 0)
        counts, ratio = np.where(usable, counts, np.nan), np.where(usable, ratio, 1)
        if not (seen := ~np.isnan(counts)).any():
            raise ValueError("Every count of the background is missing. Give its rate= instead.")
        level = math.log((counts[seen].sum() + 0.5) / (effort / ratio)[seen].sum())
        return self.replace(counts=counts, ratio=ratio, effort=effort, level=level)

    def unknowns(self) -> Mapping[str, Any]:
        if self.counts is None:
            return {}
        return {
            "background": dist.LogNormal(self.level, _LEVEL_SD),
            "background_change": Several(self.counts.size, dist.Exponential(1 / _CHANGE)),
        }

    def _log_expected(self, unknowns: Mapping[str, Array]) -> Array:
        if self.counts is None:
            return jnp.log(self.rate * self.effort + 1e-30).ravel()
        log_rate = jnp.log(unknowns["background"]) + unknowns["background_change"]
        return log_rate + jnp.log(self.effort + 1e-30).ravel()

    def seen(self, eta: Array, unknowns: Mapping[str, Array]) -> Array:
        return jnp.logaddexp(eta, self._log_expected(unknowns))

    def measurement(self) -> Measurement | None:
        if self.counts is None:
            return None
        counts = self.counts.ravel()
        return Measurement(Poisson(), np.nan_to_num(counts), 1.0 * ~np.isnan(counts))

    def predict(self, unknowns: Mapping[str, Array]) -> Array:
        if self.counts is None:
            return super().predict(unknowns)
        return self._log_expected(unknowns) - jnp.log(self.ratio).ravel()
