"""Amounts of memory, as people write and read them."""

import fractions
import math
import numbers
import re

_SMALLEST = 512  # one block of CUDA's caching allocator
_UNITS = {
    **dict.fromkeys(("", "b"), 1),
    **{f"{prefix}ib": 1024**power for power, prefix in enumerate("kmgt", start=1)},
    **{f"{prefix}b": 1000**power for power, prefix in enumerate("kmgt", start=1)},
}


def parse(name: str, value: object) -> int:
    """Read ``"24GiB"``, ``"1.5 GB"`` or a number of bytes."""
    expected = f"{name} must be a size such as '24GiB', or a number of bytes, not {value!r}."
    if isinstance(value, str):
        match = re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*([a-z]*)", value.strip().lower())
        if match is None:
            raise ValueError(expected)
        number, unit = match.groups()
        if f"{unit}ib" in _UNITS:
            unit = unit.upper()
            raise ValueError(f"{expected} Write {number}{unit}iB, or {number}{unit}B for less.")
        if unit not in _UNITS:
            raise ValueError(f"{expected} The units are KiB, MiB, GiB, TiB, KB, MB, GB and TB.")
        nbytes = int(fractions.Fraction(number) * _UNITS[unit])
    elif isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(expected)
    elif not math.isfinite(value):
        raise ValueError(expected)
    else:
        nbytes, unit = int(float(value)), ""
    if not unit and _SMALLEST <= nbytes < 2**20:  # as nvidia-smi's figures are, which are in MiB
        raise ValueError(
            f"{name} must have a unit, since {value!r} is too little to be meant as bytes. "
            f"Write '{nbytes}MiB', or '{nbytes}B' if you do mean bytes."
        )
    if nbytes < _SMALLEST:
        hint = f" Did you mean '{nbytes}GiB'?" if nbytes > 0 and not unit else ""
        raise ValueError(f"{name} must be at least {_SMALLEST} bytes, not {value!r}.{hint}")
    return nbytes


def show(nbytes: int) -> str:
    """As CUDA's allocator writes it."""
    for unit, size in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if nbytes >= size:
            return f"{nbytes / size:.2f} {unit}"
    return f"{nbytes} bytes"
