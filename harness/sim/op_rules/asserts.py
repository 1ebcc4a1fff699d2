"""Device-side asserts: bad values that only the kernel sees, after which CUDA stays broken.

The op at fault raises at once, as under ``CUDA_LAUNCH_BLOCKING=1``, so that its line is known.
"""

import re
from collections.abc import Callable
from typing import Any

import torch

from harness.sim import machine

_INDEXING = """
    index _unsafe_index index_put _index_put_impl _unsafe_index_put index_select index_add
    index_copy index_fill index_reduce embedding gather scatter scatter_add scatter_reduce take put
    nll_loss_forward nll_loss2d_forward multi_margin_loss
"""
# The CPU's words for what CUDA checks in the kernel. Its other errors are the host's on both.
_FAULTS = {
    **dict.fromkeys(
        _INDEXING.split(),
        r"\d is out of bounds|index out of range|target out of range|out of DATA bounds"
        r"|tried to access index",
    ),
    **dict.fromkeys(
        ("_embedding_bag", "_embedding_bag_forward_only"), "valid range|Expected idx >= 0"
    ),
    **dict.fromkeys(("max_unpool2d", "max_unpool3d"), "invalid max index"),
    "_assert_async": "^(?!Boolean value of Tensor)",
    "bernoulli": "Expected p_in >= 0",
    "binary_cross_entropy": "should be between 0 and 1",
    "masked_scatter": "Number of elements of source",
    "multinomial": "probability tensor contains|invalid multinomial distribution",
    "repeat_interleave": "allocated size does not match",
}

first: str | None = None  # what failed and where, once something has


def error() -> RuntimeError:
    return torch.AcceleratorError(
        f"CUDA error: device-side assert triggered\n{first}\nAs on a GPU, all later work on this "
        "process's devices fails too, even if the error is caught. Check the values before the op."
    )


def check() -> None:
    __tracebackhide__ = True
    if first is not None:
        raise error()


def clear() -> None:
    global first
    first = None


def around(op: str, compute: Callable[..., Any]) -> Callable[..., Any]:
    if op not in _FAULTS:
        return compute

    def asserting(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        global first
        try:
            return compute(*args, **kwargs)
        except (IndexError, RuntimeError) as raised:
            if not re.search(_FAULTS[op], words := str(raised).partition("\n")[0]):
                raise
        first = f"It failed in {op}, called at {machine.where()}: {words}"
        raise error()

    return asserting
