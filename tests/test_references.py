"""Published results of R's np, locfit, KernSmooth and stats, and of statsmodels."""

import json
from pathlib import Path

import naive
import pandas as pd
import pytest
import support
from numpy.testing import assert_allclose

FOLDER = Path(__file__).parents[2] / "shared" / "data" / "references"
ABSENT = pytest.param(None, marks=pytest.mark.skip(reason=f"no reference results in {FOLDER}"))
CASES = sorted(path.parent.name for path in FOLDER.glob("*/case.json")) or [ABSENT]


def load(name):
    """Return the training rows, the queries, the columns to match and the options."""
    case = json.loads((FOLDER / name / "case.json").read_text())
    train, query, expected = (
        pd.read_csv(FOLDER / name / f"{part}.csv") for part in ("train", "query", "expected")
    )
    expected = expected.filter(regex="^prediction|^gradient_")  # np's std_error is not ours
    kinds = {feature["name"]: feature["kind"] for feature in case["features"]}
    shared = ["target", "kernel", "degree", "bandwidth", "weight", "neighbors"]
    options = {key: case[key] for key in shared if key in case} | {
        "features": list(kinds),
        "categorical": [name for name, kind in kinds.items() if kind == "categorical"],
        "ordinal": {name: () for name, kind in kinds.items() if kind == "ordinal"},
        "gradient": len(expected.columns) > 1,
    }
    return train, query, expected, options


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(("way", "files"), [("estimator", 1), ("files", 1), ("files", 5)])
def test_dasknw_matches(name, way, files):
    train, query, expected, options = load(name)
    result = support.score(way, train, query, files, **options)
    assert_allclose(result[expected.columns], expected, rtol=1e-7, atol=1e-7)


@pytest.mark.parametrize("name", CASES)
def test_the_naive_reference_matches(name):
    train, query, expected, options = load(name)
    result = naive.score(train, query, **options)
    assert_allclose(result[expected.columns], expected, rtol=1e-8, atol=1e-8)
