"""The names of the columns of a table in memory, and how another table's are matched to them."""

from collections.abc import Hashable, Sequence
from typing import Any, TypeGuard

from dasknw.errors import InputError, suggestion
from dasknw.options.values import is_list
from dasknw.sources.arrays import Picks
from dasknw.sources.frames import is_frame, width
from dasknw.sources.parquet.schemas import Spelling


class Names:
    """Gives each column a name in text, whatever its label is.

    The columns of an array, and of a frame labelled 0, 1 and so on, are `letter` and a number.
    """

    def __init__(self, names: list[str], labels: list[Hashable] | None) -> None:
        self.names, self.labels = names, labels
        self._numbered = labels is None or _are_positions(labels)
        pairs = list(zip(labels or (), names, strict=False))
        # The label 7 comes back from a file as "7".
        self._by_label = {str(label): name for label, name in pairs} | dict(pairs)

    @classmethod
    def of(cls, table: Any, letter: str) -> "Names":
        labels = _labels(table)
        if table.ndim == 1:
            name = getattr(table, "name", None)
            return cls([name if _is_text(name) else letter], None)
        if labels is None or _are_positions(labels):
            return cls([f"{letter}{at}" for at in range(width(table))], labels)
        others = [label for label in dict.fromkeys(labels) if not _is_text(label)]
        texts = list(filter(_is_text, labels))
        spelt = unused_names([str(label) or "''" for label in others], texts)
        renamed = dict(zip(others, spelt, strict=True))
        return cls([renamed.get(label, str(label)) for label in labels], labels)

    def spell(self, option: Any) -> Any:
        """Return an option that names columns, with names in place of their labels."""
        if hasattr(option, "keys"):
            return {self.spell(label): value for label, value in option.items()}
        if isinstance(option, Hashable) and option in self._by_label:
            return self._by_label[option]
        return [self.spell(label) for label in option] if is_list(option) else option

    def locate(self, wanted: Sequence[str], table: Any, what: str) -> Picks:
        """Find columns in another table: by name if both have names, and else by position."""
        labels = _labels(table)
        if labels is not None and labels != self.labels:
            names = [self._by_label.get(label, str(label)) for label in labels]
            shared = {*names} & {*self.names}
            named = not (self._numbered or _are_positions(labels))
            if named or len(shared) == len(self.names) or (shared and self.labels is not None):
                return locate(wanted, names, what)
        if width(table) != len(self.names):
            kind = "features" if what == "X" else "targets"
            raise InputError(
                f"{what} has {width(table)} {kind}, but dasknw is expecting "
                f"{len(self.names)} {kind} as input."
            )
        return locate(wanted, self.names, what)


def _labels(table: Any) -> list[Hashable] | None:
    return table.columns.tolist() if is_frame(table) else None


def _are_positions(labels: list[Hashable]) -> bool:
    return all(isinstance(label, int) and label == at for at, label in enumerate(labels))


def _is_text(label: Any) -> TypeGuard[str]:
    return isinstance(label, str) and label != ""


def unused_names(names: Sequence[str], taken: Sequence[str]) -> list[str]:
    """Return these names, with underscores after those that are taken in any spelling."""
    folded, found = {name.casefold() for name in taken}, []
    for name in names:
        while name.casefold() in folded:
            name += "_"
        folded.add(name.casefold())
        found.append(name)
    return found


def locate(names: Sequence[str], columns: Sequence[str], what: str = "X") -> Picks:
    """Find columns by name. As in files, case matters only if two differ by nothing else."""
    positions = {name: at for at, name in enumerate(columns)}
    if len(positions) == len(columns) and all(name in positions for name in names):
        return {name: positions[name] for name in names}
    key, picks = Spelling([columns]).key, {}
    for name in names:
        found = [at for at, column in enumerate(columns) if key(column) == key(name)]
        if not found:
            raise InputError(f"Column {name!r} is missing from {what}. {suggestion(name, columns)}")
        if len(found) > 1:
            raise InputError(f"{what} has several columns named {name!r}. Rename one.")
        picks[name] = found[0]
    return picks
