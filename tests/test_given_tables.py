"""Jobs on tables in Python give what they give on files."""

import json
import logging

import dask.array as da
import dask.dataframe as dd
import duckdb
import geopandas
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from support import assert_promise_kept

import dasknw
from dasknw.errors import InputError

FIT = {"target": "y", "features": ["x", "shop"], "bandwidth": {"x": 0.1, "shop": 0.2}}
HOLDERS = {
    "pandas": lambda frame: frame,
    "polars": pl.from_pandas,
    "lazy polars": lambda frame: pl.from_pandas(frame).lazy(),
    "arrow": lambda frame: pa.table(dict(frame)),
    "dict": lambda frame: {name: frame[name].to_numpy() for name in frame},
    "structured": lambda frame: frame.to_records(index=False),
    "xarray": xr.Dataset.from_dataframe,
    "dask": lambda frame: dd.from_pandas(frame, 3),
}


def rows(count, seed):
    rng = np.random.default_rng(seed)
    x, shop = rng.random(count), rng.choice(["secret-a", "secret-b"], count)
    y = np.sin(6 * x) + (shop == "secret-a") + rng.normal(0, 0.1, count)
    return pd.DataFrame({"id": np.arange(count), "x": x, "shop": shop, "y": y})


TRAIN, QUERY = rows(200, 0), rows(30, 1).drop(columns="y")


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    TRAIN.to_parquet("train.parquet")
    QUERY.to_parquet("query.parquet")


def check(result, train=TRAIN, query=QUERY):
    for name in query:
        assert result[name].tolist() == query[name].tolist()
    assert_promise_kept(result.drop(columns=query.columns), train, query, **FIT)


@pytest.mark.parametrize("holder", HOLDERS)
def test_every_table_is_scored_alone_or_beside_files(holder):
    train, query = map(HOLDERS[holder], (TRAIN, QUERY))
    result = dasknw.score(train=train, query=query, filters=[["id", "<", 150]], **FIT)
    check(result, TRAIN[:150])
    assert (result.attrs["run"]["train_rows"], result.attrs["run"]["query_rows"]) == (150, 30)
    check(dasknw.score(train=train, query="query.parquet", **FIT))
    record = dasknw.score(train="train.parquet", query=query, output="out", **FIT)
    check(dasknw.read("out"))
    assert "secret" not in json.dumps([record, result.attrs["run"]])


@pytest.mark.parametrize("holder", [np.asarray, np.ndarray.tolist, lambda a: da.from_array(a, 70)])
def test_the_columns_of_an_array_are_numbered(holder):
    train, query = TRAIN[["x", "y"]], QUERY[["x"]]
    given = {"train": holder(train.to_numpy()), "query": holder(query.to_numpy())}
    result = dasknw.score(**given, target="x1", features="x0", bandwidth=0.1)
    assert_promise_kept(
        result.drop(columns="x0"), train, query, target="y", features=["x"], bandwidth=0.1
    )


@pytest.mark.parametrize("holder", ["pandas", "dask"])
def test_an_index_is_kept_and_may_be_a_feature(holder):
    train, query = (frame.set_index("x").sort_index() for frame in (TRAIN, QUERY))
    given = {"train": HOLDERS[holder](train), "query": HOLDERS[holder](query)}
    dasknw.score(**given, output="out", **FIT)
    for result in (dasknw.score(**given, **FIT), dasknw.read("out")):
        assert result.index.equals(query.index)
        check(result.reset_index(), query=query.reset_index())


def test_rows_come_back_as_they_were_given():
    query = QUERY.assign(note=[object(), 1, "a"] * 10).set_axis([7] * 30)
    before = query.copy()
    result = dasknw.score(train=TRAIN, query=query, **FIT)
    assert_frame_equal(result[query.columns], before)
    assert_frame_equal(query, before)
    with pytest.raises(InputError, match=r"`query` cannot be written as Parquet.* column note"):
        dasknw.score(train=TRAIN, query=query, output="out", **FIT)
    assert [*dasknw.score(train=TRAIN, query=QUERY[:0], **FIT)] == [*result.drop(columns="note")]


