"""Quick tests of what the counts hold, from which the automatic model is chosen.

Patterns are compared by the debiased Whittle likelihood (Sykulski and others 2019). The expected
periodogram is linear in each pattern's variance, and allows for gaps, so one fit takes a few
non-negative least squares. Evidence is in nats.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.fft

from gpcox.data.windows import pooled

_LOGGED = 5.0  # from this expected count, a logarithm has little bias
_PRECISE = 10.0  # and from this one, a bin's weight no longer grows much
_TAPERED = 0.1  # of each end, so that a steep trend does not leak into fast cycles
_LONGEST, _RATIO = 1.5, 3.0  # of the length scales that are tried: in windows, and apart
_SHAPES = (0.5, 1.0, 2.5)  # of a season, as its smoothness
_HARMONICS = 64  # more add little evidence
_STEPS = (8, 12)  # of Fisher scoring, and of coordinate descent within one
_BEYOND = 2.0  # times Poisson's variance, from which the rest is well measured
_FLOOR = 1e-3  # of Poisson's variance, so that counts that are all equal have a flat spectrum
_WILD = 5.0  # sd; a normal goes this far once in two million


class Series(NamedTuple):
    """Counts on a regular grid, and what a constant rate would give."""

    counts: np.ndarray
    effort: np.ndarray

    def pooled(self, factors: Sequence[int]) -> Series:
        return Series(*(pooled(values, factors) for values in self))

    @property
    def expected(self) -> np.ndarray:
        return self.effort * (self.counts.sum() + 0.5) / self.effort.sum()


class Periodogram:
    def __init__(self, series: Series) -> None:
        self.counts, expected = series.counts, series.expected + 1e-300
        ratio = self.counts / expected
        self.logged = expected > _LOGGED
        level = np.where(self.logged, np.log(ratio + 0.5 / expected), ratio - 1)
        ends = (np.minimum(np.arange(n), np.arange(n)[::-1]) + 0.5 for n in level.shape)
        tapers = (np.sin(np.minimum(e / len(e) / _TAPERED, 1) * np.pi / 2) for e in ends)
        self.weights = expected / (expected + _PRECISE)
        self.seen = self.weights > 1e-9
        mask = self.weights * functools.reduce(np.multiply.outer, tapers)
        self.level = level - np.average(level, weights=mask)
        self.shape = [scipy.fft.next_fast_len(2 * n, real=True) for n in level.shape]
        self.power, window = (
            abs(scipy.fft.rfftn(a, self.shape)) ** 2 for a in (mask * self.level, mask)
        )
        self.overlap = scipy.fft.irfftn(window, self.shape) / (mask**2).sum()
        self.power = self.power.ravel()[1:] / (mask**2).sum() + _FLOOR / expected.max()
        steps = [abs(np.fft.fftfreq(n, 1 / n)) for n in self.shape]
        self.lags = np.sqrt(functools.reduce(np.add.outer, [step**2 for step in steps]))
        count = 1 + int(math.log(_LONGEST * max(level.shape)) / math.log(_RATIO))
        self.lengths = _LONGEST * max(level.shape) / _RATIO ** np.arange(count)

    def smooth(self, length: float) -> np.ndarray:
        """A Matern 3/2 correlation, as are the others by lag."""
        distance = math.sqrt(3) * self.lags / length
        return (1 + distance) * np.exp(-distance)

    def background(self) -> list[np.ndarray]:
        """Enough patterns to make up any spectrum without peaks."""
        return [
            *map(self.smooth, self.lengths),
            *(np.exp(-self.lags / n) for n in self.lengths[1:]),
        ]

    def season(self, period: float) -> list[np.ndarray]:
        orders = np.arange(1.0, min(period / 2, _HARMONICS) + 1e-6)
        waves = np.cos(2 * np.pi * np.outer(orders, self.lags) / period)
        return [orders ** (-2 * smoothness) @ waves for smoothness in _SHAPES]

    def fit(self, patterns: list[np.ndarray]) -> tuple[float, np.ndarray]:
        """The log likelihood of some patterns and white noise, and their fitted spectrum."""
        spectra = [scipy.fft.rfftn(p * self.overlap).real.ravel()[1:] for p in patterns]
        rows = np.maximum([np.ones(len(self.power)), *spectra], 1e-12)
        power = self.power + 1e-12 * self.power.mean() + 1e-300
        variances = np.quantile(power / rows, 0.2, axis=1)
        for _ in range(_STEPS[0]):
            scaled = rows / (spectrum := variances @ rows)
            gram, pull, new = scaled @ scaled.T, scaled @ (power / spectrum), variances.copy()
            for i in list(range(len(rows))) * _STEPS[1]:
                new[i] = max(new[i] + (pull[i] - gram[i] @ new) / gram[i, i], variances[i] / 10)
            variances = new
        spectrum = variances @ rows
        return float(-(np.log(spectrum) + power / spectrum).mean() * self.seen.sum() / 2), spectrum

    def misses(self, spectrum: np.ndarray) -> tuple[float, np.ndarray]:
        """How the other bins of a series predict each one's log rate.

        The usual squared miss, if counting is clearly not its cause; and each miss that is wild,
        and larger than its neighbours', which it would drag along. Otherwise 0.
        """
        inverse, size = 1 / np.r_[spectrum[0], spectrum], len(self.level)
        seen, after = self.seen, (self.shape[0] - size) // 2
        level = np.interp(np.arange(size), np.flatnonzero(seen), self.level[seen])  # fills gaps
        # Past each end, a mirror image suits a rough series, and going straight on a smooth one.
        widths, straight = (self.shape[0] - size - after, after), level.copy()
        straight[[0, -1]] = 2 * level[[1, -2]] - level[[2, -3]]
        straight = np.pad(straight, widths, "reflect", reflect_type="odd")
        straight[widths[0] : -after] = level
        both = scipy.fft.rfft([np.pad(level, widths, "reflect"), straight]) * inverse
        both = scipy.fft.irfft(both, len(straight))[:, widths[0] : -after] / inverse.mean()
        doubts = np.ones(both.shape)
        doubts[1, [0, 1, -2, -1]] = math.sqrt(6)  # going straight on has six times the variance
        closer = (abs(both) / doubts).argmin(axis=0)
        misses = np.choose(closer, both) * seen
        usual = (np.median(abs(misses[seen])) / 0.6745) ** 2
        larger = self.counts * np.exp(np.clip(-misses, 0, 20))
        scores = (
            abs(misses) / np.choose(closer, doubts) / np.sqrt(np.maximum(usual, 1 / (larger + 0.5)))
        )
        beside = np.maximum(np.r_[0, scores[:-1]], np.r_[scores[1:], 0])
        counting = np.median(1 / (self.counts[seen] + 0.5))
        excess = float(usual - counting) * (usual > _BEYOND * counting)
        return excess, misses * ((scores > np.maximum(_WILD, beside)) & self.logged)


def scatter(series: Series) -> float:
    """By how many sd the counts scatter more than Poisson's, about a line through three bins.

    The bins run along the last axis. Given their sum, three of them are multinomial.
    """
    counts, effort = (np.lib.stride_tricks.sliding_window_view(a, 3, -1) for a in series)
    telling = (counts.sum(-1) > 1) & (effort > 0).all(-1)
    counts, effort, bend = counts[telling], effort[telling], np.array([1.0, -2.0, 1.0])
    variance = counts.sum(-1) / effort.sum(-1) * (bend**2 / effort).sum(-1)
    excess = ((counts / effort) @ bend) ** 2 / variance - 1
    return float(excess.sum() / math.sqrt(4 * len(excess) + 20))  # neighbouring triples overlap
