"""Reading training rows: which files count, what their columns become, and what is refused."""

import datetime as dt
import os
import pickle
import subprocess
import sys
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from lakes import read, source_of, write

from dasknw.errors import DasknwError, InputError
from dasknw.sources.memory import MemorySource
from dasknw.sources.parquet import source
from dasknw.sources.parquet.cursor import Cursor


def test_files_come_in_natural_order_and_once(tmp_path):
    for number in (10, 9, 2):
        write(tmp_path / f"part-{number}.parquet", x=[number])
    (tmp_path / "same").symlink_to(tmp_path)
    paths = [tmp_path / "part-10.parquet", tmp_path, tmp_path / "*.parquet", f"file://{tmp_path}"]
    assert read(paths, "x") == [2, 9, 10]


def test_leftovers_of_writers_are_ignored(tmp_path):
    write(tmp_path / "000000_0", x=[1])
    for name in ("_temporary/0/a.parquet", "_metadata", ".a.parquet", "old.parquet.tmp"):
        write(tmp_path / name, x=[2])
    (tmp_path / "_SUCCESS").touch()
    (tmp_path / "000000_0.crc").write_text("crc")
    assert read(tmp_path, "x") == read(tmp_path / "**", "x") == [1]


@pytest.mark.parametrize("folder", ["my data", "run[1]", "what?", "a::b", "_mine", "é%20"])
def test_paths_that_exist_are_literal(tmp_path, folder):
    file = write(tmp_path / folder / "a[0].parquet", x=[1])
    write(tmp_path / "run1" / "a0.parquet", x=[2])
    for path in (file, file.parent, file.parent / "*.parquet"):
        assert read(path, "x") == [1]


@pytest.mark.parametrize(
    ("path", "message"),
    [("absent", "does not exist"), ("*.parquet", "no data file"), ("", "no data file")],
)
def test_nothing_to_read(tmp_path, path, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path / path, "x")


def test_a_broken_link_is_not_skipped(tmp_path):
    write(tmp_path / "a.parquet", x=[1])
    (tmp_path / "b.parquet").symlink_to(tmp_path / "gone")
    with pytest.raises(InputError, match=r"b\.parquet does not exist"):
        read(tmp_path, "x")


def test_the_limit_on_files_counts_those_left_by_filters(tmp_path, monkeypatch):
    monkeypatch.setattr(source, "MAX_FILES", 2)
    for day in range(3):
        write(tmp_path / f"day={day}/a.parquet", x=[day])
    assert read(tmp_path, "x", filters=[["day", ">", 0]]) == [1, 2]
    with pytest.raises(InputError, match=r"3 files .* limit is 2"):
        read(tmp_path, "x")


@pytest.mark.parametrize(
    ("log", "kind"), [("_delta_log/0.json", "Delta"), ("metadata/v1.metadata.json", "Iceberg")]
)
@pytest.mark.parametrize("path", ["{data}/*", "{data}/*/*.parquet"])
def test_a_glob_over_a_table_is_refused(tmp_path, log, kind, path):
    data = "data" if kind == "Iceberg" else "."
    write(tmp_path / data / "day=1/a.parquet", x=[1])
    (tmp_path / log).parent.mkdir()
    (tmp_path / log).write_text("{}")
    with pytest.raises(InputError, match=f"{tmp_path} is an? {kind} table.*own path"):
        read(tmp_path / path.format(data=data), "x")


@pytest.mark.parametrize(("name", "what"), [("a.csv", "a CSV file"), ("a", "not a Parquet file")])
def test_other_formats_are_named(tmp_path, name, what):
    (tmp_path / name).write_text("x,y\n1,2\n")
    with pytest.raises(InputError, match=f"{name} is {what}.*Convert"):
        source_of(tmp_path, "x")


@pytest.mark.parametrize("kept", [0, 4, -1, -40])
def test_a_truncated_file_is_named(tmp_path, kept):
    write(tmp_path / "a.parquet", x=[1])
    cut = write(tmp_path / "b.parquet", x=[2])
    cut.write_bytes(cut.read_bytes()[:kept])
    with pytest.raises(InputError, match=r"b\.parquet is truncated"):
        source_of(tmp_path, "x")


@pytest.mark.parametrize(("at", "message"), [(400, "checksum"), (slice(-200, -8), "thrift")])
def test_a_damaged_file_is_named(tmp_path, at, message):
    file = tmp_path / "a.parquet"
    table = pa.table({"x": np.arange(100.0)})
    pq.write_table(table, file, compression="none", use_dictionary=False, write_page_checksum=True)
    data = np.fromfile(file, np.uint8)
    data[at] ^= 0xFF
    data.tofile(file)
    with pytest.raises(InputError, match=rf"(?s)a\.parquet.*{message}"):
        read(file, "x")


