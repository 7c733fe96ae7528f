"""Quantiles are exact in windows of few rows, and right to 0.002 in level in the others."""

import dask.dataframe as dd
import naive
import numpy as np
import pandas as pd
import pytest
import support
from numpy.testing import assert_allclose

import dasknw
from dasknw.routes.quantiles import held, selection, thinning

LEVELS = [0.05, 0.25, 0.5, 0.95]
PLAIN = {"target": "y", "features": ["a", "b"], "bandwidth": 0.15}


def table(rows, seed=0):
    random = np.random.default_rng(seed)
    a, b = random.random((2, rows))
    return pd.DataFrame(
        {
            "a": a,
            "b": b,
            "y": np.sin(4 * a) + random.gamma(2, 0.1 + b),
            "count": random.poisson(1 + 3 * a).astype(float),
            "w": random.exponential(size=rows) * (random.random(rows) > 0.1),
            "t": random.integers(100, size=rows),
            "shop": random.choice(["p", "q", "r"], rows),
            "kind": random.choice(["u", "v"], rows),
        }
    )


@pytest.fixture(params=["held", "streamed"])
def holding(request, monkeypatch):
    """Streamed rows come in several batches, and their queries in several slabs."""
    if request.param == "streamed":
        monkeypatch.setattr(support.Crowd, "memory", 400_000)
        monkeypatch.setattr("dasknw.engine.plan._index_memory", lambda run: 0)
    return request.param


def assert_exact(result, train, query, **options):
    expected = naive.score(train, query, quantiles=LEVELS, **options).filter(like="quantile_")
    assert expected.notna().mean().min() > 0.5
    sloped = options.get("degree") or options.get("regressors")
    assert_allclose(result[expected.columns], expected, rtol=0, atol=1e-6 if sloped else 0)


def assert_near(result, train, query, **options):
    low, high = (
        naive.score(train, query, quantiles=[p + move for p in LEVELS], **options).filter(
            like="quantile_"
        )
        for move in (-0.002, 0.002)
    )
    found, slack = result.filter(like="quantile_").to_numpy(), 1e-7 * options.get("degree", 0)
    assert (low.to_numpy() - slack <= found).all()
    assert (found <= high.to_numpy() + slack).all()


@pytest.mark.parametrize(
    "options",
    [
        {"weight": "w", "bandwidth": 0.02},
        {"target": "count", "kernel": "uniform", "neighbors": 20},
        {"target": ["y", "count"], "degree": 1, "by": ["shop"], "past_only": "t"}
        | {"features": ["a", "kind"], "bandwidth": {"a": 0.2, "kind": 0.3}, "half_life": {"t": 20}},
    ],
    ids=["narrow", "neighbors", "mixed"],
)
def test_windows_of_few_rows_are_exact(options, holding):
    train, query, options = table(900), table(30, 1), PLAIN | options
    query["t"] = query.t.where(query.t < 5, query.t + 30).where(query.t >= 5, 0)
    query.loc[0, "a"], query.loc[1, "shop"] = np.nan, "new"
    result = support.score("auto", train, query, quantiles=LEVELS, **options)
    assert_exact(result, train, query, **options)


@pytest.fixture
def searched(monkeypatch):
    """How many queries each call took to all the rows, pair by pair."""
    counts, listing = [], selection.pairs_of

    def spy(plain, asked, tree, budget, **limits):
        counts.append(len(asked.live) * ("most" not in limits))
        return listing(plain, asked, tree, budget, **limits)

    monkeypatch.setattr(selection, "pairs_of", spy)
    monkeypatch.setattr(support.Crowd, "memory", 200_000_000)
    return counts


@pytest.mark.parametrize(
    ("options", "holding"),
    [({"weight": "w"}, "held"), ({"target": "count"}, "streamed")],
    indirect=["holding"],
)
def test_crowded_gaussian_windows_share_expansions(options, holding, searched):
    train, query = table(30_000), table(2000, 1)
    query.loc[0, "a"] = 3  # so far out that no series reaches it
    options = PLAIN | {"bandwidth": 0.3} | options
    result = support.score("auto", train, query, quantiles=LEVELS, **options)
    assert_near(result[:8], train, query[:8], **options)
    assert 0 < sum(searched) < 0.1 * len(query)


