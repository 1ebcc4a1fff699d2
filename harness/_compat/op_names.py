"""The objects under ``torch.ops``, which cannot be pickled but can be found again by name."""

import torch


def dotted_name(value: object) -> str | None:
    """Such as ``aten.add.Tensor``, ``aten.add`` or ``aten``. None for any other value."""
    if isinstance(value, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return str(value)
    if isinstance(value, torch._ops._OpNamespace):
        return value.name
    return None
