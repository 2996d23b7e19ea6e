"""Exact draws: warm the chains up, freeze their tuning, and run until the draws will do."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import jax
import numpy as np

from gpcox.backend import devices
from gpcox.backend.arrays import Array
from gpcox.inference import adaptation, convergence, settings
from gpcox.inference.adaptation import Tuning
from gpcox.inference.chains import Chains
from gpcox.inference.gaussian import Gaussian
from gpcox.inference.problem import Draws, Report
from gpcox.inference.transitions import Info
from gpcox.inference.whitening import Point


def _warm_up(chains: Chains, tuning: Tuning, most: int, named: int, report: Report) -> Tuning:
    span, free = max(5, settings.WINDOW_DRAWS // chains.count), len(tuning.centre)
    rejections, previous = np.zeros(chains.count), None
    for window in range(settings.WINDOWS):
        traces, rates = [], []
        for done in range(window * span, (window + 1) * span):
            info, trace = chains.step(tuning, min(4 << min(done, 8), most))  # short while untuned
            traces.append(trace)
            rates.append(info.acceptance_rate.mean())
            tuning = adaptation.after_step(tuning, rates[-1], settings.GAINS[window > 0])
            rejections = np.where(info.moved, 0, rejections + 1) % (settings.STUCK + 1)
            chains.rescue((rejections == settings.STUCK) & (rates[-1] > 2 * settings.COLLAPSE[0]))
            report(f"warm-up step {done + 1}")
        trace, length = np.stack(traces[span // 3 if window == 0 else 0 :], axis=1), tuning.length
        if window and not chains.nuts and length / tuning.step < most:
            tuning = adaptation.lengthened(tuning, trace, named, float(np.mean(rates)))
        steady = tuning.length <= length and rates[-1] > tuning.target - settings.SHORT_OF_TARGET
        tuning = chains.adopt(adaptation.after_window(tuning, trace[..., :free]))
        steady = steady and previous is not None and adaptation.settled(previous, trace, named)
        if steady or (window and chains.spent > settings.WARM_UP_SHARE):
            break
        previous = trace
    return tuning._replace(trial=None, fixed=False)  # a whole run is a better judge than a window


class _Run(NamedTuple):
    """Steps under one tuning. All are traced, and the latents of every `thin`-th are kept."""

    traces: tuple[Array, ...] = ()
    infos: tuple[Info, ...] = ()
    points: tuple[Point, ...] = ()
    thin: int = 1

    def extended(self, chains: Chains, tuning: Tuning, most: int, dtype: Any, room: int) -> _Run:
        info, trace = chains.step(tuning, most)
        run = self._replace(traces=(*self.traces, trace), infos=(*self.infos, info))
        if len(run.traces) % run.thin:
            return run
        t, *fields = chains.point
        points = (*run.points, Point(t, *jax.tree.map(lambda a: a.astype(dtype), fields)))
        if len(points) < 2 * room:
            return run._replace(points=points)
        return run._replace(points=points[1::2], thin=2 * run.thin)

    def picked(self, picks: np.ndarray) -> Point:
        """Some of the kept points, which are numbered chain after chain."""
        places = list(zip(*np.divmod(picks, len(self.points))))
        return jax.tree.map(lambda *s: np.stack([s[i][chain] for chain, i in places]), *self.points)


def _plan(fit: Gaussian, draws: int, nuts: bool) -> tuple[int, int, float]:
    """The number of chains, their first length, and the acceptance rate to aim for."""
    size, wide = len(fit.centre.mean), fit.marginal.reach.max(initial=0) > settings.WIDE_REACH
    small, count = size < settings.CHAINS[0][0], next(n for top, n in settings.CHAINS if size < top)
    count = next(n for n in (4, 5, 3, 2, 1) if draws % n == 0) if nuts else count
    length = max(-(-draws // count), settings.LEAST_STEPS)
    if wide and small and not nuts and fit.centre.variance.mean() > settings.HEAVY_TAILS:
        count, length = 2 * count, 2 * length
    kind = "wide and small" if wide and small else "wide" if wide else "nuts" if nuts else "usual"
    return count, length, settings.ACCEPTANCE[kind]


def sample(
    fit: Gaussian, draws: int, rng: np.random.Generator, report: Report, dtype: Any, nuts: bool
) -> Draws:
    (count, first, target), traits = _plan(fit, draws, nuts), fit.centre.problem.traits
    chains = Chains(fit, devices.round_up(count), rng, nuts)  # any spare chains are not used
    affordable = settings.BUDGET / chains.cost / count / (first + settings.STEPS_AHEAD)
    most = int(np.clip(affordable, settings.LEAST_STEPS, settings.MOST_STEPS))
    free, named = len(fit.centre.t), len(fit.centre.t) + len(traits.watched)
    tuning = adaptation.init(fit.centre.t, fit.marginal.covariance, target)
    tuning = _warm_up(chains, tuning, most, named, report)
    room = max(-(-draws // count), int(settings.KEPT_VALUES / 2 / count / traits.size))
    run, retunes, length = _Run(), 0, first
    while True:
        while len(run.traces) < length:
            run = run.extended(chains, tuning, most, dtype, length if nuts else room)
            report(f"exact draw {len(run.traces) * count}")
        trace = np.stack(run.traces, axis=1)[:count]
        infos = Info(*(np.column_stack(column)[:count] for column in zip(*run.infos)))
        facts = convergence.measure(trace, named, not nuts)
        facts |= {"steps": count * length, "divergences": int(infos.diverging.sum())}
        rates, shortfall = infos.acceptance_rate.mean(axis=1), convergence.shortfall(facts, draws)
        diverging = facts["divergences"] > settings.DIVERGENCES * facts["steps"]
        rough = diverging or (shortfall > 1 and rates.min() < rates.mean() / 2)
        slow = shortfall > settings.RETUNE_ABOVE and not (nuts or tuning.fixed)
        # What is left of the budget, in runs like this one.
        left = (1 - chains.spent) * settings.BUDGET / (infos.n_steps.sum() * chains.cost)
        if left < settings.GROWTH[0] - 1 or length >= settings.LONGEST_RUN:
            break
        if (rough or slow) and retunes < settings.RETUNES and left > settings.RETUNE_ROOM:
            # Draws under another tuning would be of another chain, so these count as warm-up.
            tuning = adaptation.after_window(tuning, trace[..., :free])
            if rough:
                tuning = adaptation.stricter(tuning, rates.mean())
            else:
                tuning = adaptation.lengthened(tuning, trace, named, rates.mean())
            table, tuning = chains.target.table, chains.adopt(tuning)
            if chains.target.table is not table:  # a new force, which the tuning knows nothing of
                tuning = _warm_up(chains, tuning, most, named, report)
            run, retunes, length = _Run(), retunes + 1, first
        elif shortfall > 1:
            length = math.ceil(length * min(np.clip(1.1 * shortfall, *settings.GROWTH), 1 + left))
        else:
            break
    facts |= {"exact_steps": chains.gradients / draws, "acceptance": float(rates.mean())}
    if nuts:  # whole chains, evenly thinned
        steps = np.arange(draws // count) * length // (draws // count)
        picks = (length * np.arange(count)[:, None] + steps).ravel()
        stats = {k: v.ravel()[picks] for k, v in infos._asdict().items() if k != "moved"}
        t, latents, spectra = run.picked(picks)
        return Draws(t, latents, spectra, count, stats, facts)
    # Spread the picks evenly from typical draws to extreme ones, to get the tails' share right.
    ranked = np.argsort(convergence.strangeness(trace[:, run.thin - 1 :: run.thin, named:]).ravel())
    places = (np.arange(draws) + rng.random()) * len(ranked) / draws
    t, latents, spectra = run.picked(np.sort(ranked[places.astype(int)]))
    return Draws(t, latents, spectra, facts=facts)
