"""Lays a command's facts and charts out as a page."""

import datetime as dt
from collections import defaultdict
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from dasknw.options import Job, Regression
from dasknw.report import figures, residuals
from dasknw.report.figures import Range
from dasknw.report.slices import MOST_LINES, Slice
from dasknw.report.text import few, percent, shown

Facts = Mapping[str, Any]
_DASHES = (":", "-.", "-")  # of pairs of quantiles, the innermost last
_TUNED = ("bandwidth", "neighbors", "degree", "half_life")
_SHOWN = ("train", "query", "grid", "output", "filters", "date", *Regression.model_fields)


def render(command: str, facts: Facts, slices: Sequence[Slice]) -> str:
    """`facts` is what the command prints as JSON, which holds no secret."""
    environment = Environment(
        loader=PackageLoader("dasknw.report", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(shown=shown, few=few, percent=percent)
    tuning = facts if "curve" in facts else facts.get("tuning")
    return environment.get_template("page.html").render(
        command=command,
        facts=facts,
        options=_options(facts),
        fits=_fits(slices, facts["options"]),
        level=slices and slices[0].level,
        tuning=tuning,
        score_curves=_score_curves(tuning) if tuning else {},
        tradeoffs=_tradeoffs(facts) if "verdict" in facts else {},
        residuals=residuals.charts(facts),
        version=version("dasknw"),
        now=dt.datetime.now(dt.UTC),
    )


def _options(facts: Facts) -> dict[str, Any]:
    """Return the options that say something, with what was chosen in place of "auto"."""
    used = facts["options"] | {name: facts[name] for name in _TUNED}
    return {
        name: used[name]
        for name in _SHOWN
        if name in ("kernel", "degree") or used[name] not in (Job.model_fields[name].default, [])
    }


def _fits(slices: Sequence[Slice], options: Facts) -> dict[str, list[dict[str, Any]]]:
    """Return the charts under each heading. All the classes of a target share theirs."""
    slopes = {f"coefficient_{name}": name for name in options["regressors"]}
    sections: dict[str, dict[tuple, list[Slice]]] = defaultdict(lambda: defaultdict(list))
    for fit in slices:
        if fit.target in options["target"]:
            heading = "The fit" + f" of {shown(fit.target)}" * (len(options["target"]) > 1)
        elif fit.target in slopes:
            heading = f"The coefficient of {shown(slopes[fit.target])}"
        else:
            heading = "The probability of each class"
        sections[heading][tuple(axis.name for axis in fit.axes)].append(fit)

    def chart(moved: tuple, fits: list[Slice], alone: bool) -> dict[str, Any]:
        flat, fit = len(moved) == 2, fits[0]
        ranges = ranges_in(fit, options) if fit.target in options["target"] and not flat else []
        return {
            "image": figures.plane(fits) if flat else figures.line(fits, alone, ranges),
            "wide": flat or alone,
            "moved": list(moved),
            "held": fit.held,
            "ranges": ranges,
            "slope": fit.target in slopes,
        }

    return {
        heading: [chart(*each, len(charts) == 1) for each in charts.items()]
        for heading, charts in sections.items()
    }


def ranges_in(fit: Slice, options: Facts) -> list[Range]:
    """Pair the quantiles from the outside in. Ranges dwarf a curve, so they must be asked for."""
    levels, names = options["quantiles"], [n for n in fit.columns if n.startswith("quantile_")]
    pairs = [sorted({at, len(levels) - 1 - at}) for at in range((len(levels) + 1) // 2)]
    if len(pairs) > len(_DASHES):
        pairs = [pairs[0], pairs[len(pairs) // 2], pairs[-1]]
    found = [
        Range(
            " and ".join(f"{100 * levels[at]:g}%" for at in pair),
            tuple(names[at] for at in pair),
            True,
            dashes,
        )
        for pair, dashes in zip(pairs, _DASHES[-len(pairs) :], strict=False)
    ]
    ends = "outcome_lower", "outcome_upper"
    if options["interval"] and not np.isin(fit.columns[ends[0]], (0, 1)).all():  # of a probability
        found.append(Range(f"{percent(fit.level)} of outcomes", ends, False))
    return found


def _score_curves(tuning: Facts) -> dict[str, str]:
    curves = defaultdict(list)
    for point in tuning["curve"]:
        curves[point["feature"]].append(point)
    measure = "AICc" if tuning["validation"] == "aicc" else "validation error"
    return {
        name: figures.score_curve(name, points, measure, len(curves) == 1)
        for name, points in list(curves.items())[:MOST_LINES]
    }


def _tradeoffs(facts: Facts) -> dict[str, dict[str, Any]]:
    targets = facts.get("targets") or {facts["options"]["target"][0]: facts}
    setting = "neighbours" if facts["neighbors"] else "bandwidths"
    return {
        name: dict(found) | {"image": figures.tradeoff(found["bias_variance"]["curve"], setting)}
        for name, found in targets.items()
    }
