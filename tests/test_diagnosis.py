import json

import numpy as np
import pandas as pd
import pytest
from scipy.spatial import KDTree

import dasknw
from dasknw.cli import main


@pytest.fixture
def diagnose(tmp_path):
    def run(train, query=None, **options):
        train.to_parquet(tmp_path / "train.parquet", row_group_size=max(len(train) // 3, 1))
        if query is not None:
            query.to_parquet(options.setdefault("query", tmp_path / "query.parquet"))
        options = {"target": "y", "features": [n for n in train if n[0] == "x"]} | options
        return dasknw.diagnose(train=tmp_path / "train.parquet", **options)

    return run


def cube(rows, dimensions, truth, noise=0.3):
    rng = np.random.default_rng(5)
    x = rng.random((dimensions, rows))
    return pd.DataFrame(x.T).add_prefix("x").assign(y=rng.normal(truth(x), noise))


def wiggly(rows=2000, noise=0.3):
    return cube(rows, 1, lambda x: np.sin(20 * x[0]), noise)


def rmse(errors, weights=None):
    return np.sqrt(np.average(np.square(errors), weights=weights))


def left_out_residuals(design, y, weights):
    hat = design @ np.linalg.pinv(design * weights[:, None] ** 0.5) * weights**0.5
    return (y - hat @ y) / (1 - np.diag(hat))


def test_a_wiggly_curve_has_no_warning(diagnose):
    found = diagnose(wiggly())
    assert found["warnings"] == []
    assert found["verdict"].startswith("Local regression suits this data.")
    expected = {"kernel": 0.3, "nearest_neighbor": 0.3 * 2**0.5, "linear": 0.75, "mean": 0.76}
    assert found["holdout_rmse"] == pytest.approx(expected, rel=0.05)


def test_twenty_features_and_a_linear_truth_point_to_least_squares(diagnose):
    found = diagnose(cube(400, 20, lambda x: x.sum(axis=0)))
    assert found["verdict"].startswith("Least squares suits this data better")
    assert "Use least squares" in found["warnings"][0]
    assert found["holdout_rmse"]["linear"] == pytest.approx(0.31, rel=0.1)
    assert found["holdout_rmse"]["kernel"] > 0.8
    assert found["spacing"]["density"] == pytest.approx(400 ** (1 / 20))
    assert any("curse of dimensionality" in warning for warning in found["warnings"])


def test_idle_features_with_wide_windows_are_no_curse(diagnose):
    widths = {f"x{axis}": 1 for axis in range(20)} | {"x0": 0.01}
    found = diagnose(cube(1000, 20, lambda x: np.sin(20 * x[0])), bandwidth=widths)
    assert found["window"]["uniform_span"] > 0.8
    assert found["warnings"] == []


@pytest.mark.parametrize(("rows", "margin"), [(100, 1e-4), (1000, 2e-3)])
def test_each_error_is_that_of_leaving_one_row_out(diagnose, rows, margin):
    train = cube(rows, 2, lambda x: np.sin(6 * x[0]) + x[1])
    train = train.assign(x1=train.x1 * 100, w=np.linspace(1, 3, rows))
    found = diagnose(train, weight="w", bandwidth={"x0": 0.1, "x1": 20})

    x, y, w = train[["x0", "x1"]].to_numpy(), train.y.to_numpy(), train.w.to_numpy()
    kernel = np.exp(-0.5 * (((x[:, None] - x) / [0.1, 20]) ** 2).sum(axis=2)) * w
    np.fill_diagonal(kernel, 0)
    in_ball = x / x.std(axis=0) / 2
    distance, nearest = (each[:, 1] for each in KDTree(in_ball).query(in_ball, 2))
    design = np.c_[np.ones(rows), x]
    expected = {
        "kernel": rmse(kernel @ y / kernel.sum(axis=1) - y, w),
        "nearest_neighbor": rmse(y[nearest] - y, w),
        "linear": rmse(left_out_residuals(design, y, w), w),
        "mean": rmse(left_out_residuals(design[:, :1], y, w), w),
    }
    assert found["holdout_rmse"] == pytest.approx(expected, rel=margin)
    assert found["spacing"]["nearest_row"] == pytest.approx(np.sort(distance)[rows // 2 - 1])


def test_uniform_data_matches_the_yardsticks(diagnose):
    rng = np.random.default_rng(6)
    found = diagnose(cube(5000, 2, lambda x: np.sin(9 * x[0])), bandwidth=0.03)
    window, side = found["window"], 0.03 * 2 * np.pi**0.5
    assert window["share_of_rows"] == pytest.approx(side**2, rel=0.1)
    assert window["span"] == pytest.approx({"x0": side, "x1": side}, rel=0.01)
    assert window["uniform_span"] == pytest.approx(side, rel=0.05)
    assert window["rows_to_halve"] == 20_000
    assert found["support"]["near_edge"] == pytest.approx(1 - 0.94**2, abs=0.015)

    disc = np.sqrt(rng.random(5000)) * np.exp(2j * np.pi * rng.random(5000))
    train = pd.DataFrame({"x0": 7 * disc.real, "x1": disc.imag, "y": abs(disc)})
    spacing = diagnose(train, bandwidth=0.1)["spacing"]
    assert spacing["uniform_nearest_row"] == pytest.approx((1 - 2 ** (-1 / 5000)) ** 0.5)
    assert spacing["nearest_row"] == pytest.approx(spacing["uniform_nearest_row"], rel=0.05)


def test_bias_and_variance_follow_their_formulas_and_flag_a_wide_window(diagnose):
    found = diagnose(wiggly(5000), bandwidth=0.03)
    split = found["bias_variance"]
    assert split["noise"] == pytest.approx(0.09, rel=0.06)
    for point in split["curve"]:
        h = 0.03 * point["multiple"]
        assert point["variance"] == pytest.approx(0.09 / (5000 * h * 2 * np.pi**0.5), rel=0.25)
        bias = (1 - np.exp(-200 * h**2)) ** 2 / 2
        assert point["squared_bias"] == pytest.approx(bias, rel=0.25, abs=0.002)
    [warning] = found["warnings"]
    assert warning.startswith("The window is too wide")


@pytest.mark.parametrize("family", [None, "poisson"])
def test_queries_too_far_for_a_slope_are_unsupported_too(diagnose, family):
    train, query = wiggly(300).eval("y = abs(y)"), pd.DataFrame({"x0": [0.2, 0.5, 0.7, 500]})
    found = diagnose(train, query, bandwidth=0.05, degree=1, family=family)
    assert found["support"]["unsupported"] == 0.25


def test_no_part_of_the_error_is_negative_where_windows_hold_a_row_or_two(diagnose):
    found = diagnose(cube(300, 3, lambda x: x.sum(axis=0)), bandwidth=0.08, degree=1)
    for point in found["bias_variance"]["curve"]:
        assert 0 <= point["variance"] <= point["error"]
        assert 0 <= point["squared_bias"] <= point["error"]


def test_prices_that_scatter_by_their_size_are_pointed_to_the_logarithm(diagnose):
    train = cube(1000, 1, lambda x: 6 * x[0] ** 12)
    [warning] = (
        each
        for each in diagnose(train.eval("y = exp(y)"), bandwidth=0.01)["warnings"]
        if each.startswith("Outliers")
    )
    assert "logarithm" in warning


def test_two_classes_share_one_verdict(diagnose):
    train = wiggly(300)
    found = diagnose(train.assign(y=np.where(train.y > 0, "up", "down")), bandwidth=0.02)
    assert found["verdict"].startswith("Local regression suits")
    assert found["verdict"].count("Local regression") == 1


def test_queries_without_support_are_counted(diagnose):
    query = pd.DataFrame({"x0": [0.5] * 5 + [0.001, 3, 4, None, None]})
    found = diagnose(wiggly(), query, bandwidth=0.01)
    shares = {"of": "queries", "near_edge": 0.3, "unsupported": 0.2, "missing_feature": 0.2}
    assert found["support"] == shares
    assert [warning[:18] for warning in found["warnings"]] == ["20% of the queries"] * 2


def test_each_target_has_its_own_verdict(diagnose):
    train = wiggly().assign(noise=np.random.default_rng(7).normal(size=2000), flat=4.0)
    found = diagnose(train, target=["y", "noise", "flat"], bandwidth=0.01)
    assert found["holdout_rmse"] == found["targets"]["y"]["holdout_rmse"]
    assert found["targets"]["noise"]["holdout_rmse"]["mean"] == pytest.approx(1, rel=0.05)
    assert [warning[:20] for warning in found["warnings"]] == [
        "noise: The plain mea",
        "flat: The target is ",
    ]


def test_times_are_judged_forward_with_a_plane_for_each_group(diagnose):
    day, shop = np.tile(np.arange(200), 2), np.repeat(["a", "b"], 200)
    train = pd.DataFrame({"x": pd.Timestamp("2024-01-01") + pd.to_timedelta(day, "D"), "s": shop})
    found = diagnose(train.assign(y=np.where(shop == "a", day, -day)), by="s", bandwidth="3d")
    assert found["validation"] == "forward"
    assert found["holdout_rmse"]["linear"] == pytest.approx(0, abs=1e-6)
    assert found["holdout_rmse"]["nearest_neighbor"] == pytest.approx(1)
    assert found["holdout_rmse"]["mean"] == pytest.approx(rmse(np.arange(101, 201) / 2), rel=0.01)


def test_a_repeated_feature_does_not_break_least_squares(diagnose):
    train = cube(500, 1, lambda x: 3 * x[0]).eval("x1 = 2 * x0")
    assert diagnose(train, bandwidth=0.1)["holdout_rmse"]["linear"] == pytest.approx(0.3, rel=0.1)


def test_a_table_too_large_to_hold_is_streamed_on_a_cluster(diagnose, cluster):
    found = diagnose(wiggly(250_000), bandwidth=0.004, scheduler=cluster)
    assert (found["train_rows"], found["held_out"], found["warnings"]) == (250_000, 10_000, [])
    expected = {"kernel": 0.3, "nearest_neighbor": 0.3 * 2**0.5, "linear": 0.75, "mean": 0.76}
    assert found["holdout_rmse"] == pytest.approx(expected, rel=0.03)


def test_too_few_rows_are_refused(diagnose):
    with pytest.raises(dasknw.InputError, match="Too few rows"):
        diagnose(wiggly(2), bandwidth=1)


def test_the_command_prints_words_or_json(tmp_path, capsys):
    wiggly().to_parquet(train := str(tmp_path / "train.parquet"))
    command = ["diagnose", "--train", train, "--target=y", "--features=x0", "--bandwidth=0.01"]
    assert main([*command, "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert main(command) == 0
    text = capsys.readouterr().out
    assert f"least squares      {found['holdout_rmse']['linear']:.4g}" in text
    assert "Verdict: Local regression suits this data." in text
    assert "Warning" not in text
