"""KernelRegressor on Dask arrays and dataframes."""

import itertools
import os
import weakref

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Client
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal, assert_series_equal

from dasknw.estimator.regressor import KernelRegressor

rng = np.random.default_rng(0)
X, Q, W = rng.random((120, 2)), rng.random((30, 2)), rng.random(120)
Y = np.sin(6 * X[:, 0]) + X[:, 1]
FRAME = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "y": Y, "w": W})


def expected(weight=None):
    return KernelRegressor(0.2).fit(X, Y, weight).predict(Q)


def assert_close(actual, wanted):
    assert_allclose(actual, wanted, rtol=0, atol=1e-7, strict=True)


def refuse(*args, **kwargs):
    raise AssertionError("something was computed")


def of_unknown_length(array, chunks):
    return da.from_array(array, chunks)[da.ones(len(array), dtype=bool, chunks=chunks)]


def from_frame(frame):
    return frame[["a", "b"]], frame.y, frame.w


TRAINING = {
    "arrays": lambda: (da.from_array(X, (50, 1)), da.from_array(Y, 50), da.from_array(W, 7)),
    "y in memory": lambda: (da.from_array(X, 50), Y.tolist(), FRAME.w),
    "X in memory": lambda: (FRAME[["a", "b"]], da.from_array(Y, 50), W),
    "unknown lengths": lambda: (of_unknown_length(X, 50), of_unknown_length(Y, 33), W),
    "frame": lambda: from_frame(dd.from_pandas(FRAME, 3)),
    "other cuts": lambda: (dd.from_pandas(FRAME[["a", "b"]], 3), dd.from_pandas(FRAME.y, 4), W),
    "shuffled": lambda: from_frame(dd.from_pandas(FRAME, 3).set_index(dd.from_pandas(FRAME.y, 3))),
    "empty partition": lambda: from_frame(dd.from_map(lambda n: FRAME[:n], [120, 0], meta=FRAME)),
}


@pytest.mark.parametrize("case", TRAINING)
def test_training_collections(case):
    assert_close(KernelRegressor(0.2).fit(*TRAINING[case]()).predict(Q), expected(W))


def test_columns_of_one_parquet_table_stay_together(tmp_path):
    wide = FRAME.assign(**{f"unused{at}": 0.0 for at in range(8)})
    dd.from_pandas(wide, 4).to_parquet(tmp_path)
    frame = dd.read_parquet(tmp_path)
    model = KernelRegressor(0.2).fit(*from_frame(frame))
    assert_close(model.predict(Q), expected(W))
    scored = frame.assign(prediction=model.predict_frame(frame[["a", "b"]]).prediction).compute()
    assert_close(scored.prediction.to_numpy(), model.predict(scored))


@pytest.mark.parametrize("train", [X, da.from_array(X, 50)], ids=["numpy", "dask"])
def test_array_queries_give_a_lazy_array(train):
    model = KernelRegressor(0.2).fit(train, np.column_stack([Y, -Y]))
    queries = da.from_array(Q, ((20, 0, 10), 1))
    with dask.config.set(scheduler=refuse):
        lazy, frame = model.predict(queries), model.predict_frame(queries)
    assert lazy.chunks == ((20, 0, 10), (2,))
    assert_close(lazy.compute(), np.column_stack([expected(), -expected()]))
    assert_close(lazy[25:, 0].compute(), expected()[25:])
    assert_frame_equal(frame.compute(), model.predict_frame(Q), atol=1e-7)


def test_uneven_query_partitions_each_get_their_own_result():
    x, q = rng.random((3000, 2)), rng.random((3000, 2))
    model = KernelRegressor(0.2, route="direct").fit(x, x[:, 0])
    for sizes in [(1, 2999), (1, 1, 2998), (1, 1, 1, 2997)]:
        lazy = model.predict(da.from_array(q, (sizes, 2)))
        assert_close(lazy.compute(), model.predict(q))


