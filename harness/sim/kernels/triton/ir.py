"""Reading the text of Triton's IR, TTIR, and finding which arguments each access may reach."""

import collections
import dataclasses
import functools
import itertools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

LOADS = ("tt.load", "tt.descriptor_load", "tt.descriptor_gather")
STORES = ("tt.store", "tt.descriptor_store", "tt.descriptor_scatter")
ATOMICS = ("tt.atomic_rmw", "tt.atomic_cas", "tt.descriptor_reduce")
ANYWHERE = -1  # in place of an argument, for an address that the kernel has got as a number

_VALUE = r"%[\w.$-]+(?:#\d+)?"
_TYPE = r"(!tt\.tensordesc)?(?:<?tensor)?<?((?:\d+x)*)(!tt\.ptr<)?(bf16|f8E\w+|[su]?[fi]\d+)\b"
_Names = collections.ChainMap[str, int]


class Type(NamedTuple):
    """A scalar or a block of them. For a pointer, ``element`` is what it points to."""

    shape: tuple[int, ...]
    element: str
    is_pointer: bool
    is_descriptor: bool


@dataclasses.dataclass
class Block:
    """Ops that run in order. Every value of a module has a number of its own."""

    arguments: list[int]
    types: list[Type]
    ops: list["Op"] = dataclasses.field(default_factory=list)


Region = dict[str, Block]  # by label, with the entry first


@dataclasses.dataclass(eq=False)
class Op:
    """One instruction."""

    name: str
    text: str  # as printed, for its attributes
    operands: list[int]
    results: list[int]
    regions: list[Region]
    targets: list[tuple[str, list[int]]]  # of a branch: each label, and the values for that block
    types: list[Type]  # those of its signature
    line: str  # of the kernel's source
    reaches: frozenset[int] = frozenset()  # for an access: the places of the kernel's arguments
    run: Any = None  # the interpreter's function for it

    def find(self, pattern: str) -> str:
        """Return what the pattern's group matches in its text, or else an empty string."""
        return match[1] if (match := re.search(pattern, self.text)) else ""

    def number(self, attribute: str) -> int:
        return int(self.find(rf"\b{attribute} = (-?\d+)") or 0)

    @property
    def string(self) -> str:
        escaped = self.find(r'"(.*?)"').replace("\\\\", "\\5C").encode()
        return re.sub(rb"\\(\w\w)", lambda code: bytes([int(code[1], 16)]), escaped).decode()

    @property
    def callee(self) -> str:
        return self.find(r'@("[^"]*"|[^(]+)')


