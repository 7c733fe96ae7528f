"""Cleveland's robustness factors, by which LOWESS makes a row with a large residual weigh less."""

import numpy as np

CUT_OFF = 6  # median absolute residuals, from which a row weighs nothing


def factor_column(target: str) -> str:
    """Name the column of a target's factors, as no user's column is named."""
    return f"\0factor of {target}"


def bisquare(sizes: np.ndarray, medians: np.ndarray) -> np.ndarray:
    """Return the factors for absolute residuals, given the median that each is compared with."""
    return np.maximum(1 - (sizes / (CUT_OFF * medians)) ** 2, 0) ** 2
