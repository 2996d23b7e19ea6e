"""One fit from start to finish: approximate, draw, judge the grid, and package the result."""

from __future__ import annotations

import dataclasses
import numbers
from typing import Any

import jax
import numpy as np

from gpcox.backend import cores
from gpcox.inference import convergence, methods, nuts, optima
from gpcox.inference.problem import Draws
from gpcox.kernels.algebra import FLAT, Sum
from gpcox.model import cells, timing, view
from gpcox.model import layout as layouts
from gpcox.model.layout import Layout
from gpcox.model.progress import reporter
from gpcox.model.search import Attempt, Search
from gpcox.model.specification import Specification
from gpcox.posterior.diagnostics import Diagnostics
from gpcox.posterior.fit import LARGE
from gpcox.posterior.posterior import Posterior
from gpcox.terms import slope
from gpcox.terms.bases import Scalars
from gpcox.terms.gp import Field
from gpcox.terms.summands import along

METHODS = {"mgvi": methods.mgvi, "joint-mgvi": None, "map": methods.mode, "nuts": nuts.sample}
MAX_DRAWS, MAX_VALUES = 100_000, 500_000_000  # the second is draws times cells
_USUAL_VALUES = 3e7  # the default draws fall from 1,000 to 100 to keep under this
# A parameter presses on a bound if it is this many sd out, with this share of the way left.
_PRESSED = (1.5, 0.35)
_PRIOR_ONLY = 0.8  # a posterior sd over this share of the prior's means that the data say little