@pytest.mark.parametrize("change", [lambda file: write(file, x=[3.0, 4.0]), os.remove])
def test_a_file_that_changes_after_listing_is_an_error(tmp_path, change):
    file = write(tmp_path / "a.parquet", x=[1.0, 2.0])
    [chunk] = source_of(file, "x").chunks(10)
    change(file)
    with pytest.raises(DasknwError, match=r"a\.parquet was changed or removed"):
        list(chunk.read(["x"], 10))


def test_a_file_that_changes_midway_is_an_error(tmp_path):
    file = write(tmp_path / "a.parquet", x=[1.0, 2.0], row_group_size=1)
    batches = source_of(file, "x").chunks(10)[0].read(["x"], 1)
    next(batches)
    write(file, x=[1.0, 5.0], row_group_size=1)
    with pytest.raises(DasknwError, match="changed"):
        next(batches)


NOON = dt.datetime(2024, 1, 1, 12)
NOON_UTC = NOON.replace(tzinfo=dt.UTC)


@pytest.mark.parametrize(
    ("parts", "kind"),
    [
        ([(2**24 + 1, "int32"), (0.5, "float32"), (0.1, "float64"), (None, "null")], "float64"),
        ([(2**24 + 1, "int32"), (0.5, "float32")], "float64"),
        ([(200, "uint8"), (-1, "int8"), (2**53 + 1, "int64")], "int64"),
        ([(None, "int32"), ("a", "string"), ("b", "large_string")], "large_string"),
        ([(None, "string"), (1.5, "float64")], "float64"),
        ([("a", pa.dictionary(pa.int8(), pa.string())), ("b", "string")], "string"),
        ([(Decimal("1.25"), pa.decimal128(3, 2)), (2**62, "int64")], pa.decimal128(22, 2)),
        (
            [(NOON, "timestamp[ms]"), (NOON.replace(microsecond=1), "timestamp[us]")],
            "timestamp[us]",
        ),
        (
            [
                (NOON_UTC, pa.timestamp("ms", "Asia/Tokyo")),
                (NOON_UTC, pa.timestamp("us", "+02:00")),
            ],
            pa.timestamp("us", "UTC"),
        ),
    ],
)
def test_types_are_widened_and_nothing_is_rounded(tmp_path, parts, kind):
    for at, (value, stored) in enumerate(parts):
        write(tmp_path / f"{at}.parquet", x=pa.array([value], stored))
    assert source_of(tmp_path, "x").schema == pa.schema({"x": kind})
    assert read(tmp_path, "x") == [value for value, _ in parts]


@pytest.mark.parametrize(
    ("one", "other", "message"),
    [
        (1, "1", r"int64 in .*a\.parquet but string in .*b\.parquet"),
        (NOON, NOON_UTC, r"a\.parquet.*b\.parquet.*with a zone and times without"),
        (0.5, 2**53 + 1, r"'x' in .*b\.parquet is int64, and does not fit double"),
    ],
)
def test_types_that_cannot_agree(tmp_path, one, other, message):
    write(tmp_path / "a.parquet", x=[one])
    write(tmp_path / "b.parquet", x=[other])
    with pytest.raises(InputError, match=message):
        read(tmp_path, "x")


def test_unused_columns_need_not_agree(tmp_path):
    write(tmp_path / "a.parquet", x=[1], note=[1])
    write(tmp_path / "b.parquet", note=["a"], x=[2])
    assert read(tmp_path, "x") == [1, 2]


def test_a_missing_column_names_the_file(tmp_path):
    write(tmp_path / "a.parquet", x=[1], price=[1])
    write(tmp_path / "b.parquet", x=[2])
    with pytest.raises(InputError, match=r"'price' is missing from .*b\.parquet.*a\.parquet has"):
        source_of(tmp_path, "price")
    with pytest.raises(InputError, match="Did you mean 'price'"):
        source_of(tmp_path, "prize")


def test_case_matters_only_if_a_file_has_both(tmp_path):
    write(tmp_path / "a.parquet", Price=[1])
    write(tmp_path / "b.parquet", price=[2])
    assert read(tmp_path, "PRICE") == [1, 2]
    both = write(tmp_path / "c.parquet", price=[3], Price=[4])
    assert (read(both, "price"), read(both, "Price")) == ([3], [4])
    with pytest.raises(InputError, match=r"'price' is missing from .*a\.parquet"):
        source_of(tmp_path, "price")


def test_a_dotted_name_is_not_a_field_of_a_struct(tmp_path):
    file = write(tmp_path / "a.parquet", **{"a": [{"b": 1}], "a.b": [2]})
    assert read(file, "a.b") == [2]


def test_int96_keeps_far_dates(tmp_path):
    far = dt.datetime(9999, 12, 31)
    pq.write_table(pa.table({"t": [far]}), tmp_path / "a", use_deprecated_int96_timestamps=True)
    assert read(tmp_path, "t") == [far]


