"""The questions that a fit answers, in the data's own units and dates."""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Any, Self

import numpy as np

from gpcox.data.counts import Counts
from gpcox.data.events import Events
from gpcox.data.future import future_bins
from gpcox.data.windows import Window, mesh
from gpcox.posterior import effects, future, sequences, totals, trend
from gpcox.posterior.estimate import Estimate, located
from gpcox.posterior.fit import Covariates, Fit
from gpcox.posterior.future import Forecast
from gpcox.triggering import added


class Answers(Fit):
    """Their shared arguments are described with `Posterior`."""

    def rate_at(
        self, x: np.ndarray, group: Any = None, covariates: Covariates = None
    ) -> np.ndarray:
        """`rate` at (n, d) model coordinates."""
        log_rates, shares = self.log_rates(x, covariates), self.shares
        more = (lambda _: 0) if self.cascade is None else added.at_points(self.cascade, x)
        return self.collect(
            lambda c: self.pick(np.exp(log_rates(c)) + more(c), group, shares), len(x)
        )

    def rate(self, points: Any, group: Any = None, covariates: Covariates = None) -> np.ndarray:
        """Draws (draws, n) of the rate at any points, inside the window or not."""
        return self.rate_at(self.data.frame.encode(points), group, covariates)

    def lattice(self, most: int = 20_000_000) -> list[np.ndarray]:
        """Per axis, the cell centres in the window, thinned to `most` values over all draws."""
        share = most / self.draws / math.prod(self.grid.shape) / self.data.rows
        axes = []
        for axis, (low, high) in enumerate(self.data.window.bounds):
            centres = self.grid.centres(axis)
            centres = centres[(centres >= low) & (centres <= high)]
            axes.append(centres[:: math.ceil(share ** (-1 / len(self.grid.shape)))])
        return axes

    def _points(self, points: Any) -> np.ndarray:
        if points is not None:
            return self.data.frame.encode(points)
        x = mesh(self.lattice())
        return x if self.data.window.polygon is None else x[self.data.window.contains(x)]

    def curve(
        self, points: Any = None, group: Any = None, covariates: Covariates = None
    ) -> Estimate:
        """The rate at `points`, by default all over the window."""
        x = self._points(points)
        return Estimate(
            self.rate_at(x, group, covariates), "rate", self.unit, located(self.data.frame, x)
        )

    def component(self, name: str, points: Any = None, group: Any = None) -> Estimate:
        """One of `components`, as its part of the log rate."""
        x = self._points(points)
        return Estimate(
            self.component_at(name, x, group), name, "log rate", located(self.data.frame, x)
        )

    def component_at(self, name: str, x: np.ndarray, group: Any = None) -> np.ndarray:
        effects.named(self, name)
        values = self.collect(self.log_rates(x, only=name), len(x))
        if group is None and (values != values[:, :1]).any():
            raise ValueError(f"{name!r} differs by group. Choose one of {self.data.groups}.")
        return self.pick(values[:, :1] if group is None else values, group)

    def effect(self, name: str, at: Any = None, reference: Any = None) -> Estimate:
        """A term's effect, as a ratio of rates.

        For a step, after over before. For a slope, per unit of its covariate, or for a change of
        `at`. For a factor or a smooth, `at` some levels or values (by default all), over their
        average or over a `reference`. For a term that varies with place, `at` some points.
        """
        return effects.effect(self, name, at, reference, self._points(None))

    def when(self, name: str) -> Estimate:
        """The time of a step."""
        return effects.when(self, name)

    def relative_risk(self, group: Any, reference: Any, points: Any = None) -> Estimate:
        """The rate of one `group` over that of the `reference` group."""
        ratio = self.curve(points, group) / self.curve(points, reference)
        return dataclasses.replace(ratio, name=f"rate of {group} over {reference}", unit="times")

    @functools.cached_property
    def lasting(self) -> Self:
        """The fit without its seasons, holidays, short-lived variation and passing covariates.

        It keeps the average level, and gives every answer and figure for the trend.
        """
        return trend.lasting(self.background)

    def trend(self, points: Any = None, group: Any = None) -> Estimate:
        """The `lasting` rate at `points`, by default all over the window."""
        return dataclasses.replace(self.lasting.curve(points, group), name="trend")

    def growth_rate(self, at: Any = None, over: Any = None, group: Any = None) -> Estimate:
        """The change in the log of the trend per unit of time, by default at the window's end.

        It is measured `over` a span, by default a twentieth of the window, and over all space.
        """
        pick = functools.partial(self.pick, group=group, weights=self.shares[:, 0])
        growth = trend.growth_rates(self.lasting, at, over, pick)
        unit = self.data.frame.axes[self.data.frame.time_for("A growth rate")].unit
        return Estimate(growth, "growth rate", f"per {unit or 'unit'}")

    def doubling_time(self, at: Any = None, over: Any = None, group: Any = None) -> Estimate:
        """At the `growth_rate`, and negative for halving. A draw of the other sign is infinite.

        So if the direction is unclear, the interval ends at infinity. `at` and `over` are as for
        `growth_rate`.
        """
        growth = self.growth_rate(at, over, group)
        sign = np.copysign(1, growth.median)
        times = np.where(sign * growth.draws > 0, np.log(2) / growth.draws, sign * np.inf)
        return Estimate(times, "doubling time", f"{growth.unit[4:]}s")

    def season_peak(self, name: str | None = None) -> Estimate:
        """When a season, by default the longest, is highest in the window's last period."""
        return trend.season_peak(self, name)

    def slope(self, points: Any = None, group: Any = None, over: Any = None) -> Estimate:
        """The trend's change per unit of time, over a span of `over` (by default 1% of the window).

        `slope().probability(above=0)` is the probability that the trend is rising.
        """
        axis, x = self.data.frame.time_for("A slope"), self._points(points)
        (low, high), time = self.data.window.bounds[axis], self.data.frame.axes[axis]
        span = (
            max(0.01 * (high - low), 2 * self.grid.spacing[axis])
            if over is None
            else time.length(over)
        )
        if not span > 0:
            raise ValueError(f"over={over!r} must be a positive length.")
        before, after, inside = x.copy(), x.copy(), (x[:, axis] >= low) & (x[:, axis] <= high)
        for ends, shift in ((before, -span / 2), (after, span / 2)):
            ends[:, axis] += shift
            ends[inside, axis] = np.clip(ends[inside, axis], low, high)
        change = self.lasting.rate_at(after, group) - self.lasting.rate_at(before, group)
        change /= (after - before)[:, axis]
        unit = f"{self.unit} per {time.unit or 'unit'}"
        return Estimate(change, "slope", unit, located(self.data.frame, x))

    def exceedance(self, level: float, points: Any = None, group: Any = None) -> Any:
        """A table of the probability that the rate is above `level`, by place."""
        import pandas as pd

        curve = self.curve(points, group)
        return pd.DataFrame(curve.coords | {"probability": curve.probability(level)})

    def region(self, window: Any) -> Window:
        return totals.region(self, window)

    def total(
        self,
        window: Any = None,
        group: Any = None,
        covariates: Covariates = None,
        exposure: Any = None,
    ) -> Estimate:
        """The expected number of events in a window, by default over all that was observed.

        `exposure` stands in for the data's: a value per bin, or a number, raster or function by
        which to multiply the rate.
        """
        draws = totals.totals(self, window, covariates, exposure, group)
        return Estimate(self.pick(draws, group), "expected total", "events")

    def mean_rate(
        self, window: Any = None, group: Any = None, covariates: Covariates = None
    ) -> Estimate:
        """The average rate in a window."""
        rates = totals.mean_rates(self, window, covariates)
        return Estimate(self.pick(rates, group, self.shares[:, 0]), "mean rate", self.unit)

    def ratio(self, first: Any, second: Any, group: Any = None) -> Estimate:
        """The mean rate in the `first` window over that in the `second`."""
        above, below = (self.mean_rate(window, group).draws for window in (first, second))
        return Estimate(above / below, "rate ratio")

    def peak(self, window: Any = None, group: Any = None) -> Estimate:
        """The time at which the trend, averaged over space, is highest."""
        axis, region = self.data.frame.time_for("The time of the peak"), self.region(window)
        grid, centres = self.grid.covering(region.bounds)
        cuts = [e if i == axis else e[[0, -1]] for i, e in enumerate(grid.edges)]
        bins = Counts.blank(self.data, cuts, region).replace(density=None)
        rates, inside, shares = self.lasting.rates(bins), bins.volume.ravel() > 0, self.shares

        def highest(chunk: slice) -> np.ndarray:
            values = rates(chunk).reshape(-1, bins.rows, len(inside)) * inside
            return centres[axis][self.pick(values, group, shares).argmax(axis=1)]

        times = np.clip(self.collect(highest, bins.counts.size), *region.bounds[axis])
        return Estimate(times, "peak", axis=self.data.frame.axes[axis])

    def forecast(
        self,
        horizon: Any,
        *,
        step: Any = None,
        exposure: Any = None,
        covariates: Covariates = None,
        seed: int = 0,
    ) -> Forecast:
        """Counts from the end of the data to `horizon`, a length or a date, in bins of `step`.

        By default the bins continue the data's, and the last bin's exposure holds.
        """
        bins = future_bins(self.data, horizon, step)
        bins = bins if exposure is None else bins.exposed(exposure)
        return future.forecast(self, bins, covariates, seed)

    def score(self, events: Events) -> float:
        """The mean log likelihood of later `events`, in the rate's unit, each given all before it.

        That is the sum of the log rate at the events, less its integral over their window, over
        their number. The rate is the posterior mean, which those events do not update.
        """
        return sequences.score(self, events)

    def background_probability(self) -> np.ndarray:
        """For each of `events.points`, the probability that no other event triggered it."""
        return sequences.background_probability(self)

    def nowcast(self, seed: int = 0) -> Forecast:
        """What the data's counts will come to, once the reports that a `Delay` holds up are in."""
        return future.nowcast(self, seed)

    def simulate_events(
        self, window: Any = None, draw: int = 0, seed: int = 0, covariates: Covariates = None
    ) -> Events:
        """Events from one draw of the rate, in the data's window or another, such as the future."""
        if not 0 <= draw < self.draws:
            raise ValueError(f"draw={draw} is out of range. The fit has {self.draws} draws.")
        region = self.data.window if window is None else self.region(window)
        return future.events(self, region, draw, seed, covariates)
