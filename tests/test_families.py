"""Binomial and Poisson local likelihood, against the naive reference."""

from dataclasses import replace

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from naive import likelihood
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats
from sklearn.metrics import r2_score
from support import COMPACT, GAUSSIAN, Crowd, frame_of, prepare, score, write_parts
from test_shuffle import shuffled

import dasknw
from dasknw.engine import serving
from dasknw.engine.description import describe
from dasknw.engine.plan import make_plan
from dasknw.errors import InputError
from dasknw.model.counts import outcome_range
from dasknw.model.families import FAMILIES

JOB = {"target": "y", "features": ["x"], "bandwidth": 0.06, "family": "poisson", "exposure": "n"}
COMPACT_JOB = {"family": "binomial", "kernel": "tricube", "neighbors": 120, "bandwidth": 1}


def rate(x, family="poisson", level=-1.0):
    eta = level + 1.5 * np.sin(6 * x)
    return np.exp(eta) if family == "poisson" else special.expit(eta)


def counts(rows, family="poisson", seed=0, level=-1.0):
    """A fifth of the rows have no exposure."""
    rng = np.random.default_rng(seed)
    (x, z, w), n = rng.random((3, rows)), rng.integers(0, 5, rows)
    mean = rate(x, family, level)
    y = rng.poisson(n * mean) if family == "poisson" else rng.binomial(n, mean)
    return pd.DataFrame({"x": x, "z": z, "w": w, "g": rng.integers(0, 3, rows), "n": n, "y": y})


QUERY = counts(80, seed=1)[["x", "z", "g"]]


def compare(result, train, query, **options):
    options = JOB | options
    expected = likelihood.score(train, query, **options)
    assert_allclose(result.prediction, expected.prediction, 0, 1e-8 * (train.y / train.n).std())
    assert_array_equal(result.status == "reduced_degree", expected.whole == False)  # noqa: E712
    for name in expected.filter(regex="^(gradient|coefficient)_").columns.intersection(result):
        assert_allclose(result[name], expected[name], 1e-6, 1e-7, err_msg=name)
    return expected


def check(way, train, query=QUERY, **options):
    result = score(way, train, query, **JOB | options)
    compare(result, train, query, **options)
    return result


@pytest.mark.parametrize("way", [*GAUSSIAN, "multipole", "files", "estimator"])
def test_a_constant_is_events_over_exposure_on_every_route(way):
    check(way, counts(600), weight="w")


@pytest.mark.parametrize(("way", "degree"), [*((way, 0) for way in COMPACT), ("sorted", 1)])
def test_rows_without_exposure_count_as_neighbours(way, degree):
    train = counts(600, "binomial")
    result = check(way, train, degree=degree, **COMPACT_JOB)
    without = likelihood.score(train[train.n > 0], QUERY, degree=degree, **JOB | COMPACT_JOB)
    assert abs(result.prediction - without.prediction).max() > 1e-3


def test_a_window_without_exposure_has_no_support():
    train = counts(600, "binomial")
    train.loc[train.x < 0.5, ["n", "y"]] = 0
    result = score("auto", train, pd.DataFrame({"x": [0.1, 0.9]}), degree=1, **JOB | COMPACT_JOB)
    assert list(result.status) == ["no_support", "ok"]


@pytest.mark.parametrize("way", ["direct", "pruned", "cells", "files", "estimator"])
def test_slopes_match_the_reference(way):
    result = check(way, counts(600), degree=1, weight="w", gradient=True)
    assert (result.status == "ok").all()


def test_regressors_groups_and_a_quadratic_match_the_reference():
    train, options = counts(900), {"degree": 2, "by": ["g"], "regressors": ["z"], "bandwidth": 0.2}
    assert "coefficient_z" in check("auto", train, gradient=True, **options)


def test_several_targets_have_their_own_maxima_and_gaps():
    train = counts(600).assign(other=lambda t: t.y[::-1].to_numpy() * (t.n > 0) * 1.0)
    train.loc[::7, "other"] = np.nan
    result = score("auto", train, QUERY, **JOB | {"target": ["y", "other"], "degree": 1})
    for name in ("y", "other"):
        expected = likelihood.score(train, QUERY, **JOB | {"target": name, "degree": 1})
        assert_allclose(result[f"prediction_{name}"], expected.prediction, 1e-8)


