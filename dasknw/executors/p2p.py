"""A shuffle on a cluster, by Dask's peer-to-peer shuffle, which starts again if a worker is lost.

Dask offers it only for whole dataframes, so this builds the same tasks from its parts. Each row of
our frames is one pickled shard.
"""

import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

import pandas as pd
import pyarrow as pa
from distributed import get_worker
from distributed.shuffle import _core, _shuffle
from distributed.shuffle._exceptions import P2POutOfDiskError

from dasknw.errors import InputError
from dasknw.executors.spill import Sender, in_batches, out_of_disk

_BUFFER_SHARE = 32  # of a worker's memory. Dask's own buffers would fill a small worker
_MOST_BATCHES = 4096  # of one sender. Dask drops one whose number it has seen
_SLOTS, _STRIDE = 1 << 32, 0x9E3779B9  # the stride is the golden ratio's share of the slots


class Sent(NamedTuple):
    """The `Exchange` of a cluster."""

    name: _core.ShuffleId
    run: int
    notes: tuple[Any, ...]

    def receive(self, partition: int) -> list[Any]:
        """On any worker but the one that holds the shards, this moves the task there."""
        shards = pa.array(_shuffle.shuffle_unpack(self.name, _slot(partition), self.run)["shard"])
        shards = [pickle.loads(shard.as_buffer()) for shard in shards]
        pa.default_memory_pool().release_unused()  # NumPy, which works next, cannot reuse it
        return shards


def barrier_task(name: Any, partitions: int, function: Callable[..., Any], *args: Any) -> Any:
    """Return the task that follows all senders. The scheduler finds the shuffle by its key."""
    slots = list(map(_slot, range(partitions)))
    spec = _shuffle.DataFrameShuffleSpec(
        name, True, _SLOTS, "slot", _frame({}), slots, drop_column=True
    )
    return _core.P2PBarrierTask(_core.barrier_key(name), function, *args, spec=spec)


def send(name: Any, sender: int, function: Sender, *args: Any) -> tuple[set[int], Any]:
    """Return the note, and the runs of the shuffle that took the shards. It may have restarted."""
    plugin, runs = _core.get_worker_plugin(), set[int]()
    if limit := get_worker().memory_manager.memory_limit:
        for buffer in plugin.memory_limiter_comms, plugin.memory_limiter_disk:
            buffer.limit = min(buffer.limit, limit // _BUFFER_SHARE)
    shards, note = function(*args)
    frames, number = map(_frame, in_batches(shards)), sender * _MOST_BATCHES
    del shards
    for frame in frames:
        if number == (sender + 1) * _MOST_BATCHES:
            raise InputError("A partition is too large for these workers. Repartition it.")
        pa.default_memory_pool().release_unused()  # of what the sender has read
        runs.add(_explained(_shuffle.shuffle_transfer, frame, name, number))
        del frame
        number += 1
        pa.default_memory_pool().release_unused()
    return runs or {_explained(_shuffle.shuffle_transfer, _frame({}), name, number)}, note


def barrier(name: Any, *sent: tuple[set[int], Any]) -> Sent:
    runs, notes = zip(*sent, strict=True)
    return Sent(name, _explained(_core.p2p_barrier, name, *set().union(*runs)), notes)


def _frame(shards: Any) -> pd.DataFrame:
    pickled = (pickle.dumps(shard, pickle.HIGHEST_PROTOCOL) for shard in shards.values())
    column = pd.arrays.ArrowExtensionArray(pa.array(pickled, pa.large_binary()))
    return pd.DataFrame({"slot": pd.array(list(map(_slot, shards)), "int64"), "shard": column})


def _slot(partition: int) -> int:
    """Spread consecutive partitions over the workers, by Fibonacci hashing.

    Dask gives each worker one range of numbers, so blocks that finish in order would queue on one.
    """
    return partition * _STRIDE % _SLOTS


def _explained(step: Callable[..., int], *args: Any) -> int:
    try:
        return step(*args)
    except P2POutOfDiskError as error:
        raise out_of_disk("a worker's disk, which is full") from error
