"""A lasting change in the rate, at a known time or at one to be found."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np
import numpyro.distributions as dist

from gpcox.backend.arrays import Array, namespace
from gpcox.backend.maps import Dense, LinearMap, Map
from gpcox.data.windows import slack
from gpcox.observation.support import Support
from gpcox.priors.prior import Prior
from gpcox.terms.base import Block, Context, Placed, Term
from gpcox.terms.bases import Scalars
from gpcox.terms.slope import WIDE

MARGIN = 0.05  # of the window at each end, where a step could not be told from an outlier


@dataclasses.dataclass(frozen=True, eq=False)
class Step(Term):
    """The log rate changes by `coefficient` at `time`, and stays so.

    `time` is a date or a number, or a (start, end) pair within which it is unknown. If it is left
    out, it may lie anywhere but in the first and last twentieth of the window.
    """

    time: Any = None
    coefficient: Any = None
    only: Any = dataclasses.field(default=None, kw_only=True)

    @property
    def unknown(self) -> bool:
        return self.time is None or isinstance(self.time, tuple | list)

    def blocks(self, name: str, context: Context) -> list[Block]:
        only = context.limit(self.only)
        data = context.data(only)
        index = data.frame.time_for("A step")
        axis, (start, end) = data.frame.axes[index], data.window.bounds[index]
        if self.time is None:
            times = np.interp([MARGIN, 1 - MARGIN], (0, 1), (start, end))
        else:
            times = axis.encode(
                list(self.time) if isinstance(self.time, tuple | list) else [self.time]
            )
        inside = start <= times[0] < times[-1] <= end if times[1:].size else start < times[0] < end
        if (
            len(times) > 2
            or (np.diff(times) <= 0).any()
            or not (inside or self.coefficient is not None)
        ):
            raise ValueError(
                f"The step {name!r} at {self.time!r} must lie inside the window, from "
                f"{axis.show(start)} to {axis.show(end)}, with data on both sides."
            )
        size = dist.Normal(0.0, WIDE) if self.coefficient is None else self.coefficient
        time = dist.Uniform(*times.tolist()) if len(times) == 2 else float(times[0])
        priors = {
            key: Prior.of(key, prior) for key, prior in ((name, size), (f"{name}_time", time))
        }
        known = None if len(times) == 2 else time
        basis = Scalars.of(priors).replace(placed=known is None)
        return [Change(name=name, basis=basis, only=only, time=known)]


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Change(Block):
    """Two numbers: the size of a step, and its time."""

    time: float | None  # None if it is fitted

    def place(self, support: Support) -> Placed:
        index, bins = support.canvas.frame.time_for("A step"), support.bins
        if bins is not None and self.time is not None:
            cuts = bins.cuts[index]
            if not cuts[0] < self.time < cuts[-1] or abs(cuts - self.time).min() <= slack(cuts):
                after = bins.centres[:, index] > self.time
                return Placed(Dense(np.stack([after, 0 * after])[:, None] * 1.0), True)
        x, low, high = (places[:, index] for places in support.boxes)
        if bins is None:  # a point lies on one side
            low, high = x, x + max(slack(x), 1e-100)
        return Placed(Switch(high, high - low), False)


class Switch(Map):
    """The log of a step's mean factor over cells that end at `ends`."""

    ends: Array
    widths: Array

    def linearise(self, x: Array) -> tuple[Array, LinearMap]:
        xp = namespace(x, self)
        rise, time = xp.expm1(x[..., :1]), x[..., 1:]
        place = (self.ends - time) / self.widths
        share = xp.clip(place, 0, 1)
        factor = 1 + share * rise
        by_time = xp.where((place > 0) & (place <= 1), -rise / self.widths, 0)
        columns = xp.stack([share * (1 + rise), by_time], -2) / factor[..., None, :]
        return xp.log(factor)[..., None, :], Dense(columns[..., None, :])
