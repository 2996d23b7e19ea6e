"""A fit as pandas and xarray tables, and as text."""

import textwrap
from typing import Any

import numpy as np

from gpcox.data import labels
from gpcox.data.axes import MICROSECONDS
from gpcox.data.counts import Counts
from gpcox.data.windows import midpoints
from gpcox.observation.noise import Noise
from gpcox.posterior import totals, trend
from gpcox.posterior.estimate import Estimate, apart, quantiles
from gpcox.posterior.fit import Fit
from gpcox.terms.rings import Padded
from gpcox.terms.smooth import Curve

BLOCK = 40_000_000  # draws times bins that are held at once


def region_names(bins: Counts) -> np.ndarray:
    """The labels that the regions came with, or else their numbers."""
    return (
        labels.column(bins.names[0])
        if bins.names and bins.names[0]
        else np.arange(len(bins.regions))
    )


def places(bins: Counts) -> dict[str, Any]:
    """Flat columns that say where each bin is: its centre in space, its start and end in time."""
    groups, frame = bins.groups or (None,), bins.frame
    table: dict[str, Any] = {}
    size = int(np.prod(bins.bin_shape))
    if bins.groups is not None:
        table["group"] = np.repeat(labels.column(groups), size)
    if bins.regions is not None:
        table["region"] = np.tile(region_names(bins).repeat(size // len(bins.regions)), len(groups))
    x = np.tile(bins.centres, (len(groups), 1))
    for index, (name, column) in enumerate(frame.decode(x).items()):
        if index != frame.time:
            table[apart(name)] = column
            continue
        cuts, axis = bins.cuts[index], frame.axes[index]
        right = np.searchsorted(cuts, x[:, index])
        table |= {"start": axis.decode(cuts[right - 1]), "end": axis.decode(cuts[right])}
    return table


def _columns(fit: Fit, level: float) -> dict[str, np.ndarray]:
    rates, size = fit.rates(), fit.data.counts.size

    def summarise(bins: slice) -> np.ndarray:
        block = fit.collect(lambda chunk: rates(chunk).reshape(-1, size)[:, bins], size)
        return np.array([block.mean(axis=0), *Estimate(block, "rate").interval(level)])

    step = max(1, BLOCK // fit.draws)
    blocks = [summarise(slice(first, first + step)) for first in range(0, size, step)]
    mean, low, high = np.hstack(blocks).reshape(3, *fit.data.shape)
    plain = not (fit.sources[0].observers or isinstance(fit.sources[0].likelihood, Noise))
    expected = mean * fit.data.effort if plain else fit.average(fit.own_expected())
    expected = np.where(np.isnan(fit.data.exposure), np.nan, expected)
    band = {"rate": mean, "rate_low": low, "rate_high": high}
    return {"observed": fit.data.counts, "expected": expected} | {
        name: np.where(fit.data.volume > 0, values, np.nan) for name, values in band.items()
    }


def to_frame(fit: Fit, level: float) -> Any:
    import pandas as pd

    values = {name: column.ravel() for name, column in _columns(fit, level).items()}
    table = pd.DataFrame(places(fit.data) | values).astype({"observed": "Int64"})
    return table[table["rate"].notna()].reset_index(drop=True)


def to_xarray(fit: Fit, level: float) -> Any:
    import xarray as xr

    data = fit.data
    coords = {
        apart(a.name): a.decode(midpoints(c), clock=True)
        for a, c in zip(data.frame.axes, data.cuts)
    }
    if data.frame.centre is not None:
        coords = dict(zip(["x_km", "y_km", *list(coords)[2:]], coords.values()))
    if data.regions is not None:
        coords = {"region": region_names(data)} | dict(list(coords.items())[2:])
    if data.groups is not None:
        coords = {"group": labels.column(data.groups)} | coords
    values = {name: (list(coords), column) for name, column in _columns(fit, level).items()}
    return xr.Dataset(values, coords, {"rate_unit": fit.unit, "level": level})


def by_group(fit: Any, level: float) -> Any:
    import pandas as pd

    if fit.data.groups is None:
        raise ValueError("These data have no groups. Give groups= to Events or Counts.")
    rates = totals.mean_rates(fit, None, None)
    average = rates @ fit.shares / fit.shares.sum()
    found = {"rate": rates, "relative": rates / average}
    if fit.data.frame.time is not None:
        found["growth"] = trend.growth_rates(fit.lasting, None, None, np.asarray)
    table = {"observed": np.nansum(fit.data.counts.reshape(fit.data.rows, -1), axis=1).astype(int)}
    for name, draws in found.items():
        low, high = (estimate := Estimate(draws, name)).interval(level)
        table |= {name: estimate.median, f"{name}_low": low, f"{name}_high": high}
    return pd.DataFrame(table, pd.Index(labels.column(fit.data.groups), name="group"))


def parameter_rows(fit: Fit) -> dict[str, list[float]]:
    """For each free parameter, or each axis of it: mean, sd, 2.5%, median and 97.5%."""
    rows = {}
    for name in fit.free:
        values = fit.parameters[name]
        for i, column in enumerate(values.reshape(fit.draws, -1).T):
            label = name if values.ndim == 1 else f"{name}[{i}]"
            rows[label] = [column.mean(), column.std(), *quantiles(column, [0.025, 0.5, 0.975])]
    return rows


def unit_of(fit: Fit, label: str) -> str:
    """Of a row of the summary, if it is a length along one kind of axis."""
    name, _, place = label.rstrip("]").partition("[")
    owner, _, kind = name.rpartition("_")
    blocks, frame = [b for b in fit.blocks if b.name == (owner or "gp")], fit.data.frame
    if name in ("decay_scale", "spread_scale") and fit.cascade is not None:
        return plural_unit(frame.axes[-(name == "decay_scale")].unit)
    if kind != "lengthscale" or not blocks or isinstance(blocks[0], Curve):
        return ""
    rings = [
        a
        for a, ring in enumerate(getattr(blocks[-1].basis, "rings", ()))
        if isinstance(ring, Padded)
    ]
    units = {frame.axes[a].unit for a in (rings[int(place) :][:1] if place else rings)}
    return plural_unit(units.pop()) if len(units) == 1 else ""


def plural_unit(unit: str) -> str:
    return unit + "s" * (unit in MICROSECONDS)


def summary(fit: Fit) -> Any:
    import pandas as pd

    columns = ["mean", "sd", "2.5%", "median", "97.5%"]
    return pd.DataFrame.from_dict(parameter_rows(fit), orient="index", columns=columns)


def describe(fit: Fit, verdict: str) -> str:
    rows = parameter_rows(fit)
    width = max(map(len, rows), default=0)
    lines = [f"Posterior by {fit.method}, {fit.draws:,} draws, of {fit.data!r}"]
    lines += [f"  and of {source.name}, {source.data!r}" for source in fit.sources[1:]]
    lines.append(f"The rate is {'a' if fit.data.relative else 'in'} {fit.unit}.")
    lines += textwrap.wrap(fit.found, 96)
    for label, (_, _, low, median, high) in rows.items():
        unit = f" {unit}" if (unit := unit_of(fit, label)) else ""
        lines.append(
            f"  {label:{width}}  {median:9.4g}  (95% interval {low:.4g} to {high:.4g}{unit})"
        )
    return "\n".join([*lines, verdict])
