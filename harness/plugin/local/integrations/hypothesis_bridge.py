"""Hypothesis draws and shrinks in the driver, and each example runs on all ranks."""

import contextlib
import functools
import inspect
import random
import re
import time
from collections.abc import Iterator
from typing import Any, cast

import hypothesis
import pytest
from hypothesis import control
from hypothesis.errors import DidNotReproduce, Flaky, StopTest
from hypothesis.internal.conjecture import engine
from hypothesis.internal.conjecture.data import ConjectureData
from hypothesis.strategies import DataObject
from hypothesis.strategies._internal.random import ArtificialRandom, TrueRandom

from harness._util.text import each_side, name_ranks, ranks_by_value
from harness.errors import DrawMismatch, NodeLost, PicklingError, RankTimeout, add_note
from harness.plugin.common import messages, plans
from harness.plugin.common.draws import RankData
from harness.plugin.common.verdicts import is_early_exit
from harness.plugin.local.running.execution import EXAMPLES, RankTest
from harness.plugin.local.settings import Settings
from harness.wire.parcels import Parcel, pack

__tracebackhide__ = True

# Once an example has hung, one that takes this many times the slowest good one counts as hung.
_HANG_FACTOR = 20
_SHORTEST_TIMEOUT = 1.0
_DRAW_RULE = (
    "Every rank must make the same data.draw calls in the same order. For a value that differs by "
    "rank, draw a list of world.size values and index it with world.rank."
)


class _Misuse(BaseException):
    """Carries an error past Hypothesis, which would otherwise shrink it or call it flaky."""

    def __init__(self, error: Exception) -> None:
        self.error = error


def run(test: RankTest, chosen: Settings) -> None:
    item = test.item
    item.stash[EXAMPLES] = []  # a rerun finds its own
    with _examples_on_ranks(test, chosen) as runner:
        try:
            item.obj(**{name: item.funcargs[name] for name in test.argument_names})
        except (_Misuse, Flaky) as error:
            # Hypothesis takes an example that ends between two draws for a flaky one.
            misuse = error if isinstance(error, _Misuse) else error.__context__
            if not isinstance(misuse, _Misuse):
                raise
            raise misuse.error from None
        except DidNotReproduce:
            if chosen.example is None or not runner.has_passed:  # or else the bug has been fixed
                raise
    test.end_early()


@contextlib.contextmanager
def _examples_on_ranks(test: RankTest, chosen: Settings) -> Iterator["_Runner"]:
    given = test.item.function
    settings = _adapt(given._hypothesis_internal_use_settings)
    runner = _Runner(test, has_deadline=settings.deadline is not None)
    signature = inspect.signature(test.body, follow_wrapped=False)
    supplied = {*test.argument_names}
    if inspect.ismethod(test.item.obj):
        supplied.add(next(iter(signature.parameters)))

    @functools.wraps(test.body)
    def proxy(*args: Any, **kwargs: Any) -> None:
        named = {**dict(zip(signature.parameters, args, strict=False)), **kwargs}
        runner.run({name: value for name, value in named.items() if name not in supplied})

    # The database key and the derandomized seed both digest these, so each world gets its own.
    vars(proxy).update(__signature__=signature, _hypothesis_internal_add_digest=b"%d" % test.seed)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(given.hypothesis, "inner_test", proxy)
        patch.setattr(given, "_hypothesis_internal_use_settings", settings)
        patch.setattr(engine, "MAX_SHRINKING_SECONDS", chosen.shrink_seconds)
        if chosen.example is not None:
            replayed = hypothesis.__version__, chosen.example.encode()
            patch.setattr(given, "_hypothesis_internal_use_reproduce_failure", replayed)
        yield runner


def _adapt(settings: hypothesis.settings) -> hypothesis.settings:
    # By identity: a deadline that the user set is another object, even if it is 200 ms too.
    is_default = settings.deadline is hypothesis.settings.get_profile("default").deadline
    return hypothesis.settings(
        settings,
        deadline=None if is_default else settings.deadline,
        # Explaining traces the driver's lines, and none of the user's run there.
        phases=[phase for phase in settings.phases if phase is not hypothesis.Phase.explain],
        # Each world is its own test, with its own instance of the class.
        suppress_health_check=[
            *settings.suppress_health_check,
            hypothesis.HealthCheck.differing_executors,
        ],
    )


