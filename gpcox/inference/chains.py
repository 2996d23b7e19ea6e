"""A population of exact chains that start from MGVI's draws."""

from __future__ import annotations

import itertools
import math
from typing import Any

import numpy as np

from gpcox.backend import devices
from gpcox.backend.arrays import Array
from gpcox.inference import adaptation, settings, shear
from gpcox.inference.adaptation import Tuning
from gpcox.inference.gaussian import Gaussian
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
            problem, own = self.target.at(devices.get(self.state.held))
            error = Whitening.table_error(*host.put((own, problem, u, z, table)))
            rejections = np.fmin(abs(error - np.median(error)), 0.5).mean()
            if rejections > settings.TABLE_ERROR * (1 - tuning.target):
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
