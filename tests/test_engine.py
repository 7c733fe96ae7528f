"""However the engine cuts, skips or reuses work, the result is the formula's."""

import tracemalloc
from dataclasses import replace
from unittest.mock import patch

import lakes
import naive
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from support import (
    Crowd,
    assert_matches_reference,
    assert_promise_kept,
    frame_of,
    prepare,
    score,
    source_of,
)

import dasknw
from dasknw.engine.description import describe
from dasknw.engine.plan import make_plan
from dasknw.engine.scoring import execute, keep
from dasknw.engine.stages import Recompute
from dasknw.engine.survey import survey
from dasknw.executors.base import Executor
from dasknw.model.results import STATUSES
from dasknw.options import Regression
from dasknw.routes.pairwise import walks

LINE = {"target": "y", "features": ["x"], "bandwidth": 0.3}


@pytest.fixture
def rng():
    return np.random.default_rng(0)


class Lake:
    """A folder of training files, and runs on it."""

    def __init__(self, folder):
        self.folder, self.parts = folder, []

    def add(self, **columns):
        lakes.write(self.folder / "train" / f"{len(self.parts)}.parquet", **columns)
        self.parts.append(pd.DataFrame(columns))

    def run(self, query, cached=False, route="auto", **options):
        """Hold the result to the promise, and return the record."""
        path, output = self.folder / "query.parquet", self.folder / "output"
        query = pd.DataFrame(query)
        if not (cached and path.exists()):  # a new file would have nothing in the cache
            query.to_parquet(path)
        record = dasknw.score(
            train=str(self.folder / "train"),
            query=str(path),
            output=str(output),
            cache=str(self.folder / "cache") if cached else None,
            route=route,
            **options,
        )
        result = pd.read_parquet(output).drop(columns=query.columns)
        assert_promise_kept(result[:20], pd.concat(self.parts), query[:20], **options)
        return record


@pytest.fixture
def lake(tmp_path):
    return Lake(tmp_path)


@pytest.fixture
def sorted_lake(lake, rng):
    """File i has 40 rows with x just above 100 i, and the same `file` and `day`."""
    for index in range(5):
        x = 100 * index + rng.random(40)
        day = np.datetime64("2024-01-01", "ms") + (x * 86_400_000).astype("timedelta64[ms]")
        lake.add(x=x, day=day, file=np.full(40, index * 1.0), y=2 * x + rng.normal(size=40))
    return lake


@pytest.mark.parametrize(
    ("x", "options", "files"),
    [
        ([200.1, 200.9], {}, 1),
        ([100.5, 200.5], {"kernel": "epanechnikov"}, 2),
        ([150.5], {}, 2),  # far from every row, so the nearest on both sides count
        ([900.0], {}, 1),
        ([150.5], {"kernel": "epanechnikov"}, 1),
        ([200.5], {"tol": 0}, 5),
        ([200.5], {"neighbors": 50}, 5),
        ([0.5], {"weight": "file"}, 5),  # the nearest file weighs nothing
    ],
)
def test_footers_spare_the_files_out_of_reach(sorted_lake, x, options, files):
    record = sorted_lake.run({"x": x}, **LINE, **options)
    assert (record["train_files_read"], record["train_rows"]) == (files, 200)


def test_footers_compare_times_in_other_units(sorted_lake):
    query = {"day": np.array(["2024-07-19T12:00"], "datetime64[ns]")}
    record = sorted_lake.run(query, target="y", features=["day"], bandwidth="6h")
    assert record["train_files_read"] == 1


@pytest.mark.parametrize("gap", [None, np.nan])
def test_rows_beyond_a_file_without_targets_are_found(sorted_lake, gap):
    sorted_lake.add(
        x=[500.0, 501.0, 502.0],
        day=sorted_lake.parts[0].day[:3].to_numpy(),
        file=[5.0] * 3,
        y=[gap, gap, gap],
    )
    record = sorted_lake.run({"x": [501.0]}, **LINE)
    assert record["skipped_rows"] == {"y": 3}


