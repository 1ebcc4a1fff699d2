"""Is the sharpness that check_training reports true, and does it raise false alarms?

For each model, style and dtype it checks the correct twin under many seeds. Under the first few it
then scales one parameter's gradient by the reported figure, which must be caught.

Run it with: python benchmarks/sharpness.py [--seeds 200] [--seeded 10] [--only bfloat16]
"""

import argparse
import statistics
import warnings

import torch
from measuring import print_table, verdict
from torch import nn
from torch.distributed import fsdp
from torch.distributed.tensor import parallel

import harness


def mlp():
    return nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 16))


def small_mlp():
    return nn.Sequential(nn.Linear(32, 8), nn.ReLU(), nn.Linear(8, 4))


def transformer():
    layer = nn.TransformerEncoderLayer(32, 4, 64, 0.0, "gelu", batch_first=True, norm_first=True)
    return nn.Sequential(layer, nn.Linear(32, 16))


def ddp(model, world, dtype):
    return nn.parallel.DistributedDataParallel(model)


def mixed_fsdp2(model, world, dtype):
    policy = fsdp.MixedPrecisionPolicy(param_dtype=dtype)
    return fsdp.fully_shard(model, mesh=world.mesh(), mp_policy=policy)


def tensor_parallel(model, world, dtype):
    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    return parallel.parallelize_module(model, world.mesh(), plan)


CASES = {
    "MLP, DDP": (mlp, ddp),
    "MLP, FSDP2 mixed precision": (mlp, mixed_fsdp2),
    "MLP, tensor parallel": (mlp, tensor_parallel),
    "Small ReLU MLP, DDP": (small_mlp, ddp),
    "Small ReLU MLP, FSDP2 mixed precision": (small_mlp, mixed_fsdp2),
    "Transformer, DDP": (transformer, ddp),
    "Transformer, FSDP2 mixed precision": (transformer, mixed_fsdp2),
}
DTYPES = "float32", "bfloat16", "float16"


def check(world, case, dtype, seed, name=None, factor=1.0):
    """The report, or the mismatch. The gradient of ``name`` is ``factor`` times too large."""
    build, parallelize = CASES[case]
    held = torch.float32 if parallelize is mixed_fsdp2 else dtype

    def optimizer(parameters):
        made = torch.optim.SGD(parameters, lr=0.01)
        if name:
            spoilt = dict(parameters.named())[name]
            made.register_step_pre_hook(lambda *_: scale(spoilt))
        return made

    def scale(parameter):
        parameter.grad *= factor

    world.seed = seed
    try:
        return harness.check_training(
            world,
            lambda: build().to(held),
            lambda model, world: parallelize(model, world, dtype),
            torch.randn(8, 4, 32, generator=torch.Generator().manual_seed(seed)).to(held),
            loss=lambda output: output.float().square().mean(),
            optimizer=optimizer,
            reference_optimizer=lambda parameters: torch.optim.SGD(parameters, lr=0.01),
            steps=2,
            split_batch=parallelize is not tensor_parallel,
        )
    except harness.TrainingMismatch as error:
        return error


def measure(world, case, dtype, seeds, seeded):
    warnings.simplefilter("ignore")
    figures, alarms, at_figure, at_target = [], [], [], []
    for seed in range(seeds):
        if isinstance(report := check(world, case, dtype, seed), Exception):
            alarms.append(f"{case}, {dtype}, seed {seed}: {report}")
            continue
        figures.append(report.sharpness)
        if seed < seeded:
            names = [*report.sharpness_by_gradient]
            name, sign = names[seed // 2 % len(names)], (-1) ** seed
            for size, caught in (report.sharpness_by_gradient[name], at_figure), (0.02, at_target):
                outcome = check(world, case, dtype, seed, name, 1 + sign * size)
                caught.append(isinstance(outcome, Exception) and outcome.name == name)
    return figures, alarms, at_figure, at_target


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=200, help="of each correct twin")
    parser.add_argument("--seeded", type=int, default=10, help="how many of them also get errors")
    parser.add_argument("--only", nargs="+", choices=DTYPES, default=DTYPES)
    given = parser.parse_args()
    rows = []
    for name in given.only:
        for case in CASES:
            arguments = case, getattr(torch, name), given.seeds, given.seeded
            figures, alarms, *caught = harness.run(measure, *arguments, world_size=2, timeout=3600)[
                0
            ]
            print(*alarms, sep="\n", end="\n" if alarms else "", flush=True)
            rows.append(
                (
                    name,
                    case,
                    f"{statistics.median(figures):.3%}",
                    f"{max(figures):.3%} (2%: {verdict(max(figures) <= 0.02)})",
                    *(f"{sum(each)} of {len(each)}" for each in caught),
                    f"{len(alarms)} of {given.seeds}",
                )
            )
    header = "Dtype", "Case", "Median figure", "Worst", "Caught at it", "At 2%", "False alarms"
    print_table(header, rows)


if __name__ == "__main__":
    main()
