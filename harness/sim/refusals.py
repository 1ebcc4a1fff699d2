"""The errors for code that only a real GPU can run."""

from harness.sim import machine

USE_A_GPU = "run this test on a GPU, with device='cuda'"


class NeedsGpu(NotImplementedError):
    """Code reached a kernel that exists only as GPU code."""


def kind() -> str:
    """The name by which the user asked for the simulator."""
    return "simcuda" if machine.TYPE == "cuda" else "sim"


def needs_gpu(what: str, reason: str, fix: str) -> NeedsGpu:
    return NeedsGpu(
        f"{what} cannot run on {kind()}, because {reason}. {fix}, or {USE_A_GPU}. "
        f"Called at {machine.where()}."
    )


def no_cpu_kernel(op_name: str) -> NeedsGpu:
    if op_name.startswith("aten::"):
        return needs_gpu(op_name, "torch has no CPU kernel for it", "Use an op that has one")
    return needs_gpu(
        op_name,
        "it has no CPU kernel, and compiled CUDA kernels need a GPU",
        f"Give it one with torch.library.register_kernel({op_name!r}, 'cpu', function)",
    )
