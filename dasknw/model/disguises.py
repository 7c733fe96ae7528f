"""Recognises text and bytes that hold something other than labels."""

import re

import pyarrow as pa

from dasknw.errors import InputError

_EXAMINED = 256
_MANY = 20  # distinct values. Fewer, if they repeat, serve well as labels
_BLANKS = {"", "-", "?", ".", "na", "n/a", "nan", "nat", "none", "null", "<na>", "\\n"}
_NAMES = "january february march april may june july august september october november december"
_MONTH = f"({'|'.join(f'{name}|{name[:3]}' for name in _NAMES.split())})"
_DAY = "(0?[1-9]|[12]\\d|3[01])"
_DATE = (
    rf"((1[6-9]|20)\d\d[-/](0[1-9]|1[0-2])|\d{{4}}[-/.]\d\d?[-/.]{_DAY}|{_DAY}[-/.]{_DAY}[-/.]\d{{4}}"
    rf"|{_DAY}/{_DAY}/\d\d|(19|20)\d\d(0[1-9]|1[0-2])[0-3]\d|(19|20)\d\d-?[qw]\d\d?"
    rf"|([a-z]{{3,9}},? )?(({_DAY}[- ]?)?{_MONTH}[- ]?|{_MONTH} {_DAY},? )\d{{2,4}})([t ]\d.*)?"
    rf"|[a-z]{{3}} {_MONTH} +{_DAY} \d\d:\d\d.*"
)
_GEOMETRY = (
    r"(srid=\d+;)?(multi)?(point|linestring|polygon) ?z?m? ?\(.*|0[01]0[0-7]0000[0-9a-f]{34,}"
)
_NUMBER = r"[-+]?[$€£]? ?(\d[\d,]*\.?\d*|\.\d+)(e[-+]?\d+)? ?[%€]?|[-+]?inf"
_AMOUNT = rf"({_NUMBER}) ?([mck]?m|[mk]?g|m?l|mi|ft|lbs?|°[cf]?|[kmg]b|kwh?|usd|eur|gbp)"
_PLACE = r"\(?-?\d+\.\d+[,; ] ?-?\d+\.\d+\)?"
_TIME = (
    r"(-?\d+ days?,? \+?)?\d+:\d\d(:[\d.]+)?( ?[ap]m)?|p([\d.]+[wd])*t([\d.]+[hms])+|p\d+d"
    r"|-?([\d.]+ ?(d|days?|h|hours?|m|min|minutes?|m?s|seconds?) ?)+"
)
_IF_MANY = {
    _NUMBER: "numbers as text",
    _TIME: "times as text",
    _AMOUNT: "numbers with units as text",
    _PLACE: "coordinates as text",
    r"\{.*\}|\[.*\]": "JSON text",
}


def refuse_disguised(
    name: str, kind: pa.DataType, labels: pa.Array, rows: int, role: str = "feature"
) -> None:
    """Refuse a column whose distinct `labels`, which are bytes, are plainly not labels."""
    examined = [labels[at].as_py() for at in range(0, len(labels), len(labels) // _EXAMINED + 1)]
    if holds := "JSON" if isinstance(kind, pa.JsonType) else _contents(examined, len(labels), rows):
        raise InputError(
            f"The {role} {name!r} holds {holds}. Store it as numbers or times. "
            "If its values are labels, list it in `categorical`."
        )


def _contents(examined: list[bytes], distinct: int, rows: int) -> str | None:
    texts = [value.decode(errors="replace").strip().lower() for value in examined]
    texts = [text for text in texts if text not in _BLANKS]

    def mostly(pattern: str) -> bool:
        matches = re.compile(pattern, re.DOTALL).fullmatch
        return sum(bool(matches(text)) for text in texts) > 0.8 * len(texts)

    if mostly("(\0\0\0.|\1.[\0-\x0f]\0).{17,}|\1.\0\0 .{20,}"):  # byte order, then shape
        return "WKB geometry"
    if mostly(".*[\0-\x08].*|.*\ufffd.*\ufffd.*\ufffd.*\ufffd.*"):
        return "bytes that are not text, such as encoded geometry or intervals"
    if mostly(_GEOMETRY):
        return "geometry as text"
    if mostly(_DATE):
        return "dates as text"
    if mostly(r"-?\d+"):
        # Codes repeat, or have leading zeros, or one width. Measurements do none of these.
        repeats = 1.1 if len({*map(len, texts)}) == 1 else 4
        padded = any(re.match(r"0\d", text) for text in texts)
        measured = distinct > max(_MANY, rows / repeats) and not padded
        return "numbers as text" if measured else None
    if distinct > min(_MANY, rows / 2):
        return next((holds for pattern, holds in _IF_MANY.items() if mostly(pattern)), None)
    return None
