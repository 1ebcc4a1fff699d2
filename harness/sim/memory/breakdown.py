"""What a process's memory on a GPU consists of, for errors and reports. It uses no torch."""

import dataclasses
from collections.abc import Iterator

from harness._util import sizes

PARAMETERS, GRADIENTS, OPTIMIZER_STATE = "parameters", "gradients", "optimizer state"
ACTIVATIONS, COMMUNICATION = "activations", "communication buffers"
WORKSPACES, OTHER, FRAGMENTATION = "workspaces", "other tensors", "fragmentation"
CONTEXT, NCCL = "CUDA context", "NCCL"
ROLES = (PARAMETERS, GRADIENTS, OPTIMIZER_STATE, ACTIVATIONS, COMMUNICATION, WORKSPACES, OTHER)
ESTIMATES = (CONTEXT, NCCL)
_REMARKS = {
    **dict.fromkeys(ESTIMATES, " (estimate)"),
    WORKSPACES: " of cuBLAS and other kernels (estimate)",
    FRAGMENTATION: " and cached blocks: reserved, but not allocated",
}


@dataclasses.dataclass(frozen=True)
class LineUse:
    """The tensors that one line has made."""

    line: str
    source: str
    nbytes: int
    tensors: str


@dataclasses.dataclass(frozen=True)
class Breakdown:
    """Bytes by what they are for, and the largest lines."""

    parts: dict[str, int]
    lines: list[LineUse]
    is_upper_bound: bool = False

    def describe_parts(self) -> Iterator[str]:
        for part, nbytes in self.parts.items():
            if nbytes or part not in (*ESTIMATES, WORKSPACES, OTHER):
                yield f"{sizes.show(nbytes):>13}  {part}{_REMARKS.get(part, '')}"
        if self.is_upper_bound:
            yield (
                "This is an upper bound: torch.compile ran op by op, and Inductor would fuse ops. "
                "For its plan, install triton and add --inductor, or inductor=True."
            )

    def describe_lines(self) -> Iterator[str]:
        for each in self.lines:
            yield f"{sizes.show(each.nbytes):>13}  {each.line}: {each.tensors}"
            if each.source:
                yield f"{'':17}{each.source}"
