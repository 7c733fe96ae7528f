"""KernelRegressor on arrays and pandas frames."""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pandas.testing import assert_frame_equal
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from dasknw.estimator.regressor import KernelRegressor
from dasknw.options import Cluster, Regression

rng = np.random.default_rng(0)
X, Q = rng.random((200, 2)), rng.random((9, 2))
Y = np.sin(6 * X[:, 0]) + X[:, 1] + 0.1 * rng.standard_normal(200)
FRAME, QUERIES = (pd.DataFrame(rows, columns=["a", "b"]) for rows in (X, Q))


def formula(x, y, q, bandwidth, weight=1.0):
    weights = weight * np.exp(-0.5 * (((q[:, None] - x) / bandwidth) ** 2).sum(axis=2))
    return weights @ y / weights.sum(axis=1)


def assert_close(actual, expected):
    assert_allclose(actual, expected, rtol=0, atol=1e-7, strict=True)


@parametrize_with_checks([KernelRegressor(bandwidth=1.0)])
@pytest.mark.filterwarnings("ignore:Skipped rows")
def test_scikit_learn_conventions(estimator, check):
    check(estimator)


def test_every_option_is_a_parameter_with_the_same_default():
    parameters = KernelRegressor().get_params()
    assert {*parameters, "target", "weight"} == {*Regression.model_fields, *Cluster.model_fields}
    statistical = {name: parameters[name] for name in parameters if name in Regression.model_fields}
    assert Regression(**statistical).model_dump() == Regression().model_dump()


def test_a_pickle_that_lacks_the_newer_parameters_gets_their_defaults():
    stored = (Path(__file__).parent / "stored" / "format-1" / "mixed.pkl").read_bytes()
    model, defaults = pickle.loads(stored), KernelRegressor().get_params()
    for name in ("regressors", "exposure", "quantiles", "robust", "clustered_by"):
        assert name.encode() not in stored
        assert clone(model).get_params()[name] == defaults[name]
        assert getattr(model.options_, name) == getattr(Regression(), name)


@pytest.mark.parametrize("bandwidth", [[0.1, 0.3], np.array([0.1, 0.3]), {"x1": 0.3, "x0": 0.1}])
def test_array_columns_go_by_position(bandwidth):
    model = KernelRegressor(bandwidth).fit(X, Y)
    assert model.bandwidth_ == {"x0": 0.1, "x1": 0.3}
    assert_close(model.predict(Q), formula(X, Y, Q, [0.1, 0.3]))


@pytest.mark.parametrize(
    "convert",
    [np.ndarray.tolist, np.asfortranarray, pd.DataFrame, pl.DataFrame, lambda x: x.astype(object)],
)
def test_other_containers(convert):
    model = KernelRegressor(0.2).fit(convert(X), convert(Y[:, None]))
    assert_close(model.predict(convert(Q)), formula(X, Y, Q, 0.2)[:, None])


def test_frame_columns_go_by_name():
    model = KernelRegressor({"b": 0.3, "a": 0.1}).fit(FRAME, Y)
    assert model.feature_names_in_.tolist() == ["a", "b"]
    shuffled = QUERIES[["b", "a"]].assign(id="x").rename(columns={"a": "A"})
    for queries in (shuffled, Q):
        assert_close(model.predict(queries), formula(X, Y, Q, [0.1, 0.3]))
    assert not hasattr(model.set_params(bandwidth=1).fit(X, Y), "feature_names_in_")


def test_features_select_columns():
    model = KernelRegressor(0.1, features=["b"]).fit(FRAME.assign(junk=[[1]] * len(X)), Y)
    assert_close(model.predict(QUERIES[["b"]]), formula(X[:, 1:], Y, Q[:, 1:], 0.1))


def test_targets_and_weights_may_share_names_with_features():
    weight = np.arange(200) % 3
    targets = pd.DataFrame({"a": Y, "c": -Y}, index=np.arange(200)[::-1])
    features = FRAME.rename(columns={"b": "sample_weight"})
    model = KernelRegressor(0.2).fit(features, targets, sample_weight=weight)
    expected = formula(X, Y, Q, 0.2, weight)
    assert_close(model.predict(Q), np.column_stack([expected, -expected]))
    assert_close(model.predict_frame(Q).prediction_a.to_numpy(), expected)


