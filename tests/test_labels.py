"""Labelled and masked inputs, in any order and container."""

import datetime

import numpy as np
import pandas as pd
import pytest
import shapely
import xarray as xr

import gpcox
from gpcox import Counts, CoxProcess, Events

DAYS = pd.date_range("2020-01-01", periods=61)
EDGES = np.arange(11.0)


def test_groups_are_matched_by_label_in_counts_and_exposure():
    people = pd.DataFrame([[1e4] * 10, [1e6] * 10], index=["east", "west"])
    data = Counts(people / 100, EDGES, exposure=people, groups=["west", "east"])
    fit = CoxProcess(data, False).fit()
    for group in ("west", "east"):
        assert fit.mean_rate(group=group).mean == pytest.approx(0.01, rel=0.01)


@pytest.mark.parametrize("seed", range(8))
def test_no_order_or_container_changes_a_value(seed):
    rng = np.random.default_rng(seed)
    values, groups = rng.integers(1, 9, (3, 60)).astype(float), ["c", "a", "b"]

    def disguised(values):
        table = pd.DataFrame(values, groups, DAYS[:-1])
        table = table.iloc[rng.permutation(3), rng.permutation(60)]
        table = table.T if rng.random() < 0.5 else table
        return xr.DataArray(table, dims=("i", "j")) if rng.random() < 0.5 else table

    data = Counts(
        disguised(values),
        DAYS,
        groups=groups,
        exposure=disguised(2 * values),
        live_time=disguised(values / 10),
    )
    np.testing.assert_allclose([data.counts, data.exposure / 2, 10 * data.live], [values] * 3)
    np.testing.assert_array_equal(data.per_bin("c", disguised(values)), values)
    by_group = pd.Series([1, 2, 3], ["a", "b", "c"])
    assert data.per_bin("c", by_group)[:, 0].tolist() == [3, 1, 2]


def test_a_newest_first_table_gives_the_sorted_tables_coefficient(rng):
    table = pd.DataFrame({"x": rng.normal(size=60), "people": rng.uniform(50, 500, 60)}, DAYS[:-1])
    table["cases"] = rng.poisson(table["people"] * np.exp(0.3 * table["x"]))
    slopes = [
        CoxProcess(Counts(t["cases"], DAYS, exposure=t["people"]), False, covariates=t[["x"]])
        .fit()
        .parameters["x"]
        for t in (table, table[::-1])
    ]
    np.testing.assert_array_equal(*slopes)
    assert slopes[0].mean() == pytest.approx(0.3, abs=0.03)


def test_years_as_an_index_are_a_coordinate_and_leftover_row_numbers_are_not():
    by_year = pd.Series([3, 2, 1], [2003, 2002, 2001])
    assert Counts(by_year, np.arange(2001, 2005)).counts.tolist() == [1, 2, 3]
    table = pd.DataFrame({"t": [2, 0, 1], "n": [30, 10, 20], "people": [3, 1, 2]})
    data = Counts(table.sort_values("t")["n"], EDGES[:4], exposure=table["people"])
    assert data.counts.tolist() == [10, 20, 30] and data.exposure.tolist() == [1, 2, 3]


def test_regions_are_matched_by_name():
    boxes = pd.Series([shapely.box(i, 0, i + 1, 1) for i in range(3)], ["x", "y", "z"])
    counts, people = pd.Series([3, 1, 2], ["z", "x", "y"]), pd.Series([20, 30, 10], ["y", "z", "x"])
    data = Counts.in_regions(counts, boxes, exposure=people)
    assert data.counts.tolist() == [1, 2, 3] and data.effort.tolist() == [10, 20, 30]


def test_an_events_labels_follow_its_index():
    table = pd.DataFrame({"t": [1.5, 2.5, 7.5, 8.5], "kind": list("aabb")}, [10, 11, 12, 13])
    events = Events(table["t"], (0, 10), groups=table["kind"][::-1])
    assert events.member.tolist() == [0, 0, 1, 1]


SERIES = pd.Series(1, DAYS[:-1])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (
            lambda: Counts(pd.DataFrame(1, ["n", "s"], range(10)), EDGES, groups="ns"[::-1] + "e"),
            "n, s",
        ),
        (lambda: Counts(pd.DataFrame(1, ["n", "s"], range(10)), EDGES, groups="nw"), r"n, s.*'w'"),
        (lambda: Counts(SERIES, DAYS, exposure=SERIES.shift(1, "D")), "2020-01-02.*2020-01-01"),
        (lambda: Counts(SERIES.shift(9, "D"), DAYS), "2020-01-10"),
        (lambda: Counts(SERIES[::-1], DAYS, exposure=np.arange(60) + 1), "order is unclear"),
        (
            lambda: Events(pd.Series([1, 2], ["p", "q"]), groups=pd.Series([1, 2], ["p", "r"])),
            "p, r",
        ),
    ],
)
def test_a_mismatch_names_the_labels(build, message):
    with pytest.raises(ValueError, match=message):
        build()


MASKED = np.ma.masked_equal([1.0, 2, 3, 9999, 5, 6, 7, 8, 9, 9.5], 9999)
ONES = Counts(np.ones(10), EDGES)