@pytest.mark.parametrize("family", FAMILIES)
def test_equivalent_sources_keep_the_promise_beyond_the_rows(family):
    train, query = counts(20_000, family), pd.DataFrame({"x": np.linspace(-0.15, 1.15, 2000)})
    options = {"degree": 1, "family": family} | (COMPACT_JOB if family == "binomial" else {})
    options |= {"neighbors": 4000} if family == "binomial" else {}
    job = prepare(train, query, **JOB | options)
    assert make_plan(*job).routes[0].passes.wholes
    compare(frame_of(*job)[::100], train, query[::100], **options)


def test_the_degree_falls_where_there_is_no_finite_maximum():
    train = pd.DataFrame({"x": np.linspace(0, 1, 600), "n": 1})
    train["y"] = ((train.x > 0.35) & ((train.x < 0.7) | (train.index % 2 == 0))).astype(int)
    query = pd.DataFrame({"x": [0.1, 0.34, 0.5, 0.9]})  # no events, separated, only events, mixed
    result = check("auto", train, query, degree=1, gradient=True, **COMPACT_JOB)
    assert list(result.status) == ["reduced_degree"] * 3 + ["ok"]
    assert (result.prediction[0], result.prediction[2]) == (0, 1)
    assert result.gradient_x.isna().sum() == 3


def test_rates_twelve_orders_apart_are_right_at_both_ends():
    rng, x = np.random.default_rng(0), np.linspace(0, 1, 2000)
    train = pd.DataFrame({"x": x, "n": 10 ** (3 - 12 * x), "y": rng.poisson(1000, len(x))})
    options = JOB | {"degree": 1, "bandwidth": 0.01}
    expected = likelihood.score(train, QUERY, **options)
    assert_allclose(score("auto", train, QUERY, **options).prediction, expected.prediction, 1e-7)


class Cramped(Crowd):
    memory = 1 << 16


def test_rows_that_fit_in_no_memory_are_read_for_each_step():
    run, candidates, queries = prepare(train := counts(3000), QUERY, degree=1, **JOB)
    job = replace(run, executor=Cramped()), candidates, queries
    assert not make_plan(*job).routes[0].visits.index_bytes
    compare(frame_of(*job), train, QUERY, degree=1)


def test_the_plan_counts_the_steps():
    train = counts(20_000)
    plain, stepped = (describe(make_plan(*prepare(train, train, degree=d, **JOB))) for d in (0, 1))
    assert stepped["seconds"] > 3 * plain["seconds"]
    assert stepped["memory_bytes"] > plain["memory_bytes"]


def estimator(train, **options):
    settings = {"bandwidth": 0.06, "family": "poisson", "exposure": "n", "degree": 1} | options
    return dasknw.KernelRegressor(**settings).fit(train[["x", "n"]], train.y)


def test_a_lazy_graph_gives_the_same_results():
    train = counts(600)
    model = estimator(dd.from_pandas(train, 3))
    result = model.predict_frame(dd.from_pandas(QUERY[["x"]], 2)).compute()
    compare(result, train, QUERY, degree=1)


def test_a_cluster_gives_the_same_results(cluster):
    result = score("files", train := counts(600), QUERY, degree=1, scheduler=cluster, **JOB)
    compare(result, train, QUERY, degree=1)


def test_later_calls_keep_the_tree(monkeypatch):
    monkeypatch.setattr(serving, "LEAST_ROWS", 1000)
    monkeypatch.setattr("dasknw.estimator.base.LEAST_ROWS", 1000)
    model = estimator(train := counts(20_000))
    results = [model.predict_frame(QUERY[["x"]][:10]) for _ in range(3)]
    compare(results[-1], train, QUERY[:10], degree=1)
    assert ("passes", 0) in model._server._built[0].values


