"""What a route is: which fits it serves, what it costs, and how it turns rows into sums."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, Self

import numpy as np

from dasknw.model.columns import Columns
from dasknw.model.encoder import Encoder, Queries
from dasknw.model.fit import Fit
from dasknw.model.sums import Sums
from dasknw.routes.density import DensityEstimate

if TYPE_CHECKING:
    from dasknw.routes.pairwise.passes import Passes

READ_NANOSECONDS = 4  # for one value of a Parquet file
CALL_QUERIES = 1000  # that come at a time, if the work is `lasting`


@dataclass(frozen=True)
class Workload:
    """What a route knows of the job when it estimates its cost."""

    fit: Fit
    rows: int
    queries: int
    batch: int  # rows that are encoded at once
    threads: int
    memory: int  # bytes for each thread
    cached: bool
    sample: Columns  # of the training rows
    index_memory: int  # bytes that indexes of all the rows may take
    asked: Callable[[], list[Columns]]  # reads a few queries, or none if they cannot be read yet
    stride: int = 0  # the fewest rows worth reading alone, or 0 if tasks cannot choose their rows
    lasting: bool = False  # whether an index would serve later calls too, and so is worth building
    blocks: int = 1  # that the queries are cut into
    part: float = 1.0  # the share of the fit's rows that are here, if they have been partitioned

    @cached_property
    def some_queries(self) -> np.ndarray:
        queries = self.fit.encoder.queries(self.asked(), False)
        return queries.rows[queries.live]

    @cached_property
    def early_share(self) -> float:
        """The share of queries that precede some row under `past_only` or `half_life`."""
        fit, layout = self.fit, self.fit.layout
        if not (layout.past_only or layout.decays):
            return 0.0
        rows, (instant, tick) = self.some_queries, fit.latest
        early = rows[:, layout.discrete[-1]] < tick if layout.decays else False
        if layout.past_only:
            early |= rows[:, layout.time] + rows[:, layout.time + 1] <= instant
        return float(np.sum(early)) / max(len(rows), 1)

    @cached_property
    def density(self) -> DensityEstimate:
        # What is kept must not depend on how many queries happened to come first.
        pairs = np.inf if self.cached or self.lasting else self.rows * self.queries
        return DensityEstimate(self.fit, self.sample, pairs, self.part)


class Accumulator(Protocol):
    """Takes encoded training rows, a batch at a time, into a state that has `merged(other)`."""

    def add(self, rows: np.ndarray) -> None:
        """`rows` follow `fit.layout`. Their coordinates are not yet divided by `fit.widths`."""

    @property
    def state(self) -> Any: ...


@dataclass(frozen=True)
class Visits:
    """The work that follows the sums, for statistics that need each query's rows one by one."""

    index_bytes: float = 0.0  # for a tree over all the rows, or 0 if they stream by
    cost: float = field(default=0.0, compare=False)  # the part of the route's that is theirs
    cells: int = field(default=0, compare=False)  # of queries that may share their rows' moments
    samplers: tuple[Any, ...] = ()  # they draw the rows that stand for all in wide windows


@dataclass(frozen=True, eq=False)
class Route:
    """A subclass is a way to compute. An instance is one fit, planned that way."""

    name: ClassVar[str]  # as the option `route` and the run's record give it
    fit: Fit
    cost: float = 0.0  # nanoseconds on one core
    reason: str = ""  # why the planner took it
    visits: Visits = field(default=Visits(), kw_only=True)
    passes: "Passes | None" = field(default=None, kw_only=True)  # the visits of Newton's method

    @classmethod
    def serves(cls, fit: Fit) -> bool:
        """Mind all of the signature: the kernel, and also masks, groups, terms and `vast`."""
        raise NotImplementedError

    @classmethod
    def priced(cls, work: Workload, earlier: Sequence["Route"]) -> Self:
        """Plan `work.fit` on this route. It may share work with `earlier` fits of the same pass."""
        raise NotImplementedError

    @classmethod
    def suits_small(cls, work: Workload) -> bool:
        """Whether to take it unpriced for a small job. The first in `ROUTES` that suits wins."""
        return False

    @property
    def needs_certifying(self) -> bool:
        """Whether its error bounds may break the promise, so that some queries are recomputed."""
        return self.fit.layout.wild or self.fit.subtracts

    def arranged(self, queries: Queries) -> Queries:
        """Order the `live` queries so that any run of them is quick to answer together."""
        return queries

    def roughened(self, error_budget: float) -> Self:
        """Return this route for the rough fit, unless it would have to certify that one too."""
        own = replace(self, passes=self.passes and self.passes.roughened(error_budget))
        rough = replace(own, fit=self.fit.roughened(error_budget))
        return own if rough.needs_certifying else rough

    def recompute_radius(self, mass: float) -> float:
        """Return the bandwidths past which no row matters to a recomputed query of this mass."""
        return np.inf


