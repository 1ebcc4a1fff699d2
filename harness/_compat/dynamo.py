"""Private parts of Dynamo, the tracer behind ``torch.compile``."""

import sys
from types import CodeType

from torch._C._dynamo import eval_frame


def preload() -> None:
    """Import Dynamo, as the first optimizer would."""
    import torch._dynamo

    # init_process_group does this, and freeing the entries in a rank would copy their pages there.
    torch._dynamo.trace_rules.clear_lru_cache()


def has_compiled() -> bool:
    frames = sys.modules.get("torch._dynamo.convert_frame")
    return frames is not None and bool(frames.FRAME_COUNTER)


def never_compile(code: CodeType) -> None:
    """Keep Dynamo from compiling ``code`` and what it calls.

    Unlike ``torch.compiler.disable``, this costs a call nothing.
    """
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(code, eval_frame._FrameExecStrategy(skip, skip))
