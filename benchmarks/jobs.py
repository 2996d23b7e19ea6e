"""One timed job in this process. `speed.py` runs each in a fresh one, and reads its last line."""

import time

START = time.perf_counter()

import json  # noqa: E402
import resource  # noqa: E402
import sys  # noqa: E402

import numpy as np  # noqa: E402
import references  # noqa: E402
import simulate  # noqa: E402

SIMULATED = {
    "65,536": ((65_536,), 200, 5),
    "256 x 256": ((256, 256), 15, 2),
    "512 x 512": ((512, 512), 25, 2),
    "262,144": ((262_144,), 200, 5),
    "1,048,576": ((1_048_576,), 200, 5),
    "1024 x 1024": ((1024, 1024), 25, 2),
    "32 x 32 x 64": ((32, 32, 64), 5, 5),
    "64 x 64 x 64": ((64, 64, 64), 5, 5),
    "128 x 128 x 64": ((128, 128, 64), 5, 5),
}


def timed(function, *args, **options):
    start = time.perf_counter()
    result = function(*args, **options)
    return time.perf_counter() - start, result


def finish(function, argument):
    import jax

    return jax.block_until_ready(function(argument))


def cold(folder, name, tool):
    """From the first import to the expected counts, less the time to make the data."""
    made = name in SIMULATED
    making, problem = (
        timed(simulate.problem, *SIMULATED[name]) if made else timed(references.read, folder, name)
    )
    draws, result = 100 if made else 1000, {}
    if tool.startswith("gpcox"):
        method = "nuts" if tool == "gpcox-nuts" else "mgvi"
        fit = references.model(problem).fit(method, draws=draws, progress=False)
        expected, parameters = fit.expected_counts(), fit.parameters
    else:
        import peers

        expected, parameters = getattr(peers, tool)(problem, draws)
    result["seconds"] = time.perf_counter() - START - making
    result["GB"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    if not made:
        result["ess"] = least_ess(expected, parameters, 4 if tool == "gpcox-nuts" else 1)
        return result | references.measures(problem, expected, parameters)
    sample = np.log(expected.reshape(draws, -1)[:, ::37] / problem["truth"].ravel()[::37])
    low, high = np.quantile(sample, [0.05, 0.95], axis=0, method="weibull")
    return result | {
        "scale": np.quantile(parameters["scale"], [0.025, 0.975]).tolist(),
        "error": float(np.sqrt(np.mean(sample.mean(axis=0) ** 2))),
        "cover": float(np.mean((low < 0) & (high > 0))),
        "cells": expected[0].size,
    }


def transforms(_, name):
    """The transforms of a fit in NumPy, per draw, and their share of its processor time."""
    import scipy.fft

    model, calls = references.model(simulate.problem(*SIMULATED[name])), []

    def counted(x, *args, transform=scipy.fft.rfftn, **options):
        start = time.thread_time()
        result = transform(x, *args, **options)
        calls.append((x.size, time.thread_time() - start))
        return result

    scipy.fft.rfftn, start = counted, time.process_time()
    fit = model.fit(draws=100, progress=False)
    numbers, seconds = np.sum(calls, axis=0)
    return numbers / fit.blocks[-1].basis.size / 100, seconds / (time.process_time() - start)


def recovery(_, name):
    """Of 20 other simulations, the number whose 95% interval holds the true scale."""
    problems = (simulate.problem(*SIMULATED[name], seed) for seed in range(1, 21))
    scales = (references.model(p).fit(draws=100).parameters["scale"] for p in problems)
    return sum(bool(np.quantile(s, 0.025) < 1 < np.quantile(s, 0.975)) for s in scales)


def warm(folder, series):
    """Seconds a fit on new coal-sized data, once everything is compiled."""
    import peers

    import gpcox

    problem, rng = references.read(folder, "coal"), np.random.default_rng(0)
    mean = np.exp(problem["posterior"]["log_expected"]["mean"])
    problems = [problem | {"counts": rng.poisson(mean)} for _ in range(int(series))]
    references.model(problem).fit()
    loop = timed(lambda: [references.model(p).fit(progress=False).draws for p in problems[:40]])[0]
    many = timed(gpcox.fit_many, map(references.model, problems))[0]
    nuts = peers.nuts_sampler(problem, 1000)
    nuts(problem["counts"], 0)
    peer = np.mean([timed(nuts, p["counts"], 0)[0] for p in problems[:4]])
    times = {"loop": loop / len(problems[:40]), "fit_many": many / len(problems), "nuts": peer}
    return times, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def features(_, factor, kind):
    import features

    return features.run(int(factor), kind == "rough")


def least_ess(expected, parameters, chains):
    from numpyro.diagnostics import effective_sample_size

    columns = [parameters["scale"], parameters["lengthscale"], expected.reshape(len(expected), -1)]
    logs = np.log(np.column_stack(columns))
    ess = effective_sample_size(logs.reshape(chains, -1, logs.shape[1]))
    return float(ess[ess > 0].min())


def gradient(_, shape, lengthscale):
    """One gradient of a Poisson model on the component, and on HSGP at the same 1% error."""
    import jax
    import numpyro
    import numpyro.distributions as dist
    from numpyro.contrib.hsgp.approximation import hsgp_matern
    from numpyro.contrib.hsgp.laplacian import eigenfunctions
    from numpyro.contrib.hsgp.spectral_densities import diag_spectral_density_matern
    from numpyro.infer.util import initialize_model

    import gpcox

    jax.config.update("jax_enable_x64", True)
    shape, length = json.loads(shape), float(lengthscale)
    axes, prior = [np.arange(n) - (n - 1) / 2 for n in shape], dist.LogNormal(np.log(length), 0.1)
    x = np.stack(np.meshgrid(*axes, indexing="ij"), -1).reshape(-1, len(shape))
    ell, dim, rows = shape[0] / 2 + 2.5 * length, len(shape), np.arange(0, len(x), 97)
    exact = gpcox.kernels.Matern32(1.0, length)(x[rows], x)
    for m in np.geomspace(16, 2000, 50).astype(int).tolist():
        waves = eigenfunctions(x, ell, m)
        power = diag_spectral_density_matern(1.5, 1.0, length, ell, m, dim)
        if abs(waves[rows] * power @ waves.T - exact).max() < 0.01:
            break

    def stored():
        power = diag_spectral_density_matern(1.5, 1.0, numpyro.sample("l", prior), ell, m, dim)
        return waves @ (power**0.5 * numpyro.sample("beta", dist.Normal().expand([m**dim])))

    gp = gpcox.SpectralGP(gpcox.kernels.Matern32(1.0, prior), tuple(axes))
    result = {"basis": m**dim}
    fields = {
        "gpcox": lambda: gp("f").ravel(),
        "hsgp": lambda: hsgp_matern(x, 1.5, 1.0, numpyro.sample("l", prior), ell, m),
        "stored": stored,
    }
    for name, field in fields.items():

        def model(field=field):
            numpyro.sample("y", dist.Poisson(jax.numpy.exp(field())), obs=np.ones(len(x)))

        info = initialize_model(jax.random.key(0), model)
        slope = jax.jit(jax.grad(info.potential_fn))
        result[name] = min(timed(finish, slope, info.param_info.z)[0] for _ in range(50))
    return result


def regression(_):
    """Hyperparameters of an exact GP on 2,000 points, beside scikit-learn."""
    from sklearn.gaussian_process import GaussianProcessRegressor, kernels

    import gpcox

    rng = np.random.default_rng(0)
    x = rng.uniform(0, 30, (2000, 1))
    y = np.sin(x[:, 0]) + 0.3 * rng.normal(size=2000)
    ours = timed(gpcox.exact.Regression(gpcox.kernels.Matern52(), x, y).log_marginal_likelihood)
    peer = GaussianProcessRegressor(1.0 * kernels.Matern(nu=2.5) + kernels.WhiteKernel(), alpha=0)
    return {
        "gpcox": ours,
        "scikit-learn": (timed(peer.fit, x, y)[0], peer.log_marginal_likelihood_value_),
    }


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
