"""Working with other tools: pdb, pytest-timeout, Hypothesis, expecttest and torchrun."""
