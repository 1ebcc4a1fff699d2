"""``--pdb`` and ``breakpoint()`` in a rank, on pytest's terminal."""

import bdb
import contextlib
import pdb
from collections.abc import Generator, Iterator
from typing import Any

import pytest
from _pytest import debugging

from harness.driver import console
from harness.errors import HarnessError
from harness.plugin.local.running.execution import RankTest
from harness.plugin.local.running.state import SessionState
from harness.protocol import PostMortem, Prompt


class Debugging:
    """A pytest plugin that lends the terminal to the ranks' debuggers."""

    def __init__(self, config: pytest.Config, state: SessionState) -> None:
        self._config = config
        self._state = state
        self._prompts = 0
        state.fleet.handlers[Prompt] = self._read_command

    def _read_command(self, rank: int, prompt: Prompt) -> str:
        if hasattr(self._config, "workerinput"):
            raise HarnessError(
                f"rank {rank} reached a breakpoint, and an xdist worker has no terminal. Pass -n 0."
            )
        self._prompts += 1
        with self._terminal():
            try:
                return console.read_command(rank, prompt)
            except bdb.BdbQuit:
                pytest.exit("Quitting debugger")

    @contextlib.contextmanager
    def _terminal(self) -> Iterator[None]:
        config = self._config
        # This is how pytest-timeout and faulthandler learn to stop their clocks.
        config.hook.pytest_enter_pdb(config=config, pdb=pdb.Pdb(readrc=False))
        capture: Any = config.pluginmanager.getplugin("capturemanager")
        was_capturing = (
            capture and capture._global_capturing and capture._global_capturing.is_started()
        )
        if was_capturing:
            capture.suspend(in_=True)
        try:
            yield
        finally:
            if was_capturing:
                capture.resume()

    @pytest.hookimpl(wrapper=True)
    def pytest_exception_interact(self) -> Generator[None, object, object]:
        """Open the failed rank's debugger in place of pytest's own, after the usual report."""
        test, in_driver = self._state.test, debugging.post_mortem

        def post_mortem(failure: Any) -> None:
            if not (test and self._debug_failed_rank(test)):
                in_driver(failure)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(debugging, "post_mortem", post_mortem)
            return (yield)

    def _debug_failed_rank(self, test: RankTest) -> bool:
        """Open a post-mortem in the rank that failed. False if no rank has the failure to show."""
        crew, prompts = test.crew, self._prompts
        if crew is None or crew.failed is None or (rank := crew.failed.rank) is None:
            return False
        reason = "it waited for ranks that have stopped"
        try:
            if any(crew.clean_up(PostMortem(rank), self._state.listener(), test.options)):
                return True
        except HarnessError as error:  # raised from this hook, it would end the session
            reason = str(error)
        if has_opened := self._prompts > prompts:
            print(f"The debugger of rank {rank} has ended: {reason}")
        return has_opened
