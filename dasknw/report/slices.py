"""Evaluates the fit along lines and a plane through a typical point, in one pass."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dasknw.engine.description import describe
from dasknw.engine.plan import make_plan
from dasknw.engine.run import Run
from dasknw.engine.scoring import predict
from dasknw.errors import InputError, suggestion
from dasknw.model import results
from dasknw.model.columns import arrow, sort_of
from dasknw.model.features import Feature, Ordinal, Place
from dasknw.model.statistics.window import Remoteness
from dasknw.options import Regression
from dasknw.report.typical import commonest, typical
from dasknw.sources.memory import MemorySource

MOST_TARGETS, MOST_LINES, MOST_LABELS, MOST_CLASSES = 3, 6, 12, 8
_FINE, _COARSE = 64, 20  # points along each side of the plane. A line has three times as many
_PATIENCE_SECONDS = 20  # a finer picture is not worth more
_TOL = 1e-4  # less than a pixel
_UNITS = {1: "s", 10**3: "ms", 10**6: "us", 10**9: "ns"}


@dataclass(frozen=True)
class Axis:
    """One column of the queries that a picture needs."""

    name: str
    values: pa.Array  # to try in the queries
    held: pa.Array  # the typical point's value, of the same type
    continuous: bool
    bandwidths: float = 0.0  # how many it is long, roughly: the more, the more there is to see
    said: str = ""  # what a caption says in place of a held value that is private
    rows: pa.Array | None = None  # where along it the survey's sample of the rows lies


_ALL_ROWS = Axis("", pa.array(["typical"]), pa.array(["typical"]), False)  # if nothing varies


@dataclass(frozen=True)
class Slice:
    """A target's result columns along one axis or two, with the other columns held still."""

    target: str
    axes: tuple[Axis, ...]
    columns: results.Result  # shaped by the axes
    held: dict[str, Any]
    level: float  # of the band
    unit: str = ""  # of the target, if it is not a plain number


def slices(
    run: Run, options: Regression, along: Sequence[str] = (), targets: Sequence[str] = ()
) -> list[Slice]:
    """By default, the columns to move `along` and the `targets` are those of a report."""
    level = options.interval or 0.95
    drawing = {"interval": level, "gradient": False, "route": "auto", "tol": max(options.tol, _TOL)}
    options = options.model_copy(update=drawing)
    for points in (_FINE, _COARSE):
        axes = _axes(run, options, 3 * points, along)
        sweeps = [_asked(axes, along)] if along else _sweeps(axes, options)
        queries = _queries(axes, sweeps, options)
        if describe(make_plan(run, [options], queries))["seconds"] < _PATIENCE_SECONDS:
            break
    [result] = predict(run, [options], queries, extra=[Remoteness()])

    found = []
    for target in targets or _drawn_targets(run):
        start = 0
        for sweep in sweeps:
            shape = [len(axis.values) for axis in sweep]
            rows = slice(start, start := start + math.prod(shape))
            columns = {
                name: result[results.column_name(name, target, options)][rows].reshape(shape)
                for name in results.quantities(options, run.model.variables)
            }
            moved = {axis.name for axis in sweep}
            held = {name: a.said or a.held[0] for name, a in axes.items() if name not in moved}
            unit = "seconds" * (target in run.model.variables.durations)
            found.append(Slice(target, sweep, columns, held, level, unit))
    return found + _coefficients(found, options)


def _drawn_targets(run: Run) -> list[str]:
    """Return the first few targets, or those of the commonest classes that may be named."""
    variables, sample = run.model.variables, run.model.training.sample
    if not variables.classes:
        return list(variables.targets[:MOST_TARGETS])
    codes = pa.array(variables.classes.codes(sample[variables.classes.column]))
    common = commonest(codes)[:MOST_CLASSES].to_pylist()
    return [variables.targets[int(code)] for code in sorted(common)]


