"""Delta and Iceberg tables give the rows of one snapshot, as their own libraries read them."""

import datetime as dt
import gzip
import json
import os
import pickle
import shutil
import subprocess
import sys
from decimal import Decimal
from pathlib import Path
from types import SimpleNamespace
from uuid import UUID, uuid4

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, write_deltalake
from lakes import copy, read, source_of, write
from pyiceberg import transforms
from pyiceberg.manifest import DataFile
from pyiceberg.types import DoubleType, LongType, StringType
from table_writers import (
    catalog_in,
    commit,
    delete_in_delta,
    delete_in_iceberg,
    logged,
    move_checkpoint_to_sidecar,
    rename_in_delta,
)

import dasknw
from dasknw.batch.dates import Stale
from dasknw.errors import InputError
from dasknw.sources.parquet.source import ParquetSource
from dasknw.storage.filesystems import open_filesystem
from dasknw.storage.listing import list_files

VECTORS = {"delta.enableDeletionVectors": "true"}
NOON = dt.datetime(2024, 1, 1, 12, 0, 0, 500, dt.UTC)
NESTED = pa.table(
    {
        "id": [0, 1, 2],
        "shop": ["007", "a b/%", None],
        "price": [1.5, None, 3.5],
        "box": [{"size": 1, "parts": [{"mass": 2.0}, None]}, None, {"size": 3, "parts": None}],
        "tags": pa.array(
            [[("a", {"rank": 1})], None, []], pa.map_(pa.string(), pa.struct({"rank": pa.int64()}))
        ),
    }
)


def rows_of(path, **options):
    return copy(path, 2, **options).sort_by("id").to_pylist()


def scanned(table):
    """Return the rows as the table's own library reads them."""
    found = table.scan().to_arrow() if hasattr(table, "io") else pa.table(DeltaTable(table).scan())
    return sorted(found.to_pylist(), key=lambda row: row["id"])


def day_of(day, rows=40):
    x = np.random.default_rng(day).random(rows)
    ids, date = np.arange(rows) + day * rows, dt.date(2024, 1, 1 + day)
    return pa.table({"id": ids, "day": [date] * rows, "x": x, "y": np.sin(6 * x) + day})


def data_files(table):
    entries = (
        entry
        for manifest in table.current_snapshot().manifests(table.io)
        for entry in manifest.fetch_manifest_entry(table.io)
        if not entry.data_file.content
    )
    return [entry.data_file for entry in sorted(entries, key=lambda each: each.sequence_number)]


def metadata_of(table):
    return json.loads(Path(table.metadata_location.removeprefix("file://")).read_text())


def in_memory(table):
    """Copy a table to a store, where it is read otherwise than on a disk."""
    filesystem, path = open_filesystem(url := f"memory://{uuid4()}/{table.name}")
    filesystem.put(str(table), path, recursive=True)
    return url


@pytest.fixture
def hidden_partitions(monkeypatch):
    """pyiceberg needs a further package to transform whole arrays."""

    def for_arrays(self, source):
        one = self.transform(source)
        return lambda values: pa.array(map(one, values.to_pylist()), pa.int32())

    for kind in (transforms.DayTransform, transforms.MonthTransform, transforms.BucketTransform):
        monkeypatch.setattr(kind, "pyarrow_transform", for_arrays)


@pytest.fixture
def catalog(tmp_path, monkeypatch):
    monkeypatch.setenv("PYICEBERG_CATALOG__LAKE__URI", f"sqlite:///{tmp_path}/catalog.db")
    return catalog_in(tmp_path)


class Delta:
    """Partitioned by day, in folders of random names."""

    def __init__(self, folder):
        self.url = self.folder = str(folder / "sales 100%")

    def append(self, rows):
        settings = VECTORS | {"delta.columnMapping.mode": "name"}
        settings = None if os.path.exists(self.url) else settings
        write_deltalake(self.url, rows, mode="append", partition_by="day", configuration=settings)

    def delete(self, file, rows):
        delete_in_delta(self.url, logged(self.url, "add")[file], rows)

    def version(self):
        return {"version": DeltaTable(self.url).version()}


