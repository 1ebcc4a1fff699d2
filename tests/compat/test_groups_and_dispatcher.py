"""Each private part of torch behind the rank's own machinery still does what we use it for."""

import datetime

import pytest
import torch
import torch.distributed as dist

import harness
from harness._compat import autograd, cuda, dispatcher, dynamo, groups, settings

pytestmark = pytest.mark.ranks(2, device="cpu")


def test_the_tables_of_groups(world):
    before = groups.made_so_far()
    group = dist.new_group([1, 0])
    assert (groups.alive(), groups.made_so_far()) == ([dist.group.WORLD, group], before + 1)
    assert groups.ranks_of(group) == (0, 1)
    assert not (groups.is_fake(group) or groups.has_open_batch())
    assert groups.references_by_torch(group) >= 5
    dist.barrier()
    dist.destroy_process_group(group)
    assert (groups.ranks_of(group), groups.references_by_torch(group)) == (None, 0)


def test_a_groups_backend_and_its_works(world):
    group = dist.new_group(timeout=datetime.timedelta(hours=5))
    backend = groups.backend_for(group, torch.device("cpu"))
    assert backend.name() == groups.backends_of(group)[0].name() == "gloo"
    assert groups.backend_for(group, torch.device("meta")) is None
    taken_off = datetime.timedelta(hours=5) - groups.timeout_in(backend.options)
    if torch.__version__ < "2.16":
        assert not taken_off
    else:  # which counts the time that connecting took
        assert 0 <= taken_off.total_seconds() < 60
    groups.set_timeout_in(backend.options, datetime.timedelta(hours=6))
    assert groups.timeout_in(backend.options) == datetime.timedelta(hours=6)
    before = groups.calls_made(group)
    dist.barrier(group)
    assert groups.calls_made(group) == before + 1
    work = dist.irecv(torch.zeros(1)) if world.rank else dist.isend(torch.ones(1), 1)
    work.wait()
    assert world.rank == 0 or groups.source_of(work) == 0
    (future := torch.futures.Future()).set_result([])
    assert isinstance(future, groups.Future)
    assert groups.work_from_future(future).wait()


@pytest.mark.ranks(1, device="cpu", fresh=True)
def test_the_places_that_we_wrap_are_on_the_way():
    seen = []

    def noting(name):
        return lambda original, *args, **kwargs: seen.append(name) or original(*args, **kwargs)

    for name in ("new_group", "group_creation", "default_timeout", "timeout_changes"):
        getattr(groups, f"wrap_{name}")(noting(name))
    groups.wrap_batches(noting("start"), noting("end"))
    group = dist.new_group()
    set_timeout = getattr(dist, "set_timeout", dist.distributed_c10d._set_pg_timeout)
    set_timeout(datetime.timedelta(hours=1), group)
    with (
        pytest.raises(RuntimeError, match="Coalescing"),  # gloo has none
        dist._coalescing_manager(device=torch.device("cpu")),
    ):
        pass
    assert {*seen} == {"new_group", "group_creation", "default_timeout", "timeout_changes", "start"}
    assert {"ranks", "timeout", "use_local_synchronization"} <= {
        *groups.NEW_GROUP_SIGNATURE.parameters
    }


@pytest.mark.ranks(2, device="simcuda")
def test_dtensors_caches(world):
    from torch.distributed.tensor import Shard, _random, debug, rand

    rand(2, device_mesh=world.mesh(), placements=[Shard(0)]).relu()
    assert _random._rng_tracker is not None
    groups.forget_dtensor_seed()
    assert _random._rng_tracker is None
    groups.clear_dtensor_caches()
    assert debug._get_python_sharding_prop_cache_info().currsize == 0


@pytest.mark.ranks(1, device="cpu", fresh=True)
def test_the_dispatcher():
    op = dispatcher.op_named("aten::neg")
    assert dispatcher.arguments_of(op) == {"self": "Tensor"}
    assert "aten::neg" in dispatcher.op_names("aten")
    assert dispatcher.has_kernel("aten::neg", "CPU")
    assert "_c10d_functional::wait_tensor" in dispatcher.functional_waits()

    def twice(keys, tensor):
        return 2 * dispatcher.redispatcher(op)(keys & dispatcher.BELOW_BACKEND_SELECT, tensor)

    dispatcher.register("aten::neg", "BackendSelect", twice, with_keys=True)
    assert (-torch.ones(1), dispatcher.native("aten::neg")(torch.ones(1))) == (-2, -1)
    dispatcher.remove_kernels(dispatcher.library("aten"))
    assert -torch.ones(1) == -1


@pytest.mark.ranks(1, device="cpu", fresh=True)
def test_dynamo():
    def is_traced(x):
        return x + torch.compiler.is_compiling()

    def left_alone(x):
        return x + torch.compiler.is_compiling()

    dynamo.preload()
    dynamo.never_compile(left_alone.__code__)
    assert not dynamo.has_compiled()
    compiled = [torch.compile(each, backend="eager") for each in (is_traced, left_alone)]
    assert [each(torch.zeros(1)).item() for each in compiled] == [1, 0]
    assert dynamo.has_compiled()


@pytest.mark.ranks(1, device="cpu")
def test_what_autograd_keeps():
    x = torch.ones(2, requires_grad=True)
    optimizer = torch.optim.SGD([x])
    assert not (autograd.has_hooks(x) or autograd.has_hooks(optimizer))
    x.register_post_accumulate_grad_hook(print), optimizer.register_step_pre_hook(print)
    assert autograd.has_hooks(x) and autograd.has_hooks(optimizer)
    assert autograd.version_of(x.detach().add_(1)) == 1
    assert autograd.storage_id(x[1:]) == autograd.storage_id(x) != autograd.storage_id(x + 1)
    with torch.device("meta"), autograd.unobserved():
        assert torch.ones(1).is_cpu


@pytest.mark.ranks(1, device="cpu")
def test_the_hidden_settings():
    before = settings.read()
    with (
        torch.autograd.graph.save_on_cpu(),
        torch._dynamo.config.patch(verbose=True),
        torch.nn.modules.module.register_module_forward_hook(print),
        harness.watch_devices("cpu"),
    ):
        torch.device("meta").__enter__()
        changed = [name for name, value in settings.read().items() if value != before[name]]
        assert settings.restore({"torch's function modes": before["torch's function modes"]})
    assert len(changed) == 6, changed
    assert settings.read() == before


@pytest.mark.ranks(1, device="cuda")
def test_cublas_gives_its_workspaces_back(world):
    torch.ones(8, 8, device=world.device) @ torch.ones(8, 8, device=world.device)
    held = torch.cuda.memory_allocated()
    cuda.clear_cublas_workspaces()
    assert torch.cuda.memory_allocated() < held
