"""Cell summaries for places, periods and pasts: their values, their bounds and their reach."""

import tracemalloc

import lakes
import numpy as np
import pandas as pd
import pytest
import support
from support import assert_promise_kept

import dasknw
from dasknw.engine.plan import make_plan
from dasknw.engine.scoring import execute
from dasknw.model.fit import SLACK
from dasknw.model.sums import MASS, SHIFT, bound_column, sum_column
from dasknw.model.terms import Channel
from dasknw.routes.distinct import KeyTable, within
from dasknw.routes.pairwise.accumulators import Scan

START = pd.Timestamp("2026-03-01")


def table(rows, seed, lat=(-90, 90), lon=(-180, 180), days=(0, 60)):
    rng = np.random.default_rng(seed)
    heights = rng.uniform(*np.sin(np.radians(lat)), rows)
    frame = pd.DataFrame(
        {
            "lat": np.degrees(np.arcsin(heights)),
            "lon": (rng.uniform(*lon, rows) + 180) % 360 - 180,
            "hour": rng.uniform(0, 24, rows),
            "x": rng.random(rows),
            "level": rng.integers(6, size=rows),
            "shop": rng.choice(["a", "b"], rows),
            "time": START + pd.to_timedelta(rng.uniform(*days, rows), "D"),
        }
    )
    signal = heights + np.cos(np.radians(frame.lon)) + np.sin(frame.hour * np.pi / 12) + frame.x
    return frame.assign(y=signal + rng.normal(0, 0.5, rows), f=32 + 1.8 * frame.x)


def place(km, **more):
    features = ["lat", "lon", *more]
    return {"features": features, "geo": ["lat", "lon"], "bandwidth": {"geo": f"{km}km", **more}}


EARTH, ARCTIC = {}, {"lat": (80, 90)}
NORTH, EQUATOR = {"lat": (66, 69), "lon": (176, 184)}, {"lat": (-0.01, 0.01), "lon": (-0.01, 0.01)}
HOURS = {"periodic": {"hour": 24}}
CLOCK = HOURS | {"features": ["hour"]}
ALL = {"interval": 0.9, "gradient": True}
CASES = {
    "globe": (EARTH, place(500)),
    "globe, gradient": (EARTH, place(500) | ALL),
    "globe, linear": (EARTH, place(700) | ALL | {"degree": 1}),
    "globe, quadratic": (EARTH, place(450) | {"degree": 2}),
    "wider than the Earth": (EARTH, place(20_000)),
    "pole": (ARCTIC, place(80) | ALL | {"degree": 1}),
    "date line": (NORTH, place(15) | ALL | {"degree": 1}),
    "equator": (EQUATOR, place(0.1) | {"degree": 2}),
    "place, labels and groups": (
        NORTH,
        place(30, level=0.3) | {"ordinal": ["level"], "by": ["shop"]},
    ),
    "place and hour": (NORTH, place(60, hour=3.0) | HOURS),
    "narrow period": (EARTH, CLOCK | ALL | {"bandwidth": 0.1, "degree": 2}),
    "wide period": (EARTH, CLOCK | ALL | {"bandwidth": 30.0}),
    "period and line": (
        EARTH,
        HOURS | {"features": ["x", "hour"], "bandwidth": {"x": 0.05, "hour": 1.5}},
    ),
}


def awkward(where, rows=24):
    """Queries among the rows, with midnight, and on the globe the poles and the charts' seam."""
    query = table(rows, 1, **where).drop(columns="y")
    query.loc[:3, "hour"] = 0.0, 24.0, -1e-13, 71.9
    if where in (EARTH, ARCTIC):
        query.loc[:1, ["lat", "lon"]] = [90, 10], [89.99, -180]
    if where == EARTH:
        query.loc[2:5, ["lat", "lon"]] = [-90, 0], [45, 180], [-45.001, 540], [0, -179.999]
    return query


def outcome(train, query, **options):
    plan = make_plan(*support.prepare(train, query, route="cells", target="y", **options))
    return plan, execute(plan, lambda *_: None)


