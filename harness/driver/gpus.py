"""Which GPUs this process may use, by names that mean the same in every process."""

import os

from harness.text import words


def visible() -> list[str]:
    """In CUDA's order, after ``CUDA_VISIBLE_DEVICES``, which may hold indices or UUIDs."""
    installed = _installed()
    if (chosen := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return installed
    found: list[str] = []
    for entry in map(str.strip, chosen.split(",")):
        if entry.startswith("MIG-"):
            matches = [entry]
        elif entry.isdecimal():
            matches = installed[int(entry) : int(entry) + 1]
        else:
            matches = [name for name in installed if entry and name.startswith(entry)]
        if len(matches) != 1 or matches[0] in found:
            break  # as CUDA does
        found += matches
    return found


def _installed() -> list[str]:
    if declared := os.environ.get("HARNESS_GPUS"):
        return list(words(declared))
    import torch

    if torch.version.cuda and (uuids := torch.cuda._raw_device_uuid_nvml()):
        return uuids
    # With no UUIDs to be had, an index stands for its GPU.
    indices = words(os.environ.get("CUDA_VISIBLE_DEVICES", ""))
    count = max([torch.cuda.device_count(), *(int(i) + 1 for i in indices if i.isdecimal())])
    return [str(index) for index in range(count)]
