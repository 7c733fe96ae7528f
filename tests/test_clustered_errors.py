"""Standard errors and bands where errors are correlated within clusters."""

from dataclasses import replace

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import support
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal

import dasknw
from dasknw.engine.plan import make_plan
from dasknw.errors import InputError
from dasknw.executors.base import Executor
from dasknw.executors.lazy import Lazy
from dasknw.routes.pairwise import scores

JOB = {"target": "y", "features": ["x"], "bandwidth": 0.1, "interval": 0.95, "clustered_by": "id"}
QUERY = pd.DataFrame({"x": [*np.linspace(0, 1, 11), np.nan, 3], "shop": 1})


def panel(rows, clusters, seed=0):
    """One cluster holds a third of the rows."""
    rng = np.random.default_rng(seed)
    (x, w), member = rng.random((2, rows)), rng.integers(-clusters // 2, clusters, rows).clip(0)
    y = np.sin(5 * x) + rng.normal(size=clusters)[member] + rng.normal(0, 0.2 + x)
    shop = rng.integers(2, size=rows)
    return pd.DataFrame({"x": x, "w": w, "id": member, "y": y, "won": 1.0 * (y > 0), "shop": shop})


@pytest.mark.parametrize(
    ("way", "options"),
    [
        ("cells", {"weight": "w"}),
        ("pruned", {"degree": 1, "gradient": True}),
        ("files", {"target": "won"}),
        ("estimator", {"degree": 1, "gradient": True}),
    ],
)
def test_they_match_the_reference(way, options):
    train = panel(2000, 60)
    train["id"] = train.id.map("patient {}".format).mask(train.id == 7)
    train.loc[::50, "x"] = np.nan
    with pytest.warns(match="Skipped") if way == "estimator" else np.errstate():
        support.assert_matches_reference(way, train, QUERY, **JOB | options)


@pytest.mark.parametrize("executor", [Executor, Lazy])
def test_rows_that_exceed_memory_give_the_same_errors(executor):
    train, options = panel(4000, 300), JOB | {"route": "direct"}
    run, *rest = support.prepare(train, QUERY, **options)
    run = replace(run, executor=executor())
    run.executor.memory = 100_000
    plan = make_plan(run, *rest)
    assert not plan.routes[0].visits.index_bytes and plan.batch < len(train) / 9
    assert_frame_equal(support.frame_of(run, *rest), support.score("direct", train, QUERY, **JOB))


def test_a_window_that_takes_several_runs_of_pairs(monkeypatch):
    train, options = panel(10_000, 3000), JOB | {"bandwidth": 1.0}
    whole = support.score("direct", train, QUERY, **options)
    monkeypatch.setattr(scores, "MOST_ROWS", 0)
    assert_frame_equal(support.score("direct", train, QUERY, **options), whole)


def test_clusters_of_one_row_change_no_error():
    train, options = panel(500, 1).assign(id=range(500)), JOB | {"degree": 1, "gradient": True}
    clustered, plain = (
        support.score("pruned", train, QUERY[:11], **options | {"clustered_by": name})
        for name in ("id", None)
    )
    assert_frame_equal(clustered, plain)


def test_one_cluster_leaves_no_freedom():
    result = support.score("direct", panel(200, 1), QUERY[:11], **JOB)
    assert set(result.status) == {"few_rows"} and result.prediction.notna().all()
    assert result[["std_error", "lower", "upper"]].isna().all(axis=None)


def test_the_default_is_the_group_of_validation():
    train, query = panel(500, 30), QUERY[["x"]]

    def result(table=train, **options):
        model = dasknw.KernelRegressor(0.1, features=["x"], route="direct", **options)
        return model.fit(table[["x", "id"]], table.y).predict_frame(query, interval=0.95)

    assert_frame_equal(result(validation="group:id"), result(clustered_by="id"))
    assert_frame_equal(result(validation="group:id", clustered_by=""), result())
    assert_frame_equal(
        result(dd.from_pandas(train, 3), clustered_by="id"), result(clustered_by="id")
    )


def test_a_cluster_cannot_be_a_whole_group():
    with pytest.raises(InputError, match="both `clustered_by` and `by`"):
        support.score(
            "files", panel(50, 5), QUERY, **JOB | {"clustered_by": "shop", "by": ["shop"]}
        )


def test_a_family_has_the_clustered_errors_of_its_likelihood():
    train = panel(3000, 60).assign(id=np.arange(3000) % 200)
    rng = np.random.default_rng(1)
    train["y"] = rng.poisson(np.exp(train.x + rng.normal(0, 0.7, 200)[train.id]))
    options = JOB | {"family": "poisson", "degree": 1, "gradient": True, "bandwidth": np.inf}
    row = support.score("direct", train, pd.DataFrame({"x": [0.0]}), **options).iloc[0]
    design = np.c_[np.ones(len(train)), train.x]
    mean = row.prediction * np.exp(row.gradient_x / row.prediction * train.x.to_numpy())
    sums = pd.DataFrame(design * (train.y - mean).to_numpy()[:, None]).groupby(train.id).sum()
    errors = np.linalg.norm(np.linalg.solve(design.T * mean @ design, sums.T), axis=1)
    assert_allclose([row.std_error, row.gradient_error_x], errors * row.prediction, rtol=0.005)
    assert_allclose(np.log(row.upper / row.prediction), 1.972 * errors[0], rtol=0.005)


def test_bands_cover_on_panel_data():
    """Each group is one repetition, in which 20 subjects each have a level of their own."""
    rng, groups, rows = np.random.default_rng(0), 300, 400
    x, subject = rng.random(groups * rows), np.arange(groups * rows) // 20
    y = np.sin(5 * x) + rng.normal(size=subject[-1] + 1)[subject] + rng.normal(0, 0.3, len(x))
    train = pd.DataFrame({"x": x, "y": y, "id": subject, "trial": subject // 20})
    query = pd.DataFrame(
        {"x": np.tile([0, 0.3, 0.7], groups), "trial": np.arange(groups).repeat(3)}
    )
    result = support.score("pruned", train, query, **JOB | {"by": ["trial"]})
    covered = np.sin(5 * query.x).between(result.lower, result.upper)
    assert covered.groupby(query.x).mean().min() >= 0.93
    spread = result.prediction.groupby(query.x).std()
    assert_allclose(result.std_error.groupby(query.x).mean(), spread, rtol=0.1)
