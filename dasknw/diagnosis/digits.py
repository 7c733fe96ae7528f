"""A measured number, as a reader wants to see it."""


def rounded(value: float) -> str:
    """Give four digits, but write out a price such as 32,490, where `g` would give 3.249e+04."""
    return f"{value:,.0f}" if 9999.5 <= abs(value) < 1e13 else f"{value:.4g}"
