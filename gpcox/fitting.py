"""One fit from start to finish: approximate, audit the grid, draw, and package the result."""

from __future__ import annotations

import copy
import numbers
import sys
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

from gpcox import cores, starts
from gpcox.component import joint_draws
from gpcox.field.effects import reported
from gpcox.field.layout import Layout, Specification
from gpcox.field.terms import along
from gpcox.inference import evidence, methods, nested
from gpcox.inference.gaussian import CG_LIMIT, Gaussian
from gpcox.inference.problem import Draws, Report
from gpcox.kernels.algebra import FLAT, Sum
from gpcox.posterior.diagnostics import Diagnostics, UntrustedFitWarning
from gpcox.posterior.fit import LARGE
from gpcox.results import Posterior

METHODS = ("mgvi", "joint-mgvi", "map", "nuts")
MAX_DRAWS, MAX_VALUES = 100_000, 500_000_000  # the second is draws times cells


def _thin(t: np.ndarray) -> np.ndarray:
    return t[:: 1 + len(t) // 201]


def _likely(fit: Gaussian, widen: float = 1.0) -> np.ndarray:
    return fit.t + widen * starts.scores(len(fit.t)) @ np.linalg.cholesky(fit.covariance).T


class Run:
    """The state of one fit, which may move to a better layout as it goes."""

    def __init__(
        self, spec: Specification, layout: Layout, t: np.ndarray, draws: int | None, seed: int
    ) -> None:
        for name, value, least in (("draws", 1 if draws is None else draws, 1), ("seed", seed, 0)):
            if not isinstance(value, numbers.Integral) or value < least:
                raise ValueError(f"{name}={value!r} must be a whole number from {least} up.")
        self.spec, self.layout, self.t, self.asked, self.seed = spec, layout, t, draws, int(seed)
        self.rng = np.random.default_rng(seed)
        self.history: list[dict[str, Any]] = []
        self.enlarged = self.trimmed = 0
        self.searched = False  # for a second optimum
        self.rival: np.ndarray | None = None  # the `t` of one that is nearly as probable
        if not self._fits(layout):
            raise ValueError(
                f"{self.draws:,} draws of {_cells(layout):,} cells are over the limit of "
                f"{MAX_DRAWS:,} draws and {MAX_VALUES:,} values. Ask for fewer draws or wider bins."
            )

    @property
    def draws(self) -> int:
        return self.asked or int(np.clip(round(6e7 / _cells(self.layout), -2), 100, 1000))

    def _fits(self, layout: Layout) -> bool:
        return (self.asked or 0) <= min(MAX_DRAWS, MAX_VALUES / _cells(layout))

    def _revise(self, t: np.ndarray) -> bool:
        """Move to a better layout if the parameters `t` call for one."""
        layout = self.spec.revise(self.layout, self.spec.parameters.values(t))
        if layout is self.layout or self.enlarged >= 6 or not self._fits(layout):
            return False
        self.layout, self.enlarged = layout, self.enlarged + 1
        return True

    def _trim(self, fit: Gaussian) -> bool:
        """Move to a much lighter layout, if the fit so far allows one."""
        if self.trimmed >= 3:
            return False
        # Along one axis, it is cheap to allow for longer tails than the Gaussian's.
        t = _likely(fit, 1.5 if len(self.layout.grain) == 1 else 1.0)
        layout = self.spec.trim(self.layout, self.spec.parameters.values(t))
        changed, self.layout = layout is not self.layout, layout
        self.trimmed += changed
        return changed

    def approximate(self, limit: int, report: Report) -> Gaussian:
        """The Gaussian at the better optimum, if a slow and a fast rate both explain the data."""
        fit, searched, self.searched = self._climb(limit, report), self.searched, True
        t = None if searched or not fit.converged else starts.shorter(self.spec, self.layout, fit)
        if t is None:
            return fit
        precision = np.linalg.inv(fit.covariance)

        def returned(t: np.ndarray) -> bool:
            return bool((t - fit.t) @ precision @ (t - fit.t) < 4 + len(t))

        if returned(t):
            return fit
        other = copy.copy(self)
        other.t, other.history = t, []
        other._revise(t[None])
        second = other._climb(limit, report, returned, 0.3)  # long steps would jump its basin
        if returned(second.t) or not second.converged:
            return fit
        lead = other._log_mass(second) - self._log_mass(fit)
        if lead > 0:
            vars(self).update(vars(other))
            fit, second = second, fit
        self.rival = second.t if abs(lead) < 3 else None
        return fit

    def _missed(self, t: np.ndarray) -> bool:
        """Whether the draws `t` stay away from a rival optimum."""
        if self.rival is None:
            return False
        own, rival = (np.linalg.norm(t - centre, axis=1) for centre in (self.t, self.rival))
        return bool((rival < own).mean() < 0.02)

    def _log_mass(self, fit: Gaussian) -> float:
        return evidence.log_mass(fit, self.rng) + self.layout.model.saturated()

    def _climb(
        self,
        limit: int,
        report: Report,
        futile: Callable[[np.ndarray], bool] = lambda t: False,
        radius: float = 1.0,
    ) -> Gaussian:
        def astray(fit: Gaussian) -> bool:
            """Whether to stop: a large fit that has come far had better move to another layout."""
            if futile(fit.t):
                return True
            if fit.problem.size < 20_000 or abs(fit.t - self.t).max(initial=0) < 0.9:
                return False
            self.t = fit.t
            return self._trim(fit)

        while True:
            layout = self.layout
            fit = nested.approximate(layout.model, self.t, self.rng, limit, report, astray, radius)
            self.t, self.history = fit.t, self.history + fit.history
            if self.layout is not layout:
                continue
            if futile(fit.t) or (not fit.converged and limit < 20):
                return fit
            if not self._revise(_likely(fit)) and (fit.suffices() or not self._trim(fit)):
                return fit

    def __call__(self, method: str, limit: int, progress: bool | None) -> Posterior:
        if method not in METHODS:
            raise ValueError(f"method={method!r} is unknown. Choose from {', '.join(METHODS)}.")
        if not isinstance(limit, numbers.Integral) or limit < 1:
            raise ValueError(f"max_iterations={limit!r} must be a whole number from 1 up.")
        shown = sys.stderr.isatty() or "ipykernel" in sys.modules if progress is None else progress
        with tqdm(desc=method, unit=" steps", disable=not shown, leave=False) as bar:

            def report(text: str) -> None:
                bar.set_postfix_str(text, refresh=False)
                bar.update()

            with cores.quiet():
                draws, converged = self._draw(method, limit, report)
        posterior = self._package(method, draws, converged)
        if not posterior.diagnostics.ok:
            warnings.warn(str(posterior.diagnostics), UntrustedFitWarning, stacklevel=4)
        return posterior

    def _draw(self, method: str, limit: int, report: Report) -> tuple[Draws, bool]:
        while True:
            if method == "joint-mgvi":
                draws, self.history = joint_draws(
                    self.spec, self.layout, self.draws, self.seed, limit, report
                )
                converged = bool(draws.facts.pop("converged"))
            else:
                if method == "map" and not all(e.normal for e in self.layout.model.field.effects):
                    raise ValueError(
                        "method='map' needs normal priors on the intercept and the coefficients. "
                        "Use those, or another method."
                    )
                fit = self.approximate(limit, report)
                draw = {"mgvi": methods.mgvi, "nuts": methods.nuts, "map": methods.mode}[method]
                large = self.draws * self.layout.model.size > LARGE
                kind = np.float32 if large or fit.blunt else float
                draws = draw(fit, self.draws, self.rng, report, kind)
                # Exact chains need no converged start, so long as they were given a fair one.
                converged = fit.converged or ("r_hat" in draws.facts and limit >= 50)
                draws.facts["cg_iterations"] = sum(fit.solves)
                draws.facts["unsolved"] = sum(n >= CG_LIMIT for n in fit.solves[-self.draws // 2 :])
            # Real draws can reach further than the Gaussian did.
            t = _thin(draws.t)
            if not converged or self._sound(t) or not self._revise(t):
                return draws, converged

    def _sound(self, t: np.ndarray) -> bool:
        pairs = zip(self.layout.terms, self.layout.model.field.bases)
        blur = [self.layout.site.blur(*pair, self.spec.parameters.values(t)) for pair in pairs]
        return max(blur, default=0) < 3 and self._audit(t)["wrap_error"] < 0.01

    def _audit(self, t: np.ndarray) -> dict[str, float]:
        layout, values = self.layout, self.spec.parameters.values(_thin(t))
        pairs = zip(layout.terms, layout.model.field.bases)
        errors = [np.median(layout.site.wrap_error(*pair, values)) for pair in pairs]
        resolution = min(*self.spec.resolution(layout.site.grid, values), 1e9)
        return {"wrap_error": float(max(errors, default=0)), "resolution": resolution}

    def prior(self) -> Posterior:
        t = self.spec.parameters.draw(self.rng, self.draws)
        latents = self.rng.standard_normal((self.draws, self.layout.model.size))
        for i, effect in enumerate(self.layout.model.field.effects):
            if not effect.normal:
                latents[:, i] = (effect.prior.quantile(latents[:, i]) - effect.loc) / effect.sd
        return self._package("prior", Draws(t, latents, ()), True)

    def _package(self, method: str, draws: Draws, converged: bool) -> Posterior:
        spec, model = self.spec, self.layout.model
        effects, count = model.field.effects, len(draws.t)
        if not (np.isfinite(draws.t).all() and np.isfinite(draws.latents.sum())):
            raise FloatingPointError(
                f"The {method} fit overflowed. Check that the priors suit the data's units."
            )
        offsets = [e.sd * draws.latents[:, i].astype(float) for i, e in enumerate(effects)]
        if method in ("mgvi", "nuts"):
            offsets = [effect.constrain(offset)[0] for effect, offset in zip(effects, offsets)]
        slopes = [effect.loc + offset for effect, offset in zip(effects, offsets)]
        spectra = draws.spectra or jax.tree.map(
            lambda *s: np.stack(s), *map(model.spectra, draws.t)
        )
        parameters = spec.parameters.table(spec.parameters.values(draws.t), (count,))
        rng = np.random.default_rng([self.seed, 1])
        prior_t = spec.parameters.draw(rng, 1000)
        prior = spec.parameters.table(spec.parameters.values(prior_t), (1000,))
        prior |= reported(
            effects,
            [
                e.prior.quantile(rng.standard_normal(1000)) if e.sd else np.full(1000, e.loc)
                for e in effects
            ],
        )
        free = [*spec.parameters.free(), *(e.name for e in effects if e.sd)]
        # In standardised coordinates every prior has an sd of about 1.
        narrowing = {
            name: float(draws.t[:, slots].std(axis=0).max())
            for name in spec.parameters.free()
            if (slots := spec.parameters.slots(name))
        } | {e.name: float(offset.std() / e.sd) for e, offset in zip(effects, offsets) if e.sd}
        return Posterior(
            data=spec.data,
            events=spec.events,
            pointwise=spec.pointwise,
            grid=self.layout.site.grid,
            field=model.field.replace(effects=tuple(e.replace(prior=None) for e in effects)),
            terms=tuple(term.name for term in self.layout.terms),
            slopes=np.column_stack(slopes),
            latents=draws.latents,
            spectra=tuple(spectra),
            parameters=parameters | reported(effects, slopes),
            free=tuple(free),
            prior_parameters=prior,
            covariance=self._covariance(prior_t[:200], _thin(draws.t)),
            method=method,
            seed=self.seed,
            chains=draws.chains,
            sample_stats=draws.stats,
            history=self._history(),
            diagnostics=Diagnostics.judge(
                method=method,
                converged=converged,
                iterations=len(self.history),
                draws=count,
                events=float(np.nansum(spec.data.counts)),
                enlargements=self.enlarged,
                wanted_resolution=spec.wanted_resolution if spec.pointwise else 0.0,
                prior_only=[name for name, ratio in narrowing.items() if ratio > 0.8],
                divergences=int(np.sum(draws.stats.get("diverging", 0))),
                crowded=spec.crowded(self.layout.site.grid),
                missed_optimum=self._missed(draws.t),
                **self._audit(draws.t),
                **draws.facts,
            ),
        )

    def _history(self) -> dict[str, np.ndarray]:
        if not self.history:
            return {}
        history = {key: np.array([step[key] for step in self.history]) for key in self.history[0]}
        table = self.spec.parameters
        values = table.table(table.values(history.pop("t")), (len(self.history),))
        return history | {name: values[name] for name in table.free()}

    def _covariance(self, prior_t: np.ndarray, t: np.ndarray) -> dict[str, np.ndarray]:
        """The stationary terms against lag on each axis, kept since a kernel cannot be saved."""
        bounds, values = self.spec.data.window.bounds, self.spec.parameters.values
        kernels = [term.kernel for term in self.spec.terms if term.trend is None]
        if all(k.far(axis) == FLAT for k in kernels for axis in range(len(bounds))):
            return {}
        lags = np.diff(bounds) * np.linspace(0, 1, 201) ** 2
        curves = {
            name: np.stack(
                [
                    along(Sum(tuple(kernels)), values(sample), axis, len(bounds), lags[axis])
                    * np.ones((len(sample), 1))
                    for axis in range(len(bounds))
                ]
            ).astype(np.float32)
            for name, sample in (("prior", prior_t), ("posterior", t))
        }
        return {"lags": lags, **curves}


def _cells(layout: Layout) -> int:
    return max(layout.model.size, layout.model.bins)
