"""Does the model suit the data? And is there any evidence that the rate varies?"""

from __future__ import annotations

import dataclasses
import textwrap
from typing import Any

import jax
import numpy as np
from scipy.special import kolmogorov, xlogy

from gpcox import cores
from gpcox.field.likelihoods import NegativeBinomial, Poisson
from gpcox.posterior.fit import Fit

ALARM = 0.005  # the tail probability under which a check fails


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Checks:
    """Posterior predictive checks. Each pair holds, per draw, the data's value and a replica's."""

    dispersion: tuple[np.ndarray, np.ndarray]  # the mean squared Pearson residual
    zeros: tuple[np.ndarray, np.ndarray]  # the number of empty bins
    residuals: np.ndarray  # observed less expected counts, NaN where not observed
    variances: np.ndarray  # of those
    rescaled: np.ndarray | None  # sorted gaps between events, uniform if the model is right
    p_values: dict[str, float]  # of a replica as extreme as the data
    problems: tuple[str, ...]

    @property
    def ok(self) -> bool:
        return not self.problems

    def __repr__(self) -> str:
        lines = self.problems or ["The counts scatter as the model expects."]
        return "\n".join(textwrap.fill(line, 96) for line in lines)


def check(fit: Fit) -> Checks:
    seen, noise = fit.data.observed, _typical_noise(fit)
    counts, expected = fit.data.counts[seen], fit.expected(seen)
    mean = fit.average(fit.expected())
    # A mode has one draw, and a huge grid needs few.
    picks = np.linspace(0, fit.draws - 1, int(np.clip(2e7 / len(counts), 20, 1000))).astype(int)

    def replicate(part: int) -> np.ndarray:
        likelihood, rng = fit.likelihood(2, parts[part]), np.random.default_rng([fit.seed, 4, part])
        means = expected(parts[part]) + 1e-300
        replicas, variance = likelihood.sample(rng, means), means * likelihood.excess(means)
        spreads = [((y - means) ** 2 / variance).mean(axis=1) for y in (counts, replicas)]
        return np.array([*spreads, (replicas == 0).sum(axis=1)])

    size = fit.chunks(seen.size)[0].stop
    parts = np.split(picks, range(size, len(picks), size))
    with cores.quiet():
        own, replicated, empty = np.hstack(cores.each(replicate, range(len(parts))))
    dispersion = own, replicated
    zeros = np.full(len(picks), (counts == 0).sum()), empty.astype(int)
    p_values = {
        "overdispersion": float((dispersion[1] >= dispersion[0]).mean()),
        "underdispersion": float((dispersion[1] <= dispersion[0]).mean()),
        "zeros": float((zeros[1] >= zeros[0]).mean()),
    }
    rescaled, distance = _rescaled_gaps(fit), 0.0
    if rescaled is not None:
        distance = abs(rescaled - (np.arange(len(rescaled)) + 0.5) / len(rescaled)).max()
        p_values["rescaling"] = float(kolmogorov(distance * np.sqrt(len(rescaled))))
    failed = {name for name, p in p_values.items() if p < ALARM}
    poisson = type(noise) is Poisson
    remedy = "Use likelihood='negative-binomial'." if poisson else "Add covariates or a season."
    lead, problems = f"The {'Poisson' if poisson else 'negative binomial'} assumption fails:", []
    if "overdispersion" in failed:
        ratio = dispersion[0].mean() / dispersion[1].mean()
        problems.append(f"{lead} counts vary {ratio:.1f} times as much as it allows. {remedy}")
    elif poisson and _chases_noise(fit, mean[seen]):
        problems.append(f"{lead} the fitted rate jumps from bin to bin to absorb noise. {remedy}")
    if "underdispersion" in failed:
        problems.append(f"{lead} counts are more regular than chance, so the bands are too wide.")
    if "zeros" in failed:
        problems.append(
            f"{lead} {zeros[0][0]} bins are empty, where it expects {zeros[1].mean():.0f}. "
            f"Mark bins that were not observed as NaN. {remedy}"
        )
    if "rescaling" in failed and distance > 0.02:
        problems.append(
            "Events are not independent given the rate: they bunch or keep apart at short "
            f"lags. Count them in wider bins. {remedy}"
        )
    residuals = np.where(seen, fit.data.counts - mean, np.nan)
    return Checks(
        dispersion, zeros, residuals, mean * noise.excess(mean), rescaled, p_values, tuple(problems)
    )


