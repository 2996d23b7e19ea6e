"""All that inference knows about a model, and all that it hands back."""

import dataclasses
from collections.abc import Callable
from typing import Protocol

from gpcox.arrays import Array

Report = Callable[[str], None]  # called once per step, with a few words on where the fit stands


class Problem(Protocol):
    """A pytree with standard-normal latents `xi` and standardised hyperparameters `t`.

    The coefficients `amplitude(t) * xi` give one log expected count, `eta`, per bin.
    """

    @property
    def size(self) -> int:
        """The number of latents."""

    @property
    def bins(self) -> int: ...

    @property
    def gaussian_suffices(self) -> bool:
        """False if the model has parts that the Gaussian approximation leaves out."""

    def tolerates_float32(self, information: Array, weights: Array) -> bool:
        """Whether rounding to single precision would be lost in the posterior's own spread."""

    def spectra(self, t: Array) -> tuple[Array, ...]:
        """The amplitudes, term by term, without the repeats that symmetry implies."""

    def amplitude(self, spectra: tuple[Array, ...]) -> Array:
        """The prior standard deviation of each coefficient."""

    def log_expected(self, coefficients: Array) -> Array: ...

    def energy(self, eta: Array, t: Array) -> Array:
        """The negative log likelihood of each bin, up to a constant."""

    def fisher(self, eta: Array, t: Array) -> Array:
        """Each bin's Fisher information about its `eta`."""

    def log_prior(self, t: Array) -> Array: ...

    def constrain(self, coefficients: Array) -> tuple[Array, Array]:
        """The coefficients within their bounds, and the log ratio of their prior to the normal."""

    def gain(self, weights: Array) -> Array:
        """Roughly the diagonal of `J' diag(weights) J`, with `J` the Jacobian of `log_expected`."""

    @property
    def probed(self) -> int:
        """The number of leading latents that `gram` does not cover."""

    def gram(self, weights: Array, modes: Array) -> Array:
        """A quick upper bound on that matrix's block for `modes`, all of them past `probed`."""


@dataclasses.dataclass
class Draws:
    """Draws of a problem's unknowns, each with the draws on its first axis."""

    t: Array
    latents: Array
    spectra: tuple[Array, ...]
    chains: int = 1  # if more, the draws lie chain after chain
    stats: dict[str, Array] = dataclasses.field(default_factory=dict)
    facts: dict[str, float] = dataclasses.field(default_factory=dict)