class PairRoute(Route):
    """Streams the training rows past each block of queries."""

    grows_trees: ClassVar[bool] = False  # and so gains from many rows in each task

    @classmethod
    def priced(cls, work: Workload, earlier: Sequence[Route]) -> Self:
        return cls(work.fit, cls.estimate(work))

    @classmethod
    def estimate(cls, work: Workload) -> float:
        """Return the job's cost, in nanoseconds on one core."""
        raise NotImplementedError

    def accumulator(self, queries: Queries) -> Accumulator:
        """Its state is the `Sums` of these queries. Only those that are `live` need any.

        Start from `Sums.empty`, set a whole `SHIFT`, fill each term's `sum_column` divided by
        2^shift, and add the route's name to `routes`.
        """
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class SummaryRoute(Route):
    """Compresses the rows to a summary that serves any queries, and that the cache can keep."""

    summary_bytes: float = 0.0
    regions: int = 1  # the parts of a summary that is too large for one worker
    slabs: int = 1  # tasks that share the evaluation of one region for one block
    prepared_bytes: float = field(default=0.0, kw_only=True)  # that `prepared` may add, if any

    @property
    def encoder(self) -> Encoder:
        """That of the rows that it summarises."""
        return self.fit.encoder

    @property
    def summary_key(self) -> Hashable:
        """Equal for fits that can share a summary. Its `repr` keys the cache."""
        raise NotImplementedError

    def batch(self, most: int) -> int:
        """Return how many rows to summarise at once."""
        return most

    def summariser(self, region: int) -> Accumulator:
        raise NotImplementedError

    def prepared(self, summary: Any) -> Any:
        """Return a whole summary in a form that answers many small calls of this fit quickly."""
        return summary

    def evaluate(self, summary: Any, queries: Queries, slab: int) -> Sums:
        """Return the sums of one slab of the queries, and empty sums for the others."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class IndexRoute(Route):
    """Holds all the rows in one index in memory, which serves every stage and every block."""

    # Whether a query costs so little that copying it to a slab and back would cost more.
    whole_blocks: ClassVar[bool] = False
    index_bytes: float = 0.0  # at the peak, while it is built
    parts: int = 1  # tasks that build it. The index is the list of what they return
    most_slabs: float = np.inf  # tasks that may share a block of queries

    def index(self, batches: list[np.ndarray], part: int) -> Any:
        """Build one part from the encoded rows, which are one batch if there is one part.

        Tasks share it, and none may change it.
        """
        raise NotImplementedError

    def windows(self, index: Any, queries: Queries) -> np.ndarray:
        """Return (queries, 2): the columns that `neighbors` add to each query.

        Any further columns come back to `sums` as the queries' `shortlists`.
        """
        raise NotImplementedError

    def sums(self, index: Any, queries: Queries) -> Sums:
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class LogRoute(Route):
    """For rows in the order of time. A block reads only the stretches of them that it overlaps."""

    stride: int = 0  # rows in a stretch

    def past(self, batches: Iterable[np.ndarray]) -> Any:
        """Return all that later queries need of one stretch, given its encoded rows."""
        raise NotImplementedError

    def checkpoints(self, pasts: list[Any]) -> Any:
        """Return what `resumed` needs, from the past of each stretch."""
        raise NotImplementedError

    def resumed(
        self, checkpoints: Any, queries: Queries, stretches: range
    ) -> tuple[Accumulator, list[int]]:
        """Return an accumulator for one task's stretches, and those whose rows it must be given."""
        raise NotImplementedError
