"""The planner's choice beside every forced route, over sizes, feature counts and bandwidths.

Every route that serves is timed, whatever the planner thinks of it. Its column holds its time and,
in brackets, the planner's estimate. A route runs on ever larger shares of the queries, and stops
once a share takes far longer than the choice took for them all: its time is then marked ">".
Times leave out planning, since a small job is priced only when its route is forced.
"""

from collections.abc import Iterator
from functools import partial
from math import inf

import harness
import pandas as pd
from harness import Row, Size, duration, megabytes, ratio
from workloads import frame, names

from dasknw.engine.description import describe
from dasknw.engine.plan import Plan, make_plan
from dasknw.engine.scoring import execute, keep
from dasknw.engine.survey import survey
from dasknw.errors import InputError
from dasknw.executors.base import Executor
from dasknw.executors.threads import Threads
from dasknw.options import Regression
from dasknw.routes import ROUTES
from dasknw.sources.memory import MemorySource

SIZES = [(5_000, 1_000), (100_000, 10_000), (1_000_000, 100_000)]
SHARES = [1e-5, 1e-3, 1e-1]  # of the unit cube, in a cube whose side is the bandwidth
FEATURES = {"gaussian": [1, 2, 3, 5, 16, 64], "epanechnikov": [1, 2, 3]}
PATIENCE = 1.5  # seconds for the choice, beyond which a job is scaled down to fewer queries
HOPELESS = 4  # times the choice's time


def source(table: pd.DataFrame) -> MemorySource:
    return MemorySource({name: table[name].to_numpy().copy() for name in table})


def shares(query: pd.DataFrame) -> list[pd.DataFrame]:
    """Return ever more of the queries, ending with all."""
    counts = [len(query) // 4**power for power in range(6, 0, -1)]
    return [query[:count] for count in counts if count >= 64] + [query]


def compare(executor: Executor, train: pd.DataFrame, query: pd.DataFrame, **options) -> Row:
    rows = source(train)

    def plan(route: str, share: pd.DataFrame) -> Plan:
        regression = Regression(route=route, **options)
        return make_plan(survey(rows, regression, executor), [regression], source(share))

    def run(route: str, limit: float) -> tuple[harness.Timing, pd.DataFrame]:
        """Return the time for all the queries, or for the first share that passes the limit."""
        for share in shares(query):
            timing = harness.measure(partial(execute, plan(route, share), keep), budget=0.05)
            if timing.seconds > limit:
                break
        return timing, share

    chosen, query = run("auto", PATIENCE)
    choice, forced, columns = describe(plan("auto", query)), {}, {}
    for route in ROUTES:
        try:
            estimate = describe(plan(route, query))["seconds"]
        except InputError:
            columns[route] = ""
            continue
        timing, share = run(route, inf if route == choice["route"] else HOPELESS * chosen.seconds)
        forced[route], cut_short = timing.seconds, len(share) < len(query)
        columns[route] = f"{'> ' * cut_short}{duration(timing.seconds)} ({duration(estimate)})"
    # Forcing the chosen route runs the same code, so it is a second timing of the choice.
    loss = min(chosen.seconds, forced[choice["route"]]) / min(forced.values())
    first_block = pd.DataFrame(chosen.value.values[0][0])
    return {
        "Queries": f"{len(query):,}",
        **columns,
        "Choice": choice["route"],
        "Time": duration(chosen.seconds),
        "Error": harness.frame_error(first_block, train, query[:2], **options),
        "Added memory": megabytes(chosen.memory),
        "Over the best": ratio(loss),
    }


def sweep(kernel: str, features: int, size: Size) -> Iterator[Row]:
    with Threads() as executor:
        for rows, queries in SIZES:
            if rows * features > 2e7:
                continue
            train, query = frame(size(rows), features), frame(size(queries), features, part=1)
            for share in SHARES:
                bandwidth = share ** (1 / features) * (0.5 if kernel == "gaussian" else 2)
                options = {"features": names(features), "kernel": kernel, "bandwidth": bandwidth}
                job = f"{kernel}, {features}, {len(train):,}, {bandwidth:.2g}"
                row = compare(executor, train, query, target="y", **options)
                yield {"Kernel, features, rows, bandwidth": job} | row


if __name__ == "__main__":
    cases = {
        f"{kernel}-{features}": partial(sweep, kernel, features)
        for kernel, counts in FEATURES.items()
        for features in counts
    }
    harness.main(cases, __doc__)