class _Runner:
    """Runs one test's examples on its ranks, from the pytest process."""

    def __init__(self, test: RankTest, has_deadline: bool) -> None:
        self.has_passed = False
        self._test = test
        self._has_deadline = has_deadline
        self._slowest = 0.0
        self._has_hung = False
        self._crew_is_used = False

    def run(self, drawn: dict[str, object]) -> None:
        self._restore_crew()
        conversation = _ExampleDraws(self._test.options.world.size)
        parcel = conversation.pack(drawn)
        example = plans.Example(parcel, control.should_note())
        self._crew_is_used = True
        started = time.monotonic()
        try:
            results = self._test.call_with(
                example,
                handlers={messages.Draw: conversation.draw, messages.Note: conversation.note},
                timeout=self._timeout(),
            )
        except KeyboardInterrupt:
            raise
        except BaseException as raised:
            error = conversation.explain(raised)
        else:
            self._slowest = max(self._slowest, time.monotonic() - started)
            error = conversation.explain(None)
            _replay(results)
        conversation.report_notes()
        is_misuse = isinstance(error, DrawMismatch | PicklingError)
        # A final example that passes here may yet fail there, for missing its deadline.
        if is_misuse or control.current_build_context().is_final:
            self._keep_for_replay()
        if error is None:
            self.has_passed = True
            return
        if isinstance(error, NodeLost | pytest.exit.Exception):
            raise _Misuse(error)
        self._has_hung |= isinstance(error, RankTimeout)
        if isinstance(error, DrawMismatch | PicklingError):
            add_note(error, f"The example was {drawn!r}.")
            raise _Misuse(error)
        if not is_early_exit(error):
            self._test.retire_if_spoilt()
        if self._has_deadline:  # now, or the restart would count against the next example
            self._restore_crew()
        raise error

    def _keep_for_replay(self) -> None:
        if choices := control.current_build_context().data.choices:
            self._test.item.stash[EXAMPLES].append(hypothesis.core.encode_failure(choices).decode())

    def _restore_crew(self) -> None:
        crew = self._test.crew
        if crew is None or (self._crew_is_used and not crew.is_ready()):
            self._test.replace_crew()
        self._crew_is_used = False

    def _timeout(self) -> float:
        full = self._test.options.timeout
        if not self._has_hung or control.current_build_context().is_final:
            return full  # so a reported timeout is always a real one
        estimate = _HANG_FACTOR * self._slowest if self._slowest else full / _HANG_FACTOR
        return min(full, max(_SHORTEST_TIMEOUT, estimate))


class _ExampleDraws:
    """The draws and notes of one example.

    The first rank to ask causes a draw, and the others get the same value when they ask. A draw
    is no barrier, so it cannot add a deadlock of its own.
    """

    def __init__(self, size: int) -> None:
        self._draws: list[tuple[int, str, Parcel]] = []
        self._counts = dict.fromkeys(range(size), 0)
        self._notes: dict[int, list[str]] = {rank: [] for rank in range(size)}
        self._interruption: BaseException | None = None
        self._data: DataObject | None = None

    def draw(self, rank: int, asked: messages.Draw) -> Parcel | None:
        description = re.sub(r" at 0x[0-9a-f]+", "", asked.description)
        index = self._counts[rank]
        self._counts[rank] += 1
        if index == len(self._draws) and self._interruption is None:
            try:
                strategy, label = asked.arguments.open()
                assert self._data is not None
                value = self._data.draw(strategy, label=label)
                self._draws.append((rank, description, self.pack(value, f"draw {index + 1}")))
            except _Misuse as misuse:
                self._interruption = misuse.error
            except (Exception, StopTest) as error:
                self._interruption = error
        if index >= len(self._draws):
            return None
        first, expected, parcel = self._draws[index]
        if description != expected:
            sides = each_side({first: expected, rank: description})
            self._interruption = DrawMismatch(
                f"the ranks differ at data.draw call {index + 1}:\n{sides}\n{_DRAW_RULE}"
            )
            return None
        return parcel

    def note(self, rank: int, note: messages.Note) -> None:
        self._notes[rank].append(note.text)

    def report_notes(self) -> None:
        for notes, ranks in ranks_by_value({r: tuple(n) for r, n in self._notes.items()}).items():
            prefix = "" if len(ranks) == len(self._notes) else f"[{name_ranks(ranks)}] "
            for text in notes:
                hypothesis.note(prefix + text)

    def explain(self, error: BaseException | None) -> BaseException | None:
        """What Hypothesis should see, given how the ranks ended."""
        interruption = self._interruption
        if isinstance(interruption, DrawMismatch | StopTest):
            return interruption
        if error is None and len(set(self._counts.values())) > 1 and interruption is None:
            sides = each_side({rank: f"{count}" for rank, count in self._counts.items()})
            return DrawMismatch(
                f"the ranks made different numbers of data.draw calls:\n{sides}\n{_DRAW_RULE}"
            )
        if interruption is not None and (error is None or is_early_exit(error)):
            return interruption
        return error

    def pack(self, drawn: Any, label: str | None = None) -> Parcel:
        advice = "Draw plain data, and build the object in the test."
        try:
            try:
                return pack(drawn, f"the value of {label or 'an argument'}", advice, self._reduce)
            except PicklingError:
                for name, value in drawn.items() if label is None else ():
                    pack(value, f"the drawn argument {name!r}", advice, self._reduce)
                raise
        except PicklingError as error:
            raise _Misuse(error) from None

    def _reduce(self, value: object) -> object:
        if isinstance(value, DataObject):
            self._data = value
            return RankData, ()
        if isinstance(value, TrueRandom):
            return random.Random, (), cast(random.Random, value).getstate()
        if isinstance(value, ConjectureData | ArtificialRandom):
            raise TypeError(
                "it draws as it is used, like st.functions() and st.randoms(), which works only in "
                "the pytest process; st.data() and st.randoms(use_true_random=True) work in ranks"
            )
        return NotImplemented


def _replay(results: list[plans.Observations]) -> None:
    targets: dict[str, float] = {}
    for observations in results:
        for name, payload in observations.events.items():
            hypothesis.event(name, payload)
        for label, score in observations.targets.items():
            targets[label] = max(score, targets.get(label, score))
    for label, score in targets.items():
        hypothesis.target(score, label=label)
