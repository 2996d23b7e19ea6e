"""The flags of `gpcox fit`, by task. Most have the names of the arguments in Python."""

import re
from pathlib import Path
from typing import Any

import click
from click import Choice, IntRange

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_KERNELS = ["Matern12", "Matern32", "Matern52", "SquaredExponential", "none"]
_ON: dict[str, Any] = {"is_flag": True}


def _flag(name: str, metavar: str | None, text: str, **settings: Any) -> click.Option:
    return click.Option([name], metavar=metavar, help=text, **settings)


def _many(name: str, metavar: str, text: str) -> click.Option:
    return _flag(name, metavar, f"{text} May be repeated.", multiple=True)


GROUPS = {
    "Results": [
        _flag(
            "--out",
            "FOLDER",
            "Where they go.",
            required=True,
            type=click.Path(file_okay=False, path_type=Path),
        ),
        _flag("--forecast", "HORIZON", "How far to forecast, as in '13 weeks'."),
        _flag(
            "--backtest",
            "N",
            "Past forecasts by which to test it. Default: 3 for a series.",
            type=IntRange(0),
        ),
        _flag("--split", "TIME", "Compare the rates before and after."),
        _flag("--unit", "UNIT", "Of time for the rate, as in 'day'."),
        _flag("--bins", "N|DURATION", "Of events in rate.csv, as in 200 or '1 month'."),
    ],
    "What the columns hold": [
        _many("--time", "COL", "Dates or numbers, or their parts. Found if only one fits."),
        _flag("--x", "COL", "x or longitude, for a map."),
        _flag("--y", "COL", "y or latitude."),
        _many("--count", "COL", "Counts, of one series each. A row is then a bin."),
        _flag("--events", None, "Each row is one event, though they come at even steps.", **_ON),
        _flag("--exposure", "COL|RASTER", "A population, or effort."),
        _flag("--expected", "COL", "Expected counts. The rate is then a relative risk."),
        _flag("--group", "COL", "Group labels."),
        _flag("--marks", "COL", "The events' sizes, such as magnitudes, for triggering."),
    ],
    "When and where": [
        _flag("--window", "START END", "The time that was watched.", nargs=2),
        _flag("--box", "X0 X1 Y0 Y1", "The area that was watched.", nargs=4, type=float),
        _flag("--region", "FILE", "The area that was watched, as polygons.", type=_FILE),
        _flag("--crop", None, "Leave out rows outside those.", **_ON),
        _flag("--regions", "FILE", "The polygons to which rows of counts belong.", type=_FILE),
        _flag("--key", "COL", "The column that names each row's region."),
        _flag(
            "--lonlat/--planar",
            None,
            "Whether x and y are degrees. Default: by their names.",
            default=None,
        ),
        _flag("--crs", "SYSTEM", "That of x and y, as in EPSG:27700."),
    ],
    "The model": [
        _many("--covariate", "COL|RASTER", "A slope, or for labels a factor."),
        _many("--factor", "COL|RASTER", "An effect for each class."),
        _many("--smooth", "COL|RASTER", "A smooth effect."),
        _many("--step", "TIME|unknown", "A lasting change."),
        _many("--season", "PERIOD", "As in '1 year'. Default: as the data show."),
        _many("--holiday", "DATE", "Such days share an effect."),
        _flag(
            "--triggering/--no-triggering",
            None,
            "Whether events trigger events. Default: as the data show.",
            default=None,
        ),
        _flag(
            "--kernel",
            "NAME",
            f"One GP and nothing added: {', '.join(_KERNELS)}.",
            type=Choice(_KERNELS, case_sensitive=False),
        ),
        _flag("--drift", None, "With --kernel: let the seasons change shape.", **_ON),
        _flag(
            "--likelihood",
            None,
            "Default: as the data show.",
            type=Choice(["poisson", "negative-binomial", "noise", "outliers"]),
        ),
    ],
    "What the rows mean": [
        _flag(
            "--cumulative/--not-cumulative",
            None,
            "Whether counts are running totals.",
            default=None,
        ),
        _flag(
            "--period-end/--period-start",
            None,
            "Which end of its period a row's time is.",
            default=None,
        ),
        _flag("--add-rows", None, "Add up the rows of one bin.", **_ON),
        _flag(
            "--missing", None, "What a bin without a row is.", type=Choice(["zero", "unobserved"])
        ),
        _flag(
            "--skip-unreadable", None, "Leave out rows that cannot be read, and count them.", **_ON
        ),
    ],
    "How the file is written": [
        _flag("--timezone", "ZONE", "As in 'America/New_York'."),
        _flag("--day-first/--month-first", None, "How to read 01/02/2020.", default=None),
        _flag(
            "--date-format",
            "FORMAT",
            "As in '%d/%m/%y', or iso-week, cdc-week, unix, excel, number.",
        ),
        _flag("--decimal", None, "The decimal mark.", type=Choice([".", ","])),
        _flag("--encoding", "NAME", "Default: UTF-8.", default="utf-8-sig"),
        _flag("--sheet", "NAME", "Of a workbook. Default: the first with data."),
    ],
    "The computation": [
        _flag(
            "--method",
            None,
            "Default: mgvi.",
            type=Choice(["mgvi", "nuts", "joint-mgvi", "map"]),
            default="mgvi",
        ),
        _flag("--draws", "N", "Default: 1000, or fewer on a large grid.", type=IntRange(1)),
        _flag("--seed", "N", "Default: 0.", type=IntRange(0), default=0),
        _flag("--grain", "N", "Cells per bin and axis.", type=IntRange(1)),
        _flag("--max-iterations", "N", "Default: 100.", type=IntRange(1), default=100),
    ],
}
OPTIONS = {option.name: option for options in GROUPS.values() for option in options}


class Grouped(click.Command):
    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, options in GROUPS.items():
            with formatter.section(title):
                formatter.write_dl([row for own in options if (row := own.get_help_record(ctx))])


def spelled(message: str) -> str:
    """A message with each argument that it names, such as `crop=True`, written as its flag."""

    def flag(match: re.Match[str]) -> str:
        option, value = OPTIONS.get(match[1]), match[2]
        if option is None:
            return match[0]
        name = (option.secondary_opts or option.opts)[0] if value == "False" else option.opts[0]
        if value in (None, "True", "False"):
            return name + " " * (value is None and message[match.end() :][:1].isdigit())
        return f"{name} {value[1:-1] if re.fullmatch(r'.[a-zA-Z0-9_.-]+.', value) else value}"

    message = message.replace("gpcox.Triggering()", "True")
    return re.sub(r"(?<![\w'])(\w+)=(True|False|'[^']*')?", flag, message)
