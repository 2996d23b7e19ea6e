"""The thin NumPyro layer: the spectral GP as a component, and the Cox process as a model."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

from gpcox.arrays import Array, in_float64
from gpcox.field import terms
from gpcox.field.bases import Basis
from gpcox.field.effects import Effect, reported
from gpcox.field.grid import Grid, check_size
from gpcox.field.layout import Layout, Specification
from gpcox.inference.gaussian import Gaussian
from gpcox.inference.joint import MGVI
from gpcox.inference.problem import Draws, Report
from gpcox.inference.whitening import Whitening
from gpcox.kernels import Kernel
from gpcox.kernels.parameters import Domain, Parameters, bind


class SpectralGP:
    """A Gaussian process on evenly spaced `points` (an array, or a tuple of one per axis).

    Build it once, outside the model. In the model, `gp("f")` samples the kernel's free
    parameters (`f_scale`, ...) and the latents, and returns the field, recorded as `f`.
    `padding` is by default enough for nine in ten of the prior's length scales.
    """

    @in_float64
    def __init__(self, kernel: Kernel, points: Any, padding: float | None = None) -> None:
        edges = []
        for axis in points if isinstance(points, tuple) else (points,):
            x = np.asarray(axis, float)
            steps = np.diff(x.ravel())
            if x.ndim != 1 or len(x) < 2 or not np.ptp(steps) < 1e-2 * steps.mean():
                raise ValueError("The points of a SpectralGP must rise in even steps on each axis.")
            edges.append(np.linspace(x[0], x[-1] + steps.mean(), len(x) + 1) - steps.mean() / 2)
        bounds = [(float(e[0]), float(e[-1])) for e in edges]
        self._parameters, grid = Parameters(), Grid(tuple(edges))
        kernel = self._parameters.resolve(kernel, Domain(bounds, [0] * len(edges), anchored=True))
        likely = self._parameters.values(self._parameters.draw(np.random.default_rng(0), 200))
        self._terms, self.shape = terms.split(kernel, bounds), grid.shape
        # The likelihood is unknown, so allow for one that sees a thirtieth of the sd at each point.
        variance = sum(term.variance(likely, len(edges)) for term in self._terms if not term.trend)
        margins = None if padding is None else [padding] * len(edges)
        site = terms.Site(grid, padding=margins, density=1000 / (np.median(variance) or 1.0))
        self._bases = [site.basis(term, likely) for term in self._terms]
        check_size(sum(basis.size for basis in self._bases), "The padded grid")

    def __call__(self, name: str) -> Array:
        values = self._parameters.sample(f"{name}_")
        kernels = [term.kernel for term in self._terms]
        parts = _coefficients(f"{name}_", self._bases, bind(kernels, values))
        field = sum(basis.cells(part)[0] for basis, part in zip(self._bases, parts))
        return numpyro.deterministic(name, jnp.broadcast_to(field, self.shape))


def _latent_site(index: int) -> str:
    return f"latent_{index + 1}" if index else "latent"


def _effect_site(effect: Effect, effects: Sequence[Effect]) -> str:
    centred = effect.name == "intercept" and any(e.centre for e in effects)
    return "intercept_centred" if centred else effect.name


def _coefficients(prefix: str, bases: Sequence[Basis], kernels: Sequence[Kernel]) -> list[Array]:
    parts = []
    for index, (basis, kernel) in enumerate(zip(bases, kernels)):
        white = dist.Normal().expand([basis.size]).to_event(1)
        latents = numpyro.sample(prefix + _latent_site(index), white)
        parts.append(basis.coefficients(latents, basis.spectrum(kernel)))
    return parts


def sample_counts(spec: Specification, layout: Layout, observe: bool) -> None:
    """The Cox process as NumPyro sites."""
    model, shape = layout.model, layout.fitted.shape
    effects, values = model.field.effects, spec.parameters.sample()
    slopes = [
        numpyro.sample(_effect_site(e, effects), e.prior.distribution) if e.sd else e.loc
        for e in effects
    ]
    if any(effect.centre for effect in effects):
        numpyro.deterministic("intercept", reported(effects, slopes)["intercept"])
    parts = _coefficients("", model.field.bases, bind(model.kernels, values))
    eta = model.field.log_rate(slopes, parts, model.binning)[0].ravel() + model.log_effort
    expected = jnp.exp(eta).reshape(shape)
    expected = numpyro.deterministic("expected", expected * (layout.fitted.effort > 0))
    seen = model.observed.reshape(shape) > 0
    mean = jnp.where(seen | (not observe), expected, 1) + jnp.finfo(expected.dtype).tiny
    counts = bind(model.likelihood, values).distribution(mean)
    with numpyro.plate_stack("bin", shape):
        numpyro.sample(
            "counts",
            counts if seen.all() else counts.mask(seen),
            obs=model.counts.reshape(shape) if observe else None,
        )


def whitened_model(spec: Specification, layout: Layout, fit: Gaussian) -> Callable[[], None]:
    problem: Any = fit.problem
    whitening, free = Whitening.of(fit), len(fit.t)

    def model() -> None:
        white = dist.Normal().expand([free + problem.size]).to_event(1)
        q = jnp.asarray(numpyro.sample("whitened", white))
        excess, point, eta = whitening.evaluate(problem, q[:free], q[free:])
        numpyro.factor("posterior", -excess)
        effects = problem.field.effects
        slopes = [
            e.loc + e.constrain(e.sd * xi)[0]
            for e, xi in zip(effects, point.latents[: len(effects)])
        ]
        table = spec.parameters.table(spec.parameters.values(point.t)) | reported(effects, slopes)
        for name in [*spec.parameters.free(), *(e.name for e in effects if e.sd)]:
            numpyro.deterministic(name, table[name])
        numpyro.deterministic("expected", jnp.exp(eta) * (layout.fitted.effort.ravel() > 0))

    return model


def joint_draws(
    spec: Specification, layout: Layout, count: int, seed: int, limit: int, report: Report
) -> tuple[Draws, list[dict[str, Any]]]:
    """Run `MGVI` on the NumPyro model. Return its draws and history in the engine's terms."""
    table, field = spec.parameters, layout.model.field

    def coordinates(sites: dict[str, Any], size: int) -> np.ndarray:
        t = [p.coordinate(np.asarray(sites[s])) for s, p in zip(table.sites, table.priors)]
        return np.reshape(t, (len(t), size)).T

    mgvi = MGVI(functools.partial(sample_counts, spec, layout, True))
    history = []

    def record(state: Any) -> None:
        t = coordinates(mgvi.centre(state), 1)[0]
        history.append({"t": t, "field_change": float(state.change)})
        report(f"iteration {len(history)}, change {float(state.change):.2g}")

    result = mgvi.run(jax.random.key(seed), limit, progress_bar=False, callback=record)
    sites = mgvi.get_samples(jax.random.key(seed + 1), result.state, count)
    latents = [
        (sites[_effect_site(e, field.effects)] - e.loc) / e.sd if e.sd else np.zeros(count)
        for e in field.effects
    ] + [sites[_latent_site(index)] for index in range(len(field.bases))]
    facts = {"converged": float(result.converged)}
    return Draws(coordinates(sites, count), np.column_stack(latents), (), facts=facts), history
