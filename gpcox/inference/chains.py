"""A population of exact chains that start from MGVI's draws."""

from __future__ import annotations

import itertools
import math
from typing import Any, NamedTuple

import jax
import numpy as np

from gpcox.backend import devices
from gpcox.backend.arrays import Array
from gpcox.inference import adaptation, settings, shear
from gpcox.inference.adaptation import Tuning
from gpcox.inference.gaussian import Gaussian
from gpcox.inference.problem import Report
from gpcox.inference.table import Table
from gpcox.inference.transitions import Info, State, Target, excess_of, hamiltonian, no_u_turn
from gpcox.inference.whitening import Point, Whitening


def _starts(solved: Array, count: int, fit: Gaussian, whitening: Whitening, rng: Any) -> Array:
    """MGVI's residuals. White noise serves as well where the coordinates whiten them all."""
    if len(solved) == count:
        return solved
    if fit.solver.preconditioner.packets is None and solved.var(axis=0).mean() < settings.WHITE:
        return rng.standard_normal((count, solved.shape[1]))
    return np.vstack([solved, whitening.whiten(fit.residuals(rng, count - len(solved)).x)])


def usual_acceptance(info: Info) -> float:
    """Without the worst few chains, which no step size would suit."""
    rates = np.sort(info.acceptance_rate.reshape(len(info.moved), -1).mean(axis=1))
    return float(rates[int(settings.UNRULY * len(rates)) :].mean())


class Chains:
    """The one owner of the chains' state. They share their coordinates and their tuning."""

    def __init__(
        self,
        target: Target,
        position: tuple[Array, Array],
        rng: np.random.Generator,
        cost: int,
        arithmetic: devices.Arithmetic,
        portable: bool = False,  # whether compiled code too may run in single precision
        nuts: bool = False,
    ) -> None:
        (u, z), count = position, len(position[0])
        self.target, self.count, self.rng, self.nuts, self.gradients = target, count, rng, nuts, 0
        self.cost, self._portable = cost + settings.OVERHEAD, portable
        self._place(arithmetic, target.table is None)
        spectra = target.problem.spectra(target.coordinates.centre)
        spectra = tuple(np.zeros((count, *np.shape(s))) for s in spectra)
        held = np.tile(() if target.held is None else target.held.values, (count, 1))
        rates = np.zeros((count, len(target.watched)))
        self.state = State((u, z), None, (u, z), Point(u, z, spectra), rates, held)
        self._restart(u, z)

    @classmethod
    def of(cls, fit: Gaussian, count: int, rng: np.random.Generator, nuts: bool) -> Chains:
        """Each starts from a draw of the Gaussian."""
        cost, arithmetic = fit.solver.cost, fit.solver.arithmetic
        informed = np.flatnonzero(fit.centre.weights > 0)
        bins = rng.choice(informed if len(informed) else [0], settings.WATCHED_BINS)
        u = rng.standard_normal((count, len(fit.centre.t)))
        residuals = fit.residuals(rng, min(count, settings.SOLVED_STARTS)).x
        if nuts:  # a few chains cannot afford to lose one to a wild start
            u *= np.minimum(1, settings.FIRST_REACH / (fit.marginal.reach + 1e-9))
        if not nuts and shear.helps(fit, residuals):
            coordinates: Any = shear.Shear.of(fit, rng)
            table, z = None, rng.standard_normal((count, residuals.shape[1]))
            cost, arithmetic = cost + coordinates.cost, arithmetic._replace(single=False)
        else:
            coordinates, table = Whitening.of(fit), None if nuts else Table.of(fit)
            z = _starts(coordinates.whiten(residuals), count, fit, coordinates, rng)
        if fit.solver.rounded and table is not None:
            arithmetic = arithmetic._replace(single=True)
        target = Target(fit.centre.problem, coordinates, table, bins.astype(np.int32), fit.held)
        portable = fit.centre.tolerates_float32(host=False)
        return cls(target, (u, z), rng, cost, arithmetic, portable, nuts)

    def _place(self, arithmetic: devices.Arithmetic, compiled: bool) -> None:
        if compiled:
            arithmetic = devices.Arithmetic(arithmetic.single and self._portable, True)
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

    def step(self, tuning: Tuning, most: int, shares: Array = 1.0) -> tuple[Info, Array]:
        """Move every chain. Return the report, and (chains, quantities) of what is watched."""
        jitter, steps = self.rng.uniform(*settings.JITTER, self.count), tuning.length / tuning.step
        steps, traits = min(math.ceil(steps), most), self.target.problem.traits
        work = (self.gradients + settings.STEPS_AHEAD * steps * self.count) * traits.width
        quicker = self._portable or not self.arithmetic.single  # or else it would lose as much
        if (
            work > settings.COMPILE_ABOVE
            and quicker
            and traits.compilable
            and not self.arithmetic.compiled
        ):
            self._place(self.arithmetic, True)
        size = tuning.step if self.nuts else min(tuning.step, tuning.length / steps)
        info = self._transition(
            size * jitter * shares, most.bit_length() - 1 if self.nuts else steps
        )
        if self.target.held is not None:
            self._leap()
        (t, latents, _), rates = self.point, devices.get(self.state.watched)
        watched = [t, latents[:, list(traits.watched)], rates, rates.mean(axis=1)]
        return info, np.column_stack(watched).astype(float)

    def _leap(self) -> None:
        position, held, excess = devices.get(
            (self.state.position, self.state.held, self.state.excess)
        )
        for far, (index, leap) in itertools.product(
            settings.LEAPS, enumerate(self.target.held.leaps)
        ):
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
        return (
            point._replace(latents=self.target.held.filled(point.latents, held))
            if held.size
            else point
        )

    def adopt(self, tuning: Tuning) -> Tuning:
        """Move to the tuning's coordinates, with every chain staying where it is."""
        (_, old, table, *_), (u, z) = self.target, devices.get(self.state.position)
        if table is not None:  # parameters that interact cause rejections that no step size cures
            host = self.arithmetic._replace(compiled=False)
            problem, own = self.target.at(devices.get(self.state.held)[:32])
            error = Whitening.table_error(*host.put((own, problem, u[:32], z[:32], table)))
            rejections = np.fmin(abs(error - np.median(error)), 0.5).mean()
            if rejections > settings.TABLE_ERROR:
                self.target = self.target._replace(table=None)
                self._place(self.arithmetic, True)
                tuning = adaptation.afresh(tuning)
        new = {"centre": tuning.centre, "spread": tuning.spread}
        self.target = self.target._replace(coordinates=old._replace(**new))
        placed = self._placed.coordinates._replace(**self.arithmetic.put(new))
        self._placed = self._placed._replace(coordinates=placed)
        t = old.centre + u @ old.spread.T
        self._restart(np.linalg.solve(tuning.spread, (t - tuning.centre).T).T, z)
        return tuning

    def rescue(self, stuck: Array) -> None:
        """Restart from others any chains that began where the Gaussian is badly wrong."""
        lost = np.resize(stuck, self.count) | ~np.isfinite(devices.get(self.state.excess))
        if lost.any():
            healthy = np.flatnonzero(~lost | lost.all())
            source = np.where(lost, self.rng.choice(healthy, self.count), range(self.count))
            self.state = jax.tree.map(lambda a: a[source], devices.get(self.state))
        if lost.all():
            self._restart(*(q / 2 for q in self.state.position))

    def most_steps(self, length: int) -> int:
        """In a trajectory, so that a run of this `length` stays within the budget."""
        affordable = settings.BUDGET / self.cost / self.count / (length + settings.STEPS_AHEAD)
        return int(np.clip(affordable, settings.LEAST_STEPS, settings.MOST_STEPS))

    def runs_left(self, infos: Info) -> float:
        """What is left of the budget, in runs like the one that these report."""
        return (1 - self.spent) * settings.BUDGET / (infos.n_steps.sum() * self.cost)

    @property
    def spent(self) -> float:
        """The share of the budget."""
        return self.gradients * self.cost / settings.BUDGET


