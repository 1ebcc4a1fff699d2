"""What can be told about test files by reading them, before or without importing them."""

import ast
import fnmatch
import os
from collections.abc import Callable, Iterator
from pathlib import Path

import pytest


def uses_marker(path: Path) -> bool:
    return _has_node(path, b"mark.ranks", _is_marker)


def may_need_ranks(path: Path) -> bool:
    """Also where the marker is imported under another name, which shows by the use of ``world``."""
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


def _is_marker(node: ast.AST) -> bool:
    is_named_so = isinstance(node, ast.Attribute) and node.attr == "ranks"
    return is_named_so and ast.unparse(node).endswith("mark.ranks")


def _is_world(node: ast.AST) -> bool:
    is_argument = isinstance(node, ast.arg) and node.arg == "world"
    return is_argument or (isinstance(node, ast.Attribute) and ast.unparse(node) == "self.world")
