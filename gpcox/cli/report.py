"""Write a fit's tables, maps, figures and HTML report, all or nothing."""

import base64
import dataclasses
import importlib.util
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np
from matplotlib.figure import Figure

from gpcox.cli import figures, folder
from gpcox.cli.flags import spelled
from gpcox.data.future import future_bins
from gpcox.model.backtest import backtest
from gpcox.posterior import findings, tables
from gpcox.posterior.diagnostics import headline, listed
from gpcox.posterior.estimate import significant
from gpcox.posterior.future import unreported
from gpcox.posterior.posterior import Posterior

_FALSE_ALARM = 0.01
_HISTORY = 20  # observed bins, from which the latest can be judged by the others
_ORIGINS = 3  # of a backtest that was not asked for, if they leave half the series to fit
_REGIONS = 15  # that the page lists


class Asked(NamedTuple):
    source: str
    notes: list[str]
    split: Any = None
    horizon: Any = None
    origins: int | None = None
    raster: Any = None  # with which the GeoTIFF lines up


def _pictures(model: Any, asked: Asked) -> dict[str, figures.Picture]:
    spec = model._specification
    components = list(dict.fromkeys(block.name for block in spec.blocks))
    return figures.pictures(
        spec.data, dict(spec.terms), components, asked.horizon, spec.sources[0].cascade is not None
    )


def _maps(model: Any) -> list[str]:
    data = model.data
    if (
        len(data.cuts) == 1
        or data.frame.time in (0, 1)
        or not importlib.util.find_spec("rioxarray")
    ):
        return []
    return ["rate.tif"] if data.regions is None else ["regions.gpkg"]


def names(model: Any, asked: Asked) -> list[str]:
    """The files that `write` may make."""
    own = ["backtest.csv"] * (asked.horizon is not None)
    own += ["forecast.csv"] * (asked.horizon is not None or not model.data.observed[..., -1].any())
    own += ["regions.csv"] * (model.data.regions is not None) + _maps(model)
    return [
        "report.html",
        "rate.csv",
        "posterior.nc",
        *own,
        *(f"{s}.png" for s in _pictures(model, asked)),
    ]


def _backtest(fit: Posterior, asked: Asked) -> Any:
    index = fit.data.frame.time_for("A forecast")
    length, span = (
        np.ptp(own.cuts[index]) for own in (future_bins(fit.data, asked.horizon), fit.data)
    )
    usual = min(_ORIGINS, int(span / length / 2)) * (len(fit.grid.shape) == 1)
    origins = usual if asked.origins is None else asked.origins
    whole = length > np.median(np.diff(fit.data.cuts[index])) / 2
    return (
        backtest(fit.model, length, origins, draws=300, seed=fit.seed)
        if origins and whole
        else None
    )


def _findings(fit: Posterior, asked: Asked, future: Any, tested: Any) -> list[str]:
    """What was asked for comes first."""
    lines = findings.effects(fit) + (
        [] if asked.split is None else [findings.contrast(fit, asked.split)]
    )
    if future is not None:
        index = fit.data.frame.time_for("A forecast")
        start, end = map(fit.data.frame.axes[index].show, future.bins.cuts[index][[0, -1]])
        name = f"forecast total from {start} to {end}"
        lines.append(repr(dataclasses.replace(future.total(), name=name)))
    if tested is not None:
        ours, naive = (row for _, row in tested.summary().iterrows())
        verdict = "better" if ours.iloc[0] < naive.iloc[0] else "no better"
        lines.append(
            f"In {tested['origin'].nunique()} trial forecasts of the past, it did {verdict} than "
            f"repeating the last season or count: its mean error was {significant(ours.iloc[0])} "
            f"events a bin, against {significant(naive.iloc[0])}. Its 90% intervals held "
            f"{ours['coverage']:.0%} of the counts."
        )
    lines += findings.triggering(fit) + findings.groups(fit)
    lines += findings.regions(fit) + findings.course(fit)
    series = fit.data.observed.reshape(fit.data.rows, -1).any(axis=0)
    if len(fit.grid.shape) == 1 and series.sum() > _HISTORY:
        lines += findings.alarm(fit.alarms(false_alarm=_FALSE_ALARM), _FALSE_ALARM)
    return [*lines, repr(fit.evidence()), repr(fit.total()), repr(fit.mean_rate())]


