"""A fit as the groups of an ArviZ container."""

from typing import Any

import numpy as np

from gpcox.posterior.fit import Fit
from gpcox.posterior.pointwise import log_likelihood
from gpcox.posterior.tables import places

MAX_VALUES = 20_000_000  # in each array with a value per draw and bin


def groups(fit: Fit, per_bin: bool = True) -> dict[str, Any]:
    """Observations lie on one flat dimension, `bin`, without the unobserved bins."""
    import xarray as xr

    seen, frame = fit.data.observed.ravel(), fit.data.frame
    columns = {key: _plain(column)[seen] for key, column in places(fit.data).items()}
    series = len(frame.axes) == 1 and fit.data.groups is None
    centres = frame.axes[0].decode(fit.data.centres[:, 0])
    coords = {"bin": _plain(centres)[seen] if series else np.flatnonzero(seen)}
    coords |= {f"bin_{_safe(key)}": ("bin", column) for key, column in columns.items()}

    def dataset(values: dict[str, np.ndarray], chains: int, along: str = "") -> Any:
        variables = {}
        for name, value in values.items():
            value = value.reshape(chains, len(value) // chains, *value.shape[1:])
            dims = ("chain", "draw", along or f"{_safe(name)}_axis")[: value.ndim]
            variables[_safe(name)] = (dims, value)
        data = xr.Dataset(variables, coords if along else {}, {"inference_library": "gpcox"})
        return data.assign_coords({d: np.arange(n) for d, n in data.sizes.items() if d != "bin"})

    result = {
        "posterior": dataset({name: fit.parameters[name] for name in fit.free}, fit.chains),
        "prior": dataset({name: fit.prior_parameters[name] for name in fit.free}, 1),
        "observed_data": xr.Dataset(
            {"counts": ("bin", fit.data.counts.ravel()[seen].astype(np.int64))}, coords
        ),
    }
    if fit.log_prior:
        result["log_prior"] = dataset(fit.log_prior, fit.chains)
    if fit.sample_stats:
        result["sample_stats"] = dataset(fit.sample_stats, fit.chains)
    if per_bin:
        expected = fit.collect(fit.expected(fit.data.observed), len(seen))
        own = fit.expected_counts().reshape(fit.draws, -1)[:, seen]
        result["predictions"] = dataset({"expected": own}, fit.chains, "bin")
        for name, values in (
            ("posterior_predictive", fit.sample_counts(expected, 0)),
            ("log_likelihood", log_likelihood(fit, expected)),
        ):
            result[name] = dataset({"counts": values}, fit.chains, "bin")
    return result


def _plain(column: Any) -> np.ndarray:
    """netCDF holds no time zones, so zoned dates go as UTC. Mixed labels go as text."""
    column = np.asarray(column.tz_convert(None) if hasattr(column, "tz_convert") else column)
    return column.astype(str) if column.dtype == object else column


def _safe(name: str) -> str:
    """A slash would start a netCDF group."""
    return name.replace("/", "_per_")


def to_arviz(fit: Fit) -> Any:
    import arviz
    import xarray as xr

    if int(arviz.__version__.split(".")[0]) >= 1:
        return xr.DataTree.from_dict(groups(fit))
    return arviz.InferenceData(**groups(fit))
