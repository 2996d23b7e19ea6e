"""Weigh one optimum of the hyperparameters against another, by Laplace's method."""

import numpy as np
import scipy.linalg

from gpcox import cores
from gpcox.arrays import Array
from gpcox.inference.gaussian import Gaussian


def log_mass(fit: Gaussian, rng: np.random.Generator) -> float:
    """The log of the unnormalised posterior's integral round a fit, less the energy's constant."""
    energy = fit.problem.energy(fit.local.eta, fit.t) + fit.mean @ fit.mean / 2
    volume = np.linalg.slogdet(fit.covariance)[1] - log_determinant(fit, rng)
    return float(fit.problem.log_prior(fit.t) - energy + volume / 2)


def log_determinant(fit: Gaussian, rng: np.random.Generator) -> float:
    """Of the metric, by Lanczos quadrature on its twin that acts on the bins.

    There its logarithm is nearly banded, so probes whose bins lie far apart have little noise.
    """
    problem, tangent, root = fit.problem, fit.local.tangent, np.sqrt(fit.local.weights)
    seen = np.flatnonzero(root)
    count = min(len(seen), 61 if problem.width < 10_000 else 13)  # primes suit any row length
    probes = np.zeros((count, problem.bins))
    probes[np.arange(len(seen)) % count, seen] = rng.choice([-1.0, 1.0], len(seen))
    sizes = np.vecdot(probes, probes)

    def twin(y: Array) -> Array:
        return y + root * problem.push(tangent, fit.scale**2 * problem.pull(tangent, root * y))

    vector, previous = probes / np.sqrt(sizes)[:, None], 0.0
    diagonal, beside, estimate = [], [np.zeros(count)], np.inf
    for step in range(1, 1001):
        image = cores.in_pieces(twin, vector, problem.width) - beside[-1][:, None] * previous
        diagonal.append(np.vecdot(image, vector))
        image -= diagonal[-1][:, None] * vector
        beside.append(np.linalg.norm(image, axis=1))
        vector, previous = image / (beside[-1][:, None] + 1e-300), vector
        if step % 25 == 0:
            pairs = map(_quadrature, np.transpose(diagonal), np.transpose(beside[1:-1]))
            last, estimate = estimate, float(sizes @ list(pairs))
            if last - estimate < max(0.3, 1e-3 * estimate):  # it falls towards its limit
                break
    return estimate


def _quadrature(diagonal: Array, beside: Array) -> float:
    values, vectors = scipy.linalg.eigh_tridiagonal(diagonal, beside)
    return vectors[0] ** 2 @ np.log(np.maximum(values, 1))
