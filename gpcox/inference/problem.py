"""All that inference knows about a model, and all that it hands back."""

import dataclasses
from collections.abc import Callable
from typing import Any, Protocol

from gpcox.arrays import Array

Report = Callable[[str], None]  # called once per step, with a few words on where the fit stands


class Problem(Protocol):
    """A pytree with standard-normal latents `xi` and standardised hyperparameters `t`.

    The coefficients `amplitude * xi` give one log expected count, `eta`, per bin. Arrays may be
    NumPy's or JAX's, and may have leading axes, except in `gain`, `grams` and `bands`.
    """

    @property
    def size(self) -> int:
        """The number of latents."""

    @property
    def bins(self) -> int: ...

    @property
    def width(self) -> int:
        """The length of the longest array that one draw needs."""

    @property
    def noise_parameters(self) -> list[int]:
        """The hyperparameters of the likelihood."""

    @property
    def linear(self) -> bool:
        """Whether `eta` is linear in the coefficients."""

    @property
    def gaussian_suffices(self) -> bool:
        """False if the model has parts that the Gaussian approximation leaves out."""

    def tolerates_float32(self, information: Array, weights: Array) -> bool:
        """Whether rounding to single precision would be lost in the posterior's own spread."""

    def spectra(self, t: Array) -> tuple[Array, ...]:
        """The amplitudes, term by term, without the repeats that symmetry implies."""

    def amplitude(self, t: Array, spectra: tuple[Array, ...]) -> Array:
        """The prior standard deviation of each coefficient."""

    def log_expected(self, coefficients: Array) -> tuple[Array, Any]:
        """`eta`, and the tangent from which `push` and `pull` get its Jacobian `J`."""

    def push(self, tangent: Any, change: Array) -> Array:
        """`J change`"""

    def pull(self, tangent: Any, weights: Array) -> Array:
        """`J' weights`"""

    def gain(self, weights: Array) -> Array:
        """Roughly the diagonal of `J' diag(weights) J`."""

    def grams(self, weights: Array, modes: Array) -> list[tuple[Array, Array]]:
        """Quick blocks of that matrix, with zeros between them: (places in `modes`, block)."""

    def bands(self, weights: Array, information: Array) -> Any:
        """None, or a rough covariance of the last latents that follows `weights` through space.

        It is a callable pytree with a `size` and a `diagonal()`.
        """

    def energy(self, eta: Array, t: Array) -> Array:
        """The negative log likelihood, up to a constant."""

    def score(self, eta: Array, t: Array) -> Array:
        """The log likelihood's gradient in `eta`."""

    def fisher(self, eta: Array, t: Array) -> Array:
        """Each bin's Fisher information about its `eta`."""

    def log_prior(self, t: Array) -> Array: ...

    def hyper_gradient(self, eta: Array, t: Array) -> Array:
        """The gradient in `t` of the energy less the log prior, with `eta` held."""

    def constrain(self, coefficients: Array) -> tuple[Array, Array]:
        """The coefficients within their bounds, and the log ratio of their prior to the normal."""

    def pull_constraints(self, scale: Array, latents: Array, gradient: Array) -> Array:
        """Take an energy's gradient back through `constrain`, in place, less the log ratio's."""


@dataclasses.dataclass
class Draws:
    """Draws of a problem's unknowns, each with the draws on its first axis."""

    t: Array
    latents: Array
    spectra: tuple[Array, ...]
    chains: int = 1  # if more, the draws lie chain after chain
    stats: dict[str, Array] = dataclasses.field(default_factory=dict)
    facts: dict[str, float] = dataclasses.field(default_factory=dict)
