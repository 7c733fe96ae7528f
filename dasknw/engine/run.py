"""One run of a fitted model: where its rows lie, who reads them, and what can be reused."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from dasknw.engine.reuse import Reuse
from dasknw.executors.base import Executor
from dasknw.model.fitted import Model
from dasknw.sources.base import Source

if TYPE_CHECKING:
    from dasknw.engine.one_pass import HeadStart


@dataclass(frozen=True, eq=False)
class Run:
    model: Model
    source: Source
    executor: Executor
    reuse: Reuse | None = None
    files_read: frozenset[str] = frozenset()  # by the survey
    head_start: "HeadStart | None" = None  # sums that were made during the survey
