"""The metric `M = I + J'J` of MGVI: its solves, and residuals with covariance `inverse(M)`."""

import dataclasses
from collections.abc import Callable

import jax
import numpy as np

from gpcox.backend.arrays import Array, namespace, while_loop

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
        return cls(lambda x: root_fisher * jacobian(x), lambda y: transpose(root_fisher * y)[0])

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
    """Solve `matrix(x) = target` along the last axis. Return `x` and the number of iterations.

    A row stops when its preconditioned squared residual, which estimates the squared error in
    posterior standard deviations, is under `tolerance`.
    """
    xp = namespace(target)

    def active(state: tuple[Array, ...]) -> Array:
        *_, norm, count = state
        return (count < 0) | ((norm > tolerance) & (count < limit))

    def step(state: tuple[Array, ...]) -> tuple[Array, ...]:
        x, residual, direction, norm, count = state
        # The first pass steps from zero to `start`, so that the matrix is compiled only once.
        going, first = active(state), count < 0
        image = direction if xp is np and first.all() and not start.any() else matrix(direction)
        length = xp.where(first, 1, xp.where(going, norm / xp.vecdot(direction, image), 0))
        residual = residual - length[..., None] * image
        smoothed = precondition(residual)
        new_norm = xp.vecdot(residual, smoothed)
        turn = xp.where(going & ~first, new_norm / norm, 0)[..., None]
        x = x + length[..., None] * direction
        return x, residual, smoothed + turn * direction, new_norm, count + going

    ones = xp.ones(target.shape[:-1], target.dtype)
    state = (xp.zeros_like(target), target, start, ones, -ones.astype(np.int32))
    x, *_, count = while_loop(lambda state: active(state).any(), step, state)
    return x, count