def test_skipping_files_does_not_change_the_polynomial(sorted_lake):
    # `file` is constant within reach but not overall, so the design is singular.
    options = {"features": ["x", "file"], "bandwidth": {"x": 0.3, "file": np.inf}, "degree": 1}
    sorted_lake.run({"x": [0.1, 0.9], "file": [0.0, 2.0]}, target="y", **options)


def test_cached_gradients_survive_a_wider_range(lake, rng):
    options = {"features": ["x", "z"], "bandwidth": 1, "metric": "manhattan", "gradient": True}
    for extent in (0.4, 0.9):
        x, z = extent * rng.random((2, 50))
        lake.add(x=x, z=z, y=3 * x + z)
        record = lake.run({"x": [0.1, 0.3], "z": [0.2, 0.2]}, cached=True, target="y", **options)
    assert record["train_rows"] == 100


def test_pruned_sums_from_the_cache_are_still_checked(lake, rng):
    # The slope of a tight cluster feels rows so distant that pruning leaves them out.
    options = LINE | {"bandwidth": 1, "kernel": "exponential", "degree": 1, "weight": "w"}
    query, routes = {"x": np.full(400, 2e-5)}, []
    first = np.r_[1e-6 * rng.random(100), 39 + rng.random(100)]
    for route, x in (("pruned", first), ("direct", 1e3 + rng.random(30_000))):
        lake.add(x=x, y=1.0 * ((x > 1) & (x < 99)), w=np.ones(len(x)))
        routes.append(lake.run(query, cached=True, route=route, **options)["route"])
    assert routes == ["pruned", "direct"]


@pytest.mark.parametrize(
    ("route", "bandwidth", "ran"),
    [
        ("direct", 0.3, "direct"),
        ("pruned", 0.3, "pruned"),
        ("products", 300, "products"),
        ("products", 0.003, "direct"),  # over so many bandwidths, products would cancel
        ("cells", 300, "cells"),
    ],
)
def test_the_record_names_the_route_that_ran(lake, rng, route, bandwidth, ran):
    lake.add(x=1000 * rng.random(500), y=rng.random(500))
    with patch.object(walks, "descend", wraps=walks.descend) as down_a_tree:
        record = lake.run({"x": [1.0, 900.0]}, **LINE | {"route": route, "bandwidth": bandwidth})
    assert (record["plan"]["route"], record["route"]) == (route, ran)
    assert down_a_tree.called == (ran == "pruned")


@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize(
    "options",
    [{"route": "direct"}, {"route": "pruned", "degree": 1}, {"route": "cells"}, {"neighbors": 9}],
    ids=str,
)
def test_the_plan_counts_the_tasks_that_are_submitted(sorted_lake, monkeypatch, options, cached):
    def counted(plan, sink):
        executor = plan.run.executor
        with patch.object(executor, "submit", wraps=executor.submit) as submit:
            outcome = execute(plan, sink)
        counts.append(submit.call_count)
        return outcome

    counts, query = [], {"x": np.linspace(0, 401, 900)}
    monkeypatch.setattr("dasknw.batch.score.execute", counted)
    monkeypatch.setattr(Executor, "memory", 1 << 18)
    for _ in range(1 + cached):
        plan = sorted_lake.run(query, cached, **LINE | {"bandwidth": 30}, **options)["plan"]
        assert plan["blocks"] > 2
        assert plan["tasks"] == counts[-1]


@pytest.mark.parametrize(
    ("rows", "queries", "options"),
    [
        (200_000, 100, {"route": "direct"}),
        (100_000, 20_000, {"route": "pruned", "bandwidth": 0.002}),
        (100_000, 20_000, {"route": "cells"}),
        (20_000, 5_000, {"neighbors": 100, "kernel": "epanechnikov"}),
    ],
)
def test_a_pass_stays_within_the_memory_that_was_planned(rng, rows, queries, options):
    train = pd.DataFrame(rng.random((rows, 3)), columns=["a", "b", "y"])
    options = {"target": "y", "features": ["a", "b"], "bandwidth": 0.03} | options
    plan = make_plan(*prepare(train, train[:queries], 1, **options))
    execute(plan, lambda *_: None)  # compiles
    tracemalloc.start()
    try:
        execute(plan, lambda *_: None)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert 0.05 < peak / describe(plan)["memory_bytes"] <= 1


