"""Finds the classes of a target of labels, in a pass that reads that column alone."""

from collections.abc import Sequence
from copy import copy

import pyarrow as pa

from dasknw.engine.reuse import Reuse
from dasknw.engine.tasks import CHUNK_ROWS, Partial, States, assign, chunks_for, reading_tasks
from dasknw.errors import InputError
from dasknw.executors.base import Executor
from dasknw.model.classes import Distinct, check_options
from dasknw.options import Regression
from dasknw.progress.meters import phase
from dasknw.sources.base import Chunk, Source


def with_classes(
    source: Source, options: Regression, executor: Executor, reuse: Reuse | None = None
) -> Source:
    """Return the same rows, with the target's classes noted in their schema."""
    check_options(options)
    [name] = options.target
    chunks, tasks = chunks_for(source, reading_tasks(source, executor), reuse is not None)
    shares = assign(source, [(chunk,) for chunk in chunks], tasks)
    shares = [reuse.keyed(each, "classes") for each in shares] if reuse else shares
    with phase("Finding classes"):
        refs = [each.submit(executor, "Finding classes", None, _distinct, name) for each in shares]
        found = executor.gather([executor.reduce(Partial.merged, refs)])[0].states if refs else {}
    if not (found and len(found[0].labels)):
        raise InputError(f"No training row is left that has a label in {name!r}.")
    return retyped(source, found[0].noted_in(source.schema.field(name)))


def retyped(source: Source, field: pa.Field) -> Source:
    """Return the same rows, with this field in place of its namesake."""
    source = copy(source)
    source.schema = source.schema.set(source.schema.get_field_index(field.name), field)
    return source


def _distinct(chunks: Sequence[Chunk], name: str) -> States:
    found = None
    for chunk in chunks:
        for batch in chunk.read([name], CHUNK_ROWS // 8):
            some = Distinct.of(name, batch[name])
            found = some if found is None else found.merged(some)
    return {} if found is None else {0: found}
