"""The class that torch finds under the name ``ProcessGroupNCCL`` in a simcuda rank."""

import contextlib
import copy
import dataclasses
import datetime
import itertools
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Backend, ErrorType, ProcessGroupGloo

from harness import backends
from harness._util.callers import where
from harness.sim.machine import limits, machine
from harness.sim.nccl.communicators import Communicator
from harness.sim.nccl.watchdog import Handling

VERSION = (2, 27, 5)
DEFAULT_TIMEOUT = datetime.timedelta(minutes=10)
_FOR_GLOO = datetime.timedelta(days=20)
_UNSET = -(2**31)  # NCCL_CONFIG_UNDEF_INT
_uids = itertools.count()
_COLLECTIVES = (
    *("broadcast", "allreduce", "allreduce_coalesced", "reduce", "gather", "scatter", "barrier"),
    *("allgather", "_allgather_base", "allgather_coalesced", "all_gather_single"),
    *("reduce_scatter", "_reduce_scatter_base", "reduce_scatter_single"),
    *("alltoall", "alltoall_base", "all_to_all_single", "send", "recv", "recv_anysource"),
)


@dataclasses.dataclass(slots=True)
class NCCLConfig:
    """NCCL's tuning. It changes no result, so it is only kept."""

    blocking: int = _UNSET
    cga_cluster_size: int = _UNSET
    min_ctas: int = _UNSET
    max_ctas: int = _UNSET
    split_share: int = _UNSET
    traffic_class: int = _UNSET
    collnet_enable: int = _UNSET
    cta_policy: int = _UNSET
    nvls_ctas: int = _UNSET
    nvls_host_mode: int = _UNSET
    max_p2p_peers: int = _UNSET
    host_cft_mode: int = _UNSET
    net_name: str | None = None
    comm_name: str | None = None


class Options(Backend.Options):
    """``ProcessGroupNCCL.Options``. Only its timeout has an effect."""

    def __init__(self, is_high_priority_stream: bool = False) -> None:
        super().__init__("nccl", DEFAULT_TIMEOUT)
        self.is_high_priority_stream = is_high_priority_stream
        self.config = NCCLConfig()
        self.split_from: ProcessGroupNCCL | None = None
        self.split_color = -2
        self.use_pg_for_symm_mem_rendezvous = False

    def __copy__(self) -> "Options":
        twin = Options()
        vars(twin).update(vars(self), config=copy.copy(self.config))
        twin._timeout, twin.group_name = self._timeout, self.group_name
        twin.global_ranks_in_group = self.global_ranks_in_group
        return twin

    def __deepcopy__(self, memo: dict[int, object]) -> "Options":
        return copy.copy(self)


