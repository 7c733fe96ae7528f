"""Derives a flag from each option, and turns its text into what a job file would hold."""

import argparse
import csv
import json
import os
import re
import tomllib
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from dasknw.errors import InputError
from dasknw.options import Cluster, Job, Regression


def _items(text: str) -> list[str]:
    """Split at commas, except inside double quotes."""
    return [item.strip() for item in next(csv.reader([text], skipinitialspace=True), [])]


def _paths(text: str) -> list[str]:
    return [text] if os.path.exists(text) else _items(text)


def _literal(text: str) -> Any:
    with suppress(ValueError):
        return json.loads(text)
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        raise ValueError("Write it as in a job file, or as JSON, inside single quotes") from None


def _filters(text: str) -> Any:
    try:
        return _literal(text)
    except ValueError as error:
        raise ValueError(f"""{error}: --filters '[["year", "<", 2010]]'""") from None


def _table(text: str) -> Any:
    if text.lstrip().startswith("{"):
        return _literal(text)
    pairs = [item.partition("=") for item in _items(text)]
    if not all(equals for _, equals, _ in pairs):
        raise ValueError("Give name=value for each item")
    booleans = {"true": True, "false": False}
    return {key.strip(): booleans.get(value.lower(), value.strip()) for key, _, value in pairs}


def _grid(text: str) -> Any:
    """Split at the commas between entries. A value that is not as in a job file is text."""
    if text.lstrip().startswith("{"):
        return _literal(text)
    found: dict[str, Any] = {}
    for entry in re.findall(r"""(?:"[^"]*"|\[(?:"[^"]*"|[^]])*\]|[^,])+""", text):
        name, equals, value = (part.strip() for part in entry.partition("="))
        if not equals:
            raise ValueError("Give name=value for each item, and put a list in [brackets]")
        listed = value.startswith("[") and value.endswith("]")
        try:
            found[name] = _literal(value)
        except ValueError:
            found[name] = [*map(_word, _items(value[1:-1]))] if listed else value
    return found


def _word(text: str) -> Any:
    with suppress(ValueError):
        return _literal(text)
    return text


def _table_or(otherwise: Callable[[str], Any]) -> Callable[[str], Any]:
    return lambda text: _table(text) if "=" in text or "{" in text else otherwise(text)


_NAMES, _PATHS = (_items, "A,B"), (_paths, "PATH")
# How to read the flags that are more than one word or number, and how --help shows them.
_SYNTAX: dict[str, tuple[Callable[[str], Any], str]] = {
    "train": _PATHS,
    "query": _PATHS,
    "grid": (_grid, "x=[0,1,101],y=50,store=north"),
    "target": _NAMES,
    "features": _NAMES,
    "by": _NAMES,
    "categorical": _NAMES,
    "geo": (_items, "LAT,LON"),
    "bandwidth": (_table_or(str), "0.1|a=0.1,t=36h"),
    "ordinal": (_table_or(_items), """A,B|'{size=["S","M"]}'"""),
    "periodic": (_table, "hour=24"),
    "quantiles": (_items, "0.05,0.95"),
    "half_life": (_table, "time=30d"),
    "storage_options": (_table, "KEY=VALUE,..."),
    "filters": (_filters, "'[[...]]'"),
}


def add_job_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("job", nargs="?", metavar="JOB", help="A job file. Flags override it.")
    titles = ("data", "estimate", "cluster")
    data, estimate, cluster = (parser.add_argument_group(title) for title in titles)
    groups = dict.fromkeys(Regression.model_fields, estimate)
    groups |= dict.fromkeys(Cluster.model_fields, cluster)
    for name, field in Job.model_fields.items():
        text = " ".join((field.description or "").split())
        if field.default:
            text += f" Default: {field.default}."
        form: dict[str, Any] = {"action": argparse.BooleanOptionalAction}
        if field.annotation is not bool:
            metavar = _SYNTAX[name][1] if name in _SYNTAX else name.upper()
            form = {"action": "append", "metavar": metavar}
        groups.get(name, data).add_argument(_flag(name), help=text.replace("%", "%%"), **form)


def given_options(request: argparse.Namespace) -> dict[str, Any]:
    """Return the options that flags set. Repeating a flag adds to its list or table."""
    options: dict[str, Any] = {}
    for name in Job.model_fields:
        given = getattr(request, name)
        if isinstance(given, bool):
            options[name] = given
            continue
        for text in given or ():
            value, before = _read(name, text), options.get(name)
            if isinstance(value, list) and isinstance(before, list):
                value = before + value
            elif isinstance(value, dict) and isinstance(before, dict):
                value = before | value
            options[name] = value
    return options


def _read(name: str, text: str) -> Any:
    if not text:  # an empty flag takes back what the job file says
        return Job.model_fields[name].default
    try:
        return _SYNTAX[name][0](text) if name in _SYNTAX else text
    except (ValueError, csv.Error) as error:
        shown = f" {text}" if name != "storage_options" else ""
        raise InputError(f"Cannot read {_flag(name)}{shown}. {error}.") from None


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