class Run(NamedTuple):
    """Steps under one tuning. All are traced, and the latents of every `thin`-th are kept."""

    room: int  # the steps whose latents are kept, at least
    dtype: Any
    traces: tuple[Array, ...] = ()
    infos: tuple[Info, ...] = ()
    points: tuple[Point, ...] = ()
    thin: int = 1

    def emptied(self) -> Run:
        return Run(self.room, self.dtype)

    def extended(
        self,
        chains: Chains,
        tuning: Tuning,
        most: int,
        length: int,
        report: Report,
        adapt: bool = False,
    ) -> tuple[Run, Tuning]:
        run = self
        while len(run.traces) < length:
            info, trace = chains.step(tuning, most)
            if adapt:
                tuning = adaptation.after_step(tuning, usual_acceptance(info), settings.GAINS[0])
            run = run._replace(traces=(*run.traces, trace), infos=(*run.infos, info))
            if not len(run.traces) % run.thin:
                t, *fields = chains.point
                fields = jax.tree.map(lambda a: a.astype(self.dtype), fields)
                run = run._replace(points=(*run.points, Point(t, *fields)))
            if len(run.points) >= 2 * run.room:
                run = run._replace(points=run.points[1::2], thin=2 * run.thin)
            report(f"exact step {len(run.traces)} of {length}, {chains.spent:.0%} of the budget")
        return run, tuning

    def stacked(self, count: int) -> tuple[Array, Info]:
        """The first `count` chains' traces and reports, with the steps on the second axis."""
        infos = Info(*(np.column_stack(column)[:count] for column in zip(*self.infos)))
        return np.stack(self.traces, axis=1)[:count], infos

    def picked(self, picks: np.ndarray) -> Point:
        """Some of the kept points, which are numbered chain after chain."""
        places = list(zip(*np.divmod(picks, len(self.points))))
        return jax.tree.map(lambda *s: np.stack([s[i][chain] for chain, i in places]), *self.points)
