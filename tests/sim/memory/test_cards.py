"""A named card decides its properties, what runs, and what takes room beside the tensors."""

import pickle

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import cuda, nn
from torch.cuda import _memory_viz
from torch.nn.attention import SDPBackend

import harness
from harness import gpu_models

MIB, GIB = 2**20, 2**30
one_rank = pytest.mark.ranks(1, device="simcuda")
small_card = pytest.mark.ranks(2, device="simcuda", gpu_memory="4GiB")


def take(nbytes, device="cuda"):
    return torch.empty(nbytes, dtype=torch.uint8, device=device)


@pytest.mark.parametrize(
    ("name", "spellings"),
    [
        ("A100-40GB", ["a100-40gb", "A100 40 GB", "a100_40g", "NVIDIA A100-SXM4-40GB"]),
        ("A100-80GB", ["A100 80GB", "a100", "A100-80GiB"]),
        ("RTX-4090", ["RTX4090", "4090", "NVIDIA GeForce RTX 4090"]),
        ("H100", ["h100", " H100 SXM", "H100-SXM5", "NVIDIA H100 80GB HBM3"]),
        ("A10G", ["a10g"]),
        ("V100", ["Tesla V100-SXM2-16GB"]),
    ],
)
def test_names_as_people_write_them(name, spellings):
    assert {gpu_models.parse("it", each).name for each in spellings} == {name}


@pytest.mark.parametrize("name", ["A10", "V100-32GB", "H100 PCIe", "L40", "", 100])
def test_another_card_is_not_taken_for_a_known_one(name):
    with pytest.raises((TypeError, ValueError), match="Choose from T4, V100"):
        harness.RankPool(device="simcuda", gpu_model=name)


def test_the_option_and_the_marker(suite):
    source = """
        def test_by_option(world):
            assert world.device.type == "cpu" or "T4" in torch.cuda.get_device_name()
        test_by_option = pytest.mark.ranks(1)(test_by_option)
        @pytest.mark.ranks(1, device="cpu", gpu_model="T4")
        def test_no_card(world): pass
    """
    result = suite(source, "--harness-devices=cpu,simcuda", "--harness-gpu-model=t4")
    result.assert_outcomes(passed=2, errors=1)
    result.stdout.fnmatch_lines(["*gpu_model chooses a simulated card*"])


def describe_card(world):
    def runs(work):
        try:
            work()
        except (RuntimeError, dist.DistBackendError) as error:
            assert "is older" in str(error)
            return False
        return True

    one, small = torch.ones(1, device="cuda"), torch.ones(16, 16, device="cuda")
    narrow, before = small.to(torch.float8_e4m3fn), cuda.memory_allocated()
    small @ small
    workspace, query = cuda.memory_allocated() - before, small.bfloat16()[None, None]
    assert "Simulated" in cuda.get_device_name()
    return (
        cuda.mem_get_info()[1] // MIB,
        cuda.get_device_capability(),
        cuda.is_bf16_supported(including_emulation=False),
        SDPBackend(torch._fused_sdp_choice(query, query, query)).name,
        runs(lambda: torch._scaled_mm(narrow, narrow.T, one, one, out_dtype=torch.float32)),
        runs(lambda: dist.all_reduce(narrow)),
        workspace,
    )


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (None, (81_080, (8, 0), True, "FLASH_ATTENTION", False, False, 8_519_680)),
        ("V100", (16_160, (7, 0), False, "MATH", False, False, 8_519_680)),
        ("RTX4090", (24_563, (8, 9), True, "FLASH_ATTENTION", True, False, 8_519_680)),
        ("H200", (143_156, (9, 0), True, "CUDNN_ATTENTION", True, True, 32 * MIB)),
    ],
)
def test_what_a_card_decides(model, expected):
    assert harness.run(describe_card, world_size=1, device="simcuda", gpu_model=model) == [expected]


@small_card
def test_a_gpu_is_one_budget_for_all_processes(world):
    if world.rank == 0:
        take(1)
    world.gather(None)
    if world.rank == 1:
        held = take(100 * MIB, "cuda:0")
    world.gather(None)
    if world.rank == 0:
        free, total = cuda.mem_get_info()
        assert total - free == 2 * 600 * MIB + cuda.memory_reserved() + 100 * MIB
        assert cuda.list_gpu_processes().count("process") == 2
        with pytest.raises(torch.OutOfMemoryError, match=r"Rank 1 holds 700.00 MiB.*test_cards.py"):
            take(free + 50 * MIB)
    world.gather(None)
    held = None  # noqa: F841


@pytest.mark.ranks(2, device="simcuda", gpu_memory="3MiB")
def test_ranks_that_all_load_onto_one_gpu_overfill_it(world, tmp_path):
    if world.rank == 0:
        torch.save(weights := take(2 * MIB), tmp_path / "weights.pt")
    world.gather(None)
    if world.rank == 1:
        with pytest.raises(torch.OutOfMemoryError, match=r"Rank 0 holds 2\.00 MiB"):
            torch.load(tmp_path / "weights.pt")
        weights = torch.load(tmp_path / "weights.pt", map_location=world.device)
    assert world.gather(weights.nbytes) == [2 * MIB] * 2


