import json
import math
import os
import re
import resource
import subprocess
import sys

import dask.dataframe as dd
import duckdb
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dasknw
from dasknw.errors import InputError

AT_ZERO = 10 / (1 + math.exp(0.5))  # 3.775407


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.makedirs("lake/train")
    os.mkdir("query")
    pq.write_table(pa.table({"x": [0, 1, 2], "y": [0, 10, None]}), "lake/train/a.parquet")
    pq.write_table(pa.table({"x": [0.0, 500.0]}), "query/a.parquet")
    names = {"target": "y", "features": "x", "bandwidth": 1}
    return {"train": "lake/train", "query": "query", "output": "out", **names}


def tree():
    return sorted((root, sorted(files)) for root, _, files in os.walk("."))


def test_the_result_and_its_record(job):
    record = dasknw.score(**job)
    result = dasknw.read("out")
    assert list(result) == ["x", "prediction", "status", "kernel_mass"]
    assert result["prediction"].tolist() == pytest.approx([AT_ZERO, 10])
    assert result["status"].tolist() == ["ok", "extrapolated"]
    with open("out/_run.json") as file:
        assert json.load(file) == record == result.attrs["run"]
    expected = {"format": 1, "bandwidth": {"x": 1}, "train_rows": 2, "query_rows": 2}
    assert expected.items() <= record.items()
    assert (record["skipped_rows"], record["train_files_read"]) == ({"y": 1}, 1)
    assert (record["status"]["ok"], record["status"]["no_support"]) == (1, 0)
    assert record["versions"]["dasknw"] == dasknw.__version__
    assert sorted(os.listdir()) == ["lake", "out", "query"]


@pytest.mark.parametrize(
    "read",
    [
        pd.read_parquet,
        lambda path: dd.read_parquet(path).compute(scheduler="sync"),
        lambda path: duckdb.read_parquet(path).df(),
        lambda path: pl.read_parquet(f"{path}/*.parquet").to_pandas(),
    ],
    ids=["pandas", "dask", "duckdb", "polars"],
)
def test_other_tools_read_the_folder(job, read):
    dasknw.score(**job)
    assert read("out")["prediction"].tolist() == pytest.approx([AT_ZERO, 10])


def test_queries_keep_their_order_and_exact_ids(job):
    os.remove("query/a.parquet")
    ids = [30, 10, 10, 2**53 + 1, None]
    queries = pa.table({"id": ids, "x": [0, None, 0, 0, 500]})
    for name, start, count in (("2", 0, 2), ("10", 2, 1), ("11", 3, 2)):
        pq.write_table(queries.slice(start, count), f"query/{name}.parquet")
    dasknw.score(**job)
    result = pq.read_table("out")
    assert result.select(["id", "x"]).equals(queries)
    assert result["status"].to_pylist()[1] == "missing_feature"
    assert result["prediction"].to_pylist()[1] is None
    assert dasknw.read("out", ["id"])["id"].dropna().tolist() == ids[:4]


def test_no_queries_give_an_empty_table_with_the_columns(job):
    pq.write_table(pa.table({"x": pa.array([], pa.float64())}), "query/a.parquet")
    assert dasknw.score(**job)["query_rows"] == 0
    assert list(pd.read_parquet("out")) == ["x", "prediction", "status", "kernel_mass"]


def test_the_record_is_strict_json_without_secrets(job):
    dasknw.score(**job | {"bandwidth": math.inf}, storage_options={"odd": "hunter2"})
    with open("out/_run.json") as file:
        text = file.read()
    assert "hunter2" not in text
    assert json.loads(text, parse_constant=pytest.fail)["bandwidth"] == {"x": "inf"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"output": "query"}, "overlaps query"),
        ({"output": "lake"}, "overlaps train"),
        ({"output": "lake/train/out"}, "overlaps train"),
        ({"output": "link/out"}, "overlaps train"),
        ({"output": "lake/out", "train": "lake/*"}, "overlaps train"),
        ({"output": "lake/out", "train": "lake/**/*.parquet"}, "overlaps train"),
        ({"cache": "out/cache"}, "overlaps output"),
        ({"filters": [["x", ">", 5]]}, "o training row"),
        ({"features": "z"}, "'z'"),
        ({"output": None}, "The job has no output"),
    ],
)
def test_a_bad_job_touches_nothing(job, change, message):
    os.symlink("lake/train", "link")
    dasknw.score(**job)
    before = tree()
    with pytest.raises(InputError, match=re.escape(message)):
        dasknw.score(**job | change)
    assert tree() == before


def test_an_output_may_lie_beside_what_a_glob_reads(job):
    for _ in range(2):
        record = dasknw.score(**job | {"train": "lake/train/*.parquet", "output": "lake/train/out"})
        assert record["train_rows"] == 2


def test_a_result_column_that_the_queries_have_is_refused(job):
    pq.write_table(pa.table({"x": [0.0], "Status": ["new"]}), "query/a.parquet")
    with pytest.raises(InputError, match="column 'Status'"):
        dasknw.plan(**job)


def test_plan_writes_nothing(job):
    before = tree()
    plan = dasknw.plan(**job)
    assert tree() == before
    assert (plan["train_rows"], plan["query_rows"], plan["tunes"]) == (2, 2, False)
    assert plan["route"] == dasknw.score(**job)["route"]


def test_a_full_disk_leaves_the_last_result(job):
    dasknw.score(**job)
    before = tree()
    flags = [f"--{name}={value}" for name, value in job.items()]
    child = subprocess.run(
        [sys.executable, "-B", "-m", "dasknw", "score", *flags],  # -B: no bytecode is cut short
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (200, 200)),
        capture_output=True,
        text=True,
    )
    assert child.returncode == 1
    assert "Cannot write the result" in child.stderr
    assert "Traceback" not in child.stderr
    assert tree() == before


def test_numbered_training_folders_match_text_labels(job):
    pd.DataFrame({"x": 0, "y": [1, 2], "store": ["7", "12"]}).to_parquet(
        "stores", partition_cols=["store"]
    )
    pq.write_table(pa.table({"x": [0, 0, 0], "store": ["12", "7", "A1"]}), "query/a.parquet")
    dasknw.score(**job | {"train": "stores"}, by="store", filters=[("store", ">", 3)])
    result = dasknw.read("out")
    assert result["prediction"][:2].tolist() == [2, 1]
    assert result["status"][2] == "unseen_category"


@pytest.mark.parametrize(
    ("days", "validation", "warns"),
    [([60, 61], None, True), ([60, 61], "forward", False), ([30.5, 61], None, False)],
)
def test_queries_later_than_every_row_call_for_forward_validation(
    job, caplog, days, validation, warns
):
    rows = {"x": range(60), "y": [math.sin(day / 5) + day % 3 for day in range(60)]}
    pq.write_table(pa.table(rows), "lake/train/a.parquet")
    pq.write_table(pa.table({"x": days}), "query/a.parquet")
    record = dasknw.score(**job | {"bandwidth": "auto"}, validation=validation)
    for said in (caplog.text, " ".join(record["tuning"]["notices"])):
        assert ('set validation = "forward"' in said) == warns
