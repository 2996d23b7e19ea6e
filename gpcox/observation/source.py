"""One data set, with the way in which it sees the rate."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from gpcox.data.counts import Counts
from gpcox.data.events import Events
from gpcox.observation.likelihoods import Censored, Likelihood, Measurement
from gpcox.observation.observers import Observer, Several, Stages
from gpcox.priors.parameters import Values, bind


@dataclasses.dataclass(frozen=True, eq=False)
class Source:
    name: str
    prefix: str  # of its parameters' names
    data: Counts  # the bins in which results are reported
    events: Events | None
    pointwise: bool  # whether the likelihood sees events cell by cell, and not in those bins
    likelihood: Likelihood
    observers: tuple[Observer, ...] = ()
    cascade: Any = None  # if its events trigger each other

    def drawn(self, values: Values, count: int) -> Source:
        """With `count` draws of each parameter in place of its slot or number."""
        cascade = self.cascade
        if cascade is not None:
            own = bind(cascade.response, values)
            own = own.replace(
                **{key: getattr(own, key) + np.zeros(count) for key in own.PARAMETERS}
            )
            cascade = dataclasses.replace(cascade, response=own)
        likelihood = jax.tree.map(
            lambda value: value + np.zeros(count), bind(self.likelihood, values)
        )
        return dataclasses.replace(self, likelihood=likelihood, cascade=cascade)

    def stages(self, blocks: Sequence[Any]) -> Stages | None:
        """The observers, joined to the blocks that hold their unknowns."""
        if not self.observers:
            return None
        names = [block.name for block in blocks]
        unknowns = tuple(
            (names.index(self.prefix + key), key, not isinstance(prior, Several))
            for observer in self.observers
            for key, prior in observer.unknowns().items()
        )
        return Stages(tuple(observer.numeric() for observer in self.observers), unknowns)

    def measurements(self, bins: Counts) -> list[Measurement]:
        """The counts in the likelihood's `bins`, and then those that the observers add."""
        likelihood, seen = self.likelihood, bins.informative.ravel()
        if bins.ranges is not None and len(bins.ranges):
            likelihood = Censored.of(likelihood, bins.ranges)
        if self.cascade is not None:
            likelihood = self.cascade.likelihood(likelihood, bins)
        own = Measurement(likelihood, np.where(bins.observed, bins.counts, 0.0).ravel(), 1.0 * seen)
        return [own, *filter(None, (observer.measurement() for observer in self.observers))]
