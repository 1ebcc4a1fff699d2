"""Which GPUs the driver finds, and which ranks may see them."""

import os
import shutil
import subprocess
import uuid
from pathlib import Path

import pytest
import torch

import harness
from harness.cuda import gpus
from harness.driver import fleet, sharing
from harness.driver.hosts import Machines
from harness.options import parse_options


def name(letter):
    return f"{'MIG' if letter.isupper() else 'GPU'}-{uuid.UUID(bytes=letter.encode() * 16)}"


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Sets the GPUs that a stand-in for CUDA's library shows. torch always counts two."""
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    source, library = Path(__file__).with_name("libcuda.c"), tmp_path / "libcuda.so.1"
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", library], check=True)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setattr(gpus, "_counted_by_torch", lambda: 2)
    for variable in ("HARNESS_GPUS", "CUDA_DEVICE_ORDER"):
        monkeypatch.delenv(variable, raising=False)

    def install(letters):
        monkeypatch.setenv("FAKE_GPUS", letters)
        monkeypatch.setenv("FAKE_GPUS_BY_BUS", "".join(sorted(letters)))
        gpus._probe.cache_clear()

    yield install
    gpus._probe.cache_clear()


def test_gpus_come_in_cudas_order(machine, monkeypatch):
    machine("ba")
    assert gpus.visible() == [name("b"), name("a")]
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    assert gpus.visible() == [name("a"), name("b")]
    machine("")
    assert (gpus.visible(), gpus.count()) == ([], 0)


def test_a_mig_slice_serves_only_a_world_that_needs_one_gpu(machine):
    machine("AB")
    assert gpus.candidates(1) == [name("A"), name("B")]
    sharing.require_gpus(parse_options(1, {"device": "cuda"}).world, Machines())
    with pytest.raises(harness.DeviceUnavailable, match="needs 2 GPUs, 1 present"):
        sharing.require_gpus(parse_options(2, {"device": "cuda"}).world, Machines())
    machine("Abc")
    assert (gpus.candidates(2), gpus.count()) == ([name("b"), name("c")], 2)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="it compares with the real CUDA")
def test_the_real_cuda_agrees_with_torch():
    def own_uuid(world):
        found = torch.cuda.get_device_properties(world.device).uuid
        return os.environ["CUDA_VISIBLE_DEVICES"], str(found)

    ((leased, found),) = harness.run(own_uuid, world_size=1, device="cuda")
    assert leased in gpus.visible()
    assert leased.startswith("MIG-") or leased == f"GPU-{found}"


def look(world):
    """What the rank sees now, and what its interpreter saw at its start, as its imports did."""
    at_start = Path("/proc/self/environ").read_bytes().split(b"\0")
    return (
        os.environ["CUDA_VISIBLE_DEVICES"],
        b"CUDA_VISIBLE_DEVICES=" in at_start,
        torch.cuda._device_count_nvml(),
    )


@pytest.mark.skipif(not os.path.exists("/proc/self/environ"), reason="it reads /proc")
@pytest.mark.parametrize("device", ["cpu", "simcuda"])
def test_cpu_and_simcuda_ranks_see_no_gpu_whatever_the_driver_sets(monkeypatch, device):
    for chosen in ("0,1", "1", None):
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        if chosen:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", chosen)
        assert harness.run(look, device=device) == [("", True, 0)] * 2


@pytest.mark.skipif(not os.path.exists("/proc/self/environ"), reason="it reads /proc")
def test_nor_do_spawned_ranks(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    with fleet.activated(fleet.Fleet(fleet.Settings(start="spawn"))):
        assert harness.run(look, world_size=1) == [("", True, 0)]


@pytest.mark.thorough
def test_cuda_ranks_come_from_a_server_that_sees_the_gpus(monkeypatch, tmp_path):
    (tmp_path / "tell.py").write_text(
        "import os\n"
        "open(__file__ + '.seen', 'w').write(os.environ['CUDA_VISIBLE_DEVICES'])\n"
        "os._exit(0)  # the GPUs are only declared, so no rank could start"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(gpus, "count", lambda: 1)
    monkeypatch.setenv("HARNESS_LEASES", str(tmp_path / "leases"))
    for variable in ("HARNESS_GPUS", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.setenv(variable, "GPU-aaaa")
    with (
        fleet.activated(fleet.Fleet(fleet.Settings(preload=("tell",)))),
        pytest.raises(harness.RankCrash),
    ):
        harness.run(id, world_size=1, device="cuda")
    assert (tmp_path / "tell.py.seen").read_text() == "GPU-aaaa"
