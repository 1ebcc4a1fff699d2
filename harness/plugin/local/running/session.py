"""Teaching ranks to import what this pytest session has imported, the way it did."""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import ModuleType

import pytest
from _pytest.assertion.rewrite import _rewrite_test, assertstate_key
from _pytest.logging import get_log_level_for_setting

from harness.plugin.common import messages, plans, sources
from harness.plugin.local.arguments.proxies import ProxyTable
from harness.plugin.local.running import line_coverage
from harness.wire import parcels


class SessionMirror:
    """Knows the session's test modules and conftests, in the pytest process."""

    def __init__(self, config: pytest.Config, proxies: ProxyTable) -> None:
        self._config = config
        self._proxies = proxies
        self._sources: dict[ModuleType, sources.Source] = {}
        self._code: dict[Path, parcels.Parcel] = {}
        self._initializer: plans.JoinSession | None = None
        self._coverage: parcels.Parcel | None = None

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        parcels.reducers.append(sources.reduce)
        try:
            yield
        finally:
            parcels.reducers.remove(sources.reduce)
            for source in self._sources.values():
                sources.unregister(source)

    def register_modules(self, items: Iterable[pytest.Item]) -> None:
        conftests = [
            plugin
            for plugin in self._config.pluginmanager.get_plugins()
            if isinstance(plugin, ModuleType) and _path(plugin).name == "conftest.py"
        ]
        conftests.sort(key=lambda module: len(_path(module).parts))
        tests = dict.fromkeys(item.module for item in items if isinstance(item, pytest.Function))
        for module in (*conftests, *filter(None, tests)):
            above = tuple(
                self._sources[conftest]
                for conftest in conftests
                if conftest in self._sources and _path(conftest).parent in _path(module).parents
            )
            source = sources.Source(str(_path(module)), module.__name__, above)
            sources.register(self._sources.setdefault(module, source), module)
        # Now, since a no_cover test pauses it, and may be the one that starts the ranks.
        self._coverage = line_coverage.configuration(str(self._config.invocation_params.dir))
        self._initializer = None

    def initializer(self) -> plans.JoinSession:
        if self._initializer is None:
            self._initializer = self._describe()
        return self._initializer

    def rewritten(self, rank: int, asked: messages.RewriteAsserts) -> parcels.Parcel:
        """A file's code with its asserts rewritten."""
        if (path := asked.path) not in self._code:
            self._code[path] = parcels.pack(_rewrite_test(path, self._config), str(path))
        return self._code[path]

    def _describe(self) -> plans.JoinSession:
        config = self._config
        hook = getattr(config.stash.get(assertstate_key, None), "hook", None)
        logs = config.pluginmanager.has_plugin("logging")
        return plans.JoinSession(
            config=self._proxies.register(config).number,
            root=str(config.rootpath),
            import_mode=config.getoption("importmode"),
            namespace_packages=config.getini("consider_namespace_packages"),
            rewrite=hook and tuple(sorted({*hook._must_rewrite, *hook._rewritten_names})),
            log_level=get_log_level_for_setting(config, "log_level") if logs else None,
            log_format=(config.getoption("log_format") or config.getini("log_format"))
            if logs
            else "%(message)s",
            coverage=self._coverage,
        )


def _path(module: ModuleType) -> Path:
    return Path(getattr(module, "__file__", None) or "")
