"""Mend MGVI's draws: each starts a chain of its own, and all take exact steps until they stop drifting.

The chains are independent, so their draws are too, however slowly each one mixes. What is left of
the Gaussian's error shows as a drift of the whole population, which `convergence.drift` measures.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from gpcox.backend import devices
from gpcox.inference import adaptation, convergence, settings
from gpcox.inference.adaptation import Tuning
from gpcox.inference.chains import Chains, Run
from gpcox.inference.gaussian import Gaussian
from gpcox.inference.problem import Draws, Report


def _settle(chains: Chains, tuning: Tuning, report: Report) -> tuple[Tuning, np.ndarray]:
    """Find the step size by short trajectories, and replace chains whose start was absurd."""
    lost, sizes = np.ones(chains.count, bool), np.ones(chains.count)
    for turn in range(settings.SETTLING[1]):
        info, trace = chains.step(tuning, settings.SETTLING_STEPS, sizes)
        old, lost = tuning.step, lost & ~info.moved
        tuning = adaptation.after_step(tuning, info.acceptance_rate.mean(), 1.0)
        sizes = np.where(lost, sizes / settings.BACK_OFF, 1)
        report("settling the chains")
        if turn + 1 >= settings.SETTLING[0] and tuning.step > settings.STEADY * old:
            break
    if chains.rescue(lost):
        trace = chains.step(tuning, settings.SETTLING_STEPS)[1]
    return tuning, trace


def sample(fit: Gaussian, draws: int, rng: np.random.Generator, report: Report, dtype: Any) -> Draws:
    traits, free = fit.centre.problem.traits, len(fit.centre.t)
    room = max(settings.LEAST_CHAINS, settings.POPULATION_VALUES // traits.width)
    count, named = int(min(convergence.least_effective(draws), room)), free + len(traits.watched)
    chains = Chains(fit, devices.round_up(count), rng, nuts=False)  # any spare ones are not used
    tuning = adaptation.init(fit.centre.t, fit.marginal.covariance, settings.ACCEPTANCE[fit.wide])
    tuning, start = _settle(chains, tuning, report)
    first = length = max(-(-draws // count), settings.LEAST_ROUND)
    run = Run(room=max(first, int(settings.KEPT_VALUES / 2 / count / traits.size)), dtype=dtype)
    while True:
        affordable = settings.BUDGET / chains.cost / count / length / settings.ROUNDS_AHEAD
        most = int(np.clip(affordable, settings.LEAST_STEPS, settings.MOST_STEPS))
        run = run.extended(chains, tuning, most, length, report)
        trace, infos = run.stacked(count)
        whole, rate = np.hstack([start[:count, None], trace]), float(infos.acceptance_rate.mean())
        facts = convergence.measure(trace, named) | convergence.drift(whole, named)
        facts |= {"steps": count * length, "divergences": int(infos.diverging.sum())}
        rough = facts["divergences"] > settings.DIVERGENCES * facts["steps"]
        shortfall = convergence.shortfall(facts, draws)
        # What is left of the budget, in runs like this one.
        left = (1 - chains.spent) * settings.BUDGET / (infos.n_steps.sum() * chains.cost)
        if left < 1 or length >= settings.LONGEST_RUN:
            break
        if rough or not convergence.settled(facts):
            # These draws still carry their start, so they only tune the next round.
            if rough:
                tuning = adaptation.stricter(tuning, rate)
            else:
                tuning = adaptation.after_step(tuning, rate, 1.0)
                tuning = adaptation.lengthened(tuning, whole, named, rate)
                if tuning.trial is None:
                    length = math.ceil(length * min(settings.GROWTH[0], left))
            tuning = chains.adopt(adaptation.after_window(tuning, trace[:, -1:, :free]))
            run, start = run.emptied(), run.traces[-1]
        elif shortfall > 1:
            length = math.ceil(length * min(np.clip(1.1 * shortfall, *settings.GROWTH), 1 + left))
        else:
            break
    facts |= {"exact_steps": chains.gradients / draws, "acceptance": rate}
    # Spread the picks evenly from typical draws to extreme ones, to get the tails' share right.
    ranked = np.argsort(convergence.strangeness(trace[:, run.thin - 1 :: run.thin, named:]).ravel())
    places = (np.arange(draws) + rng.random()) * len(ranked) / draws
    t, latents, spectra = run.picked(np.sort(ranked[places.astype(int)]))
    return Draws(t, latents, spectra, facts=facts)
