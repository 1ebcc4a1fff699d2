"""Installed outside the checkout, the README's example runs in an empty project."""

import re
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
OFFLINE = ["--no-deps", "--no-build-isolation", "--no-index"]


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def as_a_wheel(source):
    run(*PIP, "wheel", *OFFLINE, "--wheel-dir", source / "dist", source)
    return next(source.glob("dist/*.whl"))


def as_a_git_url(source):
    identity = ["-c", "user.name=tests", "-c", "user.email=", "-c", "commit.gpgsign=false"]
    for step in (["init"], ["add", "."], [*identity, "commit", "-m", "all"]):
        run("git", *step, cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("package", [as_a_wheel, as_a_git_url])
@pytest.mark.thorough
def test_the_readmes_example(tmp_path, monkeypatch, package):
    source, environment, project = (tmp_path / name for name in ("source", "venv", "project"))
    shutil.copytree(ROOT / "harness", source / "harness")
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, source)
    venv.create(environment, symlinks=True)
    packages = next(environment.glob("lib/*/site-packages"))
    run(*PIP, "install", *OFFLINE, "--target", packages, package(source))
    shutil.rmtree(source)
    # The dependencies are borrowed, since torch is too large to install twice.
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    assert (packages / "harness/py.typed").exists()

    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    where = "@pytest.mark.ranks(1)\ndef test_where(): assert harness.__file__.startswith({!r})"
    project.mkdir()
    (project / "test_readme.py").write_text(f"{example}\n{where.format(str(packages))}\n")
    monkeypatch.delenv("PYTHONPATH", raising=False)
    output = run(environment / "bin/python", "-m", "pytest", "-k", "cpu", cwd=project)
    assert re.search(r"= [3-9] passed", output)

    # Only the installed .pth file can reach a process whose PYTHONPATH has been replaced.
    python, count = environment / "bin/python", "import torch; print(torch.cuda.device_count())"
    simulate = [python, "-m", "harness.simulate", "--gpus", "3"]
    assert run(*simulate, "env", "PYTHONPATH=.", python, "-c", count, cwd=project) == "3\n"
