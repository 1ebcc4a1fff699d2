"""NVIDIA's tools for watching GPUs, answered for the simulated ones. None of it imports torch."""

DRIVER_VERSION, CUDA_VERSION = "570.0", (12, 8)


def bus_id(slot: int) -> str:
    return f"00000000:{slot + 1:02X}:00.0"