@pytest.mark.parametrize("case", CASES)
def test_cells_match_the_reference_and_certify_most_queries(case):
    where, options = CASES[case]
    train, query = table(20_000, 0, **where), awkward(where)
    support.assert_matches_reference("cells", train, query, target="y", **options)
    assert outcome(train, query, **options)[1].recomputed <= len(query) // 4


@pytest.mark.parametrize("tol", [1e-8, 1e-3])
@pytest.mark.parametrize(
    "case", ["globe, linear", "wider than the Earth", "date line", "wide period", "place and hour"]
)
def test_the_error_bounds_hold_where_errors_cannot_cancel(case, tol):
    where, options = CASES[case]
    spots = table(40, 2, **where)
    train, query = spots.loc[spots.index.repeat(50)], table(400, 3, **where)
    run, candidates, queries = support.prepare(
        train, query, 1, route="cells", target="y", tol=tol, **options
    )
    [route] = make_plan(run, candidates, queries).routes
    fit, exact = route.fit, run.model.fits(candidates[0].model_copy(update={"tol": 0}))[0]
    batches = list(run.source.chunks(len(train))[0].read(fit.encoder.train_columns, len(train)))
    asked = fit.encoder.queries(
        list(queries.chunks(400)[0].read(fit.encoder.query_columns, 400)), False
    )
    summariser, pairs = route.summariser(0), Scan(exact, asked)
    summariser.add(route.encoder.rows(batches))
    pairs.add(exact.encoder.rows(batches))
    parts = [route.evaluate(summariser.state, asked, slab) for slab in range(route.slabs)]
    found, truth = sum(part.values for part in parts), pairs.state.values
    assert len(summariser.state.keys) and not found[:, SHIFT].any()
    for term in (term for term in fit.signature.terms if not term.channel.power):
        column, power = sum_column(fit.signature, term), term.channel.weights
        value = truth[:, column] * 2.0 ** (truth[:, SHIFT] * power)
        bound = found[:, bound_column(fit.signature, Channel(power))]
        bound = bound * SLACK ** max(len(term.monomial) - fit.bounded_order, 0)
        rounding = 1e-12 * (truth[:, MASS] * 2.0 ** truth[:, SHIFT]) ** power  # of the coordinates
        assert (abs(found[:, column] - value) <= bound + rounding).all(), term


def test_strays_far_from_a_regional_grid_count():
    strays = pd.concat([table(40, 4, lat=(89.9, 90)), table(40, 5, **EQUATOR)])
    train = pd.concat([table(20_000, 0, **NORTH), strays], ignore_index=True)
    query = pd.concat([awkward(NORTH, 6), strays[::10].drop(columns="y")])
    assert outcome(train, query, **place(15))[0].routes[0].grid.charts == 1
    support.assert_matches_reference("cells", train, query, target="y", **place(15))


RECENT = place(15) | {"past_only": "time", "half_life": {"time": "7d"}}


@pytest.mark.parametrize(
    ("days", "options", "recomputed"),
    [
        ((60, 61), {}, 0),
        ((60, 61), {"interval": 0.9, "degree": 1}, 0),
        ((9000, 9001), {}, 0),  # every weight underflows, but not their ratios
        ((30, 59), {}, 12),
        ((30, 59), {"past_only": None}, 12),
        ((60, 61), {"gap": "2d"}, 12),
    ],
)
def test_a_past_costs_nothing_where_queries_follow_the_rows(days, options, recomputed):
    train = table(20_000, 0, **NORTH)
    query = table(12, 1, lat=(67, 68), lon=(179, 181), days=days).drop(columns="y")
    support.assert_matches_reference("cells", train, query, target="y", **RECENT | options)
    assert outcome(train, query, **RECENT | options)[1].recomputed == recomputed


