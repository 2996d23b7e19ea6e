"""Observation models: what stands between the true expected counts and those that are seen."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from gpcox.backend import devices
from gpcox.backend.arrays import Array, Module, static
from gpcox.data.counts import Counts
from gpcox.observation.likelihoods import Measurement

_PROBES = 16  # random vectors, which find a Jacobian's column norms to about a third


class Several(NamedTuple):
    """An unknown of `size` independent normals about 0. Their sd, `scale`, may have a prior."""

    size: int
    scale: Any


class Observer(Module):
    """An observation model. Subclass it, and write `seen` with `jax.numpy`.

    Its fields must be numbers, arrays or priors, once `prepare` has run. JAX finds the derivatives.
    """

    def prepare(self, data: Counts) -> Self:
        """This observer, with whatever it needs of the data as arrays."""
        return self

    def unknowns(self) -> Mapping[str, Any]:
        """By name, a number, a NumPyro prior, or `Several`. Fitted ones join the parameters."""
        return {}

    def numeric(self) -> Self:
        """Without the priors, which the model holds."""
        priors = [k for k, v in vars(self).items() if isinstance(v, dist.Distribution)]
        return self.replace(**dict.fromkeys(priors))

    def seen(self, eta: Array, unknowns: Mapping[str, Array]) -> Array:
        """From the flat log expected counts of all events, to those of the events that are seen."""
        raise NotImplementedError

    def measurement(self) -> Measurement | None:
        """Any other counts that tell of the unknowns."""
        return None

    def predict(self, unknowns: Mapping[str, Array]) -> Array:
        """The `eta` of that measurement's likelihood."""
        return jnp.zeros(0)


class Stages(Module):
    """A data set's observers in turn, and the model's blocks that hold their unknowns."""

    observers: tuple[Observer, ...]
    unknowns: tuple[tuple[int, str, bool], ...] = static()  # block, name, and whether one number

    def own(self, parts: Sequence[Array]) -> tuple[Array, ...]:
        return tuple(parts[index] for index, _, _ in self.unknowns)

    def __call__(self, eta: Array, own: tuple[Array, ...]) -> Array:
        """For one draw."""
        values = {name: x[0] if one else x for (_, name, one), x in zip(self.unknowns, own)}
        for observer in self.observers:
            eta = observer.seen(eta, values)
        return jnp.concatenate([eta, *(observer.predict(values) for observer in self.observers)])

    def linearise(self, eta: Array, parts: Sequence[Array]) -> tuple[Array, Observed]:
        point = (eta, self.own(parts))
        return _value(self, point), Observed(self, point)


@devices.compiled_rows
def _value(stages: Stages, point: Any) -> Array:
    return stages(*point)


@devices.compiled_rows
def _push(stages: Stages, row: Any) -> Array:
    return jax.jvp(stages, *row)[1]


@devices.compiled_rows
def _pull(stages: Stages, row: Any) -> Any:
    point, y = row
    return jax.vjp(stages, *point)[1](y)


class Observed(Module):
    """The Jacobian of some stages at a point, by JAX."""

    stages: Stages
    point: tuple[Array, tuple[Array, ...]]

    def apply(self, change: Array, parts: Sequence[Array]) -> Array:
        return _push(self.stages, (self.point, (change, self.stages.own(parts))))

    def transpose(self, y: Array) -> tuple[Array, dict[int, Array]]:
        eta, own = _pull(self.stages, (self.point, y))
        return eta, {index: part for (index, _, _), part in zip(self.stages.unknowns, own)}

    def gain(self, weights: Array) -> tuple[Array, dict[int, Array]]:
        signs = np.random.default_rng(0).choice([-1.0, 1.0], (_PROBES, len(weights)))
        pulled = self.transpose(signs * np.sqrt(weights))
        return jax.tree.map(lambda part: (part**2).mean(axis=0), pulled)
