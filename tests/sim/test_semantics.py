"""The simulator is as strict as CUDA, and its tensors behave like any others."""

import copy
import io
import pickle
import re
import threading
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torchgen
from torch import nn

import harness
from harness.sim.ops import host_arguments

pytestmark = pytest.mark.ranks(2, device="simcuda")
on_gpus_too = pytest.mark.ranks(2, device=["simcuda", "cuda"])


def other_device(world):
    return torch.device(world.device.type, 1 - world.rank)


def in_thread(function):
    results = []
    thread = threading.Thread(target=lambda: results.append(function()))
    thread.start()
    thread.join()
    return results[0]


def test_a_rank_owns_its_device_and_tensors_are_plain(world):
    x = torch.arange(3.0, device=world.device) * 2
    assert (type(x), str(x.device), x.tolist()) == (torch.Tensor, f"cuda:{world.rank}", [0, 2, 4])
    assert torch.accelerator.current_device_index() == world.rank


@pytest.mark.ranks(2, device="cpu")
def test_cpu_ranks_have_no_simulator():
    assert torch._C._get_privateuse1_backend_name() == "privateuseone"


MIXES = {
    "add": lambda x, y: x + y,
    "in place": lambda x, y: x.add_(y),
    "into the other": lambda x, y: y.add_(x),
    "scalar written": lambda x, y: y[0].add_(x[0]),
    "out": lambda x, y: torch.neg(x, out=y),
    "cat": lambda x, y: torch.cat([x, y]),
    "stack of scalars": lambda x, y: torch.stack([x[0], y[0]]),
    "matmul": lambda x, y: x @ y,
    "mask": lambda x, y: x.masked_fill(y > 0, 0),
    "where": lambda x, y: torch.where(y > 0, x, x),
    "index_select": lambda x, y: x.index_select(0, y.long()),
    "scalar index": lambda x, y: x.index_select(0, y[0].long()),
    "embedding": lambda x, y: nn.functional.embedding(y.long(), x[:, None]),
    "indexed by the device": lambda x, y: y[x.long()],
    "assigned values": lambda x, y: x.index_put_((x.long(),), y),
    "equal": torch.equal,
    "foreach": lambda x, y: torch._foreach_add([x], [y]),
    "convolution": lambda x, y: nn.functional.conv1d(x[None, None], y[None, None]),
}


@pytest.mark.parametrize("name", MIXES)
def test_mixing_devices_raises_and_names_the_line(world, name):
    x = torch.ones(2, device=world.device)
    MIXES[name](x.clone(), x.clone())
    for elsewhere in ("cpu", other_device(world)):
        with pytest.raises(RuntimeError, match=r"same device") as caught:
            MIXES[name](x.clone(), x.to(elsewhere))
        assert f"{__file__}:" in str(caught.value)


@on_gpus_too
def test_what_cuda_allows_is_allowed(world):
    x = torch.tensor([1.0, 2.0], device=world.device)
    assert (x * torch.tensor(3.0)).tolist() == [3, 6]
    assert x[torch.tensor([1])].tolist() == x[torch.tensor([False, True])].tolist() == [2]
    x[torch.tensor([0])] = 5
    assert torch.zeros(2).copy_(x).tolist() == [5, 2]
    assert torch.zeros(2, device=other_device(world)).copy_(x).tolist() == [5, 2]
    norms = torch._foreach_norm([x, x.cpu()])
    assert [norm.device for norm in norms] == [world.device, torch.device("cpu")]
    with pytest.raises(RuntimeError, match="same device"):
        x * torch.tensor(3.0, device=other_device(world))


@pytest.mark.filterwarnings("ignore:Sparse CSR tensor support is in beta")
def test_refusals(world):
    with pytest.raises(TypeError, match=r"Tensor.cpu\(\)"):
        torch.ones(1, device=world.device).numpy()
    with pytest.raises(RuntimeError, match="there is no cuda:99"):
        torch.ones(1, device="cuda:99")
    with pytest.raises(NotImplementedError, match="cannot run on simcuda"):
        torch.eye(2, device=world.device).to_sparse_csr()


