"""Where a fit starts: its parameters, and its first layout."""

import dataclasses

import numpy as np

from gpcox.field.layout import Layout, Specification
from gpcox.field.pilot import pilot, ripple
from gpcox.inference.gaussian import Gaussian
from gpcox.kernels.algebra import DECAYS
from gpcox.kernels.families import Stationary
from gpcox.kernels.parameters import Slot
from gpcox.kernels.priors import Prior


def start(spec: Specification) -> tuple[np.ndarray, Layout]:
    """Where a fit starts, and the first layout."""
    priors = spec.parameters.priors
    t, spread = np.zeros(len(priors)), np.ones(len(priors))
    small = (
        len(spec.data.cuts) == 1
        and spec.data.counts.size <= 1024
        and len(spec.events or ()) <= 3000
    )
    leaves = spec.terms[0].kernel.leaves() if spec.terms else []
    alone = len(leaves) == 1 and all(term.grouped for term in spec.terms[1:])
    if alone and leaves[0].far(0) == DECAYS and (guess := pilot(spec.data)):
        lengths = getattr(leaves[0], "lengthscale", None)
        found = (
            zip(lengths, guess[1]) if isinstance(lengths, tuple) else [(lengths, np.mean(guess[1]))]
        )
        for slot, value in [(leaves[0].scale, guess[0]), *found]:
            if isinstance(slot, Slot):
                t[slot.index] = _coordinate(priors[slot.index], value)
    # Small series are padded for the whole prior, so that their size does not depend on the data.
    if not small:
        spread = np.array([min(1.0, 0.15 / prior.spread) for prior in priors])
    likely = (0 if small else t) + spread * scores(len(t))
    return t, spec.start(spec.parameters.values(likely))


def shorter(spec: Specification, layout: Layout, fit: Gaussian) -> np.ndarray | None:
    """A second start, if the residuals hold a pattern that a far shorter length scale would fit."""
    model, values, t = layout.model, spec.parameters.values(fit.t), fit.t.copy()
    ripples = ripple(layout.fitted, model.score(fit.local.eta, fit.t), fit.local.weights)
    parts = model.field.unpack(fit.scale * fit.mean)[1]
    for axis, (length, variance) in ripples.items():
        choices = [
            (values[slot.index], slot, leaf.scale, basis.cells(part).var())
            for term, basis, part in zip(layout.terms, model.field.bases, parts)
            for leaf in term.kernel.leaves()
            if not term.grouped and isinstance(leaf, Stationary) and leaf.uses(axis)
            if isinstance(slot := leaf.on_axis(leaf.lengthscale, axis), Slot)
        ]
        if not choices:
            continue
        shortest, lengthscale, scale, fitted = min(choices, key=lambda choice: choice[0])
        if shortest > 2 * length:
            # With its old scale, the fit would overshoot and slide back to the first optimum.
            for slot, value in ((lengthscale, length), (scale, np.sqrt(fitted + variance))):
                if isinstance(slot, Slot):
                    t[slot.index] = _coordinate(spec.parameters.priors[slot.index], value)
    return t if (t != fit.t).any() else None


def _coordinate(prior: Prior, value: float) -> float:
    return prior.coordinate(np.clip(value, *prior.quantiles[[0, -1]]))


def for_prior(spec: Specification, layout: Layout) -> Layout:
    """A layout padded for the prior's long length scales too, for use without a fit to audit it."""
    if spec.padding or layout.model.size > 200_000:
        return layout
    t = spec.parameters.draw(np.random.default_rng(0), 200)
    values, site = spec.parameters.values(t), layout.site
    bases = [site.basis(term, values, 0.9) for term in layout.terms]
    if not layout.model.size < sum(basis.size for basis in bases) <= 200_000:
        return layout
    field = layout.model.field.replace(bases=tuple(bases))
    return dataclasses.replace(layout, model=layout.model.replace(field=field))


def scores(size: int) -> np.ndarray:
    """A fixed sample of a standard normal."""
    half = np.random.default_rng(0).standard_normal((32, size))
    return np.concatenate([half, -half]) / half.std(axis=0)
