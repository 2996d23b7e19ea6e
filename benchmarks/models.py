"""`gpcox.MGVI` on ten classic models, against long NUTS runs and against plain NUTS's speed.

    python benchmarks/models.py [NAME ...] [--remake] [--speed]

The models are those of posteriordb and of NumPyro's examples, written from their mathematics, and
two that hold a `SpectralGP`. Each records what it predicts as `mean`. But for the eight schools
(Rubin 1981) and the pumps (Gaver and O'Muircheartaigh 1987), the data are simulated.
"""

import argparse
import json
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import references
from numpyro import deterministic, factor, plate, sample
from numpyro.contrib.control_flow import scan
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import MCMC, NUTS, init_to_median

import gpcox
from gpcox import kernels

STORE = Path(__file__).parent.parent / "tests" / "references" / "models.json"


def eight_schools(rng):
    y, error = np.array([[28.0, 8, -3, 7, -1, 1, 18, 12], [15, 10, 16, 11, 9, 11, 10, 18]])

    def model():
        mu, tau = sample("mu", dist.Normal(0, 5)), sample("tau", dist.HalfCauchy(5))
        with plate("school", 8):
            theta = deterministic("mean", mu + tau * sample("z", dist.Normal()))
            sample("y", dist.Normal(theta, error), obs=y)

    return model


def radon(rng):
    county, floor = rng.choice(85, 919, p=rng.dirichlet(np.ones(85))), rng.random(919) < 0.2
    y = rng.normal(
        rng.normal(1.5, 0.35, 85)[county] + rng.normal(-0.6, 0.3, 85)[county] * floor, 0.7
    )

    def model():
        mu_a, mu_b = (sample(name, dist.Normal(0, 10)) for name in ("mu_a", "mu_b"))
        sd_a, sd_b, sd = (sample(name, dist.HalfNormal(1)) for name in ("sd_a", "sd_b", "sd"))
        with plate("county", 85):
            a = deterministic("mean", mu_a + sd_a * sample("a", dist.Normal()))
            b = mu_b + sd_b * sample("b", dist.Normal())
        sample("y", dist.Normal(a[county] + b[county] * floor, sd), obs=y)

    return model


def volatility(rng):
    y = rng.standard_t(8, 400) * np.exp(np.cumsum(rng.normal(0, 0.06, 400)))

    def model():
        step, nu = sample("step", dist.Exponential(50)), sample("nu", dist.Exponential(0.1))
        level = deterministic("mean", step * sample("walk", dist.GaussianRandomWalk(1.0, 400)))
        sample("y", dist.StudentT(nu, 0, jnp.exp(level)), obs=y)

    return model


def latent_gp(rng):
    x = np.linspace(-10, 10, 11)
    y = rng.poisson(np.exp(2.5 + 1.5 * np.sin(x / 4)))

    def model():
        rho, alpha = sample("rho", dist.Gamma(25, 4)), sample("alpha", dist.HalfNormal(2))
        matrix = alpha**2 * jnp.exp(-(((x[:, None] - x) / rho) ** 2) / 2) + 1e-8 * np.eye(11)
        z = sample("z", dist.Normal().expand([11]))
        sample(
            "y",
            dist.Poisson(jnp.exp(deterministic("mean", jnp.linalg.cholesky(matrix) @ z))),
            obs=y,
        )

    return model


def pumps(rng):
    hours = np.array([94.3, 15.7, 62.9, 126, 5.24, 31.4, 1.05, 1.05, 2.1, 10.5])
    failures = np.array([5, 1, 5, 14, 3, 19, 1, 1, 4, 22])

    def model():
        alpha, beta = sample("alpha", dist.Exponential(1)), sample("beta", dist.Gamma(0.1, 1))
        rate = sample("rate", dist.Gamma(alpha, beta).expand([10]))
        deterministic("mean", jnp.log(rate))
        sample("y", dist.Poisson(rate * hours), obs=failures)

    return model


def mixture(rng):
    y = np.where(rng.random(300) < 0.6, rng.normal(-2.7, 1, 300), rng.normal(2.8, 1, 300))

    def model():
        centres = sample("mean", dist.TransformedDistribution(
            dist.Normal(0, 2).expand([2]).to_event(1), dist.transforms.OrderedTransform()
        ))  # fmt: skip
        sd, shares = (
            sample("sd", dist.HalfNormal(2)),
            sample("shares", dist.Dirichlet(np.full(2, 5.0))),
        )
        parts = jnp.log(shares) + dist.Normal(centres, sd).log_prob(y[:, None])
        factor("y", jax.nn.logsumexp(parts, axis=1).sum())

    return model


def fishing(rng):
    x = rng.normal(size=(250, 3)) * [1, 10, 0.1] + [0, 40, 0]
    y = rng.poisson(np.exp(x @ [0.5, 0.03, -2])) * (rng.random(250) > 0.3)

    def model():
        b, gate = sample("b", dist.StudentT(3, 0, 2.5).expand([3])), sample("gate", dist.Beta(1, 1))
        log_rate = deterministic("mean", sample("a", dist.Cauchy(0, 10)) + x @ b)
        sample("y", dist.ZeroInflatedPoisson(gate, jnp.exp(log_rate)), obs=y)

    return model


