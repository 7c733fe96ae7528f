"""A fitted estimator's pictures show its own predictions."""

import pickle

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from matplotlib.axes import Axes
from numpy.testing import assert_allclose
from sklearn.exceptions import NotFittedError

from dasknw import InputError, KernelClassifier, KernelRegressor

RNG = np.random.default_rng(0)
X = pd.DataFrame({"$x$": RNG.random(300), "z": RNG.random(300), "shop": RNG.choice([*"ab"], 300)})
Y = pd.DataFrame({"up": 3 * X["$x$"] + RNG.normal(0, 0.1, 300), "down": -5 * X.z})


@pytest.fixture(autouse=True)
def without_a_screen():
    pyplot.switch_backend("agg")
    yield
    pyplot.close("all")


@pytest.mark.parametrize("lazy", [False, True])
def test_a_curve_is_the_prediction_over_the_rows(lazy):
    rows = X[["$x$"]], Y.up
    model = KernelRegressor(0.1).fit(*(dd.from_pandas(each, 2) if lazy else each for each in rows))
    axes = model.plot()
    assert isinstance(axes, Axes)
    assert (axes.get_xlabel(), axes.get_ylabel()) == ("$x$", "up")
    assert not axes.xaxis.label.get_parse_math()
    *_, curve, dots = axes.lines
    assert_allclose(curve.get_ydata(), model.predict(curve.get_xdata()[:, None]), atol=1e-3)
    assert_allclose(np.sort(dots.get_ydata()), np.sort(Y.up))


def test_columns_a_target_and_axes_can_be_chosen():
    model = KernelRegressor({"$x$": 0.1, "z": 0.1, "shop": 0.5}).fit(X, Y)
    axes = model.plot()
    assert (axes.get_title(), len(axes.figure.axes)) == ("up", 2)  # a map and its colour bar
    assert model.plot(["z", "$x$"], target="down").get_ylabel() == "$x$"
    own = pyplot.subplots()[1]
    assert model.plot("z", target="down", ax=own) is own
    assert own.lines[-1].get_ydata()[96] == pytest.approx(-2.5, abs=0.3)
    assert "at $x$ = " in own.get_xlabel()
    assert [each.get_text() for each in model.plot("shop").get_xticklabels()] == ["a", "b"]
    for along, target, message in (
        ("zz", None, "Did you mean 'z'"),
        (["z", "shop"], None, "two of numbers or times"),
        (None, "dawn", "Did you mean 'down'"),
    ):
        with pytest.raises(InputError, match=message):
            model.plot(along, target=target)
    with pytest.raises(NotFittedError):
        KernelRegressor().plot()


def test_a_map_is_whole_across_the_date_line():
    places = pd.DataFrame({"lat": X.z - 17, "lon": (X["$x$"] * 4 + 358) % 360 - 180})
    model = KernelRegressor("30km", geo=["lat", "lon"]).fit(places, Y.up)
    for along in (None, "geo", ["lat", "lon"]):
        assert model.plot(along).get_xlim() == pytest.approx((178, 182), abs=0.1)


def test_slopes_far_from_the_rows_do_not_set_the_colours():
    corner = X[X["$x$"] + X.z < 1][["$x$", "z"]]
    target = np.sin(9 * corner.z) + np.random.default_rng(1).normal(0, 0.3, len(corner))
    [filled] = KernelRegressor(0.06, degree=1).fit(corner, target).plot().collections
    assert filled.zmin < filled.levels[0] < -0.9 < 0.9 < filled.levels[-1]
    peak = np.exp(-((X["$x$"] - X["$x$"][0]) ** 2 + (X.z - X.z[0]) ** 2) / 0.005)
    [filled] = KernelRegressor(0.03).fit(X[["$x$", "z"]], peak).plot().collections
    assert filled.levels[-1] > 0.75 * filled.zmax


@pytest.mark.parametrize("zone", [None, "Asia/Tokyo"])
def test_the_rows_of_a_daily_cycle_are_folded_onto_one_day_of_their_clock(zone):
    times = pd.date_range("2024-07-01", periods=240, freq="h", tz=zone)
    model = KernelRegressor("20min", periodic={"t": "1d"})
    axes = model.fit({"t": times}, 2.0 * (times.hour == 8)).plot()
    x, y = axes.lines[-1].get_data()
    assert {*pd.DatetimeIndex(x)[y == 2]} == {pd.Timestamp("2024-07-10 08:00", tz=zone)}
    assert axes.get_xlabel() == ("t (Asia/Tokyo)" if zone else "t")


def test_times_of_day_and_durations_are_drawn_in_seconds():
    clock = pd.DataFrame({"at": (pd.Timestamp(0) + pd.to_timedelta(X.z, "h")).dt.time})
    axes = KernelRegressor("5min").fit(clock, pd.to_timedelta(X.z, "min").rename("wait")).plot()
    assert (axes.get_xlabel(), axes.get_ylabel()) == ("at (seconds)", "wait (seconds)")
    assert_allclose(*(axes.lines[-1].get_xydata() / (60, 1)).T, atol=1e-3)


def test_a_decaying_mean_is_drawn_along_its_time():
    model = KernelRegressor(half_life={"z": 0.05}, by="shop").fit(X[["z", "shop"]], Y.down)
    axes = model.plot()
    z, curve = axes.lines[-1].get_data()
    shop = axes.get_xlabel().removeprefix("z\n(at shop = ")[0]
    assert_allclose(curve, model.predict({"z": z, "shop": [shop] * len(z)}), atol=1e-3)
    assert "z = the latest" in model.plot("shop").get_xlabel()
    model = KernelRegressor(0.1, half_life={"z": 0.05}).fit(X[["$x$", "z"]], Y.down)
    assert model.plot("z").lines[-1].get_ydata()[96] == pytest.approx(-2.5, abs=0.3)


def test_a_classifier_draws_each_probability():
    axes = KernelClassifier(0.1).fit(X[["z"]], X.shop.rename("_s")).plot()
    assert [each.get_text() for each in axes.get_legend().texts] == ["_s = a", "_s = b"]
    assert_allclose(axes.lines[1].get_ydata() + axes.lines[3].get_ydata(), 1)


def test_a_report_has_the_fit_and_its_tuning_and_replaces_only_a_report(tmp_path):
    model = pickle.loads(pickle.dumps(KernelRegressor().fit(X[["z"]], Y.down.rename("<b>"))))
    for _ in range(2):
        model.report(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert page.count("data:image/svg+xml") == 2
    assert "Choosing the bandwidth" in page
    assert "&lt;b&gt; <span>by z" in page
    (tmp_path / "notes.html").write_text("mine")
    with pytest.raises(InputError, match="did not write"):
        model.report(tmp_path / "notes.html")
    assert (tmp_path / "notes.html").read_text() == "mine"


def test_a_line_that_runs_on_past_its_rows_does_not_set_the_scale():
    rows = X[["z"]].assign(side=X.z > 0.6)
    y = np.random.default_rng(1).random(300)
    model = KernelRegressor(0.3, kernel="triangular", degree=1, by="side").fit(rows, y)
    low, high = model.plot("z").get_ylim()
    assert -3 < low < 0.5 < high < 4
