"""CUDA's attention on the simulator.

``choice`` picks a backend as CUDA does. ``flash``, ``efficient`` and ``cudnn`` give each backend's
ops their layouts and rules, and leave the arithmetic to ``compute``.
"""

from harness.sim import kernels
from harness.sim.attention import choice, cudnn, efficient, flash, flex


def install() -> None:
    kernels.supply(flash.OPS | efficient.OPS | cudnn.OPS)
    choice.install()
    flex.install()
