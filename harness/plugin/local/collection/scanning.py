"""What can be told about test files by reading them, before or without importing them."""

import ast
import fnmatch
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import pytest

_LIGHT_PACKAGES = {
    *("expecttest", "harness", "hypothesis", "numpy", "psutil", "pytest", "torch"),
    *sys.stdlib_module_names,
}
# The parts of torch, and of this package, that lead to Dynamo, DTensor or FSDP.
_HEAVY_WORDS = re.compile(
    rb"optim|compile|dynamo|export|checkpoint|fsdp|DataParallel|DispatchMode|pipelining"
    rb"|distributed\.tensor|functional_collectives|\bmesh|\bfx\b|\bmeta\b"
    rb"|harness\.(assert_|check_|watch_|strategies)|from harness"
)


def uses_marker(path: Path) -> bool:
    return _has_node(path, b"mark.ranks", _is_marker)


def selects_marked(path: Path, names: Sequence[str]) -> bool:
    """Whether the node id of that file and those names takes in a test that shows the marker."""
    try:
        node: ast.Module | ast.FunctionDef | ast.ClassDef = ast.parse(path.read_bytes())
    except (OSError, SyntaxError, ValueError):
        return False
    parts: list[ast.AST] = []
    for name in names:
        parts += [each for each in node.body if _sets_pytestmark(each)]
        defined = [each for each in node.body if isinstance(each, ast.FunctionDef | ast.ClassDef)]
        if not (found := [each for each in defined if each.name == name]):
            return False
        node = found[-1]
        parts += node.decorator_list
    if not isinstance(node, ast.FunctionDef):
        parts.append(node)
    return any(_is_marker(each) for part in parts for each in ast.walk(part))


def needs_only_plain_torch(path: Path) -> bool:
    """Whether the file's text shows only plain torch.

    There is no telling what another package of the user's needs.
    """
    try:
        source = path.read_bytes()
        if _HEAVY_WORDS.search(source):
            return False
        nodes = list(ast.walk(ast.parse(source)))
    except (OSError, SyntaxError, ValueError):
        return False
    modules = [alias.name for n in nodes if isinstance(n, ast.Import) for alias in n.names]
    modules += ["." if n.level else n.module or "" for n in nodes if isinstance(n, ast.ImportFrom)]
    packages = {name.partition(".")[0] for name in modules}
    return packages <= _LIGHT_PACKAGES


def may_need_ranks(path: Path) -> bool:
    """Whether the file uses the marker or ``world``, which shows a marker under another name."""
    return uses_marker(path) or _has_node(path, b"world", _is_world)


def files_at(root: Path, config: pytest.Config) -> Iterator[Path]:
    """That file, or the Python files that pytest could find in that folder."""
    ignored = config.getini("norecursedirs")
    yield root
    for folder, children, files in os.walk(root):
        if "pyvenv.cfg" in files:
            children.clear()
            continue
        children[:] = [c for c in children if not any(fnmatch.fnmatch(c, p) for p in ignored)]
        yield from (Path(folder, name) for name in files if name.endswith(".py"))


def _has_node(path: Path, text: bytes, matches: Callable[[ast.AST], bool]) -> bool:
    try:
        source = path.read_bytes()
        return text in source and any(map(matches, ast.walk(ast.parse(source))))
    except (OSError, SyntaxError, ValueError):
        return False


def _sets_pytestmark(node: ast.AST) -> bool:
    return isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "pytestmark"


def _is_marker(node: ast.AST) -> bool:
    is_named_so = isinstance(node, ast.Attribute) and node.attr == "ranks"
    return is_named_so and ast.unparse(node).endswith("mark.ranks")


def _is_world(node: ast.AST) -> bool:
    is_argument = isinstance(node, ast.arg) and node.arg == "world"
    return is_argument or (isinstance(node, ast.Attribute) and ast.unparse(node) == "self.world")
