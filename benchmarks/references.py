"""Reference problems with exact posteriors, and the measures of a fit against them."""

import json
from pathlib import Path

import numpy as np

NAMES = ["coal_tutorial", "coal", "sparse", "influenza", "oklahoma", "dense", "finpines", "bei"]


def read(folder, name):
    return json.loads(Path(folder, f"{name}.json").read_text())


def model(reference):
    import numpyro.distributions as dist

    import gpcox

    priors, counts = reference["priors"], np.array(reference["counts"])
    edges = tuple(np.linspace(*b, n + 1) for b, n in zip(reference["bounds"], counts.shape))
    scale, length = (
        dist.LogNormal(priors[k]["loc"], priors[k]["sd"]) for k in ("log_scale", "log_lengthscale")
    )
    intercept = priors["intercept"]
    if isinstance(intercept, dict):
        intercept = dist.Normal(intercept["loc"], intercept["sd"])
    kernel = getattr(gpcox.kernels, reference["kernel"])(scale, length)
    data = gpcox.Counts(counts, edges)
    return gpcox.CoxProcess(data, kernel, intercept=intercept, grain=reference["grain"])


def measures(reference, expected, parameters):
    """The four measures, and the root mean square error of the 2.5% and 97.5% quantiles."""
    exact = reference["posterior"]
    bins = {key: np.array(value) for key, value in exact["log_expected"].items()}
    eta = np.log(expected)
    shifts, widths = [], []
    for key in exact.keys() - {"log_expected"}:
        draws = parameters[key.removeprefix("log_")]
        draws = np.log(draws) if key.startswith("log_") else draws
        shifts.extend(np.ravel(abs(draws.mean(0) - exact[key]["mean"]) / exact[key]["sd"]))
        widths.extend(np.ravel(draws.std(0) / exact[key]["sd"]))

    def error(values, key):
        return float(np.sqrt((((values - bins[key]) / bins["sd"]) ** 2).mean()))

    return {
        "mean error": error(eta.mean(axis=0), "mean"),
        "width": float(np.median(eta.std(axis=0) / bins["sd"])),
        "parameter shift": float(max(shifts)),
        "parameter width": float(max(widths, key=lambda width: abs(width - 1))),
        "2.5% error": error(np.quantile(eta, 0.025, axis=0), "q025"),
        "97.5% error": error(np.quantile(eta, 0.975, axis=0), "q975"),
    }


def passes(m):
    return (
        m["mean error"] <= 0.10
        and 0.92 <= m["width"] <= 1.08
        and m["parameter shift"] <= 0.4
        and 0.75 <= m["parameter width"] <= 1.25
    )
