import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import special
from sklearn.gaussian_process import kernels as sk

from gpcox import kernels as k
from gpcox.priors.prior import Prior

PAIRS = [
    (k.SquaredExponential(1.0, 0.7), sk.RBF(0.7), 2),
    (k.SquaredExponential(1.0, (0.7, 2.0)), sk.RBF([0.7, 2.0]), 2),
    (k.Matern12(2.0, 0.7), 4 * sk.Matern(0.7, nu=0.5), 2),
    (k.Matern32(1.0, 0.7), sk.Matern(0.7, nu=1.5), 3),
    (k.Matern52(1.0, 0.7), sk.Matern(0.7, nu=2.5), 1),
    *[(k.Matern(1.0, 0.7, nu=nu), sk.Matern(0.7, nu=nu), 2) for nu in (0.3, 1.0, 3.7, 12.0)],
    (k.RationalQuadratic(1.0, 0.7, 1.3), sk.RationalQuadratic(0.7, 1.3), 2),
    (k.Periodic(1.0, 0.8, 1.7), sk.ExpSineSquared(0.8, 1.7), 1),
    (k.Constant(1.5), sk.ConstantKernel(2.25), 1),
    (k.Linear(1.0) + 0.25, sk.DotProduct(0.5), 2),
    (k.Matern32(1.0, 1.0) + k.WhiteNoise(0.3), sk.Matern(1.0) + sk.WhiteKernel(0.09), 1),
    (3 * k.Matern32(1.0, 1.0) * k.Linear(1.0), 3 * sk.Matern(1.0) * sk.DotProduct(0), 2),
    ((k.Matern32(1.0, 1.0) + 1) ** 2, (sk.Matern(1.0) + 1) ** 2, 2),
]


@pytest.mark.parametrize(("ours", "theirs", "ndim"), PAIRS)
def test_regression_agrees_with_scikit_learn(ours, theirs, ndim, rng):
    from sklearn.gaussian_process import GaussianProcessRegressor

    from gpcox.exact import Regression

    x, new, y = rng.normal(size=(30, ndim)), rng.normal(size=(9, ndim)), rng.normal(size=30)
    reference = GaussianProcessRegressor(theirs, alpha=0.09, optimizer=None).fit(x, y)
    model = Regression(ours, x, y, noise=0.3)
    np.testing.assert_allclose(ours(x, new), theirs(x, new), atol=1e-9)
    np.testing.assert_allclose(model.predict(new), reference.predict(new, True), atol=1e-8)
    np.testing.assert_allclose(
        model.covariance(new), reference.predict(new, False, True)[1], atol=1e-8
    )
    expected = reference.log_marginal_likelihood_value_
    assert model.log_marginal_likelihood() == pytest.approx(expected, abs=1e-8)


@pytest.mark.parametrize("nu", [0.1, 0.8, 1.01, 2.0, 40.0])
def test_matern_of_any_order_is_the_bessel_form(nu):
    z = np.sqrt(2 * nu) * (r := np.geomspace(1e-3, 20, 200))
    bessel = 2 ** (1 - nu) / special.gamma(nu) * z**nu * special.kv(nu, z)
    np.testing.assert_allclose(k.Matern(1.0, 1.0, nu=nu)(r, [0.0])[:, 0], bessel, atol=1e-9)


def test_closed_forms_of_the_other_families():
    x = np.arange(1.0, 6)
    lag = abs(x[:, None] - x)
    np.testing.assert_allclose(k.AR1(2.0, -0.6)(x), 4 * (-0.6) ** lag)
    np.testing.assert_allclose(k.Brownian(2.0)(x), 4 * np.minimum.outer(x, x))
    rough = np.exp(-2 * abs(np.sin(np.pi * lag / 3)) / 0.5)
    np.testing.assert_allclose(k.PeriodicExponential(1.0, 0.5, 3.0)(x), rough)


def test_algebra(rng):
    x, base = rng.normal(size=(6, 3)), k.Matern52(1.2, 0.9)
    np.testing.assert_allclose(base.exp()(x), np.exp(base(x)))
    np.testing.assert_allclose(base.on(0, 2)(x), base(x[:, [0, 2]]))
    np.testing.assert_allclose(base.warp(jnp.tanh)(x), base(np.tanh(x)))
    np.testing.assert_allclose(base.warp(np.tanh).on(1)(x), base(np.tanh(x[:, 1])))
    modulated = base.modulate(lambda p: p[..., 0] ** 2)
    np.testing.assert_allclose(modulated(x), np.outer(x[:, 0], x[:, 0]) ** 2 * base(x))
    np.testing.assert_allclose((np.float64(2) * base + base)(x), 3 * base(x))


@pytest.mark.parametrize("seed", range(10))
def test_random_combinations_are_positive_semidefinite(seed):
    rng = np.random.default_rng(seed)
    pool = [pair[0] for pair in PAIRS[2:]] + [
        k.AR1(1.0, -0.5),
        k.PeriodicExponential(1.0, 1.0, 2.0),
    ]
    a, b, c = (pool[i] for i in rng.integers(len(pool), size=3))
    values = np.linalg.eigvalsh((a * b + c**2)(rng.normal(size=25)))
    assert values.min() > -1e-9 * values.max()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: k.Matern32(-1.0), "scale=-1"),
        (lambda: k.AR1(1.0, 1.5), "rho"),
        (lambda: k.Periodic(), "needs a period"),
        (lambda: k.Matern32()([0.0]), "scale=None"),
        (lambda: k.Matern32() ** 0.5, "whole number"),
        (lambda: -1 * k.Matern32(), "positive number"),
        (lambda: k.Matern32(1.0, (1.0, 2.0))([0.0]), "2 length scales for 1 axes"),
    ],
)
def test_bad_kernels_are_refused(build, message):
    with pytest.raises(ValueError, match=message):
        build()


@pytest.mark.parametrize(
    "law",
    [dist.LogNormal(1.0, 0.5), dist.Gamma(3.0, 2.0), dist.Uniform(1.0, 4.0), dist.HalfNormal(2.0)],
)
def test_a_prior_keeps_its_mean_in_standard_coordinates(law, x64):
    prior, t = Prior.of("p", law, 0.0, np.inf), np.linspace(-8, 8, 4001)
    density = np.exp(-(t**2) / 2)
    assert np.average(prior.value(t), weights=density) == pytest.approx(float(law.mean), rel=1e-3)
    np.testing.assert_allclose(prior.coordinate(prior.value(t[1000:3000])), t[1000:3000], atol=1e-6)
