"""One verdict on a fit, with its reasons."""

from __future__ import annotations

import dataclasses
import math
import textwrap
from typing import Any


class UntrustedFitWarning(RuntimeWarning):
    """The verdict on a fit is against it."""


@dataclasses.dataclass(frozen=True)
class Diagnostics:
    """`ok` is the verdict. `problems` count against it, and `notes` do not.

    `facts` holds the numbers behind both.
    """

    converged: bool
    problems: tuple[str, ...]
    notes: tuple[str, ...]
    prior_only: tuple[str, ...]  # the parameters that the data say little about
    facts: dict[str, float]

    @property
    def ok(self) -> bool:
        return not self.problems

    @property
    def verdict(self) -> str:
        return "The fit can be trusted." if self.ok else "The fit should not be trusted as it is."

    def __repr__(self) -> str:
        reasons = [f"! {text}" for text in self.problems] + [f"- {text}" for text in self.notes]
        wrapped = [textwrap.fill(text, 96, subsequent_indent="  ") for text in reasons]
        return "\n".join([self.verdict, *wrapped])

    @classmethod
    def judge(
        cls, method: str, converged: bool, prior_only: list[str], **facts: Any
    ) -> Diagnostics:
        problems: list[str] = []
        notes: list[str] = []
        if method == "prior":
            return cls(True, (), ("These are draws from the prior.",), (), {})
        if converged:
            notes.append(f"Converged in {facts['iterations']} iterations.")
        else:
            problems.append(
                f"Did not converge in {facts['iterations']} iterations. Raise max_iterations."
            )
        if method == "map":
            notes.append("This is one point, the mode. It carries no uncertainty.")
            prior_only = []
        elif method == "joint-mgvi":
            notes.append("Joint MGVI is biased in the kernel's parameters. The default is not.")
        else:
            _judge_draws(facts, method, problems, notes)
        _judge_grid(facts, problems, notes)
        if facts["draws"] < 20:
            prior_only = []
        if facts["events"] < 10:
            notes.append(f"With {facts['events']:.0f} events, the prior dominates the result.")
        if prior_only:
            notes.append(f"Mostly the prior determines: {', '.join(prior_only)}.")
        numbers = {key: float(value) for key, value in facts.items()}
        return cls(converged, tuple(problems), tuple(notes), tuple(prior_only), numbers)


def _judge_draws(facts: dict[str, Any], method: str, problems: list[str], notes: list[str]) -> None:
    if "r_hat" not in facts:
        notes.append("The Gaussian approximation is narrow enough to need no exact steps.")
        if facts["unsolved"]:
            problems.append("Some draws' linear solves did not finish. Use method='nuts'.")
    else:
        kind = "Sampled by NUTS" if method == "nuts" else "Mended the Gaussian with exact steps"
        notes.append(f"{kind}, {facts['exact_steps']:.0f} gradients a draw.")
        if facts["r_hat"] > 1.3 or facts["acceptance"] < 0.2:
            problems.append(
                f"The chains disagree (r_hat {facts['r_hat']:.2f}). Ask for more draws, or use "
                "wider bins or tighter priors."
            )
        if facts["divergences"]:
            text = f"{facts['divergences']} of {facts['draws']} draws diverged."
            (problems if facts["divergences"] > 0.01 * facts["draws"] else notes).append(text)
    if facts["missed_optimum"]:
        problems.append(
            "A slow and a fast rate explain the data about equally well, and the draws hold only "
            "one. Allow both, with season= or a sum of two kernels."
        )
    rate, parameter = (1 / math.sqrt(max(facts[k], 1)) for k in ("rate_ess", "parameter_ess"))
    text = f"Monte Carlo error: {rate:.2f} sd in the rate, {parameter:.2f} sd in the parameters."
    # Few draws are the user's choice. Many draws that are worth few are a fault.
    poor = min(facts["rate_ess"] / 2, facts["parameter_ess"]) < min(60, 0.06 * facts["draws"])
    (problems if poor else notes).append(text + " Ask for more draws." * poor)


def _judge_grid(facts: dict[str, Any], problems: list[str], notes: list[str]) -> None:
    before = len(problems)
    if facts["enlargements"]:
        notes.append(
            f"Enlarged the grid or its padding to suit the fit ({facts['enlargements']}x)."
        )
    if facts["wrap_error"] > 0.01:
        problems.append(
            f"The padding is too short: the window's ends share {min(facts['wrap_error'], 1):.0%} "
            "of their variance by wrap-around. Give more padding, or leave it automatic."
        )
    if facts["crowded"]:
        problems.append(
            "The narrowest bins are far smaller than a cell. Merge them, or raise grain."
        )
    if facts["resolution"] < facts["wanted_resolution"] / 2:
        problems.append(
            f"The grid is too coarse: the rate changes within {facts['resolution']:.1f} cells. "
            "Raise grain, or fit a smaller window."
        )
    elif facts["resolution"] < 1:
        notes.append("The rate changes within one cell, so only its bin totals are reliable.")
    elif len(problems) == before:
        notes.append("The grid and its padding suit the fitted length scales.")