def test_collectives_refuse_the_cpu_and_other_ranks_devices(world):
    with pytest.raises(RuntimeError, match="accelerators only") as caught:
        dist.all_reduce(torch.ones(1))
    assert __file__ in str(caught.value)
    with pytest.raises(RuntimeError, match="accelerators only"):
        dist.all_reduce(torch.ones(1), group=dist.new_group())
    with pytest.raises(RuntimeError, match=f"this rank's device is {world.device}"):
        dist.all_reduce(torch.ones(1, device=other_device(world)))
    on_cpu = torch.ones(1)
    dist.all_reduce(on_cpu, group=dist.new_group(backend="gloo"))
    assert on_cpu.item() == 2


@pytest.mark.ranks(2, device="simcuda", backend="cpu:gloo,cuda:nccl")
def test_a_cpu_part_in_the_backend_admits_cpu_tensors(world):
    for device in ("cpu", world.device):
        x = torch.ones(1, device=device)
        dist.all_reduce(x)
        assert x.item() == 2


def test_overlapping_collectives_do_not_deadlock_on_the_gil(world):
    x = torch.zeros(4, device=world.device)
    for _ in range(500):
        dist.all_reduce(x.clone(), async_op=True).get_future()
        dist.all_reduce(x)
    assert x.tolist() == [0] * 4


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_all_gather_into_stacked_rows_works_as_on_nccl(world):
    rows = torch.empty(2, 3, device=world.device)
    dist.all_gather_into_tensor(rows, torch.full((3,), world.rank + 1.0, device=world.device))
    assert rows.tolist() == [[1, 1, 1], [2, 2, 2]]


def test_a_works_results_are_on_the_device(world):
    x = torch.ones(1, device=world.device)
    (result,) = dist.all_reduce(x, async_op=True).get_future().wait()
    assert (result.device, result.item(), result.data_ptr()) == (world.device, 2, x.data_ptr())


def test_a_bare_name_is_the_current_device_everywhere(world):
    name = "cuda"

    def devices():
        saved = io.BytesIO()
        torch.save(torch.ones(1), saved)
        saved.seek(0)
        made = [
            torch.ones(1, device=name),
            torch.tensor([1], device=name),
            torch.ones(1).to(name),
            torch.ones(1).to(name, torch.half),
            torch.ones_like(torch.ones(1), device=name),
            nn.Linear(1, 1).to(name).weight,
            torch.load(saved, map_location=name),
        ]
        return {tensor.device for tensor in made}

    in_hook = []
    leaf = torch.ones(1, device=name, requires_grad=True)
    leaf.register_hook(lambda gradient: in_hook.append(devices()))
    leaf.sum().backward()
    assert devices() == in_hook[0] == {world.device}
    assert in_thread(devices) == {torch.device("cuda:0")}  # where CUDA starts every thread
    with torch.cuda.device(other_device(world)):
        assert devices() == {other_device(world)}


def test_new_memory_holds_nan(world):
    x = torch.ones(2, device=world.device)
    freed = x.clone()
    freed.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="It was freed"):
        freed + 1
    freed.untyped_storage().resize_(8)
    fresh = [
        torch.empty(2, device=world.device, dtype=torch.bfloat16),
        torch.empty_strided((2,), (2,), device=world.device),
        torch.empty_like(x),
        x.new_empty(2),
        x.clone().resize_(4)[2:],
        nn.Linear(2, 1, device="meta").to_empty(device=world.device).weight,
        freed,
    ]
    assert [bool(tensor.isnan().all()) for tensor in fresh] == [True] * len(fresh)
    assert x.new_empty(1, dtype=torch.int64).item() == 2**63 - 1


def test_views_alias_and_survive_a_resize(world):
    x = torch.zeros(2, 2, device=world.device)
    column = x[:, 1]
    column += 1
    x.view(torch.int32)[0, 0] = 0x40000000
    assert x.tolist() == [[2, 1], [0, 1]]
    x.resize_(1000).fill_(7)
    assert column.tolist() == [7, 7]
    assert column.data_ptr() == x.data_ptr() + 4
    assert torch.add(column, 1, out=x.new_empty(0)).tolist() == [8, 8]


