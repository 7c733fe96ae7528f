"""Small inputs on which other tools go wrong, on every route and interface that takes them."""

import math

import numpy as np
import pandas as pd
import pytest
import support
from numpy.testing import assert_allclose
from pytest import approx
from support import COMPACT, GAUSSIAN, INTERFACES, LINEAR, PAIRWISE

from dasknw.errors import InputError

NEAR_ZERO = 10 / (1 + math.exp(0.5))  # 3.775407
PAIR = {"x": [0.0, 1.0], "y": [0.0, 10.0]}


def through(routes):
    return pytest.mark.parametrize("way", routes + INTERFACES)


# Summaries are made only where rows are many, and copies move no prediction.
also_copied = pytest.mark.parametrize("copies", [1, 100])


def score(way, train, query, copies=1, **options):
    train = pd.concat([pd.DataFrame(train)] * copies, ignore_index=True)
    options = {"target": "y", "features": ["x"], "bandwidth": 1.0} | options
    return support.score(way, train, pd.DataFrame(query), **options)


def first(*arguments, **options):
    return score(*arguments, **options).iloc[0]


@through(GAUSSIAN)
@also_copied
@pytest.mark.parametrize("offset", [0, 1.7e9, 2**62])
def test_two_rows_at_any_offset(way, copies, offset):
    row = first(way, PAIR | {"x": [offset, offset + 1]}, {"x": [offset]}, copies)
    assert (row.prediction, row.status) == (approx(NEAR_ZERO, abs=5e-8), "ok")
    assert row.kernel_mass == approx(copies * (1 + math.exp(-0.5)))


@through(GAUSSIAN)
@also_copied
def test_nanosecond_timestamps(way, copies):
    x = pd.to_datetime([1_700_000_000_123_456_789, 1_700_000_001_123_456_789], unit="ns")
    row = first(way, PAIR | {"x": x}, {"x": x[:1]}, copies, bandwidth={"x": "1s"})
    assert row.prediction == approx(NEAR_ZERO, abs=5e-8)


@through(GAUSSIAN)
@also_copied
def test_a_far_query_gets_the_nearest_value(way, copies):
    row = first(way, PAIR, {"x": [500.0]}, copies)
    assert (row.prediction, row.status, row.kernel_mass) == (approx(10), "extrapolated", 0)


@through(LINEAR)
@also_copied
def test_a_far_line_is_right_or_reduced(way, copies):
    far, near = score(way, PAIR, {"x": [500.0, 30.0]}, copies, degree=1).itertuples()
    assert (far.prediction, far.status) == (approx(10), "reduced_degree")
    assert near.prediction == approx(10 if near.status == "reduced_degree" else 300, abs=5e-8)


@pytest.mark.parametrize(
    ("way", "kernel"),
    [(way, "gaussian") for way in GAUSSIAN + INTERFACES] + [(way, "biweight") for way in COMPACT],
)
def test_one_wild_row_moves_nothing(way, kernel):
    x = np.random.default_rng(0).uniform(0, 20, 1000)
    y, query = np.sin(x), {"x": np.linspace(0, 20, 50)}
    plain = score(way, {"x": x, "y": y}, query, kernel=kernel)
    wild = score(way, {"x": np.r_[-1e12, x], "y": np.r_[0.5, y]}, query, kernel=kernel)
    assert_allclose(wild.prediction, plain.prediction, rtol=0, atol=2e-8 * y.std())


@through(LINEAR)
@also_copied
def test_the_nearest_row_has_the_wrong_label(way, copies):
    train = {"x": [0.0, 100.0], "label": ["a", "b"], "y": [1.0, 7.0]}
    options = {"features": ["x", "label"], "bandwidth": {"x": 1.0, "label": 0.0}}
    row = first(way, train, {"x": [0.0], "label": ["b"]}, copies, **options)
    assert row.prediction == approx(7)


@through(GAUSSIAN)
@also_copied
def test_the_nearest_row_weighs_nothing(way, copies):
    train = {"x": [0.0, 100.0], "w": [0.0, 1.0], "y": [1.0, 7.0]}
    assert first(way, train, {"x": [0.0]}, copies, weight="w").prediction == approx(7)


