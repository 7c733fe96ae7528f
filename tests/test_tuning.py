"""Choosing bandwidths on tables that fit in memory: the criteria, the search and the hard cases."""

import json
import math
import tomllib

import naive
import numpy as np
import pandas as pd
import pytest
import support
from test_references import CASES, FOLDER, load

import dasknw
from dasknw.cli import main
from dasknw.errors import InputError
from dasknw.tuning.search import tune_options
from dasknw.tuning.space import spaces

SELECTED = [
    case
    for case in CASES
    if not isinstance(case, str) or "selection" in (FOLDER / case / "case.json").read_text()
]


def tuned(train, pieces=1, **options):
    options = {"target": "y", "features": ["x"]} | options
    training, [options], _ = support.prepare(train, train, pieces, **options)
    return tune_options(training, options)


def wave(rows, noise=0.3, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.random(rows)
    return pd.DataFrame({"x": x, "y": np.sin(7 * x) + noise * rng.normal(size=rows)})


def error_without(train, seen, **options):
    """The reference's mean squared error, with each row predicted from `seen(row)`."""
    options = {"target": "y", "features": ["x"]} | options
    guesses = [naive.score(train[seen(i)], train.loc[[i]], **options) for i in train.index]
    squares = (pd.concat(guesses).prediction.to_numpy() - train.y) ** 2
    return np.average(squares, weights=train.get(options.get("weight")))


@pytest.mark.parametrize("name", SELECTED)
def test_published_selections(name):
    case = json.loads((FOLDER / name / "case.json").read_text())
    train, _, _, options = load(name)
    options["validation"] = "aicc" if case["selection"] == "aicc" else "loo"
    theirs = case.get("aicc_score") or case["cv_score"]
    assert tuned(train, **options).score == pytest.approx(theirs, rel=1e-8)
    assert tuned(train, **options | {"bandwidth": "auto"}).score <= theirs + 1e-4 * abs(theirs)


@pytest.mark.parametrize("validation", ["loo", "group:g"])
def test_the_score_is_the_weighted_error_on_unseen_rows(validation):
    train = wave(30).assign(g=list("abcde") * 6, w=np.arange(1.0, 31))
    train = pd.concat([train, train[:4]], ignore_index=True)
    apart = train.g if validation != "loo" else train.index
    options = {"bandwidth": 0.1, "weight": "w"}
    expected = error_without(train, lambda i: apart != apart[i], **options)
    assert tuned(train, 3, validation=validation, **options).score == pytest.approx(expected)


def test_a_row_without_a_prediction_is_a_miss():
    train = pd.DataFrame({"x": [0, 1, 10.0], "y": [0, 0, 3.0]})
    choice = tuned(train, kernel="uniform", bandwidth=2)
    assert choice.score == pytest.approx(((3 - 1) ** 2 + 2) / 3)
    assert "33% of the held-out rows" in choice.notices[0]


def test_a_nearly_constant_feature_and_a_constant_one():
    train = pd.DataFrame({"x": [5.0] * 9 + [6], "y": np.arange(10.0)})
    assert 0 < tuned(train).bandwidth["x"] < math.inf
    choice = tuned(train.assign(x=5.0))
    assert choice.bandwidth == {"x": math.inf}
    assert choice.notices == ["The feature 'x' is constant, so it is ignored."]


@pytest.mark.parametrize(("ripple", "narrow"), [(0.6, True), (0.18, False)])
def test_the_best_of_several_minima(ripple, narrow):
    train = wave(600)
    train["y"] += ripple * np.sin(500 * train.x)
    choice = tuned(train)
    scores = np.array([point["score"] for point in choice.curve])
    assert ((scores[1:-1] < scores[:-2]) & (scores[1:-1] < scores[2:])).sum() >= 2
    assert (choice.bandwidth["x"] < 0.004) == narrow
    assert choice.score <= scores.min() + 1e-9


def test_a_best_score_at_the_lower_bound_is_reported():
    rng = np.random.default_rng(0)
    x = np.repeat(np.arange(30.0), 5)
    train = pd.DataFrame({"x": x, "y": 1e3 * rng.normal(size=30)[x.astype(int)]})
    train["y"] += rng.normal(size=150)
    [notice] = tuned(train).notices
    assert "'x' is at the lower bound" in notice


@pytest.mark.parametrize("labels", [30, 101])
def test_where_labels_must_match_a_new_one_is_predicted_or_a_notice_says_not(labels):
    rng = np.random.default_rng(0)
    codes = np.repeat(np.arange(labels), 5)
    train = pd.DataFrame({"x": [f"shop {code}" for code in codes]})
    train["y"] = 1e6 * rng.normal(size=labels)[codes] + rng.normal(size=len(codes))
    model = dasknw.KernelRegressor().fit(train[["x"]], train.y)
    known, new = model.predict({"x": ["shop 0", "new"]})
    assert known == pytest.approx(train.y[:5].mean(), abs=1e-2)
    if labels == 30:
        assert new == pytest.approx(train.y.mean())
        assert not tuned(train).notices
    else:
        assert "a new label gets no prediction" in tuned(train).notices[0]


@pytest.mark.parametrize("seed", range(4))
def test_unrelated_features_are_smoothed_away(seed):
    rng = np.random.default_rng(100 + seed)
    train = wave(500, seed=seed).assign(junk=rng.random(500), label=rng.choice(list("abc"), 500))
    choice = tuned(train, features=["x", "junk", "label"])
    assert (choice.bandwidth["junk"], choice.bandwidth["label"]) == (math.inf, 1)
    assert choice.bandwidth["x"] < 0.06
    assert ["junk" in notice for notice in choice.notices] == [True, False]


@pytest.mark.parametrize("kind", ["continuous", "few values of x", "0/1"])
def test_copies_do_not_narrow_the_window(kind):
    train = wave(400)
    if kind == "few values of x":
        train["x"] = train.x.round(2)
    if kind == "0/1":
        train["y"] = train.y > 0
    once, twice = tuned(train), tuned(pd.concat([train, train]), 3)
    assert (once.validation, twice.validation) == ("loo", "copies")
    assert twice.bandwidth["x"] == pytest.approx(once.bandwidth["x"], rel=0.05)


def test_natural_ties_are_not_copies():
    rng = np.random.default_rng(0)
    x = rng.integers(20, size=100_000)
    train = pd.DataFrame({"x": x, "y": rng.random(len(x)) < 0.5 + 0.3 * np.sin(2 * x)})
    model = dasknw.KernelRegressor().fit(train[["x"]], train.y)
    means = train.groupby("x").y.mean().reset_index()
    assert abs(model.predict(means[["x"]]) - means.y).max() < 0.005


def drifting(days):
    """A slow drift under spells of weather that last for hours, and say nothing of tomorrow."""
    rng, hours = np.random.default_rng(0), np.arange(24 * days)
    weather = np.convolve(rng.normal(size=len(hours)), np.ones(5), "same")
    when = pd.Timestamp("2024-01-01") + pd.to_timedelta(hours, "h")
    return pd.DataFrame({"t": when, "y": hours / 500 + weather})


@pytest.mark.parametrize("past_only", [None, "t"])
def test_a_series_is_judged_a_day_ahead(past_only):
    train = drifting(90)
    forward = tuned(train, features=["t"], past_only=past_only)
    plain = tuned(train, features=["t"], past_only=past_only, validation="loo")
    assert forward.validation == "forward"
    assert pd.Timedelta(plain.bandwidth["t"]) < pd.Timedelta(hours=2)
    assert pd.Timedelta(forward.bandwidth["t"].replace("d", "D")) > pd.Timedelta(days=1)


@pytest.mark.parametrize("gap", [0, 2])
def test_the_forward_score_predicts_each_later_day_from_those_before(gap):
    train, options = drifting(12), {"target": "y", "features": ["t"], "bandwidth": "30h"}
    day, lagged = train.t.dt.day, {"past_only": "t", "gap": f"{gap}d"} if gap else {}
    squares = [
        (naive.score(train[day < d - gap], rows, **options).prediction.to_numpy() - rows.y) ** 2
        for d, rows in train[day > 6].groupby(day)
    ]
    assert tuned(train, **options | lagged).score == pytest.approx(np.mean(squares))


@pytest.mark.parametrize(
    "options",
    [
        {"kernel": "uniform"},
        {"kernel": "tricube", "degree": 2},
        {"kernel": "exponential", "degree": 1, "validation": "aicc"},
        {"metric": "mahalanobis"},
        {"periodic": {"x": 2}},
    ],
    ids=str,
)
def test_the_search_is_as_good_as_a_grid(options):
    train = wave(200)
    choice = tuned(train, **options)
    grid = [tuned(train, bandwidth=h, **options).score for h in np.geomspace(0.005, 1, 25)]
    assert choice.score <= min(grid) + 0.005 * abs(min(grid))
    assert tuned(train, bandwidth=choice.bandwidth, **options).score == pytest.approx(choice.score)


def test_neighbors():
    train, options = wave(200), {"kernel": "uniform"}
    choice = tuned(train, neighbors="auto", **options)
    scores = {k: tuned(train, neighbors=k, bandwidth=1, **options).score for k in range(1, 40)}
    assert choice.neighbors == choice.options.neighbors == min(scores, key=scores.get)


def test_given_bandwidths_stay_and_each_kind_keeps_its_unit():
    rng = np.random.default_rng(0)
    train = wave(400).assign(lat=40 + rng.random(400), lon=rng.random(400), g=["a", "b"] * 200)
    train["y"] += np.sin(9 * train.lat) + 5 * (train.g == "a")
    features = {"features": ["x", "lat", "lon", "g"], "geo": ["lat", "lon"]}
    widths = tuned(train, bandwidth={"x": 0.123456}, **features).bandwidth
    assert widths["x"] == 0.123456
    assert 3 < float(widths["geo"].removesuffix("km")) < 20
    assert widths["g"] < 0.02


def test_groups_and_several_targets_count_alike_in_any_unit():
    train = wave(300).assign(g=[1, 2] * 150, z=wave(300, 1).y.where(lambda y: y < 2))
    train["y"] *= 3 - 2 * train.g
    options = {"target": ["y", "z"], "by": ["g"]}
    choice = tuned(train, **options)
    assert 0.01 < choice.bandwidth["x"] < 0.08
    assert tuned(train.assign(z=train.z * 1e6), **options).bandwidth == choice.bandwidth


def test_layout_order_and_unusable_rows_change_nothing():
    train = wave(300).assign(label=list("abc") * 100, w=1.0)
    train["y"] += 0.3 * (train.label == "a")
    useless = pd.concat([train[:9].assign(x=np.inf), train[:9].assign(w=0.0, y=1e3)])
    shuffled = pd.concat([train, useless]).sample(frac=1, random_state=0)
    options = {"features": ["x", "label"], "weight": "w"}
    one, other = tuned(train, **options), tuned(shuffled, 7, **options)
    assert one.bandwidth == other.bandwidth
    assert one.score == pytest.approx(other.score, rel=1e-7)


def test_an_outlier_does_not_derail_the_search():
    train = wave(300)
    stray = pd.concat([train, pd.DataFrame({"x": [-1e12], "y": [0.0]})])
    assert tuned(stray).bandwidth["x"] == pytest.approx(tuned(train).bandwidth["x"], rel=0.2)


@pytest.mark.parametrize("validation", [None, "aicc"])
@pytest.mark.parametrize("rows", [1, 2, 3, 4])
def test_tiny_tables(rows, validation):
    train = wave(rows)
    model = dasknw.KernelRegressor(validation=validation).fit(train[["x"]], train.y)
    assert model.bandwidth_["x"] > 0
    assert np.isfinite(model.predict(train[["x"]])).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"validation": "forward", "features": ["x", "z"]}, "`past_only`"),
        ({"validation": "aicc", "past_only": "x"}, "Use 'forward'"),
        ({"validation": "group:z"}, "needs two groups"),
    ],
)
def test_a_validation_that_cannot_work_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        tuned(wave(20).assign(z=1.0), **options)


