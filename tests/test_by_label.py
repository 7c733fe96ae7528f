"""Routes that know no categories, on fits that have some."""

import numpy as np
import pandas as pd
import pytest
import support

from dasknw.engine.plan import make_plan
from dasknw.engine.scoring import execute, keep


def table(rows, seed):
    """The last two shops are rare, so their rows are weighed pair by pair."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.random((rows, 3)), columns=["a", "b", "y"])
    shops = rng.choice(list("pqrs"), rows, p=[0.6, 0.38, 0.01, 0.01])
    return frame.assign(shop=shops, level=2 * rng.integers(2, size=rows))


TRAIN, QUERY = table(3000, 0), table(400, 1).drop(columns="y")
QUERY.loc[:3, "shop"] = "r", "unseen", None, "p"
QUERY.loc[3, "a"] = 40.0
ROUTES = {"sorted": {"a": 0.05}, "multipole": {"a": 0.05, "b": 0.05}}


def options_for(widths):
    return {"target": "y", "features": list(widths), "bandwidth": widths, "kernel": "exponential"}


@pytest.mark.parametrize("factor", [0.3, 0.0])
@pytest.mark.parametrize("route", ROUTES)
def test_categories_and_levels_weigh_as_in_the_reference(route, factor):
    options = options_for(ROUTES[route] | {"shop": factor, "level": 0.5}) | {"ordinal": ["level"]}
    job = support.prepare(TRAIN, QUERY, route=route, **options)
    assert execute(make_plan(*job), keep).routes == {route, "pruned"}
    support.assert_promise_kept(support.frame_of(*job)[:16], TRAIN, QUERY[:16], **options)


def test_the_planner_takes_it_for_a_large_job():
    train, options = pd.concat([TRAIN] * 30), options_for({"a": 0.05, "shop": 0.3})
    planned = make_plan(*support.prepare(train, train, **options))
    assert [route.name for route in planned.routes] == ["sorted"]
