"""An upper triangular root of a block's covariance, in which groups meet only in what they share.

    root = [[own, links], [0, shared]],    `own` being block diagonal, with a block for each group

So its cost grows in proportion to the groups. Without any, it is the dense matrix `shared`.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import scipy.linalg

from gpcox.backend.arrays import Array, namespace


def _by_group(x: Array, blocks: Array) -> Array:
    """Rows `x` times a block diagonal matrix."""
    parts = x.reshape(-1, *blocks.shape[:2]).swapaxes(0, 1) @ blocks
    return parts.swapaxes(0, 1).reshape(x.shape)


class Root(NamedTuple):
    own: Array  # (groups, m, m)
    links: Array  # (groups * m, k)
    shared: Array  # (k, k)

    @classmethod
    def of(cls, own: np.ndarray, links: np.ndarray, shared: np.ndarray) -> Root:
        """From the same three parts of the precision. Raises `LinAlgError` if it is indefinite."""
        if len(links):
            own = np.linalg.inv(np.linalg.cholesky(own)).mT
            across = _by_group(links.T, own)
            shared = shared - across @ across.T
        lower, failed = scipy.linalg.lapack.dpotrf(shared.T, lower=True, overwrite_a=True)
        if failed:
            raise np.linalg.LinAlgError
        shared = scipy.linalg.lapack.dtrtri(lower, lower=True, overwrite_c=True)[0].T
        return cls(own, -_by_group(across, own.mT).T @ shared if len(links) else links, shared)

    @property
    def size(self) -> int:
        return sum(part.size for part in self)

    def apply(self, z: Array) -> Array:
        """`root @ z`, for each row `z`."""
        if not (cut := len(self.links)):
            return z @ self.shared.T
        own = _by_group(z[..., :cut], self.own.mT) + z[..., cut:] @ self.links.T
        return namespace(own).concatenate([own, z[..., cut:] @ self.shared.T], -1)

    def transpose(self, x: Array) -> Array:
        if not (cut := len(self.links)):
            return x @ self.shared
        shared = x[..., :cut] @ self.links + x[..., cut:] @ self.shared
        return namespace(shared).concatenate([_by_group(x[..., :cut], self.own), shared], -1)

    def solve(self, x: np.ndarray) -> np.ndarray:
        """The inverse of `apply`."""
        cut = len(self.links)
        shared = scipy.linalg.solve_triangular(self.shared, x[:, cut:].T, check_finite=False).T
        rest = x[:, :cut] - shared @ self.links.T
        return np.hstack([_by_group(rest, np.linalg.inv(self.own).mT), shared]) if cut else shared

    def squared(self) -> Root:
        return Root(*(part**2 for part in self))

    def scaled(self, rows: np.ndarray) -> Root:
        own, shared = np.split(rows[:, None], [len(self.links)])
        by_group = own.reshape(*self.own.shape[:2], 1)
        return Root(by_group * self.own, own * self.links, shared * self.shared)
