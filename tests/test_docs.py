"""The code in the README and the manual runs."""

import re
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
    result = pytester.runpytest_inprocess("--harness-devices=cpu,sim", "-Wdefault")
    assert result.ret == pytest.ExitCode.OK
    assert result.parseoutcomes()["passed"] > 0


def test_the_report_in_the_readme_is_real(pytester, monkeypatch):
    shown = re.search(r"```text\n(.*?)\n```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    source = [line[4:] for line in shown.splitlines() if line.startswith(("    ", ">   "))]
    imports = "import pytest, torch, torch.distributed as dist\n\n\n"
    pytester.makepyfile(test_sync=imports + "\n".join(source))
    monkeypatch.setenv("COLUMNS", "90")
    assert shown in pytester.runpytest_inprocess("--harness-devices=cpu").stdout.str()
