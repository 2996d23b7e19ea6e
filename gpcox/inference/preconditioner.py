"""An approximate inverse of the metric: dense on the best-informed modes, diagonal elsewhere."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gpcox.arrays import Array
from gpcox.inference.problem import Problem
from gpcox.inference.solver import Metric


class Preconditioner(NamedTuple):
    modes: Array
    root: Array  # upper triangular: the block is root @ root'
    diagonal: Array  # of the whole preconditioner
    gain: Array  # the problem's estimate, made exact on the block

    def __call__(self, x: Array) -> Array:
        block = (x[self.modes] @ self.root) @ self.root.T
        return (self.diagonal * x).at[self.modes].set(block, unique_indices=True)


def block_size(problem: Problem) -> int:
    """From the problem's shape alone, so that new data compile nothing."""
    wanted = 256 if problem.bins <= 128 else 512 if problem.bins <= 512 else 1024
    return min(problem.size, 2048 if max(problem.size, problem.bins) > 200_000 else wanted)


def choose_modes(problem: Problem, information: np.ndarray) -> np.ndarray:
    """The latents that the data inform most, best first."""
    rank = -information
    if problem.probed < problem.size:
        rank[: problem.probed] = -np.inf
    modes = np.sort(np.argpartition(rank, block_size(problem) - 1)[: block_size(problem)])
    return modes[np.argsort(rank[modes], kind="stable")].astype(np.int32)


@jax.jit
def factorise(
    problem: Problem, amplitude: Array, mean: Array, weights: Array, gain: Array, modes: Array
) -> Preconditioner:
    size = len(modes)
    probed = problem.probed if problem.probed < problem.size else size
    metric = Metric.at(problem.log_expected, amplitude * mean, jnp.sqrt(weights))

    def column(mode: Array) -> Array:
        return metric.pull(metric.push(jnp.where(jnp.arange(problem.size) == mode, 1.0, 0)))[modes]

    batch = 1 << max(0, min(probed, 400_000 // problem.size).bit_length() - 1)
    padded = jnp.pad(modes[:probed], (0, -probed % batch))
    gram = jax.lax.map(jax.vmap(column), padded.reshape(-1, batch)).reshape(-1, size)[:probed]
    if probed < size:
        rest = jnp.hstack([gram[:, probed:].T, problem.gram(weights, modes[probed:])])
        gram = jnp.vstack([gram, rest])
    scale, exact = amplitude[modes], jnp.diagonal(gram)
    # The ridge outweighs the rounding error of a block whose entries are huge.
    block = scale[:, None] * gram * scale + jnp.diag(1 + 1e-13 * scale**2 * exact)
    lower = jax.lax.linalg.cholesky(block, symmetrize_input=False)
    root = jax.scipy.linalg.solve_triangular(lower, jnp.eye(size), lower=True).T
    diagonal = (1 / (1 + amplitude**2 * gain)).at[modes].set((root**2).sum(axis=1))
    return Preconditioner(modes, root, diagonal, gain.at[modes].set(exact))