def _coefficients(fits: list[Slice], options: Regression) -> list[Slice]:
    """Return each regressor's coefficient, along the first picture in which only features move."""
    suited = (fit for fit in fits if all(axis.name in options.features for axis in fit.axes))
    if not (fit := next(suited, None)):
        return []
    found, multiple = [], NormalDist().inv_cdf((1 + fit.level) / 2)
    for name in options.regressors[:MOST_LINES]:
        values = fit.columns[f"coefficient_{name}"]
        margin = multiple * fit.columns[f"coefficient_error_{name}"]
        drawn = {"prediction": values, "lower": values - margin, "upper": values + margin}
        found.append(
            replace(fit, target=f"coefficient_{name}", columns=fit.columns | drawn, unit="")
        )
    return found


def _sweeps(axes: dict[str, Axis], options: Regression) -> list[tuple[Axis, ...]]:
    """Choose the plane, if there are two features to span one, and the lines."""
    varied = [name for name, axis in axes.items() if len(axis.values) > 1]
    telling = sorted(varied, key=lambda name: -axes[name].bandwidths)
    lines: list[tuple[Axis, ...]] = [
        (axis,) for name, axis in axes.items() if name in telling[:MOST_LINES]
    ]
    flat = [name for name in telling if axes[name].continuous]
    plane = options.geo[::-1] if options.geo and set(options.geo) <= set(flat) else flat[:2]
    if len(plane) < 2:
        return lines or [(_ALL_ROWS,)]
    return [tuple(_thinned(axes[name]) for name in plane), *lines]


def _asked(axes: dict[str, Axis], names: Sequence[str]) -> tuple[Axis, ...]:
    for name in names:
        if name not in axes:
            raise InputError(f"The fit does not vary along {name!r}. {suggestion(name, axes)}")
        if not len(axes[name].values):
            raise InputError(f"No label of {name!r} has the five rows that a picture needs.")
    asked = [axes[name] for name in names]
    if len(asked) == 1:
        return tuple(asked)
    if len({*names}) != 2 or not all(a.continuous and len(a.values) > 1 for a in asked):
        raise InputError("Name one column to plot along, or two of numbers or times that vary.")
    return tuple(map(_thinned, asked))


