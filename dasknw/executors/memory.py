"""How much memory this process may use, and how much it has needed."""

import runpy
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path

USABLE_SHARE = 0.8  # of its memory limit, above which Dask pauses a worker
PROCESS_BYTES = 300 << 20  # what Python and the libraries hold before any task
THREAD_BYTES = 1 << 30  # more than this would not make tasks quicker


def memory_limit() -> int:
    """Return the bytes of the machine or of its container, as `distributed.system` has them."""
    loaded = sys.modules.get("distributed.system")
    return loaded.MEMORY_LIMIT if loaded else _limit_without_distributed()


@cache
def _limit_without_distributed() -> int:
    """Run that one module alone, since its package takes most of a second to import."""
    package = find_spec("distributed")
    assert package and package.origin
    return runpy.run_path(str(Path(package.origin).with_name("system.py")))["MEMORY_LIMIT"]


def memory_per_thread(limit: int, threads: int) -> int:
    """Return the bytes that each task may count on, in a process with this limit."""
    return int(max(limit * USABLE_SHARE - PROCESS_BYTES, limit / 8) / threads)


@cache
def reuse_freed_arrays() -> None:
    """Stop glibc from giving each batch's arrays back to the system, and faulting them in again.

    It keeps up to twice the largest block that has been freed, if that was under 32 MiB.
    """
    bytes(30 << 20)  # whose pages are never touched


def peak_bytes() -> int:
    """Return the most resident memory that this process has held."""
    if sys.platform == "linux":  # where getrusage would count what the parent held
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) << 10
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
