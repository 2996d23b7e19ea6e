"""What one term does to the rate, as a ratio of rates."""

from __future__ import annotations

from typing import Any

import numpy as np

from gpcox.data import labels
from gpcox.posterior.estimate import Estimate, apart, located
from gpcox.posterior.fit import Fit
from gpcox.terms.bases import Scalars
from gpcox.terms.smooth import Curve


def named(fit: Fit, name: str) -> list[int]:
    """The blocks of one component."""
    name = fit.components[labels.find(fit.components, name, "component")]
    return [index for index, block in enumerate(fit.blocks) if block.name == name]


def _values(fit: Fit, blocks: list[int], x: np.ndarray, given: Any = None) -> np.ndarray:
    """The blocks' part (draws, n) of the log rate, in the group or data set that they are for."""
    support = fit.support(x, given)
    terms = [fit.term(index, support, masked=False)[0] for index in blocks]
    values = fit.collect(
        lambda chunk: sum(term(chunk) for term in terms) + np.zeros(len(x)), len(x)
    )
    if values.shape[1] > 1:
        raise ValueError(f"{fit.blocks[blocks[0]].name!r} differs by group. Use component().")
    return values[:, 0]


def effect(fit: Fit, name: str, at: Any, reference: Any, places: np.ndarray) -> Estimate:
    """`places` are where to show an effect that varies with place, if `at` does not say."""
    blocks = named(fit, name)
    first, title = fit.blocks[blocks[0]], f"effect of {name}"
    if first.points is not None:

        def by_value(values: Any) -> np.ndarray:
            x = np.repeat(places[:1], len(values), axis=0)
            return _values(fit, blocks, x, {name: labels.column(list(values))})

        values = first.points if at is None else [at] if np.ndim(at) == 0 else list(at)
        log_ratio = by_value(values)
        if reference is not None:
            log_ratio -= by_value([reference])
        elif isinstance(first, Curve):
            log_ratio -= by_value(first.quantiles).mean(axis=1, keepdims=True)
        if at is not None and np.ndim(at) == 0:
            return Estimate(np.exp(log_ratio[:, 0]), f"{title} at {at}", "times the rate")
        return Estimate(
            np.exp(log_ratio), title, "times the rate", {apart(name): labels.column(list(values))}
        )
    if len(blocks) == 1 and isinstance(first.basis, Scalars):
        change = 1.0 if at is None else np.asarray(at, float) - (reference or 0.0)
        log_ratio = np.multiply.outer(fit.parameters[first.basis.names[0]], change)
        unit = "times the rate" + " per unit" * bool(first.covariates and at is None)
        return Estimate(
            np.exp(log_ratio), title, unit, {apart(name): np.asarray(at)} if np.ndim(at) else {}
        )
    x = places if at is None else fit.data.frame.encode(at)
    if name in first.covariates:  # a coefficient that varies
        log_ratio = _values(fit, blocks, x, {name: 1.0}) - _values(fit, blocks, x, {name: 0.0})
        return Estimate(
            np.exp(log_ratio), title, "times the rate per unit", located(fit.data.frame, x)
        )
    log_ratio = _values(fit, blocks, x)
    if reference is not None:
        log_ratio -= _values(fit, blocks, fit.data.frame.encode([reference]))
    return Estimate(np.exp(log_ratio), title, "times the rate", located(fit.data.frame, x))


def when(fit: Fit, name: str) -> Estimate:
    steps = [key.removesuffix("_time") for key in fit.parameters if key.endswith("_time")]
    steps = [step for step in steps if step in fit.components]
    times = fit.parameters[steps[labels.find(steps, name, "step")] + "_time"]
    axis = fit.data.frame.axes[fit.data.frame.time_for("A step")]
    return Estimate(times, f"time of {name}", axis=axis)
