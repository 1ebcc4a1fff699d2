"""What a fixture's set-up changes in the pytest process, besides giving its value."""

import operator
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping
from types import ModuleType
from typing import NamedTuple

from harness.plugin.common.contents import Snapshot, is_mutable
from harness.plugin.common.reach import Attribute, Namespace, Origin, Reach, origin_of_namespace
from harness.plugin.local import process_settings

ABSENT = object()
# Ranks mirror the first two. The others change by themselves.
_IGNORED = {
    *(Attribute(sys, "path"), Attribute(warnings, "filters")),
    *(Attribute(sys, name) for name in ("modules", "stdout", "stderr", "path_importer_cache")),
}


class Effects(NamedTuple):
    """What one fixture's set-up has changed."""

    replaced: dict[Attribute, object]  # assigned or deleted, each with its earlier value
    mutated: list[Attribute]  # changed in place
    settings: list[str]
    exposed: list[Attribute]  # those that the fixture's value is


class EffectWatcher:
    """Made just before one fixture's set-up in the pytest process, and asked just after it."""

    def __init__(
        self,
        function: object,
        context: list[object],
        arguments: list[object],
        given: Iterable[Attribute],
    ) -> None:
        """``context`` is the test's module, class and instance, as far as the scope has them.

        ``given`` are the attributes that are among the arguments, by way of other fixtures.
        """
        self._function, self._context = function, context
        self._reach = reach = Reach([*context, *arguments]).add(function)
        if "torch" in reach.modules:  # the fixture would import it, and hide what it then sets
            import torch  # noqa: F401
        owners = [
            *reach.namespaces.values(),
            *(c for c in self._context if isinstance(c, Namespace)),
        ]
        self._members = {id(owner): (owner, dict(vars(owner))) for owner in owners}
        self._snapshots = {
            attribute: Snapshot(vars(attribute.owner).get(attribute.name))
            for attribute in (*reach.attributes, *given)
            if attribute not in _IGNORED and not attribute.name.startswith("__")
        }
        self._modules = dict(sys.modules) if "modules" in reach.read else None
        self._module_count = len(sys.modules)
        self._settings = process_settings.read()

    def effects(self, value: object, has_teardown: bool) -> Effects:
        replaced = dict(self._replaced())
        mutated = [
            attribute
            for attribute, snapshot in self._snapshots.items()
            if attribute not in replaced and snapshot.has_changed()
        ]
        # A fixture that builds something may fill caches, or seed, on its way. One that gives
        # nothing is there for its effects.
        builds = value is not None or any(
            attribute.owner is each for attribute in replaced for each in self._context
        )
        settings = process_settings.changed(self._settings, process_settings.read())

        def is_meant(attribute: Attribute, in_place: bool) -> bool:
            reach, origin = self._reach, origin_of_namespace(attribute.owner)
            if in_place:
                is_explicit = reach.attributes.get(attribute, Origin.PROJECT) is Origin.PROJECT
            else:
                is_explicit = attribute.name in reach.assigned or reach.assigns_computed_names
            if origin is Origin.PROJECT:
                is_cache = builds and not has_teardown and attribute.name.startswith("_")
                return not is_cache or (is_explicit and not in_place)
            return is_explicit or (origin is Origin.INSTALLED and not builds)

        return Effects(
            {
                attribute: before
                for attribute, before in replaced.items()
                if is_meant(attribute, False) or any(attribute.owner is c for c in self._context)
            },
            [attribute for attribute in mutated if is_meant(attribute, True)]
            + self._fake_modules(),
            [name for name in settings if name != process_settings.SEED or not builds],
            [each for each in self._snapshots if vars(each.owner).get(each.name, ABSENT) is value]
            if is_mutable(value)
            else [],
        )

    def _replaced(self) -> Iterator[tuple[Attribute, object]]:
        for owner, before in self._members.values():
            for name in _differing(before, vars(owner)):
                if name in before or self._is_real_addition(owner, name):
                    yield Attribute(owner, name), before.get(name, ABSENT)
        if len(sys.modules) != self._module_count:
            yield from self._assigned_in_new_modules()

    def _is_real_addition(self, owner: Namespace, name: str) -> bool:
        """Python and lazy modules add names by themselves, as they import and pickle."""
        if name in self._reach.assigned:
            return True
        is_lazy = "__getattr__" in vars(owner) or hasattr(type(owner), "__getattr__")
        if is_lazy or origin_of_namespace(owner) is not Origin.PROJECT:
            return self._reach.assigns_computed_names and name not in self._reach.read
        return not (name.startswith("__") or isinstance(vars(owner)[name], ModuleType))

    def _assigned_in_new_modules(self) -> Iterator[tuple[Attribute, object]]:
        """A module that the fixture imported has no earlier state, so its code must tell."""
        reach = Reach(self._context).add(self._function)
        for key, owner in reach.namespaces.items():
            if key not in self._members and origin_of_namespace(owner) is not Origin.CORE:
                for name in (reach.assigned | reach.assigned_globals) & vars(owner).keys():
                    yield Attribute(owner, name), ABSENT

    def _fake_modules(self) -> list[Attribute]:
        """Entries of ``sys.modules`` that no import made."""
        if self._modules is not None:
            for name in _differing(self._modules, sys.modules):
                if name in self._reach.modules and getattr(
                    sys.modules.get(name), "__spec__", 0
                ) in (0, None):
                    return [Attribute(sys, "modules")]
        return []


def _differing(before: Mapping[str, object], after: Mapping[str, object]) -> list[str]:
    if len(before) == len(after) and all(map(operator.is_, before.values(), after.values())):
        return []
    return [
        name
        for name in {**before, **after}
        if before.get(name, ABSENT) is not after.get(name, ABSENT)
    ]