class Iceberg:
    url = "iceberg://lake/shop.sales"

    def __init__(self, catalog):
        self.table = catalog.create_table("shop.sales", day_of(0).schema)
        self.table.update_spec().add_identity("day").commit()
        self.append = self.table.append
        self.folder = self.table.location().removeprefix("file://")

    def delete(self, file, rows):
        delete_in_iceberg(self.table, data_files(self.table)[file], rows=rows)

    def version(self):
        return {"snapshot_id": self.table.current_snapshot().snapshot_id}


@pytest.fixture(params=["delta", "iceberg"])
def sales(request, tmp_path):
    delta = request.param == "delta"
    table = Delta(tmp_path) if delta else Iceberg(request.getfixturevalue("catalog"))
    for day in range(3):
        table.append(day_of(day))
    return table


def test_delta_gives_current_rows_with_the_types_of_the_table(tmp_path):
    keys = {"shop": ["007", "a b/%", None], "at": [NOON] * 3, "rate": [Decimal("1.50")] * 3}
    rows = pa.table({"id": [0, 1, 2], **keys})
    write_deltalake(tmp_path, rows.set_column(0, "id", [[7, 8, 9]]), partition_by=list(keys))
    write_deltalake(tmp_path, rows, mode="overwrite")
    later = rows.set_column(0, "id", [[3, 4, 5]]).append_column("x", [[1.0, 2, 3]])
    write_deltalake(tmp_path, later, mode="append", schema_mode="merge")
    DeltaTable(tmp_path).delete("id = 4")
    assert rows_of(tmp_path) == scanned(tmp_path)
    assert copy(tmp_path).schema == later.schema
    assert read(tmp_path, "X", filters=[("shop", "==", "007")]) == [None, 1]
    assert read(tmp_path / "shop=__HIVE_DEFAULT_PARTITION__", "id") == [2, 5]


@pytest.mark.parametrize("mode", ["name", "id"])
def test_delta_columns_are_followed_through_renames(tmp_path, mode):
    mapping = {"delta.columnMapping.mode": mode}
    write_deltalake(tmp_path, NESTED, partition_by="shop", configuration=mapping)
    DeltaTable(tmp_path).alter.drop_columns(["price"])
    again = NESTED.set_column(0, "id", [[3, 4, 5]])
    columns = json.loads((metadata := logged(tmp_path, "metaData")[-1])["schemaString"])
    mapped = {"delta.columnMapping.id": 99, "delta.columnMapping.physicalName": "col-99"}
    columns["fields"] += [{"name": "price", "type": "double", "nullable": True, "metadata": mapped}]
    metadata["configuration"]["delta.columnMapping.maxColumnId"] = "99"
    commit(tmp_path, {"metaData": metadata | {"schemaString": json.dumps(columns)}})
    write_deltalake(tmp_path, again, mode="append")
    for old, new in {"shop": "store", "mass": "weight", "rank": "place", "price": "cost"}.items():
        rename_in_delta(tmp_path, old, new)
    found = rows_of(tmp_path)
    assert found == scanned(tmp_path)
    assert [row["cost"] for row in found] == [None] * 3 + [1.5, None, 3.5]
    assert found[0]["box"]["parts"] == [{"weight": 2}, None]
    assert read(tmp_path, "id", filters=[("store", "==", "007"), ("cost", "<", 2)]) == [3]


def test_iceberg_columns_are_followed_through_renames(catalog):
    narrow = NESTED.set_column(0, "id", NESTED["id"].cast("int32"))
    table = catalog.create_table("shop.boxes", narrow.schema)
    table.append(narrow)
    with table.update_schema() as update:
        update.delete_column("price").delete_column("box.size").rename_column("shop", "store")
        update.rename_column("box.parts.element.mass", "weight")
        update.rename_column("tags.value.rank", "place").update_column("id", LongType())
    with table.update_schema() as update:
        update.add_column("shop", StringType()).add_column("price", DoubleType())
        update.add_column(("box", "size"), LongType())
    table.append(pa.table({"id": [2**40], "shop": ["new"], "price": [9.0]}))
    found = rows_of(table.location())
    assert found[0] == {
        "id": 0,
        "store": "007",
        "shop": None,
        "price": None,
        "tags": [("a", {"place": 1})],
        "box": {"parts": [{"weight": 2}, None], "size": None},
    }
    assert [(row["box"] is None, row["tags"], row["price"]) for row in found[1:]] == [
        (True, [], None),  # as pyiceberg writes a null map
        (False, [], None),
        (True, None, 9),
    ]
    assert source_of(table.location(), "id", filters=[("id", ">", 2)]).rows == 1


