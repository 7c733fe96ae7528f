"""What share of a pass each of its tasks is, by the plan's estimates."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from dasknw.engine.plan import Plan
from dasknw.engine.stages import STAGES, FindNeighbors, Sum, Visit
from dasknw.executors.base import Executor, Ref
from dasknw.routes.base import READ_NANOSECONDS

WRITE_NANOSECONDS = 8 * READ_NANOSECONDS  # a query's values are read, and written with its results
_BUILD_NANOSECONDS = 60  # for each row of a summary or an index


class TaskCounter(Executor):
    """Counts tasks by stage, and runs none."""

    def __init__(self) -> None:
        self.tasks = Counter[str]()

    def submit(self, function: Callable[..., Any], *args: Any, stage: str = "") -> Ref:
        self.tasks[stage] += 1
        return stage


def task_sizes(plan: Plan, tasks: Counter[str]) -> dict[str, float]:
    """Return the share of one task of each stage. Most checks find nothing to do, so have none."""
    width, cost = plan.routes[0].fit.layout.width, sum(route.cost for route in plan.routes)
    cost -= (visiting := sum(route.visits.cost for route in plan.routes))
    rows, builds = plan.run.source.rows, bool(tasks["Summarising"] or tasks["Indexing"])
    reading = READ_NANOSECONDS * width * rows
    building = builds * min(_BUILD_NANOSECONDS * rows, 0.9 * cost)
    asking = (cost - building) / (1 + bool(tasks[FindNeighbors.label]))
    costs = {
        "Summarising": reading + building,
        "Indexing": reading + building,
        FindNeighbors.label: asking,
        Sum.label: asking + reading * (not builds),
        **{stage.label: visiting for stage in STAGES if isinstance(stage, Visit)},
        "Finishing": WRITE_NANOSECONDS * width * plan.queries.rows,
    }
    total = sum(each for stage, each in costs.items() if tasks[stage]) or 1
    return {stage: each / total / tasks[stage] for stage, each in costs.items() if tasks[stage]}
