"""Parts of the pairwise routes' costs, in nanoseconds. `benchmarks/planner.py` checks them."""

import math

import numpy as np

from dasknw.model import kernels
from dasknw.model.fit import Fit
from dasknw.model.metrics import UserMetric
from dasknw.routes.base import CALL_QUERIES, Workload
from dasknw.routes.pairwise import functions, neighbors, sieve
from dasknw.simd.lanes import LANES, WIDTH

VECTOR = 0.6 if WIDTH == 8 else 1.0  # the cost of vector arithmetic, beside that with AVX2


def pair(fit: Fit) -> float:
    """Return the cost of one row for one query."""
    signature, layout = fit.signature, fit.layout
    exponential = (0.1 + 0.03 * signature.exp_degree) * (not signature.compact or layout.masked)
    unusual = signature.metric.cost * layout.axes
    if isinstance(signature.kernel, kernels.UserFunction):
        unusual += functions.cost(signature.kernel, 0)
    if isinstance(signature.metric, UserMetric) and signature.metric.probed:
        unusual += functions.cost(signature.metric.probed, layout.axes)
    plain = 0.15 + 0.1 * layout.boxed + 0.08 * len(signature.terms) + exponential
    if link := signature.link:
        plain += 0.3 + 0.03 * signature.exp_degree + 0.6 * link.bounded
    return VECTOR * plain + unusual


def pairs(work: Workload) -> float:
    """Count the pairs within groups. Each group's last queries leave some lanes spare."""
    return work.rows * (work.queries * work.density.group_share + (LANES - 1) / 2)


def handling(work: Workload, indexed: bool = False) -> float:
    """Return the cost of encoding rows, of sorting them by group, and of finding any neighbours."""
    grouping = -8 * math.log2(work.density.group_share) if work.fit.layout.grouped else 0
    return work.rows * (3.0 * work.fit.layout.width + grouping) + search(work, indexed)


def search(work: Workload, indexed: bool) -> float:
    fit, density = work.fit, work.density
    if not fit.neighbors:
        return 0
    radius, widening = _radius(work), blur(work, 24, indexed)
    share, passes = density.share(radius + widening), 1
    each = VECTOR * (0.3 + 0.1 * fit.layout.boxed)
    if neighbors.thinning(fit) == 1:
        ranking = fit.neighbors * (10 + 0.2 * fit.neighbors)
    else:
        share, passes = share - density.share(np.maximum(radius - widening, 0)), 4
        ranking = 5000
    growing = 0 if indexed else trees(work)
    measuring = pairs(work) * min(min(float(share.mean()), 1) * each, sifting(fit))
    return passes * (growing + walking(work, indexed) + measuring) + work.queries * ranking


def sifting(fit: Fit) -> float:
    """Return the cost of a pair in a sieve, which takes over from a tree that prunes little."""
    return 0.1 + 0.02 * fit.layout.axes if sieve.serves(fit) else math.inf


def trees(work: Workload) -> float:
    return work.rows * (25 + 6 * work.fit.layout.width)


def walking(work: Workload, indexed: bool) -> float:
    """Return the cost of bundling the queries, and of finding their places in each tree."""
    count = 1 if indexed else max(work.rows / work.batch, min(work.threads, 2))
    return work.queries * (250 + count * 10 * math.log2(max(work.rows / count / 64, 2)))


def walk(work: Workload, share: np.ndarray, indexed: bool = False) -> float:
    """Return the cost of walking trees and weighing this share of the pairs, for each probe."""
    judging = 0.4 if work.fit.layout.masked and not indexed else 0.2  # its leaves are smaller
    each = min(float(share.mean()), 1) * (pair(work.fit) + judging)
    weighing = pairs(work) * (min(each, sifting(work.fit)) if work.fit.signature.compact else each)
    # One thread builds an index while the others wait.
    growing = trees(work) * (work.threads if indexed else 1)
    return handling(work, indexed) + growing + walking(work, indexed) + weighing


def reach(work: Workload) -> np.ndarray:
    """Return how many bandwidths away rows still matter."""
    ends = 1.0 if work.fit.signature.compact else 1e50
    radius = min(kernels.reach(work.fit.signature.kernel, work.fit.pruning_budget / 30), ends)
    return radius * _radius(work) if work.fit.neighbors else np.array(radius)


def _radius(work: Workload) -> np.ndarray:
    return work.density.radius(work.fit.neighbors / (work.rows * work.density.group_share))


def blur(work: Workload, leaf: float, indexed: bool = False) -> np.ndarray:
    """Return how far the extents of a leaf and of a group of queries widen the window."""
    density, rows = work.density, work.rows if indexed else work.batch
    together = CALL_QUERIES if work.lasting and not work.fit.neighbors else max(work.queries, 1)
    lanes = density.radius(LANES / together / density.group_share)
    return density.radius(leaf / rows / density.group_share) + lanes
