"""Refuses a job whose writing would destroy its inputs, or be read as input by the next run."""

import glob
import os
import posixpath
from collections.abc import Iterable

from dasknw.batch.jobs import INPUTS, OUTPUTS
from dasknw.batch.publishing import part_name
from dasknw.errors import InputError
from dasknw.options import Job
from dasknw.storage.filesystems import is_local, open_filesystem
from dasknw.storage.places import glob_reader
from dasknw.storage.requests import redact
from dasknw.storage.snapshots.base import Snapshot
from dasknw.storage.snapshots.opening import CATALOG


def check_overlap(
    job: Job, files: Iterable[str], tables: Iterable[tuple[str, Snapshot]] = ()
) -> None:
    """Compare each place that the job writes with every other place, and with its data files."""
    places = [(name, url) for name in INPUTS for url in job.urls(name)]
    places = [place for place in places if not place[1].startswith(CATALOG)]
    places += [(name, url) for name, table in tables for url in table.places()]
    for name in OUTPUTS:
        if url := getattr(job, name):
            for other, other_url in places:
                if _overlap(_canonical(url, job), _canonical(other_url, job)):
                    raise _refusal(name, url, other, other_url)
            places.append((name, url))

    if job.output and os.path.isdir(job.output):  # an input may hold links into it
        output = _canonical(job.output, job)
        for file in filter(is_local, files):
            if _holds(output, os.path.realpath(file)):
                raise _refusal("output", job.output, "the input file", file)


def _canonical(url: str, job: Job) -> str:
    if is_local(url):
        return os.path.realpath(url)
    filesystem, path = open_filesystem(url, job.storage_options)
    if "file" in filesystem.protocol:  # behind simplecache::
        return os.path.realpath(path)
    return f"{type(filesystem).__name__}/{path.strip('/')}"


def _holds(folder: str, path: str) -> bool:
    return f"{path}/".startswith(f"{folder.rstrip('/')}/")


def _overlap(written: str, other: str) -> bool:
    if _holds(written, other) or _holds(other, written):
        return True
    root = other
    while glob.has_magic(root) and not os.path.exists(root):
        root = posixpath.dirname(root)
    if root == other or not _holds(root, written):
        return False
    names = [*posixpath.relpath(written, root).split("/"), part_name(0, 1, "0")]
    return glob_reader(posixpath.relpath(other, root))(names)


def _refusal(name: str, url: str, other: str, other_url: str) -> InputError:
    message = f"{name} ({url}) overlaps {other} ({other_url}). Give {name} a place of its own."
    return InputError(redact(message))
