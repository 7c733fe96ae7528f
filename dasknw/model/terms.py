"""The sums that statistics ask for. Each is linear in the rows, so sums over parts add up."""

from itertools import combinations_with_replacement
from typing import NamedTuple

Monomial = tuple[int, ...]  # the directions whose offsets from the query, in bandwidths, multiply


class Channel(NamedTuple):
    """A value that each row carries: `w^weights * y^power`, where w is its sample weight.

    y is a target less its centre or, with `magnitude`, that target's magnitude (see `model.scale`).
    """

    weights: int = 1  # the power of w, and of the kernel in its sums: 1 or 2
    magnitude: bool = False
    power: int = 0
    target: int = 0
    per_exposure: bool = False  # divides by the exposure, which is a factor of w
    cluster: bool = False  # in place of all that, the code of the row's cluster. It is never summed

    @property
    def largest(self) -> float:
        """y is clipped to this size before a power above 1, so that sums stay finite."""
        return 2.0 ** (800 // self.power)


WEIGHT, SQUARED_WEIGHT = Channel(), Channel(weights=2)
CLUSTER = Channel(weights=2, cluster=True)


class Term(NamedTuple):
    """The sum over rows of `K^channel.weights * channel * monomial`, for one query.

    K is the kernel times any category factors. With `slope`, -K'(u) / u takes its place.
    With `likelihood`, a family's log-likelihood takes that of the channel.
    """

    channel: Channel = WEIGHT
    monomial: Monomial = ()
    slope: bool = False
    likelihood: bool = False


def monomials(directions: range, degree: int) -> list[Monomial]:
    """List monomials by rising degree, so that each lower fit is a leading part of the next."""
    return [m for d in range(degree + 1) for m in combinations_with_replacement(directions, d)]
