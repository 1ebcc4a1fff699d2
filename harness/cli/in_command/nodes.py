"""What ``--nodes`` adds: each node's variables, labels on its output, and checks of the launch."""

import contextlib
import os
import re
import threading
from collections.abc import Sequence
from typing import IO

from harness._util.host_names import LOOPBACK, name_of
from harness.cli.settings import Settings
from harness.driver import hosts

_TORCHRUN = re.compile(r"(.*/)?(torchrun|torch\.distributed\.(run|launch))")
# The launchers that read no variable for it, with their flags for a node's place.
_TOLD_BY_FLAGS = {
    "accelerate launch": "--machine_rank {} --main_process_ip {} --main_process_port {}",
    "fabric run": "--node-rank {} --main-address {} --main-port {}",
    "deepspeed": "--no_ssh --node_rank {} --master_addr {} --master_port {}",
}
_printing = threading.Lock()


def free_port() -> int:
    with hosts.listen(LOOPBACK) as probe:
        return int(probe.getsockname()[1])


def variables(settings: Settings, port: int) -> dict[str, str]:
    """Make the node's temporary folder, and return what a cluster's scheduler would set."""
    os.makedirs(folder := os.path.join(settings.folder, f"node{settings.node}"), exist_ok=True)
    place = {"NODE_RANK": str(settings.node), "MASTER_ADDR": LOOPBACK, "MASTER_PORT": str(port)}
    return {
        **place,
        **{f"PET_{name}": value for name, value in place.items()},
        "PET_NNODES": str(settings.nodes),
        "PET_RDZV_ENDPOINT": f"{LOOPBACK}:{port}",
        "HOSTNAME": name_of(settings.node),
        "HARNESS_NODE": str(settings.node),
        "TMPDIR": folder,
    }


def relay(node: int, source: IO[bytes], descriptor: int) -> threading.Thread:
    """Copy a node's output line by line, each with its label."""

    def copy() -> None:
        with source, contextlib.suppress(OSError), open(descriptor, "wb", closefd=False) as target:
            for line in source:
                with _printing:
                    target.write(b"[node %d] %s\n" % (node, line.removesuffix(b"\n")))
                    target.flush()

    (thread := threading.Thread(target=copy, daemon=True)).start()
    return thread


def check_launch(command: Sequence[str], nodes: int) -> None:
    """Refuse a launch in which the nodes would never meet."""
    line = " ".join([os.path.basename(command[0]), *command[1:]])
    for launcher, place in _TOLD_BY_FLAGS.items():
        if nodes > 1 and line.startswith(f"{launcher} ") and "c10d" not in line:
            place = place.format("$NODE_RANK", "$MASTER_ADDR", "$MASTER_PORT")
            raise ValueError(
                f"the command runs once on each node, so {launcher} would give all the same "
                f"number. Let a shell fill it in: sh -c '{launcher} {place} ...'"
            )
    if not any(map(_TORCHRUN.fullmatch, command[:3])):
        return
    words = [part.replace("_", "-") for word in command for part in word.split("=", 1)]
    scripts = (at for at, word in enumerate(words) if word.endswith(".py"))
    words = words[: next(scripts, None)]
    flags = dict(zip(words, [*words[1:], ""], strict=True))
    if found := re.fullmatch(r"(\d+)(?::(\d+))?", flags.get("--nnodes", "")):
        least, most = int(found[1]), int(found[2] or found[1])
        if not least <= nodes <= most:
            raise ValueError(
                f"torchrun's --nnodes {found[0]} disagrees with --nodes {nodes}. Make them equal, "
                "or leave --nnodes out."
            )
    for flag in ("--node-rank", "--standalone"):
        if flag in flags and nodes > 1:
            raise ValueError(
                f"the command runs once on each node, so with torchrun's {flag} they would never "
                "meet. Leave it out: each node gets its own NODE_RANK."
            )
