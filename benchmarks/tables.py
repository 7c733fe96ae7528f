"""One job on a Delta or Iceberg table, and on the same table's Parquet files as a plain folder."""

import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import harness
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from deltalake import write_deltalake
from harness import Row, Size, duration, ratio
from pyiceberg.catalog.sql import SqlCatalog

import dasknw

ROWS, QUERIES = 2_000_000, 10_000


def write_delta(rows: pa.Table, folder: Path) -> Path:
    write_deltalake(folder / "table", rows, partition_by="day")
    return folder / "table"


def write_iceberg(rows: pa.Table, folder: Path) -> Path:
    catalog = SqlCatalog("lake", uri=f"sqlite:///{folder}/catalog.db", warehouse=f"file://{folder}")
    catalog.create_namespace("shop")
    table = catalog.create_table("shop.sales", rows.schema)
    table.update_spec().add_identity("day").commit()
    table.append(rows)
    return folder / "shop/sales"


def seconds(train: Path, folder: Path) -> float:
    job = {"target": "y", "features": ["a", "b"], "bandwidth": 0.05}
    start = time.perf_counter()
    dasknw.score(train=train, query=folder / "queries.parquet", output=folder / "out", **job)
    return time.perf_counter() - start


def compare(files: int, size: Size) -> Iterator[Row]:
    a, b, noise = np.random.default_rng(0).random((3, count := size(ROWS)))
    day = np.arange(count) * files // count
    rows = pa.table({"day": day, "a": a, "b": b, "y": np.sin(6 * a) + b + noise})
    for name, write in {"Delta": write_delta, "Iceberg": write_iceberg}.items():
        with tempfile.TemporaryDirectory() as made:
            table, plain = write(rows, folder := Path(made)), folder / "plain"
            logs = shutil.ignore_patterns("_delta_log", "metadata")
            shutil.copytree(table, plain, ignore=logs, copy_function=os.link)
            pq.write_table(rows.select(["a", "b"])[: size(QUERIES)], folder / "queries.parquet")
            times = [[seconds(train, folder) for train in (table, plain)] for _ in range(2)]
            on_table, on_files = np.min(times, axis=0)
            yield {
                "Table": f"{name}, {count:,} rows in {files:,} files",
                "As a table": duration(on_table),
                "As plain files": duration(on_files),
                "Ratio": ratio(on_table / on_files),
            }


if __name__ == "__main__":
    harness.main({"few": partial(compare, 20), "many": partial(compare, 2_000)}, __doc__)
