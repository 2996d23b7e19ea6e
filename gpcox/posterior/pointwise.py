"""Each bin's log likelihood, in a form from which leave-one-out scores can be trusted.

Importance sampling fails for a bin that sets much of its own rate. There the rate is integrated
out, over what the other bins and the draw's parameters say of it, as INLA does (Held, Schrödle and
Rue 2010). The other bins enter as Gaussian observations, matched to the draws.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import scipy.linalg
from scipy import sparse
from scipy.special import logsumexp

from gpcox.backend.arrays import in_float64
from gpcox.observation.predictor import Predictor, Sum
from gpcox.posterior import sequences
from gpcox.posterior.fit import Fit
from gpcox.terms.bases import Scalars

_LEVERAGE = 0.15  # the share of a bin's information that is its own, from which it is integrated
_DENSE = 3e7  # bins times latents, up to which dense algebra finds what the other bins say
_WORK, _MOST_DRAWS = 2e10, 48  # multiplications for that, and draws of the parameters
_NODES = np.linspace(-6, 6, 31)  # of the quadrature, in sd
_TIES = 0.02  # nats of jitter, since Pareto smoothing fails on ties


@in_float64
def log_likelihood(fit: Fit, expected: np.ndarray) -> np.ndarray:
    """(draws, observed bins), given their expected counts."""
    counts = fit.data.counts[fit.data.observed]
    values = fit.collect(lambda c: fit.log_density(counts, expected[c], c), len(counts))
    if fit.method not in ("prior", "map") and len(counts) and fit.cascade is None:
        _integrate(fit, counts, np.log(expected + 1e-300), values)
    if fit.cascade is not None and fit.events is not None:
        return _triggered(fit, expected)
    return values + _within_bins(fit, counts, expected) if fit.pointwise else values


def _integrate(fit: Fit, counts: np.ndarray, eta: np.ndarray, values: np.ndarray) -> None:
    """Replace the `values` of the bins that need it."""
    mean, variance = eta.mean(axis=0), eta.var(axis=0) + 1e-12
    nodes, shares = mean + np.outer([-1, 0, 1], np.sqrt(3 * variance)), np.array([1, 4, 1]) / 6

    def site(draw: int) -> tuple[np.ndarray, np.ndarray]:
        """Each bin's precision as a Gaussian observation, and its score."""
        likelihood = fit.likelihood(1, [draw])
        weights, score = (shares @ f(counts, nodes) for f in (likelihood.fisher, likelihood.score))
        return weights + 1e-12, score

    picks = np.linspace(0, fit.draws - 1, _MOST_DRAWS).astype(int)
    weights, score = np.mean([site(draw) for draw in picks[::8]], axis=0)
    if not (own := weights * variance > _LEVERAGE).any():
        return
    size = sum(part.shape[1] for part in fit.parts)
    if len(counts) * size > _DENSE or len(fit.sources) > 1 or fit.sources[0].observers:
        left = variance / np.maximum(1 - weights * variance, 0.05)  # by the draws' own moments
        cavities, picks = [(mean - left * score, left)], picks[:1]
    else:
        picks = picks[:: 1 + int(_MOST_DRAWS * len(counts) ** 2 * (size + len(counts)) / _WORK)]
        rows, middle = _linearised(fit)
        cavities = [
            _cavity(rows * _prior_sds(fit, draw), mean - middle, mean, *site(draw))
            for draw in picks
        ]
    scores = [
        _predictive(
            fit.likelihood(1, [draw]), counts[own], *(a[own] for a in (*cavity, mean, variance))
        )
        for draw, cavity in zip(picks, cavities)
    ]
    jitter = np.random.default_rng(0).uniform(-_TIES, _TIES, (fit.draws, 1))
    values[:, own] = _by_parameters(fit, picks, np.array(scores)) + jitter


