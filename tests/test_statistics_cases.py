"""Published results of R's lowess, loess and glm, nprobust, rdrobust, mgwr and NumPy."""

import json
from pathlib import Path

import naive
import pandas as pd
import pytest
import support
from naive import coefficients, likelihood
from numpy.testing import assert_allclose

FOLDER = Path(__file__).parents[2] / "shared" / "data" / "statistics"
CASES = sorted(path.parent.name for path in FOLDER.glob("*/case.json")) or [None]

pytestmark = pytest.mark.skipif(not FOLDER.exists(), reason=f"no reference results in {FOLDER}")


def load(name):
    """Return the training rows, the queries, the columns to match and the options."""
    case = json.loads((FOLDER / name / "case.json").read_text())
    train, query, expected = (
        pd.read_csv(FOLDER / name / f"{part}.csv") for part in ("train", "query", "expected")
    )
    options = {key: case[key] for key in case.keys() - {"source", "peer", "notes", "checked_to"}}
    return train, query, expected, options | {"features": [f["name"] for f in case["features"]]}


def assert_matches(result, expected):
    for name, values in expected.items():
        if name == "std_error":  # peers differ in their factors for small samples
            assert 0.8 < (result[name] / values).median() < 1.2
        else:
            assert_allclose(result[name], values, 0, 1e-7 * abs(values).max(), err_msg=name)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(("way", "files"), [("estimator", 1), ("files", 1), ("files", 5)])
def test_dasknw_matches(name, way, files):
    train, query, expected, options = load(name)
    assert_matches(support.score(way, train, query, files, **options), expected)


@pytest.mark.parametrize("name", CASES)
def test_the_naive_reference_matches(name):
    train, query, expected, options = load(name)
    reference = coefficients if "regressors" in options else naive
    reference = likelihood if "family" in options else reference
    assert_matches(reference.score(train, query, **options), expected)
