"""Device kinds, their backends, and which device a rank owns. Imports torch only on demand."""

import sys
from typing import NamedTuple

from harness.text import words

DEFAULT_BACKENDS = {"cpu": "gloo", "sim": "gloo", "cuda": "nccl"}
KINDS = tuple(DEFAULT_BACKENDS)
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
RUN_ID = "sharding-harness"


def parse_kind(value: object) -> str:
    kind = str(value).strip().lower()  # str() admits torch.device("cpu")
    if kind in KINDS:
        return kind
    hint = ""
    if kind.partition(":")[0] in KINDS:
        hint = " Leave the index out: rank r owns device r."
    elif kind == "gpu":
        hint = " GPUs are 'cuda'."
    raise ValueError(f"unknown device {value!r}: choose from {', '.join(KINDS)}.{hint}")


def parse_kinds(value: object) -> tuple[str, ...]:
    """Read ``"CPU, Sim"``, ``"cpu sim"`` or ``["cpu", "sim"]``."""
    entries = value if isinstance(value, list | tuple) else [value]
    names = [name for entry in entries for name in words(str(entry))]
    if not names:
        raise ValueError(f"no device in {value!r}: name at least one of {', '.join(KINDS)}.")
    return tuple(dict.fromkeys(map(parse_kind, names)))


def gpu_count() -> int:
    """The visible GPUs. torch asks NVML, so this process gets no CUDA context."""
    import torch

    return torch.cuda.device_count()


def default_kinds() -> tuple[str, ...]:
    return ("cpu", "cuda") if gpu_count() else ("cpu",)


def device_of(kind: str, index: int) -> str:
    return "cpu" if kind == "cpu" else f"{kind}:{index}"


class Seat(NamedTuple):
    """A rank's place in its world, and on its machine."""

    rank: int
    world_size: int
    local_rank: int
    local_size: int
    node: int = 0
    nodes: int = 1


def rank_variables(seat: Seat, store_address: str, store_port: int) -> dict[str, str]:
    """What torchrun would set for this rank."""
    return {
        "RANK": str(seat.rank),
        "LOCAL_RANK": str(seat.local_rank),
        "ROLE_RANK": str(seat.rank),
        "WORLD_SIZE": str(seat.world_size),
        "LOCAL_WORLD_SIZE": str(seat.local_size),
        "ROLE_WORLD_SIZE": str(seat.world_size),
        "ROLE_NAME": "default",
        "GROUP_RANK": str(seat.node),
        "GROUP_WORLD_SIZE": str(seat.nodes),
        "MASTER_ADDR": store_address,
        "MASTER_PORT": str(store_port),
        "TORCHELASTIC_RUN_ID": RUN_ID,
        "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_MAX_RESTARTS": "0",
        # Makes init_process_group("env://") join the pool's store instead of opening a port.
        "TORCHELASTIC_USE_AGENT_STORE": "True",
    }
