"""Every route against the reference, for every option that it serves."""

import math
from fractions import Fraction

import naive
import numpy as np
import pandas as pd
import pytest
import support
from support import (
    COMPACT,
    GAUSSIAN,
    INTERFACES,
    LINEAR,
    PAIRWISE,
    SORTED,
    TAILED,
    assert_matches_reference,
)

from dasknw.engine.description import describe
from dasknw.engine.plan import make_plan
from dasknw.engine.scoring import execute, keep
from dasknw.errors import DasknwError, InputError
from dasknw.routes.pairwise import accumulators

SIZES = ("small", "medium", "large", "huge")
START = pd.Timestamp("2024-03-01")


def table(rows, seed):
    """Rows with a column of every kind, dense enough for summaries to be worth making."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.random((rows, 12)), columns=list("abcdefghijkl"))
    when = START + pd.to_timedelta(rng.integers(20 * 86400 * 10**9, size=rows))
    frame = frame.assign(
        count=rng.integers(12, size=rows),
        level=rng.integers(8, size=rows),
        hour=rng.uniform(0, 24, rows),
        lat=rng.uniform(59, 61, rows),
        lon=(rng.uniform(178, 182, rows) + 180) % 360 - 180,  # across the date line
        when=when,
        zoned=when.tz_localize("UTC").tz_convert("Asia/Tokyo").as_unit("ms"),
        day=when.date,
        wait=when - START,
        shop=rng.choice(["north", "south", "east"], rows),
        open=rng.random(rows) < 0.6,
        code=rng.choice([7, 70, 700], rows),
        size=rng.choice(SIZES, rows),
        w=rng.exponential(size=rows) * (rng.random(rows) < 0.9),
    )
    shape = np.sin(6 * frame.a) + frame.b * frame.c + np.cos(frame.hour / 24 * 2 * np.pi)
    trend = frame.wait.dt.days / 10 + frame.lat + frame["count"] / 6 + (frame.shop == "east")
    y = shape + trend + rng.normal(0, 0.3, rows)
    return frame.assign(y=y, z=1e3 * (frame.b - frame.a**2) + rng.normal(0, 50, rows))


TRAIN = table(3000, 0)
TRAIN.loc[::17, "y"] = np.nan
TRAIN.loc[::5, "z"] = np.nan
TRAIN.loc[[3, 400, 2999], "a"] = np.nan, np.inf, -np.inf
TRAIN.loc[8, ["shop", "w"]] = None
FEW = TRAIN[:150]  # for functions that run in the interpreter

QUERY = table(24, 1).drop(columns=["y", "z", "w"])
QUERY.loc[:3, "a"] = np.nan, np.inf, -0.2, 3.0
QUERY.loc[4:5, "shop"] = "west", None
QUERY.loc[6, list("abc")] = TRAIN.loc[1, list("abc")]
QUERY.loc[7, "when"] = START - pd.Timedelta(days=1)

LINE = {"features": ["a"], "bandwidth": 0.05}
PLANE = {"features": ["a", "b"], "bandwidth": {"a": 0.1, "b": 0.25}}
SPACE = {"features": ["a", "b", "c"], "bandwidth": 0.3}
TIME = {"features": ["when"], "bandwidth": {"when": "36h"}}
CLOCK = {"features": ["hour"], "bandwidth": 2.0, "periodic": {"hour": 24}}
GLOBE = {"features": ["lat", "lon"], "geo": ["lat", "lon"], "bandwidth": {"geo": "25km"}}
SHOPS = {"features": ["a", "shop"], "bandwidth": {"a": 0.05, "shop": 0.2}}
TIED = {"features": ["count", "level"], "bandwidth": 2.0}
ALL = {"gradient": True, "interval": 0.9}
BOTH = {"target": ["y", "z"]}
WEIGHED = {"weight": "w"}
ROUND = {"kernel": "epanechnikov"}
RECENT = {"half_life": {"when": "2d"}}
FLAT_AND_RECENT = {"kernel": "uniform", "half_life": {"day": "2d"}}
DAILY = {"periodic": {"when": "24h"}}


def widths(**bandwidth):
    return {"features": list(bandwidth), "bandwidth": bandwidth}


CASES = {
    "line": (GAUSSIAN, LINE),
    "plane": (GAUSSIAN + INTERFACES, PLANE),
    "space": (GAUSSIAN, SPACE),
    "twelve features": (GAUSSIAN[:3], {"features": list("abcdefghijkl"), "bandwidth": 0.4}),
    "narrow": (GAUSSIAN, PLANE | {"bandwidth": 0.002}),
    "broad": (GAUSSIAN, PLANE | {"bandwidth": 500.0}),
    "weights": (GAUSSIAN, PLANE | WEIGHED),
    "targets": (GAUSSIAN + INTERFACES, PLANE | BOTH),
    "groups": (GAUSSIAN + INTERFACES, PLANE | {"by": ["shop", "open"]}),
    "tied": (GAUSSIAN, TIED),
    "tied, all columns": (LINEAR, TIED | ALL | WEIGHED),
    "all columns": (LINEAR, PLANE | ALL | WEIGHED),
    "interval": (GAUSSIAN, PLANE | WEIGHED | {"interval": 0.9}),
    "ignored feature": (GAUSSIAN, widths(a=0.05, b=math.inf)),
    # Polynomials
    "linear line": (LINEAR, LINE | ALL | {"degree": 1}),
    "linear space": (LINEAR, SPACE | ALL | {"degree": 1}),
    "linear plane": (LINEAR + INTERFACES, PLANE | ALL | WEIGHED | BOTH | {"degree": 1}),
    "linear in an ignored feature": (PAIRWISE, widths(a=0.05, b=math.inf) | ALL | {"degree": 1}),
    "least squares": (PAIRWISE, PLANE | {"bandwidth": math.inf, "degree": 1}),
    "quadratic": (LINEAR, PLANE | ALL | WEIGHED | {"degree": 2}),
    "quadratic, narrow": (PAIRWISE, PLANE | ROUND | {"bandwidth": 0.025, "degree": 2}),
    # Kernels
    **{f"{kernel} line": (COMPACT, LINE | ALL | {"kernel": kernel}) for kernel in naive.COMPACT},
    **{
        f"{kernel} plane": (COMPACT, PLANE | {"kernel": kernel, "bandwidth": 0.4})
        for kernel in ["epanechnikov", "biweight", "uniform"]
    },
    "triangular line, sorted": (("sorted",), LINE | ALL | {"kernel": "triangular"}),
    "tricube plane": (PAIRWISE, PLANE | ALL | {"kernel": "tricube"}),
    "exponential": (TAILED, PLANE | ALL | {"kernel": "exponential"}),
    "inverse": (TAILED + INTERFACES, PLANE | ALL | WEIGHED | {"kernel": "inverse"}),
    "inverse square, tied": (TAILED, TIED | ALL | WEIGHED | {"kernel": "inverse_square"}),
    "inverse square, linear": (TAILED, PLANE | ALL | {"kernel": "inverse_square", "degree": 1}),
    "inverse, labels": (PAIRWISE, widths(count=2.0, a=0.1, shop=0.2) | {"kernel": "inverse"}),
    "inverse, neighbors": (PAIRWISE, PLANE | {"kernel": "inverse", "neighbors": 20}),
    "inverse, tied neighbors": (PAIRWISE, TIED | {"kernel": "inverse", "neighbors": 3}),
    "compact space": (COMPACT, SPACE | ROUND | {"bandwidth": 0.6}),
    "compact linear line": (COMPACT, LINE | ALL | {"kernel": "tricube", "degree": 1}),
    "compact linear plane": (COMPACT, PLANE | ALL | ROUND | WEIGHED | BOTH | {"degree": 1}),
    "compact groups": (COMPACT, PLANE | ROUND | {"by": ["shop"]}),
    "compact time": ((*COMPACT, "sorted"), TIME | ROUND),
    "compact clock": (COMPACT, CLOCK | ROUND),
    "compact lattice": (COMPACT, TIED | {"kernel": "uniform", "bandwidth": 5.0}),
    # Metrics
    "manhattan": (PAIRWISE, PLANE | ALL | {"metric": "manhattan"}),
    "chebyshev": (PAIRWISE, PLANE | ALL | ROUND | {"metric": "chebyshev"}),
    "minkowski": (PAIRWISE, PLANE | ALL | {"metric": "minkowski", "p": 3.0}),
    "cosine": (PAIRWISE, SPACE | ALL | {"metric": "cosine", "bandwidth": 0.02}),
    "cosine, zero vectors": (PAIRWISE, TIED | {"metric": "cosine", "bandwidth": 0.02}),
    "mahalanobis": (GAUSSIAN[:3], {"features": ["a", "hour"], "metric": "mahalanobis"}),
    "mahalanobis, linear": (PAIRWISE, SPACE | ALL | {"metric": "mahalanobis", "degree": 1}),
    # Kinds of feature
    "timestamps": (LINEAR + INTERFACES, TIME | ALL),
    "timestamps, linear": (LINEAR, TIME | ALL | {"degree": 1}),
    "zoned timestamps": (LINEAR, widths(zoned="36h") | ALL),
    "dates": (LINEAR + INTERFACES, widths(day="2d") | ALL),
    "durations": (LINEAR, widths(wait="36h", a=0.2) | ALL),
    "periodic": (LINEAR + INTERFACES, CLOCK | ALL),
    "periodic, linear": (LINEAR, CLOCK | widths(hour=3.0, a=0.2) | ALL | {"degree": 1}),
    "periodic, quadratic": (LINEAR, CLOCK | ALL | {"degree": 2}),
    "periodic time": (LINEAR, widths(when="2h") | ALL | {"periodic": {"when": "24h"}}),
    "geo": (LINEAR + INTERFACES, GLOBE | ALL),
    "geo, plain": (GAUSSIAN, GLOBE),
    "geo, linear": (LINEAR, GLOBE | ALL | {"degree": 1}),
    "labels": (LINEAR + INTERFACES, SHOPS),
    "labels, linear": (LINEAR, SHOPS | ALL | {"degree": 1}),
    "labels that must match": (LINEAR, widths(a=0.05, shop=0.0)),
    "labels that do not matter": (LINEAR, widths(a=0.05, shop=1.0)),
    "labels alone": (PAIRWISE, widths(shop=0.1, open=0.5)),
    "numbers as labels": (LINEAR, widths(a=0.05, code=0.3) | {"categorical": ["code"]}),
    "integer levels": (LINEAR, widths(a=0.1, level=0.4) | {"ordinal": {"level": ()}}),
    "text levels": (LINEAR + INTERFACES, widths(a=0.1, size=0.4) | {"ordinal": {"size": SIZES}}),
    "past": (SORTED + INTERFACES, TIME | {"past_only": "when"}),
    "past, not a feature": (PAIRWISE, LINE | {"past_only": "day", "by": ["shop"]}),
    "gap": (SORTED + INTERFACES, TIME | {"past_only": "when", "gap": "30.0001h"}),
    "gap in days": (PAIRWISE, LINE | {"past_only": "day", "by": ["shop"], "gap": "2d"}),
    "gap in numbers": (PAIRWISE, LINE | {"past_only": "count", "by": ["shop"], "gap": 3}),
    # Half-lives
    "half-life": (PAIRWISE + INTERFACES, LINE | RECENT),
    "half-life alone": (SORTED + INTERFACES, widths() | RECENT | {"by": ["shop"]}),
    "half-life on a feature": (SORTED, LINE | ALL | {"half_life": {"a": 0.03}}),
    "half-life on a flat window": (PAIRWISE, widths(day="3d") | ALL | FLAT_AND_RECENT),
    "half-life on an ignored feature": (SORTED, widths(when=math.inf) | ALL | RECENT),
    "half-life on a period": (PAIRWISE, widths(when="2h") | ALL | RECENT | DAILY),
    "half-life in the past": (SORTED, TIME | ALL | RECENT | {"past_only": "when"}),
    # Neighbours
    "a share of neighbors": (PAIRWISE + INTERFACES, PLANE | {"neighbors": 0.02, "by": ["shop"]}),
    "neighbors": (PAIRWISE + INTERFACES, PLANE | {"neighbors": 20}),
    "neighbors, all columns": (PAIRWISE, PLANE | ALL | ROUND | {"neighbors": 40}),
    "neighbors, linear": (PAIRWISE, LINE | ALL | ROUND | {"neighbors": 40, "degree": 1}),
    "neighbors that weigh": (PAIRWISE, widths(a=1.0, shop=0.0) | WEIGHED | {"neighbors": 9}),
    "neighbors by target": (PAIRWISE, PLANE | BOTH | {"neighbors": 5}),
    "neighbors in the past": (PAIRWISE, TIME | {"neighbors": 5, "past_only": "when"}),
    "neighbors, too few": (PAIRWISE, PLANE | {"neighbors": 10**9, "by": ["shop"]}),
    "neighbors at radius zero": (PAIRWISE, TIED | {"neighbors": 3}),
    "neighbors on the edge": (PAIRWISE, PLANE | ROUND | {"neighbors": 1}),
    "neighbors with ties": (PAIRWISE, TIED | {"neighbors": 50, "kernel": "uniform"}),
}


def options_of(case):
    return {"target": "y", "bandwidth": 0.4} | CASES[case][1]


def ways_of(*cases):
    return [(case, way) for case in cases for way in CASES[case][0]]


@pytest.mark.filterwarnings("ignore:.*[sS]kipp")
@pytest.mark.parametrize(("case", "way"), ways_of(*CASES))
def test_result_matches_the_reference(case, way):
    assert_matches_reference(way, TRAIN, QUERY, **options_of(case))


@pytest.mark.parametrize("tol", [0, 1e-4, 1e-2])
@pytest.mark.parametrize(
    ("case", "route"), ways_of("space", "twelve features", "linear line", "biweight plane")
)
def test_other_tolerances_are_met(case, route, tol):
    options = options_of(case) | {"tol": tol}
    if tol == 0 and route in ("products", "cells"):  # they cancel, or cut a series short
        with pytest.raises(InputError, match=f"route {route!r} cannot serve"):
            support.score(route, TRAIN, QUERY, **options)
        route = "auto"
    assert_matches_reference(route, TRAIN, QUERY, **options)


@pytest.mark.parametrize(("case", "route"), ways_of("space", "linear line", "biweight plane"))
def test_a_forced_route_answers_ordinary_queries_itself(case, route):
    plan = make_plan(*support.prepare(TRAIN, QUERY[8:], route=route, **options_of(case)))
    outcome = execute(plan, keep)
    assert outcome.routes == {describe(plan)["route"]} == {route}
    if plan.routes[0].needs_certifying:  # the others have no second pass to fall back on
        assert outcome.recomputed == 0


@pytest.mark.parametrize(
    ("route", "kernel", "far"), [("pruned", "exponential", 39), ("cells", "gaussian", 9)]
)
def test_a_query_that_a_route_cannot_certify_is_recomputed(route, kernel, far):
    """The slope of a tight cluster feels rows so distant that both routes leave them out."""
    a = np.r_[np.linspace(0, 1e-6, 100), np.linspace(far, far + 1, 100)]
    train, query = pd.DataFrame({"a": a, "y": 1.0 * (a > 1)}), pd.DataFrame({"a": [2e-5] * 400})
    options = {"target": "y", "features": ["a"], "bandwidth": 1, "degree": 1, "kernel": kernel}
    assert execute(
        make_plan(*support.prepare(train, query, route=route, **options)), keep
    ).recomputed
    support.assert_promise_kept(
        support.score(route, train, query, **options)[:2], train, query[:2], **options
    )


@pytest.mark.parametrize(
    ("route", "case"),
    [
        ("products", "manhattan"),
        ("products", "neighbors"),
        ("moments", "plane"),
        ("moments", "tricube plane"),
        ("cells", "exponential"),
        ("cells", "twelve features"),
        ("multipole", "past"),
        ("cells", "neighbors"),
        ("sorted", "past, not a feature"),
        ("sorted", "half-life on a flat window"),
    ],
)
def test_a_forced_route_refuses_what_it_cannot_serve(route, case):
    with pytest.raises(InputError, match=route):
        support.score(route, TRAIN, QUERY, **options_of(case))


def cauchy(u):
    return 1 / (1 + u * u)


def cosine_bell(u):
    if u >= 1:
        return 0.0
    return math.cos(math.pi * u / 2)


def ring(u):
    """Heaviest away from the query, so that no nearer row bounds a farther one."""
    return math.exp(-((u - 3) ** 2))


def rational(u):
    """Numba knows nothing of fractions."""
    return float(1 / (1 + Fraction(u) ** 4))


def stretched(p, q):
    return ((p[0] - q[0]) ** 2 + 4 * (p[1] - q[1]) ** 2) ** 0.5


def canberra(p, q):
    total = 0.0
    for axis in range(len(p)):
        if p[axis] != q[axis]:
            total += math.fabs(p[axis] - q[axis]) / (abs(p[axis]) + abs(q[axis]))
    return total


def vectorised(p, q):
    return np.sqrt(np.sum((p - q) ** 2))


def rational_distance(p, q):
    return float(sum(abs(Fraction(a) - Fraction(b)) for a, b in zip(p, q, strict=True)))


@pytest.mark.parametrize(
    "options",
    [
        {"kernel": cauchy},
        {"kernel": cauchy, "gradient": True},
        {"kernel": cauchy, "degree": 1, "neighbors": 10, **ALL},
        {"kernel": cosine_bell},
        {"kernel": ring},
        {"kernel": rational},
        {"metric": stretched},
        {"metric": stretched, "gradient": True},
        {"metric": stretched, "degree": 1, "neighbors": 10, **ALL},
        {"metric": canberra, **ROUND},
        {"metric": vectorised},
        {"metric": rational_distance},
        {"metric": rational_distance, "kernel": cauchy, "neighbors": 10},
    ],
    ids=lambda options: "-".join(getattr(v, "__name__", k) for k, v in options.items()),
)
def test_users_functions_match_the_reference(options):
    options = PLANE | {"target": "y", "bandwidth": 0.2} | options
    assert_matches_reference("auto", FEW, QUERY[:10], **options)


@pytest.mark.parametrize("way", INTERFACES)
def test_users_functions_pass_through_each_interface(way):
    options = PLANE | {"target": "y", "bandwidth": 0.2, "kernel": cauchy, "metric": stretched}
    assert_matches_reference(way, FEW.dropna()[3:], QUERY[:10], **options)


def test_closures_that_share_code_keep_their_own_values():
    def power(exponent):
        return lambda u: 1 / (1 + u**exponent)

    for exponent in (2.0, 6.0):
        assert_matches_reference("auto", FEW, QUERY, target="y", kernel=power(exponent), **PLANE)


def refuse(u):
    if u > 1:
        raise ValueError("too far for me")
    return 1.0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kernel": lambda u: 1 - u}, "kernel"),
        ({"kernel": lambda u: math.nan}, "kernel"),
        ({"kernel": lambda u: float(1 - Fraction(u))}, "kernel"),
        ({"metric": lambda p, q: p[0] - q[0]}, "metric"),
        ({"kernel": refuse}, "too far for me"),
        ({"metric": lambda p, q: refuse(9 * abs(p[0] - q[0]))}, "too far for me"),
    ],
)
def test_a_faulty_function_is_an_error_and_never_a_number(options, message):
    with pytest.raises((DasknwError, ValueError), match=message):
        support.score("auto", FEW, QUERY, target="y", **PLANE | {"bandwidth": 0.2} | options)


@pytest.mark.parametrize("column", ["prediction", "kernel_mass", "gradient_a", "std_error"])
def test_the_comparison_notices_a_small_fault(column):
    options = options_of("all columns")
    result = naive.score(TRAIN, QUERY, **options)
    support.assert_promise_kept(result, TRAIN, QUERY, **options)
    result.loc[10, column] *= 1 + (1e-8 if column == "prediction" else 1e-2)
    with pytest.raises(AssertionError):
        support.assert_promise_kept(result, TRAIN, QUERY, **options)


@pytest.mark.parametrize(("metric", "bandwidth"), [("euclidean", 0.7), ("cosine", 0.02)])
def test_hundreds_of_features_are_measured_in_a_loop(metric, bandwidth):
    rows = pd.DataFrame(np.random.default_rng(0).random((70, 201))).add_prefix("x")
    options = {"target": "x200", "features": list(rows)[:200], "kernel": "exponential"}
    assert_matches_reference(
        "direct", rows[5:], rows[:5], metric=metric, bandwidth=bandwidth, **options
    )


@pytest.fixture
def dealt(monkeypatch):
    """Every query is taken alone, with the rows across the lanes."""
    monkeypatch.setattr(accumulators, "_DEALT_ROWS", 0)
    monkeypatch.setattr(accumulators, "_FEW_LANES", math.inf)


@pytest.mark.filterwarnings("ignore:.*[sS]kipp")
@pytest.mark.parametrize(
    ("case", "route"),
    [
        ("narrow", "direct"),
        ("groups", "pruned"),
        ("linear line", "pruned"),
        ("biweight plane", "moments"),
        ("neighbors with ties", "pruned"),
    ],
)
def test_lone_queries_match_the_reference(case, route, dealt):
    assert_matches_reference(route, TRAIN, QUERY, **options_of(case))
