"""Metric Gaussian variational inference as published (Knollmüller and Ensslin 2019)."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from tqdm import trange

from gpcox.backend.arrays import Array
from gpcox.inference.solver import Metric, conjugate_gradients
from gpcox.inference.standardise import WRAPPERS, StandardModel, refuse, weight


class MGVIState(NamedTuple):
    centre: Array  # in standard-normal coordinates
    change: Array  # the last update's root mean square move, in posterior standard deviations
    rng_key: Array


class MGVIResult(NamedTuple):
    state: MGVIState
    losses: Array
    converged: bool


def _parameters(d: Any, value: Array) -> list[tuple[Array, Array]]:
    """An observation's parameters, each with its Fisher information."""
    if hasattr(d, "likelihood"):  # one of a Cox process's
        return [(jnp.log(d.rate), d.likelihood.fisher(value, jnp.log(d.rate)))]
    if isinstance(d, dist.Poisson):
        return [(jnp.log(d.rate), d.rate)]
    if type(d) is dist.Normal:
        return [(d.loc, 1 / d.scale**2), (jnp.log(d.scale), 2.0)]
    if isinstance(d, dist.GammaPoisson):
        share = d.mean / (d.mean + d.concentration)
        # The information on the concentration has no closed form. This is its normal limit.
        return [
            (jnp.log(d.mean), d.concentration * share),
            (jnp.log(d.concentration), share**2 / 2),
        ]
    if isinstance(
        d, dist.BernoulliProbs | dist.BernoulliLogits | dist.BinomialProbs | dist.BinomialLogits
    ):
        return [(d.logits, getattr(d, "total_count", 1) * d.probs * (1 - d.probs))]
    return []


def _predict(model: StandardModel, z: Array) -> tuple[Array, Array]:
    """The parameters of every observation, and the Fisher information on each."""
    values, weights = [jnp.zeros(0)], [jnp.zeros(0)]
    for site in (s for s in model.trace(z).values() if s.get("is_observed")):
        d, share = site["fn"], weight(site)
        shape = jnp.broadcast_shapes(d.shape(), jnp.shape(site["value"]))
        while isinstance(d, WRAPPERS):
            mask = jnp.asarray(d._mask if isinstance(d, dist.MaskedDistribution) else 1.0)
            share, d = share * mask.reshape(mask.shape + (1,) * d.event_dim), d.base_dist
        if not (pairs := _parameters(d, site["value"])):
            raise refuse(
                site, f"the joint algorithm has no metric for {type(d).__name__}. Use MGVI."
            )
        for value, information in pairs:
            values.append(jnp.broadcast_to(value, shape).ravel())
            weights.append(jnp.broadcast_to(share * information, shape).ravel())
    return jnp.concatenate(values), jnp.concatenate(weights)


