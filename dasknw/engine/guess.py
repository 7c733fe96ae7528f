"""A provisional plan from a few chunks, and whether the survey of all rows bears it out."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

import numpy as np

from dasknw.engine.plan import Plan, fits_for, make_plan
from dasknw.engine.run import Run
from dasknw.errors import InputError
from dasknw.executors.base import Executor
from dasknw.model.encoding import Encoding, Labels, encoding_for
from dasknw.model.features import values_of
from dasknw.model.fit import Fit
from dasknw.model.fitted import Model
from dasknw.model.training_statistics import TrainingStatistics
from dasknw.model.variables import Variables
from dasknw.options import Regression
from dasknw.routes.base import READ_NANOSECONDS, PairRoute, Route, SummaryRoute
from dasknw.sources.base import Chunk, Source

_SPAN_MARGIN = 3.0  # by which all rows' range may exceed that of the few, in deviations
_LEAST_GROUPED_SPAN = 64.0
_MOST_LONE_GROUPS = 16  # of one row in the chunks. They stand for many groups that are not there
# A wrong guess wastes the sums, which is worth the risk if they cost little, or few readings.
_CHEAP_NANOSECONDS, _CHEAP_READINGS = 1e10, 30
_MOST_HALVINGS = 64  # from the latest row in the chunks to the latest of all


def guessed_plan(
    source: Source,
    chunks: Sequence[Chunk],
    probes: Sequence[TrainingStatistics],
    share: float,
    variables: Variables,
    options: Regression,
    executor: Executor,
    queries: Source,
    asked: Labels,
) -> Plan | None:
    """Plan as if all chunks were like the probes, which hold this share of the rows.

    `asked` are the queries' labels. Return None unless the plan is one pass, and likely to hold.
    """
    found, times = reduce(TrainingStatistics.merged, probes), round(1 / share)
    spread = found.spread
    lone = np.count_nonzero(spread.rows == 1)
    if not spread.weight.any(axis=1).all() or lone > _MOST_LONE_GROUPS or variables.metric.whitens:
        return None
    typical = _alike(probes, found, variables)
    scaled = {name: getattr(spread, name) * times for name in ("rows", "weight", "scatter")}
    found = replace(found, rows=found.rows * times, spread=spread._replace(**scaled))
    encoding = encoding_for(variables, found)
    encoding = replace(encoding.grown(asked), span=_span(encoding, found, variables, chunks))
    # A query's group must count as seen, since other chunks may have it.
    found = replace(found, groups=encoding.groups, spread=encoding.aligned(found))
    model = Model(source.schema, variables, found, encoding, found.rows)
    if model.needs_tuning(options):
        return None
    try:
        plan = make_plan(Run(model, source, executor), [options], queries)
    except InputError:  # if it is true of all rows, it is raised again
        return None
    route = plan.routes[0]
    # These plan more than the sums from the rows' statistics, or take further passes anyway.
    if (
        plan.partitioning
        or route.passes
        or options.neighbors
        or options.quantiles
        or options.regressors
    ):
        return None
    if isinstance(route, SummaryRoute):
        # Chunks that differ, as sorted ones do, may each fill cells of their own.
        fits = plan.summaries_fit if typical else route.summary_bytes * times < executor.memory / 3
        return plan if fits and len(plan.routes) == 1 else None
    reading = READ_NANOSECONDS * source.rows * len(options.train_columns)
    cheap = sum(r.cost for r in plan.routes) < max(_CHEAP_NANOSECONDS, _CHEAP_READINGS * reading)
    streams = len(plan.blocks) == 1 and all(isinstance(r, PairRoute) for r in plan.routes)
    return plan if typical and cheap and streams else None


def _span(
    encoding: Encoding, found: TrainingStatistics, variables: Variables, chunks: Sequence[Chunk]
) -> float:
    """Leave room for the extremes of the other chunks, which their footers may give."""
    span = _SPAN_MARGIN * encoding.span
    if variables.by:
        return max(span, _LEAST_GROUPED_SPAN)
    for name, [deviation], floor in zip(
        variables.targets, found.spread.deviation, encoding.scale.floors, strict=True
    ):
        ends = [end for chunk in chunks for end in chunk.bounds.get(name, ())]
        if ends and deviation and not (floor or variables.exposure or name in variables.durations):
            span = max(span, 1.5 * (max(ends) - min(ends)) / float(deviation))
    # No range is wider than this, in deviations of equally weighted rows.
    return min(span, max(2 * math.sqrt(found.rows), _SPAN_MARGIN * encoding.span))


def _alike(
    probes: Sequence[TrainingStatistics], found: TrainingStatistics, variables: Variables
) -> bool:
    """Say whether a typical probe covers most of the values and labels that they all have."""

    def extents(part: TrainingStatistics) -> list[float]:
        labels = [*part.labels.values(), *([] if part.groups is None else [part.groups])]
        values = values_of(variables.continuous, part.sample, {}).values()
        middles = (np.quantile(each, [0.1, 0.9], method="nearest") / 2 for each in values)
        return [*map(len, labels), *map(np.ptp, middles)]

    typical = np.median([extents(probe) for probe in probes if probe.rows], axis=0)
    return bool((typical >= 0.6 * np.array(extents(found))).all())


def confirmed(guess: Plan, summed: Encoding, run: Run, options: Regression) -> list[Route] | None:
    """Return the guess's routes for the true fits, if sums in the encoding `summed` serve them."""
    [fits] = fits_for(run, [options], guess.queries)
    if len(fits) != len(guess.routes) or not run.model.encoding.grew_from(summed.stamp):
        return None
    routes = []
    for route, fit in zip(guess.routes, fits, strict=True):
        old = route.fit
        ageing, then = fit.encoder.ageing, old.encoder.ageing
        if ageing and then and (then[1] - ageing[1]) * ageing[0] <= 1:
            fit = replace(fit, encoder=replace(fit.encoder, ageing=then))  # any late time serves
        # A summary bounds its own errors, so that any budget can be checked against it.
        exact = fit.identity == old.identity and fit.error_budget >= old.error_budget
        if not ((exact or isinstance(route, SummaryRoute)) and _same_rows(fit, old)):
            return None
        routes.append(replace(route, fit=fit))
    return routes


def _same_rows(fit: Fit, old: Fit) -> bool:
    halvings = (old.latest[1] - fit.latest[1]) * fit.log_factors[-1] if fit.layout.decays else 0
    return (
        (fit.encoder.identity, fit.signature.vast) == (old.encoder.identity, old.signature.vast)
        and np.array_equal(fit.widths, old.widths)
        and halvings < _MOST_HALVINGS
    )
