"""Runs someone else's training script for published_runs.py, from within its checkout.

It gives the script random tokens for data, and the few names that torch has dropped since. Ranks
are forked, so that the script's imports are paid for once.
"""

import functools
import importlib
import os
import sys
import types
from pathlib import Path

import torch
import torch.distributed.fsdp
import torch.distributed.pipelining
import torch.distributed.tensor.experimental._attention as context_parallel
import torch.utils.checkpoint
from torch.distributed.elastic.utils.distributed import get_free_port


def random_batches(vocabulary, batch, length):
    while True:
        ids = torch.randint(vocabulary, (batch, length + 1))
        yield ids[:, :-1], ids[:, 1:]


def old_selective_checkpointing(policy):
    def with_mode(context, op, *args, **kwargs):
        return bool(policy("recompute" if context.is_recompute else "forward", op, *args, **kwargs))

    return torch.utils.checkpoint.create_selective_checkpoint_contexts(with_mode)


def copy_in_on_its_own_stream(reduce, *args, **kwargs):
    """Until June 2024, FSDP2 took a reduce-scatter's input from the pool of its own stream."""
    stream, current = args[3], torch.cuda.current_stream()
    stream.wait_stream(current)
    with torch.cuda.stream(stream):
        result = reduce(*args, **kwargs)
    current.wait_stream(stream)
    return result


def import_older_titan(vocabulary):
    """Import the train.py of 2024 or early 2025, and return a function that runs it."""
    torch.utils.checkpoint._pt2_selective_checkpoint_context_fn_gen = old_selective_checkpointing
    torch.distributed.pipelining.ManualPipelineStage = None
    if "OLD_FSDP" in os.environ:
        group = torch.distributed.fsdp._fully_shard._fsdp_param_group
        group.foreach_reduce = functools.partial(copy_in_on_its_own_stream, group.foreach_reduce)
    sys.modules["torchtitan"] = package = types.ModuleType("torchtitan")
    package.__path__ = ["torchtitan"]  # which would lose to an installed one
    train = importlib.import_module("train")
    (config := train.JobConfig()).parse_args(sys.argv[1:])
    size = config.training.batch_size, config.training.seq_len

    def loader(*args, **kwargs):
        return random_batches(vocabulary, *size)

    train.create_tokenizer = train.build_tokenizer = lambda *_: types.SimpleNamespace(
        n_words=vocabulary
    )
    train.build_hf_data_loader, train.dataloader_fn = loader, {config.training.dataset: loader}
    return lambda: train.main(config)


def import_newer_titan():
    context_parallel.create_cp_block_mask = None
    train = importlib.import_module("torchtitan.train")
    config = train.ConfigManager().parse_args(sys.argv[1:])
    batches = random_batches(128_256, config.training.local_batch_size, config.training.seq_len)
    spec = train.train_spec_module.get_train_spec("llama3")
    spec.build_tokenizer_fn = None
    spec.build_dataloader_fn = lambda **_: (({"input": ids}, labels) for ids, labels in batches)
    train.init_logger()
    return lambda: train.Trainer(config).train()


def as_rank(rank, run):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    run()
    torch.distributed.destroy_process_group()


def main():
    sys.path[:0] = [os.getcwd(), "cs336-basics"]
    if (script := Path("cs336_systems/nsys_profile.py")).exists():
        torch.cuda.memory._dump_snapshot = lambda path: None  # it would overwrite the GPU's own
        source = script.read_text().replace(
            '["context_length"]}', "['context_length']}"
        )  # for 3.11
        exec(compile(source, script, "exec"), {"__name__": "__main__"})
        return
    if Path("torchtitan/train.py").exists():
        run = import_newer_titan()
    else:
        run = import_older_titan(32_000 if Path("torchtrain").exists() else 128_256)
    os.environ.update(WORLD_SIZE="8", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(get_free_port()))
    torch.multiprocessing.start_processes(as_rank, (run,), 8, start_method="fork")


if __name__ == "__main__":
    main()
