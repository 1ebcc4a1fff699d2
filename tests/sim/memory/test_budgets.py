"""``gpu_memory``: a simulated GPU runs out where a real one of that size would."""

import inspect

import pytest
import torch
import torch.distributed as dist
from torch import cuda, nn
from torch.distributed.fsdp import fully_shard

import harness
from harness._util import sizes

KIB, MIB = 2**10, 2**20
small_gpu = pytest.mark.ranks(2, device="simcuda", gpu_memory="32MiB")


def take(nbytes):
    return torch.empty(nbytes, dtype=torch.uint8, device="cuda")


def free():
    return cuda.mem_get_info()[0]


@small_gpu
def test_every_way_to_ask_gives_that_size(world):
    held = take(MIB)
    assert cuda.mem_get_info() == (32 * MIB - cuda.memory_allocated(), 32 * MIB)
    assert torch.accelerator.get_memory_info() == cuda.mem_get_info()
    assert {cuda.get_device_properties(index).total_memory for index in (0, 1)} == {32 * MIB}
    assert cuda.memory_allocated() >= held.nbytes


@small_gpu
def test_blocks_are_rounded_as_by_the_caching_allocator(world):
    for asked, block in {
        0: 0,
        1: 512,
        512: 512,
        513: 1024,
        9 * MIB + 1: 9 * MIB + 512,  # cut from a shared segment
        10 * MIB + 1: 10 * MIB + 512,  # over 1 MiB of its own segment is left, and is split off
        11 * MIB: 12 * MIB,
    }.items():
        before = cuda.memory_stats()
        held = take(asked)
        grown = {key: value - before[key] for key, value in cuda.memory_stats().items()}
        assert grown["allocated_bytes.all.current"] == block
        assert grown["requested_bytes.all.current"] == asked
        del held


# On warm ranks, a block that an earlier test has kept would not be rounded.
@pytest.mark.ranks(2, device="simcuda", gpu_memory="32MiB", fresh=True)
def test_the_last_block_fits_and_the_next_does_not(world):
    held = [take(8 * MIB) for _ in range(3)]
    held += [take(free() - 512), take(1), take(0)]
    refusals = cuda.memory_stats()["num_ooms"]
    with pytest.raises(torch.OutOfMemoryError, match=r"^CUDA out of memory.*ate 512 bytes"):
        take(1)
    assert (free(), cuda.memory_stats()["num_ooms"]) == (0, refusals + 1)
    del held[0]
    dist.all_reduce(take(8 * MIB))


@small_gpu
def test_the_error_lists_the_largest_tensors_by_line(world):
    line = inspect.currentframe().f_lineno
    activations = [torch.ones(256, 1024 * n, device=world.device) for n in (1, 2, 3)]
    weights = torch.ones(2048, 1024, device=world.device)
    with pytest.raises(torch.OutOfMemoryError) as caught:
        torch.cat([weights] * 3)
    text = str(caught.value).replace(__file__, "here")
    assert f"24.00 MiB. GPU {world.rank} has a total capacity of 32.00 MiB" in text
    assert f"Allocated at here:{line + 4}" in text and "fragmentation" in text
    assert [each.strip() for each in text.splitlines()[3:6]] == [
        f"8.00 MiB  here:{line + 2}: float32[2048, 1024]",
        "weights = torch.ones(2048, 1024, device=world.device)",
        f"6.00 MiB  here:{line + 1}: {len(activations)} tensors, the largest float32[256, 3072]",
    ]


@small_gpu
def test_a_result_that_no_host_could_hold_is_refused_first(world):
    n, device = 2**20, world.device
    column = torch.ones(n, 1, device=device)
    for make in (
        lambda: torch.empty(n, n, device=device),
        lambda: torch.zeros(n, n, device=device),
        lambda: torch.full((n, n), 1.0, device=device),
        lambda: torch.randn(n, n, device=device),
        lambda: torch.randint(9, (n, n), device=device),
        lambda: torch.UntypedStorage(n * n, device=device),
        lambda: nn.Linear(n, n, device=device),
        lambda: nn.Linear(1, n, device=device)(column),
        lambda: column @ column.T,
        lambda: column + column.T,
        lambda: column.new_ones(n, n),
        lambda: column.repeat(1, n),
        lambda: column.expand(n, n).contiguous(),
        lambda: column.new_empty(0).resize_(n, n),
        lambda: torch.ones(1).expand(n, n).to(device),
    ):
        with pytest.raises(torch.OutOfMemoryError):
            make()