def cramped(memory, train, query, **options):
    """Return the plan and the result, when each thread has so many bytes."""
    executor = Crowd()
    executor.memory = memory
    options = Regression(**options)
    run = survey(source_of(train, options.train_columns, 5), options, executor)
    arguments = run, [options], source_of(query, options.query_columns, 3)
    return make_plan(*arguments), frame_of(*arguments)


@pytest.fixture
def table(rng):
    x, z, noise = rng.normal(size=(3, 2000))
    columns = {"x": x, "z": z, "g": rng.integers(3, size=2000), "w": rng.exponential(size=2000)}
    return pd.DataFrame(columns | {"y": np.sin(x) + noise})


@pytest.fixture
def awkward(table):
    query = table[:200].copy()
    query.loc[::40, "x"] = [np.nan, 9.0, -40.0, 1e6, np.nan]
    query.loc[10, "g"] = 7
    return query


@pytest.mark.parametrize(
    "options",
    [
        {"features": ["x"], "bandwidth": 0.02},
        {"features": ["x", "z"], "bandwidth": 0.5, "by": ["g"], "weight": "w"},
    ],
)
def test_a_summary_in_regions_gives_the_same_result(table, awkward, options):
    plan, result = cramped(1 << 16, table, awkward, target="y", route="cells", **options)
    assert plan.routes[0].regions > 1
    assert len(plan.blocks) > 1
    assert_promise_kept(result[::5], table, awkward[::5], target="y", **options)


@pytest.mark.parametrize(
    ("route", "options"),
    [
        ("pruned", {"neighbors": 50}),
        ("pruned", {"degree": 1}),
        ("moments", {"kernel": "epanechnikov"}),
        ("products", {}),
    ],
)
def test_blocks_of_queries_return_in_order(table, awkward, route, options):
    plan, result = cramped(1 << 15, table, awkward, route=route, **LINE, **options)
    assert len(plan.blocks) > 2
    assert plan.batch < len(table) / 5
    assert_promise_kept(result[::5], table, awkward[::5], **LINE, **options)


@pytest.mark.parametrize("route", ["pruned", "cells"])
def test_chunks_and_blocks_may_have_nothing_to_offer(table, route):
    train = table[:90].copy()
    train.loc[:29, "x"] = np.nan  # the whole first chunk
    train.loc[train.g == 2, "w"] = 0
    options = LINE | {"by": ["g"], "weight": "w"}
    for query in (table[:12], train[:1]):
        assert_matches_reference(route, train, query, **options)
    assert score(route, train, table[:0], **options).shape == (0, 3)


def test_the_sample_of_many_files_is_as_good_as_that_of_one(rng):
    # Copies would make the rows look crowded, and a summary far smaller than it is.
    train = pd.DataFrame(rng.random((100_000, 2)), columns=["x", "y"])
    run, _, _ = prepare(train, train[:1], pieces=365, **LINE)
    sample = np.asarray(run.model.training.sample["x"])
    assert len(np.unique(sample)) == len(sample) > 1500
    assert_allclose(np.isin(train.x, sample).reshape(4, -1).sum(axis=1) / len(sample), 0.25, 0.3)


@pytest.fixture
def rare(rng):
    """So few rows have a `y` or a weight that the survey's sample holds none of them."""
    train = pd.DataFrame({"x": rng.random(20_000), "c": "a", "v": 1.0, "y": np.nan, "w": 0.0})
    run, _, _ = prepare(train, train, **LINE | {"target": "v"})
    unsampled = train.index[~train.x.isin(np.asarray(run.model.training.sample["x"]))]
    train.loc[unsampled[:3], ["y", "w"]] = [[1.0, 1.0], [2.0, 1.0], [4.0, 2.0]]
    return train


