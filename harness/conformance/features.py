"""The columns of the table. Each changes one thing about a plain float32 sum over all ranks."""

import dataclasses
from typing import Any

import torch

from harness.conformance.apis import Api
from harness.samples.spaces import PORTABLE_DTYPES, PORTABLE_OPS, WIDE_UNSIGNED, Space

_PLAIN: dict[str, Any] = {
    "dtypes": [torch.float32],
    "ops": ["sum"],
    "dims": [1, 2, 3],
    "sides": [1, 2, 3, 5],
    "layouts": ["contiguous"],
    "subgroup": [False],
    "uneven": [False],
    "async_op": [False],
}
_VIEWS = {"dims": [2, 3], "sides": [2, 3]}
_GRADIENT = {"requires_grad": [True]}
_SPECIALS = {"nan": [True], "infinity": [False, True]}
# Dynamo compiles sizes 0 and 1 apart, by design.
_DYNAMIC = {"dims": [2], "sides": [2, 3, 4, 5, 7], "uneven": [True]}

FEATURES: dict[str, dict[str, Any]] = {
    "basic": {},
    "async": {"async_op": [True]},
    "subgroup": {"subgroup": [True]},
    "empty": {"dims": [1, 2], "sides": [0, 0, 2]},
    "0-dim": {"dims": [0]},
    "large": {"dims": [1], "sides": [4099, 16411]},
    "uneven": {"uneven": [True]},
    "offset": {"layouts": ["offset"]},
    "transposed": {"layouts": ["transposed"], **_VIEWS},
    "channels_last": {"layouts": ["channels_last"], "dims": [4], "sides": [2, 3]},
    "strided": {"layouts": ["strided"], **_VIEWS},
    "floats": {"dtypes": [torch.float64, torch.float16, torch.bfloat16]},
    "integers": {"dtypes": [torch.int64, torch.int32, torch.int8, torch.uint8]},
    "int16": {"dtypes": [torch.int16]},
    "wide unsigned": {"dtypes": WIDE_UNSIGNED},
    "float8": {"dtypes": [torch.float8_e4m3fn]},
    "bool": {"dtypes": [torch.bool], "ops": ["sum", "max", "min"], "sums_bools": True},
    "complex": {"dtypes": [torch.complex64, torch.complex128]},
    "rounding": {"dtypes": [torch.float32, torch.bfloat16], "exact": [False]},
    "nan and inf": _SPECIALS,
    "avg": {"ops": ["avg"]},
    "product": {"ops": ["product"]},
    "min and max": {"ops": ["min", "max"]},
    "min and max of nan": {"ops": ["min", "max"], **_SPECIALS},
    "bitwise": {"ops": ["band", "bor", "bxor"], "dtypes": [torch.int32, torch.uint8]},
    "premul_sum": {"ops": ["premul_sum"]},
    "mixed": {
        "dtypes": [dtype for dtype in PORTABLE_DTYPES if not dtype.is_complex],
        "ops": PORTABLE_OPS,
        "layouts": ["contiguous", "offset"],
        "async_op": [False, True],
    },
    "gradient": _GRADIENT,
    "gradient, subgroup": {**_GRADIENT, "subgroup": [True]},
    "gradient, uneven": {**_GRADIENT, "uneven": [True]},
    "gradient, transposed": {**_GRADIENT, "layouts": ["transposed"], **_VIEWS},
    "gradient, strided": {**_GRADIENT, "layouts": ["strided"], **_VIEWS},
    "gradient, avg": {**_GRADIENT, "ops": ["avg"]},
    "gradient, other ops": {**_GRADIENT, "ops": ["max", "min", "product"]},
    "compiled": _DYNAMIC,
    "compiled gradient": {**_DYNAMIC, **_GRADIENT},
}
_WITHOUT_TENSORS = ("basic", "async", "subgroup")


def space_of(api: Api, feature: str, world_size: int) -> Space | None:
    """The calls of one cell, or None where the feature means nothing for that function."""
    changes = FEATURES[feature]
    space = Space(api.form_name, world_size, **{**_PLAIN, **changes})
    form = space.form
    is_compiled = feature.startswith("compiled")
    rules = (
        feature in api.features if api.features is not None else not is_compiled,
        feature in _WITHOUT_TENSORS or not (form.objects or form.takes == "nothing"),
        feature != "async" or api.has_async,
        "requires_grad" not in changes or api.has_gradient,
        "ops" not in changes or "dtypes" in changes or form.reduces,
        feature != "bitwise" or form.reduces,
        "uneven" not in feature or (form.uneven and api.has_uneven),
        world_size >= space.smallest_group + ("subgroup" in feature),
        space.kinds,
    )
    if not all(rules):
        return None
    return space if api.has_async else dataclasses.replace(space, async_op=[False])