@pytest.mark.parametrize(
    ("family", "exposure", "y", "n", "message"),
    [
        ("poisson", "n", -1, 1, "target 'y' holds -1. A count cannot be negative"),
        ("poisson", "n", 0, -2, "exposure 'n' holds -2"),
        ("poisson", "n", 3, 0, "target 'y' holds 3 where 'n' holds 0. .* without exposure"),
        ("binomial", "n", 3, 2, "target 'y' holds 3 where 'n' holds 2. .* more events than trials"),
        ("binomial", None, 2, 2, "target 'y' holds 2, .* `exposure`"),
        ("poisson", "n", 0, "one", "exposure"),
        (None, "n", 0, 1, "`exposure` needs family"),
    ],
)
def test_impossible_counts_are_refused(family, exposure, y, n, message):
    train = pd.DataFrame({"x": [0.0, 1.0], "y": [0, y], "n": [n if n == "one" else 1, n]})
    with pytest.raises(InputError, match=message):
        score("auto", train, QUERY, **JOB | {"family": family, "exposure": exposure})


@pytest.mark.parametrize("degree", [0, 1])
def test_bounds_cover_and_the_error_is_the_sandwich(degree):
    train, query = counts(30_000, level=-2), pd.DataFrame({"x": np.linspace(0, 1, 200)})
    options = JOB | {"degree": degree, "bandwidth": 0.004}
    result = score("auto", train, query, interval=0.95, **options)
    expected = likelihood.score(train, query[::20], **options)
    assert_allclose(result.prediction[::20], expected.prediction, 1e-7)
    assert_allclose(result.std_error[::20], expected.std_error, 0.02)
    assert result.lower.le(rate(query.x, level=-2)).mean() > 0.95
    assert result.upper.ge(rate(query.x, level=-2)).mean() > 0.95
    assert ((result.upper - result.lower) / result.std_error).median() < 2 * 1.96 * 2
    assert ((result.lower > 0) & (result.lower < result.prediction)).all()
    assert_allclose((result.std_dev**2 / result.prediction).median(), 1, 0.1)
    outcomes = np.random.default_rng(0).poisson(rate(query.x, level=-2), (50, len(query)))
    assert 0.95 < (outcomes <= result.outcome_upper.to_numpy()).mean() < 0.999


@pytest.mark.parametrize("degree", [0, 1])
def test_without_events_the_upper_bound_follows_the_exposure(degree):
    train = pd.DataFrame({"x": np.linspace(0, 1, 2000), "n": 50, "y": 0})
    result = score("auto", train, QUERY[:5], interval=0.95, degree=degree, **JOB)
    assert (result[["prediction", "lower", "outcome_upper"]] == 0).all(axis=None)
    ratio = result.upper * 50 * result.n_effective / stats.norm.ppf(0.975) ** 2
    assert ratio.between(1, 10).all()


def test_outcome_ranges_are_quantiles_of_counts():
    means = np.array([0.01, 0.7, 4, 60, 5000])
    for family, dispersion, exposure, exact in [
        ("poisson", 1, 1, stats.poisson(means)),
        ("poisson", 4, 1, stats.nbinom(means / 3, 1 / 4)),
        ("binomial", 1, 10_000, stats.binom(10_000, means / 10_000)),
    ]:
        rates = means / exposure
        found = outcome_range(FAMILIES[family], 0.9, (rates, rates), dispersion, exposure)
        expected = exact.ppf([[0.05], [0.95]])
        assert_allclose(found, expected, 3e-4)


def test_tuning_scores_the_deviance(tmp_path):
    train = counts(80)
    facts = dasknw.tune(train=write_parts(train, tmp_path / "train", 2), **JOB)
    held = [likelihood.score(train.drop(at), train[at : at + 1], **JOB) for at in train.index]
    mean = train.n * pd.concat(held).prediction.to_numpy()
    assert facts["measure"] == "Mean deviance"
    assert_allclose(facts["score"], 2 * special.kl_div(train.y, mean).sum() / train.n.sum(), 1e-7)


