"""Between them, the shares that .ci/run chooses from hold every slow test."""

import shutil
import subprocess
from pathlib import Path

import pytest
from hypothesis import settings

ROOT = Path(__file__).parents[1]
SOURCE = """
    @pytest.mark.thorough
    @pytest.mark.parametrize("n", range(30))
    def test_slow(n): pass
    def test_sweep(seeds): assert len(seeds) == 20
    def test_quick(): assert False
"""
WORDS = "two_nodes two_nodes_deepspeed trl flash_attention deepspeed lightning megatron page new"
LIBRARIES = [f"test_{name}" for name in WORDS.split()]


@pytest.fixture
def share(tmp_path):
    """Run the script beside a ./dev that prints its arguments, and return the lines."""
    shutil.copytree(ROOT / ".ci", tmp_path / ".ci")
    (tmp_path / "dev").write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    (tmp_path / "dev").chmod(0o755)

    def run(*arguments):
        command = [tmp_path / ".ci/share", *arguments]
        return subprocess.check_output(command, text=True).splitlines()

    return run


@pytest.fixture
def project(suite, pytester):
    """``suite``, under the project's own conftest.py."""
    shutil.copy(ROOT / "conftest.py", pytester.path)
    profile = settings.get_current_profile_name()
    yield suite
    settings.load_profile(profile)  # that file loads its own


@pytest.fixture
def passed(project):
    """Run a file, and return the names of the tests that passed."""

    def run(source, *arguments):
        result = project(source, *arguments, "-n0", "-o", "markers=thorough")
        assert result.ret == pytest.ExitCode.OK
        return [report.head_line for report in result.reprec.listoutcomes()[0]]

    return run


def test_every_share_is_some_commits(share):
    names = share("--list")
    chosen = [share("--of", f"{0xFFFFF00 + n:x}{'0' * 33}")[0] for n in range(len(names))]
    assert sorted(chosen) == sorted(names)


@pytest.mark.parametrize(
    ("job", "source", "expected"),
    [
        ("test", SOURCE, [*(f"test_slow[{n}]" for n in range(30)), "test_sweep"]),
        ("libraries", "\n".join(f"def {name}(): pass" for name in LIBRARIES), LIBRARIES),
    ],
    ids=["thorough", "libraries"],
)
def test_each_slow_test_is_in_one_share(share, passed, job, source, expected):
    commands = [share(name) for name in share("--list")]
    ran = [name for own, *rest in commands if own == job for name in passed(source, *rest)]
    assert sorted(ran) == sorted(expected)


@pytest.mark.parametrize("arguments", [[], ["thorough-0"], ["--of", "main"]], ids=str)
def test_the_script_refuses_what_is_no_share(share, arguments):
    with pytest.raises(subprocess.CalledProcessError, match="exit status 2"):
        share(*arguments)


@pytest.mark.parametrize("text", ["0/3", "4/3", "2"])
def test_the_option_refuses_what_is_no_share(project, text):
    assert f"'{text}' is no share" in project(SOURCE, f"--thorough-share={text}").stderr.str()
