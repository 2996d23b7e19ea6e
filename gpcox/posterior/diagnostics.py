"""One verdict on the computation, with its reasons. Every test is one that NaN fails."""

from __future__ import annotations

import dataclasses
import math
import textwrap
from collections.abc import Iterator, Mapping, Sequence

from gpcox.data.labels import plural
from gpcox.inference import convergence, settings

_WRAP = 0.01  # the share of the variance that may wrap round, as the method promises
_CROWDING = 3.0  # of the narrowest bins that matter may fit across a cell
_MISSED_TIME = 0.2  # of a step's probability, by a rough scan, may lie where no draw went
_FEW_EVENTS, _FEW_DRAWS = 10, 20  # too few to outweigh the prior, and to measure an sd
Finding = tuple[bool, str]  # whether it counts against the fit, and its text


class UntrustedFitWarning(RuntimeWarning):
    """The verdict on a fit is against it."""


def headline(trusted: bool) -> str:
    return "The fit can be trusted." if trusted else "The fit should not be trusted as it is."


def listed(first: str, problems: Sequence[str], notes: Sequence[str]) -> str:
    reasons = [f"! {text}" for text in problems] + [f"- {text}" for text in notes]
    return "\n".join(
        [first, *(textwrap.fill(text, 96, subsequent_indent="  ") for text in reasons)]
    )


@dataclasses.dataclass(frozen=True)
class Diagnostics:
    """`ok` is the verdict on the computation. `problems` count against it, and `notes` do not.

    `facts` holds the numbers behind both. Whether the model suits the data is for `check()`.
    """

    converged: bool  # the approximation settled, and any chains agree
    problems: tuple[str, ...]
    notes: tuple[str, ...]
    prior_only: tuple[str, ...]  # the parameters that the data say little about
    facts: dict[str, float]

    @property
    def ok(self) -> bool:
        return not self.problems

    @property
    def verdict(self) -> str:
        return "The computation is sound." if self.ok else headline(False)

    def __repr__(self) -> str:
        return listed(self.verdict, self.problems, self.notes)

    @classmethod
    def judge(
        cls,
        method: str,
        prior_only: Sequence[str],
        pressed: Sequence[str],
        given: Mapping[str, float],
    ) -> Diagnostics:
        if method == "prior":
            return cls(True, (), ("These are draws from the prior.",), (), {})
        facts = {key: float(value) for key, value in given.items()}
        found = [*_search(facts), *_draws(method, facts), *_grid(facts)]
        prior_only = prior_only if facts["draws"] >= _FEW_DRAWS else ()
        if facts["events"] < _FEW_EVENTS:
            events = plural(round(facts["events"]), "event")
            found.append(_note(f"With {events}, the prior dominates the result."))
        if prior_only:
            found.append(_note(f"Mostly the prior determines: {', '.join(prior_only)}."))
        if pressed:
            found.append(
                _note(
                    f"Pressed against a bound of its prior: {', '.join(pressed)}. The data favour "
                    "values beyond it, so give a wider prior before reading it or forecasting far."
                )
            )
        return cls._of(found, prior_only, facts)

    @classmethod
    def of_chains(cls, facts: dict[str, float], faults: Sequence[str]) -> Diagnostics:
        """For a model that has only exact steps to judge, and any `faults` of its components."""
        return cls._of([*_draws("mgvi", facts), *map(_problem, faults)], (), facts)

    @classmethod
    def _of(
        cls, found: list[Finding], prior_only: Sequence[str], facts: dict[str, float]
    ) -> Diagnostics:
        problems, notes = (tuple(text for bad, text in found if bad == side) for side in (1, 0))
        converged = facts.get("converged", 1) == 1 and facts.get("r_hat", 1) <= settings.R_HAT
        converged &= "drift" not in facts or convergence.settled(facts)
        return cls(converged, problems, notes, tuple(prior_only), facts)


def _problem(text: str) -> Finding:
    return True, text


def _note(text: str) -> Finding:
    return False, text


