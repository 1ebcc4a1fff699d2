"""simcuda: simulated GPUs whose values the CPU computes. docs/architecture.md walks through it.

Installing it makes it the process's accelerator for good, so only its ranks do. It leans on torch's
private APIs throughout, and tests/sim fails plainly when one moves.
"""