def test_predict_frame_has_the_result_columns_and_the_queries_index():
    model = KernelRegressor(1.0).fit(pd.DataFrame({"x": [0, 0, 0, 0]}), [1, 2, 3, 4])
    queries = pd.DataFrame({"x": [0, None]}, index=["here", "nowhere"])
    assert model.predict_frame(queries).columns.tolist() == ["prediction", "status", "kernel_mass"]
    frame = model.predict_frame(queries, interval=0.95, gradient=True)
    assert frame.status.to_dict() == {"here": "ok", "nowhere": "missing_feature"}
    here = frame.loc["here", ["prediction", "std_dev", "std_error", "gradient_x"]]
    assert here.tolist() == pytest.approx([2.5, 1.291, 0.645, 0], abs=1e-3)
    assert_frame_equal(model.set_params(interval=0.95, gradient=True).predict_frame(queries), frame)
    assert_array_equal(model.predict(queries), [2.5, np.nan])
    assert model.predict(queries[:0]).shape == (0,)
    assert model.predict_frame(queries[:0]).dtypes.equals(frame.dtypes)


@pytest.mark.parametrize(
    ("values", "bandwidth"),
    [
        (pd.array([5, 6], "Int64"), 1),
        (pd.array([5, 6], "float32[pyarrow]"), 1),
        (pd.arrays.SparseArray([0.0, 1.0]), 1),
        (pd.date_range("2024-01-01", periods=2, freq="s", tz="Asia/Tokyo", unit="ns"), "1s"),
        (pd.date_range("2024-01-01", periods=2).date, "1d"),
        (pd.period_range("2024-01-01", periods=2, freq="D"), "1d"),
        (pd.to_timedelta([1, 2], unit="h"), pd.Timedelta("1h")),
        (["a", "b"], {"x": np.exp(-0.5)}),
        ([True, False], {"x": np.exp(-0.5)}),
        (pd.Categorical([100, 5]), {"x": np.exp(-0.5)}),
        (pd.Categorical(["low", "high"], ["low", "mid", "high"], True), {"x": np.exp(-0.25)}),
        (pd.Categorical([50, 10], [10, 20, 50], True), {"x": np.exp(-0.25)}),
        (pd.cut([0.5, 2.5], [0, 1, 2, 3]), {"x": np.exp(-0.25)}),
    ],
    ids=lambda value: str(getattr(value, "dtype", "")),
)
def test_pandas_types(values, bandwidth):
    frame = pd.DataFrame({"x": values})
    model = KernelRegressor(bandwidth).fit(frame, [0, 10])
    assert model.predict(frame[:1]) == pytest.approx([3.775407])


def test_labels_are_compared_not_codes():
    train = pd.DataFrame({"x": pd.Categorical(["a", "b"])})
    model = KernelRegressor({"x": 0}).fit(train, [1, 2])
    for labels in (pd.Categorical(["b", "a"], ["b", "a"]), ["b", "a"]):
        assert model.predict(pd.DataFrame({"x": labels})).tolist() == [2, 1]
    assert model.predict_frame(pd.DataFrame({"x": [np.nan]})).status[0] == "missing_feature"


def test_mixed_rows_in_lists():
    model = KernelRegressor([1, 0]).fit([[0, "a"], [1, "a"], [0, "b"]], [0, 10, 99])
    assert model.predict([[0, "a"]]) == pytest.approx([3.775407])


def test_by_and_past_only_come_in_x_and_are_not_features():
    train = pd.DataFrame({"x": 0.0, "shop": list("aaab"), "t": [1, 2, 3, 1]})
    model = KernelRegressor(1, by="shop", past_only="t").fit(train, [10, 20, 1000, 7])
    assert model.bandwidth_ == {"x": 1}
    queries = pd.DataFrame({"t": 3, "shop": ["a", "b"], "x": 0.0})
    assert model.predict(queries).tolist() == pytest.approx([15, 7])
    assert model.set_params(bandwidth={"x": 1, "t": 2}).fit(train, Y[:4]).bandwidth_["t"] == 2


@pytest.mark.parametrize("y", [[1, None, 3], pd.array([1, None, 3], "Int64"), [1, np.inf, 3]])
def test_incomplete_rows_are_skipped_with_a_warning(y):
    with pytest.warns(UserWarning, match="1 in 'y'"):
        model = KernelRegressor(1).fit([[0], [1], [2]], y)
    assert model.predict([[1]]) == pytest.approx([2])


