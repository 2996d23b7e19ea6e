"""Exact chains from MGVI's draws: warm up, freeze the tuning, and run until the draws will do."""

from __future__ import annotations

import itertools
import math
from typing import Any, NamedTuple

import jax
import numpy as np

from gpcox.backend import devices
from gpcox.backend.arrays import Array
from gpcox.inference import adaptation, convergence, settings, shear
from gpcox.inference.adaptation import Tuning
from gpcox.inference.gaussian import Gaussian
from gpcox.inference.problem import Draws, Report
from gpcox.inference.table import Table
from gpcox.inference.transitions import Info, State, Target, excess_of, hamiltonian, no_u_turn
from gpcox.inference.whitening import Point, Whitening


class Chains:
    """The one owner of the chains' state. They share their coordinates and their tuning."""

    def __init__(self, fit: Gaussian, count: int, rng: np.random.Generator, nuts: bool) -> None:
        problem, t = fit.centre.problem, fit.centre.t
        self.count, self.rng, self.nuts, self.gradients = count, rng, nuts, 0
        self.cost, arithmetic = fit.solver.cost + settings.OVERHEAD, fit.solver.arithmetic
        informed = np.flatnonzero(fit.centre.weights > 0)
        bins = rng.choice(informed if len(informed) else [0], settings.WATCHED_BINS)
        u, residuals = rng.standard_normal((count, len(t))), fit.residuals(rng, count).x
        u *= np.minimum(1, settings.FIRST_REACH / (fit.marginal.reach + 1e-9))
        if not nuts and shear.helps(fit, residuals):
            coordinates: Any = shear.Shear.of(fit, rng)
            table, z = None, rng.standard_normal(residuals.shape)
            self.cost, arithmetic = self.cost + coordinates.cost, arithmetic._replace(single=False)
        else:
            coordinates, table = Whitening.of(fit), None if nuts else Table.of(fit)
            z = coordinates.whiten(residuals)
        if not nuts:
            u, z = (q[np.arange(count) * settings.SUPERCHAINS // count] for q in (u, z))
        self.target = Target(problem, coordinates, table, bins.astype(np.int32), fit.held)
        self._place(arithmetic._replace(compiled=arithmetic.compiled or table is None))
        spectra = tuple(np.zeros((count, *np.shape(s))) for s in problem.spectra(t))
        held = np.tile(() if fit.held is None else fit.held.values, (count, 1))
        rates = np.zeros((count, len(bins)))
        self.state = State((u, z), None, (u, z), Point(u, z, spectra), rates, held)
        self._restart(u, z)

    def _place(self, arithmetic: devices.Arithmetic) -> None:
        self.arithmetic, self._placed = arithmetic, arithmetic.put(self.target)

    def _restart(self, u: Array, z: Array) -> None:
        """A step of length 0 fills in the state of new positions."""
        blank, excess = (np.zeros_like(u), np.zeros_like(z)), np.full(self.count, np.inf)
        self.state = self.state._replace(position=(u, z), excess=excess, gradient=blank)
        self._transition(np.zeros(self.count), 0 if self.nuts else 1)

    def _transition(self, sizes: Array, steps: int) -> Info:
        kind, chance = self.arithmetic.kind, self.rng.random(self.count)
        momentum = tuple(self.rng.standard_normal(q.shape, kind) for q in self.state.position)
        chance = (chance * 2**31).astype(np.int32) if self.nuts else np.log(chance)
        with self.arithmetic.active():
            self.state, info = (no_u_turn if self.nuts else hamiltonian)(
                (*self._placed, steps), (self.state, momentum, sizes, chance)
            )
        info = devices.get(info)
        self.gradients += int(info.n_steps.sum())
        return info

    def step(self, tuning: Tuning, most: int) -> tuple[Info, Array]:
        """Move every chain. Return the report, and (chains, quantities) of what is watched."""
        jitter, steps = self.rng.uniform(*settings.JITTER, self.count), tuning.length / tuning.step
        steps, traits = min(math.ceil(steps), most), self.target.problem.traits
        work = (self.gradients + settings.STEPS_AHEAD * steps * self.count) * traits.width
        if work > settings.COMPILE_ABOVE and not self.arithmetic.compiled:
            self._place(self.arithmetic._replace(compiled=True))
        size = tuning.step if self.nuts else min(tuning.step, tuning.length / steps)
        info = self._transition(size * jitter, most.bit_length() - 1 if self.nuts else steps)
        if self.target.held is not None:
            self._leap()
        (t, latents, _), rates = self.point, devices.get(self.state.watched)
        watched = [t, latents[:, list(traits.watched)], rates, rates.mean(axis=1)]
        return info, np.column_stack(watched).astype(float)

    def _leap(self) -> None:
        position, held, excess = devices.get((self.state.position, self.state.held, self.state.excess))
        for far, (index, leap) in itertools.product(settings.LEAPS, enumerate(self.target.held.leaps)):
            new, pair = np.array(held, float), slice(2 * index, 2 * index + 2)
            new[:, pair], odds = leap.propose(new[:, pair], far, self.rng)
            with self.arithmetic.active():
                proposed = devices.get(excess_of(tuple(self._placed), (position, new)))
            taken = excess - proposed + odds > np.log(self.rng.random(self.count))
            held, excess = np.where(taken[:, None], new, held), np.where(taken, proposed, excess)
            self.gradients += self.count
        self.state = self.state._replace(held=held)
        self._restart(*position)

    @property
    def point(self) -> Point:
        point, held = devices.get((self.state.point, self.state.held))
        return point._replace(latents=self.target.held.filled(point.latents, held)) if held.size else point

    def adopt(self, tuning: Tuning) -> Tuning:
        """Move to the tuning's coordinates, with every chain staying where it is."""
        (_, old, table, *_), (u, z) = self.target, devices.get(self.state.position)
        if table is not None:  # parameters that interact cause rejections that no step size cures
            host = self.arithmetic._replace(compiled=False)
            problem, own = self.target.at(devices.get(self.state.held))
            error = Whitening.table_error(*host.put((own, problem, u, z, table)))
            if np.fmin(abs(error - np.median(error)), 0.5).mean() > settings.TABLE_ERROR * (1 - tuning.target):
                self.target = self.target._replace(table=None)
                self._place(self.arithmetic._replace(compiled=True))
                tuning = adaptation.afresh(tuning)
        new = {"centre": tuning.centre, "spread": tuning.spread}
        self.target = self.target._replace(coordinates=old._replace(**new))
        placed = self._placed.coordinates._replace(**self.arithmetic.put(new))
        self._placed = self._placed._replace(coordinates=placed)
        t = old.centre + u @ old.spread.T
        self._restart(np.linalg.solve(tuning.spread, (t - tuning.centre).T).T, z)
        return tuning

    def rescue(self, stuck: Array) -> None:
        """Draw in any chain that began where the Gaussian is badly wrong."""
        lost = stuck | ~np.isfinite(devices.get(self.state.excess))
        if lost.any():
            # A chain copies only from its own set, so that the sets stay independent.
            sets = np.arange(self.count) * settings.SUPERCHAINS // self.count
            healthy = (sets == sets[:, None]) & ~lost
            source = np.where(lost & healthy.any(axis=1), healthy.argmax(axis=1), range(self.count))
            factor = np.where(healthy.any(axis=1), 1.0, 0.5)[:, None]
            self._restart(*(factor * q[source] for q in devices.get(self.state.position)))

    @property
    def spent(self) -> float:
        """The share of the budget."""
        return self.gradients * self.cost / settings.BUDGET


def _warm_up(chains: Chains, tuning: Tuning, most: int, named: int, report: Report) -> Tuning:
    span, free = max(5, settings.WINDOW_DRAWS // chains.count), len(tuning.centre)
    rejections, previous = np.zeros(chains.count), None
    for window in range(settings.WINDOWS):
        traces, rates = [], []
        for done in range(window * span, (window + 1) * span):
            info, trace = chains.step(tuning, min(4 << min(done, 8), most))  # short while untuned
            traces, rates = [*traces, trace], [*rates, info.acceptance_rate.mean()]
            tuning = adaptation.after_step(tuning, rates[-1], settings.GAINS[window > 0])
            rejections = np.where(info.moved, 0, rejections + 1) % (settings.STUCK + 1)
            chains.rescue((rejections == settings.STUCK) & (rates[-1] > 2 * settings.COLLAPSE[0]))
            report(f"warm-up step {done + 1}")
        trace, length = np.stack(traces[span // 3 if window == 0 else 0 :], axis=1), tuning.length
        if window and not chains.nuts and length / tuning.step < most:
            tuning = adaptation.lengthened(tuning, trace, named, float(np.mean(rates)))
        slow = tuning.length > length
        tuning = chains.adopt(adaptation.after_window(tuning, trace[..., :free]))
        steady = not slow and rates[-1] > tuning.target - settings.SHORT_OF_TARGET
        if previous is not None and (
            (steady and adaptation.settled(previous, trace, named)) or chains.spent > 1 / 4
        ):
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


def sample(
    fit: Gaussian, draws: int, rng: np.random.Generator, report: Report, dtype: Any, nuts: bool
) -> Draws:
    traits, free = fit.centre.problem.traits, len(fit.centre.t)
    named, small = free + len(traits.watched), traits.size < settings.CHAINS[0][0]
    wide = fit.marginal.reach.max(initial=0) > settings.WIDE_REACH
    count = next(n for size, n in settings.CHAINS if traits.size < size)
    length = max(-(-draws // count), settings.LEAST_STEPS)
    if nuts:
        count = next(n for n in (4, 5, 3, 2, 1) if draws % n == 0)
        length = max(draws // count, settings.LEAST_STEPS)
    elif wide and small and fit.centre.variance.mean() > settings.HEAVY_TAILS[0]:
        count, length = 2 * count, length * settings.HEAVY_TAILS[1] // 2  # or it would miss them
    chains = Chains(fit, devices.round_up(count), rng, nuts)  # any spare chains are not used
    affordable = settings.BUDGET / chains.cost / count / (length + settings.STEPS_AHEAD)
    most = int(np.clip(affordable, settings.LEAST_STEPS, settings.MOST_STEPS))
    kind = "wide and small" if wide and small else "wide" if wide else "nuts" if nuts else "usual"
    tuning = adaptation.init(fit.centre.t, fit.marginal.covariance, settings.ACCEPTANCE[kind])
    tuning = _warm_up(chains, tuning, most, named, report)
    room = max(-(-draws // count), int(settings.KEPT_VALUES / 2 / count / traits.size))
    run, retunes, first = _Run(), 0, length
    while True:
        while len(run.traces) < length:
            run = run.extended(chains, tuning, most, dtype, length if nuts else room)
            report(f"exact draw {len(run.traces) * count}")
        trace, infos = (
            np.stack(run.traces, axis=1)[:count],
            Info(*map(np.column_stack, zip(*run.infos))),
        )
        facts = convergence.measure(trace, named, not nuts)
        facts |= {"steps": trace.shape[0] * length, "divergences": int(infos.diverging.sum())}
        rates, shortfall = infos.acceptance_rate.mean(axis=1), convergence.shortfall(facts, draws)
        diverging = facts["divergences"] > settings.DIVERGENCES * facts["steps"]
        price = infos.n_steps.sum() * chains.cost / settings.BUDGET  # of this run
        left = (1 - chains.spent) / price  # in runs like it
        if (shortfall <= 1 and not diverging) or left < 0.25 or length >= settings.LONGEST_RUN:
            break
        rough = diverging or rates.min() < rates.mean() / 2
        retuning = rough or (shortfall > settings.RETUNE_ABOVE and not (nuts or tuning.fixed))
        if retunes < settings.RETUNES and left > 4 and retuning:
            # Draws under another tuning would be of another chain, so these count as warm-up.
            tuning, length = adaptation.after_window(tuning, trace[..., :free]), first
            if rough:
                tuning = adaptation.stricter(tuning, rates.mean())
            else:
                tuning = adaptation.lengthened(tuning, trace, named, rates.mean())
            tuning, run, retunes = chains.adopt(tuning), _Run(), retunes + 1
        elif shortfall <= 1:
            break
        else:
            length = math.ceil(length * min(np.clip(1.1 * shortfall, 1.25, 2), 1 + left))
    facts |= {"exact_steps": chains.gradients / draws, "acceptance": float(rates.mean())}
    steps = len(run.points)
    if nuts:
        picks = np.arange(count * steps).reshape(count, -1)[:, -(draws // count) :].ravel()
    else:
        # Spread the picks evenly from typical draws to extreme ones, to get the tails' share right.
        rates = trace[:, run.thin - 1 :: run.thin, named:]
        ranked = np.argsort(convergence.strangeness(rates).ravel())
        picks = np.sort(
            ranked[((np.arange(draws) + rng.random()) * len(ranked) / draws).astype(int)]
        )
    point = jax.tree.map(
        lambda *s: np.stack([s[i % steps][i // steps] for i in picks]), *run.points
    )
    if not nuts:
        return Draws(*point, facts=facts)
    stats = {k: v[:count].ravel()[picks] for k, v in infos._asdict().items() if k != "moved"}
    return Draws(*point, count, stats, facts)