@through(COMPACT)
@pytest.mark.parametrize("bandwidth", [3, 7, 10])
def test_rows_one_bandwidth_away_are_inside(way, bandwidth):
    x = np.arange(1000)
    inner = x[bandwidth:-bandwidth]
    result = score(way, {"x": x, "y": x}, {"x": inner}, 5, kernel="uniform", bandwidth=bandwidth)
    assert_allclose(result.kernel_mass, 5 * (2 * bandwidth + 1))
    assert_allclose(result.prediction, inner)


@through(COMPACT)
@also_copied
def test_an_empty_window_gives_null(way, copies):
    train = {"x": [0, 1], "y": [3, 4]}
    row = first(way, train, {"x": [9]}, copies, kernel="uniform", bandwidth=0.5)
    assert (math.isnan(row.prediction), row.status, row.kernel_mass) == (True, "no_support", 0)


@pytest.mark.filterwarnings("ignore:.*[sS]kipp")
@through(GAUSSIAN)
@also_copied
def test_a_null_target_is_skipped(way, copies):
    train = {"x": [0, 1, 2], "y": [1, None, 3]}
    assert first(way, train, {"x": [1]}, copies).prediction == approx(2)


def test_a_skipped_row_is_counted():
    train = pd.DataFrame({"x": [0, 1, 2], "y": [1, None, 3]})
    run, *_ = support.prepare(train, train, target="y", features=["x"], bandwidth=1.0)
    assert (run.model.rows, run.model.training.skipped) == (2, {"y": 1})


@through(GAUSSIAN)
def test_sample_weights(way):
    train = {"x": [-1, 1], "y": [0, 10], "w": [1, 3]}
    row = first(way, train, {"x": [0]}, weight="w", interval=0.95)
    assert (row.prediction, row.n_effective) == approx((7.5, 1.6))


@pytest.mark.parametrize(("way", "named"), [("files", "part-1.parquet"), ("estimator", "weight")])
def test_a_negative_weight_is_an_error(way, named):
    with pytest.raises(InputError, match=named):
        score(way, PAIR | {"w": [1, -3]}, {"x": [0]}, weight="w")


@pytest.mark.parametrize(
    ("way", "degree", "status"),
    [(way, 0, "ok") for way in LINEAR + INTERFACES]
    + [(way, 1, "reduced_degree") for way in LINEAR + INTERFACES]
    + [(way, 2, "reduced_degree") for way in PAIRWISE],
)
def test_tied_rows_give_the_textbook_interval(way, degree, status):
    train = {"x": [0, 0, 0, 0], "y": [1, 2, 3, 4]}
    row = first(way, train, {"x": [0]}, interval=0.95, gradient=True, degree=degree)
    assert row.status == status
    assert (row.prediction, row.std_dev, row.std_error) == approx((2.5, 1.290994, 0.645497))
    assert (row.lower, row.upper) == approx((0.445740, 4.554260), abs=1e-6)
    assert row.gradient_x == approx(math.nan if degree else 0, abs=1e-6, nan_ok=True)


@through(LINEAR)
@pytest.mark.parametrize(("rows", "degree"), [(1, 0), (2, 1)])
def test_no_freedom_left_gives_no_interval(way, rows, degree):
    row = first(way, pd.DataFrame(PAIR)[:rows], {"x": [0.25]}, interval=0.95, degree=degree)
    assert row.prediction == approx(2.5 * degree)
    assert row[["std_dev", "std_error", "lower", "upper"]].isna().all()


