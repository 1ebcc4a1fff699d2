"""The ranks' half of the suite: make some calls with one function, and say how each went."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

from harness._util.text import shorten
from harness.checks.collective import WrongResult, check_collective
from harness.conformance import comm, compiled, eager, functional
from harness.conformance.apis import LocalCall
from harness.conformance.report import AGREES, UNSUPPORTED, WRONG
from harness.errors import HarnessError
from harness.rank.world import World
from harness.samples.collective_call import CollectiveCall

APIS = {api.name: api for api in (*eager.ROWS, *functional.ROWS, *compiled.ROWS, *comm.ROWS)}


class Finding(NamedTuple):
    """How one call went on one rank, which sends it to the driver."""

    status: str
    message: str = ""

    @classmethod
    def of(cls, error: BaseException) -> "Finding":
        """Classify an error.

        An error that the caller sees is a refusal. Silence, a crash or a hang is wrong.
        """
        text = str(error) if isinstance(error, WrongResult) else f"{type(error).__name__}: {error}"
        is_wrong = isinstance(error, WrongResult | HarnessError)
        return cls(WRONG if is_wrong else UNSUPPORTED, shorten(text.strip(), 1500))


def try_each(
    world: World, name: str, calls: Sequence[CollectiveCall], compile_backend: str
) -> list[Finding]:
    """Make each call, and return how it went.

    It goes on after an error, which saves replacing the ranks if they all got it.
    """
    compiled.forget()
    findings = []
    for call in calls:
        try:
            try_one(world, name, call, compile_backend)
        except Exception as error:
            findings.append(Finding.of(error))
        else:
            findings.append(Finding(AGREES))
    return findings


def try_one(world: World, name: str, call: CollectiveCall, compile_backend: str) -> None:
    api = APIS[name]
    function = api.resolve()
    assert function is not None

    def adapted(x: object, call: CollectiveCall, group: Any) -> object:
        return api.adapter(function, x, LocalCall(call, group, world.device, compile_backend))

    adapted.__name__ = name
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # many of these functions are deprecated
        if not api.needs_gpus:
            check_collective(
                world,
                adapted,
                call,
                in_place=api.in_place,
                reference=functools.partial(api.reference, call) if api.reference else None,
            )
        elif world.rank == 0:
            adapted(list(call.ranks), call, None)
