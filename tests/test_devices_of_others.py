"""A third party adds a kind of device through an entry point, and touches nothing of ours."""

import pytest

from harness import devices

KINDS = """
import contextlib, os
from harness.devices import DeviceKind

class Slots(DeviceKind):
    '''Three slots that ranks lease, and that compute on the CPU.'''
    name, device_type, is_accelerator, is_hardware = "slot", "cpu", False, True
    preload = ("colorsys",)
    def count(self): return 3
    def environment(self, leased=None):
        return {**super().environment(), "VISIBLE_SLOTS": ",".join(leased or ())}
    def set_up(self, index, seat, has_group): os.environ["OWN_SLOT"] = str(index)
    def device(self, index):
        import torch
        return torch.device("cpu")
    def synchronize(self, device):
        assert not os.environ.get("LATE_ERROR"), "a late error"

class Misnamed(DeviceKind): name = "other"
"""
ENTRY_POINTS = """
[sharding_harness.devices]
slot = slots:Slots
misnamed = slots:Misnamed
absent = no_such_module:Kind
"""


@pytest.fixture(autouse=True)
def installed(pytester, monkeypatch):
    pytester.makepyfile(slots=KINDS)
    info = pytester.mkdir("slots-1.dist-info")
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: slots\nVersion: 1\n")
    (info / "entry_points.txt").write_text(ENTRY_POINTS)
    pytester.syspathinsert()
    monkeypatch.setenv("HARNESS_LEASES", str(pytester.path / "leases"))
    monkeypatch.setattr(devices, "_loaded", dict(devices._loaded))


def test_its_tests_run_on_ranks_that_it_sets_up_and_leases(suite):
    source = """
        @pytest.mark.ranks(2, 4)
        def test_sum(world):
            assert os.environ["VISIBLE_SLOTS"] == "slot-0,slot-1"
            assert os.environ["OWN_SLOT"] == str(world.rank) and "colorsys" in sys.modules
            x = torch.ones(1, device=world.device)
            dist.all_reduce(x)
            assert x == 2
        @pytest.mark.ranks(1)
        def test_late(): os.environ["LATE_ERROR"] = "1"
    """
    result = suite(source, "-v", "--harness-devices=slot")
    result.stdout.fnmatch_lines(
        [
            "harness: torch *, devices slot (gloo)*",
            "*test_sum[[]slot-ws2] PASSED*",
            "*test_sum[[]slot-ws4] SKIPPED (needs 4 GPUs, 3 present)*",
            "*test_late[[]slot-ws1] FAILED*",
            "E*a late error",
        ]
    )


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("misnamed", "cannot be loaded from slots:Misnamed.*whose name is 'misnamed'"),
        ("absent", "cannot be loaded from no_such_module:Kind: No module named"),
        ("slots", "unknown device 'slots': choose from cpu, .*, slot,"),
    ],
)
def test_a_wrong_entry_is_a_clear_error(name, message):
    with pytest.raises(ValueError, match=message):
        devices.parse_kind(name)
