"""The compiled parts of CUDA-only packages, as equivalents on the simulator.

An installed package keeps its own Python code, and only its extension is replaced. ``offered/``
has Python code for packages that are not installed, which ``--packages`` puts on the path.
"""

from harness._util import imports
from harness.sim.kernels.packages import apex_norms, deepspeed, flash_attn, hub, multi_tensor
from harness.sim.kernels.packages.extensions import extension

_OFFER = "For an equivalent, give harness-sim --packages {0}, or pytest --harness-packages {0}."
_USE_FLASH_2 = "simcuda cannot run FlashAttention 3. Choose version 2, or torch's own attention."
_NO_FUSION = "simcuda cannot run this extension. Set Megatron's {}=False."
_HINTS = {
    "flash_attn": _OFFER.format("flash_attn"),
    "apex": _OFFER.format("apex"),
    "amp_C": _OFFER.format("apex"),
    "flash_attn_3": _USE_FLASH_2,
    "flash_attn_interface": _USE_FLASH_2,
    "transformer_engine": "simcuda cannot run Transformer Engine. Choose layers in plain torch, "
    "as with Megatron's --transformer-impl local.",
    "fused_weight_gradient_mlp_cuda": _NO_FUSION.format("gradient_accumulation_fusion"),
    **{
        f"scaled_{kind}softmax_cuda": _NO_FUSION.format("masked_softmax_fusion")
        for kind in ("", "masked_", "upper_triang_masked_")
    },
}


def install() -> None:
    for part in (multi_tensor, flash_attn, deepspeed, hub):
        part.install()
    imports.replace_extensions(
        {
            "flash_attn_2_cuda": ("flash_attn", extension("flash_attn_2_cuda", flash_attn)),
            "amp_C": ("apex", extension("amp_C", multi_tensor)),
            "fused_layer_norm_cuda": ("apex", extension("fused_layer_norm_cuda", apex_norms)),
        },
        _HINTS,
    )
