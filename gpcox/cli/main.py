"""The commands and their flags. Heavy imports wait until a command runs, so --help is instant."""

import dataclasses
import re
import signal
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import click

import gpcox
from gpcox.cli.flags import OPTIONS, Grouped, spelled


@click.group()
@click.version_option(gpcox.__version__)
def main() -> None:
    """Estimate how the rate of events varies over time or space."""


@main.command(cls=Grouped, params=list(OPTIONS.values()))
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
def fit(**options: Any) -> None:
    """Fit the events or counts in FILE, and write a report.

    FILE is CSV, TSV, Parquet, a workbook, GeoJSON, a GeoPackage or a shapefile.
    """
    flags = SimpleNamespace(**options)
    _check(flags)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # unwind, so that drafts are removed
    try:
        _say(_fit(flags))
    except (ValueError, OSError, LookupError, ArithmeticError, ImportError) as error:
        raise click.ClickException(_printable(spelled(str(error).strip()))) from None


def _printable(text: str) -> str:
    """For a console whose encoding lacks some of the letters."""
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def _say(text: str) -> None:
    click.echo(_printable(text))


def _check(flags: SimpleNamespace) -> None:
    rules = [
        (flags.x and flags.x == flags.y, "A map needs two columns, --x and --y."),
        (flags.box and flags.region, "Give --box or --region, not both."),
        (flags.count and flags.bins, "With --count the rows are the bins. Drop --bins."),
        (flags.backtest and not flags.forecast, "--backtest needs the horizon, as --forecast."),
        (
            flags.forecast and not all(map(_is_raster, _named(flags))),
            "--forecast cannot know future covariates. Drop it, and add future rows with an empty "
            "count, which are then forecast.",
        ),
        (len(set(_named(flags))) < len(_named(flags)), "Name each covariate only once."),
    ]
    for broken, message in rules:
        if broken:
            raise click.UsageError(message)


def _named(flags: SimpleNamespace) -> list[str]:
    return [*flags.covariate, *flags.factor, *flags.smooth]


def _is_raster(name: str) -> bool:
    from gpcox.data import gis

    return name.lower().endswith(gis.RASTERS)


def read(flags: SimpleNamespace) -> Any:
    from gpcox.data import gis
    from gpcox.reading.request import Request

    names = {field.name for field in dataclasses.fields(Request)}
    options = {k: v for k, v in vars(flags).items() if k in names and v != ()}
    options["covariates"] = [name for name in _named(flags) if not _is_raster(name)]
    options["region"] = (flags.box[:2], flags.box[2:]) if flags.box else flags.region
    data = gpcox.read(flags.file, **options)
    rasters = [name for name in [*_named(flags), flags.exposure or ""] if _is_raster(name)]
    return data, {name: gis.raster(name) for name in rasters}


def _terms(flags: SimpleNamespace, data: Any, rasters: dict[str, Any]) -> dict[str, Any]:
    values = (getattr(data, "covariates", None) or {}) | rasters
    terms: dict[str, Any] = {}
    kinds: Any = [
        (flags.covariate, lambda x: x),
        (flags.factor, gpcox.Factor),
        (flags.smooth, gpcox.Smooth),
    ]
    for names, kind in kinds:
        terms |= {Path(n).stem if n in rasters else n: kind(values[n]) for n in names}
    for time in flags.step:
        unknown, dated = time == "unknown", any(axis.dated for axis in data.frame.axes)
        step = gpcox.Step(None if unknown else time if dated else _number(time))
        terms["change" if unknown else f"step at {time}"] = step
    return terms


def _number(text: str | None) -> Any:
    """A flag's value as a number if it is one, and otherwise as the duration or date it spells."""
    try:
        return text and (int(text) if text.isdigit() else float(text))
    except ValueError:
        return text


def _use_compilation_cache() -> None:
    import jax
    import platformdirs

    if not jax.config.values["jax_compilation_cache_dir"]:
        jax.config.update("jax_compilation_cache_dir", platformdirs.user_cache_dir("gpcox"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")


def _fit(flags: SimpleNamespace) -> str:
    from gpcox.cli import folder, report
    from gpcox.data.counts import extent
    from gpcox.data.future import future_bins
    from gpcox.posterior.diagnostics import UntrustedFitWarning

    data, rasters = read(flags)
    notes = [*map(spelled, data.notes), f"Window: {extent(data)}."]
    _say("\n".join(notes))
    split, bins, horizon = flags.split, _number(flags.bins), _number(flags.forecast)
    if split is not None or data.frame.time is not None:
        index = data.frame.time_for("--split")
        axis, (start, end) = data.frame.axes[index], data.window.bounds[index]
        split = split if axis.dated else _number(split)
        year = axis.dated and re.fullmatch(r"(1[89]|2[01])\d\d", flags.forecast or "")
        horizon = flags.forecast if year else horizon
        if split is not None and not start < axis.encode([split])[0] < end:
            raise ValueError(f"--split {split} must lie inside the window.")
        bins = (None, None, bins) if index and isinstance(bins, str) else bins
    _use_compilation_cache()
    model = gpcox.CoxProcess(
        data,
        flags.kernel and flags.kernel != "none" and getattr(gpcox.kernels, flags.kernel)(),
        covariates=_terms(flags, data, rasters),
        season=[_number(period) for period in flags.season] or None,
        holidays=list(flags.holiday) or None,
        drift=flags.drift,
        triggering=gpcox.Triggering() if flags.triggering else flags.triggering,
        likelihood=flags.likelihood,
        bins=bins,
        grain=flags.grain,
    )
    if horizon is not None:
        future_bins(model.data, horizon)  # a mistake should show before the fit, not after
    warnings.simplefilter("ignore", UntrustedFitWarning)  # the summary says so
    asked = report.Asked(
        flags.file.name, notes, split, horizon, flags.backtest, next(iter(rasters.values()), None)
    )
    folder.check(flags.out, report.names(model, asked))
    options = {key: getattr(flags, key) for key in ("draws", "seed", "max_iterations")}
    return report.write(model.fit(flags.method, **options), flags.out, asked)


@main.command()
def playground() -> None:
    """Explore kernels in an interactive window."""
    import matplotlib.pyplot as plt

    from gpcox.cli.playground import Playground

    window = Playground(plt.figure("gpcox playground", (11, 6.5)))
    if window.figure.canvas.required_interactive_framework is None:
        raise click.ClickException("Matplotlib found no display, or no toolkit such as Tk or Qt.")
    plt.show()
