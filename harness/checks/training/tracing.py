"""Finding the first module whose output differs, by running the failed step once more.

Hooks on every module would slow each check, and change what ``torch.compile`` sees. So they go on a
new sharded model, and only after a mismatch.
"""

import collections
import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn

from harness._compat.wrappers import wrapped_child
from harness.checks import differences, walk
from harness.checks.pieces import gathered, pieces_of
from harness.checks.training import shares
from harness.checks.training.comparison import aliases_of
from harness.checks.training.jitter import Jitter
from harness.checks.training.job import Job
from harness.checks.training.model_state import NamedPieces, merge_ranks
from harness.checks.training.noise import ModelCopies
from harness.checks.training.phases import BUFFER, PARAMETER
from harness.checks.training.recording import ShardedRun, StepRecord
from harness.checks.training.reference_run import Snapshot, StepInputs, Values
from harness.checks.training.transfer import Transfer

_NOISY_RUNS = 3


@dataclasses.dataclass
class _Trace:
    """One rank's modules' outputs in a step, and the state that the step began with."""

    start: StepRecord
    outputs: NamedPieces
    share: shares.Share | None

    def tensors(self) -> list[NamedPieces]:
        return [self.start.state[PARAMETER], self.start.state[BUFFER], self.outputs]


def first_module(
    run: ShardedRun, job: Job, step: int, transfer: Transfer
) -> tuple[str, str] | None:
    """Return the name of the first module whose output differs, and a line about it.

    ``run`` has taken the steps before. All ranks must call it.
    """
    start = run.record_state(step - 1, f"in step {step - 1}")
    start.state = {phase: start.state[phase] for phase in (PARAMETER, BUFFER)}
    outputs: Values = {}
    share = run.train(step, lambda: _tracing(run.model_state.prefixes(), outputs)).share_info.share
    own = _Trace(start, {name: pieces_of(value) for name, value in outputs.items()}, share)
    return transfer.on_rank_zero(
        [own], lambda traces: _compare(job, run.world.device, step, traces[0], transfer)
    )


@contextlib.contextmanager
def _tracing(prefixes: Mapping[nn.Module, str], outputs: Values) -> Iterator[None]:
    """Fills ``outputs``, in the order in which the modules return, under keys like ``0.up 1 2``.

    That is the module's name, which of its calls in one forward pass it was, and which tensor of
    its output. The passes over micro-batches are joined, as their rows are in the batch.
    """
    parts: dict[str, list[Tensor]] = collections.defaultdict(list)
    calls: collections.Counter[nn.Module] = collections.Counter()

    def after(module: nn.Module, arguments: object, output: object) -> None:
        calls[module] += 1
        for place, tensor in enumerate(walk.tensors_of(output)):
            if differences.is_inexact(tensor) and not tensor.is_meta:
                key = f"{prefixes[module].rstrip('.')} {calls[module]} {place}"
                parts[key].append(pieces_of(gathered(tensor))[0].values)
        if not prefixes[module]:
            calls.clear()

    with contextlib.ExitStack() as hooks:
        for module in prefixes:
            if not (wrapped_child(module) or isinstance(module, torch.jit.ScriptModule)):
                hooks.enter_context(module.register_forward_hook(torch.compiler.disable(after)))
        yield
    for key, own in parts.items():
        if len(own) == 1 or (own[0].ndim and len({each.shape[1:] for each in own}) == 1):
            outputs[key] = own[0] if len(own) == 1 else torch.cat(own)


def _compare(
    job: Job, device: torch.device, step: int, traces: Sequence[_Trace], transfer: Transfer
) -> tuple[str, str] | None:
    copies, declared = ModelCopies(job, device), traces[0].start.dtypes
    model = copies.ready_for(1, Snapshot({}, {}, []), declared).model
    held = (named for trace in traces for named in trace.start.state.values())
    start = Snapshot(transfer.wholes(merge_ranks(held, aliases_of(model))), {}, [])
    dtypes = {*declared}

    def trace_reference(jitter: Jitter | None) -> Values:
        run = copies.ready_for(step, start, declared)
        run.restore(start, with_optimizer_state=False)
        outputs: Values = {}
        with _tracing({each: name for name, each in run.model.named_modules()}, outputs):
            run.train(StepInputs(step), jitter, is_dry=True)
        dtypes.update(run.dtypes)
        copies.put_away(run)
        return outputs

    expected = trace_reference(None)
    rounding = differences.rounding_error(differences.coarsest(dtypes))
    noise = dict.fromkeys(expected, 0.0)
    for seed in range(_NOISY_RUNS):
        for key, value in trace_reference(Jitter(rounding, seed)).items():
            if key in expected and value.shape == expected[key].shape:
                noise[key] = max(noise[key], differences.largest(value - expected[key]))
    for key, wanted in expected.items():
        name = key.rsplit(" ", 2)[0]
        ours = {
            r: transfer.values(t.outputs[key][0]) for r, t in enumerate(traces) if key in t.outputs
        }
        ordinary = differences.largest(wanted[differences.non_outliers(wanted)])
        allowed = 2 * (noise[key] + rounding * ordinary)
        for rank, actual in ours.items():
            if _differs(actual, wanted, traces[rank].share, [*ours.values()], allowed):
                where = f"{name} ({type(model.get_submodule(name)).__name__}), on rank {rank}"
                if not name:
                    return name, "no submodule's output differs, so look at the model's own forward"
                return name, f"the first module whose output differs is {where}"
    return None


def _differs(
    actual: Tensor,
    whole: Tensor,
    share: shares.Share | None,
    of_all_ranks: Sequence[Tensor],
    allowed: float,
) -> bool:
    """Whether it can be laid against ``whole`` in some way, and matches in none.

    Inside a parallel block, a rank may rightly hold a slice of an output, or one term of a sum.
    """
    if share is None or actual.ndim != whole.ndim or (share.indices is not None and not whole.ndim):
        return False
    places = [share.select(whole, actual.shape)] if whole.ndim else [whole]
    if share.indices is not None and whole.shape[share.dim :][:1] == (share.total,):
        places.append(whole.index_select(share.dim, torch.tensor(share.indices, device="cpu")))
    candidates = [each for place in places if place is not None for each in _slices(place, actual)]
    versions = [actual]
    if len(of_all_ranks) > 1 and all(each.shape == actual.shape for each in of_all_ranks):
        versions.append(torch.stack([*map(differences.widen, of_all_ranks)]).sum(0))
    pairs = [(version, candidate) for version in versions for candidate in candidates]
    return bool(pairs) and all(differences.differing(*pair, allowed).any() for pair in pairs)


def _slices(whole: Tensor, local: Tensor) -> list[Tensor]:
    """The equal parts of ``whole``, along one dimension, that have the shape of ``local``."""
    dims = [dim for dim in range(whole.ndim) if whole.shape[dim] != local.shape[dim]]
    if len(dims) != 1 or not local.numel():
        return [] if dims else [whole]
    (dim,), parts = dims, whole.split(local.shape[dims[0]], dims[0])
    return [*parts] if whole.shape[dim] % local.shape[dim] == 0 else []