def _linearised(fit: Fit) -> tuple[np.ndarray, np.ndarray]:
    """The observed bins' Jacobian in the coefficients, and what they add to `eta` a posteriori."""
    support, seen = fit.support(), np.flatnonzero(fit.data.observed)
    maps, on_bins = zip(*(block.at(support) or (None, False) for block in fit.blocks))
    total, some = Sum(support.binning, on_bins, (fit.data.rows, support.size)), slice(0, 200)
    parts = [
        block.basis.coefficients(x[some] * 1.0, a[some]).mean(axis=0, dtype=float)
        for block, x, a in zip(fit.blocks, fit.parts, fit.spectra)
    ]
    tangent = Predictor(maps, total, 0.0, None).linearise(parts)[1]
    units = 1.0 * (seen[:, None] == np.arange(fit.data.counts.size))
    pulled = [tangent.transpose(own) for own in np.array_split(units, 1 + len(seen) // 64)]
    found = [
        np.vstack(p) if p[0] is not None else np.zeros((len(seen), len(x)))
        for p, x in zip(zip(*pulled), parts)
    ]
    # The prior's mean is 0 for a field. The intercept's is taken at its fit, since it is vague.
    offsets = [x * (block.name != "intercept") for block, x in zip(fit.blocks, parts)]
    for block, own in zip(fit.blocks, offsets):
        if isinstance(block.basis, Scalars) and block.name != "intercept":
            own -= [np.mean(fit.prior_parameters[name]) for name in block.basis.names]
    rows = np.hstack(found)
    return rows, rows @ np.concatenate(offsets)


def _prior_sds(fit: Fit, draw: int) -> np.ndarray:
    return np.concatenate(
        [
            [np.std(fit.prior_parameters[name]) for name in b.basis.names]
            if isinstance(b.basis, Scalars)
            else b.basis.coefficients(np.ones(b.basis.size), a[draw])
            for b, a in zip(fit.blocks, fit.spectra)
        ]
    )


def _cavity(rows: Any, prior: Any, mean: Any, weights: Any, score: Any) -> tuple[Any, Any]:
    """The mean and variance of each bin's `eta` given the rest (Sundararajan and Keerthi 2001)."""
    root, seen = np.sqrt(weights), mean + score / weights
    matrix = (root[:, None] * rows) @ (root[:, None] * rows).T + np.eye(len(rows))
    inverse = scipy.linalg.inv(matrix, overwrite_a=True, check_finite=False)
    kept = inverse.diagonal().clip(1e-12, 1 - 1e-12)
    return seen - inverse @ (root * (seen - prior)) / (root * kept), (1 / kept - 1) / weights


def _predictive(
    likelihood: Any, counts: Any, centre: Any, left: Any, mean: Any, variance: Any
) -> Any:
    """The log of the likelihood's integral over a normal, on nodes where the posterior lies."""
    eta = mean + np.sqrt(variance) * _NODES[:, None]
    density = np.asarray(likelihood.log_density(counts, eta)) - (eta - centre) ** 2 / left / 2
    step = np.sqrt(variance / left / (2 * np.pi)) * np.diff(_NODES)[0]
    return logsumexp(density, axis=0) + np.log(step)


def _by_parameters(fit: Fit, picks: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """From the scores of a few draws to those of all, by a regression on the parameters."""
    named = {n for b in fit.blocks if isinstance(b.basis, Scalars) for n in b.basis.names}
    columns = [fit.parameters[name] for name in fit.free if name not in named]
    x = np.column_stack([np.ones(fit.draws), *columns])
    x = np.log(x, out=x.copy(), where=(x > 0).all(axis=0))
    x = np.tanh((x - x.mean(axis=0)) / (x.std(axis=0) + 1e-12) / 2)  # so that none is wild
    x = 2 * (x - x[picks].mean(axis=0))
    slopes = np.linalg.solve(
        x[picks].T @ x[picks] + np.eye(x.shape[1]), x[picks].T @ (scores - scores.mean(0))
    )
    return scores.mean(axis=0) + x @ slopes


def _triggered(fit: Fit, expected: np.ndarray) -> np.ndarray:
    """The log of the whole rate at a bin's events, less its integral, given all before them."""
    events, size = fit.cascade.data, fit.data.counts.size
    homes = events.member.astype(int) * (size // fit.data.rows) + fit.data.locate(events.x)
    tally = sparse.csr_array(
        (np.ones(len(events)), (homes, np.arange(len(events)))), (size, len(events))
    )
    rates, tally = sequences.parts(fit), tally[fit.data.observed.ravel()]
    return fit.collect(lambda c: (tally @ np.log(sum(rates(c))).T).T - expected[c], len(events))


def _within_bins(fit: Fit, counts: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """The density of where each event lies within its bin, which the fit also saw."""
    assert fit.events is not None
    data, events, groups = fit.data, fit.events, fit.data.rows
    bins, cells = data.counts.size // groups, int(np.prod(fit.grid.shape))
    member, seen = events.member.astype(np.int64), data.observed.ravel()
    pairs = (member * bins + data.locate(events.x), member * cells + fit.grid.locate(events.x))
    tally = sparse.csr_array((np.ones(len(events)), pairs), (bins * groups, cells * groups))[seen]
    rates, effort = fit.cell_rates()[0], data.effort.ravel()[seen]

    def sample(chunk: slice) -> np.ndarray:
        log_rate = np.log(rates(chunk).reshape(-1, cells * groups) + 1e-300)
        return (tally @ log_rate.T).T - counts * np.log(expected[chunk] / effort + 1e-300)

    return fit.collect(sample, len(counts))
