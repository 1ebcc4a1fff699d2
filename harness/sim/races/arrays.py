"""The host's use of pinned memory through a NumPy array, which no op shows.

``numpy()`` gives an array that tells of its reads. For writes, the bytes that a ``non_blocking``
copy reads get a checksum, which must still hold when the host waits for that copy.
"""

import zlib
from typing import Any, NamedTuple

from torch import Tensor

from harness._util import callers
from harness._util.patching import wrap
from harness.sim.machine import machine
from harness.sim.machine.clocks import NOTHING, Clock, Launch, lock
from harness.sim.memory import pinning, regions, storages
from harness.sim.memory.regions import View
from harness.sim.races import findings, landing, pinned, reports, watched_arrays
from harness.sim.races.buffers import Access, Buffer

_MOST_UPLOADS = 256  # each keeps its memory alive, in a loop that never waits


class _Upload(NamedTuple):
    launch: Launch
    storage: Any
    checksum: int


_uploads: dict[tuple[Buffer, View], _Upload] = {}


def note_upload(buffer: Buffer, source: Tensor, launch: Launch) -> None:
    if buffer.has_array:
        _watch(buffer, source.untyped_storage(), storages.view_of(source), launch)


def note_download(buffer: Buffer, target: Tensor) -> None:
    """A GPU has changed those bytes, and the model of streams judges that."""
    with lock:
        for key in tuple(_uploads) if buffer.has_array else ():
            if key[0] is buffer and regions.overlap(key[1], storages.view_of(target)):
                del _uploads[key]


def _watch(buffer: Buffer, storage: Any, view: View, launch: Launch) -> None:
    with lock:
        if (buffer, view) in _uploads:
            _judge(buffer, view)
        if len(_uploads) >= _MOST_UPLOADS:
            _judge(*next(iter(_uploads)))
        _uploads[buffer, view] = _Upload(launch, storage, _checksum(storage, view))


def _checksum(storage: Any, view: View) -> int:
    if not regions.fits(view, storage.nbytes()):  # it has been resized
        return -1
    return zlib.crc32(regions.as_array(view, storage.data_ptr()).tobytes())


def _judge(buffer: Buffer, view: View) -> None:
    launch, storage, checksum = _uploads.pop((buffer, view))
    if not launch.is_before(NOTHING) and _checksum(storage, view) != checksum:
        copy = Access(launch, "reads")
        findings.add(reports.through_an_array(buffer, copy, callers.user_site()))


def judge_before(event: Clock) -> None:
    if _uploads:
        with lock:
            for key, upload in tuple(_uploads.items()):
                if key in _uploads and upload.launch.is_before(event):
                    _judge(*key)


def _give_array(original: Any, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    array = original(tensor, *args, **kwargs)
    if not (findings.is_on and pinned.is_watched(tensor)):
        return array
    buffer = pinning.block_of(tensor).history
    if not buffer.has_array:
        buffer.has_array = True
        for view, launch in buffer.unfinished_reads():
            _watch(buffer, tensor.untyped_storage(), view, launch)
    if machine.host is None:
        landing.land_in(tensor)
        return array
    return watched_arrays.over(array, tensor)


def install() -> None:
    wrap(Tensor, "numpy", traceable=True)(_give_array)
