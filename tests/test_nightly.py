"""Runs with a cache: they reuse what they can, and never give a stale result."""

import datetime as dt
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from reads import rows_read
from support import assert_promise_kept, write_parts

import dasknw
from dasknw import installation
from dasknw.cache import store
from dasknw.engine import reuse

MODEL = {"target": "y", "features": ["x"], "bandwidth": 0.1}


class Lake:
    """A partition for each day of June. Every run is held to the formula on the files of now."""

    def __init__(self, folder, route):
        self.folder, self.route, self.random = folder, route, np.random.default_rng(0)
        self.cache = folder / "cache"
        for day in range(1, 7):
            self.deliver(day)
        self.ask()

    def rows(self, count, labels):
        x = self.random.uniform(size=count)
        return pd.DataFrame({"x": x, "shop": self.random.choice(list(labels), count)})

    def deliver(self, day, name="part", labels="bd", level=0):
        rows = self.rows(400, labels)
        rows["y"] = level + np.sin(6 * rows.x) + self.random.normal(size=len(rows))
        rows["w"] = self.random.uniform(size=len(rows))
        self.partition(day).mkdir(parents=True, exist_ok=True)
        rows.to_parquet(self.partition(day) / f"{name}.parquet", compression=None)

    def partition(self, day):
        return self.folder / f"train/day=2024-06-{day:02}"

    def ask(self, labels="bd"):
        self.rows(20, labels).to_parquet(self.folder / "query.parquet")

    def options(self, **options):
        places = {"train": "train", "query": "query.parquet", "output": "out", "cache": "cache"}
        paths = {name: str(self.folder / place) for name, place in places.items()}
        return paths | {"route": self.route} | MODEL | options

    def score(self, keep=lambda train: train, run={}, **model):  # noqa: B006
        """Return how many training files the run read."""
        record = dasknw.score(**self.options(**model, **run))
        train = keep(pd.read_parquet(self.folder / "train").astype({"day": str}))
        query = pd.read_parquet(self.folder / "query.parquet")
        result = pd.read_parquet(self.folder / "out").drop(columns=query.columns)
        assert_promise_kept(result, train, query, **MODEL | model)
        assert record["train_rows"] == len(train)
        return record["train_files_read"]

    def entries(self):
        return [path for path in self.cache.rglob("*") if path.is_file() and path.stat().st_size]


@pytest.fixture(params=["cells", "pruned"])
def lake(request, tmp_path):
    return Lake(tmp_path, request.param)


def test_only_new_files_are_read(lake):
    assert lake.score() == 6
    assert lake.score() == 0
    lake.deliver(7)
    assert lake.score() == 1
    lake.deliver(8)
    lake.ask()
    assert lake.score() == (1 if lake.route == "cells" else 8)


def test_the_plan_says_what_is_reused(lake):
    assert (
        dasknw.plan(**lake.options())["reuse"] != dasknw.plan(**lake.options(cache=None))["reuse"]
    )


def test_changed_late_and_deleted_files_count(lake):
    lake.score()
    lake.deliver(2, level=5)  # the same name, and the same size
    assert lake.score() == 1
    lake.deliver(1, "late", level=-1e3)
    assert lake.score() == 1
    shutil.rmtree(lake.partition(1))
    assert lake.score() == 0


def test_changed_options_are_never_stale(lake):
    lake.score()
    for change in [{"bandwidth": 0.2}, {"weight": "w"}, {"target": "w"}, {"degree": 1}]:
        lake.score(**change)
    assert lake.score() == 0
    lake.score(lambda train: train[train.w < 0.5], {"filters": [["w", "<", 0.5]]})


@pytest.mark.parametrize(
    "model", [{"by": ["shop"]}, {"features": ["x", "shop"], "bandwidth": {"x": 0.1, "shop": 0.3}}]
)
def test_labels_may_come_and_go(lake, model):
    lake.ask("abcd")
    lake.score(**model)
    lake.deliver(7, labels="ac", level=3)
    lake.score(**model)
    for day in range(1, 7):
        shutil.rmtree(lake.partition(day))
    lake.score(**model)


def test_a_rolling_window_reads_a_day_and_keeps_its_size(lake):
    window = [["day", ">", "{date-4d}"], ["day", "<=", "{date}"]]
    read, sizes = [], []
    for day in range(6, 13):
        if day > 6:
            lake.deliver(day, level=day)
        days = [f"2024-06-{day - back:02}" for back in range(4)]
        run = {"filters": window, "date": dt.date(2024, 6, day)}
        read.append(lake.score(lambda train, days=days: train[train.day.isin(days)], run))
        sizes.append(sum(entry.stat().st_size for entry in lake.entries()))
    assert read == [4, 1, 1, 1, 1, 1, 1]
    assert max(sizes) < 1.3 * sizes[0]