@pytest.mark.parametrize(("days", "summarised"), [((60, 61), True), ((0, 60), False)])
def test_the_planner_looks_at_when_the_queries_are(days, summarised):
    train, query = table(200_000, 0, **NORTH), table(20_000, 1, **NORTH, days=days)
    [route] = make_plan(*support.prepare(train, query, target="y", **RECENT)).routes
    assert (route.name == "cells") == summarised


def test_last_nights_summaries_are_rescaled(tmp_path):
    parts, options = [], RECENT | {"target": "y", "route": "cells"}
    for night in range(3):
        parts.append(table(8000, night, **NORTH, days=(10 * night, 10 * night + 10)))
        lakes.write(tmp_path / "train" / f"{night}.parquet", **parts[-1])
        query = table(8, 9, lat=(67, 68), lon=(179, 181), days=(10 * night + 10, 10 * night + 11))
        query.drop(columns="y").to_parquet(tmp_path / "query.parquet")
        paths = {name: str(tmp_path / name) for name in ("train", "output", "cache")}
        record = dasknw.score(query=str(tmp_path / "query.parquet"), **paths, **options)
        assert record["train_files_read"] == 1
        result = pd.read_parquet(tmp_path / "output")[["prediction", "status", "kernel_mass"]]
        assert_promise_kept(result, pd.concat(parts), query, target="y", **RECENT)


@pytest.mark.parametrize("degree", [1, 2])
@pytest.mark.parametrize("widths", [{"x": 0.05, "f": 0.09}, {"x": 0.05, "level": 0.1}])
@pytest.mark.parametrize("route", ["cells", "pruned"])
def test_a_reduced_fit_is_certified_from_the_same_sums(route, widths, degree):
    train, query = table(20_000, 0), table(100, 1).query("0.2 < x < 0.8")
    options = {"target": "y", "features": list(widths), "bandwidth": widths, "degree": degree}
    support.assert_matches_reference(route, train, query[:10], **options)
    plan = make_plan(*support.prepare(train, query, route=route, **options))
    assert execute(plan, lambda *_: None).recomputed <= len(query) // 10


def line(rows, seed, span=60):
    rng = np.random.default_rng(seed)
    return pd.DataFrame({"x": rng.random(rows) * span, "y": rng.normal(size=rows)})


def test_a_period_of_many_digits_wraps_large_values_exactly():
    train, query = (line(rows, rows, 20).eval("x = x + 1.7e9") for rows in (4000, 20))
    options = {"target": "y", "features": ["x"], "periodic": {"x": 2 * np.pi}, "bandwidth": 0.05}
    found, exact = (support.score(way, train, query, **options) for way in ("cells", "direct"))
    np.testing.assert_allclose(found.prediction, exact.prediction, 0, 1e-8)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_the_pole_of_the_second_chart_has_a_gradient():
    query = table(2, 1).assign(lat=0.0, lon=[0.0, 180.0]).drop(columns="y")
    support.assert_matches_reference(
        "cells", table(20_000, 0), query, target="y", **place(1000) | ALL
    )


@pytest.mark.parametrize("half_lives", [535, 1070])
def test_summaries_rescaled_past_underflow_are_not_trusted(tmp_path, half_lives):
    """A row dated far ahead sets the scale of the cached summaries, and is then withdrawn."""
    train, options = table(8000, 0, **NORTH), RECENT | {"interval": 0.9, "degree": 1}
    query = table(8, 9, lat=(67, 68), lon=(179, 181), days=(60, 61)).drop(columns="y")
    query.to_parquet(tmp_path / "query")
    paths = {name: str(tmp_path / name) for name in ("train", "query", "output", "cache")}
    lakes.write(tmp_path / "train" / "0.parquet", **train)
    stray = tmp_path / "train" / "1.parquet"
    lakes.write(stray, **train[:1].assign(time=START + pd.Timedelta(days=60 + 7 * half_lives)))
    dasknw.score(**paths, target="y", route="cells", **options)
    stray.unlink()
    dasknw.score(**paths, target="y", route="cells", **options)
    result = pd.read_parquet(tmp_path / "output").drop(columns=query.columns)
    assert_promise_kept(result, train, query, target="y", **options)


