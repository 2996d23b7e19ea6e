"""What one event adds to the rate of those after it.

    productivity(mark) * decay(lag) * spread(offset)

The decay is a mixture of exponentials, and the spread one of Gaussians, on fixed scales that are
evenly spaced in logs. A power law is such a mixture, to half a per cent. Only the mixture's weights
depend on the parameters, so the past is summed up once, and the rate is then a matrix product.
"""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import numpy as np
import numpyro.distributions as dist
from numpyro.distributions.transforms import AffineTransform, SigmoidTransform

from gpcox.backend.arrays import Array, Module, namespace, static
from gpcox.data.counts import Counts
from gpcox.data.events import Events
from gpcox.priors.parameters import Parameters

FORMS = ("power-law", "exponential")
FEWEST = 10  # events, from which the scales are set
_STEP, _FINE_STEP = 1.25, 0.3  # between scales in logs; the second is for one exponential decay
_BLUR = 0.6  # of that step: the sd over which its rate is spread, to be smooth in the parameter
_SLOWEST, _FASTEST = 0.02, (30.0, 1e4)  # rates: over the window's length, and over the mean gap
_PAST_FIXED = 10.0  # the rates reach this far past that of a fixed decay_scale
SIGNED = ("mark_productivity", "mark_spread")  # the other parameters are positive
_SHARES = ("branching", "earlier")
_SHARE_SD, _EARLIER_SD = 2.5, 1.5  # of their logits
_KNOTS = 7  # marks at which the productivity is exact
_TILT = 0.8  # between two, it is interpolated as if its log rose by this much per sd of the marks


