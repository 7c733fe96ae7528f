"""Run tasks on a Dask cluster, and turn the cluster's faults into errors rather than hangs."""

import asyncio
import concurrent.futures
import gc
import itertools
import logging
import pickle
import time
import uuid
import warnings
import weakref
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import cloudpickle
import dask
from dask.task_spec import Task, TaskRef
from dask.typing import Key
from dask.utils import funcname, parse_timedelta
from distributed import Client, Future, KilledWorker, Reschedule, get_worker
from distributed.client import ClosedClientError, FutureCancelledError
from distributed.versions import VersionMismatchWarning

from dasknw.errors import DasknwError, InputError
from dasknw.executors import cluster_checks as checks
from dasknw.executors.base import Executor, Ref
from dasknw.executors.memory import THREAD_BYTES, memory_per_thread, peak_bytes
from dasknw.executors.spill import Sender
from dasknw.progress.meters import Meter, Stopped, task_meter

log = logging.getLogger("dasknw")

INSPECTION_SECONDS = 0.5
FOLLOWING_SECONDS = 2.0


class ClusterExecutor(Executor):
    """Runs tasks on the workers of a scheduler, given as a client or as an address."""

    task_seconds, start_seconds = 0.004, 2.0

    def __init__(
        self,
        scheduler: str | Client,
        check: Callable | None,
        cleanup: ExitStack,
    ) -> None:
        """Each worker must pass `check`, if given, when it joins. `close` unwinds `cleanup`."""
        self._check, self._meters = check, dict[Key, Meter]()
        self._token, self._tickets = uuid.uuid4().hex, itertools.count()
        self._futures: weakref.WeakSet[Future] = weakref.WeakSet()
        self._checked: set[str] = set()
        self._followed = time.monotonic()
        self._patience = parse_timedelta(dask.config.get("distributed.comm.timeouts.connect"))
        with cleanup:
            if isinstance(scheduler, str):
                scheduler = _connect(scheduler)
                cleanup.callback(scheduler.close)
            cleanup.callback(self._release)
            self.client, self._address = scheduler, scheduler.scheduler.address
            if check:  # a local cluster may have no dashboard, and shows its own
                with suppress(KeyError):  # a scheduler need not serve HTTP
                    log.info("Dask dashboard: %s", scheduler.dashboard_link)
            workers: Collection[Any] = ()
            while not workers:
                self.gather([self.share(None)])  # a waiting task makes an adaptive cluster grow
                workers = self._wait(self._inspect).values()
            self._cleanup = cleanup.pop_all()
        self.threads = sum(worker["nthreads"] for worker in workers)
        self.memory = min(map(_memory_per_thread, workers))
        self._threads_each = max(worker["nthreads"] for worker in workers)

    @property
    def threads_each(self) -> int:
        return self._threads_each

    def submit(self, function: Callable[..., Any], *args: Any, stage: str = "") -> Ref:
        ticket = next(self._tickets)
        key = f"{funcname(function)}-{self._token}", ticket
        with self._submitting():
            future = self.client.submit(*_hidden(function, args), key=key, priority=-ticket)
        return self._watched(future, stage)

    def shuffle(self, function: Sender, calls: Sequence[tuple], partitions: int, stage: str) -> Ref:
        from dasknw.executors import p2p

        name = uuid.uuid4().hex
        tasks = [
            Task(
                (f"{funcname(function)}-{name}", at),
                *_hidden(p2p.send, (name, at, function, *args)),
            )
            for at, args in enumerate(calls)
        ]
        ending = _hidden(p2p.barrier, (name, *(TaskRef(task.key) for task in tasks)))
        graph = {task.key: task for task in (*tasks, p2p.barrier_task(name, partitions, *ending))}
        with self._submitting():
            futures = self.client.get(graph, list(graph), sync=False, priority=-next(self._tickets))
        # The senders' futures are let go, as Dask must run them again if the shuffle starts again.
        for future in futures[:-1]:
            self._watched(future, stage)
        return self._watched(futures[-1])

    @contextmanager
    def _submitting(self) -> Iterator[None]:
        try:
            with dask.config.set({"distributed.admin.large-graph-warning-threshold": "1PB"}):
                yield
        except (ClosedClientError, FutureCancelledError) as error:
            raise self._lost() from error

    def _watched(self, future: Future, stage: str = "") -> Future:
        self._futures.add(future)
        if (meter := task_meter(stage)).size:
            self._meters[future.key] = meter
            future.add_done_callback(lambda done: self._meters.pop(done.key).reach(1))
        return future

    def share(self, value: Any) -> Ref:
        def shared() -> Any:
            return value

        # Unlike scattered data, a task can be run again when its worker is lost. A name of its
        # own keeps Dask from scheduling all shared values as one group.
        shared.__name__ += f"-{uuid.uuid4().hex}"
        return self.submit(shared)

    def gather(self, refs: Sequence[Ref]) -> list[Any]:
        futures = [ref for ref in refs if isinstance(ref, Future)]
        results = iter(self._wait(lambda: self.client.gather(futures)))
        return [next(results).value if isinstance(ref, Future) else ref for ref in refs]

    def peak_memory(self) -> dict[str, int]:
        with suppress(DasknwError):  # the work is done, and must not fail for want of a figure
            return self._wait(lambda: self._ask(self.client.run(peak_bytes, on_error="ignore")))
        return {}

    def close(self) -> None:
        self._cleanup.close()

    def _release(self) -> None:
        # Not `cancel`, which trips an assertion in the scheduler when tasks depend on others.
        for future in list(self._futures):
            future.release()

    def _wait(self, work: Callable[[], Awaitable[Any]]) -> Any:
        """Run a coroutine on the client's event loop. Raises at once if the client disconnects."""
        if self.client.status == "running":
            loop: Any = self.client.loop
            call = asyncio.run_coroutine_threadsafe(self._guarded(work), loop.asyncio_loop)
            try:
                while self.client.status == "running":
                    if concurrent.futures.wait([call], INSPECTION_SECONDS / 2).done:
                        return call.result()
            finally:
                call.cancel()
        raise self._lost()

    async def _guarded(self, work: Callable[[], Awaitable[Any]]) -> Any:
        """Await `work`, inspect the workers meanwhile, and explain a failure of the cluster."""
        self._staffed = time.monotonic()
        working, interrupted = asyncio.ensure_future(work()), False
        try:
            while not (await asyncio.wait([working], timeout=INSPECTION_SECONDS))[0]:
                await self._inspect()
                await self._follow()
            return working.result()
        except DasknwError:
            raise
        except FutureCancelledError as error:
            raise self._lost() from error
        except KilledWorker as error:
            raise DasknwError(
                f"One task ended {error.allowed_failures + 1} workers in a row, most likely by "
                "using up their memory.\nGive each worker more (memory_limit, for a local cluster)."
            ) from error
        except Exception:
            await self._inspect()  # a lost scheduler or an unfit new worker explains it better
            raise
        except asyncio.CancelledError:
            # It ends when its futures are released. Cancelled now, Dask would print a traceback.
            working.add_done_callback(lambda ended: ended.cancelled() or ended.exception())
            interrupted = True
            raise
        finally:
            if not interrupted:
                working.cancel()

    async def _inspect(self) -> dict[str, Any]:
        """Return the workers, after checking the new ones. Raises if none has worked for long."""
        workers = (await self._ask(self.client.scheduler.identity(n_workers=-1)))["workers"]
        if self._check and (new := list(workers.keys() - self._checked)):
            asking = self.client.run(self._check, workers=new, on_error="return")
            with suppress(OSError):  # a worker died just now, and the others are asked again
                self._checked |= checks.passed(await asyncio.wait_for(asking, self._patience))
        if any(worker["status"] == "running" for worker in workers.values()):
            self._staffed = time.monotonic()
        elif time.monotonic() - self._staffed > self._patience:
            if workers:
                raise DasknwError(
                    f"Every worker of {self._address} has been paused for {self._patience:g} s, "
                    "short of memory.\nGive them more, or restart them."
                )
            raise DasknwError(
                f"No worker has joined the scheduler at {self._address} in {self._patience:g} s.\n"
                f"Start some with `dask worker {self._address}`, or, if they keep dying, give "
                "them more memory (memory_limit, for a local cluster)."
            )
        return workers

    async def _follow(self) -> None:
        """Now and then, ask how far the running tasks have come."""
        if self._meters and time.monotonic() - self._followed > FOLLOWING_SECONDS:
            with suppress(OSError):  # a worker is busy, or has just died
                asking = self.client.run(_shares_done, on_error="ignore")
                for shares in (await asyncio.wait_for(asking, INSPECTION_SECONDS)).values():
                    for key, share in shares:
                        self._meters.get(key, Meter()).reach(share)
            self._followed = time.monotonic()

    async def _ask(self, request: Awaitable[Any]) -> Any:
        """Await something that the cluster should answer at once."""
        try:
            return await asyncio.wait_for(request, self._patience)
        except OSError as error:
            raise self._lost() from error

    def _lost(self) -> DasknwError:
        return DasknwError(
            f"Lost the scheduler at {self._address}: it stopped, restarted or does not answer.\n"
            "Run the job again when it is back."
        )


