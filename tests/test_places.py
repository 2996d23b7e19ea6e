"""Degrees, coordinate systems and GIS objects, against areas and places that are known."""

import geopandas
import numpy as np
import pandas as pd
import pytest
import rioxarray
import shapely
import xarray as xr
from click.testing import CliRunner

import gpcox
from gpcox import Counts, CoxProcess, Events, kernels, plots
from gpcox.cli import main

GLOBE = 510.066e6  # km²
UTM, WEST, SOUTH = "EPSG:32632", 580_000, 674_000


def band(south, north, width=360):
    return GLOBE * np.diff(np.sin(np.radians([south, north])))[0] / 2 * width / 360


@pytest.mark.parametrize("spread", [1e-4, 0.01, 1, 15])
def test_a_default_window_in_degrees_holds_its_events(spread, rng):
    for centre in rng.uniform((-170, -40), (170, 40), (8, 2)):
        assert len(Events(centre + spread * rng.uniform(-2, 2, (30, 2)), lonlat=True)) == 30


@pytest.mark.parametrize(
    "window",
    [
        ((-180, 180), (-30, 30)),
        ((170, 190), (0, 20)),
        ((0, 360), (80, 90)),
        ((-125, -65), (24, 50)),
    ],
)
def test_areas_are_true_anywhere(window, rng):
    points = np.r_[rng.uniform(*np.transpose(window), (50, 2)), [[window[0][0] + 1, -45]]]
    events = Events(points, window, lonlat=True, crop=True)
    assert events.window.polygon.area == pytest.approx(
        band(*window[1], np.ptp(window[0])), rel=0.01
    )
    np.testing.assert_allclose(
        np.sort(events.points, axis=0), np.sort(points[:50], axis=0), atol=1e-6
    )
    assert f"latitude from {window[1][0]} to {window[1][1]}" in repr(events) or window[1][1] == 90
    assert plots.mean_map(CoxProcess(events, False).fit(draws=20)).collections


def test_regions_and_grids_of_the_whole_world():
    lon, lat = np.arange(-180, 181, 45), np.arange(-90, 91, 30)
    boxes = [shapely.box(x, y, x + 45, y + 30) for x in lon[:-1] for y in lat[:-1]]
    areas = np.tile([band(y, y + 30, 45) for y in lat[:-1]], 8)
    regions = Counts.in_regions(np.ones(48), boxes, lonlat=True)
    np.testing.assert_allclose(regions.volume, areas, rtol=0.01)
    grid = Counts(np.ones((8, 6)), (lon, lat), lonlat=True)
    np.testing.assert_allclose(grid.volume.ravel(), areas, rtol=0.01)


def test_longitude_wraps(rng):
    events = Events(rng.uniform((-180, -60), (180, 60), (300, 2)), lonlat=True)
    prior = CoxProcess(events, kernels.Matern32(1.0, 3000.0)).prior(500)
    east, west, away = np.log(prior.rate([[179, 0], [-179, 0], [0, 0]])).T
    assert np.std(east - west) < 0.2 and np.std(east - away) == pytest.approx(2**0.5, rel=0.15)


@pytest.fixture
def park(rng, tmp_path):
    """Nests that are e times as dense on the high ground, with the park in another system."""
    x, y = WEST + np.arange(50, 4000, 100), SOUTH + np.arange(2950, 0, -100)
    high = xr.DataArray(1.0 * (x > WEST + 2000) + 0 * y[:, None], {"y": y, "x": x}).rio.write_crs(
        UTM
    )
    points = rng.uniform((WEST, SOUTH), (WEST + 4000, SOUTH + 3000), (3000, 2))
    area = shapely.Point(WEST + 2000, SOUTH + 1500).buffer(1400)
    points = points[(points[:, 0] > WEST + 2000) | (rng.random(3000) < 1 / np.e)]
    nests = geopandas.GeoSeries(shapely.points(points), crs=UTM).clip(area.buffer(-1))
    high.rio.clip([area]).rio.to_raster(tmp_path / "high.tif")
    geopandas.GeoSeries([area], crs=UTM).to_crs(4326).to_file(tmp_path / "park.gpkg")
    return nests, area, high


