import datetime as dt
import math
import pickle
import re
from pathlib import Path

import numpy as np
import pytest

from dasknw.batch.jobs import load_job
from dasknw.errors import InputError
from dasknw.options import Job, Regression

AB = {"features": ["a", "b"]}


@pytest.mark.parametrize(
    ("option", "given", "normal"),
    [
        ("target", "price, net", ("price, net",)),
        ("by", np.array(["g", "h"]), ("g", "h")),
        ("by", None, ()),
        ("bandwidth", np.float32(0.5), 0.5),
        ("bandwidth", np.array(2), 2.0),
        ("bandwidth", "1e-1", 0.1),
        ("bandwidth", "inf", math.inf),
        ("bandwidth", " Auto", "auto"),
        ("bandwidth", {"A": "36h", "b": 0}, {"a": "36h", "b": 0.0}),
        ("bandwidth", np.array([1, 2]), {"a": 1.0, "b": 2.0}),
        ("bandwidth", dt.timedelta(minutes=1), "60s"),
        ("bandwidth", np.timedelta64(1, "m"), "60s"),
        ("kernel", "Gaussian", "gaussian"),
        ("kernel", math.exp, math.exp),
        ("degree", np.int64(2), 2),
        ("neighbors", "5", 5),
        ("neighbors", "AUTO", "auto"),
        ("categorical", "B", ("b",)),
        ("ordinal", ["a"], {"a": ()}),
        ("ordinal", {"a": ["S", "M"]}, {"a": ("S", "M")}),
        ("periodic", {"a": 24, "b": "1d"}, {"a": 24.0, "b": "1d"}),
        ("gradient", np.True_, True),
        ("tol", 0, 0.0),
        ("validation", "Group:Patient", "group:Patient"),
        ("train", Path("history"), ("history",)),
        ("date", "2013-12-31", dt.date(2013, 12, 31)),
        ("date", dt.datetime(2013, 12, 31, 5), dt.date(2013, 12, 31)),
        ("memory_limit", 2**30, "1073741824"),
    ],
)
def test_values_take_one_form(option, given, normal):
    value = getattr(Job(**AB, **{option: given}), option)
    assert value == normal
    assert type(value) is type(normal)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bandwidth": 0}, "bandwidth = 0 is not valid. Give a positive number"),
        ({"bandwidth": -1}, "bandwidth = -1 is not valid"),
        ({"bandwidth": math.nan}, "bandwidth = nan is not valid"),
        ({"bandwidth": True}, "bandwidth = True is not valid"),
        ({"bandwidth": {"a": -1}}, "Give 'a' a positive number"),
        ({"bandwidth": {"aa": 1}}, "'aa' is not among the features. Did you mean 'a'?"),
        ({"bandwidth": [1]}, "one width for each of 2 features"),
        ({"bandwith": 1}, "Unknown option 'bandwith'. Did you mean 'bandwidth'?"),
        ({"kernel": "gausian"}, "kernel = 'gausian' is not valid. Did you mean 'gaussian'?"),
        ({"metric": "l1"}, "Choose from: euclidean, manhattan"),
        ({"metric": "minkowski"}, "needs its power"),
        ({"metric": "minkowski", "p": 0.5}, "at least 1"),
        ({"p": 3}, "p = 3 needs metric = 'minkowski'"),
        ({"degree": 3}, "a whole number from 0 to 2"),
        ({"neighbors": 2.5}, "a whole number from 1 up, a fraction between 0 and 1"),
        ({"neighbors": 0}, "a whole number from 1 up, a fraction between 0 and 1"),
        ({"gap": "1d"}, "`gap` needs `past_only`"),
        ({"gap": -1, "past_only": "t"}, "not negative"),
        ({"half_life": "30d"}, "Give a table, such as {time = "),
        ({"half_life": {"s": 1, "t": 1}}, "Name one column"),
        ({"half_life": {"t": 0}}, "a positive number"),
        ({"half_life": {"t": 1}, "by": "t"}, "'t' is in both `half_life` and `by`"),
        ({"interval": 95}, "a level between 0 and 1"),
        ({"tol": 0.2}, "from 0 to 0.1"),
        ({"validation": "group"}, "Name the column"),
        ({"features": ["a", "a"]}, "'a' is repeated"),
        ({"features": [f"x{n}" for n in range(1001)]}, "The limit is 1,000"),
        ({"target": [f"y{n}" for n in range(257)]}, "The limit is 256"),
        ({"features": ["a", "b", "c"], "geo": ["a", "b", "c"]}, "Name two features"),
        ({"periodic": ["a"]}, "Give a table, such as {hour = 24}"),
        ({"periodic": {"a": 0}}, "positive number"),
        ({"categorical": "a", "ordinal": "a"}, "'a' is in both categorical and ordinal"),
        ({"output": " "}, "Give a path or a URL"),
        ({"date": "01/02/2013"}, "Give a date such as 2013-12-31"),
        ({"max_age": 36}, "a time with its unit"),
        ({"schedule": "nightly"}, "Give a cron line"),
        ({"timezone": "America/NewYork"}, "Did you mean 'America/New_York'?"),
        ({"memory_limit": 4}, "such as '4GiB'"),
        ({"memory_limit": "64MiB"}, "at least 500MB"),
        ({"scheduler": "tcp://127.0.0.1:1", "workers": 2}, "Give one or the other"),
    ],
)
def test_bad_values_are_explained(options, message):
    with pytest.raises(InputError, match=re.escape(message)):
        Job(**AB | options)


