"""The sorted route, with rows as their own queries, so that its sums run from query to query."""

import math

import numpy as np
import pandas as pd
import pytest
import support
from numpy.testing import assert_allclose, assert_array_equal
from support import assert_promise_kept

from dasknw.engine import logs, plan
from dasknw.engine.plan import make_plan
from dasknw.engine.scoring import execute, keep
from dasknw.routes.sorted import route, running

ROWS, START = 2500, pd.Timestamp("2024-03-01")


def readings(rng):
    """Times are years of nanoseconds, in pairs too close for their floats to differ."""
    days = np.sort(np.where(rng.random(ROWS) < 0.1, 900, 0) + rng.uniform(0, 30, ROWS))
    ticks = (days * 86400e9).astype(np.int64)
    ticks[1::10] = ticks[::10] - 1
    frame = pd.DataFrame({"t": START + pd.to_timedelta(ticks), "x": rng.gamma(2, size=ROWS)})
    return frame.assign(
        day=frame.t.dt.date,
        step=rng.integers(40, size=ROWS),
        sensor=rng.choice(["a", "b", "c", "d"], ROWS, p=[0.7, 0.2, 0.098, 0.002]),
        y=np.sin(days) + np.cos(frame.x) + rng.normal(0, 0.3, ROWS),
        z=1e6 + frame.x * rng.normal(size=ROWS),
        w=rng.exponential(size=ROWS) * (rng.random(ROWS) < 0.9),
    )


TRAIN = readings(np.random.default_rng(0))
ALL = {"interval": 0.9, "gradient": True, "weight": "w", "target": ["y", "z"]}
X, T = {"features": ["x"], "bandwidth": 0.5}, {"features": ["t"], "bandwidth": "1d"}
STEPS, PAST = {"features": ["step"], "bandwidth": 3.0}, {"past_only": "t", "by": ["sensor"]}
CASES = {
    "exponential": STEPS | ALL | {"kernel": "exponential"},
    "exponential past": T | PAST | {"kernel": "exponential"},
    "exponential gap": T | PAST | {"kernel": "exponential", "gap": "1ns", "degree": 2},
    "gaussian past": T | PAST | {"interval": 0.9, "gradient": True},
    "gaussian, recent": X | {"half_life": {"x": 0.2}, "degree": 1},
    "gaussian, wider than the rows": X | {"half_life": {"x": 0.2}, "degree": 1, "bandwidth": 1e3},
    "decaying mean": PAST | {"features": [], "bandwidth": {}, "half_life": {"t": "6h"}},
    "decaying trend": T
    | PAST
    | {"bandwidth": {"t": math.inf}, "half_life": {"t": "3d"}, "degree": 1},
    "edges": STEPS | {"kernel": "uniform", "by": ["sensor"]},
    "recent window": T | {"kernel": "biweight", "half_life": {"t": "1min"}},
    "loess": X | {"kernel": "tricube", "neighbors": 0.3, "degree": 2, "by": ["sensor"]},
    "few neighbors": X | ALL | {"kernel": "tricube", "neighbors": 4, "degree": 1},
    "tied neighbors": STEPS | {"kernel": "epanechnikov", "neighbors": 62},
    "past neighbors": {"features": ["day"], "past_only": "day", "gap": "2d"}
    | {"kernel": "uniform", "neighbors": 100, "bandwidth": "1d"},
}


STREAMED = ("exponential past", "gaussian, recent", "recent window", "tied neighbors")


@pytest.mark.parametrize(
    ("case", "memory"), [(case, 2**30) for case in CASES] + [(case, 2**18) for case in STREAMED]
)
def test_every_row_gets_what_pairs_give_it(case, memory, monkeypatch):
    monkeypatch.setattr(support.Crowd, "memory", memory)
    monkeypatch.setattr(route, "_PART_ROWS", 1000)  # so that groups are indexed in parts
    found, query, options = assert_as_pairs(TRAIN[::-1], TRAIN, case)  # reversed, it is no log
    some = np.r_[3:ROWS:250, -3:0]
    assert_promise_kept(found.iloc[some], TRAIN, query.iloc[some], **options)


