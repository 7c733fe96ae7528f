"""The cluster executor's contract, on real scheduler and worker processes."""

import dataclasses
import gc
import logging
import operator
import os
import shutil
import subprocess
import sys
import time
import urllib.request
from importlib.metadata import version
from pathlib import Path

import dask
import fsspec
import numpy as np
import psutil
import pytest
from distributed import Client, Security
from services import DaskCluster, free_port, wait_until

import dasknw
from dasknw.errors import DasknwError, InputError
from dasknw.executors.base import Executor
from dasknw.executors.cluster import ClusterExecutor
from dasknw.executors.connect import open_executor
from dasknw.executors.threads import Threads
from dasknw.options import Cluster
from dasknw.progress.meters import listening, phase


def on(address, **options):
    return open_executor(Cluster(scheduler=address), **options)


def impatient(limit="2s"):
    return dask.config.set({"distributed.comm.timeouts.connect": limit})


def gated(folder):
    """Return a task that marks its start with its process id, and waits for a file named go."""

    def task(value):
        (folder / f"{os.getpid()}.pid").touch()
        while not (folder / "go").exists():
            time.sleep(0.01)
        return value

    return task


def busy(folder, worker):
    wait_until((folder / f"{worker.pid}.pid").exists)


@pytest.fixture(scope="module")
def scheduler(tmp_path_factory):
    with DaskCluster(tmp_path_factory.mktemp("scheduler")) as running:
        yield running


@pytest.fixture
def empty(scheduler):
    """A scheduler whose workers the test starts, and may harm."""
    yield scheduler
    for worker in scheduler.started[1:]:
        scheduler.kill(worker)


def test_a_tree_is_merged_in_order_with_progress(cluster):
    with on(cluster) as executor, listening(lambda _: None), phase("Spelling") as meter:
        meter.task_sizes = {"spell": 1 / 32}
        leaves = (executor.submit(str, index, stage="spell") for index in range(30))
        total = executor.reduce(operator.add, leaves)
        assert executor.gather([total, 5]) == ["".join(map(str, range(30))), 5]
        wait_until(lambda: meter.done == 30 / 32)
        assert executor.threads == 2
        assert 400 << 20 < executor.memory < 800 << 20
        peaks = executor.peak_memory().values()
        assert [30 << 20 < peak < 1 << 30 for peak in peaks] == [True, True]


def test_arguments_arrive_untouched_and_tasks_are_never_merged(cluster):
    record = dataclasses.make_dataclass("Record", ["call"])((abs, -1))
    with on(cluster) as executor:
        shared = executor.share((abs, -2))
        arguments = (abs, -3), [shared.key], shared.key, {"a": (len, "xy")}
        echo = executor.submit(lambda first, *rest: (first.call, *rest), record, shared, *arguments)
        assert executor.gather([echo]) == [((abs, -1), (abs, -2), *arguments)]
        first, second = executor.gather([executor.submit(os.urandom, 16) for _ in range(2)])
        assert first != second


@pytest.mark.filterwarnings("error::UserWarning")
def test_large_values_are_shared_without_warning(cluster):
    with on(cluster) as executor:
        total = executor.submit(np.sum, executor.share(np.ones(2_000_000)))
        assert executor.gather([total]) == [2_000_000]


def test_errors_come_back_as_themselves(cluster):
    def refuse():
        raise InputError("w is negative in a.parquet")

    with on(cluster) as executor:
        with pytest.raises(InputError, match=r"^w is negative in a\.parquet$"):
            executor.gather([executor.submit(abs, executor.submit(refuse))])
        with pytest.raises(FileNotFoundError):
            executor.gather([executor.submit(os.stat, "absent")])


def test_the_dashboard_is_shown(cluster, caplog):
    with caplog.at_level(logging.INFO, "dasknw"), on(cluster):
        link = caplog.text.split("Dask dashboard: ")[1].split()[0]
    assert link.startswith("http://127.0.0.1:")
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    assert direct.open(link.replace("/status", "/health")).read() == b"ok"


def test_the_current_client_is_used_and_left_clean(cluster, tmp_path):
    with Client(cluster) as client:
        with open_executor(Cluster(), small=True) as executor:
            inner = executor.submit(lambda: type(open_executor(Cluster())))
            budget = executor.submit(lambda: open_executor(Cluster()).memory)
            assert executor.gather([inner, budget]) == [Executor, executor.memory]
            unfinished = [executor.submit(gated(tmp_path), index) for index in range(9)]
        (tmp_path / "go").touch()
        assert client.submit(abs, -1).result() == 1
        known = client.run_on_scheduler(lambda dask_scheduler: set(dask_scheduler.tasks))
        assert not known & {future.key for future in unfinished}


