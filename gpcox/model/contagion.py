"""Do events in time clearly trigger each other, or does a varying rate explain them as well?

Both are fitted by EM, with a background of ever more straight pieces, and compared by Akaike's
criterion. That favours the varying rate, whose pieces see the future too.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from gpcox.data.events import Events
from gpcox.data.windows import Window, midpoints
from gpcox.priors.parameters import Parameters
from gpcox.triggering.past import Past, watched
from gpcox.triggering.response import Triggering

_FEWEST, _MOST = 40, 3000  # events of the busiest group that are tested
_PER_PIECE = 10  # events in the shortest pieces
_CLEAR = 15.0  # nats by which triggering must lead; a fast-changing rate seldom gives it so much
_STEEP, _TIE = 20.0, 1.0  # nats by which a burst must beat a straight line, and may trail pieces
_NEEDED = 1.0  # and by which it must add to what the events themselves trigger
_PHASES, _STEPS = 24, 60  # of a season, and of EM

Part = tuple[Any, np.ndarray]  # some rates at the events (events, rates), and their integrals


class Finding(NamedTuple):
    clear: bool  # whether events trigger events
    earlier: bool  # and whether the window opens on the fading burst of a shock that the data lack


def _fitted(background: Part, *more: Part) -> float:
    """The highest log likelihood of a sum of rates, less one for each of the background's."""
    rates, totals = zip(background, *more)
    total = np.concatenate(totals)
    matrix = sparse.hstack([sparse.csr_array(own) for own in rates], "csr", float)
    matrix = matrix[:, total > 0].multiply(1 / total[total > 0]).tocsr()
    weights = np.full(matrix.shape[1], matrix.shape[0] / matrix.shape[1])
    for _ in range(_STEPS):
        weights = weights * ((1 / (matrix @ weights + 1e-300)) @ matrix)
    return float(np.log(matrix @ weights + 1e-300).sum()) - len(totals[0])


def _clock(events: Events, times: np.ndarray, span: Any, periods: Sequence[float]) -> Any:
    """The background's own time, which ticks with the exposure and the seasons.

    Returns its value and its pace at each event, and its total.
    """
    fine, axis = np.union1d(np.linspace(span[0], span[1], 2**16), times), events.frame.axes[0]
    lengths, cut = np.diff(events.window.elapsed(0, fine)), len(fine) - 1
    x = np.r_[midpoints(fine), times]
    pace = np.ones(len(x))
    if events.density is not None:
        pace = np.nan_to_num(events.density.at(events.frame, x[:, None]))
    for period in periods:
        phase = (axis.clock(x) / period % 1 * _PHASES).astype(int) % _PHASES
        lived = np.bincount(phase[:cut], lengths * pace[:cut], _PHASES) + 1e-300
        pace *= ((np.bincount(phase[cut:], None, _PHASES) + 0.5) / lived)[phase]
    clock = np.r_[0, np.cumsum(lengths * pace[:cut])]
    return np.interp(times, fine, clock), pace[cut:], clock[-1]


def _pieces(ticks: np.ndarray, pace: np.ndarray, total: float, count: int) -> Part:
    """A background of straight pieces that hold equally many events."""
    knots = np.unique(np.r_[0, np.quantile(ticks, np.arange(1, count) / count), total])
    place = np.interp(ticks, knots, np.arange(len(knots))).clip(0, len(knots) - 1 - 1e-9)
    left, share = np.divmod(place, 1)
    places = np.tile(np.arange(len(ticks)), 2), np.r_[left, left + 1].astype(int)
    entries = np.r_[1 - share, share] * np.tile(pace, 2)
    hats = sparse.csr_array((entries, places), (len(ticks), len(knots)))
    return hats, np.convolve(np.diff(knots), [0.5, 0.5])


def test(events: Events, periods: Sequence[float]) -> Finding:
    if len(events.frame.axes) > 1 or events.trials > 1 or len(events) < _FEWEST:
        return Finding(False, False)
    group = int(np.bincount(events.member).argmax())
    start, end = events.window.bounds[0]
    rows = np.flatnonzero(events.member == group)
    if len(rows) > _MOST:  # the densest stretch, with as many before it for a history
        first = _MOST * np.diff(events.x[rows[::_MOST], 0]).argmin()
        start, end = events.x[rows[first], 0] if first else start, events.x[rows[first + _MOST], 0]
        events = events.only(rows[max(first - _MOST, 0) : first + _MOST])
    events = events.spread(untie=True)
    times = events.x[(events.member == group) & (events.x[:, 0] >= start), 0]
    if end < events.window.bounds[0][1]:
        times = times[times < end]
    if len(times) < _FEWEST:
        return Finding(False, False)
    past = Past.of(Triggering().resolve(events, Parameters()), group, events)
    window = Window((events.window.intervals[0].clip(start, end),))
    triggered = past.at(times[:, None]), past.reach(window).ravel()
    ticks, pace, total = _clock(events, times, (start, end), periods)
    most = max(len(times) / _PER_PIECE, 1)
    counts = np.unique(np.geomspace(1, most, 7).astype(int))
    line, *_ = backgrounds = [_pieces(ticks, pace, total, count) for count in counts]
    plain, excited = ([_fitted(own, *more) for own in backgrounds] for more in ([], [triggered]))
    clear = max(excited) > max(plain) + _CLEAR
    if start > events.window.bounds[0][0]:
        return Finding(clear, False)
    # Pieces can mimic a burst as it fades, but only the burst goes on fading in a forecast.
    fading = past.rates * np.exp(-np.outer(times - start, past.rates))
    shock = fading, watched(np.array([start]), past.rates, window.intervals[0])[0]
    both = _fitted(line, shock, triggered)
    opens = _fitted(line, shock) > plain[0] + _STEEP and both > max(plain) - _TIE
    return Finding(clear or opens, opens and both > max(excited) + _NEEDED)
