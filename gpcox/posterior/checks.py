"""Does the model suit the data?"""

from __future__ import annotations

import dataclasses
import textwrap

import jax
import numpy as np
from scipy.special import kolmogorov

from gpcox.backend import cores
from gpcox.backend.arrays import in_float64
from gpcox.data import censored
from gpcox.observation.likelihoods import Likelihood, Poisson
from gpcox.observation.noise import NAMED
from gpcox.posterior.fit import Fit
from gpcox.posterior.pairs import Pairs, pairs
from gpcox.posterior.tables import plural_unit
from gpcox.triggering import added

_MORE_ZEROS = 1.05  # times the expected empty bins; fewer would change no answer
_MISFIT = 0.02  # the distance between rescaled gaps and their law, under which it does not matter
ALARM = 0.005  # the tail probability under which a check fails


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Checks:
    """Posterior predictive checks. Each pair holds, per draw, the data's value and a replica's."""

    dispersion: tuple[np.ndarray, np.ndarray]  # the mean squared Pearson residual
    zeros: tuple[np.ndarray, np.ndarray]  # the number of empty bins
    residuals: np.ndarray  # observed less expected counts, NaN where not observed
    variances: np.ndarray  # of those
    rescaled: np.ndarray | None  # sorted gaps between events, uniform if the model is right
    pairs: Pairs | None  # Ripley's K of events, and of simulations
    p_values: dict[str, float]  # of a replica as extreme as the data
    problems: tuple[str, ...]

    @property
    def ok(self) -> bool:
        return not self.problems

    def __repr__(self) -> str:
        lines = self.problems or ["The counts scatter as the model expects."]
        return "\n".join(textwrap.fill(line, 96) for line in lines)


def check(fit: Fit) -> Checks:
    """The checks of the first data set, with the problems of all."""
    names = [source.name for source in fit.sources if source.data.informative.any()]
    if not names:
        raise ValueError("No bin was observed, so there is nothing to check.")
    first, *others = (_check(fit.of(name)) for name in names)
    problems = [f"{n}: {text}" for n, own in zip(names, [first, *others]) for text in own.problems]
    return dataclasses.replace(first, problems=tuple(problems)) if others else first


