"""The distributed scripts of pytorch/examples, unchanged, under harness-sim.

Run it with: python benchmarks/pytorch_examples.py CHECKOUT [NAME ...]

CHECKOUT is a clone of github.com/pytorch/examples, and a NAME picks the scripts whose path has it.
minGPT needs hydra-core and boto3, and reinforce.py gymnasium. Some scripts listen on the ports
12355, 29500 and 29501.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from measuring import print_table

SMALL_GPT = """
    data_config.path=data/input.txt data_config.truncate=0.001 data_config.block_size=16
    gpt_config.n_layer=1 gpt_config.n_embd=32 trainer_config.max_epochs=1
    trainer_config.save_every=1 trainer_config.data_loader_workers=1
"""
# The script, its GPUs, whether torchrun starts it, and its arguments.
SCRIPTS = [
    ("ddp/example.py", 2, True, ""),
    ("ddp-tutorial-series/single_gpu.py", 1, False, "1 1"),
    ("ddp-tutorial-series/multigpu.py", 2, False, "1 1"),
    ("ddp-tutorial-series/multigpu_torchrun.py", 2, True, "1 1"),
    ("ddp-tutorial-series/multinode.py", 2, True, "1 1"),
    ("FSDP2/example.py", 2, True, ""),
    ("FSDP2/example.py", 2, True, "--explicit-prefetching --mixed-precision --dcp-api"),
    ("tensor_parallelism/tensor_parallel_example.py", 2, True, ""),
    ("tensor_parallelism/sequence_parallel_example.py", 2, True, ""),
    ("tensor_parallelism/fsdp_tp_example.py", 4, True, ""),
    ("minGPT-ddp/mingpt/main.py", 2, True, SMALL_GPT),
    ("rpc/rnn/main.py", 2, False, ""),
    ("rpc/ddp_rpc/main.py", 2, False, ""),
    ("rpc/batch/reinforce.py", 1, False, "--num-episode 1 --max-world-size 3"),
]


def run(script, gpus, has_torchrun, arguments):
    """In a copy of its folder, since the scripts resume from the checkpoints that they find."""
    torchrun = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={gpus}"]
    command = [sys.executable, "-m", "harness.simulate", "--gpus", str(gpus), sys.executable]
    command += [*torchrun * has_torchrun, script.name, *arguments.split()]
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(script.parent, folder, dirs_exist_ok=True)
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if result.returncode:
        print(f"{script}:\n{result.stderr}", file=sys.stderr)
        return "FAILED"
    # Without enough GPUs, many of them print a line and exit with 0.
    return "passed" if "harness-sim: used on the GPUs" in result.stderr else "NO GPU USED"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkout", type=Path)
    parser.add_argument("names", nargs="*", default=[""])
    given = parser.parse_args()
    if not (folder := given.checkout / "distributed").is_dir():
        parser.error(f"{given.checkout} is not a clone of pytorch/examples.")
    rows = []
    for path, gpus, *rest in SCRIPTS:
        if any(name in path for name in given.names):
            started = time.perf_counter()
            outcome = run(folder / path, gpus, *rest)
            rows.append((path, gpus, outcome, f"{time.perf_counter() - started:.0f} s"))
    print_table(("Script", "GPUs", "Result", "Time"), rows)


if __name__ == "__main__":
    main()
