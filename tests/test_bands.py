"""Bands cover the true curve, and standard errors are the true spread. Groups are repetitions."""

import numpy as np
import pandas as pd
import pytest
import support
from numpy.testing import assert_allclose
from scipy import stats

from dasknw.errors import InputError

JOB = {"target": "y", "features": ["x"], "by": ["trial"], "interval": 0.95}
TRIALS = 300


def trials(rows, places, seed=0):
    rng = np.random.default_rng(seed)
    train = pd.DataFrame({"x": rng.random(TRIALS * rows), "trial": np.arange(TRIALS).repeat(rows)})
    return rng, train, pd.merge(pd.Series(places, name="x"), train.trial[::rows], "cross")


def least_coverage(result, query, truth):
    return truth.between(result.lower, result.upper).groupby(query.x).mean().min()


@pytest.mark.parametrize("degree", [0, 1])
def test_bands_cover_sloped_edges_and_a_sharp_peak(degree):
    def curve(x):
        return 3 * x + 1.5 * np.exp(-(((x - 0.5) / 0.03) ** 2) / 2)

    rng, train, query = trials(1000, [0, 0.02, 0.2, 0.45, 0.5, 0.8, 1])
    train["y"] = curve(train.x) + rng.normal(0, 0.3, len(train))
    result = support.score("pruned", train, query, bandwidth=0.014, degree=degree, **JOB)
    assert least_coverage(result, query, curve(query.x)) >= 0.9
    assert result.prediction.between(result.lower, result.upper).all()
    margin = 1.96 * result.std_error
    assert ((result.upper - result.lower) / (2 * margin)).median() <= 2.2
    assert (abs(result.prediction - curve(query.x)) < margin)[query.x == 0.5].mean() < 0.2


@pytest.mark.parametrize("noise", ["falls with the weight", "rises with the weight"])
def test_errors_are_the_true_spread_under_any_weights(noise):
    rng, train, query = trials(1000, [0.0, 0.5])
    train["w"] = rng.choice([1, 5, 100], len(train))
    rate = rng.poisson(train.w * (1 + 4 * train.x)) / train.w
    train["y"] = rate if "falls" in noise else rng.normal(0, np.sqrt(train.w) * (0.1 + train.x))
    options = JOB | {"weight": "w", "bandwidth": 0.15, "degree": 1, "gradient": True}
    by_place = support.score("pruned", train, query, **options).groupby(query.x)
    errors = by_place[["std_error", "gradient_error_x"]].mean()
    assert_allclose(errors, by_place[["prediction", "gradient_x"]].std(), rtol=0.12)


def test_a_parabolas_error_allows_for_noise_that_rises_towards_the_edge():
    rng, train, query = trials(400, [0.0])
    train["y"] = rng.normal(0, np.exp(-12 * train.x))
    options = JOB | {"bandwidth": 0.5, "kernel": "triangular", "degree": 2}
    result = support.score("pruned", train, query, **options)
    assert_allclose(result.std_error.mean(), result.prediction.std(), rtol=0.12)


@pytest.mark.parametrize("counts", [False, True])
def test_errors_at_degree_2_allow_for_exposures_that_vary_across_the_window(counts):
    rng, train, query = trials(400, [0.1, 0.5])
    train["w"] = np.exp(8 * train.x)
    train["y"] = rng.poisson(2 * train.w) / (1 if counts else train.w)
    options = {"family": "poisson", "exposure": "w"} if counts else {"weight": "w"}
    result = support.score("pruned", train, query, bandwidth=0.15, degree=2, **JOB, **options)
    by_place = result.groupby(query.x)
    assert_allclose(by_place.std_error.mean(), by_place.prediction.std(), rtol=0.15)


@pytest.mark.parametrize("degree", [0, 1])
def test_a_probability_has_bounds_in_range_that_cover(degree):
    def chance(x):
        return 1 / (1 + np.exp(6 - 12 * x))

    rng, train, query = trials(400, [0, 0.1, 0.3, 0.5, 1])
    train["y"] = rng.binomial(1, chance(train.x))
    result = support.score("pruned", train, query, bandwidth=0.04, degree=degree, **JOB)
    assert (result.lower >= 0).all() and (result.upper <= 1).all()
    assert result.prediction.between(result.lower, result.upper).all()
    assert (result.upper - result.lower).min() > 0.03
    assert least_coverage(result, query, chance(query.x)) >= 0.9
    assert {*result.outcome_lower, *result.outcome_upper} == {0, 1}


def test_a_window_without_events_has_wilsons_bound():
    train = pd.DataFrame({"x": [0.0] * 30 + [100.0], "y": [0] * 30 + [1]})
    options = {"target": "y", "features": ["x"], "bandwidth": 1.0, "interval": 0.95}
    row = support.score("direct", train, train[["x"]][:1], **options).iloc[0]
    assert_allclose([row.lower, row.upper], stats.binomtest(0, 30).proportion_ci(method="wilson"))
    row = support.score("direct", train, train[["x"]][:1], family="gaussian", **options).iloc[0]
    assert row.lower == row.upper == 0


@pytest.mark.parametrize("way", ["cells", *support.INTERFACES])
def test_one_row_near_the_query_gives_no_bounds(way):
    train = pd.DataFrame({"x": [0.0, 3.03, 50, 50], "y": [1.0, 2, 3, 4]})
    options = {"target": "y", "features": ["x"], "bandwidth": 1.0, "interval": 0.95}
    result = support.score(way, train, pd.DataFrame({"x": [0.0, 50, -4]}), **options)
    assert result.status.tolist() == ["few_rows", "ok", "extrapolated"]
    assert result.n_effective[0] == pytest.approx(1.02, abs=0.001)
    bounds = result[["lower", "upper", "outcome_lower", "outcome_upper"]]
    assert bounds.isna().sum(axis=1).tolist() == [4, 0, 4] and result.prediction.notna().all()


def test_a_feature_named_like_a_gradients_error_is_refused():
    train = pd.DataFrame({"x": [0.0, 1], "error_x": [1.0, 0], "y": [1.0, 2]})
    options = {"bandwidth": 1.0, "degree": 1, "gradient": True, "interval": 0.9}
    with pytest.raises(InputError, match="gradient_error_x"):
        support.score("files", train, train, target="y", features=["x", "error_x"], **options)
