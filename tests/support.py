"""Ways to score DataFrames with dasknw, and to hold a result to the accuracy promise."""

import itertools
import tempfile
from dataclasses import dataclass
from pathlib import Path

import naive
import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.testing import assert_allclose, assert_array_equal

import dasknw
from dasknw.engine.refits import robustly
from dasknw.engine.scoring import predict
from dasknw.engine.survey import survey
from dasknw.executors.base import Executor
from dasknw.model.results import Presentation
from dasknw.options import Regression
from dasknw.sources.memory import MemorySource

PAIRWISE = ("direct", "pruned")
GAUSSIAN = (*PAIRWISE, "products", "cells")  # the routes that serve the plain Gaussian case
LINEAR = (*PAIRWISE, "cells")  # those that serve it at degree 1, or with categories
COMPACT = (*PAIRWISE, "moments")
TAILED = (*PAIRWISE, "multipole")
SORTED = (*PAIRWISE, "sorted")  # on one axis
INTERFACES = ("files", "estimator")

ROUNDING = 1e-11  # what float64 may add to a local mean, in deviations of the target
STABLE = 1e4  # a fit with a smaller condition number has no excuse for a lower degree


class Crowd(Executor):
    """Claims several threads, so that work is split and merged, yet runs it in order."""

    threads = 4


