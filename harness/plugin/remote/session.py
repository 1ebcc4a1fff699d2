"""Making a rank behave as the pytest process would: imports, asserts, logs and snapshots."""

import contextlib
import functools
import inspect
import logging
import os
import sys
import threading
import traceback
import types
import warnings
from pathlib import Path
from typing import Any

import expecttest
import pluggy
import pytest
from _pytest import assertion
from _pytest.assertion import rewrite
from _pytest.pathlib import import_path

from harness.plugin.common import messages, plans, sources
from harness.plugin.remote import line_coverage
from harness.plugin.remote.standins import make_config
from harness.rank.runtime import Runtime, performer
from harness.wire import parcels
from harness.wire.link import Link

_joined: "RankSession | None" = None


@performer.register
def _join(plan: plans.JoinSession, runtime: Runtime) -> None:
    global _joined
    if _joined is None:
        _joined = RankSession(runtime.link, plan)
        if plan.coverage is not None:
            line_coverage.start(runtime, plan.coverage)
    _joined.rewrite_asserts_in(plan.rewrite or ())


def joined() -> "RankSession":
    assert _joined is not None
    return _joined


class RankSession:
    """What stands in for pytest's session in a rank, for as long as its process lives."""

    def __init__(self, link: Link, plan: plans.JoinSession) -> None:
        self.plan = plan
        self.config = make_config(link, plan)
        self.conftests: list[types.ModuleType] = []  # of the current test, outermost first
        self._stray_errors: list[Warning] = []
        self._link = link
        self._hook = None
        parcels.reducers.append(sources.reduce)
        sources.import_with(self._import)
        if plan.rewrite is not None:
            tracer = pluggy.PluginManager("pytest").trace
            vars(self.config).update(trace=tracer, add_cleanup=lambda undo: None)
            self._hook = assertion.install_importhook(self.config)
            del vars(self.config)["add_cleanup"]
            # Rewriting reads this, also after a task or in a forked child, where none can ask.
            self.config.getini("enable_assertion_pass_hook")
            _let_driver_rewrite(link)
        self._explain_comparisons()
        self._forward_logs()
        self._keep_stray_errors()
        _report_snapshots(link)

    def rewrite_asserts_in(self, names: tuple[str, ...]) -> None:
        if self._hook is not None:
            # pytest marks every file of an installed plugin. Ours are imported at any moment, even
            # in the middle of a message, when the driver cannot be asked to rewrite them.
            theirs = (name for name in names if name.partition(".")[0] != "harness")
            self._hook._must_rewrite.update(name for name in theirs if name not in sys.modules)
            self._hook._marked_for_rewrite_cache.clear()

    def _import(self, source: sources.Source) -> types.ModuleType:
        for conftest in source.conftests:
            sys.modules[conftest.name] = sources.module_of(conftest)
        if source.name == "conftest":  # outside packages they all have this name
            sys.modules.pop("conftest", None)
        path = list(sys.path)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the driver showed them when it collected
            module = import_path(
                source.path,
                mode=self.plan.import_mode,
                root=Path(self.plan.root),
                consider_namespace_packages=self.plan.namespace_packages,
            )
        sys.path[:] = [entry for entry in sys.path if entry not in path] + path
        return module

    def _explain_comparisons(self) -> None:
        """Enter pytest's own wrapper, which connects rewritten asserts to the hooks, for good."""

        def compare(**arguments: Any) -> list[Any]:
            owners = [*reversed(self.conftests), assertion]
            hooks = filter(None, (getattr(o, "pytest_assertrepr_compare", None) for o in owners))
            return [
                hook(**{name: arguments[name] for name in inspect.signature(hook).parameters})
                for hook in hooks
            ]

        hooks = types.SimpleNamespace(
            pytest_assertrepr_compare=compare,
            pytest_assertion_pass=types.SimpleNamespace(get_hookimpls=list),
        )
        item: Any = types.SimpleNamespace(ihook=hooks, config=self.config)
        self._wrapper = assertion.pytest_runtest_protocol(item)
        next(self._wrapper)

    def _forward_logs(self) -> None:
        root = logging.getLogger()
        handler = _LogForwarder(self._link)
        handler.setFormatter(logging.Formatter(self.plan.log_format))
        if (level := self.plan.log_level) is not None:
            handler.setLevel(level)
            root.setLevel(min(root.level, level))
        root.addHandler(handler)

    def _keep_stray_errors(self) -> None:
        """Keep errors in threads and destructors as warnings.

        pytest does so too, and filters can fail a test for them.
        """

        def keep(category: type[Warning], heading: str, report: Any) -> None:
            lines = traceback.format_exception(
                report.exc_type, report.exc_value, report.exc_traceback
            )
            self._stray_errors.append(category(f"{heading}\n\n{''.join(lines)}"))

        threading.excepthook = functools.partial(
            keep, pytest.PytestUnhandledThreadExceptionWarning, "Exception in a thread"
        )
        sys.unraisablehook = functools.partial(
            keep, pytest.PytestUnraisableExceptionWarning, "Exception ignored"
        )

    def warn_of_stray_errors(self) -> None:
        while self._stray_errors:
            warnings.warn(self._stray_errors.pop(0), stacklevel=1)


class _LogForwarder(logging.Handler):
    def __init__(self, link: Link) -> None:
        super().__init__()
        self._link = link

    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(OSError):
            self._link.tell(messages.Logged(self.format(record)))


def _let_driver_rewrite(link: Link) -> None:
    """Have the driver rewrite asserts.

    Where bytecode is not cached, every new rank would otherwise rewrite the same files.
    """
    rewrite_here = rewrite._rewrite_test

    def rewrite_test(path: Path, config: Any) -> Any:
        if link.in_task and link.in_rank_process():
            return link.ask(messages.RewriteAsserts(path)).open()
        return rewrite_here(path, config)

    vars(rewrite)["_rewrite_test"] = rewrite_test


def _report_snapshots(link: Link) -> None:
    """While accepting, tell the driver every snapshot, so that it sees when ranks disagree."""
    check = expecttest.assert_expected_inline

    @functools.wraps(check)
    def check_or_report(actual: str, expect: str, skip: int = 0, **options: Any) -> None:
        __tracebackhide__ = True
        if not os.environ.get("EXPECTTEST_ACCEPT"):
            return check(actual, expect, skip + 1, **options)
        if filters := options.get("expect_filters"):
            actual = expecttest.replace_many(filters, actual)
        caller = sys._getframe(1 + skip)
        position = options.get("pos") or expecttest.PositionInfo(
            caller.f_code.co_filename, caller.f_lineno
        )
        return link.tell(
            messages.SnapshotSeen(position.filename, position.lineno, actual, actual != expect)
        )

    expecttest.assert_expected_inline = check_or_report
