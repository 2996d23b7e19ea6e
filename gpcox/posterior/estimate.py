"""An answer with its uncertainty."""

from __future__ import annotations

import dataclasses
import operator
from typing import Any

import numpy as np

from gpcox.data.axes import Axis, Frame, is_dates

# The columns that tables add. An axis of the same name gets "_axis" after its own.
RESULTS = frozenset(
    [
        "group",
        "region",
        "start",
        "end",
        "observed",
        "expected",
        "rate",
        "rate_low",
        "rate_high",
        "mean",
        "sd",
        "median",
        "low",
        "high",
        "probability",
        "fold",
        "log_score",
        "origin",
        "alarm",
        "naive",
        "naive_low",
        "naive_high",
        "draw",
        "point",
    ]
)


def apart(name: str) -> str:
    return f"{name}_axis" if name in RESULTS else name


def located(frame: Frame, x: np.ndarray) -> dict[str, Any]:
    """Model coordinates (n, d) as columns of a table of results."""
    return {apart(name): column for name, column in frame.decode(x).items()}


def quantiles(draws: np.ndarray, levels: Any) -> np.ndarray:
    """Quantiles over the first axis, a block of columns at a time to spare memory."""
    flat = draws.reshape(len(draws), -1)
    place = np.asarray(levels) * (len(flat) - 1)
    below, above = np.floor(place).astype(int), np.ceil(place).astype(int)
    result, step = np.empty((len(place), flat.shape[1])), max(1, 1_000_000 // len(flat))
    for first in range(0, flat.shape[1], step):
        ranked = np.sort(np.ascontiguousarray(flat[:, first : first + step].T))
        low, high = ranked[:, below], ranked[:, above]
        with np.errstate(invalid="ignore"):
            between = low + (place - below) * (high - low)
        result[:, first : first + step] = np.where(np.isinf(low) | (place == below), low, between).T
    return result.reshape(len(place), *draws.shape[1:])


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Estimate:
    """Draws of one number (draws,) or of many (draws, ...), with the place of each in `coords`.

    It has a `name` and a `unit`, and if it is a time, the `axis` that turns it into dates. `mean`,
    `sd` and `median` sum it up, and arithmetic works draw by draw. `level` is the probability of an
    interval.
    """

    draws: np.ndarray
    name: str
    unit: str = ""
    coords: dict[str, Any] = dataclasses.field(default_factory=dict)  # flat columns
    axis: Axis = Axis("")  # if the draws are places on an axis, summaries come as its dates

    __array_ufunc__ = None  # so that a NumPy number times an estimate is an estimate

    def _combined(self, other: Any, sign: str, swapped: bool = False) -> Estimate:
        """Draw by draw, so that what two answers of one fit share cancels."""
        other = other if isinstance(other, Estimate) else _constant(other, self)
        if len(other.draws) != len(self.draws):
            raise ValueError(
                f"Estimates of {len(self.draws)} and {len(other.draws)} draws cannot be combined. "
                "Take both from one fit, or ask both fits for the same number of draws."
            )
        wide = other if other.draws.ndim > self.draws.ndim else self
        first, second = (other, self) if swapped else (self, other)
        a, b = (
            e.draws.reshape(*e.draws.shape, *[1] * (wide.draws.ndim - e.draws.ndim))
            for e in (first, second)
        )
        unit = first.unit or second.unit
        if sign == "**" or (sign in "*/" and second.unit and (first.unit or sign == "/")):
            unit = ""
        if sign == "-" and first.axis.dated and second.axis.dated:
            unit = f"{first.axis.unit}s"
        name = f"{first.name} {sign} {second.name}"
        return Estimate(_OPERATORS[sign](a, b), name, unit, wide.coords)

    def __add__(self, other: Any) -> Estimate:
        return self._combined(other, "+")

    def __sub__(self, other: Any) -> Estimate:
        return self._combined(other, "-")

    def __mul__(self, other: Any) -> Estimate:
        return self._combined(other, "*")

    def __truediv__(self, other: Any) -> Estimate:
        return self._combined(other, "/")

    def __pow__(self, other: Any) -> Estimate:
        return self._combined(other, "**")

    def __rsub__(self, other: Any) -> Estimate:
        return self._combined(other, "-", swapped=True)

    def __rtruediv__(self, other: Any) -> Estimate:
        return self._combined(other, "/", swapped=True)

    def __neg__(self) -> Estimate:
        return dataclasses.replace(self, draws=-self.draws, name=f"-{self.name}", axis=Axis(""))

    __radd__, __rmul__ = __add__, __mul__

    def _shown(self, values: Any) -> Any:
        return self.axis.decode([values])[0] if self.axis.dated else values

    @property
    def mean(self) -> Any:
        return self._shown(self.draws.mean(axis=0))

    @property
    def median(self) -> Any:
        return self._shown(quantiles(self.draws, [0.5])[0])

    @property
    def sd(self) -> Any:
        return self.draws.std(axis=0)

    def interval(self, level: float = 0.95, simultaneous: bool = False) -> tuple[Any, Any]:
        """The central credible interval. A `simultaneous` band holds whole curves at that level."""
        if not 0 < level < 1:
            raise ValueError(f"level={level!r} must lie between 0 and 1, as in 0.95.")
        low, middle, high = quantiles(self.draws, [(1 - level) / 2, 0.5, (1 + level) / 2])
        if simultaneous and self.draws.ndim > 1:
            # Stretch the pointwise band, in logs for a positive quantity, until enough curves fit.
            forth, back = (np.log, np.exp) if (self.draws > 0).all() else (np.asarray, np.asarray)
            middle = forth(middle)
            down, up = middle - forth(low) + 1e-300, forth(high) - middle + 1e-300
            offsets = (forth(draw) - middle for draw in self.draws)
            stretch = np.quantile([np.maximum(d / up, -d / down).max() for d in offsets], level)
            low, high = back(middle - stretch * down), back(middle + stretch * up)
        return self._shown(low), self._shown(high)

    def percent(self) -> Estimate:
        """A ratio as a change in per cent."""
        unit = "%" + self.unit.removeprefix("times").removeprefix(" the rate")
        return dataclasses.replace(self, draws=100 * (self.draws - 1), unit=unit)

    def probability(self, above: Any) -> Any:
        """The probability that it is `above` a value."""
        return (self.draws > (self.axis.encode([above]) if self.axis.dated else above)).mean(axis=0)

    def to_frame(self, level: float = 0.95) -> Any:
        """A pandas table with a row for each number."""
        import pandas as pd

        low, high = self.interval(level)
        table = {"mean": self.mean, "sd": self.sd, "median": self.median, "low": low, "high": high}
        return pd.DataFrame(self.coords | {key: np.ravel(value) for key, value in table.items()})

    def to_xarray(self) -> Any:
        """The draws as a labelled array."""
        import xarray as xr

        flat = self.draws.reshape(len(self.draws), -1) if self.draws.ndim > 1 else self.draws
        along = next(iter(self.coords)) if len(self.coords) == 1 else "point"
        coords = {key: (along, value) for key, value in self.coords.items()}
        return xr.DataArray(
            flat, coords, ("draw", along)[: flat.ndim], self.name, {"units": self.unit}
        )

    def __repr__(self) -> str:
        if self.draws.ndim > 1:
            return f"{self.name} ({self.unit}), with 95% intervals\n{self.to_frame()!r}"
        ends = quantiles(self.draws, [0.025, 0.5, 0.975])
        # Enough digits to tell the interval's ends apart.
        digits = next((n for n in range(3, 9) if len({f"{x:.{n}g}" for x in ends}) == 3), 3)
        low, middle, high = (
            self.axis.show(x) if self.axis.dated else significant(x, digits) for x in ends
        )
        if self.axis.dated and self.axis.unit == "year":
            low, middle, high = (date[:10] for date in (low, middle, high))
        return (
            f"{self.name}: {middle} {self.unit}".rstrip().replace(" %", "%")
            + f" (95% interval {low} to {high})"
        )

    def _repr_html_(self) -> str | None:
        return self.to_frame()._repr_html_() if self.draws.ndim > 1 else None


_OPERATORS = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "**": operator.pow,
}


def _constant(value: Any, like: Estimate) -> Estimate:
    dated = like.axis.dated and is_dates([value])
    number = like.axis.encode([value])[0] if dated else np.asarray(value, float)
    draws = np.broadcast_to(number, (len(like.draws), *number.shape))
    return Estimate(draws, str(value), axis=like.axis if dated else Axis(""))


def significant(value: float, digits: int = 3) -> str:
    """So many digits, or every whole one."""
    return f"{value:,.0f}" if 10 ** (digits - 1) <= abs(value) < 1e12 else f"{value:.{digits}g}"
