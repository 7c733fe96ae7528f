"""Kill a worker, the client or the scheduler at random moments, and check every result."""

import json
import multiprocessing
import os
import random
import runpy
import sys
import time
from collections import Counter
from collections.abc import Iterator
from functools import partial
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

import commands
import harness
import numpy as np
import pandas as pd
from commands import FOLDER, MAP, OUTPUT, QUERIES
from harness import Row, Size
from services import DaskCluster, wait_until

import dasknw

KILLS = 18  # of each victim; every third is aimed at the publishing step
STAGED_RESULT = f".{OUTPUT.name}.dasknw/*/result"


class Forked:
    """`python -m MODULE ...` in a fork of this process, so that no kill is wasted on imports."""

    def __init__(self, log: Path, module: str, *arguments: object) -> None:
        def run() -> None:
            os.setsid()
            output = os.open(log, os.O_WRONLY)
            os.dup2(output, 1)
            os.dup2(output, 2)
            sys.argv = [module, *map(str, arguments)]
            runpy.run_module(module, run_name="__main__")

        log.touch()
        self._process = multiprocessing.get_context("fork").Process(target=run)
        self._process.start()
        self.log, self.pid = log, self._process.pid
        wait_until(lambda: os.getpgid(self.pid) == self.pid)

    @property
    def returncode(self) -> int | None:
        return self._process.exitcode

    def wait(self) -> int | None:
        self._process.join(120)
        assert self.returncode is not None, f"it hangs:\n{self.log.read_text()}"
        return self.returncode


class ForkedCluster(DaskCluster):
    def start(self, python: str, flag: str, *command: str, env: object = None) -> Forked:
        self.started.append(Forked(self.folder / f"{len(self.started)}.log", *command))
        return self.started[-1]


class Trial:
    """Two jobs take turns at one output and one cache, so an old result differs from a new one."""

    def __init__(self, size: Size, shuffles: bool) -> None:
        self.jobs, self.expected = [], []
        for turn in (0, 1):
            train = commands.parts(12, size(50_000), first=8 * turn)
            query = commands.parts(4 - turn, size(5_000), first=QUERIES + 4 * turn)
            fit = MAP | {"bandwidth": 0.0005} if shuffles else MAP
            options = fit | {"train": train, "query": train if shuffles else query}
            dasknw.score(**options, output=OUTPUT)
            assert float(commands.spot_error(train, **fit)) <= 1e-8
            self.expected.append(pd.read_parquet(OUTPUT))
            options |= {"output": str(OUTPUT)} | (
                {} if shuffles else {"cache": str(FOLDER / "cache")}
            )
            self.jobs.append(job := FOLDER / f"job-{turn}.toml")
            job.write_text("".join(f"{k} = {commands.toml(v)}\n" for k, v in options.items()))
        self.turn = 1

    def start(self, cluster: ForkedCluster) -> Forked:
        job = self.jobs[self.turn]
        return cluster.start(
            sys.executable, "-m", "dasknw", "score", job, "--scheduler", cluster.address
        )

    def standing(self) -> str:
        """Say which result a plain reader finds."""
        found = pd.read_parquet(OUTPUT)
        for name, turn in (("new", self.turn), ("old", 1 - self.turn)):
            expected = self.expected[turn]
            same_rows = found.iloc[:, :2].equals(expected.iloc[:, :2])
            if same_rows and np.allclose(found.prediction, expected.prediction, 0, 1e-8):
                return name if len(dasknw.read(OUTPUT)) == len(found) else "wrong"
        return "wrong"


def wait_for_publishing(client: Forked, earlier: set) -> None:
    while client.returncode is None and not set(FOLDER.glob(STAGED_RESULT)) - earlier:
        time.sleep(0.0002)


def shuffled_kills(victim: str, size: Size) -> Iterator[Row]:
    """The forked clients take workers to be tiny and shuffles free, so a quick job has one."""
    with (
        patch("dasknw.executors.cluster._memory_per_thread", return_value=size(32 << 20)),
        patch("dasknw.engine.plan._SHUFFLE_NANOSECONDS", -1e10),
    ):
        yield from kills(victim, size, shuffles=True)
    assert json.loads((OUTPUT / "_run.json").read_text())["plan"]["partitions"]


def kills(victim: str, size: Size, shuffles: bool = False) -> Iterator[Row]:
    for module in ("dask.cli", "distributed.cli.dask_worker", "dasknw.executors.cluster"):
        import_module(module)
    trial, chance, counts = Trial(size, shuffles), random.Random(victim), Counter[str]()
    wanted, longest = max(1, round(KILLS * size(10**6) / 10**6)), 0.0
    checked = False
    while not checked:
        with ForkedCluster(FOLDER / f"cluster-{time.monotonic_ns()}") as cluster:
            workers = cluster.add_workers(2)
            while True:
                started = time.monotonic()
                rerun = trial.start(cluster)
                counts["bad"] += rerun.wait() != 0 or trial.standing() != "new"
                seconds = time.monotonic() - started
                if checked := counts["kills"] == wanted:
                    break

                trial.turn = 1 - trial.turn
                earlier, client = set(FOLDER.glob(STAGED_RESULT)), trial.start(cluster)
                if publishing := counts["kills"] % 3 == 2:
                    wait_for_publishing(client, earlier)
                time.sleep(chance.uniform(0, 0.01 if publishing else seconds))
                if client.returncode is not None:
                    continue  # too late to count
                target = {"worker": workers[0], "client": client, "scheduler": cluster.scheduler}
                cluster.kill(target[victim])
                killed = time.monotonic()
                status, standing = client.wait(), trial.standing()
                longest = max(longest, time.monotonic() - killed)
                counts.update({"kills": 1, "publishing": publishing, standing: 1})
                counts["bad"] += standing == "wrong" or (status == 0 and standing != "new")
                counts["bad"] += victim == "worker" and status != 0
                if victim == "worker":
                    workers = [workers[1], *cluster.add_workers()]
                elif victim == "scheduler":
                    break
    yield {
        "Killed": victim + ", in a shuffle" * shuffles,
        "Kills": str(counts["kills"]),
        "Aimed at publishing": str(counts["publishing"]),
        "New result stood": str(counts["new"]),
        "Old result stood": str(counts["old"]),
        "Longest wait for the command": harness.duration(longest),
        "Wrong, partial or lost; reruns too": str(counts["bad"]),
    }


if __name__ == "__main__":
    victims = "worker", "client", "scheduler"
    cases = {victim: partial(kills, victim) for victim in victims}
    cases |= {f"shuffle-{victim}": partial(shuffled_kills, victim) for victim in victims}
    harness.main(cases, __doc__)