def test_a_huge_target_counts_from_thirty_bandwidths_away():
    train, query = line(10_000, 0), pd.DataFrame({"x": np.arange(25.0, 40.0)})
    train.loc[train.x < 1, "y"] = 1e300
    weights = np.exp(-((query.x.to_numpy()[:, None] - train.x.to_numpy()) ** 2) / 2)
    found = support.score("cells", train, query, target="y", features=["x"], bandwidth=1.0)
    expected = weights @ train.y / weights.sum(axis=1)
    np.testing.assert_allclose(found.prediction, expected, 1e-6, 1e-8)


@pytest.mark.parametrize(
    "options", [{"bandwidth": 1e308}, {"bandwidth": 1e-200, "periodic": {"x": 1e200}}]
)
def test_the_planner_passes_over_a_grid_that_floats_cannot_hold(options):
    rows = line(4000, 0)
    [route] = make_plan(*support.prepare(rows, rows, target="y", features=["x"], **options)).routes
    assert route.name != "cells"


def test_the_search_near_marks_lists_few_cells_in_many_axes():
    rng = np.random.default_rng(0)
    marks = rng.uniform(0, 1000, (500, 8))
    points = np.vstack([marks + rng.uniform(-1, 1, marks.shape), marks + 2000])
    within(points[:1], marks[:1], np.ones(8))  # compiles
    tracemalloc.start()
    found, peak = within(points, marks, np.ones(8)), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found[:500].all() and not found[500:].any() and peak < 1e7


def test_keys_keep_their_numbers_in_a_box_and_outside_it():
    rng, keys = np.random.default_rng(0), KeyTable(np.array([0, 0.1, 0.25]))
    for shift in (0, 0, 0.7, 0):
        points = rng.normal(shift, 0.4, (3, 20_000))
        points[0] = rng.choice([0, 1, 0.5], 20_000, p=[0.5, 0.49, 0.01])
        points[1, :3] = 1e300, -50, -0.0
        numbers = keys.number(points)
        assert ([points[0], *np.floor(points[1:] * [[10], [4]])] == keys.keys[numbers].T).all()
    assert keys._box and len(np.unique(keys.keys, axis=0)) == len(keys.keys)


def test_many_queries_leave_no_row_loose_and_lonely_ones_are_recomputed():
    train, query = table(3000, 0), table(60_000, 1)[["x", "hour"]]
    query.loc[:9, "x"] = np.linspace(1, 1.2, 10)
    options = {"features": ["x", "hour"], "bandwidth": {"x": 0.015, "hour": 0.4}}
    plan, done = outcome(train, query, **options)
    assert plan.routes[0].grid.least == 1 and 0 < done.recomputed < 600
    found = support.score("cells", train, query, target="y", **options)
    assert_promise_kept(found[:100], train, query[:100], target="y", **options)


def test_loose_rows_that_are_left_out_do_not_matter():
    """One heavy stray lies at every distance from queries that have plenty of rows."""
    train = pd.concat([line(8000, 0, 20), pd.DataFrame({"x": [24.0], "y": [5.0], "w": [1e4]})])
    train, query = train.fillna(1.0), pd.DataFrame({"x": np.arange(0, 25, 0.25)})
    options = {"features": ["x"], "bandwidth": 1.0, "weight": "w"}
    support.assert_matches_reference("cells", train, query, target="y", **options)


def test_queries_past_the_edge_get_a_finer_grid():
    train, inside = line(100_000, 0, 20), line(2000, 1, 20).drop(columns="y")
    past, options = inside / 7 + 20, {"features": ["x"], "bandwidth": 1.0, "degree": 1}
    (usual, _), (fine, done) = (outcome(train, query, **options) for query in (inside, past))
    assert fine.routes[0].grid.error < usual.routes[0].grid.error / 100 and not done.recomputed
    found = support.score("cells", train, past, target="y", **options)
    assert_promise_kept(found[:20], train, past[:20], target="y", **options)
