"""Tables that are their own queries, in partitions of a few hundred rows."""

import os
import signal
from dataclasses import replace

import naive
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import support
from services import DaskCluster

import dasknw
from dasknw.engine import plan as planning
from dasknw.engine import shuffle
from dasknw.engine.plan import make_plan
from dasknw.engine.scoring import execute, keep
from dasknw.executors import base
from dasknw.executors.connect import open_executor
from dasknw.model.columns import concatenated
from dasknw.model.results import Presentation
from dasknw.options import Cluster
from dasknw.routes.partition import Partitioning
from dasknw.sources.parquet.chunks import ParquetChunk

PLANE = {"features": ["a", "b"], "target": "y"}


def table(rows=1500, seed=0):
    rng = np.random.default_rng(seed)
    a, b = np.where(rng.random(rows) < 0.5, rng.random((2, rows)), rng.normal(0.4, 0.1, (2, rows)))
    return pd.DataFrame(
        {
            "a": a,
            "b": b,
            "t": rng.random(rows),
            "shop": [f"shop {number}" for number in rng.integers(40, size=rows)],
            "mostly": np.where(rng.random(rows) < 0.7, -1, rng.integers(20, size=rows)),
            "w": rng.exponential(size=rows) * (rng.random(rows) < 0.9),
            "y": np.sin(6 * a) + b + rng.normal(size=rows),
            "z": np.where(rng.random(rows) < 0.8, a * b, np.nan),
        }
    )


