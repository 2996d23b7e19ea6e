"""Write a fit's tables, figures and HTML report, all or nothing."""

import base64
import dataclasses
import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jinja2
from matplotlib.figure import Figure

from gpcox import plots
from gpcox.cli import folder
from gpcox.data.counts import Counts
from gpcox.posterior import findings, trend
from gpcox.posterior.diagnostics import headline
from gpcox.posterior.estimate import significant
from gpcox.posterior.posterior import Posterior

_FALSE_ALARM = 0.01
_HISTORY = 20  # observed bins, from which the latest can be judged by the others
Draw = Callable[[Posterior, Any, Any], Any]


def _answers(fit: Posterior, split: Any) -> list[str]:
    """What was asked for comes first."""
    lines = findings.effects(fit)
    if (index := fit.data.frame.time) is not None and (split is not None or not lines):
        cuts, (start, end) = fit.data.cuts[index], fit.data.window.bounds[index]
        halfway = fit.data.frame.axes[index].decode([cuts[len(cuts) // 2]])[0]
        if split is not None or start < cuts[len(cuts) // 2] < end:
            lines.append(findings.contrast(fit, halfway if split is None else split))
    lines += findings.course(fit)
    if (
        len(fit.grid.shape) == 1
        and fit.data.observed.any(axis=0 if fit.data.groups else ()).sum() > _HISTORY
    ):
        lines += findings.alarm(fit.alarms(false_alarm=_FALSE_ALARM), _FALSE_ALARM)
    return [*lines, repr(fit.evidence()), repr(fit.total()), repr(fit.mean_rate())]


def _figures(data: Counts, seasons: int, forecast: bool) -> dict[str, tuple[str, Draw]]:
    """By file name, a caption and what to draw, given the fit, the axes and the forecast."""
    figures: dict[str, tuple[str, Draw]] = {}
    if data.frame.time is not None:
        figures["rate"] = ("The rate over time", lambda fit, ax, _: plots.rate(fit, ax))
        figures["trend"] = ("The trend, without seasons", lambda fit, ax, _: plots.trend(fit, ax))
    if len(data.cuts) > 1:
        figures["map"] = ("The mean rate", lambda fit, ax, _: plots.mean_map(fit, ax))
        figures["uncertainty"] = ("Its uncertainty", lambda f, ax, _: plots.uncertainty_map(f, ax))
    if forecast:
        figures["forecast"] = ("The forecast", lambda f, ax, future: plots.forecast(f, future, ax))
    for number, group in enumerate((data.groups or ())[:12], 1):
        figures[f"group{number}"] = (f"Group {group}", functools.partial(_group, group))
    for number in range(1, seasons + 1):
        name = f"season{number}" if seasons > 1 else "season"
        figures[name] = ("A season", functools.partial(_season, name))
    figures["checks"] = ("Checks of the model", lambda f, page, _: plots.checks(f, page, f.check()))
    return figures


def _group(group: Any, fit: Posterior, ax: Any, _: Any) -> None:
    fit.plot(ax, group=group)


def _season(name: str, fit: Posterior, ax: Any, _: Any) -> None:
    period, index = fit.parameters[f"{name}_period"][0], fit.data.frame.time_for("A season")
    window: list[Any] = [None] * len(fit.grid.shape)
    end = fit.data.window.bounds[index][1]
    window[index] = tuple(fit.data.frame.axes[index].decode([end - 2 * period, end]))
    plots.component(fit, name, ax, window=window[0] if len(window) == 1 else window)


def names(data: Counts, seasons: int, forecast: bool) -> list[str]:
    """The files that `write` will make."""
    figures = [f"{stem}.png" for stem in _figures(data, seasons, forecast)]
    return ["report.html", "rate.csv", "posterior.nc", *["forecast.csv"] * forecast, *figures]


def _to_csv(table: Any, path: Path) -> None:
    """A leading quote keeps a spreadsheet from running a label as a formula."""

    def defuse(value: Any) -> Any:
        return f"'{value}" if isinstance(value, str) and value[:1] in tuple("=+-@\t\r") else value

    if "group" in table:
        table["group"] = table["group"].map(defuse)
    table.rename(columns=defuse).to_csv(path, index=False, float_format="%.10g")


def write(
    fit: Posterior, out: Path, source: str, notes: list[str], split: Any, horizon: Any
) -> str:
    """Fill the folder `out`, and return a summary for the terminal."""
    answers = _answers(fit, split)
    future = None if horizon is None else fit.forecast(horizon)
    if future is not None:
        answers.append(repr(dataclasses.replace(future.total(), name="forecast total")))
    seasons = len(trend.seasons(fit))
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out, prefix=".gpcox-") as name:
        draft, images = Path(name), []
        _to_csv(fit.to_frame(), draft / "rate.csv")
        if future is not None:
            _to_csv(future.to_frame(), draft / "forecast.csv")
        fit.save(draft / "posterior.nc")
        for stem, (caption, draw) in _figures(fit.data, seasons, future is not None).items():
            if stem == "trend" and fit.lasting is fit:
                continue
            tall = stem in ("checks", "map", "uncertainty") or (
                stem[:5] == "group" and len(fit.grid.shape) > 1
            )
            figure = Figure(figsize=(9, 6.2 if tall else 4), layout="constrained")
            draw(fit, figure if stem == "checks" else figure.subplots(), future)
            figure.savefig(draft / f"{stem}.png", dpi=130, bbox_inches="tight")
            images.append(
                (caption, base64.b64encode((draft / f"{stem}.png").read_bytes()).decode())
            )
        template = jinja2.Template(
            Path(__file__).with_name("report.html").read_text("utf-8"), autoescape=True
        )
        parameters = fit.summary().map(significant)
        page = template.render(
            fit=fit,
            source=source,
            notes=notes,
            headline=headline(not fit.problems),
            answers=answers,
            images=images,
            parameters=parameters,
            groups=fit.data.groups and fit.by_group().map(significant),
        )
        (draft / "report.html").write_text(page, "utf-8")
        try:
            folder.publish(draft, out)
        except ValueError as error:  # a file of the user's appeared during the fit
            kept = Path(tempfile.mkdtemp(dir=out, prefix="results-"))
            folder.publish(draft, kept)
            raise ValueError(f"{error} The new results are in {kept}.") from None
    return "\n".join(
        [*filter(None, [fit.found]), *answers, fit.verdict, f"Wrote {out / 'report.html'}"]
    )
