"""The phases of a training step, as reports and ``TrainingMismatch.phase`` name them."""

OUTPUT, LOSS, GRADIENT = "output", "loss", "gradient"
PARAMETER, BUFFER, STATE = "parameter", "buffer", "optimizer state"