def test_very_wide_windows_are_sampled(searched):
    train, query = table(150_000).eval("y = y - sin(4 * a) + 9 * a"), table(500, 1)
    options = PLAIN | {"features": ["a"], "bandwidth": 0.5, "degree": 1}
    result = support.score("auto", train, query, quantiles=LEVELS, **options)
    assert_near(result[:3], train, query[:3], **options)
    assert sum(searched) < 0.1 * len(query)


def test_few_heavy_rows_are_exact_however_often_a_sample_draws_them(searched):
    train, query = table(150_000).assign(w=1.0), table(500, 1).assign(t=100)
    train.loc[:899, ["t", "w"]], query.loc[:19, "t"] = (-1, 10**6), 0
    options = PLAIN | {"features": ["a"], "bandwidth": 2, "past_only": "t", "weight": "w"}
    options["kernel"] = "epanechnikov"
    result = support.score("auto", train, query, quantiles=LEVELS, **options)
    assert_exact(result[:20], train[:900], query[:20], **options)


def test_a_sample_that_is_too_rough_is_not_used(searched, monkeypatch):
    monkeypatch.setitem(thinning._SIZES, 1, (2500, 3))
    train, query = table(40_000), table(300, 1)
    options = PLAIN | {"features": ["a"], "bandwidth": 0.5, "degree": 1}
    result = support.score("auto", train, query, quantiles=LEVELS, **options)
    assert_near(result[:8], train, query[:8], **options)
    assert sum(searched) == len(query)


def test_windows_too_large_to_hold_are_searched(holding, monkeypatch):
    monkeypatch.setattr(held, "MOST_ROWS", 0)
    train, query = table(5000), table(12, 1)
    result = support.score("auto", train, query, quantiles=LEVELS, **PLAIN)
    assert_near(result, train, query, **PLAIN)


def test_values_of_any_size_are_told_apart(holding):
    train, query = table(600), table(9, 1)
    train["y"] = 10.0 ** (-100 * train.y) * np.where(train.t < 30, -1, 1) * (train.t != 50)
    result = support.score("auto", train, query, quantiles=LEVELS, **PLAIN)
    assert_exact(result, train, query, **PLAIN)


def test_ties_beyond_the_neighbours_are_counted(holding):
    train, query = table(900).round({"a": 1, "b": 0}), table(30, 1)
    options = PLAIN | {"kernel": "uniform", "neighbors": 20}
    result = support.score("auto", train, query, quantiles=LEVELS, **options)
    assert_exact(result, train, query, **options)


def test_the_estimator_takes_levels_at_any_call_and_lazily(monkeypatch):
    monkeypatch.setattr("dasknw.engine.serving.LEAST_ROWS", 0)
    train, query = table(300), table(10, 1)[["a", "b"]]
    options = {"bandwidth": 0.15, "kernel": "uniform", "neighbors": 20}
    model = dasknw.KernelRegressor(**options).fit(train[["a", "b"]], train.y)
    for _ in range(3):
        assert "quantile_0.5" not in model.predict_frame(query)
        assert_exact(model.predict_frame(query, quantiles=LEVELS), train, query, **PLAIN | options)
    lazy = model.predict_frame(dd.from_pandas(query, npartitions=2), quantiles=LEVELS[::-1])
    assert_exact(lazy.compute(), train, query, **PLAIN | options)


def test_validation_leaves_each_row_out_of_its_own_quantiles(tmp_path):
    train = table(40)
    path, output = support.write_parts(train, tmp_path / "train", 1), str(tmp_path / "output")
    dasknw.validate(train=path, output=output, quantiles=LEVELS, validation="loo", **PLAIN)
    result = pd.read_parquet(output)
    for row in range(0, 40, 8):
        assert_exact(result[row : row + 1], train.drop(row), train[row : row + 1], **PLAIN)


@pytest.mark.parametrize("levels", [[0], [0.5, 1], [50], "half", [0.5] * 1001])
def test_other_levels_are_refused(levels):
    with pytest.raises(ValueError, match="quantiles"):
        dasknw.KernelRegressor(0.1, quantiles=levels).fit([[0.0], [1.0]], [0.0, 2.0])
