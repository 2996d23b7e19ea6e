"""`MGVI` on the user's own models, against closed forms, quadrature and long NUTS runs."""

import jax
import jax.numpy as jnp
import models
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import references
from numpyro import handlers, sample
from numpyro.contrib.control_flow import scan
from scipy import stats

import gpcox
from gpcox.inference import settings
from gpcox.inference.standardise import from_normal
from gpcox.posterior.diagnostics import UntrustedFitWarning

KEY = jax.random.key(0)


def draws_of(model, *args, kind=gpcox.MGVI, count=3000):
    mgvi = kind(model)
    return mgvi.get_samples(KEY, mgvi.run(KEY, 20, *args, progress_bar=False).state, count)


def agrees(draws, mean, sd):
    assert (abs(draws.mean(axis=0) - mean) < 0.12 * sd).all()
    np.testing.assert_allclose(draws.std(axis=0), sd, rtol=0.08)


@pytest.mark.parametrize("name", ["eight_schools", "radon", "pumps", "mixture"])
def test_classic_models_meet_long_nuts(name):
    measures = models.measures(name)[0]
    assert references.passes(measures), measures


@pytest.mark.parametrize("kind", [gpcox.MGVI, gpcox.JointMGVI])
def test_a_linear_gaussian_model_is_exact(kind, rng, x64):
    design, y = rng.normal(size=(20, 4)), rng.normal(size=20)

    def model(design, y):
        b = sample("b", dist.Normal(1.0, 2.0).expand([4]))
        sample("y", dist.Normal(design @ b, 0.5), obs=y)

    covariance = np.linalg.inv(design.T @ design / 0.25 + np.eye(4) / 4)
    mean, mgvi = covariance @ (design.T @ y / 0.25 + 1 / 4), kind(model)
    state, loss = mgvi.update(mgvi.init(KEY, design, y))
    np.testing.assert_allclose(mgvi.centre(state)["b"], mean, atol=1e-6)
    draws = mgvi.get_samples(KEY, state, 8000)["b"]
    np.testing.assert_allclose(np.cov(draws.T), covariance, atol=0.06 * covariance.max())
    assert np.isfinite(loss)


@pytest.mark.parametrize(
    ("law", "prior"),
    [
        (lambda b: dist.NegativeBinomial2(jnp.exp(b), 3.0), dist.Gamma(2.0, 2.0)),
        (lambda b: dist.Laplace(b), dist.Beta(2.0, 2.0)),
        (lambda b: dist.Gamma(3.0, jnp.exp(b)), dist.TruncatedNormal(high=0.0)),
    ],
)
@pytest.mark.slow
def test_one_parameter_against_quadrature(law, prior, x64):
    y = law(0.7).sample(KEY, (10,))
    draws = draws_of(lambda: sample("y", law(sample("b", prior)), obs=y))["b"]
    grid = np.linspace(-4, 4, 4000)
    grid = grid[np.asarray(prior.support(grid))]
    weights = jax.nn.softmax(law(grid[:, None]).log_prob(y).sum(1) + prior.log_prob(grid))
    agrees(draws, weights @ grid, np.sqrt(weights @ (grid - weights @ grid) ** 2))


def test_latents_inside_scan():
    y = np.array([1.0, 2, 3, 4])

    def step(last, seen):
        now = sample("x", dist.Normal(last))
        sample("y", dist.Normal(now, 0.5), obs=seen)
        return now, None

    prior = np.minimum.outer(*[np.arange(1, 5)] * 2)
    covariance = np.linalg.inv(np.linalg.inv(prior) + 4 * np.eye(4))
    draws = draws_of(lambda: scan(step, 0.0, y))["x"]
    agrees(draws, covariance @ y * 4, np.sqrt(covariance.diagonal()))


def test_masks_scales_and_a_zero_sum():
    def model():
        with handlers.scale(scale=4.0):
            sample("scaled", dist.Normal())
        with numpyro.plate("pair", 2), handlers.mask(mask=np.array([True, False])):
            masked = sample("masked", dist.Normal())
        sample("y", dist.Normal(masked).to_event(1), obs=np.array([2.0, 2.0]))
        sample("sum", dist.ZeroSumNormal(1.0, (3,)))

    draws = draws_of(model)
    agrees(draws["scaled"], 0, 0.5)
    agrees(draws["masked"], [1, 2], np.array([0.5**0.5, 1]))
    agrees(draws["sum"], 0, np.full(3, (2 / 3) ** 0.5))
    np.testing.assert_allclose(draws["sum"].sum(axis=1), 0, atol=1e-9)
    with pytest.raises(ValueError, match="'scaled'"):
        gpcox.JointMGVI(model).init(KEY)


def test_draws_that_do_not_mix_are_reported(monkeypatch):
    for name, value in (("FIRST_LENGTH", 0.02), ("MOST_LENGTHENING", 1.0), ("LONGEST_RUN", 1)):
        monkeypatch.setattr(settings, name, value)
    with pytest.warns(UntrustedFitWarning, match="not settled"):
        draws_of(lambda: sample("x", dist.Normal()))


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (dist.Gamma(3.0, 2.0), stats.gamma(3, scale=0.5)),
        (dist.TruncatedNormal(high=0.0), stats.truncnorm(-np.inf, 0)),
        (dist.LogNormal(1.0, 0.5), stats.lognorm(0.5, scale=np.e)),
    ],
)
def test_priors_map_to_standard_normals(ours, theirs, x64):
    z, both = (
        jnp.linspace(-4, 4, 8),
        jax.jit(jax.vmap(jax.value_and_grad(lambda z: from_normal(ours, z)))),
    )
    (values, slopes), exact = both(z), theirs.ppf(stats.norm.cdf(z))
    np.testing.assert_allclose(values, exact, rtol=1e-6)
    np.testing.assert_allclose(slopes, stats.norm.pdf(z) / theirs.pdf(exact), rtol=1e-5)
    assert np.isfinite(both(3 * z)[0]).all()


@pytest.mark.parametrize(
    ("kind", "site"),
    [
        (gpcox.MGVI, lambda: sample("odd", dist.Poisson(1.0))),
        (gpcox.MGVI, lambda: numpyro.param("odd", 1.0)),
        (gpcox.JointMGVI, lambda: sample("odd", dist.Dirichlet(np.ones(3)))),
        (gpcox.JointMGVI, lambda: numpyro.factor("odd", 1.0)),
    ],
)
def test_refusals_name_the_site(kind, site):
    def model():
        sample("y", dist.Normal(sample("b", dist.Normal())), obs=0.0)
        site()

    with pytest.raises(ValueError, match="'odd'"):
        kind(model).init(KEY)
