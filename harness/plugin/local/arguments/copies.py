"""Warning when it matters that ranks get copies of the pytest process's values.

It matters if a rank changes its copy and someone else may then read the original: a teardown, a
later test or a library. The driver names the copies to watch, and the ranks say which changed.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import CellType

import pytest

from harness.errors import HarnessWarning
from harness.plugin.common import plans
from harness.plugin.common.contents import is_mutable, mutable_parts
from harness.plugin.common.messages import CopiesChanged
from harness.plugin.common.reach import Attribute, Origin, Reach, origin_of_namespace
from harness.plugin.local.arguments import losses
from harness.plugin.local.arguments.packing import Packer
from harness.plugin.local.collection.marker import PARAMETER
from harness.plugin.local.fixtures.driver_fixtures import DriverFixture, owners_of
from harness.plugin.local.fixtures.placement import RankFixture
from harness.wire.sentinels import holders_of

_holders: dict[int, tuple[object, list[Attribute]]] = {}  # the search takes milliseconds


class CopyWatch:
    """The copies that one marked test's ranks watch. It lives in the pytest process."""

    def __init__(self, item: pytest.Function) -> None:
        self._item = item
        self._on_change: dict[int, Callable[[], object]] = {}
        self.messages: dict[str, None] = {}
        self._sent: list[tuple[str, object]] = []

    @property
    def is_watching(self) -> bool:
        return bool(self._on_change)

    def hear(self, rank: int, told: CopiesChanged) -> None:
        for key in told.keys:
            if action := self._on_change.get(key):
                action()

    def forget_values(self) -> None:
        """Forget what was sent so far, since new ranks hold none of it."""
        self._sent.clear()

    def own_globals(self, packer: Packer) -> Iterator[Attribute]:
        """The test's globals and class attributes that are among the values being sent.

        In the ranks they become the copies too, so that both names still mean one object.
        """
        values = {id(value): value for _, value in packer.values if is_mutable(value)}
        for owner in owners_of(self._item) if values else ():
            for name, member in vars(owner).items():
                is_sent = id(member) in values and not name.startswith("__")
                if is_sent and not self._other_holders(member):
                    yield Attribute(owner, name)

    def add_watches(
        self,
        packer: Packer,
        fixtures: Sequence[DriverFixture],
        built_earlier: Iterable[RankFixture],
    ) -> None:
        """Choose the copies that the ranks watch for changes.

        ``built_earlier`` are the wide fixtures that these ranks built for an earlier test.
        """
        sent = [(label, value) for label, value in packer.values if is_mutable(value)]
        for fixture in fixtures:
            self._watch_for_teardown(packer, fixture, sent)
            if fixture.is_wide:
                self._watch_for_later_tests(packer, fixture, sent)
        exposed = {id(f.value): f.effects.exposed for f in fixtures}
        for label, value in sent:
            self._watch_for_library(packer, label, value, exposed.get(id(value), []))
            for holder in built_earlier:
                if any(value is argument for argument in holder.arguments.values()):
                    message = (
                        f"the ranks changed {label}, but the fixture {holder.name!r} holds the "
                        "copy that an earlier test was sent. Mark the fixture that makes the value "
                        "@harness.on_ranks, so that there is one in each rank."
                    )
                    self._watch(packer, packer.send(label, value), None, self._saying(message))
        self._note_split_values(sent)
        self._sent += sent

    def add_losses(self, suspects: Iterable[plans.Loss]) -> None:
        """Have the ranks confirm each loss found in packing the values of ``add_watches``."""

        def say(loss: plans.Loss) -> None:
            holders = (
                label
                for label, value in self._sent
                if any(part is loss.value for part in mutable_parts(value))
            )
            self.messages.setdefault(
                f"{next(holders, 'a value')} loses {loss.what} on its way to the ranks. Make it in "
                "a fixture marked @harness.on_ranks."
            )

        self._on_change |= {loss.key: functools.partial(say, loss) for loss in suspects}

    def _watch_for_teardown(
        self, packer: Packer, fixture: DriverFixture, sent: list[tuple[str, object]]
    ) -> None:
        teardown = fixture.teardown
        if not teardown.does_anything:
            return

        def saying(label: str) -> Callable[[], object]:
            return self._saying(
                f"the ranks changed their copy of {label}, which the teardown of {fixture.label} "
                f"may read. It runs in the pytest process, and sees no change. {fixture.advice}"
            )

        for label, part in _shared(sent, fixture.teardown_parts):
            self._watch(packer, packer.send_if_possible(label, part), None, saying(label))
        item = self._item
        attributes = {
            *(a for a in teardown.attributes if origin_of_namespace(a.owner) is Origin.PROJECT),
            # The test may be the first to set these.
            *(
                Attribute(owner, name)
                for owner in filter(None, (item.module, item.cls))
                if id(owner) in teardown.namespaces
                for name in teardown.read
            ),
        }
        for attribute in attributes:
            owner = packer.send_if_possible(str(attribute), attribute.owner)
            self._watch(packer, owner, attribute.name, saying(str(attribute)))
        for name in teardown.read if item.instance is not None and not fixture.is_wide else ():
            self._watch(packer, None, name, saying(f"self.{name}"))

    def _watch_for_later_tests(
        self, packer: Packer, fixture: DriverFixture, sent: list[tuple[str, object]]
    ) -> None:
        def noting(name: str | None) -> Callable[[], object]:
            return functools.partial(fixture.changed_by.setdefault, name, self._item)

        # A model that each test trains from the same start is the ordinary use of a wide fixture.
        for label, part in _shared(sent, fixture.value_parts):
            target = packer.send_if_possible(label, part)
            self._watch(packer, target, None, noting(None), spares_models=True)
        for attribute in fixture.effects.replaced:
            if attribute.owner in owners_of(self._item):
                owner = packer.send(str(attribute), attribute.owner)
                self._watch(packer, owner, attribute.name, noting(attribute.name), True)

    def _watch_for_library(
        self, packer: Packer, label: str, value: object, exposed: list[Attribute]
    ) -> None:
        owners = owners_of(self._item)
        homes = [attribute for attribute in exposed if attribute.owner not in owners]
        if not homes and any(value is each for owner in owners for each in vars(owner).values()):
            homes = self._other_holders(value)
        if not homes:
            return
        copy = f"{label} is {homes[0]} in the pytest process, but the ranks get a copy"
        advice = "Take it from its module in the test, or in a fixture marked @harness.on_ranks."
        message = f"{copy}, and changed only that. {advice}"
        self._watch(packer, packer.send(label, value), None, self._saying(message), True)
        mentioned = Reach(()).add(self._item.function).read
        if type(value).__eq__ is object.__eq__ and homes[0].name in mentioned:
            self.messages[f"{copy}, which is equal to nothing else. {advice}"] = None

    def _note_split_values(self, sent: list[tuple[str, object]]) -> None:
        """Warn of a value that shares a part with one that was sent earlier.

        ``request.getfixturevalue`` sends a pickle of its own, which shares no part.
        """
        if sent and self._sent:
            earlier = {id(p): p for p in mutable_parts(*(value for _, value in self._sent))}
            for label, _ in _shared(sent, earlier):
                self.messages.setdefault(
                    f"{label} shares a part with a value that the ranks were sent earlier, and "
                    "request.getfixturevalue gives them a second copy of it. Take the fixture as "
                    "an argument, or mark it @harness.on_ranks."
                )

    def _other_holders(self, value: object) -> list[Attribute]:
        if id(value) not in _holders:
            _holders[id(value)] = value, [*itertools.starmap(Attribute, holders_of(value))]
        return [each for each in _holders[id(value)][1] if each.owner not in owners_of(self._item)]

    def _saying(self, message: str) -> Callable[[], object]:
        return lambda: self.messages.setdefault(message)

    def _watch(
        self,
        packer: Packer,
        target: plans.Sent | None,
        name: str | None,
        on_change: Callable[[], object],
        spares_models: bool = False,
    ) -> None:
        self._on_change[key := next(losses.keys)] = on_change
        packer.watches.append(plans.Watch(key, target, name, spares_models))


