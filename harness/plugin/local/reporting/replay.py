"""The command at the end of each failure that runs it again, alone."""

import os
import shlex
from collections.abc import Generator, Iterator

import pytest

from harness.plugin.local import settings
from harness.plugin.local.collection import marker
from harness.plugin.local.running.execution import EXAMPLES, plain_id, seed_of


class ReplayCommands:
    """A pytest plugin that adds the replay command to each failure's report."""

    def __init__(self, chosen: settings.Settings) -> None:
        self._settings = chosen

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if report.failed and (variant := marker.variant_if_any(item, self._settings)) is not None:
            examples: list[str | None] = [*dict.fromkeys(item.stash.get(EXAMPLES, ()))]
            command = "\n".join(
                shlex.join(self._words(item, variant, example)) for example in examples or [None]
            )
            if hasattr(report.longrepr, "addsection"):
                report.longrepr.addsection("replay", command)  # type: ignore[union-attr]
            else:
                report.sections.append(("replay", command))
        return report

    def _words(
        self, item: pytest.Item, variant: marker.Variant, example: str | None
    ) -> Iterator[str]:
        config = item.config
        path = os.path.relpath(item.path, config.invocation_params.dir)
        if (kind := variant.options.world.kind).is_simulated_hardware:
            yield from ("harness-sim", "--gpus", str(kind.count()))
        yield "pytest"
        yield f"{'./' * path.startswith(('-', '@'))}{path}::{plain_id(item).partition('::')[2]}"
        yield f"--harness-devices={variant.options.world.device}"
        yield f"--harness-seed={seed_of(item, self._settings.seed)}"
        if example is not None:
            yield f"--harness-example={example}"
        yield from settings.given_on_command_line(config, but=("devices", "seed", "example"))
        for option, name in (("-c", "inifilename"), ("--rootdir", "rootdir")):
            if value := config.getoption(name, None):
                yield from (option, str(value))
        for override in config.getoption("override_ini", None) or ():
            if override.startswith("harness_"):
                yield from ("-o", override)
        if (mode := config.getoption("importmode")) != "prepend":
            yield f"--import-mode={mode}"
        if isinstance(shuffle := config.getoption("randomly_seed", None), int):
            yield f"--randomly-seed={shuffle}"
