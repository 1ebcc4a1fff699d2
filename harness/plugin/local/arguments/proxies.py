"""The driver's side of objects that ranks use through a proxy, such as ``request.config``."""

import inspect
from collections.abc import Iterator
from typing import Any

from harness.errors import PicklingError
from harness.plugin.common.messages import UseObject
from harness.plugin.common.plans import Proxied
from harness.wire.parcels import Parcel, pack


class ProxyTable:
    """Keeps each proxied object under a number for the session, in the pytest process."""

    def __init__(self) -> None:
        self._objects: dict[int, Any] = {}

    def register(self, target: object) -> Proxied:
        self._objects[id(target)] = target
        return Proxied(id(target))

    def original(self, number: int) -> Any:
        return self._objects[number]

    def serve(self, rank: int, use: UseObject) -> Parcel | Proxied | None:
        number, name, call = use.number, use.name, use.arguments
        value = getattr(self._objects[number], name)
        if call is not None:
            args, kwargs = call.open()
            value = value(*args, **kwargs)
        elif inspect.isroutine(value):
            return None
        if name != "user_properties":  # appending to a copy would be lost
            try:
                return pack(list(value) if isinstance(value, Iterator) else value, name)
            except PicklingError:
                pass
        return self.register(value)
