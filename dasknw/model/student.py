"""Student's t, for millions of different degrees of freedom."""

from functools import lru_cache

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

_LEAST = 1 - 1e-6  # two equal rows leave one degree of freedom, whatever the rounding
_MANY, _SOME = 24.0, 2.0  # degrees of freedom from which a short series serves, and a long one


def half_width(level: float, freedom: np.ndarray) -> np.ndarray:
    """Return the multiple of a standard error that covers `level`, or NaN below one degree."""
    from scipy.special import stdtrit

    inverse, found = 1 / freedom, np.zeros(freedom.shape)
    for coefficient in _short_series(level):
        found *= inverse
        found += coefficient
    if (some := freedom < _MANY).any():
        found[some] = _log_quantile(level, _SOME, 24)(np.minimum(inverse[some], 1 / _SOME))
    found = np.exp(found)
    if (few := freedom < _SOME).any():
        found[few] = stdtrit(np.where(freedom[few] > _LEAST, freedom[few], np.nan), (1 + level) / 2)
    return found


def as_normal(t: np.ndarray, freedom: np.ndarray) -> np.ndarray:
    """Return the normal deviate that is as rare as t, or NaN below one degree of freedom.

    This is Wallace's formula. It errs towards 0: out to 4, by 3% at most from three degrees on.
    """
    freedom = np.where(freedom > _LEAST, freedom, np.nan)
    size = np.sqrt(freedom * np.log1p(t * t / freedom)) * (8 * freedom + 1) / (8 * freedom + 3)
    return np.copysign(size, t)


@lru_cache(16)
def _log_quantile(level: float, least: float, degree: int) -> Chebyshev:
    """An interpolant in 1 / freedom, good to ten digits, and far quicker than SciPy's search."""
    from scipy.special import stdtrit

    return Chebyshev.interpolate(
        lambda inverse: np.log(stdtrit(1 / inverse, (1 + level) / 2)), degree, (0, 1 / least)
    )


@lru_cache(16)
def _short_series(level: float) -> list[float]:
    """Return its coefficients for Horner's rule."""
    return _log_quantile(level, _MANY, 6).convert(kind=Polynomial).coef[::-1].tolist()
