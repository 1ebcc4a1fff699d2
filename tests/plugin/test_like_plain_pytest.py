"""Generated suites get the same verdicts with the marker as without it, or a warning."""

import itertools
import textwrap

from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

HEADER = """
import math, unittest
from unittest import mock
class Registry: items = []
"""
ENDINGS = st.sampled_from(
    ["pass"] * 6 + ["1 / 0", "{}[0]", "pytest.fail()", "pytest.skip()", "pytest.xfail()"]
)
# Each with the test's assertion that it has not happened.
EFFECTS = {
    "mock.patch('math.tau', 0)": "assert math.tau",
    "mock.patch.object(Registry, 'items', [1])": "assert not Registry.items",
    "torch.no_grad()": "assert torch.is_grad_enabled()",
    "mock.patch.dict(os.environ, EFFECT='1')": "assert 'EFFECT' not in os.environ",
}
ADDERS = ["request.addfinalizer", "request.node.addfinalizer"]
WIDE_ON_RANKS = "(scope='class')\n@harness.on_ranks"
MARKS = ["", "", "", "@pytest.mark.xfail", "@pytest.mark.xfail(raises=KeyError)"]


@st.composite
def finalizers(draw, may_nest):
    lines = []
    for _ in range(draw(st.integers(0, 2))):
        finalizer = f"lambda: exec({draw(ENDINGS)!r})"
        if may_nest and draw(st.booleans()):
            finalizer = f"lambda: request.addfinalizer({finalizer})"
            lines.append(f"request.addfinalizer({finalizer})")
        else:
            lines.append(f"{draw(st.sampled_from(ADDERS))}({finalizer})")
    return lines


def block(heading, lines):
    return f"{heading}\n{textwrap.indent(chr(10).join(lines), '    ')}"


@st.composite
def fixtures(draw, name):
    scope = draw(st.sampled_from(["function", "function", "class"]))
    site = draw(st.sampled_from(["", "@harness.on_ranks\n"]))
    effect = draw(st.sampled_from([None, None, *EFFECTS]))
    lines = [
        "items = []",
        *draw(finalizers(may_nest=True)),
        draw(st.sampled_from(["pass"] * 10 + ["1 / 0", "pytest.skip()"])),
        f"with {effect}: yield items" if effect else "yield items",
        draw(ENDINGS | st.just("assert not items")),
    ]
    return block(f"@pytest.fixture(scope={scope!r})\n{site}def {name}(request):", lines)


@st.composite
def classes(draw, number):
    """Two fixtures, and a class of tests that use them."""
    names = [f"first{number}", f"second{number}"]
    source = [draw(fixtures(name)) for name in names]
    is_case, methods = draw(st.booleans()), []
    for index in range(draw(st.integers(1, 3))):
        used = draw(st.lists(st.sampled_from(names), unique=True))
        steps = [f"{name}.append(1)" for name in used] + [f"assert not {name}" for name in used]
        lines = draw(st.lists(st.sampled_from(["pass", *steps, *EFFECTS.values()]), max_size=3))
        mark = draw(st.sampled_from(MARKS))
        if is_case:
            lines = [line for line in lines if not any(name in line for name in names)]
            lines += [f"with self.subTest(): {end}" for end in draw(st.lists(ENDINGS, max_size=2))]
            mark += f"\n@pytest.mark.usefixtures(*{used})" * bool(used)
            heading = f"{mark}\ndef test_{index}(self):"
        else:
            # pytest itself refuses a finalizer for a test whose teardown has begun.
            lines = [*draw(finalizers(may_nest=False)), *lines]
            heading = f"{mark}\ndef test_{index}(self, request, {', '.join(used)}):"
        methods.append(block(heading, [*lines, draw(ENDINGS)]))
    return "\n".join(
        [*source, block(f"class Test{number}({'unittest.TestCase' * is_case}):", methods)]
    )


def is_red(verdict):
    return verdict.worst in ("failed", "error")


# One suite has many independent classes, since starting pytest costs more than running them.
@settings(
    max_examples=max(2, settings().max_examples // 10),
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
@given(st.tuples(*map(classes, range(20))))
def test_the_marker_changes_no_verdict_silently(verdicts, monkeypatch, parts):
    # pytest drops a test's other finalizers when one raises a group that holds a skip. The
    # patches that it then leaves behind would make both runs depend on garbage collection.
    monkeypatch.setattr("_pytest.runner.TEST_OUTCOME", BaseException)
    source = HEADER + "\n".join(parts)
    plain = verdicts(source)
    marked = verdicts(f"{source}\npytestmark = pytest.mark.ranks(2)")
    assert plain.keys() == marked.keys()
    for name, tests in itertools.groupby(plain, lambda test: test.partition("::")[0]):
        part = parts[int(name.removeprefix("Test"))]
        may_differ = False  # for the rest of the class, whose teardown comes with its last test
        for test in tests:
            may_differ |= bool(marked[test].warnings)
            assert may_differ or is_red(plain[test]) == is_red(marked[test]), f"{test} in\n{part}"
            # As docs/limits.md says, ranks that replace others build their wide fixtures anew.
            may_differ |= WIDE_ON_RANKS in part and marked[test].worst not in ("passed", "skipped")
