"""Neighbours in many features, which are found through a sieve of matrix products."""

import numpy as np
import pandas as pd
import pytest
from support import assert_promise_kept, frame_of, prepare

from dasknw.engine.plan import make_plan
from dasknw.routes.pairwise import costs, sieve
from dasknw.routes.pairwise.routes import Pruned

FEATURES = list("abcdefghijk")
NEAREST = {"target": "y", "features": FEATURES, "bandwidth": 1.0, "kernel": "uniform"}
PLACES = {
    "smooth": lambda rng, size: rng.normal(size=size),
    "lattice": lambda rng, size: rng.integers(2, size=size) / 10,
    "offset": lambda rng, size: 1e9 + rng.normal(size=size),
    "far clusters": lambda rng, size: rng.random(size) + 1e3 * (rng.random((size[0], 1)) < 0.3),
    "placeholders": lambda rng, size: np.where(rng.random(size) < 1e-3, 1e90, rng.random(size)),
}


def table(rng, rows, places):
    frame = pd.DataFrame(PLACES[places](rng, (rows, len(FEATURES))), columns=FEATURES)
    shop = rng.choice(list("pqr"), rows, p=[0.85, 0.149, 0.001])
    day, w = rng.integers(50, size=rows), rng.integers(3, size=rows) / 2
    return frame.assign(y=rng.normal(size=rows), shop=shop, day=day, w=w)


@pytest.fixture
def sifted(monkeypatch):
    """Return a list that gains the number of bundles in each walk through a sieve."""
    counts, sift = [], sieve.sift
    monkeypatch.setattr(sieve, "sift", lambda *given: counts.append(len(given[10])) or sift(*given))
    return counts


@pytest.fixture(params=["indexed", "streamed"])
def check(request, monkeypatch, sifted):
    indexed = request.param == "indexed"
    if indexed:
        monkeypatch.setattr(costs, "trees", lambda work: 0)
    else:
        monkeypatch.setattr(Pruned, "_index_bytes", lambda work: np.inf)

    def check(places="smooth", **options):
        rng, options = np.random.default_rng(0), NEAREST | {"neighbors": 5} | options
        train, query = table(rng, 3000, places), table(rng, 150, places)
        query.loc[:3, "a"] += [np.nan, -50, 1e7, 1e40]
        arguments = prepare(train, query, 2, route="pruned", **options)
        assert bool(make_plan(*arguments).indexed) == indexed
        assert_promise_kept(frame_of(*arguments)[:50], train, query[:50], **options)
        assert sifted

    return check


@pytest.mark.parametrize("places", PLACES)
def test_no_neighbour_is_lost(check, places):
    check(places)


@pytest.mark.parametrize(
    "options",
    [
        {"by": ["shop"], "weight": "w", "past_only": "day"},
        {"metric": "cosine", "kernel": "epanechnikov"},
    ],
    ids=["masks", "cosine"],
)
def test_rows_that_pass_are_weighed_as_ever(check, options):
    check(**options)


def test_many_neighbours_are_counted(check, monkeypatch):
    monkeypatch.setattr(sieve, "_LEAST_ROWS", 1)
    monkeypatch.setattr(sieve, "_PROBED", 64)
    check(neighbors=200)


@pytest.mark.parametrize(("spanned", "bundles"), [(11, 25), (1, 0)])
def test_an_index_sifts_once_and_only_where_its_tree_cannot_prune(
    monkeypatch, sifted, spanned, bundles
):
    monkeypatch.setattr(costs, "trees", lambda work: 0)
    rng = np.random.default_rng(0)
    train = table(rng, 6000, "smooth")
    train[FEATURES[spanned:]] *= 1e-6
    frame_of(*prepare(train, train[:200], route="pruned", **NEAREST, neighbors=5))
    assert sum(sifted) == bundles