def test_the_configured_address_is_used(cluster):
    with dask.config.set(scheduler_address=cluster), open_executor(Cluster()) as executor:
        assert isinstance(executor, ClusterExecutor)
    with open_executor(Cluster()) as executor:
        assert isinstance(executor, Threads)


def test_threads_keep_to_the_limits_of_their_process_without_importing_distributed():
    code = """
import os, resource, sys
resource.setrlimit(resource.RLIMIT_RSS, (1 << 30, 1 << 30))
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
from dasknw.executors.connect import Cluster, open_executor
with open_executor(Cluster()) as executor:
    print(executor.threads, executor.memory >> 20, "distributed" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "1 519 False\n"


@pytest.fixture
def pod(monkeypatch):
    """Three cores and 2 GiB, whatever the machine has."""
    monkeypatch.setattr("dask.system.CPU_COUNT", 3)
    monkeypatch.setattr("distributed.system.MEMORY_LIMIT", 2 << 30)


def test_threads_share_the_memory_of_a_pod(pod):
    with open_executor(Cluster()) as executor:
        assert (executor.threads, executor.memory >> 20) == (3, 446)


def test_a_local_cluster_fits_in_a_pod(pod):
    with open_executor(Cluster(memory_limit="4GiB")) as executor:
        [worker] = executor.client.scheduler_info()["workers"].values()
        assert (worker["nthreads"], worker["memory_limit"] >> 20) == (3, 2048 - 300)


def test_a_local_cluster_stays_on_loopback_and_leaves_nothing():
    before, environment = set(psutil.Process().children()), os.environ.copy()
    with open_executor(Cluster(workers=1, memory_limit="512MiB")) as executor:
        worker = psutil.Process(executor.gather([executor.submit(os.getpid)])[0])
        assert worker not in before
        assert executor.memory * executor.threads < 512 << 20
        sockets = [*worker.net_connections(), *psutil.Process().net_connections()]
        assert {each.laddr.ip for each in sockets if each.status == "LISTEN"} == {"127.0.0.1"}
    assert not worker.is_running()
    assert os.environ == environment


FORKING = "from dasknw.executors.fork_server import start_fork_server; start_fork_server()"


@pytest.mark.parametrize("start", ["", FORKING], ids=["spawned", "forked"])
def test_a_script_without_a_main_guard_runs_once_and_hears_of_a_deadly_task(tmp_path, start):
    script = tmp_path / "script.py"
    script.write_text(
        start
        + """
import os, sys, dask
from dasknw.executors.connect import Cluster, open_executor
from dasknw.errors import DasknwError
def square(x): return x * x
dask.config.set({"distributed.scheduler.allowed-failures": 1})
with open_executor(Cluster(workers=1)) as executor:
    print(executor.gather([executor.submit(square, 7)]))
    print("quiet so far", file=sys.stderr, flush=True)
    try:
        executor.gather([executor.submit(os._exit, 1)])
    except DasknwError as error:
        print(error)
