"""Peak memory of grids of 1M to 100M nodes, on threads and on two workers of 1 GiB."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import commands
import harness
from commands import CLUSTER, MAP
from harness import Row, Size, duration


def grids(where: dict[str, Any], size: Size) -> Iterator[Row]:
    train = commands.parts(1, size(1_000_000))
    commands.score(train=train, grid=dict.fromkeys(MAP["features"], 500), **MAP)  # it compiles
    for nodes in map(size, (1_000_000, 10_000_000, 100_000_000)):
        grid = dict.fromkeys(MAP["features"], math.isqrt(nodes))
        run = commands.score(train=train, grid=grid, **MAP, **where)
        yield (
            {"On": "workers" if where else "threads", "Nodes": f"{run.record['query_rows']:,}"}
            | run.columns()
            | {
                "For a million": duration(run.seconds * 1e6 / nodes),
                "Error": commands.spot_error(train, **MAP),
            }
        )


if __name__ == "__main__":
    harness.main({"threads": partial(grids, {}), "workers": partial(grids, CLUSTER)}, __doc__)
