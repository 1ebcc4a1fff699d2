"""Each public name of torch.cuda either works on simcuda or is refused with a reason.

The probes of what works also run on real GPUs, where a failure shows how the two differ.
"""

import functools
import inspect
import os
import types
import warnings

import pytest
import torch
import torch.cuda.comm
from torch import cuda, nn

pytestmark = pytest.mark.ranks(2, device=["simcuda", "cuda"])

MIB = 2**20
PROBES = {}
LEGACY = {
    "BFloat16": torch.bfloat16,
    "Bool": torch.bool,
    "Byte": torch.uint8,
    "Char": torch.int8,
    "Double": torch.float64,
    "Float": torch.float32,
    "Half": torch.float16,
    "Int": torch.int32,
    "Long": torch.int64,
    "Short": torch.int16,
}
STORAGES = {**LEGACY, "ComplexFloat": torch.complex64, "ComplexDouble": torch.complex128}
REFUSED = """
    export_dot export_graph_data
    HostMemPool CUDAPluggableAllocator LocalizedAllocator change_current_allocator
    clock_rate memory_usage power_draw temperature utilization
    current_blas_handle current_solver_handle GreenContext gds.GdsFile
    jiterator._JittedFunction.__call__ tunable.enable nccl.unique_id nccl.init_rank
""".split()  # noqa: SIM905
GRAPHS = ["CUDAGraph", "graph", "graph_pool_handle", "make_graphed_callables"]  # in test_graphs.py
# Plain Python and constants, which ask nothing of a device.
INERT = """
    AcceleratorError CudaError DeferredCudaCallError OutOfMemoryError cudaStatus has_half has_magma
""".split()  # noqa: SIM905


def probes(names):
    """Register a probe, which gets this rank's device and another, for these names."""

    def register(probe):
        PROBES[probe.__name__] = probe
        probe.names = names.split()
        return probe

    return register


def find(name):
    return functools.reduce(lambda owner, part: getattr(owner, part, None), name.split("."), cuda)


def take(nbytes):
    return torch.empty(nbytes, dtype=torch.uint8, device="cuda")


@probes("is_available is_initialized init device_count ipc_collect synchronize")
def presence(own, other):
    cuda.init(), cuda.ipc_collect(), cuda.synchronize(), cuda.synchronize(other), cuda._sleep(10)
    assert cuda.is_available() and cuda.is_initialized() and cuda.device_count() == 2
    assert torch.backends.cuda.is_built() and torch.version.cuda
    assert torch.accelerator.current_accelerator() == torch.device("cuda")
    assert (torch.accelerator.device_count(), torch.get_device_module()) == (2, cuda)
    ran = []
    cuda._lazy_call(lambda: ran.append(True))
    assert ran


@probes("current_device set_device device device_of")
def choosing_a_device(own, other):
    for name in (other, other.index, str(other), cuda.device(other.index)):
        cuda.set_device(name)
        assert cuda.current_device() == torch.accelerator.current_device_index() == other.index
        cuda.set_device(own)
    for block in (cuda.device(other), cuda.device_of(torch.ones(1, device=other))):
        with block:
            assert take(1).device == other
    with cuda.device(-1), cuda.device(None), cuda.device_of(torch.ones(1)):
        assert take(1).device == own
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        cuda.set_device(2)
    with pytest.raises(ValueError, match="cuda device"):
        cuda.set_device("cpu")


@probes("""
    get_device_properties get_device_name get_device_capability is_bf16_supported is_tf32_supported
    get_arch_list get_gencode_flags can_device_access_peer
""")
def properties(own, other):
    mine = cuda.get_device_properties(own)
    assert (mine.name, (mine.major, mine.minor)) == (
        cuda.get_device_name(),
        cuda.get_device_capability(),
    )
    assert mine.warp_size == 32 and mine.multi_processor_count > 1 and mine.L2_cache_size > 0
    assert str(mine.uuid) != str(cuda.get_device_properties(other).uuid)
    assert cuda.is_bf16_supported() and cuda.is_tf32_supported() == (mine.major >= 8)
    assert "sm_80" in cuda.get_arch_list() and "sm_80" in cuda.get_gencode_flags()
    assert not cuda.can_device_access_peer(own, own)
    with pytest.raises(AssertionError, match="Invalid device id"):
        cuda.get_device_properties(2)


