"""``Engine``: how a library that owns the training step takes part in a check."""

import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from harness.checks.training.signatures import check_takes


@dataclasses.dataclass(frozen=True)
class Engine:
    """What ``parallelize`` returns when a library owns the optimizer and the step.

    The check's ``optimizer``, ``scheduler``, ``loss`` and ``step`` then describe only the one
    process. The check watches whichever torch optimizers the engine steps, and takes gradients,
    hyperparameters and optimizer state from those.
    """

    model: nn.Module
    """The model that ``parallelize`` was given, or the library's wrapper around it."""
    step: Callable[[Any], object]
    """``step(batch)`` trains on this rank's share, and returns what the check's ``step`` would."""
    full_state: Callable[[Any], Mapping[str, Tensor | None]] | None = None
    """For an optimizer that updates copies or slices of the parameters, such as master weights.
    ``full_state(model)`` gathers those, whole and by unsharded name, with None for one that it
    cannot reach. It is also called with gradients and optimizer state in their places."""
    save: Callable[[Path], object] | None = None
    """``save(path)``, for ``check_checkpoint``."""
    load: Callable[[Path], object] | None = None
    """``load(path)``, for ``check_checkpoint``."""

    def __post_init__(self) -> None:
        if not isinstance(self.model, nn.Module):
            raise TypeError(f"an Engine takes the model first, not {self.model!r}.")
        check_takes("an Engine's step", self.step, ["batch"])
        for name, parameter in {"full_state": "model", "save": "path", "load": "path"}.items():
            if (function := getattr(self, name)) is not None:
                check_takes(f"an Engine's {name}", function, [parameter])
