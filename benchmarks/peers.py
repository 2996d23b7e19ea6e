"""The reference model in plain JAX, fitted by NIFTy.re's MGVI and by NumPyro's NUTS."""

import jax
import jax.numpy as jnp
import numpy as np

CORRELATIONS = {
    "SquaredExponential": lambda r: jnp.exp(-(r**2) / 2),
    "Matern12": lambda r: jnp.exp(-r),
    "Matern32": lambda r: (1 + 3**0.5 * r) * jnp.exp(-(3**0.5) * r),
}


def forward(problem):
    """The latents' shapes, and a function from standard-normal latents to the model's values."""
    shape, grain, priors = np.shape(problem["counts"]), problem["grain"], problem["priors"]
    padded = tuple(problem["sampler"]["padded_cells"])
    steps = [(high - low) / n / grain for (low, high), n in zip(problem["bounds"], shape)]
    lags = [np.minimum(np.arange(n), n - np.arange(n)) * h for n, h in zip(padded, steps)]
    distance = np.sqrt(sum(lag**2 for lag in np.ix_(*lags)))
    free = [key for key, prior in priors.items() if isinstance(prior, dict)]

    def values(latents):
        p = priors | {key: priors[key]["loc"] + priors[key]["sd"] * latents[key] for key in free}
        scale, length = jnp.exp(p["log_scale"]), jnp.exp(p["log_lengthscale"])
        power = jnp.fft.fftn(CORRELATIONS[problem["kernel"]](distance / length)).real
        waves = jnp.fft.fftn(jnp.sqrt(jnp.maximum(power, 1e-12) / distance.size) * latents["xi"])
        field = (waves.real - waves.imag)[tuple(slice(n * grain) for n in shape)]
        cells = jnp.exp(p["intercept"] + scale * field) * np.prod(steps)
        blocks = cells.reshape([m for n in shape for m in (n, grain)])
        expected = blocks.sum(tuple(range(1, blocks.ndim, 2)))
        return expected, {"scale": scale, "lengthscale": length, "intercept": p["intercept"]}

    return dict.fromkeys(free, ()) | {"xi": padded}, values


def nuts_sampler(problem, draws, chains=1):
    """A function of (counts, seed) that compiles once. NumPyro's defaults, 500 warm-up steps."""
    import numpyro
    import numpyro.distributions as dist
    from numpyro.infer import MCMC, NUTS

    jax.config.update("jax_enable_x64", True)
    shapes, values = forward(problem)

    def model(counts):
        normal = {k: dist.Normal().expand(s).to_event(len(s)) for k, s in shapes.items()}
        expected, _ = values({key: numpyro.sample(key, prior) for key, prior in normal.items()})
        numpyro.sample("counts", dist.Poisson(expected), obs=counts)

    @jax.jit
    def run(counts, seed):
        options = {"num_chains": chains, "chain_method": "vectorized", "progress_bar": False}
        mcmc = MCMC(NUTS(model), num_warmup=500, num_samples=draws // chains, **options)
        mcmc.run(jax.random.key(seed), counts)
        return jax.vmap(values)(mcmc.get_samples())

    return lambda counts, seed: jax.tree.map(np.asarray, run(np.asarray(counts), seed))


def nuts(problem, draws):
    return nuts_sampler(problem, draws)(problem["counts"], 0)


def nifty(problem, draws):
    """15 iterations of 4 mirrored pairs, at the tolerances of NIFTy's introductory demo."""
    jax.config.update("jax_enable_x64", True)
    import nifty.re as jft

    shapes, values = forward(problem)
    domain = {key: jft.ShapeWithDtype(shape) for key, shape in shapes.items()}
    signal = jft.Model(lambda x: values(x)[0], domain=domain)
    likelihood = jft.Poissonian(np.array(problem["counts"])).amend(signal)
    keys = jax.random.split(jax.random.key(0), 3)
    start = 0.1 * jft.Vector(jft.random_like(keys[0], domain))
    solver = {"cg_name": None, "cg_kwargs": {"absdelta": 1e-5 * jft.size(start), "maxiter": 100}}
    newton = {"name": None, "xtol": 1e-4, "maxiter": 35, "cg_kwargs": {"name": None}}
    samples, _ = jft.optimize_kl(
        likelihood,
        start,
        n_total_iterations=15,
        n_samples=4,
        key=keys[1],
        draw_linear_kwargs=solver,
        kl_kwargs={"minimize_kwargs": newton},
        sample_mode="linear_resample",
    )

    @jax.jit
    def pair(key):
        residual, _ = jft.draw_linear_residual(
            likelihood, samples.pos, key, cg=jft.conjugate_gradient.static_cg, **solver
        )
        return values(samples.pos + residual), values(samples.pos - residual)

    results = [side for key in jax.random.split(keys[2], draws // 2) for side in pair(key)]
    return jax.tree.map(lambda *leaves: np.stack(leaves), *results)
