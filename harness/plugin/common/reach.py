"""Which modules, classes and objects a function can reach, read from its bytecode.

Comparing all of a process before and after each fixture would cost more than the test. So this
follows the names that the code mentions, into the helpers and classes that it uses, and stops at
the standard library and torch. Nothing is executed, so it cannot disturb the code that it reads.
"""

import dis
import enum
import functools
import itertools
import sys
from collections.abc import Iterable, Mapping
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import NamedTuple

from harness.plugin.common import sources

Namespace = ModuleType | type

_CORE_PACKAGES = sys.stdlib_module_names | {
    *("torch", "numpy", "harness", "pytest", "_pytest", "pluggy", "hypothesis", "expecttest")
}
# Code that mentions one of these may assign to a name that it computes.
_SETTERS = frozenset({"setattr", "delattr", "patch", "vars", "__dict__"})
# What using a class calls without naming it.
_IMPLICIT = ("__new__", "__init__", "__post_init__", "__call__", "__enter__", "__exit__")
_LIBRARY_DEPTH = 2  # calls followed into installed packages
_MOST_VISITS = 20_000


class Origin(enum.IntEnum):
    """Whose code it is."""

    PROJECT = 0
    INSTALLED = 1
    CORE = 2  # the standard library, torch, NumPy and the testing tools


def origin_of(module_name: object) -> Origin:
    name = module_name if isinstance(module_name, str) else "builtins"
    if name.partition(".")[0] in _CORE_PACKAGES:
        return Origin.CORE
    path = own_attributes(sys.modules.get(name)).get("__file__")
    return Origin.INSTALLED if isinstance(path, str) and "-packages" in path else Origin.PROJECT


def origin_of_namespace(owner: Namespace) -> Origin:
    return origin_of(vars(owner).get("__name__" if isinstance(owner, ModuleType) else "__module__"))


def own_attributes(value: object) -> Mapping[str, object]:
    """``vars(value)``, without waking a lazy module, a proxy or a mock."""
    try:
        attributes: Mapping[str, object] = object.__getattribute__(value, "__dict__")
    except (AttributeError, TypeError):
        return {}
    return attributes


class Attribute(NamedTuple):
    """One attribute of a module or a class."""

    owner: Namespace
    name: str

    def __str__(self) -> str:
        return f"{self.owner.__name__}.{self.name}"


class Names(NamedTuple):
    """The names that a piece of code mentions. A string, as ``mock.patch`` takes, counts too."""

    read: frozenset[str]
    assigned: frozenset[str]  # as attributes
    assigned_globals: frozenset[str]
    modules: frozenset[str]  # that it may import


@functools.lru_cache(4096)
def names_in(code: CodeType, after: int = -1) -> Names:
    """Collect the names in code and its nested functions.

    ``after`` leaves out the instructions up to that offset.
    """
    read: set[str] = set()
    assigned: set[str] = set()
    assigned_globals: set[str] = set()
    modules: set[str] = set()
    texts: set[str] = set()
    imported: set[str] = set()

    def add_constant(constant: object) -> None:
        if isinstance(constant, CodeType):
            inner = names_in(constant)
            for ours, theirs in zip(
                (read, assigned, assigned_globals, modules), inner, strict=True
            ):
                ours.update(theirs)
        elif isinstance(constant, tuple):
            for each in constant:
                add_constant(each)
        elif isinstance(constant, str) and all(map(str.isidentifier, parts := constant.split("."))):
            read.update(parts)
            texts.add(parts[-1])
            modules.update(_prefixes(constant))

    for instruction in dis.get_instructions(code):
        operation, argument = instruction.opname, instruction.argval
        if instruction.offset <= after:
            continue
        if operation == "LOAD_CONST":
            add_constant(argument)
        elif operation in ("STORE_ATTR", "DELETE_ATTR"):
            assigned.add(argument)
        elif operation in ("STORE_GLOBAL", "DELETE_GLOBAL"):
            assigned_globals.add(argument)
        elif operation == "IMPORT_NAME":
            modules.update((argument, argument.partition(".")[0]))
        elif operation == "IMPORT_FROM":
            imported.add(argument)
        elif "LOAD_" in operation:
            pair = argument if isinstance(argument, tuple) else (argument,)  # from Python 3.13
            read.update(name for name in pair if isinstance(name, str))
    if not _SETTERS.isdisjoint(read):
        assigned |= texts - imported  # an import statement lists its names as strings
    return Names(*map(frozenset, (read | imported, assigned, assigned_globals, modules)))


def _prefixes(dotted: str) -> Iterable[str]:
    return itertools.accumulate(dotted.split("."), "{}.{}".format)


