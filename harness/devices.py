"""What a kind of device is, and which kinds there are. It imports torch only on demand."""

import contextlib
import importlib.metadata
import operator
import os
import sys
from collections.abc import Callable, Collection, Sequence
from types import FrameType, ModuleType
from typing import TYPE_CHECKING, NamedTuple

from harness import backends
from harness._util.text import words
from harness.gpu_models import GpuModel

if TYPE_CHECKING:
    import torch

    from harness.tracing.logs import Log

__all__ = ["DeviceKind", "Seat"]

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
RUN_ID = "sharding-harness"
ENTRY_POINTS = "sharding_harness.devices"
DEFAULT = "cpu"
SIMULATION = "HARNESS_SIM"  # the variable in which harness-sim describes its machine
DIVERTED = "HARNESS_DIVERTED"  # under shapes_only: the folder for what would overwrite a checkpoint
_BUILT_IN = {
    "cpu": "harness.cpu:Cpu",
    "cuda": "harness.cuda:Cuda",
    "simcuda": "harness.sim.kind:SimCuda",
}
_UNDER_HARNESS_SIM = {"cuda": "harness.sim.kind:SimulatedCuda"}

# Called with a c10d op's name, a function that runs it, the dispatch keys and its arguments.
# It may have a method ``check`` with the same arguments, which only refuses bad ones.
Launch = Callable[..., object]


class Seat(NamedTuple):
    """A rank's place in its world, and on its machine."""

    rank: int
    world_size: int
    local_rank: int
    local_size: int
    node: int = 0
    nodes: int = 1


