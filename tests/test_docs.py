"""The code in the README and the manual runs."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"(<!-- prelude -->\n)?```python\n(.*?)```", re.DOTALL)


def programs():
    """A page with a prelude is one program. Elsewhere, each block is one."""
    for page in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))):
        blocks = BLOCK.findall(page.read_text())
        if any(is_prelude for is_prelude, _ in blocks):
            yield page.name, "\n".join(code for _, code in blocks)
        else:
            yield from ((f"{page.name}:{index}", code) for index, (_, code) in enumerate(blocks))


PROGRAMS = dict(programs())


@pytest.mark.parametrize("name", PROGRAMS)
def test_block(pytester, name):
    code = PROGRAMS[name]
    if "def test_" not in code:
        code = f"def test_script():\n    exec({code!r}, {{'__name__': '__main__'}})"
    pytester.makepyfile(code)
    result = pytester.runpytest_inprocess("--harness-devices=cpu,simcuda", "-Wdefault")
    assert result.ret == pytest.ExitCode.OK
    assert result.parseoutcomes()["passed"] > 0


def test_the_report_in_the_readme_is_real(pytester, monkeypatch):
    shown = re.search(r"```text\n(.*?)\n```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    source = [line[4:] for line in shown.splitlines() if line.startswith(("    ", ">   "))]
    imports = "import pytest, torch, torch.distributed as dist\n\n\n"
    pytester.makepyfile(test_sync=imports + "\n".join(source))
    monkeypatch.setenv("COLUMNS", "90")
    assert shown in pytester.runpytest_inprocess("--harness-devices=cpu").stdout.str()


@pytest.mark.thorough
def test_an_undocumented_public_name_fails_the_build(tmp_path):
    pytest.importorskip("sphinx", reason="needs the docs extra")
    names = ["harness.OpReport", "harness.World.mesh", "harness.run", "harness.strategies.splits"]
    forgetting = "".join(f"\n{name}.__doc__ = None" for name in names)
    (tmp_path / "conf.py").write_text(
        f"{(ROOT / 'docs/conf.py').read_text()}import harness{forgetting}"
    )
    (tmp_path / "index.md").write_text((ROOT / "docs/api.md").read_text())
    command = [sys.executable, "-m", "sphinx", "--fail-on-warning", "-b", "dummy", ".", "out"]
    build = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert build.returncode == 1
    assert sorted(re.findall(r"(\S+) has no docstring", build.stderr)) == names
