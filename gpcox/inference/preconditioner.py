"""An approximate inverse of the metric: dense on the best-informed modes, cheap elsewhere."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import scipy.linalg

from gpcox.arrays import Array, namespace, with_columns
from gpcox.inference.problem import Problem


class Preconditioner(NamedTuple):
    modes: Array
    root: Array  # upper triangular: the block is root @ root'
    diagonal: Array  # a rough posterior variance for each latent
    gain: Array  # the problem's estimate, made exact on the block
    bands: Any  # for the last latents, if the data inform more than the block holds

    def __call__(self, x: Array) -> Array:
        block = (x.take(self.modes, -1) @ self.root) @ self.root.T
        if self.bands is None:
            return with_columns(self.diagonal * x, self.modes, block)
        # Cutting the block's modes out of the bands would blur these, so the two are added.
        cut = x.shape[-1] - self.bands.size
        first = self._outside()[:cut] * x[..., :cut]
        total = namespace(x).concatenate([first, self.bands(x[..., cut:])], -1)
        return with_columns(total, self.modes, total.take(self.modes, -1) + block)

    def _outside(self) -> Array:
        return with_columns(self.diagonal.copy(), self.modes, 0)

    def own_diagonal(self) -> Array:
        """The diagonal of this very matrix, in which the bands count a second time."""
        diagonal = self.diagonal.copy()
        if self.bands is not None:
            twice = self.modes[self.modes >= len(diagonal) - self.bands.size]
            diagonal[twice] += self.bands.diagonal()[twice - len(diagonal)]
        return diagonal


def block_size(problem: Problem, information: np.ndarray) -> int:
    """Enough for every latent that the data inform, unless that costs more than it saves."""
    most = 2048 if problem.width > 500_000 else 1024 if problem.bins > 512 else 512
    wanted = 64 * (1 + np.count_nonzero(information > 0.1) // 64)
    return min(problem.size, most, int(wanted))


def _best(information: np.ndarray, count: int) -> np.ndarray:
    """The latents that the data inform most, best first."""
    rank = -np.log(information + 1e-300).round(6)  # so that rounding errors break no ties
    modes = np.flatnonzero(rank <= np.partition(rank, count - 1)[count - 1])
    return modes[np.argsort(rank[modes], kind="stable")[:count]].astype(np.int32)


def _gram(problem: Problem, tangent: Any, weights: Array, modes: Array, quick: bool) -> Array:
    gram, probed = np.zeros((len(modes), len(modes))), np.arange(len(modes))
    for places, block in problem.grams(weights, modes) if quick else ():
        gram[np.ix_(places, places)], probed = block, np.setdiff1d(probed, places)
    step = 1 + 100_000 // problem.width
    for rows in (probed[first : first + step] for first in range(0, len(probed), step)):
        units = np.zeros((len(rows), problem.size))
        units[range(len(rows)), modes[rows]] = 1
        gram[rows] = problem.pull(tangent, weights * problem.push(tangent, units))[:, modes]
    gram[:, probed] = gram[probed].T
    return gram


def factorise(
    problem: Problem, tangent: Any, amplitude: Array, weights: Array, gain: Array, rough: bool
) -> Preconditioner:
    """A `rough` preconditioner is for a solve or two, and so has a small block."""
    information = amplitude**2 * gain
    size = block_size(problem, information)
    modes = _best(information, min(size, 512) if rough else size)
    # Very rich data can make the block indefinite, by the quick blocks' errors or by rounding.
    for quick, ridge in ((True, 1e-13), (False, 1e-13), (False, 1e-9)):
        block = _gram(problem, tangent, weights, modes, quick)
        exact, scale = block.diagonal().copy(), amplitude[modes]
        block *= scale
        block *= scale[:, None]
        np.fill_diagonal(block, 1 + (1 + ridge) * scale**2 * exact)
        lower, failed = scipy.linalg.lapack.dpotrf(block.T, lower=True, overwrite_a=True)
        if not failed:
            break
    else:
        raise FloatingPointError("The fit overflowed. Check that the priors suit the data's units.")
    root = scipy.linalg.lapack.dtrtri(lower, lower=True, overwrite_c=True)[0].T
    diagonal = 1 / (1 + information)
    overflowing = len(modes) < problem.size and information[modes[-1]] > 1
    bands = problem.bands(weights, information) if overflowing else None
    if bands is not None:
        diagonal[-bands.size :] = bands.diagonal()
    diagonal[modes], gain = np.vecdot(root, root), with_columns(gain.copy(), modes, exact)
    return Preconditioner(modes, root, diagonal, gain, bands)
