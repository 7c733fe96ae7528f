"""`robust`: refits as in LOWESS, on every route and interface."""

import logging
import pickle

import dask.dataframe as dd
import naive
import numpy as np
import pandas as pd
import pytest
import support
from numpy.testing import assert_allclose, assert_array_equal

import dasknw
from dasknw import InputError, KernelRegressor
from dasknw.engine import residual_blocks
from dasknw.model import medians

LOWESS = {"features": ["x"], "bandwidth": 1, "kernel": "tricube", "degree": 1, "neighbors": 25}
MEAN = {"features": ["x"], "bandwidth": 0.05}
QUERY = pd.DataFrame({"x": np.linspace(0, 1, 21), "g": np.arange(21) % 3})


def spiky(rows=120, seed=0):
    random = np.random.default_rng(seed)
    x, g = random.random(rows), random.integers(3, size=rows)
    y, v = np.sin(6 * x) + 0.1 * (1 + g) * random.normal(size=(2, rows))
    y[::20] += 5
    v[3::17] -= 8
    return pd.DataFrame({"x": x, "g": g, "y": y, "v": v, "w": random.integers(4, size=rows)})


def assert_as_defined(result, train, **options):
    expected = naive.score(train, QUERY, **options)
    for name in expected.filter(regex="prediction|kernel_mass"):
        assert_allclose(result[name], expected[name], 1e-7, 1e-8, err_msg=name)


@pytest.mark.parametrize(
    ("way", "options"),
    [(way, MEAN) for way in support.GAUSSIAN]
    + [(way, LOWESS) for way in ("pruned", "moments", "sorted")],
)
def test_every_route_refits_as_defined(way, options):
    options = options | {"target": "y", "robust": 2}
    assert_as_defined(support.score(way, spiky(), QUERY, **options), spiky(), **options)


@pytest.mark.parametrize("way", support.INTERFACES)
def test_groups_weights_gaps_and_targets_each_have_their_own_factors(way):
    train = spiky()
    train.loc[::13, "v"], train.loc[7, "x"], train.loc[8, "w"] = np.nan, np.nan, np.nan
    options = MEAN | {"target": ["y", "v"], "by": ["g"], "weight": "w", "robust": 2}
    with pytest.warns(match="Skipped") if way == "estimator" else np.errstate():
        assert_as_defined(support.score(way, train, QUERY, **options), train, **options)


def test_a_window_counts_the_rows_that_have_lost_their_weight():
    train = spiky()
    robust = KernelRegressor(**LOWESS, robust=3).fit(train[["x"]], train.y)
    [factors] = robust._factors.values()
    assert not factors[::20].any()
    weighted = KernelRegressor(**LOWESS).fit(train[["x"]], train.y, factors + 1e-30)
    assert_allclose(robust.predict(QUERY[["x"]]), weighted.predict(QUERY[["x"]]), 0, 1e-9)


@pytest.mark.parametrize(("groups", "cells"), [(1, 1 << 20), (1, 2), (40, 1 << 20), (900, 64)])
@pytest.mark.parametrize("digits", [0, 15])
def test_medians_are_exact(groups, cells, digits, monkeypatch):
    monkeypatch.setattr(medians, "_CELLS", cells)
    random = np.random.default_rng(groups)
    values, group = (
        abs(random.standard_cauchy(3000)).round(digits),
        random.integers(groups, size=3000),
    )
    values[::7], values[5] = np.nan, np.inf
    selection = medians.Selection.begun(groups + 1)
    while len(selection.open):
        first, rest = (selection.histograms(values[at], group[at]) for at in np.s_[:99, 99:])
        selection = selection.after(first.merged(rest))
    expected = pd.Series(values).groupby(group).median().reindex(range(groups + 1))
    assert_array_equal(selection.medians, expected)


def test_a_group_that_is_fitted_exactly_stops_alone(caplog):
    train = spiky()
    train.loc[train.g == 1, "y"] = 1e6 + 3 * train.x
    options = LOWESS | {"target": "y", "by": ["g"], "robust": 2}
    with caplog.at_level(logging.WARNING, "dasknw"):
        result = support.score("auto", train, QUERY, **options)
    assert "`robust` stopped early for 'y' in 1 of 3 groups" in caplog.text
    assert_allclose(result.prediction[QUERY.g == 1], 1e6 + 3 * QUERY.x[QUERY.g == 1], 1e-14)
    expected = naive.score(train[train.g != 1], QUERY, **options).prediction
    assert_allclose(result.prediction[QUERY.g != 1], expected[QUERY.g != 1], 0, 1e-8)


