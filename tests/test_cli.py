import dataclasses
import gzip
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from conftest import ROOT
from matplotlib import pyplot as plt
from matplotlib.backend_bases import MouseEvent

import gpcox
from gpcox.cli import data, main, report
from gpcox.cli.playground import Playground

TIMES = pd.to_datetime(["2020-01-03 04:05:06", "2020-02-01 12:00:00", "2020-03-25 23:59:01"])
CLEAN = "time,size\n2020-01-03T04:05:06,1.5\n2020-02-01T12:00:00,2.25\n2020-03-25T23:59:01,3\n"


@pytest.fixture
def read(tmp_path):
    def read(content, *flags, name="table.csv"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        context = main.fit.make_context("fit", [str(path), "--out", "unused", *flags])
        return data.load(SimpleNamespace(**context.params))[0]

    return read


def command(*arguments):
    return subprocess.run(
        [sys.executable, "-m", "gpcox", *map(str, arguments)], capture_output=True, text=True
    )


def spelled(form):
    return "time\n" + "\n".join(TIMES.strftime(form))


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", "\t").replace("time", " TIME "),
        CLEAN.replace("\n", ",\n"),
        "Quakes, 2020\n# by hand; 3 rows\n\n" + CLEAN.replace("\n", "\n\n,\n"),
        "Quakes,\n,\n" + CLEAN,
        "time\n2020-03-25T23:59:01.000Z\n2020-02-01T13:00:00+01:00\n2020-01-02 23:05:06.0-05:00",
        spelled("%d.%m.%Y %H:%M:%S"),
        spelled("%m/%d/%Y %I:%M:%S %p"),
        spelled("%Y/%m/%d %H:%M:%S"),
        spelled("%a %d/%m/%Y %H:%M:%S"),
        spelled("%a %b %d %H:%M:%S +0000 %Y"),
        "time\n"
        + "\n".join((TIMES + pd.Timedelta("2h")).strftime("%a %b %d %Y %H:%M:%S GMT+0200")),
        spelled('"%B %d, %Y %H:%M:%S"'),
        spelled("%d %b %Y %H:%M:%S").removeprefix("time\n"),
    ],
)
def test_files_as_people_save_them(content, read):
    np.testing.assert_array_equal(read(content).points, TIMES)


def test_gzip_parquet_years_and_decimal_commas(read):
    np.testing.assert_array_equal(
        read(gzip.compress(CLEAN.encode()), name="t.csv.gz").points, TIMES
    )
    np.testing.assert_array_equal(
        read(pd.DataFrame({"t": TIMES}).to_parquet(), name="t.parquet").points, TIMES
    )
    assert read(CLEAN.replace(",", ";").replace(".", ","), "--time", "SIZE").points.tolist() == [
        1.5,
        2.25,
        3,
    ]
    assert read("t\n1,5\n2,25\n3").points.tolist() == [1.5, 2.25, 3]
    years = read("year\n1851\n1851\n1853\n1860\n1861\n1870").bin("1 year")
    assert years.counts[:3].tolist() == [2, 0, 1] and years.volume[-1] == pytest.approx(1, abs=0.01)


def test_counts_fill_their_window_and_period_ends_close_their_bin(read):
    flags = ["--count", "n", "--window", "2020-01-01", "2020-09-01", "--missing", "zero"]
    assert read("t,n\n2020-04-01,5\n2020-05-01,6", *flags).counts.tolist() == [
        0,
        0,
        0,
        5,
        6,
        0,
        0,
        0,
    ]
    edges = read("t,n\n2020-03-31,5\n2020-06-30,6", "--count", "n").edges
    np.testing.assert_array_equal(edges, pd.date_range("2020", periods=3, freq="QS"))


def test_rows_of_counts_become_bins(read):
    table = "month,n,people\n2020-03-01,7,10\n2020-01-01,5,10\n2020-04-01,,\n2020-06-01,9,20\n"
    counts = read(table, "--count", "n", "--exposure", "people")
    np.testing.assert_array_equal(counts.counts, [5, np.nan, 7, np.nan, np.nan, 9])
    np.testing.assert_allclose(counts.effort[[0, 5]], [310, 600])
    assert read("t,n\n1,1\n2,2\n4,1", "--count", "n", "--missing", "zero").counts.tolist() == [
        1,
        2,
        0,
        1,
    ]


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        ("time\n01/02/2020\n03/04/2020", [], "Row 2.*--day-first"),
        ("time\n13/02/2020\n14/02/2020\n03/14/2020", [], "Row 4.*not day first"),
        ("time\n13/02/20\n14/02/20", [], "Row 2.*--date-format"),
        (CLEAN + "\nsoon,1\n", [], "Row 6.*'soon'.*--date-format"),
        (CLEAN + ",4\n", [], "Row 5"),
        (CLEAN + "2020-04-01T00:00:00Z,4\n", [], "Row 2.*--timezone"),
        (CLEAN + "2020-04-01,4,5\n", [], "Row 5 has more cells"),
        (CLEAN, ["--time", "when"], "no column 'when'"),
        (CLEAN, ["--window", "2020-01-01", "2020-03-01"], "Row 4.*--crop"),
        (CLEAN, ["--count", "size"], "Row 2.*not a count"),
        ("year,n\n2001-02,4\n2002-03,5", ["--count", "n"], "Row 2.*fiscal year"),
        ("a,b\n1,2\n3,4", [], "--time"),
        ('t\n"1,234"\n"2,345"', [], "--decimal"),
        ("t,n\n1,1\n2,2\n4,1", ["--count", "n"], "--missing"),
        ("t,n\n1,1\n2,2\n2,1", ["--count", "n"], "Row 4.*repeats"),
    ],
)
def test_unclear_files_get_the_row_and_the_flag(content, flags, message, read):
    with pytest.raises(ValueError, match=message):
        read(content, *flags)


