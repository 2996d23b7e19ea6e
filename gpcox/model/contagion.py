"""Do events in time clearly trigger each other, or does a varying rate explain them as well?

Both are fitted by EM, with a background of ever more straight pieces, and compared by Akaike's
criterion. That favours the varying rate, whose pieces see the future too.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from scipy import sparse

from gpcox.data.events import Events
from gpcox.data.windows import Window
from gpcox.priors.parameters import Parameters
from gpcox.triggering.past import Past
from gpcox.triggering.response import Triggering

_FEWEST, _MOST = 40, 3000  # events of the busiest group that are tested, from its middle
_PER_PIECE = 10  # events in the shortest pieces
_CLEAR = 5.0  # nats by which triggering must lead, of which about four pay for its parameters
_PHASES, _STEPS = 24, 60  # of a season, and of EM


def _fitted(rates: sparse.csr_array, totals: np.ndarray) -> float:
    """The highest log likelihood of a sum of rates (events, parts) with these integrals."""
    rates, weights = (
        rates.multiply(1 / totals).tocsr(),
        np.full(len(totals), rates.shape[0] / len(totals)),
    )
    for _ in range(_STEPS):
        weights = weights * ((1 / (rates @ weights + 1e-300)) @ rates)
    return float(np.log(rates @ weights + 1e-300).sum())


def is_clear(events: Events, periods: Sequence[float]) -> bool:
    if len(events.frame.axes) > 1 or events.trials > 1 or len(events) < _FEWEST:
        return False
    events, axis = events.spread(untie=True), events.frame.axes[0]
    group = int(np.bincount(events.member).argmax())
    times, (start, end) = events.x[events.member == group, 0], events.window.bounds[0]
    if len(times) > _MOST:
        (start, *_, end) = times = times[(len(times) - _MOST) // 2 :][:_MOST]
    past = Past.of(Triggering().resolve(events, Parameters()), group, events)
    fine = np.union1d(np.linspace(start, end, 2**16), times)
    middles, lengths = (fine[1:] + fine[:-1]) / 2, np.diff(events.window.elapsed(0, fine))
    # The background runs on a clock of its own, which ticks with the exposure and the seasons.
    pace, x = np.ones(len(middles) + len(times)), np.r_[middles, times]
    if events.density is not None:
        pace = np.nan_to_num(events.density.at(events.frame, x[:, None]))
    for period in periods:
        phase = (axis.clock(x) / period % 1 * _PHASES).astype(int) % _PHASES
        watched = np.bincount(phase[: len(middles)], lengths * pace[: len(middles)], _PHASES)
        pace *= ((np.bincount(phase[len(middles) :], None, _PHASES) + 0.5) / (watched + 1e-300))[
            phase
        ]
    clock = np.r_[0, np.cumsum(lengths * pace[: len(middles)])]
    ticks, pace = np.interp(times, fine, clock), pace[len(middles) :]
    window = Window((events.window.intervals[0].clip(start, end),))
    features, reach = past.at(times[:, None]), past.reach(window).ravel()
    triggered, reach = sparse.csr_array(features[:, reach > 0].astype(float)), reach[reach > 0]
    plain, excited = [], []
    for pieces in np.unique(np.geomspace(1, max(len(times) / _PER_PIECE, 1), 7).astype(int)):
        knots = np.unique(np.r_[0, np.quantile(ticks, np.arange(1, pieces) / pieces), clock[-1]])
        left, share = np.divmod(
            np.interp(ticks, knots, np.arange(len(knots))).clip(0, len(knots) - 1 - 1e-9), 1
        )
        places = np.tile(np.arange(len(times)), 2), np.r_[left, left + 1].astype(int)
        hats = sparse.csr_array(
            (np.r_[1 - share, share] * np.tile(pace, 2), places), (len(times), len(knots))
        )
        areas = np.convolve(np.diff(knots), [0.5, 0.5])
        plain.append(_fitted(hats, areas) - len(knots))
        excited.append(_fitted(sparse.hstack([hats, triggered]), np.r_[areas, reach]) - len(knots))
    return max(excited) > max(plain) + _CLEAR