def test_iceberg_files_without_field_ids_go_by_the_name_mapping(catalog, tmp_path):
    table = catalog.create_table("shop.old", NESTED.schema)
    pq.write_table(NESTED, write(tmp_path / "imported/a.parquet"))
    table.add_files([str(tmp_path / "imported/a.parquet")])
    table.update_schema().rename_column("price", "cost").rename_column("box.size", "n").commit()
    assert read(table.location(), "id", filters=[("cost", ">", 2)]) == [2]
    assert rows_of(table.location())[2]["box"] == {"n": 3, "parts": None}
    assert read(table.location(), "cost") == [1.5, None, 3.5]
    with pytest.raises(InputError, match="overlaps train"):
        job = {"train": table.location(), "query": table.location(), "target": "cost"}
        dasknw.score(**job, features=["id"], output=tmp_path / "imported")


def test_files_with_no_ids_and_no_name_mapping_are_read_until_a_name_changes(catalog, tmp_path):
    def unmapped():
        text = json.dumps(metadata_of(table) | {"properties": {}})
        (path := tmp_path / "v9.metadata.json.gz").write_bytes(gzip.compress(text.encode()))
        return path

    table = catalog.create_table("shop.old", NESTED.schema)
    pq.write_table(NESTED, write(tmp_path / "imported/a.parquet"))
    table.add_files([str(tmp_path / "imported/a.parquet")])
    assert rows_of(unmapped()) == NESTED.to_pylist()
    table.update_schema().rename_column("price", "cost").commit()
    with pytest.raises(InputError, match="'cost' cannot be followed"):
        read(unmapped(), "cost")


@pytest.mark.parametrize("storage", "uip")
def test_deletion_vectors_are_applied_wherever_chunks_are_cut(tmp_path, storage):
    write_deltalake(tmp_path, day_of(0, 100), configuration=VECTORS)
    add = logged(tmp_path, "add")[0]
    pq.write_table(day_of(0, 100), tmp_path / add["path"], row_group_size=30)
    gone = [0, 7, *range(25, 62), 99]
    add["size"] = (tmp_path / add["path"]).stat().st_size
    file = delete_in_delta(tmp_path, add, gone, storage)
    left = [row["id"] for row in scanned(tmp_path)]
    assert left == sorted({*range(100)} - {*gone})
    for rows in (1, 7, 60, 1000):
        assert copy(tmp_path, rows)["id"].to_pylist() == left
        for chunk in source_of(tmp_path, "id", filters=[("id", ">=", 30)]).chunks(rows):
            assert sum(len(batch["id"]) for batch in chunk.read(["id"], 4)) == chunk.rows <= rows
    assert source_of(tmp_path, "id", filters=[("id", ">=", 30)]).rows == 37
    if storage != "i":
        file.write_bytes(file.read_bytes()[:-5] + bytes(5))
        with pytest.raises(InputError, match=f"Delta table {tmp_path}: .*checksum"):
            read(tmp_path, "id")


@pytest.mark.parametrize("sidecar", [False, True])
def test_a_delta_log_in_any_store_is_read_from_its_checkpoint(tmp_path, sidecar):
    write_deltalake(table := tmp_path / "table=sales", day_of(0, 3), configuration=VECTORS)
    delete_in_delta(table, logged(table, "add")[0], [1])
    DeltaTable(table).create_checkpoint()
    write_deltalake(table, day_of(1, 3), mode="append")
    if sidecar:
        move_checkpoint_to_sidecar(table, 1)
    (table / f"_delta_log/{0:020}.json").unlink()
    assert read(in_memory(table), "id") == read(table, "id") == [0, 2, 3, 4, 5]


