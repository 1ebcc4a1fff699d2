"""One tensor's values, placed in memory in the ways that trip up a collective."""

import torch
from torch import Tensor

LAYOUTS = ("contiguous", "offset", "transposed", "strided", "channels_last")
_FILLER = 7


def laid_out(tensor: Tensor, layout: str, device: torch.device | str | None = None) -> Tensor:
    """A copy of ``tensor`` in that memory layout. Unlike ``.to(device)``, this keeps the gaps.

    ``offset`` is contiguous in the middle of its storage, ``transposed`` has its dimensions in
    reverse order, ``strided`` is every other element, and ``channels_last`` has dim 1 innermost.
    """
    check_layout(layout)
    shape, device = tensor.shape, tensor.device if device is None else device

    def filled(*size: int) -> Tensor:
        return torch.full(size, _FILLER, dtype=tensor.dtype, device=device)

    if layout == "offset":
        view = filled(tensor.numel() + 2)[1:-1].view(shape)
    elif layout == "strided":
        view = filled(*shape, 2)[..., 0]
    elif layout == "transposed":
        view = filled(*shape[::-1]).permute(list(reversed(range(tensor.ndim))))
    elif layout == "channels_last" and tensor.ndim > 2:
        view = filled(shape[0], *shape[2:], shape[1]).movedim(-1, 1)
    else:
        return tensor.to(device, copy=True, memory_format=torch.contiguous_format)
    return view.copy_(tensor)


def written_outside(view: Tensor) -> bool:
    """Whether memory around or between the elements of a ``laid_out`` tensor has changed."""
    count = view.untyped_storage().nbytes() // view.element_size()
    if count <= view.numel():
        return False
    memory = view.detach().as_strided((count,), (1,), 0).to("cpu", copy=True)
    untouched = torch.full_like(memory, _FILLER)
    memory.as_strided(view.shape, view.stride(), view.storage_offset()).fill_(_FILLER)
    return not torch.equal(memory.view(torch.uint8), untouched.view(torch.uint8))


def check_layout(layout: object) -> None:
    if layout not in LAYOUTS:
        raise ValueError(f"unknown layout {layout!r}: choose from {', '.join(LAYOUTS)}.")
