"""Save a fit as one netCDF file: ArviZ's groups, and a group `gpcox` with all the rest."""

import contextlib
import io
import json
import mmap
import os
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from gpcox.backend.arrays import in_float64
from gpcox.data.grid import subdivide
from gpcox.data.surfaces import Function, Raster
from gpcox.files import atomic, format1, schema
from gpcox.model.process import rebuild
from gpcox.posterior import export
from gpcox.posterior.posterior import Posterior

FORMAT = 2
_SEAL = b"gpcox CRC-32"
_PLAIN = (
    "found grid parameters free prior_parameters covariance method seed chains sample_stats history"
    " log_prior"
)
_DATES = {"units": "microseconds since 1970-01-01", "calendar": "proleptic_gregorian"}


def _describe(fit: Posterior) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    sampled = []

    def stand_in(function: Function) -> Raster:
        """A function's values at the very points at which the fit reads it."""
        sampled.append(function)
        edges = [subdivide(own, fit.canvas.samples) for own in fit.grid.edges]
        return function.raster or function.sampled(fit.data.frame, edges)

    write = schema.Writer(stand_in)
    terms = [
        dict(zip(("term", "latents", "amplitudes"), t))
        for t in zip(fit.blocks, fit.parts, fit.spectra)
    ]
    parts = {"data_sets": fit.sources, "terms": terms, "verdict": fit.diagnostics}
    parts |= {key: getattr(fit, key) for key in _PLAIN.split()}
    description = {key: write(value, key) for key, value in parts.items()} | {"model": None}
    if fit.model is not None and not sampled:
        order = [source.name for source in fit.model._specification.sources]
        with contextlib.suppress(schema.Unwritable):
            description["model"] = write(
                {"data_sets": order, "options": fit.model._description()}, "model"
            )
    return description, write.arrays


def _checksums(file: Any, names: Any) -> dict[str, int]:
    """The CRC-32 of each variable's bytes, and of the description's."""
    found = {"description": zlib.crc32(file["gpcox"].attrs["description"].encode())}
    for name in names:
        if name != "description":
            values = np.asarray(file[name][()])
            content: Any = (
                b"\0".join(values.flat) if values.dtype == object else np.ascontiguousarray(values)
            )
            found[name] = zlib.crc32(content)
    return found


@in_float64
def save(fit: Posterior, path: str | os.PathLike[str]) -> None:
    import h5py
    import xarray as xr

    path = Path(path).resolve()
    if not path.parent.is_dir():
        raise FileNotFoundError(f"The folder {path.parent} does not exist. Create it first.")
    description, arrays = _describe(fit)
    variables = {
        name: ([f"axis{i}_{n}" for i, n in enumerate(array.shape)], array)
        for name, array in arrays.items()
    }
    own = xr.Dataset(variables, attrs={"format": FORMAT, "description": json.dumps(description)})
    groups = export.groups(fit, fit.draws * fit.data.counts.size <= export.MAX_VALUES)
    for group, data in groups.items():  # xarray's own encoding fails for the earliest dates
        dated = {key: own for key, own in data.coords.items() if own.dtype.kind == "M"}
        groups[group] = data.assign_coords(
            {
                k: (v.dims, v.values.astype("M8[us]").astype(np.int64), _DATES)
                for k, v in dated.items()
            }
        )
    groups["gpcox"] = own
    # HDF5 crashes if a write to disk fails, so it writes to memory.
    memory = io.BytesIO()
    xr.DataTree.from_dict(groups).to_netcdf(memory, engine="h5netcdf")
    with h5py.File(memory, "r+") as file:
        names = [f"{group}/{name}" for group, data in groups.items() for name in data.variables]
        file["gpcox"].attrs["checksums"] = json.dumps(_checksums(file, names))
    seal = _SEAL + zlib.crc32(memory.getbuffer()).to_bytes(4)
    memory.seek(0, io.SEEK_END)
    memory.write(seal)
    atomic.write(path, memory.getbuffer())


def _check_seal(path: Path) -> None:
    """Damage can crash HDF5, so it must be found first. A file that HDF5 rewrote has no seal."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as whole:
        end = max(len(whole) - len(_SEAL) - 4, 1)
        sealed = end.to_bytes(8, "little") in whole[:64]  # HDF5's header says where its data end
        with memoryview(whole) as view:
            if sealed and whole[end:] != _SEAL + zlib.crc32(view[:end]).to_bytes(4):
                raise ValueError("its checksum is wrong")


def _fields(description: dict[str, Any], arrays: Any) -> dict[str, Any]:
    read = schema.Reader(arrays)
    parts = {key: read(node, key) for key, node in description.items() if key != "model"}
    blocks, latents, spectra = zip(*(term.values() for term in parts.pop("terms")))
    sources, model = parts.pop("data_sets"), None
    with contextlib.suppress(schema.Unwritable):  # only a refit needs the user's own kernel
        if (stored := read(description["model"], "model")) is not None:
            inputs = {s.name: s.data if s.events is None else s.events for s in sources}
            inputs = {name: inputs[name] for name in stored["data_sets"]}
            model = rebuild(inputs.get("", inputs), stored["options"])
    parts["diagnostics"] = parts.pop("verdict")
    return parts | {
        "sources": sources,
        "blocks": blocks,
        "parts": latents,
        "spectra": spectra,
        "model": model,
    }


def _read(file: Any) -> dict[str, Any] | int:
    """The fields of the fit in a file, or else the number of its newer format."""
    group = file["gpcox"]
    version = int(np.ravel(group.attrs["format"])[0])
    if version > FORMAT:
        return version
    arrays = {name: group[name][()] for name in group if not name.startswith(("axis", "size_"))}
    for name in arrays:  # netCDF has no booleans
        if group[name].attrs.get("dtype") == "bool":
            arrays[name] = arrays[name].astype(bool)
    if version == 1:
        return format1.fields(group.attrs["layout"], arrays)
    checksums = json.loads(group.attrs["checksums"])
    if wrong := [k for k, v in _checksums(file, checksums).items() if v != checksums[k]]:
        raise ValueError(f"the checksum of {wrong[0]} is wrong")
    return _fields(json.loads(group.attrs["description"]), arrays)


@in_float64
def load(path: str | os.PathLike[str]) -> Posterior:
    """Read the file that `Posterior.save` wrote to `path`."""
    import h5py

    if not Path(path).is_file():
        raise FileNotFoundError(f"There is no file {path}.")
    try:
        _check_seal(Path(path))
        with h5py.File(path, "r") as file:
            fields = _read(file)
    except schema.Unwritable as error:
        raise ValueError(f"{path} uses your own class {error}. Define it before loading.") from None
    except (OSError, LookupError, ValueError, TypeError, RuntimeError, AttributeError) as error:
        raise ValueError(
            f"{path} is truncated, damaged or not a gpcox posterior. "
            f"Load a whole file that Posterior.save wrote. ({error})"
        ) from None
    if isinstance(fields, int):
        raise ValueError(
            f"{path} has format {fields}, from a newer gpcox. This one reads up to format "
            f"{FORMAT}: upgrade gpcox."
        )
    return Posterior(**fields)
