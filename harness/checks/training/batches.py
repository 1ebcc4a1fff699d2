"""Taking the user's batches, splitting one over the ranks, and giving it to a model."""

import itertools
import re
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from harness.checks import walk
from harness.errors import add_note
from harness.rank.world import World

__tracebackhide__ = True

_HAS_LABELS = (
    "The default step gives the model all that a batch holds. If some of it is for the loss, such "
    "as labels, pass step=, a function of (model, optimizer, batch) that takes the batch apart."
)


def take(
    batch: object, batches: Iterable[object] | None, steps: int | None, usual_steps: int
) -> tuple[tuple[object, ...], int]:
    """Copies on the CPU, of one batch for all steps or of one a step, and the number of steps."""
    if (batch is None) == (batches is None):
        raise TypeError(
            "pass either batch, which serves every step, or batches=, with one for each step. "
            f"You passed {'neither' if batch is None else 'both'}."
        )
    if steps is not None and (type(steps) is not int or steps < 1):
        raise ValueError(f"steps must be a count from 1 up, not {steps!r}.")
    if batches is None:
        return (moved(batch),), steps or usual_steps
    is_iterable = isinstance(batches, Iterable) or hasattr(batches, "__getitem__")
    if isinstance(batches, Tensor | Mapping | str) or not is_iterable:
        raise TypeError(
            f"batches must be a list of batches or a DataLoader, not a {type(batches).__name__}. "
            "To use one batch in every step, pass it as batch."
        )
    taken = tuple(map(moved, itertools.islice(batches, steps)))
    if not taken:
        raise ValueError("batches is empty. If it is an iterator, something has already spent it.")
    if steps is not None and len(taken) < steps:
        raise ValueError(
            f"steps={steps} needs as many batches, and batches has {len(taken)}. Leave steps out "
            "to take one step for each."
        )
    return taken, len(taken)


def even_share(batch: object, world: World) -> object:
    found = [leaf for leaf in walk.tensor_leaves(batch) if leaf.value.ndim]
    rows = {len(leaf.value) for leaf in outermost(found)}
    if len(rows) != 1 or not min(rows) or min(rows) % world.size:
        raise ValueError(
            f"split_batch=True splits dim 0 evenly over {world.size} ranks, and the batch has "
            f"{sorted(rows)} rows. Averaged gradients of uneven parts would weigh rows "
            "unequally. Use a multiple (drop_last=True in a DataLoader), False, or a function of "
            "(batch, world)."
        )
    return walk.copy_with(
        batch, lambda t: t.chunk(world.size)[world.rank] if t.ndim and len(t) in rows else t
    )


def outermost(found: list[walk.Leaf]) -> list[walk.Leaf]:
    """Leave out the tensors in objects' attributes, unless there are no others.

    Beside plain tensors, those are most often a cache or a table.
    """
    return [leaf for leaf in found if walk.Role.ATTRIBUTE not in leaf.roles] or found


def forward(model: nn.Module, batch: object) -> object:
    if not isinstance(batch, Mapping | tuple | list):
        return model(batch)
    try:
        return model(**batch) if isinstance(batch, Mapping) else model(*batch)
    except TypeError as error:
        if re.search(r"forward\(\) (takes|got an unexpected keyword)", str(error)):
            add_note(error, _HAS_LABELS)
        raise


def moved(batch: object, device: torch.device | str = "cpu") -> object:
    """Copy the batch to ``device``. It is always a copy, since a model may change its input."""
    return walk.copy_with(
        batch, lambda t: t.detach().to(device, copy=True).requires_grad_(t.requires_grad)
    )
