"""What goes wrong with a Triton kernel on a GPU goes wrong here, and its correct twin passes."""

import pytest
import torch
from torch.distributed.tensor import distribute_tensor

import harness
from harness import stand_ins

triton = pytest.importorskip("triton")
tl = triton.language

simulated = pytest.mark.ranks(1, device="simcuda")
HERE = r"test_triton_launches\.py:\d+"


@triton.jit
def increment(source, target, start, step, count):
    lanes = tl.program_id(0) * 8 + tl.arange(0, 8)
    at = start + step * lanes
    tl.store(target + at, tl.load(source + at, lanes < count) + 1, lanes < count)


def launch(source, target, start=0, step=2, count=4, grid=(1,)):
    increment[grid](source, target, start, step, count)


def zeros(size=8):
    return torch.zeros(size, device="cuda")


@simulated
def test_an_access_out_of_bounds(world):
    launch(zeros(7), zeros(7))
    where = rf"(?s)illegal memory access.*increment, called at .*{HERE}: at .*{HERE}, in program"
    with pytest.raises(RuntimeError, match=f"{where}.*reads element 6 of .*'source', which has 6"):
        launch(zeros(6), zeros(7))
    with pytest.raises(RuntimeError, match=r"writes element 6 of .*'target', which has 5"):
        launch(zeros(7), zeros(5))
    with pytest.raises(RuntimeError, match="reads element -2 of"):
        launch(zeros(), zeros(), step=-2, count=2)


@simulated
def test_tensors_with_no_memory(world):
    sharded = distribute_tensor(zeros(), torch.distributed.init_device_mesh("cuda", (1,)))
    launch(sharded.to_local(), zeros())
    with pytest.raises(ValueError, match="'source' is a DTensor"):
        launch(sharded, zeros())
    (freed := zeros()).untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="It was freed"):
        launch(freed, zeros())


@pytest.mark.ranks(2, device="simcuda")
def test_a_tensor_that_the_current_device_cannot_reach(world):
    if world.rank:  # it only brings the second GPU
        return
    other = torch.zeros(8, device="cuda:1")
    for stray in (torch.zeros(8), other):
        with pytest.raises(ValueError, match=f"cannot be accessed.*'target' is on {stray.device}"):
            launch(zeros(), stray)
    with torch.cuda.device(other.device):
        launch(other, other)
    launch(zeros(), pinned := torch.zeros(8).pin_memory())
    torch.cuda.synchronize()
    assert other.tolist() == pinned.tolist() == [1, 0] * 4


@simulated
def test_the_host_must_wait_for_a_kernel_that_writes_pinned_memory(world):
    launch(zeros(), pinned := torch.zeros(8).pin_memory())
    with pytest.raises(harness.StreamRace, match="increment"):
        pinned.sum()


@simulated
def test_the_limits_of_a_grid(world):
    launch(zeros(), target := zeros(), grid=(0,))
    assert not target.any()
    with pytest.raises(RuntimeError, match=r"invalid argument.*\(1, 65536, 1\)"):
        launch(zeros(), target, grid=(1, 65536))


