"""Seeds for ``random``, NumPy, torch and the device. It imports none of them."""

import contextlib
import functools
import hashlib
import random
import sys
from collections.abc import Callable, Iterator

from harness import devices


def derive(*parts: object) -> int:
    """A 31-bit seed, the same in every process, that leaves room to add a rank to it."""
    digest = hashlib.blake2b(repr(parts).encode(errors="replace"), digest_size=4).digest()
    return int.from_bytes(digest, "big") >> 1


def seed_all(seed: int) -> None:
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed)
    if torch := sys.modules.get("torch"):
        # torch.manual_seed would also queue a call, with its stack, for each idle backend.
        torch.default_generator.manual_seed(seed)
    devices.current().seed(seed)


def save_all() -> Callable[[], None]:
    """Return a function that puts every generator back where it is now."""
    restorers = [devices.current().save_generators()]
    restorers.append(functools.partial(random.setstate, random.getstate()))
    if numpy := sys.modules.get("numpy"):
        state = numpy.random.get_state(legacy=False)
        if "key" in state["state"]:  # NumPy reads it item by item, far faster from a list
            state["state"]["key"] = state["state"]["key"].tolist()
        restorers.append(functools.partial(numpy.random.set_state, state))
    if torch := sys.modules.get("torch"):
        restorers.append(functools.partial(torch.set_rng_state, torch.get_rng_state()))

    def restore() -> None:
        for restorer in restorers:
            restorer()

    return restore


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    restore = save_all()
    seed_all(seed)
    try:
        yield
    finally:
        restore()
