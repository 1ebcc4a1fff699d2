"""A sample with each real launcher. Lightning's and DeepSpeed's are skipped where not installed."""

import importlib.util
from xml.etree import ElementTree

import pytest

from harness.cli.in_command import nodes

STEP = """
    import os, torch, torch.distributed as dist

    def step():
        x = torch.ones(1, device="cuda")
        dist.all_reduce(x)
        line = f"RANK {dist.get_rank()} {dist.get_backend()} {x.device} {x.item()}\\n"
        os.write(1, line.encode())
"""


def needs(package):
    is_missing = importlib.util.find_spec(package) is None
    return pytest.mark.skipif(is_missing, reason=f"needs {package}")


@pytest.fixture
def port():
    return str(nodes.free_port())


@pytest.fixture
def launch(machine):
    def run(source, *words):
        machine.write("step.py", STEP)
        machine.write("train.py", source)
        result = machine.run("--gpus", "2", *words)
        lines = sorted(line for line in result.stdout.splitlines() if line.startswith("RANK"))
        assert lines == ["RANK 0 nccl cuda:0 2.0", "RANK 1 nccl cuda:1 2.0"], result.stderr
        assert result.returncode == 0 and "harness-sim: warning" not in result.stderr

    return run


def test_torchrun(launch):
    source = """
        from step import *
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("nccl")
        step()
    """
    launch(source, "torchrun", "--standalone", "--nproc-per-node", "gpu", "train.py")


def test_mp_spawn_with_a_tensor_as_an_argument(launch):
    source = """
        from step import *

        def main(rank, done):
            store = dist.FileStore("store", 2)
            dist.init_process_group(store=store, rank=rank, world_size=2, device_id=rank)
            torch.cuda.set_device(rank)
            step()
            done[rank] = 1

        if __name__ == "__main__":
            done = torch.zeros(2, device="cuda")
            torch.multiprocessing.spawn(main, (done,), nprocs=torch.cuda.device_count())
            assert done.tolist() == [1, 1]
    """
    launch(source, "python", "train.py")


def test_pytest_goes_on_after_a_deadlock_in_a_multi_process_test_case(machine):
    source = """
        import pytest, torch, torch.distributed as dist
        from torch.testing._internal import common_cuda, common_distributed as common

        class TestIt(common.MultiProcessTestCase):
            world_size = 2

            def setUp(self):
                super().setUp()
                self._spawn_processes()

            @common.requires_nccl()
            @common.skip_if_lt_x_gpu(2)
            def test_deadlock(self):
                store = dist.FileStore(self.file_name, 2)
                dist.init_process_group("nccl", store=store, rank=self.rank, world_size=2)
                dist.recv(x := torch.ones(1, device=self.rank), 1 - self.rank)
                x.cpu()

        @pytest.mark.skipif(not common_cuda.TEST_MULTIGPU, reason="needs 2 GPUs")
        def test_next():
            assert torch.ones(1, device="cuda:1").is_cuda
    """
    machine.write("test_it.py", source)
    result = machine.run("python", "-m", "pytest", "-p", "no:randomly", "--junitxml=report.xml")
    assert "1 failed, 1 passed" in result.stdout
    assert "GPUs: 2 (simulated by harness-sim)" in result.stdout
    assert "test_it.py:17" in result.stdout  # in the test's captured output
    assert "job 1 in test_it.py::TestIt::test_deadlock: Deadlock" in result.stderr
    properties = ElementTree.parse(machine.folder / "report.xml").iter("property")
    assert [each.attrib for each in properties] == [{"name": "gpus", "value": "simulated"}] * 2


@needs("accelerate")
def test_accelerate_launch(launch, port):
    source = """
        from accelerate import Accelerator
        from step import *
        Accelerator()
        step()
    """
    launch(source, "accelerate", "launch", "--main_process_port", port, "train.py")


@needs("lightning")
def test_lightnings_launcher(launch):
    source = """
        from lightning import Fabric
        from step import *
        Fabric(accelerator="cuda", devices=-1).launch()
        step()
    """
    launch(source, "python", "train.py")


@needs("deepspeed")
def test_deepspeeds_launcher(launch, port):
    source = """
        import deepspeed
        from step import *
        deepspeed.init_distributed()
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        step()
    """
    launch(source, "deepspeed", "--master_port", port, "train.py")


def test_a_launcher_that_cannot_know_its_node_is_refused():
    command = ["bin/accelerate", "launch", "--num_machines", "2", "train.py"]
    with pytest.raises(ValueError, match=r"sh -c 'accelerate launch --machine_rank \$NODE_RANK"):
        nodes.check_launch(command, 2)
    nodes.check_launch(command, 1)
    nodes.check_launch(["sh", "-c", " ".join(command)], 2)


@pytest.mark.thorough
def test_marked_tests_take_the_path_for_real_gpus(machine):
    source = """
        import os, pytest, torch, torch.distributed as dist

        @pytest.mark.ranks(2, device="cuda")
        def test_leased_and_bound(world):
            assert os.environ["CUDA_VISIBLE_DEVICES"].count("GPU-") == 2
            assert torch.cuda.device_count() == 2
            assert dist.group.WORLD.bound_device_id == world.device

        @pytest.mark.ranks(2, device="cuda")
        def test_mismatch(world):
            dist.all_reduce(torch.ones(1 + world.rank, device=world.device))

        @pytest.mark.ranks(4, device="cuda")
        def test_too_many(): pass

        @pytest.mark.ranks(1, device=["cpu", "simcuda"])
        def test_other_kinds(world):
            assert torch.cuda.device_count() == (world.device.type == "cuda")
    """
    machine.write("test_it.py", source)
    result = machine.run("--gpus", "3", "python", "-m", "pytest")
    assert "1 failed, 3 passed, 1 skipped" in result.stdout
    assert "CollectiveMismatch" in result.stdout
    assert "harness-sim --gpus 3 pytest 'test_it.py::test_mismatch" in result.stdout
    assert "harness-sim: warning" not in result.stderr