def test_dataframe_queries_keep_their_index_and_types():
    days = pd.date_range("2024-01-01", periods=120, tz="UTC")
    frame = FRAME[["a"]].assign(day=days, shop=list("pq") * 60, size=pd.Categorical([1, 2, 3] * 40))
    frame.index += 1000
    settings = {"bandwidth": {"a": 0.3, "day": "20d", "size": 0.5}, "by": "shop"}
    wanted = KernelRegressor(**settings).fit(frame, Y).predict_frame(frame, interval=0.9)
    collection = dd.from_pandas(frame, 3)
    collection = collection.assign(size=collection["size"].cat.as_unknown())
    model = KernelRegressor(**settings).fit(collection, Y)
    with dask.config.set(scheduler=refuse):
        lazy, series = model.predict_frame(collection, interval=0.9), model.predict(collection)
    assert lazy.divisions == collection.divisions and lazy.dtypes.equals(wanted.dtypes)
    assert_frame_equal(lazy.compute(), wanted, atol=1e-6)
    assert_series_equal(series.compute(), wanted.prediction, atol=1e-6)


@pytest.mark.parametrize("labels", [[3, 7], [True, False]])
def test_queries_may_hold_categories_that_dask_has_not_listed(labels):
    frame = FRAME[["a"]].assign(shop=labels * 60)
    model = KernelRegressor(0.3, by="shop").fit(frame, Y)
    with dask.config.set(scheduler=refuse):
        lazy = model.predict(dd.from_pandas(frame, 3).astype({"shop": "category"}))
    np.testing.assert_allclose(lazy.compute(), model.predict(frame), atol=1e-8)


def test_a_column_of_objects_is_read_by_its_values():
    days = pd.date_range("2024-01-01", periods=120).date
    frame = FRAME[[]].assign(day=days, shop=pd.Series(list("pq") * 60, FRAME.index, object))
    wanted = KernelRegressor("20d", by="shop").fit(frame, Y).predict(frame)
    with dask.config.set({"dataframe.convert-string": False}):
        table = dd.from_pandas(frame, 3)
        found = KernelRegressor("20d", by="shop").fit(table, Y).predict(table).compute()
    np.testing.assert_allclose(found, wanted, atol=1e-8)


def test_neighbours_span_partitions():
    model = KernelRegressor(1, neighbors=3, kernel="uniform").fit(da.from_array(X, 25), Y)
    nearest = np.argsort(np.linalg.norm(Q[:, None] - X, axis=2))[:, :3]
    assert_close(model.predict(da.from_array(Q, 16)).compute(), Y[nearest].mean(axis=1))


def test_bandwidths_are_chosen_as_in_memory():
    noisy = Y + 0.3 * W
    chosen = KernelRegressor().fit(da.from_array(X[:, :1], 60), noisy).bandwidth_
    assert chosen == pytest.approx(KernelRegressor().fit(X[:, :1], noisy).bandwidth_, rel=1e-3)


alive = weakref.WeakValueDictionary()
most_alive = []


def watched(block):
    block = block.copy()
    alive[id(block)] = block
    most_alive.append(len(alive))
    return block


def test_partitions_are_not_all_held_at_once():
    train = da.from_array(X, (3, 2)).map_blocks(watched, dtype=float)
    with dask.config.set(scheduler="sync"):
        found = KernelRegressor(0.2).fit(train, Y).predict(da.from_array(Q, 4)).compute()
    assert_close(found, expected())
    assert max(most_alive) <= 3


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ((da.from_array(X, 50), Y[1:]), "120, 119"),
        ((dd.from_pandas(FRAME, 3), dd.from_pandas(FRAME.y[1:], 3)), "120, 119"),
        ((da.from_array(Y, 50), Y), "Reshape"),
        (
            (dd.from_pandas(FRAME, 3).astype(pd.CategoricalDtype(ordered=True)), Y),
            "levels in order",
        ),
        ((da.from_array(X, 50), Y, -W), "negative"),
        (
            (dd.from_pandas(FRAME, 3).map_partitions(lambda f: f.assign(a="?"), meta=FRAME), Y),
            "meta",
        ),
    ],
)
def test_bad_collections(data, message):
    with pytest.raises(ValueError, match=message):
        KernelRegressor(0.2).fit(*data)


