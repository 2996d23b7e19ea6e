"""Distance sampling: the further from the line, the smaller the chance of a sighting."""

import math
from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from gpcox.backend.arrays import Array, static
from gpcox.data.counts import Counts
from gpcox.observation.likelihoods import Binomial, Measurement
from gpcox.observation.observers import Observer

_BANDS = 100  # of distance: so many that grouping the sightings loses nothing
_FORMS = ("half-normal", "hazard-rate", "exponential")


class Detection(Observer):
    """The chance `g(d)` of seeing what lies at a distance `d`, for `Counts.on_transects`.

    With `r = d / scale`, it is `exp(-r^2 / 2)` if "half-normal", `1 - exp(-r^-shape)` if
    "hazard-rate", and `exp(-r)` if "exponential". Parameters are numbers, priors, or left out.
    `form` is one of those three names. gpcox sets `width` and `sightings` from the data.
    """

    form: str = static(default="half-normal")
    scale: Any = None
    shape: Any = None
    width: Any = None  # once prepared, with the sightings in each band
    sightings: Any = None

    def prepare(self, data: Counts) -> Self:
        if self.form not in _FORMS:
            raise ValueError(f"Detection({self.form!r}) is unknown. Choose from {_FORMS}.")
        if data.distances is None or data.width is None:
            raise ValueError("A Detection needs distances. Make the data by Counts.on_transects.")
        sightings = np.histogram(data.distances, _BANDS, (0, data.width))[0]
        return self.replace(width=data.width, sightings=sightings.astype(float))

    def unknowns(self) -> Mapping[str, Any]:
        automatic = {"scale": dist.LogNormal(math.log(self.width / 2), 1.0)}
        if self.form == "hazard-rate":
            automatic["shape"] = dist.LogNormal(math.log(2.5), 0.5)
        given = {"scale": self.scale, "shape": self.shape}
        return {f"detection_{k}": v if given[k] is None else given[k] for k, v in automatic.items()}

    def _log_chances(self, unknowns: Mapping[str, Array]) -> Array:
        r = (jnp.arange(_BANDS) + 0.5) / _BANDS * self.width / unknowns["detection_scale"]
        if self.form == "hazard-rate":
            power = jnp.clip(-unknowns["detection_shape"] * jnp.log(r), -60, 4)
            return jnp.log(-jnp.expm1(-jnp.exp(power)))
        return -(r**2) / 2 if self.form == "half-normal" else -r

    def seen(self, eta: Array, unknowns: Mapping[str, Array]) -> Array:
        return eta + jax.nn.logsumexp(self._log_chances(unknowns)) - math.log(_BANDS)

    def measurement(self) -> Measurement:
        """A multinomial is a chain of binomials: each band's share of the sightings up to it."""
        trials = np.cumsum(self.sightings)[1:]
        return Measurement(Binomial(trials), self.sightings[1:], 1.0 * (trials > 0))

    def predict(self, unknowns: Mapping[str, Array]) -> Array:
        chances = self._log_chances(unknowns)
        chances -= chances[0]  # the largest, so the sums can neither overflow nor vanish
        return chances[1:] - jnp.log(np.tri(_BANDS - 1, _BANDS) @ jnp.exp(chances))
