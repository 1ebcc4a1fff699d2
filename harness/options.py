"""The options that the marker, ``run`` and ``RankPool`` share, and their validation."""

import dataclasses
import difflib
import importlib.util
import numbers
import operator
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, TypedDict

from harness import backends, devices, gpu_models
from harness._util import fault_plans, sizes
from harness._util.text import words

if TYPE_CHECKING:
    import torch

MAX_WORLD_SIZE = 256
DEFAULT_WORLD_SIZE = 2
DEFAULT_TIMEOUT = 120.0
ROUTINGS = ("balanced", "worst")
HAZARDS = (
    *("strided", "aliased", "bool-sum", "gloo-only", "nan-min-max"),
    *("stream-race", "host-race", "early-free", "missing-wait"),
    *("p2p-order", "group-order"),
)


class GivenOptions(TypedDict, total=False):
    """The keywords of the marker, ``run`` and ``RankPool``. docs/writing-tests.md explains each."""

    device: "str | torch.device"
    backend: str | None
    init: bool
    timeout: float
    fresh: bool
    verify: bool | None
    same_line: bool
    allow_hazards: str | Collection[str]
    check_leaks: bool
    share_gpu: bool
    gpu_model: str | None
    gpu_memory: str | int | None
    shapes_only: bool
    routing: str
    nodes: int
    inductor: bool | None
    faults: str | Collection[str]


OPTION_NAMES = tuple(GivenOptions.__annotations__)


