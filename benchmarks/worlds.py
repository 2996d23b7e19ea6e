"""Seeded ordinary models, with features combined at random, and the truth that made their data.

A world lives on the unit interval or square. A `View` says how it is written down: in which units
and order, and under which labels. No view may change an answer.
"""

import dataclasses

import numpy as np
import pandas as pd
import shapely

import gpcox
from gpcox import kernels as k

KERNELS = {
    "SquaredExponential": k.SquaredExponential,
    "Matern12": k.Matern12,
    "Matern52": k.Matern52,
    "Matern(nu=1)": lambda: k.Matern(nu=1),
    "RationalQuadratic": k.RationalQuadratic,
    "Matern52 + Matern12": lambda: k.Matern52() + k.Matern12(),
    "Matern32 + WhiteNoise": lambda: k.Matern32() + k.WhiteNoise(),
    "Matern32 + Linear + Constant": lambda: k.Matern32() + k.Linear() + k.Constant(),
    "Matern32 * RationalQuadratic": lambda: k.Matern32() * k.RationalQuadratic(),
    "Brownian": k.Brownian,
    "AR1": None,  # these take a length, so `_kernel` builds them
    "Matern32 + Periodic": None,
    "Matern32 * PeriodicExponential": None,
}
ONE_AXIS = list(KERNELS)[-4:]
SAMPLES = {1: 6000, 2: 160}  # points along an axis at which the truth is integrated


@dataclasses.dataclass(frozen=True)
class View:
    stretch: float = 1.0  # of the coordinates, and of exposures and covariates
    shuffled: bool = False  # rows, and the order of labelled tables
    names: str = "abc"  # of the groups


