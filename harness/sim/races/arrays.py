"""The host's use of pinned memory through a NumPy array, which no op shows.

``numpy()`` gives an array that tells of its reads. For writes, the bytes that a ``non_blocking``
copy reads get a checksum, which must still hold when the host waits for that copy.
"""

import zlib
from typing import Any, NamedTuple

from torch import Tensor

from harness._util import callers
from harness._util.patching import wrap
from harness.sim import memory
from harness.sim.races import landing, pinned, regions, reports, tracking, watched_arrays
from harness.sim.races.buffers import Access
from harness.sim.races.clocks import NOTHING, Clock, Op, lock
from harness.sim.races.pinned import Pinned
from harness.sim.races.regions import View

_MOST_UPLOADS = 256  # each keeps its memory alive, in a loop that never waits


class _Upload(NamedTuple):
    op: Op
    storage: Any
    checksum: int


_uploads: dict[tuple[Pinned, View], _Upload] = {}


def note_upload(owner: Pinned, source: Tensor, op: Op) -> None:
    if owner.has_array:
        _watch(owner, source.untyped_storage(), memory.view_of(source), op)


def note_download(owner: Pinned, target: Tensor) -> None:
    """A GPU has changed those bytes, and the model of streams judges that."""
    with lock:
        for key in tuple(_uploads) if owner.has_array else ():
            if key[0] is owner and regions.overlap(key[1], memory.view_of(target)):
                del _uploads[key]


def _watch(owner: Pinned, storage: Any, view: View, op: Op) -> None:
    with lock:
        if (owner, view) in _uploads:
            _judge(owner, view)
        if len(_uploads) >= _MOST_UPLOADS:
            _judge(*next(iter(_uploads)))
        _uploads[owner, view] = _Upload(op, storage, _checksum(storage, view))


def _checksum(storage: Any, view: View) -> int:
    if not regions.fits(view, storage.nbytes()):  # it has been resized
        return -1
    return zlib.crc32(regions.as_array(view, storage.data_ptr()).tobytes())


def _judge(owner: Pinned, view: View) -> None:
    op, storage, checksum = _uploads.pop((owner, view))
    if not op.is_before(NOTHING) and _checksum(storage, view) != checksum:
        copy = Access(op, "reads")
        tracking.report(reports.through_an_array(owner.buffer, copy, callers.user_site()))


def _before_the_host_waits(event: Clock) -> None:
    if _uploads:
        with lock:
            for key, upload in tuple(_uploads.items()):
                if key in _uploads and upload.op.is_before(event):
                    _judge(*key)


def _give_array(original: Any, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    array = original(tensor, *args, **kwargs)
    if not (tracking.is_on and pinned.is_watched(tensor)):
        return array
    owner = pinned.owner_of(tensor)
    if not owner.has_array:
        owner.has_array = True
        for view, op in owner.buffer.unfinished_reads():
            _watch(owner, tensor.untyped_storage(), view, op)
    if tracking.current_host() is None:
        landing.land_in(tensor)
        return array
    return watched_arrays.over(array, tensor)


def reset() -> None:
    _uploads.clear()


def install() -> None:
    tracking.before_the_host_waits.append(_before_the_host_waits)
    wrap(Tensor, "numpy", traceable=True)(_give_array)