def _search(facts: dict[str, float]) -> Iterator[Finding]:
    rounds = plural(facts["iterations"], "iteration")
    if facts["converged"] == 1:
        yield _note(f"Converged in {rounds}.")
    else:
        yield _problem(f"Did not converge in {rounds}. Raise max_iterations=.")
    if share := facts.get("second_optimum"):
        yield _note(
            f"A slow and a fast rate both suit the data. The lesser has {share:.0%} of draws."
        )
    if not facts.get("missed_time", 0) <= _MISSED_TIME:
        yield _problem(
            "A step could also lie at a time that the draws do not reach. Add another Step, or "
            "give this one a range of times."
        )


def _draws(method: str, facts: dict[str, float]) -> Iterator[Finding]:
    if method == "map":
        yield _note("This is one point, the mode. It carries no uncertainty.")
        return
    if method == "joint-mgvi":
        yield _note("Joint MGVI is biased in the kernel's parameters. The default is not.")
        return
    rate, parameter = (1 / math.sqrt(max(facts[k], 1)) for k in ("rate_ess", "parameter_ess"))
    error = f"Monte Carlo error: {rate:.2f} sd in the rate, {parameter:.2f} sd in the parameters."
    if "exact_steps" not in facts:
        yield _note("Exact weights show that the Gaussian approximation needs no exact steps.")
        yield _note(error)
        if facts["unsolved"] != 0:
            yield _problem("Some draws' linear solves did not finish. Use method='nuts'.")
        return
    kind = "Sampled by NUTS" if method == "nuts" else "Corrected the approximation by MCMC"
    yield _note(f"{kind}, {facts['exact_steps']:.0f} gradients a draw.")
    yield _note(error)
    remedy = "Use tighter priors, fewer terms or wider bins."
    if "drift" in facts and not convergence.settled(facts):
        yield _problem(
            f"The chains have not settled: they keep {facts['memory']:.0%} of their start, and "
            f"still drift by {facts['drift']:.2f} sd. {remedy}"
        )
    if not facts.get("r_hat", 1) <= settings.R_HAT:
        yield _problem(
            f"The chains disagree (r_hat {facts['r_hat']:.2f}, over {settings.R_HAT}). {remedy}"
        )
    for key, what, share in (
        ("parameter_ess", "a parameter", 1),
        ("rate_ess", "the rate", 1),
        ("tail_ess", "a parameter's tails", settings.TAIL_SHARE),
    ):
        if not facts[key] >= (least := share * facts["least_ess"]):
            yield _problem(
                f"Too few effective draws of {what}: {facts[key]:.0f}, under {least:.0f}. {remedy}"
            )
    if facts["divergences"] != 0:
        text = f"{facts['divergences']:.0f} of {facts['steps']:,.0f} steps diverged."
        few = facts["divergences"] <= settings.DIVERGENCES * facts["steps"]
        yield _note(text) if few else _problem(f"{text} {remedy}")


def _grid(facts: dict[str, float]) -> Iterator[Finding]:
    if times := facts["enlargements"]:
        yield _note(f"Enlarged the grid or its padding to suit the fit ({times:.0f}x).")
    faults = []
    if not facts["wrap_error"] <= _WRAP:
        faults.append(
            f"The padding is too short: the window's ends share {min(facts['wrap_error'], 1):.0%} "
            "of their variance by wrap-around. Give more padding, or leave it automatic."
        )
    if not facts["crowding"] <= _CROWDING:
        faults.append(
            "The narrowest bins, regions or watches are far smaller than a cell. Merge them, "
            "raise grain=, or for regions add a RegionEffect."
        )
    if not facts["resolution"] >= facts["wanted_resolution"] / 2:
        faults.append(
            f"The grid is too coarse: the rate changes within {facts['resolution']:.1f} cells. "
            "Raise grain=, or fit a smaller window."
        )
    if faults:
        yield from map(_problem, faults)
    elif facts["resolution"] < 1:
        yield _note("The rate changes within one cell, so only its bin totals are reliable.")
    else:
        yield _note("The grid and its padding suit the fitted length scales.")
