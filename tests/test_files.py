"""Saved fits, and the user's own files: nothing may be lost."""

import json
import pickle
import subprocess
import sys
import threading
import warnings
import zipfile
import zoneinfo
from concurrent.futures import ThreadPoolExecutor

import arviz as az
import h5py
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
import threadpoolctl
import xarray as xr
from click.testing import CliRunner
from conftest import ROOT
from format1_answers import answers

import gpcox
from gpcox import Counts, CoxProcess, Events
from gpcox import kernels as k
from gpcox.cli import folder, main
from gpcox.files import schema

EDGES = np.arange(21.0)
DATA = Counts(np.random.default_rng(0).poisson(9, 20), EDGES)
FIXTURES = zipfile.ZipFile(ROOT / "tests" / "fixtures" / "format1.zip")


def reloaded(fit, tmp_path):
    fit.save(tmp_path / "fit.nc")
    return gpcox.load(tmp_path / "fit.nc")


def script(code, *arguments):
    done = subprocess.run(
        [sys.executable, "-c", code, *arguments], capture_output=True, text=True, timeout=200
    )
    return done.returncode, done.stdout + done.stderr


@pytest.mark.parametrize("name", [n[:-3] for n in FIXTURES.namelist() if n.endswith(".nc")])
def test_format_1_keeps_its_answers_also_when_saved_again(name, tmp_path):
    old, stored = (
        gpcox.load(FIXTURES.extract(f"{name}.nc", tmp_path)),
        np.load(FIXTURES.open(f"{name}.npz")),
    )
    for fit in (old, reloaded(old, tmp_path)):
        found = answers(fit)
        assert found.keys() == stored.keys() and str(fit)
        for key, values in found.items():
            # Stored latents may be single, and transforms round them differently by version.
            rounding = 1e-6 * np.abs(stored[key]).max() * key.startswith("part")
            np.testing.assert_allclose(values, stored[key], 1e-6, 1e-9 + rounding, err_msg=key)


def test_a_loaded_fit_can_be_refitted(tmp_path, rng):
    months = pd.date_range("2020", periods=25, freq="MS")
    raster = xr.DataArray(rng.normal(size=24), {"time": months[:-1]})
    kernel = 2 * k.Matern32(dist.TruncatedNormal(0.1, 0.05, low=0), pd.Timedelta("90D"))
    terms = {
        "r": raster,
        "kind": list("ab") * 12,
        "law": gpcox.Step(months[9]),
        "z": np.arange(24) % 3,
    }
    options = {
        "coefficients": {"z": dist.StudentT(4.0, 0, 0.5)},
        "observation": gpcox.Background(0.01),
    }
    fit = CoxProcess(Counts(rng.poisson(9, 24), months), kernel, covariates=terms, **options).fit(
        "map"
    )
    again = reloaded(fit, tmp_path)
    np.testing.assert_allclose(again.model.fit("map").expected_counts(), fit.expected_counts())
    assert again.model.with_data(again.model.simulate()[0]).data.shape == (24,)
    assert gpcox.compare({"saved": reloaded(CoxProcess(DATA, False).fit(), tmp_path)}, 2).shape == (
        1,
        3,
    )


def test_a_fit_with_the_users_own_function_answers_but_has_no_model(tmp_path):
    fit = CoxProcess(DATA, False, covariates={"c": np.sin}).fit()
    again = reloaded(fit, tmp_path)
    np.testing.assert_array_equal(again.rate([3.3, 7.1]), fit.rate([3.3, 7.1]))
    assert again.model is None
    with pytest.raises(ValueError, match="covariates="):
        again.forecast(2)


def test_every_kind_of_the_format_is_documented():
    page = (ROOT / "docs" / "file-format.md").read_text()
    for kind in schema.KINDS:
        row = next((line for line in page.splitlines() if line.startswith(f"| `{kind}` |")), "")
        assert kind[0].isupper() or all(f"`{key}`" in row for key in schema.keys(kind)), kind


