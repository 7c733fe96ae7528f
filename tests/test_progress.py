"""The share done, how it is shown, and how running tasks stop."""

import logging
import sys
import threading
from contextlib import suppress
from types import SimpleNamespace

import numpy as np
import pytest
from services import wait_until

import dasknw
from dasknw.executors.connect import open_executor
from dasknw.options import Cluster
from dasknw.progress import display, meters
from dasknw.progress.meters import Meter, Stopped, in_slices, listening, part, phase
from dasknw.routes.pairwise import accumulators

X = np.random.default_rng(0).random((6000, 2))


def test_parts_add_up_to_their_whole_and_never_pass_it():
    with Meter() as whole:
        with part(0.5):
            with part(0.5):
                pass
            assert whole.done == 0.25
        assert whole.done == 0.5
        with part(0.25), part(3):
            pass
        assert whole.done == 0.75


def test_slices_cover_the_items_once():
    seen = []
    in_slices(lambda some: seen.extend(range(1000)[some]), 1000, 3)
    assert seen == list(range(1000))


@pytest.fixture
def shares(monkeypatch):
    """Each phase's share done after every report, by its label."""
    seen, phases, reach = {}, [], Meter.reach

    def recorded(meter, share):
        reach(meter, share)
        if phases and meter is not phases[-1]:
            seen.setdefault(phases[-1].label, []).append(phases[-1].done)

    monkeypatch.setattr(Meter, "reach", recorded)
    with listening(phases.append):
        yield seen


@pytest.mark.parametrize("route", ["direct", "pruned"])
def test_scoring_rises_in_small_steps_within_its_tasks(shares, monkeypatch, route):
    model = dasknw.KernelRegressor(0.1, route=route).fit(X, X[:, 0])
    whole = model.predict(X)
    shares.clear()
    monkeypatch.setattr(accumulators, "_FIRST_PAIRS", 1)
    monkeypatch.setattr(meters, "_BRIEF_SECONDS", 0)
    monkeypatch.setattr("dasknw.engine.blocks._SHOWN_NANOSECONDS", 0)
    assert (model.predict(X) == whole).all()
    assert np.diff([0, *sorted(shares["Scoring"]), 1]).max() < 0.3


def test_tuning_is_one_phase_over_all_its_passes(shares):
    dasknw.KernelRegressor().fit(X[:500], np.sin(6 * X[:500, 0]))
    assert list(shares) == ["Surveying", "Tuning"]
    assert 0.3 < max(shares["Tuning"]) < 1


def test_a_stopped_job_ends_within_a_batch(monkeypatch):
    monkeypatch.setattr(accumulators, "_FIRST_PAIRS", 1)
    monkeypatch.setattr(meters, "_BRIEF_SECONDS", 0)
    model = dasknw.KernelRegressor(0.1, route="direct").fit(X, X[:, 0])
    checks = iter(range(100))
    with pytest.raises(Stopped), Meter(stopped=lambda: next(checks) > 4):
        model.predict(X[:600])


def until_stopped(folder):
    with part(0.5):
        (folder / "started").touch()
    try:
        wait_until(meters.check_stopped)
    except Stopped:
        (folder / "stopped").touch()
        raise


@pytest.mark.parametrize("where", ["threads", "cluster"])
def test_a_running_task_reports_and_then_stops_with_its_executor(
    where, request, tmp_path, monkeypatch
):
    monkeypatch.setattr("dasknw.executors.cluster.FOLLOWING_SECONDS", 0)
    settings = {"scheduler": request.getfixturevalue(where)} if where == "cluster" else {}
    with (
        listening(lambda _: None),
        open_executor(Cluster(**settings)) as executor,
        phase("") as meter,
    ):
        meter.task_sizes = {"waiting": 1}
        ref = executor.submit(until_stopped, tmp_path, stage="waiting")

        def gather():
            with suppress(BaseException):
                executor.gather([ref])

        threading.Thread(target=gather, daemon=True).start()
        wait_until(lambda: meter.done == 0.5)
    wait_until((tmp_path / "stopped").exists)


def shown_until(condition, monkeypatch):
    for name in ("QUIET_SECONDS", "BAR_SECONDS", "LINE_SECONDS"):
        monkeypatch.setattr(display, name, 0.01)
    with display.show_progress(), phase("Scoring") as meter:
        meter.started -= 3600
        meter.reach(0.25)
        wait_until(lambda: condition("Scoring: 25%, about 3 h left"))


def test_it_is_plain_lines_off_a_terminal(monkeypatch, caplog):
    with caplog.at_level(logging.INFO, "dasknw"):
        shown_until(lambda text: text in caplog.text, monkeypatch)


def test_it_is_a_bar_on_a_terminal(monkeypatch, tmp_path):
    monkeypatch.setenv("TERM", "xterm")
    with (tmp_path / "terminal").open("w", encoding="utf-8") as terminal:
        terminal.isatty = lambda: True
        monkeypatch.setattr(sys, "stderr", terminal)
        shown_until(lambda text: text.encode() in (tmp_path / "terminal").read_bytes(), monkeypatch)
        monkeypatch.undo()


def test_it_is_html_in_a_notebook_and_goes_at_the_end(monkeypatch):
    pages = []

    def show(bundle, raw):
        pages.append(bundle["text/html"])

    handle = SimpleNamespace(display=show, update=show)
    monkeypatch.setattr(display, "in_notebook", lambda: True)
    monkeypatch.setitem(
        sys.modules, "IPython.display", SimpleNamespace(DisplayHandle=lambda: handle)
    )
    shown_until(lambda text: any(text in page for page in pages), monkeypatch)
    assert pages[0].startswith("<progress") and pages[-1] == ""
