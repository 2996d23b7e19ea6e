"""Where a fit starts: its parameters, its first layout, and any second start."""

import dataclasses
from typing import Any

import numpy as np

from gpcox.inference.gaussian import Gaussian
from gpcox.kernels.algebra import DECAYS
from gpcox.kernels.families import Stationary
from gpcox.model import guesses
from gpcox.model.layout import Layout
from gpcox.model.specification import Specification
from gpcox.observation.noise import Outliers
from gpcox.priors.parameters import Slot
from gpcox.priors.prior import Prior
from gpcox.terms.gp import Field

_SMALL = (1024, 3000)  # bins and events of a series that is padded for its whole prior
_GUESS_ERROR = 0.15  # the sd in logs that a large problem's first layout allows for
_FURTHEST = 4.0  # sd into its prior that a guess may put a parameter
_PRIOR_LATENTS, _PRIOR_TAIL = 200_000, 0.9  # the most for, and share covered by, a prior's layout


def start(spec: Specification) -> tuple[np.ndarray, Layout]:
    """The first parameters, and the first layout."""
    priors, summands, data = spec.parameters.priors, spec.summands, spec.data
    t, leaves = np.zeros(len(priors)), summands[0].kernel.leaves() if summands else []
    alone = len(leaves) == 1 and all(summand.grouped for summand in summands[1:])
    # The guess would take cascades and outliers for the GP's work.
    plain = spec.sources[0].cascade is None and not isinstance(spec.sources[0].likelihood, Outliers)
    if alone and plain and leaves[0].far(0) == DECAYS and (guess := guesses.correlation(data)):
        lengths = getattr(leaves[0], "lengthscale", None)
        found = zip(lengths, guess[1]) if type(lengths) is tuple else [(lengths, np.mean(guess[1]))]
        t = _set(priors, t, [(leaves[0].scale, guess[0]), *found])
    events = len(spec.sources[0].events or ())
    if len(data.cuts) == 1 and data.counts.size <= _SMALL[0] and events <= _SMALL[1]:
        likely = scores(len(t))  # so that its size does not depend on the data
    else:
        likely = t + [min(1.0, _GUESS_ERROR / prior.spread) for prior in priors] * scores(len(t))
    return t, Layout.first(spec, spec.parameters.values(likely))


def _set(priors: list[Prior], t: np.ndarray, pairs: Any) -> np.ndarray:
    """`t`, with any free parameters among the (slot, value) `pairs` at those values."""
    t = t.copy()
    for slot, value in pairs:
        if isinstance(slot, Slot):
            t[slot.index] = np.clip(priors[slot.index].coordinate(value), -_FURTHEST, _FURTHEST)
    return t


def shorter(layout: Layout, fit: Gaussian) -> np.ndarray | None:
    """A second start, if the residuals hold a pattern that a far shorter length scale would fit."""
    model, centre, size = layout.model, fit.centre, layout.bins.counts.size
    residuals, weights = model.score(centre.eta, centre.t)[:size], centre.weights[:size]
    values, parts, t = model.values(centre.t), model.split(centre.scale * centre.mean), centre.t
    for axis, (length, variance) in guesses.ripple(layout.bins, residuals, weights).items():
        choices = [
            (values[slot.index], slot, leaf.scale, field.apply(part).var())
            for block, field, part in zip(layout.blocks, model.predictors[0].maps, parts)
            if isinstance(block, Field) and field and block.covariate is None
            for leaf in block.kernel.leaves()
            if not block.summand.grouped and isinstance(leaf, Stationary) and leaf.uses(axis)
            if isinstance(slot := leaf.on_axis(leaf.lengthscale, axis), Slot)
        ]
        if not choices:
            continue
        shortest, lengthscale, scale, fitted = min(choices, key=lambda choice: choice[0])
        if shortest > 2 * length:
            # With its old scale, the fit would overshoot and slide back to the first optimum.
            pairs = ((lengthscale, length), (scale, np.sqrt(fitted + variance)))
            t = _set(layout.spec.parameters.priors, t, pairs)
    return t if (t != centre.t).any() else None


def for_prior(layout: Layout) -> Layout:
    """A layout padded for the prior's long length scales too, for use without a fit to audit it."""
    spec, size = layout.spec, layout.model.traits.size
    if spec.padding or size > _PRIOR_LATENTS:
        return layout
    t = np.random.default_rng(0).standard_normal((200, len(spec.parameters.priors)))
    plan = dataclasses.replace(layout.plan, tail=_PRIOR_TAIL)
    blocks = tuple(block.sized(plan, spec.parameters.values(t)) for block in layout.blocks)
    wider = size < sum(block.basis.size for block in blocks) <= _PRIOR_LATENTS
    return layout.with_blocks(blocks) if wider else layout


def scores(size: int) -> np.ndarray:
    """A fixed sample of a standard normal."""
    half = np.random.default_rng(0).standard_normal((32, size))
    return np.concatenate([half, -half]) / half.std(axis=0)