class ProcessGroupNCCL(ProcessGroupGloo):
    """One rank's backend of an NCCL group. To C++ it is gloo, which moves the bytes."""

    Options, NCCLConfig = Options, NCCLConfig  # type: ignore[assignment]
    NCCL_CTA_POLICY_DEFAULT, NCCL_CTA_POLICY_EFFICIENCY, NCCL_CTA_POLICY_ZERO = range(3)
    supports_splitting = supports_coalescing = True
    uses_fresh_keys = True  # so its name may come up again in one store

    def __init__(self, store: dist.Store, rank: int, size: int, options: Any = None) -> None:
        if not isinstance(options, Options):  # torch's class also takes a timeout in their place
            timeout, options = options, Options()
            options._timeout = timeout or DEFAULT_TIMEOUT
        if not machine.driver.start():
            raise ValueError(
                "ProcessGroupNCCL is only supported with GPUs, no GPUs found! Check "
                f"CUDA_VISIBLE_DEVICES, or use gloo. Made at {where()}."
            )
        self.blocks_in_wait = backends.nccl_flag("BLOCKING_WAIT")
        self.store = unused_part(store, rank, size)
        # NCCL does not meet its peers here, so a short timeout must not end the wait for them.
        super().__init__(self.store, rank, size, timeout=max(options._timeout, DEFAULT_TIMEOUT))
        # NCCL lets a rank leave a group that it never used. gloo would fail a peer that is still
        # connecting, so none goes on before all are connected. One that then leaves is no fault.
        with contextlib.suppress(RuntimeError):
            ProcessGroupGloo.barrier(self).wait()  # type: ignore[attr-defined]
        self.communicator = Communicator(
            self.store, rank, size, Handling.chosen(self.blocks_in_wait)
        )
        self.uid = next(_uids)
        self.splits = 0  # how often torch has asked for a group to be split off it
        self._options = copy.copy(options)
        self._set_default_timeout(_FOR_GLOO)
        if (parent := options.split_from) is not None:
            parent.splits += 1
            self._options.split_from = None  # so that the parent can go first

    def name(self) -> str:
        return "nccl"

    _get_backend_name = name

    @property
    def options(self) -> Any:
        self._take_timeout_from_gloo()
        return self._options

    def _take_timeout_from_gloo(self) -> None:
        """Keep a timeout that the group has set for the watchdog. gloo's would count kernels."""
        if (timeout := super().options._timeout) != _FOR_GLOO:
            self._options._timeout = timeout
            self._set_default_timeout(_FOR_GLOO)

    @property
    def bound_device_id(self) -> torch.device | None:
        membership = self.communicator.membership
        return membership.device if membership.is_bound else None

    def eager_connect_single_device(self, device: torch.device | None) -> None:
        if device is not None:
            # As in torch's C++, torch.cuda stays uninitialised, or a mesh would set no device.
            index = machine.current_index() if device.index is None else device.index
            self.communicator.membership.connect(self, torch.device("cuda", index))
            self.communicator.membership.is_bound = True

    def perform_nocolor_split(self, device: torch.device) -> None:
        self.splits += 1

    def comm_split_count(self) -> int:
        return self.splits

    def abort(self) -> None:
        self.communicator.abort(self)

    def shutdown(self) -> None:
        self.communicator.close()

    def get_error(self) -> ErrorType:
        return ErrorType.SUCCESS

    def _is_initialized(self) -> bool:
        return self.communicator.membership.device is not None and not self.communicator.is_closed

    def _start_coalescing(self) -> None:
        self.as_group()._start_coalescing(torch.device("cuda"))

    def _end_coalescing(self) -> dist.Work | None:
        return self.as_group()._end_coalescing(torch.device("cuda"))

    def as_group(self) -> dist.ProcessGroup:
        """Make a group for calls on the backend, since only a group's reach the communicator."""
        membership = self.communicator.membership
        group = dist.ProcessGroup(self.store, membership.rank, membership.size)
        group._set_default_backend(group.BackendType.NCCL)
        group._register_backend(torch.device("cuda"), group.BackendType.NCCL, self)
        return group

    def _change_nothing(self, *args: object, **kwargs: object) -> None:
        """Ignore a setting that makes NCCL faster or more patient, and changes no result."""

    _group_start = _group_end = _add_ephemeral_timeout = _change_nothing
    register_mem_pool = deregister_mem_pool = _change_nothing

    def _comm_ptr(self) -> NoReturn:
        raise NotImplementedError(
            "simcuda has no real NCCL communicator to point to. Use the functions of "
            f"torch.distributed, or {limits.elsewhere()}. Called at {where()}."
        )

    @staticmethod
    def get_runtime_nccl_version() -> tuple[int, int, int]:
        return VERSION

    get_build_nccl_version = get_runtime_nccl_version


def unused_part(store: dist.Store, rank: int, size: int) -> dist.Store:
    """A part of the store that no earlier group of the same name has left its addresses in."""
    generation = store.add(f"groups of {size} with rank {rank}", 1)
    return dist.PrefixStore(f"{size} ranks, generation {generation}", store)


def _through_a_group(name: str) -> Any:
    def method(backend: ProcessGroupNCCL, /, *args: Any, **kwargs: Any) -> Any:
        if name == "recv" and args and args[0][0].is_cpu:  # how the harness hangs up on its peers
            return getattr(ProcessGroupGloo, name)(backend, *args, **kwargs)
        return getattr(backend.as_group(), name)(*args, **kwargs)

    return method


for _name in _COLLECTIVES:
    if hasattr(Backend, _name):  # it depends on the version of torch
        setattr(ProcessGroupNCCL, _name, _through_a_group(_name))