@pytest.mark.parametrize(("degree", "validation"), [(0, "aicc"), (1, None)])
def test_a_tuned_window_is_near_the_best(degree, validation):
    train, grid = counts(700), pd.DataFrame({"x": np.linspace(0, 1, 100)})

    def error(bandwidth):
        model = estimator(train, bandwidth=bandwidth, degree=degree, validation=validation)
        return special.kl_div(rate(grid.x), model.predict(grid)).mean()

    assert error("auto") < 1.5 * min(map(error, (0.01, 0.02, 0.04, 0.08, 0.16)))


def test_the_estimator_scores_rates():
    train = counts(600)
    model, exposed = estimator(train), train[train.n > 0]
    rates, predicted = exposed.y / exposed.n, model.predict(exposed[["x"]])
    expected = r2_score(rates, predicted, sample_weight=exposed.n)
    assert_allclose(model.score(train[["x", "n"]], train.y), expected)


def test_a_diagnosis_and_its_report_are_of_rates(tmp_path):
    train, report = write_parts(counts(500), tmp_path / "train", 2), tmp_path / "report.html"
    facts = dasknw.diagnose(train=train, report=str(report), **JOB)
    rows = counts(500).query("n > 0")
    spread = np.sqrt(np.cov(rows.y / rows.n, aweights=rows.n))
    assert facts["verdict"].startswith("Local regression suits")
    assert_allclose(facts["holdout_rmse"]["mean"], spread, 0.01)
    assert "<img" in report.read_text()


@pytest.mark.parametrize("apart", [3e-5, 1e-5, 1.1e-6])
def test_a_regressor_that_nearly_repeats_another_costs_only_its_own_slope(apart):
    train, query = (t.assign(twin=t.z + apart * t.w) for t in (counts(1500), counts(80, seed=1)))
    result = score("pruned", train, query, **JOB, regressors=["z", "twin"])
    dropped = result.coefficient_twin.isna()
    assert dropped.any()
    compare(result[dropped].assign(status="ok"), train, query[dropped], regressors=["z"])


def test_partitions_hold_the_far_rows_that_a_rising_rate_reaches():
    rng = np.random.default_rng(0)
    train = pd.DataFrame({"x": rng.random(3000) * 300, "y": rng.poisson(0.06, 3000), "n": 1})
    options = JOB | {"bandwidth": 1, "degree": 2}
    result, outcome = shuffled(train, train, capacity=1500, **options)
    whole = score("direct", train, train, **options)
    assert outcome.recomputed < len(train) / 4
    assert_allclose(result.prediction, whole.prediction, 0, 1e-8 * train.y.std())


def test_robust_is_refused_for_a_probability():
    train = counts(200).eval("y = 1 * (z < 0.1)")
    model = dasknw.KernelRegressor(0.1, robust=1)
    with pytest.raises(InputError, match="rarer outcome"):
        model.fit(train[["x"]], train.y)
    assert not model.fit(train[["x"]], 0 * train.y).predict(train[["x"]]).any()
    assert model.set_params(family="gaussian").fit(train[["x"]], train.y).options_.robust


def test_a_probability_has_quantiles_in_range():
    train = counts(300).eval("y = 1 * (z < x)")
    model = dasknw.KernelRegressor(0.1, degree=1, quantiles=[0.01, 0.99]).fit(train[["x"]], train.y)
    found = model.predict_frame(QUERY[["x"]]).filter(like="quantile").to_numpy()
    assert (found.min(), found.max()) == (0, 1)


def test_a_far_file_shows_that_a_target_is_no_probability(tmp_path):
    near = counts(200).eval("y = 1 * (z < 0.05)")
    (tmp_path / "train").mkdir()
    near.to_parquet(tmp_path / "train" / "near.parquet")
    (far := near.assign(x=near.x + 100, y=7)).to_parquet(tmp_path / "train" / "far.parquet")
    options = {"target": "y", "features": ["x"], "bandwidth": 0.06, "interval": 0.9}
    dasknw.score(train=tmp_path / "train", query=QUERY, output=tmp_path / "out", **options)
    expected = score("direct", pd.concat([near, far]), QUERY, **options)
    assert_allclose(dasknw.read(tmp_path / "out").upper, expected.upper, 0, 1e-5)
