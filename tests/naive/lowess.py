"""Cleveland's robustness factors, from a fit at each training row."""

import numpy as np


def factors(regression, rows):
    """Return the factors after one more refit. `rows` are the complete training rows."""
    asked, found = regression.rows_of(rows), regression.factors.copy()
    fitted = [regression.estimate(row, True).get("prediction", np.nan) for row in asked]
    sizes = np.nan_to_num(abs(regression.y - fitted))  # a row without support fits itself
    for at, row in enumerate(asked):
        group = regression.group(row) & (regression.w > 0)
        if group.any() and (median := np.median(sizes[group])) > 1e-9 * regression.y[group].std():
            found[at] = max(1 - (sizes[at] / (6 * median)) ** 2, 0) ** 2
    return found
