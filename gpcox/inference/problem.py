"""All that inference knows about a model, and all that it hands back.

Latents `xi` and parameters `t` are standard normal a priori. The coefficients `amplitude(t) * xi`
give `eta`, one number per observation, on which its likelihood depends. Arrays may be NumPy's or
JAX's and may have leading axes, except where a method says NumPy.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from gpcox.backend.arrays import Array

Report = Callable[[str], None]  # called once per step, with a few words on where the fit stands


class Jacobian(Protocol):
    """`J`, of `eta` in the coefficients. `W` is `diag(weights)`."""

    def apply(self, change: Array) -> Array: ...

    def transpose(self, weights: Array) -> Array: ...

    def gain(self, weights: np.ndarray) -> np.ndarray:
        """Roughly the diagonal of `J'WJ`."""

    def grams(self, weights: np.ndarray, modes: np.ndarray) -> list[tuple[Array, Array]]:
        """Any quick blocks of `J'WJ`, with zeros between them: (places in `modes`, block)."""

    def packets(self, weights: np.ndarray, information: np.ndarray) -> Any:
        """None, or a rough covariance of the last latents: callable, with `size` and `diagonal`."""


@dataclasses.dataclass(frozen=True)
class Traits:
    size: int  # the number of latents
    bins: int  # the length of eta
    width: int  # that of the longest array that one draw needs
    linear: bool  # whether eta is linear in the coefficients
    sheet: bool  # whether, if not, the shear can flatten it
    watched: tuple[int, ...]  # the latents that stand for named coefficients
    held: tuple[int, ...]  # pairs of latents, a size and a place, that only leaps can move
    groups: int  # that share no bin
    grouped: tuple[tuple[int, int], ...]  # ranges of latents that are theirs, one after another
    noise_parameters: tuple[int, ...]  # the parameters of the likelihoods
    mean_parameters: tuple[int, ...] = ()  # those of them that move the mean, and not the scatter
    observers: bool = False  # whether unknowns stand between the rate and what is seen of it
    compilable: bool = True  # whether JAX can trace the problem


class Problem(Protocol):
    @property
    def traits(self) -> Traits: ...

    def spectra(self, t: Array) -> tuple[Array, ...]:
        """The amplitudes, term by term, without the repeats that symmetry implies."""

    def amplitude(self, t: Array, spectra: tuple[Array, ...]) -> Array: ...

    def linearise(self, coefficients: Array) -> tuple[Array, Jacobian]: ...

    def holding(self, values: Array) -> "Problem":
        """With the held latents at `values`, whatever the coefficients say."""

    def energy(self, eta: Array, t: Array) -> Array:
        """The negative log likelihood, up to a constant."""

    def score(self, eta: Array, t: Array) -> Array:
        """The log likelihood's gradient in `eta`."""

    def gradients(self, eta: Array, t: Array) -> tuple[Array, Array]:
        """The score, and the energy's gradient in `t`."""

    def fisher(self, eta: Array, t: Array) -> Array: ...

    def tolerates_float32(self, information: np.ndarray, weights: np.ndarray, host: bool) -> bool:
        """Whether the posterior's spread hides single precision: on the `host` or not."""


@dataclasses.dataclass(frozen=True)
class Draws:
    """Draws of a problem's unknowns, each with the draws on its first axis."""

    t: Array
    latents: Array
    spectra: tuple[Array, ...]
    chains: int = 1  # if more, the draws lie chain after chain
    stats: dict[str, Array] = dataclasses.field(default_factory=dict)
    facts: dict[str, float] = dataclasses.field(default_factory=dict)
