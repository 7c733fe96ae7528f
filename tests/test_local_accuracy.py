"""A row costs accuracy only to the queries that it weighs in, however large its target is."""

import naive
import numpy as np
import pandas as pd
import pytest
import support
from numpy.testing import assert_allclose
from support import assert_matches_reference, assert_promise_kept

import dasknw
from dasknw.engine.plan import make_plan
from dasknw.engine.scoring import execute

ROWS = 1200
FILLS = [-9999.0, 1e9, 9.96921e36, -3.4e38, 1e200, -np.finfo(float).max]
SPREADS = ["prediction", "std_dev", "std_error"]
SETTINGS = [  # route, features, options
    ("direct", 2, {}),
    ("direct", 1, {"kernel": lambda u: max(1 - u, 0) ** 2}),
    ("pruned", 2, {}),
    ("pruned", 1, {"degree": 1}),
    ("pruned", 2, {"neighbors": 30, "kernel": "tricube"}),
    ("pruned", 1, {"kernel": "exponential", "past_only": "day"}),
    ("products", 2, {}),
    ("moments", 1, {"kernel": "tricube", "degree": 1}),
    ("moments", 2, {"kernel": "uniform", "by": ["shop"]}),
    ("multipole", 2, {}),
    ("cells", 1, {}),
    ("cells", 1, {"degree": 1}),
    ("cells", 2, {"by": ["shop"]}),
    ("files", 2, {}),
    ("estimator", 2, {}),
    ("sorted", 1, {"kernel": "tricube", "degree": 1}),
]
each_setting = pytest.mark.parametrize(
    "setting", SETTINGS, ids=lambda each: "-".join([each[0], str(each[1]), *each[2]])
)


def table(rng, rows):
    """The bandwidth is 1."""
    frame = pd.DataFrame({"a": rng.uniform(0, 12, rows), "b": rng.uniform(0, 4, rows)})
    return frame.assign(day=rng.integers(100, size=rows), shop=rng.integers(2, size=rows))


@pytest.mark.parametrize("seed", range(6))
@each_setting
def test_rows_without_weight_change_nothing(setting, seed):
    route, width, options = setting
    rng = np.random.default_rng([SETTINGS.index(setting), seed])
    clean, query = table(rng, ROWS), table(rng, 16).assign(day=100)
    offset, noise = rng.choice([0, 15, 1e8]), rng.choice([1, 1e-3])
    clean = clean.assign(
        y=offset + np.sin(clean.a) + rng.normal(0, noise, ROWS), w=rng.random(ROWS)
    )
    count = rng.choice([1, 20, 3 * ROWS])
    wild = table(rng, count).assign(y=FILLS[seed], w=1.0)
    wild["y"] *= rng.uniform(0.5, 1, count) if rng.random() < 0.5 else 1
    if "past_only" in options:
        wild["day"] += 100
    else:
        wild["a"] += 52 if options.get("kernel", "gaussian") == "gaussian" else 15
    options = options | {"target": "y", "features": ["a", "b"][:width], "weight": "w"}
    options |= {"bandwidth": 1.0, "interval": 0.9 if seed % 3 else None}

    both = pd.concat([clean, wild], ignore_index=True).sample(frac=1, random_state=seed)
    result = support.score(route, both, query, **options)
    assert_promise_kept(result, clean, query, **options)
    if options["interval"]:
        expected = naive.score(clean, query, **options)
        assert_allclose(result[SPREADS[1:]], expected[SPREADS[1:]], rtol=1e-5)


@pytest.mark.parametrize("shape", ["ramp", "step"])
@each_setting
def test_twelve_orders_of_magnitude_are_right_at_both_ends(setting, shape):
    route, width, options = setting
    rng = np.random.default_rng(0)
    train, query = table(rng, 2 * ROWS), table(rng, 25).assign(day=100)
    train["a"], query["a"] = train.a * 2, np.linspace(0, 24, 25)
    orders = train.a / 2 if shape == "ramp" else 12.0 * (train.a > 12.5)
    train["y"] = 10**orders * rng.lognormal(0, 0.1, len(train))
    options = options | {"target": "y", "features": ["a", "b"][:width], "interval": 0.9}
    result = support.score(route, train, query, bandwidth=1.0, **options)
    expected = naive.score(train, query, bandwidth=1.0, **options)
    assert_allclose(result[SPREADS], expected[SPREADS], rtol=1e-6)


