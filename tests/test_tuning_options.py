"""Tuning the degree and the half-life, and tuning under a gap or a share of neighbours."""

import json
import math
import pickle
import tomllib

import naive
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from test_tuning import drifting, error_without, tuned, wave
from test_tuning_defaults import files, sloped  # noqa: F401

import dasknw
from dasknw.cli import main
from dasknw.tuning.holdout import Holdout


def shaped(rows, truth):
    return wave(rows).assign(y=lambda rows: rows.y - np.sin(7 * rows.x) + truth(rows.x))


@pytest.fixture
def pairs(monkeypatch):
    """Count the pairs of a training row and a held-out row that all candidates ask for."""
    counts, predict = [], Holdout.predict

    def counted(self, candidates, **settings):
        counts.append(len(candidates) * self.train_rows * len(self.counts))
        return predict(self, candidates, **settings)

    monkeypatch.setattr(Holdout, "predict", counted)
    return counts


@pytest.mark.parametrize("rows", [300, 3000])
@pytest.mark.parametrize(
    ("truth", "degree"),
    [(lambda x: 0 * x, 0), (lambda x: 40 * x, 1), (lambda x: 300 * (x - 0.4) ** 2, 2)],
    ids=["flat", "line", "parabola"],
)
def test_the_least_degree_that_fits_is_chosen(rows, truth, degree):
    choice = tuned(shaped(rows, truth), degree="auto")
    assert choice.options.degree == degree
    assert choice.score == pytest.approx(0.09, rel=0.15)


def test_a_degree_is_chosen_for_given_bandwidths_on_all_files(files, tmp_path):  # noqa: F811
    train = shaped(300, lambda x: 40 * x).sort_values("x")
    job = files(train, train[:1]) | {"bandwidth": 0.03, "kernel": "uniform", "degree": "auto"}
    train.to_parquet(job["train"], row_group_size=30)
    record = dasknw.score(**job)
    assert (record["degree"], record["bandwidth"]) == (1, {"x": 0.03})
    alone = tuned(train, bandwidth=0.03, kernel="uniform", degree=1)
    assert record["tuning"]["score"] == pytest.approx(alone.score)


def test_degrees_that_cannot_run_are_left_out():
    train = shaped(100, lambda x: 300 * x**2)
    assert tuned(train, degree="auto", route="products").options.degree == 0
    labels = train.assign(x=(5 * train.x).astype(int).astype(str))
    assert tuned(labels, degree="auto").options.degree == 0
    flat = {f"flat{i}": 0 for i in range(15)}
    assert tuned(train.assign(**flat), features=["x", *flat], degree="auto").options.degree == 1


def test_a_chosen_degree_is_printed_recorded_and_pickled(files, capsys):  # noqa: F811
    train = shaped(300, lambda x: 40 * x)
    job = files(train, train)
    record = dasknw.score(**job, degree="auto")
    chosen = dasknw.read(job["output"]).prediction
    assert (record["options"]["degree"], record["degree"]) == ("auto", 1)
    flags = [f"--train={job['train']}", "--target=y", "--features=x", "--degree=auto"]
    assert main(["tune", *flags]) == 0
    printed = tomllib.loads(capsys.readouterr().out)
    assert dasknw.score(**job | printed)["tuning"] is None
    assert_allclose(dasknw.read(job["output"]).prediction, chosen, rtol=1e-12)
    model = dasknw.KernelRegressor(degree="auto").fit(train[["x"]], train.y)
    model = pickle.loads(pickle.dumps(model))
    assert (model.degree, model.degree_) == ("auto", 1)
    assert_allclose(model.predict(train[["x"]]), chosen, atol=1e-6)


def test_few_candidates_meet_all_rows_whatever_the_degree(pairs):
    train, options = sloped(20_000), {"features": ["x", "line"]}
    tuned(train, degree=1, **options)
    one, pairs[:] = sum(pairs), []
    assert one < 30 * 20_000 * 5_000
    tuned(train, degree="auto", **options)
    assert sum(pairs) < 2 * one


@pytest.mark.parametrize(
    ("slope", "options", "advice"),
    [
        (30, {}, "Add degree = 1 to the job."),
        (30, {"bandwidth": 0.05}, 'Add degree = 1 to the job, with bandwidth = "auto".'),
        (30, {"degree": 1}, None),
        (0, {}, None),
        (0, {"bandwidth": {"x": 1, "line": 0.001}}, None),  # poor bandwidths are to blame
    ],
)
def test_a_diagnosis_says_when_degree_1_is_clearly_better(files, slope, options, advice):  # noqa: F811
    train = sloped(400)[["x", "line", "y"]]
    train["y"] += (slope - 2) * train.line
    found = dasknw.diagnose(**files(train, train) | options)
    said = [w.rpartition(". ")[2] for w in found["warnings"] if w.startswith("Degree 1")]
    assert said == [advice] * bool(advice)


