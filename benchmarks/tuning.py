"""The bandwidth search: in memory beside the kernelsmooth package, and on the lake."""

from collections.abc import Iterator

import commands
import harness
import numpy as np
from commands import CLUSTER, MAP, QUERIES, parts
from harness import Row, Size, duration, ratio
from workloads import draw

from dasknw import KernelRegressor


def leave_one_out(x: np.ndarray, y: np.ndarray, widths: np.ndarray) -> float:
    """Judge every search by the same plain formula."""
    squared = sum(np.subtract.outer(line, line) ** 2 for line in (x / widths).T)
    np.fill_diagonal(squared, np.inf)
    weights = np.exp((squared.min(axis=1, keepdims=True) - squared) / 2)
    return float(np.mean((weights @ y / weights.sum(axis=1) - y) ** 2))


def memory(size: Size) -> Iterator[Row]:
    from kernelsmooth import KernelRegression

    x, y = draw(size(5000), 3, 1)
    peer = harness.measure(lambda: KernelRegression("lscv", diag_cov=True).fit(x, y), least=1)
    ours = harness.measure(lambda: KernelRegressor().fit(x, y), least=3)
    score = leave_one_out(x, y, np.array([*ours.value.bandwidth_.values()]))
    speed = peer.seconds / ours.seconds
    yield {
        "Search": f"{len(x):,} rows, 3 features",
        "Time": duration(ours.seconds),
        "Score": f"{score:.5f}",
        "kernelsmooth": duration(peer.seconds),
        "Its score": f"{leave_one_out(x, y, peer.value.bandwidth * x.std(axis=0, ddof=1)):.5f}",
        "Speed": ratio(speed),
    }


def lake(size: Size) -> Iterator[Row]:
    rows = size(1_000_000)
    job = MAP | {"train": parts(100, rows), "query": parts(1, rows, first=QUERIES)}
    # The first run of each compiles.
    _, plain = (commands.score(**job, **CLUSTER) for _ in range(2))
    _, tuned = (commands.score(**job | {"bandwidth": "auto"}, **CLUSTER) for _ in range(2))
    # The search's time is the command's, start-up and survey included, less the scoring.
    seconds = tuned.seconds - tuned.record["seconds"]["score"]
    share = seconds / plain.seconds
    yield {
        "Search": f"lake: {100 * rows:,} rows",
        "Time": duration(seconds),
        "Bandwidths": ", ".join(map(str, tuned.record["bandwidth"].values())),
        "Score": f"{tuned.record['tuning']['score']:.5f}",
        "One scoring run": duration(plain.seconds),
        "Ratio": ratio(share),
    }


if __name__ == "__main__":
    harness.main({"memory": memory, "lake": lake}, __doc__)