class World:
    def __init__(self, seed):
        self.seed, rng = seed, np.random.default_rng([11, seed])
        self.kind = str(rng.choice(["counts", "events", "regions"], p=[0.58, 0.33, 0.09]))
        self.ndim = 2 if self.kind == "regions" or rng.random() < 0.15 else 1
        line, binned = self.ndim == 1, self.kind != "events"

        def maybe(chance, allowed=True):
            return bool(rng.random() < chance and allowed)

        kernels = [name for name in KERNELS if line or name not in ONE_AXIS]
        self.kernel = "default" if maybe(0.45) else str(rng.choice([*kernels, "none", "none"]))
        shapes = ["constant", "trend", "step", "spike", "wave"]
        self.shape = "constant" if self.kernel == "none" else str(rng.choice(shapes))
        self.level = 10 ** rng.uniform(-2, 6 if self.kind == "counts" else 3 if binned else 2)
        self.groups = int(rng.integers(2, 4)) if maybe(0.15 if line else 0.05) else 0
        self.trials = int(rng.integers(2, 20)) if maybe(0.25, not binned) else 1
        self.features = {
            "dates": maybe(0.4, line),
            "gaps": maybe(0.3),
            "uneven": maybe(0.25, self.kind == "counts"),
            "exposure": maybe(0.3),
            "expected": maybe(0.08, binned),
            "season": maybe(0.15, line),
            "slope": maybe(0.2),
            "factor": maybe(0.1),
            "smooth": maybe(0.07),
            "varying": maybe(0.04, binned and line),
            "step": maybe(0.08, line),
            "unknown step": maybe(0.04, line and self.level > 1),
            "region effect": maybe(0.4, self.kind == "regions"),
            "second data set": maybe(0.06, not self.groups),
        }
        options = ["poisson", "negative-binomial", "zero-inflated", "presence", "censored"]
        self.noise = (
            str(rng.choice(options, p=[0.66, 0.2, 0.05, 0.04, 0.05])) if binned else "poisson"
        )
        if self.noise == "presence":
            self.level = 10 ** rng.uniform(-1, 0.3)
        observers = ["", "known background", "measured background", "delay"]
        counted = self.kind == "counts" and line and self.noise != "presence"
        self.observer = str(rng.choice(observers, p=[0.88, 0.04, 0.04, 0.04])) if counted else ""
        if self.kind == "regions" and maybe(0.2):
            self._only_transects()
        self.span, self.origin = 10 ** rng.uniform(-2, 4), rng.choice([0, 40]) * rng.normal()
        self.cycles = int(rng.integers(3, 8))
        self.days = self.cycles * int(rng.choice([1, 7, 365]))
        self._draw_truth(rng)
        (self._draw_counts if binned else self._draw_events)(rng)

    def _only_transects(self):
        self.features = dict.fromkeys(self.features, False)
        self.kind, self.groups, self.noise = "transects", 0, "poisson"
        self.level = min(max(self.level, 1), 30)

    def has(self, feature):
        return self.features[feature]

    def __repr__(self):
        words = [self.kind, f"{self.ndim}-D", self.shape, self.kernel, f"level {self.level:.2g}"]
        words += [f"{self.groups} groups"] * bool(self.groups) + ["trials"] * (self.trials > 1)
        words += [name for name, on in self.features.items() if on]
        return ", ".join(filter(None, [*words, self.noise, self.observer]))

    # The truth, as functions of points (..., ndim) in the unit cube.

    def _draw_truth(self, rng):
        self.height = rng.choice([-1, 1]) * rng.uniform(0.5, 2.2)
        self.place, self.waves = rng.uniform(0.25, 0.75, self.ndim), rng.uniform(0.5, 3, self.ndim)
        self.levels, self.tilts = rng.normal(0, [[0.6], [0.3]], (2, self.groups or 1))
        self.sizes = dict(zip(self.features, rng.normal(0, 0.4, len(self.features))))
        self.sizes["unknown step"] = rng.choice([-1, 1]) * rng.uniform(0.8, 1.5)
        self.classes, self.moments = rng.normal(0, 0.4, 3), rng.uniform(0.2, 0.8, 2)

    def surface(self, name, u):
        turns = {"slope": 3.3, "smooth": 2.1, "varying": 5.7, "exposure": 1.4, "factor": 2.6}[name]
        wave = np.sin(2 * np.pi * turns * u.mean(-1) + 1)
        if name == "factor":
            return np.digitize(wave, [-0.4, 0.4])
        return np.maximum(wave + 0.8, 0) if name == "exposure" else wave

    def covariate_effects(self, values, u):
        """The covariates' part of the log rate, given each one's `values`."""
        forms = {
            "slope": lambda z: self.sizes["slope"] * z,
            "factor": lambda z: self.classes[z],
            "smooth": lambda z: self.sizes["smooth"] * np.cos(1.5 * z),
            "varying": lambda z: z * (0.2 + self.sizes["varying"] * np.sin(3 * u[..., 0])),
        }
        return sum(form(values(name)) for name, form in forms.items() if self.has(name))

    def log_rate(self, u, group):
        x, near = u[..., 0], ((u - self.place) / (0.03 * self.ndim**2)) ** 2
        total = {
            "constant": lambda: 0 * x,
            "trend": lambda: 1.5 * self.height * (u.mean(-1) - 0.5),
            "step": lambda: self.height * ((x > self.place[0]) - 0.5),
            "spike": lambda: 1.5 * abs(self.height) * np.exp(-near.sum(-1) / 2),
            "wave": lambda: (
                self.height / 2 * np.sin(2 * np.pi * (u * self.waves).sum(-1) / self.ndim)
            ),
        }[self.shape]()
        if self.groups:
            total = (
                total + self.levels[group] + (self.kernel != "none") * self.tilts[group] * (x - 0.5)
            )
        total = total + self.has("season") * self.sizes["season"] * np.sin(
            2 * np.pi * self.cycles * x
        )
        for name, moment in zip(("step", "unknown step"), self.moments):
            total = total + self.has(name) * self.sizes[name] * (x > moment)
        if self.kind == "events":
            total = total + self.covariate_effects(lambda name: self.surface(name, u), u)
        return total

    def _lattice(self):
        side = (np.arange(SAMPLES[self.ndim]) + 0.5) / SAMPLES[self.ndim]
        return np.stack(np.meshgrid(*[side] * self.ndim, indexing="ij"), -1).reshape(-1, self.ndim)

    # The data, still in the unit cube.

    def _draw_counts(self, rng):
        rows = range(self.groups or 1)
        if self.kind == "counts":
            sizes = [rng.integers(30, 130)] if self.ndim == 1 else rng.integers(5, 13, 2)
            widths = [rng.lognormal(0, 0.5 * self.has("uneven"), n) for n in sizes]
            self.edges = [np.r_[0, np.cumsum(w)] / w.sum() for w in widths]
            self.moments = self.edges[0][np.searchsorted(self.edges[0], self.moments)]
            inner = (np.arange(12) + 0.5) / 12
            sides = [(e[:-1, None] + np.diff(e)[:, None] * inner).ravel() for e in self.edges]
            u = np.stack(np.meshgrid(*sides, indexing="ij"), -1)
            split, within = [n for size in sizes for n in (size, 12)], (1, 3)[: self.ndim]
            mean = np.array([np.exp(self.log_rate(u, g)).reshape(split).mean(within) for g in rows])
            centres = u.reshape(*split, -1).mean(within)
            area = np.prod(np.meshgrid(*map(np.diff, self.edges), indexing="ij"), axis=0)
        else:
            u, self.regions = self._lattice(), self._draw_regions(rng)
            inside = [shapely.contains_xy(region, *u.T) for region in self.regions]
            mean = np.array([[np.exp(self.log_rate(u[m], g)).mean() for m in inside] for g in rows])
            centres, area = np.array([u[m].mean(0) for m in inside]), shapely.area(self.regions)
            mean *= rng.lognormal(0, 0.3 * self.has("region effect"), len(area))
        self.values = {name: rng.normal(size=area.shape) for name in ("slope", "smooth", "varying")}
        self.values["factor"] = rng.permutation(area.size).reshape(area.shape) % 3
        self.weights = rng.lognormal(0, 0.6, mean.shape)
        if not (self.has("exposure") or self.has("expected")):
            self.weights = np.ones(mean.shape)
        per_bin = self.has("expected") or (self.kind == "regions" and self.has("exposure"))
        mean = mean * np.exp(self.covariate_effects(self.values.get, centres)) * self.weights
        self.truth = self.level * mean * (1 if per_bin else area / area.mean())
        self.effort = self.weights * (1 if per_bin else area / area.mean())
        self._observe(rng)

    def _draw_regions(self, rng):
        if self.kind == "transects":
            y = np.linspace(0.08, 0.92, 8)
            self.lines = np.array([[x, at, x + 0.1, at] for at in y for x in np.arange(10) / 10])
            return shapely.buffer(
                shapely.linestrings(self.lines.reshape(-1, 2, 2)), 0.05, cap_style="flat"
            )
        towns = (np.indices((6, 6)).reshape(2, -1).T + rng.uniform(0.1, 0.9, (36, 2))) / 6
        towns = shapely.multipoints(rng.permutation(towns)[: rng.integers(10, 36)])
        square = shapely.box(0, 0, 1, 1)
        return shapely.intersection(
            shapely.get_parts(shapely.voronoi_polygons(towns, extend_to=square)), square
        )

    def _observe(self, rng):
        if "background" in self.observer:
            background = 0.5 * self.level * self.effort
            self.off_counts, self.truth = rng.poisson(4 * background), self.truth + background
        if self.observer == "delay":
            self.truth[..., -3:] *= [0.9, 0.6, 0.3]
        if self.kind == "transects":  # a half-normal of sd 0.025, cut at 0.05, sees this share
            self.truth *= 0.5981
        mean = self.truth
        if self.noise == "negative-binomial":
            size = 10 ** rng.uniform(0.3, 2)
            mean = mean * rng.gamma(size, 1 / size, mean.shape)
        counts = rng.poisson(mean).astype(float)
        if self.noise == "zero-inflated":
            counts *= rng.random(mean.shape) > 0.2
        if self.noise == "presence":
            counts = np.minimum(counts, 1)
        if self.has("gaps"):
            counts[rng.random(mean.shape) < 0.08] = np.nan
            first = rng.integers(mean.shape[-1])
            counts[-1, ..., first : first + mean.shape[-1] // 6] = np.nan
        self.counts = counts
        self._draw_second(rng)

    def _draw_second(self, rng):
        """A few hundred events of the same rate, at another level."""
        if self.has("second data set"):
            for name in ("slope", "factor", "smooth", "varying", "region effect"):
                self.features["second data set"] &= self.kind == "events" or not self.has(name)
            u = self._lattice()
            weights = np.exp(self.log_rate(u, 0))
            self.second = u[rng.choice(len(u), 200, p=weights / weights.sum())]
            self.second += (rng.random(self.second.shape) - 0.5) / SAMPLES[self.ndim]

    def _draw_events(self, rng):
        self.ends = np.r_[0, np.sort(rng.uniform(0.1, 0.9, 4 * self.has("gaps"))), 1].reshape(-1, 2)
        self.area = shapely.box(0, 0, 1, 1)
        if self.has("gaps"):
            self.area = shapely.Point(0.5, 0.5).buffer(0.5) - shapely.Point(0.4, 0.6).buffer(0.1)
        self.moments = np.clip(self.moments, 0.11, 0.89)
        u = self._lattice()
        points = [u.repeat(rng.poisson(self.intensity(u, g)), 0) for g in range(self.groups or 1)]
        self.member = np.repeat(np.arange(len(points)), [len(p) for p in points])
        self.points = np.concatenate(points)
        self.points += (rng.random(self.points.shape) - 0.5) / SAMPLES[self.ndim]
        kept = self._watched(self.points)
        if self.has("exposure"):
            kept &= self.surface("exposure", self.points) > 0
        self.points, self.member = self.points[kept], self.member[kept]
        self._draw_second(rng)

    def _watched(self, u):
        if self.ndim == 2:
            return shapely.contains_xy(self.area, *u.T)
        return np.searchsorted(self.ends.ravel(), u[:, 0]) % 2 == 1

    def intensity(self, u, group):
        """The expected events at each point of the lattice `u`."""
        exposure = self.surface("exposure", u) if self.has("exposure") else 1
        rate = 100 * self.level / len(u) * np.exp(self.log_rate(u, group))
        return rate * exposure * self._watched(u)

    # As a user would write it down.

    def written(self, u, view):
        if self.has("dates"):
            return pd.Timestamp("2011-03-07") + pd.to_timedelta(
                np.round(u * self.days * 864e5), "ms"
            )
        return (self.origin + np.asarray(u)) * self.span * view.stretch

    def _unit(self, columns, view):
        if self.has("dates"):
            since = pd.DatetimeIndex(columns[0]) - pd.Timestamp("2011-03-07")
            return np.asarray(since / pd.Timedelta(days=self.days))[:, None]
        return np.column_stack(columns) / (self.span * view.stretch) - self.origin

    def _length(self, share, view):
        return (
            pd.Timedelta(days=self.days) * share
            if self.has("dates")
            else share * self.span * view.stretch
        )

    def _kernel(self, view):
        period = self._length(1 / self.cycles, view)
        special = {
            "default": lambda: None,
            "none": lambda: False,
            "AR1": lambda: k.AR1(step=self._length(0.02, view)),
            "Matern32 + Periodic": lambda: k.Matern32() + k.Periodic(period=period),
            "Matern32 * PeriodicExponential": lambda: (
                k.Matern32() * k.PeriodicExponential(period=period)
            ),
        }
        return (KERNELS.get(self.kernel) or special[self.kernel])()

    def _table(self, values, view, order):
        """Values per bin as a labelled table, its rows and columns in any order if shuffled."""
        names = list(view.names[: self.groups])
        if self.ndim == 2 and self.kind == "counts":
            return values if self.groups or values.ndim == 2 else values[0]
        index = [f"zone {i}" for i in range(values.shape[-1])]
        if self.kind == "counts":
            index = pd.Index(self.written(self.edges[0][:-1], view), name="start")
        grouped = values.ndim == 2 and self.groups
        table = (
            pd.DataFrame(values.T, index, names) if grouped else pd.Series(values.ravel(), index)
        )
        if view.shuffled:
            table = table.sample(frac=1, random_state=order)
        return table.iloc[:, ::-1] if view.shuffled and grouped else table

    def _counts(self, view):
        counts, groups = self.counts, list(view.names[: self.groups]) or None
        if self.noise == "censored":
            counts = np.where(counts < 5, "<5", counts.astype(object))
        options = {"groups": groups}
        if self.has("expected"):
            options["expected"] = self._table(self.effort * self.level, view, 1)
        elif self.has("exposure"):
            options["exposure"] = self._table(self.weights * view.stretch, view, 1)
        if self.kind == "counts":
            edges = tuple(self.written(e, view) for e in self.edges)
            return gpcox.Counts(self._table(counts, view, 2), edges, **options)
        shapes = shapely.transform(self.regions, lambda xy: self.written(xy, view))
        if self.kind == "regions":
            named = pd.Series(shapes, [f"zone {i}" for i in range(len(shapes))])
            return gpcox.Counts.in_regions(self._table(counts, view, 2), named, **options)
        rng = np.random.default_rng(self.seed)
        middles = (self.lines[:, :2] + self.lines[:, 2:]).repeat(counts[0].astype(int), 0) / 2
        distances = abs(rng.normal(0, 0.025, 3 * len(middles) + 9))
        distances = self._length(distances[distances < 0.05][: len(middles)], view)
        points, lines = self.written(middles, view), self.written(self.lines, view)
        return gpcox.Counts.on_transects(
            points, distances, lines, width=self._length(0.05, view) * 1.000001
        )

    def _events(self, points, view, member=None, window=None, **options):
        order = np.random.default_rng(1).permutation(len(points)) if view.shuffled else slice(None)
        table = {
            name: self.written(points[order, i], view) for i, name in enumerate("xy"[: self.ndim])
        }
        if member is not None and self.groups:
            options["groups"] = pd.Categorical.from_codes(
                member[order], list(view.names[: self.groups])
            )
        whole = [tuple(self.written(np.array([0.0, 1.0]), view))] * self.ndim
        return gpcox.Events(table, whole if window is None else window, **options)

    def _data(self, view):
        if self.kind != "events":
            return self._counts(view)
        window = [tuple(self.written(pair, view)) for pair in self.ends]
        if self.ndim == 2:
            window = shapely.transform(self.area, lambda xy: self.written(xy, view))
        exposure = self._function("exposure", view) if self.has("exposure") else None
        return self._events(
            self.points, view, self.member, window, trials=self.trials, exposure=exposure
        )

    def _function(self, name, view):
        factor = 1 if name == "factor" else view.stretch
        return lambda *columns: factor * self.surface(name, self._unit(columns, view))

    def _covariates(self, view):
        kinds = {
            "slope": gpcox.Slope,
            "factor": gpcox.Factor,
            "smooth": gpcox.Smooth,
            "varying": gpcox.Varying,
        }
        terms = {}
        for order, (name, kind) in enumerate(kinds.items(), 3):
            if self.has(name) and self.kind == "events":
                terms[name] = kind(self._function(name, view))
            elif self.has(name):
                values = self.values[name]
                values = (
                    np.array(list(view.names))[values]
                    if name == "factor"
                    else (values + 9) * view.stretch
                )
                terms[name] = kind(self._table(values, view, order))
        if self.has("step"):
            terms["step"] = gpcox.Step(self.written(self.moments[:1], view)[0])
        if self.has("unknown step"):
            terms["change"] = gpcox.Step()
        return terms | ({"zone": gpcox.RegionEffect()} if self.has("region effect") else {})

    def _observation(self, data, view):
        if self.observer == "known background":
            return gpcox.Background(0.5 * self.level * self.effort.sum() / data.effort.sum())
        if self.observer == "measured background":
            return gpcox.Background(counts=self._table(self.off_counts, view, 7), ratio=0.25)
        return gpcox.Delay([0.3, 0.6, 0.9]) if self.observer else None

    def model(self, view=View()):
        data = self._data(view)
        likelihood = "poisson" if self.noise == "censored" else self.noise
        options = {"likelihood": likelihood, "observation": self._observation(data, view)}
        if self.has("second data set"):
            data = {"main": data, "other": self._events(self.second, view)}
            options = {key: {"main": value} for key, value in options.items()}
        season = self._length(1 / self.cycles, view) if self.has("season") else None
        return gpcox.CoxProcess(
            data, self._kernel(view), covariates=self._covariates(view), season=season, **options
        )

    def expected(self, bins):
        """The true expected count in each of a fit's bins."""
        if self.kind != "events":
            return self.truth.reshape(bins.shape)
        u, index = self._lattice(), []
        for axis, cuts, column in zip(bins.frame.axes, bins.cuts, u.T):
            x = axis.encode(self.written(column, View()))
            index.append(np.clip(np.searchsorted(cuts, x) - 1, 0, len(cuts) - 2))
        home, size = np.ravel_multi_index(index, bins.bin_shape), bins.volume.size
        # The lattice is too coarse for a bin's area, so it gives only the mean rate there.
        exposure = self.surface("exposure", u) if self.has("exposure") else 1
        weights = np.bincount(home, self._watched(u) * exposure, size)
        sums = [np.bincount(home, self.intensity(u, g), size) for g in range(self.groups or 1)]
        whole = np.prod(
            [np.ptp(a.encode(self.written(np.array([0.0, 1.0]), View()))) for a in bins.frame.axes]
        )
        rates = np.array(sums) * len(u) / np.where(weights > 0, weights, np.nan)
        return rates.reshape(bins.shape) * bins.mass / whole
