"""What the observed past adds to a posterior's rate: at points, and in bins."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from gpcox.data.counts import Counts
from gpcox.data.windows import slack
from gpcox.triggering.likelihood import Cascade
from gpcox.triggering.past import Past, released, surviving

Sampler = Callable[[Any], np.ndarray]
_ROWS = 2000  # events that are spread over a map at a time


def typical(cascade: Cascade) -> tuple[np.ndarray, np.ndarray]:
    """The response's two factors, averaged over the draws, at the mean branching share."""
    own = cascade.response.draws(slice(None))
    decay, sizes = (factor.mean(axis=0) for factor in own.factors())
    return decay * own.branching.mean() / (decay @ own.reach @ sizes.ravel()), sizes


def _weighted(cascade: Cascade, features: np.ndarray) -> Sampler:
    return lambda chunk: np.tensordot(cascade.response.draws(chunk).weights(), features, (1, -1))


def at_points(cascade: Cascade, x: np.ndarray) -> Sampler:
    """(draws, groups, n), in the unit of the rate."""
    if isinstance(data := cascade.data, Counts):
        rates, bins = in_bins(cascade, data), data.locate(x)
        _refuse_future(data, x[:, -1].max(initial=-np.inf))
        return lambda chunk: rates(chunk).reshape(-1, data.rows, data.counts.size // data.rows)[
            ..., bins
        ]
    exposure = (
        1.0 if data.density is None else np.maximum(data.density.at(data.frame, x), 1e-300)[:, None]
    )
    return _weighted(cascade, np.array([past.at(x) / exposure for past in cascade.pasts]))


def _refuse_future(data: Any, time: float) -> None:
    if time > (end := data.window.bounds[-1][1]) + slack(np.array(data.window.bounds[-1])):
        raise ValueError(
            f"After {data.frame.axes[-1].show(end)}, the rate depends on events to come. Use "
            "forecast(), or ask posterior.background."
        )


def in_bins(cascade: Cascade, bins: Counts) -> Sampler:
    """The mean rate (draws, *bins.shape)."""
    data, cuts = cascade.data, bins.cuts[-1]
    _refuse_future(data, bins.window.bounds[-1][1])
    if isinstance(data, Counts):
        own = cascade.features.reshape(data.rows, -1, cascade.features.shape[1])
        own = own / np.where(data.effort > 0, data.effort, np.inf).reshape(data.rows, -1, 1)
        if bins.cuts is not data.cuts:  # other bins take the data's by their overlap
            share = data.replace(window=bins.window).mass.ravel()
            share = share * (bins.locate(data.centres) == np.arange(bins.mass.size)[:, None])
            own = share / (share.sum(axis=1, keepdims=True) + 1e-300) @ own
        return _weighted(cascade, own.reshape(*bins.shape, -1))
    mass = np.where(bins.mass > 0, bins.mass, np.inf)
    if len(bins.cuts) == 1:
        found = [
            np.diff(released(p.times, p.shares, p.rates, bins.window, cuts), axis=0)
            for p in cascade.pasts
        ]
        return _weighted(cascade, np.reshape(found, (*bins.shape, -1)) / mass[:, None])
    # On a map, the draws share one shape of the response, and differ in their branching.
    counts = np.reshape(
        [_on_map(past, bins, *typical(cascade)) for past in cascade.pasts], bins.shape
    )
    shares = cascade.response.branching / cascade.response.branching.mean()
    return lambda chunk: np.multiply.outer(shares[chunk], counts / mass)


def _on_map(past: Past, bins: Counts, decay: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    pairs, total = bins.window.intervals[-1], np.zeros(bins.bin_shape)
    for first in range(0, len(past.x), _ROWS):
        rows = slice(first, first + _ROWS)
        timely = [
            sum(
                surviving(past.times[rows], past.rates, *np.clip(pair, *ends)) @ decay
                for pair in pairs
            )
            for ends in zip(bins.cuts[-1][:-1], bins.cuts[-1][1:])
        ]
        across, up = (past.along(axis, bins.cuts[axis], rows) for axis in (0, 1))
        total += np.tensordot(
            across.mT @ ((past.shares[rows] @ sizes)[..., None] * up), np.transpose(timely), (0, 0)
        )
    # A box on the border keeps the share of its area that was watched, unless it is the only one.
    area = bins.volume.sum(-1, keepdims=True) / np.diff(bins.window.elapsed(2, bins.cuts[2])).sum()
    if area.size > 1 or bins.window.polygon is None:
        return total * area / np.outer(*map(np.diff, bins.cuts[:2]))[..., None]
    return total * (decay @ past.reach(bins.window) @ sizes.ravel()) / (total.sum() + 1e-300)


def elapsed(cascade: Cascade, group: int, times: np.ndarray) -> np.ndarray:
    """The typical number of triggered events from the window's start to each time."""
    past, (decay, sizes), window = cascade.pasts[group], typical(cascade), cascade.data.window
    offspring = np.vecdot(past.shares @ sizes, past.inside(window))[:, None]
    return released(past.times, offspring, past.rates, window, times)[..., 0] @ decay