class Module:
    """A kernel and the functions that it calls."""

    def __init__(self, text: str) -> None:
        self._places = dict(re.findall(r"^(#loc\d*) = (.*)", text, re.MULTILINE))
        self._lines = (each.strip() for each in text.splitlines())
        self._numbers = itertools.count()
        self.functions: dict[str, Region] = {}
        for line in self._lines:
            if line.startswith("tt.func"):
                op = self._read_op(line, _Names())
                self.functions[op.callee] = op.regions[0]
                if line.startswith("tt.func public"):
                    self.kernel = op.regions[0]
        self.parameters = entry(self.kernel)
        self._trace_pointers()

    def ops(self) -> Iterator[Op]:
        for function in self.functions.values():
            yield from walk(function)

    @functools.cached_property
    def read(self) -> set[int]:
        """The places of the arguments that it may read."""
        return {at for op in self.ops() if op.name not in STORES for at in op.reaches}

    @functools.cached_property
    def written(self) -> set[int]:
        return {at for op in self.ops() if op.name not in LOADS for at in op.reaches}

    @property
    def reaches_anywhere(self) -> bool:
        return ANYWHERE in self.read or ANYWHERE in self.written

    def _read_op(self, line: str, names: _Names) -> Op:
        defined, name, text = re.findall(r'^(?:(%[^=]*) = )?"?([\w.]+)"?(.*)', line)[0]
        bare = tail = re.sub(r'"[^"]*"', "", text)
        # A loop and a function name their first block's arguments in their own line.
        own = re.findall(rf"({_VALUE})(?: = |: )", bare)
        uses = [each for each in re.findall(_VALUE, bare) if each not in own]
        operands = [self._value(each, names) for each in uses]
        regions: list[Region] = []
        while tail.endswith("{"):
            region, line = self._read_region(own, _declared_types(bare), names.new_child())
            regions.append(region)
            own, tail = [], line
        results = []
        for each, count in re.findall(r"(%[^:, ]+)(?::(\d+))?", defined):
            numbered = [f"{each}#{at}" for at in range(int(count))] if count else [each]
            results += [self._value(result, names, is_new=True) for result in numbered]
        targets = [
            (label, [names[each] for each in re.findall(_VALUE, given)])
            for label, given in re.findall(r"(\^\w+)(\(.*?\))?", bare)
        ]
        types = _types_in(re.sub(r"\{.*?\}|loc\(.*", "", tail).rpartition(" : ")[2])
        return Op(name, text, operands, results, regions, targets, types, self._place(line))

    def _read_region(self, own: list[str], types: list[Type], names: _Names) -> tuple[Region, str]:
        """Read up to the closing line, and return that too."""
        block = Block([self._value(each, names, is_new=True) for each in own], types)
        region = {"": block}
        while not (line := next(self._lines)).startswith("}"):
            if line.startswith("^"):
                if not block.ops:
                    region.clear()
                given = re.findall(_VALUE, re.sub(r'"[^"]*"', "", line))
                block = Block([self._value(each, names, is_new=True) for each in given], [])
                region[re.split("[(:]", line)[0]] = block
            else:
                block.ops.append(self._read_op(line, names))
        return region, line

    def _value(self, name: str, names: _Names, is_new: bool = False) -> int:
        if name not in names:  # a block may use what a later one of its function defines
            names.maps[0 if is_new else -2][name] = next(self._numbers)
        return names[name]

    def _place(self, text: str) -> str:
        """Follow a location's aliases to the innermost line."""
        found = re.search(r'"([^"]*)":(\d+):\d|#loc\d*', text[text.find("loc(") :])
        if found is None:
            return "an unknown line"
        return f"{found[1]}:{found[2]}" if found[2] else self._place(self._places[found[0]])

    def _trace_pointers(self) -> None:
        ops, parameters = list(self.ops()), self.parameters
        roots: dict[int, set[int]] = collections.defaultdict(set)
        for at, (value, kind) in enumerate(
            zip(parameters.arguments, parameters.types, strict=True)
        ):
            if kind.is_pointer or kind.is_descriptor:
                roots[value].add(at)
        for op in ops:
            if op.name == "tt.int_to_ptr":
                roots[op.results[0]].add(ANYWHERE)
        flows = [each for op in ops for each in self._flows(op)]
        while any(roots[source] - roots[to] for to, source in flows):
            for to, source in flows:
                roots[to] |= roots[source]
        for op in ops:
            if op.name in LOADS + STORES + ATOMICS:
                op.reaches = frozenset(roots[op.operands[0]] or {ANYWHERE})

    def _flows(self, op: Op) -> Iterator[tuple[int, int]]:
        """Yield each value that may point where another does, and that other."""
        pairs: list[tuple[list[int], list[int]]] = []
        regions = [self.functions[op.callee]] if op.name == "tt.call" else op.regions
        ends = [block.ops[-1:] for region in regions for block in region.values()]
        returned = [end[0].operands for end in ends if end and not end[0].targets]
        if op.name == "scf.for":
            carried = entry(regions[0]).arguments[1:]
            pairs = [(carried, each) for each in (op.operands[3:], *returned)]
            pairs.append((op.results, carried))
        elif op.name == "scf.while":
            before, after = (entry(each).arguments for each in regions)
            passed = returned[0][1:]
            pairs = [(before, op.operands), (before, returned[1]), (after, passed)]
            pairs.append((op.results, passed))
        elif regions:
            pairs = [(op.results, each) for each in returned]
            pairs.append((entry(regions[0]).arguments, op.operands))
        elif any(each.is_pointer for each in op.types) or "make_tensor_desc" in op.name:
            sources = op.operands[: 1 if op.name == "tt.addptr" else None]
            if op.name not in LOADS + ATOMICS:
                yield from itertools.product(op.results, sources)
        elif op.name == "arith.select":
            yield from itertools.product(op.results, op.operands[1:])
        for region in regions:
            pairs += [
                (region[label].arguments, given)
                for block in region.values()
                for end in block.ops[-1:]
                for label, given in end.targets
            ]
        for receivers, sources in pairs:
            yield from zip(receivers, sources, strict=False)


def entry(region: Region) -> Block:
    return next(iter(region.values()))


def walk(region: Region) -> Iterator[Op]:
    for block in region.values():
        for op in block.ops:
            yield op
            for inner in op.regions:
                yield from walk(inner)


def _declared_types(header: str) -> list[Type]:
    return [_types_in(each)[0] for each in re.findall(rf"{_VALUE}: (\S+)", header)]


def _types_in(text: str) -> list[Type]:
    return [
        Type(tuple(map(int, sizes.split("x")[:-1])), element, bool(pointer), bool(descriptor))
        for descriptor, sizes, pointer, element in re.findall(_TYPE, text)
    ]