@pytest.mark.parametrize("hint", ["{}", '{"version": 1, "size": 3, "parts": 2}'])
def test_a_checkpoint_that_was_never_finished_is_passed_over(tmp_path, hint):
    write_deltalake(tmp_path, day_of(0, 1))
    DeltaTable(tmp_path).create_checkpoint()
    write_deltalake(tmp_path, day_of(1, 1), mode="append")
    log = tmp_path / "_delta_log"
    unfinished = log / f"{1:020}.checkpoint.{1:010}.{2:010}.parquet"
    shutil.copy(log / f"{0:020}.checkpoint.parquet", unfinished)
    (log / "_last_checkpoint").write_text(hint)
    assert read(in_memory(tmp_path), "id") == [0, 1]


def test_iceberg_position_deletes_and_vectors_are_applied(catalog):
    sales = Iceberg(catalog)
    for day in range(2):
        sales.append(day_of(day, 5))
    sales.delete(0, [1, 4])
    sales.delete(0, [0, 1])
    assert rows_of(sales.url) == scanned(sales.table)
    delete_in_iceberg(sales.table, data_files(sales.table)[1], rows=[1, 3], as_vector=True)
    assert read(sales.url, "id") == [2, 3, 5, 7, 9]
    assert read(sales.url, "day") == [dt.date(2024, 1, 1)] * 2 + [dt.date(2024, 1, 2)] * 3


def test_a_vector_goes_by_the_file_that_it_names(catalog):
    sales = Iceberg(catalog)
    for day in range(2):
        sales.append(day_of(day, 2))
    first, second = data_files(sales.table)
    misfiled = SimpleNamespace(file_path=first.file_path, partition=second.partition, spec_id=1)
    delete_in_iceberg(sales.table, misfiled, rows=[0], as_vector=True)
    assert read(f"{sales.url}/day=2024-01-01", "id") == [1]


def test_equality_deletes_remove_earlier_rows_of_their_partition(catalog):
    def rows(first, part):
        pairs = {"a": ["p", "p", None, "q"], "box": [{"b": 1}, {"b": 2}, {"b": 2}, None]}
        return pa.table({"id": range(first, first + 4), "part": [part] * 4, **pairs})

    def delete(file, keys):
        schema = table.schema().as_arrow()
        typed = pa.table(keys, pa.schema(map(schema.field, keys)))
        delete_in_iceberg(table, data_files(table)[file], keys=typed)

    table = catalog.create_table("shop.upserts", rows(0, 0).schema)
    table.append(rows(0, 0))
    table.update_spec().add_identity("part").commit()
    table.append(rows(4, 0))
    table.append(rows(8, 1))
    delete(1, {"a": ["p", None, "q", "p"], "box": [{"b": 2}, {"b": 2}, {"b": 1}, {"b": 2}]})
    delete(0, {"a": ["q"]})  # without a partition, so it applies to all
    table.append(rows(12, 0))
    table.update_schema().delete_column("a").commit()
    assert sorted(read(table.location(), "id")) == [0, 1, 2, 4, 8, 9, 10, 12, 13, 14, 15]


@pytest.mark.parametrize(
    ("filters", "days"),
    [
        ([("day", ">=", "2024-01-02")], [1, 2]),
        ([("id", "in", [3, 100]), ("y", "<", 9)], [0, 2]),
        ([[("id", "<", 40)], [("day", "==", "2024-01-03")]], [0, 2]),
    ],
)
def test_files_that_the_log_rules_out_are_never_opened(sales, filters, days):
    files = source_of(sales.url, "id").files
    for day in {0, 1, 2} - {*days}:
        os.remove(files[day])
    rows = pa.concat_tables(map(day_of, range(3))).to_pandas().astype({"day": str})
    expected = pa.table(rows).filter(pq.filters_to_expression(filters))["id"]
    assert read(sales.url, "id", filters=filters) == expected.to_pylist()
    assert read(f"{sales.url}/day=2024-01-03", "id") == [*range(80, 120)]


