"""Run exact chains from MGVI's draws: tune them, and go on until their draws are precise enough."""

from __future__ import annotations

import math
from typing import Any

import jax
import numpy as np
from numpyro.diagnostics import effective_sample_size, split_gelman_rubin

from gpcox.arrays import Array
from gpcox.inference import devices
from gpcox.inference.nested import Gaussian
from gpcox.inference.problem import Draws, Report
from gpcox.inference.transitions import State, hamiltonian, no_u_turn
from gpcox.inference.whitening import Point, Whitening

# Effective draws wanted per draw, for the rate and for each hyperparameter.
RATE_TARGET, PARAMETER_TARGET = 0.5, 0.2
# Gradients times latents that a fit may spend on extra precision: about a minute on two cores.
BUDGET = 2.5e9


class Chains:
    """A population of chains that share their step size and their whitening."""

    def __init__(self, fit: Gaussian, count: int, rng: np.random.Generator, nuts: bool) -> None:
        self.problem, self.count, self.rng, self.nuts = fit.problem, count, rng, nuts
        self.whitening = Whitening.of(fit)
        self._placed = devices.put(self.whitening)
        self.size, self.length, self.most, self.gradients = 0.4, 2.0, 1024, 0
        candidates = np.flatnonzero(fit.local.weights > 0)
        self.watched = devices.put(rng.choice(candidates if len(candidates) else [0], 48))
        u = 0.7 * rng.standard_normal((count, len(fit.t)))
        z = self.whitening.whiten(fit.residuals(rng, count))
        spectra = tuple(np.zeros((count, *np.shape(s))) for s in fit.local.spectra)
        self.state = State((u, z), u[:, :0], (u, z), Point(u, z, spectra), np.zeros((count, 48)))
        self._evaluate(u, z)

    def _evaluate(self, u: Array, z: Array) -> None:
        """A step of length 0 fills in the state of new positions."""
        blank = (np.zeros_like(u), np.zeros_like(z))
        excess = np.full(self.count, np.inf)
        self.state = self.state._replace(position=(u, z), excess=excess, gradient=blank)
        self._transition(np.zeros(self.count), 0 if self.nuts else 1)

    def _transition(self, sizes: Array, steps: int) -> dict[str, Array]:
        momentum = tuple(self.rng.standard_normal(q.shape) for q in self.state.position)
        chance = self.rng.random(self.count)
        chance = (chance * 2**31).astype(np.int32) if self.nuts else np.log(chance)
        shared = (self.problem, self._placed, self.watched, steps)
        kernel = no_u_turn if self.nuts else hamiltonian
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
        return self._transition(min(self.size, self.length / steps) * jitter, steps)

    def trace(self) -> Array:
        """What is watched for convergence: (chains, hyperparameters + bins + 1)."""
        t, watched = devices.get((self.state.point.t, self.state.watched))
        return np.column_stack([t, watched, watched.mean(axis=1)])

    def warm_up(self, report: Report) -> None:
        free, stuck = len(self.whitening.centre), np.zeros(self.count)
        span = max(5, 120 // self.count) if self.nuts or self.problem.size < 50_000 else 6
        target = 0.85 if self.nuts or self.problem.size < 5000 else 0.75
        previous, done = None, 0
        for block in range(12):
            traces = []
            for _ in range(span):
                stats = self.step(4 << min(done, 8))
                rate, done = stats["acceptance_rate"].mean(), done + 1
                pace = 1.5 if block == 0 or rate < 0.3 else 0.7
                self.size = min(self.size * math.exp(pace * (rate - target)), 1.0)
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
            self._rewhiten(trace[..., :free].reshape(len(trace) * self.count, free))
            if previous is not None and not longer and rate > target - 0.25:
                shift = abs(mean - previous) / np.sqrt(variance)
                limit = 0.3 + 4 / math.sqrt(span * self.count)
                if max(shift[:free].max(initial=0), np.quantile(shift[free:], 0.9)) < limit:
                    return
            if block > 0 and self.gradients * self.problem.size > BUDGET / 2:
                return
            previous = mean

    def _rescue(self, stuck: Array, rate: float) -> None:
        """Restart from a healthy chain any that began where the Gaussian is badly wrong."""
        lost = ~np.isfinite(devices.get(self.state.excess)) | ((stuck >= 4) & (rate > 0.4))
        if lost.all():
            self._evaluate(*(q / 2 for q in devices.get(self.state.position)))
        elif lost.any():
            source = np.where(lost, self.rng.choice(np.flatnonzero(~lost), self.count), range(self.count))
            self.state = jax.tree.map(lambda leaf: leaf[source], devices.get(self.state))
            stuck[lost] = 0

    def _rewhiten(self, t: Array) -> None:
        """Fit the hyperparameters' centre and spread to the chains."""
        if not t.size:
            return
        old, centre = self.whitening, t.mean(axis=0)
        trust = len(t) / (len(t) + 8 * t.shape[1])
        covariance = trust * np.atleast_2d(np.cov(t.T)) + (1 - trust) * old.spread @ old.spread.T
        new = {"centre": centre, "spread": np.linalg.cholesky(covariance)}
        self.whitening, self._placed = old._replace(**new), self._placed._replace(**devices.put(new))
        u, z = devices.get(self.state.position)
        t = old.centre + u @ old.spread.T
        self._evaluate(np.linalg.solve(new["spread"], (t - centre).T).T, z)


def sample(
    fit: Gaussian, draws: int, rng: np.random.Generator, report: Report, nuts: bool, dtype: Any
) -> Draws:
    size, free = fit.problem.size, len(fit.t)
    if nuts:
        count = next(n for n in (4, 5, 3, 2, 1) if draws % n == 0)
    else:
        count = 32 if size < 4000 else 16 if size < 50_000 else 8
    chains = Chains(fit, devices.round_up(count), rng, nuts)
    length = max(8, -(-draws // count))
    chains.most = int(np.clip(BUDGET / size / count / (length + 20), 16, 1024))
    chains.warm_up(report)
    kept: list[Any] = []
    thin = 1
    while True:
        while len(kept) < length:
            for _ in range(thin):
                stats = chains.step()
            point = jax.tree.map(lambda a: a.astype(dtype), devices.get(chains.state.point[1:]))
            kept.append((chains.trace(), *point, stats))
            report(f"draw {min(len(kept) * count, draws)} of {draws}")
        trace = np.stack([entry[0][:count] for entry in kept], axis=1)
        facts = _precision(trace, free, min(1.0, draws / (length * count)), draws)
        short = facts["rate_ess"] < RATE_TARGET * draws or facts["parameter_ess"] < PARAMETER_TARGET * draws
        affordable = 2 * chains.gradients * size < BUDGET and thin < 16
        if nuts or not (affordable and (short or facts["r_hat"] > 1.1)):
            break
        kept, thin = kept[1::2], 2 * thin
    # Chain after chain, the last draws of each.
    share = -(-draws // count)
    order = [(chain, step) for chain in range(count) for step in range(length - share, length)]
    order = [order[i] for i in np.linspace(0, len(order) - 1, draws).round().astype(int)]
    t, latents, spectra, stats = jax.tree.map(
        lambda *steps: np.stack([steps[step][chain] for chain, step in order]), *kept
    )
    facts |= {"exact_steps": chains.gradients / draws, "acceptance": stats["acceptance_rate"].mean()}
    stats.pop("moved")
    return Draws(t[:, :free], latents, spectra, *((count, stats) if nuts else (1, {})), facts)


def _precision(trace: Array, free: int, share: float, draws: int) -> dict[str, float]:
    """Effective sample sizes and r_hat, from a trace (chains, steps, quantities)."""
    with np.errstate(all="ignore"):
        ess, r_hat = effective_sample_size(trace), split_gelman_rubin(trace)
    # A negative estimate means draws so anticorrelated that they beat independent ones.
    ess = np.minimum(np.nan_to_num(np.where(ess < 0, np.inf, ess), nan=np.inf) * share, draws)
    r_hat = np.nan_to_num(r_hat, nan=1.0)
    return {
        "rate_ess": float(np.quantile(ess[free:], 0.2)),
        "parameter_ess": float(ess[:free].min(initial=draws)),
        "r_hat": float(max(r_hat[:free].max(initial=1), np.quantile(r_hat[free:], 0.8))),
    }