@pytest.mark.parametrize("route", support.GAUSSIAN)
@pytest.mark.parametrize("fill", [9.96921e36, 1e308])
def test_a_fill_value_counts_in_full_where_it_has_weight(route, fill):
    x = np.arange(3000) / 100
    train = pd.DataFrame({"x": x, "y": np.r_[15 + np.sin(x[1:]), fill], "z": np.cos(x)})
    query = pd.DataFrame({"x": np.linspace(0, 30, 31)})
    options = {"target": ["y", "z"], "features": ["x"], "bandwidth": 1.0}
    result = support.score(route, train, query, **options)
    weights = np.exp(-((query.x.to_numpy()[:, None] - x) ** 2) / 2)
    weights /= weights.sum(axis=1, keepdims=True)
    assert_allclose(result.prediction_y, weights @ train.y, rtol=1e-7)
    assert_allclose(result.prediction_z, weights @ train.z, atol=1e-8)


@pytest.mark.parametrize("route", ["pruned", "cells"])
def test_one_fill_value_sends_only_its_neighbours_to_a_second_pass(route):
    rng = np.random.default_rng(0)
    train = pd.DataFrame({"x": rng.uniform(0, 200, 20_000), "y": rng.normal(size=20_000)})
    train.loc[0] = 200, 9.96921e36
    query = pd.DataFrame({"x": np.linspace(0, 150, 200)})
    options = {"target": "y", "features": ["x"], "bandwidth": 1.0, "interval": 0.9}
    plan = make_plan(*support.prepare(train, query, route=route, **options))
    assert execute(plan, lambda *_: None).recomputed == 0


@pytest.mark.parametrize("unit", [1e-200, 1e200])
def test_a_target_of_any_size_has_its_spread(unit):
    train, query = table(np.random.default_rng(0), 200), pd.DataFrame({"a": [3.0, 7.0]})
    options = {"target": "y", "features": ["a"], "bandwidth": 1.0, "interval": 0.9, "degree": 1}
    result = support.score("auto", train.assign(y=train.b * unit), query, **options)
    expected = naive.score(train.assign(y=train.b), query, **options)
    assert_allclose(result[SPREADS] / unit, expected[SPREADS], rtol=1e-6)


def test_the_spread_of_a_window_beside_a_large_value():
    y = np.array([1e9, 0.4, 0.9, 0.2, 0.7, 0.1, 1.2, 0.5, 0.3, 0.8, 0.6, 1.0])
    model = dasknw.KernelRegressor(2.0, kernel="uniform").fit(np.arange(12.0)[:, None], y)
    result = model.predict_frame([[5.0], [9.0]], interval=0.95)
    assert_allclose(result.std_dev, [y[3:8].std(ddof=1), y[7:].std(ddof=1)], rtol=1e-9)


def test_a_fill_value_that_arrives_one_night_spoils_no_cached_work(tmp_path):
    rng = np.random.default_rng(0)
    clean, query = table(rng, 6000).assign(y=rng.normal(15, 1, 6000)), table(rng, 20)
    options = {"target": "y", "features": ["a"], "bandwidth": 1.0, "interval": 0.9}
    query.to_parquet(tmp_path / "query.parquet")
    job = {name: tmp_path / name for name in ("output", "cache")}
    job |= {"train": support.write_parts(clean, tmp_path / "train", 3), "route": "cells"}
    for night, files_read in enumerate([3, 4, 1]):
        if night:
            wild = table(rng, 40).assign(a=55.0, y=-9.96921e36, day=night)
            wild.loc[0, ["a", "y"]] = np.nan  # or its footer would keep it from being read
            wild.to_parquet(tmp_path / "train" / f"wild-{night}.parquet")
        record = dasknw.score(query=tmp_path / "query.parquet", **job, **options)
        result = dasknw.read(job["output"]).drop(columns=query.columns)
        assert_promise_kept(result, clean, query, **options)
        assert record["train_files_read"] == files_read


HOMES = pd.DataFrame(np.random.default_rng(0).uniform(0, 10, (600, 2)), columns=["east", "area"])
HOMES["pool"] = (HOMES.east > 8) * (HOMES.index % 2) * 1.0
HOMES["y"] = 3 * HOMES.area + 50 * HOMES.pool