def assert_as_pairs(train, query, case):
    options = {"target": "y"} | CASES[case]
    query = pd.concat([query, query[:3].assign(x=[-1, 60, np.nan], sensor=["a", "a", "e"])])
    found, expected = (support.score(way, train, query, **options) for way in ("sorted", "direct"))
    assert_array_equal(found.filter(like="status"), expected.filter(like="status"))
    for name, close in (("prediction", {"atol": 2e-8}), ("kernel_mass", {"rtol": 1e-6})):
        assert_allclose(found.filter(like=name), expected.filter(like=name), **close)
    return found, query, options


LOGS = {
    "in order": (TRAIN, TRAIN),
    "late rows": (TRAIN.iloc[np.argsort(np.arange(ROWS) + 900 * (TRAIN.step == 0))], TRAIN),
    "rows in no order": (TRAIN.sort_values("x"), TRAIN),
    "queries in no order": (TRAIN, TRAIN.sort_values("x")),
    "gaps": (TRAIN.assign(y=TRAIN.y.mask(TRAIN.index < 700)), TRAIN.mask(TRAIN.step == 1)),
    "tied times": (TRAIN.assign(t=TRAIN.t.dt.floor("5D")),) * 2,
    "a forecast": (TRAIN[:2000], TRAIN[2000:]),
}


@pytest.mark.parametrize("case", ["exponential past", "exponential gap", "decaying mean"])
@pytest.mark.parametrize("log", LOGS)
def test_a_log_is_summed_rightly_in_any_order(case, log, monkeypatch):
    """The planner sees only a sample, so it may take any table for a log."""
    monkeypatch.setattr(
        route.Sorted, "priced", lambda work, _: route._Running(work.fit, 1e9, stride=300)
    )
    monkeypatch.setattr(logs, "READ_ROWS", 100)
    assert_as_pairs(*LOGS[log], case)


def test_each_block_reads_only_its_own_stretch_of_a_log(monkeypatch):
    train = TRAIN.iloc[np.arange(ROWS).repeat(8)].sort_values("t")
    monkeypatch.setattr(plan, "CHUNK_ROWS", 1000)
    planned = make_plan(*support.prepare(train, train, target="y", **CASES["exponential past"]))
    read, add = [], running.Sweep.add
    monkeypatch.setattr(
        running.Sweep, "add", lambda s, rows: read.append(len(rows)) or add(s, rows)
    )
    assert execute(planned, keep).routes == {"sorted"}
    assert len(planned.blocks) >= 20
    assert 2 * len(train) <= sum(read) < 3 * len(train)


def test_threads_put_each_block_of_a_large_log_in_its_place():
    rng = np.random.default_rng(0)
    train = (
        TRAIN.sample(300_000, replace=True, random_state=0)[["sensor"]]
        .assign(t=START + pd.to_timedelta(np.arange(300_000), "s"), y=rng.normal(size=300_000))
        .reset_index(drop=True)
    )
    options = {"target": "y"} | CASES["exponential past"]
    found = support.score("estimator", train, train, **options)
    assert_promise_kept(found[::149_999], train, train[::149_999], **options)


@pytest.mark.parametrize("case", ["exponential past", "loess"])
def test_the_planner_takes_it_for_a_table_as_its_own_queries(case):
    train = pd.concat([TRAIN] * 40)
    planned = make_plan(*support.prepare(train, train, **{"target": "y"} | CASES[case]))
    assert [each.name for each in planned.routes] == ["sorted"]


@pytest.mark.parametrize("first", [-3, 2**63 - 40, -(2**63)])
def test_many_whole_labels_find_their_own_groups(first):
    """So many are looked up in a table, whose ends must not take in other labels."""
    train = TRAIN.assign(step=first + TRAIN.step // 2 * 2)
    steps = pd.array([*train.step, first + 1, first + 39, ~first, None], "Int64")
    query = pd.DataFrame({"step": steps, "x": 1.0})
    options = X | {"target": "y", "by": ["step"], "kernel": "uniform", "bandwidth": 99.0}
    found = support.score("sorted", train, query, pieces=1, **options)
    assert_allclose(found.prediction[:ROWS], train.groupby("step").y.transform("mean"))
    assert found.status[ROWS:].tolist() == [*["unseen_category"] * 3, "missing_feature"]


@pytest.mark.parametrize("way", support.INTERFACES)
def test_files_and_the_estimator_take_it_too(way):
    options = {"target": "y"} | CASES["decaying mean"]
    found = support.score(way, TRAIN, TRAIN[::99].drop(columns="y"), route="sorted", **options)
    assert_promise_kept(found, TRAIN, TRAIN[::99], **options)
