"""Whole programs: how they start ranks, and that nothing outlives them."""

import os
import resource
import signal
import subprocess
import sys

import psutil
import pytest

HANGING_TEST = """
import os, subprocess, sys, time, pytest

@pytest.mark.ranks(2, device="cpu")
def test_hang(world):
    sleep = [sys.executable, "-c", "import time; time.sleep(600)"]
    subprocess.Popen(sleep, start_new_session=bool(world.rank))
    world.gather(None)
    print("READY", flush=True)
    time.sleep(600)
"""


def python(*arguments, **options):
    return subprocess.run(
        [sys.executable, *arguments], capture_output=True, text=True, timeout=300, **options
    )


def test_a_script_needs_no_main_guard_and_its_classes_survive(tmp_path):
    (tmp_path / "script.py").write_text(
        "import harness\n"
        "print('started')\n"
        "class Mine(Exception): pass\n"
        "def fail(world): raise Mine(world.size)\n"
        "try: harness.run(fail)\n"
        "except Mine as error: print('caught', error)\n"
        "harness.run(fail)\n"
    )
    result = python("script.py", cwd=tmp_path)
    assert result.stdout == "started\ncaught 2\n"
    assert 'script.py", line 4, in fail' in result.stderr


@pytest.mark.thorough
def test_python_c_with_preload_and_spawn(tmp_path):
    (tmp_path / "noted.py").write_text("import os; IMPORTED_BY = os.getpid()")
    program = (
        "import harness, os, sys\n"
        "def look(world): return sys.modules['noted'].IMPORTED_BY == os.getpid(), hash('a')\n"
        "for start in ('fork', 'spawn'):\n"
        "    harness.configure(start=start, preload=['noted'])\n"
        "    (own, first), (_, second) = harness.run(look)\n"
        "    print(start, own, first == second)\n"
        "print('torch' in sys.modules)"
    )
    result = python("-c", program, cwd=tmp_path)
    assert result.stdout == "fork False True\nspawn True False\nFalse\n", result.stderr


def test_a_run_without_marked_tests_starts_nothing_and_imports_no_torch(pytester):
    pytester.makepyfile(
        """
        import sys, psutil, harness

        def test_plain():
            "This mentions @pytest.mark.ranks(2) but does not use it."
            assert "torch" not in sys.modules
            assert psutil.Process().children() == []
        """
    )
    pytester.makeconftest(
        "from harness.cuda import gpus\n"
        "gpus._DRIVER_FILE = __file__  # as on a machine with GPUs\n"
        "has_cuda = gpus._torch_has_cuda\n"
        "gpus._torch_has_cuda = lambda: has_cuda() or True"
    )
    pytester.runpytest_subprocess().assert_outcomes(passed=1)


def forbid_writing_files():
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))


@pytest.mark.parametrize(
    "arguments",
    [
        ["-c", "import harness\ntry: harness.run(id)\nexcept harness.HarnessError as e: exit(e)"],
        ["-m", "pytest", "-s", "--harness-devices=cpu"],
        pytest.param(["-m", "harness.conformance"], marks=pytest.mark.thorough),
    ],
    ids=["run", "pytest", "conformance"],
)
def test_no_usable_temporary_folder_is_a_clear_error(tmp_path, arguments):
    (tmp_path / "test_it.py").write_text("import pytest\n@pytest.mark.ranks(1)\ndef test_a(): pass")
    arguments = [*arguments, *["-p", "no:cacheprovider"] * ("pytest" in arguments)]
    result = python("-B", *arguments, cwd=tmp_path, preexec_fn=forbid_writing_files)
    shown = result.stdout + result.stderr
    assert result.returncode in (1, 2)
    assert "no usable temporary folder" in shown and "Set TMPDIR" in shown
    assert "Traceback" not in shown


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL], ids=lambda s: s.name)
def test_nothing_outlives_an_ended_run(tmp_path, ending):
    (tmp_path / "test_hang.py").write_text(HANGING_TEST)
    (temp := tmp_path / "temp").mkdir()
    environment = {k: v for k, v in os.environ.items() if not k.startswith("TORCHINDUCTOR")}
    with subprocess.Popen(
        [sys.executable, "-m", "pytest", "-sq"],
        cwd=tmp_path,
        env={**environment, "TMPDIR": str(temp)},
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as run:
        assert any("READY" in line for line in run.stdout)
        family = psutil.Process(run.pid).children(recursive=True)
        os.killpg(run.pid, ending)
        run.communicate(timeout=60)
    assert run.returncode == (2 if ending == signal.SIGINT else -ending)
    assert len(family) == 5  # the fork server, two ranks and a child of each
    _, alive = psutil.wait_procs(family, timeout=30)
    assert [each for each in alive if each.status() != psutil.STATUS_ZOMBIE] == []
    assert list(temp.iterdir()) == []
