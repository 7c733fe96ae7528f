"""Query columns reach the result unchanged."""

import datetime as dt
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from lakes import copy, source_of, write
from pandas.testing import assert_frame_equal

from dasknw.errors import InputError
from dasknw.sources.parquet.chunks import BATCH_BYTES
from dasknw.sources.parquet.source import passthrough


def as_pandas_reads_it(table, folder):
    pq.write_table(
        table.append_column("prediction", pa.array(np.ones(len(table)))), folder / "_out"
    )
    return pd.read_parquet(folder / "_out").drop(columns="prediction")


def test_ids_stay_exact_and_in_order(tmp_path):
    write(tmp_path / "part-2", id=pa.array([30, 10], "int32"))
    write(tmp_path / "part-10", ID=[10, 2**53 + 1])
    write(tmp_path / "part-11", id=[None])
    assert copy(tmp_path).to_pydict() == {"id": [30, 10, 10, 2**53 + 1, None]}


@pytest.mark.parametrize("rows", [1, 100])
def test_every_type_is_kept(tmp_path, rows):
    file = write(
        tmp_path / "a",
        small=pa.array([1, None, 3], "uint8"),
        money=[Decimal("1.10"), None, Decimal("2.25")],
        label=pa.array(["b", None, "a"]).dictionary_encode(),
        zoned=pa.array([1, None, 3], pa.timestamp("ns", "Asia/Tokyo")),
        clock=[dt.time(1), None, dt.time(3)],
        lists=[[1, None], None, []],
        record=[{"a": 1, "b": ["x"]}, None, {"a": None, "b": None}],
        pairs=pa.array([[("k", 1)], None, []], pa.map_(pa.string(), pa.int8())),
        uuid=pa.array([b"0" * 16, None, b"1" * 16], pa.uuid()),
        view=pa.array(["a", None, "b"], pa.string_view()),
        nothing=pa.nulls(3),
    )
    found, stored = copy(file, rows), pq.read_table(file)
    assert found.schema == stored.schema
    assert found.to_pylist() == stored.to_pylist()


def test_a_column_that_some_files_lack_is_null_there(tmp_path):
    schema = pa.schema([pa.field("x", pa.int8(), False), pa.field("old", pa.int8(), False)])
    pq.write_table(pa.table([[1], [2]], schema=schema), tmp_path / "a")
    write(tmp_path / "b", new=[["n"]], x=[3])
    assert copy(tmp_path).to_pydict() == {"x": [1, 3], "old": [2, None], "new": [None, ["n"]]}
    pq.write_table(copy(tmp_path), tmp_path / "_out")


def test_columns_that_cannot_agree_fail_before_any_work(tmp_path):
    write(tmp_path / "a", note=[1])
    write(tmp_path / "b", note=["one"])
    with pytest.raises(InputError, match="'note' is int64 in"):
        source_of(tmp_path, keep_all=True)


@pytest.mark.parametrize(
    "index",
    [
        pd.RangeIndex(6),
        pd.RangeIndex(100, 82, -3),
        pd.RangeIndex(6, name="id"),
        pd.RangeIndex(6, name="x"),
        pd.Index(list("fedcba"), name="key"),
        pd.date_range("2024-01-01", periods=6, tz="Europe/Paris"),
        pd.MultiIndex.from_product([["a", "b"], [3, 1, 2]], names=["outer", None]),
    ],
    ids=lambda index: type(index).__name__,
)
@pytest.mark.parametrize("cut", [6, 4])
def test_pandas_gets_its_index_and_dtypes_back(tmp_path, index, cut):
    columns = {
        "x": np.arange(6.0),
        "count": pd.array([1, None, 2**53 + 1, 4, 5, 6], "Int64"),
        "size": pd.Categorical(list("smlsml"), list("sml"), ordered=True),
    }
    frame = pd.DataFrame(columns, index=index)
    for start in range(0, 6, cut):
        frame.iloc[start : start + cut].to_parquet(tmp_path / f"{start}", row_group_size=3)
    found = as_pandas_reads_it(copy(tmp_path, rows=2), tmp_path)
    assert_frame_equal(found, frame, check_freq=False)


def test_default_indexes_add_no_column(tmp_path):
    for name in "ab":
        pd.DataFrame({"x": [1, 2]}).to_parquet(tmp_path / name)
    assert copy(tmp_path).column_names == ["x"]
    assert as_pandas_reads_it(copy(tmp_path), tmp_path).index.tolist() == [0, 1, 2, 3]


def test_a_range_and_a_stored_index_are_one_column(tmp_path):
    pd.DataFrame({"x": pd.array([1, 2], "Int64")}).to_parquet(tmp_path / "a")
    pd.DataFrame({"x": [0.5, 1.5, 2.5]}, index=[9, 4, 7]).to_parquet(tmp_path / "b")
    found = as_pandas_reads_it(copy(tmp_path), tmp_path)
    assert found.x.to_dict() == {0: 1, 1: 2, 9: 0.5, 4: 1.5, 7: 2.5}


def test_empty_files_have_a_schema_and_no_chunks(tmp_path):
    source = source_of(write(tmp_path / "a", X=pa.array([], "float32")), "x", keep_all=True)
    assert (source.rows, source.chunks(10)) == (0, ())
    assert source.schema == pa.schema({"x": pa.float32()})
    assert source.passthrough_schema == pa.schema({"X": pa.float32()})


def test_wide_rows_come_in_bounded_tables(tmp_path):
    # The file stores the text once, so its footer gives no hint of the rows' width.
    text = pa.DictionaryArray.from_arrays(np.zeros(1000, np.int32), ["x" * 100_000])
    pq.write_table(pa.table({"text": text}), tmp_path / "a", store_schema=False)
    chunks = source_of(tmp_path, keep_all=True).chunks(10**6)
    rows, sizes = zip(*((len(table), table.nbytes) for table in passthrough(chunks)), strict=True)
    assert sum(rows) == 1000 and max(sizes) <= 2 * BATCH_BYTES


@pytest.mark.parametrize("rows", [70, 1000])
def test_hundreds_of_columns_are_read_in_bands_and_stay_in_step(tmp_path, monkeypatch, rows):
    monkeypatch.setattr("dasknw.sources.parquet.chunks.BATCH_BYTES", 60_000)
    values = np.random.default_rng(0).integers(1000, size=(130, 200))
    columns = {f"n{at}": column for at, column in enumerate(values)}
    # Wide text gives its band shorter batches than the others have.
    columns |= {
        "text": ["x" * n for n in values[0]],
        "label": pd.Categorical(values[1].astype(str)),
    }
    file = write(tmp_path / "a", row_group_size=90, **columns)
    assert copy(file, rows).to_pydict() == pq.read_table(file).to_pydict()
