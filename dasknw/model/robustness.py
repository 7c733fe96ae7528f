"""Cleveland's robustness factors, by which LOWESS makes a row with a large residual weigh less."""

import numpy as np

CUT_OFF = 6  # median absolute residuals, from which a row weighs nothing
# E[B e²] / E[B], for standard normal residuals e and their factors B. Weighing by B leaves this
# share of the variance. By Stein's lemma it is also the share of its true standard error that an
# M-estimate seems to have if the factors are taken as fixed.
KEPT_VARIANCE = 0.7756


def factor_column(target: str) -> str:
    """Name the column of a target's factors, as no user's column is named."""
    return f"\0factor of {target}"


def bisquare(sizes: np.ndarray, medians: np.ndarray) -> np.ndarray:
    """Return the factors for absolute residuals, given the median that each is compared with."""
    return np.maximum(1 - (sizes / (CUT_OFF * medians)) ** 2, 0) ** 2