@pytest.mark.parametrize("rows", [1, 7, 30, 64, 1000])
def test_chunks_hold_each_row_once_in_any_order_of_reading(tmp_path, rows):
    source = source_of(write(tmp_path / "a", x=np.arange(100), row_group_size=30), "x")
    chunks = source.chunks(rows)
    found = {}
    for at in np.random.default_rng(0).permutation(len(chunks)):
        batches = [batch["x"] for batch in pickle.loads(pickle.dumps(chunks[at])).read(["x"], 4)]
        found[at] = np.concatenate(batches)
        assert len(found[at]) == chunks[at].rows <= rows and max(map(len, batches)) <= 4
    assert np.concatenate([found[at] for at in sorted(found)]).tolist() == list(range(100))


def test_a_huge_row_group_is_streamed_and_decoded_once(tmp_path, monkeypatch):
    values = np.random.default_rng(0).random(4_000_000)
    source = source_of(write(tmp_path / "a", x=values, row_group_size=len(values)), "x")
    taken, take = [], Cursor.take
    monkeypatch.setattr(Cursor, "take", lambda self, rows: taken.append(rows) or take(self, rows))
    before, peak, total = pa.total_allocated_bytes(), 0, 0.0
    for chunk in source.chunks(500_000):
        for batch in chunk.read(["x"], 50_000):
            peak = max(peak, pa.total_allocated_bytes() - before)
            total += batch["x"].to_numpy().sum()
    assert total == pytest.approx(values.sum())
    assert peak < values.nbytes / 4
    assert sum(taken) == len(values)


def test_files_that_were_left_half_read_hold_no_memory(tmp_path):
    values, held = np.random.default_rng(0).random(200_000), []
    for name in "abcdef":
        source = source_of(write(tmp_path / name, x=values), "x")
        list(source.chunks(100_000)[0].read(["x"], 50_000))
        held.append(pa.total_allocated_bytes())
    assert held[-1] <= held[0]


def test_a_chunk_does_not_carry_the_footer(tmp_path):
    columns = {f"x{at}": np.arange(50) for at in range(40)}
    source = source_of(write(tmp_path / "a", row_group_size=1, **columns), "x0")
    assert len(pickle.dumps(source.chunks(5)[0])) < 2000


def test_bounds_cover_columns_without_nulls(tmp_path):
    file = write(
        tmp_path / "a",
        x=[2.5, -1.0],
        gaps=[1.0, None],
        big=pa.array([2**53 + 1, 2**63 + 1], "uint64"),
        day=[dt.date(1970, 1, 2), dt.date(1970, 1, 3)],
        time=pa.array([1, 2], "timestamp[ms]"),
        label=["a", "b"],
    )
    [chunk] = source_of(file, "x", "gaps", "big", "day", "time", "label").chunks(10)
    bounds = dict(chunk.bounds)
    low, high = bounds.pop("big")
    assert 0 < low <= 2**53 + 1 and high >= 2**63 + 1
    assert bounds == {"x": (-1, 2.5), "day": (86400e9, 172800e9), "time": (1e6, 2e6)}
    assert source_of(file, "x", filters=[["x", ">", 0]]).chunks(10)[0].bounds == {}


def test_fingerprints_follow_what_is_read(tmp_path):
    def first(*columns, **options):
        return source_of(tmp_path, *columns, **options).chunks(10)[0].fingerprint

    file = write(tmp_path / "a", x=[1, 2], y=[3, 4])
    seen = [first("x"), first("x", "y")]
    write(tmp_path / "b", x=[5], y=[6])
    assert first("x") == seen[0]
    seen += [first("x", filters=[["y", ">", limit]]) for limit in (1, 2)]
    write(tmp_path / "b", x=[5.5], y=[6])
    seen.append(first("x"))
    status = file.stat()
    write(file, x=[1, 3], y=[3, 4])
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    seen.append(first("x"))
    os.utime(file, ns=(1, 1))
    seen.append(first("x"))
    assert len(set(seen)) == len(seen)


def test_plain_files_need_no_heavy_library(tmp_path):
    file = write(tmp_path / "a", x=[1.5], y=[2])
    script = """
import sys
from dasknw.sources.parquet.source import ParquetSource, passthrough
from dasknw.storage.listing import list_files
chunks = ParquetSource(list_files([sys.argv[1]]), ["x", "y"], keep_all=True).chunks(9)
list(chunks[0].read(["x", "y"], 9)), list(passthrough(chunks))
assert not {"pandas", "pyarrow.dataset", "fsspec"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script, file], check=True)


def test_memory_chunks_are_views_and_pickle_only_their_rows():
    numbers = np.arange(10_000.0)
    source = MemorySource({"x": numbers, "label": pa.array(numbers.astype(str))})
    chunk = source.chunks(100)[3]
    assert source.schema == pa.schema({"x": pa.float64(), "label": pa.string()})
    assert np.shares_memory(next(chunk.read(["x"], 10))["x"], numbers)
    assert len(pickle.dumps(chunk)) < 4000
    assert next(pickle.loads(pickle.dumps(chunk)).read(["label"], 1))["label"][0].as_py() == "300.0"
