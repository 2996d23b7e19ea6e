"""`Posterior`: a fit's answers, joined with its tables, checks, figures and files."""

import html
import os
from typing import Any

from gpcox.posterior import checks, export, storage, tables
from gpcox.posterior.answers import Answers


class Posterior(Answers):
    """What `CoxProcess.fit` returns."""

    model: Any = None  # the CoxProcess, which a file does not keep

    def summary(self) -> Any:
        """A pandas table of the free parameters."""
        return tables.summary(self)

    def to_frame(self, level: float = 0.95) -> Any:
        """A pandas row per bin: its place, observed and expected counts, and the rate's band."""
        return tables.to_frame(self, level)

    def to_xarray(self, level: float = 0.95) -> Any:
        """The columns of `to_frame` as an xarray Dataset in the shape of the counts."""
        return tables.to_xarray(self, level)

    def to_arviz(self) -> Any:
        """An `InferenceData` under ArviZ 0.x, and a `DataTree` under 1.x."""
        return export.to_arviz(self)

    def check(self) -> checks.Checks:
        """Posterior predictive checks, with a remedy for each that fails."""
        return checks.check(self)

    def evidence(self) -> checks.Evidence:
        """The evidence against a constant rate."""
        return checks.evidence(self)

    def plot(self, ax: Any = None, **options: Any) -> Any:
        """The rate over time with its bands, or a map of its mean. Returns the axes."""
        from gpcox import plots

        return (plots.rate if len(self.grid.shape) == 1 else plots.mean_map)(self, ax, **options)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one netCDF file, atomically, that `gpcox.load` and ArviZ both open."""
        storage.save(self, path)

    def __repr__(self) -> str:
        return tables.describe(self)

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(repr(self))}</pre>"


def load(path: str | os.PathLike[str]) -> Posterior:
    """Read a file that `Posterior.save` wrote."""
    return Posterior(**storage.read(path))