@probes("""
    Stream StreamContext stream set_stream current_stream default_stream ExternalStream
    get_stream_from_external is_current_stream_capturing
""")
def streams(own, other):
    default, side, far = cuda.default_stream(), cuda.Stream(), cuda.Stream(other, priority=-1)
    assert isinstance(side, cuda.Stream) and isinstance(side, torch.Stream)
    assert (default.cuda_stream, side.device, far.device, far.priority) == (0, own, other, -1)
    assert len({default, side, far, cuda.Stream(), cuda.current_stream()}) == 4
    assert len({cuda.Stream().cuda_stream for _ in range(40)}) == 32
    for block in (cuda.stream(side), cuda.StreamContext(side), side):
        with block:
            assert cuda.current_stream() == side and not cuda.is_current_stream_capturing()
            assert torch.accelerator.current_stream().stream_id == side.stream_id
        assert cuda.current_stream() == default
    with cuda.stream(far):
        assert (cuda.current_device(), cuda.current_stream()) == (other.index, far)
    assert (cuda.current_device(), cuda.current_stream(other).cuda_stream) == (own.index, 0)
    cuda.set_stream(side)
    take(1).record_stream(default), default.wait_stream(side), side.synchronize()
    assert side.query() and cuda.current_stream() == side
    cuda.set_stream(default)
    for wrap in (cuda.ExternalStream, cuda.get_stream_from_external):
        assert wrap(side.cuda_stream).cuda_stream == side.cuda_stream

    general = torch.Stream("cuda")
    assert isinstance(general, torch.Stream) and not isinstance(general, cuda.Stream)
    assert general.device == own and general != torch.Stream(own)
    with general:
        assert cuda.current_stream().stream_id == general.stream_id != 0
    assert isinstance(on_cpu := torch.Stream("cpu"), torch.Stream) and on_cpu.device.type == "cpu"


@probes("Event")
def events(own, other):
    for make in (cuda.Event, functools.partial(torch.Event, "cuda")):
        start, end = make(enable_timing=True), make(enable_timing=True)
        start.record(), take(1).zero_(), cuda.current_stream().record_event(end)
        end.wait(), end.synchronize()
        assert isinstance(end, torch.Event) and end.query() and end.device == own
        assert start.elapsed_time(end) > 0
    with pytest.raises(RuntimeError, match="does not match recording stream's device"):
        cuda.current_stream().record_event().record(cuda.current_stream(other))


@probes("""
    manual_seed manual_seed_all seed seed_all initial_seed default_generators
    get_rng_state get_rng_state_all set_rng_state set_rng_state_all
""")
def random_numbers(own, other):
    def seeds():
        return [cuda.default_generators[each.index].initial_seed() for each in (own, other)]

    cuda.manual_seed_all(1), cuda.manual_seed(2)
    assert seeds() == [2, 1] and cuda.initial_seed() == 2
    state, states = cuda.get_rng_state(), cuda.get_rng_state_all()
    first = torch.rand(3, device=own)
    assert cuda._get_rng_state_offset() > 0
    rewinds = (
        lambda: cuda.set_rng_state(state),
        lambda: cuda.set_rng_state_all(states),
        lambda: cuda._set_rng_state_offset(0),
        lambda: cuda.set_rng_state(state[:8]),
    )
    for rewind in rewinds:
        rewind()
        assert torch.equal(torch.rand(3, device=own), first)
    cuda.seed()
    assert seeds()[0] != 2 and seeds()[1] == 1
    cuda.seed_all()
    assert seeds()[0] == seeds()[1]

    default, mine = cuda.default_generators[own.index], torch.Generator(own).manual_seed(2)
    before = default.graphsafe_get_state()
    default.graphsafe_set_state(mine)
    assert torch.equal(torch.rand(3, device=own), first) and mine.get_offset() > 0
    default.graphsafe_set_state(before)
    assert default.get_offset() == 0
    with pytest.raises(RuntimeError, match="multiple of 4"):
        mine.set_offset(3)
    with pytest.raises(TypeError, match="ByteTensor"):
        mine.set_state(state.cuda())