@small_gpu
def test_other_ways_to_grow_are_refused_too(world):
    x = torch.ones(MIB, device=world.device, requires_grad=True)
    out = torch.empty(0, device=world.device)
    with pytest.raises(torch.OutOfMemoryError):
        torch.cat([x.detach()] * 8, out=out)
    del out
    loss = x.sin().sum()
    held = take(free() - 8 * MIB), take(7 * MIB)
    with pytest.raises(torch.OutOfMemoryError):
        loss.backward()
    del held


@small_gpu
def test_a_fraction_is_of_that_size(world):
    cuda.set_per_process_memory_fraction(0.25)
    with pytest.raises(torch.OutOfMemoryError, match=r"fraction allows 8\.00 MiB"):
        take(9 * MIB)


def train(world, shard):
    cuda.set_device(world.device)
    model = nn.Sequential(*(nn.Linear(128, 128) for _ in range(16)))  # 1 MiB
    if shard:
        for part in (*model, model):
            fully_shard(part)
    model.to(world.device)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(2, 128, device=world.device)).sum().backward()
    optimizer.step()


def test_a_model_fits_only_when_it_is_sharded():
    harness.run(train, True, device="simcuda", gpu_memory="3MiB")
    with pytest.raises(torch.OutOfMemoryError, match=r"(?s)largest live.*backward\(\)"):
        harness.run(train, False, device="simcuda", gpu_memory="3MiB")


def test_warm_ranks_take_each_calls_own_size():
    def look(world):
        with harness.watch_memory(world.device) as memory:
            take(1)
        return cuda.mem_get_info()[1], memory.peak

    unlimited = harness.run(look, device="simcuda")
    assert harness.run(look, device="simcuda", gpu_memory=MIB) == [(MIB, 512)] * 2
    assert harness.run(look, device="simcuda") == unlimited and unlimited[0][1] == 1
    with harness.RankPool(1, device="simcuda", gpu_memory="2 mb") as pool:
        assert pool.run(look) == [(2_000_000, 512)]


@pytest.mark.ranks(1, device="cuda", gpu_memory="256MiB")
def test_a_real_gpu_is_held_to_it(world):
    take(MIB)
    with pytest.raises(torch.OutOfMemoryError):
        take(257 * MIB)


def test_the_marker_and_the_option(suite):
    source = """
        def take(world): torch.empty(2**21, dtype=torch.uint8, device=world.device)
        @pytest.mark.ranks(1)
        def test_by_option(world): take(world)
        @pytest.mark.ranks(1, gpu_memory="2MiB")
        def test_by_marker(world): take(world)
        @pytest.mark.ranks(1, device="cpu", gpu_memory="2MiB")
        def test_unchecked(world): pass
    """
    result = suite(source, "--harness-devices=cpu,simcuda", "--harness-gpu-memory=1MiB")
    result.assert_outcomes(passed=3, failed=1, errors=1)
    result.stdout.fnmatch_lines(["FAILED*test_by_option?simcuda-ws1? - torch.OutOfMemoryError*"])
    result.stdout.fnmatch_lines(["*gpu_memory cannot be checked on cpu*"])
    result = suite(None, "--harness-gpu-memory=lots")
    result.stderr.fnmatch_lines(["*--harness-gpu-memory: it must be a size such as '24GiB'*"])


def test_sizes_are_read():
    given = ("24GiB", " 1.5 gib", "80GB", "512KiB", "1048576", "4096B", MIB, 24e9)
    expected = [24 * 2**30, 3 * 2**29, 80 * 10**9, 512 * KIB, MIB, 4096, MIB, 24 * 10**9]
    assert [sizes.parse("it", each) for each in given] == expected


@pytest.mark.parametrize(
    ("size", "message"),
    [
        ("24G", "Write 24GiB, or 24GB"),
        ("24 gigs", "The units are"),
        (24, "Did you mean '24GiB'"),
        *((each, "Write '24000MiB', or '24000B'") for each in (24000, "24000")),
        *((each, "at least 512 bytes") for each in (0, -1, "0GiB")),
        *((each, "a size such as") for each in ("", "GiB", "-1GiB", True, [1], float("inf"))),
    ],
)
def test_a_bad_size_is_explained(size, message):
    with pytest.raises((TypeError, ValueError), match=f"gpu_memory must .*{message}"):
        harness.RankPool(device="simcuda", gpu_memory=size)