def wandering(rows, drift):
    """A curve whose level walks at random, over a hundred days."""
    rng, train = np.random.default_rng(3), wave(rows)
    train["t"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(np.linspace(0, 100, rows), "D")
    return train.assign(y=train.y + drift * rng.normal(size=rows).cumsum() / rows**0.5)


@pytest.mark.parametrize(("rows", "features"), [(400, []), (400, ["x"]), (3000, ["x"])])
def test_a_tuned_half_life_is_as_good_as_a_grid(rows, features):
    train = wandering(rows, 3)
    choice = tuned(train, features=features, half_life={"t": "auto"})
    given = {"features": features, "bandwidth": choice.bandwidth}
    grid = [tuned(train, half_life={"t": f"{2**k}h"}, **given).score for k in range(12)]
    assert choice.validation == "forward"
    assert choice.score <= min(grid) * 1.001 < grid[-1] / 1.2


@pytest.mark.parametrize("constant", [False, True])
def test_a_half_life_that_gains_nothing_is_infinite(constant):
    train = wandering(400, 0)
    choice = tuned(train.assign(t=1.0) if constant else train, half_life={"t": "auto"})
    assert choice.options.half_life == {"t": math.inf}
    assert ("`half_life` is inf" in str(choice.notices)) != constant


def test_a_chosen_half_life_is_printed_recorded_and_reported(files, capsys, tmp_path):  # noqa: F811
    train = wandering(400, 3)
    job = files(train, train) | {"features": ["x"], "half_life": {"t": "auto"}}
    record = dasknw.score(**job, report=tmp_path / "r.html")
    life = record["half_life"]
    assert life["t"] in (tmp_path / "r.html").read_text()
    assert "half_life" in {point["feature"] for point in record["tuning"]["curve"]}
    assert 'validation = "loo"' in str(record["tuning"]["notices"])
    flags = [f"--train={job['train']}", "--target=y", "--features=x", "--half-life=t=auto"]
    assert main(["tune", *flags]) == 0
    printed = tomllib.loads(capsys.readouterr().out)
    assert printed == {"bandwidth": record["bandwidth"], "half_life": life}
    assert main(["diagnose", *flags, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["half_life"] == life
    model = dasknw.KernelRegressor(half_life={"t": "auto"}).fit(train[["x", "t"]], train.y)
    assert model.half_life_ == life


def test_a_decaying_mean_is_diagnosed(files):  # noqa: F811
    train = wandering(400, 10)
    found = dasknw.diagnose(**files(train, train) | {"features": [], "half_life": {"t": "auto"}})
    assert found["holdout_rmse"]["kernel"] < found["holdout_rmse"]["mean"] / 1.5


def test_a_held_out_row_respects_the_gap(files):  # noqa: F811
    train, options = drifting(12), {"target": "y", "features": ["t"], "bandwidth": "30h"}
    day = train.t.dt.day
    squares = [
        (naive.score(train[day < d - 2], rows, **options).prediction.to_numpy() - rows.y) ** 2
        for d, rows in train[day > 6].groupby(day)
    ]
    options |= {"past_only": "t", "gap": "2d"}
    assert tuned(train, **options).score == pytest.approx(np.mean(squares))
    found = dasknw.diagnose(**files(train, train) | options)
    assert found["holdout_rmse"]["kernel"] ** 2 == pytest.approx(np.mean(squares), rel=1e-3)


def test_a_share_of_neighbours_is_scored_tuned_and_diagnosed(files):  # noqa: F811
    train, options = sloped(60), {"features": ["x", "line"], "kernel": "tricube"}
    choice = tuned(train, neighbors=0.2, **options)
    given = options | {"bandwidth": choice.bandwidth, "neighbors": 12}
    expected = error_without(train, lambda i: train.index != i, **given)
    assert (choice.neighbors, choice.score) == (0.2, pytest.approx(expected))
    found = dasknw.diagnose(**files(train, train) | given | {"neighbors": 0.2})
    assert found["holdout_rmse"]["kernel"] ** 2 == pytest.approx(expected, rel=1e-3)


def test_quantiles_narrow_the_tuned_window_until_a_sharp_tail_holds():
    def sample(seed):
        rng = np.random.default_rng(seed)
        x = rng.random((3000, 2))
        return x, np.sin(4 * x).sum(axis=1) + rng.gamma(2, 0.1 + 0.4 * x[:, 0])

    (x, y), (new, outcomes), levels = sample(0), sample(1), [0.1, 0.9]
    for_mean, tuned = (dasknw.KernelRegressor(quantiles=q).fit(x, y) for q in ((), levels))
    before, after = (
        np.mean(outcomes < model.predict_frame(new, quantiles=levels)["quantile_0.1"])
        for model in (for_mean, tuned)
    )
    assert before < 0.07
    assert 0.08 < after < 0.12
    assert all(tuned.bandwidth_[name] < width for name, width in for_mean.bandwidth_.items())