@contextmanager
def uncollected() -> Iterator[None]:
    """Pause garbage collection. Dask deadlocks if a client is collected while another starts."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _connect(address: str) -> Client:
    """Connect with the security that Dask's configuration gives."""
    try:
        with (
            uncollected(),
            warnings.catch_warnings(action="ignore", category=VersionMismatchWarning),
        ):
            join = partial(Client, address, set_as_default=False, name="dasknw")
            with suppress(AssertionError):  # Dask's own thread took over ten seconds to start
                return join()
            return join()
    except ValueError as error:
        raise InputError(
            f"scheduler = {address!r} is not an address such as 'tcp://host:8786' ({error})."
        ) from error
    except Exception as error:  # Dask reports TLS faults as TypeError, RuntimeError and others
        remedy = "Check the address, and that the scheduler is running"
        if address.startswith("tls://") or not isinstance(error, OSError):
            remedy += ", and the certificates under distributed.comm.tls in Dask's configuration"
        raise DasknwError(f"Cannot reach the scheduler at {address}: {error}\n{remedy}.") from error


def _memory_per_thread(worker: Mapping[str, Any]) -> int:
    limit = worker["memory_limit"]
    return memory_per_thread(limit, worker["nthreads"]) if limit else THREAD_BYTES


class _Result:
    """A task's value with its true size, by which Dask places tasks and spills to disk."""

    def __init__(self, value: Any) -> None:
        self.value = value
        buffers: list[pickle.PickleBuffer] = []
        rest = cloudpickle.dumps(value, buffer_callback=buffers.append)
        self._bytes = len(rest) + sum(buffer.raw().nbytes for buffer in buffers)

    def __sizeof__(self) -> int:
        return self._bytes


