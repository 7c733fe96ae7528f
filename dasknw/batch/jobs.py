"""Builds a job from a job file and overrides."""

import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dasknw.errors import InputError
from dasknw.installation import refuse_windows
from dasknw.options import Cluster, Job
from dasknw.storage.filesystems import is_local, local_path

JobFile = str | os.PathLike[str] | None

INPUTS = ("train", "query")
OUTPUTS = ("output", "cache", "report")


def load_job(path: JobFile = None, /, **overrides: Any) -> Job:
    """Return the job with absolute paths, which mean the same on every worker.

    The file's relative paths start from its folder, and the overrides' from the current one.
    """
    refuse_windows()
    if not isinstance(path, str | os.PathLike | None):
        raise InputError(
            f"The first argument is a job file's path, not a {type(path).__name__}. Give a table "
            "as train=table, and a dict of options as **options."
        )
    written = {} if path is None else _read(Path(path).expanduser())
    if overrides.get("scheduler"):  # it replaces the file's cluster, of either kind
        written = {key: value for key, value in written.items() if key not in Cluster.model_fields}
    elif overrides.get("workers") or overrides.get("memory_limit"):
        written.pop("scheduler", None)
    for name, other in (("grid", "query"), ("query", "grid")):
        if name in overrides and other not in overrides:
            written.pop(other, None)
    try:
        job = Job(**written | overrides)
    except InputError as error:
        raise error if path is None else InputError(f"{path}: {error}") from None

    folder = "" if path is None else os.path.realpath(Path(path).expanduser().parent)
    starts = {name: "" if name in overrides else folder for name in (*INPUTS, *OUTPUTS)}
    return job.model_copy(update=_anchored(job, starts))


def _read(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        problem = f"{error.strerror}. Check the path."
        if not path.suffix:  # as from `--features a b`
            problem += " (A flag's list is joined with commas: --features a,b.)"
    except UnicodeDecodeError:
        problem = (
            "It is not UTF-8 text. Save it as UTF-8. (Data files go after --train or --query.)"
        )
    except tomllib.TOMLDecodeError as error:
        problem = (
            f'{error}.\nA job file is TOML, with a line such as  target = "price"  for each '
            "option. Text needs straight quotes, and a path with backslashes needs 'single' ones. "
            "Text pasted from a web page may hold no-break spaces: type that line again."
        )
    raise InputError(f"Cannot read the job file {path}: {problem}")


def _anchored(job: Job, starts: Mapping[str, str]) -> dict[str, Any]:
    def anchor(url: str, name: str) -> str:
        if not is_local(url):  # a chain such as zip://a::b.zip may end in a local path
            links, chained, last = url.rpartition("::")
            return f"{links}::file://{anchor(last, name)}" if chained and is_local(last) else url
        return local_path(url, starts[name])

    inputs = {n: tuple(anchor(url, n) for url in urls) for n in INPUTS if (urls := job.urls(n))}
    return inputs | {name: anchor(url, name) for name in OUTPUTS if (url := getattr(job, name))}
