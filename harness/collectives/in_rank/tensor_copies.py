"""A rank's part of ``verify=True``: what went into each collective, and what came out."""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from harness._compat.autograd import storage_id, unobserved, version_of
from harness._compat.pytree import tree_map_only
from harness.collectives.buffers import Use, uses_of
from harness.collectives.calls import Call
from harness.collectives.messages import BufferChanged, CallTensors
from harness.wire.messages import Notice
from harness.wire.parcels import pack


class _Watched(NamedTuple):
    tensor: Tensor
    version: int
    shape: torch.Size  # a change of shape counts as a version, and writes nothing
    alias: Tensor  # the backend's: the same memory, with a version counter of its own


class TensorCopies:
    """Copies of one call's tensors, from its launch until its wait. The rank's tracker owns it."""

    def __init__(
        self,
        place: tuple[int, int],
        call: Call,
        inputs: list[Tensor],
        outputs: list[Tensor],
        tell: Callable[[Notice], None],
        factor: float | Tensor | None = None,
    ) -> None:
        """Copy the inputs. ``factor`` is that of a ``PREMUL_SUM``, where it is known."""
        self._factor = _copy([factor])[0].item() if isinstance(factor, Tensor) else factor
        self.place = place
        self.call = call
        self._tell = tell
        self._inputs, self._outputs = inputs, outputs
        self._inputs_before = _copy(inputs)
        self._results: list[Tensor] | None = None
        self._lock = threading.Lock()  # gloo's thread may finish it while the main one waits
        written = {_memory(tensor) for tensor in outputs}
        self._read_only = [i for i, tensor in enumerate(inputs) if _memory(tensor) not in written]
        self._watched: dict[int, _Watched] = {}  # by the tensor's id

    def watch_writes(self, arguments: Any) -> Any:
        """The arguments for the backend, such that from now on only the caller's writes count.

        Values cannot show a write that the backend then overwrites. A version counter can, but it
        is shared by all views, so it serves only memory that the call takes whole.
        """
        with unobserved():
            tensors = (*self._inputs, *self._outputs)
            in_parts = {_memory(t) for t in tensors if not _fills_its_storage(t)}
            whole = (t for t in tensors if _memory(t) not in in_parts)
            self._watched = {id(t): _Watched(t, version_of(t), t.shape, t.data) for t in whole}
        aliases = {key: each.alias for key, each in self._watched.items()}
        return tree_map_only(Tensor, lambda tensor: aliases.get(id(tensor), tensor), arguments)

    def uses(self) -> list[Use]:
        return uses_of(self._inputs, self._outputs)

    def writes_to(self, tensor: Tensor) -> bool:
        return any(_memory(tensor) == _memory(own) for own in self._outputs or self._inputs)

    def finish(self) -> None:
        """Copy the outputs and send all copies to the driver.

        Call it once the backend is done, and before anyone else can touch the outputs.
        """
        with self._lock:
            if self._results is not None:
                return
            self._results = _copy(self._outputs)
            self._check_inputs()
        tensors = pack((self._inputs_before, self._results, self._factor), "a collective's tensors")
        self._tell(CallTensors(*self.place, self.call, tensors))

    def release(self) -> None:
        """Report a buffer that changed in flight, and let the tensors go.

        Call it when the caller has waited, since only from then on may it touch the buffers.
        """
        for tensor, version, shape, alias in self._watched.values():
            if version_of(tensor) != version and tensor.shape == shape:
                self._tell(BufferChanged(self.call))
            if version_of(alias):  # autograd must still learn of the backend's writes
                torch.autograd.graph.increment_version(tensor)
        with self._lock:  # gloo's thread may be comparing inputs that the caller is about to write
            is_finished = self._results is not None
        if not is_finished:
            self.finish()
        else:
            self._check_inputs()
            if not all(map(_is_unchanged, self._outputs, self._results or ())):
                self._tell(BufferChanged(self.call))
        # A future's callback may hold this object for longer than the caller holds its tensors.
        self._inputs, self._outputs, self._read_only, self._watched = [], [], [], {}

    def _check_inputs(self) -> None:
        if not all(_is_unchanged(self._inputs[i], self._inputs_before[i]) for i in self._read_only):
            self._tell(BufferChanged(self.call))


def _memory(tensor: Tensor) -> int:
    return storage_id(tensor) if tensor.layout is torch.strided else id(tensor)


def _fills_its_storage(tensor: Tensor) -> bool:
    if tensor.layout is not torch.strided or tensor.is_inference():  # which has no counter
        return False
    return tensor.is_contiguous() and 0 < tensor.nbytes == tensor.untyped_storage().nbytes()


def _copy(tensors: list[Tensor]) -> list[Tensor]:
    with unobserved(), torch.no_grad():
        dense = (tensor.to_dense() if tensor.is_sparse else tensor for tensor in tensors)
        return [t.to("cpu", copy=True, memory_format=torch.contiguous_format) for t in dense]


def _is_unchanged(tensor: Tensor, copy: Tensor) -> bool:
    if tensor.layout is torch.strided and copy.numel() and not tensor.untyped_storage().nbytes():
        return False  # freed
    with unobserved():  # by bytes, so that NaN equals NaN
        now, then = (each.reshape(-1).view(torch.uint8) for each in (*_copy([tensor]), copy))
        return torch.equal(now, then)
