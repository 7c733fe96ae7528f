"""Geographically weighted regression, against the naive reference."""

import numpy as np
import pandas as pd
import pytest
from naive import coefficients
from numpy.testing import assert_allclose, assert_array_equal
from support import PAIRWISE, prepare, score, write_parts

import dasknw
from dasknw.engine.blocks import keep
from dasknw.engine.plan import make_plan
from dasknw.engine.scoring import execute
from dasknw.report.slices import slices

JOB = {"target": "price", "features": ["x", "y"], "regressors": ["size", "age"], "bandwidth": 0.15}


def sales(rows, seed=0):
    rng = np.random.default_rng(seed)
    x, y = rng.random((2, rows))
    size, age = rng.gamma(4, 25, rows), rng.integers(0, 80, rows)
    price = 50 * y + (1 + x) * size - np.sin(3 * y) * age + rng.normal(0, 5, rows)
    return pd.DataFrame({"x": x, "y": y, "size": size, "age": age, "price": price})


def check(way, train, query, **options):
    options = JOB | options
    result, expected = (
        score(way, train, query, **options),
        coefficients.score(train, query, **options),
    )
    whole = expected.pop("whole")
    assert_allclose(result.prediction, expected.prediction, 0, 1e-8 * train.price.std())
    for name, column in expected.items():
        assert_allclose(
            result[name], column, 0, 1e-6 * np.nan_to_num(abs(column).max()), err_msg=name
        )
    assert_array_equal(result.status == "reduced_degree", whole == 0)
    return result


@pytest.mark.parametrize("way", PAIRWISE)
@pytest.mark.parametrize(
    "options", [{}, {"kernel": "biweight", "neighbors": 60}], ids=["fixed", "neighbours"]
)
def test_coefficients_match_the_reference(way, options):
    check(way, sales(600), sales(24, 1), **options)


@pytest.mark.parametrize(
    ("way", "options"),
    [
        ("products", {}),
        ("cells", {}),
        ("cells", {"degree": 1, "geo": ["y", "x"], "bandwidth": "20km"}),
        ("moments", {"kernel": "biweight", "neighbors": 400}),
        ("multipole", {"kernel": "exponential"}),
        ("sorted", {"kernel": "tricube", "features": ["x"], "degree": 1}),
    ],
)
def test_the_fast_routes_carry_regressors_in_channels(way, options):
    train, query = (frame.assign(age=frame.age + 1e9) for frame in (sales(3000), sales(24, 1)))
    check(way, train, query, **options)
    plan = make_plan(*prepare(train, query, route=way, **JOB | options))
    outcome = execute(plan, keep)
    assert (outcome.routes, outcome.recomputed) == ({way}, 0)


@pytest.mark.parametrize(
    ("way", "options"), [("cells", {}), ("moments", {"kernel": "biweight", "neighbors": 400})]
)
@pytest.mark.parametrize(
    "age",
    [
        lambda f: f.age + 1e7 * (f.x > 0.5),
        lambda f: (f.age > 40) & (f.x > 0.5),
        lambda f: f.age.mask(f.index == 100, 1e12),
    ],
    ids=["far from its centre", "constant in a window", "with a fill value"],
)
def test_channels_that_cancel_are_recomputed(way, options, age):
    train, query = (frame.assign(age=age) for frame in (sales(3000), sales(24, 1)))
    options = JOB | options | {"bandwidth": 0.05}
    result, expected = (score(each, train, query, **options) for each in (way, "direct"))
    assert_allclose(result.prediction, expected.prediction, 0, 2e-8 * train.price.std())
    assert_allclose(result.coefficient_size, expected.coefficient_size, 1e-6)


@pytest.mark.parametrize("degree", [0, 1, 2])
def test_a_feature_may_be_a_regressor_too(degree):
    train, query = sales(500), sales(20, 1)
    options = {"regressors": ["size", "x"], "degree": degree, "bandwidth": 0.3}
    result = check("direct", train, query, gradient=True, **options)
    assert (result.status == "ok").all()
    if degree:
        assert_allclose(result.gradient_x, result.coefficient_x)
        return
    for name in "xy":
        up, down = (
            coefficients.score(train, query.assign(**{name: query[name] + step}), **JOB | options)
            for step in (1e-5, -1e-5)
        )
        assert_allclose(result[f"gradient_{name}"], (up.prediction - down.prediction) / 2e-5, 1e-5)


@pytest.mark.parametrize("way", ["direct", "cells"])
def test_standard_errors_are_the_sandwich(way):
    check(way, sales(3000), sales(20, 1), interval=0.9)


def test_places_groups_weights_and_gaps():
    train, query = (
        sales(rows, rows).assign(kind=np.arange(rows) % 2, w=1 + np.arange(rows) % 3)
        for rows in (900, 20)
    )
    train.loc[::7, "size"], query.loc[3, "size"], query.loc[4, "x"] = np.nan, np.inf, np.nan
    options = {"geo": ["y", "x"], "bandwidth": "20km", "by": ["kind"], "weight": "w", "degree": 1}
    result = check("pruned", train, query, **options)
    assert list(result.status[3:5]) == ["missing_feature"] * 2


