"""Seeds for ``random``, NumPy and torch. It touches only the libraries already imported."""

import contextlib
import functools
import hashlib
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any


def derive(*parts: object) -> int:
    """A 31-bit seed, the same in every process, that leaves room to add a rank to it."""
    digest = hashlib.blake2b(repr(parts).encode(errors="replace"), digest_size=4).digest()
    return int.from_bytes(digest, "big") >> 1


def seed_all(seed: int, accelerator: Any = None) -> None:
    """``accelerator`` is the module of the rank's device, such as ``torch.cuda``."""
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed)
    if torch := sys.modules.get("torch"):
        # torch.manual_seed would also queue a call, with its stack, for each idle backend.
        torch.default_generator.manual_seed(seed)
    if accelerator is not None:
        accelerator.manual_seed(seed)


def save_all(accelerator: Any = None) -> Callable[[], None]:
    """Return a function that puts every generator back where it is now."""
    restorers = [functools.partial(random.setstate, random.getstate())]
    if numpy := sys.modules.get("numpy"):
        state = numpy.random.get_state(legacy=False)
        if "key" in state["state"]:  # NumPy reads it item by item, far faster from a list
            state["state"]["key"] = state["state"]["key"].tolist()
        restorers.append(functools.partial(numpy.random.set_state, state))
    for module in (sys.modules.get("torch"), accelerator):
        if module is not None:
            restorers.append(functools.partial(module.set_rng_state, module.get_rng_state()))

    def restore() -> None:
        for restorer in restorers:
            restorer()

    return restore


@contextlib.contextmanager
def seeded(seed: int, accelerator: Any = None) -> Iterator[None]:
    restore = save_all(accelerator)
    seed_all(seed, accelerator)
    try:
        yield
    finally:
        restore()
