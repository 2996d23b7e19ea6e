"""Save a fit as one netCDF file: ArviZ's groups, and a group `gpcox` with all the rest.

That group holds the arrays as variables, and a JSON description of how they fit together.
"""

import dataclasses
import json
import os
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from gpcox.field import bases, effects, grid, model, rings, spectral
from gpcox.observations import axes, counts, events, windows
from gpcox.posterior import export
from gpcox.posterior.diagnostics import Diagnostics
from gpcox.posterior.fit import Fit

FORMAT = 1
# The only classes that a file can ask for. Their attributes' names are part of the format.
_CLASSES = {
    cls.__name__: cls
    for cls in (
        *(axes.Axis, axes.Frame, windows.Window, counts.Counts, events.Events, Diagnostics),
        *(grid.Grid, model.Field, effects.Effect, bases.Slope, bases.Walk),
        *(spectral.Torus, rings.Padded, rings.Cycle, rings.Tiled),
    )
}


def _encode(value: Any, arrays: list[np.ndarray]) -> Any:
    if isinstance(value, np.ndarray):
        arrays.append(value)
        return {"array": len(arrays) - 1, "shape": value.shape}
    if isinstance(value, tuple | list):
        return [_encode(part, arrays) for part in value]
    if isinstance(value, dict):
        return {"dict": {key: _encode(part, arrays) for key, part in value.items()}}
    if type(value).__name__ in _CLASSES:
        return {"class": type(value).__name__, **_encode(vars(value), arrays)}
    if hasattr(value, "wkb_hex"):
        return {"polygon": value.wkb_hex}
    return value.item() if isinstance(value, np.generic) else value


def _decode(node: Any, arrays: Any) -> Any:
    if isinstance(node, list):
        return tuple(_decode(part, arrays) for part in node)
    if not isinstance(node, dict):
        return node
    if "array" in node:
        return arrays[f"array_{node['array']}"].values.reshape(node["shape"])
    if "polygon" in node:
        import shapely

        return shapely.from_wkb(node["polygon"])
    values = {key: _decode(part, arrays) for key, part in node["dict"].items()}
    if "class" not in node:
        return values
    instance: Any = object.__new__(_CLASSES[node["class"]])
    instance.__dict__.update(values)
    return instance


def save(fit: Fit, path: str | os.PathLike[str]) -> None:
    import xarray as xr

    arrays: list[np.ndarray] = []
    layout = _encode({f.name: getattr(fit, f.name) for f in dataclasses.fields(Fit)}, arrays)
    own = xr.Dataset(
        {f"array_{i}": (f"size_{i}", array.ravel()) for i, array in enumerate(arrays)},
        attrs={"format": FORMAT, "layout": json.dumps(layout)},
    )
    groups = export.groups(fit, fit.draws * fit.data.counts.size <= export.MAX_VALUES)
    path = Path(path).resolve()
    if not path.parent.is_dir():
        raise FileNotFoundError(f"The folder {path.parent} does not exist. Create it first.")
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".gpcox-") as folder:
        draft = Path(folder, "posterior.nc")
        xr.DataTree.from_dict(groups | {"gpcox": own}).to_netcdf(draft, engine="h5netcdf")
        draft.replace(path)


def read(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The fields of the `Fit` in a file."""
    import xarray as xr

    if not Path(path).is_file():
        raise FileNotFoundError(f"There is no file {path}.")
    try:
        with xr.open_dataset(path, engine="h5netcdf", group="gpcox", decode_times=False) as own:
            version = int(own.attrs["format"])
            if version <= FORMAT:
                return _decode(json.loads(own.attrs["layout"]), own)
    except (OSError, KeyError, ValueError) as error:
        raise ValueError(
            f"{path} is truncated, damaged or not a gpcox posterior. "
            f"Load a whole file that Posterior.save wrote. ({error})"
        ) from None
    raise ValueError(
        f"{path} has format {version}, from a newer gpcox. This one reads up to format {FORMAT}: "
        "upgrade gpcox."
    )
