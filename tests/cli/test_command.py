"""harness-sim stands between a caller and a command, and neither should notice."""

import importlib
import os
import signal
import subprocess
import sys
import venv
from pathlib import Path

import psutil
import pytest

from harness.cli import command
from harness.cli.in_command import unreached

BANNER = (
    "harness-sim: 2 simulated GPUs, computed on the CPU. This is no GPU run. "
    "Replay it with --seed 7\n"
)


def test_arguments_streams_and_status_pass_through_and_nothing_is_left(machine):
    source = """
        import sys
        print(sys.argv[1:], sys.stdin.read(), sys.users_own)
        print([name for name in sys.modules if name.startswith(("harness", "torch"))])
        sys.stderr.write("its own")
        sys.exit(7)
    """
    machine.write("program.py", source)
    machine.write("site/sitecustomize.py", "import sys; sys.users_own = 'ran'")
    (scratch := machine.folder / "tmp").mkdir()
    path = os.pathsep.join(["site", *filter(None, [os.environ.get("PYTHONPATH")])])
    machine.variables.update(PYTHONPATH=path, TMPDIR=str(scratch))
    result = machine.run(
        "--seed=7", "python", "program.py", "--gpus", "a b", "$HOME", "--", stdin="typed"
    )
    assert result.stdout == "['--gpus', 'a b', '$HOME', '--'] typed ran\n[]\n"
    assert (result.returncode, result.stderr) == (7, BANNER + "its own")
    assert list(scratch.iterdir()) == []


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_a_signal_arrives_once(machine, send):
    source = """
        import signal
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        print("ready", flush=True)
        signal.sigwait([signal.SIGINT])
        print("again:", signal.sigtimedwait([signal.SIGINT], 0.5))
    """
    machine.write("program.py", source)
    with machine.start("--seed=7", "python", "program.py", start_new_session=True) as process:
        assert process.stdout.readline() == "ready\n"
        send(process.pid, signal.SIGINT)
        assert process.communicate(timeout=60) == ("again: None\n", BANNER)
    assert process.returncode == 0


def test_ctrl_c_also_ends_what_has_left_the_process_group(machine):
    source = """
        import signal, subprocess
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        print(subprocess.Popen(["sleep", "300"], start_new_session=True).pid, flush=True)
        signal.pause()
    """
    machine.write("program.py", source)
    with machine.start("python", "program.py", start_new_session=True) as process:
        stray = psutil.Process(int(process.stdout.readline()))
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait(60) == -signal.SIGINT
    assert not stray.is_running()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "no command to run"),
        (["--gpus", "2", "--"], "no command to run"),
        (["", "train.py"], "no command to run"),
        (["--gpus", "0", "true"], "expected a number from 1 to"),
        (["--gpus", "two", "true"], "not 'two'"),
        (["--allow-hazards", "all-of-them", "true"], "all-of-them"),
        (["--expected-timeouts", "soon", "true"], "seconds"),
        (["--gpu", "2", "true"], "unrecognized arguments: --gpu"),
    ],
)
def test_bad_flags(capsys, words, message):
    with pytest.raises(SystemExit, match="2"):
        command.main(words)
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("program", "status", "message"),
    [
        ("torchrum", 127, "torchrum: command not found."),
        ("./train.py", 126, "name its interpreter or launcher: python ./train.py"),
        ("python train.py", 127, "without quotes"),
        ("4", 127, "--gpus 4"),
    ],
)
def test_a_command_that_cannot_start(machine, program, status, message):
    machine.write("train.py", "")
    result = machine.run(program)
    assert result.returncode == status
    assert message in result.stderr


def test_an_interpreter_without_this_package_stops_when_it_imports_torch(machine):
    venv.create(machine.folder / "other", symlinks=True)
    machine.write("torch.py", "")  # any module of that name sets the installation off
    machine.write("program.py", "print('so far')\ntry: import torch\nexcept Exception: pass")
    only_ours = 'PYTHONPATH="$HARNESS_SIM_STARTUP" other/bin/python program.py'
    result = machine.run("sh", "-c", only_ours)
    assert (result.returncode, result.stdout) == (1, "so far\n")
    assert "other/bin/python -m pip install sharding-harness" in result.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_process_that_we_cannot_reach_is_named_and_sees_no_gpu(machine):
    source = "import sys, torch; print(torch.cuda.device_count()); sys.stdin.read()"
    with machine.start("--seed=7", "python", "-I", "-c", source) as process:
        assert process.stderr.readline() == BANNER
        assert "has no simulated GPUs, and is not checked: python -I" in process.stderr.readline()
        assert process.communicate(timeout=120)[0] == "0\n"


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_process_that_exits_while_we_look_is_not_named():
    importlib.import_module("torch")
    mapped = Path("/proc/self/maps").read_bytes()
    assert unreached.is_unreached(mapped)
    assert not unreached.is_unreached(mapped[: mapped.index(b"\n", mapped.index(b"libtorch_py"))])


@pytest.mark.skipif(sys.platform != "linux", reason="it uses the dynamic loader's variable")
def test_a_real_driver_is_hidden(machine):
    library = machine.folder / "libcuda.so.1"
    subprocess.run(["cc", "-shared", "-x", "c", "-o", library, os.devnull], check=True)
    machine.variables["LD_LIBRARY_PATH"] = str(machine.folder)
    load = [sys.executable, "-c", "import ctypes; ctypes.CDLL('libcuda.so.1')"]
    subprocess.run(load, env=machine.variables, check=True)
    assert "OSError" in machine.run(*load).stderr
