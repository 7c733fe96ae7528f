"""A fitted estimator keeps its tree, its summary and its cluster from one call to the next."""

import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import psutil
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import assert_promise_kept

from dasknw import KernelRegressor
from dasknw.engine import serving
from dasknw.engine.plan import fits_for
from dasknw.errors import InputError
from dasknw.model.encoder import Encoder
from dasknw.routes import choice
from dasknw.routes.cells import route as cells


def table(rows, seed):
    rng = np.random.default_rng(seed)
    a, b = rng.standard_normal((2, rows))
    shop, noise = rng.choice(["p", "q"], rows), rng.standard_normal(rows)
    places = {"lat": 66 + 8 * a.clip(-3, 3), "lon": 178 + 10 * b}
    return pd.DataFrame({"a": a, "b": b, **places, "shop": shop, "y": np.sin(3 * a) + noise})


TRAIN, QUERY = table(6000, 0), table(40, 1)
QUERY.loc[0, "a"], QUERY.loc[1, "b"], QUERY.loc[2, "shop"] = 5.0, np.nan, "r"
PLANE = {"features": ["a", "b"], "bandwidth": 0.2}
GLOBE = {"features": ["lat", "lon"], "geo": ["lat", "lon"], "bandwidth": {"geo": "150km"}}
JOBS = {
    "cells": PLANE | {"route": "cells"},
    "cells by group": PLANE | {"route": "cells", "by": ["shop"], "degree": 1, "interval": 0.9},
    "places": GLOBE | {"route": "cells"},
    "tree": PLANE | {"route": "pruned"},
    "neighbours": PLANE | {"route": "pruned", "neighbors": 2, "kernel": "uniform"},
    "sorted": {"features": ["a"], "bandwidth": 0.2, "kernel": "epanechnikov", "route": "sorted"},
}


@pytest.fixture(autouse=True)
def small_tables_are_served(monkeypatch):
    monkeypatch.setattr("dasknw.estimator.base.LEAST_ROWS", 0)
    monkeypatch.setattr(serving, "LEAST_ROWS", 0)
    monkeypatch.setattr(choice, "_OBVIOUS_PAIRS", 0)


@pytest.fixture
def encoded(monkeypatch):
    """The size of each batch of training rows that is read."""
    sizes, own = [], Encoder.rows

    def rows(self, batches):
        found = own(self, batches)
        sizes.append(len(found))
        return found

    monkeypatch.setattr(Encoder, "rows", rows)
    return sizes


def warmed(**options):
    model = KernelRegressor(**options).fit(TRAIN, TRAIN.y)
    model.predict_frame(QUERY[3:4])
    model.predict_frame(QUERY[4:5])
    return model


@pytest.mark.parametrize("job", JOBS)
def test_later_calls_keep_the_promise_and_read_no_rows(job, encoded):
    model, options = warmed(**JOBS[job]), dict(JOBS[job], target="y")
    del options["route"], encoded[:]
    model.predict_frame(QUERY[(QUERY.a.abs() < 1) & (QUERY.b.abs() < 1)])
    assert not encoded
    assert_promise_kept(model.predict_frame(QUERY), TRAIN, QUERY, **options)
    assert model.predict_frame(QUERY[:0]).empty


def test_cells_without_room_for_their_polynomials_are_translated_to(monkeypatch):
    monkeypatch.setattr(cells, "_LEAST_LOCALS_BYTES", 0)
    found = warmed(**JOBS["cells"]).predict_frame(QUERY)
    assert_promise_kept(found, TRAIN, QUERY, target="y", **PLANE)


def test_queries_of_the_past_do_not_use_what_was_kept_for_the_future():
    options = PLANE | {"past_only": "lon", "half_life": {"lon": 20.0}}
    model, later = KernelRegressor(**options).fit(TRAIN, TRAIN.y), QUERY.assign(lon=300.0)
    for query in (later, later, QUERY, later):
        assert_promise_kept(model.predict_frame(query), TRAIN, query, target="y", **options)


def test_threads_share_one_summary(encoded):
    model = KernelRegressor(**JOBS["cells"]).fit(TRAIN, TRAIN.y)
    inner = QUERY[(QUERY.a.abs() < 1) & (QUERY.b.abs() < 1)]
    first = model.predict(inner)
    encoded.clear()
    with ThreadPoolExecutor(4) as threads:
        found = list(threads.map(model.predict, [inner] * 8))
    assert encoded.count(len(TRAIN)) == 1
    assert_array_equal(found, [found[0]] * 8)
    assert_allclose(found[0], first, rtol=0, atol=1e-7)


def test_threads_share_the_work_of_larger_calls(monkeypatch):
    monkeypatch.setattr(serving, "SHARED_SECONDS", 0)
    model, many = warmed(**JOBS["neighbours"]), table(300, 2)
    wanted = KernelRegressor(**JOBS["neighbours"]).fit(TRAIN, TRAIN.y).predict(many)
    with ThreadPoolExecutor(4) as threads:
        assert_allclose(list(threads.map(model.predict, [many] * 4)), [wanted] * 4, atol=1e-12)


def test_little_is_kept_and_none_of_it_survives_a_pickle_or_a_fit():
    model = KernelRegressor(**JOBS["tree"]).fit(TRAIN, TRAIN.y)
    fresh = pickle.dumps(model)
    for settings in [
        {},
        {},
        {"interval": 0.9},
        {"gradient": True},
        {"interval": 0.5, "gradient": True},
    ]:
        model.predict_frame(QUERY, **settings)
    assert len(model._server._built) == 3
    assert len(pickle.dumps(model)) == len(fresh)
    before = model.predict(QUERY)
    model.fit(TRAIN, -TRAIN.y).predict(QUERY)
    assert_allclose(model.predict(QUERY), -before, rtol=0, atol=1e-7)


def test_one_local_cluster_serves_every_call_and_ends_with_its_estimator_or_python(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        """
import os, sys, psutil
from dasknw import KernelRegressor
def workers():
    return [p.pid for p in psutil.Process().children() if "spawn_main" in str(p.cmdline())]
X, environment = [[0.0], [1.0]], dict(os.environ)
model = KernelRegressor(1.0, workers=1).fit(X, [2.0, 2.0])
[first] = workers()
assert model.predict(X).tolist() == [2, 2] and workers() == [first]
other = KernelRegressor(1.0, workers=1).fit(X, [0.0, 1.0])
assert workers() == [first] and __spec__ is None and os.environ == environment
del model, other
assert not workers()
model = KernelRegressor(1.0, workers=1).fit(X, [0.0, 1.0])
print(*workers())
"""
    )
    run = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert (run.returncode, run.stderr) == (0, "")
    assert not psutil.pid_exists(int(run.stdout))


def test_a_small_table_makes_its_fits_once_for_each_kind_of_call(monkeypatch):
    monkeypatch.setattr(serving, "LEAST_ROWS", len(TRAIN) + 1)
    model, made = KernelRegressor(**PLANE).fit(TRAIN, TRAIN.y), []
    monkeypatch.setattr(serving, "fits_for", lambda *args: made.append(1) or fits_for(*args))
    for settings in [{}, {"interval": 0.9}] * 2:
        found = model.predict_frame(QUERY, **settings)
        assert_promise_kept(found, TRAIN, QUERY, target="y", **PLANE, **settings)
    assert len(made) == 2
    with pytest.raises(InputError, match="'a' holds numbers"):
        model.predict(QUERY.assign(a="text"))
