"""How the communication backends differ, as data. NCCL's entry follows torch's source."""

import dataclasses
import functools
import os


@dataclasses.dataclass(frozen=True)
class Backend:
    """What the checks need to know of a backend. The defaults suit one that is unknown."""

    name: str
    is_stream_ordered: bool = False
    """To the host its works end at launch, and a wait only orders the caller's stream."""
    can_hang_up: bool = False
    """A rank that has left can abort the calls of the peers that wait for it."""
    needs_own_device: bool = False
    """No two ranks of a group may share a device."""
    keeps_order: bool = False
    """A communicator runs one call at a time, in the order of issue, even a send or a recv."""
    has_tags: bool = True
    receives_from_any: bool = True
    counts_bools: bool = True
    """A sum of bools stores the count in the bool's byte, where others store 1."""
    stages_even_lists: bool = False
    """It copies an even list of tensors through one buffer, and takes other memory as it lies."""
    missing_ops: tuple[str, ...] = ()
    dtypes: tuple[str, ...] | None = None
    """Those that it can send, or None for all."""
    reducible_dtypes: tuple[str, ...] | None = None
    is_simulated: bool = False
    """gloo moves its bytes and would take more than it does, so the checks must refuse that."""


# From ncclDataType in NCCLUtils.hpp. Most calls send complex tensors as pairs of reals.
_NCCL_REDUCES = (
    *("float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"),
    *("int64", "int32", "int8", "uint8", "bool", "complex128", "complex64", "complex32"),
)

_OLDER_NAMES = {"BLOCKING_WAIT": ("NCCL_BLOCKING_WAIT",)}
_TRUE, _FALSE = ("y", "yes", "1", "t", "true"), ("n", "no", "0", "f", "false")

GLOO = Backend("gloo", can_hang_up=True)
NCCL = Backend(
    "nccl",
    is_stream_ordered=True,
    needs_own_device=True,
    keeps_order=True,
    has_tags=False,
    receives_from_any=False,
    counts_bools=False,
    stages_even_lists=True,
    missing_ops=("band", "bor", "bxor"),
    dtypes=(*_NCCL_REDUCES, "float8_e4m3fnuz", "float8_e5m2fnuz"),
    reducible_dtypes=_NCCL_REDUCES,
)
SIMULATED_NCCL = dataclasses.replace(
    NCCL, can_hang_up=True, needs_own_device=False, is_simulated=True
)


@functools.cache
def named(name: str) -> Backend:
    """Look a backend up by its name's prefix, since from torch 2.15 NCCL's is ``nccl2``."""
    return next((each for each in (GLOO, NCCL) if name.startswith(each.name)), Backend(name))


def nccl_communicators(name: str, is_bound: bool, torch_version: str) -> tuple[bool, bool]:
    """How an NCCL group of that backend name gets its communicators.

    Returns whether its own is made only by its first collective or batch, and whether each pair of
    ranks has another one for the messages outside a batch. ``is_bound`` means with a ``device_id``.
    """
    if name == "nccl":
        release = tuple(map(int, torch_version.split(".")[:2]))
        name = "nccl2" if release >= (2, 15) else "nccl-legacy"
    if name == "nccl-legacy":
        return not is_bound, not is_bound
    return False, name == "nccl-lazy"


def nccl_flag(name: str) -> bool:
    """Read ``TORCH_NCCL_<name>`` as torch does when it makes an NCCL group."""
    for variable in (f"TORCH_NCCL_{name}", *_OLDER_NAMES.get(name, ())):
        if (value := os.environ.get(variable)) is not None:
            if value.lower() not in (*_TRUE, *_FALSE):
                raise RuntimeError(
                    f"Invalid value for environment variable: {variable}. It is {value!r}. "
                    "Set it to 1 or 0."
                )
            return value.lower() in _TRUE
    return False


def names_in(spec: str) -> dict[str, str]:
    """``"cpu:gloo,cuda:nccl"`` by device type. A plain ``"gloo"`` is under the empty name."""
    return {part.rpartition(":")[0]: part.rpartition(":")[2] for part in spec.split(",")}
