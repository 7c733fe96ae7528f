"""Whole jobs on real scheduler and worker processes."""

import json
import os
import signal
import sys
from contextlib import suppress

import numpy as np
import pandas as pd
import psutil
import pytest
from services import DaskCluster, Processes, free_port, wait_until
from support import assert_promise_kept, write_parts

import dasknw
from dasknw.cli import main
from dasknw.errors import DasknwError, InputError
from dasknw.executors.cluster import ClusterExecutor

MODEL = {"target": "y", "features": ["x"], "bandwidth": 0.1}
RANDOM = np.random.default_rng(0)
TRAIN = pd.DataFrame({"x": RANDOM.uniform(size=20_000), "y": RANDOM.normal(size=20_000)})
QUERY = pd.DataFrame({"x": RANDOM.uniform(size=40)})


@pytest.fixture
def job(tmp_path):
    return MODEL | {
        "train": write_parts(TRAIN, tmp_path / "train", 8),
        "query": write_parts(QUERY, tmp_path / "query", 2),
        "output": str(tmp_path / "out"),
    }


def checked_result(job):
    result = pd.read_parquet(job["output"])
    assert result.x.equals(QUERY.x)
    assert_promise_kept(result.drop(columns="x"), TRAIN, QUERY, **MODEL)
    return result


@pytest.mark.parametrize("route", ["pruned", "cells"])
def test_workers_agree_with_this_machine_and_repeat_their_bits(job, cluster, route):
    for where in ({}, {"scheduler": cluster}):
        record = dasknw.score(**job, **where, route=route)
        first = checked_result(job)
        dasknw.score(**job, **where, route=route)
        assert pd.read_parquet(job["output"]).equals(first)
    assert len(record["peak_memory"]) == 3


def test_bad_data_found_on_a_worker_names_its_file(job, cluster):
    pd.DataFrame({"x": [0.5], "y": [1.0], "w": [-1.0]}).to_parquet(bad := f"{job['train']}.parquet")
    with pytest.raises(InputError, match=r"train\.parquet"):
        dasknw.score(**job | {"train": bad}, weight="w", scheduler=cluster)


def test_a_lost_worker_changes_nothing_and_a_lost_scheduler_leaves_the_result(
    job, tmp_path, monkeypatch
):
    submit = ClusterExecutor.submit

    def killing(victim):
        """Run the job, and kill this process when the first task of the second stage is sent."""
        stages = set()

        def submit_and_kill(*arguments, stage=""):
            future = submit(*arguments, stage=stage)
            stages.update(filter(None, [stage]))
            if len(stages) == 2:
                cluster.kill(victim)
            return future

        monkeypatch.setattr(ClusterExecutor, "submit", submit_and_kill)
        return dasknw.score(**job, route="pruned", scheduler=cluster.address)

    with DaskCluster(tmp_path / "cluster") as cluster:
        first, _ = cluster.add_workers(2)
        record = killing(first)
        assert first.returncode is not None
        checked_result(job)

        with pytest.raises(DasknwError, match="Lost the scheduler"):
            killing(cluster.scheduler)
    checked_result(job)
    assert json.loads((tmp_path / "out/_run.json").read_text())["run"] == record["run"]


def test_the_command_reports_an_unreachable_scheduler_in_a_few_lines(job, tmp_path):
    flags = [f"--{name}={job[name]}" for name in ("train", "query", "output", "target")]
    flags += ["--features=x", "--bandwidth=1", f"--scheduler=tcp://127.0.0.1:{free_port()}"]
    with Processes(tmp_path / "logs") as processes:
        settings = {"DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT": "0.2s"}
        command = processes.start(sys.executable, "-m", "dasknw", "score", *flags, env=settings)
        assert command.wait() == 1
    first, remedy = command.log.read_text().splitlines()
    assert first.startswith("error: Cannot reach the scheduler at tcp://127.0.0.1:")
    assert "Check the address" in remedy
    assert not (tmp_path / "out").exists()


def ended(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


@pytest.mark.skipif(sys.platform != "linux", reason="workers are forked only on Linux")
@pytest.mark.parametrize("stop", [None, "SIGINT", "SIGKILL"])
def test_a_commands_workers_are_forked_and_end_with_it(job, tmp_path, stop):
    (tmp_path / "numba.py").write_text("raise SystemExit('imported from the current folder')")
    (tmp_path / "job.toml").write_text("".join(f"{k} = {json.dumps(v)}\n" for k, v in job.items()))
    with Processes(tmp_path) as processes:
        command = "-P", "-m", "dasknw", "score", "job.toml", "--workers", 2
        client = processes.start(sys.executable, *command)
        parent = psutil.Process(client.pid)
        wait_until(lambda: len(parent.children(recursive=True)) >= len(parent.children()) + 2)
        family = parent.children(recursive=True)
        if stop == "SIGKILL":
            client.kill()
        elif stop == "SIGINT":  # as from a terminal, while the cluster starts
            os.killpg(client.pid, signal.SIGINT)
            client.wait()
            assert "Traceback" not in client.log.read_text()
        else:
            assert client.wait() == 0, client.log.read_text()
            checked_result(job)
        wait_until(lambda: all(map(ended, family)))


def test_a_stop_that_arrives_in_a_finaliser_still_stops_the_command(monkeypatch, capsys):
    class Garbage:
        def __del__(self):
            signal.raise_signal(signal.SIGTERM)

    def score(job):
        Garbage()
        wait_until(lambda: False, 10)

    monkeypatch.setattr(dasknw, "score", score)
    assert main(["score"]) == 1
    assert capsys.readouterr().err == "error: Stopped before the end.\n"