class DeviceKind:
    """All that the harness knows of one kind of device. This interface is provisional.

    The driver and each rank make one instance each. The defaults suit an accelerator whose module
    in torch is like ``torch.cuda``. The driver must be able to import the class cheaply.
    """

    name: str
    """As ``device=`` and test ids have it."""
    device_type: str
    """What torch calls it inside a rank."""
    backend = "gloo"
    """The usual backend."""
    preload: tuple[str, ...] = ()
    """Modules to import once, before its ranks are forked."""
    needs_dynamo = True
    """Whether its ranks must find Dynamo, DTensor and FSDP imported, whatever their tests use."""
    is_accelerator = True
    """Whether it has a module in torch, with memory counters and a generator."""
    is_hardware = False
    """Whether a machine has only so many. They are then counted and leased, and since a kernel's
    error stays with its process, ranks are replaced after any test that ends early."""
    is_simulated_hardware = False
    """Whether it only poses as hardware, as ``cuda`` does under harness-sim. Reports say so."""
    has_gpu_model = False
    """Whether it is simulated, as a card that a test may choose."""
    has_torch_cuda = False
    """Whether torch's own code takes it for CUDA, so that ``torch.cuda.comm`` works."""
    can_prepare = False
    """Whether it has a ``prepare`` after which a process is still safe to fork."""
    why_absent = "Check its driver"
    """Advice for a machine that has none."""

    # In the driver

    def count(self) -> int:
        """For hardware: the most devices that one world can have on this machine."""
        return int(self.module.device_count())

    def count_without_torch(self) -> int:
        """Like ``count``, for the header of a run that may never import torch."""
        return self.count()

    def candidates(self, needed: int) -> list[str]:
        """For hardware: the devices that may be leased, by names that every process shares."""
        return [f"{self.name}-{index}" for index in range(self.count())]

    def environment(self, leased: Sequence[str] | None = None) -> dict[str, str]:
        """The variables that decide what its ranks may see, or without a lease their server."""
        # Its ranks make their own devices, so harness-sim must leave them alone.
        return {"CUDA_VISIBLE_DEVICES": ""} | ({SIMULATION: ""} if is_under_harness_sim() else {})

    def traits(self, backend: str) -> backends.Backend:
        """How the backend of that name treats this kind's tensors."""
        return backends.named(backend)

    # In a rank

    @property
    def module(self) -> ModuleType:
        """``torch.cuda`` or its like."""
        import torch

        module: ModuleType = torch.get_device_module(self.device_type)
        return module

    def prepare(self, count: int) -> None:
        """The part of ``set_up`` that all ``count`` ranks of a machine have in common.

        It may have run in a process from which the rank was forked, so it must start no thread.
        """

    def set_up(self, index: int, seat: Seat, has_group: bool) -> None:
        """Set the device up, once, before all else.

        ``has_group`` is false where the test makes the default group.
        """
        self.reset(self.device(index))

    def choose_gpus(self, model: GpuModel | None, shared: int | None) -> None:
        """With ``has_gpu_model``: take the test's card, if it names one, after ``set_up``.

        ``shared`` is the descriptor of an empty file that all ranks have, if on one machine.
        """

    def leave_out_values(self, routing: str) -> None:
        """With ``has_gpu_model``: turn ``shapes_only`` on, after ``choose_gpus``."""

    def choose_compiler(self, inductor: bool) -> None:
        """With ``has_gpu_model``: say whether ``torch.compile`` runs the real Inductor."""

    def device(self, index: int) -> "torch.device":
        """The device with that index."""
        import torch

        return torch.device(self.device_type, index)

    def group_arguments(self, backend: str, device: "torch.device") -> dict[str, object]:
        """Return the keyword arguments for ``init_process_group``."""
        return {"backend": backend}

    def collective_launcher(self) -> Launch | None:
        """A function that stands between the checks and the backend, if this kind needs one."""
        return None

    def watch_waits(self, observer: object) -> None:
        """From now on, tell a ``WaitObserver`` of its streams' and the host's waits, if it can."""

    def named_range(self, name: str) -> contextlib.AbstractContextManager[object]:
        """Name the block, which is a test's body, for profilers."""
        return contextlib.nullcontext()

    def synchronize(self, device: "torch.device") -> None:
        """Wait for the device, and raise a kernel's late error."""
        if self.is_accelerator:
            self.module.synchronize(device)

    def configure_checks(self, *, verify: bool, allow_hazards: Collection[str]) -> None:
        """Configure the kind's own checks, if it has any, before each test."""

    def conclude(self, error: BaseException | None) -> BaseException | None:
        """What a task that has ended with ``error``, or with None, should end with."""
        return error

    def reset(self, device: "torch.device") -> None:
        """Between tests: make the device on which a test starts current again."""
        if self.is_accelerator:
            self.module.set_device(device)

    def seed(self, seed: int) -> None:
        """Seed the generators of all its devices, since a test may choose any of them."""
        if self.is_accelerator:
            self.module.manual_seed_all(seed)

    def save_generators(self) -> Callable[[], None]:
        """Return a function that puts those generators back where they are now."""
        indexes = range(self.module.device_count() if self.is_accelerator else 0)
        states = [self.module.get_rng_state(self.device(index)) for index in indexes]

        def restore() -> None:
            for index, state in enumerate(states):
                self.module.set_rng_state(state, self.device(index))

        return restore

    def observing(
        self, observer: Callable[["torch.Tensor"], None]
    ) -> contextlib.AbstractContextManager[object]:
        """In the block, report each tensor that any thread makes on its devices, if it can."""
        return contextlib.nullcontext()

    def tracing(self, log: "Log") -> contextlib.AbstractContextManager[object]:
        """In the block, write what its streams and its memory do to a trace's log, if it can."""
        return contextlib.nullcontext()

    def allocated(self) -> int:
        """The bytes in use on all its devices."""
        return sum(self.memory_of(each)[0] for each in range(self.module.device_count()))

    def memory_of(self, device: "torch.device | int") -> tuple[int, int]:
        """The bytes in use on one device, and their peak."""
        return self.module.memory_allocated(device), self.module.max_memory_allocated(device)

    def explaining_peak(
        self, device: "torch.device"
    ) -> contextlib.AbstractContextManager[Callable[[], str]]:
        """Give a function that says what the block's peak so far consists of, if it can."""
        return contextlib.nullcontext(str)

    def limit_memory(self, device: "torch.device", nbytes: int | None) -> None:
        """Without ``has_gpu_model``: apply ``gpu_memory``, before a test. None lifts a limit."""
        total = self.module.get_device_properties(device).total_memory
        self.module.set_per_process_memory_fraction(min(1.0, (nbytes or total) / total), device)
        self.module.empty_cache()  # blocks that are cached would be handed out beyond the limit

    def release_workspaces(self) -> None:
        """Free what its libraries keep for themselves, before memory is counted."""

    def allocate_workspaces(self) -> None:
        """Have them take it again, so that it counts for no block that is measured."""

    def is_uninitialised(self, tensor: "torch.Tensor") -> bool:
        """Whether the values are known to come from memory that was never written."""
        return False

    def may_interrupt(self, frame: FrameType) -> bool:
        """Whether it is safe to raise KeyboardInterrupt in that frame."""
        return True