def test_a_file_is_named_arrays_that_need_no_gpcox(coal, tmp_path):
    coal.save(tmp_path / "fit.nc")
    with h5py.File(tmp_path / "fit.nc") as file:
        description = json.loads(file["gpcox"].attrs["description"])
        np.testing.assert_array_equal(file["gpcox/parameters.scale"], coal.parameters["scale"])
    assert [term["rows"]["term"]["component"] for term in description["terms"]] == [
        "intercept",
        "gp",
    ]


@pytest.mark.parametrize(
    "events",
    [
        lambda: Events(
            ["2021-03-20", "2021-04-02"] * 9, timezone=zoneinfo.ZoneInfo("Europe/Paris")
        ),
        lambda: Events(np.array(["0001-01-01", "0040-06-01", "0090-01-01"], "M8[D]")),
        lambda: Events(np.array(["-0300-01-01", "-0100-06-01", "0090-01-01"], "M8[D]")),
    ],
)
def test_any_dates_are_saved(events, tmp_path):
    fit = CoxProcess(events(), False).fit()
    again = reloaded(fit, tmp_path)
    np.testing.assert_array_equal(again.data.edges, fit.data.edges)
    assert str(again) == str(fit)


@pytest.mark.parametrize(
    "name", ["bin_start", "", "a/b", "a.b", "é $ü", ".", "a_axis", "time", "x\0"]
)
def test_a_covariates_name_is_saved_or_refused_before_the_fit(name, tmp_path):
    try:
        model = CoxProcess(DATA, False, covariates={name: EDGES[1:] % 2})
    except ValueError as error:
        assert "cannot be called" in str(error)
        return
    fit = model.fit()
    np.testing.assert_array_equal(reloaded(fit, tmp_path).parameters[name], fit.parameters[name])
    assert len(az.from_netcdf(tmp_path / "fit.nc")["posterior"].data_vars) == 2


def test_any_zeroed_block_is_refused_or_harmless(tmp_path):
    fit, path = CoxProcess(DATA).fit(draws=100), tmp_path / "fit.nc"
    fit.save(path)
    whole, opened = path.read_bytes(), 0
    for start in range(0, len(whole), 4096):
        block = whole[start : start + 4096]
        path.write_bytes(whole[:start] + bytes(len(block)) + whole[start + 4096 :])
        try:
            again = gpcox.load(path)
        except ValueError as error:
            assert "damaged" in str(error)
        else:
            opened += any(block)
            np.testing.assert_array_equal(again.rate([3.0, 25.0]), fit.rate([3.0, 25.0]))
    assert opened == 0


FULL_DISK = """
import os, resource, signal, sys, numpy as np, gpcox
fit = gpcox.CoxProcess(gpcox.Counts([3, 5, 4], [0, 1, 2, 3]), False).fit()
if sys.argv[2] == "kill":
    os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
else:
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
try:
    fit.save(sys.argv[1])
except OSError:
    print("refused", round(fit.total().mean))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs nameless files")
@pytest.mark.parametrize(("how", "outcome"), [("limit", (0, "refused 12\n")), ("kill", (-9, ""))])
def test_a_failed_write_leaves_the_fit_and_the_earlier_file(how, outcome, tmp_path):
    (tmp_path / "fit.nc").write_text("earlier")
    assert script(FULL_DISK, tmp_path / "fit.nc", how) == outcome
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


def test_fits_and_models_are_pickled(coal):
    again = pickle.loads(pickle.dumps(coal))
    np.testing.assert_array_equal(again.rate(["1990"]), coal.rate(["1990"]))
    np.testing.assert_array_equal(again.model.fit().parameters["scale"], coal.parameters["scale"])


FORK = """
import multiprocessing, warnings, gpcox
warnings.simplefilter("ignore")
model = gpcox.CoxProcess(gpcox.Counts([3, 5, 4], [0, 1, 2, 3]), False)
model.fit("nuts", draws=400)

