"""The names and types of the result columns, in jobs and in the estimator."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal
from support import INTERFACES, score

import dasknw
from dasknw import InputError, KernelRegressor
from dasknw.cli import main

TRAIN = pd.DataFrame({"x": [0.0, 0.5, 1.0, 1.5], "y": [0.0, 7.0, 10.0, 4.0]})
QUERY = pd.DataFrame({"x": [0.0, np.nan]})
OPTIONS = {"target": "y", "features": ["x"], "bandwidth": 1}


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    TRAIN.to_parquet("train.parquet")
    QUERY.assign(Status="shipped", my_prediction=1).to_parquet("query.parquet")
    lines = 'train = "train.parquet"', 'query = "query.parquet"', 'output = "out"', "bandwidth = 1"
    (tmp_path / "job.toml").write_text("\n".join([*lines, 'target = "y"', 'features = "x"\n']))
    return tmp_path / "job.toml"


@pytest.mark.parametrize("way", INTERFACES)
@pytest.mark.parametrize("target", ["y", ["y", "z"]])
def test_prefix_changes_the_names_alone(way, target):
    train = TRAIN.assign(z=-TRAIN.y)
    options = OPTIONS | {"target": target, "interval": 0.9, "gradient": True}
    plain = score(way, train, QUERY, **options)
    assert_frame_equal(score(way, train, QUERY, **options, prefix="nw_"), plain.add_prefix("nw_"))


def test_a_name_that_the_queries_use_points_to_prefix(job):
    with pytest.raises(InputError, match=r"'Status'.*Set a `prefix`"):
        dasknw.score(job)
    with pytest.raises(InputError, match=r"'my_prediction'.*Set another `prefix`"):
        dasknw.plan(job, prefix="my_")


def test_prefix_in_a_job_file_and_as_a_flag(job):
    job.write_text(job.read_text() + 'prefix = "nw_"')
    record = dasknw.score(job, report="report.html")
    assert (record["status"]["ok"], record["status"]["missing_feature"]) == (1, 1)
    assert dasknw.read("out").loc[0, ["Status", "nw_status"]].tolist() == ["shipped", "ok"]
    assert main(["score", str(job), "--prefix", "2"]) == 0
    assert list(dasknw.read("out"))[3:] == ["2prediction", "2status", "2kernel_mass"]


def test_backfill_scores_again_under_another_prefix(job):
    dates = {"since": "2024-01-01", "until": "2024-01-01", "output": "out/{date}"}
    for prefix in ("a_", "b_"):
        dasknw.backfill(job, **dates, prefix=prefix)
        assert f"{prefix}prediction" in dasknw.read("out/2024-01-01")


@pytest.mark.parametrize("way", INTERFACES)
def test_result_names_that_clash_are_refused(way):
    train = pd.DataFrame(np.eye(4), columns=["price", "price_net", "sales", "net_sales"])
    options = {"features": ["price", "price_net"], "target": ["sales", "net_sales"], "bandwidth": 1}
    assert score(way, train, train, **options).shape == (4, 6)
    with pytest.raises(InputError, match=r"'gradient_price_net_sales'.*'sales'.*'net_sales'"):
        score(way, train, train, **options, gradient=True)


def test_result_names_in_a_file_must_differ_by_more_than_case():
    train = pd.DataFrame(np.eye(4), columns=["price", "price_Net", "sales", "net_sales"])
    options = {"features": ["price", "price_Net"], "target": ["sales", "net_sales"], "bandwidth": 1}
    with pytest.raises(InputError, match=r"'gradient_price_Net_sales'.*'gradient_price_net_sales'"):
        score("files", train, train, **options, gradient=True)


@pytest.mark.parametrize("way", INTERFACES)
@pytest.mark.parametrize("unit", ["s", "ms", "us", "ns"])
def test_a_duration_target_gives_durations(way, unit):
    options = OPTIONS | {"interval": 0.9, "gradient": True}
    seconds = score(way, TRAIN, QUERY, **options)
    result = score(way, TRAIN.assign(y=TRAIN.y.astype("m8[s]").dt.as_unit(unit)), QUERY, **options)
    durations = result.select_dtypes("timedelta")
    bounds = ["lower", "upper", "outcome_lower", "outcome_upper"]
    assert list(durations) == ["prediction", "std_dev", "std_error", *bounds]
    assert_frame_equal(result.assign(**durations / pd.Timedelta("1s")), seconds, atol=1e-6)


def test_predict_and_score_with_a_duration_target():
    x, waits = TRAIN[["x"]], pd.to_timedelta(TRAIN.y, unit="h")
    model, hours = KernelRegressor(1).fit(x, waits), KernelRegressor(1).fit(x, TRAIN.y)
    wanted = pytest.approx(hours.predict(QUERY), nan_ok=True)
    assert model.predict(QUERY) / np.timedelta64(1, "h") == wanted
    lazy = model.predict(dd.from_pandas(QUERY, 2))
    assert lazy.dtype.kind == "m" and lazy.compute().to_numpy() / np.timedelta64(1, "h") == wanted
    assert model.score(x, waits) == pytest.approx(hours.score(x, TRAIN.y))


def test_durations_beside_numbers_keep_their_own_types():
    targets = pd.DataFrame({"wait": pd.to_timedelta(TRAIN.y, unit="h"), "y": TRAIN.y})
    model = KernelRegressor(1).fit(TRAIN[["x"]], targets)
    frame = model.predict_frame(QUERY)
    assert frame.prediction_wait[0] / pd.Timedelta("1h") == pytest.approx(frame.prediction_y[0])
    with pytest.raises(InputError, match="predict_frame"):
        model.predict(QUERY)
    assert model.score(TRAIN[["x"]], targets) == pytest.approx(
        KernelRegressor(1).fit(TRAIN[["x"]], TRAIN.y).score(TRAIN[["x"]], TRAIN.y)
    )
