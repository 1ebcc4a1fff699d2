"""What a process finds under harness-sim, and tensors that go from one to another."""

import ast
import re

import pytest

PROGRAM = """
    context = torch.multiprocessing.get_context("fork")
    case = unittest.TestCase()

    def in_child(function, *args):
        process = context.Process(target=function, args=args)
        process.start()
        return process

    def check(function):
        finish(function.__name__, [in_child(function)])

    @check
    def asking_initialises_nothing():
        assert torch.cuda.is_available() and torch.cuda.device_count() == 4
        assert dist.is_nccl_available() and not torch.cuda.is_initialized()

    @check
    def visible_devices_count_until_the_first_use():
        os.environ["CUDA_VISIBLE_DEVICES"] = "3,1"
        assert torch.ones(1, device="cuda:1").is_cuda
        os.environ["CUDA_VISIBLE_DEVICES"] = "0"
        assert torch.__version__ < "2.12" or torch.cuda.device_count() == 2  # or it asks NVML
        with case.assertRaisesRegex(RuntimeError, "invalid device ordinal"):
            torch.ones(1, device="cuda:2")

    @check
    def no_visible_device():
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        assert not torch.cuda.is_available()
        with case.assertRaisesRegex(RuntimeError, "No CUDA GPUs are available"):
            torch.ones(1).cuda()

    @check
    def no_nccl_without_a_device():
        os.environ["CUDA_VISIBLE_DEVICES"] = "0,0"
        assert torch.cuda.device_count() == 0
        with case.assertRaisesRegex(ValueError, "only supported with GPUs"):
            dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)

    @check
    def asking_fixes_the_visible_devices():
        assert torch.cuda.is_available()
        os.environ["CUDA_VISIBLE_DEVICES"] = "3"
        assert torch.ones(1, device="cuda:2").is_cuda
        assert torch.__version__ < "2.12" or torch.cuda.device_count() == 4

    def works_in_a_fork():
        def use():
            try:
                torch.ones(1, device="cuda")
            except RuntimeError as error:
                sys.exit(5 if "Cannot re-initialize CUDA" in str(error) else 1)

        (child := in_child(use)).join()
        return {0: True, 5: False}[child.exitcode]

    @check
    def no_fork_after_the_first_use():
        torch.ones(1, device="cuda")
        assert not works_in_a_fork()

    @check
    def no_fork_after_asking_the_driver():
        assert torch.cuda.device_count() == 4 and works_in_a_fork()
        assert torch.cuda.is_available() and not works_in_a_fork()

    @check
    def a_fork_after_asking_nvml():
        os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
        assert torch.cuda.is_available() and works_in_a_fork()

    @check
    def one_visible_device_each():
        def meet(rank, visible):
            os.environ["CUDA_VISIBLE_DEVICES"] = visible[rank]
            store = dist.FileStore(visible, 2)
            dist.init_process_group("nccl", store=store, rank=rank, world_size=2)
            assert torch.cuda.get_device_properties(0).pci_bus_id == int(visible[rank]) + 1
            try:
                dist.all_reduce(torch.ones(1, device="cuda:0"))
            except dist.DistBackendError as error:
                sys.exit(5 * ("Duplicate GPU" in str(error)))

        for visible, status in (("23", 0), ("22", 5)):
            for child in [in_child(meet, rank, visible) for rank in range(2)]:
                child.join()
                assert child.exitcode == status

    @check
    def binding_a_group_leaves_the_choice_of_device_to_a_mesh():
        os.environ["LOCAL_RANK"] = "1"
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1, device_id=1)
        assert not torch.cuda.is_initialized()
        dist.init_device_mesh("cuda", (1,))
        assert torch.cuda.is_initialized() and torch.cuda.current_device() == 1

    @check
    def distributed_autograd_on_a_second_gpu():
        from torch.distributed import autograd, rpc

        os.environ["TP_SOCKET_IFNAME"] = os.environ["GLOO_SOCKET_IFNAME"]
        options = rpc.TensorPipeRpcBackendOptions(init_method=f"file://{os.getcwd()}/rpc")
        rpc.init_rpc("only", rank=0, world_size=1, rpc_backend_options=options)
        x = torch.ones(2, device="cuda:1", requires_grad=True)
        with autograd.context() as step:
            autograd.backward(step, [(3 * x).sum()])
            assert autograd.get_gradients(step)[x].tolist() == [3, 3]
        rpc.shutdown()

    @check
    def a_sent_tensor_shares_its_memory():
        def receive():
            whole, part, dropped, empty = there.get()
            assert (whole.device, empty.shape) == (torch.device("cuda:1"), (0,))
            assert dropped.tolist() == [7] and torch.cuda.memory_allocated(1) == 0
            part.add_(10)
            assert whole.tolist() == [0, 1, 12, 13]
            with case.assertRaisesRegex(RuntimeError, "received from another process"):
                torch.multiprocessing.reductions.reduce_tensor(whole)
            back.put(None)
            assert there.get().tolist() == whole.tolist() == [0, 2, 24, 26]

        there, back = context.Queue(), context.Queue()
        child = in_child(receive)
        x = torch.arange(4, device="cuda:1")
        there.put((x, x[2:], torch.tensor([7], device="cuda"), x.new_empty(0)))
        back.get(timeout=60)
        assert x.tolist() == [0, 1, 12, 13]
        there.put(x.mul_(2))
        child.join()
        assert child.exitcode == 0
        x.resize_(2**16)
        assert x[:4].tolist() == [0, 2, 24, 26]
"""


def test_a_process_finds_a_machine_that_behaves_like_one_with_gpus(machine):
    result = machine.run_jobs(PROGRAM, "--gpus", "4")
    statuses = dict(line.split() for line in result.stdout.splitlines())
    assert list(statuses.values()) == ["0"] * PROGRAM.count("@check"), result.stderr
    assert result.returncode == 0


@pytest.mark.parametrize("first", ["harness.rank.world", "torch.distributed.fsdp"])
@pytest.mark.thorough
def test_it_does_not_matter_who_imports_torch(machine, first):
    source = f"import {first}, torch; print(torch.ones(1, device='cuda:1').device)"
    assert machine.run("python", "-c", source).stdout == "cuda:1\n"


def test_ranks_draw_their_own_numbers_unless_seeded_and_a_seed_replays_them(machine):
    source = """
        @job
        def draw(rank):
            drawn = [torch.rand(1, device=device).item() for device in ("cuda", "cpu")]
            torch.manual_seed(0)
            drawn.append(torch.rand(1, device="cuda").item())
            open(f"rank{rank}", "w").write(repr(drawn))
    """

    def run(*flags):
        result = machine.run_jobs(source, *flags)
        drawn = [ast.literal_eval((machine.folder / f"rank{r}").read_text()) for r in range(2)]
        return re.search(r"--seed (\d+)", result.stderr)[1], drawn

    seed, (first, second) = run()
    assert first[0] != second[0] and first[2] == second[2]
    assert run("--seed", seed)[1] == [first, second]
    other = run()[1][0]
    assert other[0] != first[0] and other[1] != first[1]
