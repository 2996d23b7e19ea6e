"""Name a kernel's parameters, and choose the priors that were left out."""

from __future__ import annotations

import dataclasses
import datetime
import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import transforms

from gpcox.kernels.algebra import DECAYS, Kernel, Leaf, Product
from gpcox.kernels.families import Brownian, Linear, Periodic, Stationary
from gpcox.priors.parameters import Parameters
from gpcox.priors.prior import components


@dataclasses.dataclass(frozen=True)
class Domain:
    """What automatic priors need to know about the inputs and the size of the function."""

    bounds: Sequence[tuple[float, float]]
    families: Sequence[int]  # axes of one family share a unit, and so a length scale
    size: float = 1.0
    length: Callable[[Any, int], float] = lambda value, axis: float(value)
    place: Callable[[Any, int], float] = lambda value, axis: float(value)
    anchored: bool = False  # whether the kernel goes on a grid over the bounds

    def extent(self, axes: Sequence[int]) -> float:
        spans = [self.bounds[a][1] - self.bounds[a][0] or 1.0 for a in axes]
        return math.exp(np.mean(np.log(spans)))


def resolve(kernel: Kernel, domain: Domain, parameters: Parameters) -> Kernel:
    """Return `kernel` with a name on each leaf, and a number or slot for each parameter."""
    if not isinstance(kernel, Kernel):
        raise TypeError(f"kernel={kernel!r} is no kernel. Try gpcox.kernels.Matern32().")
    kernel = _share_scales(kernel)
    leaves = kernel.leaves()
    names = iter(_names(leaves))
    # Automatic length scales of a sum start apart, slow before fast, to tell its parts apart.
    rivals = Counter(leaf.dims for leaf in leaves if _is_rival(leaf))
    seen: Counter[Any] = Counter()

    def complete(leaf: Leaf) -> Leaf:
        name, fraction, changes = next(names), 0.1, {}
        if _is_rival(leaf) and rivals[leaf.dims] > 1:
            fraction = 0.25 / 10 ** seen[leaf.dims]
            seen[leaf.dims] += 1
        for key, value in leaf.parameters().items():
            value = _complete(leaf, key, value, domain, fraction)
            if key != "origin":
                value = parameters.add(f"{name}_{key}" if name else key, value, *leaf.bounds(key))
            changes[key] = value
        return leaf.replace(name=name, **changes)

    return kernel.map_leaves(complete)


def named(kernel: Kernel, name: str) -> Kernel:
    """The kernel with its unnamed parts called `name`, `name2`, and so on."""
    if not isinstance(kernel, Kernel):
        raise TypeError(f"kernel={kernel!r} is no kernel. Try gpcox.kernels.Matern32().")
    names = iter([name, *(f"{name}{i + 2}" for i in range(len(kernel.leaves())))])
    return kernel.map_leaves(lambda leaf: leaf.replace(name=leaf.name or next(names)))


def _is_rival(leaf: Leaf) -> bool:
    return isinstance(leaf, Stationary) and leaf.lengthscale is None


def _names(leaves: list[Leaf]) -> list[str]:
    kinds = [type(leaf).__name__.lower() for leaf in leaves if leaf.name is None]
    names, seen = [], Counter[str]()
    for leaf in leaves:
        kind = type(leaf).__name__.lower()
        seen[kind] += leaf.name is None
        automatic = f"{kind}_{seen[kind]}" if kinds.count(kind) > 1 else kind
        names.append(leaf.name if leaf.name is not None else automatic if kinds[1:] else "")
    return names


def _share_scales(kernel: Kernel) -> Kernel:
    """Leave a product one automatic scale, since the data cannot tell two apart."""

    def share(node: Any) -> Any:
        if not isinstance(node, Product):
            return node
        parts, scaled = [], False
        for part in map(_share_scales, node.parts):
            if scaled and isinstance(part, Leaf) and part.scale is None:
                part = part.replace(scale=1.0)
            scaled |= any(leaf.scale is None for leaf in part.leaves())
            parts.append(part)
        return Product(tuple(parts))

    return jax.tree.map(share, kernel, is_leaf=lambda node: isinstance(node, Leaf | Product))


def _complete(leaf: Leaf, key: str, value: Any, domain: Domain, fraction: float) -> Any:
    """One parameter in the domain's units, with an automatic prior where it was left out."""
    axes = leaf.axes(len(domain.bounds))
    if key == "origin":
        if value is None and domain.anchored:
            share = 0.0 if isinstance(leaf, Brownian) else 0.5
            return tuple(float(np.interp(share, (0, 1), domain.bounds[a])) for a in axes)
        origins = value if isinstance(value, tuple) else (value,) * len(axes)
        if value is None:
            return None
        return tuple(domain.place(origin, a) for origin, a in zip(origins, axes, strict=True))

    is_length = key in ("period", "step") or (key == "lengthscale" and leaf.far(axes[0]) == DECAYS)

    several = len(axes) > 1

    def automatic(axes: Sequence[int]) -> Any:
        if is_length and domain.anchored and several:
            # Padding grows as a power of the length scale. Beyond this bound the data could
            # hardly tell a longer one from a smaller scale.
            top = 0.5 if len(domain.bounds) == 2 else 0.4
            steps = [
                transforms.SigmoidTransform(),
                transforms.AffineTransform(
                    0.0, top * domain.extent(axes), dist.constraints.unit_interval
                ),
            ]
            return dist.TransformedDistribution(
                dist.Normal(math.log(fraction / (top - fraction)), 1.2), steps
            )
        if is_length:
            return dist.LogNormal(math.log(fraction * domain.extent(axes)), 1.2)
        if key == "scale":
            power = 0.5 if isinstance(leaf, Brownian) else 1.0 if isinstance(leaf, Linear) else 0.0
            return dist.Exponential(domain.extent(axes) ** power / domain.size)
        if key == "rho":
            return dist.Uniform(0.0, 1.0)
        if isinstance(leaf, Periodic) and domain.anchored:
            return dist.LogUniform(0.1, 5.0)  # down to a fiftieth of the period, which a grid holds
        return dist.LogNormal(0.0 if isinstance(leaf, Periodic) else math.log(2), 0.7)

    def complete(part: Any, axes: Sequence[int]) -> Any:
        if part is None:
            return automatic(axes)
        if isinstance(part, dist.Distribution):
            return jax.tree.map(lambda leaf: leaf, part)  # a copy, since one object is one slot
        if isinstance(part, jax.core.Tracer):
            return part
        return domain.length(part, axes[0]) if is_length else float(part)

    if isinstance(value, dist.Distribution) and len(value.shape()) == 1:
        value = components(value)
    if isinstance(value, tuple) or np.ndim(value) == 1:
        if len(value) != len(axes) or not is_length:
            raise ValueError(
                f"{type(leaf).__name__} has {len(value)} values of {key} for {len(axes)} axes. "
                "Give one value, or for a length one per axis."
            )
        return tuple(complete(part, [axis]) for part, axis in zip(value, axes))
    families = [domain.families[axis] for axis in axes]
    if is_length and len(set(families)) > 1 and isinstance(value, str | datetime.timedelta):
        raise ValueError(f"{key}={value!r} suits only the time axis. Give one value per axis.")
    if value is None and is_length and len(set(families)) > 1:
        shared = {f: automatic([a for a, g in zip(axes, families) if g == f]) for f in families}
        return tuple(shared[family] for family in families)
    return complete(value, axes)
