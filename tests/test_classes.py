"""Classification, in jobs and by KernelClassifier."""

import pickle
import uuid

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from naive.classes import probabilities
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.utils.estimator_checks import parametrize_with_checks
from support import score_files, write_parts
from test_stored import reloaded

import dasknw
from dasknw import InputError, KernelClassifier, KernelRegressor

JOB = {"target": "kind", "features": ["x", "y"], "bandwidth": 0.1}


def plants(rows, seed=0, labels=("ash", "elm", "oak")):
    rng = np.random.default_rng(seed)
    x, y = rng.random((2, rows))
    kind = np.digitize(x + 0.3 * y + rng.normal(0, 0.1, rows), [0.45, 0.85])
    return pd.DataFrame({"x": x, "y": y, "kind": np.array(labels, object)[kind]})


TRAIN, QUERY = plants(300), plants(10, 1).drop(columns="kind")
X, Q = TRAIN[["x", "y"]].to_numpy(), QUERY.to_numpy()


def assert_classified(result, train, query, **options):
    expected = probabilities(train, query, **JOB | options)
    found = result[[f"probability_{label}" for label in expected]].to_numpy()
    assert_allclose(found, expected, rtol=0, atol=2e-8)
    assert_allclose(found.sum(axis=1), 1, rtol=1e-15)
    assert ((found >= 0) & (found <= 1)).all()
    assert_array_equal(result.prediction, expected.idxmax(axis=1))


@pytest.mark.parametrize(
    ("route", "options"),
    [
        ("direct", {}),
        ("products", {}),
        ("pruned", {"degree": 1}),
        ("cells", {}),
        ("moments", {"kernel": "epanechnikov", "bandwidth": 0.3}),
        ("multipole", {"kernel": "exponential"}),
        ("sorted", {"kernel": "exponential", "features": ["x"]}),
    ],
)
def test_every_route_matches_the_reference(route, options):
    result = score_files(TRAIN, QUERY, 2, route=route, **JOB | options)
    assert_classified(result, TRAIN, QUERY, **options)


def test_labels_stay_text_and_gaps_cost_only_their_rows(tmp_path):
    train = plants(300, labels=("007", "../a b.c", "status")).assign(g=np.arange(300) % 2)
    train.loc[::9, "kind"] = None
    query = QUERY.assign(g=np.arange(10) % 2)
    query.loc[0, "x"], query.loc[1, "g"] = np.nan, 5
    paths = {"train": write_parts(train, tmp_path / "t", 3), "output": tmp_path / "out"}
    record = dasknw.score(query=write_parts(query, tmp_path / "q", 1), by="g", **paths, **JOB)
    result = dasknw.read(tmp_path / "out")
    assert record["skipped_rows"] == {"kind": 34}
    assert (record["status"]["ok"], record["status"]["missing_feature"]) == (8, 1)
    assert list(result.status[:2]) == ["missing_feature", "unseen_category"]
    assert result[:2].filter(regex="^pr").isna().all(axis=None)
    assert_classified(result[2:], train, query[2:], by=["g"])


@pytest.mark.parametrize("declared", [{"categorical": ["kind"]}, {}], ids=["listed", "stored"])
def test_numbers_are_classified_if_they_are_categorical(declared):
    train = plants(300, labels=(10, 2, 7)).astype({"kind": int if declared else "category"})
    result = score_files(train, QUERY, 3, **JOB, **declared)
    assert result.prediction.dtype == np.int64
    assert_classified(result, train.astype({"kind": int}), QUERY)


def test_each_probability_has_its_own_bounds_and_slopes():
    model = KernelClassifier(0.1, degree=1, prefix="nw_").fit(TRAIN[["x", "y"]], TRAIN.kind)
    frame = model.predict_frame(QUERY, interval=0.9, gradient=True)
    alone = KernelRegressor(0.1, degree=1).fit(TRAIN[["x", "y"]], TRAIN.kind == "elm")
    expected = alone.predict_frame(QUERY, interval=0.9, gradient=True)
    assert_allclose(frame.nw_gradient_x_elm, expected.gradient_x, atol=1e-6)
    assert_allclose(frame.nw_std_error_elm, expected.std_error, atol=1e-6)
    assert_allclose(frame.nw_n_effective, expected.n_effective)
    assert frame.nw_probability_elm.between(frame.nw_lower_elm, frame.nw_upper_elm).all()


def test_a_cache_serves_nights_on_which_a_label_appears(tmp_path):
    job = JOB | {"train": write_parts(TRAIN, tmp_path / "t", 3), "output": tmp_path / "out"}
    job |= {"query": write_parts(QUERY, tmp_path / "q", 1), "cache": tmp_path / "cache"}
    dasknw.score(**job)
    train = TRAIN
    for night, labels in enumerate([("ash", "birch", "oak"), ("oak", "elm", "ash")]):
        (new := plants(200, 2 + night, labels)).to_parquet(tmp_path / "t" / f"new-{night}.parquet")
        record, train = dasknw.score(**job), pd.concat([train, new], ignore_index=True)
        assert_classified(dasknw.read(job["output"]), train, QUERY)
    assert record["train_files_read"] == 1