def work(method):
    try:
        return round(model.fit(method).total().mean)
    except RuntimeError as error:
        return str(error)

with multiprocessing.get_context("fork").Pool(1) as pool:
    print(pool.map(work, ["mgvi", "nuts"]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
@pytest.mark.slow
def test_a_forked_child_fits_in_numpy_and_refuses_jax():
    status, printed = script(FORK)
    assert status == 0 and "[12, " in printed and "forked process" in printed


def test_nothing_outlives_a_fit_and_the_first_to_end_leaves_the_other_its_limit():
    def state():
        return np.geterr(), list(warnings.filters), threadpoolctl.threadpool_info()

    CoxProcess(DATA).fit()
    before, entered, leave = state(), threading.Event(), threading.Event()

    def first():
        with gpcox.backend.cores.quiet():
            entered.set()
            leave.wait()

    with ThreadPoolExecutor(1) as pool:  # its thread outlives its fit
        done = pool.submit(first)
        entered.wait()
        with gpcox.backend.cores.quiet():
            leave.set()
            done.result()
            assert {i["num_threads"] for i in state()[2] if i["user_api"] == "blas"} == {1}
        CoxProcess(DATA).fit()
        assert state() == before


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Runs `gpcox fit`, and returns its result and whether it got as far as fitting."""
    (tmp_path / "table.csv").write_text("t,n\n" + "\n".join(f"{i},{5 + i % 3}" for i in range(20)))
    fits, fit = [], CoxProcess.fit
    monkeypatch.setattr(CoxProcess, "fit", lambda *a, **o: fits.append(1) or fit(*a, **o))
    monkeypatch.setattr(main, "_use_compilation_cache", lambda: None)
    monkeypatch.setattr(main.signal, "signal", lambda *_: None)

    def run(*flags):
        fits.clear()
        arguments = [
            tmp_path / "table.csv",
            "--count",
            "n",
            "--kernel",
            "none",
            "--out",
            tmp_path / "out",
        ]
        return CliRunner().invoke(main.main, ["fit", *map(str, arguments), *flags]), bool(fits)

    return run


@pytest.mark.parametrize("name", ["rate.csv", "report.html", "rate.png", "posterior.nc"])
def test_the_command_keeps_the_users_own_file(name, command, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / name).write_text("mine")
    result, fitted = command()
    assert result.exit_code == 1 and f"{name} is not from gpcox" in result.output and not fitted
    assert [path.read_text() for path in (tmp_path / "out").iterdir()] == ["mine"]


def test_the_command_replaces_its_own_files_unless_they_were_edited(command, tmp_path):
    out = tmp_path / "out"
    assert command("--forecast", "3")[0].exit_code == 0
    (out / "map.png").write_text("mine")
    original = (out / "forecast.csv").read_bytes()
    (out / "forecast.csv").write_bytes(original + b"my note")
    result, fitted = command()
    assert "forecast.csv was changed" in result.output and not fitted
    (out / "forecast.csv").write_bytes(original)
    assert command()[0].exit_code == 0 and not (out / "forecast.csv").exists()
    assert (out / "map.png").read_text() == "mine"


def test_a_file_that_appears_during_the_fit_costs_neither_it_nor_the_results(
    command, tmp_path, monkeypatch
):
    def meddle(fit, path, save=gpcox.Posterior.save):
        (tmp_path / "out" / "rate.csv").write_text("mine")
        save(fit, path)

    monkeypatch.setattr(gpcox.Posterior, "save", meddle)
    assert "The new results are in" in command()[0].output
    assert (tmp_path / "out" / "rate.csv").read_text() == "mine"
    assert gpcox.load(next((tmp_path / "out").glob("results-*/posterior.nc"))).draws == 1000


def test_a_read_only_folder_is_refused_before_the_fit(command, monkeypatch):
    def refuse(**_):
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr(folder.tempfile, "TemporaryFile", refuse)  # root may write anywhere
    result, fitted = command()
    assert "Cannot write in" in result.output and not fitted
