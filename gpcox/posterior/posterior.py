"""`Posterior`: a fit's answers, joined with its tables, checks, figures and files."""

import functools
import html
import os
from pathlib import Path
from typing import Any

from gpcox.posterior import checks, diagnostics, evidence, export, refits, tables
from gpcox.posterior.answers import Answers


class Posterior(Answers):
    """What `CoxProcess.fit` returns. `parameters` holds each parameter's draws by name.

    `diagnostics` is the verdict on the computation, and `history` its iterations. `model`, `data`,
    `events`, `draws`, `method` and `seed` say what was fitted, and how.

    Its methods share some arguments. A `window` is written as for `Events`, and None in it stands
    for the data's own limit. `points` are written as for `Events` too, and by default lie all over
    the window. Without a `group`, an answer is for all groups together. `covariates` gives values
    in place of the model's: for a scenario, or where the model's are not known. `name` is that of a
    term, or of a data set. `level` is the probability of an interval, and another `seed` gives
    other simulations.
    """

    def summary(self) -> Any:
        """A pandas table of the free parameters."""
        return tables.summary(self)

    def to_frame(self, level: float = 0.95) -> Any:
        """A pandas row per bin: its place, observed and expected counts, and the rate's band."""
        return tables.to_frame(self, level)

    def by_group(self, level: float = 0.95) -> Any:
        """A pandas row per group: events, mean rate, that over all groups', and growth."""
        return tables.by_group(self, level)

    def by_region(self, level: float = 0.95, group: Any = None) -> Any:
        """A pandas row per region, over all its periods and with its own effect.

        `fitted` is its fitted count, and `risk` that over any `expected` one, or else its rate over
        that of all regions. `exceedance` is the probability that the risk is above 1.
        """
        from gpcox.posterior import maps

        return maps.by_region(self, level, group)

    def to_geopandas(self, level: float = 0.95) -> Any:
        """`by_region`, or for a grid `to_frame`, with shapes in the input's coordinates."""
        from gpcox.posterior import maps

        return maps.to_geopandas(self, level)

    def to_raster(
        self, like: Any = None, level: float = 0.95, group: Any = None, time: Any = None
    ) -> Any:
        """The rate and its band as an xarray Dataset, on the fit's cells or those of `like`.

        That is a raster, or its file. A map in space and time is for one `time`, or else the
        average.
        """
        from gpcox.posterior import maps

        return maps.to_raster(self, like, level, group, time)

    def save_map(self, path: str | os.PathLike[str], **options: Any) -> None:
        """Write `to_raster` as a GeoTIFF or `to_geopandas` as a GeoPackage, by the suffix.

        `path` ends in .tif or .gpkg, and `options` go to that method.
        """
        from gpcox.posterior import maps

        maps.write(self, Path(path), options)

    def alarms(self, last: int = 1, false_alarm: float = 0.01) -> Any:
        """How surprising the `last` bins are, by a fit to the earlier ones alone.

        A pandas row per bin has the `probability` of a count at least as high. It is an `alarm` if
        that is at most `false_alarm`, which so bounds the share of usual bins that raise one.
        """
        return refits.alarms(self, last, false_alarm)

    def update(self, new: Any, covariates: Any = None, **options: Any) -> "Posterior":
        """Fit again with later rows: `Events`, `Counts`, or just the counts of the next bins.

        New counts replace old ones in the same bins. `covariates` gives those that have a value
        per bin, for the new rows. `options` go to `fit`.
        """
        model = refits.model_of(self).extended(new, covariates)
        return model.fit(**{"method": self.method, "seed": self.seed} | options)

    def to_xarray(self, level: float = 0.95) -> Any:
        """The columns of `to_frame` as an xarray Dataset in the shape of the counts."""
        return tables.to_xarray(self, level)

    def to_arviz(self) -> Any:
        """An `InferenceData` under ArviZ 0.x, and a `DataTree` under 1.x."""
        return export.to_arviz(self)

    def check(self) -> checks.Checks:
        """Posterior predictive checks, with a remedy for each that fails."""
        return self._checks

    @functools.cached_property
    def _checks(self) -> checks.Checks:
        return checks.check(self)

    @property
    def problems(self) -> tuple[str, ...]:
        """All that speaks against the fit: in the computation, and in the model's checks."""
        checked = self.method != "prior" and any(s.data.informative.any() for s in self.sources)
        return self.diagnostics.problems + (self.check().problems if checked else ())

    @property
    def verdict(self) -> str:
        """The one headline, with its reasons."""
        if self.method == "prior":
            return self.diagnostics.notes[0]
        first = diagnostics.headline(not self.problems)
        return diagnostics.listed(first, self.problems, self.diagnostics.notes)

    def evidence(self) -> evidence.Evidence:
        """The evidence against a constant rate."""
        return evidence.evidence(self)

    def plot(self, ax: Any = None, **options: Any) -> Any:
        """The rate over time with its bands, or a map of its mean. Returns the axes.

        It draws on `ax`, and `options` go to `plots.rate` or `plots.mean_map`.
        """
        from gpcox import plots

        return (plots.rate if len(self.grid.shape) == 1 else plots.mean_map)(self, ax, **options)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one netCDF file to `path`, atomically, that `gpcox.load` and ArviZ both open."""
        from gpcox.files import netcdf

        netcdf.save(self, path)

    def __repr__(self) -> str:
        return tables.describe(self, self.verdict)

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(repr(self))}</pre>"
