"""An approximate inverse of the metric: dense on the best-informed modes, cheap elsewhere."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import scipy.linalg

from gpcox.backend import cores
from gpcox.backend.arrays import Array, namespace, with_columns
from gpcox.inference import settings
from gpcox.inference.problem import Jacobian, Problem


class Preconditioner(NamedTuple):
    modes: Array
    root: Array  # upper triangular: the block is root @ root'
    diagonal: Array  # a rough posterior variance for each latent
    gain: Array  # the problem's estimate, made exact on the block
    packets: Any  # for the last latents, if the data inform more than the block holds

    def __call__(self, x: Array) -> Array:
        block = (x.take(self.modes, -1) @ self.root) @ self.root.T
        if self.packets is None:
            return with_columns(self.diagonal * x, self.modes, block)
        # Cutting the block's modes out of the packets would blur these, so the two are added.
        cut = x.shape[-1] - self.packets.size
        first = self._outside()[:cut] * x[..., :cut]
        total = namespace(x).concatenate([first, self.packets(x[..., cut:])], -1)
        return with_columns(total, self.modes, total.take(self.modes, -1) + block)

    def _outside(self) -> Array:
        return with_columns(self.diagonal.copy(), self.modes, 0)

    def own_diagonal(self) -> Array:
        """The diagonal of this very matrix, in which the packets count a second time."""
        diagonal = self.diagonal.copy()
        if self.packets is not None:
            twice = self.modes[self.modes >= len(diagonal) - self.packets.size]
            diagonal[twice] += self.packets.diagonal()[twice - len(diagonal)]
        return diagonal


def block_size(problem: Problem, information: np.ndarray) -> int:
    """Enough for every latent that the data inform, unless that costs more than it saves."""
    (huge, most), (many, usual), least = settings.BLOCK_SIZES
    most = most if problem.traits.width > huge else usual if problem.traits.bins > many else least
    wanted = 64 * (1 + np.count_nonzero(information > settings.INFORMED) // 64)  # few shapes
    return min(problem.traits.size, most, int(wanted))


def _best(information: np.ndarray, count: int) -> np.ndarray:
    """The latents that the data inform most, best first."""
    rank = -np.log(information + 1e-300).round(6)  # so that rounding errors break no ties
    modes = np.flatnonzero(rank <= np.partition(rank, count - 1)[count - 1])
    return modes[np.argsort(rank[modes], kind="stable")[:count]].astype(np.int32)


def _gram(problem: Problem, jacobian: Jacobian, weights: Array, modes: Array, quick: bool) -> Array:
    gram, probed = np.zeros((len(modes), len(modes))), np.arange(len(modes))
    for places, block in jacobian.grams(weights, modes) if quick else ():
        gram[np.ix_(places, places)], probed = block, np.setdiff1d(probed, places)
    step = 1 + cores.PIECE // problem.traits.width
    for rows in (probed[first : first + step] for first in range(0, len(probed), step)):
        units = np.zeros((len(rows), problem.traits.size))
        units[range(len(rows)), modes[rows]] = 1
        gram[rows] = jacobian.transpose(weights * jacobian.apply(units))[:, modes]
    gram[:, probed] = gram[probed].T
    return gram


def factorise(
    problem: Problem, jacobian: Jacobian, amplitude: Array, weights: Array, gain: Array, rough: bool
) -> Preconditioner:
    """A `rough` preconditioner is for a solve or two, and so has a small block."""
    information = amplitude**2 * gain
    size = block_size(problem, information)
    modes = _best(information, min(size, settings.ROUGH_BLOCK) if rough else size)
    # Very rich data can make the block indefinite, by the quick blocks' errors or by rounding.
    for quick, ridge in ((True, 1e-13), (False, 1e-13), (False, 1e-9)):
        block = _gram(problem, jacobian, weights, modes, quick)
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
    overflowing = len(modes) < problem.traits.size and information[modes[-1]] > 1
    packets = jacobian.packets(weights, information) if overflowing else None
    if packets is not None:
        diagonal[-packets.size :] = packets.diagonal()
    diagonal[modes], gain = np.vecdot(root, root), with_columns(gain.copy(), modes, exact)
    return Preconditioner(modes, root, diagonal, gain, packets)
