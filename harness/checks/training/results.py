"""Comparing what the ranks computed from their shares: outputs, loss and the input's gradient."""

import functools
import math
from collections.abc import Sequence

from torch import Tensor

from harness.checks.pieces import Whole
from harness.checks.training import inputs, shares
from harness.checks.training.judge import Judge
from harness.checks.training.phases import GRADIENT, LOSS, OUTPUT, label
from harness.checks.training.recording import StepRecord
from harness.checks.training.reference_run import Key
from harness.checks.training.report import INPUT_SCALE
from harness.checks.training.transfer import Transfer

__tracebackhide__ = True


def compare_outputs(judge: Judge, records: Sequence[StepRecord], transfer: Transfer) -> None:
    result, uncompared = judge.result, judge.tally.uncompared
    if not any(record.outputs for record in records):
        uncompared |= dict.fromkeys(result.outputs)
    for rank, record in enumerate(records):
        if not (record.outputs and result.outputs and (own := record.share_info.share)):
            uncompared |= dict.fromkeys(record.outputs)
            continue
        for name in {**result.outputs, **record.outputs}:
            key, is_main = Key(OUTPUT, name), name in result.main_outputs | record.main_outputs
            if name not in result.outputs or name not in record.outputs:
                if is_main:
                    judge.fail(key, [f"only one of rank {rank} and the reference has it"])
                uncompared[name] = None
                continue
            actual = transfer.values(record.outputs[name][0])
            is_whole = actual.shape == result.outputs[name].shape and actual.ndim
            share = shares.WHOLE if is_whole and name in record.global_outputs else own
            select = functools.partial(share.select, local=actual.shape)
            wanted = select(result.outputs[name])
            if (
                wanted is None
                or _is_all_nan(wanted, actual)
                or not (is_main or wanted.shape == actual.shape)
            ):
                uncompared[name] = None
            else:
                judge.compare(key, Whole(actual), wanted, [f"on rank {rank}"], select)


def is_loss_reduced(records: Sequence[StepRecord]) -> bool:
    return shares.is_loss_reduced(*_losses(records))


def compare_loss(
    judge: Judge, records: Sequence[StepRecord], is_reduced: bool, has_own_step: bool
) -> bool:
    """Compare the loss.

    Return whether each rank's is a mean over its own tokens, of unequal number. ``is_reduced`` says
    that each rank reports the loss of the whole batch.
    """
    (losses, share_infos), wanted = _losses(records), judge.result.loss
    if wanted is None or not losses:
        if losses or wanted is not None:
            judge.tally.uncompared[LOSS] = None
        return False
    plain = shares.combined_losses(losses, [share_info.share for share_info in share_infos])
    by_tokens = shares.losses_by_tokens(losses, share_infos)
    # A step may scale its loss by its share, so that the plain mean over the ranks is right.
    scaled = [sum(losses[1:], losses[0].double()) / len(losses)] if has_own_step else []
    candidates = plain[:1] if is_reduced else [*plain, *scaled, *by_tokens]
    nearest = min(candidates, key=lambda loss: float((loss - wanted).abs().nan_to_num(math.inf)))
    if not (wanted.isfinite() or nearest.isfinite()):  # an overflow, of whatever sign
        return False
    by_rank = [None if record.loss is None else float(record.loss) for record in records]
    judge.compare(Key(LOSS, LOSS), Whole(nearest.to(wanted.dtype)), wanted, [f"by rank: {by_rank}"])
    return any(nearest is each for each in by_tokens)


def compare_input_gradients(
    judge: Judge, records: Sequence[StepRecord], stages: Sequence[bool]
) -> None:
    """Compare the gradients of the batch's tensors.

    ``stages`` says of each rank whether it lacks layers that a step may never call there.
    """
    for name, expected in judge.result.input_gradients.items():
        if not all(name in record.input_gradients for record in records):
            judge.tally.uncompared[label(GRADIENT, name)] = None  # split_batch detached it
            continue
        # A later stage of a pipeline never sees the batch.
        held = {
            rank: record.input_gradients[name]
            for rank, record in enumerate(records)
            if record.input_gradients[name].values is not None or not stages[rank]
        }
        if expected.any() and all(own.values is None for own in held.values()):
            problem = "no rank has one, and the reference does: the input is detached"
            judge.fail(Key(GRADIENT, name), [problem])
        if held:
            losses = [
                inputs.RankLoss(each.backward_loss, each.input_gradients[name].portion)
                for each in records
                if each.backward_loss is not None
            ]
            # Ranks with different rows and one loss have reduced it, in a way that we cannot see.
            is_reduced = (
                len({each.value for each in losses})
                == 1
                < len(
                    {each.share_info.digest for each in records if each.backward_loss is not None}
                )
            )
            wanted = None if is_reduced else judge.result.backward_loss
            whole, is_sure = inputs.combined(
                held, expected, losses, wanted, len(held) < len(records)
            )
            if not is_sure and expected.any():
                judge.tally.uncompared[INPUT_SCALE] = None
            judge.compare(Key(GRADIENT, name), whole, expected)


def _losses(records: Sequence[StepRecord]) -> tuple[list[Tensor], list[shares.ShareInfo]]:
    held = [(record.loss, record.share_info) for record in records if record.loss is not None]
    return [loss for loss, _ in held], [share_info for _, share_info in held]


def _is_all_nan(*tensors: Tensor) -> bool:
    return all(tensor.numel() and tensor.isnan().all() for tensor in tensors)