@pytest.mark.parametrize(
    ("way", "kernel"),
    [(way, "gaussian") for way in LINEAR + INTERFACES] + [(way, "biweight") for way in COMPACT],
)
@pytest.mark.parametrize(("start", "day"), [(0, 1), (1_700_000_000_000, 86_400_000)])
def test_a_line_is_exact_in_days_and_in_epoch_milliseconds(way, kernel, start, day):
    days = np.arange(60)
    x = start + day * days
    options = {"kernel": kernel, "degree": 1, "bandwidth": 4.0 * day}
    result = score(way, {"x": x, "y": 2 * days}, {"x": x}, 10, **options)
    assert_allclose(result.prediction, 2 * days, rtol=0, atol=1e-8 * np.std(2 * days))
    assert set(result.status) == {"ok"}


@through(GAUSSIAN)
@also_copied
def test_midnight_is_no_boundary(way, copies):
    train = {"x": [23.9, 6.0], "y": [100, 0]}
    row = first(way, train, {"x": [0.1]}, copies, periodic={"x": 24})
    assert row.prediction == approx(100, abs=1e-3)


@through(GAUSSIAN)
@also_copied
def test_the_date_line_is_no_boundary(way, copies):
    train = {"lat": [10.0, 10.0], "lon": [179.9, -174.0], "y": [100, 0]}
    options = {"features": ["lat", "lon"], "geo": ["lat", "lon"], "bandwidth": {"geo": "100km"}}
    row = first(way, train, {"lat": [10.0], "lon": [-179.9]}, copies, **options)
    assert row.prediction == approx(100, abs=1e-3)


@through(PAIRWISE)
@pytest.mark.parametrize("rows", [2, 3, 4])
def test_later_rows_never_reach_a_query(way, rows):
    train = pd.DataFrame({"x": [1, 2, 3, 4], "y": [10, 10, 50, 1000]})[:rows]
    now, dawn = score(way, train, {"x": [3, 1]}, past_only="x").itertuples()
    assert (now.prediction, dawn.status) == (approx(10), "no_support")


@through(GAUSSIAN)
def test_query_columns_are_matched_by_name(way):
    train = PAIR | {"z": [5.0, 5.0]}
    row = first(way, train, {"z": [5.0], "x": [0.0]}, features=["x", "z"])
    assert row.prediction == approx(NEAR_ZERO)


@through(("auto",))
@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"bandwidth": 0}, "bandwidth"),
        ({"bandwidth": -1}, "bandwidth"),
        ({"bandwidth": math.nan}, "bandwidth"),
        ({"bandwidth": {"x": 1.0, "label": 1.5}, "features": ["x", "label"]}, "label"),
        ({"kernel": "gausian"}, "gaussian"),
    ],
)
def test_a_senseless_option_is_an_error(way, options, named):
    train = PAIR | {"label": ["a", "b"]}
    with pytest.raises(ValueError, match=named):
        score(way, train, {"x": [0.0], "label": ["a"]}, **options)


@pytest.mark.parametrize("start", [np.uint64(2**63), np.int64(-(2**62) - 200)])
@pytest.mark.parametrize("steps", [np.arange(200), np.arange(5000) == 1234], ids=["all", "one"])
def test_integers_that_round_to_one_float_keep_their_slope(start, steps):
    train = {"x": start + steps.astype(start.dtype), "y": 3.0 * steps}
    query = {"x": start + np.array([0, 1], start.dtype)}
    found = score("auto", train, query, bandwidth=math.inf, degree=1, gradient=True)
    assert_allclose(found.prediction, [0, 3], atol=1e-6)
    assert_allclose(found.gradient_x, 3, rtol=1e-6)


@pytest.mark.parametrize("vast", [1e45, 1e300])
@pytest.mark.parametrize("more", [{}, {"neighbors": 20}, {"metric": "mahalanobis"}])
def test_a_vast_bandwidth_is_as_good_as_a_wide_one(vast, more):
    x, noise, w = np.random.default_rng(0).random((3, 60))
    train, query = {"x": x, "y": np.sin(3 * x) + noise, "w": w}, {"x": [0.3]}
    options = {"degree": 2, "weight": "w", "interval": 0.9, "gradient": True} | more
    wide, found = (first("auto", train, query, bandwidth=h, **options) for h in (1e9, vast))
    for name in ("prediction", "std_error", "gradient_x", "status"):
        assert found[name] == approx(wide[name])
