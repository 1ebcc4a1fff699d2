"""The kind of device ``cuda``: real GPUs, one for each rank."""

import contextlib
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from harness import backends
from harness.cuda import gpus
from harness.devices import DeviceKind

if TYPE_CHECKING:
    import torch


class Cuda(DeviceKind):
    """NVIDIA's GPUs, or AMD's under ROCm. The driver only counts them, and makes no context."""

    name = device_type = "cuda"
    backend = "nccl"
    is_hardware = has_torch_cuda = True
    why_absent = "Check the driver, CUDA_VISIBLE_DEVICES and that torch is a CUDA build"

    def count(self) -> int:
        return gpus.count()

    def count_without_torch(self) -> int:
        return gpus.count_without_torch()

    def candidates(self, needed: int) -> list[str]:
        return gpus.candidates(needed)

    def environment(self, leased: Sequence[str] | None = None) -> dict[str, str]:
        return {} if leased is None else {"CUDA_VISIBLE_DEVICES": ",".join(leased)}

    def group_arguments(self, backend: str, device: "torch.device") -> dict[str, object]:
        used = map(backends.named, backends.names_in(backend).values())
        is_bound = any(each.needs_own_device for each in used)
        return {"backend": backend, "device_id": device if is_bound else None}

    def named_range(self, name: str) -> AbstractContextManager[None]:
        return nvtx_range(name)

    def release_workspaces(self) -> None:
        from harness._compat import cuda

        self.module.synchronize()
        cuda.clear_cublas_workspaces()  # the first matmul allocates them, for good

    def allocate_workspaces(self) -> None:
        """Have cuBLAS allocate its workspaces.

        cuBLAS takes tens of megabytes for this thread, and again for backward's.
        """
        import torch

        with torch.inference_mode(False), torch.enable_grad():
            square = torch.ones(8, 8, device=self.device_type, requires_grad=True)
            torch.nn.functional.linear(square, square, square[0]).mm(square).sum().backward()


@contextlib.contextmanager
def nvtx_range(name: str) -> Iterator[None]:
    """Open an NVTX range. Unlike torch's own, it does not take the name for a format."""
    import torch

    torch.cuda.nvtx.range_push(name)
    try:
        yield
    finally:
        torch.cuda.nvtx.range_pop()
