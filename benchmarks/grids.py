"""Peak memory of grids of 1M to 100M nodes, on threads and on two workers of 1 GiB.

The rows fill the unit square. Their whole range also has wide empty margins, where about a quarter
of the nodes are computed twice.
"""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import commands
import harness
from commands import CLUSTER, MAP
from harness import Row, Size, duration


def grids(over: str, where: dict[str, Any], size: Size) -> Iterator[Row]:
    train = commands.parts(1, size(1_000_000))
    commands.score(train=train, grid=dict.fromkeys(MAP["features"], 500), **MAP)  # it compiles
    for nodes in map(size, (1_000_000, 10_000_000, 100_000_000)):
        side = math.isqrt(nodes)
        grid = dict.fromkeys(MAP["features"], [0, 1, side] if over == "square" else side)
        run = commands.score(train=train, grid=grid, **MAP, **where)
        yield (
            {"Over": over, "On": "workers" if where else "threads", "Nodes": f"{side**2:,}"}
            | run.columns()
            | {
                "For a million": duration(run.seconds * 1e6 / nodes),
                "Error": commands.spot_error(train, **MAP),
            }
        )


if __name__ == "__main__":
    places = {"": {}, "-workers": CLUSTER}
    cases = {
        over + name: partial(grids, over, where)
        for over in ("square", "range")
        for name, where in places.items()
    }
    harness.main(cases, __doc__)
