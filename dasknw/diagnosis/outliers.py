"""The shape of the held-out residuals, and whether a few of them decide the error."""

from typing import Any

import numpy as np

from dasknw.model.kernels import has_pole
from dasknw.options import Regression
from dasknw.tuning import z_scores

_DEVIATION = 1.4826  # of normal noise, in median absolute residuals
_GROSS = 8  # deviations
_FEW = 0.1  # of the rows. More are the target's nature, and no outliers


def shape(residuals: np.ndarray, counts: np.ndarray) -> dict[str, Any]:
    """Measure residuals in a deviation that outliers cannot inflate. Each stands for some rows."""
    known = np.isfinite(residuals)
    residuals, counts = residuals[known], counts[known]
    median = (
        np.quantile(abs(residuals), 0.5, weights=counts, method="inverted_cdf") if any(known) else 0
    )
    if not median:
        return {}
    z = residuals / (_DEVIATION * median)
    gross = abs(z) > _GROSS
    return z_scores.described(z_scores.counted(z, counts)) | {
        "deviation": _DEVIATION * median,
        "gross_rows": np.average(gross, weights=counts),
        "gross_error": np.average(gross, weights=counts * z.clip(-1e100, 1e100) ** 2),
    }


def advice(found: dict[str, Any], options: Regression, positive: bool) -> list[str]:
    """A `positive` target, such as a price, often scatters in proportion to its size."""
    if options.robust or not found or found["gross_error"] < 0.5 or found["gross_rows"] > _FEW:
        return []
    refits = not (options.past_only or has_pole(options.kernel))
    return [
        f"Outliers decide the error: {found['gross_rows']:.1%} of the held-out rows miss by over "
        f"{_GROSS} deviations, and make {found['gross_error']:.0%} of the squared error. "
        "`dasknw validate` with an `output` gives each row's z-score."
        + " If those rows are faulty, set robust = 3." * refits
        + " If they are merely the largest, predict the target's logarithm." * positive
    ]
