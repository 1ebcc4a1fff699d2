"""What autograd keeps on a tensor, and reading a tensor past its subclass and the active modes."""

import contextlib
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

_hide: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext


def hide_from(hide: Callable[[], contextlib.AbstractContextManager[None]]) -> None:
    """Make ``unobserved`` enter this context too, which hides its ops from the simulator."""
    global _hide
    _hide = hide


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Hide the block's ops from the user's modes and tensor subclasses."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction(), _hide():
        yield


def is_unobserved() -> bool:
    return bool(torch._C._is_torch_function_all_disabled())


def is_in_backward() -> bool:
    """Whether this thread is running a node of a backward pass, or one of its hooks."""
    return torch._C._current_graph_task_id() != -1


def version_of(tensor: Tensor) -> int:
    """Return the count of writes to the tensor and its views. An inference tensor has none."""
    return tensor._version


def storage_id(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def has_hooks(owner: Tensor | Optimizer) -> bool:
    if isinstance(owner, Tensor):
        return bool(owner._backward_hooks or owner._post_accumulate_grad_hooks)
    return any(table for name, table in vars(owner).items() if name.endswith("_hooks"))


def prepend_hook(tensor: Tensor, hook: Callable[[Tensor], None]) -> RemovableHandle:
    """Like ``register_hook``, but it runs before those that the tensor has."""
    handle: RemovableHandle = tensor.register_hook(hook)
    hooks = tensor._backward_hooks
    assert hooks is not None
    for key in [*hooks][:-1]:  # autograd goes by the order of insertion, and ignores move_to_end
        hooks[key] = hooks.pop(key)
    return handle