@pytest.mark.parametrize("route", support.PAIRWISE)
@pytest.mark.parametrize("features", [["east", "area", "pool"], ["pool", "east", "area"]])
def test_a_term_that_is_constant_in_a_window_costs_only_its_own_slope(route, features):
    query = pd.DataFrame({"east": [2.0, 2, 9], "area": [1.0, 9, 1], "pool": [0.0, 1, 1]})
    widths = {"east": 1.5, "area": np.inf, "pool": np.inf}
    options = {"features": features, "bandwidth": widths, "kernel": "biweight", "gradient": True}
    result = assert_matches_reference(route, HOMES, query, target="y", degree=1, **options)
    assert list(result.status) == ["reduced_degree", "reduced_degree", "ok"]
    assert_allclose(result.prediction, [3, 27, 53])
    assert_allclose(result.gradient_area, 3)
    assert_allclose(result.gradient_pool, [np.nan, np.nan, 50])


@pytest.mark.parametrize("route", support.LINEAR)
@pytest.mark.parametrize("degree", [1, 2])
def test_a_feature_that_follows_from_another_costs_only_its_own_slope(route, degree):
    train = HOMES.assign(feet=HOMES.area * 10.76 + 32, y=3 * HOMES.area**degree)
    options = {"features": ["area", "feet"], "bandwidth": {"area": 1.0, "feet": 12.0}}
    query = train.nsmallest(3, "area")
    result = assert_matches_reference(route, train, query, target="y", degree=degree, **options)
    assert set(result.status) == {"reduced_degree"}
    assert_allclose(result.prediction, query.y, atol=1e-6)


@pytest.mark.parametrize("way", [*support.LINEAR, *support.INTERFACES])
def test_a_target_of_zeros_and_ones_gives_probabilities(way):
    train, query = HOMES.assign(y=HOMES.east > 9), pd.DataFrame({"east": [7.0, 9, 10.5]})
    options = {"target": "y", "features": ["east"], "bandwidth": 1.0, "degree": 1}
    clipped = assert_matches_reference(way, train, query, **options).prediction
    plain = assert_matches_reference(way, train, query, family="gaussian", **options).prediction
    assert plain.max() > 1
    assert_allclose(clipped, plain.clip(0, 1))


@pytest.mark.filterwarnings("error:Skipped")
@pytest.mark.parametrize("way", [*support.LINEAR, *support.INTERFACES])
@pytest.mark.parametrize(("degree", "width"), [(0, np.inf), (0, "drop"), (1, "drop")])
def test_a_gap_in_an_ignored_feature_costs_nothing(way, degree, width):
    gaps = HOMES.index % 3 == 0
    train = HOMES.assign(area=HOMES.area.mask(gaps), kind=np.where(gaps, None, "flat"), void=None)
    query = train[:6].assign(kind=["barn", None] * 3).drop(columns="y")
    options = {"target": "y", "degree": degree, "gradient": True}
    widths = {"east": 1.0, "area": width, "kind": 1.0, "void": "drop"}
    result = support.score(way, train, query, features=list(widths), bandwidth=widths, **options)
    assert (result.pop("gradient_area") == 0).all()
    del result["gradient_void"]
    assert_promise_kept(result, train, query, features=["east"], bandwidth=1.0, **options)


@pytest.mark.filterwarnings("error:Skipped")
def test_a_feature_that_tuning_ignores_gives_back_its_rows():
    X = HOMES[["area"]].assign(constant=np.where(HOMES.index % 2, 1.0, np.nan))
    model = dasknw.KernelRegressor({"area": 1.0}).fit(X, HOMES.y)
    expected = naive.score(HOMES, X[:6], target="y", features=["area"], bandwidth=1.0)
    assert_allclose(model.predict(X[:6]), expected.prediction)


def test_a_group_of_light_rows_is_not_called_extrapolated():
    train = pd.DataFrame({"a": [0.0, 1.0] * 2, "y": [1.0, 2, 3, 4], "shop": list("ppqq")})
    train["w"] = [1e6, 1e6, 1, 1]
    query = pd.DataFrame({"a": [0.5, 0.5, 5.0], "shop": list("pqp")})
    options = {"target": "y", "features": ["a"], "by": ["shop"], "weight": "w", "bandwidth": 1.0}
    result = assert_matches_reference("direct", train, query, **options)
    assert result.status.tolist() == ["ok", "ok", "extrapolated"]