@pytest.mark.parametrize(
    ("content", "flags"),
    [
        (b"", []),
        (b"time\n", []),
        (b"\xff\xfe\x00t", []),
        (CLEAN.encode(), ["--timezone", "Mars/Base"]),
        (CLEAN.encode(), ["--bins", "often"]),
        (CLEAN.encode(), ["--bins", "1000000000"]),
        (CLEAN.encode(), ["--x", "size"]),
    ],
)
def test_mistakes_show_no_traceback(content, flags, tmp_path):
    (tmp_path / "t.csv").write_bytes(content)
    done = command("fit", tmp_path / "t.csv", "--out", tmp_path / "out", *flags)
    assert done.returncode in (1, 2) and "Error: " in done.stderr and "Traceback" not in done.stderr
    assert not (tmp_path / "out").exists()


def test_help_loads_no_heavy_library():
    code = "import sys, gpcox.cli.main; assert not {'jax', 'numpy', 'pandas'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", code], check=True)
    assert "--day-first" in CliRunner().invoke(main.main, ["fit", "--help"]).output


def test_from_a_file_to_a_report(tmp_path, monkeypatch):
    out = tmp_path / "out"
    done = command(
        "fit",
        ROOT / "data/coal_mining.tsv",
        "--out",
        out,
        "--split",
        "1890",
        "--forecast",
        "10 years",
    )
    assert done.returncode == 0 and not done.stderr, done.stderr
    assert "Window: date from 1851-03-15 to 1962-03-23" in done.stdout
    assert (
        "rate before 1890-01-01 over the rate after: " in done.stdout
        and "can be trusted" in done.stdout
    )
    table, fit = pd.read_csv(out / "rate.csv"), gpcox.load(out / "posterior.nc")
    assert table["observed"].sum() == 191
    np.testing.assert_allclose(table["expected"], fit.expected_counts().mean(axis=0))
    page = (out / "report.html").read_text()
    assert (
        page.count("data:image/png") == 3
        and "http" not in page.replace("base64", " ").split("<img")[0]
    )

    before = {path.name: path.read_bytes() for path in out.iterdir()}

    def interrupt(*_, **__):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(gpcox.plots, "checks", interrupt)
        report.write(dataclasses.replace(fit, seed=5), out, "x", [], None, None)
    assert before == {path.name: path.read_bytes() for path in out.iterdir()}
    report.write(fit, out, "x", [], None, None)
    assert not (out / "forecast.csv").exists()


def test_a_map_with_groups_keeps_text_as_text(tmp_path, rng):
    table = pd.DataFrame(rng.uniform(0, 1, (200, 2)), columns=["lon", "lat"])
    table["kind"] = ["=1+1", "<b>$x^$"] * 100
    table.to_csv(tmp_path / "t.csv")
    flags = ["--x", "lon", "--y", "lat", "--group", "kind", "--kernel", "none", "--draws", 50]
    done = command("fit", tmp_path / "t.csv", "--out", tmp_path, *flags)
    assert done.returncode == 0 and "projected" in done.stdout, done.stderr
    assert set(pd.read_csv(tmp_path / "rate.csv")["group"]) == {"'=1+1", "<b>$x^$"}
    assert "<b>$" not in (tmp_path / "report.html").read_text()


def test_playground_follows_the_mouse(compilations):
    window = Playground(plt.figure())
    canvas = window.figure.canvas

    def mouse(name, x, y, button=1):
        canvas.callbacks.process(
            name, MouseEvent(name, canvas, *window.ax.transData.transform((x, y)), button)
        )

    def click(x, y, button=1):
        mouse("button_press_event", x, y, button)
        mouse("button_release_event", x, y, button)

    def curve(x):
        return np.interp(x, *window.ax.lines[0].get_data())

    click(2, 1)
    assert curve(2) == pytest.approx(1 / 1.04, abs=0.03)
    mouse("button_press_event", 2, 1)
    mouse("motion_notify_event", 7, -2)
    mouse("button_release_event", 7, -2)
    assert curve(7) == pytest.approx(-2 / 1.04, abs=0.05) and abs(curve(2)) < 0.01
    click(7, -2, button=3)
    assert curve(7) == 0
    for x in range(1, 10):
        click(x, x / 4 - 1)
    assert not compilations
    window.maximise()
    assert window.sliders["lengthscale"].val > 4 and window.sliders["noise"].val < 0.1
    window.mode.set_active(1)
    window.sliders["lengthscale"].set_val(1.0)
    compilations.clear()
    for x in (1, 1.4, 1.8, 2.2, 2.6):
        click(x, 0.5 * window.ax.get_ylim()[1])
    assert curve(2) > 1.5 * curve(8) and not compilations
