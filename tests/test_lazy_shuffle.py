"""Dask collections as their own queries, with so little memory that rows and queries must meet."""

import os
import signal
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import support
from distributed import Client
from numpy.testing import assert_allclose
from services import DaskCluster
from test_collections import most_alive, watched
from test_shuffle import awkward, table

import dasknw
from dasknw import KernelRegressor
from dasknw.engine import plan as planning
from dasknw.executors import base, lazy
from dasknw.sources.collections import PartitionChunk

GROUPS = {"features": ["a", "b"], "bandwidth": 0.3, "by": ["shop"]}
NARROW = {"features": ["a", "b"], "bandwidth": 0.001}
NEAREST = {"features": ["a", "b"], "bandwidth": 1, "kernel": "uniform", "neighbors": 6}
SUMMARY = {"features": ["a"], "bandwidth": 0.05, "route": "cells"}


@pytest.fixture(autouse=True)
def _little_memory(monkeypatch):
    for module in base, lazy:
        monkeypatch.setattr(module, "THREAD_BYTES", 400_000)
    monkeypatch.setattr("dasknw.routes.choice._OBVIOUS_PAIRS", 0)
    monkeypatch.setattr(planning, "_SHUFFLE_NANOSECONDS", 0)
    monkeypatch.setattr("dasknw.routes.choice.READ_NANOSECONDS", 100)  # so that a shuffle pays
    monkeypatch.setattr("dasknw.sources.collections.ASSUMED_ROWS", 200)


@pytest.fixture
def reads(monkeypatch):
    """The number of times that each training partition is read."""
    found, read = Counter(), PartitionChunk.read

    def counted(chunk, *arguments):
        found[chunk.origin] += chunk.digest is not None
        return read(chunk, *arguments)

    monkeypatch.setattr(PartitionChunk, "read", counted)
    return found


def pieces(frame, rows=200):
    """A dataframe whose lengths and divisions are unknown, with an empty second partition."""
    edges = [0, rows, *range(rows, len(frame), rows), len(frame)]
    return dd.from_map(lambda *ends: frame[slice(*ends)], edges[:-1], edges[1:], meta=frame[:0])


def fitted(train, options):
    return KernelRegressor(**options).fit(train[["a", "b", "shop"]], train.y)


def is_shuffled(result):
    return result.expr.predictor.exchanges(result.npartitions)


def check(result, train, query, options, step=10):
    pd.testing.assert_index_equal(result.index, query.index, exact=False)
    options = {name: value for name, value in options.items() if name != "route"}
    support.assert_promise_kept(result[::step], train, query[::step], target="y", **options)


def with_far_queries(train):
    """Every partition has a query that no halo settles, and that no summary certifies."""
    query = awkward(train)
    query.loc[::100, "a"] = 1.5
    return query.set_axis(np.arange(len(query))[::-1] % 700)


def mostly_far(train):
    return train.assign(a=lambda frame: np.where(frame.t < 0.8, 1.5, frame.a))


