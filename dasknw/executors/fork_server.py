"""Lets a command's workers be forked from one process, which imports while the command does.

A process has one fork server, whose environment is fixed at its start. So only a command starts it,
and a program that calls dasknw gets Dask's usual workers, each of which imports for itself.
"""

import os
import sys
from contextlib import suppress
from multiprocessing import forkserver

import dask

PRELOAD = "dasknw.executors.preload"
_METHOD = "distributed.worker.multiprocessing-method"
# What a nanny would set for its worker, unless the user has.
_DEFAULTS = {f"{name}_NUM_THREADS": "1" for name in ("OMP", "MKL", "OPENBLAS")}
_DEFAULTS["DASK_LOGGING__DISTRIBUTED"] = "critical"


def start_fork_server() -> None:
    """Return at once. The server ends when this process and its workers have, however they end."""
    configured = any(dask.config.get(key, None) for key in (_METHOD, "distributed.nanny"))
    if configured or sys.platform != "linux" or sys.flags.ignore_environment:
        return  # macOS's libraries do not survive a fork
    # Without these, the server would import from the current folder first.
    imports = {"PYTHONSAFEPATH": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    before = os.environ.copy()
    os.environ.update(_DEFAULTS | before | imports)
    with suppress(OSError):  # TMPDIR is too long a path for a socket
        forkserver.set_forkserver_preload([PRELOAD])
        forkserver.ensure_running()
        dask.config.set({_METHOD: "forkserver"})
    os.environ.clear()
    os.environ.update(before)

    from distributed import utils

    utils._forkserver_preload_set = True  # or Dask imports pandas here, to make a list of its own
