"""Surveys the training rows and sums them in the same read.

Rows that take little memory are simply held there. Of a larger table only a few chunks are. They
give a provisional plan, and one pass then both describes and sums every chunk. If the survey does
not bear the plan out, its sums are dropped, and the job goes on as it would after any survey.
"""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from dasknw.engine.blocks import load_queries
from dasknw.engine.describing import Describer, gathered
from dasknw.engine.guess import confirmed, guessed_plan
from dasknw.engine.plan import Plan, make_plan
from dasknw.engine.provisional import findings_of, sums_of, survey_and_add
from dasknw.engine.run import Run
from dasknw.engine.tasks import CHUNK_ROWS, Partial, assign, chunks_for, cut, reading_tasks
from dasknw.executors.base import Executor, Ref
from dasknw.model.encoding import Encoding, Labels, continued
from dasknw.model.features import Ordinal
from dasknw.model.training_statistics import TrainingStatistics
from dasknw.model.variables import Variables
from dasknw.options import Regression
from dasknw.routes.base import SummaryRoute
from dasknw.sources.base import Chunk, Source
from dasknw.sources.held import HeldSource, read_all

_HELD_SHARE = 6  # of a thread's memory. Any rows that an index could take then fit
_TEXT_BYTES = 40  # a guess, for each value
_MOST_PROBES, _PROBED_ROWS = 16, 3 * CHUNK_ROWS
_LABEL = "Surveying and summing"


@dataclass(frozen=True)
class HeadStart:
    """The sums of a provisional plan."""

    plan: Plan
    encoding: Encoding  # that they are in
    sums: dict[Hashable, Ref]  # as `Plan.ahead`

    def encoding_for(self, new: Encoding, found: TrainingStatistics) -> Encoding:
        """Return an encoding grown from that of the sums if it suits all rows, or else `new`."""
        kept = continued(self.encoding, new, found)
        tamed = ((new.scale.floors > 0) & (kept.scale.floors == 0)).any()
        if tamed or not kept.grew_from(self.encoding.stamp):
            return new
        return replace(kept, span=max(new.span, self.encoding.span))


def planned(run: Run, options: Regression, queries: Source) -> Plan:
    """As `make_plan`, but start from the sums that were made during the survey, if they hold."""
    if (start := run.head_start) and (
        routes := confirmed(start.plan, start.encoding, run, options)
    ):
        return replace(start.plan, run=run, routes=routes, ahead=start.sums)
    return make_plan(run, [options], queries)


def held(source: Source, describer: Describer, executor: Executor) -> Source | None:
    """Return the source with all its rows in memory, if they take little of it."""
    if source.rows > _room(source, describer, executor):
        return None
    chunks, tasks = chunks_for(source, reading_tasks(source, executor), cached=False)
    return _holding(source, chunks, cut(chunks, tasks), describer, executor)


def _room(source: Source, describer: Describer, executor: Executor) -> int:
    """Return how many rows may be held."""
    types = (source.schema.field(name).type for name in describer.columns)
    row_bytes = sum(8 if pa.types.is_primitive(each) else _TEXT_BYTES for each in types)
    return executor.memory // _HELD_SHARE // row_bytes


def _holding(
    source: Source,
    chunks: Sequence[Chunk],
    shares: Sequence[Sequence[Chunk]],
    describer: Describer,
    executor: Executor,
) -> HeldSource:
    how = describer.columns, describer.batch
    refs = [executor.submit(read_all, source.send(share, executor), *how) for share in shares]
    return HeldSource(source, chunks, shares, refs)


def survey_and_sum(
    source: Source, describer: Describer, options: Regression, executor: Executor, queries: Source
) -> tuple[Partial, HeadStart | None]:
    """Return the survey of a table that is too large to hold, and the sums if any were made."""
    room, tasks = _room(source, describer, executor), reading_tasks(source, executor)
    chunks = source.chunks(max(min(CHUNK_ROWS, room // 2), 1))
    count = min(room, _PROBED_ROWS) // max(chunk.rows for chunk in chunks)
    count = min(count, _MOST_PROBES, len(chunks))
    probes = [chunks[at] for at in np.linspace(0, len(chunks) - 1, count or 1).astype(int)]
    partly = _holding(source, chunks, [(probe,) for probe in probes], describer, executor)
    units, variables = [(chunk,) for chunk in chunks], describer.variables

    refs = [executor.submit(describer.states, partly.send([each], executor)) for each in probes]
    asked = Labels({}, None)
    coded = [each.name for each in variables.discrete if not isinstance(each, Ordinal)]
    if (coded or variables.by) and queries.rows <= CHUNK_ROWS:  # as one block's may be
        sent = queries.send(queries.chunks(CHUNK_ROWS), executor)
        [asked] = executor.gather([executor.submit(_labels, sent, variables, coded)])
    found = [states[0] for states in executor.gather(refs) if states]
    share = sum(probe.rows for probe in probes) / source.rows
    known = share, variables, options, executor, queries, asked
    if not (plan := found and guessed_plan(source, chunks, found, *known)):
        return describer.surveyed(assign(partly, units, tasks), executor), None

    routes, route = executor.share(plan.routes), plan.routes[0]
    if isinstance(route, SummaryRoute):
        keys: list[Hashable] = [(route.summary_key, region) for region in range(route.regions)]
        tasks, block = plan.summary_tasks(route.regions), None
    else:
        keys, tasks = ["pairs"], max(tasks, plan.pair_tasks)
        block = executor.submit(load_queries, queries.send(plan.blocks[0], executor), routes)
    shares, sums = assign(partly, units, tasks), dict[Hashable, Ref]()

    def findings() -> Iterator[Ref]:
        for region, key in enumerate(keys):
            work = survey_and_add, describer, routes, block, region, plan.batch
            refs = (each.submit(executor, _LABEL, None, *work) for each in shares)
            merged = executor.reduce(Partial.merged, refs)
            sums[key] = executor.submit(sums_of, merged)
            yield executor.submit(findings_of, merged)

    # Every region meets the same labels in the same order, so one speaks for all.
    seen, encoding = gathered(executor, _LABEL, len(keys) * len(shares), findings())[0]
    return seen, HeadStart(plan, encoding, sums)


def _labels(chunks: Sequence[Chunk], variables: Variables, coded: list[str]) -> Labels:
    """Return the queries' distinct labels. Sums of pairs need no codes for any others."""
    found = Labels({}, None)
    for chunk in chunks:
        for batch in chunk.read([*{*coded, *variables.by}], CHUNK_ROWS):
            labels = {name: variables.labels(name, batch[name]).drop_null() for name in coded}
            groups = variables.groups(batch).drop_null() if variables.by else None
            found = found.appended(Labels(labels, groups))
    return found
