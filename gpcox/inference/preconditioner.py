"""An approximate inverse of the metric: dense on the best-informed modes, cheap elsewhere."""

from __future__ import annotations

import contextlib
import math
from typing import Any, NamedTuple

import numpy as np

from gpcox.backend import cores
from gpcox.backend.arrays import Array, namespace, with_columns
from gpcox.inference import settings
from gpcox.inference.problem import Jacobian, Problem
from gpcox.inference.root import Root


class Preconditioner(NamedTuple):
    modes: Array
    root: Root  # the block is root @ root'
    diagonal: Array  # a rough posterior variance for each latent
    gain: Array  # the problem's estimate, made exact on the block
    packets: Any  # for the last latents, if the data inform more than the block holds
    price: int = 0  # the products with the metric that it took to make

    def __call__(self, x: Array) -> Array:
        block = self.root.apply(self.root.transpose(x.take(self.modes, -1)))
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


def _chosen(problem: Problem, information: np.ndarray, rough: bool) -> tuple[Array, Array]:
    """The block's latents: each group's own (groups, m), if one block is too small; the rest."""
    size, traits = block_size(problem, information), problem.traits
    size = min(size, settings.ROUGH_BLOCK) if rough else size
    informed = information > settings.INFORMED
    if traits.groups < settings.MANY_GROUPS or informed.sum() <= size or not traits.grouped:
        return np.zeros((0, 0), np.int32), _best(information, size)
    own = np.hstack([np.arange(*ends).reshape(traits.groups, -1) for ends in traits.grouped])
    most = max(settings.GROUP_BLOCK[0], math.isqrt(settings.GROUP_BLOCK[1] // traits.groups))
    count = int(np.clip(informed[own].sum(axis=1).max(), 1, most))
    rest = np.setdiff1d(np.arange(traits.size), own)
    order = np.argsort(-information[own], kind="stable")[:, :count]
    size = np.clip(informed[rest].sum(), 1, settings.SHARED_BLOCK)
    return np.take_along_axis(own, order, 1), rest[_best(information[rest], size)]


def _probed(
    problem: Problem, jacobian: Jacobian, weights: Array, probes: Array, modes: Array
) -> Array:
    """On the `modes`, `J'WJ` times each probe, which is 1 at a row of latents."""

    def rows(chosen: np.ndarray) -> np.ndarray:
        units = np.zeros((len(chosen), problem.traits.size))
        np.put_along_axis(units, chosen, 1, 1)
        return jacobian.transpose(weights * jacobian.apply(units))[:, modes]

    if not len(probes):
        return np.zeros((0, len(modes)))
    return cores.in_pieces(rows, probes, problem.traits.width)


def _gram(
    problem: Problem, jacobian: Jacobian, weights: Array, own: Array, shared: Array, quick: bool
) -> tuple[Array, Array, Array, int]:
    """`J'WJ`, in the three parts of a `Root`, and the number of probes."""
    gram, probed = np.zeros((len(shared), len(shared))), np.arange(len(shared))
    for places, block in jacobian.grams(weights, shared) if quick and not own.size else ():
        gram[np.ix_(places, places)], probed = block, np.setdiff1d(probed, places)
    rows = _probed(problem, jacobian, weights, shared[probed, None], np.r_[own.ravel(), shared])
    gram[probed] = rows[:, own.size :]
    gram[:, probed] = gram[probed].T
    # No two groups share a bin, so one probe serves them all.
    blocks = _probed(problem, jacobian, weights, own.T, own.ravel()).reshape(
        own.shape[1], *own.shape
    )
    links = rows[:, : own.size].T.reshape(own.size, len(shared))
    return blocks.swapaxes(0, 1), links, gram, len(probed) + len(blocks)


def factorise(
    problem: Problem, jacobian: Jacobian, amplitude: Array, weights: Array, gain: Array, rough: bool
) -> Preconditioner:
    """A `rough` preconditioner is for a solve or two, and so has a small block."""
    information = amplitude**2 * gain
    own, shared = _chosen(problem, information, rough)
    modes, scales = np.r_[own.ravel(), shared].astype(np.int32), (amplitude[own], amplitude[shared])
    # Very rich data can make the block indefinite, by the quick blocks' errors or by rounding.
    for quick, ridge in ((True, 1e-13), (False, 1e-13), (False, 1e-9)):
        blocks, links, gram, price = _gram(problem, jacobian, weights, own, shared, quick)
        exact = np.r_[np.einsum("gii->gi", blocks).ravel(), gram.diagonal()]
        for block, scale in zip((blocks, gram), scales):
            block *= scale[..., None] * scale[..., None, :]
            diagonal = np.einsum("...ii->...i", block)
            diagonal += 1 + ridge * diagonal
        with contextlib.suppress(np.linalg.LinAlgError):
            root = Root.of(blocks, links * np.outer(*scales), gram)
            break
    else:
        raise FloatingPointError("The fit overflowed. Check that the priors suit the data's units.")
    diagonal = 1 / (1 + information)
    overflowing = np.delete(information, modes).max(initial=0) > 1
    packets = jacobian.packets(weights, information) if overflowing and not own.size else None
    if packets is not None:
        diagonal[-packets.size :] = packets.diagonal()
    diagonal[modes] = root.squared().apply(np.ones(len(modes)))
    gain = with_columns(gain.copy(), modes, exact)
    return Preconditioner(modes, root, diagonal, gain, packets, price)