def _hidden(function: Callable[..., Any], args: Sequence[Any]) -> tuple:
    """Return a function and its arguments, as Dask is to see a task.

    As bytes, the call is hidden from Dask's search for keys, from its logs and from the scheduler,
    which therefore needs no dasknw. For that, the lambda travels by value too.
    """
    inputs = {at: arg for at, arg in enumerate(args) if isinstance(arg, Future | TaskRef)}
    plain = [None if at in inputs else arg for at, arg in enumerate(args)]
    call = cloudpickle.dumps(partial(_run, checks.versions(), function, plain, list(inputs)))
    return lambda call, *results: pickle.loads(call)(*results), call, *inputs.values()


def _run(versions: dict, function: Callable, args: list, slots: list, *inputs: _Result) -> _Result:
    """Run a task on a worker, with the results of earlier tasks in these slots of `args`."""
    worker = get_worker()
    checks.require_versions(versions, worker.address)  # a new worker starts before its check
    for slot, result in zip(slots, inputs, strict=True):
        args[slot] = result.value
    tasks, key = worker.state.tasks, worker.get_current_task()
    try:
        with _running.setdefault(key, Meter(stopped=lambda: tasks[key].state == "cancelled")):
            return _Result(function(*args))
    except Stopped:
        raise Reschedule from None  # in case the scheduler has just asked for it again
    finally:
        _running.pop(key, None)


_running: dict[Key, Meter] = {}  # on a worker


def _shares_done() -> list[tuple[Key, float]]:
    return [(key, meter.done) for key, meter in _running.copy().items()]