def _thin(t: np.ndarray) -> np.ndarray:
    return t[:: 1 + len(t) // 201]


def _size(layout: Layout) -> int:
    return max(layout.model.traits.size, layout.model.traits.bins)


def _affordable(layout: Layout, draws: int | None) -> bool:
    return (draws or 0) <= min(MAX_DRAWS, MAX_VALUES / _size(layout))


def _check(layout: Layout, draws: int | None, seed: int, limit: int = 1) -> None:
    given = (("draws", 1 if draws is None else draws, 1), ("seed", seed, 0))
    for name, value, least in (*given, ("max_iterations", limit, 1)):
        if not isinstance(value, numbers.Integral) or value < least:
            raise ValueError(f"{name}={value!r} must be a whole number from {least} up.")
    if not _affordable(layout, draws):
        raise ValueError(
            f"{draws:,} draws of {_size(layout):,} cells are over the limit of "
            f"{MAX_DRAWS:,} draws and {MAX_VALUES:,} values. Ask for fewer draws or wider bins."
        )


def fit(
    attempt: Attempt, method: str, asked: int | None, seed: int, limit: int, progress: bool | None
) -> Posterior:
    if method not in METHODS:
        raise ValueError(f"method={method!r} is unknown. Choose from {', '.join(METHODS)}.")
    _check(attempt.layout, asked, seed, limit)
    if method == "joint-mgvi" and attempt.layout.spec.sources[0].cascade is not None:
        raise ValueError("Joint MGVI cannot fit triggering. Use method='mgvi' or triggering=False.")
    with reporter(method, progress) as report, cores.quiet():
        # A mode is one point, so its probes do not depend on the seed.
        rng = np.random.default_rng(0 if method == "map" else seed)
        search = Search(rng, limit, report, lambda new: _affordable(new, asked), method == "map")
        while True:
            attempt, draws = _draw(search, attempt, method, asked, seed)
            # Real draws can reach further than the Gaussian did.
            better = search.revised(attempt, _thin(draws.t), drawn=True)
            if better is attempt or not draws.facts["converged"]:
                return _package(attempt, method, seed, draws)
            attempt = better


def _draw(
    search: Search, attempt: Attempt, method: str, asked: int | None, seed: int
) -> tuple[Attempt, Draws]:
    if (draw := METHODS[method]) is not None:
        if attempt.rival is None:
            attempt = search.climb(attempt) if attempt.fit else search.best(attempt)
        if attempt.rival is not None:
            attempt = attempt._replace(fit=search.gaussian(attempt.layout, attempt.t))
    layout, gaussian = attempt.layout, attempt.fit
    count = asked or int(np.clip(round(_USUAL_VALUES / _size(layout), -2), 100, 1000))
    if draw is None:
        draws, history = view.joint_draws(layout, count, seed, search.limit, search.report)
        return attempt._replace(history=history), draws
    single = count * layout.model.traits.size > LARGE or gaussian.solver.rounded
    options = (count, search.rng, search.report, np.float32 if single else float)
    draws = draw(gaussian, *options)
    if attempt.rival is not None:
        fits = [gaussian, search.gaussian(layout, attempt.rival[0])]
        draws = optima.mixed(fits, [draws, draw(fits[1], *options)], attempt.rival[1], search.rng)
    facts = {"converged": gaussian.converged and draws.facts.get("settled", True)}
    facts["missed_time"] = timing.missed(gaussian, draws.latents)
    return attempt, dataclasses.replace(draws, facts=draws.facts | facts)


def prior(layout: Layout, count: int, seed: int) -> Posterior:
    _check(layout, count, seed)
    rng = np.random.default_rng(seed)
    t, latents = (
        rng.standard_normal((count, n))
        for n in (len(layout.model.priors), layout.model.traits.size)
    )
    return _package(Attempt(layout, t[0]), "prior", seed, Draws(t, latents, ()))


def _natural(layout: Layout, t: np.ndarray, latents: Any) -> list[np.ndarray]:
    """Each block's latents, or for named numbers those themselves."""
    parts = [
        basis.natural(part.astype(float))[0] if isinstance(basis, Scalars) else part
        for basis, part in zip(layout.model.bases, latents)
    ]
    return slope.moved(layout.blocks, parts, layout.spec.offset(layout.model.values(t)))


def _parameters(layout: Layout, t: np.ndarray, latents: Any) -> dict[str, np.ndarray]:
    """Every parameter by name, from `t` and each block's latents."""
    scalars = {
        name: column
        for basis, own in zip(layout.model.bases, _natural(layout, t, latents))
        if isinstance(basis, Scalars)
        for name, column in zip(basis.names, own.T)
    }
    table = layout.spec.parameters.table(layout.model.values(t), t.shape[:1])
    return table | slope.reported(layout.blocks, scalars)


def _package(attempt: Attempt, method: str, seed: int, draws: Draws) -> Posterior:
    layout, spec, model = attempt.layout, attempt.layout.spec, attempt.layout.model
    if not (np.isfinite(draws.t).all() and np.isfinite(draws.latents.sum())):
        raise FloatingPointError(
            f"The {method} fit overflowed. Check that the priors suit the data's units."
        )
    parts, values = model.split(draws.latents), model.values(draws.t)
    rng, count = np.random.default_rng([seed, 1]), len(draws.t)
    prior_t = rng.standard_normal((1000, len(values)))
    prior_parts = [
        rng.standard_normal((1000, b.size * isinstance(b, Scalars))) for b in model.bases
    ]
    # Every prior has an sd of 1 in the standardised coordinates.
    sds = {
        n: draws.t[:, spec.parameters.slots(n)].std(axis=0).max() for n in spec.parameters.free()
    }
    log_prior = {
        name: sum(
            model.priors[i].log_density(draws.t[:, i]) for i in set(spec.parameters.slots(name))
        )
        for name in sds
    }
    for basis, part in zip(model.bases, parts):
        if isinstance(basis, Scalars):
            free = [
                (n, p, x * 1.0) for n, p, x in zip(basis.names, basis.priors, part.T) if p.spread
            ]
            sds |= {name: x.std() for name, _, x in free}
            log_prior |= {name: own.log_density(x) for name, own, x in free}
    judgement = layout.judge(model.values(_thin(draws.t)))
    pointwise = any(source.pointwise for source in spec.sources)
    facts = draws.facts | {
        "iterations": len(attempt.history),
        "draws": count,
        "least_ess": convergence.least_effective(count),
        "events": sum(source.data.rough_counts.sum() for source in spec.sources),
        "enlargements": attempt.enlargements,
        "wrap_error": judgement.wrap_error,
        "resolution": min(*judgement.resolution, 1e9),
        "wanted_resolution": layouts.wanted_resolution(spec) * pointwise,
        "crowding": cells.crowding(spec, layout.plan.grid),
    }
    prior_only = [name for name, sd in sds.items() if sd > _PRIOR_ONLY]
    return Posterior(
        sources=tuple(source.drawn(values, count) for source in spec.sources),
        grid=layout.plan.grid,
        blocks=tuple(block.fitted() for block in layout.blocks),
        parts=tuple(_natural(layout, draws.t, parts)),
        spectra=draws.spectra or jax.tree.map(lambda *s: np.stack(s), *map(model.spectra, draws.t)),
        parameters=_parameters(layout, draws.t, parts),
        free=tuple(sds),
        prior_parameters=_parameters(layout, prior_t, prior_parts),
        covariance=_covariance(spec, prior_t[:200], _thin(draws.t)),
        found=spec.found,
        log_prior=log_prior,
        method=method,
        seed=int(seed),
        chains=draws.chains,
        sample_stats=draws.stats,
        history=_history(spec, attempt.history),
        diagnostics=Diagnostics.judge(method, prior_only, _pressed(spec, draws.t), facts),
    )


def _pressed(spec: Specification, t: np.ndarray) -> list[str]:
    """The parameters that lie close to a bound of their prior, and far out in its tail."""

    def pressed(index: int) -> bool:
        prior, middle = spec.parameters.priors[index], np.median(t[:, index])
        bound = prior.high if middle > 0 else prior.low
        value, usual = prior.value(np.array([middle, 0.0]))
        near = abs(bound - value) < _PRESSED[1] * abs(bound - usual)
        return bool(abs(middle) > _PRESSED[0] and bound != 0 and near)

    return [n for n in spec.parameters.free() if any(map(pressed, spec.parameters.slots(n)))]


def _history(spec: Specification, steps: Any) -> dict[str, np.ndarray]:
    if not steps:
        return {}
    history, table = {key: np.array([s[key] for s in steps]) for key in steps[0]}, spec.parameters
    values = table.table(table.values(history.pop("t")), (len(steps),))
    return history | {name: values[name] for name in table.free()}


def _covariance(spec: Specification, prior_t: np.ndarray, t: np.ndarray) -> dict[str, np.ndarray]:
    """The stationary terms against lag on each axis, for figures and checks."""
    bounds, values = spec.data.window.bounds, spec.parameters.values
    fields = [b for b in spec.blocks if isinstance(b, Field) and b.covariate is None]
    kernel = Sum(tuple(block.kernel for block in fields if block.summand.trend is None))
    if all(part.far(axis) == FLAT for part in kernel.parts for axis in range(len(bounds))):
        return {}
    curves = {"lags": np.diff(bounds) * np.linspace(0, 1, 201) ** 2}
    for name, sample in (("prior", prior_t), ("posterior", t)):
        rows = [
            along(kernel, values(sample), a, len(bounds), x) for a, x in enumerate(curves["lags"])
        ]
        curves[name] = np.stack([row * np.ones((len(sample), 1)) for row in rows]).astype(
            np.float32
        )
    return curves
