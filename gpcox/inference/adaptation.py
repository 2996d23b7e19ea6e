"""Tune the chains in windows, as Stan does.

The step size and the parameters' covariance follow the stochastic approximation of Andrieu and
Thoms (2008), pooled over the chains. A trajectory is a quarter turn of the slowest direction
(Neal 2011), whose frequency shows in its lag-one correlation. It is lengthened only while the
squared jump per gradient holds up (Pasarica and Gelman 2010).
"""

import math
from typing import Any, NamedTuple

import numpy as np

from gpcox.inference import settings


class Tuning(NamedTuple):
    step: float
    length: float  # of a trajectory
    target: float  # the acceptance rate
    centre: np.ndarray  # t = centre + spread @ u
    spread: np.ndarray
    trial: Any = None  # after a lengthening: the old length, the slowest quantity and its jumps
    fixed: bool = False  # whether longer trajectories have proved of no use
    longest: float = settings.LONGEST_STEP  # of the step


def init(t: np.ndarray, covariance: np.ndarray, target: float) -> Tuning:
    spread = np.linalg.cholesky(covariance)
    return Tuning(settings.FIRST_STEP, settings.FIRST_LENGTH, target, t, spread)


def after_step(tuning: Tuning, acceptance: float, gain: float) -> Tuning:
    """Rejections grow as the square of the step. It shrinks more readily than it grows."""
    gain = settings.COLLAPSE[1] if acceptance < settings.COLLAPSE[0] else gain
    error = np.clip(math.log((1 - tuning.target) / (1.002 - acceptance)) / 2, *settings.STEP_CHANGE)
    return tuning._replace(step=min(tuning.step * math.exp(gain * error), tuning.longest))


def after_window(tuning: Tuning, t: np.ndarray) -> Tuning:
    """Fit the parameters' centre and spread to their draws (..., parameters)."""
    if not t.size:
        return tuning
    t = t.reshape(-1, t.shape[-1])
    trust = len(t) / (len(t) + settings.PRIOR_DRAWS * t.shape[1])
    covariance = trust * np.atleast_2d(np.cov(t.T)) + (1 - trust) * tuning.spread @ tuning.spread.T
    return tuning._replace(centre=t.mean(axis=0), spread=np.linalg.cholesky(covariance))


def lengthened(tuning: Tuning, trace: np.ndarray, named: int, acceptance: float) -> Tuning:
    """With longer trajectories, if a trace (chains, steps, quantities) has a slow direction."""
    jumps = (np.diff(trace, axis=1) ** 2).mean((0, 1)) / max(acceptance, 0.1)
    if tuning.trial is not None:
        length, slowest, before = tuning.trial
        if jumps[slowest] / tuning.length < settings.WORTH_LENGTHENING * before / length:
            return tuning._replace(length=length, trial=None, fixed=True)
    correlation = np.where(jumps > 0, 1 - jumps / (2 * trace.var((0, 1)) + 1e-300), 0)
    usual_rate = named + np.argsort(correlation[named:])[len(correlation[named:]) * 4 // 5]
    slowest = max([*range(named), usual_rate], key=correlation.__getitem__)
    if tuning.fixed or correlation[slowest] < settings.SLOW:
        return tuning._replace(trial=None)
    factor = min(
        math.pi / 2 / math.acos(min(correlation[slowest], 0.99)), settings.MOST_LENGTHENING
    )
    trial = tuning.length, slowest, jumps[slowest]
    return tuning._replace(length=tuning.length * factor, trial=trial)


def afresh(tuning: Tuning) -> Tuning:
    """For a new force, under which what was learnt of the trajectories no longer holds."""
    return Tuning(settings.FIRST_STEP, settings.FIRST_LENGTH, *tuning[2:5])


def stricter(tuning: Tuning) -> Tuning:
    """A chain that sticks or diverges in the neck of a funnel needs shorter steps.

    A higher acceptance would be a poor aim, since the table's errors may put it out of reach.
    """
    step = tuning.step / settings.SHORTER
    return tuning._replace(step=step, longest=step)


def settled(old: np.ndarray, new: np.ndarray, named: int) -> bool:
    """Whether the traces of two windows have about the same means."""
    shift = abs(new.mean((0, 1)) - old.mean((0, 1))) / (new.std((0, 1)) + 1e-150)
    limit = settings.SETTLED + 4 / math.sqrt(new.shape[0] * new.shape[1])
    return bool(max(shift[:named].max(initial=0), np.quantile(shift[named:], 0.9)) < limit)
