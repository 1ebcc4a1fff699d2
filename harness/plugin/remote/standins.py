"""pytest's config, nodes and other session objects, as a rank sees them."""

import collections
import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest
from _pytest._io import TerminalWriter

from harness.plugin.common import messages, plans
from harness.plugin.common.finalizers import Finalizer
from harness.wire.link import Link
from harness.wire.parcels import pack

# Those given to an object of the driver's, by the key under which the driver will ask for them.
finalizers_by_key: dict[int, list[Finalizer]] = collections.defaultdict(list)


class DriverObject:
    """Reading an attribute or calling a method does so on the real object, in the driver."""

    def __init__(self, link: Link, number: int, **local: object) -> None:
        vars(self).update(local, _link=link, _number=number)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if name in ("addfinalizer", "add_cleanup"):  # in the driver it would run on copies
            return self._add_finalizer
        answer = self._link.ask(messages.UseObject(self._number, name))
        return functools.partial(self._call, name) if answer is None else self._open(answer)

    def _add_finalizer(self, finalizer: Finalizer) -> None:
        finalizers_by_key[self._link.ask(messages.AddFinalizer(self._number))].append(finalizer)

    def _call(self, name: str, /, *args: object, **kwargs: object) -> Any:
        call = pack((args, kwargs), f"an argument of {name}")
        return self._open(self._link.ask(messages.UseObject(self._number, name, call)))

    def _open(self, answer: Any) -> Any:
        if isinstance(answer, plans.Proxied):
            return DriverObject(self._link, answer.number)
        return answer.open()

    def __call__(self, *args: object, **kwargs: object) -> Any:
        return self._call("__call__", *args, **kwargs)

    def __contains__(self, item: object) -> Any:
        return self._call("__contains__", item)

    def __getitem__(self, key: object) -> Any:
        return self._call("__getitem__", key)

    def __iter__(self) -> Any:
        return iter(self._call("__iter__"))

    def __repr__(self) -> str:
        return "<an object in the pytest process>"


class _CaptureManager:
    """What ``capsys`` and ``capfd`` need. The driver does the capturing around them."""

    def __init__(self) -> None:
        self._fixture: Any = None

    def set_fixture(self, fixture: Any) -> None:
        if self._fixture is not None:
            names = f"{fixture.request.fixturename} and {self._fixture.request.fixturename}"
            pytest.fail(f"cannot use {names} at the same time", pytrace=False)
        self._fixture = fixture

    def unset_fixture(self) -> None:
        self._fixture = None

    @contextlib.contextmanager
    def global_and_fixture_disabled(self) -> Iterator[None]:
        self._fixture._suspend()
        try:
            yield
        finally:
            self._fixture._resume()


class _PluginManager:
    def __init__(self, config: DriverObject) -> None:
        self._config = config
        self._capture = _CaptureManager()

    def get_plugin(self, name: str) -> Any:
        return self._capture if name == "capturemanager" else self._real().get_plugin(name)

    def has_plugin(self, name: str) -> Any:
        return name != "terminalreporter" and self._real().has_plugin(name)

    getplugin = get_plugin
    hasplugin = has_plugin

    def _real(self) -> Any:
        return self._config.__getattr__("pluginmanager")


def make_config(link: Link, session: plans.JoinSession) -> Any:
    config = DriverObject(link, session.config, rootpath=Path(session.root), stash=pytest.Stash())
    vars(config).update(pluginmanager=_PluginManager(config), get_terminal_writer=TerminalWriter)
    for name in ("getini", "get_verbosity"):  # asked at every failing assert
        vars(config)[name] = functools.cache(functools.partial(config._call, name))
    return config
