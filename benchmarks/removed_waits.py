"""Takes each wait out of FSDP2 and out of the pipeline schedules, one at a time, on simcuda.

A wait is a line of torch that calls one of ``WAITS``. Its removal is caught if any of the programs
that reach that line then has a race. Run it with: python benchmarks/removed_waits.py
"""

import collections
import contextlib
import functools
import linecache
import logging
import os
import sys
import warnings
from unittest import mock

import torch
import torch.distributed as dist
from measuring import print_table
from torch import nn
from torch.distributed import fsdp, pipelining

import harness

PACKAGES = tuple(os.path.dirname(each.__file__) for each in (fsdp, pipelining))
WAITS = {
    "Stream": ("wait_stream", "wait_event", "synchronize"),
    "Event": ("wait", "synchronize"),
    "Work": ("wait",),
}


def layers():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(8, 8) for _ in range(4))).cuda()


def sharded(world, *, hybrid=False, accumulate=1, adjust=None, before_step=None, **options):
    mesh = world.mesh(2, 2, names=("replicas", "shards")) if hybrid else world.mesh()
    model = layers()
    for module in (*model, model):
        fsdp.fully_shard(module, mesh=mesh, **options)
    if adjust is not None:
        adjust(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(2):
        for _ in range(accumulate):
            model(torch.ones(4, 8, device="cuda")).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        if before_step is not None:
            before_step(model)


def prefetch(model):
    for at, layer in enumerate(model):
        layer.set_modules_to_forward_prefetch(list(model)[at + 1 : at + 3])


def prefetch_by_async_calls(model):
    prefetch(model)
    model._set_unshard_async_op(True)


def hook_the_reduction(model):
    for layer in model:
        layer.set_all_reduce_hook(torch.Tensor.neg_, stream=torch.cuda.Stream())


def unshard_early(model):
    model[0].unshard(async_op=True)


def mark_the_optimizers_end(model):
    model.set_post_optim_event(torch.cuda.current_stream().record_event())


def pipeline(world, name):
    model, is_looped = layers(), name.startswith("Interleaved")
    count = 4 if is_looped else 2
    own = range(world.rank, count, 2)
    stages = [pipelining.PipelineStage(model[at], at, count, world.device) for at in own]
    kind = getattr(pipelining, f"Schedule{name}")
    schedule = kind(stages if is_looped else stages[0], 4, loss_fn=nn.functional.mse_loss)
    for _ in range(2):
        batch = torch.ones(8, 8, device="cuda")
        schedule.step(batch) if world.rank == 0 else schedule.step(target=batch)


BF16 = fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32)
PROGRAMS = [
    (2, sharded),
    (2, functools.partial(sharded, adjust=prefetch, accumulate=2, mp_policy=BF16)),
    (2, functools.partial(sharded, adjust=prefetch_by_async_calls)),
    (2, functools.partial(sharded, adjust=hook_the_reduction)),
    (2, functools.partial(sharded, before_step=unshard_early)),
    (2, functools.partial(sharded, before_step=mark_the_optimizers_end)),
    (2, functools.partial(sharded, offload_policy=fsdp.CPUOffloadPolicy())),
    (4, functools.partial(sharded, hybrid=True, mp_policy=BF16)),
    (4, functools.partial(sharded, reshard_after_forward=2)),
    *((2, functools.partial(pipeline, name=name)) for name in ("GPipe", "1F1B", "Interleaved1F1B")),
]


def run_without(world, program, removed):
    """Returns the waits that the program has reached."""
    reached = set()
    logging.disable()  # a schedule that fails prints itself in full

    def unless_removed(original):
        def wait(*args, **kwargs):
            frame = sys._getframe(1)
            if frame.f_code.co_filename.startswith(PACKAGES):
                if frame.f_code.co_name == "_wait_batch_p2p":  # which all schedules share
                    frame = frame.f_back
                reached.add(line := (frame.f_code.co_filename, frame.f_lineno))
                if line == removed:
                    return None
            return original(*args, **kwargs)

        return wait

    owners = {"Stream": torch.Stream, "Event": torch.Event, "Work": dist.Work}
    with contextlib.ExitStack() as stack, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for kind, owner in owners.items():
            for name in WAITS[kind]:
                replacement = unless_removed(getattr(owner, name))
                stack.enter_context(mock.patch.object(owner, name, replacement))
        program(world)
    return reached


def run(size, program, removed=None):
    return harness.run(run_without, program, removed, world_size=size, device="simcuda")


def verdict_without(line, programs):
    for size, program in programs:
        try:
            run(size, program, line)
        except harness.StreamRace as race:
            return str(race).split("allow_hazards=['")[1].split("'")[0]
        except harness.HarnessError as error:
            return f"no race, but {type(error).__name__}"
    return "no race"


def main():
    programs = collections.defaultdict(list)
    for size, program in PROGRAMS:
        for line in set().union(*run(size, program)):
            programs[line].append((size, program))
    rows = []
    for line in sorted(programs):
        place = f"{os.path.basename(line[0])}:{line[1]}"
        code = linecache.getline(*line).strip()[:70]
        rows.append((place, f"`{code}`", verdict_without(line, programs[line])))
    print_table(("Wait", "Line", "Without it"), rows)
    caught = sum(not verdict.startswith("no race") for *_, verdict in rows)
    print(f"{caught} of {len(rows)} removals are caught.")


if __name__ == "__main__":
    main()
