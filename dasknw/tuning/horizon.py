"""Checks, after tuning, that the queries lie where its validation assumed: among or after the rows.

Tuning itself never looks at them, so that its choice depends on the training rows alone.
"""

import json
import math

from dasknw.engine.run import Run
from dasknw.model.features import Feature
from dasknw.options import Regression
from dasknw.sources.base import Source
from dasknw.sources.ranges import ranges_of
from dasknw.tuning.validation import clock_of


def horizon_notices(run: Run, asked: Regression, validation: str, queries: Source) -> list[str]:
    """`asked` still holds the "auto"s that `validation` resolved."""
    # Only tasks can read a Dask collection.
    if asked.past_only or not queries.rows or queries.one_chunk_per_task:
        return []
    variables, notices = run.model.variables, []
    widths = variables.bandwidths(asked)
    lines = (f for f in variables.continuous if f.straight)
    tuned = [f for f in lines if not widths[f.name] or asked.neighbors == "auto"]
    if variables.recency and not variables.half_life(asked) and variables.recency not in tuned:
        tuned.append(variables.recency)
    for feature in tuned:
        name = feature.name
        start, end = run.model.training.ranges[name]
        if start == end:  # a constant has no window
            continue
        if validation != "forward" and _all_later(feature, queries, end):
            order = f" and past_only = {json.dumps(name)}, and keep it in `features`"
            order *= name != clock_of(variables, forward=True)
            notices.append(
                f"Every query lies beyond the training rows in {name!r}, but {validation!r} "
                "validation tuned the window for queries among them. If that column is a time, "
                f'set validation = "forward"{order}.'
            )
        by_default = not asked.validation and name == clock_of(variables, forward=False)
        if by_default and all(high <= end for _, high in ranges_of(feature, queries)):
            notices.append(
                f"No query is later than the training rows in {name!r}, but 'forward' "
                'validation tuned the window for forecasts. Set validation = "loo".'
            )
    return notices


def _all_later(feature: Feature, queries: Source, end: float) -> bool:
    latest = -math.inf
    for low, high in ranges_of(feature, queries):
        if low < end:
            return False
        latest = max(latest, high)
    return latest > end
