import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro.infer import MCMC, NUTS
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process import kernels as sk

from gpcox import kernels as k
from gpcox.exact import LatentModel, Regression
from gpcox.exact.algebra import Sites, covariance


def test_derivative_blocks_and_their_gradients_match_closed_forms(x64, rng):
    x, scale, length = rng.normal(size=(5, 2)), 1.3, 0.8

    def blocks(logs):
        kernel = k.SquaredExponential(1.0, 1.0).replace(
            scale=jnp.exp(logs[0]), lengthscale=jnp.exp(logs[1])
        )
        pairs = [(None, 1), (0, 1), (1, 1)]
        return jnp.stack([covariance(kernel, Sites.of(x, i), Sites.of(x, j)) for i, j in pairs])

    d = (x[:, None] - x) / length
    r2 = (d**2).sum(-1)
    base, a, b = scale**2 * np.exp(-r2 / 2), d[..., 0], d[..., 1]
    values = np.stack([b / length, -a * b / length**2, (1 - b**2) / length**2]) * base
    by_length = values * r2 + base * np.stack(
        [-2 * b / length, 4 * a * b / length**2, (4 * b**2 - 2) / length**2]
    )
    logs = jnp.log(jnp.array([scale, length]))
    gradient = jax.jacfwd(blocks)(logs)
    np.testing.assert_allclose(blocks(logs), values, atol=1e-12)
    np.testing.assert_allclose(gradient[..., 0], 2 * values, atol=1e-12)
    np.testing.assert_allclose(gradient[..., 1], by_length, atol=1e-11)


@pytest.mark.parametrize("nu", [1.5, 2.5, 3.2])
@pytest.mark.slow
def test_slopes_inform_values_and_are_predicted(nu):
    x = np.linspace(0, 5, 40)
    kernel, y = k.Matern(1.0, 2.0, nu=nu), np.r_[0.0, np.cos(x)]
    model = Regression(kernel, np.r_[0, x], y, 1e-3, derivative=[None] + [0] * 40)
    np.testing.assert_allclose(model.predict(x)[0], np.sin(x), atol=0.03)
    middle, step = np.array([1.1, 3.3]), 1e-4
    difference = (model.predict(middle + step)[0] - model.predict(middle - step)[0]) / (2 * step)
    np.testing.assert_allclose(model.predict(middle, derivative=0)[0], difference, atol=1e-4)
    assert model.predict([99.0], derivative=0)[1][0] == pytest.approx(np.sqrt(nu / (nu - 1)) / 2)


@pytest.mark.parametrize(
    "kernel", [k.Matern12(1.0, 1.0), k.Brownian(1.0), k.Matern52() + k.WhiteNoise()]
)
def test_rough_kernels_have_no_derivatives(kernel):
    with pytest.raises(ValueError, match="too rough"):
        Regression(kernel, [1.0], [1.0], 0.1, derivative=0)


def test_repeated_inputs_without_noise():
    model = Regression(k.SquaredExponential(1.0, 1.0), [0, 0, 1, 1 + 1e-12], [1, 1, 2, 2], 0.0)
    mean, sd = model.predict([0.0, 1.0])
    np.testing.assert_allclose(mean, [1, 2], atol=1e-6)
    assert sd.max() < 1e-4


@pytest.mark.slow
def test_optimum_matches_scikit_learn_and_numpyro(rng, x64):
    x = rng.uniform(0, 10, 60)
    y = np.sin(x) + 0.2 * rng.normal(size=60)
    theirs = GaussianProcessRegressor(1.0 * sk.RBF() + sk.WhiteKernel(), alpha=0).fit(x[:, None], y)
    for model in (
        Regression(k.SquaredExponential(), x, y),
        Regression(k.SquaredExponential(1.0, 1.0), x, y, 0.5).optimize(),
    ):
        assert model.log_marginal_likelihood() == pytest.approx(
            theirs.log_marginal_likelihood_value_, abs=1e-3
        )
    priors = Regression(k.SquaredExponential(1.0, dist.LogNormal(0, 1)), x, y, dist.HalfNormal(1))
    mcmc = MCMC(NUTS(priors), num_warmup=100, num_samples=200, progress_bar=False)
    mcmc.run(jax.random.key(0))
    assert mcmc.get_samples()["noise"].mean() == pytest.approx(model.parameters["noise"], rel=0.1)


def test_draws_have_the_stated_moments():
    model, x = (
        Regression(k.Matern32(1.0, 1.0), [0, 1], [1, 2], 0.3, mean=0.5),
        np.linspace(-1, 2, 5),
    )
    draws = model.sample(x, 20_000)
    np.testing.assert_allclose(draws.mean(axis=0), model.predict(x)[0], atol=0.03)
    np.testing.assert_allclose(np.cov(draws.T), model.covariance(x), atol=0.03)
    np.testing.assert_allclose(np.cov(model.sample_prior(x, 20_000).T), model.kernel(x), atol=0.04)
    line = model.plot(x=x).lines[0]
    np.testing.assert_allclose(line.get_ydata(), model.predict(x)[0])


def test_latent_model_unbends_a_curve(rng):
    t = np.linspace(-1, 1, 40)
    y = np.column_stack([2 * t, np.sin(4 * t), np.cos(3 * t), t**2]) + 0.02 * rng.normal(
        size=(40, 4)
    )
    model = LatentModel(y, dims=1)
    assert abs(np.corrcoef(model.latent[:, 0], t)[0, 1]) > 0.98
    assert model.noise < 0.04
    assert len(model.plot(labels=t > 0).collections) == 2
