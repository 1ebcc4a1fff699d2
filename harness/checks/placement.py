"""Is every tensor on the device that it should be on?"""

import re
from collections.abc import Iterable, Iterator

import torch
from torch.distributed.tensor import DTensor

from harness import devices
from harness._compat.sharded import ShardedTensor, local_tensor
from harness._compat.tensors import is_traceable_wrapper_subclass
from harness.checks.reachable import Found, tensors_in

Device = torch.device | str | int
Allowed = str | torch.Tensor


def assert_on_device(obj: object, device: Device, *, allow: Iterable[Allowed] | str = ()) -> None:
    """Fail unless every tensor reachable from ``obj`` is on ``device``, listing each stray.

    ``allow`` names exceptions: tensors, or paths as the report prints them. A path covers all that
    lies under it, may leave out its beginning, and may hold ``*``. A device without an index means
    the current one. An object with no tensor in it fails, since nothing would have been checked.
    """
    __tracebackhide__ = True
    expected = resolve_device(device)
    allowed = [allow] if isinstance(allow, str | torch.Tensor) else list(allow)
    found = list(tensors_in(obj))
    if not found:
        raise AssertionError(
            f"assert_on_device found no tensor in this {type(obj).__name__}, so it checked "
            "nothing. Pass a tensor, or a module, optimizer, container or object that holds some."
        )
    found = [each for each in found if not _is_allowed(each, allowed)]
    if not found:
        raise AssertionError(
            f"allow covers every tensor in this {type(obj).__name__}, so assert_on_device checked "
            "nothing. Name only the tensors that are meant to be elsewhere."
        )
    strays = [
        f"  {path or 'the tensor'}: {problem}"
        for each in found
        for path, problem in _problems(each.path, each.tensor, expected, each.host_by_design)
    ]
    if strays:
        count = "1 tensor is" if len(strays) == 1 else f"{len(strays)} tensors are"
        raise AssertionError(
            f"{count} on the wrong device:\n" + "\n".join(strays) + "\n"
            "Make it with device=, or register it as a buffer so that .to() moves it. "
            "If it is meant to be there, name its path in allow=[...]."
        )


def resolve_device(device: Device) -> torch.device:
    """The one device that a name such as ``"cuda"`` stands for just now."""
    if not isinstance(device, Device):
        raise TypeError(f"expected a device such as world.device or 'cpu', not {device!r}.")
    try:
        # By its name, since one made before the simulator took that name means a real GPU.
        resolved = torch.device(str(torch.device(device)))
    except RuntimeError:
        if (name := str(device).partition(":")[0]) not in devices.names():
            raise
        raise ValueError(
            f"{name} devices exist only inside ranks started with device={name!r}."
        ) from None
    if resolved.type in ("cpu", "meta"):
        return torch.device(resolved.type)
    module = torch.get_device_module(resolved)
    if resolved.index is None and module.is_available():
        return torch.device(resolved.type, module.current_device())
    return resolved


def _problems(
    path: str, tensor: torch.Tensor, expected: torch.device, host_by_design: bool = False
) -> Iterator[tuple[str, str]]:
    if isinstance(tensor, ShardedTensor):
        for index, shard in enumerate(tensor.local_shards()):
            label = f"{path}.local_shards()[{index}]".lstrip(".")
            placement = shard.metadata.placement
            if placement is not None and shard.tensor.device != resolve_device(placement.device()):
                yield label, f"{shard.tensor.device}, but its declared placement is {placement}"
            else:
                yield from _problems(label, shard.tensor, expected)
    elif isinstance(tensor, DTensor):
        local, kind = local_tensor(tensor), tensor.device_mesh.device_type
        # Offloading and meta initialisation leave the mesh's device on purpose.
        if local.device == expected and local.device.type not in (kind, "cpu", "meta"):
            yield path, f"{local.device}, but its mesh is on {kind}"
        else:
            yield from _problems(path, local, expected, host_by_design)
    elif tensor.device != expected:
        if not (host_by_design and tensor.device.type == "cpu"):
            yield path, f"{tensor.device}, expected {expected}"
    elif is_traceable_wrapper_subclass(tensor):
        for name in tensor.__tensor_flatten__()[0]:
            if isinstance(inner := getattr(tensor, name), torch.Tensor):
                yield from _problems(f"{path}.{name}".lstrip("."), inner, expected)


def _is_allowed(found: Found, allowed: list[Allowed]) -> bool:
    for entry in allowed:
        if isinstance(entry, torch.Tensor):
            if entry is found.tensor:
                return True
        elif not isinstance(entry, str) or not entry:
            raise TypeError(f"allow takes paths and tensors, not {entry!r}.")
        elif re.search(_path_pattern(entry), _dotted(found.path)):
            return True
    return False


def _dotted(path: str) -> str:
    """Write a path with dots: ``blocks[1].cache`` and ``['blocks.1.cache']`` read alike."""
    return ".".join(re.findall(r"""[^.\[\]'"]+""", path))


def _path_pattern(entry: str) -> str:
    body = ".*".join(map(re.escape, _dotted(entry).split("*")))
    return rf"(^|\.){body}($|\.)"
