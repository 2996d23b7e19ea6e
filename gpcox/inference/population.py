"""Mend MGVI's draws by exact steps, in many short chains that start from them.

The chains run in rounds, and only the last is kept. What is left of the Gaussian's error shows as
a drift of the whole population from one round to the next. The chains are independent, so the
scatter of their means gives the effective draws, and no one that sticks can spoil the rest.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from gpcox.backend import devices
from gpcox.inference import adaptation, convergence, settings
from gpcox.inference.adaptation import Tuning
from gpcox.inference.chains import Chains, Run, usual_acceptance
from gpcox.inference.gaussian import Gaussian
from gpcox.inference.problem import Draws, Report


def _settle(chains: Chains, tuning: Tuning, report: Report) -> Tuning:
    """Find the step size by short trajectories, and replace chains whose start was absurd."""
    lost, sizes = np.ones(chains.count, bool), np.ones(chains.count)
    for turn in range(settings.SETTLING[1]):
        info = chains.step(tuning, settings.SETTLING_STEPS, sizes)[0]
        old, lost = tuning.step, lost & ~info.moved
        tuning = adaptation.after_step(tuning, usual_acceptance(info), 1.0)
        sizes = np.where(lost, sizes / settings.BACK_OFF, 1)
        report("settling the chains")
        if turn + 1 >= settings.SETTLING[0] and tuning.step > settings.STEADY * old:
            break
    chains.rescue(lost)
    return tuning


def sample(
    fit: Gaussian, draws: int, rng: np.random.Generator, report: Report, dtype: Any
) -> Draws:
    traits, free = fit.centre.problem.traits, len(fit.centre.t)
    wanted = convergence.least_effective(draws) * settings.CHAINS[free >= settings.MANY_PARAMETERS]
    count = int(max(min(wanted, settings.POPULATION_VALUES / traits.width), settings.LEAST_CHAINS))
    named = free + len(traits.watched)
    # A flat marginal must not scatter the starts more widely than the prior does.
    variances, axes = np.linalg.eigh(fit.marginal.covariance)
    covariance = axes * np.minimum(variances, 1) @ axes.T
    fit = fit._replace(marginal=fit.marginal._replace(covariance=covariance))
    chains = Chains(fit, devices.round_up(count), rng, nuts=False)  # any spare ones are not used
    tuning = adaptation.init(fit.centre.t, covariance, settings.ACCEPTANCE[fit.wide])
    tuning, first = _settle(chains, tuning, report), -(-draws // count)
    run = Run(room=max(first, int(settings.KEPT_VALUES / 2 / count / traits.size)), dtype=dtype)
    before, length, first = None, settings.FIRST_ROUND, max(first, settings.FIRST_ROUND)
    while True:
        affordable = settings.BUDGET / chains.cost / count / (first + settings.STEPS_AHEAD)
        most = int(np.clip(affordable, settings.LEAST_STEPS, settings.MOST_STEPS))
        adapt = before is None or count >= settings.MANY_CHAINS  # no one chain sways its own step
        run, tuning = run.extended(chains, tuning, most, length, report, adapt)
        trace, infos = run.stacked(count)
        rate, rough = usual_acceptance(infos), infos.diverging.mean() > settings.DIVERGENCES
        if before is not None:
            facts = convergence.measure(trace, named) | convergence.drift(before, trace, named)
            facts |= {"steps": count * length, "divergences": int(infos.diverging.sum())}
            shortfall = convergence.shortfall(facts, draws)
            # What is left of the budget, in runs like this one.
            left = (1 - chains.spent) * settings.BUDGET / (infos.n_steps.sum() * chains.cost)
            steady = convergence.settled(facts) and not rough
            if left < 1 or length >= settings.LONGEST_RUN or (steady and shortfall <= 1):
                break
            if steady and (shortfall < settings.RETUNE_ABOVE or tuning.fixed):
                growth = min(np.clip(1.1 * shortfall, *settings.GROWTH), 1 + left)
                length = math.ceil(length * growth)
                continue
        # These draws still carry their start, or mix too slowly, so they only tune the next round.
        chains.rescue(stuck := ~infos.moved.any(axis=1) & infos.diverging.any(axis=1))
        allowed = settings.DIVERGENCES * (settings.EARLY_DIVERGENCES if before is None else 1)
        if infos.diverging[~stuck].sum() > allowed * infos.diverging.size:
            tuning = adaptation.stricter(tuning, rate)
        tuning = adaptation.lengthened(tuning, trace, named, rate)
        tuning = chains.adopt(adaptation.after_window(tuning, trace[:, length // 2 :, :free]))
        length = math.ceil(length * settings.GROWTH[0]) if tuning.fixed else first
        run, before = run.emptied(), trace
    facts |= {"exact_steps": chains.gradients / draws, "acceptance": rate}
    # Spread the picks evenly from typical draws to extreme ones, to get the tails' share right.
    ranked = np.argsort(convergence.strangeness(trace[:, run.thin - 1 :: run.thin, named:]).ravel())
    places = (np.arange(draws) + rng.random()) * len(ranked) / draws
    t, latents, spectra = run.picked(np.sort(ranked[places.astype(int)]))
    return Draws(t, latents, spectra, facts=facts)
