"""The whole diagnosis of one regression, as plain values."""

import math
from typing import Any

import numpy as np

from dasknw.diagnosis import outliers, rivals, sparsity, tradeoff, verdict
from dasknw.diagnosis.trial import Trial
from dasknw.engine.run import Run
from dasknw.options import Regression
from dasknw.sources.base import Source
from dasknw.tuning.holdout import Holdout
from dasknw.tuning.space import spaces


def examine(
    run: Run, options: Regression, holdout: Holdout, queries: Source | None
) -> dict[str, Any]:
    """`options` resolve the "auto"s of `holdout.options`, and `training` is settled for them.

    The first target's errors are also given at the top level.
    """
    trial = Trial(holdout, options)
    # Tuning saw these very rows, so each setting that it chose is charged as in Akaike's criterion.
    settings = len(spaces(holdout.whole, holdout.options, holdout.sample.columns)[0].axes)
    optimism = math.exp(2 * (settings + (holdout.options.degree == "auto")) / len(holdout.counts))
    degrees, given = rivals.tuned_degrees(trial), rivals.gives_bandwidths(trial)
    charge = math.exp(2 * len(trial.variables.features) / len(holdout.counts))
    ladder, nearest = tradeoff.ladder(trial), rivals.nearest_neighbor(trial)
    linear, mean = rivals.plane_and_mean(trial)
    methods = {
        "kernel": trial.stacked(ladder[1]),
        "nearest_neighbor": trial.stacked(nearest),
        "linear": linear,
        "mean": mean,
    }
    window, spacing = sparsity.window(trial, ladder[1]), sparsity.spacing(trial, nearest)
    support = sparsity.support(run, trial, ladder[1], queries)

    targets, verdicts, warnings = {}, [], [*holdout.notices]
    names = run.model.variables.targets
    mirrored = bool(run.model.variables.classes) and len(names) == 2  # one class tells the other
    for index, name in enumerate(names):
        scorer = trial.scorer(index, mean[index])
        squares = {method: scorer.squares(values[index]) for method, values in methods.items()}
        squares["kernel"] *= optimism
        errors = {method: scorer.average(values) for method, values in squares.items()}
        rungs = {m: optimism * scorer.squares(trial.stacked(r)[index]) for m, r in ladder.items()}
        targets[name] = {
            "holdout_rmse": {method: error**0.5 for method, error in errors.items()},
            "bias_variance": tradeoff.split(trial, index, scorer, ladder, errors["linear"]),
        }
        said, warned = verdict.compare(scorer, squares, rungs, options, spacing["dimensions"])
        if not (run.model.variables.family or run.model.training.binary[index]):
            residuals = trial.targets[index] - methods["kernel"][index]
            targets[name]["residuals"] = shape = outliers.shape(residuals, trial.counts)
            warned += outliers.advice(shape, options, bool(np.nanmin(trial.targets[index]) > 0))
        if 1 in degrees:
            tuned = {d: charge * scorer.squares(values[index]) for d, values in degrees.items()}
            warned += verdict.on_degree(scorer, squares, tuned, given)
        if not (mirrored and index):
            prefix = f"{name}: " if len(names) > 1 and not mirrored else ""
            verdicts.append(prefix + said)
            warnings += [prefix + warning for warning in warned]
    return {
        "verdict": " ".join(verdicts),
        "warnings": warnings + verdict.on_sparsity(window, support),
        **targets[names[0]],
        **({"targets": targets} if len(targets) > 1 else {}),
        "validation": holdout.validation.name,
        "held_out": int(trial.counts.sum()),
        "window": window,
        "spacing": spacing,
        "support": support,
    }
