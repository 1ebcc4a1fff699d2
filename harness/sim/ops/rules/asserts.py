"""Device-side asserts: bad values that only the kernel sees, after which CUDA stays broken.

The op at fault raises at once, as under ``CUDA_LAUNCH_BLOCKING=1``, so that its line is known.
"""

import re
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from harness._util.callers import where
from harness.sim.machine import machine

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


def fail(culprit: str, words: str) -> NoReturn:
    """Raise the assert, now and from all later work."""
    text = (
        f"CUDA error: device-side assert triggered\nIt failed in {culprit}, called at {where()}: "
        f"{words}\nAs on a GPU, all later work on this process's devices fails too, even if the "
        "error is caught. Check the values before the op."
    )

    def raise_it() -> NoReturn:
        raise torch.AcceleratorError(text)

    machine.late_errors.append(raise_it)
    raise_it()


def _asserting(op: str, compute: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    try:
        return compute(*args, **kwargs)
    except (IndexError, RuntimeError) as raised:
        if not re.search(_FAULTS[op], words := str(raised).partition("\n")[0]):
            raise
    fail(op, words)


RULES = dict.fromkeys(_FAULTS, _asserting)
