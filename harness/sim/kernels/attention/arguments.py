"""The arguments of an attention op by name, so that one function serves all of its forms."""

import functools
from typing import Any

from torch import Tensor

from harness._compat.dispatcher import op_named
from harness.sim.kernels.attention import compute

# The backends' own names for what they have in common.
_SYNONYMS = {
    "grad_out_": "grad_out",
    "attn_bias": "bias",
    "rng_state": "philox_seed",
    **{f"cu_seqlens_{side}": f"cum_seq_{side}" for side in "qk"},
    **{f"max_seqlen_{side}": f"max_{side}" for side in "qk"},
}


@functools.cache
def _defaults(name: str) -> dict[str, Any]:
    arguments = op_named(name if "::" in name else f"aten::{name}")._schema.arguments
    return {_SYNONYMS.get(each.name, each.name): each.default_value for each in arguments}


class Arguments:
    """One that the op lacks, in this form or in this version of torch, is None."""

    def __init__(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        defaults = _defaults(name)
        vars(self).update(defaults, **kwargs)
        vars(self).update(zip(defaults, args, strict=False))
        self.is_sdpa = name.startswith("_scaled_dot_product")
        self._has_heads_first = self.is_sdpa or "cudnn" in name
        self.inputs: tuple[Tensor, Tensor, Tensor] = self.query, self.key, self.value

    def __getattr__(self, name: str) -> Any:
        return None

    def turn(self, tensor: Tensor) -> Tensor:
        """Convert between the op's order of dimensions and heads before length."""
        return tensor if self._has_heads_first else tensor.transpose(1, 2)

    def seed(self) -> int:
        """Draw dropout's seed, or in backward take the one that forward drew."""
        if self.grad_out is None:
            return compute.draw_seed(self.dropout_p)
        return int(self.philox_seed.flatten().tolist()[0]) if self.dropout_p else 0

    def forward(self, options: compute.Options) -> tuple[Tensor, Tensor]:
        """Compute dense attention. The output has heads before length."""
        query, key, value = map(self.turn, self.inputs)
        return compute.forward(query, key, value, self.bias, options)

    def backward(self, lse: Tensor, options: compute.Options, for_bias: bool = False) -> Any:
        """Compute dense attention's gradients, with heads before length."""
        grad, out, query, key, value = map(self.turn, (self.grad_out, self.out, *self.inputs))
        return compute.backward(grad, query, key, value, self.bias, out, lse, options, for_bias)

    def like_inputs(self, tensors: Any) -> tuple[Tensor, ...]:
        """Lay results out as the query, and then the key and the value, are."""
        return tuple(map(compute.laid_out_like, self.inputs, map(self.turn, tensors[:3])))