@pytest.mark.parametrize(
    ("parameters", "data", "message"),
    [
        ({"bandwidth": -1}, (X, Y), "bandwidth"),
        ({"bandwidth": [1]}, (X, Y), "one width for each of 2"),
        ({"kernel": "gausian"}, (X, Y), "Did you mean 'gaussian'"),
        ({"by": "shop"}, (FRAME, Y), "'shop' is missing from X"),
        ({"workers": 0}, (X, Y), "workers"),
        ({}, (X[:, 0], Y), "Reshape"),
        ({}, (pd.Series(Y), Y), r"X is a Series.*iloc"),
        ({}, (X, "price"), "y is the text 'price'"),
        ({}, (X, Y[1:]), "200, 199"),
        ({}, (X, Y, -np.ones(200)), "negative"),
        ({}, (X, Y, 2.0), "one weight for each row"),
        ({}, (X, Y * np.nan), "No training row"),
        ({}, (X, Y.astype(str)), "'y' holds text"),
        ({}, (FRAME[["a", "a"]], Y), "'a' is repeated"),
        ({}, (pd.DataFrame({"x": [1, "a"]}), [1, 2]), "'x' mixes types"),
    ],
)
def test_bad_input_is_a_value_error(parameters, data, message):
    with pytest.raises(ValueError, match=message):
        KernelRegressor(**{"bandwidth": 1} | parameters).fit(*data)


def test_bad_queries():
    with pytest.raises(NotFittedError):
        KernelRegressor().predict_frame(Q)
    model = KernelRegressor(1).fit(FRAME, Y)
    with pytest.raises(ValueError, match="'b' is missing from X"):
        model.predict(QUERIES.rename(columns={"b": "c"}))
    with pytest.raises(ValueError, match="'a' holds numbers in the training data and text"):
        model.predict(QUERIES.assign(a="x"))
    with pytest.raises(ValueError, match="interval"):
        model.predict_frame(Q, interval=95)


def test_grid_search_over_a_pipeline_and_pickling():
    pipeline = make_pipeline(StandardScaler(), KernelRegressor())
    search = GridSearchCV(pipeline, {"kernelregressor__bandwidth": [0.001, 0.2, 5]}).fit(X, Y)
    assert search.best_params_ == {"kernelregressor__bandwidth": 0.2}
    assert_close(pickle.loads(pickle.dumps(search)).predict(Q), formula(X, Y, Q, 0.2 * X.std(0)))


def test_the_default_chooses_bandwidths():
    model = KernelRegressor().fit(X, Y)
    widths = list(model.bandwidth_.values())
    assert 0.01 < widths[0] < widths[1] < 1
    assert_close(model.predict(Q), formula(X, Y, Q, widths))
    assert model.bandwidth == "auto"


def test_arrays_on_a_cluster(cluster):
    model = KernelRegressor(0.2, scheduler=cluster).fit(X, Y)
    assert_close(pickle.loads(pickle.dumps(model)).predict(Q), formula(X, Y, Q, 0.2))


@pytest.mark.parametrize("kind", [pl.String, pl.Categorical, pl.Enum(["a", "b"])], ids=str)
def test_polars_labels(kind):
    table = pl.DataFrame({"label": pl.Series(["a", "b", None], dtype=kind)})
    with pytest.warns(UserWarning, match="1 in 'label'"):
        model = KernelRegressor({"label": 0.25}).fit(table, pl.Series([0, 10, 99]))
    assert_allclose(model.predict(table), [2, 8, np.nan])


def test_score_skips_missing_targets_and_gives_missing_predictions_the_mean():
    model = KernelRegressor(0.5, kernel="uniform").fit([[0], [1]], [0, 6])
    actual = pd.Series([0, 6, 9, None], dtype="Int64")  # its mean is 5, and 9 has no support
    assert model.score([[0], [1], [9], [0]], actual) == pytest.approx(1 - 16 / 42)


def test_a_list_of_records_is_a_table():
    frame = pd.DataFrame(X).add_prefix("column ")
    model = KernelRegressor(0.3).fit(frame.to_dict("records"), Y)
    assert list(model.feature_names_in_) == list(frame)
    assert list(model.predict(frame[:3].to_dict("records"))) == list(model.predict(frame[:3]))