@probes("""
    memory_allocated max_memory_allocated memory_reserved max_memory_reserved memory_cached
    max_memory_cached memory_stats memory_stats_as_nested_dict memory_summary empty_cache
    reset_peak_memory_stats reset_accumulated_memory_stats reset_max_memory_allocated
    reset_max_memory_cached mem_get_info get_allocator_backend
""")
def memory_counters(own, other):
    before, blocks = cuda.memory_allocated(), cuda.memory_stats()["allocation.all.current"]
    for reset in ("peak_memory_stats", "max_memory_allocated", "max_memory_cached"):
        take(4 * MIB)
        getattr(cuda, f"reset_{reset}")()
        assert cuda.max_memory_allocated() == before
    cuda.reset_accumulated_memory_stats()
    kept = [take(MIB), take(MIB)]
    kept.pop(), cuda.empty_cache()
    stats = cuda.memory_stats(own)
    moments = ("current", "peak", "allocated", "freed")
    assert [stats[f"allocated_bytes.all.{each}"] for each in moments] == [
        before + MIB,
        before + 2 * MIB,
        2 * MIB,
        MIB,
    ]
    assert [stats[f"allocation.all.{each}"] for each in moments] == [blocks + 1, blocks + 2, 2, 1]
    assert cuda.memory_stats_as_nested_dict()["allocation"]["all"]["freed"] == 1
    assert torch.accelerator.memory_allocated() == before + MIB <= cuda.memory_reserved()
    assert cuda.memory_cached() <= cuda.max_memory_cached() == cuda.max_memory_reserved()
    assert "Allocated memory" in cuda.memory_summary() and cuda.get_allocator_backend() == "native"
    free, total = cuda.mem_get_info()
    assert 0 < free < total == cuda.get_device_properties().total_memory


@probes("set_per_process_memory_fraction get_per_process_memory_fraction")
def memory_limit(own, other):
    fraction = (cuda.memory_reserved() + 32 * MIB) / cuda.mem_get_info()[1]
    cuda.set_per_process_memory_fraction(fraction)
    try:
        assert cuda.get_per_process_memory_fraction() == pytest.approx(fraction)
        take(MIB)
        with pytest.raises(cuda.OutOfMemoryError):
            take(cuda.memory_reserved() + 64 * MIB)
    finally:
        cuda.set_per_process_memory_fraction(1.0)


@probes("""
    caching_allocator_alloc caching_allocator_delete caching_allocator_enable
    caching_allocator_disabled
""")
def raw_memory(own, other):
    before = cuda.memory_allocated()
    address = cuda.caching_allocator_alloc(MIB)
    assert cuda.memory_allocated() == before + MIB
    cuda.caching_allocator_delete(address), cuda.caching_allocator_enable(True)
    assert cuda.memory_allocated() == before
    if hasattr(cuda, "caching_allocator_disabled"):
        with cuda.caching_allocator_disabled():
            assert take(1).is_cuda


@probes("cudart check_error nvtx profiler get_sync_debug_mode set_sync_debug_mode")
def tools(own, other):
    with cuda.profiler.profile(), cuda.nvtx.range("step {}", 1):
        cuda.nvtx.mark("here"), cuda.nvtx.range_end(cuda.nvtx.range_start("apart"))
    cuda.set_sync_debug_mode("default")
    assert cuda.get_sync_debug_mode() == 0
    host = torch.ones(1024)
    cuda.check_error(cuda.cudart().cudaHostRegister(host.data_ptr(), host.nbytes, 0))
    assert host.is_pinned()
    cuda.check_error(cuda.cudart().cudaHostUnregister(host.data_ptr()))
    assert not host.is_pinned()