def test_the_rule_of_thumb_is_of_the_right_size():
    training, [options], _ = support.prepare(wave(1000), wave(1), target="y", features=["x"])
    [space] = spaces(training, options, training.model.training.sample)
    assert space.options(space.start).bandwidth["x"] == pytest.approx(0.09, rel=0.1)


def test_the_command_prints_a_line_for_the_job_file(tmp_path, capsys):
    train = wave(300).rename(columns={"x": 'my "x"'}).assign(flat=1.0)
    train.to_parquet(tmp_path / "train.parquet")
    job = tmp_path / "job.toml"
    files = 'train = "train.parquet"\nquery = "not yet"\n'
    job.write_text(files + """target = "y"\nfeatures = ['my "x"', "flat"]\n""")
    assert main(["tune", str(job)]) == 0
    text, notices = capsys.readouterr()
    assert "'flat' is constant" in notices
    assert main(["tune", str(job), "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["bandwidth"]["flat"] == "inf"
    assert tomllib.loads(text) == {"bandwidth": found["bandwidth"] | {"flat": math.inf}}
    assert min(point["score"] for point in found["curve"]) == pytest.approx(found["score"])

    job.write_text(job.read_text() + text)
    assert dasknw.tune(job)["score"] == pytest.approx(found["score"])
    paths = {"query": tmp_path / "train.parquet", "output": tmp_path / "out"}
    assert dasknw.score(job, bandwidth="auto", **paths)["bandwidth"] == found["bandwidth"]
