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


def test_a_classifier_draws_each_probability():
    axes = KernelClassifier(0.1).fit(X[["z"]], X.shop).plot()
    assert [each.get_text() for each in axes.get_legend().texts] == ["shop = a", "shop = b"]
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
