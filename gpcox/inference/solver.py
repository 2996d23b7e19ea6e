"""The metric `M = I + J'J` of MGVI: its solves, and residuals with covariance `inverse(M)`."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp

from gpcox.arrays import Array

Linear = Callable[[Array], Array]


@dataclasses.dataclass(frozen=True)
class Metric:
    """`push` is the Jacobian times the root of the Fisher information; `pull` is its transpose."""

    push: Linear
    pull: Linear

    @classmethod
    def at(cls, predictor: Linear, point: Array, root_fisher: Array) -> "Metric":
        _, jacobian = jax.linearize(predictor, point)
        transpose = jax.linear_transpose(jacobian, point)
        return cls(jacobian, lambda y: transpose(y)[0]).weighted(root_fisher)

    def weighted(self, root: Array) -> "Metric":
        return Metric(lambda x: root * self.push(x), lambda y: self.pull(root * y))

    def __call__(self, x: Array) -> Array:
        return x + self.pull(self.push(x))

    def source(self, latent: Array, data: Array) -> Array:
        """For white noise in both spaces, this has covariance `M`, and its solve is a residual."""
        return latent + self.pull(data)


def conjugate_gradients(
    matrix: Linear,
    target: Array,
    start: Array,
    precondition: Linear,
    tolerance: Array,
    limit: Array,
) -> tuple[Array, Array]:
    """Solve `matrix(x) = target`. Return `x` and the number of iterations.

    It stops when the preconditioned squared residual, which estimates the squared error in
    posterior standard deviations, is under `tolerance`.
    """

    def unfinished(state: tuple[Array, ...]) -> Array:
        *_, norm, count = state
        return (count < 0) | ((norm > tolerance) & (count < limit))

    def step(state: tuple[Array, ...]) -> tuple[Array, ...]:
        x, residual, direction, norm, count = state
        image = matrix(direction)
        # The first pass steps from zero to `start`, so that the matrix is compiled only once.
        length = jnp.where(count < 0, 1, norm / jnp.sum(direction * image))
        residual = residual - length * image
        smoothed = precondition(residual)
        new_norm = jnp.sum(residual * smoothed)
        turn = jnp.where(count < 0, 0, new_norm / norm)
        return x + length * direction, residual, smoothed + turn * direction, new_norm, count + 1

    state = (jnp.zeros_like(target), target, start, jnp.ones((), target.dtype), jnp.asarray(-1))
    x, *_, count = jax.lax.while_loop(unfinished, step, state)
    return x, count
