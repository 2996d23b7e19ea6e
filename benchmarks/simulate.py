"""Fresh problems with a known truth, made without gpcox."""

import numpy as np
from scipy import fft


def field(shape, lengthscale, rng, nu=1.5):
    """A Matern field of scale 1, with the length scale in cells."""
    padded = [fft.next_fast_len(int(n + 6 * lengthscale)) for n in shape]
    lags = np.ix_(*[np.minimum(np.arange(n), n - np.arange(n)) for n in padded])
    z = np.sqrt(2 * nu * sum(lag**2.0 for lag in lags)) / lengthscale
    kernel = np.exp(-z) * {0.5: 1, 1.5: 1 + z, 2.5: 1 + z + z**2 / 3}[nu]
    amplitude = np.sqrt(np.maximum(fft.rfftn(kernel).real, 0))
    values = fft.irfftn(amplitude * fft.rfftn(rng.standard_normal(padded)), padded)
    return values[tuple(map(slice, shape))]


def problem(shape, lengthscale, median, seed=0):
    """In the form of a reference problem, padded by a quarter for the peers."""
    rng = np.random.default_rng(seed)
    truth = median * np.exp(field(shape, lengthscale, rng))
    return {
        "counts": rng.poisson(truth),
        "truth": truth,
        "bounds": [[0, n] for n in shape],
        "kernel": "Matern32",
        "grain": 1,
        "priors": {
            "intercept": {"loc": np.log(median), "sd": 1.0},
            "log_scale": {"loc": 0.0, "sd": 0.7},
            "log_lengthscale": {"loc": np.log(lengthscale), "sd": 0.7},
        },
        "sampler": {"padded_cells": [n * 5 // 4 for n in shape]},
    }