@pytest.mark.parametrize(
    "build",
    [
        lambda: Counts(np.ones(10), EDGES, exposure=MASKED),
        lambda: Counts(np.ones(10), EDGES, live_time=MASKED / 10_000),
        lambda: Counts(np.ones(9), MASKED),
        lambda: CoxProcess(ONES, covariates={"c": MASKED}),
        lambda: CoxProcess(ONES, covariates={"c": MASKED.filled(-9999)}),
        lambda: CoxProcess(ONES, covariates={"c": pd.Series(MASKED, dtype="Float64")}),
        lambda: CoxProcess(ONES, covariates={"c": gpcox.Factor(MASKED)}),
        lambda: Events(MASKED, (0, 10_000)),
        lambda: Events(np.ma.column_stack([MASKED, EDGES[1:]])),
        lambda: Events(np.ma.array(DAYS[:10].to_numpy(), mask=MASKED.mask)),
        lambda: Events(EDGES[1:], groups=MASKED),
    ],
)
def test_a_masked_value_is_an_error_with_its_row(build):
    with pytest.raises(ValueError, match=r"[Rr]ow 3\b.*missing"):
        build()


def test_a_masked_value_in_an_unobserved_bin_is_only_missing():
    data = Counts(np.ma.array(np.ones(10), mask=MASKED.mask), EDGES, exposure=MASKED)
    assert data.observed.sum() == 9 and data.effort.max() == 9.5
    assert CoxProcess(data, False, covariates={"c": MASKED}).fit().parameters["c"].std() < 1


def test_silent_trials_and_groups_count(rng):
    trials = pd.Categorical(rng.integers(5, size=500), range(10))
    groups = pd.Categorical(["busy"] * 500, ["busy", "silent"])
    events = Events(rng.random(500), (0, 1), trials=trials, groups=groups)
    assert events.trials == 10 and events.groups == ("busy", "silent")
    fit = CoxProcess(events, False).fit()
    assert fit.mean_rate(group="busy").mean == pytest.approx(50, rel=0.02)


@pytest.mark.parametrize(
    "groups",
    [
        ["a", "b"],
        [1, "one"],
        DAYS[:2],
        DAYS[:2].to_numpy(),
        [datetime.date(2020, 1, d) for d in (1, 2)],
    ],
)
def test_any_labels_can_be_asked_for_and_saved(groups, tmp_path):
    CoxProcess(Counts([[100, 100], [300, 300]], [0, 1, 2], groups=groups), False).fit().save(
        tmp_path / "f"
    )
    fit = gpcox.load(tmp_path / "f")
    assert [round(fit.total(group=g).mean, -2) for g in groups] == [200, 600]
    assert len(set(fit.to_frame()["group"])) == 2 and fit.to_xarray().sizes["group"] == 2
    assert Events([1, 2, 3], groups=[groups[0], groups[1], groups[0]]).member.sum() in (1, 2)


@pytest.mark.parametrize("name", ["rate", "expected", "observed", "mean", "start"])
def test_an_axis_may_be_called_like_a_result(name):
    data = Counts(np.full((2, 2), 50), ([0, 2, 4], [0, 1, 2]), names=[name, "y"])
    fit = CoxProcess(data, False).fit()
    table = fit.to_frame()
    assert table[f"{name}_axis"].tolist() == [1, 1, 3, 3] and table["observed"].tolist() == [50] * 4
    assert table["rate"].mean() == pytest.approx(25, rel=0.02)
    assert fit.curve([[3, 1]]).to_frame()[f"{name}_axis"].item() == 3
    assert f"{name}_axis" in fit.to_xarray().coords


def test_events_on_two_days_get_a_bin_a_day():
    for dates in (["2020-03-01", "2020-03-02"], ["2020-03-01", "2020-03-04"]):
        data = Events(np.repeat(dates, [60, 70])).bin()
        np.testing.assert_allclose(np.diff(data.edges) / np.timedelta64(1, "D"), 1)
    fit = CoxProcess(Events(np.repeat(["2020-03-01", "2020-03-02"], [60, 70]))).fit()
    assert fit.evidence().p_value > 0.05 and not fit.problems


def test_too_many_groups_of_bins_are_refused_before_any_array_is_made():
    import tracemalloc

    events = Events(np.arange(1000.0), groups=np.arange(1000))
    tracemalloc.start()
    with pytest.raises(ValueError, match="over the limit"):
        CoxProcess(events, bins=200_000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50e6


def test_a_square_raster_is_not_transposed():
    edges, middles = np.arange(4.0), np.arange(3) + 0.5
    raster = xr.DataArray(np.tile([1.0, 10, 100], (3, 1)), {"y": middles, "x": middles})
    assert Counts(np.ones((3, 3)), (edges, edges), exposure=raster).effort[:, 0].tolist() == [
        1,
        10,
        100,
    ]
    with pytest.raises(ValueError, match="do not match"):
        Counts([1, 1, 1], edges, exposure=pd.Series([1, 10, 100], middles + 100))
