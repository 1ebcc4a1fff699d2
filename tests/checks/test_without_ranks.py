"""Parts of the checks and strategies that need no ranks."""

import math

import pytest
import torch
from hypothesis import find

from harness import devices
from harness import strategies as hs
from harness.checks import vacuous


class Gaudi(devices.DeviceKind):
    name, device_type = "gaudi", "hpu"


class Slot(devices.DeviceKind):
    name, device_type = "slot", "cpu"


@pytest.fixture
def third_party_kinds(monkeypatch):
    monkeypatch.setattr(devices, "_loaded", {"gaudi": Gaudi(), "slot": Slot()})


@pytest.mark.parametrize(
    ("device", "expected"),
    [
        *((name, "cpu") for name in ("cpu", "slot")),
        *((name, "cuda:1") for name in ("cuda", "cuda:0", "simcuda")),
        ("gaudi", "hpu:1"),
        (torch.device("xpu", 0), "xpu:1"),
    ],
)
def test_sharding_specs_place_shards_on_the_kind_of_device(third_party_kinds, device, expected):
    spec = find(hs.sharding_specs([4], 2, device=device), lambda spec: True)
    assert f"rank:1/{expected}" in map(str, spec.placements)


@pytest.mark.parametrize(
    ("value", "size"),
    [
        (torch.tensor([-3.0, 2.0], dtype=torch.bfloat16), 3),
        (torch.tensor([-3.0, 2.0]).to(torch.float8_e4m3fn), 3),
        (torch.tensor([math.nan, 2.0]), 2),
        (torch.tensor([-math.inf, 2.0]), 2),
        (torch.tensor([-128], dtype=torch.int8), 128),
        (torch.ones(0), 0),
        (3 - 4j, 5),
        (-2, 2),
        (math.inf, 0),
    ],
)
def test_the_size_of_a_value_is_its_largest_finite_magnitude(value, size):
    assert vacuous.largest(value) == size
