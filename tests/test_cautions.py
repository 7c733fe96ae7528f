"""Options that are valid, but can hardly be what was meant."""

import numpy as np
import pandas as pd
import pytest

import dasknw


@pytest.mark.parametrize(
    "options",
    [
        {"bandwidth": "6m"},
        {"bandwidth": {"t": "6m"}},
        {"bandwidth": "90d", "past_only": "t", "gap": "3m"},
        {"half_life": {"t": "3m"}},
    ],
)
@pytest.mark.parametrize(("step", "warnings"), [("MS", 1), ("D", 1), ("h", 0), ("1501min", 0)])
def test_minutes_for_times_that_are_days_apart_get_a_warning(options, step, warnings, caplog):
    times = pd.date_range("2024-03-20", periods=20, freq=step, tz="Europe/London")
    dasknw.KernelRegressor(**options).fit(pd.DataFrame({"t": times}), np.arange(20))
    assert caplog.text.count("means minutes") == warnings