@dataclasses.dataclass(frozen=True)
class Triggering:
    """Each event raises the rate of later ones in its group. For `Counts`, of its own later bins.

    A parameter is a number, a NumPyro prior, or left out.

    Args:
        decay: "power-law", as `(lag + decay_scale)^-decay_power`, or "exponential".
        spread: "power-law", as `(r^2 + spread_scale^2)^-(1 + spread_power)`, or "exponential".
        branching: the share of the events that others triggered.
        decay_scale, decay_power, spread_scale, spread_power: of those two shapes.
        mark_productivity, mark_spread: the growth of the log of an event's offspring, and of the
            log of its `spread_scale`, per unit of its mark.
        earlier: for events in time, the share of the triggered ones that come of a shock at the
            window's start which the data lack. `True` fits it. By default there is none, unless
            the automatic model finds that the window opens on a fading burst.
    """

    decay: str = "power-law"
    spread: str = "power-law"
    branching: Any = None
    decay_scale: Any = None
    decay_power: Any = None
    spread_scale: Any = None
    spread_power: Any = None
    mark_productivity: Any = None
    mark_spread: Any = None
    earlier: Any = None

    def resolve(self, data: Events | Counts, parameters: Parameters) -> Response:
        time = data.frame.time_for("Triggering")
        if not {self.decay, self.spread} <= set(FORMS):
            raise ValueError(f"The decay and the spread of a Triggering must be among {FORMS}.")
        events = data if isinstance(data, Events) else None
        count = len(events) if events is not None else np.nansum(data.counts)  # type: ignore[union-attr]
        ndim = 1 if events is None else len(data.frame.axes)
        if (
            count < FEWEST
            or ndim not in (1, 3)
            or time != len(data.frame.axes) - 1
            or getattr(data, "trials", 1) > 1
        ):
            raise ValueError(
                f"Triggering needs {FEWEST} events or more, in one trial, with time alone or after "
                f"two axes of space. The data are {data!r}."
            )
        span, power = float(np.ptp(data.window.bounds[time])), self.decay == FORMS[0]
        if events is None:
            gap = float(np.median(np.diff(data.cuts[time])))  # type: ignore[union-attr]
            usual, fastest = dist.LogNormal(math.log(gap), 1.0), 5 / gap
        else:
            gap, lags = span / count * len(data.groups or [0]), np.diff(np.sort(events.x[:, time]))
            usual = dist.LogNormal(math.log(gap * (0.1 if power else 0.5)), 2.0)
            fastest = np.clip(3 * gap / (np.quantile(lags, 0.01) + 1e-300), *_FASTEST) / gap
        if not isinstance(self.decay_scale, dist.Distribution | None):
            fixed = data.frame.axes[time].length(self.decay_scale)
            fastest = max(fastest, _PAST_FIXED / fixed) if fixed > 0 else fastest
        priors = {"branching": _share(_SHARE_SD), "decay_scale": usual}
        priors |= {"decay_power": dist.LogNormal(math.log(1.3), 0.3)} if power else {}
        log_rates = np.arange(
            math.log(_SLOWEST / span), math.log(fastest), _STEP if power else _FINE_STEP
        )
        log_variances, knots, mean, sd = np.zeros(1), np.zeros(1), 0.0, 1.0
        if events is not None and ndim == 3:
            from scipy.spatial import KDTree

            width, xy = np.diff(events.window.bounds[:2]).max(), events.x[:, :2]
            near = KDTree(xy).query(xy[:: 1 + len(xy) // 5000], [2])[0].clip(2e-4 * width)
            log_variances = np.arange(
                2 * math.log(np.quantile(near, 0.1) / 2), 2 * math.log(width), _STEP
            )
            priors["spread_scale"] = dist.LogNormal(math.log(np.median(near)), 1.5)
            priors |= (
                {"spread_power": dist.LogNormal(math.log(0.7), 0.7)}
                if self.spread == FORMS[0]
                else {}
            )
        if events is not None and events.marks is not None and events.marks.std() > 0:
            every = np.r_[events.marks, events.unwatched[2] if events.unwatched else []]
            mean, sd = float(events.marks.mean()), float(events.marks.std())
            knots = np.linspace(every.min(), every.max(), _KNOTS)
            priors["mark_productivity"] = dist.Normal(0.0, 1 / sd)
            priors |= {"mark_spread": dist.Normal(0.0, 0.5 / sd)} if ndim == 3 else {}
        given = {f.name: getattr(self, f.name) for f in dataclasses.fields(self)[2:]}
        if self.earlier is not None and events is not None and ndim == 1:
            priors["earlier"] = _share(_EARLIER_SD)
        given["earlier"] = None if self.earlier is True and "earlier" in priors else self.earlier
        if unused := [
            key for key, value in given.items() if value is not None and key not in priors
        ]:
            raise ValueError(
                f"{unused[0]} has no part in this Triggering on these data. Leave it out."
            )
        values: dict[str, Any] = dict.fromkeys(given, 1.0)
        for key, prior in priors.items():
            value, low = (
                prior if given[key] is None else given[key],
                -math.inf if key in SIGNED else 0.0,
            )
            if not isinstance(value, dist.Distribution):
                value = (
                    data.frame.axes[time].length(value) if key == "decay_scale" else float(value)
                )
                if not low < value < (1 if key in _SHARES else math.inf):
                    raise ValueError(f"{key}={value!r} must be positive, and a share under 1.")
            values[key] = parameters.add(key, value, low, 1.0 if key in _SHARES else math.inf)
        forms = (power, self.spread == FORMS[0])
        scales = log_rates, log_variances, knots, mean, _TILT / sd, None
        return Response(*values.values(), *scales, forms, "earlier" in priors)  # type: ignore[call-arg]


def _share(sd: float) -> Any:
    steps = [SigmoidTransform(), AffineTransform(0.0, 1.0, dist.constraints.unit_interval)]
    return dist.TransformedDistribution(dist.Normal(0.0, sd), steps)


def _normalised(logs: Array) -> Array:
    xp = namespace(logs)
    weights = xp.exp(xp.maximum(logs - logs.max(-1, keepdims=True), -60))
    return weights / weights.sum(-1, keepdims=True)


class Response(Module):
    """Its parameters, with any leading axes and a last of length 1, and the fixed scales."""

    branching: Any
    decay_scale: Any
    decay_power: Any
    spread_scale: Any
    spread_power: Any
    mark_productivity: Any
    mark_spread: Any
    earlier: Any
    log_rates: Array
    log_variances: Array
    knots: Array  # of the marks
    mean_mark: float
    tilt: float
    reach: Any  # (rates, knots * variances): the offspring in the data per event, at unit weights
    power_laws: tuple[bool, bool] = static()
    unseen: bool = static()  # whether there is an unseen shock, which has a last knot of its own

    PARAMETERS = tuple(field.name for field in dataclasses.fields(Triggering)[2:])

    def factors(self) -> tuple[Array, Array]:
        """An event's mean offspring are `decay[rate] * sizes[knot, variance]`."""
        xp = namespace(self)
        share, c, p, d, q, alpha, gamma, earlier = (
            xp.atleast_1d(getattr(self, k)) for k in self.PARAMETERS
        )
        rates, marks = self.log_rates + xp.log(c), (self.knots - self.mean_mark)[:, None]
        blur = -((rates / (_BLUR * _FINE_STEP)) ** 2) / 2
        decay = _normalised((p - 1) * rates - xp.exp(rates) if self.power_laws[0] else blur)
        widths = self.log_variances - 2 * (xp.log(d)[..., None] + gamma[..., None] * marks)
        widths = widths.clip(-60, 60)
        tail = -q[..., None] * widths - xp.exp(-widths) / 2
        spread = _normalised(tail if self.power_laws[1] else 1.5 * widths - xp.exp(widths) / 2)
        sizes = _normalised(alpha * marks[:, 0])[..., None] * spread
        offspring = decay @ self.reach
        flat = sizes.reshape(*sizes.shape[:-2], -1)
        total = (offspring[..., : flat.shape[-1]] * flat).sum(-1, keepdims=True)
        if self.unseen:
            shock = (total / offspring[..., -1:] * earlier / (1 - earlier))[..., None]
            sizes, total = xp.concatenate([sizes + 0 * shock, shock], -2), total / (1 - earlier)
        return decay * share / (total + 1e-300), sizes

    def weights(self) -> Array:
        """Flat, (..., rates * knots * variances)."""
        decay, sizes = self.factors()
        product = decay[..., None, None] * sizes[..., None, :, :]
        return product.reshape(*product.shape[:-3], -1)

    def draws(self, rows: Any) -> Response:
        """Some of a posterior's draws."""
        return self.replace(**{key: getattr(self, key)[rows][..., None] for key in self.PARAMETERS})

    def shares(self, marks: Any, count: int) -> np.ndarray:
        """Each of `count` events' shares (count, knots) in the two knots round its mark."""
        place = np.zeros(count)
        if len(self.knots) > 1:
            step = self.knots[1] - self.knots[0]
            whole, part = np.divmod(
                ((marks - self.knots[0]) / step).clip(0, len(self.knots) - 1), 1
            )
            place = whole + np.expm1(self.tilt * step * part) / np.expm1(self.tilt * step)
        return np.maximum(1 - abs(place[:, None] - np.arange(len(self.knots) + self.unseen)), 0)
