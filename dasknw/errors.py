"""The failures that dasknw can explain. Their messages name the cause and the remedy."""

from collections.abc import Iterable
from difflib import get_close_matches


class DasknwError(Exception):
    """A run failed for a known reason. The command exits with status 1."""


class InputError(DasknwError, ValueError):
    """The job or its data is at fault. The command exits with status 2."""


def suggestion(word: str, known: Iterable[str]) -> str:
    """Return a sentence that offers the nearest known word, or else lists some."""
    known = list(known)
    if nearest := get_close_matches(word, known, n=1):
        return f"Did you mean {nearest[0]!r}?"
    if not known:
        return "There are none."
    return f"Choose from: {', '.join(known[:20])}{', ...' * (len(known) > 20)}."
