"""A script that prints the UUID of each GPU that CUDA shows, in CUDA's order.

It runs in a process of its own, because CUDA reads its variables only once and cannot be unloaded.
It makes no context, and imports only the standard library.
"""

import ctypes
import sys
import uuid

_NO_DEVICE = 100  # CUDA_ERROR_NO_DEVICE


def main() -> None:
    cuda = ctypes.CDLL("libcuda.so.1")

    def call(function: str, *args: object) -> None:
        if status := getattr(cuda, function)(*args):
            sys.exit(f"{function} gave error {status}")

    def identify(function: str, device: ctypes.c_int) -> uuid.UUID:
        call(function, raw := ctypes.create_string_buffer(16), device)
        return uuid.UUID(bytes=raw.raw)

    if cuda.cuInit(0) == _NO_DEVICE:
        return
    call("cuDeviceGetCount", ctypes.byref(count := ctypes.c_int()))
    for index in range(count.value):
        call("cuDeviceGet", ctypes.byref(device := ctypes.c_int()), index)
        # Under MIG the first version of the call names the whole GPU, and the second the slice.
        whole, own = identify("cuDeviceGetUuid", device), identify("cuDeviceGetUuid_v2", device)
        sys.stdout.write(f"{'GPU' if own == whole else 'MIG'}-{own}\n")


if __name__ == "__main__":
    main()
