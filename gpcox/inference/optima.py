"""Weigh one optimum of the parameters against another, by Laplace's method."""

import jax
import numpy as np
import scipy.linalg

from gpcox.backend import cores
from gpcox.backend.arrays import Array
from gpcox.inference import settings
from gpcox.inference.gaussian import Centre, Gaussian
from gpcox.inference.problem import Draws


def log_mass(fit: Gaussian, rng: np.random.Generator) -> float:
    """The log of the unnormalised posterior's integral round a fit, less the energy's constant."""
    problem, t, _, mean, *_ = centre = fit.centre
    energy = problem.energy(centre.eta, t) + (mean @ mean + t @ t) / 2
    volume = np.linalg.slogdet(fit.marginal.covariance)[1] - log_determinant(centre, rng)
    return float(volume / 2 - energy)


def mixed(fits: list[Gaussian], runs: list[Draws], share: float, rng: np.random.Generator) -> Draws:
    """The first run's draws, with a `share` of them taken from the second optimum instead.

    Each run gives only draws from its own side, so that chains which cross are not counted twice.
    """
    first, second = (fit.centre.t for fit in fits)
    across = np.linalg.solve(sum(fit.marginal.covariance for fit in fits), second - first)
    far = [(run.t - (first + second) / 2) @ across > 0 for run in runs]
    if far[0].mean() > share / 2 or min(far[1].mean(), 1 - far[0].mean()) < share:
        return runs[0]  # its chains cross freely, or the second optimum does not hold its own
    count = round(share * len(far[0]))
    picks = [
        np.resize(rng.permutation(np.flatnonzero(side)), size)
        for side, size in ((~far[0], len(far[0]) - count), (far[1], count))
    ]
    order = rng.permutation(len(far[0]))
    t, latents, spectra = jax.tree.map(
        lambda a, b: np.concatenate([a[picks[0]], b[picks[1]]])[order],
        *((run.t, run.latents, run.spectra) for run in runs),
    )
    return Draws(t, latents, spectra, facts=runs[0].facts | {"second_optimum": share})


def log_determinant(centre: Centre, rng: np.random.Generator) -> float:
    """Of the metric, by Lanczos quadrature on its twin that acts on the bins.

    There its logarithm is nearly banded, so probes whose bins lie far apart have little noise.
    """
    traits, jacobian, root = centre.problem.traits, centre.jacobian, np.sqrt(centre.weights)
    seen = np.flatnonzero(root)
    count = min(len(seen), settings.LANCZOS_PROBES[traits.width >= 2 * settings.LARGE])
    probes = np.zeros((count, traits.bins))
    probes[np.arange(len(seen)) % count, seen] = rng.choice([-1.0, 1.0], len(seen))
    sizes = np.vecdot(probes, probes)

    def twin(y: Array) -> Array:
        return y + root * jacobian.apply(centre.scale**2 * jacobian.transpose(root * y))

    vector, previous = probes / np.sqrt(sizes)[:, None], 0.0
    diagonal, beside, estimate = [], [np.zeros(count)], np.inf
    for step in range(1, settings.SOLVE_LIMIT + 1):
        image = cores.in_pieces(twin, vector, traits.width) - beside[-1][:, None] * previous
        diagonal.append(np.vecdot(image, vector))
        image -= diagonal[-1][:, None] * vector
        beside.append(np.linalg.norm(image, axis=1))
        vector, previous = image / (beside[-1][:, None] + 1e-300), vector
        if step % 25 == 0:
            pairs = map(_quadrature, np.transpose(diagonal), np.transpose(beside[1:-1]))
            last, estimate = estimate, float(sizes @ list(pairs))
            # It falls towards its limit.
            if last - estimate < max(settings.MASS_ERROR, 1e-3 * estimate):
                break
    return estimate


def _quadrature(diagonal: Array, beside: Array) -> float:
    values, vectors = scipy.linalg.eigh_tridiagonal(diagonal, beside)
    return vectors[0] ** 2 @ np.log(np.maximum(values, 1))
