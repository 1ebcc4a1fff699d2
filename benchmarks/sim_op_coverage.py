"""Hold the simulator's ops against torch's OpInfo database, which knows CUDA's dtypes for each.

Run it with: python benchmarks/sim_op_coverage.py [dtypes | values | table] [--only NAME,NAME]
  dtypes  counts the pairs of op and dtype on which simcuda and CUDA disagree
  values  counts the ops that give the CPU's values on their float32 samples
  table   writes harness/sim/ops/rules/dtypes.json
It is outside the package because it imports torch.testing._internal.
"""

import argparse
import collections
import copy
import itertools
import json
import sys
import warnings
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves, tree_map

from harness import devices
from harness._compat.dispatcher import op_names
from harness.sim.machine import machine
from harness.sim.ops import generators, host_arguments
from harness.sim.ops.rules import dtypes

SAMPLES = 40  # of each pair. A disagreement is confirmed if they all show it.
DTYPES = [
    *(torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.bool, torch.uint8),
    *(torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.complex32, torch.complex64, torch.complex128),
]
# The names in CUDA's errors, where they are not the op's own. Its library's strings hold them.
KERNELS = {
    **dict.fromkeys(("mm", "addmm", "addbmm"), "addmm_cuda"),
    **dict.fromkeys(("bmm", "baddbmm", "_trilinear"), "baddbmm_cuda"),
    **dict.fromkeys(("mv", "addmv"), "addmv_impl_cuda"),
    **{op: f"{op}_cuda" for op in ("angle", "igamma", "igammac")},
    **{op: f"{op}_out_cuda_frame" for op in ("avg_pool2d", "max_pool2d_with_indices")},
    **{op: f"{op}_out_frame" for op in ("upsample_bilinear2d", "upsample_bicubic2d")},
    "_upsample_bilinear2d_aa": "upsample_bilinear2d_out_frame",
    "_upsample_bicubic2d_aa": "upsample_bilinear2d_out_frame",
    "avg_pool3d": "avg_pool3d_out_cuda",
    "convolution": "slow_conv2d_cuda",
    "max_pool3d_with_indices": "max_pool3d_with_indices_out_frame",
    "native_dropout_backward": "masked_scale",
    "scatter_reduce": "cuda_scatter_gather_base_kernel_func",
    "vdot": "dot",
}
# OpInfo has no entry for the second of each, whose kernels come from the first one's template.
TWINS = {
    "_upsample_bilinear2d_aa": "_upsample_bicubic2d_aa",
    "_upsample_bilinear2d_aa_backward": "_upsample_bicubic2d_aa_backward",
}
RANDOM = "random, and equal to the CPU when given its stream of numbers"
UNINITIALISED = "not counted, since they have no values"
HOST_ARGUMENTS = {"tensor_split": (1,)}  # CUDA wants these on the CPU too


def is_trusted(op):
    """Whether torch's own CI holds this op's list of dtypes against a GPU."""
    excuses = (each for each in op.decorators if getattr(each, "test_name", "") == "test_dtypes")
    return not op.name.startswith("jiterator") and not any(
        each.device_type in (None, "cuda") and each.active_if for each in excuses
    )


def samples_of(op, dtype):
    wants_grad = op.supports_autograd and (dtype.is_floating_point or dtype.is_complex)
    machine.late_errors.clear()
    torch.manual_seed(0)
    try:
        made = op.sample_inputs("cuda", dtype, wants_grad, set_seed=False)
        samples = list(itertools.islice(made, 500))
    except Exception:
        return []
    # A tiny input may never reach the kernel, so those come last.
    samples.sort(key=lambda each: torch.is_tensor(each.input) and each.input.numel() <= 1)
    return samples[:SAMPLES]


def attempt(op, sample):
    """Whether forward ran, and whether backward did, which is None if there is nothing to run."""
    machine.late_errors.clear()
    try:
        result = op(sample.input, *sample.args, **sample.kwargs)
    except Exception:
        return False, None
    try:
        outputs = tree_leaves(sample.output_process_fn_grad(result))
        output = next((t for t in outputs if torch.is_tensor(t) and t.requires_grad), None)
        if output is None:
            return True, None
        output.backward(torch.ones_like(output))
    except Exception:
        return True, False
    return True, True


def pairs(ops):
    """Each op and dtype, whether CUDA has it, and samples. As in torch, complex32 is optional."""
    for op, dtype in itertools.product(ops, DTYPES):
        has = dtype in op.supported_dtypes("cuda")
        if (has or dtype is not torch.complex32) and (samples := samples_of(op, dtype)):
            yield op, dtype, has, samples


def count_disagreements(ops):
    totals, confirmed = collections.Counter(), collections.defaultdict(list)
    for op, dtype, has, samples in pairs(filter(is_trusted, ops)):
        runs = [attempt(op, samples[0])]
        has_backward = dtype in op.supported_backward_dtypes("cuda") if has else None
        for at, (phase, expected) in enumerate([("forward", has), ("backward", has_backward)]):
            if expected is None or runs[0][at] is None:
                continue
            kind = f"{phase} false {'alarms' if expected else 'passes'}"
            totals[kind] += 1
            if runs[0][at] != expected:
                runs += [attempt(op, each) for each in samples[len(runs) :]]
                if all(run[at] != expected for run in runs):
                    confirmed[kind].append(f"{op.full_name} {dtypes.name_of(dtype)}")
    for kind, total in sorted(totals.items()):
        print(f"{kind}: {len(confirmed[kind])} of {total}", *confirmed[kind], sep="\n  ")
    return any(len(found) >= 10 for found in confirmed.values())