@dataclass
class Cut:
    """A source that yields at least `pieces` chunks, as a folder of files would."""

    source: MemorySource
    pieces: int

    def __getattr__(self, name):
        return getattr(self.source, name)

    def chunks(self, rows):
        return self.source.chunks(max(1, min(rows, -(-self.source.rows // self.pieces))))


def source_of(frame, columns, pieces):
    return Cut(MemorySource({name: pa.array(frame[name]) for name in columns}), pieces)


def prepare(train, query, pieces=3, **options):
    """Return the arguments of `make_plan` and `predict`."""
    options = Regression(**options | {"target": targets_of(options["target"])})
    run = survey(source_of(train, options.train_columns, pieces), options, Crowd())
    run = robustly(run, options)
    return run, [options], source_of(query, options.query_columns, min(pieces, 2))


def score(way, train, query, pieces=3, **options):
    """Return the result columns from a forced route, "auto", "files" or "estimator"."""
    if way == "files":
        return score_files(train, query, pieces, **options)
    if way == "estimator":
        return score_estimator(train, query, **options)
    return frame_of(*prepare(train, query, pieces, route=way, **options))


def frame_of(run, candidates, queries):
    [result] = predict(run, candidates, queries)
    return pa.table(
        Presentation.of_all(*candidates, run.model.variables).to_arrow(result)
    ).to_pandas()


def write_parts(frame, folder, pieces):
    folder.mkdir()
    for index, rows in enumerate(np.array_split(np.arange(len(frame)), min(pieces, len(frame)))):
        frame.iloc[rows].to_parquet(folder / f"part-{index}.parquet", index=False)
    return str(folder)


def score_files(train, query, pieces, **options):
    with tempfile.TemporaryDirectory() as folder:
        output = str(Path(folder, "output"))
        dasknw.score(
            train=write_parts(train, Path(folder, "train"), pieces),
            query=write_parts(query, Path(folder, "query"), min(pieces, 2)),
            output=output,
            **options,
        )
        return pd.read_parquet(output).drop(columns=query.columns)


def score_estimator(train, query, *, target, weight=None, **options):
    keys = [*options["features"], *options.get("by", ()), options.get("past_only")]
    keys += [*options.get("half_life", ()), *options.get("regressors", ())]
    keys += [options.get("exposure"), options.get("clustered_by")]
    model = dasknw.KernelRegressor(**options)
    model.fit(
        train[[name for name in train if name in keys]],
        train[target],
        sample_weight=train[weight] if weight else None,
    )
    return model.predict_frame(query[[name for name in query if name in keys]])


def targets_of(target):
    return [target] if isinstance(target, str) else list(target)


def assert_matches_reference(way, train, query, **options):
    result = score(way, train, query, **options)
    assert_promise_kept(result, train, query, **options)
    return result


def assert_promise_kept(result, train, query, *, target, **options):
    """Compare every result column with the reference, at the degree that was used."""
    targets = targets_of(target)
    result, query = result.reset_index(drop=True), query.reset_index(drop=True)
    for name in targets:
        suffix = f"_{name}" if len(targets) > 1 else ""
        expected = naive.score(train, query, target=name, fall_back=False, **options)
        columns = list(expected.columns.drop(["condition", "surplus"]))
        assert result.shape == (len(query), len(columns) * len(targets))
        actual = result[[column + suffix for column in columns]].set_axis(columns, axis=1)
        _compare(actual, expected, train, query, options | {"target": name})


def _compare(actual, expected, train, query, options):
    tol, degree = options.get("tol", 1e-8), options.get("degree", 0)
    spread = np.nan_to_num(naive.spread(train, query, **options))
    allowed = spread * (max(tol, 1e-8 if degree else 0) + ROUNDING)
    allowed += 16 * naive.EPS * np.nan_to_num(abs(actual.prediction))

    status = actual.status.astype(str)
    reduced = (status == "reduced_degree") & (degree > 0)
    reducible = reduced | (status == "unseen_category")  # which hides a reduction
    value = expected.prediction.mask(reduced)
    # Near a threshold, rounding decides whether a term is dropped.
    shares = [share * factor for share in naive.SINGULAR for factor in (1, 1 / 1.01, 1.01)]
    for lower, share in itertools.product(range(degree, -1, -1), shares):
        if not (reducible & ~(abs(value - actual.prediction) <= allowed)).any():
            break
        reduction = {"degree": lower, "singular": share, "fall_back": False}
        other = naive.score(train, query, **options | reduction).prediction
        closer = ~(abs(value - actual.prediction) <= abs(other - actual.prediction))
        value = value.mask(reducible & closer & other.notna(), other)
    _assert_within(actual.prediction, value, allowed, "prediction")
    stable = expected.condition < STABLE
    _assert_within(actual.prediction, expected.prediction, allowed, "needless reduction", stable)

    given, relative = value.notna(), 100 * tol + 1e-9
    free = (reduced | (abs(expected.surplus) <= relative)) & (expected.status != "unseen_category")
    assert_array_equal(status[~free], expected.status[~free])
    assert status[free].isin(["ok", "few_rows", "extrapolated", "reduced_degree"]).all()
    assert_allclose(actual.kernel_mass[given], expected.kernel_mass[given], relative, 1e-300)

    # The promise is silent on slopes and spreads, so these bounds are looser.
    loose, firm = max(100 * tol, 1e-5), stable & ~reducible
    for column in expected.filter(regex="^gradient_(?!error_)"):
        typical = np.nan_to_num(abs(expected[column][firm]).mean())
        bound = loose * (typical + abs(expected[column])) + 1e-12 * spread
        _assert_within(actual[column], expected[column], bound, column, firm | ~given)
    if options.get("interval"):
        fitted = expected.prediction.notna()
        assert_allclose(actual.n_effective[fitted], expected.n_effective[fitted], relative)
        firm &= expected.n_effective > 2 + 4 * degree
        for column in naive.bands.COLUMNS[1:]:
            bound = loose * (spread + expected.upper - expected.lower)
            _assert_within(actual[column], expected[column], bound, column, firm | ~given)
        for column in expected.filter(like="_error_"):
            bound = loose * (np.nan_to_num(expected[column][firm].mean()) + expected[column])
            _assert_within(actual[column], expected[column], bound, column, firm | ~given)


def _assert_within(actual, expected, allowed, what, where=True):
    close = (abs(actual - expected) <= allowed) | (actual.isna() & expected.isna())
    table = pd.DataFrame({"actual": actual, "expected": expected, "allowed": allowed})
    table["error"] = actual - expected
    assert (close | ~np.asarray(where)).all(), f"{what}:\n{table[~close & where]}"