@small_card
def test_nccl_needs_room_that_the_cache_does_not_give_up(world):
    x, free = take(1), cuda.mem_get_info()[0]
    dist.all_reduce(x)
    assert free - cuda.mem_get_info()[0] == 1536 * MIB
    groups = [dist.new_group() for _ in range(4)]
    for group in groups[:3]:
        dist.all_reduce(x, group=group)
    with pytest.raises(dist.DistBackendError, match="out of memory"):
        dist.all_reduce(x, group=groups[3])


@one_rank
@pytest.mark.parametrize("wait", ["synchronize", "a full queue", None])
def test_a_block_waits_for_the_stream_that_was_recorded(world, wait):
    x, side, tiny = take(12 * MIB), cuda.Stream(), torch.ones(1, device="cuda")
    side.wait_stream(cuda.current_stream())
    with cuda.stream(side):
        x.zero_()
    x.record_stream(side)
    cuda.current_stream().wait_stream(side)
    del x
    stats = cuda.memory_stats()
    assert stats["active_bytes.all.current"] - stats["allocated_bytes.all.current"] == 12 * MIB
    if wait == "synchronize":
        side.synchronize()
    for _ in range(1100 if wait == "a full queue" else 10):
        tiny = tiny + 1
    take(12 * MIB)
    assert cuda.memory_reserved() - stats["reserved_bytes.all.current"] == 12 * MIB * (not wait)


@pytest.mark.ranks(2, device=["simcuda", "cuda"])
def test_an_async_call_holds_its_inputs_until_the_wait_and_its_work_the_outputs(world):
    before = cuda.memory_allocated()
    work = dist.all_to_all_single(take(MIB), take(MIB), async_op=True)
    assert cuda.memory_allocated() == before + 2 * MIB
    work.wait()
    assert cuda.memory_allocated() == before + MIB
    del work
    assert cuda.memory_allocated() == before


@one_rank
@pytest.mark.parametrize("variable", ["PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"])
@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("expandable_segments:true", "Expected 'True' or 'False'"),
        ("max_split_size_mb:10", "too small"),
        ("expandible_segments:True", "Unrecognized key 'expandible_segments'"),
    ],
)
def test_a_bad_setting_gets_torchs_error(world, variable, text, error):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ValueError, match=error):
        patch.setenv(variable, text)
        take(1)


@one_rank
def test_a_setting_holds_and_can_be_changed(world):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True, max_split_size_mb:32")
        held = take(21 * MIB)
    assert any(each["is_expandable"] for each in cuda.memory_snapshot())
    assert cuda.memory_stats()["max_split_size"] == 32 * MIB > held.nbytes
    torch._C._accelerator_setAllocatorSettings("max_split_size_mb:64")
    assert cuda.memory_stats()["max_split_size"] == 64 * MIB


@pytest.mark.ranks(1, device=["simcuda", "cuda"])
def test_torchs_viewer_reads_a_snapshot(world, tmp_path):
    cuda.memory._record_memory_history(stacks="python")
    try:
        kept = take(3 * MIB)
        take(5 * MIB)
        with pytest.raises(torch.OutOfMemoryError):
            take(2**40)
        cuda.memory._dump_snapshot(tmp_path / "snapshot.pickle")
    finally:
        cuda.memory._record_memory_history(None)
    snapshot = pickle.loads((tmp_path / "snapshot.pickle").read_bytes())
    events = [(each["action"], each["size"] // MIB) for each in snapshot["device_traces"][0]]
    own = [("alloc", 3), ("alloc", 5), ("free_requested", 5), ("free_completed", 5), ("oom", MIB)]
    assert [each for each in events if each in own] == own
    blocks = (block for segment in snapshot["segments"] for block in segment["blocks"])
    (block,) = (each for each in blocks if each["requested_size"] == kept.nbytes)
    assert block["frames"][0]["name"] == "take"
    assert "3.0MiB" in _memory_viz.trace(snapshot) and "segments:" in _memory_viz.segsum(snapshot)
    assert "<html" in _memory_viz.trace_plot(snapshot)


@one_rank
def test_kernels_take_what_cudas_do(world):
    def peak(work):
        with harness.watch_memory(world.device) as memory:
            work()
        return memory.peak

    scores = torch.ones(64, 1024, dtype=torch.half, device="cuda")
    assert peak(lambda: scores.log_softmax(1, torch.float32)) == 2 * scores.nbytes
    assert peak(lambda: scores.T.softmax(1)) == 2 * scores.nbytes
    query = torch.ones(1, 2, 128, 64, dtype=torch.half, device="cuda", requires_grad=True)
    out = F.scaled_dot_product_attention(query, query, query)
    assert peak(lambda: torch.autograd.grad(out, query, out)) > (3 + 2) * query.nbytes


@pytest.mark.ranks(1, device=["simcuda", "cuda"])
def test_a_budget_counts_what_was_there_and_says_what_is_over(world):
    model = nn.Linear(512, 512, bias=False, device=world.device)
    optimizer, others = torch.optim.Adam(model.parameters()), cuda.memory_allocated() - MIB

    def step():
        model(torch.ones(1, 512, device=world.device)).sum().backward()
        optimizer.step()

    with harness.assert_peak_memory(world.device, others + 6 * MIB):
        step()
    with pytest.raises(AssertionError, match="over the budget") as caught:  # noqa: SIM117
        with harness.assert_peak_memory(world.device, "3MiB"):
            step()
    assert "Simulated" not in cuda.get_device_name() or "2.00 MiB  optimizer st" in str(
        caught.value
    )