@pytest.mark.parametrize("way", PAIRWISE)
def test_large_offsets_and_times_cost_no_accuracy(way):
    train, query = (
        frame.assign(
            size=frame["size"] + 1e12, age=pd.Timestamp("2024") + frame.age * pd.Timedelta("1001ns")
        )
        for frame in (sales(600), sales(24, 1))
    )
    check(way, train, query)


@pytest.mark.parametrize("way", PAIRWISE)
def test_a_fill_value_harms_no_window_that_it_is_far_from(way):
    train = sales(600)
    train.loc[0, ["x", "size"]] = 9, 1e308
    result = score(way, train, sales(24, 1), **JOB)
    expected = score(way, train[1:], sales(24, 1), **JOB)
    assert_allclose(result.filter(like="coef"), expected.filter(like="coef"), 1e-6)


@pytest.mark.parametrize("way", PAIRWISE)
def test_a_regressor_that_follows_from_another_costs_only_its_own_coefficient(way):
    train, query = (f.assign(age=f["size"] * 10.76 + 3) for f in (sales(600), sales(24, 1)))
    result = check(way, train, query)
    assert result.coefficient_age.isna().all() and result.coefficient_size.notna().all()


def test_a_regressor_that_is_constant_in_a_window_is_dropped_there():
    train, query = (f.assign(age=(f.age > 40) & (f.x > 0.6)) for f in (sales(600), sales(24, 1)))
    query.loc[query.x.idxmin(), "age"] = True
    result = check("pruned", train, query, kernel="biweight", neighbors=60)
    assert result.coefficient_age[query.x < 0.3].isna().all()
    assert result.coefficient_age[query.x > 0.7].notna().all()


def test_the_estimator_keeps_regressors_out_of_the_distance():
    train, query = sales(600), sales(24, 1)
    model = dasknw.KernelRegressor(0.15, regressors=["size", "age"]).fit(
        train.drop(columns="price"), train.price
    )
    expected = coefficients.score(train, query, **JOB).drop(columns="whole")
    assert model.bandwidth_ == {"x": 0.15, "y": 0.15}
    assert_allclose(model.predict(query), expected.prediction)
    assert_allclose(model.predict_frame(query)[expected.columns], expected, 1e-6)


@pytest.mark.parametrize("options", [{}, {"kernel": "biweight", "neighbors": "auto"}])
def test_tuning_judges_the_fit_with_its_regressors(options):
    train, query = sales(600), sales(200, 1)
    model = dasknw.KernelRegressor(regressors=["size", "age"], **options)
    assert model.fit(train.drop(columns="price"), train.price).score(query, query.price) > 0.99


def test_a_cache_keeps_lifted_summaries_from_night_to_night(tmp_path):
    train, query = sales(3000), sales(24, 1)
    job = JOB | {"train": write_parts(train[:2500], tmp_path / "t", 3), "route": "cells"}
    job |= {"query": write_parts(query, tmp_path / "q", 1), "output": tmp_path / "out"}
    dasknw.score(**job, cache=tmp_path / "cache")
    train[2500:].to_parquet(tmp_path / "t" / "new.parquet", index=False)
    assert dasknw.score(**job, cache=tmp_path / "cache")["train_files_read"] == 1
    expected = coefficients.score(train, query, **JOB).drop(columns="whole")
    assert_allclose(dasknw.read(job["output"])[expected.columns], expected, 1e-6)


def test_diagnosis_compares_with_least_squares_on_the_regressors(tmp_path):
    train = sales(600)
    found = dasknw.diagnose(train=write_parts(train, tmp_path / "t", 1), **JOB)
    design = train.drop(columns="price").assign(one=1)
    residuals = train.price - design @ np.linalg.lstsq(design, train.price)[0]
    assert found["holdout_rmse"]["linear"] == pytest.approx(residuals.std(), rel=0.01)
    assert found["holdout_rmse"]["mean"] == pytest.approx(train.price.std(), rel=0.01)


def test_a_report_maps_each_coefficient():
    run, [options], _ = prepare(sales(600), sales(1), **JOB)
    [size, age] = slices(run, options)[-2:]
    assert (size.target, age.target) == ("coefficient_size", "coefficient_age")
    [x] = (axis for axis in size.axes if axis.name == "x")
    along = size.columns["prediction"].mean(axis=1 - size.axes.index(x))
    assert_allclose(along, 1 + x.values.to_numpy(), atol=0.2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"regressors": ["street"]}, "holds text"),
        ({"regressors": ["price"]}, "also in `target`"),
        ({"by": ["age"]}, "constant in every fit"),
        ({"regressors": ["intercept"]}, "clashes with the result's own `coefficient_intercept`"),
    ],
)
def test_senseless_regressors_are_refused(options, message):
    train = sales(20).assign(street="High Street", intercept=1)
    with pytest.raises(dasknw.InputError, match=message):
        score("direct", train, train, **JOB | options)