def test_a_rare_target_can_be_planned(rare):
    options = {"target": ["v", "y"], "features": ["x", "c"], "bandwidth": {"x": 0.3, "c": 0.5}}
    result = score("auto", rare, rare[:600], **options)
    assert_promise_kept(result[:3], rare, rare[:3], **options)


def test_rare_weights_can_be_planned_in_regions(rare):
    options = LINE | {"target": "u", "weight": "w"}
    rare["u"] = 2 * rare.x
    _, result = cramped(1 << 20, rare, rare[:3], route="cells", **options)
    assert_promise_kept(result, rare, rare[:3], **options)


def test_a_group_without_one_target_is_unseen_for_that_target(table):
    train = table[:60].assign(v=table.z.where(table.g != 1))
    options = LINE | {"target": ["y", "v"], "by": ["g"]}
    assert_matches_reference("pruned", train, table[:12], **options)


@pytest.mark.parametrize("route", ["direct", "pruned"])
def test_the_largest_float_as_a_feature_moves_no_other_fit(rng, route):
    x = rng.random(60)
    train = pd.DataFrame({"x": [*x, np.finfo(float).max], "y": [*2 * x, 0]})
    result = score(route, train, pd.DataFrame({"x": [0.01, 0.5]}), **LINE, degree=1)
    assert_allclose(result.prediction, [0.02, 1])


@pytest.mark.parametrize("by", [(), ("g",)])
def test_slabs_share_the_translation_from_one_summary(table, awkward, by):
    options = {"target": "y", "features": ["x", "z"], "bandwidth": 0.5, "by": by}
    plan = make_plan(*prepare(table, awkward, route="cells", **options))
    plan.routes[0] = replace(plan.routes[0], slabs=3)
    blocks = [pd.DataFrame(result) for [result] in execute(plan, keep).values]
    result = pd.concat(blocks).assign(status=lambda frame: np.take(STATUSES, frame.status))
    assert_promise_kept(result[::5], table, awkward[::5], **options)


@pytest.mark.parametrize("options", [{}, {"tol": 1e-4}, {"interval": 0.9, "by": ["g"]}])
def test_pruning_multiplies_its_tiles_for_many_queries(options):
    rng = np.random.default_rng(6)
    train = pd.DataFrame(rng.random((20_000, 5)), columns=list("abcde"))
    train = train.assign(y=train.a + rng.standard_normal(len(train)), g=train.index % 2)
    options = options | {"target": "y", "features": list("abcde"), "bandwidth": 0.06}
    query = train[:2500] + np.array([0.01] * 6 + [0])
    query["g"] = train.g
    result = score("pruned", train, query, **options)
    assert_promise_kept(result[::60], train, query[::60], **options)


@pytest.mark.parametrize(("fetch", "few_rows"), [(True, False), (False, False), (True, True)])
def test_the_doubted_queries_of_many_blocks_share_their_passes(rng, monkeypatch, fetch, few_rows):
    """Unless the rows are few, and each block passes over them itself."""
    monkeypatch.setattr("dasknw.engine.fused._FEW_ROWS", 100 * few_rows)
    train = pd.DataFrame(rng.random((3000, 3)), columns=["a", "b", "y"])
    query = train[:800].assign(a=np.where(np.arange(800) % 25, train.a[:800], 1.5))
    query.loc[200:239, "a"] = 0.5  # so that one block has no doubts
    options = {"target": "y", "features": ["a", "b"], "bandwidth": 0.03}
    plan = make_plan(*prepare(train, query, route="cells", **options))
    plan = replace(plan, blocks=[(chunk,) for chunk in plan.queries.chunks(40)])
    passes, summed = [], Recompute.summed
    monkeypatch.setattr(Recompute, "summed", lambda *args: passes.append(1) or summed(*args))
    outcome = execute(plan, keep, fetch)
    assert outcome.recomputed >= 30
    assert len(passes) == len(plan.blocks) - 1 if few_rows else len(passes) <= 3
    predictions = np.concatenate([result["prediction"] for [result] in outcome.values])
    expected = naive.score(train, query, **options).prediction
    np.testing.assert_allclose(predictions, expected, rtol=0, atol=1e-8 * train.y.std())
