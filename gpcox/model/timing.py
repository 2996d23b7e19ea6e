"""Search for the time of a step. Its posterior has many local peaks, which Newton steps stop at."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.special import ndtr, softmax

from gpcox.inference import nested
from gpcox.inference.gaussian import Gaussian
from gpcox.inference.leaps import Held, Leap
from gpcox.model.layout import Layout

_CANDIDATES = 192  # times that are tried across the range, and as many again round the best
_ROUNDS = 4  # of moving the steps to better times, at most
_BETTER = 2.0  # nats by which another time must lead
_EXPLORING = 0.3  # the share of far leaps that go anywhere, in case the Gaussian misjudges a time
_WIDENED = 1.2  # a leap's sd for the size, over the Gaussian's
_NEAR = 0.03  # of the range: a time this close to a draw counts as reached
_EDGE = 6.0  # the latent that stands for an end of the range


def approximate(
    layout: Layout,
    start: nested.Start,
    climb: Callable[..., Gaussian],
    interrupt: Callable[[Gaussian], bool],
    precise: bool,
) -> Gaussian:
    """`climb` to the Gaussian, with any steps at unknown times held at their best ones."""
    model, indices = layout.model, np.array(layout.model.traits.held, int)
    if not len(indices):
        return climb(model, start, interrupt=interrupt, precise=precise)
    sizes = [basis.priors[0] for basis in model.bases if basis.leaps]  # type: ignore[attr-defined]
    values = np.ravel([(np.clip(prior.coordinate(0.0), -4, 4), 0.0) for prior in sizes])
    fit = climb(model.holding(values), start)
    for turn in range(_ROUNDS * len(sizes)):
        step = turn % len(sizes)
        leap, evidence = _table(layout, fit, values, step)
        best, own = evidence.argmax(), abs(leap.places - values[2 * step + 1]).argmin()
        if turn >= len(sizes) and evidence[best] < evidence[own] + _BETTER:
            if step == len(sizes) - 1:
                break
            continue
        values[2 * step : 2 * step + 2] = np.clip(leap.sizes[best], -1, 1), leap.places[best]
        mean = Held(indices[::2], values[::2]).filled(0 * fit.centre.mean)
        sized = model.holding(values, sizes=False)
        free = climb(sized, start._replace(mean=mean), precise=precise)
        values[::2] = free.centre.mean[indices[::2]]
        again = nested.Start(free.centre.t, Held(indices, 0.0).filled(free.centre.mean))
        fit = climb(model.holding(values), again)
    if precise:
        return free._replace(held=Held(indices[1::2], values[1::2]))
    leaps = tuple(_table(layout, fit, values, step)[0] for step in range(len(sizes)))
    return fit._replace(held=Held(indices, values, leaps))


def _table(layout: Layout, fit: Gaussian, values: np.ndarray, step: int) -> tuple[Leap, Any]:
    """Try one step at the edges of the cells: at all of them near the best time."""
    time = [basis for basis in layout.model.bases if basis.leaps][step].priors[1]  # type: ignore[attr-defined]
    edges = layout.plan.grid.edges[layout.bins.frame.time_for("A step")]
    edges = np.clip(time.coordinate(edges[(edges > time.low) & (edges < time.high)]), -5, 5)
    places = np.r_[-_EDGE, np.unique(edges), _EDGE]
    every = -(-len(places) // _CANDIDATES)
    chosen = np.unique(np.r_[0 : len(places) : every, len(places) - 1])
    leap, evidence = _scan(layout, fit, values, step, places[chosen])
    while every > 1:
        best, every = chosen[evidence.argmax()], -(-4 * every // _CANDIDATES)
        near = best + every * np.arange(-_CANDIDATES // 4, _CANDIDATES // 4)
        chosen = np.union1d(chosen, near[(near > 0) & (near < len(places))])
        leap, evidence = _scan(layout, fit, values, step, places[chosen])
    return leap, evidence


def _scan(layout: Layout, fit: Gaussian, values: np.ndarray, step: int, places: Any) -> Any:
    """A step's table at some places, and its log evidence at each, by linearising round the fit."""
    model, centre = layout.model, fit.centre
    prior = [basis for basis in model.bases if basis.leaps][step].priors[0]  # type: ignore[attr-defined]
    spread, root = float(prior.slope(np.zeros(1))[0]), np.sqrt(centre.weights)

    def eta(size: float, place: float) -> np.ndarray:
        own = np.r_[values[: 2 * step], 0.0, place, values[2 * step + 2 :]]
        return model.holding(own, {step: size}).linearise(centre.scale * centre.mean)[0]

    none = eta(0.0, 0.0)
    columns = np.array([(eta(1e-4, place) - none) / 1e-4 for place in places] + [centre.eta - none])
    rows = [(0.0, root * column, 0.0, (1e-6, 1e-8)) for column in columns]
    absorbed, felt = zip(*(solution[:2] for solution in fit.solver.solve(centre, rows)))
    # What the other terms could absorb of a step does not count as information about it.
    left, mean = (centre.weights * (columns - felt))[:-1], float(prior.value(np.zeros(1))[0])
    precision = spread**-2 + np.maximum(np.vecdot(left, columns[:-1]), 0)
    pull = left @ columns[-1] + columns[:-1] @ model.score(centre.eta, centre.t) + mean / spread**2
    evidence = (pull**2 / precision - np.log(precision)) / 2
    widths = np.diff(ndtr(places))
    shares = softmax(np.logaddexp(evidence[1:], evidence[:-1]) + np.log(widths))
    shares = (1 - _EXPLORING) * shares + _EXPLORING * widths / widths.sum()
    sizes = np.clip(prior.coordinate(pull / precision), -_EDGE, _EDGE)
    sources = np.array(absorbed) * (
        1 / centre.scale + centre.scale * fit.solver.preconditioner.gain
    )
    spreads = _WIDENED / np.sqrt(precision) / spread
    return Leap(prior, places, sizes, spreads, shares, -sources[:-1], sources[-1]), evidence


def missed(fit: Gaussian, latents: np.ndarray) -> float:
    """The largest share of a step's probability that lies at times where no draw went."""
    shares = [0.0]
    for step, leap in enumerate(fit.held.leaps if fit.held else ()):
        levels, drawn = ndtr(leap.places), ndtr(latents[:, fit.held.indices[2 * step + 1]])
        gaps = abs((levels[1:] + levels[:-1])[:, None] / 2 - drawn).min(axis=1)
        own = (leap.shares - _EXPLORING * np.diff(levels)) / (1 - _EXPLORING)
        shares.append(float(own[gaps > _NEAR + np.diff(levels)].sum()))
    return max(shares)