@pytest.mark.parametrize("crs", [UTM, "EPSG:4326"])
def test_systems_are_reconciled_and_kept(crs, park, tmp_path):
    nests, area, high = park
    events = Events(nests.to_crs(crs), tmp_path / "park.gpkg")
    assert events.window.polygon.area * (1 if crs == UTM else 1e6) == pytest.approx(area.area, 0.01)
    clipped = rioxarray.open_rasterio(tmp_path / "high.tif", masked=True)
    clipped = clipped.rio.pad_box(*high.rio.bounds())
    fit = CoxProcess(events, False, covariates={"high": clipped}).fit(draws=100)
    assert fit.parameters["high"].mean() == pytest.approx(1, abs=0.15)
    cells = fit.to_geopandas()
    assert cells.crs == crs and cells.to_crs(UTM).area.sum() == pytest.approx(area.area, rel=0.01)
    assert fit.to_raster().rio.crs == crs


def test_one_command_gives_a_geotiff_that_lines_up(park, tmp_path):
    nests, _, high = park
    nests.to_crs(4326).to_file(tmp_path / "nests.geojson")
    high.rio.to_raster(tmp_path / "high.tif")
    flags = [
        "--region",
        tmp_path / "park.gpkg",
        "--factor",
        tmp_path / "high.tif",
        "--kernel",
        "none",
    ]
    flags = ["fit", tmp_path / "nests.geojson", "--out", tmp_path / "out", "--draws", 50, *flags]
    done = CliRunner().invoke(main.main, list(map(str, flags)), catch_exceptions=False)
    assert done.exit_code == 0, done.output
    rate = rioxarray.open_rasterio(tmp_path / "out" / "rate.tif")[0]
    assert rate.rio.crs == UTM and rate.rio.transform() == high.rio.transform()
    assert rate[15, 25] / rate[15, 14] == pytest.approx(np.e, rel=0.15) and rate[0, 0].isnull()


def test_one_command_gives_the_risk_of_named_regions(tmp_path):
    boxes = [shapely.box(i, 0, i + 1.01, 1) for i in range(4)]  # they overlap a little
    zones = geopandas.GeoDataFrame({"code": ["01", "02", "03", "04"]}, geometry=boxes, crs=UTM)
    zones.to_file(tmp_path / "zones.shp")
    table = pd.DataFrame({"zone": [4, 1, 3, 2], "seen": [2000, 500, 1000, 1000], "due": 1000})
    table.to_excel(tmp_path / "cases.xlsx", index=False)
    flags = ["--regions", tmp_path / "zones.shp", "--count", "seen", "--expected", "due"]
    flags = ["fit", tmp_path / "cases.xlsx", "--out", tmp_path / "out", "--draws", 100, *flags]
    done = CliRunner().invoke(main.main, list(map(str, flags)), catch_exceptions=False)
    assert "It is highest in 04" in done.output, done.output
    found = geopandas.read_file(tmp_path / "out" / "regions.gpkg")
    assert found.crs == UTM and found["region"].tolist() == zones["code"].tolist()
    np.testing.assert_allclose(found["risk"], [0.5, 1, 1, 2], rtol=0.04)
    assert found["exceedance"].iloc[[0, 3]].tolist() == [0, 1]


def test_a_missing_point_is_named_and_a_missing_extra_too(monkeypatch):
    with pytest.raises(ValueError, match="Row 1"):
        Events(geopandas.GeoSeries([shapely.Point(0, 0), None]))
    monkeypatch.setitem(__import__("sys").modules, "geopandas", None)
    with pytest.raises(ImportError, match=r"\[gis\]"):
        gpcox.data.gis.require("geopandas")