def warn_of_lost_changes(item: pytest.Item, fixtures: Iterable[DriverFixture]) -> None:
    """Warn if a test, marked or not, reads a value whose copy an earlier test changed.

    Without the marker, it would have seen that change.
    """
    for fixture in fixtures:
        for name, earlier in fixture.changed_by.items():
            if _is_same_test(earlier, item):
                continue
            if name is None or name in _mentioned_by(item):
                what = "the value of" if name is None else f"the attribute {name!r} from"
                message = (
                    f"{earlier.name} changed its ranks' copy of {what} {fixture.label}, and this "
                    "test gets it unchanged, unlike in plain pytest. If each test should start "
                    f"afresh, give it function scope. {fixture.advice}"
                )
                item.warn(HarnessWarning(message))


def _is_same_test(first: pytest.Item, second: pytest.Item) -> bool:
    """Whether two items are one test in different worlds, which plain pytest would run once."""

    def identity(item: pytest.Item) -> tuple[object, ...]:
        params = getattr(getattr(item, "callspec", None), "params", {})
        own = [id(value) for name, value in params.items() if name != PARAMETER]
        return item.parent, getattr(item, "originalname", None), own

    return identity(first) == identity(second)


def _mentioned_by(item: pytest.Item) -> set[str]:
    names = ("setUp", "tearDown", "setup_method", "teardown_method")
    instance = getattr(item, "instance", None)
    functions = [getattr(item, "obj", None), *(getattr(instance, name, None) for name in names)]
    return Reach([instance]).add(*filter(None, functions)).read


def _shared(
    sent: list[tuple[str, object]], parts: dict[int, object]
) -> Iterator[tuple[str, object]]:
    """The outermost parts of the sent values that are among ``parts``."""
    for label, value in sent if parts else ():
        for part in mutable_parts(value, stop_at=parts):
            if id(part) in parts:
                # A closure's variable has no identity of its own in a pickle.
                yield label, value if isinstance(part, CellType) else part
