"""What a statistic declares: its result columns, the sums that it needs, and how it finishes."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, ClassVar

import numpy as np

from dasknw.model.encoder import Queries
from dasknw.model.fit import Fit
from dasknw.model.local_fit import LocalFit
from dasknw.model.signature import KernelSignature
from dasknw.model.terms import Term
from dasknw.model.variables import Variables
from dasknw.options import Regression

Quantities = dict[str, np.ndarray]  # each is (targets, queries), or broadcasts to that


class Holds(Enum):
    """The type of a result column."""

    NUMBER = auto()
    TARGET = auto()  # a value in the target's unit, and so a duration if the target is one
    STATUS = auto()  # a position in `results.STATUSES`

    @property
    def null(self) -> Any:
        return np.uint8(0) if self is Holds.STATUS else np.nan


@dataclass(frozen=True)
class Statistic:
    """Routes, workers and the cache see only its terms, so it runs wherever they do."""

    option: ClassVar[str] = ""  # that switches it on. Without one it is always wanted

    def columns(self, options: Regression, variables: Variables) -> dict[str, Holds]:
        """Name its result columns for one target."""
        raise NotImplementedError

    def terms(self, signature: KernelSignature) -> Iterable[Term]:
        """List the sums that it needs. Those that several statistics list are summed once."""
        return ()

    def carried(self, fit: Fit) -> list[str]:
        """Name what `finish` returns beside its columns. A later stage reads it from the draft."""
        return []

    def finish(self, local: LocalFit) -> Quantities:
        """Return its columns for a batch of queries. Those without support stay null.

        `local.sums.of(terms)` gives its sums, in which y is less `centre` and over `unit`.
        """
        raise NotImplementedError

    def contrasts(self, local: LocalFit) -> dict[str, np.ndarray]:
        """For each of its columns of standard errors, say what that is the error of.

        It is a combination of the fit's coefficients, (size, queries), and NaN where there is
        none. `Interval` fills these columns.
        """
        return {}

    def assemble(self, fit: Fit, queries: Queries, found: Quantities) -> Quantities:
        """Amend a whole block's columns, once every query in it is final."""
        return found
