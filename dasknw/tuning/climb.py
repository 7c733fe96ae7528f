"""Explores on few rows, then carries the best point up through larger tables to the real one."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from dasknw.tuning.criterion import Score
from dasknw.tuning.descent import descend, explore, refine, sweep
from dasknw.tuning.holdout import Holdout
from dasknw.tuning.judge import NEGLIGIBLE, Judge
from dasknw.tuning.sample import MOST_ROWS
from dasknw.tuning.space import DROP, OCTAVE, Point, Space

_FEW_ROWS = 1_200  # so few that a candidate costs little more than planning it
_GROWTH = 16  # each table has at most so many times the rows of the one before
HUGE_ROWS = 5_000_000  # from here on, passes are few and stay near the guess
_CLEARLY = 3  # standard errors


class Found(NamedTuple):
    """The best point so far for one degree, and the judge of the table that it is meant for."""

    judge: Judge
    point: Point
    needed: frozenset[int] = frozenset()  # axes whose windows gain clearly, and so on more rows too

    @property
    def score(self) -> Score:
        self.judge.losses([self.point])
        return self.judge.scores[self.point]

    def beats(self, other: "Found", errors: float = _CLEARLY) -> bool:
        """Say whether its loss is less by so many standard errors."""
        one, two = self.score, other.score
        return two.loss - one.loss > NEGLIGIBLE + errors * self.judge.criterion.noise(one, two)


def climb(spaces: Sequence[Space], holdout: Holdout) -> Found:
    """Return the best point in any of these spaces, which differ by their rising degrees."""
    rivals, done = guesses(spaces, holdout)
    if len(rivals) > 1 and not done:
        rivals = [each._replace(point=_resized(each.judge, each.point)) for each in rivals]
    best = rivals[0]
    for each in rivals[1:]:
        # A higher degree costs more to compute, and extrapolates more wildly.
        best = each if each.beats(best, errors=not spaces[0].base.validation) else best
    return best if done else _refined(best)


def guesses(spaces: Sequence[Space], holdout: Holdout) -> tuple[list[Found], bool]:
    """Return a guess for each degree that may win, and whether they are final already."""
    if not spaces[0].axes:
        return [Found(Judge(space, holdout), ()) for space in spaces], True
    first, *larger = _tables(spaces[0], holdout)
    judge = Judge(spaces[0], first, exact=not larger)
    rivals = [_simplified(Found(judge, explore(judge)))]
    for space in spaces[1:]:
        judge, lower = Judge(space, first, exact=not larger), rivals[-1]
        start = _resized(judge, space.widened(lower.point, OCTAVE // 2))
        rivals.append(_simplified(Found(judge, descend(judge, sweep(judge, start)))))
        if lower.beats(rivals[-1]):
            break
    for table in larger:
        # More rows only favour the higher degree.
        rivals = [
            _grown(each, table, top=table is holdout)
            for at, each in enumerate(rivals)
            if not any(higher.beats(each) for higher in rivals[at + 1 :])
        ]
        rivals = rivals if table is holdout else list(map(_refined, rivals))
    return rivals, not larger


def _tables(space: Space, holdout: Holdout) -> list[Holdout]:
    """Return samples of the table that grow in equal ratios, and then the table itself."""
    sample, rows = holdout.sample, holdout.train_rows
    if holdout.in_memory and len(sample) <= _FEW_ROWS:
        return [holdout]
    # Each group needs some rows, and many more than a given number of neighbours.
    neighbors = space.base.neighbors if isinstance(space.base.neighbors, int) else 0
    few = min(max(_FEW_ROWS, max(30, 4 * neighbors) * rows / space.rows), 8_000, rows)
    steps = math.ceil(math.log(rows / few, _GROWTH))
    # Ties may make a large sample unlike the table.
    most = MOST_ROWS // 2 if sample.share == 1 or sample.counts.mean() < 1.1 else 8_000
    sizes = {int(min(few * (rows / few) ** (step / steps), most)) for step in range(1, steps)}
    between = (holdout.thinned(size, 2_000) for size in sorted(sizes) if size > 2 * few)
    return [holdout.thinned(int(few), _FEW_ROWS), *between, holdout]


def _grown(found: Found, table: Holdout, top: bool) -> Found:
    small, space = found.judge, found.judge.space
    passes = 3 if table.train_rows >= HUGE_ROWS and top else 10
    exact = top and table.complete
    judge = Judge(space, table, exact, not exact, passes, small.harmless_tol)
    guess = space.grown(found.point, table.train_rows / small.holdout.train_rows)
    return Found(judge, guess, found.needed)


def _resized(judge: Judge, point: Point) -> Point:
    return judge.best(point, (judge.space.widened(point, by * OCTAVE / 2) for by in (-1, 1)))


def _refined(found: Found) -> Found:
    judge = found.judge
    wide = judge.holdout.train_rows < HUGE_ROWS or judge.holdout.in_memory
    found = found._replace(point=refine(judge, found.point, wide))
    return _simplified(found) if wide else found


def _simplified(found: Found) -> Found:
    """Take away the windows that gain nothing and, above degree 0, the slopes that gain nothing.

    Validation alone keeps an unrelated feature about one time in three. So unless the user chose
    the criterion, a feature also goes if its gain is small and within the noise.
    """
    (judge, point, needed), space = found, found.judge.space
    unproven = [i for i in range(len(point) if judge.affords(len(point)) else 0) if i not in needed]
    for index in unproven:
        used = (at not in space.windowless(i)[-1:] for i, at in enumerate(point) if i != index)
        lenient = any(used) and not space.base.validation
        for at in (at for at in space.windowless(index) if at > point[index]):
            without = space.moved(point, index, at)
            before, after = judge.losses([point, without])
            if after - before <= NEGLIGIBLE + lenient * judge.margin(point, without):
                point = without
            elif Found(judge, point).beats(Found(judge, without)):
                needed |= {index}
                break
    # With fewer slopes to fit, the other windows may be narrower.
    dropped = point.count(DROP) > found.point.count(DROP)
    return Found(judge, descend(judge, point) if dropped else point, needed)
