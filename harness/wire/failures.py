"""An exception on its way from a rank to the driver, with its traceback and its chain."""

import contextlib
from typing import Any, NamedTuple

from harness.errors import PicklingError, add_note
from harness.wire import frames, parcels

_MAX_CHAIN = 20


class Failure(NamedTuple):
    """An exception as plain data. A rank captures it, and the driver rebuilds it."""

    type_name: str
    message: str
    frames: list[frames.Frame]
    parcel: parcels.Parcel | None
    obstacle: str  # why the parcel holds less than the whole exception, if it does
    cause: "Failure | None"
    context: "Failure | None"
    suppress_context: bool
    members: "list[Failure]"  # of an exception group

    def rebuild(self) -> BaseException:
        error = self._rebuild_bare()
        error.__cause__ = self.cause and self.cause.rebuild()
        error.__context__ = self.context and self.context.rebuild()
        error.__suppress_context__ = self.suppress_context
        return error.with_traceback(frames.rebuild(self.frames))

    def _rebuild_bare(self) -> BaseException:
        obstacle = self.obstacle
        if self.parcel is not None:
            try:
                error: BaseException = self.parcel.open()
            except PicklingError as problem:
                obstacle = str(problem)
            else:
                if self.members:
                    error = _regroup(error, [member.rebuild() for member in self.members])
                if obstacle:
                    add_note(error, f"Part of it stayed in the rank, because {obstacle}")
                return error
        return PicklingError(f"{obstacle}\nIt read: {self.type_name}: {self.message}")


def capture(
    error: BaseException, *, show_locals: bool = False, seen: tuple[BaseException, ...] = ()
) -> Failure:
    seen = (*seen, error)

    def follow(link: BaseException | None) -> Failure | None:
        if link is None or len(seen) >= _MAX_CHAIN or any(link is other for other in seen):
            return None
        return capture(link, show_locals=show_locals, seen=seen)

    message = frames.message_of(error)
    parcel, obstacle = _pack(error, message)
    members = getattr(error, "exceptions", ()) if hasattr(error, "derive") else ()
    return Failure(
        type(error).__name__,
        message,
        frames.capture(error.__traceback__, show_locals),
        parcel,
        obstacle,
        follow(error.__cause__),
        None if error.__context__ is error.__cause__ else follow(error.__context__),
        error.__suppress_context__,
        [member for member in map(follow, members) if member],
    )


class _Reassembled(NamedTuple):
    """Unpickles as an exception without calling its ``__init__``, whose signature may be any."""

    kind: type[BaseException]
    args: tuple[object, ...]
    attributes: dict[str, object]

    def __reduce__(self) -> tuple[object, ...]:
        return _reassemble, tuple(self)


def _reassemble(
    kind: type[BaseException], args: tuple[object, ...], attributes: dict[str, object]
) -> BaseException:
    error = kind.__new__(kind, *args)
    error.args = args
    vars(error).update(attributes)
    return error


def _pack(error: BaseException, message: str) -> tuple[parcels.Parcel | None, str]:
    label = f"the exception {type(error).__name__}"
    obstacle = ""
    for whole in (error, _Reassembled(type(error), error.args, vars(error))):
        try:
            parcel = parcels.pack(whole, label)
            # Plain pickling calls __init__ with args, which many exceptions fail or garble.
            if frames.message_of(parcel.open()) == message or whole is not error:
                return parcel, ""
        except PicklingError as problem:
            obstacle = str(problem)
    attributes = {}
    for name, value in vars(error).items():
        with contextlib.suppress(PicklingError):
            parcels.pack(value, name)
            attributes[name] = value
    with contextlib.suppress(PicklingError):
        parcel = parcels.pack(_Reassembled(type(error), (message,), attributes), label)
        if frames.message_of(parcel.open()) == message:
            return parcel, obstacle
    return None, obstacle


def _regroup(group: Any, members: list[BaseException]) -> Any:
    regrouped = group.derive(members)
    vars(regrouped).update(vars(group))
    return regrouped
