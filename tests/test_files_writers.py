"""Files as other tools write them."""

import datetime as dt
from pathlib import Path

import dask.dataframe as dd
import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from lakes import copy, read

SAMPLES = Path(__file__).parents[2] / "shared/data/parquet-testing"
TABLE = pa.table(
    {
        "row": range(6),
        "x": [0.5, None, 2.5, 3.5, 4.5, 5.5],
        "day": [dt.date(2024, 1, day) for day in (9, 9, 10, 10, 11, 11)],
        "time": [dt.datetime(2024, 1, 1, hour, 30) for hour in (1, 1, 2, 2, 3, 3)],
        "store": ["007", "7", "007", "7", None, "7"],
        "place": ["a b", "c+d", "é=f", "a b", "100%", "a b"],
        "count": [9, 10, 9, 10, -1, 9],
        "flag": [True, False] * 3,
    }
)


def by_pandas(path, keys):
    TABLE.to_pandas().to_parquet(path, partition_cols=keys or None)


def by_dask(path, keys):
    frame = dd.from_pandas(TABLE.to_pandas(types_mapper=pd.ArrowDtype), npartitions=2)
    frame.to_parquet(path, partition_on=keys or None, compute_kwargs={"scheduler": "sync"})


def by_duckdb(path, keys):
    with duckdb.connect() as connection:
        connection.from_arrow(TABLE).write_parquet(str(path), partition_by=keys or None)


def by_polars(path, keys):
    pl.from_arrow(TABLE).write_parquet(path, partition_by=keys or None)


@pytest.mark.parametrize("writer", [by_pandas, by_dask, by_duckdb, by_polars])
@pytest.mark.parametrize(
    "keys", [[], ["day", "store"], ["place", "count"], ["time", "flag"]], ids=str
)
def test_each_writer_gives_the_same_table(tmp_path, writer, keys):
    writer(path := tmp_path / "table", keys)
    order = np.argsort(read(path, "row"))
    for name in TABLE.column_names:
        values = read(path, name)
        assert [values[at] for at in order] == TABLE[name].to_pylist()
    assert copy(path).select(TABLE.column_names).sort_by("row").to_pydict() == TABLE.to_pydict()
    filters = [["day", ">", "2024-01-09"], ["store", "!=", "007"], ["count", "<", 10]]
    assert read(path, "row", filters=filters) == [5]


@pytest.mark.skipif(not SAMPLES.is_dir(), reason="needs the files of apache/parquet-testing")
@pytest.mark.parametrize("file", sorted(SAMPLES.glob("*.parquet")), ids=lambda file: file.stem)
def test_parquet_testing(file):
    expected = pq.ParquetFile(file, coerce_int96_timestamp_unit="us").read()
    assert repr(copy(file, rows=700).to_pydict()) == repr(expected.to_pydict())
    numeric = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal)
    names = [field.name for field in expected.schema if any(test(field.type) for test in numeric)]
    for name in names:
        values = expected[name].to_pylist()
        assert repr(read(file, name)) == repr(values)
        above = [value for value in values if value is not None and value > 1]
        assert read(file, name, filters=[[name, ">", 1]]) == above