"""
    )
    run = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert run.stdout.startswith("[49]\nOne task ended 2 workers in a row")
    # Dask may complain afterwards, if the cluster closes while the dead worker is restarting.
    assert run.stderr.startswith("quiet so far\n")


def test_work_runs_in_order_outlives_its_worker_and_reaches_a_newcomer(empty, tmp_path):
    [first] = empty.add_workers()
    with on(empty.address) as executor:
        shared = executor.share(7)
        held = executor.submit(gated(tmp_path), shared)
        stamps = [executor.submit(lambda _: time.monotonic(), held) for _ in range(12)]
        busy(tmp_path, first)
        empty.kill(first)
        [second] = empty.add_workers()
        busy(tmp_path, second)
        (tmp_path / "go").touch()
        seven, *times = executor.gather([held, *stamps])
    assert seven == 7
    assert times == sorted(times)


def test_no_worker_ever_joins(empty):
    with impatient(), pytest.raises(DasknwError, match="No worker has joined"):
        on(empty.address)


def test_every_worker_is_lost(empty):
    empty.add_workers()
    with impatient(), on(empty.address) as executor:
        last_task = executor.submit(os._exit, 1)
        with pytest.raises(DasknwError, match="No worker has joined"):
            executor.gather([last_task])


def test_the_scheduler_is_unreachable():
    with (
        impatient("0.2s"),
        pytest.raises(DasknwError, match="Cannot reach the scheduler at tcp://127"),
    ):
        on(f"tcp://127.0.0.1:{free_port()}")
    with pytest.raises(InputError, match="not an address"):
        on("tcp://127.0.0.1:port")


def test_a_worker_lacks_dasknw(empty, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['dasknw'] = None")
    empty.add_workers(env={"PYTHONPATH": str(tmp_path)})
    with pytest.raises(DasknwError, match=r"Worker tcp://127\S+ lacks dasknw"):
        on(empty.address)


def test_a_worker_has_another_version(empty, tmp_path):
    (tmp_path / "dasknw-0.0.1.dist-info").mkdir()
    (tmp_path / "dasknw-0.0.1.dist-info/METADATA").write_text("Name: dasknw\nVersion: 0.0.1\n")
    message = rf"has dasknw 0.0.1 \(source \w+\), but this machine has {version('dasknw')}"
    [good] = empty.add_workers()
    with on(empty.address) as executor:
        empty.kill(good)
        empty.add_workers(env={"PYTHONPATH": f"{tmp_path}:{empty.env['PYTHONPATH']}"})
        with pytest.raises(DasknwError, match=message):
            executor.gather([executor.submit(abs, -1)])
    with pytest.raises(DasknwError, match=message):
        on(empty.address)


def test_a_worker_has_the_same_version_but_other_source(empty, tmp_path):
    copy = shutil.copytree(Path(dasknw.__file__).parent, tmp_path / "dasknw")
    with (copy / "sources/base.py").open("a") as file:
        file.write("EDITED = True\n")
    empty.add_workers(env={"PYTHONPATH": str(tmp_path)})
    with pytest.raises(DasknwError, match=r"has dasknw \S+ \(source \w+\), but this machine"):
        on(empty.address)


def test_a_worker_cannot_see_the_files(cluster):
    fsspec.filesystem("memory").pipe_file("/only-here.parquet", b"rows")
    with pytest.raises(DasknwError, match=r"Worker tcp://127\S+ cannot see memory://only-here"):
        on(cluster, paths=[__file__, "memory://only-here.parquet"])


def test_tls_admits_only_clients_with_a_certificate(tmp_path):
    pytest.importorskip("cryptography")
    credentials = Security.temporary()
    (certificate := tmp_path / "cert.pem").write_text(credentials.tls_client_cert)
    (key := tmp_path / "key.pem").write_text(credentials.tls_client_key)
    identity = {"cert": str(certificate), "key": str(key)}
    tls = {"ca-file": str(certificate), "scheduler": identity, "worker": identity}
    (tmp_path / "dask.json").write_text(repr({"distributed": {"comm": {"tls": tls}}}))
    trusting = {"distributed.comm.tls.ca-file": str(certificate)}

    with DaskCluster(tmp_path, {"DASK_CONFIG": str(tmp_path / "dask.json")}, "tls") as secure:
        secure.add_workers()
        certified = {**trusting, "distributed.comm.tls.client": identity}
        with dask.config.set(certified), on(secure.address) as executor:
            assert executor.gather([executor.submit(abs, -1)]) == [1]
        for settings in (trusting, {}):
            refused = pytest.raises(DasknwError, match=r"(?s)Cannot reach.*certificates")
            with impatient("1s"), dask.config.set(settings), refused:
                on(secure.address)


def test_no_client_is_collected_while_another_starts(cluster, monkeypatch):
    collecting, start = [], Client.start
    monkeypatch.setattr(
        Client, "start", lambda *a, **k: collecting.append(gc.isenabled()) or start(*a, **k)
    )
    with on(cluster):
        assert collecting == [False] and gc.isenabled()


def test_the_scheduler_is_lost(tmp_path):
    with DaskCluster(tmp_path) as doomed:
        [worker] = doomed.add_workers()
        with on(doomed.address) as executor:
            task = executor.submit(gated(tmp_path), 1)
            busy(tmp_path, worker)
            doomed.kill(doomed.scheduler)
            with pytest.raises(DasknwError, match="Lost the scheduler"):
                executor.gather([task])
            with pytest.raises(DasknwError, match="Lost the scheduler"):
                executor.gather([executor.submit(abs, task)])
