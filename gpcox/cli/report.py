"""Write a fit's tables, figures and HTML report, all or nothing."""

import base64
import signal
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from matplotlib.figure import Figure

from gpcox import plots
from gpcox.posterior.estimate import Estimate, significant
from gpcox.results import Posterior

MANIFEST = ".gpcox-files"  # what the last run wrote, so that only its own leftovers are removed


def findings(fit: Posterior, split: Any) -> list[str]:
    """The answers that most readers came for."""
    lines = [repr(fit.evidence()), repr(fit.total()), repr(fit.mean_rate())]
    if (index := fit.data.frame.time) is None:
        return lines
    axis, (start, end) = fit.data.frame.axes[index], fit.data.window.bounds[index]
    cuts = fit.data.cuts[index]
    moment = float(cuts[len(cuts) // 2] if split is None else axis.encode([split])[0])
    if not start < moment < end:
        return lines
    date = axis.decode([moment])[0]
    windows = [[None] * len(fit.grid.shape) for _ in range(2)]
    windows[0][index], windows[1][index] = (None, date), (date, None)  # type: ignore[call-overload]
    ratio = fit.ratio(*(window[0] if len(window) == 1 else window for window in windows)).draws
    first, second = ("before", "after") if np.median(ratio) > 1 else ("after", "before")
    name = f"rate {first} {axis.show(moment)} over the rate {second}"
    lines.append(repr(Estimate(ratio if first == "before" else 1 / ratio, name)))
    if len(fit.grid.shape) == 1:
        rising = fit.slope(axis.decode([end])).probability(0)[0]
        lines += [repr(fit.peak()), f"probability that the rate is rising at the end: {rising:.0%}"]
    return lines


def _figures(
    fit: Posterior, checks: Any, future: Any
) -> dict[str, tuple[str, Callable[[Any], Any]]]:
    """By file name, a caption and what to draw on the figure's axes."""
    figures: dict[str, Any] = {}
    if fit.data.frame.time is not None:
        figures["rate"] = ("The rate over time", lambda ax: plots.rate(fit, ax))
    if len(fit.grid.shape) > 1:
        figures["map"] = ("The mean rate", lambda ax: plots.mean_map(fit, ax))
        figures["uncertainty"] = ("Its uncertainty", lambda ax: plots.uncertainty_map(fit, ax))
    if future is not None:
        figures["forecast"] = ("The forecast", lambda ax: plots.forecast(fit, future, ax))
    for number, group in enumerate((fit.data.groups or ())[:12], 1):
        figures[f"group{number}"] = (f"Group {group}", lambda ax, g=group: fit.plot(ax, group=g))
    for name in dict.fromkeys(name for name in fit.terms if name.startswith("season")):
        period, index = fit.parameters[f"{name}_period"][0], fit.data.frame.time_for("A season")
        window: list[Any] = [None] * len(fit.grid.shape)
        end = fit.data.window.bounds[index][1]
        window[index] = tuple(fit.data.frame.axes[index].decode([end - 2 * period, end]))
        shown = window[0] if len(window) == 1 else window
        figures[name] = (
            "A season",
            lambda ax, n=name, w=shown: plots.component(fit, n, ax, window=w),
        )
    figures["checks"] = ("Checks of the model", lambda f: plots.checks(fit, f, checks))
    return figures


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
    checks, answers = fit.check(), findings(fit, split)
    future = None if horizon is None else fit.forecast(horizon)
    if future is not None:
        total = future.counts.draws.reshape(fit.draws, -1).sum(axis=1)
        answers.append(repr(Estimate(total, "forecast total", "events")))
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out, prefix=".gpcox-") as name:
        draft, images = Path(name), []
        _to_csv(fit.to_frame(), draft / "rate.csv")
        if future is not None:
            _to_csv(future.to_frame(), draft / "forecast.csv")
        fit.save(draft / "posterior.nc")
        for stem, (caption, draw) in _figures(fit, checks, future).items():
            tall = stem in ("checks", "map", "uncertainty") or (
                stem[:5] == "group" and len(fit.grid.shape) > 1
            )
            figure = Figure(figsize=(9, 6.2 if tall else 4), layout="constrained")
            draw(figure if stem == "checks" else figure.subplots())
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
            checks=checks,
            answers=answers,
            images=images,
            parameters=parameters,
        )
        (draft / "report.html").write_text(page, "utf-8")
        _publish(draft, out)
    return "\n".join(
        [*answers, repr(fit.diagnostics), repr(checks), f"Wrote {out / 'report.html'}"]
    )


def _publish(draft: Path, out: Path) -> None:
    names = sorted(path.name for path in draft.iterdir())
    if blocked := [name for name in names if (out / name).is_dir()]:
        raise ValueError(f"{out / blocked[0]} is a folder. Move it, or choose another --out.")
    manifest = out / MANIFEST
    stale = set(manifest.read_text().split() if manifest.exists() else ()) - set(names)
    # The renames take an instant. An interrupt among them would mix two runs.
    handlers = {sig: signal.signal(sig, signal.SIG_IGN) for sig in (signal.SIGINT, signal.SIGTERM)}
    try:
        for name in names:
            (draft / name).replace(out / name)
        for name in stale:
            (out / Path(name).name).unlink(missing_ok=True)
        manifest.write_text("\n".join(names))
    finally:
        for sig, handler in handlers.items():
            signal.signal(sig, handler)
