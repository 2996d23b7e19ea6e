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
from gpcox.inference.problem import Draws, Report, Traits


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


def size(traits: Traits, free: int, draws: int) -> int:
    """The number of chains."""
    wanted = convergence.least_effective(draws) * settings.CHAINS[free >= settings.MANY_PARAMETERS]
    return int(max(min(wanted, settings.POPULATION_VALUES / traits.width), settings.LEAST_CHAINS))


def sample(
    fit: Gaussian, draws: int, rng: np.random.Generator, report: Report, dtype: Any
) -> Draws:
    # A flat marginal must not scatter the starts more widely than the prior does.
    variances, axes = np.linalg.eigh(fit.marginal.covariance)
    covariance = axes * np.minimum(variances, 1) @ axes.T
    fit = fit._replace(marginal=fit.marginal._replace(covariance=covariance))
    count = size(fit.centre.problem.traits, len(covariance), draws)
    chains = Chains.of(fit, devices.round_up(count), rng, nuts=False)  # spare ones are not used
    tuning = adaptation.init(fit.centre.t, covariance, settings.ACCEPTANCE[fit.wide])
    # A rival explanation of the mean that the data hardly test has a long tail, slow to fill.
    rivals = np.sqrt(np.diag(covariance))[list(fit.centre.problem.traits.mean_parameters)]
    if rivals.size and rivals.min() > settings.UNTESTED:
        tuning = tuning._replace(length=settings.LONG_LENGTH, target=settings.ACCEPTANCE[1])
    return rounds(chains, count, tuning, draws, report, dtype)


def rounds(
    chains: Chains, count: int, tuning: Tuning, draws: int, report: Report, dtype: Any
) -> Draws:
    """Run until a round of the first `count` chains passes the verdict, or the budget is spent."""
    traits, free = chains.target.problem.traits, len(tuning.centre)
    named = free + len(traits.watched)
    tuning, first = _settle(chains, tuning, report), -(-draws // count)
    run = Run(room=max(first, int(settings.KEPT_VALUES / 2 / count / traits.size)), dtype=dtype)
    before, length, first = None, settings.FIRST_ROUND, max(first, settings.FIRST_ROUND)
    while True:
        most = chains.most_steps(first)
        adapt = before is None or count >= settings.MANY_CHAINS  # no one chain sways its own step
        run, tuning = run.extended(chains, tuning, most, length, report, adapt)
        trace, infos = run.stacked(count)
        rate, rough = usual_acceptance(infos), infos.diverging.mean() > settings.DIVERGENCES
        longer = adaptation.lengthened(tuning, trace, named, rate)
        retuned = longer.length != tuning.length
        if before is not None:
            facts = convergence.measure(trace, named) | convergence.drift(before, trace, named)
            facts |= {"steps": count * length, "divergences": int(infos.diverging.sum())}
            shortfall = convergence.shortfall(facts, draws)
            left = chains.runs_left(infos)
            widening = convergence.widening(before[..., :free], trace[..., :free])
            steady = convergence.settled(facts) and not rough and widening <= settings.WIDENING
            left += settings.GRACE * (steady and shortfall < settings.GRACE)
            if left < 1 or length >= settings.LONGEST_RUN or (steady and shortfall <= 1):
                break
            if steady and (shortfall < settings.RETUNE_ABOVE or not retuned):
                growth = min(np.clip(1.1 * shortfall, *settings.GROWTH), 1 + left)
                length = math.ceil(length * growth)
                continue
        # These draws still carry their start, or mix too slowly, so they only tune the next round.
        chains.rescue(stuck := ~infos.moved.any(axis=1) & infos.diverging.any(axis=1))
        allowed = settings.DIVERGENCES * (settings.EARLY_DIVERGENCES if before is None else 1)
        if infos.diverging[~stuck].sum() > allowed * infos.diverging.size:
            longer = adaptation.stricter(longer)
            # The rate and the share that is seen can trade off along a curved ridge. If that threw
            # the starts, short trajectories would creep along it too slowly to show a drift.
            if traits.observers and before is None:
                longer = longer._replace(length=settings.LONG_LENGTH, trial=None)
        tuning = chains.adopt(adaptation.after_window(longer, trace[:, length // 2 :, :free]))
        length = first if retuned or before is None else math.ceil(length * settings.GROWTH[0])
        run, before = run.emptied(), trace
    facts |= {"exact_steps": chains.gradients / draws, "acceptance": rate}
    # Spread the picks evenly from typical draws to extreme ones, to get the tails' share right.
    ranked = np.argsort(convergence.strangeness(trace[:, run.thin - 1 :: run.thin, named:]).ravel())
    places = (np.arange(draws) + chains.rng.random()) * len(ranked) / draws
    picks = np.sort(ranked[places.astype(int)])
    stats = {
        key: values[:, run.thin - 1 :: run.thin].ravel()[picks]
        for key, values in infos._asdict().items()
        if key not in ("moved", "energy")  # a change in energy has no meaning from chain to chain
    }
    bundles = settings.BUNDLES if draws % settings.BUNDLES == 0 else 1
    return Draws(*run.picked(picks), bundles, stats, facts)
