"""Enough of a Hypothesis test context in a rank for ``assume``, ``note``, ``event``, ``target``."""

import functools
from collections.abc import Callable
from typing import NoReturn

from hypothesis import control, reporting, stateful
from hypothesis.internal.conjecture.data import ConjectureData
from hypothesis.strategies._internal.core import RandomSeeder

from harness import seeds
from harness.errors import HarnessError
from harness.plugin.common import messages, plans
from harness.rank.runtime import Runtime


@functools.cache
def _notepad() -> ConjectureData:
    """Return Hypothesis data that only collects events and targets. It is slow to make."""
    return ConjectureData.for_choices([])


def run(
    runtime: Runtime, example: plans.Example, body: Callable[..., object]
) -> plans.Observations:
    with runtime.link.untimed_imports():
        drawn = example.drawn.open()
    for value in drawn.values():
        if isinstance(value, RandomSeeder):  # from st.random_module(), which seeded the driver
            seeds.seed_all(seeds.derive(value.seed, runtime.world.rank))
    data = _notepad()
    data.events.clear()
    data.target_observations.clear()
    with (
        runtime.example(),
        reporting.with_reporter(lambda text: runtime.link.tell(messages.Note(str(text)))),
        control.BuildContext(data, is_final=example.take_notes, wrapped_test=body),
    ):
        body(**drawn)
    return plans.Observations(dict(data.events), dict(data.target_observations))


def refuse_state_machines() -> None:
    def refuse(*_: object, **__: object) -> NoReturn:
        raise HarnessError(plans.STATE_MACHINE_REFUSAL)

    stateful.RuleBasedStateMachine.__init__ = refuse  # type: ignore[method-assign]