def _thinned(axis: Axis) -> Axis:
    kept = np.linspace(0, len(axis.values) - 1, len(axis.values) // 3).round().astype(int)
    return replace(axis, values=axis.values.take(kept))


def _queries(
    axes: dict[str, Axis], sweeps: list[tuple[Axis, ...]], options: Regression
) -> MemorySource:
    parts: dict[str, list[pa.Array]] = {name: [] for name in options.query_columns}
    for sweep in sweeps:
        grid = np.indices([len(axis.values) for axis in sweep]).reshape(len(sweep), -1)
        moved = {axis.name: axis.values.take(at) for axis, at in zip(sweep, grid, strict=True)}
        for name, arrays in parts.items():
            held = axes[name].held if name in axes else pa.nulls(1)  # an ignored feature
            arrays.append(moved.get(name, held.take(0 * grid[0])))
    return MemorySource({name: pa.concat_arrays(arrays) for name, arrays in parts.items()})


def _axes(run: Run, options: Regression, points: int, along: Sequence[str]) -> dict[str, Axis]:
    """Return an axis for every column that a query needs, from the survey's sample of rows."""
    variables, sample = run.model.variables, run.model.training.sample
    widths, origins = variables.bandwidths(options), run.model.encoding.origins
    numeric = {
        name: (feature, _unbroken(feature, name, values))
        for feature in (*variables.regressors, *variables.continuous)
        for name, values in feature.values(sample, origins.get(feature.name, 0)).items()
    }
    discrete = {feature.name: feature for feature in variables.discrete}
    labels = {
        name: arrow(sample[name]) for name in (*discrete, *variables.by) if name not in numeric
    }
    absolute = {
        name: (values + origins.get(feature.name, 0), feature.ticks_per_second)
        for name, (feature, values) in numeric.items()
    }
    point, private = typical(absolute, labels)

    axes = {}
    for name in (name for name in options.query_columns if name in variables.required):
        said = "a typical value" * (name in private)
        if name in numeric:
            feature, values = numeric[name]
            line = _line(values, points)
            stored = _stored(run, feature, np.r_[point[name] - origins.get(feature.name, 0), line])
            length = float(np.ptp(line)) / feature.raw_unit / (widths.get(feature.name) or math.inf)
            rows = _stored(run, feature, values)
            axes[name] = Axis(name, stored[1:], stored[:1], True, length, said, rows)
        elif name in labels:
            distinct = 1 - (widths.get(name) or 0)
            common = _in_order(discrete.get(name), commonest(labels[name])[:MOST_LABELS])
            axes[name] = Axis(name, common, point[name], False, 4 * distinct, said)
        else:  # `past_only` or `half_life`, which moves on request or if no feature can
            axes[name] = _clock(run, name, points if name in along or not variables.features else 0)
    return axes


def _clock(run: Run, name: str, points: int) -> Axis:
    """Return the axis of a time that is no feature. Other pictures hold it at the latest."""
    line = next(each for each in run.model.variables.lines if each.name == name)
    latest = _after_every_row(run, line)
    if not points:
        return Axis(name, latest, latest, False, said="the latest")
    values = line.values(run.model.training.sample, run.model.encoding.origins.get(name, 0))[name]
    times, rows = (_stored(run, line, each) for each in (_line(values, points), values))
    return Axis(name, times, latest.cast(times.type), True, math.inf, "the latest", rows)


def _after_every_row(run: Run, line: Feature) -> pa.Array:
    """Return a time that follows the rows, since only then can their summaries serve."""
    variables, training, name = run.model.variables, run.model.training, line.name
    last = training.ranges[name][1]
    last = variables.seeing(last) if name == variables.past_only else last + 4 * math.ulp(last)
    if last == math.inf:  # periods of varying length
        return arrow(training.sample[name]).sort()[-1:]
    origin = run.model.encoding.origins.get(name, 0)
    return _stored(
        run, line, np.array([math.ceil(last) if line.ticks_per_second else last]) - origin
    )


def _unbroken(feature: Feature, name: str, values: np.ndarray) -> np.ndarray:
    """Fold a periodic column onto its last turn, and join longitudes across the date line."""
    if feature.period:
        period = feature.embedded_length(feature.period)
        return values + (values.max() - values) // period * period
    if isinstance(feature, Place) and name == feature.columns[1]:
        spellings = values, values % 360, (values + 180) % 360 - 180
        shortest = min(spellings, key=np.ptp)
        return shortest if np.ptp(shortest) < np.ptp(values) - 90 else values
    return values


def _line(values: np.ndarray, points: int) -> np.ndarray:
    """Span the values, but not out to a stray one."""
    low, high = np.quantile(values, [0.01, 0.99], method="nearest")
    margin = (high - low) / 4 or math.inf
    low, high = max(values.min(), low - margin), min(values.max(), high + margin)
    return np.linspace(low, high, points if high > low else 1)


def _stored(run: Run, feature: Feature, values: np.ndarray) -> pa.Array:
    origin = run.model.encoding.origins.get(feature.name, 0 if feature.ticks_per_second else None)
    if origin is None:
        return pa.array(values)
    type_, ticks = run.model.variables.types[feature.name], [round(v) + origin for v in values]
    if not (unit := _UNITS.get(feature.ticks_per_second)):
        return pa.array(ticks, type_)
    if sort_of(type_) == "durations":
        return pa.array(ticks, pa.duration(unit))
    if feature.zone:  # these ticks are of its wall clock
        clock = pa.array(ticks, pa.timestamp(unit))
        return pc.assume_timezone(clock, feature.zone, ambiguous="earliest", nonexistent="latest")
    return pa.array(ticks, pa.timestamp(unit, getattr(type_, "tz", None)))


def _in_order(feature: Feature | None, labels: pa.Array) -> pa.Array:
    if isinstance(feature, Ordinal) and feature.levels:
        return labels.take(feature.values({feature.name: labels})[feature.name].argsort())
    return labels.sort()
