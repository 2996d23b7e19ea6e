"""`MGVI`: the engine's nested Gaussian and exact steps, for the user's own NumPyro model."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from gpcox.backend import cores, devices
from gpcox.backend.arrays import Array, in_float64
from gpcox.inference import convergence, general, settings
from gpcox.inference.density import Density
from gpcox.inference.general import State
from gpcox.inference.standardise import StandardModel
from gpcox.model.progress import reporter
from gpcox.posterior.diagnostics import Diagnostics, UntrustedFitWarning


class Result(NamedTuple):
    state: State
    losses: np.ndarray
    converged: bool  # whether the Gaussian settled; `MGVI.diagnostics` judges the draws


def _generator(key: Array) -> np.random.Generator:
    return np.random.default_rng(np.asarray(jax.random.key_data(key)))


class MGVI:
    """The posterior of any differentiable NumPyro model, in double precision.

    `run` fits a Gaussian to the latents, nested within one for the scales that multiply them.
    `get_samples` mends its draws by exact steps, and leaves its verdict in `diagnostics`.

    Args:
        model: a NumPyro model whose latent sites are continuous.
        num_pairs: mirrored draws over which each update averages.
        newton_steps: taken with each new metric.
    """

    diagnostics: Diagnostics

    def __init__(
        self, model: Callable[..., Any], num_pairs: int = 8, newton_steps: int = 3
    ) -> None:
        if min(num_pairs, newton_steps) < 1:
            raise ValueError("num_pairs and newton_steps must each be 1 or more.")
        self.model, self.num_pairs, self.newton_steps = model, num_pairs, newton_steps

    @in_float64
    def init(self, rng_key: Array, *args: Any, **kwargs: Any) -> State:
        """Bind the model's arguments, and start at the middle of the priors.

        `rng_key`, `args` and `kwargs` are as for `run`.
        """
        devices.require_jax()

        def doubled(value: Any) -> Any:
            single = isinstance(value, jax.Array | np.ndarray) and value.dtype == np.float32
            return value.astype(float) if single else value

        args, kwargs = tuple(map(doubled, args)), {k: doubled(v) for k, v in kwargs.items()}
        model, rng = (
            StandardModel(functools.partial(self.model, *args, **kwargs)),
            _generator(rng_key),
        )
        with cores.quiet():
            self._density = Density(model, rng)
            self._sites = jax.jit(functools.partial(jax.lax.map, model.sites))
            return general.init(self._density, self.num_pairs, rng)

    @in_float64
    def update(self, state: State) -> tuple[State, float]:
        """One iteration. Returns the new state, and the negative log posterior at its centre."""
        with cores.quiet():
            state = general.update(self._density, state, self.newton_steps)
        excess = self._density(state.t, state.mean[None])[0][0]
        return state, float(excess + (state.t @ state.t + state.mean @ state.mean) / 2)

    def run(
        self,
        rng_key: Array,
        num_steps: int,
        *args: Any,
        progress_bar: bool | None = None,
        callback: Callable[[State], None] | None = None,
        **kwargs: Any,
    ) -> Result:
        """Update until the Gaussian settles, at most `num_steps` times. `args` are the model's.

        So are `kwargs`. `rng_key` is a JAX key, `callback` gets each state, and `progress_bar`
        shows the stage.
        """
        state, converged = self.init(rng_key, *args, **kwargs), False
        losses: list[Any] = []
        with reporter("mgvi", progress_bar) as report:
            while len(losses) < num_steps and not converged:
                state, loss = self.update(state)
                losses.append(loss)
                report(f"approximating, step {len(losses)}, change {state.change:.2g}")
                if callback is not None:
                    callback(state)
                patience = max(1, state.updates / settings.PATIENCE)
                converged = state.updates > 1 and state.change < settings.CONVERGED * patience
        return Result(state, np.array(losses), converged)

    @in_float64
    def _values(self, t: Array, latents: Array) -> dict[str, np.ndarray]:
        return jax.tree.map(np.asarray, self._sites(self._density.joined(t, latents)))

    def centre(self, state: State) -> dict[str, np.ndarray]:
        """The value of each site at the Gaussian's centre."""
        return {name: value[0] for name, value in self._values(state.t, state.mean[None]).items()}

    @in_float64
    def get_samples(
        self, rng_key: Array, state: State, num_samples: int, progress_bar: bool | None = None
    ) -> dict[str, np.ndarray]:
        """Posterior draws of the latent and deterministic sites. It warns if they are in doubt.

        There are `num_samples`, from the `state` that `run` or `update` gave. `rng_key` and
        `progress_bar` are as for `run`.
        """
        if num_samples < 1:
            raise ValueError(f"num_samples={num_samples!r} must be a whole number from 1 up.")
        with reporter("mgvi", progress_bar) as report, cores.quiet():
            state = general.settled(self._density, state, self.newton_steps)[0]
            draws = general.sample(self._density, state, num_samples, _generator(rng_key), report)
        samples = self._values(draws.t, draws.latents)
        facts = draws.facts | {"least_ess": convergence.least_effective(num_samples)}
        faults = [text for audit in self._density.model.audits for text in audit(samples)]
        self.diagnostics = Diagnostics.of_chains(facts, faults)
        if not self.diagnostics.ok:
            warnings.warn(str(self.diagnostics), UntrustedFitWarning, stacklevel=3)
        return samples