def state_space(rng):
    level = [0.0]
    for shock in rng.normal(0, 0.3, 80):
        level.append(0.8 * level[-1] + shock)
    y = rng.gamma(10, np.exp(level[1:]) / 10)

    def model():
        phi, sd = sample("phi", dist.Uniform(-1, 1)), sample("sd", dist.HalfNormal(1))
        shape = sample("shape", dist.LogNormal(2.3, 0.3))

        def step(last, seen):
            now = phi * last + sd * sample("shock", dist.Normal())
            sample("y", dist.Gamma(shape, shape / jnp.exp(now)), obs=seen)
            return now, now

        deterministic("mean", scan(step, 0.0, y)[1])

    return model


def source_over_background(rng):
    times = np.sort(rng.uniform(0, 100, 600))
    y = rng.poisson(300 * np.exp(0.6 * np.sin(times / 3) * np.cos(times / 7)) + 100)
    off = rng.poisson(1000, 600)
    gp = gpcox.SpectralGP(kernels.Matern32(dist.HalfNormal(1), dist.LogNormal(2, 0.5)), times)

    def model():
        background = sample("background", dist.LogNormal(4, 2))
        source = deterministic("mean", sample("level", dist.Normal(5, 2)) + gp("f"))
        sample("y", dist.Poisson(jnp.exp(source) + background), obs=y)
        sample("off", dist.Poisson(10 * background), obs=off)

    return model


def log_normal_map(rng):
    x = rng.random((400, 2))
    y = rng.lognormal(np.sin(7 * x[:, 0]) * np.cos(5 * x[:, 1]), 0.25)
    gp = gpcox.SpectralGP(kernels.Matern52(dist.HalfNormal(1), dist.LogNormal(-1.2, 0.25)), x)

    def model():
        field = deterministic("mean", sample("level", dist.Normal()) + gp("f"))
        sample("y", dist.LogNormal(field, sample("noise", dist.HalfNormal(1))), obs=y)

    return model


MODELS = [eight_schools, radon, volatility, latent_gp, pumps, mixture, fishing, state_space]
MODELS = {f.__name__: f for f in [*MODELS, source_over_background, log_normal_map]}


def build(name):
    return MODELS[name](np.random.default_rng(0))


def compared(draws):
    """Up to 50 of the predictions, and each scalar parameter, in logs if it is positive."""
    draws = {key: np.asarray(values, float) for key, values in draws.items()}
    found = {"log_expected": draws["mean"][:, :: 1 + draws["mean"].shape[1] // 50]}
    positive = {k for k, v in draws.items() if (v > 0).all() and v.std() > 0.1 * v.mean()}
    return found | {
        ("log_" + key if key in positive else key): np.log(values) if key in positive else values
        for key, values in draws.items()
        if values.ndim == 1
    }


def nuts(name, count=1000, **options):
    with jax.enable_x64(True):
        sampler = NUTS(build(name), init_strategy=init_to_median, **options)
        mcmc = MCMC(sampler, num_warmup=500, num_samples=count, progress_bar=False)
        mcmc.run(jax.random.key(0))
    found = compared(mcmc.get_samples())
    return found, min(effective_sample_size(values[None]).min() for values in found.values())


def exact(name):
    found, least = nuts(name, 3000 if name == "log_normal_map" else 6000, target_accept_prob=0.9)
    keys = ("mean", "sd", "q025", "q975")
    figures = {
        k: [v.mean(0), v.std(0), *np.quantile(v, [0.025, 0.975], 0)] for k, v in found.items()
    }
    posterior = {k: dict(zip(keys, np.round(own, 6).tolist())) for k, own in figures.items()}
    return {"posterior": posterior, "ess": round(least)}


def measures(name):
    mgvi, key = gpcox.MGVI(build(name)), jax.random.key(0)
    draws = mgvi.get_samples(key, mgvi.run(key, 20).state, 1000)
    expected, facts = np.exp(compared(draws)["log_expected"]), mgvi.diagnostics.facts
    found = references.measures(json.loads(STORE.read_text())[name], expected, draws)
    return found, min(facts["parameter_ess"], facts["rate_ess"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(MODELS))
    parser.add_argument("--remake", action="store_true", help="Only rerun the references.")
    parser.add_argument("--speed", action="store_true", help="Time plain NUTS too.")
    args = parser.parse_args()
    stored = json.loads(STORE.read_text()) if STORE.exists() else {}
    print("| model | mean error | width | parameter shift | parameter width | seconds | gain |")
    print("|---" * 7 + "|")
    for name in args.names:
        if args.remake:
            stored[name] = exact(name)
            STORE.write_text(json.dumps(stored))
            continue
        start = time.perf_counter()
        found, effective = measures(name)
        seconds, gain = time.perf_counter() - start, ""
        if args.speed:
            theirs = nuts(name)[1] / (time.perf_counter() - start - seconds)
            gain = f"{effective / seconds / theirs:.1f}x"
        cells = " | ".join(f"{value:.2f}" for value in list(found.values())[:4])
        print(f"| {name.replace('_', ' ')} | {cells} | {seconds:.1f} | {gain} |", flush=True)
