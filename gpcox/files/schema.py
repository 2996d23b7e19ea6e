"""Format 2: a fit as a JSON description and named arrays. `docs/file-format.md` documents it.

`KINDS` is the whole vocabulary. It maps the file's names to the classes and attributes that stand
for them today, so the code can change while the format stays.
"""

from __future__ import annotations

import dataclasses
import datetime
import inspect
import re
from typing import Any

import jax
import numpy as np
import numpyro.distributions as dist

from gpcox import kernels
from gpcox.backend import maps
from gpcox.data import axes, counts, covariates, events, grid, surfaces, windows
from gpcox.kernels import algebra
from gpcox.model.specification import Options
from gpcox.observation import background, delay, detection, likelihoods, noise, observers, source
from gpcox.posterior.diagnostics import Diagnostics
from gpcox.terms import (
    base,
    bases,
    factor,
    gp,
    holidays,
    rings,
    season,
    slope,
    smooth,
    step,
    torus,
    trends,
)
from gpcox.triggering.likelihood import Cascade
from gpcox.triggering.response import Response, Triggering

_BLOCK = "component=name only basis"
_READER = f"{_BLOCK} covariate_name=label covariate"
_RING = "first spacing nodes=size"
_TREND = "copies axis axes=ndim origin distance"
KINDS: dict[str, tuple[type, str]] = {
    # The data.
    "data_set": (
        source.Source,
        "name prefix bins=data events pointwise likelihood observers cascade",
    ),
    "axis": (axes.Axis, "name unit origin zone"),
    "frame": (axes.Frame, "axes projection_centre=centre cylinder west crs"),
    "window": (windows.Window, "intervals polygon"),
    "bins": (
        counts.Counts,
        "frame window edges=cuts regions groups counts ranges exposure live_share=live "
        "exposure_surface=density per_exposure=weighted relative distances width labels=names "
        "reordered=shuffled",
    ),
    "events": (
        events.Events,
        "frame window points=x groups group_index=member trials left_out rounding=ticks "
        "exposure_surface=density marks unwatched",
    ),
    "per_bin": (covariates.PerBin, "values bins lasting levels"),
    "raster": (surfaces.Raster, "values axes edges reach degrees levels crs"),
    "grid": (grid.Grid, "edges"),
    # The fitted terms.
    "coefficient": (slope.Coefficient, f"{_READER} centre"),
    "levels": (factor.Levels, f"{_READER} levels"),
    "curve": (smooth.Curve, f"{_READER} quantiles"),
    "change": (step.Change, f"{_BLOCK} time"),
    "field": (gp.Field, f"{_READER} centre"),
    "season": (season.Repeating, f"{_READER} centre period"),
    "days": (holidays.Days, f"{_BLOCK} dates"),
    "unknown": (base.Unknown, _BLOCK),
    "numbers": (bases.Scalars, "copies names"),
    "normals": (bases.Independent, "copies count"),
    "hartley": (torus.Torus, "copies axes=rings"),
    "padded_axis": (rings.Padded, f"{_RING} cells stride cubic"),
    "periodic_axis": (rings.Cycle, f"{_RING} left share"),
    "tiled_axis": (rings.Tiled, f"{_RING} runs"),
    "line": (trends.Line, _TREND),
    "walk": (trends.Walk, _TREND),
    "harmonics": (season.Harmonics, "copies period phase start span to_cells axis axes=ndim sizes"),
    "sparse": (maps.Sparse, "rows columns entries shape size"),
    "cascade": (Cascade, "data response"),
    "response": (Response, " ".join(field.name for field in dataclasses.fields(Response))),
    "verdict": (Diagnostics, "converged problems notes prior_only facts"),
    "Background": (background.Background, "rate counts ratio effort level"),
    "Delay": (delay.Delay, "complete age triangle"),
    "Detection": (detection.Detection, "form scale shape width sightings"),
}
# The model is written with the public names of its classes and of their arguments.
_PUBLIC: list[Any] = [
    *(getattr(kernels, name) for name in kernels.__all__),
    *(algebra.Number, algebra.Sum, algebra.Product, algebra.Power, algebra.Expm1),
    *(slope.Slope, factor.Factor, factor.RegionEffect, smooth.Smooth, step.Step, gp.GP, gp.Varying),
    *(*noise.NAMED.values(), season.Season, holidays.Holidays, Triggering, Options),
]
KINDS |= {c.__name__: (c, " ".join(f.name for f in dataclasses.fields(c))) for c in _PUBLIC}
_NAMES = {cls: kind for kind, (cls, _) in KINDS.items()}
_OWN = (algebra.Kernel, likelihoods.Likelihood, observers.Observer)  # users may subclass these
_NUMPYRO = {"base_distribution": "base_dist"}  # arguments that NumPyro keeps under another name


class Unwritable(TypeError):
    """A value is, or holds, the user's own code."""


def keys(kind: str) -> dict[str, str]:
    """The file's keys, with the attribute that each stands for."""
    return {word.split("=")[0]: word.split("=")[-1] for word in KINDS[kind][1].split()}


def make(kind: str, **values: Any) -> Any:
    instance: Any = object.__new__(KINDS[kind][0])
    for key, attribute in keys(kind).items():
        if key in values:
            instance.__dict__[attribute] = values[key]
    for blank in {"priors", "response"} & getattr(instance, "__dataclass_fields__", {}).keys():
        instance.__dict__.setdefault(blank, None)  # only a fit under way needs these
    return instance


