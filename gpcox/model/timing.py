"""Search for the time of a step. Its posterior has many local peaks, which Newton steps stop at."""

from typing import Any

import numpy as np
from scipy.special import ndtr, softmax

from gpcox.inference import nested
from gpcox.inference.gaussian import Gaussian
from gpcox.model.graph import Model
from gpcox.model.layout import Layout
from gpcox.priors.prior import Prior
from gpcox.terms.step import Change

_CANDIDATES = 256  # times that are tried at once; a longer series is searched again round the best


def unknown(layout: Layout) -> list[int]:
    """The blocks that are steps at unknown times."""
    return [i for i, b in enumerate(layout.blocks) if isinstance(b, Change) and b.time is None]


def _without(model: Model, blocks: list[int]) -> Model:
    """The model with some steps of size 0."""
    bases: list[Any] = list(model.bases)
    for i in blocks:
        bases[i] = bases[i].replace(priors=(Prior.of("", 0.0), bases[i].priors[1]))
    return model.replace(bases=tuple(bases))


def _scan(layout: Layout, block: int, fit: Gaussian, times: np.ndarray) -> tuple[Any, Any, Any]:
    """For a fit without the step: at each time its latent, its best size's, and its log evidence."""
    model, centre = fit.centre.problem, fit.centre
    size, time = layout.model.bases[block].priors  # type: ignore[attr-defined]
    first = sum(basis.size for basis in layout.model.bases[:block])
    unit, zero = np.eye(1, len(centre.mean), first)[0], float(size.coordinate(0.0))
    unit_size = Prior.of("", 0.0).replace(spread=float(size.slope(np.zeros(1))[0]))
    bases: list[Any] = list(model.bases)  # type: ignore[attr-defined]
    bases[block] = bases[block].replace(priors=(unit_size, time))
    latents, columns = time.coordinate(times), []
    for latent in latents:
        point = centre.scale * centre.mean
        point[first : first + 2] = 0.0, latent
        columns.append(model.replace(bases=tuple(bases)).linearise(point)[1].apply(unit))  # type: ignore[attr-defined]
    roots = np.array(columns) * np.sqrt(centre.weights)
    solved = fit.solver.solve(centre, [(0.0, root, 0.0, (1e-6, 1e-8)) for root in roots])
    # What the other terms could absorb of a step does not count as information about it.
    left = roots - np.sqrt(centre.weights) * np.array([solution.eta for solution in solved])
    precision = 1 + np.maximum(np.vecdot(roots, left), 0)
    pull = np.array(columns) @ model.score(centre.eta, centre.t) - np.clip(zero, -4, 4)
    return (
        latents,
        np.clip(zero, -4, 4) + pull / precision,
        (pull**2 / precision - np.log(precision)) / 2,
    )


def _times(layout: Layout, block: int) -> np.ndarray:
    """A time just inside each cell."""
    prior = layout.model.bases[block].priors[1]  # type: ignore[attr-defined]
    edges = layout.plan.grid.edges[layout.bins.frame.time_for("A step")]
    times = edges[:-1] + 0.02 * np.diff(edges)
    return np.r_[times[(times > prior.low) & (times < prior.high)], (prior.low + prior.high) / 2]


def start(
    layout: Layout, given: nested.Start, rng: np.random.Generator, limit: int
) -> nested.Start:
    """The start, with each step put at its most probable time given those before it."""
    steps = unknown(layout)
    for done, block in enumerate(steps):
        fit = nested.approximate(_without(layout.model, steps[done:]), given, rng, limit)
        times = np.sort(_times(layout, block))
        while True:
            every = -(-len(times) // _CANDIDATES)
            latents, sizes, evidence = _scan(layout, block, fit, times[::every])
            best = int(evidence.argmax())
            if every == 1:
                break
            times = times[max(0, (best - 2) * every) : (best + 2) * every]
        first, mean = (
            sum(b.size for b in layout.model.bases[:block]),
            np.zeros_like(fit.centre.mean),
        )
        mean[:first] = fit.centre.mean[:first]
        mean[first : first + 2] = np.clip(sizes[best], -1, 1), latents[best]
        given = given._replace(mean=mean)
    return given


def missed(layout: Layout, fit: Gaussian, latents: np.ndarray, rng: np.random.Generator) -> float:
    """The largest share of a step's probability that lies at times where no draw went."""
    shares = [0.0]
    for block in unknown(layout):
        held = nested.Start(fit.centre.t, fit.centre.mean, 1e-9)
        rest = nested.approximate(_without(layout.model, [block]), held, rng, 30)
        times = np.sort(_times(layout, block))
        tried, _, evidence = _scan(layout, block, rest, times[:: -(-len(times) // _CANDIDATES)])
        drawn = ndtr(latents[:, sum(b.size for b in layout.model.bases[:block]) + 1])
        gaps = abs(ndtr(tried)[:, None] - drawn).min(axis=1)
        shares.append(float(softmax(evidence)[gaps > max(0.03, 3 / len(tried))].sum()))
    return max(shares)
