"""Resolves every "auto": searches for the least validation error, and says what it found."""

import logging
import math
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

from dasknw.engine.run import Run
from dasknw.engine.survey import settled
from dasknw.model.features import DROPPED
from dasknw.options import Regression, Width
from dasknw.progress.meters import phase
from dasknw.tuning.calibration import calibrated
from dasknw.tuning.climb import climb
from dasknw.tuning.holdout import Holdout
from dasknw.tuning.judge import NEGLIGIBLE, Judge
from dasknw.tuning.rejected import without_rejected
from dasknw.tuning.space import OCTAVE, Point, spaces


@dataclass(frozen=True)
class Choice:
    """What tuning chose, and how it was judged."""

    options: Regression  # with every "auto" resolved
    bandwidth: dict[str, Width]  # by feature, as a job file would spell it
    neighbors: float | str | None
    score: float
    measure: str  # what the score is, such as "Mean squared error"
    validation: str  # loo, copies, aicc, forward or group:<column>
    held_out: int  # rows that the score rests on
    curve: list[dict[str, Any]]  # feature, bandwidth (spelt), value (in base units) and score
    notices: list[str]


def tune_options(run: Run, options: Regression, holdout: Holdout | None = None) -> Choice:
    """Choose what is "auto", or with nothing to choose just score the options as they are."""
    if options.robust:  # a first choice finds the outliers, and the second is made without them
        pilot = options
        if run.model.needs_tuning(options):
            with phase("Tuning with every row"):
                pilot = _choice(run, options, holdout).options
        plain = options.model_copy(update={"robust": 0})
        choice = tune_options(without_rejected(run, plain, pilot), plain)
        return replace(choice, options=choice.options.model_copy(update={"robust": options.robust}))
    with phase("Tuning"):
        choice, variables = _choice(run, options, holdout), run.model.variables
    if (
        run.model.training.skipped
        and (fuller := settled(run, choice.options)).model.rows > run.model.rows
    ):
        # The rows that lacked only an ignored feature are back, and they have a say in the rest.
        idle = {name: choice.bandwidth[name] for name in fuller.model.variables.ignored}
        update = {"bandwidth": variables.spelt(options) | idle, "degree": choice.options.degree}
        options = options.model_copy(update=update)
        reasons = [n for n in choice.notices if any(f"feature {name!r}" in n for name in idle)]
        with phase("Tuning again"):
            choice = _choice(fuller, options, None)
        choice.notices.extend(reasons)
    for notice in choice.notices:
        logging.getLogger("dasknw").warning("%s", notice)
    return choice


def _choice(run: Run, options: Regression, holdout: Holdout | None) -> Choice:
    fullest = holdout or Holdout(run, options)
    holdout = fullest.sufficient()
    degrees, notices = spaces(holdout.whole, options, holdout.sample.columns), [*holdout.notices]
    space, searches = degrees[0], bool(degrees[0].axes) or len(degrees) > 1
    notices += [f"The feature {f.name!r} is constant, so it is ignored." for f in space.constant]
    judge, point = Judge(space, holdout), space.start
    if searches and len(holdout.sample) > 2 and holdout.whole.model.training.spread.deviation.any():
        judge, point, _ = climb(degrees, holdout)
        notices += _findings(judge, point)
        point = calibrated(judge.space, point, fullest)
    elif searches:
        notices.append("The target varies too little to tune on, so a rule of thumb was used.")

    chosen = judge.space.options(point)
    if holdout.complete or point not in judge.scores:
        [score] = judge.criterion.scores([chosen])
    else:
        score = judge.scores[point]  # a sample's noise far exceeds the search's looser `tol`
    if score.unanswered >= 0.01:
        notices.append(
            f"{score.unanswered:.0%} of the held-out rows got no prediction, and count as misses."
        )
    return Choice(
        options=chosen,
        bandwidth=space.variables.spelt(chosen),
        neighbors=chosen.neighbors,
        score=score.value,
        measure=judge.criterion.measure,
        validation=holdout.validation.name,
        held_out=int(holdout.counts.sum()),
        curve=_curve(judge),
        notices=notices,
    )


def _findings(judge: Judge, point: Point) -> list[str]:
    space, notices = judge.space, []
    widths = space.variables.bandwidths(space.options(point))
    for axis, at in zip(space.axes, point, strict=True):
        if axis.kind == "half_life" and axis.ignores(at):
            notices.append("Recent rows predict no better than old ones, so `half_life` is inf.")
        elif axis.ignores(at):
            feature = axis.features[0]
            if feature.ignored_at(width := widths[feature.name], bool(space.base.degree)):
                fate = "dropped" if width is DROPPED else "smoothed away"
                notices.append(
                    f"The feature {axis.name!r} does not help to predict, so it is {fate}."
                )
            elif width == math.inf:
                term = "linear" if space.base.degree == 1 else "quadratic"
                notices.append(
                    f"The feature {axis.name!r} needs no window, so it is kept as a {term} term, "
                    "which extrapolates beyond the training rows."
                )
        elif axis.kind == "factor" and not axis.value(at):
            notices.append(
                f"Rows with another {axis.name!r} do not help, so its factor is 0, and a new label "
                "gets no prediction. To predict those too, give it a bandwidth of 1e-9."
            )
        elif axis.kind == "neighbors" and at in (axis.low, axis.high):
            notices.append(f"The best `neighbors`, {axis.value(at)}, is at a bound of the search.")
        elif axis.kind in ("width", "half_life") and _at_floor(
            judge, point, space.axes.index(axis)
        ):
            what = "`half_life`" if axis.kind == "half_life" else f"bandwidth of {axis.name!r}"
            notices.append(
                f"The best {what} is at the lower bound of the search: "
                "rows are best predicted from their very nearest values alone."
            )
    return notices


def _at_floor(judge: Judge, point: Point, index: int) -> bool:
    """Say whether the lower bound scores as well, as it does all along a flat tail."""
    floor = judge.scores.get(judge.space.moved(point, index, judge.space.axes[index].low))
    return floor is not None and floor.loss <= judge.scores[point].loss + NEGLIGIBLE


def _curve(judge: Judge) -> list[dict[str, Any]]:
    """Return, for each axis, the scores along the best line that the search followed far."""
    curve = []
    for index, axis in enumerate(judge.space.axes):
        lines = defaultdict(list)
        for point, score in judge.scores.items():
            if math.isfinite(score.value):
                lines[point[:index] + point[index + 1 :]].append((point[index], score.value))
        long = [sorted(line) for line in lines.values() if max(line)[0] - min(line)[0] >= OCTAVE]
        best = min(long, key=lambda line: (len(line) < 4, min(s for _, s in line)), default=[])
        for spelt, (value, error) in {
            axis.spelt(axis.value(at)): (axis.value(at), error) for at, error in best
        }.items():
            value *= value != axis.least  # a mere trace would stretch a logarithmic axis
            curve.append(
                {
                    "feature": axis.name,
                    "bandwidth": spelt,
                    "value": value if value < math.inf else "inf",
                    "score": error,
                }
            )
    return curve