@pytest.mark.parametrize("options", [GROUPS, SUMMARY], ids=str)
def test_reads_and_tasks_grow_with_the_rows_and_no_faster(options, reads):
    counts = []
    for rows in 1200, 2400:
        train = table(rows)
        model, query = fitted(pieces(train), options), with_far_queries(train)
        with dask.config.set(scheduler=pytest.fail):
            result = model.predict_frame(queries := pieces(query))
        assert result.npartitions == queries.npartitions
        reads.clear()
        check(result.compute(), train, query, options, rows // 30)
        counts.append((max(reads.values()), len(result.optimize().dask)))
    (passes, tasks), (more_passes, more_tasks) = counts
    assert more_passes == passes <= 5
    assert more_tasks < 2.1 * tasks


@pytest.mark.parametrize("options", [NARROW, SUMMARY], ids=str)
def test_more_strays_than_fit_in_memory_are_answered_a_block_at_a_time(options, monkeypatch):
    train, sizes, load = table(1200), [], dasknw.engine.blocks.read_queries
    query = mostly_far(train)
    result = fitted(pieces(train, 600), options).predict_frame(pieces(query))
    monkeypatch.setattr(
        "dasknw.engine.blocks.read_queries",
        lambda chunks, routes: sizes.append(sum(c.rows for c in chunks)) or load(chunks, routes),
    )
    check(result.compute(), train, query, options)
    assert 200 < max(sizes) < 500  # some blocks shared a pass, and the others did not


def test_neighbours_among_rows_beyond_memory_in_partitions_of_several_batches(reads):
    train = table(3000)
    query = with_far_queries(train)
    result = fitted(pieces(train, 1500), NEAREST).predict_frame(pieces(query, 500))
    reads.clear()
    check(result.compute(), train, query, NEAREST, 50)
    assert 1 < max(reads.values()) <= 5  # an index would read them once


def test_an_array_keeps_its_chunks_and_a_slice_reads_only_its_own(reads):
    train, loaded = table(1200), []
    x = train[["a", "b"]].to_numpy()
    queries = da.from_array(x, (200, 2)).map_blocks(lambda b: loaded.append(1) or b, meta=x[:0])
    model = KernelRegressor(0.001).fit(da.from_array(x, (500, 2)), train.y)
    result = model.predict(queries)
    assert result.chunks == queries.chunks[:1]
    wanted = KernelRegressor(0.001).fit(x, train.y).predict(x)
    for part, blocks in (slice(None), 6), (slice(None), 6), (slice(410, 420), 2):
        loaded.clear(), reads.clear()
        assert_allclose(result[part].compute(), wanted[part], rtol=0, atol=1e-7)
        assert len(loaded) <= blocks
        assert max(reads.values()) <= 4
    loaded.clear()
    some = model.predict_frame(queries).partitions[2].head(3)
    assert_allclose(some.prediction, wanted[some.index], rtol=0, atol=1e-7)
    assert some.index[0] == 400 and len(loaded) <= 2


def test_the_head_of_a_dataframe_reads_one_partition_of_queries():
    train, loaded = table(1200), []
    queries = pieces(train).map_partitions(lambda f: loaded.append(len(f)) or f, meta=train[:0])
    model = fitted(train, GROUPS)
    scored = queries.assign(p=model.predict(queries))
    for some in scored.head(5), scored.partitions[4].compute():
        assert_allclose(some.p, model.predict(some), rtol=0, atol=1e-7)
    assert loaded == [200, 200]


JOINS = {
    "picked": lambda t, model: t.assign(p=model.predict_frame(t).prediction),
    "residual": lambda t, model: t.assign(p=t.y - (t.y - model.predict(t))),
    "filtered": lambda t, model: t.assign(p=(p := model.predict(t)))[p.notnull()],
    "concat": lambda t, model: dd.concat(
        [t, model.predict(t).rename("p")], axis=1, ignore_unknown_divisions=True
    ),
}


@pytest.mark.parametrize("join", JOINS)
def test_queries_wait_for_their_results_on_disk(join):
    train = table(1200)
    most_alive.clear()
    queries, model = pieces(train).map_partitions(watched, meta=train[:0]), fitted(train, GROUPS)
    assert is_shuffled(model.predict(queries))
    found = JOINS[join](queries, model).compute(scheduler="sync")
    assert len(most_alive) == queries.npartitions
    assert max(most_alive) <= 2
    assert_allclose(found.y, train.y)
    assert_allclose(found.p, model.predict(train), rtol=0, atol=1e-7)


def test_processes_that_share_nothing_get_the_same_results():
    train = table(1200)
    result = fitted(train, NARROW).predict_frame(pieces(query := with_far_queries(train)))
    assert is_shuffled(result)
    # These threads are sent each task as a pickle, as Dask's processes are, and start sooner.
    with ThreadPoolExecutor(2) as pool:
        check(result.compute(scheduler="processes", pool=pool), train, query, NARROW)


@pytest.mark.parametrize("options", [GROUPS, SUMMARY], ids=str)
def test_a_job_on_dataframes_reads_them_a_few_times(options, reads, tmp_path):
    train = table(1200)
    query = with_far_queries(train).reset_index(drop=True)
    dasknw.score(train=pieces(train), query=pieces(query), output=tmp_path, target="y", **options)
    result = pd.read_parquet(tmp_path)
    check(result.drop(columns=query.columns), train, query, options)
    assert max(reads.values()) <= 8


def test_a_cluster_survives_the_loss_of_a_worker_and_computes_the_graph_again(tmp_path):
    def logged(frame):
        with (tmp_path / "reads").open("a") as log:
            print(len(frame), file=log)
        return frame

    def fatal(frame, partition_info):
        if partition_info["number"] == 3 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return frame

    train = table(1200)
    query, far = with_far_queries(train), mostly_far(train)
    with DaskCluster(tmp_path) as cluster, Client(cluster.address):
        cluster.add_workers(2)
        model = fitted(pieces(train, 600).map_partitions(logged, meta=train[:0]), NARROW)
        result = model.predict_frame(pieces(query))
        check(result.map_partitions(fatal, meta=result._meta).compute(), train, query, NARROW)
        assert (tmp_path / "died").exists()
        (tmp_path / "reads").unlink()
        check(result.compute(), train, query, NARROW)
        assert np.loadtxt(tmp_path / "reads").sum() <= 4 * len(train)
        # The graphs that blocks compute for their own strays find rows that the cluster holds.
        model = fitted(pieces(train, 600).persist(), NARROW)
        result = model.predict_frame(pieces(far))
        assert is_shuffled(result)
        check(result.compute(), train, far, NARROW)