@simulated
@pytest.mark.parametrize("has_race", [False, True])
def test_only_the_elements_that_it_touches_can_race(world, has_race):
    source, target, side = zeros(), zeros(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        launch(source, target)
    assert source.sum().item() == 0  # both streams only read it
    if has_race:
        with pytest.raises(harness.StreamRace, match=rf"(?s)increment.*{HERE}"):
            target[2].item()
    else:
        target[1::2].add_(5)
        torch.cuda.synchronize()
        assert target.tolist() == [1, 5] * 4
    torch.cuda.synchronize()


@simulated
@pytest.mark.parametrize("is_kept", [True, False])
def test_a_cuda_graph_replays_a_kernel_and_does_not_hold_its_tensors(world, is_kept):
    source, graph = zeros(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        launch(source, source)
        doubled = source * 2
    assert not source.any()
    if is_kept:
        graph.replay()
        graph.replay()
        assert doubled.tolist() == [4, 0] * 4
    else:
        del source
        with pytest.raises(harness.StreamRace, match=r"(?s)has been freed.*increment uses it"):
            graph.replay()


@pytest.mark.ranks(2, device="simcuda")
def test_a_kernel_is_queued_behind_a_collective_whose_peer_is_late(world):
    source, target = zeros() + world.rank + 1, zeros()
    torch.distributed.barrier()
    if world.rank == 1:
        world.gather(None)
    torch.distributed.all_reduce(source)
    if world.rank == 0:
        launch(source[:1], target)  # which also reads beyond that view
        world.gather(None)
        assert target.tolist() == [4, 0] * 4


@triton.jit
def odd_block(target):
    tl.store(target + tl.arange(0, 6), 1)


@simulated
def test_the_compilers_errors_show(world):
    with pytest.raises(triton.CompilationError, match="power of 2"):
        odd_block[(1,)](zeros())


@triton.jit
def products(x, out, count, STAGES: tl.constexpr):
    at = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)
    total = tl.load(out + at)
    for step in tl.range(count, num_stages=STAGES):
        total = tl.dot(tl.load(x + step * 1024 + at), tl.load(x + (step + 1) * 1024 + at), total)
    tl.store(out + at, total)


def add_products(kernel, **options):
    kernel[(1,)](torch.ones(3, 32, 32).cuda(), out := torch.zeros(32, 32).cuda(), 2, **options)
    return out.unique().item()


@pytest.mark.thorough
@pytest.mark.ranks(1, device="simcuda", gpu_model="H100")
def test_a_kernel_that_fits_this_cards_shared_memory(world):
    assert add_products(products, STAGES=25) == 64
    properties = triton.runtime.driver.active.utils.get_device_properties(0)
    assert (properties["multiprocessor_count"], properties["max_shared_mem"]) == (132, 232448)


@simulated
def test_a_kernel_that_does_not_fit_and_its_autotuning(world):
    with pytest.raises(triton.OutOfResources, match=r"shared memory.*166912"):
        add_products(products, STAGES=25)
    configs = [triton.Config({"STAGES": each}) for each in (25, 1, 2)]
    tuned = triton.autotune(configs, key=[], restore_value=["out"])(products)
    assert (add_products(tuned), tuned.best_config) == (64, configs[1])
    forgetful = triton.autotune(configs, key=[])(products)  # tuning adds to its output too
    assert [add_products(forgetful), add_products(forgetful)] == [128, 64]


@triton.jit
def troubles(flag, kind):
    if kind == 0:
        while tl.atomic_cas(flag, 1, 1) == 0 and tl.program_id(0) == 0:
            pass
        tl.store(flag, 1)
    elif kind == 2:
        tl.store(flag, tl.inline_asm_elementwise("mov.u32 $0, %smid;", "=r", [], tl.int32, True, 1))
    tl.device_assert(tl.load(flag) > 0, "the flag is not set")


@simulated
def test_what_cannot_run_says_so_and_an_assert_stays(world):
    flag = torch.zeros(1, dtype=torch.int32, device="cuda")
    troubles[(2,)](flag + 1, 0, debug=True)
    with pytest.raises(NotImplementedError, match=f"{HERE} would never end"):
        troubles[(2,)](flag, 0, debug=True)
    with pytest.raises(NotImplementedError, match=f"troubles cannot run.*inline_asm at .*{HERE}"):
        troubles[(1,)](flag, 2, debug=True)
    with pytest.raises(torch.AcceleratorError, match=r"(?s)device-side assert.*flag is not set"):
        troubles[(1,)](flag, 3, debug=True)
    with pytest.raises(torch.AcceleratorError, match="troubles"):
        flag + 1


@pytest.mark.ranks(1, shapes_only=True)
def test_under_shapes_only_a_kernel_runs_only_on_small_tensors(world):
    big, small, out, side = zeros(2**32), zeros(), zeros(), torch.cuda.Stream()
    launch(small, out)
    assert out.tolist() == [1, 0] * 4
    with pytest.raises(RuntimeError, match="illegal memory access"):
        launch(small, out, start=2)
    launch(big, out)
    launch(out, zeros(), start=2)  # a stand-in may be what leads a kernel astray
    launch(small, big, count=2**30, grid=(2**27,))
    assert [stand_ins.contents_of(each) is None for each in (small, out)] == [True, False]
    assert stand_ins.contents_of(big).is_stand_in
    with pytest.raises(triton.CompilationError):
        odd_block[(1,)](big)
    with pytest.raises(harness.StreamRace, match="increment"), torch.cuda.stream(side):
        big.sum()


@pytest.mark.thorough
def test_tritons_own_interpreter_still_runs_with_a_warning(suite, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    test = """
    import triton, triton.language as tl

    @triton.jit
    def fill(target):
        tl.store(target + tl.arange(0, 2), 7)

    @pytest.mark.ranks(1, device="simcuda")
    def test_it(world):
        with pytest.warns(harness.HarnessWarning, match="wrong in bfloat16"):
            fill[(1,)](out := torch.zeros(2, device="cuda"))
        assert out.tolist() == [7, 7]
    """
    suite(test, "--harness-devices=simcuda", own_process=True).assert_outcomes(passed=1)


@triton.jit
def count_up(target):
    tl.atomic_add(target + tl.arange(0, 8), 1)


@simulated
@pytest.mark.parametrize("rounds", [1, 70])  # after which the checker archives the accesses
def test_atomics_race_with_all_but_atomics(world, rounds):
    target, side = zeros(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    for stream in [None, side] * rounds:
        with torch.cuda.stream(stream):
            count_up[(1,)](target)
    with pytest.raises(harness.StreamRace, match="count_up"):
        target.sum()
    torch.cuda.synchronize()
    assert target.tolist() == [2 * rounds] * 8
    with torch.cuda.stream(side):
        target.zero_()
    with pytest.raises(harness.StreamRace, match="count_up"):
        count_up[(1,)](target)
    torch.cuda.synchronize()
