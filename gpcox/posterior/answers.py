"""The questions that a fit answers, in the data's own units and dates."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import numpy as np

from gpcox.observations.counts import Counts, future_bins
from gpcox.observations.events import Events
from gpcox.observations.windows import Window, mesh, midpoints
from gpcox.posterior.estimate import Estimate
from gpcox.posterior.fit import Covariates, Fit
from gpcox.posterior.tables import places


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Forecast:
    """Future `bins`, with their `expected` counts and the `counts` that may be seen."""

    bins: Counts
    expected: Estimate
    counts: Estimate

    def to_frame(self, level: float = 0.95) -> Any:
        """A row per bin: the median expected count, and an interval for the count itself."""
        table = self.counts.to_frame(level).drop(columns=["mean", "sd"])
        table.insert(len(self.counts.coords), "expected", self.expected.median.ravel())
        return table

    def __repr__(self) -> str:
        return f"forecast counts, with 95% intervals\n{self.to_frame()!r}"


class Answers(Fit):
    """A `window` is written as for `Events`, and None in it stands for the data's own limit.

    Without a `group`, an answer is for all groups together. `covariates` gives their values
    outside the data's window.
    """

    def pick(self, values: np.ndarray, group: Any, weights: Any = 1.0) -> np.ndarray:
        """From (draws, groups, ...), one group or the weighted sum of all."""
        groups = self.data.groups or ()
        if group is None:
            return values[:, 0] if values.shape[1] == 1 else (values * weights).sum(axis=1)
        if group not in groups:
            raise ValueError(f"There is no group {group!r}. The groups are {list(groups)}.")
        return values[:, groups.index(group)]

    def _shares(self) -> Any:
        """Rates add over groups, but rates per head average."""
        effort = self.data.effort.reshape(self.field.shape[0], -1).sum(axis=1, keepdims=True)
        return effort / effort.sum() if self.data.weighted else 1.0

    def rate_at(
        self, x: np.ndarray, group: Any = None, covariates: Covariates = None
    ) -> np.ndarray:
        """`rate` at (n, d) model coordinates."""
        log_rates, shares = self.log_rates(x, covariates), self._shares()
        return self.collect(lambda c: self.pick(np.exp(log_rates(c)), group, shares), len(x))

    def rate(self, points: Any, group: Any = None, covariates: Covariates = None) -> np.ndarray:
        """Draws (draws, n) of the rate at any points, inside the window or not."""
        return self.rate_at(self.data.frame.encode(points), group, covariates)

    def lattice(self, most: int = 20_000_000) -> list[np.ndarray]:
        """Per axis, the cell centres in the window, thinned to `most` values over all draws."""
        share = most / self.draws / math.prod(self.field.shape)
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
            self.rate_at(x, group, covariates), "rate", self.unit, self.data.frame.decode(x)
        )

    def component(self, name: str, points: Any = None, group: Any = None) -> Estimate:
        """One of `components`, as its part of the log rate."""
        x = self._points(points)
        return Estimate(
            self.component_at(name, x, group), name, "log rate", self.data.frame.decode(x)
        )

    def component_at(self, name: str, x: np.ndarray, group: Any = None) -> np.ndarray:
        if name not in self.components:
            raise ValueError(
                f"There is no component {name!r}. Choose from {list(self.components)}."
            )
        values = self.collect(self.log_rates(x, only=name), len(x))
        if group is None and (values != values[:, :1]).any():
            raise ValueError(f"{name!r} differs by group. Choose one of {self.data.groups}.")
        return self.pick(values[:, :1] if group is None else values, group)

    def slope(self, points: Any = None, group: Any = None, over: Any = None) -> Estimate:
        """The rate's change per unit of time, over a span of `over` (by default 1% of the window).

        `slope().probability(above=0)` is the probability that the rate is rising.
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
        change = (self.rate_at(after, group) - self.rate_at(before, group)) / (after - before)[
            :, axis
        ]
        unit = f"{self.unit} per {time.unit or 'unit'}"
        return Estimate(change, "slope", unit, self.data.frame.decode(x))

    def exceedance(self, level: float, points: Any = None, group: Any = None) -> Any:
        """A table of the probability that the rate is above `level`, by place."""
        import pandas as pd

        curve = self.curve(points, group)
        return pd.DataFrame(curve.coords | {"probability": curve.probability(level)})

    def region(self, window: Any) -> Window:
        own = self.data.window
        region = Window.of(window, self.data.frame, own.bounds)
        if own.polygon is None and region.polygon is None:
            return region
        shapes = [w.footprint() if w.polygon is None else w.polygon for w in (own, region)]
        return Window(region.intervals, shapes[0] & shapes[1])

    def _own(self, covariates: Covariates) -> dict[str, Any]:
        """The data's per-bin covariates, with any that the user gives in their place."""
        effects = [effect for effect in self.field.effects[1:] if effect.on_bins]
        own = {e.name: (e.values + e.centre).reshape(self.data.shape) for e in effects}
        return own | dict(covariates or {})

    def _integral(self, window: Any, covariates: Covariates) -> tuple[Any, Any]:
        """The expected totals (draws, groups) in a window, and the effort (groups,) there."""
        data = self.data
        if window is None and covariates:
            expected, effort = self.predict(data, self._own(covariates))
        elif window is None:
            expected, effort = self.expected(), data.effort
        else:
            region = self.region(window)
            if data.weighted or self._own(None).keys() - set(covariates or ()):
                covariates = self._own(covariates)
                span = Window(tuple(cuts[None, [0, -1]] for cuts in data.cuts))
                if data.regions is None and not span.contains(np.array(region.bounds).T).all():
                    raise ValueError(
                        "Exposure and covariates are unknown outside the data. Use forecast()."
                    )
                bins = data.replace(window=region, live=np.ones(data.shape))
            else:
                bins = Counts.blank(data, list(np.array(region.bounds)), region)
                bins = bins.replace(exposure=bins.exposure * data.exposure.max())
            expected, effort = self.predict(bins, covariates)
        groups, seen = self.field.shape[0], data.observed if window is None else True
        if not effort.any():
            raise ValueError(f"The window {window!r:.80} lies wholly outside the study region.")

        def add(values: np.ndarray) -> np.ndarray:
            return (values * seen).reshape(len(values), groups, -1).sum(axis=2)

        return self.collect(lambda chunk: add(expected(chunk))), add(effort[None])[0]

    def total(
        self, window: Any = None, group: Any = None, covariates: Covariates = None
    ) -> Estimate:
        """The expected number of events in a window, by default over all that was observed."""
        return Estimate(
            self.pick(self._integral(window, covariates)[0], group), "expected total", "events"
        )

    def mean_rate(
        self, window: Any = None, group: Any = None, covariates: Covariates = None
    ) -> Estimate:
        """The average rate in a window."""
        totals, effort = self._integral(window, covariates)
        rates = totals / np.where(effort > 0, effort, np.nan)
        shares = effort / effort.sum() if self.data.weighted else 1.0
        rates = self.pick(rates if group is not None else np.nan_to_num(rates), group, shares)
        return Estimate(rates, "mean rate", self.unit)

    def ratio(self, first: Any, second: Any, group: Any = None) -> Estimate:
        """The mean rate in the `first` window over that in the `second`."""
        above, below = (self.mean_rate(window, group).draws for window in (first, second))
        return Estimate(above / below, "rate ratio")

    def peak(self, window: Any = None, group: Any = None) -> Estimate:
        """The time at which the rate, summed over space, is highest."""
        axis, region = self.data.frame.time_for("The time of the peak"), self.region(window)
        grid, centres = self.grid.covering(region.bounds)
        cuts = [e if i == axis else e[[0, -1]] for i, e in enumerate(grid.edges)]
        expected, effort = self.predict(Counts.blank(self.data, cuts, region))
        effort, shares = np.where(effort > 0, effort, np.inf), self._shares()

        def highest(chunk: slice) -> np.ndarray:
            rates = (expected(chunk) / effort).reshape(-1, self.field.shape[0], grid.shape[axis])
            return centres[axis][self.pick(rates, group, shares).argmax(axis=1)]

        times = self.collect(highest, effort.size)
        return Estimate(
            np.clip(times, *region.bounds[axis]), "peak", axis=self.data.frame.axes[axis]
        )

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
        if exposure is not None:
            bins = bins.exposed(exposure)
        expected = self.collect(self.predict(bins, covariates)[0], bins.counts.size)
        where = places(bins)
        counts = Estimate(self.sample_counts(expected, seed), "count", "events", where)
        return Forecast(bins, Estimate(expected, "expected count", "events", where), counts)

    def simulate_events(
        self, window: Any = None, draw: int = 0, seed: int = 0, covariates: Covariates = None
    ) -> Events:
        """Events from one draw of the rate, in the data's window or another, such as the future."""
        if not 0 <= draw < self.draws:
            raise ValueError(f"draw={draw} is out of range. The fit has {self.draws} draws.")
        region = self.data.window if window is None else self.region(window)
        grid, _ = self.grid.covering(region.bounds)
        rng = np.random.default_rng([self.seed, 3, draw, seed])
        # Simulate in whole cells, and then keep what falls in the window.
        middles, measure = (
            mesh([midpoints(e) for e in grid.edges]),
            region.measure(grid.edges).ravel(),
        )
        x, sides = middles[measure > 0], mesh([np.diff(e) for e in grid.edges])[measure > 0]
        exposure = self.data.exposure.reshape(self.field.shape[0], -1)[:, self.data.locate(x)]
        if (time := self.data.frame.time) is not None:
            future = future_bins(self.data, float(np.diff(self.data.cuts[time])[-1]))
            later = future.exposure.reshape(len(exposure), -1)[:, future.locate(x)]
            exposure = np.where(x[:, time] > self.data.cuts[time][-1], later, exposure)
        rate = np.exp(self.log_rates(x, covariates)(slice(draw, draw + 1)))
        expected = rate[0] * exposure * sides.prod(axis=1)
        if expected.sum() > 1e8:
            raise ValueError(f"{expected.sum():.3g} events are too many. Use predictive_counts().")
        index = np.repeat(np.arange(expected.size), rng.poisson(expected).ravel())
        member, cell = np.divmod(index, len(x))
        points = x[cell] + sides[cell] * (rng.random((len(cell), x.shape[1])) - 0.5)
        inside = region.contains(points)
        trials = self.events.trials if self.events is not None else 1
        return Events.exact(self.data, points[inside], member[inside], region, trials)
