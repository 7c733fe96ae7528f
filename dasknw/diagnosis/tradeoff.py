"""Splits the held-out error into noise, squared bias and variance, across bandwidths."""

import math
from collections.abc import Mapping

import numpy as np

from dasknw.diagnosis.trial import Scorer, Trial
from dasknw.model.kernels import has_pole
from dasknw.model.results import Result
from dasknw.model.statistics.window import Gain, Remoteness
from dasknw.options import Regression

MULTIPLES = (0.25, 0.5, 0.7, 1.0, 1.4, 2.0, 4.0)
METHOD = (
    "A prediction sum(l y) misses a new row by noise * (1 + sum(l^2)) + bias^2, in mean square. "
    "Noise is the least value of error / (1 + sum(l^2)) at any of these bandwidths, or the error "
    "of least squares if that is less. Variance is noise * sum(l^2), and squared bias is the rest. "
    "Bias that no bandwidth here removes is counted as noise."
)


def ladder(trial: Trial) -> dict[float, Result]:
    """Predict with each multiple of the bandwidths, or of the neighbours, in one pass."""
    options = trial.options
    widths = trial.variables.bandwidths(options)
    windowed = any(widths[feature.name] != math.inf for feature in trial.variables.continuous)
    cancels = has_pole(options.kernel) and not options.neighbors
    multiples = MULTIPLES if windowed and not cancels else (1.0,)
    widened = [_widened(trial, options, each) for each in multiples]
    results = trial.predict(widened, extra=[Gain(), Remoteness()])
    return dict(zip(multiples, results, strict=True))


def _widened(trial: Trial, options: Regression, multiple: float) -> Regression:
    if options.neighbors:
        k = float(options.neighbors)
        neighbors = math.ceil(k * multiple) if k >= 1 else min(k * multiple, 1 - 1e-9)
        return options.model_copy(update={"neighbors": neighbors})
    widths = trial.variables.bandwidths(options)
    windowed = [f.name for f in trial.variables.continuous if widths[f.name] != math.inf]
    widths |= {name: (widths[name] or 0) * multiple for name in windowed}
    return options.model_copy(update={"bandwidth": trial.variables.spell(widths)})


def split(
    trial: Trial, index: int, scorer: Scorer, results: Mapping[float, Result], ceiling: float
) -> dict:
    """Return the parts of one target's error. Its noise is known to be at most `ceiling`."""
    squares = {m: scorer.squares(trial.stacked(r)[index]) for m, r in results.items()}
    # Where a fit all but passes through its rows, rounding leaves a vast gain of either sign.
    gains = {m: abs(np.nan_to_num(trial.stacked(r, "gain")[index])) for m, r in results.items()}
    noise = min(ceiling, *(scorer.average(squares[m] / (1 + gains[m])) for m in results))
    curve = []
    for multiple in results:
        error = scorer.average(squares[multiple])
        variance = min(noise * scorer.average(gains[multiple]), max(error - noise, 0))
        bias = max(error - noise - variance, 0)
        curve.append(
            {"multiple": multiple, "error": error, "squared_bias": bias, "variance": variance}
        )
    return {"method": METHOD, "noise": noise, "curve": curve}
