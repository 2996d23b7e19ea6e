import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
import shapely

import gpcox
from gpcox import kernels as k
from gpcox.backend.hartley import hartley
from gpcox.data.grid import Grid
from gpcox.data.windows import mesh
from gpcox.observation.binning import Binning
from gpcox.observation.likelihoods import NegativeBinomial, Poisson


class Cauchy(k.Stationary):
    def correlation(self, r):
        return jnp.power(1 + r**2, -2)


@pytest.mark.parametrize("shape", [(1,), (7,), (8,), (5, 6), (6, 5), (3, 4, 5)])
def test_hartley_is_the_cas_sum(shape, rng, x64):
    x, y = rng.normal(size=(2, *shape))
    waves = np.fft.fftn(x)
    np.testing.assert_allclose(hartley(x, len(shape)), waves.real - waves.imag, atol=1e-12)
    gradient = jax.grad(lambda y: (hartley(y, len(shape)) * x).sum())(jnp.asarray(y))
    np.testing.assert_allclose(gradient, waves.real - waves.imag, atol=1e-12)


def implied(model, rows):
    """The covariance of some cells with all cells, from the model's own linear map."""
    layout, total = model._first.layout, 0
    for basis, kernel in zip(layout.model.bases[1:], layout.model.kernels[1:]):

        def cells(xi, basis=basis, kernel=kernel):
            values = basis.cells(
                basis.shaped(basis.coefficients(xi, jnp.asarray(basis.spectrum(kernel))))
            )
            return jnp.broadcast_to(values[0], layout.plan.grid.shape).ravel()

        zero, pull = jax.vjp(cells, jnp.zeros(basis.size))
        total += jax.jit(jax.vmap(lambda i: cells(pull(zero.at[i].set(1))[0])))(rows)  # noqa: B023
    grid = layout.plan.grid
    return total, mesh([grid.centres(axis) for axis in range(len(grid.shape))])


MATERN = k.Matern32(1.3, 2.0)


@pytest.mark.parametrize(
    ("kernel", "shape", "grain"),
    [
        (k.SquaredExponential(1.3, 2.0), (31,), 1),
        (k.SquaredExponential(1.3, 0.1), (30,), 3),
        (k.Matern12(1.3, 40.0), (30,), 2),
        (k.Matern52(1.3, 25.0), (17,), 1),
        (k.Matern12(1.3, 3.0), (12, 7), 1),
        (k.Matern32(1.3, (1.0, 6.0)), (9, 16), 2),
        (k.Matern32(1.3, 30.0), (60, 50), 1),
        (k.Matern52(1.3, 3.0), (5, 6, 4), 1),
        (k.Matern32(1.3, 12.0), (12, 11, 10), 1),
        (k.Matern32(1.3, 0.3), (9000,), 1),
        (k.Matern(1.3, 2.0, nu=1.0), (20,), 1),
        (k.RationalQuadratic(1.3, 1.0, 1.5), (20,), 1),
        (Cauchy(1.3, 2.0), (20,), 1),
        (k.AR1(1.3, -0.7, 0.5), (20,), 1),
        (k.Periodic(1.3, 0.7, 3.3), (37,), 1),
        (k.Periodic(1.3, 0.7, 2.0), (40,), 1),
        (k.PeriodicExponential(1.3, 1.0, 3.3), (37,), 1),
        (k.Periodic(1.0, 0.7, 3.3) * MATERN, (37,), 1),
        (k.Periodic(1.0, 1.0, 3.3) * k.Periodic(1.0, 1.0, 1.9), (37,), 1),
        (k.Periodic(1.0, 1.0, 3.3, dims=0) * MATERN.on(1), (9, 8), 1),
        ((MATERN + k.Periodic(1.0, 1.0, 3.3)) ** 2, (20,), 1),
        (0.5 * MATERN.exp() + k.WhiteNoise(0.5), (20,), 1),
        (k.Constant(0.5) + 2 * k.Linear(0.2, 3.0) + k.Brownian(0.4, 0.0), (20,), 2),
        (k.Linear(0.2, (1.0, 2.0)) + MATERN.on(1), (5, 6), 1),
    ],
)
def test_implied_covariance_is_the_closed_form(kernel, shape, grain, x64):
    edges = tuple(np.linspace(0, 10 - 3 * axis, n + 1) for axis, n in enumerate(shape))
    model = gpcox.CoxProcess(gpcox.Counts(np.zeros(shape), edges), kernel, grain=grain)
    rows = np.linspace(0, np.prod(shape) * grain ** len(shape) - 1, 7).astype(int)
    covariance, x = implied(model, rows)
    exact = kernel(x[rows], x)
    np.testing.assert_allclose(covariance, exact, atol=0.01 * exact.max())


@pytest.mark.parametrize(
    ("kernel", "name"),
    [
        (MATERN.warp(np.tanh), "Warped"),
        (MATERN.modulate(np.cos), "Modulated"),
        (MATERN * k.Linear(), "Matern32 \\* Linear"),
        (k.Periodic(period=dist.LogNormal(0, 1)), "Periodic"),
    ],
)
def test_what_cannot_go_on_the_grid_is_named(kernel, name):
    with pytest.raises(ValueError, match=name):
        gpcox.CoxProcess(gpcox.Counts([1, 2], [0, 1, 2]), kernel)


@pytest.mark.parametrize("seed", range(6))
def test_binning_conserves_the_total(seed):
    rng = np.random.default_rng(seed)
    cells = (np.linspace(0, 1, 13), np.linspace(0, 2, 9))
    uneven = tuple(np.r_[0, np.sort(rng.uniform(0, e[-1], 4)), e[-1]] for e in cells)
    edges = [cells, (cells[0][::3], cells[1][::2]), uneven][seed % 3]
    window = shapely.Point(0.5, 1).buffer(0.45) if seed > 2 else None
    data = gpcox.Counts(np.zeros([len(e) - 1 for e in edges]), edges, window=window)
    rate = rng.lognormal(size=(1, 96))
    means = Binning.of(data, Grid(cells)).mean(rate)
    assert (means @ data.volume.ravel()) == pytest.approx(rate @ data.window.measure(cells).ravel())


def test_a_region_smaller_than_a_cell_keeps_its_area():
    regions = [
        shapely.box(0, 0, 5, 10),
        shapely.box(6, 0, 10, 10),
        shapely.box(5.5, 5, 5.501, 5.002),
    ]
    data = gpcox.Counts.in_regions([500, 400, 0], regions)
    expected = gpcox.CoxProcess(data, False, intercept=np.log(10)).prior(1).expected_counts()
    np.testing.assert_allclose(expected[0], [500, 400, 2e-5])


def test_likelihoods_match_scipy():
    from scipy import stats

    counts, mean = np.array([0.0, 1, 7, 1e6]), np.array([0.3, 2, 5, 1.001e6])
    np.testing.assert_allclose(
        Poisson().log_density(counts, np.log(mean)), stats.poisson.logpmf(counts, mean)
    )
    exact = stats.nbinom.logpmf(counts, 4, 4 / (4 + mean))
    np.testing.assert_allclose(NegativeBinomial(0.25).log_density(counts, np.log(mean)), exact)