def shuffled(train, query, executor=None, sink=keep, capacity=300, **options):
    """Return the result columns and the outcome."""
    run, candidates, queries = support.prepare(train, query, **options)
    plan = make_plan(replace(run, executor=executor or run.executor), candidates, queries)
    blocks = [(chunk,) for chunk in queries.chunks(len(query) // 5 + 1)]
    plan = replace(plan, blocks=blocks, partitioning=Partitioning(capacity, dimension=2))
    outcome = execute(plan, sink)
    result = concatenated([result for [result] in outcome.values])
    shown = Presentation.of_all(*candidates, run.model.variables)
    return pa.table(shown.to_arrow(result)).to_pandas(), outcome


def awkward(train):
    """The table's own rows, and queries that are far, incomplete or of an unknown group."""
    odd = train.head(40).assign(a=np.linspace(-3, 3, 40))
    odd.loc[:3, "b"], odd.loc[4:7, "shop"], odd.loc[8:9, "mostly"] = np.nan, "new", 99
    return pd.concat([train.head(700), odd, train.tail(-700)], ignore_index=True)


@pytest.mark.parametrize(
    "options",
    [
        {"bandwidth": 0.3, "by": "shop"},
        {"bandwidth": 0.004},
        {"bandwidth": 0.004, "weight": "w", "by": "mostly"},
        {"bandwidth": 0.04, "kernel": "epanechnikov", "degree": 1, "target": ["y", "z"]},
        {"bandwidth": 0.04, "kernel": "epanechnikov", "past_only": "t", "periodic": {"a": 1}},
        {"bandwidth": 1, "kernel": "uniform", "neighbors": 6, "by": "mostly"},
    ],
    ids=str,
)
def test_partitions_keep_the_promise_and_the_order(options):
    train, options = table(), PLANE | options
    options |= {"by": [options["by"]]} if "by" in options else {}
    result, outcome = shuffled(train, query := awkward(train), **options)
    support.assert_promise_kept(result, train, query, **options)
    assert outcome.recomputed < len(query) / 4


@pytest.mark.parametrize("options", [{"bandwidth": 0.3}, {"bandwidth": 0.004, "tol": 0}], ids=str)
def test_windows_that_no_halo_could_hold_meet_all_the_rows(options):
    train = table(700)
    result, outcome = shuffled(train, train, **PLANE, **options)
    support.assert_promise_kept(result, train, train, **PLANE, **options)
    assert outcome.recomputed == len(train)


def test_a_partition_with_fewer_than_k_rows_of_a_group_looks_further():
    train, options = table(), {"bandwidth": 1, "kernel": "uniform", "neighbors": 6, "by": ["g"]}
    train["g"] = 0
    # This group is too rare for the sample to show, and lies in two far corners.
    train.loc[:5, ["g", "a", "b"]] = [
        [1, at + step, at] for at in (0, 1) for step in (0, 1e-4, 2e-4)
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shuffle, "_SAMPLED", 15)
        result, _ = shuffled(train, train, **PLANE, **options)
    support.assert_promise_kept(result, train, train, **PLANE, **options)


def test_queries_at_one_place_are_shared_out(monkeypatch):
    train, sizes, results = table(), [], shuffle._results
    query = pd.concat([train.head(1)] * 2000, ignore_index=True)
    monkeypatch.setattr(shuffle, "_results", lambda *a: sizes.append(len(a[2]["a"])) or results(*a))
    result, _ = shuffled(train, query, **PLANE, bandwidth=0.004)
    expected = naive.score(train, query.head(1), **PLANE, bandwidth=0.004).prediction[0]
    np.testing.assert_allclose(result.prediction, expected, atol=1e-8)
    assert sum(sizes) == len(query)
    assert max(sizes) <= 300


def test_the_planner_shuffles_a_table_that_outgrows_memory_and_reads_it_a_few_times(
    tmp_path, monkeypatch
):
    train, options = table(6000), PLANE | {"bandwidth": 0.3, "by": ["shop"]}
    folder, reads, read = support.write_parts(train, tmp_path / "rows", 3), [], ParquetChunk.read
    monkeypatch.setattr(base, "THREAD_BYTES", 400_000)
    monkeypatch.setattr(planning, "_SHUFFLE_NANOSECONDS", 0)

    def counted(chunk, *arguments):
        for batch in read(chunk, *arguments):
            reads.append(len(next(iter(batch.values()))))
            yield batch

    monkeypatch.setattr(ParquetChunk, "read", counted)
    record = dasknw.score(train=folder, query=folder, output=str(tmp_path / "out"), **options)
    result = pd.read_parquet(tmp_path / "out")
    assert record["plan"]["partitions"] > 1
    assert record["plan"]["blocks"] > 10
    # Rows and queries are each surveyed, sampled and shuffled, and the planner reads a few.
    assert sum(reads) < 7 * len(train)
    pd.testing.assert_frame_equal(result[train.columns], train)
    some = result.iloc[::20]
    support.assert_promise_kept(some.drop(columns=train.columns), train, some, **options)


def test_a_full_disk_is_named(monkeypatch):
    monkeypatch.setattr("tempfile.TemporaryFile", lambda **_: open("/dev/full", "r+b", 0))  # noqa: SIM115
    with pytest.raises(dasknw.DasknwError, match=r"No space left(?s:.*)DASK_TEMPORARY_DIRECTORY"):
        shuffled(table(), table(), **PLANE, bandwidth=0.004)


def test_a_cluster_survives_the_loss_of_a_worker_in_each_shuffle(tmp_path):
    def die_once(name):
        try:
            (tmp_path / name).mkdir()
        except FileExistsError:
            return
        os.kill(os.getpid(), signal.SIGKILL)

    def sink(index, chunks, results):
        if index == 3:
            die_once("ordering")
        return results

    def solving(job, tree, exchange, number, solve=shuffle._solve):
        if number == 4:
            die_once("solving")
        return solve(job, tree, exchange, number)

    train, options = table(), PLANE | {"bandwidth": 0.004}
    with DaskCluster(tmp_path) as cluster, pytest.MonkeyPatch.context() as patch:
        cluster.add_workers(3)
        with open_executor(Cluster(scheduler=cluster.address)) as executor:
            submit = executor.shuffle
            swapped = lambda f, *a: submit(solving if f is shuffle._solve else f, *a)  # noqa: E731
            patch.setattr(executor, "shuffle", swapped)
            result, _ = shuffled(train, query := awkward(train), executor, sink, **options)
    assert (tmp_path / "solving").exists()
    assert (tmp_path / "ordering").exists()
    support.assert_promise_kept(result, train, query, **options)


def test_consecutive_partitions_are_received_on_every_worker(cluster):
    """Blocks finish in order, a few at a time, so they would otherwise queue on one worker."""

    def receiver(exchange, number):
        return exchange.receive(number), os.getpid()

    with open_executor(Cluster(scheduler=cluster)) as executor:
        exchange = executor.shuffle(lambda: ({n: -n for n in range(40)}, None), [()], 40, "")
        found = executor.gather([executor.submit(receiver, exchange, n) for n in range(40)])
    shards, workers = zip(*found, strict=True)
    assert list(shards) == [[-n] for n in range(40)]
    assert all(len(set(workers[n : n + 4])) == 2 for n in range(37))
