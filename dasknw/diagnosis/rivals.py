"""The methods that kernel regression has to beat. Each is a special case of it."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from dasknw.diagnosis.trial import Trial
from dasknw.model.features import Feature, Time
from dasknw.model.hashing import hashes
from dasknw.model.results import Result
from dasknw.model.variables import MAX_COEFFICIENTS
from dasknw.options import Regression
from dasknw.tuning.climb import guesses
from dasknw.tuning.folds import FOLD
from dasknw.tuning.space import spaces

_MOST_SLOPES = 10  # with more, tuning degree 1 would cost far more than all the rest
_AMPLE_ROWS = 50  # for each coefficient: then leaving one row out hardly moves a plane


def _plain(options: Regression) -> dict[str, Any]:
    """Return the options that give Euclidean distances, no regressors and no weight to recency."""
    return {
        "metric": "euclidean",
        "p": None,
        "regressors": (),
        "half_life": dict.fromkeys(options.half_life, math.inf),
    }


def dimensions(trial: Trial, features: list[Feature]) -> int:
    return sum(name in trial.sample for feature in features for name in feature.columns)


def nearest_neighbor(trial: Trial) -> Result:
    """1-NN, in units that would make a uniform ball of rows the unit ball.

    Labels must match where the kernel weighs a mismatch less than half, and are otherwise ignored.
    """
    variables, widths = trial.variables, trial.variables.bandwidths(trial.options)
    stretch = math.sqrt(dimensions(trial, variables.continuous) + 2)
    for feature in variables.features:
        if not feature.continuous:
            widths[feature.name] = float((widths[feature.name] or 0) >= 0.5)
            continue
        columns = [trial.sample[name] for name in feature.columns if name in trial.sample]
        spreads = [
            (c % (feature.period * feature.raw_unit) if feature.period else c).std()
            for c in columns
        ]
        spread = math.hypot(*spreads) / math.sqrt(len(spreads) or 1)
        widths[feature.name] = stretch * spread / feature.raw_unit or math.inf
    update = {
        "kernel": "uniform",
        "neighbors": 1,
        "degree": 0,
        "bandwidth": variables.spell(widths),
    }
    return trial.predict([trial.options.model_copy(update=update | _plain(trial.options))])[0]


def tuned_degrees(trial: Trial) -> dict[int, np.ndarray]:
    """For a job of degree 0, return the predictions of degrees 0 and 1 with tuned bandwidths.

    Degree 0 is left out if the job tuned it already, or if it has no chance.
    """
    holdout, asked = trial.holdout.sufficient(), trial.holdout.options
    if asked.degree or not 0 < len(trial.sample) <= _MOST_SLOPES:
        return {}
    widths = trial.variables.spell(dict.fromkeys(f.name for f in trial.variables.features))
    free = asked.model_copy(update={"bandwidth": widths, "degree": "auto", "route": "auto"})
    degrees = spaces(holdout.whole, free, holdout.sample.columns)[:2]
    if len(degrees) < 2 or not holdout.whole.model.training.spread.deviation.any():
        return {}
    found, _ = guesses(degrees if gives_bandwidths(trial) else degrees[1:], holdout)
    chosen = [each.judge.space.options(each.point, finite=True) for each in found]
    results = trial.predict([trial.plain(options) for options in chosen])
    return {int(o.degree): trial.stacked(r) for o, r in zip(chosen, results, strict=True)}


def gives_bandwidths(trial: Trial) -> bool:
    return any(w is not None for w in trial.variables.bandwidths(trial.holdout.options).values())


def plane_and_mean(trial: Trial) -> tuple[np.ndarray, np.ndarray]:
    """Return least squares, with any regressors, and the mean: (targets, held-out rows).

    Rows that are predicted from the same training rows share a plane. So only one of them is
    asked, and its slopes serve the others.
    """
    options, schema = trial.options, trial.holdout.whole.source.schema
    # Without its period, a column of declared categories would be labels.
    plain = (name for name in trial.sample if not pa.types.is_dictionary(schema.field(name).type))
    columns = _independent({name: trial.sample[name] for name in plain})
    roles = {"categorical": (), "ordinal": {}, "periodic": {}, "geo": (), "features": columns}
    flat = options.model_copy(
        update=(roles if columns else {})
        | _plain(options)
        | {"kernel": "gaussian", "neighbors": None, "degree": 0}
        | ({} if trial.variables.classes else {"family": "gaussian"})
    )
    names = columns or [feature.name for feature in trial.variables.features]
    mean = flat.model_copy(update={"bandwidth": dict.fromkeys(names, math.inf)})
    plane = mean.model_copy(update={"degree": 1, "gradient": True}) if columns else mean
    regressors = tuple(name for name in options.regressors if name not in columns)
    plane = plane.model_copy(update={"regressors": regressors})

    values = _values(trial, columns + regressors)
    coefficients = len(values) + 1
    shared = (
        trial.holdout.validation.name in ("loo", "copies")
        and trial.group_rows >= _AMPLE_ROWS * coefficients
    )
    asked, twin = _representatives(trial, values, shared)
    planes, means = trial.predict([plane, mean], asked)
    linear, constant = (trial.stacked(result)[:, twin] for result in (planes, means))
    for name, column in values.items():
        slope = f"gradient_{name}" if name in columns else f"coefficient_{name}"
        slopes = np.nan_to_num(trial.stacked(planes, slope))
        linear = linear + slopes[:, twin] * (column - column[asked][twin])
    if shared:
        # A row then had a say in its own fit. Its average leverage undoes that.
        linear = linear + (linear - trial.targets) * coefficients / trial.group_rows
        constant = constant + (constant - trial.targets) / trial.group_rows
    return linear, constant


def _independent(sample: dict[str, np.ndarray]) -> tuple[str, ...]:
    """Leave out the columns that follow from others, since no plane would be unique."""
    from scipy.linalg import qr

    if not sample:
        return ()
    scaled = np.array([(values - values.mean()) / values.std() for values in sample.values()])
    triangle, order = qr(scaled.T, mode="r", pivoting=True)
    sizes = abs(np.diag(triangle))
    rank = min((sizes > 1e-4 * sizes[0]).sum(), MAX_COEFFICIENTS - 1)
    return tuple(name for at, name in enumerate(sample) if at in order[:rank])


def _values(trial: Trial, names: tuple[str, ...]) -> dict[str, np.ndarray]:
    """Return these columns of the held-out rows, in the units of their slopes, and in UTC."""
    continuous = *trial.variables.continuous, *trial.variables.regressors
    features = (replace(f, zone="") if isinstance(f, Time) else f for f in continuous)
    return {
        name: values / feature.slope_unit
        for feature in features
        for name, values in trial.values(feature, trial.columns).items()
        if name in names
    }


def _representatives(
    trial: Trial, values: dict[str, np.ndarray], shared: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return the most central row of each plane, and for each row which of those is its own."""
    options = trial.options
    forward = trial.holdout.validation.name == "forward"  # its folds replace `past_only`
    parting = [*options.by, *([options.past_only] if options.past_only and not forward else [])]
    keys = [hashes(trial.variables, trial.columns, parting)]
    if not shared:
        keys.append(np.asarray(trial.columns[FOLD]).view(np.uint64))
    offsets = (abs(v - np.median(v)) / (v.std() or 1) for v in values.values())
    order = sum(offsets, np.zeros(len(trial.counts))).argsort()
    _, firsts, twins = np.unique(np.transpose(keys)[order], True, True, axis=0)
    return order[firsts], twins.ravel()[order.argsort()]
