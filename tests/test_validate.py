"""`dasknw validate`: each row's held-out prediction, residual and z-score, and their metrics."""

import json

import naive
import numpy as np
import pandas as pd
import pytest
import support
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import dasknw
from dasknw import InputError
from dasknw.cli import main
from dasknw.engine import plan as planning
from dasknw.engine import scoring
from dasknw.routes.partition import Partitioning

MEAN = {"target": "y", "features": ["x"], "bandwidth": 0.05}
LOWESS = MEAN | {"bandwidth": 1, "kernel": "tricube", "degree": 1, "neighbors": 25}


def table(rows=90, seed=0):
    random = np.random.default_rng(seed)
    x, g = random.integers(1024, size=rows) / 1024, random.integers(3, size=rows)
    y = np.sin(6 * x) + 0.2 * random.normal(size=rows)
    return pd.DataFrame({"x": x, "g": g, "y": y, "w": random.integers(4, size=rows)})


def validated(folder, train, **options):
    parts = support.write_parts(train, folder / "train", 3)
    record = dasknw.validate(train=parts, output=folder / "output", **options)
    return dasknw.read(folder / "output"), record


def held_out(train, allowed, **options):
    """Predict each row from those that `allowed(row)` flags."""
    each = (
        naive.score(train[allowed(row)], train.loc[[row.Index]], **options)
        for row in train.itertuples()
    )
    return pd.concat(each, ignore_index=True)


def left_out(train, **options):
    return held_out(train, lambda row: train.index != row.Index, **options)


def assert_same(result, expected):
    assert_allclose(result.prediction, expected.prediction, 0, 1e-8)
    assert_allclose(result.kernel_mass, expected.kernel_mass, 1e-6)


@pytest.mark.parametrize("route", ["pruned", "products", "cells"])
def test_a_row_is_left_out_on_every_route_even_where_it_outweighs_the_rest(route, tmp_path):
    train = table()
    train.loc[:2, "x"], train.loc[9, "y"], train.loc[10, "x"] = [1.2, 1.7, 1.7], np.nan, np.nan
    train.loc[3, ["x", "w"]] = 3, 1
    result, record = validated(tmp_path, train, **MEAN, weight="w", route=route)
    assert_same(result, left_out(train, **MEAN, weight="w"))
    assert record["route"] == route
    assert 0 < record["recomputed_queries"] < 9
    assert_array_equal(result[train.columns], train)
    assert_allclose(result.residual, train.y - result.prediction)


@pytest.mark.parametrize(
    ("route", "neighbors"), [("sorted", 1), ("sorted", 25), ("pruned", 1), ("moments", 170)]
)
def test_a_row_is_not_its_own_neighbour(route, neighbors, tmp_path):
    train = table(190 if neighbors > 100 else 60)
    train.loc[::9, "y"] = np.nan
    options = LOWESS | {"neighbors": neighbors}
    result, record = validated(tmp_path, train, **options, route=route)
    some = train[:30]
    expected = (naive.score(train.drop(at), some.loc[[at]], **options) for at in some.index)
    assert_same(result[:30], pd.concat(expected))
    assert record["recomputed_queries"] < 9 or neighbors == 1


def test_a_fill_value_does_not_spoil_its_own_prediction(tmp_path):
    train = table()
    train.loc[5, "y"] = 9.97e36
    result, _ = validated(tmp_path, train, **MEAN)
    assert_allclose(result.prediction[5], naive.score(train.drop(5), train[5:6], **MEAN).prediction)
    assert 30 < result.z_score[5] < np.inf


@pytest.mark.parametrize("route", ["direct", "cells"])
def test_a_group_is_left_out_together_by_a_mask_or_by_subtraction(route, tmp_path):
    train = table()
    train.loc[:3, ["x", "g"]], train.loc[9, "y"] = (1.4, 1), np.nan
    result, record = validated(tmp_path, train, **MEAN, validation="group:g", route=route)
    assert_same(result, held_out(train, lambda row: train.g != row.g, **MEAN))
    assert (record["validation"], record["route"]) == ("group:g", route)
    assert record["recomputed_queries"] < 9


