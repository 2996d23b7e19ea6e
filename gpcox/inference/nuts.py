"""A few long NUTS chains: warm them up, freeze their tuning, and run until the draws will do."""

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


def _warm_up(chains: Chains, tuning: Tuning, most: int, named: int, report: Report) -> Tuning:
    span, free = max(5, settings.WINDOW_DRAWS // chains.count), len(tuning.centre)
    rejections, previous = np.zeros(chains.count), None
    for window in range(settings.WINDOWS):
        traces = []
        for done in range(window * span, (window + 1) * span):
            info, trace = chains.step(tuning, min(4 << min(done, 8), most))  # short while untuned
            traces.append(trace)
            rate = info.acceptance_rate.mean()
            tuning = adaptation.after_step(tuning, rate, settings.GAINS[window > 0])
            rejections = np.where(info.moved, 0, rejections + 1) % (settings.STUCK + 1)
            chains.rescue((rejections == settings.STUCK) & (rate > 2 * settings.COLLAPSE[0]))
            report(f"warm-up step {done + 1}")
        trace = np.stack(traces[span // 3 if window == 0 else 0 :], axis=1)
        steady = rate > tuning.target - settings.SHORT_OF_TARGET
        tuning = chains.adopt(adaptation.after_window(tuning, trace[..., :free]))
        steady = steady and previous is not None and adaptation.settled(previous, trace, named)
        if steady or (window and chains.spent > settings.WARM_UP_SHARE):
            break
        previous = trace
    return tuning


def sample(
    fit: Gaussian, draws: int, rng: np.random.Generator, report: Report, dtype: Any
) -> Draws:
    count, free = next(n for n in (4, 5, 3, 2, 1) if draws % n == 0), len(fit.centre.t)
    first, named = (
        max(draws // count, settings.LEAST_STEPS),
        free + len(fit.centre.problem.traits.watched),
    )
    chains = Chains.of(fit, devices.round_up(count), rng, nuts=True)  # any spare ones are not used
    most = chains.most_steps(first)
    tuning = adaptation.init(
        fit.centre.t, fit.marginal.covariance, settings.NUTS_ACCEPTANCE[fit.wide]
    )
    tuning = _warm_up(chains, tuning, most, named, report)
    run, retunes, length = Run(room=settings.LONGEST_RUN + first, dtype=dtype), 0, first
    while True:
        run, tuning = run.extended(chains, tuning, most, length, report)
        trace, infos = run.stacked(count)
        facts = convergence.measure(trace, named) | {"r_hat": convergence.r_hat(trace, named)}
        facts |= {"steps": count * length, "divergences": int(infos.diverging.sum())}
        rates, shortfall = infos.acceptance_rate.mean(axis=1), convergence.shortfall(facts, draws)
        diverging = facts["divergences"] > settings.DIVERGENCES * facts["steps"]
        rough = diverging or (shortfall > 1 and rates.min() < rates.mean() / 2)
        left = chains.runs_left(infos)
        if left < settings.GROWTH[0] - 1 or length >= settings.LONGEST_RUN:
            break
        if rough and retunes < settings.RETUNES and left > settings.RETUNE_ROOM:
            # Draws under another tuning would be of another chain, so these count as warm-up.
            tuning = adaptation.after_window(tuning, trace[..., :free])
            tuning = chains.adopt(adaptation.stricter(tuning))
            run, retunes, length = run.emptied(), retunes + 1, first
        elif shortfall > 1:
            length = math.ceil(length * min(np.clip(1.1 * shortfall, *settings.GROWTH), 1 + left))
        else:
            break
    facts |= {"exact_steps": chains.gradients / draws, "acceptance": float(rates.mean())}
    steps = np.arange(draws // count) * length // (draws // count)  # whole chains, evenly thinned
    picks = (length * np.arange(count)[:, None] + steps).ravel()
    stats = {k: v.ravel()[picks] for k, v in infos._asdict().items() if k != "moved"}
    t, latents, spectra = run.picked(picks)
    return Draws(t, latents, spectra, count, stats, facts)