def test_tuning_finds_a_window_for_labels(tmp_path):
    held = plants(500, 1)
    result = score_files(TRAIN, held[["x", "y"]], 2, target="kind", features=["x", "y"])
    assert (result.prediction == held.kind).mean() > 0.8


def test_each_class_is_diagnosed(tmp_path):
    found = dasknw.diagnose(train=write_parts(TRAIN, tmp_path / "t", 1), **JOB)
    assert list(found["targets"]) == ["kind = ash", "kind = elm", "kind = oak"]
    errors = found["targets"]["kind = elm"]["holdout_rmse"]
    assert errors["kernel"] < 0.8 * errors["linear"]  # no plane suits the class in the middle


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        ([f"id-{n}" for n in range(1200)], {}, "more than 1,000 labels"),
        ([f"{n}.5" for n in range(40)] * 30, {}, "target 'kind' holds numbers as text"),
        (["a", "A"] * 600, {}, "'probability_A' and 'probability_a' would differ only by case"),
        (["a", "z"] * 600, {}, "queries have a column 'probability_z'"),
        (["a", "b"] * 600, {"family": "binomial"}, "`family` needs a target of numbers"),
        (["a", "b"] * 600, {"target": ["kind", "x"]}, "one column at a time"),
    ],
)
def test_what_cannot_be_classified_is_refused(labels, options, message):
    with pytest.raises(InputError, match=message):
        train, query = plants(1200).assign(kind=labels), QUERY.assign(probability_z=0)
        score_files(train, query, 2, **JOB | options)


@parametrize_with_checks([KernelClassifier(bandwidth=0.5)])
@pytest.mark.filterwarnings("ignore:Skipped rows")
def test_scikit_learn_conventions(estimator, check):
    check(estimator)


@pytest.mark.parametrize("labels", [("ash", "elm", "oak"), (3, 1, 2**62 + 1), (True, False, True)])
def test_the_classifier_gives_back_its_labels(labels):
    y = np.array(plants(300, labels=labels).kind.tolist())
    model = KernelClassifier(0.1).fit(X, y)
    expected = probabilities(TRAIN.assign(kind=y), QUERY, **JOB)
    assert model.classes_.tolist() == list(expected)
    assert_allclose(model.predict_proba(Q), expected, atol=2e-8)
    assert model.predict(Q).tolist() == list(expected.idxmax(axis=1))
    assert model.predict(np.r_[Q[:1], [[np.nan, 0]]]).tolist() == [model.predict(Q)[0], None]
    assert model.score(X, y) == (model.predict(X) == y).mean()


def test_uuids_stay_uuids_and_lists_are_refused():
    ids = [uuid.UUID(int=len(kind) + ord(kind[0])) for kind in TRAIN.kind]
    model = KernelClassifier(0.1).fit(X, pa.array(ids, pa.uuid()))
    assert model.classes_.tolist() == sorted(set(ids))
    assert f"probability_{ids[0]}" in model.predict_frame(Q)
    assert model.score(X, pa.array(ids, pa.uuid())) > 0.8
    with pytest.raises(InputError, match="classes are text, but y holds numbers"):
        model.score(X, X[:, 0])
    with pytest.raises(InputError, match="A target needs"):
        model.fit(X, pa.array([[1]] * len(X)))


def test_dask_collections_give_lazy_labels_and_probabilities():
    codes = TRAIN.kind.map({"ash": 0, "elm": 1, "oak": 5}).to_numpy()
    eager = KernelClassifier(0.1).fit(X, codes)
    model = KernelClassifier(0.1).fit(da.from_array(X, (150, 2)), da.from_array(codes, 200))
    gapped = np.r_[Q, [[np.nan, 0]]]
    assert_array_equal(model.predict(da.from_array(gapped, (6, 2))), eager.predict(gapped))
    assert_allclose(model.predict_proba(da.from_array(Q, (6, 2))), eager.predict_proba(Q), 0, 1e-8)

    table = dd.from_pandas(TRAIN, 2).astype({"kind": "category"})
    model = KernelClassifier(0.1).fit(table[["x", "y"]], table.kind)
    found = table.assign(guess=model.predict(table)).compute()
    assert model.score(table, table.kind) == (found.guess == TRAIN.kind).mean()
    assert model.score(table, table.kind) == eager.score(X, codes)
    assert list(model.predict_proba(table)) == [f"probability_{k}" for k in model.classes_]


def test_a_pickle_is_plain_data():
    model = KernelClassifier().fit(TRAIN[["x", "y"]], TRAIN.kind.astype("category"))
    again, named = reloaded(model)
    assert {each for each in named if not each.startswith("numpy")} == {"dasknw.KernelClassifier"}
    assert_array_equal(again.predict_proba(QUERY), model.predict_proba(QUERY))
    assert pickle.loads(pickle.dumps(KernelClassifier(0.3))).bandwidth == 0.3


def test_the_regressor_never_classifies():
    y = pd.Series(X[:, 0].round(1))
    plain, coded = (KernelRegressor(0.1).fit(X, each) for each in (y, y.astype("category")))
    assert_array_equal(coded.predict(Q), plain.predict(Q))
    with pytest.raises(InputError, match="use KernelClassifier"):
        KernelRegressor(0.1).fit(X, TRAIN.kind)
