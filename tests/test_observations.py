import datetime
import zoneinfo

import numpy as np
import pandas as pd
import pytest
import shapely

import gpcox
from gpcox import Counts, Events


def test_coal_data():
    events = gpcox.datasets.coal_mining()
    assert len(events) == 191
    assert [str(d)[:10] for d in events.points[[0, -1]]] == ["1851-03-15", "1962-03-22"]
    years = events.bin("1 year")
    assert years.counts[:4].tolist() == [4, 5, 4, 1]
    assert years.volume[-1] * 365.2425 == pytest.approx(81)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Counts([1, -2], [0, 1, 2]), "row 1 is -2"),
        (lambda: Counts([1.5, 2], [0, 1, 2]), "whole numbers"),
        (lambda: Counts([np.inf, 2], [0, 1, 2]), "whole numbers"),
        (lambda: Counts([1, 2], [0, 2, 1]), "increasing"),
        (lambda: Counts([1, 2], [0, 1]), "shape"),
        (lambda: Counts([1, 2], [0, 1, 2], exposure=[1, 0]), "row 1.*no exposure"),
        (lambda: Counts([1, 2], [0, 1, 2], exposure=[np.nan, 1]), "exposure in row 0"),
        (lambda: Counts([1, 2], [0, 1, 2], live_time=[1, 3]), "cannot exceed"),
        (lambda: Events([1, np.nan], (0, 2)), "Row 1.*not finite"),
        (lambda: Events([1.0]), "Give one"),
        (lambda: Events([1.0], (2, 0)), "end after"),
        (lambda: Events([1.0], [(0, 2), (1, 3)]), "overlap"),
        (lambda: Events([[1.0, 1.0]], (0, 2)), "2-dimensional"),
        (lambda: Events(["2020-01-01", "soon"]), "Row 1.*'soon'"),
        (lambda: Events([[10, 120], [11, 121]], lonlat=True), "longitude first"),
        (lambda: Events([1, 2], groups=["a"]), "2 labels"),
        (lambda: Events([1, 5]).bin([0, 2]), "miss 1 events"),
        (
            lambda: Counts.in_regions([1, 1], [shapely.box(0, 0, 2, 2), shapely.box(1, 1, 3, 3)]),
            "overlap",
        ),
    ],
)
def test_bad_data_are_refused(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_an_event_outside_the_window_is_named_or_counted():
    dates, window = ["2020-03-01", "2022-01-01"], ("2020-01-01", "2021-01-01")
    with pytest.raises(ValueError, match="row 1, at 2022-01-01"):
        Events(dates, window)
    cropped = Events(dates, window, crop=True)
    assert (len(cropped), cropped.left_out) == (1, 1)


@pytest.mark.parametrize("start", [0.0, 1234.5])
def test_ticks_of_a_fast_clock_land_in_their_own_bins(start):
    ticks = start + np.arange(3001) / 30_000
    counts = Events(ticks, (ticks[0], ticks[-1])).bin(3000).counts
    assert counts.tolist() == [1] * 2999 + [2]


@pytest.mark.parametrize("seed", range(8))
def test_binning_keeps_events_and_measure(seed):
    rng = np.random.default_rng(seed)
    ndim = 1 + seed % 3
    window = [np.sort(rng.uniform(0, 1, 6)).reshape(3, 2) for _ in range(ndim)]
    points = np.column_stack([rng.choice(w.ravel(), 50) for w in window])  # all on borders
    data = Events(points, window if ndim > 1 else window[0]).bin(int(rng.integers(1, 9)))
    assert np.nansum(data.counts) == data.counts[data.observed].sum() == 50
    assert data.volume.sum() == pytest.approx(np.prod([np.diff(w).sum() for w in window]))


def test_every_kind_of_date_gives_the_same_instants():
    zone = zoneinfo.ZoneInfo("Europe/Berlin")
    local = [datetime.datetime(2021, 3, day, 12, 0, 7, tzinfo=zone) for day in (20, 27, 28, 30)]
    index = pd.DatetimeIndex(local)
    forms = [
        local,
        pd.Series(index),
        [t.isoformat() for t in local],
        index.tz_convert(None).to_numpy(),
    ]
    for form in forms:
        np.testing.assert_allclose(Events(form).x, Events(index).x)
    days = Events(index).bin("1 day")
    assert np.diff(days.cuts[0]).min() * 24 == pytest.approx(23)
    assert (days.edges.hour == 0).all()


def test_calendar_months_have_their_true_lengths():
    events = Events(["2020-01-15", "2020-04-02"], ("2020-01-01", "2020-05-01"), unit="day")
    np.testing.assert_allclose(events.bin("1 month").volume, [31, 29, 31, 30])


def test_polygons_keep_their_area():
    ring = shapely.Point(0, 0).buffer(1).difference(shapely.Point(0.2, 0).buffer(0.4))
    for window in (ring, ring.__geo_interface__):
        assert Events([[0.9, 0]], window).bin(7).volume.sum() == pytest.approx(ring.area)
    with pytest.raises(ValueError, match="outside"):
        Events([[0.2, 0]], ring)


@pytest.mark.parametrize("west", [10.0, 179.5])
def test_degrees_become_kilometres(west):
    events = Events([[west, 60], [(west + 181) % 360 - 180, 60], [west, 61]], lonlat=True)
    distances = sorted(np.linalg.norm(events.x - np.roll(events.x, 1, 0), axis=1))
    np.testing.assert_allclose(distances[:2], [55.8, 111.4], rtol=2e-3)
    assert events.window.polygon.area == pytest.approx(55 * 111.4, rel=0.01)