@probes(" ".join(f"{name}Tensor" for name in LEGACY))
def legacy_tensor_types(own, other):
    for name, dtype in LEGACY.items():
        legacy = getattr(cuda, f"{name}Tensor")
        made = legacy([1, 0])
        assert (type(made), made.device, made.dtype) == (torch.Tensor, own, legacy.dtype)
        assert (made.tolist(), legacy(2, 3).shape, legacy().shape) == ([1, 0], (2, 3), (0,))
        assert isinstance(made, legacy) and legacy.is_cuda and legacy.dtype is dtype
        assert not isinstance(made.cpu(), legacy) and not isinstance(made.cfloat(), legacy)
        assert not isinstance(made, getattr(torch, f"{name}Tensor"))
        for target in (legacy, f"torch.cuda.{name}Tensor"):
            assert isinstance(torch.ones(1).type(target), legacy)
            assert torch.ones(1, device=other).type(dtype=target).device == other
    x = cuda.FloatTensor([1], device=other)
    assert {each.device for each in (x.new(), x.new(2), x.new([1]), x.new_tensor(1))} == {other}
    assert x.device == other and x.type(cuda.FloatTensor) is x and x.type(torch.FloatTensor).is_cpu
    assert isinstance(nn.Linear(1, 1).type(cuda.HalfTensor).weight, cuda.HalfTensor)
    torch.set_default_tensor_type(cuda.DoubleTensor)
    assert isinstance(torch.ones(1), cuda.DoubleTensor)
    torch.set_default_tensor_type(torch.FloatTensor)
    assert isinstance(torch.ones(1), torch.FloatTensor)


@probes(" ".join(f"{name}Storage" for name in STORAGES))
def legacy_storage_types(own, other):
    for name, dtype in STORAGES.items():
        legacy = getattr(cuda, f"{name}Storage")
        assert (legacy(2).device, legacy(2).dtype, legacy(2).size()) == (own, dtype, 2)
        assert isinstance(torch.ones(1, dtype=dtype, device=own).storage(), legacy)


@probes("amp")
def mixed_precision(own, other):
    x = torch.ones(2, 2, device=own)
    with cuda.amp.autocast():
        assert torch.is_autocast_enabled() and (x @ x).dtype is torch.get_autocast_gpu_dtype()
    assert cuda.amp.GradScaler(init_scale=4.0).scale(x).sum().item() == 16


@probes("comm nccl")
def between_devices(own, other):
    whole, both = torch.arange(4.0, device=own), [own, other]
    copies, parts = cuda.comm.broadcast(whole, both), cuda.comm.scatter(whole, both, [1, 3])
    assert [each.device for each in (*copies, *parts)] == both * 2
    assert [each.tolist() for each in parts] == [[0], [1, 2, 3]]
    assert torch.equal(cuda.comm.gather(parts), whole)
    assert cuda.comm.gather(parts, destination="cpu").is_cpu
    assert torch.equal(cuda.comm.reduce_add(copies), whole * 2)
    cuda.nccl.all_reduce(copies)
    assert [each.tolist() for each in copies] == [[0, 2, 4, 6]] * 2

    layer, batch = nn.Linear(2, 1).cuda(), torch.rand(4, 2)
    (expected,) = torch.autograd.grad(layer(batch.cuda()).sum(), layer.weight)
    nn.DataParallel(layer, both)(batch).sum().backward()
    torch.testing.assert_close(layer.weight.grad, expected)


@probes("")
def profiling(own, other):
    with torch.profiler.profile() as profile:
        take(4).fill_(1)
    assert "aten::fill_" in {event.key for event in profile.key_averages()}


@probes("")
def compiled_legacy_calls(own, other):
    def function(x):
        return x.new_tensor([1.0]) + x.new(2).zero_() + x.type(cuda.HalfTensor)

    x = torch.ones(2, device=own)
    assert torch.compile(function, backend="aot_eager", fullgraph=True)(x).tolist() == [2, 2]


