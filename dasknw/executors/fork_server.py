"""Lets a command's workers be forked from one process, which imports while the command does.

A process has one fork server, whose environment is fixed at its start. So only a command starts it,
and a program that calls dasknw gets Dask's usual workers, each of which imports for itself.
"""

import os
import signal
import sys
from contextlib import suppress
from multiprocessing import forkserver, resource_tracker

import dask

PRELOAD = "dasknw.executors.preload"
_METHOD = "distributed.worker.multiprocessing-method"
# What a nanny would set for its worker, unless the user has.
_DEFAULTS = {f"{name}_NUM_THREADS": "1" for name in ("OMP", "MKL", "OPENBLAS")}
_DEFAULTS["DASK_LOGGING__DISTRIBUTED"] = "critical"


def start_fork_server() -> None:
    """Return at once. The server ends when this process and its workers have, however they end."""
    configured = any(dask.config.get(key, None) for key in (_METHOD, "distributed.nanny"))
    # macOS's libraries do not survive a fork, and older servers let in any user (CVE-2022-42919).
    safe = sys.platform == "linux" and sys.version_info >= (3, 11, 1)
    if configured or not safe or sys.flags.ignore_environment:
        return
    # Without these, the server would import from the current folder first.
    imports = {"PYTHONSAFEPATH": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    before = os.environ.copy()
    os.environ.update(_DEFAULTS | before | imports)
    resource_tracker.ensure_running()  # which would lift the mask
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])  # the server inherits it
    with suppress(OSError):  # TMPDIR is too long a path for a socket
        forkserver.set_forkserver_preload([PRELOAD])
        forkserver.ensure_running()
        dask.config.set({_METHOD: "forkserver"})
    os.environ.clear()
    os.environ.update(before)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    from distributed import utils

    utils._forkserver_preload_set = True  # or Dask imports pandas here, to make a list of its own