class JointMGVI:
    """Fits a Gaussian whose precision is the Fisher metric, jointly over all latent sites.

    Each update draws `num_pairs` mirrored residuals, and moves the centre by `newton_steps` on the
    negative log posterior averaged over them. It computes in the caller's precision. It is biased
    wherever a scale multiplies latents, and is here for comparison with `MGVI`. `model` is a
    NumPyro model, and `cg_steps` limits each solve.
    """

    def __init__(
        self,
        model: Callable[..., Any],
        num_pairs: int = 8,
        newton_steps: int = 3,
        cg_steps: int = 300,
    ) -> None:
        if min(num_pairs, newton_steps, cg_steps) < 1:
            raise ValueError("num_pairs, newton_steps and cg_steps must each be 1 or more.")
        self.model, self.num_pairs = model, num_pairs
        self.newton_steps, self.cg_steps = newton_steps, cg_steps

    def init(self, rng_key: Array, *args: Any, **kwargs: Any) -> MGVIState:
        """Bind the model's arguments, and start at the prior's median."""
        self._standard = StandardModel(functools.partial(self.model, *args, **kwargs), strict=True)
        self._predict = functools.partial(_predict, self._standard)
        self._outputs = len(jax.eval_shape(self._predict, jnp.zeros(self._standard.size))[0])
        # New functions, since the compiled ones hold the old arguments.
        self._compiled = [jax.jit(functools.partial(f)) for f in (self._update, self._samples)]
        self._sites = jax.jit(self._standard.sites)
        return MGVIState(jnp.zeros(self._standard.size), jnp.full((), jnp.inf, float), rng_key)

    def update(self, state: MGVIState) -> tuple[MGVIState, Array]:
        """One iteration. Returns the new state and the average negative log posterior."""
        return self._compiled[0](state)

    def run(
        self,
        rng_key: Array,
        num_steps: int,
        *args: Any,
        progress_bar: bool = True,
        callback: Callable[[MGVIState], None] | None = None,
        **kwargs: Any,
    ) -> MGVIResult:
        """Iterate until the centre settles, at most `num_steps` times."""
        state, losses, converged = self.init(rng_key, *args, **kwargs), [], False
        for _ in trange(num_steps, disable=not progress_bar):
            state, loss = self.update(state)
            losses.append(loss)
            if callback is not None:
                callback(state)
            if converged := bool(state.change < 0.05 and jnp.isfinite(loss)):
                break
        return MGVIResult(state, jnp.array(losses), converged)

    def centre(self, state: MGVIState) -> dict[str, Array]:
        """The value of each site at the Gaussian's centre."""
        return self._sites(state.centre)

    def get_samples(self, rng_key: Array, state: MGVIState, num_samples: int) -> dict[str, Array]:
        """Independent draws of the latent and deterministic sites."""
        keys = jax.random.split(rng_key, num_samples)
        return jax.tree.map(np.asarray, self._compiled[1](keys, state.centre))

    def _metric(self, z: Array) -> Metric:
        predict = self._predict
        return Metric.at(lambda z: predict(z)[0], z, jnp.sqrt(predict(z)[1]))

    def _solve(self, matrix: Any, target: Array, tolerance: Array) -> Array:
        start = jnp.zeros_like(target)
        return conjugate_gradients(matrix, target, start, lambda x: x, tolerance, self.cg_steps)[0]

    def _residual(self, metric: Metric, key: Array) -> Array:
        size = self._standard.size
        noise = jax.random.normal(key, (size + self._outputs,))
        return self._solve(metric, metric.source(noise[:size], noise[size:]), 1e-4)

    def _samples(self, keys: Array, centre: Array) -> dict[str, Array]:
        metric = self._metric(centre)

        def sample(key: Array) -> dict[str, Array]:
            return self._standard.sites(centre + self._residual(metric, key))

        return jax.lax.map(sample, keys, batch_size=max(1, min(50, 200_000 // len(centre))))

    def _update(self, state: MGVIState) -> tuple[MGVIState, Array]:
        # The same noise at every update makes the iteration a fixed-point one, which can settle.
        keys = jax.random.split(state.rng_key, self.num_pairs)
        residuals = jax.vmap(functools.partial(self._residual, self._metric(state.centre)))(keys)
        residuals = jnp.concatenate([residuals, -residuals])

        def loss(centre: Array) -> Array:
            z = centre + residuals
            return (jax.vmap(self._standard.excess)(z) + jnp.vecdot(z, z) / 2).mean()

        def newton(centre: Array, _: None) -> tuple[Array, tuple[Array, Array]]:
            value, gradient = jax.value_and_grad(loss)(centre)
            predict = jax.vmap(self._predict)
            root = jnp.sqrt(predict(centre + residuals)[1] / len(residuals))
            metric = Metric.at(lambda z: predict(z + residuals)[0], centre, root)
            step = -self._solve(metric, gradient, 1e-6 * (gradient @ gradient))
            length = jax.lax.while_loop(
                lambda a: (a > 1e-12) & ~(loss(centre + a * step) <= value), lambda a: a / 3, 1.0
            )
            move = jnp.where(length > 1e-12, length * step, 0)
            return centre + move, (value, -gradient @ move)

        centre, (values, drops) = jax.lax.scan(newton, state.centre, length=self.newton_steps)
        informed = jnp.maximum(len(centre) - (residuals**2).sum(axis=1).mean(), 1)
        change = jnp.sqrt(abs(drops.sum()) / informed)
        return MGVIState(centre, change, state.rng_key), values[-1]
