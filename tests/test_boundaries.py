"""Rules about where code may stand, which the import contracts cannot state."""

import ast
from pathlib import Path

import pytest

import harness

PACKAGE = Path(harness.__file__).parent
NAMES = {"simcuda", "cuda", "nccl", "gloo"}
# Private attributes that are not torch's: Python's, pytest's, Hypothesis's, coverage's.
PRIVATE_ELSEWHERE = {"_replace", "_asdict", "_make", "_fields", "_getframe", "_exit"}


def files_outside(*places):
    return [
        path
        for path in sorted(PACKAGE.rglob("*.py"))
        if path.relative_to(PACKAGE).parts[0].removesuffix(".py") not in places
    ]


def is_private(name):
    return name.startswith("_") and not name.startswith("__")


def our_private_names():
    """Those that the package itself defines or assigns."""
    names = set()
    for path in files_outside("sim", "_compat"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.FunctionDef):
                names.add(node.name)
            elif isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name):
                names.add(node.target.id)
            elif isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self":
                names.add(node.attr)
    return names


def private_uses_of_torch(source, ours=frozenset()):
    """Without types, any private attribute counts in a file that deals with torch."""
    nodes = list(ast.walk(ast.parse(source)))
    imports = [
        f"{getattr(node, 'module', None) or ''}.{alias.name}".lstrip(".").split(".")
        for node in nodes
        if isinstance(node, ast.Import | ast.ImportFrom)
        for alias in node.names
    ]
    from_torch = [parts for parts in imports if parts[0] == "torch"]
    found = [".".join(parts) for parts in from_torch if any(map(is_private, parts))]
    for node in nodes if from_torch else ():
        is_foreign = isinstance(node, ast.Attribute) and node.attr not in ours | PRIVATE_ELSEWHERE
        if is_foreign and is_private(node.attr):
            found.append(ast.unparse(node))
    return found


def comparisons_of_names(source):
    found = []
    for node in ast.walk(ast.parse(source)):
        is_call = isinstance(node, ast.Call)
        asks = is_call and ast.unparse(node.func).endswith(("hasattr", "startswith", "endswith"))
        if asks or isinstance(node, ast.Compare):
            constants = {each.value for each in ast.walk(node) if isinstance(each, ast.Constant)}
            found += [ast.unparse(node)] * bool(constants & NAMES)
    return found


def test_private_torch_apis_stay_in_the_simulator_and_one_package():
    ours = frozenset(our_private_names())
    paths = files_outside("sim", "_compat")
    uses = {path.name: private_uses_of_torch(path.read_text(), ours) for path in paths}
    assert {name: found for name, found in uses.items() if found} == {}


def test_only_a_kind_of_device_knows_its_name():
    paths = files_outside("sim", "cuda", "backends")
    uses = {path.name: comparisons_of_names(path.read_text()) for path in paths}
    assert {name: found for name, found in uses.items() if found} == {}


@pytest.mark.parametrize(
    ("find", "source"),
    [
        (private_uses_of_torch, "from torch.utils._pytree import tree_map"),
        (private_uses_of_torch, "import torch\ntensor._local_tensor"),
        (comparisons_of_names, "world.device in ('cpu', 'simcuda')"),
        (comparisons_of_names, "hasattr(torch, 'cuda')"),
    ],
)
def test_the_scans_see_a_breach(find, source):
    assert len(find(source)) == 1
