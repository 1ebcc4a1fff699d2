"""How many of torch's ops give the CPU's values when simulated, over their float32 OpInfo samples.

Run it with: python benchmarks/sim_op_coverage.py [samples per op] [--device simcuda]
It is outside the package because it imports torch.testing._internal.
"""

import argparse
import collections
import copy
import itertools
import sys
import warnings
from unittest import mock

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map

from harness import devices
from harness.sim import generators, machine

RANDOM = "random, and equal to the CPU when given its stream of numbers"
UNINITIALISED = "not counted, since they have no values"
# CUDA wants these on the CPU too.
HOST_ARGUMENTS = {"tensor_split": (1,)}


def to_sim(value):
    if isinstance(value, torch.Tensor) and value.layout is torch.strided:
        # The whole storage, since as_strided and its like look outside the view.
        moved = torch.empty(0, dtype=value.dtype, device=machine.TYPE)
        storage = value.untyped_storage().to(device=moved.device)
        moved.set_(storage, value.storage_offset(), value.shape, value.stride())
        return moved.conj() if value.is_conj() else moved
    if isinstance(value, torch.Tensor):
        return value.to(machine.TYPE)
    is_cpu = isinstance(value, str | torch.device) and str(value) == "cpu"
    return machine.TYPE if is_cpu else value


def snapshot(value):
    is_plain = isinstance(value, torch.Tensor) and value.layout is torch.strided
    return copy.deepcopy(value.detach()) if is_plain else value


def call(op, args, kwargs):
    torch.manual_seed(0)
    return op(*args, **kwargs)


def compare(op, sample):
    """None if sim agrees, False if the CPU cannot run the sample, and otherwise the reason."""
    args = [sample.input, *sample.args]
    keep = HOST_ARGUMENTS.get(op.name, ())
    originals = tree_map(snapshot, args)  # some ops write to their inputs

    def on_sim():
        moved = [arg if i in keep else tree_map(to_sim, arg) for i, arg in enumerate(originals)]
        return call(op, moved, tree_map(to_sim, sample.kwargs))

    try:
        expected = call(op, args, sample.kwargs)
    except Exception:
        return False
    try:
        actual = on_sim()
    except Exception as raised:
        return f"raises {type(raised).__name__}: {str(raised).splitlines()[0][:110]}"
    if agree(actual, expected):
        return None
    if "empty" in op.name:
        return UNINITIALISED
    # Random ops are checked too, by lending sim the CPU's stream of numbers.
    with mock.patch.object(
        generators, "run_seeded", lambda op, _, args, kwargs: op(*args, **kwargs)
    ):
        return RANDOM if agree(on_sim(), expected) else "WRONG VALUES"


def agree(actual, expected):
    sides = (
        [each for each in tree_leaves(side) if each is not None] for side in (actual, expected)
    )
    try:
        torch.testing.assert_close(*sides, equal_nan=True, check_device=False)
    except AssertionError:
        return False
    return True


def main(limit, kind):
    warnings.simplefilter("ignore")
    devices.named(kind).set_up(1, devices.Seat(1, 2, 1, 2), has_group=True)
    verdicts = {}
    for op in op_db:
        if torch.float32 in op.supported_dtypes("cpu"):
            samples = itertools.islice(op.sample_inputs("cpu", torch.float32), limit)
            results = [result for s in samples if (result := compare(op, s)) is not False]
            if results:
                name = ".".join(filter(None, (op.name, op.variant_test_name)))
                verdicts[name] = next(filter(None, results), None)
    by_reason = collections.defaultdict(list)
    for name, reason in verdicts.items():
        by_reason[reason].append(name)
    total = len(verdicts) - len(by_reason[UNINITIALISED])
    same = len(by_reason.pop(None))
    print(f"torch {torch.__version__}, {kind}: {same} of {total} ops", end=" ")
    print(f"({same / total:.1%}) give the CPU's values on every sample")
    for reason, names in by_reason.items():
        print(f"{reason} ({len(names)}): {', '.join(names)}")
    return "WRONG VALUES" in by_reason or same < 0.95 * total


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("limit", nargs="?", type=int, help="samples per op")
    parser.add_argument("--device", choices=("sim", "simcuda"), default="sim")
    arguments = parser.parse_args()
    sys.exit(main(arguments.limit, arguments.device))