class Writer:
    """Turns values into JSON, and collects their `arrays`. `function` stands in for a function."""

    def __init__(self, function: Any) -> None:
        self.arrays: dict[str, np.ndarray] = {}
        self.function = function
        self._paths: dict[int, tuple[str, Any]] = {}  # with the object, so that its id stays taken

    def __call__(self, value: Any, path: str) -> Any:
        value = (
            np.asarray(value)
            if isinstance(value, jax.Array) or (hasattr(value, "to_numpy") and np.ndim(value))
            else value
        )
        if isinstance(value, datetime.date | np.datetime64):
            return {"kind": "date", "iso": str(value)}
        if isinstance(value, datetime.timedelta | np.timedelta64):
            return {"kind": "duration", "text": "{:f} {}".format(*axes.duration(value))}
        if isinstance(value, np.generic) or (isinstance(value, np.ndarray) and not value.ndim):
            value = value.item()
        if value is None or isinstance(value, str | int | float):
            return value
        if isinstance(value, np.ndarray) and value.dtype.kind in "fiub" and value.size:
            self.arrays[path] = value
            return {"kind": "array", "name": path}
        if isinstance(value, np.ndarray) and not value.size:
            return {"kind": "empty", "shape": value.shape, "type": value.dtype.str}
        if isinstance(value, tuple | list | range | np.ndarray):
            return [self(part, f"{path}.{i}") for i, part in enumerate(value)]
        if isinstance(value, dict):
            paths = (
                f"{path}.{key}" if re.fullmatch(r"[A-Za-z_]\w*", key, re.A) else f"{path}.{i}"
                for i, key in enumerate(value)
            )
            return {"kind": "table", "rows": dict(zip(value, map(self, value.values(), paths)))}
        if hasattr(value, "wkb_hex"):
            return {"kind": "polygon", "wkb": value.wkb_hex}
        if isinstance(value, surfaces.Function):
            return self(self.function(value), path)
        if id(value) in self._paths:
            return {"kind": "same", "as": self._paths[id(value)][0]}
        if isinstance(value, counts.Counts | surfaces.Raster | covariates.PerBin):
            self._paths[id(value)] = path, value
        head, attributes = self._describe(value)
        return head | {
            key: self(getattr(value, a), f"{path}.{key}") for key, a in attributes.items()
        }

    def _describe(self, value: Any) -> tuple[dict[str, str], dict[str, str]]:
        cls, name = type(value), type(value).__name__
        if cls in _NAMES:
            return {"kind": _NAMES[cls]}, keys(_NAMES[cls])
        if isinstance(value, _OWN):
            return {"kind": "own", "class": name}, {
                f.name: f.name for f in dataclasses.fields(value)
            }
        if found := [key for key, known in vars(dist.constraints).items() if known is value]:
            return {"kind": "constraint", "class": found[0]}, {}
        if _numpyro(name) is cls:
            arguments = [
                a
                for a in inspect.signature(cls.__init__).parameters
                if a not in ("self", "validate_args")
            ]
            if all(hasattr(value, _NUMPYRO.get(a, a)) for a in arguments):
                return {"kind": "numpyro", "class": name}, {
                    a: _NUMPYRO.get(a, a) for a in arguments
                }
        raise Unwritable(name)


def _numpyro(name: str) -> Any:
    found = getattr(dist, name, None) or getattr(dist.transforms, name, None)
    known = isinstance(found, type) and issubclass(
        found, dist.Distribution | dist.transforms.Transform
    )
    return found if known else None


def _own(name: str) -> Any:
    """The user's class of this name, if their program has defined one. Nothing is imported."""
    classes = list(_OWN)
    for cls in classes:
        classes += cls.__subclasses__()
    found = [cls for cls in classes if cls.__name__ == name]
    if not found:
        raise Unwritable(name)
    return found[-1]


class Reader:
    """The inverse of `Writer`."""

    def __init__(self, arrays: Any) -> None:
        self.arrays, self._made = arrays, dict[str, Any]()

    def __call__(self, node: Any, path: str) -> Any:
        if isinstance(node, list):
            return tuple(self(part, f"{path}.{i}") for i, part in enumerate(node))
        if not isinstance(node, dict):
            return node
        match node["kind"]:
            case "array":
                return self.arrays[node["name"]]
            case "empty":
                return np.empty(node["shape"], node["type"])
            case "date":
                import pandas as pd

                return pd.Timestamp(node["iso"])
            case "duration":
                return node["text"]
            case "polygon":
                import shapely

                return shapely.from_wkb(node["wkb"])
            case "table":
                return {key: self(part, f"{path}.{key}") for key, part in node["rows"].items()}
            case "same":
                return self._made[node["as"]]
            case "constraint":
                return vars(dist.constraints)[node["class"]]
        values = {k: self(v, f"{path}.{k}") for k, v in node.items() if k not in ("kind", "class")}
        if node["kind"] == "numpyro":
            return _numpyro(node["class"])(
                **{k: list(v) if type(v) is tuple else v for k, v in values.items()}
            )
        if node["kind"] == "own":
            return object.__new__(_own(node["class"])).replace(**values)
        return self._made.setdefault(path, make(node["kind"], **values))