def write_table(ops):
    """Run every sample without the table, and see which aten ops the disagreements come from."""
    calls, errors, widenings = set(), set(), set()

    def record(name, compute, /, *args, **kwargs):
        case = dtypes.case_of(name, args)
        calls.add(case := case if case[1] and dtypes.launches_a_dense_kernel(args) else None)
        try:
            return compute(*args, **kwargs)
        except RuntimeError as error:
            errors.add(case)
            if not has or (lacking := dtypes.lacking_in(error)) is None:
                raise
        widenings.add((name, dtypes.name_of(lacking)))
        return dtypes.widened(lacking, compute, args, kwargs)

    dtypes.REFUSING.clear()
    dtypes.SUPPLYING.update(dict.fromkeys(map(host_arguments.family, op_names("aten")), record))
    has = False
    innocent, cpu_lacks, passing, failing = {None}, set(), [], set()
    for op, dtype, has, samples in pairs(ops):
        found = []
        errors.clear()
        for sample in samples:
            calls.clear()
            widenings.clear()
            forward, backward = attempt(op, sample)
            found.append((forward, set(calls)))
            if has:
                innocent |= calls
                if forward and (backward is None or dtype in op.supported_backward_dtypes("cuda")):
                    cpu_lacks |= widenings
        if not has and is_trusted(op):
            if all(forward for forward, _ in found):
                passing += [cases for _, cases in found]
            failing |= errors
        has = False  # while the next samples are made
    # An op is to blame where it is a sample's only step that no supported sample takes.
    lacks = {case for cases in passing if len(cases - innocent) == 1 for case in cases - innocent}
    # Where the CPU's kernel for such an op fails too, the error should have CUDA's words.
    lacks |= {case for case in failing - innocent if case[0] in dict(lacks)}
    refused = [row.partition(":")[0] for row in by_row(lacks)]
    table = {
        "torch": torch.__version__.partition("+")[0],
        "cuda lacks": by_row(lacks),
        "cpu lacks": by_row(cpu_lacks),
        "words": {op: words_for(op) for op in refused},
    }
    dtypes.TABLE.write_text(json.dumps(table, indent=2) + "\n")


def by_row(cases):
    rows = collections.defaultdict(list)
    for row, name in sorted(cases | {(TWINS[row], name) for row, name in cases if row in TWINS}):
        rows[row].append(name)
    return {row: " ".join(names) for row, names in rows.items()}


def words_for(op):
    if "histogram" in op:  # which has no kernel at all
        return f"Could not run 'aten::{op}' with arguments from the 'CUDA' backend"
    return f"\"{KERNELS.get(op, op)}\" not implemented for '{{}}'"


def to_sim(value):
    if isinstance(value, torch.Tensor) and value.layout is torch.strided:
        # The whole storage, since as_strided and its like look outside the view.
        moved = torch.empty(0, dtype=value.dtype, device="cuda")
        storage = value.untyped_storage().to(device=moved.device)
        moved.set_(storage, value.storage_offset(), value.shape, value.stride())
        return moved.conj() if value.is_conj() else moved
    if isinstance(value, torch.Tensor):
        return value.to("cuda")
    is_cpu = isinstance(value, str | torch.device) and str(value) == "cpu"
    return "cuda" if is_cpu else value


def snapshot(value):
    is_plain = isinstance(value, torch.Tensor) and value.layout is torch.strided
    return copy.deepcopy(value.detach()) if is_plain else value


def call(op, args, kwargs):
    machine.late_errors.clear()
    torch.manual_seed(0)
    return op(*args, **kwargs)


def compare(op, sample):
    """None if simcuda agrees, False if the CPU cannot run the sample, and otherwise the reason."""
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
    # Random ops are checked too, by lending simcuda the CPU's stream of numbers.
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


def compare_values(ops):
    verdicts = {}
    for op in ops:
        if torch.float32 in op.supported_dtypes("cpu"):
            samples = op.sample_inputs("cpu", torch.float32)
            results = [result for s in samples if (result := compare(op, s)) is not False]
            if results:
                verdicts[op.full_name] = next(filter(None, results), None)
    by_reason = collections.defaultdict(list)
    for name, reason in verdicts.items():
        by_reason[reason].append(name)
    total = len(verdicts) - len(by_reason[UNINITIALISED])
    same = len(by_reason.pop(None))
    print(f"{same} of {total} ops", end=" ")
    print(f"({same / total:.1%}) give the CPU's values on every sample")
    for reason, names in by_reason.items():
        print(f"{reason} ({len(names)}): {', '.join(names)}")
    return "WRONG VALUES" in by_reason or same < 0.95 * total


def main():
    tasks = {"dtypes": count_disagreements, "values": compare_values, "table": write_table}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", nargs="?", choices=tasks, default="dtypes")
    parser.add_argument("--only", type=lambda names: names.split(","))
    arguments = parser.parse_args()
    if arguments.only and arguments.task == "table":
        parser.error("the table needs every op")
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    devices.named("simcuda").set_up(0, devices.Seat(0, 1, 0, 1), has_group=True)
    # The database asks about the GPU as it is imported, and a real CUDA build has cuDNN.
    from torch.testing._internal import common_cuda

    common_cuda.TEST_CUDNN = True
    from torch.testing._internal.common_methods_invocations import op_db

    print(f"torch {torch.__version__}")
    ops = [op for op in op_db if not arguments.only or op.full_name in arguments.only]
    return tasks[arguments.task](ops)


if __name__ == "__main__":
    sys.exit(main())