class Reach:
    """What some functions can reach. It lives in the pytest process, for one fixture's set-up."""

    def __init__(self, context: Iterable[object]) -> None:
        """``context`` is what the functions may be handed, such as the test's class."""
        self.namespaces: dict[int, Namespace] = {}
        # The attributes that hold data, each with the closest origin of the code that names it.
        self.attributes: dict[Attribute, Origin] = {}
        self.objects: dict[int, object] = {}  # other data, such as what a closure holds
        # What the project's own code mentions.
        self.read: set[str] = set()
        self.assigned: set[str] = set()
        self.assigned_globals: set[str] = set()
        self.modules: set[str] = set()
        self.assigns_computed_names = False
        self._context = [each for each in context if each is not None]
        self._visited: set[tuple[int, int]] = set()
        self._pending: list[tuple[object, Names, int]] = []

    @property
    def does_anything(self) -> bool:
        return bool(self.read or self.assigned or self.assigned_globals or self.objects)

    def add(self, *values: object) -> "Reach":
        """Follow callables. Anything else counts as data that they hold."""
        nothing = Names(frozenset(), frozenset(), frozenset(), frozenset())
        self._pending += [(value, nothing, 0) for value in values]
        return self._explore()

    def add_code(self, names: Names, namespace: dict[str, object], held: list[object]) -> "Reach":
        """Follow code that has no function of its own, such as the rest of a generator."""
        self._enter(names, namespace, held, 0)
        return self._explore()

    def _explore(self) -> "Reach":
        while self._pending and len(self._visited) < _MOST_VISITS:
            value, names, depth = self._pending.pop()
            is_function = type(value) is FunctionType  # which has names of its own
            if (key := (id(value), 0 if is_function else hash(names))) not in self._visited:
                self._visited.add(key)
                self._visit(value, names, depth)
        return self

    def _visit(self, value: object, names: Names, depth: int) -> None:
        kind = type(value)  # isinstance would ask a proxy for its __class__
        if kind is FunctionType:
            assert isinstance(value, FunctionType)
            self._visit_function(value, depth)
        elif kind is MethodType:
            assert isinstance(value, MethodType)
            self._visit_method(value.__func__, value.__self__, names, depth)
        elif kind is functools.partial:
            assert isinstance(value, functools.partial)
            parts = (value.func, *value.args, *value.keywords.values())
            self._pending += [(part, names, depth) for part in parts]
        elif issubclass(kind, ModuleType):
            assert isinstance(value, ModuleType)
            self._visit_namespace(value, None, names, depth)
        elif issubclass(kind, type):
            assert isinstance(value, type)
            self._visit_class(value, value, names, depth)
        elif kind is str:
            if not _SETTERS.isdisjoint(names.read):  # it may be a target for mock.patch
                self._visit_target(str(value), depth)
        elif not kind.__module__.startswith(("_pytest.", "pluggy.")):
            self._visit_instance(value, names, depth)

    def _visit_target(self, target: str, depth: int) -> None:
        names = Names(frozenset(target.split(".")), frozenset(), frozenset(), frozenset())
        modules = map(sys.modules.get, _prefixes(target))
        self._pending += [(module, names, depth) for module in modules if module is not None]

    def _visit_function(self, function: FunctionType, depth: int) -> None:
        names = names_in(function.__code__)
        held = [*sources.closure_of(function).values(), *(function.__defaults__ or ())]
        if wrapped := vars(function).get("__wrapped__"):
            self._pending.append((wrapped, names, depth))
        self._enter(names, function.__globals__, held, depth)

    def _enter(
        self, names: Names, namespace: dict[str, object], held: list[object], depth: int
    ) -> None:
        origin = origin_of(namespace.get("__name__"))
        if origin is Origin.CORE:  # only for what it was given, as pytest is given setUpClass
            self._pending += [(each, names, depth) for each in held]
            return
        depth += origin is Origin.INSTALLED
        if depth > _LIBRARY_DEPTH:
            return
        roots = [sources.module_with(namespace), *held]
        if depth <= 1:
            self.read |= names.read
            self.assigned_globals |= names.assigned_globals
        if origin is Origin.PROJECT or not self.namespaces:  # or it is a plugin's fixture itself
            self.assigned |= names.assigned
            self.assigns_computed_names |= not _SETTERS.isdisjoint(names.read)
            self.modules |= names.modules
        roots += [*map(sys.modules.get, names.modules), *(() if depth else self._context)]
        self._pending += [(root, names, depth) for root in roots if root is not None]

    def _visit_method(self, function: object, receiver: object, names: Names, depth: int) -> None:
        self._pending.append((function, names, depth))
        if type(function) is FunctionType and origin_of(function.__module__) is not Origin.CORE:
            names = names_in(function.__code__)
            depth += origin_of(function.__module__) is Origin.INSTALLED
        if depth <= _LIBRARY_DEPTH:
            self._pending.append((receiver, names, depth))

    def _visit_instance(self, value: object, names: Names, depth: int) -> None:
        if not any(value is each for each in self._context):
            self.objects[id(value)] = value
        attributes = own_attributes(value)
        for name in (*names.read, "__wrapped__"):
            if name in attributes:
                self._pending.append((attributes[name], names, depth))
        if origin_of(type(value).__module__) is not Origin.CORE:
            self._visit_class(type(value), value, names, depth)

    def _visit_class(self, kind: type, receiver: object, names: Names, depth: int) -> None:
        for base in kind.__mro__:
            if vars(base).get("__module__", "builtins") != "builtins":
                self._visit_namespace(base, receiver, names, depth)

    def _visit_namespace(
        self, owner: Namespace, receiver: object, names: Names, depth: int
    ) -> None:
        self.namespaces[id(owner)] = owner
        members = vars(owner)
        for name in (*names.read, *(_IMPLICIT if receiver is not None else ())):
            if name not in members:
                continue
            member = members[name]
            kind = type(member)
            if kind in (classmethod, staticmethod, property):
                member = member.fget if kind is property else member.__func__
            if receiver is not None and type(member) is FunctionType:
                self._visit_method(member, receiver, names, depth)
                continue
            if not issubclass(kind, ModuleType | type | FunctionType):
                attribute = Attribute(owner, name)
                origin = Origin.INSTALLED if depth else Origin.PROJECT
                self.attributes[attribute] = min(origin, self.attributes.get(attribute, origin))
            self._pending.append((member, names, depth))
