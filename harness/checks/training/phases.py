"""The phases of a training step, as reports and ``TrainingMismatch.phase`` name them."""

OUTPUT, LOSS, GRADIENT = "output", "loss", "gradient"
PARAMETER, BUFFER, STATE = "parameter", "buffer", "optimizer state"
HYPERPARAMETER = "hyperparameter"


def label(phase: str, name: str) -> str:
    """Name a tensor for a report, as in ``gradient 0.weight``.

    The names of an output and of the loss speak for themselves.
    """
    return name if phase in (OUTPUT, LOSS) or name.endswith("()") else f"{phase} {name}"