@probes("execute_on_streams")
def work_on_several_streams(own, other):
    if hasattr(cuda, "execute_on_streams"):
        sides = [cuda.Stream(), cuda.Stream()]
        assert cuda.execute_on_streams(sides, lambda _: cuda.current_stream(), [0, 1]) == sides


@probes("MemPool use_mem_pool memory_snapshot")
def private_pools(own, other):
    pool = cuda.MemPool()
    take(3 * MIB)  # which leaves a cached block that the pool must not take
    with cuda.use_mem_pool(pool):
        inside = take(3 * MIB)
        assert pool.use_count() == 2
    (segment,) = pool.snapshot()
    assert (segment["total_size"], segment["allocated_size"]) == (20 * MIB, inside.nbytes)
    del inside
    cuda.empty_cache()
    kept = [each for each in cuda.memory_snapshot() if each["segment_pool_id"] == pool.id]
    assert (len(kept), pool.use_count()) == (1, 1)
    before = cuda.memory_reserved()
    del pool
    assert cuda.memory_reserved() == before - 20 * MIB


@probes(
    """host_memory_stats host_memory_stats_as_nested_dict reset_accumulated_host_memory_stats
    reset_peak_host_memory_stats"""
)
def pinned_counters(own, other):
    torch._C._host_emptyCache()
    cuda.reset_accumulated_host_memory_stats(), cuda.reset_peak_host_memory_stats()
    before = cuda.host_memory_stats()
    for _ in range(2):
        torch.empty(3 * MIB, dtype=torch.uint8, pin_memory=True)
    grown = {key: value - before[key] for key, value in cuda.host_memory_stats().items()}
    assert (grown["allocated_bytes.current"], grown["active_bytes.peak"]) == (4 * MIB, 4 * MIB)
    assert cuda.host_memory_stats_as_nested_dict()["num_host_alloc"] == 1


def run_probe(world, name):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # many of these names are deprecated
        PROBES[name](world.device, torch.device(world.device.type, 1 - world.rank))


@pytest.mark.parametrize("name", PROBES)
def test_it_works(world, name):
    run_probe(world, name)


@pytest.mark.ranks(2, device="simcuda")
def test_what_nvml_would_report_of_this_process(world):
    held = take(MIB)
    assert cuda.device_memory_used() > cuda.memory_reserved() >= held.nbytes
    assert str(os.getpid()) in cuda.list_gpu_processes()


@pytest.mark.ranks(2, device="simcuda")
def test_a_refusal_says_what_is_missing_and_what_to_do(world):
    calls = [find(name) for name in REFUSED if find(name)] + [
        lambda: cuda.ExternalStream(0xDEAD0000),
        cuda.Event(interprocess=True).ipc_handle,
    ]
    for call in calls:
        with pytest.raises(NotImplementedError, match=r"on simcuda, which has no .*device='cuda'"):
            call()


@pytest.mark.ranks(2, device="simcuda")
def test_every_public_name_is_listed(world):
    def is_offered(name):
        value = getattr(cuda, name, None)
        is_its_own = getattr(value, "__module__", "").startswith(("torch.cuda", "harness"))
        is_callable = inspect.isclass(value) or inspect.isfunction(value)
        is_module = isinstance(value, types.ModuleType)  # their contents are listed as needed
        return not is_module and (name in cuda.__all__ or (is_callable and is_its_own))

    public = {name for name in dir(cuda) if name[0] != "_" and is_offered(name)}
    listed = {name for probe in PROBES.values() for name in probe.names}
    listed |= {*REFUSED, *INERT, *GRAPHS, "device_memory_used", "list_gpu_processes"}
    assert public - listed == {"get_amp_supported_dtype"}  # which autocast asks a renamed backend


def test_a_jitted_function_is_refused_only_when_it_is_called(world):
    """torch's OpInfo database makes several when it is imported."""
    square = cuda.jiterator._create_jit_fn("template <typename T> T square(T x) { return x * x; }")
    with pytest.raises(NotImplementedError, match="cannot run on simcuda"):
        square(torch.ones(2, device="cuda"))
