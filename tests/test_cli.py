import dataclasses
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from conftest import ROOT
from matplotlib import pyplot as plt
from matplotlib.backend_bases import MouseEvent

import gpcox
from gpcox.cli import main, report
from gpcox.cli.playground import Playground

CLEAN = "time,size\n2020-01-03T04:05:06,1.5\n2020-02-01T12:00:00,2.25\n2020-03-25T23:59:01,3\n"


def command(*arguments):
    return subprocess.run(
        [sys.executable, "-m", "gpcox", *map(str, arguments)], capture_output=True, text=True
    )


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
        report.write(dataclasses.replace(fit, seed=5), out, report.Asked("x", []))
    assert before == {path.name: path.read_bytes() for path in out.iterdir()}
    report.write(fit, out, report.Asked("x", []))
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


def test_rows_with_an_empty_count_are_forecast_with_their_covariate(tmp_path, rng):
    heat = np.r_[rng.normal(size=58), -2, 2]
    counts = np.r_[rng.poisson(50 * np.exp(0.5 * heat[:58])), np.nan, np.nan]
    table = pd.DataFrame({"day": pd.date_range("2024", periods=60), "n": counts, "heat": heat})
    table.to_csv(tmp_path / "t.csv", index=False)
    flags = [
        "--count",
        "n",
        "--covariate",
        "heat",
        "--kernel",
        "none",
        "--out",
        str(tmp_path / "o"),
    ]
    done = CliRunner().invoke(main.main, ["fit", str(tmp_path / "t.csv"), *flags])
    assert "forecast total from 2024-02-28 to 2024-03-01" in done.output
    ahead, means = pd.read_csv(tmp_path / "o" / "forecast.csv"), 50 * np.exp([-1, 1])
    np.testing.assert_allclose(ahead["high"] - ahead["low"], 4 * np.sqrt(means), rtol=0.25)
