"""Trees over many rows, and windows that hold many neighbours: from an index, and streamed."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from support import assert_promise_kept, frame_of, prepare, score

from dasknw import KernelRegressor
from dasknw.engine.plan import make_plan
from dasknw.options import regression
from dasknw.routes.pairwise import costs, neighbors
from dasknw.routes.pairwise.routes import Pruned

PLANE = {"target": "y", "features": ["a", "b"], "bandwidth": 1.0}
ROUND = PLANE | {"kernel": "epanechnikov"}
PLACES = {
    "smooth": lambda rng, size: rng.normal(size=size),
    "lattice": lambda rng, size: rng.integers(9, size=size) / 10,
    "one point": lambda rng, size: rng.normal(size=size) * (rng.random((size[0], 1)) < 0.1),
    "many scales": lambda rng, size: 10.0 ** rng.uniform(-30, 30, size),
    "offset": lambda rng, size: 1e9 + rng.normal(size=size),
    "placeholders": lambda rng, size: np.where(rng.random(size) < 0.01, 1e90, rng.random(size)),
}


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def table(rng, rows, places="smooth"):
    frame = pd.DataFrame(PLACES[places](rng, (rows, 2)), columns=["a", "b"])
    shop = rng.choice(list("pqr"), rows, p=[0.85, 0.13, 0.02])
    return frame.assign(y=rng.normal(size=rows), shop=shop, day=rng.integers(50, size=rows))


@pytest.fixture(params=["indexed", "streamed"])
def check(request, monkeypatch):
    indexed = request.param == "indexed"
    if indexed:
        monkeypatch.setattr(costs, "trees", lambda work: 0)
    else:
        monkeypatch.setattr(Pruned, "_index_bytes", lambda work: np.inf)

    def check(train, query, route="pruned", every=1, **options):
        arguments = prepare(train, query, 2, route=route, **options)
        assert bool(make_plan(*arguments).indexed) == indexed
        assert_promise_kept(frame_of(*arguments)[::every], train, query[::every], **options)

    return check


@pytest.mark.parametrize("places", PLACES)
@pytest.mark.parametrize("k", [7, 3000])
def test_the_kth_neighbour_is_exact(check, rng, places, k):
    train, query = table(rng, 18_000, places), table(rng, 20, places)
    query.loc[:2, "a"] += [np.nan, -50, 1e3]
    check(train, query, **ROUND, neighbors=k)


@pytest.mark.parametrize("places", ["smooth", "lattice", "many scales"])
def test_a_search_ends_in_time_without_guesses(check, rng, monkeypatch, places):
    monkeypatch.setattr(neighbors, "_GUESSES", 1)
    check(table(rng, 2000, places), table(rng, 30, places), **ROUND, neighbors=700)


@pytest.mark.parametrize(
    "options",
    [
        {"by": ["shop"]},
        {"past_only": "day"},
        {"features": ["a", "b", "shop"], "bandwidth": {"a": 1.0, "b": 2.0, "shop": 0.0}},
        {"route": "moments", "degree": 1},
    ],
    ids=lambda options: str(*list(options)[:1]),
)
def test_many_neighbours_among_the_rows_that_could_weigh(check, rng, options):
    check(table(rng, 18_000), table(rng, 60), **ROUND | options, neighbors=900)


@pytest.mark.parametrize("places", ["smooth", "lattice", "one point", "offset"])
def test_equivalent_sources_fill_windows_of_any_size(check, rng, places):
    train, query = table(rng, 6000, places), table(rng, 30, places)
    check(train, query, "moments", **ROUND, degree=1, neighbors=2000)


def test_many_queries_return_in_order(check, rng):
    check(table(rng, 3000), table(rng, 18_000), every=450, **ROUND, by=["shop"], neighbors=5)


@pytest.mark.parametrize("places", ["smooth", "lattice"])
def test_many_neighbours_by_a_users_metric(rng, places):
    train, query = table(rng, 2000, places), table(rng, 12, places)
    options = ROUND | {"metric": lambda p, q: abs(p[0] - q[0]) + 2 * abs(p[1] - q[1])}
    result = score("auto", train, query, **options, neighbors=700)
    assert_promise_kept(result, train, query, **options, neighbors=700)


@pytest.mark.parametrize("far", [0, 1e3])
def test_products_in_a_tree_yield_to_distances_for_far_queries(check, rng, far):
    train, query = (table(rng, 9000).assign(c=rng.random(9000)) for _ in range(2))
    query.loc[0, "a"] += far
    check(train, query, every=300, **PLANE | {"features": list("abc"), "bandwidth": 0.05})


@pytest.mark.parametrize(("given", "warns"), [(1.0, True), ("1.0", True), (1, False), ("1", False)])
def test_one_is_a_row_and_says_so_if_it_looks_like_a_span(rng, caplog, given, warns):
    regression._warn_that_one_is_a_count.cache_clear()
    x, y = rng.random((49, 1)), rng.random(49)
    model = KernelRegressor(1, kernel="uniform", neighbors=given).fit(x, y)
    assert_array_equal(model.predict_frame(x).kernel_mass, 1)
    assert caplog.text.count("means one row") == warns
