"""Inverse-distance weighting: what its kernels promise beyond the reference's numbers."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.neighbors import KNeighborsRegressor

import dasknw
from dasknw.errors import InputError

RNG = np.random.default_rng(0)
X = RNG.random((300, 2))
Y = np.sin(5 * X[:, 0]) + RNG.normal(0, 0.1, 300)
QUERIES = np.r_[RNG.random((20, 2)), X[:3]]


def test_with_neighbors_it_is_scikit_learns_distance_weighting():
    model = dasknw.KernelRegressor(1.0, kernel="inverse", neighbors=7).fit(X, Y)
    expected = KNeighborsRegressor(7, weights="distance").fit(X, Y).predict(QUERIES)
    assert_allclose(model.predict(QUERIES), expected, rtol=0, atol=1e-12)


@pytest.mark.parametrize("bandwidth", [1e-30, 1e-3, 1e30])
def test_a_common_bandwidth_cancels_out(bandwidth):
    one, other = (
        dasknw.KernelRegressor(h, kernel="inverse_square").fit(X, Y).predict_frame(QUERIES)
        for h in (1.0, bandwidth)
    )
    assert_allclose(other.prediction, one.prediction, rtol=0, atol=1e-12)
    assert_allclose(other.prediction[-3:], Y[:3], rtol=0, atol=1e-15)
    assert (other.status == "ok").all()


def test_the_curve_is_level_at_a_geographic_pole_that_holds_rows():
    places = pd.DataFrame({"lat": [90.0, 90, 80], "lon": [0.0, 70, 10]})
    options = {"kernel": "inverse", "geo": ["lat", "lon"], "gradient": True}
    model = dasknw.KernelRegressor({"geo": "100km"}, **options).fit(places, [1.0, 2, 9])
    found = model.predict_frame(places[:1])
    assert found[["prediction", "gradient_lat", "gradient_lon"]].values.tolist() == [[1.5, 0, 0]]


def test_tuning_weighs_the_features_against_each_other():
    model = dasknw.KernelRegressor(kernel="inverse_square").fit(X, Y)
    even = dasknw.KernelRegressor(1.0, kernel="inverse_square").fit(X, Y)
    fresh = np.random.default_rng(1).random((500, 2))
    truth = np.sin(5 * fresh[:, 0])
    assert model.score(fresh, truth) > even.score(fresh, truth)


def test_a_lone_feature_is_diagnosed_without_a_search(tmp_path):
    pd.DataFrame({"x": X[:, 0], "y": Y}).to_parquet(train := tmp_path / "train.parquet")
    job = {"train": str(train), "target": "y", "features": "x", "kernel": "inverse_square"}
    found = dasknw.diagnose(**job)
    assert found["window"]["span"] == {"x": 1.0}
    with pytest.raises(InputError, match=r"aicc.*inverse_square"):
        dasknw.tune(**job, validation="aicc")