@dataclasses.dataclass(frozen=True)
class WorldSpec:
    """What is fixed when ranks start. Work with an equal spec can share them."""

    size: int
    device: str
    backend: str
    init: bool
    share_gpu: bool = False
    gpu: gpu_models.GpuModel | None = None  # the simulated card, if one or its size is named
    shapes_only: bool = False
    routing: str = ROUTINGS[0]
    nodes: int = 1  # simulated ones, all on this machine
    inductor: bool | None = None

    def simulated_seat(self, seat: devices.Seat) -> devices.Seat:
        """Move a rank to its simulated node, if there are any."""
        if self.nodes == 1:
            return seat
        node, local_rank = divmod(seat.rank, local_size := self.size // self.nodes)
        return devices.Seat(seat.rank, self.size, local_rank, local_size, node, self.nodes)

    @property
    def kind(self) -> devices.DeviceKind:
        return devices.named(self.device)

    @property
    def traits(self) -> list[backends.Backend]:
        """The traits of each backend that its default group has."""
        return [*map(self.kind.traits, backends.names_in(self.backend).values())]

    @property
    def can_hang_up(self) -> bool:
        """Whether a rank that has left can make the peers that wait for it raise."""
        return all(backend.can_hang_up for backend in self.traits)


@dataclasses.dataclass(frozen=True)
class Options:
    """The validated options of one test or pool. Ranks are sent them with each test."""

    world: WorldSpec
    timeout: float
    fresh: bool
    verify: bool | None
    same_line: bool
    allow_hazards: tuple[str, ...]
    check_leaks: bool
    gpu_memory: int | None = None  # in bytes, as a limit on real GPUs
    faults: tuple[fault_plans.PlannedFault, ...] = ()
    trace_folder: str | None = None  # where ranks write their logs. No caller gives this one.


def parse_size(size: object) -> int:
    if isinstance(size, bool) or not isinstance(size, numbers.Integral):
        hint = ""
        if isinstance(size, str) and size.isdigit():
            hint = f" Write {size} without the quotes."
        elif isinstance(size, list | tuple | range):
            hint = " The marker takes several sizes one by one, as in ranks(2, 4)."
        raise TypeError(f"a world size must be an int, not {size!r}.{hint}")
    if not 1 <= operator.index(size) <= MAX_WORLD_SIZE:
        raise ValueError(f"a world size must be from 1 to {MAX_WORLD_SIZE}, not {size}.")
    return operator.index(size)


def parse_sizes(text: str) -> tuple[int, ...]:
    """Read ``"2,4"``."""
    if not words(text) or not all(word.isdecimal() for word in words(text)):
        raise ValueError(f"expected world sizes such as 2,4, not {text!r}.")
    return tuple(dict.fromkeys(parse_size(int(word)) for word in words(text)))


def parse_seconds(name: str, seconds: object) -> float:
    if isinstance(seconds, bool) or not isinstance(seconds, numbers.Real):
        raise TypeError(f"{name} must be a number of seconds, not {seconds!r}.")
    if not float(seconds) > 0:
        raise ValueError(f"{name} must be above 0 seconds, not {seconds!r}.")
    return float(seconds)


def parse_options(size: object, given: Mapping[str, object]) -> Options:
    for name in given:
        if name not in OPTION_NAMES:
            close = difflib.get_close_matches(name, OPTION_NAMES, n=1)
            hint = f" Did you mean {close[0]!r}?" if close else ""
            raise TypeError(
                f"unknown option {name!r}: the options are {', '.join(OPTION_NAMES)}.{hint}"
            )
    kind = devices.named(devices.parse_kind(given.get("device", devices.DEFAULT)))
    backend = given.get("backend")
    if backend is None:
        backend = kind.backend
    elif not isinstance(backend, str) or not backend.strip():
        raise TypeError(f"backend must be a name such as 'gloo', not {backend!r}.")
    verify = given.get("verify")
    memory = _parse_gpu_memory(given.get("gpu_memory"), kind)
    model = _parse_gpu_model(given.get("gpu_model"), kind)
    world = WorldSpec(
        parse_size(size),
        kind.name,
        "".join(backend.lower().split()),
        _parse_flag("init", given.get("init", True)),
        _parse_flag("share_gpu", given.get("share_gpu", False)) and kind.is_hardware,
        gpu_models.chosen(model, memory) if kind.has_gpu_model and (model or memory) else None,
        *_parse_shapes_only(given, kind),
        _parse_nodes(given.get("nodes", 1), parse_size(size), kind),
        # Other kinds of device always run the real one.
        inductor=parse_inductor("inductor", given.get("inductor")) if kind.has_gpu_model else None,
    )
    if world.share_gpu and any(each.needs_own_device for each in world.traits):
        raise ValueError("NCCL needs a GPU for each rank, so share_gpu=True needs backend='gloo'.")
    return Options(
        world,
        timeout=parse_seconds("timeout", given.get("timeout", DEFAULT_TIMEOUT)),
        fresh=_parse_flag("fresh", given.get("fresh", False)),
        verify=None if verify is None else _parse_flag("verify", verify),
        same_line=_parse_flag("same_line", given.get("same_line", False)),
        allow_hazards=parse_hazards(given.get("allow_hazards", ())),
        check_leaks=_parse_flag("check_leaks", given.get("check_leaks", False)),
        gpu_memory=None if kind.has_gpu_model else memory,
        faults=fault_plans.parse(given.get("faults", ()), world.size),
    )


def _parse_shapes_only(given: Mapping[str, object], kind: devices.DeviceKind) -> tuple[bool, str]:
    is_on = given.get("shapes_only") is not None and _parse_flag(
        "shapes_only", given["shapes_only"]
    )
    if (routing := given.get("routing") or ROUTINGS[0]) not in ROUTINGS:
        raise ValueError(f"routing must be 'balanced' or 'worst', not {routing!r}.")
    if is_on and not kind.has_gpu_model:
        raise ValueError(
            f"shapes_only is for simulated GPUs, and cannot apply on {kind.name}. Add "
            "device='simcuda', or run a whole command with harness-sim --shapes-only."
        )
    if routing != ROUTINGS[0] and not is_on:
        raise ValueError("routing decides only stand-ins, so it needs shapes_only=True.")
    return is_on, str(routing)


def parse_inductor(name: str, value: object) -> bool | None:
    if value is None:
        return None
    if _parse_flag(name, value) and importlib.util.find_spec("triton") is None:
        raise ValueError(
            f"{name} needs Triton, which compiles Inductor's kernels. Install it with: "
            "pip install triton"
        )
    return bool(value)


def _parse_nodes(nodes: object, size: int, kind: devices.DeviceKind) -> int:
    if isinstance(nodes, bool) or not isinstance(nodes, int):
        raise TypeError(f"nodes must be an int, not {nodes!r}.")
    if nodes < 1 or size % nodes:
        raise ValueError(
            f"nodes must be at least 1 and divide the world size, which counts the ranks of all "
            f"nodes. {size} ranks cannot be spread evenly over {nodes}."
        )
    if nodes > 1 and kind.is_hardware:
        raise ValueError(
            f"nodes simulates machines, and cannot apply on {kind.name}. Add device='simcuda' or "
            "'cpu'. For real machines, start pytest with torchrun."
        )
    return nodes


def _parse_gpu_model(value: object, kind: devices.DeviceKind) -> gpu_models.GpuModel | None:
    if value is None:
        return None
    model = gpu_models.parse("gpu_model", value)
    if not kind.has_gpu_model:
        raise ValueError(
            f"gpu_model chooses a simulated card, and cannot apply on {kind.name}. Add "
            "device='simcuda', or choose it for a whole command with harness-sim --gpu-model."
        )
    return model


def _parse_gpu_memory(value: object, kind: devices.DeviceKind) -> int | None:
    if value is None:
        return None
    nbytes = sizes.parse("gpu_memory", value)
    if not kind.is_accelerator:
        raise ValueError(
            f"gpu_memory cannot be checked on {kind.name}, where torch counts no memory. Add "
            "device='simcuda' or 'cuda'."
        )
    return nbytes


def parse_hazards(value: object) -> tuple[str, ...]:
    names = words(
        " ".join(map(str, value)) if isinstance(value, list | tuple | set) else str(value)
    )
    for name in names:
        if name.lower() not in HAZARDS:
            raise ValueError(f"unknown hazard {name!r}: choose from {', '.join(HAZARDS)}.")
    return tuple(name.lower() for name in names)


def _parse_flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {value!r}.")
    return value
