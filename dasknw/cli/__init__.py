"""The `dasknw` command: results on standard output, all else on standard error."""

import atexit
import gc
import io
import json
import logging
import os
import signal
import sys
import threading
import traceback
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib import import_module
from typing import Any

from dasknw.batch.jobs import load_job
from dasknw.cli.commands import COMMANDS
from dasknw.cli.flags import given_options
from dasknw.cli.parser import parse
from dasknw.errors import DasknwError, InputError
from dasknw.installation import refuse_windows
from dasknw.storage.requests import redact


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Progress bars replace sys.stderr for a while, so it is looked up each time.
        prefix = "" if record.levelno < logging.WARNING else f"{record.levelname.lower()}: "
        print(redact(prefix + self.format(record)), file=sys.stderr, flush=True)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return 0, or 2 for a bad job or input, or 1 for any other failure."""
    atexit.register(gc.freeze)  # a last collection of Numba's objects takes 0.4 s
    request = parse(COMMANDS, arguments)
    command = COMMANDS[request.command]
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name that cannot be shown must not fail a run
        sys.stdout.reconfigure(errors="backslashreplace")
    log, notices = logging.getLogger("dasknw"), _Notices()
    log.addHandler(notices)
    log.setLevel(logging.DEBUG if request.debug else logging.INFO)
    try:
        with _stoppable():
            refuse_windows()
            if arguments is None and "job" in request:  # so this process is the command's own
                _head_start(request)
            result = command.run(request)
        if result is not None:
            print(json.dumps(result, indent=2) if request.json else command.summarise(result))
        return 0
    except (Exception, KeyboardInterrupt) as error:
        if request.debug:
            log.debug("%s", traceback.format_exc())
        log.error("%s", _explain(error))
        return 2 if isinstance(error, InputError) else 1
    finally:
        log.removeHandler(notices)


@contextmanager
def _stoppable() -> Iterator[None]:
    """Like Ctrl-C, a request to stop unwinds the run, which clears up after itself."""

    def raise_again(dropped: Any) -> None:
        """Python drops an exception that arises in a finaliser or in a callback from C."""
        if dropped.exc_type is not KeyboardInterrupt:
            return hook(dropped)
        later = threading.Timer(0.05, signal.pthread_kill, [threading.get_ident(), signal.SIGTERM])
        undo.callback(later.cancel)
        return later.start()

    with ExitStack() as undo:
        on_terminate = signal.signal(signal.SIGTERM, signal.default_int_handler)
        undo.callback(signal.signal, signal.SIGTERM, on_terminate)
        hook, sys.unraisablehook = sys.unraisablehook, raise_again
        undo.callback(setattr, sys, "unraisablehook", hook)
        yield


def _head_start(request: Namespace) -> None:
    """Import what every job needs, while any workers do the same."""
    gc.disable()  # collecting among fresh modules frees nothing, and adds a sixth to their time
    try:
        if request.job is None or os.path.isfile(request.job):  # a pipe can be read only once
            job = load_job(request.job, **given_options(request))
            if job.workers or job.memory_limit:
                from dasknw.executors.fork_server import start_fork_server

                start_fork_server()
        import_module("dasknw.batch.inputs")
    finally:
        gc.freeze()
        gc.enable()


def _explain(error: BaseException) -> str:
    if isinstance(error, DasknwError):
        return str(error)
    if isinstance(error, KeyboardInterrupt):
        return "Stopped before the end."
    return f"{type(error).__name__}: {error}\nRun it again with --debug to see where this arose."
