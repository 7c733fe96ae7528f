"""One picture of a fit, on Matplotlib axes that the user can go on to change."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes

from dasknw.engine.run import Run
from dasknw.errors import InputError, suggestion
from dasknw.model.columns import numbers
from dasknw.options import Regression
from dasknw.report import figures
from dasknw.report.page import ranges_in
from dasknw.report.slices import Slice, slices
from dasknw.report.text import few, label

_STYLE: Any = {"text.parse_math": False, "date.converter": "concise", "legend.frameon": False}


def plot(
    run: Run, options: Regression, along: Sequence[str], target: str | None, axes: Axes | None
) -> Axes:
    """Draw a target, or a coefficient, along one column or two. By default, numbers come first."""
    variables = run.model.variables
    slopes = [f"coefficient_{name}" for name in options.regressors if not variables.classes]
    if target is not None and target not in (known := [*options.target, *slopes]):
        raise InputError(f"There is no target {target!r} to plot. {suggestion(target, known)}")
    if options.geo and {*along} in ({"geo"}, {*options.geo}):
        along = options.geo[::-1]  # north is up
    own = [target] if target in variables.targets else []
    found = slices(run, options, along, own)
    if not variables.classes:
        found = [fit for fit in found if fit.target == (target or options.target[0])]
    if not found:
        raise InputError(
            f"There is nothing to plot for {target or options.target[0]!r}: a coefficient is drawn "
            "along features, and a class needs five rows."
        )
    chosen = next((fit for fit in found if fit.axes[0].continuous), found[0])
    moved = [axis.name for axis in chosen.axes]
    fits = [fit for fit in found if [axis.name for axis in fit.axes] == moved]
    if axes is None:
        from matplotlib import pyplot

        axes = pyplot.subplots(layout="constrained")[1]
    first, outcomes = fits[0], fits[0].target in options.target
    with matplotlib.rc_context(_STYLE):
        if len(moved) == 2:
            figures.surface(axes, fits)
            if moved[::-1] == [*options.geo]:  # a degree east is shorter than a degree north
                axes.set_aspect(1 / max(np.cos(np.radians(np.mean(axes.get_ylim()))), 0.1))
        else:
            figures.curves(axes, fits, ranges_in(first, dict(options)) if outcomes else [], 3)
            figures.name_positions(axes, first.axes[0], 70)
            axes.grid(axis="y", alpha=0.3)
            if outcomes and first.axes[0].rows and not (first.held or options.exposure):
                _scatter(axes, run, first)
    if first.held:
        axes.set_xlabel(f"{axes.get_xlabel()}\n(at {label(few(first.held), 90)})")
    for text in (axes.xaxis.label, axes.yaxis.label, axes.title):
        text.set_parse_math(False)  # a "$" in a column's name is a dollar sign
    return axes


def _scatter(axes: Axes, run: Run, fit: Slice) -> None:
    """Put the survey's sample of the rows behind a curve, and make room for all but strays."""
    sample, [axis] = run.model.training.sample, fit.axes
    x, _ = figures.positions(replace(axis, values=axis.rows))
    y, ends = numbers(sample[fit.target]), axes.get_xlim()
    low, high = np.nanquantile(np.where(np.isfinite(y), y, np.nan), [0.01, 0.99])
    bottom, top = axes.get_ylim()
    axes.plot(x, y, ".", color=figures.GREY, ms=3, alpha=0.5, zorder=0)
    margin = (high - low) / 8
    axes.set(xlim=ends, ylim=(min(bottom, low - margin), max(top, high + margin)))
