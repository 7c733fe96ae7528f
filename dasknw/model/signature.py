"""The layout of encoded rows, and all else that compiled code is specialised to."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, combinations_with_replacement

from dasknw.model.families import Family
from dasknw.model.geometry import Direction, Regressor
from dasknw.model.kernels import KERNELS, Kernel, UserFunction
from dasknw.model.metrics import Euclidean, Metric, UserMetric
from dasknw.model.terms import Channel, Monomial, Term, monomials


@dataclass(frozen=True)
class RowLayout:
    """An encoded row is one run of float64 values: its keys, and then its channels.

        axes | other coordinates | categories | ordinal levels | time (2) | group | fold | channels

    Distances are measured on the axes. Every sum is linear in the channels, so rows can be merged
    or replaced by equivalent ones. In place of channels, a query has its window and its own
    centres, if the fit needs them.
    """

    axes: int
    coordinates: int
    categories: int
    ordinals: int
    past_only: bool
    grouped: bool
    folded: bool  # a query skips the rows of its own fold
    targets: int
    wild: bool  # rows carry magnitudes, which bound errors: see `model.scale`
    channels: tuple[Channel, ...] = ()  # sorted, so w is first and those of w² are last
    decays: bool = False  # the last ordinal is the column of `half_life`
    recentred: bool = False  # rows hold plain y in place of w y, and each query has its own centre

    @cached_property
    def discrete(self) -> range:
        return range(self.coordinates, self.coordinates + self.categories + self.ordinals)

    @cached_property
    def time(self) -> int:
        return self.discrete.stop

    @cached_property
    def boxed(self) -> int:
        """How many leading columns a bounding box covers."""
        return self.time + 2 * self.past_only

    @cached_property
    def group(self) -> int:
        return self.boxed

    @cached_property
    def fold(self) -> int:
        return self.group + self.grouped

    @cached_property
    def keys(self) -> int:
        """How many columns come before the channels."""
        return self.fold + self.folded

    @cached_property
    def width(self) -> int:
        return self.keys + len(self.channels)

    @cached_property
    def bounded(self) -> list[Channel]:
        """The channels whose sums have an error bound. They are positive, and bound the others."""
        return [channel for channel in self.channels if channel.magnitude or not channel.power]

    @cached_property
    def masked(self) -> bool:
        """Whether anything but distance bears on a pair's weight, groups aside."""
        return bool(self.discrete) or self.past_only or self.folded

    def of_targets(self, power: int, magnitude: bool = False, weights: int = 1) -> list[Channel]:
        """Return the channel w^weights y^power of each target."""
        return [Channel(weights, magnitude, power, target) for target in range(self.targets)]


@dataclass(frozen=True)
class KernelSignature:
    """The structure of a fit, free of its numbers. Equal signatures share compiled code."""

    layout: RowLayout
    kernel: str | UserFunction
    metric: Metric  # on the axes, after any change of coordinates
    chords: tuple[int, ...]  # how many axes each feature spans
    directions: tuple[Direction, ...]  # of the local polynomial, and then of regressors
    degree: int
    adaptive: bool  # each query has its own window: 1 / radius^2, and whether K is flat in it
    vast: bool  # some row, such as a placeholder of 1e308, is so far off that offsets overflow
    exp_degree: int  # of the polynomial that stands for 2^t
    apart: bool = False  # no row lies on a query, which makes a kernel with a pole quicker
    regressors: tuple[int, ...] = ()  # the number of each one's direction
    link: Family | None = None  # sums are then those of a Newton step: see `pairwise.links`
    terms: tuple[Term, ...] = field(default=(), hash=False)  # the first is the kernel mass

    def summing(self, terms: Iterable[Term]) -> "KernelSignature":
        """Return this signature with these terms, and with the channels that they need."""
        terms = list(dict.fromkeys([Term(), *terms]))
        sized = {term.channel for term in terms if term.channel.power and self.layout.wild}
        terms += [Term(channel._replace(magnitude=True)) for channel in sorted(sized)]
        layout = replace(self.layout, channels=tuple(sorted({term.channel for term in terms})))
        return replace(self, layout=layout, terms=tuple(terms))

    @property
    def polynomial(self) -> range:
        """The numbers by which monomials name the polynomial's directions."""
        return range(sum(each.kind is not Regressor for each in self.directions))

    @property
    def has_slopes(self) -> bool:
        """Whether the local fit is more than a weighted mean."""
        return bool(self.degree or self.regressors)

    def basis(self, degree: int) -> list[Monomial]:
        """List the local fit's terms: the constant, the regressors, then the polynomial's."""
        return list(dict.fromkeys([(), *zip(self.regressors), *monomials(self.polynomial, degree)]))

    def products(self, degree: int, factors: int) -> list[Monomial]:
        """List the distinct products of so many terms of the basis, by rising degree."""
        if not self.regressors:
            return monomials(self.polynomial, degree * factors)
        each = combinations_with_replacement(self.basis(degree), factors)
        return sorted({tuple(sorted(chain(*some))) for some in each}, key=lambda m: (len(m), m))

    @cached_property
    def positions(self) -> dict[Term, int]:
        return {term: position for position, term in enumerate(self.terms)}

    @cached_property
    def order(self) -> int:
        """The highest degree of any monomial in the sums."""
        return max(len(term.monomial) for term in self.terms)

    @property
    def named(self) -> Kernel | None:
        return KERNELS[self.kernel] if isinstance(self.kernel, str) else None

    @cached_property
    def compact(self) -> bool:
        kernel = self.named
        return kernel is not None and (kernel.compact or (kernel.pole and self.adaptive))

    @cached_property
    def boundable(self) -> bool:
        """Whether a box bounds the weights in it. A user's function promises nothing."""
        return isinstance(self.kernel, str) and not isinstance(self.metric, UserMetric)

    @property
    def radial(self) -> bool:
        """Whether a weight is a known function of Euclidean distance, alike for all queries."""
        return self.named is not None and isinstance(self.metric, Euclidean) and not self.adaptive

    @property
    def gaussian(self) -> bool:
        """Whether a weight is a product of Gaussians, one for each axis."""
        return self.radial and self.kernel == "gaussian" and self.layout.axes > 0

    @property
    def centres(self) -> int:
        """The first of a query's columns that hold its own centres."""
        return self.layout.keys + 2 * self.adaptive