def _to_csv(table: Any, path: Path) -> None:
    """A leading quote keeps a spreadsheet from running a label as a formula."""

    def defuse(value: Any) -> Any:
        return f"'{value}" if isinstance(value, str) and value[:1] in tuple("=+-@\t\r") else value

    table = table.assign(
        **{key: table[key].map(defuse) for key in ("group", "region") if key in table}
    )
    table.rename(columns=defuse).to_csv(path, index=False, float_format="%.10g")


def _tables(fit: Posterior, draft: Path) -> dict[str, Any]:
    """Those of the page, by caption."""
    found = {}
    if fit.data.regions is not None:
        _to_csv((regions := fit.by_region()).reset_index(), draft / "regions.csv")
        found["The regions of highest risk; regions.csv has all"] = regions.nlargest(
            _REGIONS, "risk"
        )
    if fit.data.groups:
        unit = fit.data.frame.axes[-1].unit or "unit"
        caption = f"By group; growth is the change in the log of the rate per {unit}"
        found["By group" if fit.data.frame.time is None else caption] = fit.by_group()
    units = {
        row: f"{row} ({unit})" for row in fit.summary().index if (unit := tables.unit_of(fit, row))
    }
    found["Parameters. Scales and coefficients are in logs of the rate"] = fit.summary().rename(
        units
    )
    return {caption: table.map(significant) for caption, table in found.items()}


def write(fit: Posterior, out: Path, asked: Asked) -> str:
    """Fill the folder `out`, and return a summary for the terminal."""
    future = unreported(fit) if asked.horizon is None else fit.forecast(asked.horizon)
    tested = None if asked.horizon is None else _backtest(fit, asked)
    answers = _findings(fit, asked, future, tested)
    problems, notes = (list(map(spelled, own)) for own in (fit.problems, fit.diagnostics.notes))
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out, prefix=".gpcox-") as name:
        draft, images = Path(name), []
        _to_csv(fit.to_frame(), draft / "rate.csv")
        if future is not None:
            _to_csv(future.to_frame(), draft / "forecast.csv")
        if tested is not None:
            _to_csv(tested, draft / "backtest.csv")
        for file in _maps(fit.model):
            fit.save_map(draft / file, **({"like": asked.raster} if file.endswith("tif") else {}))
        fit.save(draft / "posterior.nc")
        for stem, (caption, draw, size) in _pictures(fit.model, asked).items():
            draw(fit, figure := Figure(figsize=size, layout="constrained"))
            figure.savefig(path := draft / f"{stem}.png", dpi=130, bbox_inches="tight")
            images.append((caption, base64.b64encode(path.read_bytes()).decode()))
        template = Path(__file__).with_name("report.html").read_text("utf-8")
        page = jinja2.Template(template, autoescape=True).render(
            fit=fit,
            asked=asked,
            headline=headline(not problems),
            problems=problems,
            found=spelled(fit.found),
            notes=notes,
            answers=answers,
            images=images,
            tables=_tables(fit, draft),
        )
        (draft / "report.html").write_text(page, "utf-8")
        try:
            folder.publish(draft, out)
        except ValueError as error:  # a file of the user's appeared during the fit
            kept = Path(tempfile.mkdtemp(dir=out, prefix="results-"))
            folder.publish(draft, kept)
            raise ValueError(f"{error} The new results are in {kept}.") from None
    verdict = listed(headline(not problems), problems, notes)
    return "\n".join(
        [*filter(None, [spelled(fit.found)]), *answers, verdict, f"Wrote {out / 'report.html'}"]
    )
