"""The model as NumPyro sees it. The sites feed the same graph that the engine solves."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

from gpcox.backend import devices
from gpcox.backend.arrays import Array
from gpcox.inference.gaussian import Gaussian
from gpcox.inference.joint import JointMGVI
from gpcox.inference.problem import Draws, Report
from gpcox.inference.whitening import Whitening
from gpcox.model.layout import Layout
from gpcox.observation.source import Source
from gpcox.priors.parameters import bind
from gpcox.terms import slope
from gpcox.terms.bases import Scalars


def latent_site(index: int) -> str:
    return f"latent_{index + 1}" if index else "latent"


def white(name: str, size: int) -> Array:
    return numpyro.sample(name, dist.Normal().expand([size]).to_event(1))


def _record(source: Source, mean: Array, offset: Array) -> None:
    if source.cascade is None:
        numpyro.deterministic(source.prefix + "expected", mean)
    else:
        numpyro.deterministic("expected_background", mean * jnp.exp(offset))


def _is_moved(layout: Layout) -> bool:
    """Whether the intercept that is sampled differs from the one that is reported."""
    return slope.is_centred(layout.blocks) or getattr(layout.spec.sources[0].cascade, "tied", False)


def _sites(layout: Layout) -> list[list[str]]:
    """For each block, the names of its sites."""
    centred, sites, count = _is_moved(layout), [], 0
    for basis in layout.model.bases:
        if isinstance(basis, Scalars):
            sites.append([n + "_centred" * (centred and n == "intercept") for n in basis.names])
        else:
            sites, count = [*sites, [latent_site(count)]], count + 1
    return sites


def _scalars(layout: Layout, parts: Any, offset: Array) -> dict[str, Array]:
    parts = slope.moved(layout.blocks, parts, offset)
    pairs = [pair for pair in zip(layout.model.bases, parts) if isinstance(pair[0], Scalars)]
    values = {name: x[i] for basis, x in pairs for i, name in enumerate(basis.names)}  # type: ignore[attr-defined]
    return slope.reported(layout.blocks, values)


def sample_counts(layout: Layout, observe: bool) -> None:
    """The Cox process as NumPyro sites."""
    model, values, parts = layout.model, layout.spec.parameters.sample(), []
    for basis, kernel, sites in zip(model.bases, model.kernels, _sites(layout)):
        if isinstance(basis, Scalars):
            own = [
                numpyro.sample(site, prior.distribution) if prior.spread else prior.centre
                for site, prior in zip(sites, basis.priors)
            ]
            parts.append(jnp.array(own, float))
        else:
            spectrum = basis.spectrum(bind(kernel, values))
            parts.append(basis.coefficients(white(sites[0], basis.size), spectrum))
    offset = layout.spec.offset(values)
    if _is_moved(layout):
        numpyro.deterministic("intercept", _scalars(layout, parts, offset)["intercept"])
    measured = iter(model.measured(model.predict(parts)[0]))
    for source, support in zip(layout.spec.sources, layout.supports):
        bins: Any = support.bins
        for number in range(len(source.measurements(bins))):
            measurement, eta = next(measured)
            mean, name = (
                jnp.exp(eta),
                source.prefix + (f"measured_{number}" if number else "counts"),
            )
            flat = number or measurement.likelihood.joint
            shape = eta.shape if flat else bins.shape
            if not number:
                mean *= bins.effort.ravel() > 0
                _record(source, mean.reshape(bins.shape), offset)
                if source.cascade is not None and not observe:
                    continue  # new counts would depend on each other
            seen = measurement.observed.reshape(shape) > 0
            mean = (
                jnp.where(seen | (not observe), mean.reshape(shape), 1) + jnp.finfo(eta.dtype).tiny
            )
            counts = bind(measurement.likelihood, values).distribution(mean)
            with numpyro.plate_stack("bin" if name == "counts" else f"{name}_bin", shape):
                known = measurement.counts.reshape(shape) if observe else None
                numpyro.sample(name, counts if seen.all() else counts.mask(seen), obs=known)


def whitened(layout: Layout, fit: Gaussian) -> Callable[[], None]:
    if fit.held is not None:
        fit = fit._replace(centre=fit.centre._replace(mean=fit.held.filled(fit.centre.mean)))
    problem, whitening, free = layout.model, Whitening.of(fit), len(fit.centre.t)
    table, watched = layout.spec.parameters, layout.bins.effort.ravel() > 0
    scalars = [basis for basis in problem.bases if isinstance(basis, Scalars)]
    names = [name for b in scalars for name, prior in zip(b.names, b.priors) if prior.spread]

    def model() -> None:
        q = jnp.asarray(white("whitened", free + problem.traits.size))
        excess, point, eta = whitening.evaluate(problem, q[:free], q[free:])
        numpyro.factor("posterior", -excess)
        parts = [b.natural(x)[0] for b, x in zip(problem.bases, problem.split(point.latents))]
        offset = layout.spec.offset(own := problem.values(point.t))
        values = table.table(own) | _scalars(layout, parts, offset)
        for name in [*table.free(), *names]:
            numpyro.deterministic(name, values[name])
        _record(layout.spec.sources[0], jnp.exp(eta[: len(watched)]) * watched, offset)

    return model


def joint_draws(layout: Layout, count: int, seed: int, limit: int, report: Report) -> Any:
    """Run `JointMGVI` on the NumPyro model. Return its draws and history in the engine's terms."""
    devices.require_jax()
    table, history = layout.spec.parameters, list[dict[str, Any]]()

    def coordinates(names: Any, priors: Any, sites: dict[str, Any], size: int) -> np.ndarray:
        columns = [
            prior.coordinate(np.ravel(sites[name])) if prior.spread else np.zeros(size)
            for name, prior in zip(names, priors)
        ]
        return np.reshape(columns, (len(columns), size)).T

    def record(state: Any) -> None:
        t = coordinates(table.sites, table.priors, mgvi.centre(state), 1)[0]
        history.append({"t": t, "field_change": float(state.change)})
        report(f"iteration {len(history)}, change {float(state.change):.2g}")

    mgvi = JointMGVI(functools.partial(sample_counts, layout, True))
    result = mgvi.run(jax.random.key(seed), limit, progress_bar=False, callback=record)
    sites = mgvi.get_samples(jax.random.key(seed + 1), result.state, count)
    latents = [
        coordinates(names, b.priors, sites, count) if isinstance(b, Scalars) else sites[names[0]]
        for b, names in zip(layout.model.bases, _sites(layout))
    ]
    t, facts = (
        coordinates(table.sites, table.priors, sites, count),
        {"converged": float(result.converged)},
    )
    return Draws(t, np.hstack(latents), (), facts=facts), tuple(history)