_loaded: dict[str, DeviceKind] = {}
_current = DEFAULT


def is_under_harness_sim() -> bool:
    return bool(os.environ.get(SIMULATION))


def named(name: str) -> DeviceKind:
    if name not in _loaded:
        built_in = _BUILT_IN | _UNDER_HARNESS_SIM if is_under_harness_sim() else _BUILT_IN
        target = built_in.get(name) or _from_entry_points()[name]
        try:
            # Not by pkgutil.resolve_name, whose pattern each new rank would have to compile.
            module, _, path = target.partition(":")
            kind = operator.attrgetter(path)(importlib.import_module(module))()
            if not isinstance(kind, DeviceKind) or kind.name != name:
                raise TypeError(f"it must be a subclass of DeviceKind whose name is {name!r}")
        except Exception as error:
            raise ValueError(
                f"the device {name!r} cannot be loaded from {target}: {error}"
            ) from error
        _loaded[name] = kind
    return _loaded[name]


def names() -> list[str]:
    return [*{**_BUILT_IN, **_from_entry_points()}]


def hardware() -> list[DeviceKind]:
    """The built-in kinds that a test which names none also runs on, where they are present."""
    return [kind for kind in map(named, _BUILT_IN) if kind.is_hardware and kind.name != DEFAULT]


def default_kinds(demanded: Sequence[str] = ()) -> tuple[str, ...]:
    """A job that demands its cuda tests must not lose them because its GPUs are not visible."""
    return DEFAULT, *(kind.name for kind in hardware() if kind.name in demanded or kind.count())


def current() -> DeviceKind:
    """The kind of this rank. Outside a rank it is the CPU."""
    return named(_current)


def make_current(kind: DeviceKind) -> None:
    global _current
    _current = kind.name


def kind_of(device: "torch.device") -> DeviceKind:
    """Also outside a rank, where a check may be used on real hardware."""
    if device.type != current().device_type and device.type in names():
        return named(device.type)
    return current()


def _from_entry_points() -> dict[str, str]:
    return {each.name: each.value for each in importlib.metadata.entry_points(group=ENTRY_POINTS)}


def parse_kind(value: object) -> str:
    name = str(value).strip().lower()  # str() admits torch.device("cpu")
    if name in _BUILT_IN or name in _loaded or name in names():
        return named(name).name
    hint = ""
    if name.partition(":")[0] in names():
        hint = " Leave the index out: rank r owns device r."
    elif name == "sim":
        hint = " 'sim' has been removed: write 'simcuda', the same simulator under CUDA's name."
    elif name == "gpu":
        hint = " GPUs are 'cuda'."
    raise ValueError(f"unknown device {value!r}: choose from {', '.join(names())}.{hint}")


def parse_kinds(value: object) -> tuple[str, ...]:
    """Read ``"CPU, SimCuda"``, ``"cpu simcuda"`` or ``["cpu", "simcuda"]``."""
    entries = value if isinstance(value, list | tuple) else [value]
    given = [name for entry in entries for name in words(str(entry))]
    if not given:
        raise ValueError(f"no device in {value!r}: name at least one of {', '.join(names())}.")
    return tuple(dict.fromkeys(map(parse_kind, given)))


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
