"""Memory under ``--shapes-only``, beside what real GPUs measured for the same scripts.

    python benchmarks/published_runs.py CHECKOUTS [WORD ...]

CHECKOUTS holds a folder for each commit below, named by it: 87b0864 of Wedsonlin's
assignment2-systems, and the rest of pytorch's torchtitan. Their requirements must be installed.
With words, only the runs whose names have one are made.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from measuring import print_table

MIB, GIB = 2**20, 2**30
JOB = Path(__file__).with_name("published_job.py")
EXPANDABLE = {"PYTORCH_ALLOC_CONF": "expandable_segments:True"}


class Run(NamedTuple):
    name: str
    commit: str
    words: str
    allocated: float | None  # as published, in bytes
    reserved: float
    variables: dict = {}  # noqa: RUF012


def course(length, autocast, allocated, reserved):
    words = "--memory-profiler pytorch --pattern full-training-step --d_model 1024 --d_ff 4096 "
    words += f"--num_layers 24 --num_heads 16 --context_length {length} --autocast {autocast}"
    name = f"423M, sequence {length}, {'bf16' if autocast == 'true' else 'fp32'}"
    return Run(name, "87b0864", words, allocated * MIB, reserved * MIB)


def titan(name, commit, config, words, allocated, reserved):
    steps, variables = 3, {} if allocated else EXPANDABLE
    words = f"--job.config_file {config} --training.steps {steps} --metrics.log_freq 1 {words}"
    return Run(name, commit, words, allocated and allocated * GIB, reserved * GIB, variables)


LLAMA2, LLAMA3 = "train_configs/llama_7b.toml", "train_configs/llama3_8b.toml"
RESHARD = "--training.fsdp_reshard_after_forward"
FULL = "--activation_checkpoint.mode full"
BY_OP = "--activation_checkpoint.mode selective --activation_checkpoint.selective_ac_option op"
RUNS = (
    course(128, "false", 6_701.1, 6_900),
    course(256, "false", 8_691.2, 8_836),
    course(1024, "true", 23_092.2, 24_012),
    titan("Llama-3-8B, 2025-02", "5940ddeb5", LLAMA3, "", None, 49.59),
    titan("Llama-3-8B, always resharding", "5940ddeb5", LLAMA3, f"{RESHARD} always", None, 49.41),
    titan("Llama-3-8B, never resharding", "5940ddeb5", LLAMA3, f"{RESHARD} never", None, 62.18),
    titan(
        "Llama-3-8B, 2025-08", "d48445865", f"torchtitan/models/llama3/{LLAMA3}", "", None, 47.38
    ),
    titan("Llama-3-8B, batch 2", "9dec370", LLAMA3, "--training.batch_size 2", None, 82.4),
    titan("Llama-3-8B, A100", "40f8fd007", LLAMA3, "", None, 59.48)._replace(variables={}),
    titan("Llama-2-7B, full checkpointing", "83c879f18", LLAMA2, FULL, 22.73, 31.02),
    titan("Llama-2-7B, op checkpointing", "83c879f18", LLAMA2, BY_OP, 49.54, 59.41),
)
RUNS += tuple(
    run._replace(name=f"{run.name}, with its own FSDP2", variables={"OLD_FSDP": "1"})
    for run in RUNS[-3:]
)


def simulate(run, checkouts):
    """Return the highest peaks of any rank, allocated and reserved, and whether the run fits."""
    cards = {"87b0864": "--gpus 1", "40f8fd007": "--gpus 8"}
    card = cards.get(run.commit, "--gpus 8 --gpu-model H100 --gpu-memory 95GiB")
    variables = {
        "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # so that imports leave the process fit to fork
        "TORCH_CUDNN_SDPA_DEPRIORITIZED": "1",  # as in the releases of torch that were measured
        "OMP_NUM_THREADS": "1",
    }
    with tempfile.TemporaryDirectory() as folder:
        flags = [*card.split(), "--shapes-only", "--report", report := Path(folder, "report.json")]
        ended = subprocess.run(
            [
                sys.executable,
                "-m",
                "harness.simulate",
                *flags,
                sys.executable,
                JOB,
                *run.words.split(),
            ],
            cwd=checkouts / run.commit,
            env=os.environ | variables | run.variables,
            capture_output=True,
            text=True,
        )
        if ended.returncode:
            raise SystemExit(
                f"{run.name} failed:\n{ended.stderr.partition('harness-sim: used')[0][-3000:]}"
            )
        found = json.loads(report.read_text())
    uses = [use for rank in found["ranks"] for use in rank["gpus"]]
    return *(max(use[f"peak_{key}"] for use in uses) for key in ("allocated", "reserved")), found[
        "fits"
    ]


def beside(ours, theirs):
    shown = f"{ours / GIB:.2f}"
    return shown if theirs is None else f"{shown} / {theirs / GIB:.2f} ({ours / theirs - 1:+.1%})"


def main():
    checkouts, *words = sys.argv[1:]
    rows = []
    for run in RUNS:
        if not words or any(word in run.name for word in words):
            allocated, reserved, fits = simulate(run, Path(checkouts))
            rows.append(
                (run.name, beside(allocated, run.allocated), beside(reserved, run.reserved), fits)
            )
            print(*rows[-1], file=sys.stderr)
    print_table(("run", "allocated GiB, ours / theirs", "reserved", "fits"), rows)


if __name__ == "__main__":
    main()