class Failing(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: gradient + torch.ones(2))


@on_gpus_too
def test_an_exception_in_backward_is_an_ordinary_one(world):
    x = torch.ones(2, device=world.device, requires_grad=True)
    y = x * 2
    y.register_hook(lambda gradient: {}["missing"])
    with pytest.raises(KeyError, match="missing"):
        y.sum().backward()
    with pytest.raises(RuntimeError, match="same device"):
        torch.autograd.grad(Failing.apply(x).sum(), x)
    assert in_thread(lambda: torch.autograd.grad((x * 3).sum(), x))[0].tolist() == [3, 3]


def test_copying_saving_and_loading(world):
    x = torch.arange(4.0, device=world.device)
    saved = io.BytesIO()
    torch.save([x, x[2:]], saved)
    loaded = torch.load(io.BytesIO(saved.getvalue()))
    for whole, part in (loaded, copy.deepcopy([x, x[2:]])):
        part += 1
        assert (whole.device, whole.tolist()) == (world.device, [0, 1, 3, 4])
    assert pickle.loads(pickle.dumps(x)).device == world.device
    renamed = torch.load(io.BytesIO(saved.getvalue()), map_location={f"cuda:{world.rank}": "cpu"})
    harness.assert_on_device(renamed, "cpu")
    for place in ("cpu", "cuda:0"):
        moved, _ = torch.load(io.BytesIO(saved.getvalue()), map_location=place)
        assert (str(moved.device), moved.tolist()) == (place, [0, 1, 2, 3])


@on_gpus_too
def test_conjugate_and_negative_views(world):
    z = torch.tensor([[1 + 2j, 3j], [2, 1 - 1j]])
    for op in (lambda t: t.conj() @ t, lambda t: t.conj().imag * 2, lambda t: t.mH.clone()):
        harness.assert_matches(op(z.to(world.device)), op(z))


@on_gpus_too
def test_random_numbers_come_from_the_devices_own_generator(world):
    torch.manual_seed(1)
    cpu_state, state = torch.get_rng_state(), torch.cuda.get_rng_state()
    first, second = (torch.rand(4, device=world.device) for _ in range(2))
    assert state.shape == (16,)
    assert torch.equal(torch.get_rng_state(), cpu_state)
    assert first.tolist() not in (second.tolist(), torch.rand(4).tolist())
    torch.cuda.set_rng_state(state)
    assert torch.equal(torch.rand(4, device=world.device), first)
    generator = torch.Generator(world.device.type).manual_seed(1)
    assert isinstance(generator, torch.Generator)
    assert torch.equal(torch.rand(4, device=world.device, generator=generator), first)
    with pytest.raises(RuntimeError, match="device type for generator"):
        torch.rand(4, device=world.device, generator=torch.Generator())
    with pytest.raises(RuntimeError, match="device type for generator"):
        torch.randperm(4, generator=generator)


@on_gpus_too
@pytest.mark.parametrize("by_its_type", [True, False])
def test_autocast_follows_cudas_lists(world, by_its_type):
    name = world.device.type if by_its_type else "cuda"
    layer, x = nn.Linear(2, 2).cuda(), torch.ones(1, 2).cuda()
    with torch.autocast(name, dtype=torch.bfloat16):
        assert torch.is_autocast_enabled(name)
        y = layer(x)
        dtypes = [y, y.relu(), y.softmax(-1), y.sum(dtype=torch.half), torch.addcmul(y, x, x)]
        assert (x.cpu() @ x.cpu().T).dtype is torch.float32
        with pytest.raises(RuntimeError, match="unsafe to autocast"):
            nn.functional.binary_cross_entropy(x, x)
    low, full = torch.bfloat16, torch.float32
    assert [each.dtype for each in dtypes] == [low, low, full, torch.half, full]
    y.sum().backward()
    assert layer.weight.grad.dtype is full
    with torch.autocast("cpu"):
        assert layer(x).dtype is full


