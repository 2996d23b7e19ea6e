"""Any NumPyro model as a `Problem`, by one compiled gradient. All else is done in NumPy.

Its parameters `t` are the latents that do nothing to the data while all others are at 0: scales,
length scales and the like. There the gradient in a latent is in proportion to its amplitude, so
amplitudes can be measured. They shape only the coordinates, so an error in them costs no accuracy.
"""

from __future__ import annotations

import re
from typing import Any

import jax
import numpy as np

from gpcox.backend import cores
from gpcox.backend.arrays import Array, Module, static
from gpcox.inference import settings
from gpcox.inference.problem import Traits
from gpcox.inference.standardise import StandardModel
from gpcox.inference.table import Table


class Density:
    """The model's excess energy and its gradient, for batches of `t` and of the other latents."""

    def __init__(self, model: StandardModel, rng: np.random.Generator) -> None:
        self.model, self.width = model, model.size + model.observations
        self._batch = int(np.clip(cores.PIECE // self.width, 2, 32))
        excess = jax.jit(model.excess)
        # On a CPU, batched factorisations can wait for each other's threads for ever.
        program = str(jax.make_jaxpr(excess)(np.zeros(model.size), np.ones(())))
        alone = re.search(r"= (cholesky|triangular_solve|lu|eigh|qr|svd)\b", program)

        def batch(z: Array, priors: Array) -> Any:
            both = jax.value_and_grad(lambda z: excess(z, priors))
            return jax.lax.map(both, z) if alone else jax.vmap(both)(z)

        self._compiled, self.idle = jax.jit(batch), np.zeros(model.size)
        z = 0.01 * rng.standard_normal((2, model.size))
        # A latent that is masked, and that nothing uses, would wander off. It gets a normal prior.
        self.idle = 1.0 * (abs(self._flat(z)[1] + z) < 1e-14).all(axis=0)
        (energy,), (gradient,) = self._flat(0 * z[:1], 0.0)
        if not np.isfinite(energy + gradient.sum()):
            raise ValueError(
                "The model's density or its gradient is not finite at the middle of its priors. "
                "Check that every observation lies in its distribution's support."
            )
        places = [np.arange(model.size)[place] for place in model.places.values()]
        small = [p for p in places if len(p) <= settings.SMALL_SITE]
        silent = [i for p in sorted(small, key=len) if not gradient[p].any() for i in p]
        self.parameters = np.array(silent[: min(settings.MOST_PARAMETERS, model.size - 1)], int)
        self.latents = np.setdiff1d(np.arange(model.size), self.parameters)
        self.sites = [own for p in places if len(own := np.flatnonzero(np.isin(self.latents, p)))]
        self.named = [i for site in self.sites if len(site) <= settings.SMALL_SITE for i in site]
        self.rotations: list[tuple[Array, Array]] = []  # of sites, into their Hessian's axes
        self.uniform = self._uniform()

    def _flat(self, z: Array, priors: float = 1.0) -> tuple[Array, Array]:
        padded = z[np.arange(-(-len(z) // self._batch) * self._batch) % len(z)]
        with jax.enable_x64(True):
            rows = padded.reshape(-1, self._batch, z.shape[1])
            found = [self._compiled(own, np.array(priors)) for own in rows]
        energy, gradient = (np.concatenate(part)[: len(z)] for part in zip(*found))
        if priors and self.idle.any():
            return energy + z**2 @ self.idle / 2, gradient + self.idle * z
        return energy, gradient

    def joined(self, t: Array, latents: Array) -> Array:
        """The model's own `z`."""
        z = np.empty((len(latents), self.model.size))
        z[:, self.parameters], z[:, self.latents] = t, latents
        for site, axes in self.rotations:
            z[:, self.latents[site]] = latents[:, site] @ axes.T
        return z

    def __call__(self, t: Array, latents: Array, priors: float = 1.0) -> tuple[Array, Array, Array]:
        """The excess, and its gradients in `t` and in the latents."""
        energy, gradient = self._flat(self.joined(t, latents), priors)
        by_latents = gradient[:, self.latents]
        for site, axes in self.rotations:
            by_latents[:, site] = by_latents[:, site] @ axes
        return energy, gradient[:, self.parameters], by_latents

    def _pulls(self, t: Array) -> Array:
        return np.nan_to_num(self(t, np.zeros((len(t), len(self.latents))), 0.0)[2], posinf=0.0)

    def _uniform(self) -> list[Array]:
        """The sites that the parameters scale as a whole, or else do more to than scale."""
        steps = np.eye(len(self.parameters))
        first, *moved = self._pulls(np.vstack([np.zeros(len(steps)), steps, -steps]))
        ratios, found = np.reshape(moved, (-1, len(first))) / np.where(first, first, np.nan), []
        for site in self.sites:
            own = ratios[:, site[first[site] != 0]]
            moving = own.size and not np.allclose(own, 1)
            if moving and len(site) > 1 and ((own < 0).any() or np.allclose(own, own[:, :1])):
                found.append(site)
        return found

    def amplitudes(self, anchor: Array, t: Array) -> Array:
        """At a batch of `t`, over those at the `anchor`."""
        power = self._pulls(np.vstack([anchor, t])) ** 2
        for site in self.uniform:
            power[:, site] = power[:, site].mean(axis=1, keepdims=True)
        return np.sqrt((power[1:] + 1e-200) / (power[0] + 1e-200)).clip(1e-30, 1e30)


class Scaled(Module):
    """A density with its table of amplitudes. `eta` is the coefficients, and this its Jacobian."""

    table: Table
    density: Density = static()
    traits: Traits = static()

    def spectra(self, t: Array) -> tuple[Array, ...]:
        return ()

    def amplitude(self, t: Array, spectra: tuple[Array, ...]) -> Array:
        return self.table.amplitude(t)

    def linearise(self, coefficients: Array) -> tuple[Array, Scaled]:
        return coefficients, self

    def transpose(self, weights: Array) -> Array:
        return weights

    def energy(self, eta: Array, t: Array) -> Array:
        return self.density(t, eta / self.table.amplitude(t))[0]

    def gradients(self, eta: Array, t: Array) -> tuple[Array, Array]:
        scale = self.table.amplitude(t)
        _, by_t, by_latents = self.density(t, eta / scale)
        return -by_latents / scale, by_t - self.table.pull(t, by_latents * eta / scale)
