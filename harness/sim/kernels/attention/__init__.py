"""CUDA's attention on the simulator.

``choice`` picks a backend as CUDA does. ``flash``, ``efficient`` and ``cudnn`` give each backend's
ops their layouts and rules, and leave the arithmetic to ``compute``.
"""

from harness.sim.kernels.attention import choice, cudnn, efficient, flash, flex
from harness.sim.ops import registration


def install() -> None:
    registration.supply(flash.OPS | efficient.OPS | cudnn.OPS)
    choice.install()
    flex.install()