@pytest.mark.parametrize(("route", "days"), [("direct", 0), ("sorted", 2)])
def test_forward_sees_only_earlier_days(route, days, tmp_path):
    train = table(60)
    day = np.arange(60) // 3
    train["t"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(24 * day + 6 * (train.index % 3), "h")
    options = {"target": "y", "features": ["t"], "bandwidth": "2d", "kernel": "exponential"}
    late = {"past_only": "t", "gap": f"{days}d"} if days else {}
    result, record = validated(tmp_path, train, **options, **late, route=route)
    assert_same(
        result,
        held_out(train, lambda row: day < day[row.Index] - days, **options).fillna(
            {"kernel_mass": 0}
        ),
    )
    assert (record["validation"], record["held_out"]) == ("forward", 57 - 3 * days)


def test_metrics_are_those_of_the_written_rows(tmp_path):
    options = MEAN | {"interval": 0.8, "quantiles": [0.25], "weight": "w", "prefix": "nw_"}
    rows, record = validated(tmp_path, table(300), **options, filters=[["g", "<", 2]])
    assert_array_equal(rows.y, table(300).query("g < 2").y)
    error, mean = rows.nw_residual, lambda values: np.average(values, weights=rows.w)
    inside = rows.y.between(rows.nw_outcome_lower, rows.nw_outcome_upper)
    expected = {
        "rmse": mean(error**2) ** 0.5,
        "mae": mean(abs(error)),
        "r2": 1 - mean(error**2) / mean((rows.y - mean(rows.y)) ** 2),
        "held_out": (rows.w > 0).sum(),
    }
    assert {name: record[name] for name in expected} == pytest.approx(expected)
    below = mean(rows.y <= rows["nw_quantile_0.25"])
    assert record["coverage"] == pytest.approx({"outcome": mean(inside), "quantile_0.25": below})


@pytest.mark.parametrize("interval", [None, 0.9])
def test_a_z_score_is_the_normal_deviate_as_rare_as_the_residual(interval, tmp_path):
    train = table(200)
    train.loc[7, "y"] += 3
    rows, _ = validated(tmp_path, train, **MEAN, interval=interval)
    others = left_out(train, **MEAN, interval=0.9)
    t = rows.residual / (others.std_dev * np.sqrt(1 + 1 / others.n_effective))
    rarity = stats.t.sf(abs(t), others.n_effective - 1)
    assert_allclose(rows.z_score, np.sign(t) * stats.norm.isf(rarity), 0.005)


@pytest.mark.parametrize("options", [{}, {"past_only": "x", "validation": "loo"}])
def test_short_series_raise_no_more_false_alarms_than_normal_noise_should(options):
    series, x = np.divmod(np.arange(20_000), 20)
    train = pd.DataFrame({"g": series, "x": x, "y": np.random.default_rng(0).normal(size=20_000)})
    job = MEAN | {"train": train, "by": "g", "bandwidth": 4, "degree": 1}
    z = dasknw.validate(**job, **options).rows.z_score.dropna()
    assert 0.9 < z.std() < 1.03
    assert (abs(z) > 3).mean() < 0.004


@pytest.mark.parametrize("degree", [0, 1])
def test_the_z_scores_of_counts_allow_for_overdispersion(degree):
    random = np.random.default_rng(0)
    train = pd.DataFrame({"x": random.random(1000), "e": random.uniform(500, 1500, 1000)})
    train["y"] = 25 * random.poisson(train.e * (1 + train.x) / 25)
    train.loc[0, "y"] *= 3
    job = MEAN | {"train": train, "family": "poisson", "exposure": "e", "degree": degree}
    z = dasknw.validate(**job).rows.z_score
    assert list(np.flatnonzero(abs(z) > 4)) == [0]
    assert 0.9 < z[1:].std() < 1.1


def test_a_burst_where_there_were_no_events_is_an_outlier():
    train = pd.DataFrame({"x": np.arange(50) / 100, "y": 40 * (np.arange(50) == 7)})
    z = dasknw.validate(train=train, **MEAN, family="poisson").rows.z_score
    assert list(np.flatnonzero(z > 4)) == [7]


def test_windows_too_small_for_z_scores_are_reported(caplog):
    hours = pd.date_range("2024-01-01", periods=300, freq="h")
    train = pd.DataFrame({"x": hours, "y": np.sin(np.arange(300) / 9)})
    assert dasknw.validate(train=train, **MEAN | {"bandwidth": "10min"}).rows.z_score.isna().all()
    assert "100% of the held-out rows of 'y' have no z-score" in caplog.text
    assert 'validation = "loo"' in caplog.text
    caplog.clear()
    dasknw.validate(train=train, **MEAN | {"bandwidth": "3h"}, validation="loo")
    assert "z-score" not in caplog.text


def test_spreads_leave_the_row_out_too(tmp_path):
    train = table()
    result, _ = validated(tmp_path, train, **MEAN, interval=0.9, route="cells")
    expected = left_out(train, **MEAN, interval=0.9)
    for name in ("n_effective", "std_dev", "std_error", "lower", "outcome_upper"):
        assert_allclose(result[name], expected[name], 1e-5, 1e-6, err_msg=name)


def test_counts_have_a_deviance_and_labels_an_accuracy(tmp_path):
    train = table(300).assign(
        e=lambda rows: 5 + 10 * rows.g, label=lambda rows: (rows.y > 0).astype(str)
    )
    train["y"] = np.random.default_rng(1).poisson(train.e * (1 + train.x))
    rows, record = validated(tmp_path, train, **MEAN, family="poisson", exposure="e", interval=0.9)
    expected = rows.prediction * rows.e
    deviances = 2 * (rows.y * np.log(rows.y.clip(1e-300) / expected) - rows.y + expected)
    assert record["deviance"] == pytest.approx(deviances.sum() / rows.e.sum())
    shrinkage = rows.z_score / ((rows.y - expected) / expected**0.5)  # beside Pearson's residual
    assert shrinkage.max() == pytest.approx(1)
    assert shrinkage.median() > 0.9
    assert 0.88 < record["coverage"]["outcome"] < 0.99
    job = MEAN | {"train": tmp_path / "train", "output": tmp_path / "output", "target": "label"}
    record, rows = dasknw.validate(**job), dasknw.read(tmp_path / "output")
    own = rows.probability_True.where(rows.label == "True", rows.probability_False)
    assert record["accuracy"] == pytest.approx((rows.prediction == rows.label).mean())
    assert record["log_loss"] == pytest.approx(-np.log(own.clip(1e-15)).mean())


def test_robust_z_scores_flag_spikes_and_spare_clean_rows(tmp_path):
    train = table(5000).assign(x=np.random.default_rng(2).random(5000))
    spike = np.random.default_rng(3).random(5000) < 0.02
    train["y"] = np.sin(6 * train.x) + 0.2 * (
        np.random.default_rng(4).normal(size=5000) + 30 * spike
    )
    rows, record = validated(tmp_path, train, **MEAN | {"bandwidth": 0.004}, robust=3)
    flagged = abs(rows.z_score) > 4
    assert flagged[spike].all()
    assert flagged[~spike].mean() < 0.002
    assert 0.95 < rows.z_score[~spike].std() < 1.05
    assert record["outliers"] == flagged.sum()


def test_the_command_leaves_the_scores_of_a_job_alone(tmp_path, capsys):
    table().to_parquet(tmp_path / "rows.parquet")
    places = {"train": "rows.parquet", "query": "absent", "output": "scores"}
    job = tmp_path / "job.toml"
    job.write_text("\n".join(f"{k} = {json.dumps(v)}" for k, v in (MEAN | places).items()))
    assert main(["validate", str(job), "--json"]) == 0
    printed = capsys.readouterr()
    rmse = json.loads(printed.out)["rmse"]
    assert "output" not in printed.err
    assert not (tmp_path / "scores").exists()
    assert main(["validate", str(job), "--output", str(tmp_path / "held")]) == 0
    assert f"RMSE       {rmse:.4g}" in capsys.readouterr().out
    assert dasknw.read(tmp_path / "held").attrs["run"]["rmse"] == pytest.approx(rmse)


def test_a_list_of_records_is_a_table():
    train = table()
    found = dasknw.validate(train=train.to_dict("records"), **MEAN)
    assert found["rmse"] == dasknw.validate(train=train, **MEAN)["rmse"]


def test_a_frame_may_hold_names_that_differ_by_case():
    train = table().assign(Status="sold")
    for rows in (
        dasknw.validate(train=train, **MEAN).rows,
        dasknw.score(train=train, query=train, **MEAN),
    ):
        assert (set(rows.Status), set(rows.status)) == ({"sold"}, {"ok"})


def test_errors_in_prices_are_written_out(tmp_path, capsys):
    table().eval("y = 1e5 * y").to_parquet(path := tmp_path / "rows.parquet")
    flags = ["--train", str(path), "--target", "y", "--features", "x", "--bandwidth", "0.05"]
    assert main(["validate", *flags]) == 0
    assert f" {dasknw.validate(train=path, **MEAN)['rmse']:,.0f}\n" in capsys.readouterr().out


def test_faults_are_named(tmp_path):
    with pytest.raises(InputError, match=r"job file's path, not a DataFrame. .* train=table"):
        dasknw.validate(table(), **MEAN)
    with pytest.raises(InputError, match=r"training rows have a column 'Residual'.*`prefix`"):
        validated(tmp_path, table().assign(Residual=0, id=range(90)), **MEAN)
    with pytest.raises(InputError, match="No row of 'y' can be predicted from others"):
        dasknw.validate(train=tmp_path / "train", **MEAN, by=["id"])


def test_diagnose_points_to_outliers_and_a_robust_job_is_judged_without_them(tmp_path):
    train = table(1000)
    train.loc[::50, "y"] += 10
    job = MEAN | {"train": support.write_parts(train, tmp_path / "train", 1), "bandwidth": 0.02}
    plain, robust = dasknw.diagnose(**job), dasknw.diagnose(**job, robust=3)
    assert any("2.0% of the held-out rows" in w and "robust = 3" in w for w in plain["warnings"])
    assert 20 <= robust["rejected_rows"]["y"] < 24
    assert robust["holdout_rmse"]["kernel"] < 0.23 < 1 < plain["holdout_rmse"]["kernel"]


def test_the_report_shows_the_residuals(tmp_path):
    _, record = validated(tmp_path, table(), **MEAN, robust=1, report=tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert f"{record['outliers']} of 90 rows lie beyond 4 deviations" in page
    assert 'alt="Rows by the size of their residuals"' in page


def test_a_cluster_agrees_with_this_machine(cluster, tmp_path, monkeypatch):
    """Residuals and factors then stay on the workers, and a shuffle carries them with the rows."""
    train, options = table(900), MEAN | {"by": ["g"], "robust": 2, "route": "pruned"}
    train.loc[::30, "y"] += 4
    here, _ = validated(tmp_path, train, **options)
    monkeypatch.setattr(planning, "_blocks", lambda *_: 3)
    monkeypatch.setattr(planning, "_partitioning", lambda *_: Partitioning(200, dimension=1))
    monkeypatch.setattr(planning, "_index_memory", lambda _: 0)
    monkeypatch.setattr(scoring, "delivered", None)
    dasknw.validate(
        **options, train=tmp_path / "train", output=tmp_path / "there", scheduler=cluster
    )
    there = dasknw.read(tmp_path / "there")
    assert_same(there, here)
    assert_allclose(there.z_score, here.z_score, 1e-5, 1e-6)
