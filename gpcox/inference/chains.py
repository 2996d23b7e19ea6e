"""Run exact chains from MGVI's draws: tune them, and go on until their draws are precise enough."""

from __future__ import annotations

import math
from typing import Any

import jax
import numpy as np
from numpyro.diagnostics import effective_sample_size, split_gelman_rubin
from scipy.special import ndtri

from gpcox.arrays import Array
from gpcox.inference import devices, shear
from gpcox.inference.gaussian import Gaussian
from gpcox.inference.problem import Draws, Report
from gpcox.inference.table import Table
from gpcox.inference.transitions import State, hamiltonian, no_u_turn
from gpcox.inference.whitening import Point, Whitening

# Effective draws wanted per draw, for the rate and for each hyperparameter.
RATE_TARGET, PARAMETER_TARGET = 0.5, 0.2
WIDTH_TARGET = 0.018  # the relative Monte Carlo error of the bands' width, at 1,000 draws
# Gradients times their cost, in latents, that a fit may spend: about a minute on two cores.
BUDGET = 4e9
# Compiled chains are about twice as fast as NumPy's. From this much work, that repays compiling.
COMPILE_ABOVE = 1.5e8


class Chains:
    """A population of chains that share their step size and their whitening."""

    def __init__(self, fit: Gaussian, count: int, rng: np.random.Generator, nuts: bool) -> None:
        self.problem, self.count, self.rng, self.nuts = fit.problem, count, rng, nuts
        self.cost = fit.cost
        self.size, self.length, self.most, self.gradients = 0.4, 2.0, 1024, 0
        candidates = np.flatnonzero(fit.local.weights > 0)
        watched = rng.choice(candidates if len(candidates) else [0], 48).astype(np.int32)
        u = 0.7 * rng.standard_normal((count, len(fit.t)))
        residuals = fit.residuals(rng, count)
        self.whitening: Any
        if not nuts and shear.helps(fit, residuals):
            self.whitening, self._table, fit.single = shear.Shear.of(fit, rng), None, False
            self.cost += self.whitening.cost
            z = rng.standard_normal(residuals.shape)
        else:
            self.whitening, self._table = Whitening.of(fit), None if nuts else Table.of(fit)
            z = self.whitening.whiten(residuals)
        spectra = tuple(np.zeros((count, *np.shape(s))) for s in fit.problem.spectra(fit.t))
        self.state = State((u, z), u[:, :0], (u, z), Point(u, z, spectra), np.zeros((count, 48)))
        # A wide posterior has tails that need far shorter steps than its bulk does.
        self.target = 0.85 if nuts else 0.75
        if fit.reach.max(initial=0) > 0.25:
            self.target = 0.95 if self.problem.size < 4000 else 0.88
        self._fit, self._watched = fit, watched
        self._share(self._table is None or fit.compiled)
        self._evaluate(u, z)

    def _share(self, compiled: bool) -> None:
        shared = (self.problem, self.whitening, self._table, self._watched)
        self._compiled, self._shared = compiled, self._fit.put(shared, compiled)

    def _audit_table(self) -> None:
        """Hyperparameters that interact cause rejections that no shorter step would prevent."""
        if self._table is None:
            return
        arguments = (self.whitening, self.problem, *devices.get(self.state.position), self._table)
        error = Whitening.table_error(*self._fit.put(arguments, False))
        if np.fmin(abs(error - np.median(error)), 0.5).mean() > 0.8 * (1 - self.target):
            self._table, self.size = None, max(self.size, 0.2)
            self._share(True)

    def _evaluate(self, u: Array, z: Array) -> None:
        """A step of length 0 fills in the state of new positions."""
        blank = (np.zeros_like(u), np.zeros_like(z))
        excess = np.full(self.count, np.inf)
        self.state = self.state._replace(position=(u, z), excess=excess, gradient=blank)
        self._transition(np.zeros(self.count), 0 if self.nuts else 1)

    def _transition(self, sizes: Array, steps: int) -> dict[str, Array]:
        kind = self._fit.kind
        momentum = tuple(self.rng.standard_normal(q.shape, kind) for q in self.state.position)
        chance = self.rng.random(self.count)
        chance = (chance * 2**31).astype(np.int32) if self.nuts else np.log(chance)
        shared = (*self._shared, steps)
        kernel = no_u_turn if self.nuts else hamiltonian
        with self._fit.precision():
            self.state, stats = kernel(shared, (self.state, momentum, sizes, chance))
        stats = devices.get(stats)
        self.gradients += int(stats["n_steps"].sum()) if self.nuts else steps * self.count
        return stats

    def step(self, most: int = 1024) -> dict[str, Array]:
        # Varied steps break resonances, and let a chain in a tight corner get out.
        jitter = self.rng.uniform(0.5, 1.2, self.count)
        if self.nuts:
            return self._transition(self.size * (0.6 + jitter / 2), most.bit_length() - 1)
        steps = min(math.ceil(self.length / self.size), self.most, most)
        work = (self.gradients + 60 * steps * self.count) * self.problem.width
        if work > COMPILE_ABOVE and not self._compiled:
            self._share(True)
        return self._transition(min(self.size, self.length / steps) * jitter, steps)

    def trace(self) -> Array:
        """What is watched for convergence: (chains, hyperparameters + bins + 1)."""
        t, watched = devices.get((self.state.point.t, self.state.watched))
        return np.column_stack([t, watched, watched.mean(axis=1)]).astype(float)

    def retune(self, rate: float, pace: float) -> None:
        """Move the step size towards the target, given that rejections grow as its square."""
        error = np.clip(math.log((1 - self.target) / (1.005 - rate)) / 2, -1, 0.4)
        self.size = min(self.size * math.exp(pace * error), 1.0)

    def warm_up(self, report: Report) -> None:
        free, stuck = len(self.whitening.centre), np.zeros(self.count)
        span = max(5, 120 // self.count) if self.nuts or self.problem.size < 50_000 else 6
        previous, done, target = None, 0, self.target
        for block in range(12):
            traces = []
            for _ in range(span):
                stats = self.step(4 << min(done, 8))
                rate, done = stats["acceptance_rate"].mean(), done + 1
                self.retune(rate, 1.5 if rate < 0.2 else 0.8 if block == 0 else 0.35)
                stuck = np.where(stats["moved"], 0, stuck + 1)
                self._rescue(stuck, rate)
                traces.append(self.trace())
                report(f"warm-up step {done}")
            trace = np.array(traces[span // 3 if block == 0 else 0 :])
            mean, variance = trace.mean((0, 1)), trace.var((0, 1)) + 1e-300
            lag = 1 - (np.diff(trace, axis=0) ** 2).mean((0, 1)) / (2 * variance)
            slow = lag[:free].max(initial=0) > 0.7 or np.quantile(lag[free:], 0.8) > 0.45
            longer = slow and not self.nuts and block > 0 and self.length / self.size < self.most
            self.length *= 1.6 if longer else 1
            self.rewhiten(trace[..., :free])
            if previous is not None and not longer and rate > target - 0.25:
                shift = abs(mean - previous) / np.sqrt(variance)
                limit = 0.3 + 4 / math.sqrt(span * self.count)
                if max(shift[:free].max(initial=0), np.quantile(shift[free:], 0.9)) < limit:
                    return
            if block > 0 and self.gradients * self.cost > BUDGET / 2:
                return
            previous = mean

    def _rescue(self, stuck: Array, rate: float) -> None:
        """Restart from a healthy chain any that began where the Gaussian is badly wrong."""
        lost = ~np.isfinite(devices.get(self.state.excess)) | ((stuck >= 4) & (rate > 0.4))
        if lost.all():
            self._evaluate(*(q / 2 for q in devices.get(self.state.position)))
        elif lost.any():
            source = np.where(
                lost, self.rng.choice(np.flatnonzero(~lost), self.count), range(self.count)
            )
            self.state = jax.tree.map(lambda leaf: leaf[source], devices.get(self.state))
            stuck[lost] = 0

    def rewhiten(self, t: Array) -> None:
        """Fit the hyperparameters' centre and spread to the chains."""
        if not t.size:
            return
        self._audit_table()
        t = t.reshape(-1, t.shape[-1])
        old, centre = self.whitening, t.mean(axis=0)
        trust = len(t) / (len(t) + 8 * t.shape[1])
        covariance = trust * np.atleast_2d(np.cov(t.T)) + (1 - trust) * old.spread @ old.spread.T
        new = {"centre": centre, "spread": np.linalg.cholesky(covariance)}
        self.whitening = old._replace(**new)
        problem, whitening, *rest = self._shared
        self._shared = (problem, whitening._replace(**self._fit.put(new, self._compiled)), *rest)
        u, z = devices.get(self.state.position)
        t = old.centre + u @ old.spread.T
        self._evaluate(np.linalg.solve(new["spread"], (t - centre).T).T, z)


def sample(
    fit: Gaussian, draws: int, rng: np.random.Generator, report: Report, nuts: bool, dtype: Any
) -> Draws:
    size, free = fit.problem.size, len(fit.t)
    # A short run would miss heavy tails without knowing it.
    heavy = (
        not nuts and size < 4000 and fit.reach.max(initial=0) > 0.25 and fit.variance.mean() > 0.5
    )
    if nuts:
        count = next(n for n in (4, 5, 3, 2, 1) if draws % n == 0)
    else:
        count = 64 if heavy and size < 1000 else 32 if size < 4000 else 16 if size < 50_000 else 8
    chains = Chains(fit, devices.round_up(count), rng, nuts)
    length = max(16 if size < 4000 else 8, -(-draws // count))
    chains.most = int(np.clip(BUDGET / chains.cost / count / (length + 20), 16, 1024))
    length *= 4 if heavy else 1
    chains.warm_up(report)
    kept: list[Any] = []
    thin = 1
    while True:
        while len(kept) < length:
            for _ in range(thin):
                stats = chains.step()
            point = jax.tree.map(lambda a: a.astype(dtype), devices.get(chains.state.point[1:]))
            kept.append((chains.trace(), *point, stats))
            report(f"exact draw {len(kept) * count}")
        trace = np.stack([entry[0][:count] for entry in kept], axis=1)
        facts, precise = _precision(trace, free, draws)
        sluggish = facts["parameter_ess"] < PARAMETER_TARGET * draws / 2
        if (
            nuts
            or precise
            or 2 * chains.gradients * chains.cost > BUDGET
            or thin * length * count > (12 if sluggish else 6) * max(draws, 512)
        ):
            break
        rates = np.mean([entry[-1]["acceptance_rate"] for entry in kept[length // 2 :]], axis=0)
        # A chain that sticks in the neck of a funnel needs shorter steps, and not more of them.
        sticking = rates.min() < rates.mean() / 2 and chains.target < 0.95
        if sticking:
            chains.target = 1 - (1 - chains.target) / 3
        chains.retune(rates.mean(), 0.7)
        chains.rewhiten(trace[..., :free])
        if sluggish and not sticking:
            chains.length *= 2  # along a slow direction, that gains four times
        if 2 * length * count * size < 2e7:
            length *= 2
        else:
            kept, thin = kept[1::2], 2 * thin
    if nuts:
        picks = np.arange(count * length).reshape(count, -1)[:, -(draws // count) :].ravel()
    else:
        # Spread the picks evenly from typical draws to extreme ones, to get the tails' share right.
        ranked = np.argsort(_strangeness(trace[..., free:]).ravel())
        picks = np.sort(
            ranked[((np.arange(draws) + rng.random()) * len(ranked) / draws).astype(int)]
        )
    t, latents, spectra, stats = jax.tree.map(
        lambda *steps: np.stack([steps[pick % length][pick // length] for pick in picks]), *kept
    )
    acceptance = np.mean([entry[-1]["acceptance_rate"] for entry in kept])
    facts |= {"exact_steps": chains.gradients / draws, "acceptance": float(acceptance)}
    stats.pop("moved")
    return Draws(t[:, :free], latents, spectra, count if nuts else 1, stats if nuts else {}, facts)


def _strangeness(trace: Array) -> Array:
    """Each draw's mean squared distance from the posterior mean, in sd."""
    return ((trace - trace.mean((0, 1))) ** 2 / (trace.var((0, 1)) + 1e-300)).mean(axis=-1)


def _precision(trace: Array, free: int, draws: int) -> tuple[dict[str, float], bool]:
    """From a trace (chains, steps, quantities): figures of merit, and whether they will do."""
    flat = trace.reshape(-1, trace.shape[-1])
    ranks = np.column_stack([np.sort(column).searchsorted(column) for column in flat.T])
    scores = ndtri((ranks + 0.5) / len(flat)).reshape(trace.shape)  # so that no long tail dominates
    ess, r_hat = effective_sample_size(scores), split_gelman_rubin(scores)
    # A negative estimate means draws so anticorrelated that they beat independent ones.
    fixed = np.ptp(flat, axis=0) == 0
    ess, r_hat = np.fmin(np.where(fixed | (ess < 0), np.inf, ess), draws), np.where(fixed, 1, r_hat)
    facts = {
        "rate_ess": float(np.quantile(ess[free:], 0.2)),
        "parameter_ess": float(ess[:free].min(initial=draws)),
        "r_hat": float(max(r_hat[:free].max(initial=1), np.quantile(r_hat[free:], 0.8))),
    }
    width_error = _strangeness(trace[..., free:]).mean(axis=1).std() / math.sqrt(len(trace)) / 2
    return facts, (
        facts["rate_ess"] >= RATE_TARGET * draws
        and facts["parameter_ess"] >= PARAMETER_TARGET * draws
        and facts["r_hat"] < 1.1 + 2 / trace.shape[1]
        and width_error < WIDTH_TARGET * math.sqrt(1000 / draws)
    )
