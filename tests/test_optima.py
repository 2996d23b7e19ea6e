"""Data that a slow rate with noise and a fast rate without it both explain."""

import numpy as np
import numpyro.distributions as dist
import pytest
from conftest import approximate

import gpcox
from gpcox import kernels as k
from gpcox.inference import optima
from gpcox.model import starts
from gpcox.model.search import Search

X = np.arange(300) + 0.5
KERNEL = k.Matern32(dist.LogNormal(np.log(0.7), 1.0), dist.LogNormal(np.log(30), 1.3))


def rippled(height):
    rng = np.random.default_rng(0)
    log_rate = 7 + 0.2 * np.sin(X / 40) + height * np.sin(X / 1.5) + 0.06 * rng.normal(size=300)
    counts = gpcox.Counts(rng.poisson(np.exp(log_rate)), np.arange(301.0))
    return gpcox.CoxProcess(counts, KERNEL, likelihood="negative-binomial")


def log_odds_of_fast(counts):
    """By quadrature over the parameters. Counts this large have normal logarithms."""
    level, lengths = np.log(counts) - np.log(counts).mean(), np.geomspace(0.5, 600, 40)
    scales, noises = np.geomspace(0.02, 5, 50)[:, None], np.geomspace(1e-5, 1, 100)
    prior = -(np.log(scales / 0.7) ** 2 + (np.log(noises / 0.1) / 2) ** 2) / 2
    masses = []
    for length in lengths:
        r = np.sqrt(3) * abs(X[:, None] - X) / length
        values, vectors = np.linalg.eigh((1 + r) * np.exp(-r))
        y, ones = level @ vectors, vectors.sum(0)
        variance = scales[..., None] ** 2 * values + noises[:, None] + np.mean(1 / counts)
        yy, yo, oo = ((a * b / variance).sum(-1) for a, b in ((y, y), (y, ones), (ones, ones)))
        density = prior - (np.log(variance).sum(-1) + yy - yo**2 / oo + np.log(oo)) / 2
        masses.append(np.logaddexp.reduce(density.ravel()) - (np.log(length / 30) / 1.3) ** 2 / 2)
    fast, slow = (np.logaddexp.reduce(part) for part in np.split(masses, [sum(lengths < 15)]))
    return fast - slow


@pytest.mark.parametrize("height, fast", [(0.085, False), (0.11, True)])
def test_the_fit_is_at_the_optimum_that_holds_the_mass(height, fast):
    model = rippled(height)
    odds, posterior = log_odds_of_fast(model.data.counts), model.fit(draws=200)
    assert odds > 6 if fast else odds < -6
    assert ((posterior.parameters["lengthscale"] < 15) == fast).all()
    assert posterior.diagnostics.ok


def test_two_optima_share_the_draws_by_their_mass():
    model = rippled(0.098)
    odds, posterior = log_odds_of_fast(model.data.counts), model.fit(draws=400)
    fast = (posterior.parameters["lengthscale"] < 15).mean()
    assert abs(odds) < 2
    assert np.log(fast / (1 - fast)) == pytest.approx(odds, abs=1)


def climb(model):
    search = Search(np.random.default_rng(0), 100)
    with np.errstate(all="ignore"):
        return search, search.climb(model._first)


@pytest.mark.parametrize("shape", [(40,), (400,), (20, 20)])
def test_log_determinant_against_dense_algebra(shape, x64, rng):
    counts = rng.poisson(300 * np.exp(np.sin(np.indices(shape).sum(0) / 3))).astype(float)
    counts[rng.random(shape) < 0.1] = np.nan
    data = gpcox.Counts(counts, tuple(np.arange(n + 1.0) for n in shape))
    centre = approximate(gpcox.CoxProcess(data, k.Matern32(1.0, 4.0)), rng).centre
    rows = centre.jacobian.apply(np.diag(centre.scale)) * np.sqrt(centre.weights)
    dense = np.linalg.slogdet(np.eye(counts.size) + rows.T @ rows)[1]
    assert optima.log_determinant(centre, rng) == pytest.approx(dense, abs=1.5)


def test_the_mass_of_events_does_not_depend_on_the_grid(x64, rng):
    events = gpcox.Events(100 * rng.beta(2, 4, 500), (0, 100))
    runs = [climb(gpcox.CoxProcess(events, bins=100, grain=grain)) for grain in (4, 13)]
    # One estimate has a noise of about half a nat.
    coarse, fine = (np.mean([search.log_mass(own) for _ in range(8)]) for search, own in runs)
    assert coarse == pytest.approx(fine, abs=1)


def test_a_second_start_shortens_only_the_axis_that_ripples(x64, rng):
    x, y = np.indices((40, 40))
    counts = rng.poisson(20 * np.exp(np.sin(x / 15) + 0.15 * np.sin(y + 7 * rng.random((40, 1)))))
    lengths = tuple(dist.LogNormal(np.log(20), 0.2) for _ in "xy")
    data = gpcox.Counts(counts, (np.arange(41.0),) * 2)
    _, attempt = climb(gpcox.CoxProcess(data, k.Matern32(1.0, lengths)))
    change = starts.shorter(attempt.layout, attempt.fit) - attempt.t
    assert change[0] == 0
    assert change[1] < -1