def test_used_columns():
    options = Regression(**AB, target=["y", "a"], weight="w", past_only="b", validation="group:g")
    assert options.query_columns == ("a", "b")
    assert options.train_columns == ("a", "b", "y", "w", "g")


def test_secrets_stay_out_of_reprs_errors_and_the_regression():
    job = Job(train="sftp://me:hunter2@host/x", storage_options={"secret": "hunter2"}, degree=1)
    assert "hunter2" not in repr(job)
    assert b"hunter2" not in pickle.dumps(job.regression)
    assert job.regression.degree == 1
    with pytest.raises(InputError) as raised:
        Job(storage_options="secret=hunter2")
    assert "hunter2" not in str(raised.value)


def test_the_manual_lists_every_option():
    manual = (Path(__file__).parents[1] / "docs/options.md").read_text()
    assert [name for name in Job.model_fields if f"`{name}`" not in manual] == []
    assert all(field.description for field in Job.model_fields.values())


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_job_files_however_they_are_saved(tmp_path, encoding, newline):
    path = tmp_path / "job.toml"
    path.write_text('target = "größe"\nkernel = "Gaussian"', encoding, newline=newline)
    assert load_job(path) == load_job(target="größe")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('target = "y"'.encode("utf-16"), "Save it as UTF-8"),
        (b"\ntarget = y", "line 2"),
        (b"targett = 'y'", "Did you mean 'target'"),
    ],
)
def test_bad_job_files_are_named(tmp_path, content, message):
    (tmp_path / "job.toml").write_bytes(content)
    with pytest.raises(InputError, match=rf"job\.toml.*{message}"):
        load_job(tmp_path / "job.toml")


def test_paths_start_from_the_file_and_overrides_from_here(tmp_path, monkeypatch):
    (tmp_path / "jobs").mkdir()
    (tmp_path / "jobs/job.toml").write_text(
        'train = ["../a", "s3://bucket/b", "/c"]\nquery = "q"\noutput = "o"\nworkers = 2'
    )
    monkeypatch.chdir(tmp_path)
    job = load_job("jobs/job.toml", output="here", scheduler="tcp://127.0.0.1:1")
    assert job.train == (f"{tmp_path}/a", "s3://bucket/b", "/c")
    assert (job.query, job.output) == ((f"{tmp_path}/jobs/q",), f"{tmp_path}/here")
    assert job.workers is None
