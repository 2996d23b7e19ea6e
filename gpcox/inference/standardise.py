"""See a NumPyro model as a function of one vector `z`, which is standard normal a priori.

A prior with no quick map from a normal is only made unbounded, and what its density then has over
the normal's counts as energy. So the posterior is NumPyro's own, whatever the priors.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax.scipy.special import ndtr
from jax.scipy.stats import norm
from numpyro import handlers

from gpcox.backend.arrays import Array

WRAPPERS = (dist.Independent, dist.ExpandedDistribution, dist.MaskedDistribution)
_TAIL = 5.0  # further out, the normal's cdf rounds to 0 or 1 in single precision


def _layers(distribution: Any) -> list[Any]:
    inner = _layers(distribution.base_dist) if isinstance(distribution, WRAPPERS) else []
    return [distribution, *inner]


def _normal(distribution: Any) -> bool:
    """Whether it is a known transform of normals."""
    d = _layers(distribution)[-1]
    if isinstance(d, dist.TransformedDistribution):
        folded = any(isinstance(f, dist.transforms.AbsTransform) for f in d.transforms)
        return _normal(d.base_dist) and not folded
    return type(d) in (dist.Normal, dist.MultivariateNormal, dist.GaussianRandomWalk)


def from_normal(distribution: Any, z: Array) -> Array:
    """A smooth map that takes a standard-normal `z` to a draw of `distribution`."""
    d = _layers(distribution)[-1]
    if type(d) is dist.Normal:
        return d.loc + d.scale * z
    if type(d) is dist.MultivariateNormal:
        return d.loc + (d.scale_tril @ z[..., None])[..., 0]
    if type(d) is dist.GaussianRandomWalk:
        return jnp.asarray(d.scale)[..., None] * z.cumsum(-1)
    if isinstance(d, dist.TransformedDistribution):
        return functools.reduce(lambda x, f: f(x), d.transforms, from_normal(d.base_dist, z))
    if d.event_shape:
        raise NotImplementedError
    # Invert the cdf by bisection, in the unbounded coordinate u.
    bound, inner = dist.biject_to(d.support), jnp.clip(z, -_TAIL, _TAIL)
    sign = jnp.sign(jax.lax.stop_gradient(bound(1.0) - bound(0.0)))  # an upper bound turns it

    def miss(u: Array) -> Array:
        return d.cdf(bound(sign * u)) - ndtr(inner)

    def halve(_: int, ends: Any) -> Any:
        middle = (ends[0] + ends[1]) / 2
        above = jax.lax.stop_gradient(miss(jnp.sinh(middle))) < 0
        return jnp.where(above, middle, ends[0]), jnp.where(above, ends[1], middle)

    reach = jnp.full(z.shape, 40.0 if d.support is dist.constraints.real else 5.0)
    u = jnp.sinh(jax.lax.fori_loop(0, 60, halve, (-reach, reach))[0])
    value = bound(sign * u)
    density = jnp.exp(d.log_prob(value) + bound.log_abs_det_jacobian(sign * u, value))
    slope = jax.lax.stop_gradient(norm.pdf(inner) / density)
    # A Newton step of length zero gives the root its derivatives. Past the tail, go on straight.
    step = miss(u) / jax.lax.stop_gradient(density)
    return bound(sign * (u - (step - jax.lax.stop_gradient(step)) + slope * (z - inner)))


def _unbounded(distribution: Any) -> Any:
    """NumPyro's map onto the support, or for a heavy-tailed bell, its own shift and stretch."""
    d = _layers(distribution)[-1]
    if d.support is dist.constraints.real and hasattr(d, "loc") and hasattr(d, "scale"):
        return dist.transforms.AffineTransform(d.loc, d.scale)
    return dist.biject_to(distribution.support)


def refuse(site: dict[str, Any], cause: str) -> ValueError:
    return ValueError(f"MGVI cannot handle the site {site['name']!r}: {cause}")


def weight(site: dict[str, Any]) -> Array:
    return 1.0 if site["scale"] is None else site["scale"]


def _latent(site: dict[str, Any]) -> bool:
    return site["type"] == "sample" and not site["is_observed"]