@pytest.mark.parametrize(
    "clash", [{"past_only": "x"}, {"family": "poisson"}, {"kernel": "inverse"}], ids=str
)
def test_pairs_that_make_no_sense_are_refused(clash):
    with pytest.raises(InputError, match=f"`robust`.*{next(iter(clash))}"):
        dasknw.plan(robust=3, **clash)


def test_a_pickle_keeps_the_factors(monkeypatch):
    train = spiky()
    model = KernelRegressor(**LOWESS, robust=3).fit(train[["x"]], train.y)
    monkeypatch.delattr(residual_blocks, "execute")
    loaded = pickle.loads(pickle.dumps(model))
    assert_array_equal(loaded.predict(QUERY[["x"]]), model.predict(QUERY[["x"]]))


def scrambled(partition):
    return partition.sample(frac=1)


def test_factors_follow_the_rows_of_a_collection_that_changes_their_order():
    train = spiky()
    lazy = dd.from_pandas(train, 3).map_partitions(scrambled, meta=train[:0])
    model = KernelRegressor(**MEAN, robust=2).fit(lazy[["x"]], lazy.y)
    for each in (model, pickle.loads(pickle.dumps(model))):
        assert_as_defined(each.predict_frame(QUERY[["x"]]), train, target="y", robust=2, **MEAN)


def job_in(folder, train):
    QUERY.to_parquet(folder / "query.parquet")
    places = {"query": folder / "query.parquet", "output": folder / "output"}
    return places | {"train": support.write_parts(train, folder / "train", 3), "target": "y"}


def test_rows_in_files_keep_their_residuals_on_disk(tmp_path, monkeypatch):
    monkeypatch.setattr("dasknw.batch.inputs.SMALL_ROWS", 0)
    monkeypatch.setattr(residual_blocks, "_HELD_VALUES", 0)
    monkeypatch.setattr(residual_blocks, "READ_ROWS", 7)
    train = spiky()
    dasknw.score(**job_in(tmp_path, train), **LOWESS, robust=2, filters=[["g", "!=", 1]])
    result = dasknw.read(tmp_path / "output")
    assert_as_defined(result, train[train.g != 1], target="y", robust=2, **LOWESS)


def test_a_new_file_changes_the_factors_of_cached_ones(tmp_path):
    train, job = spiky(160), job_in(tmp_path, spiky(160)[:120])
    job |= MEAN | {"robust": 2, "cache": tmp_path / "cache"}
    dasknw.score(**job)
    train[120:].to_parquet(tmp_path / "train" / "new.parquet", index=False)
    dasknw.score(**job)
    assert_as_defined(dasknw.read(job["output"]), train, target="y", robust=2, **MEAN)
    tasks = [dasknw.plan(**job | {"robust": refits})["tasks"] for refits in (1, 2, 3)]
    assert tasks[2] - tasks[1] == tasks[1] - tasks[0] > 0


def test_tuning_is_not_swayed_by_the_rows_that_the_fit_rejects():
    train = spiky(1500)
    train = train.assign(y=train.y + 50 * (train.index % 20 == 0))
    clean = train[train.index % 20 > 0]
    robust, plain, best = (
        KernelRegressor(robust=refits).fit(rows[["x"]], rows.y).bandwidth_["x"]
        for rows, refits in ((train, 3), (train, 0), (clean, 0))
    )
    assert 0.7 < robust / best < 1.4 < plain / best


def test_spreads_allow_for_the_factors():
    """Without that, `std_dev` would be 12% too low, and `std_error` 22%."""
    random = np.random.default_rng(0)
    train = pd.DataFrame({"x": random.random(60_000), "y": random.normal(size=60_000)})
    options = {"kernel": "uniform", "bandwidth": 0.001, "robust": 4, "interval": 0.9}
    model = KernelRegressor(**options).fit(train[["x"]], train.y)
    result = model.predict_frame(pd.DataFrame({"x": np.arange(0.001, 1, 0.002)}))
    assert 0.98 < result.std_dev.mean() < 1.02
    assert 0.9 < result.prediction.std() / result.std_error.mean() < 1.1