def _typical_noise(fit: Fit) -> Poisson:
    return jax.tree.map(np.median, fit.likelihood(1))


def _chases_noise(fit: Fit, means: np.ndarray) -> bool:
    """A GP with a short enough length scale passes any dispersion check, by fitting the noise."""
    if not fit.covariance or fit.data.regions is not None or fit.data.frame.time is None:
        return False
    axis = fit.data.frame.time
    if len(fit.data.cuts[axis]) < 20:
        return False
    width = np.median(np.diff(fit.data.cuts[axis]))
    curve = np.median(fit.covariance["posterior"][axis], axis=0)
    one, four = (
        curve[0] - np.interp(n * width, fit.covariance["lags"][axis], curve) for n in (1, 4)
    )
    return bool(one > 0.4 * four and one * np.median(means) > 0.3)


def _rescaled_gaps(fit: Fit) -> np.ndarray | None:
    """Measured in expected events, a Poisson process has standard exponential gaps."""
    if fit.events is None or len(fit.grid.shape) > 1 or not fit.pointwise:
        return None
    events, edges = fit.events.spread(), fit.grid.edges[0]
    clock, gaps = events.window.elapsed(0, edges), []
    for group, rate in enumerate(fit.average(fit.rates(by_cell=True))):
        cumulative = np.r_[0, np.cumsum(rate * np.diff(clock))] * events.trials
        times = events.window.elapsed(0, events.x[events.member == group, 0])
        gaps.append(np.diff(np.interp(times, clock, cumulative), prepend=0))
    pooled = np.concatenate(gaps)
    return np.sort(-np.expm1(-pooled[:: 1 + len(pooled) // 100_000])) if len(pooled) else None


@dataclasses.dataclass(frozen=True, repr=False)
class Evidence:
    """`p_value` is the share of constant-rate simulations that look as uneven as the data."""

    p_value: float

    def __repr__(self) -> str:
        if self.p_value > 0.05:
            return f"The data are compatible with a constant rate (p = {self.p_value:.2f})."
        strength = "strong" if self.p_value <= 0.005 else "some"
        bound = "≤" if self.p_value <= 0.001 else "="
        return f"There is {strength} evidence that the rate varies (p {bound} {self.p_value:.3f})."


def evidence(fit: Fit) -> Evidence:
    """A Monte Carlo test on the deviance of the counts, pooled in blocks of every size."""
    data, rng, simulations = fit.data, np.random.default_rng(fit.seed), 999
    groups, ndim = fit.field.shape[0], len(data.cuts)
    counts, effort = (
        np.where(data.observed, a, 0).reshape(groups, -1) for a in (data.counts, data.effort)
    )
    low, high = np.array(data.window.bounds).T
    place, depth = np.clip((data.centres - low) / (high - low), 0, 1 - 1e-9), max(1, 8 // ndim)
    block = np.ravel_multi_index((place * 2**depth).astype(int).T, [2**depth] * ndim)
    deviances = np.zeros((depth, simulations + 1))
    for seen, weight in zip(counts, effort):
        if not seen.any():
            continue
        mean = weight / weight.sum() * seen.sum()
        observed, expected, square = (
            np.bincount(block, a, 2 ** (depth * ndim)) for a in (seen, mean, mean**2)
        )
        shares: Any = np.tile(expected, (simulations, 1))
        if isinstance(noise := _typical_noise(fit), NegativeBinomial):
            spread = noise.dispersion * square / np.maximum(expected, 1e-150) ** 2 + 1e-12
            shares *= rng.gamma(1 / spread, spread, shares.shape)
        replicas = rng.multinomial(int(seen.sum()), shares / shares.sum(axis=1, keepdims=True))
        table = np.vstack([observed, replicas, expected])
        for level in range(depth):
            pooled = table.reshape(len(table), *[2 ** (level + 1), 2 ** (depth - level - 1)] * ndim)
            pooled = pooled.sum(tuple(range(2, 2 * ndim + 1, 2))).reshape(len(table), -1)
            deviances[level] += xlogy(pooled[:-1], pooled[:-1] / (pooled[-1] + 1e-300)).sum(axis=1)
    centre, sd = deviances.mean(axis=1, keepdims=True), deviances.std(axis=1, keepdims=True)
    worst = ((deviances - centre) / (sd + 1e-9)).max(axis=0)
    return Evidence(float((worst >= worst[0] - 1e-6).mean()))
