"""Do the chains agree, and how many independent draws are theirs worth?

Traces have shape (chains, steps, quantities). Ranks, folding and the tails' effective sample size
follow Vehtari and others (2021). Many short chains get the nested R-hat of Margossian and others.
"""

import math

import numpy as np
from numpyro.diagnostics import effective_sample_size, split_gelman_rubin
from scipy.special import ndtri

from gpcox.inference import settings


def _scores(trace: np.ndarray) -> np.ndarray:
    flat = np.ascontiguousarray(trace.reshape(-1, trace.shape[-1]).T)
    ranks = np.array([np.sort(row).searchsorted(row) for row in flat])
    return ndtri((ranks.T + 0.5) / flat.shape[1]).reshape(trace.shape)


def _nested(trace: np.ndarray) -> np.ndarray:
    """The spread between sets of chains that shared a start, or between early and late steps."""
    _, steps, size = trace.shape
    sets = trace.reshape(settings.SUPERCHAINS, -1, size)
    halves = trace[:, : steps // 2 * 2].swapaxes(0, 1).reshape(2, -1, size)
    ratios = [s.mean(1).var(0, ddof=1) / s.var(1, ddof=1).mean(0) for s in (sets, halves)]
    return np.sqrt(1 + np.maximum(*ratios))


def _effective(trace: np.ndarray) -> np.ndarray:
    """A negative estimate means draws so anticorrelated that they beat independent ones."""
    size, total = effective_sample_size(trace), trace.shape[0] * trace.shape[1]
    return np.where(size < 0, total, np.minimum(size, total))


def strangeness(trace: np.ndarray) -> np.ndarray:
    """Each draw's mean squared distance from the posterior mean, in sd."""
    return ((trace - trace.mean((0, 1))) ** 2 / (trace.var((0, 1)) + 1e-300)).mean(axis=-1)


def measure(trace: np.ndarray, named: int, nested: bool) -> dict[str, float]:
    """The worst figures over the quantities, of which the first are `named` and the rest rates."""
    total = trace.shape[0] * trace.shape[1]
    width_error = strangeness(trace[..., named:]).mean(axis=1).std() / math.sqrt(len(trace)) / 2
    fixed = (np.ptp(trace, axis=(0, 1)) == 0) & (np.arange(trace.shape[-1]) >= named)
    scores = _scores(trace[..., ~fixed]) if (~fixed).any() else np.zeros((*trace.shape[:2], 0))
    scores[..., ~np.isfinite(trace[..., ~fixed]).all(axis=(0, 1))] = np.nan
    both = np.concatenate([scores, _scores(abs(scores))], axis=-1) if scores.size else scores
    bulk = _effective(scores)
    tails = np.concatenate([sign * scores[..., :named] > ndtri(0.95) for sign in (1, -1)], axis=-1)
    return {
        "r_hat": float((_nested if nested else split_gelman_rubin)(both).max(initial=1)),
        "parameter_ess": float(bulk[:named].min(initial=total)),
        "rate_ess": float(bulk[named:].min(initial=total)),
        "tail_ess": float(_effective(tails * 1.0).min(initial=total)),
        "usual_rate_ess": float(np.quantile(bulk[named:], 0.2)) if bulk[named:].size else total,
        "width_error": float(width_error),
    }


def least_effective(draws: int) -> float:
    """The effective draws that every quantity needs."""
    limit = settings.EFFECTIVE_DRAWS
    return float(np.clip(limit * draws / 1000, settings.LEAST_EFFECTIVE, limit))


def shortfall(facts: dict[str, float], draws: int) -> float:
    """How many times longer a run must be to pass the verdict, and be as precise as its draws."""
    least, rate = least_effective(draws), settings.RATE_DRAWS * draws / facts["usual_rate_ess"]
    parameter = settings.PARAMETER_DRAWS * draws / facts["parameter_ess"]
    width = (facts["width_error"] / settings.WIDTH_ERROR) ** 2 * draws / 1000
    needs = [
        (facts["r_hat"] - 1) / (settings.R_HAT - 1),
        least / min(facts["parameter_ess"], facts["rate_ess"]),
        settings.TAIL_SHARE * least / facts["tail_ess"],
        min(max(rate, parameter, width), settings.PRECISION_STEPS * draws / facts["steps"]),
    ]
    return float(np.nan_to_num(np.max(needs), nan=np.inf))
