"""Days that differ from the rest: given dates, or dates that come round each year."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np
import numpyro.distributions as dist

from gpcox.backend.maps import Dense
from gpcox.data.axes import Axis, instants, is_dates
from gpcox.kernels import Constant
from gpcox.observation.support import Support
from gpcox.priors.prior import Prior
from gpcox.terms.base import Block, Context, Placed, Term
from gpcox.terms.bases import Basis, Independent, Scalars

_SIZE = 1.0  # the prior sd of a day's effect on the log rate
_DAY = np.timedelta64(1, "D")


@dataclasses.dataclass(frozen=True, eq=False)
class Holidays(Term):
    """On the `dates`, the log rate is higher by `coefficient`. Include those to be forecast.

    If `yearly`, each date comes round every year, and has an effect of its own.
    """

    dates: Any
    coefficient: Any = None
    yearly: bool = False
    only: Any = dataclasses.field(default=None, kw_only=True)

    def blocks(self, name: str, context: Context) -> list[Block]:
        frame = context.data(None).frame
        axis = frame.axes[frame.time_for("A holiday")]
        dates = [self.dates] if isinstance(self.dates, str) else list(self.dates)
        if not (axis.dated and dates and is_dates(dates)):
            raise ValueError(
                f"The holidays {self.dates!r:.60} must be dates, as in ['2024-12-25'], and the "
                "data must have dates too."
            )
        days = axis.decode(axis.encode(dates), clock=True).astype("M8[D]")
        if np.isnat(instants(dates, axis.zone)[0]).any():
            raise ValueError(f"The holidays {name!r} hold a missing date. Leave it out.")
        texts = sorted({str(day)[5 * self.yearly :] for day in days})
        if self.yearly and self.coefficient is not None:
            raise ValueError(f"With yearly=True, each date of {name!r} has its own coefficient.")
        prior = dist.Normal(0.0, _SIZE) if self.coefficient is None else self.coefficient
        basis: Basis = (
            Independent(1, len(texts)) if self.yearly else Scalars.of({name: Prior.of(name, prior)})
        )
        kernel, only = Constant(_SIZE) if self.yearly else None, context.limit(self.only)
        return [Days(name=name, basis=basis, kernel=kernel, only=only, dates=tuple(texts))]


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Days(Block):
    """A coefficient times the share of a cell that falls on its dates."""

    dates: tuple[str, ...]  # as "2024-12-25", or for each year "12-25"

    def place(self, support: Support) -> Placed:
        index = support.canvas.frame.time_for("A holiday")
        axis, (x, low, high) = (
            support.canvas.frame.axes[index],
            (places[:, index] for places in support.boxes),
        )
        if support.bins is None:  # a point lies on one day
            low, high = x, x + axis.length("1 second")
        if isinstance(self.basis, Scalars):
            sets = [np.array(self.dates, "M8[D]")]
        else:
            first, last = axis.decode([low.min(), high.max()], clock=True).astype("M8[Y]")
            # With leap years on both sides, so that the 29th of February has a day.
            every = np.arange(first - 8, last + 9, dtype="M8[D]")
            texts = np.datetime_as_string(every)
            sets = [every[np.char.endswith(texts, date)] for date in self.dates]
        shares = [
            np.diff(_elapsed(axis, days, [low, high]), axis=0) / (high - low) for days in sets
        ]
        return Placed(Dense(np.round(shares, 4)), False)


def _elapsed(axis: Axis, days: np.ndarray, x: Any) -> np.ndarray:
    """The time that has been spent on the `days`, up to each `x`."""
    starts, ends = axis.from_clock(days), axis.from_clock(days + _DAY)
    total = np.cumsum(ends - starts)
    return np.interp(x, np.c_[starts, ends].ravel(), np.c_[total - (ends - starts), total].ravel())
