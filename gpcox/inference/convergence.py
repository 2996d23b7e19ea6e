"""Do the chains agree, and how many independent draws are theirs worth?

Traces have shape (chains, steps, quantities). Ranks, folding and the tails' effective sample size
follow Vehtari and others (2021). Many short chains are judged by their drift, and not by R-hat.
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


def _varying(trace: np.ndarray, named: int) -> np.ndarray:
    """The normal scores of the quantities, but for rates that are fixed. NaN for any that fail."""
    fixed = (np.ptp(trace, axis=(0, 1)) == 0) & (np.arange(trace.shape[-1]) >= named)
    scores = _scores(trace[..., ~fixed]) if (~fixed).any() else np.zeros((*trace.shape[:2], 0))
    scores[..., ~np.isfinite(trace[..., ~fixed]).all(axis=(0, 1))] = np.nan
    return scores


def r_hat(trace: np.ndarray, named: int) -> float:
    """Of long chains."""
    if not (scores := _varying(trace, named)).size:
        return 1.0
    return float(split_gelman_rubin(np.concatenate([scores, _scores(abs(scores))], -1)).max())


def drift(before: np.ndarray, trace: np.ndarray, named: int) -> dict[str, float]:
    """How a round of many chains differs from the one `before`, for the worst quantity.

    `drift` is the change in its mean or in its mean distance from the middle, in sd, beyond what
    chance gives. `memory` is the correlation between a chain's last values in the two.
    """
    scores, cut = _varying(np.hstack([before, trace]), named), before.shape[1]
    scores = np.concatenate([scores, abs(scores)], -1)
    change = scores[:, cut:].mean(1) - scores[:, :cut].mean(1)
    beyond = abs(change.mean(0)) - settings.CHANCE * change.std(0) / math.sqrt(len(trace))
    memory = 1 - (scores[:, -1] - scores[:, cut - 1]).var(0) / scores.var((0, 1)) / 2
    return {"memory": float(memory.max(initial=0)), "drift": float(beyond.max(initial=0))}


def widening(before: np.ndarray, trace: np.ndarray) -> float:
    """The largest growth of a log sd between rounds, less about a standard error."""
    growth = np.log(trace.std((0, 1)) / before.std((0, 1))).max(initial=0)
    return float(growth - 1 / math.sqrt(len(trace)))


def settled(facts: dict[str, float]) -> bool:
    return facts["memory"] <= settings.MEMORY and facts["drift"] <= settings.DRIFT


def _effective(trace: np.ndarray) -> np.ndarray:
    """A negative estimate means draws so anticorrelated that they beat independent ones."""
    count, total = len(trace), trace.shape[0] * trace.shape[1]
    if count >= settings.MANY_CHAINS:  # the scatter of their own means tells it directly
        return np.minimum(count * trace.var((0, 1)) / trace.mean(1).var(0), total)
    size = effective_sample_size(trace)
    return np.where(size < 0, total, np.minimum(size, total))


def strangeness(trace: np.ndarray) -> np.ndarray:
    """Each draw's mean squared distance from the posterior mean, in sd."""
    return ((trace - trace.mean((0, 1))) ** 2 / (trace.var((0, 1)) + 1e-300)).mean(axis=-1)


def measure(trace: np.ndarray, named: int) -> dict[str, float]:
    """The worst figures over the quantities, of which the first are `named` and the rest rates."""
    total = trace.shape[0] * trace.shape[1]
    width_error = strangeness(trace[..., named:]).mean(axis=1).std() / math.sqrt(len(trace)) / 2
    scores = _varying(trace, named)
    bulk = _effective(scores)
    tails = np.concatenate([sign * scores[..., :named] > ndtri(0.95) for sign in (1, -1)], axis=-1)
    return {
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
        (facts.get("r_hat", 1) - 1) / (settings.R_HAT - 1),
        least / min(facts["parameter_ess"], facts["rate_ess"]),
        settings.TAIL_SHARE * least / facts["tail_ess"],
        min(max(rate, parameter, width), settings.PRECISION_STEPS * draws / facts["steps"]),
    ]
    return float(np.nan_to_num(np.max(needs), nan=np.inf))
