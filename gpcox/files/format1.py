"""Convert a file of format 1, which held the attributes of that release's classes."""

import json
from typing import Any

import numpy as np

from gpcox.files.schema import make

# By class of format 1: its kind in format 2, and the attributes that format 2 names otherwise.
_RENAMED = {
    "Axis": ("axis", {}),
    "Frame": ("frame", {"centre": "projection_centre"}),
    "Window": ("window", {}),
    "Counts": ("bins", {"cuts": "edges", "live": "live_share", "weighted": "per_exposure"}),
    "Events": ("events", {"x": "points", "member": "group_index", "ticks": "rounding"}),
    "Diagnostics": ("verdict", {}),
    "Grid": ("grid", {}),
    "Slope": ("line", {"ndim": "axes"}),
    "Walk": ("walk", {"ndim": "axes"}),
    "Torus": ("hartley", {"rings": "axes"}),
    "Padded": ("padded_axis", {"size": "nodes"}),
    "Cycle": ("periodic_axis", {"size": "nodes"}),
    "Tiled": ("tiled_axis", {"size": "nodes"}),
}
_KEPT = (
    "grid parameters free prior_parameters covariance method seed chains sample_stats history "
    "diagnostics"
)


def _decode(node: Any, arrays: Any) -> Any:
    if isinstance(node, list):
        return tuple(_decode(part, arrays) for part in node)
    if not isinstance(node, dict):
        return node
    if "array" in node:
        return arrays[f"array_{node['array']}"].reshape(node["shape"])
    if "polygon" in node:
        import shapely

        return shapely.from_wkb(node["polygon"])
    values = {key: _decode(part, arrays) for key, part in node["dict"].items()}
    if node.get("class") not in _RENAMED:
        return values
    kind, names = _RENAMED[node["class"]]
    if kind == "bins" and values["weighted"]:  # an unknown exposure was held as 0
        unknown = (values["exposure"] == 0) & np.isnan(values["counts"])
        values["exposure"] = np.where(unknown, np.nan, values["exposure"])
    return make(kind, **{names.get(key, key): value for key, value in values.items()})


def _covariate(effect: dict[str, Any], old: dict[str, Any]) -> Any:
    values, edges = effect["values"] + effect["centre"], old["grid"].edges
    if effect["name"] == "intercept":
        return None
    if effect["on_bins"]:
        return make("per_bin", values=values, bins=old["data"])
    reach = np.array([e[[0, -1]] + 1e-9 * np.ptp(e) * np.array([-1, 1]) for e in edges])
    values, axes = values.reshape(old["grid"].shape), tuple(range(len(edges)))
    return make("raster", values=values, axes=axes, edges=edges, reach=reach, degrees=False)


def fields(layout: str, arrays: Any) -> dict[str, Any]:
    """The fields of a `Fit`. Format 1 did not hold the model."""
    old = _decode(json.loads(layout), arrays)
    effects, bases = old["field"]["effects"], old["field"]["bases"]
    blocks = [
        make(
            "coefficient",
            component=effect["name"],
            basis=make("numbers", copies=1, names=(effect["name"],)),
            covariate_name=effect["name"],
            covariate=_covariate(effect, old),
            centre=effect["centre"],
        )
        for effect in effects
    ] + [make("field", component=name, basis=basis) for name, basis in zip(old["terms"], bases)]
    ends = np.cumsum([len(effects), *(basis.size for basis in bases)])
    likelihood = make("Poisson")
    if "dispersion" in old["parameters"]:
        likelihood = make("NegativeBinomial", dispersion=old["parameters"]["dispersion"])
    own = {"bins": old["data"], "events": old["events"], "pointwise": old["pointwise"]}
    return {key: old[key] for key in _KEPT.split()} | {
        "sources": (make("data_set", name="", prefix="", likelihood=likelihood, **own),),
        "blocks": tuple(blocks),
        "parts": (*old["slopes"].T[..., None], *np.split(old["latents"], ends, axis=1)[1:-1]),
        "spectra": (*np.ones((len(effects), len(old["slopes"]), 1)), *old["spectra"]),
    }