def test_every_op_that_cuda_autocasts_has_a_policy():
    from harness.sim.torch_api import autocast

    assert set(autocast.autocast_ops().values()) - set(autocast.POLICIES) == set()


def test_code_that_says_cuda(world):
    x = torch.ones(250).cuda()
    assert (x.device, x.is_cuda, x.cpu().is_cuda) == (world.device, True, False)
    assert torch.cuda.is_available()
    assert (torch.cuda.device_count(), torch.cuda.current_device()) == (2, world.rank)
    assert (
        torch.ones(1, device="cuda:0").device
        == torch.ones(1).cuda(0).device
        == torch.device("cuda:0")
    )
    harness.assert_on_device(x, "cuda")

    side, (start, end) = torch.cuda.Stream(), (torch.cuda.Event(enable_timing=True) for _ in "ab")
    start.record()
    with torch.cuda.stream(side):
        assert torch.cuda.current_stream() == side
        x.record_stream(side)
    torch.cuda.current_stream().wait_stream(side)
    end.record()
    torch.cuda.synchronize()
    assert start.elapsed_time(end) > 0

    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    assert (x + 1).numel() == 250
    assert (torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()) == (
        before,
        before + 1024,
    )
    assert torch.ones(1).pin_memory().is_pinned() and not torch.ones(1).is_pinned()


@pytest.mark.parametrize("turn", range(2))
@on_gpus_too
def test_the_current_device_is_reset_between_tests(world, turn):
    assert torch.cuda.current_device() == world.rank
    torch.cuda.set_device(other_device(world))


@on_gpus_too
def test_a_hard_coded_device_passes_on_rank_0_only(world):
    try:
        torch.ones(1, device=world.device) + torch.ones(1, device="cuda:0")
    except RuntimeError:
        passed = False
    else:
        passed = True
    assert world.gather(passed) == [True, False]


@pytest.mark.ranks(2, device="simcuda", init=False)
def test_a_script_written_for_nccl(world):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import FullyShardedDataParallel

    device = torch.device("cuda", world.rank)
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", device_id=device)
    mesh = init_device_mesh("cuda", (1, 2))
    model = FullyShardedDataParallel(nn.Linear(2, 2), mesh.get_group(1), device_id=device)
    scaler = torch.amp.GradScaler("cuda", init_scale=4.0)
    scaler.scale(model(torch.ones(1, 2, device=device)).sum()).backward()
    assert [set(p.grad.tolist()) for p in model.parameters()] == [{4.0}]
    dist.barrier()
    with pytest.raises(RuntimeError, match="accelerators only"):
        dist.all_reduce(torch.ones(1))
    dist.destroy_process_group()


@pytest.mark.ranks(2, device=["simcuda", "cuda"], verify=True)
def test_tags_are_ignored_as_on_nccl(world):
    first, second = (torch.tensor([value], device=world.device) for value in (1, 2))
    if world.rank == 0:
        dist.send(first, 1, tag=1), dist.send(second, 1, tag=2)
    else:
        dist.recv(second, 0, tag=2), dist.recv(first, 0, tag=1)
        assert (first.item(), second.item()) == (2, 1)


@pytest.mark.ranks(2, device=["simcuda", "cuda"], verify=True)
def test_what_cuda_has_and_the_cpu_lacks(world):
    assert dist.is_nccl_available()
    experts = torch.tensor([0, 2, 2], device=world.device)
    assert torch.histc(experts, bins=3, min=0, max=2).tolist() == [1, 0, 2]
    small = torch.full((1,), world.rank + 1.0, device=world.device).to(torch.float8_e4m3fn)
    dist.all_gather(everyone := [torch.empty_like(small) for _ in range(2)], small)
    assert [each.float().item() for each in everyone] == [1, 2]


