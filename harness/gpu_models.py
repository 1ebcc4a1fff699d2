"""The cards that the simulator can pose as. All that differs between them is in this table."""

import re
from typing import NamedTuple

KIB, MIB, GIB = 2**10, 2**20, 2**30
_SMALLEST_CARD = 4 * GIB


class GpuModel(NamedTuple):
    """One card, as CUDA describes it."""

    name: str
    product: str
    memory: int  # in bytes: what CUDA can use, which is less than the name says
    capability: tuple[int, int]
    processors: int
    threads_per_processor: int
    shared_kib: tuple[int, int]  # the most for one block, and for one processor
    l2_mib: int
    clock_mhz: int
    memory_clock_mhz: int
    bus_bits: int

    @property
    def device_name(self) -> str:
        return f"Simulated {self.product}"

    @property
    def counts_only_tensors(self) -> bool:
        """Whether its size is the budget of a test that scales its model down, and no real card."""
        return self.memory < _SMALLEST_CARD

    @property
    def has_bfloat16(self) -> bool:
        """Older cards emulate it, and have no fused attention for it."""
        return self.capability >= (8, 0)

    @property
    def has_flash_attention(self) -> bool:
        return self.capability >= (8, 0)

    @property
    def trains_wide_flash_heads(self) -> bool:
        """Whether it has the shared memory for flash attention's backward above 192 features."""
        return self.capability not in ((8, 6), (8, 9))

    @property
    def prefers_cudnn_attention(self) -> bool:
        return self.capability >= (9, 0)

    @property
    def multiplies_float8(self) -> bool:
        return self.capability >= (8, 9)

    @property
    def reduces_float8(self) -> bool:
        return self.capability >= (9, 0)

    @property
    def cublas_workspace(self) -> int:
        return 32 * MIB if self.capability >= (9, 0) else 8 * MIB + 128 * KIB


# ruff: noqa: E501 (a row of the table is one line)
_ROWS = (
    # name, product, MiB, and then as in the class
    ("T4", "Tesla T4", 15_000, (7, 5), 40, 1024, (64, 64), 4, 1590, 5001, 256),
    ("V100", "Tesla V100-SXM2-16GB", 16_160, (7, 0), 80, 2048, (96, 96), 6, 1530, 877, 4096),
    ("A10G", "NVIDIA A10G", 22_587, (8, 6), 80, 1536, (99, 100), 6, 1710, 6251, 384),
    ("L4", "NVIDIA L4", 22_560, (8, 9), 58, 1536, (99, 100), 48, 2040, 6251, 192),
    ("L40S", "NVIDIA L40S", 45_589, (8, 9), 142, 1536, (99, 100), 96, 2520, 9001, 384),
    ("RTX-3090", "NVIDIA GeForce RTX 3090", 24_260, (8, 6), 82, 1536, (99, 100), 6, 1695, 9751, 384),
    ("RTX-4090", "NVIDIA GeForce RTX 4090", 24_563, (8, 9), 128, 1536, (99, 100), 72, 2520, 10501, 384),
    ("A100-40GB", "NVIDIA A100-SXM4-40GB", 40_536, (8, 0), 108, 2048, (163, 164), 40, 1410, 1215, 5120),
    ("A100-80GB", "NVIDIA A100-SXM4-80GB", 81_080, (8, 0), 108, 2048, (163, 164), 40, 1410, 1593, 5120),
    ("H100", "NVIDIA H100 80GB HBM3", 81_080, (9, 0), 132, 2048, (227, 228), 50, 1980, 2619, 5120),
    ("H200", "NVIDIA H200", 143_156, (9, 0), 132, 2048, (227, 228), 60, 1980, 3201, 6016),
    ("B200", "NVIDIA B200", 182_640, (10, 0), 148, 2048, (227, 228), 126, 1965, 3996, 7680),
)  # fmt: skip
MODELS = {row[0]: GpuModel(row[0], row[1], row[2] * MIB, *row[3:]) for row in _ROWS}
DEFAULT = MODELS["A100-80GB"]
_ALIASES = {
    "A100": "A100-80GB",
    "T4-16GB": "T4",
    "V100-16GB": "V100",
    "H100-80GB": "H100",
    "H200-141GB": "H200",
}


def _key(name: str) -> str:
    """Drop what people may or may not write: the maker, the socket, the unit and punctuation."""
    words = r"simulated|nvidia|geforce|tesla|rtx|sxm([2-6](?![0-9]))?|hbm\de?"
    return re.sub(rf"{words}|(?<=\d)\s*gi?b|(?<=[48]0)g\b|[\s_-]", "", name.lower())


_BY_KEY = {_key(name): MODELS[_ALIASES.get(name, name)] for name in (*MODELS, *_ALIASES)}


def parse(option: str, name: object) -> GpuModel:
    """Read a name such as ``"H100"``, ``"a100-40gb"`` or ``"RTX4090"``."""
    known = f"Choose from {', '.join(MODELS)}."
    if not isinstance(name, str):
        raise TypeError(f"{option} must be the name of a card, not {name!r}. {known}")
    if (model := _BY_KEY.get(_key(name))) is None:
        raise ValueError(
            f"{option} must be a known card, not {name!r}. {known} For another, take the closest "
            "and give its memory."
        )
    return model


def chosen(model: GpuModel | None, memory: int | None) -> GpuModel:
    """Combine the options for the card and for its size."""
    model = model or DEFAULT
    return model._replace(memory=memory or model.memory)