def only_on_workers(array, chunks):
    client = os.getpid()

    def check(block):
        assert os.getpid() != client
        return block

    return da.from_array(array, chunks).map_blocks(check, meta=array[:0])


def test_rows_stay_on_the_cluster_that_the_options_name(cluster):
    model = KernelRegressor(0.2, scheduler=cluster).fit(only_on_workers(X, 50), Y)
    assert_close(model.predict(Q), expected())


def test_persisted_and_shuffled_collections_on_the_current_client(cluster):
    with Client(cluster):
        model = KernelRegressor(0.2).fit(only_on_workers(X, 50).persist(), Y)
        assert_close(model.predict(only_on_workers(Q, 16).persist()).compute(), expected())
        model.fit(*from_frame(dd.from_pandas(FRAME, 3).shuffle("a").persist()))
        queries = dd.from_pandas(pd.DataFrame(Q, columns=["a", "b"]), 2).shuffle("a")
        found = model.predict_frame(queries).compute().sort_index()
    assert_close(found.prediction.to_numpy(), expected(W))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Eight files without an index, so that the labels start again in each."""
    folder = tmp_path_factory.mktemp("queries")
    wide = FRAME.assign(**{f"unused{at}": 0.0 for at in range(8)})
    for at, (start, stop) in enumerate(itertools.pairwise([0, 5, 20, 35, 50, 51, 80, 95, 120])):
        wide[start:stop].to_parquet(folder / f"{at}.parquet", index=False)
    return folder


VIEWS = {
    "as read": lambda t: t,
    "filtered": lambda t: t[t.w > 0.3],
    "repartitioned": lambda t: t.repartition(npartitions=3),
    "some partitions": lambda t: t.partitions[[5, 1]],
    "shuffled": lambda t: t.shuffle("w"),
    "indexed": lambda t: t.set_index("w"),
}
JOINS = {
    "frame": lambda t, model: t.assign(p=model.predict_frame(t)["prediction"]),
    "projected": lambda t, model: t.assign(p=model.predict_frame(t[["b", "a"]]).prediction),
    "series": lambda t, model: t.assign(p=model.predict(t)),
    "concat": lambda t, model: dd.concat(
        [t, model.predict_frame(t).prediction.rename("p")], axis=1, ignore_unknown_divisions=True
    ),
}


@pytest.mark.parametrize("join", JOINS)
@pytest.mark.parametrize("view", VIEWS)
def test_a_result_is_aligned_with_its_queries(files, view, join):
    model, queries = (
        KernelRegressor(0.2).fit(FRAME[["a", "b"]], Y),
        VIEWS[view](dd.read_parquet(files)),
    )
    scored = JOINS[join](queries, model)
    for found in (scored.compute(), scored[["a", "b", "p"]].compute()):
        assert len(found) == len(queries)
        assert_close(found.p.to_numpy(), model.predict(found))
    some = scored[scored.a > 0.5].head(3, npartitions=-1)
    assert_close(some.p.to_numpy(), model.predict(some))


@pytest.mark.parametrize(
    "formula",
    [
        lambda p, t: np.exp(-p) / p - t.w,
        lambda p, t: t.w - p,
        lambda p, t: np.maximum(t.w, p),
        lambda p, t: t.w.where(t.a > p, p),
    ],
)
def test_arithmetic_on_predictions_stays_aligned(files, formula):
    model = KernelRegressor(0.2).fit(FRAME[["a", "b"]], Y)
    queries = VIEWS["filtered"](dd.read_parquet(files))
    scored = queries.assign(p=model.predict(queries), q=formula(model.predict(queries), queries))
    found = scored[["a", "b", "w", "q"]].compute()
    assert len(found) == len(queries)
    assert_close(found.q.to_numpy(float), np.asarray(formula(model.predict(found), found), float))


def test_several_targets_are_set_and_filtered_by_as_columns(files):
    model = KernelRegressor(0.2).fit(FRAME[["a", "b"]], FRAME[["y", "w"]])
    table = dd.read_parquet(files)
    predicted = model.predict(table)
    table[["p", "q"]] = predicted
    found = table[table.y > predicted["y"]].persist().compute()
    assert len(found) == (model.predict(FRAME)[:, 0] < Y).sum()
    assert_close(found[["p", "q"]].to_numpy(), model.predict(found))


def assigned(table, column):
    return table.assign(p=column)


BY_LABEL = {
    "persisted alone": lambda t, p: assigned(t, p.persist()),
    "persisted together": lambda t, p: assigned(*dask.persist(t, p)),
    "taken back": lambda t, p: assigned(t, assigned(t[["w"]], p).persist().p),
    "taken back later": lambda t, p: t.y - assigned(t, p).persist().dropna().persist().p,
    "persisted residual": lambda t, p: t[(t.y - p).persist() > 0],
    "persisted table": lambda t, p: t.persist().y - p,
    "repartitioned": lambda t, p: assigned(t.repartition(npartitions=3), p),
    "filtered": lambda t, p: t[t.w > 0.3].y - p,
    "concat": lambda t, p: dd.concat([t.dropna(), p], axis=1),
    "join": lambda t, p: t.join(p.to_frame()),
    "join of a list": lambda t, p: t.join([p.to_frame()]),
}


@pytest.mark.parametrize("join", BY_LABEL)
def test_results_are_not_matched_by_labels_that_may_repeat(files, join):
    model, queries = KernelRegressor(0.2).fit(FRAME[["a", "b"]], Y), dd.read_parquet(files)
    with pytest.raises(ValueError, match="by index labels"):
        BY_LABEL[join](queries, model.predict(queries))


def test_persisted_results_serve_alone_and_join_on_a_sorted_index(files):
    model, table = KernelRegressor(0.2).fit(FRAME[["a", "b"]], Y), dd.from_pandas(FRAME, 3)
    wanted = model.predict(FRAME)
    assert_close(assigned(table, model.predict(table).persist()).compute().p.to_numpy(), wanted)
    kept = model.predict(dd.read_parquet(files)).persist()
    assert_close((kept - kept.mean()).compute().to_numpy(), wanted - wanted.mean())


def test_a_persisted_table_still_works_with_its_own_results(files):
    model, table = KernelRegressor(0.2).fit(FRAME[["a", "b"]], Y), dd.read_parquet(files)
    kept = assigned(table, model.predict(table)).persist()
    kept = kept[kept.p > kept.p.mean()]
    found = kept.assign(residual=kept.y - kept.p).compute()
    assert len(found) > 20
    assert_close(found.residual.to_numpy(), found.y.to_numpy() - model.predict(found))


def test_training_files_that_change_after_fit_are_refused(tmp_path):
    dd.from_pandas(FRAME, 3).to_parquet(tmp_path)
    model = KernelRegressor(0.2).fit(*from_frame(dd.read_parquet(tmp_path)))
    dd.from_pandas(FRAME.assign(y=Y[::-1]), 3).to_parquet(tmp_path)
    with pytest.raises(ValueError, match="differ from those that `fit` first read"):
        model.predict(Q)


def test_changing_what_a_collection_was_made_from_changes_nothing():
    x, frame = X.copy(), FRAME.copy()
    model = KernelRegressor(0.2).fit(da.from_array(x, 50), dd.from_pandas(frame, 3).y)
    x[:], frame.loc[:, "y"] = 0, 0
    assert_close(model.predict(Q), expected())