# Each takes a vector on the device, and a 0-dim tensor.
REFUSE_CPU_SCALARS = {
    "clamp": lambda x, s: x.clamp(min=s),
    "clamp_max_": lambda x, s: x.clamp_max_(s),
    "masked_select": lambda x, s: x.masked_select(s > 0),
    "masked_fill's mask": lambda x, s: x.masked_fill(s > 0, 1),
    "equal": lambda x, s: torch.equal(x[0], s),
    "searchsorted": torch.searchsorted,
    "bucketize": lambda x, s: torch.bucketize(s, x),
    "isin": torch.isin,
    "complex": torch.complex,
    "polar": torch.polar,
    "scatter": lambda x, s: x.scatter(0, x[0].long(), s),
    "logaddexp": torch.logaddexp,
    "gcd": lambda x, s: torch.gcd(x.long(), s.long()),
    "addcdiv": lambda x, s: x.addcdiv(x, s),
    "addcmul's first factor": lambda x, s: x.addcmul(s, x),
    "lerp's end": lambda x, s: x.lerp(s, 0.5),
    "mse_loss": lambda x, s: nn.functional.mse_loss(x[0], s),
    "foreach": lambda x, s: torch._foreach_clamp_min([x], [s]),
}
TAKE_CPU_SCALARS = {
    "arithmetic": lambda x, s: (s - x) / s % s + s**x + x**s,
    "in place": lambda x, s: x.mul_(s),
    "comparison": lambda x, s: (x > s) & (s > 0),
    "shift": lambda x, s: x.long() << s.long(),
    "maximum": torch.maximum,
    "where": lambda x, s: torch.where(s > 0, x, s),
    "masked_fill": lambda x, s: x.masked_fill(x > 1, s),
    "index_fill": lambda x, s: x.index_fill(0, x[:1].long(), s),
    "assignment": lambda x, s: x.index_put((x > 1,), s),
    "lerp's weight": lambda x, s: x.lerp(x * 2, s),
    "addcmul's second factor": lambda x, s: x.addcmul(x, s),
    "foreach": lambda x, s: torch._foreach_mul([x], s)[0],
    "select_scatter": lambda x, s: x.select_scatter(s, 0, 0),
    "pos_weight": lambda x, s: nn.functional.binary_cross_entropy_with_logits(x, x, pos_weight=s),
}


@pytest.mark.ranks(1, device=["simcuda", "cuda"])
def test_only_some_ops_take_a_cpu_scalar(world):
    def attempt(op, device, scalar_device):
        try:
            return op(torch.tensor([1.0, 2.0], device=device), torch.tensor(3.0).to(scalar_device))
        except RuntimeError:
            return None

    for name, op in REFUSE_CPU_SCALARS.items():
        assert attempt(op, world.device, world.device) is not None, name
        assert attempt(op, world.device, "cpu") is None, name
    for name, op in TAKE_CPU_SCALARS.items():
        mixed = attempt(op, world.device, "cpu")
        assert mixed is not None, name
        assert mixed.device == world.device, name
        torch.testing.assert_close(mixed.cpu(), attempt(op, "cpu", "cpu"))


@pytest.mark.ranks(1, device="cpu")
def test_no_op_takes_a_cpu_scalar_where_torch_generates_a_device_check():
    source = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
    unused = {(op, name) for op, names in host_arguments.SCALARS.items() for name in names}
    for entry in source.read_text().split("\n- func: ")[1:]:
        op, _, signature = entry.partition("\n")[0].partition("(")
        tensors = re.findall(r"Tensor\S* (\w+)", signature.partition(") ->")[0])
        taken = {(host_arguments.family(op), name) for name in tensors}
        unused -= taken
        is_on_cuda = re.search(r"\n    [\w, ]*\bCUDA\b|structured_delegate", entry)
        is_binary = len(set(tensors) - {"out"}) > 1
        if (
            is_on_cuda
            and is_binary
            and any(host_arguments.takes_scalar(f"aten::{op}", name) for name in tensors)
        ):
            assert "device_check: NoCheck" in entry, op
    assert not unused