def test_the_result_shares_no_memory_with_the_queries():
    x = QUERY.x.to_numpy().copy()
    result = dasknw.score(train=TRAIN, query={"x": x, "shop": QUERY.shop}, **FIT)
    x[:] = 0
    check(result, query=QUERY[["x", "shop"]])


def test_an_index_is_kept_though_dask_does_not_know_its_divisions():
    query = QUERY.set_axis([f"row {at}" for at in range(30, 0, -1)])
    result = dasknw.score(train=TRAIN, query=dd.from_pandas(query, 3, sort=False), **FIT)
    assert result.index.tolist() == query.index.tolist()
    check(result)


def test_bins_are_written_as_text_and_sparse_columns_as_numbers():
    bins = pd.cut(QUERY.x, [0, 0.5, 1])
    query = QUERY.assign(bin=bins, few=pd.arrays.SparseArray(QUERY.x)).set_axis(bins.array)
    dasknw.score(train=TRAIN, query=query, output="out", **FIT)
    result = dasknw.read("out")
    assert result.bin.tolist() == result.index.tolist() == [*map(str, bins)]
    assert result.few.tolist() == QUERY.x.tolist()


def test_other_columns_keep_their_types():
    lists = pl.from_pandas(QUERY).with_columns(tags=pl.concat_list("shop"), pair=pl.struct("shop"))
    dasknw.score(train=TRAIN, query=lists, output="out", **FIT)
    assert pl.read_parquet("out/*.parquet")[lists.columns].equals(lists)
    back = pl.from_pandas(dasknw.score(train=TRAIN, query=lists, **FIT))
    assert back[lists.columns].equals(lists)
    assert dasknw.read("out").tags[0] == [QUERY.shop[0]]
    lazy = dd.from_pandas(QUERY, 3)
    lazy = lazy.astype({"id": "category"}).map_partitions(lambda p: p.assign(tags=[[1]] * len(p)))
    result = dasknw.score(train=TRAIN, query=lazy, **FIT)
    assert result.tags[29] == [1]
    assert result.id.tolist() == QUERY.id.tolist()


def test_a_shuffled_collection_keeps_each_result_with_its_row(cluster):
    train, query = (dd.from_pandas(frame, 3).shuffle("id") for frame in (TRAIN, QUERY))
    check(dasknw.score(train=train, query=query, **FIT).sort_values("id"))
    dasknw.score(train=TRAIN, query=QUERY, output="out", scheduler=cluster, **FIT)
    check(dasknw.read("out"))


PLACES = TRAIN[["y"]].assign(lat=50 + TRAIN.x, lon=TRAIN.id / 200)
POINTS = geopandas.GeoDataFrame(
    TRAIN[["y"]], geometry=geopandas.points_from_xy(PLACES.lon, PLACES.lat, 9, crs=4326)
)
ON_POINTS = {"target": "y", "features": "geometry", "geo": "geometry", "bandwidth": "20km"}


@pytest.mark.parametrize(
    ("holder", "crs"),
    [
        (lambda: POINTS.to_crs(3857), 3857),
        (lambda: POINTS.assign(other=POINTS.boundary)[["other", "geometry", "y"]], 4326),
        (lambda: pq.read_table("points.parquet", columns=["geometry", "y"]), 4326),
        (lambda: pa.table(POINTS.to_arrow(geometry_encoding="geoarrow", interleaved=False)), 4326),
        (lambda: duckdb.sql("from 'points.parquet'"), 4326),
        (lambda: pd.read_parquet("points.parquet"), None),
        (lambda: pl.read_parquet("points.parquet"), None),
        (lambda: dd.read_parquet("points.parquet"), None),
    ],
    ids=["projected", "two columns", "arrow", "geoarrow", "duckdb", "pandas", "polars", "dask"],
)
def test_a_table_of_points_serves_as_geo_and_gives_geoparquet(holder, crs):
    POINTS.to_parquet("points.parquet", write_covering_bbox=True)
    north = [["geometry.latitude", ">", 50.2]]
    dasknw.score(train=holder(), query=holder(), filters=north, output="out", **ON_POINTS)
    result = geopandas.read_parquet("out")
    assert (result.active_geometry_name, result.crs) == ("geometry", crs)
    assert result.geometry.tolist() == POINTS.to_crs(crs or 4326).geometry.tolist()
    on_degrees = ON_POINTS | dict.fromkeys(["features", "geo"], ("lat", "lon"))
    expected = dasknw.score(train=PLACES[PLACES.lat > 50.2], query=PLACES, **on_degrees)
    assert_allclose(result.prediction, expected.prediction, atol=1e-7)


