"""The spectral GP as a component of the user's own NumPyro models."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

from gpcox.backend.arrays import Array, in_float64
from gpcox.backend.maps import Sparse, flat
from gpcox.data.axes import Frame, columns, is_dates
from gpcox.data.counts import Counts, checked_edges
from gpcox.data.events import Events
from gpcox.data.grid import Grid, check_size, is_even, subdivide
from gpcox.data.windows import Window, mesh
from gpcox.kernels import Kernel, WhiteNoise
from gpcox.kernels.resolve import resolve
from gpcox.model.layout import WORST_BLUR
from gpcox.model.specification import domain, per_axis
from gpcox.model.view import latent_site
from gpcox.observation.binning import Binning
from gpcox.priors.parameters import Parameters, Values
from gpcox.terms import summands
from gpcox.terms.rings import taps
from gpcox.terms.sizing import Plan

_SHARPEST = 1000  # the likelihood is unknown, so allow for one that sees a thirtieth of the sd
# On one axis, two, and more.
_RESOLUTION = (16, 4, 2.5)  # cells within which the correlation halves, for short length scales
_MOST_CELLS = (2**16, 256, 48)  # along an axis
_SHORT = 0.05  # the quantile of the prior's length scales that counts as short
_WHITE = 0.1  # of the points' spacing; a correlation that halves within this is no correlation
_WRAP = 0.05  # of the variance may wrap round, at the length scales that were drawn
_NOT_FITTED = (
    "Points beyond the GP's range can be predicted, but not fitted. Build it on those too."
)


def _refuse_gradients(*_: Any) -> Any:
    raise ValueError(_NOT_FITTED)


class SpectralGP:
    """A Gaussian process for NumPyro models. Build it once, outside the model, and call it inside.

    Args:
        kernel: its covariance.
        points: numbers or dates (n,), an array (n, d), a table, or a tuple with the axes of a
            grid. Given `Events` or `Counts`, the field lies on fine cells, at `gp.points`.
        padding: added to each side. By default, enough for most of the prior's length scales.
        unit: of plain numbers for lengths, if the points are dates.
    """

    @in_float64
    def __init__(
        self, kernel: Kernel, points: Any, padding: Any = None, *, unit: str = "day"
    ) -> None:
        data = points.bin() if isinstance(points, Events) else points
        if isinstance(data, Counts):
            bounds: Any = data.window.bounds
            axes: list[Any] = []
            self._frame, x = data.frame, None
        else:
            bounds, axes, x = self._read(points, unit)
        self._parameters, ndim = Parameters(), len(bounds)
        kernel = resolve(kernel, domain(self._frame, bounds), self._parameters)
        t = np.random.default_rng(0).standard_normal((200, len(self._parameters.priors)))
        likely, self._terms = self._parameters.values(t), summands.split(kernel, bounds)
        self._exact = x is None and bool(axes)  # whether the points are the cells' centres
        if self._exact:
            grid = Grid(tuple(np.linspace(b[0], b[1], len(a) + 1) for a, b in zip(axes, bounds)))
        else:
            grid = self._grid(bounds, t, data if x is None else None)
        self._refuse_white_noise(grid, t)
        variance = sum(term.variance(likely, ndim) for term in self._terms if not term.trend)
        margins = per_axis("padding", padding, self._frame)
        density = _SHARPEST / (np.median(variance) or 1.0)
        self._plan = Plan(grid, padding=margins, density=density, frame=self._frame)
        self._bases = [self._plan.basis(term, likely) for term in self._terms]
        check_size(sum(basis.size for basis in self._bases), "The padded grid")
        self._reader, self._data = None if x is None else self._interpolation(x), None
        self.shape = grid.shape if x is None else tuple(map(len, axes)) or (len(x),)
        self.points = points
        if isinstance(data, Counts):
            self._data = points.spread().tally(grid.edges) if isinstance(points, Events) else data
            self._binning = Binning.of(self._data, grid)
            own = self._frame.decode(mesh([grid.centres(axis) for axis in range(ndim)]))
            places = [np.reshape(c, grid.shape) if ndim > 1 else c for c in own.values()]
            self.points = places[0] if ndim == 1 else tuple(places)

    def _read(self, points: Any, unit: str) -> tuple[Any, list[np.ndarray], Any]:
        """The bounds, the axes if the points are a grid, and the points unless it is even."""
        names, given = (
            ([""] * len(points), points) if isinstance(points, tuple) else columns(points)
        )
        dated = any(map(is_dates, given))
        self._frame = Frame.of(names, [[own] for own in given], unit if dated else None, None)
        gridded = isinstance(points, tuple) or len(given) == 1
        axes = [Frame((a,)).encode(own)[:, 0] for a, own in zip(self._frame.axes, given)]
        if not all(len(a) and np.ptp(a) for a in axes):
            raise ValueError("The points of a SpectralGP must differ along every axis.")
        steps = [np.diff(a).mean() for a in axes]
        if gridded and all(np.ptp(np.diff(a)) < 1e-2 * step for a, step in zip(axes, steps)):
            return [(a[0] - s / 2, a[-1] + s / 2) for a, s in zip(axes, steps)], axes, None
        x = mesh(axes) if gridded else np.column_stack(axes)
        return [(a.min(), a.max()) for a in axes], axes if gridded else [], x

    def _widths(self, grid: Grid, values: Values) -> np.ndarray:
        """Along each axis, the distance over which the fastest term typically changes."""
        axes = range(len(grid.shape))
        return np.array([min(s.half_width(values, a, grid) for s in self._terms) for a in axes])

    def _spread(self, grid: Grid, t: np.ndarray, level: float) -> np.ndarray:
        widths = [self._widths(grid, self._parameters.values(own[None])) for own in t[:40]]
        return np.quantile(widths, level, axis=0, method="nearest")

    def _grid(self, bounds: Any, t: np.ndarray, data: Counts | None) -> Grid:
        kind, spans = min(len(bounds), 3) - 1, np.diff(bounds).ravel()
        rough = Grid(tuple(np.linspace(b[0], b[1], _MOST_CELLS[kind] + 1) for b in bounds))
        wanted = spans / self._spread(rough, t, _SHORT) * _RESOLUTION[kind]
        edges = []
        for axis, count in enumerate(np.clip(np.ceil(wanted), 16, _MOST_CELLS[kind]).astype(int)):
            (low, high), margin = bounds[axis], 2 * spans[axis] / count * (data is None)
            edges.append(np.linspace(low - margin, high + margin, count + 1 + 4 * (data is None)))
            if data is not None and data.regions is None and is_even(cuts := data.cuts[axis]):
                edges[axis] = subdivide(cuts, -(-count // (len(cuts) - 1)))
        return Grid(tuple(edges))

    def _refuse_white_noise(self, grid: Grid, t: np.ndarray) -> None:
        leaves = [leaf for term in self._terms for leaf in term.kernel.leaves()]
        if not self._exact and any(isinstance(leaf, WhiteNoise) for leaf in leaves):
            raise ValueError(
                "WhiteNoise needs evenly spaced points. On others, add a normal site of your own."
            )
        widths = self._spread(grid, t, 0.5) / grid.spacing
        if widths.min() < (_WHITE if self._exact else 1):
            axis = self._frame.axes[widths.argmin()]
            raise ValueError(
                f"The kernel's correlation along {axis.name!r} halves within {widths.min():.2g} of "
                f"the grid's step of {grid.spacing[widths.argmin()]:.3g} {axis.unit or 'unit'}s, "
                "so the grid cannot hold it. Check the length scale's unit, or use a shorter range."
            )

    def _interpolation(self, x: np.ndarray) -> Sparse:
        """By cubics, from the cells to points among them."""
        grid = self._plan.grid
        left, share = np.divmod((x - [e[0] for e in grid.edges]) / grid.spacing - 0.5, 1)
        weights = [taps(own, cubic=True) for own in share.T]
        corners = list(itertools.product(*weights))
        cells = [
            np.ravel_multi_index((left + c).astype(int).T, grid.shape, "clip") for c in corners
        ]
        entries = [math.prod(own[node] for own, node in zip(weights, c)) for c in corners]
        return Sparse.of(np.arange(len(x)), cells, entries, (len(x),), math.prod(grid.shape))

    def parameters(self, name: str) -> Values:
        """Sample the kernel's free parameters, as `{name}_scale` and so on."""
        return self._parameters.sample(f"{name}_")

    def __call__(self, name: str, parameters: Values | None = None, *, at: Any = None) -> Array:
        """Sample a field, and record it as `name`. In a plate there is one for each member.

        Those are independent, unless they share `parameters` that were sampled outside the plate.
        With `at`, the field is at those points instead: beyond the range, only under `Predictive`.
        """
        values, latents = self.parameters(name) if parameters is None else parameters, []
        audit = {"audit": functools.partial(self.audit, name)}
        for index, basis in enumerate(self._bases):
            prior = dist.Normal().expand([basis.size]).to_event(1)
            own = numpyro.sample(
                f"{name}_{latent_site(index)}", prior, infer={} if index else audit
            )
            if own.shape[-1] != basis.size:
                raise ValueError(
                    f"The samples of {name!r} belong to a SpectralGP on other points. Keep the one "
                    f"that was fitted, and predict with gp({name!r}, at=new_points)."
                )
            latents.append(own)
        return numpyro.deterministic(name, self._field(values, latents, at))

    def _field(self, values: Values, latents: list[Array], at: Any) -> Array:
        grid, lead = self._plan.grid, latents[0].shape[:-1]
        spectra = [b.spectrum(term.kernel, values) for b, term in zip(self._bases, self._terms)]
        triples = zip(self._bases, latents, spectra)
        cells = sum(b.cells(b.shaped(b.coefficients(xi, a))) for b, xi, a in triples)
        cells = flat(jnp.broadcast_to(cells, (*lead, 1, *grid.shape)), 1 + len(grid.shape))
        if at is None:
            return (self._reader.apply(cells) if self._reader else cells).reshape(lead + self.shape)
        x = self._frame.encode(at)
        field = self._interpolation(x).apply(cells)
        inner = tuple(grid.centres(axis)[None, [0, -1]] for axis in range(len(grid.shape)))
        if (outside := ~Window(inner).contains(x)).any():
            if (key := numpyro.prng_key()) is None:
                raise ValueError(_NOT_FITTED)
            kind = jax.ShapeDtypeStruct((*lead, int(outside.sum())), field.dtype)
            onward = functools.partial(self._onward, x[outside], kind)
            arguments = (jax.random.key_data(key), latents, spectra)
            host = functools.partial(jax.pure_callback, onward, kind, vmap_method="sequential")
            call = jax.custom_jvp(host)
            call.defjvp(_refuse_gradients)
            beyond = call(*arguments)
            field = field.at[..., np.flatnonzero(outside)].set(beyond)
        return field

    def _onward(self, x: np.ndarray, kind: Any, key: Any, latents: Any, spectra: Any) -> np.ndarray:
        """The field continued with fresh noise, as a Cox process's forecast is."""
        lead, total = kind.shape[:-1], np.zeros(kind.shape)
        clock = np.column_stack([a.clock(c) for a, c in zip(self._frame.axes, x.T)])
        for index, (basis, xi, a) in enumerate(zip(self._bases, latents, spectra)):
            own = np.shape(a)[np.ndim(a) - len(basis.shape) :]
            a = np.broadcast_to(np.asarray(a, float), lead + own).reshape(-1, *own)
            seeds = [(*np.asarray(key).tolist(), index, row) for row in range(len(a))]
            xi = np.asarray(xi, float).reshape(len(a), -1)
            total += basis.at(xi, a, x, clock, seeds).reshape(kind.shape)
        return total.astype(kind.dtype)

    def integrate(self, rate: Array, edges: Any = None) -> Array:
        """The integral of a `rate` at the field's points, over bins.

        The bins lie between `edges`, one array per axis. By default they are the data's, with
        their exposure, so the result is their expected counts.
        """
        grid, data = self._plan.grid, self._data
        if self._reader is not None or (edges is None and data is None):
            raise ValueError(
                "Integrals need a SpectralGP on Events or Counts, or a grid and edges."
            )
        rate = flat(rate, len(grid.shape))
        if edges is None:
            mean = self._binning.mean(rate)
            return mean.reshape(*mean.shape[:-1], *data.bin_shape) * data.effort  # type: ignore[union-attr]
        cuts = list(map(checked_edges, self._frame.axes, edges if grid.shape[1:] else [edges]))
        if not grid.window.contains(np.array([c[[0, -1]] for c in cuts]).T).all():
            raise ValueError("The edges reach beyond the GP's grid. Build it on a wider one.")
        pieces, shape = (
            grid.window.overlap(cuts, grid.edges).tocoo(),
            tuple(len(c) - 1 for c in cuts),
        )
        return Sparse.of(pieces.row, pieces.col, pieces.data, shape, rate.shape[-1]).apply(rate)

    def observe(self, name: str, log_rate: Array) -> Array:
        """The Cox process likelihood of the data, for a `log_rate` at `gp.points`.

        Events are counted cell by cell. Under `Predictive`, the site draws new counts. `name` is
        that of the site.
        """
        if self._data is None or self._data.ranges is not None:
            raise ValueError("Build the SpectralGP on Events, or on Counts that are not censored.")
        seen, mean = self._data.observed, self.integrate(jnp.exp(log_rate))
        counts = np.where(seen, self._data.counts, 0) if numpyro.get_mask() is not False else None
        law = dist.Poisson(mean + jnp.finfo(mean.dtype).tiny).mask(seen).to_event(seen.ndim)
        return numpyro.sample(name, law, obs=counts)

    @in_float64
    def audit(self, name: str, samples: Mapping[str, Any]) -> list[str]:
        """What the grid cannot hold of the length scales in posterior `samples`. `MGVI` asks.

        `name` is that of the field.
        """
        sites = [f"{name}_{site}" for site in self._parameters.sites]
        if not sites or not samples.keys() >= set(sites):
            return []
        values, grid = [np.ravel(samples[site])[:2000:5] * 1.0 for site in sites], self._plan.grid
        wrap, _, blur = np.max(
            [self._plan.flaws(*p, values) for p in zip(self._terms, self._bases)], 0
        )
        coarse = not self._exact and (self._widths(grid, values) / grid.spacing).min() < 1.5
        remedy = "Widen the length scale's prior to cover what was drawn"
        faults = {
            f"The grid of {name!r} is too coarse for its length scale. {remedy}.": coarse
            or blur > WORST_BLUR,
            f"The padding of {name!r} is too short. {remedy}, or give padding=.": wrap > _WRAP,
        }
        return [text for text, found in faults.items() if found]
