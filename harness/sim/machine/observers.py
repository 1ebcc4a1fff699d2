"""The one way to watch the machine. Races, traces, NCCL's order and memory figures all use it."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from torch import Tensor

from harness.collectives.in_rank.waits import WaitObserver
from harness.sim.machine.clocks import Launch, Stream, lock

# The block of memory, the region of it, and whether that is written. See memory/.
Touch = tuple[Any, Any, bool]


class Observer(WaitObserver, Protocol):
    """All that can be watched. An observer defines only the methods that it needs.

    Each is called in the thread that does the thing. ``WaitObserver`` has those for waits.
    """

    def launched(self, launch: Launch, touches: Sequence[Touch]) -> None: ...

    def computed(self, launch: Launch) -> None: ...

    def copying(self, on_host: Tensor, is_written: bool) -> None:
        """Bytes are about to move between a device and that pinned tensor."""

    def copied(self, launch: Launch, on_host: Tensor, is_written: bool) -> None:
        """They have moved, in a copy that the host does not wait for."""

    def host_used(self, name: str, on_host: Tensor, is_write: bool) -> None:
        """The host itself reads or writes a CPU tensor: a watched one, or for a device's op."""

    def issued(self, call: Any, touches: Sequence[Touch]) -> None:
        """A collective or a message has been launched. ``call`` is a ``works.Call``."""

    def syncing(self, op: str) -> None:
        """The program's op is about to make the host wait for a device."""

    def awaited(self, call: Any) -> None: ...

    def allocated(self, block: Any, launch: Launch | None, is_written: bool) -> None:
        """A block has got new memory, which ``launch`` has filled if it ``is_written``."""

    def created(self, tensor: Tensor) -> None:
        """The first tensor on a new block."""

    def using(self, on_host: Tensor, is_write: bool) -> None:
        """The bytes behind a device's tensor are about to be used."""

    def stream_recorded(self, block: Any, stream: Stream) -> None: ...

    def freed(self, block: Any) -> None: ...

    def pinned(self, tensor: Tensor) -> None: ...

    def kernel_registered(self, op_name: str) -> None: ...

    def memory_changed(self, usage: Any) -> None: ...

    def memory_grew(self, usage: Any) -> None:
        """A device has a new peak, context or communicator."""

    def refusing(self, usage: Any, nbytes: int, stream: Stream) -> None:
        """The allocator has no room for that many bytes."""

    def ran_out(self) -> None:
        """A device's memory has, for the allocator, a context or NCCL."""

    def stand_in_read(self, how: str, line: tuple[str, int] | None, decides_shape: bool) -> None:
        """Under ``shapes_only``, the program has read a value that is made up."""

    def host_memory_grew(self, nbytes: int) -> None:
        """Under ``shapes_only``, its CPU tensors without values have reached that peak."""

    def surveying(self) -> None:
        """The blocks' roles are about to be read."""

    def surveyed(self) -> None:
        """They have been brought up to date, after a new peak."""

    def settled(self) -> None:
        """All work so far counts as ended, as between tests."""

    def faulted(self, error: BaseException) -> None:
        """A bug of the program's is about to be raised. The program may still drop the error."""


_EVENTS = [name for name in dir(Observer) if not name.startswith("_")]


class Observers:
    """For each of ``Observer``'s methods, an attribute with the ones to call."""

    def __init__(self) -> None:
        self._all: list[object] = []
        self._collect()

    if TYPE_CHECKING:

        def __getattr__(self, event: str) -> tuple[Callable[..., None], ...]: ...

    def add(self, observer: object) -> None:
        with lock:
            if observer not in self._all:
                self._all.append(observer)
                self._collect()

    def remove(self, observer: object) -> None:
        with lock:
            if observer in self._all:
                self._all.remove(observer)
                self._collect()

    @contextlib.contextmanager
    def including(self, observer: object) -> Iterator[None]:
        self.add(observer)
        try:
            yield
        finally:
            self.remove(observer)

    def tell(self, event: str, /, *args: object) -> None:
        """Call that method of each observer. Hot paths loop over the attribute themselves."""
        for method in getattr(self, event):
            method(*args)

    def _collect(self) -> None:
        for event in _EVENTS:
            methods = (getattr(each, event, None) for each in self._all)
            setattr(self, event, tuple(filter(None, methods)))