def test_heights_are_written_in_the_wkb_that_geoparquet_asks_for():
    dasknw.score(train=POINTS, query=POINTS, output="out", **ON_POINTS)
    assert dasknw.read("out").geometry[0][1:5] == (1001).to_bytes(4, "little")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"query": POINTS.set_geometry(POINTS.boundary)}, "`query` holds GeometryCollection"),
        ({"query": pa.table(POINTS.to_crs(3857).to_arrow())}, "`query` has the CRS"),
        ({"query": {"geometry": [1.5]}}, "`query` holds double"),
        ({"geo": [], "bandwidth": 1}, "name it as `geo`"),
    ],
)
def test_what_is_not_points_in_degrees_is_refused(change, message):
    with pytest.raises(InputError, match=message):
        dasknw.score(**{"train": POINTS, "query": POINTS} | ON_POINTS | change)


@pytest.mark.parametrize("holder", ["pandas", "dask"])
def test_the_other_commands_agree_with_files(holder):
    train, query = map(HOLDERS[holder], (TRAIN, QUERY))
    fit = FIT | {"features": "x", "bandwidth": 0.1}
    for command, key in (("tune", "score"), ("diagnose", "holdout_rmse"), ("plan", "query_rows")):
        run = getattr(dasknw, command)
        expected = run(train="train.parquet", query="query.parquet", **fit)[key]
        assert run(train=train, query=query, **fit)[key] == pytest.approx(expected)

    expected = dasknw.validate(train="train.parquet", output="files", **fit)
    assert dasknw.validate(train=train, **fit)["rmse"] == pytest.approx(expected["rmse"])
    dasknw.validate(train=train, output="out", **fit)
    assert_frame_equal(dasknw.read("out"), dasknw.read("files"), check_dtype=False)


def test_a_backtest_has_its_rows_beside_its_record():
    found = dasknw.validate(train=TRAIN, **FIT)
    assert_frame_equal(found.rows[TRAIN.columns], TRAIN)
    assert_allclose(found.rows.residual, TRAIN.y - found.rows.prediction)
    assert json.loads(json.dumps(found))["mae"] == pytest.approx(abs(found.rows.residual).mean())


def test_nothing_is_reused_for_a_table(caplog):
    job = FIT | {"cache": "cache", "route": "direct"}
    for seed in (2, 3):
        train, query = rows(200, seed), rows(30, seed).drop(columns="y")
        with caplog.at_level(logging.WARNING):
            check(dasknw.score(train="train.parquet", query=query, **job), query=query)
        assert "cached" not in caplog.text
        check(dasknw.score(train=train, query=QUERY, **job), train)
        dates = dasknw.backfill(
            train=train, query=QUERY, output="{date}", since="2024-01-01", until="2024-01-01", **FIT
        )
        assert dates["scored"] == ["2024-01-01"]
    assert "`cache` is not used" in caplog.text


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"train": [TRAIN, "train.parquet"]}, "one table by itself"),
        ({"max_age": "1d"}, "`max_age` is the age of files"),
        ({"target": "yy"}, "'yy' is missing from `train`. Did you mean 'y'"),
        ({"query": QUERY.drop(columns="x")}, "'x' is missing from `query`"),
        ({"query": QUERY[["x", "shop", "id", "id"]], "output": "out"}, "columns named 'id'"),
        ({"query": QUERY.assign(status=1)}, "Set a `prefix`"),
        ({"filters": [["id", "<", 0]]}, "No training row is left"),
        ({"filters": [["id", "<", "many"]], "train": dd.from_pandas(TRAIN, 2)}, "`filters` compar"),
        ({"filters": [["id", "<", 0]], "train": dd.from_pandas(TRAIN, 2)}, "No training row"),
    ],
)
def test_bad_input_is_refused_without_showing_rows(change, message):
    with pytest.raises(InputError, match=message) as caught:
        dasknw.score(**{"train": TRAIN, "query": QUERY} | FIT | change)
    assert "secret" not in str(caught.value)