def test_bounds_that_a_writer_has_cut_short_lose_no_row(tmp_path, catalog):
    rows = pa.table({"id": [0], "at": [NOON], "text": ["z" * 70], "x": np.float32([0.1])})
    write_deltalake(tmp_path / "delta", rows)
    (table := catalog.create_table("shop.cut", rows.schema)).append(rows)
    filters = [("at", "==", NOON), ("text", "==", "z" * 70), ("x", "==", 0.1)]
    for url in (tmp_path / "delta", table.location()):
        assert read(url, "id", filters=filters) == [0]
        with pytest.raises(InputError, match="No training row is left"):
            read(url, "id", filters=[("text", "<", "m")])


def test_delta_may_give_a_prefix_as_the_greatest_text(tmp_path):
    write_deltalake(tmp_path, pa.table({"text": ["abcd"]}))
    (add,) = logged(tmp_path, "add")
    commit(tmp_path, {"add": add | {"stats": add["stats"].replace("abcd", "ab")}})
    for operator in ("==", ">="):
        assert read(tmp_path, "text", filters=[("text", operator, "abcd")]) == ["abcd"]


def test_iceberg_bounds_that_cannot_be_decoded_rule_out_nothing(catalog):
    rows = pa.table({"id": [5], "x": [5.0], "text": ["é"]})
    (table := catalog.create_table("shop.odd", rows.schema)).append(rows)
    (old,), bounds = data_files(table), {1: b"", 2: b"", 3: "é".encode()[:1]}
    same = ("file_path", "file_format", "partition", "record_count", "file_size_in_bytes")
    fields = {name: getattr(old, name) for name in same}
    table.delete()
    with table.transaction() as change, change.update_snapshot().fast_append() as added:
        added.append_data_file(
            DataFile.from_args(lower_bounds=bounds, upper_bounds=bounds, **fields)
        )
    filters = [(name, "==", value) for name, value in rows.to_pylist()[0].items()]
    assert read(table.location(), "id", filters=filters) == [5]


def test_a_path_names_a_hidden_partition_even_if_older_files_have_others(
    catalog, hidden_partitions
):
    rows = pa.table({"id": range(5), "at": [NOON + dt.timedelta(n) for n in (0, 1, 1, 2, 3)]})
    table = catalog.create_table("shop.events", rows.schema)
    table.update_spec().add_field("at", transforms.MonthTransform(), "at_month").commit()
    table.append(rows[:2])
    table.update_spec().remove_field("at_month").commit()
    table.update_spec().add_field("at", transforms.DayTransform(), "at_day").commit()
    table.append(rows[2:])
    url = "iceberg://lake/shop.events"
    assert read(f"{url}/at_day=2024-01-03", "id") == [3]
    assert read(f"{table.location()}/data/at_day=2024-01-04", "id") == [4]
    with pytest.raises(InputError, match="not all its files are partitioned by"):
        read(f"{url}/at_day=2024-01-02", "id")  # the month's file has a row of that day
    with pytest.raises(InputError, match="Did you mean 'at_day'"):
        read(f"{url}/day=2024-01-03", "id")


def test_each_partition_in_a_list_must_have_rows(sales):
    with pytest.raises(InputError, match="it has no rows in day=2024-01-09"):
        read([f"{sales.url}/day=2024-01-0{day}" for day in (1, 9)], "id")


