"""The commands and their flags. Heavy imports wait until a command runs, so --help is instant."""

import csv
import signal
import sys
import warnings
import zlib
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import click

import gpcox

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_KERNELS = ["Matern12", "Matern32", "Matern52", "SquaredExponential", "none"]


@click.group()
@click.version_option(gpcox.__version__)
def main() -> None:
    """Estimate how the rate of events varies over time or space."""


@main.command()
@click.argument("file", type=_FILE)
@click.option(
    "--out",
    required=True,
    type=click.Path(file_okay=False, path_type=Path),
    help="Folder for the results.",
)
@click.option("--time", metavar="COL", help="Column of dates or numbers. Found if only one fits.")
@click.option("--x", metavar="COL", help="Column of x or longitude, for a map.")
@click.option("--y", metavar="COL", help="Column of y or latitude.")
@click.option("--count", metavar="COL", help="Column of counts. Each row is then a bin.")
@click.option("--exposure", metavar="COL", help="With --count: a population or other exposure.")
@click.option("--covariate", metavar="COL", multiple=True, help="With --count. May be repeated.")
@click.option("--group", metavar="COL", help="Column of group labels.")
@click.option("--window", nargs=2, metavar="START END", help="The time that was watched.")
@click.option(
    "--box", nargs=4, type=float, metavar="X0 X1 Y0 Y1", help="The area that was watched."
)
@click.option("--region", type=_FILE, help="The area that was watched, as GeoJSON.")
@click.option("--crop", is_flag=True, help="Leave out rows outside the window.")
@click.option("--bins", metavar="N|DURATION", help="Bins of rate.csv, as in 200 or '1 month'.")
@click.option("--season", metavar="PERIOD", multiple=True, help="As in '1 year'. May be repeated.")
@click.option("--drift", is_flag=True, help="With --kernel: let the seasons change shape.")
@click.option("--holiday", metavar="DATE", multiple=True, help="May be repeated.")
@click.option(
    "--kernel",
    type=click.Choice(_KERNELS, case_sensitive=False),
    help="One GP, and nothing added. Default: the automatic model.",
)
@click.option(
    "--likelihood",
    type=click.Choice(["poisson", "negative-binomial", "noise", "outliers"]),
    help="Default: as the data call for, or with --kernel, poisson.",
)
@click.option("--method", type=click.Choice(["mgvi", "nuts", "joint-mgvi", "map"]), default="mgvi")
@click.option(
    "--draws", type=click.IntRange(1), help="Posterior draws: 1000, or fewer on a large grid."
)
@click.option("--seed", type=click.IntRange(0), default=0)
@click.option("--forecast", metavar="HORIZON", help="How far to forecast, as in '13 weeks'.")
@click.option(
    "--split", metavar="TIME", help="Compare the rates before and after. Default: halfway."
)
@click.option("--unit", help="Unit of time for the rate, as in 'day'.")
@click.option(
    "--lonlat/--planar", default=None, help="Whether x and y are degrees. Default: by their names."
)
@click.option(
    "--missing", type=click.Choice(["zero", "unobserved"]), help="What a bin without a row is."
)
@click.option("--timezone", metavar="ZONE", help="As in 'America/New_York'.")
@click.option("--day-first/--month-first", default=None, help="How to read 01/02/2020.")
@click.option("--date-format", metavar="FORMAT", help="A strptime format, as in '%d/%m/%y'.")
@click.option("--decimal", type=click.Choice([".", ","]), help="The decimal mark.")
@click.option("--encoding", default="utf-8-sig", help="The file's encoding. Default: UTF-8.")
def fit(**options: Any) -> None:
    """Fit the events or counts in FILE (CSV, TSV, gzip or Parquet), and write a report."""
    flags = SimpleNamespace(**options)
    _check(flags)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # unwind, so that drafts are removed
    try:
        click.echo(_fit(flags))
    except UnicodeError:
        raise click.ClickException(
            f"{flags.file.name} is not text in {flags.encoding.removesuffix('-sig')}. Save it as "
            "CSV in UTF-8, or pass --encoding, as in cp1252 or utf-16."
        ) from None
    except (EOFError, zlib.error, csv.Error) as error:
        raise click.ClickException(f"{flags.file.name} is cut short or damaged: {error}") from None
    except (ValueError, OSError, LookupError, ArithmeticError) as error:
        raise click.ClickException(str(error).strip()) from None


def _check(flags: SimpleNamespace) -> None:
    space = flags.box or flags.region or flags.lonlat
    rules = [
        (
            bool(flags.x) != bool(flags.y) or (flags.x and flags.x == flags.y),
            "A map needs two columns, --x and --y.",
        ),
        (space and not flags.x, "--box, --region and --lonlat need --x and --y."),
        (flags.box and flags.region, "Give --box or --region, not both."),
        (
            not flags.count and (flags.exposure or flags.covariate or flags.missing),
            "--exposure, --covariate and --missing need --count.",
        ),
        (
            flags.count and (flags.bins or space),
            "With --count the rows are the bins: drop --bins, --box, --region and --lonlat.",
        ),
        (
            flags.x
            and not flags.time
            and (flags.window or flags.season or flags.forecast or flags.split),
            "--window, --season, --forecast and --split need --time. For an area, use --box.",
        ),
        (
            flags.covariate and flags.forecast,
            "--forecast cannot know future covariates. Add future rows with an empty count.",
        ),
    ]
    for broken, message in rules:
        if broken:
            raise click.UsageError(message)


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
    from gpcox.cli.data import load
    from gpcox.data.counts import extent
    from gpcox.data.future import future_bins
    from gpcox.posterior.diagnostics import UntrustedFitWarning

    data, covariates, notes = load(flags)
    notes.append(f"Window: {extent(data)}.")
    click.echo("\n".join(notes))
    split, bins = flags.split, _number(flags.bins)
    if (index := data.frame.time) is not None:
        axis, (start, end) = data.frame.axes[index], data.window.bounds[index]
        split = split if axis.dated else _number(split)
        if split is not None and not start < axis.encode([split])[0] < end:
            raise ValueError(f"--split {split} must lie inside the window.")
        bins = (None, None, bins) if flags.x and isinstance(bins, str) else bins
    _use_compilation_cache()
    model = gpcox.CoxProcess(
        data,
        flags.kernel and flags.kernel != "none" and getattr(gpcox.kernels, flags.kernel)(),
        covariates=covariates,
        season=[_number(period) for period in flags.season] or None,
        holidays=list(flags.holiday) or None,
        drift=flags.drift,
        likelihood=flags.likelihood,
        bins=bins,
    )
    horizon = _number(flags.forecast)
    if horizon is not None:
        future_bins(model.data, horizon)  # a mistake should show before the fit, not after
    warnings.simplefilter("ignore", UntrustedFitWarning)  # the summary says so
    seasons = len(flags.season or model._specification.periods)
    folder.check(flags.out, report.names(model.data, seasons, horizon is not None))
    posterior = model.fit(flags.method, draws=flags.draws, seed=flags.seed)
    return report.write(posterior, flags.out, flags.file.name, notes, split, horizon)


@main.command()
def playground() -> None:
    """Explore kernels in an interactive window."""
    import matplotlib.pyplot as plt

    from gpcox.cli.playground import Playground

    window = Playground(plt.figure("gpcox playground", (11, 6.5)))
    if window.figure.canvas.required_interactive_framework is None:
        raise click.ClickException("Matplotlib found no display, or no toolkit such as Tk or Qt.")
    plt.show()