def test_new_queries_do_not_pile_up(lake):
    counts = []
    for _ in range(3):
        lake.ask()
        lake.score()
        counts.append(len(lake.entries()))
    assert counts == counts[:1] * 3


def test_damaged_entries_are_made_again(lake):
    lake.score()
    for entry in lake.entries():
        data = bytearray(entry.read_bytes())
        data[len(data) // 2] ^= 1
        entry.write_bytes(data)
    assert lake.score() == 6
    assert lake.score() == 0


def test_a_cache_that_cannot_be_written_costs_only_time(lake):
    lake.cache.write_text("not a folder")
    assert lake.score() == 6
    assert lake.cache.read_text() == "not a folder"


def test_a_killed_run_resumes(lake):
    code = f"""
import os, signal, dasknw.batch.parts
dasknw.batch.parts.PartWriter.__call__ = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
dasknw.score(**{lake.options()})
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == -signal.SIGKILL
    assert not (lake.folder / "out").exists()
    assert lake.score() == 0


def test_workers_share_the_cache(lake, cluster):
    assert lake.score(run={"scheduler": cluster}) == 6
    lake.deliver(7)
    assert lake.score() == 1


@pytest.mark.parametrize(
    ("route", "expected"), [("cells", [10, 1, 1, 1]), ("direct", [10, 1, 10, 1])]
)
def test_files_that_share_entries_follow_a_rolling_window(tmp_path, monkeypatch, route, expected):
    monkeypatch.setattr("dasknw.engine.reuse._SPARE_BYTES", 0)
    monkeypatch.setattr("dasknw.engine.reuse._SAVING", 10**9)  # all new files share one entry
    rng = np.random.default_rng(3)
    days = [pd.DataFrame({"x": rng.random(500), "y": rng.random(500)}) for _ in range(14)]
    paths = [str(tmp_path / f"{index}.parquet") for index in range(len(days))]
    for day, path in zip(days, paths, strict=True):
        day.to_parquet(path)
    days[0][["x"]][:20].to_parquet(tmp_path / "query.parquet")
    options = {"target": "y", "features": ["x"], "bandwidth": 0.05}
    places = {name: str(tmp_path / name) for name in ("output", "cache")}
    read = []
    for first, end in [(0, 10), (0, 11), (1, 12), (2, 13)]:
        record = dasknw.score(
            train=paths[first:end],
            query=str(tmp_path / "query.parquet"),
            route=route,
            **places,
            **options,
        )
        read.append(record["train_files_read"])
        train, result = pd.concat(days[first:end], ignore_index=True), dasknw.read(places["output"])
        assert_promise_kept(result.drop(columns="x"), train, days[0][:20], **options)
    assert read == expected


def test_an_upgrade_of_any_code_starts_the_cache_afresh(tmp_path, monkeypatch):
    package = shutil.copytree(Path(dasknw.__file__).parent, tmp_path / "dasknw")
    monkeypatch.setattr(installation, "__file__", str(package / "installation.py"))
    lake = Lake(tmp_path, "cells")
    lake.score()
    try:
        for edited, read in [
            ("demo/CREDIT.txt", 0),
            ("sources/cursor.py", 6),
            ("engine/tasks.py", 6),
        ]:
            (package / edited).write_text("# edited")
            monkeypatch.setattr(store, "_SOURCE", installation.source_digest.__wrapped__())
            store.code_digest.cache_clear()
            assert lake.score() == read
    finally:
        store.code_digest.cache_clear()


def test_a_tuned_choice_is_kept_until_the_rows_have_changed_enough(tmp_path):
    lake = Lake(tmp_path, "cells")

    def night(day):
        job = lake.options(bandwidth="auto", date=f"2024-06-{day:02}")
        tunes, record = dasknw.plan(**job)["tunes"], dasknw.score(**job)
        assert tunes != record["tuning"]["kept"]
        return record["tuning"]["date"][-2:], record["train_files_read"], record["bandwidth"]

    *first, chosen = night(6)
    assert first == ["06", 6]
    lake.deliver(7)
    assert night(7) == ("06", 1, chosen)
    train, query = (pd.read_parquet(tmp_path / name) for name in ("train", "query.parquet"))
    result = pd.read_parquet(tmp_path / "out").drop(columns=query.columns)
    assert_promise_kept(result, train, query, **MODEL | {"bandwidth": chosen})
    lake.deliver(8), lake.deliver(9)
    assert night(9)[:2] == ("09", 9)
    assert night(8)[0] == "08"  # an earlier date never uses a later choice
    lake.deliver(10, level=30)
    assert night(10)[0] == "10"


def test_one_large_file_is_shared_out_by_its_queries(tmp_path, monkeypatch):
    monkeypatch.setattr("dasknw.engine.plan.TASK_SECONDS", 1e-5)
    lake = Lake(tmp_path, "direct")
    lake.rows(2000, "bd").to_parquet(tmp_path / "query.parquet")
    assert dasknw.score(**lake.options())["plan"]["blocks"] == 4
    lake.deliver(7)
    assert dasknw.score(**lake.options())["train_files_read"] == 1


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize("model", [{}, {"degree": 1}, {"by": ["shop"]}, {"target": "wild"}])
def test_uncertified_queries_read_a_few_leaves_and_no_old_file(tmp_path, monkeypatch, model):
    monkeypatch.setattr("dasknw.cache.leaves._LEAF_ROWS", 64)
    rng, model = np.random.default_rng(1), MODEL | {"bandwidth": 0.004} | model
    days = [pd.DataFrame({"x": rng.random(3000), "y": rng.normal(size=3000)}) for _ in range(3)]
    (tmp_path / "train").mkdir()
    for day, rows in enumerate(days):
        rows["shop"] = rng.choice(["a", "b"], len(rows))
        rows["wild"] = np.where(abs(rows.x - 0.5) < 0.0005, 9.97e36, rows.y)
        notes = [rng.bytes(400) for _ in rows.index]  # which leave the summaries room
        rows.assign(notes=notes).to_parquet(tmp_path / f"train/{day}.parquet")
    job = {name: str(tmp_path / name) for name in ("train", "query", "output", "cache")}
    pd.DataFrame({"x": [0.3], "shop": "a"}).to_parquet(job["query"])
    dasknw.score(**job, **model, route="cells")

    spans, load = [], store.Cache.load_bytes
    monkeypatch.setattr(store.Cache, "load_bytes", lambda *a: spans.extend(a[2]) or load(*a))
    query = pd.DataFrame({"x": [-0.05, 1.03, 0.55, 0.3, 0.2], "shop": list("abbac")})
    query.loc[4, "x"] = 0.2 if "degree" in model else 40
    query.to_parquet(job["query"])
    spans.clear()
    with rows_read(tmp_path / "train") as read:
        record = dasknw.score(**job, **model, route="cells")
    assert record["recomputed_queries"] >= 2
    assert (record["train_files_read"], read) == (0, {})
    assert 0 < sum(end - start for start, end in spans) < 0.45 * 9000 * 14
    result = dasknw.read(job["output"]).drop(columns=query.columns)
    assert_promise_kept(result, pd.concat(days, ignore_index=True), query, **model)


def test_rides_with_bad_fixes_and_a_report_read_one_file_a_night(tmp_path, caplog):
    rng, first = np.random.default_rng(2), pd.Timestamp("2026-01-01")
    model = {"target": "y", "features": ["lat", "lon"], "geo": ["lat", "lon"], "past_only": "time"}
    model |= {"bandwidth": {"geo": "2km"}, "half_life": {"time": "3d"}}
    job = {name: str(tmp_path / name) for name in ("train", "query", "output", "cache")}

    def rides(day, count):
        lat, lon, hours = rng.random((3, count))
        time = first + pd.to_timedelta((day + hours) * 86400 // 1, "s")
        place = {"lat": 40.6 + 0.1 * lat, "lon": 0.1 * lon - 74, "time": time}
        return pd.DataFrame(place | {"y": np.sin(9 * lat) + rng.normal(size=count)})

    days, read = [], []
    (tmp_path / "train").mkdir()
    for day in range(8):
        days.append(rides(day, 4000))
        days[-1].to_parquet(tmp_path / f"train/{day}.parquet")
        if day < 4:
            continue
        (tmp_path / f"train/{day - 5}.parquet").unlink(missing_ok=True)
        query = rides(day + 1, 12).drop(columns="y")
        query.loc[:1, ["lat", "lon"]] = [(40.4, -74), (41.2, -73.5)]
        query.to_parquet(job["query"])
        with rows_read(tmp_path / "train") as counts:
            record = dasknw.score(**job, **model, report=str(tmp_path / f"{day}.html"))
        read.append(len(counts))
        assert (record["route"], record["train_files_read"]) == ("cells", len(counts))
        assert record["recomputed_queries"] >= 2
        assert (tmp_path / f"{day}.html").exists(), caplog.text
        assert size_of(tmp_path / "cache") <= size_of(tmp_path / "train")
        result = dasknw.read(job["output"]).drop(columns=query.columns)
        assert_promise_kept(result, pd.concat(days[-5:], ignore_index=True), query, **model)
    assert read == [5, 1, 1, 1]


def test_a_damaged_copy_of_the_rows_is_made_again(tmp_path):
    lake = Lake(tmp_path, "cells")
    pd.DataFrame({"x": [-3, 4.0]}).to_parquet(tmp_path / "query.parquet")
    lake.score()
    cut, flipped, gone, *_ = lake.cache.rglob("*-0.dasknw")
    cut.write_bytes(cut.read_bytes()[:-8])
    flipped.write_bytes(bytes(byte ^ 1 for byte in flipped.read_bytes()))
    gone.unlink()
    assert [lake.score(), lake.score()] == [3, 0]


def test_a_file_that_a_filter_empties_is_not_read_again(tmp_path):
    lake = Lake(tmp_path, "cells")
    lake.deliver(7, labels="ac")
    pd.DataFrame({"x": [-3, 0.5]}).to_parquet(tmp_path / "query.parquet")
    keep, run = lambda train: train[train.shop == "b"], {"filters": [["shop", "==", "b"]]}
    assert [lake.score(keep, run), lake.score(keep, run)] == [7, 0]


def test_no_copy_is_larger_than_its_file(tmp_path):
    train = pd.DataFrame({"x": np.arange(50_000), "y": np.arange(50_000) // 1000})
    deltas = {"use_dictionary": False, "column_encoding": "DELTA_BINARY_PACKED"}
    job = {name: str(tmp_path / name) for name in ("train", "query", "output", "cache")}
    train.to_parquet(job["train"], **deltas)
    (query := pd.DataFrame({"x": [-90_000, 500]})).to_parquet(job["query"])
    for _ in range(2):
        dasknw.score(**job, **MODEL | {"bandwidth": 3000}, route="cells")
        result = dasknw.read(job["output"]).drop(columns="x")
        assert_promise_kept(result, train, query, **MODEL | {"bandwidth": 3000})
        assert not list((tmp_path / "cache").rglob("*-0.dasknw"))


def test_summaries_that_outgrow_their_estimate_are_not_kept(tmp_path, monkeypatch):
    rng, model = np.random.default_rng(4), MODEL | {"bandwidth": 0.002, "route": "cells"}
    job = {name: str(tmp_path / name) for name in ("train", "query", "output", "cache")}
    (tmp_path / "train").mkdir()
    for day in range(6):
        rows = pd.DataFrame({"x": rng.random(8000), "y": rng.normal(size=8000)})
        rows.to_parquet(tmp_path / f"train/{day}.parquet")
    rows[["x"]][:5].to_parquet(job["query"])
    units = reuse.Reuse.units
    monkeypatch.setattr(reuse.Reuse, "units", lambda self, c, _, *rest: units(self, c, 1, *rest))
    for read in (6, 0, 0):
        assert dasknw.score(**job, **model)["train_files_read"] == read
        assert size_of(tmp_path / "cache") <= size_of(tmp_path / "train")


def test_surveys_of_many_small_groups_do_not_outgrow_the_data(tmp_path, caplog):
    rng, model = np.random.default_rng(4), MODEL | {"by": ["shop"]}
    train = pd.DataFrame({"x": rng.random(30_000), "y": rng.normal(size=30_000)})
    train["shop"] = rng.integers(5000, size=len(train))
    job = {name: str(tmp_path / name) for name in ("train", "query", "output", "cache")}
    write_parts(train, tmp_path / "train", 3)
    (query := train[:20].drop(columns="y")).to_parquet(job["query"])
    for report in None, str(tmp_path / "report.html"):
        dasknw.score(**job, **model, route="cells", report=report)
        assert size_of(tmp_path / "cache") <= size_of(tmp_path / "train") + 120_000
        result = dasknw.read(job["output"]).drop(columns=query.columns)
        assert_promise_kept(result, train, query, **model)
    assert "not cached" not in caplog.text
