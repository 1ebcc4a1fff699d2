"""Which arguments of an op CUDA takes from the CPU. Any other must be on the op's device.

A 0-dim CPU tensor gets past three gates or is refused. The generated wrapper compares all devices,
unless native_functions.yaml says ``device_check: NoCheck``. The op's TensorIterator must be built
with ``allow_cpu_scalars``. And the kernel must lift the value out, as ``gpu_kernel_with_scalars``
does. A few other ops read such a tensor with ``item()``, or copy it over themselves.

Ops are named without overload or trailing underscore. One that torch decomposes before it reaches
a device needs no entry, since its parts decide.
"""

_EITHER_OPERAND = """
    add sub rsub mul div floor_divide remainder fmod pow ldexp atan2 copysign hypot xlogy
    maximum minimum fmax fmin eq ne lt le gt ge logical_and logical_or logical_xor
    bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift
    __lshift__ __rshift__ __ilshift__ __irshift__ allclose dist
"""
_POLYNOMIALS = [
    *(f"{shift}chebyshev_polynomial_{kind}" for shift in ("", "shifted_") for kind in "tuvw"),
    *("hermite_polynomial_h", "hermite_polynomial_he"),
    *("laguerre_polynomial_l", "legendre_polynomial_p"),
]
_PUTS = ("index_put", "_index_put_impl", "_unsafe_index_put")

SCALARS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(
        [*_EITHER_OPERAND.split(), "special_xlog1py", "special_zeta"], ("self", "other")
    ),
    **{f"special_{name}": ("x", "n") for name in _POLYNOMIALS},
    **dict.fromkeys(("masked_fill", "index_fill", "fill"), ("value",)),
    **dict.fromkeys(_PUTS, ("values",)),
    **dict.fromkeys(("linspace", "logspace"), ("start", "end")),
    **dict.fromkeys(("_fused_adam", "_fused_adamw", "_fused_sgd", "_fused_adagrad"), ("lr",)),
    **dict.fromkeys(("_foreach_add", "_foreach_mul", "_foreach_div"), ("other",)),
    **dict.fromkeys(("soft_margin_loss", "soft_margin_loss_backward"), ("target",)),
    "pow": ("self", "exponent"),
    "heaviside": ("self", "values"),
    "where": ("condition", "self", "other"),
    "lerp": ("weight",),
    "addcmul": ("tensor2",),
    "bernoulli": ("p",),
    "randint_like": ("high",),
    "binary_cross_entropy_with_logits": ("weight", "pos_weight"),
}
# These may have any shape.
TENSORS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("index", "_unsafe_index", *_PUTS), ("indices",)),
    **dict.fromkeys(("_ctc_loss", "_ctc_loss_backward"), ("input_lengths", "target_lengths")),
    **dict.fromkeys(
        ("_efficient_attention_backward", "_scaled_dot_product_efficient_attention_backward"),
        ("philox_seed", "philox_offset"),
    ),
    **dict.fromkeys(
        ("copy", "slice_scatter", "select_scatter", "diagonal_scatter", "as_strided_scatter"),
        ("src",),
    ),
}


def takes_scalar(op: str, argument: str) -> bool:
    """Tell whether that argument may be a CPU scalar. ``op`` is a full name."""
    if not op.startswith("aten::"):  # a library's own kernel decides, and it cannot be asked
        return True
    return argument in SCALARS.get(family(op), ())


def takes_tensor(op: str, argument: str) -> bool:
    return op.startswith("aten::") and argument in TENSORS.get(family(op), ())


def family(op: str) -> str:
    name = op.rpartition("::")[2].partition(".")[0]
    return name if name.endswith("__") else name.removesuffix("_")
