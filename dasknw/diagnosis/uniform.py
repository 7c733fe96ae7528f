"""What theory gives for uniform data in p dimensions: the yardstick for a user's own."""

import math


def cube_span(share: float, dimensions: int) -> float:
    """Return the share of each axis that a cube spans, if it holds this share of the rows."""
    return share ** (1 / dimensions)


def nearest_in_ball(rows: float, dimensions: int) -> float:
    """Return the median distance from the centre of the unit ball to the nearest row."""
    return (-math.expm1(-math.log(2) / rows)) ** (1 / dimensions)