def test_hidden_partitions_prune_without_bounds(catalog, hidden_partitions, tmp_path):
    rows = pa.table({"id": range(8), "at": [NOON + dt.timedelta(n // 4) for n in range(8)]})
    unmeasured = {"write.metadata.metrics.default": "none"}
    table = catalog.create_table("shop.hidden", rows.schema, properties=unmeasured)
    with table.update_spec() as update:
        update.add_field("at", transforms.DayTransform())
        update.add_field("id", transforms.BucketTransform(2))
    table.append(rows)
    for filters, ids, files in [
        ([("at", ">", "2024-01-02T01:00")], [4, 5, 6, 7], 2),
        ([("at", "<=", NOON), ("id", "==", 3)], [3], 1),
        ([("id", "<", 2.5)], [0, 1, 2], 4),
    ]:
        assert sorted(read(table.location(), "id", filters=filters)) == ids
        assert len(source_of(table.location(), "id", filters=filters).files) == files
    with pytest.raises(InputError, match="not all its files are partitioned by the values of 'at'"):
        read(f"{table.location()}/data/at=2024-01-01", "id")
    metadata = metadata_of(table) | {"format-version": 3}
    metadata["schemas"][0]["fields"][1]["type"] = "timestamptz_ns"
    (finer := tmp_path / "v9.metadata.json").write_text(json.dumps(metadata))
    assert len(source_of(finer, "id", filters=[("at", ">", "2024-01-02T01:00")]).files) == 2


def test_iceberg_is_named_by_a_file_a_catalog_or_an_unambiguous_folder(catalog):
    sales = Iceberg(catalog)
    sales.append(day_of(0, 1))
    old = sales.table.metadata_location
    sales.append(day_of(1, 1))
    assert read(old, "id") == [0]
    assert read(sales.url, "id") == read([sales.folder, sales.folder], "id") == [0, 1]
    with pytest.raises(InputError, match="would count twice"):
        read([old, sales.url], "id")
    loser = Path(sales.folder, "metadata/00003-lost.metadata.json")  # of a race to commit
    shutil.copy(old.removeprefix("file://"), loser)
    with pytest.raises(InputError, match=r"may be at 00003-.* or at 00003-.*iceberg://"):
        read(sales.folder, "id")
    sales.append(day_of(2, 1))
    assert read(sales.folder, "id") == [0, 1, 2]
    catalog.drop_table("shop.sales")
    (again := Iceberg(catalog)).append(day_of(3, 1))
    assert read(sales.url, "id") == [3]
    with pytest.raises(InputError, match="may be at"):
        read(sales.folder, "id")
    hint = Path(sales.folder, "metadata/version-hint.text")
    hint.write_text(Path(again.table.metadata_location).name)
    assert read(sales.folder, "id") == [3]
    again.append(day_of(4, 1))  # through the catalog, which leaves the hint behind
    with pytest.raises(InputError, match="may be at"):
        read(sales.folder, "id")


def test_iceberg_defaults_and_partitions_have_the_types_of_the_table(catalog, tmp_path):
    keys = {"at": [NOON], "rate": [Decimal("1.50")], "shop": ["007"], "open": [True]}
    table = catalog.create_table("shop.typed", (rows := pa.table({"id": [0], **keys})).schema)
    with table.update_spec() as update:
        for key in keys:
            update.add_identity(key)
    table.append(rows)
    metadata = metadata_of(table)
    added = {"date": "2024-01-31", "decimal(3, 1)": "2.5", "uuid": str(UUID(int=7))}
    for number, (kind, default) in enumerate(added.items(), 20):
        field = {"id": number, "name": kind[:4], "type": kind, "required": False}
        metadata["schemas"][0]["fields"].append(field | {"initial-default": default})
    (path := tmp_path / "v9.metadata.json").write_text(json.dumps(metadata | {"format-version": 3}))
    (row,) = rows_of(path)
    defaults = {"date": dt.date(2024, 1, 31), "deci": Decimal("2.5"), "uuid": UUID(int=7)}
    assert row == rows.to_pylist()[0] | defaults
    assert read(path, "id", filters=[(name, "==", value) for name, value in row.items()]) == [0]


def test_tables_that_cannot_be_read_are_refused_by_name(tmp_path, catalog, monkeypatch):
    write_deltalake(delta := tmp_path / "delta", day_of(0))
    features = {"readerFeatures": ["variantShredding"], "writerFeatures": ["variantShredding"]}
    commit(delta, {"protocol": {"minReaderVersion": 3, "minWriterVersion": 7, **features}})
    write(tmp_path / "damaged/_delta_log" / f"{0:020}.json", x=[1])
    empty = Iceberg(catalog)
    monkeypatch.setenv("PYICEBERG_CATALOG__BAD_ONE__URI", "sqlite://me:hunter2@/a.db")
    metadata = metadata_of(empty.table)
    metadata["schemas"][0]["fields"][0]["type"] = "variant"
    (tmp_path / "v1.metadata.json").write_text(json.dumps(metadata))
    for url, message in {
        tmp_path / "v1.metadata.json": "does not accept its metadata .* type: 'variant'$",
        delta: f"Delta table {delta}: .*(?i:variantShredding)",
        tmp_path / "damaged": "Delta table .*damaged",
        empty.url: "shop.sales: it has no rows",
        "iceberg://lake/shop.absent": "catalog 'lake' did not give the table 'shop.absent'",
        "iceberg://bad_one/shop.sales": "catalog 'bad_one' did not give",
        "iceberg://other/shop.sales": "PYICEBERG_CATALOG__OTHER__URI",
        "iceberg://shop.sales": "not of the form",
    }.items():
        with pytest.raises(InputError, match=message) as raised:
            read(url, "id")
        assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize("secret", ["hunter2: x", "{hunter2}"])
def test_a_catalogs_file_that_is_not_yaml_is_not_quoted(tmp_path, monkeypatch, secret):
    (tmp_path / ".pyiceberg.yaml").write_text(f"catalog:\n  lake:\n    token: {secret}\n")
    monkeypatch.setenv("PYICEBERG_HOME", str(tmp_path))
    with pytest.raises(InputError, match=r"\.pyiceberg\.yaml at line 3") as raised:
        read("iceberg://lake/shop.sales", "id")
    assert "hunter2" not in str(raised.value)


def test_a_catalog_that_repeats_half_of_a_credential_is_not_quoted(monkeypatch):
    def refuse(*_, **settings):
        raise ValueError(f"bad client_secret={settings['credential'].partition(':')[2]}")

    monkeypatch.setenv("PYICEBERG_CATALOG__LAKE__CREDENTIAL", "me:hunter2")
    monkeypatch.setattr("pyiceberg.catalog.load_catalog", refuse)
    with pytest.raises(InputError, match=r"client_secret=\*\*\*$"):
        read("iceberg://lake/shop.sales", "id")


def test_only_the_client_of_a_job_on_a_table_needs_its_library(sales, tmp_path):
    sales.delete(0, [1])
    chunks = source_of(sales.url, "id").chunks(100)
    script = """
import pickle, sys
sys.modules.update(deltalake=None, pyiceberg=None, pyroaring=None)
import dasknw.batch.score
from dasknw.storage.listing import list_files
print(sum(len(b["id"]) for c in pickle.load(sys.stdin.buffer) for b in c.read(["id"], 99)))
print(len(list_files([sys.argv[1]]).files))
list_files([sys.argv[2]])
"""
    plain = write(tmp_path / "plain/a.parquet", x=[1]).parent
    command = [sys.executable, "-c", script, plain, sales.url]
    ran = subprocess.run(command, input=pickle.dumps(chunks), capture_output=True)
    assert ran.stdout.split() == [b"119", b"1"]
    assert ran.stderr.decode().endswith(f"pip install 'dasknw[{type(sales).__name__.lower()}]'\n")


def test_both_inputs_read_one_snapshot(sales):
    training = list_files([sales.url])
    sales.append(day_of(3))
    assert ParquetSource(list_files([sales.url], None, training), ["id"]).rows == 120


def predictions(output):
    return dasknw.read(output).sort_values("id")["prediction"].to_numpy()


def expected(rows, queries):
    weights = np.exp(-0.5 * (np.subtract.outer(queries["x"], rows["x"]) / 0.2) ** 2)
    return weights @ rows["y"].to_numpy() / weights.sum(axis=1)


JOB = {"target": "y", "features": ["x"], "bandwidth": 0.2, "degree": 0}


def test_a_night_reads_what_has_changed_and_keeps_no_deleted_row(sales, tmp_path):
    queries = write(tmp_path / "queries.parquet", id=range(5), x=np.linspace(0, 1, 5))
    job = JOB | {"train": sales.url, "query": queries, "cache": tmp_path / "cache"}

    def night(*deleted):
        record = dasknw.score(**job, output=tmp_path / "out", max_age="1d")
        (snapshot,) = record["snapshots"]
        assert snapshot.items() >= ({"input": "train"} | sales.version()).items()
        rows = pa.concat_tables(days).to_pandas().query("id not in @deleted")
        assert record["train_rows"] == len(rows)
        truth = expected(pa.table(rows), pq.read_table(queries))
        np.testing.assert_allclose(predictions(tmp_path / "out"), truth, rtol=1e-6)
        return record["train_files_read"]

    days = [day_of(day) for day in range(3)]
    assert night() == 3
    days.append(day_of(3))
    sales.append(days[-1])
    assert night() == 1
    sales.delete(1, [0, 5])
    assert night(40, 45) == 1
    sales.delete(0, [*range(40)])
    assert night(40, 45, *range(40)) == 0
    with pytest.raises(InputError, match="overlaps train"):
        dasknw.score(**job, output=f"{sales.folder}/scores")


def test_a_backfill_scores_again_the_dates_whose_rows_were_deleted(sales, tmp_path):
    job = JOB | {"train": sales.url, "query": sales.url + "/day={date}"}
    job |= {"filters": [["day", "<", "{date}"]], "output": f"{tmp_path}/out/{{date}}"}
    dates = {"since": "2024-01-02", "until": "2024-01-03"}
    assert len(dasknw.backfill(**job, **dates)["scored"]) == 2
    sales.append(day_of(3))
    sales.delete(2, [3])
    assert dasknw.backfill(**job, **dates) == {"scored": ["2024-01-03"], "skipped": ["2024-01-02"]}
    truth = expected(pa.concat_tables([day_of(0), day_of(1)]), day_of(2))
    np.testing.assert_allclose(predictions(tmp_path / "out/2024-01-03"), np.delete(truth, 3), 1e-6)
    with pytest.raises(Stale):
        dasknw.score(**job | {"query": sales.url}, max_age="0.001s")


def test_files_of_expired_snapshots_keep_their_age(catalog):
    sales = Iceberg(catalog)
    sales.append(day_of(0))
    first = sales.table.current_snapshot().snapshot_id
    sales.delete(0, [1])
    sales.table.maintenance.expire_snapshots().by_id(first).commit()
    os.utime(source_of(sales.url, "id").files[0], (1e9, 1e9))
    assert source_of(sales.url, "id").newest.year == 2001


def test_tables_on_s3_are_scored_on_a_cluster(s3, cluster, tmp_path, monkeypatch):
    url, options = s3
    key, secret, endpoint = options["key"], options["secret"], options["endpoint_url"]
    own = {"AWS_ACCESS_KEY_ID": key, "AWS_SECRET_ACCESS_KEY": secret, "AWS_REGION": "us-east-1"}
    own |= {"AWS_ENDPOINT_URL": endpoint, "AWS_ALLOW_HTTP": "true"}
    delta = f"{url}/delta"
    for day, mode in enumerate(["append", "overwrite", "append"]):
        write_deltalake(delta, day_of(day), mode=mode, partition_by="day", storage_options=own)
        if day == 1:
            DeltaTable(delta, storage_options=own).create_checkpoint()
    own = {"s3.access-key-id": key, "s3.secret-access-key": secret, "s3.region": "us-east-1"}
    sales = Iceberg(catalog_in(tmp_path, warehouse=url, **own, **{"s3.endpoint": endpoint}))
    monkeypatch.setenv("PYICEBERG_CATALOG__LAKE__URI", f"sqlite:///{tmp_path}/catalog.db")
    sales.append(day_of(0))
    sales.delete(0, [3])

    job = JOB | {"train": delta, "query": sales.url, "output": tmp_path / "out"}
    record = dasknw.score(**job, storage_options=options, scheduler=cluster)
    truth = expected(pa.concat_tables([day_of(1), day_of(2)]), day_of(0))
    np.testing.assert_allclose(predictions(tmp_path / "out"), np.delete(truth, 3), 1e-6)
    assert [each["format"] for each in record["snapshots"]] == ["delta", "iceberg"]
    assert key not in str(record) and secret not in str(record)
    assert len(read(sales.folder, "id", storage_options=options)) == 39
    with pytest.raises(InputError, match="overlaps query"):
        dasknw.score(**job | {"output": f"{sales.folder}/data"}, storage_options=options)
    with pytest.raises(InputError, match="refused") as raised:
        read(sales.url, "id", storage_options=options | {"secret": "wrong-secret"})
    assert "wrong-secret" not in str(raised.value)
