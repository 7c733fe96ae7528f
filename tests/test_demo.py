import shutil
from pathlib import Path

import naive
import numpy as np
import pandas as pd
import pytest

import dasknw
from dasknw.batch.jobs import load_job
from dasknw.cli import main
from dasknw.demo import lay_out
from dasknw.errors import InputError


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """A folder as `make demo` leaves the repository."""
    root = tmp_path_factory.mktemp("checkout")
    shutil.copytree(Path(__file__).parents[1] / "jobs", root / "jobs")
    assert main(["demo", str(root / "demo")]) == 0
    return root


@pytest.fixture(scope="module")
def flights(checkout):
    return pd.read_parquet(checkout / "demo/data/flights")


def assert_matches_the_formula(job_file, train):
    job = load_job(job_file)
    options = {name: getattr(job, name) for name in ("features", "bandwidth", "by", "degree")}
    result = dasknw.read(job.output.format(date=job.date)).sample(8, random_state=0)
    expected = naive.score(train, result, target="delay", **options)["prediction"]
    np.testing.assert_allclose(result["prediction"], expected, 0, job.tol * train["delay"].std())


def test_the_demo_matches_the_formula(checkout, flights):
    record = dasknw.read(checkout / "demo/results/surface").attrs["run"]
    assert (len(flights), record["train_rows"]) == (336_776, 328_521)
    assert_matches_the_formula(checkout / "demo/flights.toml", flights)


def test_the_forecast_is_made_from_earlier_days_with_a_range(checkout, flights):
    result = dasknw.read(checkout / "demo/results/forecast")
    past = flights[flights["day"].astype(str).between("2013-04-17", "2013-05-14")].dropna()
    for _, flight in result.sample(8, random_state=0).iterrows():
        early = past["departure"] < flight["departure"] - pd.Timedelta(days=1)
        seen = past[early & (past["origin"] == flight["origin"])]
        chord = 24 / np.pi * np.sin(np.pi * (seen["hour"] - flight["hour"]) / 24)
        weights = np.exp(-(chord**2) / 2)
        mean = np.average(seen["delay"], weights=weights)
        assert flight["prediction"] == pytest.approx(mean, abs=1e-6)
        for level in (0.1, 0.9):
            gaps = seen["delay"] - flight[f"quantile_{level}"]
            below, up_to = (np.average(side, weights=weights) for side in (gaps < 0, gaps <= 0))
            assert below - 0.002 <= level <= up_to + 0.002


def test_two_workers_give_the_same_result(checkout, flights, cluster):
    dasknw.score(checkout / "demo/flights.toml", scheduler=cluster, output=checkout / "again")
    alone, shared = (dasknw.read(checkout / name) for name in ("demo/results/surface", "again"))
    tolerance = 2e-8 * flights["delay"].std()
    np.testing.assert_allclose(shared["prediction"], alone["prediction"], 0, tolerance)


@pytest.mark.parametrize("name", ["first", "nightly", "cluster"])
def test_the_example_jobs_run_as_they_are(checkout, flights, name):
    dasknw.score(checkout / f"jobs/{name}.toml")
    if name == "nightly":
        flights = flights[flights["day_of_year"].between(365 - 90, 364)]
    assert_matches_the_formula(checkout / f"jobs/{name}.toml", flights)


def test_the_demo_overwrites_nobodys_work(checkout, tmp_path):
    (tmp_path / "data").mkdir()
    with pytest.raises(InputError, match="Name a new folder"):
        lay_out(tmp_path)
    (tmp_path / "data/CREDIT.txt").touch()
    assert lay_out(tmp_path) == lay_out(tmp_path)
    lay_out(tmp_path)[1].write_text("# mine")
    with pytest.raises(InputError, match="has been edited"):
        lay_out(tmp_path)
