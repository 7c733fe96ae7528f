"""What the benchmarks share: a command line, a stopwatch, a memory gauge and Markdown tables."""

import argparse
import os
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import psutil

from dasknw.routes.cells import operators

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT / "tests"))

import naive  # noqa: E402
from support import score_estimator as score_estimator  # noqa: E402

SLOW_BLAS = {"OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"}  # they would handicap the peers
SEED = int(os.environ.get("SEED", 0))  # moves the data of jobs.py, cliffs.py and combinations.py
PATIENCE = 30  # seconds, past which a peer is timed only once
SPOTS = 8  # queries on which the error is measured

Row = dict[str, str]
Size = Callable[[int], int]  # applies --scale to a count of rows
Case = Callable[[Size], Iterable[Row]]


def main(cases: Mapping[str, Case], description: str | None) -> None:
    """Run the cases that the command line names, and print their rows as they come."""
    if SLOW_BLAS & os.environ.keys():
        clean = {name: value for name, value in os.environ.items() if name not in SLOW_BLAS}
        os.execve(sys.executable, sys.orig_argv, clean)
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("cases", nargs="*", help=f"all by default: {', '.join(cases)}")
    parser.add_argument("--scale", type=float, default=1, help="shrinks the data, for a trial")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(cases):
        parser.error(f"no such case: {', '.join(unknown)}")

    def size(rows: int) -> int:
        return max(min(rows, 200), round(rows * arguments.scale))

    # The peers' complaints would break up the tables, which show their errors anyway.
    warnings.filterwarnings("ignore", module="peers|pandas|sklearn")
    header: list[str] = []
    for name in arguments.cases or cases:
        for row in cases[name](size):
            if list(row) != header:
                header = list(row)
                print(f"\n| {' | '.join(header)} |\n|{'---|' * len(header)}")
            print(f"| {' | '.join(row.values())} |", flush=True)


@contextmanager
def polling(look: Callable[[], None], interval: float) -> Iterator[None]:
    done = threading.Event()

    def poll() -> None:
        while not done.wait(interval):
            look()

    thread = threading.Thread(target=poll)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


@dataclass
class Timing:
    seconds: float  # of the best run
    first: float  # of the first, which compiles
    memory: int  # the most bytes added to this process by the second, or the only, run
    value: Any


def measure(work: Callable[[], Any], budget: float = 1.0, least: int = 2) -> Timing:
    """Run `work` at least `least` times, and until the warm runs have taken `budget` seconds."""
    process, times, memory = psutil.Process(), [], 0
    while len(times) < least or (least > 1 and sum(times[1:]) < budget):
        # A user's next job has other bandwidths, so it would not find these tables ready.
        operators.zone.cache_clear()
        operators.matrices.cache_clear()
        held = [process.memory_info().rss]
        with polling(lambda held=held: held.append(process.memory_info().rss), 0.01):
            start = time.perf_counter()
            value = work()
            times.append(time.perf_counter() - start)
        if len(times) <= 2:
            memory = max(held) - held[0]
    return Timing(min(times), times[0], memory, value)


def measure_peer(
    peer: Callable[..., Any], x: Any, y: Any, queries: Any, bandwidth: Any, most: int | None = None
) -> Timing:
    """Time a peer, warm. Past `most` queries, all but its set-up is scaled from that many."""
    peer(x[:500], y[:500], x[:20], np.maximum(bandwidth, np.ptp(x[:500]) / 10))
    timing = measure(lambda: peer(x, y, queries[:most], bandwidth), least=1)
    if timing.seconds < PATIENCE:
        timing = measure(lambda: peer(x, y, queries[:most], bandwidth), budget=0.3)
    if most and most < len(queries):
        setup = min(measure(lambda: peer(x, y, queries[:1], bandwidth), 0).seconds, timing.seconds)
        timing.seconds = setup + (timing.seconds - setup) * len(queries) / most
    return timing


def peer_name(name: str, queries: int, most: int | None) -> str:
    return f"{name} (scaled from {most:,} queries)" if most and most < queries else name


def error(predictions: Any, exact: Any, deviation: float) -> str:
    """Return the worst error on the first queries, in standard deviations of the target."""
    predictions, exact = np.asarray(predictions)[: len(exact)], np.asarray(exact)
    both_null = np.isnan(predictions) & np.isnan(exact)
    return f"{np.where(both_null, 0, abs(predictions - exact)).max() / deviation:.0e}"


def frame_error(
    result: pd.DataFrame, train: pd.DataFrame, query: pd.DataFrame, **options: Any
) -> str:
    """Return `error` for any options, on the first target, against the tests' reference."""
    target = np.atleast_1d(options["target"]).tolist()[0]
    options |= {"target": target, "gradient": False, "interval": None}
    exact = naive.score(train, query[:SPOTS], **options).prediction
    return error(result.filter(regex="^prediction").iloc[:, 0], exact, train[target].std())


def duration(seconds: float) -> str:
    if seconds < 0.1:
        return f"{seconds * 1000:.3g} ms"
    return f"{seconds:.3g} s" if seconds < 999 else f"{seconds:,.0f} s"


def ratio(value: float) -> str:
    return f"{value:.3g}x" if value < 999 else f"{value:,.0f}x"


def megabytes(count: float) -> str:
    return f"{count / 1e6:,.0f} MB"
