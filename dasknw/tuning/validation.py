"""What a held-out row may not see. Each way of validating says so by a number on every row."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from dasknw.errors import InputError
from dasknw.model.columns import TIMES, Columns, instants, sort_of
from dasknw.model.hashing import hash_codes, hashes
from dasknw.model.kernels import has_pole
from dasknw.model.variables import Variables
from dasknw.options import Regression
from dasknw.tuning.sample import Sample, identifying

_DAY = 86400.0
_HARMLESS_TWINS = 0.05  # of the rows: so few narrow the chosen bandwidth by about 3%
_BEYOND_CHANCE = 8


@dataclass(frozen=True)
class Validation:
    """A held-out row skips the rows that share its fold or, going forward, have a later one."""

    name: str  # loo, copies, aicc, forward or group:<column>
    fold: Callable[[Columns], np.ndarray] | None = None  # None: a row's position
    reads: tuple[str, ...] = ()  # the columns that `fold` needs
    first: float = -math.inf  # the least fold of a held-out row
    lagged: Callable[[Columns], np.ndarray] | None = None  # a held-out row's fold, `gap` earlier


def validation_for(options: Regression, variables: Variables, sample: Sample) -> Validation:
    asked = options.validation
    if asked == "aicc" and options.past_only:
        raise InputError(
            "validation = 'aicc' judges a fit at its own rows, which `past_only` hides from it. "
            "Use 'forward'."
        )
    if asked == "aicc" and has_pole(options.kernel):
        raise InputError(
            f"validation = 'aicc' judges a fit at its own rows, which kernel = {options.kernel!r} "
            "returns as they are. Use 'loo'."
        )
    if asked in ("loo", "aicc"):
        return Validation(asked)
    if group := options.validation_group:
        validation = _by_content(str(asked), variables, (group,))
        if len(np.unique(hashes(variables, sample.columns, [group]))) < 2:
            raise InputError(f"validation = {asked!r} needs two groups, but {group!r} has one.")
        return validation
    clock = clock_of(variables, forward=asked == "forward")
    if clock and (forward := _forward(variables, clock, sample)):
        return forward
    if asked:
        raise InputError(
            "validation = 'forward' needs rows from different times. Name their column in "
            "`past_only`, and keep it in `features`, or list a timestamp or date there."
        )
    columns = identifying(variables, options)
    if _has_copies(variables, columns, sample):
        return _by_content("copies", variables, columns)
    return Validation("loo")


def _by_content(name: str, variables: Variables, columns: tuple[str, ...]) -> Validation:
    return Validation(name, partial(hash_codes, variables, columns), columns)


def _has_copies(variables: Variables, columns: tuple[str, ...], sample: Sample) -> bool:
    """Say whether rows have identical twins far more often than chance would give them.

    Chance makes twins only where features repeat and targets do too. Rows that share their
    features but not their targets show how often.
    """
    twinned = sample.counts[sample.counts > 1].sum() / sample.counts.sum()
    if twinned <= _HARMLESS_TWINS:
        return False

    def alike(names: tuple[str, ...]) -> float:
        _, sizes = np.unique(hashes(variables, sample.columns, names), return_counts=True)
        return float(sizes @ (sizes - 1)) / len(sample)

    rivals = alike(tuple(set(columns) - set(variables.target_columns))) / sample.share
    same_target = alike(variables.target_columns) / max(len(sample) - 1, 1)
    return twinned * (1 - same_target) > _BEYOND_CHANCE * rivals * same_target


def clock_of(variables: Variables, forward: bool) -> str | None:
    """Return the column that puts rows in order of time. More will do if `forward` is asked for."""
    features = variables.declared if forward else variables.features
    lines = [f.name for f in features if f.straight]
    moments = [name for name in lines if sort_of(variables.types[name]) in TIMES[:2]]
    sole = lines[0] if forward and len(lines) == 1 else None
    recency = variables.recency.name if variables.recency else None
    return variables.past_only or recency or next(iter(moments), sole)


def _forward(variables: Variables, clock: str, sample: Sample) -> Validation | None:
    """Cut time into steps, and predict each step of the later half from those before it.

    A step is a day, as for a nightly job. Predicting each row from the moment before would
    reward windows too narrow for any real forecast.
    """
    times = np.add(*instants(sample.columns[clock]))
    times = times[known := np.isfinite(times)]  # an ignored feature may have gaps
    if not len(times) or not np.ptp(times):
        return None
    span = float(np.ptp(np.quantile(times, [0.01, 0.99])) or np.ptp(times))
    step = min(_DAY, span / 10) if sort_of(variables.types[clock]) in TIMES else span / 100
    end = times[times <= np.quantile(times, 0.99) + span].max()  # not a placeholder such as 9999
    fold, lagged = (partial(_steps, clock, end, step, gap) for gap in (0.0, variables.gap))
    steps = fold(sample.columns)[known]
    first = max(np.quantile(steps, 0.5, method="higher"), steps[steps > steps.min()].min())
    return Validation("forward", fold, (clock,), first, lagged)


def _steps(clock: str, end: float, step: float, gap: float, columns: Columns) -> np.ndarray:
    whole, rest = instants(columns[clock], gap=gap)
    return np.ceil((whole - end + rest) / step)
