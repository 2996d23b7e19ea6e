"""Files as people save them, and as agencies publish them. Their values are invented."""

import gzip
import re
import shlex
from types import SimpleNamespace

import geopandas
import numpy as np
import pandas as pd
import polars
import pyarrow
import pytest
import shapely
from conftest import ROOT

import gpcox
from gpcox.cli import flags as flag_table
from gpcox.cli import main

FILES = ROOT / "tests" / "files"
TIMES = pd.to_datetime(["2020-01-03 04:05:06", "2020-02-01 12:00:00", "2020-03-25 23:59:01"])
CLEAN = "time,size\n2020-01-03T04:05:06,1.5\n2020-02-01T12:00:00,2.25\n2020-03-25T23:59:01,3\n"


@pytest.fixture
def read(tmp_path):
    def read(content, *flags, name="table.csv"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        context = main.fit.make_context("fit", [str(path), "--out", "unused", *flags])
        try:
            return main.read(SimpleNamespace(**context.params))[0]
        except ValueError as error:
            raise ValueError(flag_table.spelled(str(error))) from None

    return read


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


@pytest.fixture
def published(read):
    return lambda name, flags="": read((FILES / name).read_bytes(), *shlex.split(flags), name=name)


MAP, CASES = "--x longitude --y latitude", "--count cases"
SKIP = " --skip-unreadable"


@pytest.mark.parametrize(
    ("name", "flags", "remedy", "events", "bins", "start"),
    [
        ("town_map.csv", MAP, "", 60, None, None),
        ("worldwide.csv", MAP, "", 300, None, None),
        ("null_island.csv", MAP, "Row 22.*3 such rows.*(--skip-unreadable)", 197, None, None),
        ("dates_only_two_days.csv", "", "", 300, 2, "2022-06-01"),
        ("year_month_day.csv", "--count births", "", 4611, 90, "2021-01-01"),
        ("year_and_week.csv", CASES, "", 7518, 105, "2019-12-30"),
        ("iso_week.csv", CASES, "", 7518, 105, "2019-12-30"),
        ("iso_week.csv", CASES + " --date-format %G-W%V", "", 7518, 105, "2019-12-30"),
        ("year_week_dash.csv", CASES, "", 7518, 105, "2019-12-30"),
        ("year_week_first12.csv", CASES, "", 869, 12, "2019-12-30"),
        ("epoch_seconds.csv", "", "", 200, None, "2023-01-01"),
        ("epoch_seconds.csv", "--date-format %s", "", 200, None, "2023-01-01"),
        ("second_60.csv", "", "", 100, None, None),
        ("hourly_autumn.csv", "--count n --timezone Europe/Berlin", "", 3505, 168, "2021-10-28"),
        ("counts_without_flag.csv", "", "(--count cases)", 4187, 90, "2021-01-01"),
        ("cumulative.csv", CASES, "never fall.*?(--cumulative)", 1890, 90, "2021-01-01"),
        ("daily_then_weekly.csv", CASES, "spacing.*?(--period-end)", 2844, None, "2022-01-03"),
        ("week_ending.csv", CASES, "", 2828, 40, "2022-01-02"),
        ("month_last_business_day.csv", "--count y", "", 10855, 36, "2019-01-01"),
        ("blank_dates.csv", "", "Row 19.*4 such rows.*(--skip-unreadable)", 196, None, None),
        (
            "blank_coordinates.csv",
            MAP + " --box -3.2 -2.8 53.9 54.1 --crop",
            "Row 22.*(--skip-unreadable)",
            196,
            None,
            None,
        ),
        ("negative_correction.csv", CASES, "Row 42.*(--skip-unreadable)", 1871, 90, "2021-01-01"),
        ("suppressed.csv", CASES, "", 634, 90, "2021-01-01"),
        ("total_row.csv", CASES, "", 4065, 20, "2000-01-01"),
        ("several_rows_per_date.csv", "--count n", "(--add-rows)", 1270, 40, "2022-01-01"),
        ("workbook.xlsx", CASES, "", 4065, 20, "2000-01-01"),
        ("points.geojson", "", "", 60, None, None),
        ("bursts.csv", "", "", 419, None, None),
    ],
)
def test_published_forms(name, flags, remedy, events, bins, start, published):
    if remedy:
        with pytest.raises(ValueError, match=remedy) as refusal:
            published(name, flags)
        flags += " " + re.search(remedy, str(refusal.value))[1]
    data = published(name, flags)
    counts = data.bin() if isinstance(data, gpcox.Events) else data
    assert np.nansum(counts.counts) == events
    assert bins is None or counts.shape == (bins,)
    assert start is None or str(counts.edges[0]).startswith(start)


def test_what_the_rows_of_those_files_mean(published):
    hours = pd.DatetimeIndex(published("date_and_hhmm.csv").points).hour
    assert ((hours >= 11) & (hours < 15)).sum() == 286
    assert len(published("suppressed.csv", CASES).ranges) == 14
    assert "Total" in str(published("total_row.csv", CASES))
    assert "4 rows" in str(published("blank_dates.csv", SKIP))
    uneven = published("daily_then_weekly.csv", CASES + " --period-end")
    assert (uneven.counts / uneven.effort)[-12:].mean() == pytest.approx(20, abs=1.5)
    wide = published("wide_dates.csv", "--cumulative")
    assert wide.shape == (3, 40) and wide.counts[0, :3].tolist() == [11, 2, 11]
    masked, trials = (pd.read_csv(FILES / f"{n}.csv") for n in ("masked_times", "silent_trials"))
    with pytest.raises(ValueError, match="missing"):
        gpcox.Events(np.ma.masked_equal(masked["time"].to_numpy(), 99999))
    labels = pd.Categorical(trials["trial"], range(10))
    assert gpcox.Events(trials["time"], (0, 1), trials=labels).trials == 10


@pytest.mark.parametrize(
    ("content", "flags", "first"),
    [
        ("t\n20200101T120000Z\n20200102T120000Z", "--timezone Asia/Tokyo", "2020-01-01 21:00"),
        ("t\n2020-01-01 04:00 PST\n2020-07-01 04:00 PDT", "", "2020-01-01T12:00"),
        ("t\n01/02/55\n03/04/56", "--date-format %d/%m/%y", "1955-02-01"),
        ("date\n43831\n43840.5", "", "2020-01-01"),
        ("time,n\nUTC,count\n2020-01-01,3\n2020-01-09,3", "", "2020-01-01"),
        ("t\n2018-11-04\n2018-11-09", "--timezone America/Sao_Paulo", "2018-11-04 01:00"),
        ("MMWR year,MMWR week\n2014,53\n2015,1", "", "2014-12-28"),
        ('t\tsize\n2020-01-01\t"5\n2020-01-02\t6\n2020-01-09\t7"x', "", "2020-01-01"),
        ('id,t,note\n#1,2020-01-01,"a\nb"\n#2,2020-01-05,' + "x" * 140_000, "", "2020-01-01"),
    ],
    ids=range(9),
)
def test_dates_in_every_spelling(content, flags, first, read):
    events = read(content, *shlex.split(flags))
    assert str(events.points[0]).startswith(first) and len(events) == 2 + ("size" in content)


def test_any_data_frame_gives_the_same(rng):
    days = pd.date_range("2020", periods=30, tz="Europe/Paris")
    table = pd.DataFrame({"day": days, "n": rng.poisson(9, 30)})
    arrow = pyarrow.Table.from_pandas(table)
    for source in (table, table.set_index("day"), arrow, polars.from_arrow(arrow)):
        counts = gpcox.read(source, count="n")
        assert (counts.edges[:-1] == days).all() and (counts.counts == table["n"]).all()
    assert gpcox.Events(arrow["day"]).frame.axes[0].zone == "Europe/Paris"
    assert (gpcox.Counts(table["n"], table["day"]).edges == counts.edges).all()
    months = pd.DataFrame({"month": pd.period_range("2020", periods=3, freq="M"), "n": [3, 1, 2]})
    assert gpcox.read(months, count="n").effort.tolist() == [31, 29, 31]


def test_running_totals_lose_no_event_in_silence():
    days = pd.to_datetime([f"2020-01-0{day}" for day in (1, 2, 4, 5, 8, 9)])
    table = pd.DataFrame({"date": days, "n": [1, 3, 13, 14, 34, 35]})
    filled = gpcox.read(table, count="n", cumulative=True, missing="zero")
    assert filled.counts.tolist() == [1, 2, 0, 10, 1, 0, 0, 20, 1]
    assert "30 events" in str(gpcox.read(table, count="n", cumulative=True, missing="unobserved"))


def test_only_a_clock_is_joined_to_the_date(rng):
    days = (pd.Timestamp("2020") + pd.to_timedelta(rng.integers(30, size=99), "D")).astype(str)
    table = pd.DataFrame({"date": days, "response_time": rng.integers(3, 40, 99)})
    assert gpcox.read(table).ticks == ("1 day",)


def test_a_window_has_its_effect_or_is_refused(rng):
    days = pd.date_range("2020-01-01", periods=12)
    table = pd.DataFrame({"date": days, "x": rng.random(12), "y": rng.random(12), "n": 3, "m": 4})
    assert len(gpcox.read(table, x="x", y="y", window=("2020", "2020-01-05"), crop=True)) == 5
    assert gpcox.read(table, count="n", window=("2020-01-03", None), crop=True).shape == (10,)
    with pytest.raises(ValueError, match="region= needs"):
        gpcox.read(table, region=((0, 1), (0, 1)))
    with pytest.raises(ValueError, match="marks= has no meaning"):
        gpcox.read(table, count="n", marks="x")
    gapped = gpcox.read(table.drop(3), count="n", exposure="m", missing="zero")
    assert gapped.counts[3] == 0 and gapped.effort[3] == 4


def test_months_by_name_and_period_ends_in_any_spelling(read):
    table = "month,count,b\nJan 2020,5,1\nFeb 2020,4,2\nMar 2020,7,3"
    assert read(table, "--count", "count", "--count", "b").counts.tolist() == [[1, 2, 3], [5, 4, 7]]
    years = read("Year ending,n\nMar 2000,5\nMar 2001,4\nMar 2002,7", "--count", "n")
    assert str(years.edges[0]).startswith("1999-04-01")
    weeks = read("WeekEnding,n\n2022-01-08,5\n2022-01-15,4", "--count", "n")
    assert str(weeks.edges[0]).startswith("2022-01-02")


def test_regions_with_a_row_for_each_period():
    boxes = [shapely.box(i, 50, i + 1, 51) for i in range(3)]
    rows = {"name": list("abc") * 4, "year": np.repeat(range(2019, 2023), 3), "n": range(5, 17)}
    table = geopandas.GeoDataFrame(rows, geometry=boxes * 4, crs=4326).rename_geometry("geom")
    old, new = (gpcox.read(part, count="n", key="name") for part in (table[:6], table[6:]))
    model = gpcox.CoxProcess(old, False)
    assert np.isfinite(model.prior(5).growth_rate().draws).all()
    assert model.extended(new).data.counts[0].tolist() == [5, 8, 11, 14]
