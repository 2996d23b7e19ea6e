"""See a NumPyro model as a function of one standard-normal vector."""

from __future__ import annotations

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
from numpyro.primitives import Messenger

from gpcox.backend.arrays import Array

_WRAPPERS = (dist.Independent, dist.ExpandedDistribution, dist.MaskedDistribution)
_TAIL = 5.0  # further out, the normal's cdf rounds to 0 or 1 in single precision


def _bare(distribution: Any) -> Any:
    while isinstance(distribution, _WRAPPERS):
        distribution = distribution.base_dist
    return distribution


def from_normal(distribution: Any, z: Array) -> Array:
    """A smooth map that takes a standard-normal `z` to a draw of `distribution`."""
    d = _bare(distribution)
    if type(d) is dist.Normal:
        return d.loc + d.scale * z
    if isinstance(d, dist.MultivariateNormal):
        return d.loc + (d.scale_tril @ z[..., None])[..., 0]
    if isinstance(d, dist.TransformedDistribution):
        value = from_normal(d.base_dist, z)
        for transform in d.transforms:
            value = transform(value)
        return value
    if d.support.is_discrete or d.event_shape:
        raise NotImplementedError
    # Invert the cdf by bisection, in the unbounded coordinate u.
    to_value, inner = dist.biject_to(d.support), jnp.clip(z, -_TAIL, _TAIL)

    def miss(u: Array) -> Array:
        return d.cdf(to_value(u)) - ndtr(inner)

    def halve(_: int, ends: Any) -> Any:
        middle = (ends[0] + ends[1]) / 2
        above = jax.lax.stop_gradient(miss(jnp.sinh(middle))) < 0
        return jnp.where(above, middle, ends[0]), jnp.where(above, ends[1], middle)

    reach = jnp.full(z.shape, 40.0 if d.support is dist.constraints.real else 5.0)
    u = jnp.sinh(jax.lax.fori_loop(0, 60, halve, (-reach, reach))[0])
    value = to_value(u)
    density = jnp.exp(d.log_prob(value) + to_value.log_abs_det_jacobian(u, value))
    slope = jax.lax.stop_gradient(norm.pdf(inner) / density)
    # A Newton step of length zero gives the root its derivatives. Past the tail, go on straight.
    step = miss(u) / jax.lax.stop_gradient(density)
    return to_value(u - (step - jax.lax.stop_gradient(step)) + slope * (z - inner))


def _parameters(d: Any, value: Array) -> list[tuple[Array, Array]]:
    """An observation's parameters, each with its Fisher information."""
    if hasattr(d, "likelihood"):  # one of a Cox process's
        return [(jnp.log(d.rate), d.likelihood.fisher(value, jnp.log(d.rate)))]
    if isinstance(d, dist.Poisson):
        return [(jnp.log(d.rate), d.rate)]
    if type(d) is dist.Normal:
        return [(d.loc, 1 / d.scale**2), (jnp.log(d.scale), 2.0)]
    if isinstance(d, dist.GammaPoisson):
        share = d.mean / (d.mean + d.concentration)
        # The information on the concentration has no closed form. This is its normal limit.
        return [
            (jnp.log(d.mean), d.concentration * share),
            (jnp.log(d.concentration), share**2 / 2),
        ]
    if isinstance(
        d, dist.BernoulliProbs | dist.BernoulliLogits | dist.BinomialProbs | dist.BinomialLogits
    ):
        return [(d.logits, getattr(d, "total_count", 1) * d.probs * (1 - d.probs))]
    raise NotImplementedError


class _Substitute(Messenger):
    """Gives each latent site the image of its share of `z`. With no `z`, its median."""

    def __init__(self, z: Array | None) -> None:
        super().__init__()
        self.z, self.used = z, 0

    def process_message(self, msg: Any) -> None:
        name, kind = msg.get("name"), msg["type"]
        if kind in ("param", "mutable") or (
            kind == "plate" and msg["args"][1] not in (None, msg["args"][0])
        ):
            raise ValueError(
                f"MGVI cannot handle the site {name!r}: it takes no params and no subsampling. "
                "Give the site a prior, and use all the data."
            )
        if kind != "sample" or msg["value"] is not None:
            return
        shape = msg["fn"].shape(msg["kwargs"].get("sample_shape", ()))
        start, self.used = self.used, self.used + math.prod(shape)
        z = jnp.zeros(shape) if self.z is None else self.z[start : self.used].reshape(shape)
        try:
            msg["value"] = from_normal(msg["fn"], z)
        except (NotImplementedError, ValueError) as error:
            raise ValueError(
                f"MGVI cannot map the {type(_bare(msg['fn'])).__name__} prior of the site {name!r} "
                "to a standard normal. Use a continuous prior that has a differentiable cdf."
            ) from error


class StandardModel:
    """A model, with its arguments bound, as functions of a flat standard-normal `z`."""

    def __init__(self, model: Callable[[], Any]) -> None:
        self.model = model
        counter = _Substitute(None)

        def count() -> None:
            with counter:
                handlers.seed(model, 0)()

        jax.eval_shape(count)
        self.size = counter.used
        if not self.size:
            raise ValueError("The model has no latent site, so there is nothing to infer.")
        self.outputs = len(jax.eval_shape(self.predict, jnp.zeros(self.size))[0])
        jax.eval_shape(jax.grad(self.energy), jnp.zeros(self.size))  # refuse now, not mid-run

    def _trace(self, z: Array) -> dict[str, Any]:
        with _Substitute(z), numpyro.validation_enabled(False):
            return handlers.trace(handlers.seed(self.model, 0)).get_trace()

    def _observed(self, z: Array) -> list[dict[str, Any]]:
        return [s for s in self._trace(z).values() if s["type"] == "sample" and s["is_observed"]]

    def sites(self, z: Array) -> dict[str, Array]:
        """The values of the latent and deterministic sites."""
        return {
            name: site["value"]
            for name, site in self._trace(z).items()
            if site["type"] in ("sample", "deterministic") and not site.get("is_observed")
        }

    def energy(self, z: Array) -> Array:
        """The negative log posterior."""
        terms = (_weight(s) * s["fn"].log_prob(s["value"]) for s in self._observed(z))
        return z @ z / 2 - sum(term.sum() for term in terms)

    def predict(self, z: Array) -> tuple[Array, Array]:
        """The parameters of every observation, and the Fisher information on each."""
        values, weights = [jnp.zeros(0)], [jnp.zeros(0)]
        for site in self._observed(z):
            d, weight = site["fn"], _weight(site)
            shape = jnp.broadcast_shapes(d.shape(), jnp.shape(site["value"]))
            while isinstance(d, _WRAPPERS):
                mask = (
                    jnp.asarray(d._mask) if isinstance(d, dist.MaskedDistribution) else jnp.ones(())
                )
                weight, d = weight * mask.reshape(mask.shape + (1,) * d.event_dim), d.base_dist
            try:
                pairs = _parameters(d, site["value"])
            except NotImplementedError:
                raise ValueError(
                    f"MGVI cannot handle the {type(d).__name__} observation at the site "
                    f"{site['name']!r}. It takes Poisson, negative binomial, normal, Bernoulli "
                    "and binomial observations."
                ) from None
            for value, information in pairs:
                values.append(jnp.broadcast_to(value, shape).ravel())
                weights.append(jnp.broadcast_to(weight * information, shape).ravel())
        return jnp.concatenate(values), jnp.concatenate(weights)


def _weight(site: dict[str, Any]) -> Array:
    return 1.0 if site["scale"] is None else site["scale"]
