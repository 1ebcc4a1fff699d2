"""Starting the fork server early, so that its imports overlap with those of the pytest process.

All of this is guesswork from the text of files. A wrong guess costs time, and changes no verdict.
"""

import os
import sys
from collections.abc import Iterable
from pathlib import Path

import pytest

from harness.driver import fleet
from harness.plugin.local.collection import marker, scanning
from harness.plugin.local.settings import Settings

REMOTE = "harness.plugin.remote.tasks"  # which ranks import, and the pytest process does not
_DRY_RUNS = ("collectonly", "showfixtures", "setupplan")
_NARROWING = (*_DRY_RUNS, "keyword", "markexpr", "deselect", "lf")


def before_conftests(config: pytest.Config) -> None:
    """Start the fork server if the command names a marked test, or a file that has one."""
    options = config.known_args_namespace
    workers = _worker_count()
    leaves_tests_to_workers = getattr(options, "numprocesses", None) and not workers
    if leaves_tests_to_workers or "TORCHELASTIC_RUN_ID" in os.environ or _is_narrowed(options):
        return
    if getattr(options, "help", False) or getattr(options, "version", False):
        return
    if len(options.file_or_dir) < workers:  # this worker may get no test
        return
    for argument in options.file_or_dir:
        name, *selection = argument.partition("[")[0].split("::")
        path = Path(config.invocation_params.dir, name)
        if path.suffix == ".py" and scanning.selects_marked(path, selection):
            config.add_cleanup(fleet.start_ahead(REMOTE))
            return


def _is_narrowed(options: object) -> bool:
    return any(getattr(options, name, None) for name in _NARROWING)


def _worker_count() -> int:
    """Return how many xdist workers there are, or 0 if this process is not one of them."""
    is_worker = "PYTEST_XDIST_WORKER" in os.environ
    return int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 0)) if is_worker else 0


class HeadStart:
    """A pytest plugin that has the fleet warm up once it is clear that it will be needed."""

    def __init__(self, config: pytest.Config, settings: Settings, owner: fleet.Fleet) -> None:
        self._config = config
        self._settings = settings
        self._fleet = owner
        self._is_light = True  # so far, nothing suggests that ranks need Dynamo, DTensor or FSDP
        self._has_begun = False
        self._expects_hypothesis = False
        owner.helpers = self._helpers

    def _helpers(self) -> tuple[str, ...]:
        if self._expects_hypothesis or "hypothesis" in sys.modules:
            return REMOTE, "harness.plugin.remote.examples"
        return (REMOTE,)

    def pytest_collectstart(self, collector: pytest.Collector) -> None:
        config = self._config
        if not isinstance(collector, pytest.Module) or (self._has_begun and not self._is_light):
            return
        if _is_narrowed(config.option) or any("::" in argument for argument in config.args):
            return
        if scanning.uses_marker(collector.path):
            self._expects_hypothesis |= b"hypothesis" in collector.path.read_bytes()
            self._warm_up([collector.path])

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        config, items = self._config, session.items
        variants = [marker.variant_if_any(item, self._settings) for item in items]
        if any(config.getoption(name, False) for name in _DRY_RUNS) or not any(variants):
            return
        self._is_light &= not any(v and v.options.world.kind.needs_dynamo for v in variants)
        conftests = (getattr(each, "__file__", "") for each in config.pluginmanager.get_plugins())
        files = {item.path for item in items} | {
            Path(name) for name in conftests if str(name).endswith("conftest.py")
        }
        if len(items) < _worker_count():
            self._fleet.expect(self._looks_light(files))  # this worker may get no test
        else:
            self._warm_up(files)

    def _looks_light(self, files: Iterable[Path]) -> bool:
        self._is_light = (
            self._is_light
            and "sympy" not in sys.modules  # which each of those imports
            and all(map(scanning.needs_only_plain_torch, files))
        )
        return self._is_light

    def _warm_up(self, files: Iterable[Path]) -> None:
        self._has_begun = True
        self._fleet.expect(self._looks_light(files))
        self._fleet.warm_up()
