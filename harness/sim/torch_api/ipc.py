"""Sending a tensor to another process, which then shares its memory, as CUDA IPC does.

The host memory behind it moves to shared memory when it is first sent. The handle is plain bytes,
since libraries take it from ``reduce_tensor`` and send it in their own ways.
"""

import multiprocessing.queues
import os
import threading
import weakref
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.multiprocessing import reductions
from torch.utils._pytree import tree_leaves

from harness._compat.pointers import divert, point_at, repoint
from harness._util.callers import where
from harness._util.patching import wrap
from harness.sim.machine import machine
from harness.sim.memory import storages
from harness.sim.races import checker
from harness.sim.torch_api import streams


def _share(storage: Any) -> tuple[object, ...]:
    """Share a storage as ``torch.multiprocessing`` expects. The counter's fields carry ours."""
    if hasattr(storage, "sender"):
        raise RuntimeError(
            "Attempted to send CUDA tensor received from another process; this is not currently "
            f"supported. Consider cloning before sending. Sent at {where()}."
        )
    place: tuple[Any, ...] = None, None
    if storage.nbytes():
        mapping = _move_to_shared_memory(storage)
        place = mapping._share_filename_cpu_()
        mapping._shared_incref()  # so that it outlives the sender's tensor, until it is opened
    sender = os.getpid(), machine.driver.slots_of_node.start
    return storage.device.index, place[1], storage.nbytes(), 0, place, sender, None, False


def _move_to_shared_memory(storage: Any) -> Any:
    storages.finish_work_on(storage)
    host: Any = storages.backing_of(storage).host
    if not hasattr(host, "mapping") or host.mapping.data_ptr() != host.data_ptr():  # or resized
        host.mapping = UntypedStorage._new_using_filename_cpu(host.nbytes()).copy_(host)
        divert(host, host.mapping.data_ptr())
        repoint(storage, host.data_ptr(), host.nbytes())
    return host.mapping


def _put(original: Any, queue: object, obj: object, *args: Any, **kwargs: Any) -> Any:
    """Move tensors to shared memory now: the queue's own thread could lose the next write."""
    for leaf in tree_leaves(obj):
        if isinstance(leaf, Tensor) and leaf.is_cuda and torch._C._has_storage(leaf):
            storage = leaf.untyped_storage()
            if storage.nbytes() and hasattr(storage, "backing") and not hasattr(storage, "sender"):
                _move_to_shared_memory(storage)
            with streams.stream(streams.default_stream(leaf.device)):  # that thread's current one
                _check_ready(leaf)
    return original(queue, obj, *args, **kwargs)


def _reduce(original: Any, tensor: Tensor) -> Any:
    if tensor.is_cuda and threading.current_thread().name != "QueueFeederThread":
        _check_ready(tensor)
    return original(tensor)


def _check_ready(tensor: Tensor) -> None:
    """Judge the receiver's read, which waits only for the stream that is current here."""
    if type(tensor) in (Tensor, torch.nn.Parameter):
        checker.check_ready("the process that it is sent to", tensor)


def _open(
    index: int, name: bytes, nbytes: int, offset: int, place: Any, sender: Any, *_: object
) -> UntypedStorage:
    device = torch.device("cuda", machine.index_of(index))
    host = _release(place)
    if sender[1] != machine.driver.slots_of_node.start:
        raise RuntimeError(
            "CUDA error: invalid resource handle. A device tensor cannot be shared with a process "
            f"on another node. Send it with torch.distributed, or as a CPU tensor. Received at "
            f"{where()}."
        )
    if sender[0] == os.getpid():
        raise RuntimeError(
            "CUDA error: invalid device context. A process cannot receive a device tensor that it "
            f"has sent itself. Use a queue.Queue within one process. Received at {where()}."
        )
    storage = point_at(host.data_ptr(), device, nbytes)
    storage.backing = storages.backing_of(storage)  # uncounted, since the sender's allocator has it
    storage.sender = sender
    vars(storage.backing.host).update(device_storage=weakref.ref(storage), mapping=host)
    opened: UntypedStorage = storage
    return opened


def _release(place: Any, *_: object) -> Any:
    return UntypedStorage._new_shared_filename_cpu(*place)._shared_decref()


def install() -> None:
    storages: Any = UntypedStorage
    storages._share_cuda_ = _share
    storages._new_shared_cuda = staticmethod(_open)
    storages._release_ipc_counter_cuda = staticmethod(_release)
    wrap(multiprocessing.queues.Queue, "put")(_put)
    wrap(reductions, "reduce_tensor")(_reduce)
    reductions.init_reductions()  # which registers it with the pickler again