class StandardModel:
    """A model with its arguments bound. If `strict`, every prior is mapped exactly, or refused."""

    def __init__(self, model: Callable[[], Any], strict: bool = False) -> None:
        self.model, self.strict = model, strict
        self.shapes: dict[str, tuple[int, ...]] = {}  # of each latent site's share of z
        self.weighted: set[str] = set()  # the latent sites that have a mask or a scale
        self.audits: list[Callable[[Any], list[str]]] = []  # that components ask for, of the draws
        self.observations = 0
        jax.eval_shape(self._survey)
        ends = list(itertools.accumulate(map(math.prod, self.shapes.values()), initial=0))
        self.places = dict(zip(self.shapes, itertools.starmap(slice, itertools.pairwise(ends))))
        self.size = ends[-1]
        if not self.size:
            raise ValueError("The model has no latent site, so there is nothing to infer.")

    def _survey(self) -> None:
        def note(site: dict[str, Any]) -> Array:
            if site["fn"].support.is_discrete:
                raise refuse(site, "it is discrete. Sum it out, or give it a continuous prior.")
            if site["scale"] is not None or dist.MaskedDistribution in map(
                type, _layers(site["fn"])
            ):
                self.weighted.add(site["name"])
            return jnp.zeros(self._shape(site, site["fn"].shape(site["kwargs"]["sample_shape"])))

        for name, site in self._run(note).items():
            thinned = site["type"] == "plate" and site["args"][1] not in (None, site["args"][0])
            if site["type"] in ("param", "mutable") or thinned:
                raise refuse(
                    site, "it takes no params and no subsampling. Use priors, and all data."
                )
            if _latent(site):
                self.shapes[name] = self._shape(site, jnp.shape(site["value"]))
                self.audits += filter(None, [site["infer"].get("audit")])
            elif site["type"] == "sample":
                self.observations += jnp.size(site["value"])

    def _mapped(self, site: dict[str, Any]) -> bool:
        if self.strict and site["name"] in self.weighted:
            raise refuse(site, "the joint algorithm takes no masked or scaled prior. Use MGVI.")
        return self.strict or (_normal(site["fn"]) and site["name"] not in self.weighted)

    def _shape(self, site: dict[str, Any], shape: tuple[int, ...]) -> tuple[int, ...]:
        if not self._mapped(site):
            return _unbounded(site["fn"]).inverse_shape(shape)
        for transform in reversed(getattr(_layers(site["fn"])[-1], "transforms", ())):
            shape = transform.inverse_shape(shape)
        return shape

    def _run(self, share: Callable[[dict[str, Any]], Array]) -> dict[str, Any]:
        """The trace, in which each latent site takes the image of its `share` of z."""

        def value(site: dict[str, Any]) -> Array:
            if site["type"] != "sample" or site["value"] is not None:
                return None
            z, d = share(site), site["fn"]
            try:
                return from_normal(d, z) if self._mapped(site) else _unbounded(d)(z)
            except (NotImplementedError, ValueError) as error:
                kind = type(_layers(d)[-1]).__name__
                raise refuse(site, f"its {kind} prior has no smooth map from a normal.") from error

        with numpyro.validation_enabled(False):
            model = handlers.substitute(handlers.seed(self.model, 0), substitute_fn=value)
            return handlers.trace(model).get_trace()

    def _share(self, z: Array, site: dict[str, Any]) -> Array:
        return z[self.places[site["name"]]].reshape(self.shapes[site["name"]])

    def trace(self, z: Array) -> dict[str, Any]:
        return self._run(functools.partial(self._share, z))

    def sites(self, z: Array) -> dict[str, Array]:
        """The values of the latent and deterministic sites."""
        return {
            name: site["value"]
            for name, site in self.trace(z).items()
            if _latent(site) or site["type"] == "deterministic"
        }

    def excess(self, z: Array, priors: Array = 1.0) -> Array:
        """The negative log posterior, less `z @ z / 2`. With `priors` at 0, the data's part."""
        total = jnp.zeros(())
        for site in self.trace(z).values():
            if site["type"] != "sample" or (_latent(site) and self._mapped(site)):
                continue
            density = (weight(site) * site["fn"].log_prob(site["value"])).sum()
            if _latent(site):
                own = self._share(z, site)
                volume = _unbounded(site["fn"]).log_abs_det_jacobian(own, site["value"]).sum()
                density = priors * (density + volume + (own**2).sum() / 2)
            total -= density
        return total
