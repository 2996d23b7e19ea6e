"""The fine grid of cells."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gpcox.data.windows import Window, bin_index

MAX_CELLS = 2**23


def check_size(cells: float, what: str) -> None:
    if cells > MAX_CELLS:
        raise ValueError(
            f"{what} needs {cells:,.0f} cells, over the limit of {MAX_CELLS:,}. "
            "Use fewer or wider bins, a smaller grain, or less padding."
        )


def is_even(edges: np.ndarray) -> bool:
    """Whether bins are equal, or as nearly so as calendar months."""
    even = np.linspace(edges[0], edges[-1], len(edges))
    return bool(abs(edges - even).max() < 0.1 * (even[1] - even[0]))


def subdivide(edges: np.ndarray, grain: int) -> np.ndarray:
    return np.interp(np.arange((len(edges) - 1) * grain + 1) / grain, np.arange(len(edges)), edges)


@dataclasses.dataclass(frozen=True, eq=False)
class Grid:
    """Cells between `edges`. The field is held at evenly spaced centres, even under months."""

    edges: tuple[np.ndarray, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(len(edges) - 1 for edges in self.edges)

    @property
    def spacing(self) -> tuple[float, ...]:
        return tuple(float(e[-1] - e[0]) / (len(e) - 1) for e in self.edges)

    @property
    def window(self) -> Window:
        return Window(tuple(edges[None, [0, -1]] for edges in self.edges))

    def boxes(self, cells: np.ndarray) -> tuple[np.ndarray, ...]:
        """The low and high corners (n, d) of some flat cells."""
        index = np.unravel_index(cells, self.shape)
        return tuple(np.column_stack([e[i + k] for e, i in zip(self.edges, index)]) for k in (0, 1))

    def centres(self, axis: int) -> np.ndarray:
        return self.edges[axis][0] + self.spacing[axis] * (np.arange(self.shape[axis]) + 0.5)

    def locate(self, x: np.ndarray) -> np.ndarray:
        """The flat index of the cell that holds each point, or lies nearest to it."""
        return np.ravel_multi_index([bin_index(e, c) for e, c in zip(self.edges, x.T)], self.shape)

    def centred(self, x: np.ndarray) -> np.ndarray | None:
        """The cells whose centres these points are, or None unless all are."""
        index = np.round(place := (x - [e[0] for e in self.edges]) / self.spacing - 0.5)
        if (abs(place - index) > 1e-6).any() or ((index < 0) | (index >= self.shape)).any():
            return None
        return np.ravel_multi_index(tuple(index.T.astype(int)), self.shape)

    def covering(self, bounds: Sequence[Any]) -> tuple[Grid, list[np.ndarray]]:
        """This lattice cut or continued to cover `bounds`, and its centres along each axis."""
        ranges = []
        for edges, step, (low, high) in zip(self.edges, self.spacing, bounds):
            place = np.array([low, high])
            index = np.interp(place, edges, np.arange(len(edges)))
            index += (place - np.clip(place, edges[0], edges[-1])) / step
            first = math.floor(index[0] + 1e-6)
            ranges.append((first, max(first + 1, math.ceil(index[1] - 1e-6))))
        check_size(math.prod(stop - start for start, stop in ranges), "A span this long")
        cuts, centres = [], []
        for edges, step, (start, stop) in zip(self.edges, self.spacing, ranges):
            index = np.arange(start, stop + 1)
            inner = np.clip(index, 0, len(edges) - 1)
            cuts.append(edges[inner] + step * (index - inner))
            centres.append(edges[0] + step * (index[:-1] + 0.5))
        return Grid(tuple(cuts)), centres
