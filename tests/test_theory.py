"""Quick, seeded versions of the experiments in benchmarks/theory.py."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

SCRIPT = Path(__file__).parents[1] / "benchmarks/theory.py"
theory = SimpleNamespace(**runpy.run_path(str(SCRIPT)))


@pytest.fixture(scope="module")
def errors():
    return theory.consistency([1_000, 10_000, 100_000], rows_in_all=50_000, least_trials=12)


def test_interior_error_falls_as_rows_to_the_minus_four_fifths(errors):
    assert theory.rates(errors)["interior"] == pytest.approx(-0.8, abs=0.08)


def test_edges_converge_more_slowly_until_degree_one_mends_them(errors):
    rates = theory.rates(errors)
    assert rates["edge"] == pytest.approx(-0.4, abs=0.08)
    assert rates["edge, degree 1"] == pytest.approx(-0.8, abs=0.15)


def test_error_stays_unless_the_window_shrinks_and_fills(errors):
    # What is left is the squared bias of h = 0.05, and sigma^2 / (2 sqrt(pi) N h).
    assert errors["fixed h"].iloc[-1] == pytest.approx(4.6e-4, rel=0.2)
    assert errors["fixed N h"].tolist() == pytest.approx([0.0141] * 3, rel=0.15)


def test_windows_in_ten_dimensions_are_not_local():
    found = theory.windows([10], rows=20_000, trials=300).loc[10]
    for column in (0, 1):  # as measured, and by the formulas
        assert found.iloc[column::2].tolist() == pytest.approx([0.63, 0.79, 0.52], abs=0.012)


def test_bias_takes_over_the_error_of_the_nearest_neighbour():
    split = theory.peak([1, 10], trials=200)
    for truth in ("smooth", "sharp"):
        error, bias, variance = split.filter(like=truth).T.to_numpy()
        assert error == pytest.approx(bias + variance)
        assert error[0] < 1e-3
        assert bias[1] > 0.95
        assert variance[1] < 0.002


def test_least_squares_escapes_the_curse_when_the_truth_is_linear():
    errors = theory.linear([1, 10], trials=200)
    # The intercept is one more coefficient.
    assert errors["least squares"].tolist() == pytest.approx([1 + 2 / 500, 1 + 11 / 500], abs=0.003)
    assert errors["1-NN"][1] == pytest.approx(2, abs=0.1)
    assert errors["1-NN"][10] > 6
