"""The tensors in a model's output, their names, and the default loss."""

import dataclasses
import re

from torch import Tensor

from harness.checks import walk
from harness.checks.differences import is_inexact
from harness.checks.training.batches import outermost


def named_outputs(output: object) -> dict[str, Tensor]:
    """Its tensors and numbers, named as ``output['logits']``."""
    found = [
        leaf
        for leaf in walk.result_leaves(output).values()
        # An object's flags and sizes, such as a cache's, are its bookkeeping.
        if not (isinstance(leaf.value, int) and walk.Role.ATTRIBUTE in leaf.roles)
    ]
    named = {_name(output, leaf): walk.as_tensor(leaf.value) for leaf in found}
    return {name: value for name, value in named.items() if isinstance(value, Tensor)}


def main_outputs(output: object) -> frozenset[str]:
    """The names of its tensors, less what may be a rank's own, such as its heads' cached keys."""
    return frozenset(_name(output, leaf) for leaf in outermost(walk.tensor_leaves(output)))


def _name(output: object, leaf: walk.Leaf) -> str:
    if dataclasses.is_dataclass(output):  # named like a dict, as transformers' outputs are both
        return "output" + re.sub(r"^\.(\w+)", r"['\1']", leaf.path)
    return f"output{leaf.path}"


def mean_square(output: object, weighted: bool = False) -> Tensor:
    """Compute the default loss.

    ``weighted`` weighs the features unequally. Behind a LayerNorm, the plain one is constant.
    """
    terms: list[Tensor] = []
    for leaf in outermost([each for each in walk.tensor_leaves(output) if is_inexact(each.value)]):
        tensor = leaf.value
        tensor = tensor.float() if tensor.itemsize < 4 else tensor
        if weighted and tensor.ndim > 1:
            tensor = tensor + tensor[..., :1] - 0.5
        terms.append(tensor.abs().square().mean())
    if not terms:
        raise TypeError("the model's output has no float tensor for the default loss. Pass loss=.")
    return sum(terms[1:], terms[0])
