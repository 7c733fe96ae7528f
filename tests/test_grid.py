"""A grid gives what a table of its nodes would, and its map lies in the right place."""

import datetime as dt
import itertools
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import rasterio
import rioxarray  # noqa: F401  (gives xarray its `rio`)
from numpy.testing import assert_allclose, assert_array_equal
from support import assert_promise_kept

import dasknw
from dasknw.batch import read_grid
from dasknw.cli import main
from dasknw.engine import plan, tasks
from dasknw.errors import InputError

RNG, ROWS = np.random.default_rng(0), 300
HOURS = pd.to_timedelta(RNG.permutation(ROWS), "h")
TRAIN = pd.DataFrame(
    {
        "x": RNG.random(ROWS),
        "lat": RNG.uniform(50, 51, ROWS),
        "lon": RNG.uniform(-2, 0, ROWS),
        "count": RNG.integers(11, size=ROWS),
        "time": (pd.Timestamp("2024-03-25 00:00:00.123", tz="Europe/London") + HOURS).as_unit("ns"),
        "day": (pd.Timestamp("2024-01-01") + HOURS).date,
        "month": pd.period_range("2023-01", periods=ROWS // 20, freq="M").repeat(20),
        "wait": HOURS,
        "clock": (pd.Timestamp(0) + HOURS).time,
        "shop": RNG.choice(["b:1", "a"], ROWS),
        "store": RNG.choice([7, 30], ROWS),
        "open": RNG.random(ROWS) < 0.5,
        "size": pd.Categorical(RNG.choice([*"SML"], ROWS), [*"SML"], ordered=True),
    }
).assign(y=lambda rows: np.sin(6 * rows.x) + rows.lat - rows.lon**2)
PLANE = {"target": "y", "features": ["x", "lat"], "bandwidth": 0.2}
PLACES = {"target": "y", "features": ["lat", "lon"], "geo": ["lat", "lon"], "bandwidth": "20km"}


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    TRAIN.to_parquet("train.parquet")


def nodes(**axes):
    return pd.DataFrame(itertools.product(*axes.values()), columns=[*axes])


def check(result, query, train=TRAIN, **options):
    assert_array_equal(result[query.columns], query)
    assert_promise_kept(result.drop(columns=query.columns), train, query, **options)


@pytest.mark.parametrize("where", ["threads", "cluster"])
def test_blocks_hold_the_nodes_in_order(where, request, monkeypatch):
    for module in (plan, tasks):
        monkeypatch.setattr(module, "CHUNK_ROWS", 97)
    there = {"scheduler": request.getfixturevalue("cluster")} if where == "cluster" else {}
    grid = {"lat": [51, 50, 7], "x": 150}
    record = dasknw.score(train="train.parquet", grid=grid, output="out", **PLANE, **there)
    assert (record["query_rows"], record["grid"]) == (1050, {"lat": 7, "x": 150})
    assert len(record["files"]) > 10
    axes = {"lat": np.linspace(51, 50, 7), "x": np.linspace(TRAIN.x.min(), TRAIN.x.max(), 150)}
    check(result := dasknw.read("out"), nodes(**axes), **PLANE)
    found = dasknw.read_grid("out")
    assert_array_equal(found.prediction, result.prediction.to_numpy().reshape(7, 150))
    assert_array_equal(found.status, result.status.to_numpy().reshape(7, 150))
    for name, values in axes.items():
        assert_array_equal(found[name], values)


def london(*texts):
    return [pd.Timestamp(text, tz="Europe/London") for text in texts]


@pytest.mark.parametrize(
    ("column", "entry", "expected", "options"),
    [
        ("lat", 50.5, [50.5], {"bandwidth": 0.2}),
        ("count", 3, [0, 5, 10], {"bandwidth": 2}),
        ("count", [0, 1, 3], [0, 0.5, 1], {"bandwidth": 2}),
        ("count", [4], [4], {"bandwidth": 2, "periodic": {"count": 12}}),
        ("count", 2, [0, 10], {"bandwidth": 0.5, "ordinal": ["count"]}),
        ("time", 2, [TRAIN.time.min(), TRAIN.time.max()], {"bandwidth": "9h"}),
        (
            "time",
            2,
            [TRAIN.time.min(), TRAIN.time.max()],
            {"bandwidth": "2h", "periodic": {"time": "1d"}},
        ),
        (
            "time",
            ["2024-03-31", "2024-03-31 03:00", 3],
            london("2024-03-31", "2024-03-31 02:00", "2024-03-31 03:00"),
            {"bandwidth": "9h"},
        ),
        ("day", 3, [dt.date(2024, 1, day) for day in (1, 7, 13)], {"bandwidth": 2}),
        (
            "day",
            ["{date}", "{date+1d}", 3],
            pd.date_range("2024-01-05", "2024-01-06", 3),
            {"bandwidth": 2},
        ),
        (
            "wait",
            ["1h", np.timedelta64(2, "h"), 3],
            pd.to_timedelta(["60m", "90m", "120m"]),
            {"bandwidth": "9h"},
        ),
        (
            "clock",
            ["06:00", "07:00", 3],
            [dt.time(6), dt.time(6, 30), dt.time(7)],
            {"bandwidth": "2h"},
        ),
        ("month", 15, pd.date_range("2023-01", periods=15, freq="MS"), {"bandwidth": "40d"}),
        (
            "month",
            [pd.Period("2023-07"), "2023-01-01", 3],
            pd.to_datetime(["2023-07-01", "2023-04-01", "2023-01-01"]),
            {"bandwidth": "40d"},
        ),
        ("month", "2023-02-01", [pd.Timestamp("2023-02-01")], {"bandwidth": "40d"}),
        ("store", np.array([30.0, 7, 8]), [30, 7, 8], {"bandwidth": 0.1, "categorical": ["store"]}),
        ("shop", "a", ["a"], {"bandwidth": 0.1}),
        ("shop", "*", ["a", "b:1"], {"bandwidth": 0.1}),
        ("open", [True, False], [True, False], {"bandwidth": 0.1}),
        ("store", 7, [7], {"bandwidth": 0.1, "categorical": ["store"]}),
        ("day", "*", sorted({*TRAIN.day}), {"bandwidth": 0.1, "categorical": ["day"]}),
        ("size", "*", [*"SML"], {"bandwidth": 0.5}),
    ],
)
def test_each_kind_of_feature(column, entry, expected, options):
    widths = {"x": 0.2, column: options["bandwidth"]}
    job = options | {"target": "y", "features": ["x", column], "bandwidth": widths}
    grid = {column: entry, "x": [0, 1, 2]}
    dasknw.score(train="train.parquet", grid=grid, output="out", date="2024-01-05", **job)
    result, query = dasknw.read("out"), nodes(**{column: expected, "x": [0, 1]})
    assert result[column].tolist() == query[column].tolist()
    assert_allclose(result.prediction, dasknw.score(train=TRAIN, query=query, **job).prediction)
    assert dasknw.read_grid("out").prediction.shape == (len(expected), 2)[len(expected) == 1 :]


def test_groups_times_and_regressors_have_entries_and_an_ignored_feature_needs_none():
    job = {"target": "y", "features": ["x", "lon"], "bandwidth": {"x": 0.3, "lon": "drop"}}
    job |= {"by": ["shop", "store", "open"], "past_only": "time", "regressors": ["lat"]}
    grid = {"store": "*", "shop": "*", "open": "*", "time": "2025-01-01", "lat": 2, "X": 0.5}
    result = dasknw.score(train=TRAIN, grid=grid, **job)
    labels = {"store": [7, 30], "shop": ["a", "b:1"], "open": [False, True]}
    ends = [TRAIN.lat.min(), TRAIN.lat.max()]
    query = nodes(**labels, time=london("2025-01-01"), lat=ends, X=[0.5])
    assert_array_equal(result[query.columns], query)
    expected = dasknw.score(train=TRAIN, query=query.assign(lon=0.0), **job)
    assert_allclose(result.prediction, expected.prediction)
    assert dasknw.read_grid(result).prediction.dims == ("store", "shop", "open", "lat")


@pytest.mark.parametrize(
    ("lon", "lat", "how"),
    [
        ([-2, 0, 9], [51, 50, 5], {}),
        ([-2, 0, 9], [50, 51, 5], {}),
        ([-2, 0, 9], [51, 50, 5], {"north_up": True}),
        ([0, -2, 9], [50, 51, 5], {"north_up": True, "lazy": True}),
    ],
)
def test_a_geotiff_has_each_node_in_its_place(lon, lat, how):
    dasknw.score(train="train.parquet", grid={"lon": lon, "lat": lat}, output="out", **PLACES)
    result, found = dasknw.read("out"), dasknw.read_grid("out", **how)
    north_first = lat[0] > lat[1] or "north_up" in how
    found.rio.to_raster("all.tif")
    found.prediction.rio.to_raster("one.tif")
    for name in ("all.tif", "one.tif"):
        with rasterio.open(name) as image:
            assert (image.crs.to_epsg(), image.shape, image.res) == (4326, (5, 9), (0.25, 0.25))
            assert np.isnan(image.nodata)
            assert (image.transform.a > 0, image.transform.e < 0) == (True, north_first)
            seen = [pixel[0] for pixel in image.sample(zip(result.lon, result.lat, strict=True))]
            assert_array_equal(seen, result.prediction)


def test_a_map_in_other_coordinates_takes_the_crs_that_it_is_given():
    train = TRAIN.rename(columns={"x": "easting", "lat": "northing"})
    grid, features = {"easting": [0, 1, 3], "northing": [51, 50, 2]}, ["easting", "northing"]
    result = dasknw.score(train=train, grid=grid, **PLANE | {"features": features})
    found = dasknw.read_grid(result, ["prediction"])
    assert found.rio.crs is None
    found.rio.write_crs(27700).rio.to_raster("map.tif")
    with rasterio.open("map.tif") as image:
        assert (image.crs.to_epsg(), *image.bounds) == (27700, -0.25, 49.5, 1.25, 51.5)
        assert_array_equal(image.read(1).T.ravel(), result.prediction)


def test_a_frame_is_read_only_while_it_holds_the_whole_grid():
    result = dasknw.score(train=TRAIN, grid={"x": 3, "lat": 2}, **PLANE)
    expected = dasknw.read_grid(result, "prediction")
    assert dasknw.read_grid(result.sort_values("prediction"), "prediction").equals(expected)
    for given, options, message in (
        (result[1:], {}, "6 nodes, but 5 rows"),
        (result.sort_values("lat", ignore_index=True), {}, "left the grid's order"),
        (result.set_index("x"), {}, "no column 'x'"),
        (result, {"columns": "predicton"}, "Did you mean 'prediction'"),
        (result.attrs["run"], {}, "a job's `output`, or the frame"),
    ):
        with pytest.raises(InputError, match=message):
            dasknw.read_grid(given, **options)


@pytest.mark.parametrize(("target", "chunk_nodes"), [("y", 7), ("size", 50), ("y", 200)])
def test_a_lazy_grid_equals_one_in_memory(target, chunk_nodes, monkeypatch):
    for module in (plan, tasks):
        monkeypatch.setattr(module, "CHUNK_ROWS", 97)
    monkeypatch.setattr(read_grid, "_CHUNK_NODES", chunk_nodes)
    job = PLANE | {"target": target, "by": "shop", "kernel": "tricube"}
    grid = {"shop": "*", "lat": [50, 53, 9], "x": 12}
    assert len(dasknw.score(train=TRAIN, grid=grid, output="out", **job)["files"]) > 1
    expected = dasknw.read_grid("out")
    monkeypatch.setattr(read_grid, "memory_limit", lambda: 100)
    with pytest.raises(InputError, match="lazy=True"):
        dasknw.read_grid("out")
    found = dasknw.read_grid("out", lazy=True)
    assert np.prod(found.prediction.data.chunksize) <= chunk_nodes
    assert found.compute().identical(expected)


def test_a_single_node_is_a_dataset_without_dimensions():
    job = PLANE | {"features": ["x", "lon", "count"]}
    dasknw.score(train=TRAIN, grid={"x": 0.5, "lon": -1.0, "count": [3]}, output="out", **job)
    for lazy in (False, True):
        found = dasknw.read_grid("out", lazy=lazy).compute()
        assert (found.prediction.item(), found.x.item()) == (dasknw.read("out").prediction[0], 0.5)
    with pytest.raises(InputError, match="`north_up` needs a map"):
        dasknw.read_grid("out", north_up=True)


def test_commands_take_a_grid_and_leave_its_result_alone(capsys):
    Path("job.toml").write_text(
        'train = "train.parquet"\noutput = "out"\ntarget = "y"\nfeatures = ["x", "shop"]\n'
        'bandwidth = {x = 0.2, shop = 0.1}\ngrid = {x = 5, shop = "*"}\n'
    )

    def run(*words):
        assert main([*words, "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    assert run("plan", "job.toml")["query_rows"] == 10
    assert run("diagnose", "job.toml")["support"]["of"] == "queries"
    for flag in ("x=[0,1,3], shop=[a,b:1]", '{x = 3, shop = ["a", "b:1"]}'):
        assert run("score", "job.toml", "--grid", flag)["grid"] == {"x": 3, "shop": 2}
    run("validate", "job.toml")
    assert dasknw.read_grid("out").sizes == {"x": 3, "shop": 2}
    assert (
        run("score", "job.toml", "--query", "train.parquet", "--prefix", "_")["query_rows"] == ROWS
    )
    with pytest.raises(InputError, match="not the result of a job with `grid`"):
        dasknw.read_grid("out")


def test_a_changed_grid_is_scored_again_whatever_the_cache_holds():
    job = {"train": "train.parquet", "output": "out/{date}", "cache": "cache", "route": "direct"}
    job |= {"since": "2024-01-01", "until": "2024-01-01"} | PLANE
    for last, scored in ((1, True), (1, False), (0.5, True)):
        dates = dasknw.backfill(grid={"x": [0, last, 4], "lat": 50.5}, **job)
        assert bool(dates["scored"]) == scored
        check(dasknw.read("out/2024-01-01"), nodes(x=np.linspace(0, last, 4), lat=[50.5]), **PLANE)


def test_a_large_grid_warns_of_a_count_that_looks_like_a_value(caplog):
    job = PLANE | {"features": ["x", "lat", "lon"]}
    with pytest.raises(InputError, match="Give `output`"):
        dasknw.score(
            train=TRAIN.assign(lon=1900 + TRAIN.index),
            grid={"x": 2000, "lat": 2000, "lon": 1980},
            **job,
        )
    [message] = caplog.messages
    assert "lon = 1980 is a count of them: for that one value, write [1980]" in message


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"grid": {"lat": 5}}, "nothing for 'lon'"),
        ({"grid": {"lat": 5, "lon": 5, "lonn": 5}}, "names 'lonn'.*Did you mean 'lon'"),
        ({"grid": {"lat": 5, "LAT": 5, "lon": 5}}, "twice"),
        ({"grid": {"lat": [50, 51], "lon": 5}}, r"lat = \[50, 51\] is not valid. Give \[first,"),
        ({"grid": {"lat": [50, 51, 0], "lon": 5}}, "a whole number from 1"),
        ({"grid": {"lat": [50, 50, 3], "lon": 5}}, "would coincide"),
        ({"grid": {"lat": [50, 91, 3], "lon": 5}}, "outside -90 to 90"),
        ({"grid": {"lat": 5, "lon": [0, np.nan, 3]}}, "finite"),
        ({"grid": {"lat": "north", "lon": 5}}, "holds double. Give numbers"),
        ({"grid": {"lat": np.linspace(0, 10, 3), "lon": 5}}, "not an array"),
        ({"grid": {"lat": range(1, 4), "lon": 5}}, "not an array"),
        ({"grid": {"lat": [], "lon": 5}}, "is empty"),
        ({"grid": {"lat": 10**6, "lon": 10**5}}, "100,000,000,000 nodes.*limit is 10,000,000,000"),
        ({"grid": {"lat": 5, "lon": 5, "shop": 2}, "by": "shop"}, 'labels in quotes, or "\\*"'),
        ({"grid": {"lat": 5, "lon": 5, "store": [1, 3, 3]}, "by": "store"}, "Give each once"),
        ({"grid": {"lat": 5, "lon": 5, "store": 1.5}, "by": "store"}, "labels of that type"),
        ({"grid": {"lat": 5, "lon": 5}, "query": "train.parquet"}, "one or the other"),
        ({"grid": {"lat": 10**5, "lon": 10**5}, "train": TRAIN, "output": None}, "Give `output`"),
    ],
)
def test_a_bad_grid_is_refused_by_name(change, message):
    with pytest.raises(InputError, match=message):
        dasknw.score(**{"train": "train.parquet", "output": "out"} | PLACES | change)
