"""Shows long work: as a bar in a notebook or on a terminal, and as log lines elsewhere."""

import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from dasknw.progress.meters import Phase, listening

log = logging.getLogger("dasknw")

QUIET_SECONDS = 1.0  # work that ends sooner gets no bar
BAR_SECONDS = 0.25
LINE_SECONDS = 5.0  # the first pause between lines; later ones grow to a minute

Wait = Callable[[float], bool]  # waits up to so many seconds, and says whether the work has ended


def in_notebook() -> bool:
    return "ipykernel" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel")


@contextmanager
def show_progress() -> Iterator[None]:
    """Show the phases that this thread begins. Another does the showing, so no task waits."""
    phases: list[Phase] = []
    ended = threading.Event()
    on_terminal = sys.stderr and sys.stderr.isatty()
    show = _draw_in_notebook if in_notebook() else _draw_bar if on_terminal else _log_lines
    thread = threading.Thread(target=show, args=(phases, ended.wait), daemon=True)
    thread.start()
    try:
        with listening(phases.append):
            yield
    finally:
        ended.set()
        thread.join()


def _spelt(phase: Phase) -> str:
    """Return the share done and, once that says something, the time left at the pace so far."""
    done, elapsed = phase.done, time.monotonic() - phase.started
    text = f"{phase.label}: {int(100 * done)}%"
    if not (0 < done < 1 and elapsed > QUIET_SECONDS and (done > 0.02 or elapsed > 60)):
        return text
    left = elapsed * (1 - done) / done
    unit, seconds = ("s", 1) if left < 100 else ("min", 60) if left < 6000 else ("h", 3600)
    return f"{text}, about {max(round(left / seconds), 1)} {unit} left"


def _watched(phases: list[Phase], ends_within: Wait) -> Iterator[Phase]:
    pause = QUIET_SECONDS
    while not ends_within(pause):
        yield from phases[-1:]
        pause = BAR_SECONDS


def _log_lines(phases: list[Phase], ends_within: Wait) -> None:
    pause = LINE_SECONDS
    while not ends_within(pause):
        for phase in phases[-1:]:
            log.info("%s", _spelt(phase))
        pause = min(60.0, pause * 1.2)


def _draw_bar(phases: list[Phase], ends_within: Wait) -> None:
    if ends_within(QUIET_SECONDS / 2):
        return
    from rich import console, progress

    columns = progress.BarColumn(), progress.TextColumn("{task.description}", markup=False)
    screen = console.Console(stderr=True)
    with progress.Progress(*columns, console=screen, transient=True, redirect_stdout=False) as bars:
        for phase in _watched(phases, ends_within):
            bar = bars.task_ids[0] if bars.task_ids else bars.add_task("", total=1)
            bars.update(bar, completed=phase.done, description=_spelt(phase))


def _draw_in_notebook(phases: list[Phase], ends_within: Wait) -> None:
    """Plain HTML needs no widget library."""
    from IPython.display import DisplayHandle

    handle, shown = DisplayHandle(), False
    for phase in _watched(phases, ends_within):
        html = f'<progress value="{phase.done:.3f}"></progress> {_spelt(phase)}'
        (handle.update if shown else handle.display)({"text/html": html}, raw=True)
        shown = True
    if shown:
        handle.update({"text/html": ""}, raw=True)