@in_float64
def _check(fit: Fit) -> Checks:
    data, seen, noise = fit.data, fit.data.informative, typical_noise(fit)
    counts, expected, ranges = data.counts[seen], fit.expected(seen), data.ranges
    if ranges is not None:  # numbered among the bins that were seen
        ranges = ranges[seen.ravel()[ranges[:, 0]]]
        ranges[:, 0] = np.cumsum(seen)[ranges[:, 0]] - 1
    mean = fit.average(fit.expected())
    # A mode has one draw, and a huge grid needs few.
    picks = np.linspace(0, fit.draws - 1, int(np.clip(2e7 / len(counts), 20, 1000))).astype(int)

    def replicate(part: int) -> np.ndarray:
        likelihood, rng = fit.likelihood(2, parts[part]), np.random.default_rng([fit.seed, 4, part])
        means = expected(parts[part]) + 1e-300
        replicas, (centre, variance) = likelihood.sample(rng, means), likelihood.moments(means)
        own = censored.filled(counts, ranges, lambda: likelihood.sample(rng, means))
        pair = np.array(np.broadcast_arrays(own, replicas))
        return np.r_[((pair - centre) ** 2 / (variance + 1e-300)).mean(-1), (pair == 0).sum(-1)]

    size = fit.chunks(seen.size)[0].stop
    parts = np.split(picks, range(size, len(picks), size))
    with cores.quiet():
        found = np.hstack(cores.each(replicate, range(len(parts))))
    dispersion, zeros = (found[0], found[1]), (found[2].astype(int), found[3].astype(int))
    p_values = {
        "overdispersion": float((dispersion[1] >= dispersion[0]).mean()),
        "underdispersion": float((dispersion[1] <= dispersion[0]).mean()),
        "zeros": float((zeros[1] >= zeros[0]).mean()),
    }
    rescaled, distance = _rescaled_gaps(fit), 0.0
    if rescaled is not None:
        distance = abs(rescaled - (np.arange(len(rescaled)) + 0.5) / len(rescaled)).max()
        p_values["rescaling"] = float(kolmogorov(distance * np.sqrt(len(rescaled))))
    failed = {name for name, p in p_values.items() if p < ALARM}
    # Events trigger within their own bin too, so only their gaps can be checked.
    excited = fit.cascade is not None and fit.events is not None
    failed, poisson = failed & {"rescaling"} if excited else failed, type(noise) is Poisson
    remedy = "Use likelihood='negative-binomial'." if poisson else "Add covariates or a season."
    kind = {value: key for key, value in NAMED.items()}.get(type(noise), type(noise).__name__)
    lead, problems = f"The {'Poisson' if poisson else kind.replace('-', ' ')} assumption fails:", []
    if "overdispersion" in failed:
        ratio = dispersion[0].mean() / dispersion[1].mean()
        problems.append(f"{lead} counts vary {ratio:.1f} times as much as it allows. {remedy}")
    elif poisson and not excited and _chases_noise(fit, mean[seen]):
        problems.append(f"{lead} the fitted rate jumps from bin to bin to absorb noise. {remedy}")
    if "underdispersion" in failed:
        problems.append(f"{lead} counts are more regular than chance, so the bands are too wide.")
    if "zeros" in failed and zeros[0].mean() > _MORE_ZEROS * zeros[1].mean():
        problems.append(
            f"{lead} {zeros[0][0]} bins are empty, where it expects {zeros[1].mean():.0f}. "
            f"Mark bins that were not observed as NaN. {remedy}"
        )
    near = None if excited else pairs(fit)
    if near is not None and (clumping := near.clumping):
        unit = data.frame.axes[0].unit
        problems.append(
            f"Events clump more finely than the fitted rate: within {clumping[0]:.2g} "
            f"{plural_unit(unit) or 'units'} of each other there are {clumping[1]:.1f} times as "
            "many pairs as it explains. Trust only totals over longer stretches, or count each "
            "clump once."
            + " If events trigger events, pass triggering=gpcox.Triggering()."
            * (data.frame.time is not None)
        )
    elif "rescaling" in failed and distance > _MISFIT and excited:
        problems.append("The gaps between events do not suit this decay. Try another, or marks=.")
    elif "rescaling" in failed and distance > _MISFIT:
        problems.append(
            "Events are not independent given the rate: they bunch or keep apart at short "
            f"lags. Count them in wider bins. {remedy}"
        )
    mean, variance = noise.moments(mean)
    residuals = np.where(seen, fit.data.counts - mean, np.nan)
    return Checks(dispersion, zeros, residuals, variance, rescaled, near, p_values, tuple(problems))


def typical_noise(fit: Fit) -> Likelihood:
    return jax.tree.map(np.median, fit.likelihood(1))


def _chases_noise(fit: Fit, means: np.ndarray) -> bool:
    """A GP with a short enough length scale passes any dispersion check, by fitting the noise."""
    if not fit.covariance or fit.data.regions is not None or fit.data.frame.time is None:
        return False
    axis = fit.data.frame.time
    if min(len(fit.data.cuts[axis]), len(means)) < 20:
        return False
    width = np.median(np.diff(fit.data.cuts[axis]))
    curve = np.median(fit.covariance["posterior"][axis], axis=0)
    one, four = (
        curve[0] - np.interp(n * width, fit.covariance["lags"][axis], curve) for n in (1, 4)
    )
    return bool(one > 0.4 * four and one * np.median(means) > 0.3)


def _rescaled_gaps(fit: Fit) -> np.ndarray | None:
    """Measured in expected events, a Poisson process has standard exponential gaps."""
    if fit.events is None or not (fit.cascade or (len(fit.grid.shape) == 1 and fit.pointwise)):
        return None
    events = fit.events.spread() if fit.cascade is None else fit.cascade.data
    rates, cells = fit.cell_rates()
    clock, gaps = events.window.elapsed(-1, fit.grid.edges[-1]), []
    expected = (fit.average(rates) * cells.mass).reshape(cells.rows, -1, len(clock) - 1).sum(axis=1)
    for group, own in enumerate(expected * events.trials):
        times = np.sort(events.x[events.member == group, -1])
        passed = np.interp(events.window.elapsed(-1, times), clock, np.r_[0, own.cumsum()])
        passed += 0 if fit.cascade is None else added.elapsed(fit.cascade, group, times)
        gaps.append(np.diff(passed, prepend=0))
    pooled = np.concatenate(gaps)
    return np.sort(-np.expm1(-pooled[:: 1 + len(pooled) // 100_000])) if len(pooled) else None
