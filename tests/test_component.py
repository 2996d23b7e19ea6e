"""`SpectralGP` in the user's own models, against the kernel's closed form."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro import handlers
from numpyro.infer import Predictive
from scipy import stats

import gpcox
from gpcox import SpectralGP
from gpcox import kernels as k

KEY = jax.random.key(0)


def prior(model, count=6000):
    return Predictive(model, num_samples=count)(KEY)


def test_it_serves_twice_in_one_model():
    x = np.linspace(0, 1, 12)
    gp = SpectralGP(k.Matern52(dist.HalfNormal(1.0), 0.3), x)
    draws = prior(lambda: gp("f") + gp("g"))
    assert draws.keys() == {"f", "f_scale", "f_latent", "g", "g_scale", "g_latent"}
    both = np.cov(np.hstack([draws["f"], draws["g"]]).T)
    np.testing.assert_allclose(both, np.kron(np.eye(2), k.Matern52(1.0, 0.3)(x)), atol=0.12)


@pytest.mark.parametrize("ndim", [1, 2, 3])
def test_irregular_points_have_the_kernels_covariance(ndim, rng):
    x, kernel = rng.random((15, ndim)), k.Matern52(1.0, 0.3)
    gp = SpectralGP(kernel, x)

    def field(latents):
        return handlers.substitute(gp, {"f_latent": latents})("f")

    size = handlers.trace(handlers.seed(gp, 0)).get_trace("f")["f_latent"]["value"].size
    rows = jax.jit(jax.jacrev(field))(np.zeros(size))
    np.testing.assert_allclose(rows @ rows.T, kernel(x), atol=0.03)


@pytest.mark.parametrize("length", [3.0, "72 hours"])
def test_lengths_on_dates_are_days(length):
    gp = SpectralGP(k.Matern32(1.0, length), pd.date_range("2020", periods=40))
    field = prior(lambda: gp("f"), 500)["f"]
    assert np.mean(field[:, 1:] * field[:, :-1]) / np.mean(field**2) == pytest.approx(
        0.885, abs=0.02
    )


def test_a_length_scale_that_the_grid_cannot_hold_is_reported(rng):
    for points in (1e9 * np.arange(50), 1e9 * rng.random(50)):
        with pytest.raises(ValueError, match="cannot hold"):
            SpectralGP(k.Matern32(1.0, 3.0), points)
    gp = SpectralGP(k.Matern32(1.0, dist.LogNormal(0, 0.2)), 20 * rng.random(50))
    assert not gp.audit("f", {"f_lengthscale": np.ones(99)})
    assert "too coarse" in gp.audit("f", {"f_lengthscale": np.full(99, 0.02)})[0]


@pytest.mark.parametrize("pooled", [False, True])
def test_a_plate_of_fields_goes_on_beyond_its_range(pooled):
    x, new = np.linspace(0, 10, 30), np.array([4.4, 10, 10.5, 12, 60])
    gp = SpectralGP(k.Matern32(dist.LogNormal(0, 0.01), 2.0), x)

    def model(at=None):
        shared = gp.parameters("f") if pooled else None
        with numpyro.plate("site", 2):
            gp("f", shared, at=at)

    fitted = prior(model, 1000)
    assert fitted["f"].shape == (1000, 2, 30) and fitted["f_scale"].ndim == 2 - pooled
    later = Predictive(model, fitted)(KEY, new)["f"]
    both = np.concatenate([fitted["f"][..., -4:], later], axis=-1)
    exact = k.Matern32(1.0, 2.0)(np.r_[x[-4:], new])
    np.testing.assert_allclose(np.cov(both.reshape(2000, -1).T), exact, atol=0.1)
    assert abs(np.corrcoef(later[..., -1].T)[0, 1]) < 0.1


def test_integrals_and_the_likelihood_of_a_rate_that_the_user_built(rng, x64):
    edges, exposure = np.array([0.0, 1, 3, 7]), np.array([1.0, 2, 3])
    gp = SpectralGP(k.Matern32(1.0, 1.0), gpcox.Counts([1, np.nan, 50], edges, exposure=exposure))
    exact = np.diff(edges**2) / 2
    np.testing.assert_allclose(gp.integrate(gp.points), exact * exposure, rtol=0.01)
    np.testing.assert_allclose(gp.integrate(gp.points, [1, 3]), exact[1], rtol=0.01)

    def density(gp, log_rate):
        site = handlers.trace(gp.observe).get_trace("y", log_rate)["y"]
        return site["fn"].log_prob(site["value"])

    counts = stats.poisson.logpmf([1, 50], [2, 24]).sum()
    assert density(gp, np.log(2) + 0 * gp.points) == pytest.approx(counts)
    times = rng.uniform(0, 7, 40)
    gp = SpectralGP(k.Matern32(1.0, 1.0), gpcox.Events(times, (0, 7)))
    gain = density(gp, gp.points / 7) - density(gp, 0 * gp.points)
    assert gain == pytest.approx(times.sum() / 7 - 7 * (np.e - 1) + 7, abs=0.05)


def test_points_at_the_ends_of_the_range_can_be_fitted_and_none_beyond():
    gp = gpcox.SpectralGP(gpcox.kernels.Matern32(1.0, 4.0), np.arange(20.0))

    def slope(at):
        def first(scale):
            latents = {"f_latent": scale * jax.numpy.ones(gp._bases[0].size)}
            with numpyro.handlers.seed(rng_seed=0), numpyro.handlers.substitute(data=latents):
                return gp("f", at=at)[0]

        return jax.grad(first)(1.0)

    assert np.isfinite(slope([0, 19]))
    with pytest.raises(ValueError, match="not fitted"):
        slope([25])
