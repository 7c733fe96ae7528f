"""The estimates mean what they claim: checks against other estimators and by simulation."""

import numpy as np
import pandas as pd
import pytest
import support
from numpy.testing import assert_allclose
from scipy import stats
from sklearn.neighbors import KNeighborsRegressor
from support import PAIRWISE

FEATURES = ["a", "b"]


def sample(rows, seed):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.normal(size=(rows, 2)), columns=FEATURES)
    return frame.assign(y=frame.a - np.sin(3 * frame.b) + rng.normal(size=rows))


@pytest.mark.parametrize("route", PAIRWISE)
@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "cosine"])
@pytest.mark.parametrize("k", [1, 7, 50])
def test_uniform_neighbors_are_k_nearest_neighbour_regression(route, metric, k):
    train, query = sample(5000, 0), 2 * sample(200, 1)[FEATURES]
    options = {"kernel": "uniform", "bandwidth": 1.0, "metric": metric, "neighbors": k}
    result = support.score(route, train, query, 7, target="y", features=FEATURES, **options)
    peer = KNeighborsRegressor(k, metric=metric).fit(train[FEATURES], train.y)
    assert_allclose(result.prediction, peer.predict(query), rtol=0, atol=1e-10)
    assert_allclose(result.kernel_mass, k)


def test_a_line_with_no_window_is_ordinary_least_squares():
    train, query = sample(30, 2), pd.DataFrame({"a": [0.0]})
    options = {"bandwidth": np.inf, "degree": 1, "gradient": True, "interval": 0.95}
    row = support.score("auto", train, query, target="y", features=["a"], **options).iloc[0]
    line = stats.linregress(train.a, train.y)
    shares = np.linalg.pinv(np.c_[np.ones(len(train)), train.a])
    residuals = (train.y - line.intercept - line.slope * train.a).to_numpy()
    errors = np.linalg.norm(shares * residuals, axis=1) * np.sqrt(30 / 28)  # White's HC1
    assert_allclose(
        [row.prediction, row.gradient_a, row.std_error, row.gradient_error_a],
        [line.intercept, line.slope, *errors],
    )
    margin = stats.t.ppf(0.975, 28) * max(errors[0], line.intercept_stderr)
    assert_allclose([row.lower, row.upper], line.intercept + np.array([-margin, margin]))


@pytest.mark.parametrize(
    ("kernel", "degree", "bandwidth"),
    [("gaussian", 0, 0.03), ("gaussian", 1, 0.03), ("epanechnikov", 1, 0.1)],
)
def test_intervals_cover_at_their_level(kernel, degree, bandwidth):
    """Each group is one repetition. The truth has the fit's degree, so there is no bias."""
    rng = np.random.default_rng(degree)
    repetitions, rows, places = 1000, 200, np.linspace(0.1, 0.9, 5)
    x = rng.random(repetitions * rows)
    y = 1 + 3 * degree * x + (0.2 + x) * rng.normal(size=len(x))
    train = pd.DataFrame({"x": x, "y": y, "trial": np.arange(repetitions).repeat(rows)})
    query = pd.DataFrame(
        {"x": np.tile(places, repetitions), "trial": np.arange(repetitions).repeat(len(places))}
    )
    options = {"kernel": kernel, "degree": degree, "bandwidth": bandwidth, "interval": 0.9}
    result = support.score(
        "auto", train, query, target="y", features=["x"], by=["trial"], **options
    )
    truth = 1 + 3 * degree * query.x
    assert 0.88 <= (abs(result.prediction - truth) <= 1.7 * result.std_error).mean() <= 0.92
    assert truth.between(result.lower, result.upper).mean() >= 0.9
    outcomes = truth + (0.2 + query.x) * rng.normal(size=len(query))
    assert 0.88 <= outcomes.between(result.outcome_lower, result.outcome_upper).mean() <= 0.92
    variances = (result.std_dev**2).groupby(query.x).mean()
    assert_allclose(variances, (0.2 + places) ** 2, rtol=0.1)
