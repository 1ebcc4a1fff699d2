"""The values in an object that a check compares, each under a key of its own."""

import dataclasses
from collections.abc import Callable, ItemsView, Iterator, Mapping, Sequence, Set
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from harness._compat import modules
from harness.checks.walk import attributes
from harness.checks.walk.parts import (
    OPAQUE,
    Part,
    Role,
    contents_of,
    holds_tensors,
    is_keyed_by_identity,
    is_literal,
    is_numeric_array,
    named,
    numbered,
    tensor_ids,
)

_SORTED_BY = 256  # elements of a tensor that is a key


@dataclasses.dataclass(frozen=True)
class Structure:
    """A leaf that describes an object's shape and is no value, such as an empty list's."""

    text: str

    def __repr__(self) -> str:
        return self.text


class Leaf(NamedTuple):
    """A value that is compared as one, and where it is in its object."""

    path: str  # as a report shows it
    value: Any
    roles: frozenset[Role] = frozenset()  # of the parts that lead to it
    is_optional: bool = False  # beside a container's contents, so an equal container may lack it


def leaves(
    root: object,
    convert: Callable[[object], object] = lambda value: value,
    *,
    closed: tuple[type, ...] = (),
) -> dict[str, Leaf]:
    """The values in ``root``, each through ``convert``, under keys that pair two such objects.

    No two share a key. Instances of ``closed`` are leaves.
    """
    found: dict[str, Leaf] = {}
    for key, leaf in _Flattener(convert, closed).flatten(root, Leaf("", None), ""):
        unique, count = key, 1
        while unique in found:
            count += 1
            unique = f"{key} #{count}"
        found[unique] = leaf._replace(path=f"{leaf.path} #{count}") if count > 1 else leaf
    return found


_Flat = list[tuple[str, Leaf]]


class _Flattener:
    """One depth-first walk of ``leaves``. It keeps the value's ancestors, to notice cycles."""

    def __init__(self, convert: Callable[[object], object], closed: tuple[type, ...]) -> None:
        self._convert, self._closed = convert, closed
        self._ancestors: dict[int, tuple[str, object]] = {}  # by id: its key, and the object itself
        # Each is opened once, or objects that all know each other would take factorial time.
        self._in_cycles: dict[int, tuple[str, object]] = {}

    def flatten(self, value: object, place: Leaf, key: str) -> _Flat:
        if id(value) in self._ancestors:
            self._in_cycles.update(
                [*self._ancestors.items()][[*self._ancestors].index(id(value)) :]
            )
        if id(value) in self._in_cycles:
            first = self._in_cycles[id(value)][0].lstrip(".") or "the whole"
            return [(key, place._replace(value=Structure(f"the same object as {first}")))]
        parts = None if isinstance(value, self._closed) else self._compared_parts(value, place)
        if parts is None:
            return [(key, Leaf(place.path, self._convert(value), place.roles, place.is_optional))]
        self._ancestors[id(value)] = key, value
        flat = self._flatten_parts(value, parts, place, key)
        del self._ancestors[id(value)]
        return flat

    def _compared_parts(self, value: Any, place: Leaf) -> list[Part] | None:
        """Return the parts of ``value`` that are compared, or None for a leaf."""
        if isinstance(value, OPAQUE) or is_numeric_array(value):
            return None
        if isinstance(value, Tensor):
            return numbered(value.unbind(), Role.ITEM) if attributes.is_nested(value) else None
        if isinstance(value, nn.Module):
            return named(_state_of(value), Role.ENTRY)
        if isinstance(value, Optimizer | LRScheduler):
            return named(value.state_dict(), Role.ENTRY)
        if isinstance(value, Iterator) and Role.ATTRIBUTE not in place.roles:
            return numbered(value, Role.ITEM)  # one that an object keeps is not ours to spend
        is_set = isinstance(value, Set) and not isinstance(value, ItemsView)
        if is_set and value and not any(map(is_keyed_by_identity, value)):
            return None
        if (contents := contents_of(value)) is not None:
            return contents
        if isinstance(value, Sequence):  # which parts_of leaves unread, as it may be a data set
            return numbered(value, Role.ITEM)
        if not attributes.is_plain(value):
            return None
        own = named(attributes.of_instance(value), Role.ATTRIBUTE)
        # An == of its own may ignore the tensors, and could not apply a tolerance to them.
        if not own or (attributes.has_equality(value) and not holds_tensors(value)):
            return None
        return [Part(".__class__", Structure(type(value).__qualname__), Role.ATTRIBUTE), *own]

    def _flatten_parts(self, value: object, parts: list[Part], place: Leaf, key: str) -> _Flat:
        flat: _Flat = []
        if not parts:
            kind = "mapping" if isinstance(value, Mapping | ItemsView) else "sequence"
            flat.append((key, place._replace(value=Structure(f"an empty {kind}"))))
        unordered: list[tuple[_Flat, Part]] = []
        for part in parts:
            if part.role is Role.MEMBER:
                unordered.append((self._below(place, part._replace(step=""), ""), part))
            elif part.role is Role.ENTRY and is_keyed_by_identity(part.key):
                unordered.append((self._below(place, Part("", part.key, Role.KEY), ""), part))
            elif part.role is not Role.KEY:
                flat += self._below(place, part, key)
                if part.role is Role.ENTRY and not is_literal(part.key):  # its repr may say less
                    step = f"{part.step} (the key)"
                    flat += self._below(place, Part(step, part.key, Role.KEY), key)
        unordered.sort(key=lambda each: _sort_key(each[0], each[1].role is Role.MEMBER))
        for index, (own, part) in enumerate(unordered):
            step = f"{{{index}}}" if part.role is Role.MEMBER else f".keys()[{index}]"
            for suffix, leaf in own:
                path = place.path + step + leaf.path.removeprefix(place.path)
                flat.append((key + step + suffix, leaf._replace(path=path)))
            if part.role is Role.ENTRY:
                flat += self._below(place, part._replace(step=f".values()[{index}]"), key)
        for part in _beside_contents(value, parts):
            flat += self._below(place._replace(is_optional=True), part, key)
        return flat

    def _below(self, place: Leaf, part: Part, key: str) -> _Flat:
        roles = place.roles if part.role in place.roles else place.roles | {part.role}
        below = Leaf(place.path + part.step, None, roles, place.is_optional)
        if isinstance(part.value, Structure):
            return [(key + part.step, below._replace(value=part.value))]
        # By position, so that a named tuple matches a plain one.
        step = f"[{part.key}]" if part.role is Role.ITEM else part.step
        return self.flatten(part.value, below, key + step)


def _state_of(module: nn.Module) -> dict[str, object]:
    state: dict[str, object] = dict((*module.named_parameters(), *module.named_buffers()))
    registered: dict[str, Tensor | None] = {}
    extra: dict[str, object] = {}
    for prefix, each in module.named_modules(remove_duplicate=False):
        prefix += "." * bool(prefix)
        own = modules.own_parameters(each) | modules.own_buffers(each)
        registered |= {prefix + name: tensor for name, tensor in own.items()}
        extra |= {prefix + name: part for name, part in modules.extra_state(each).items()}
    # torch lists a tied tensor once. Under a wrapper that renames, its other names are unknown.
    first = {id(tensor): name for name, tensor in state.items() if registered.get(name) is tensor}
    ties = {
        name: Structure(f"the same tensor as {first[id(tensor)]}")
        for name, tensor in registered.items()
        if id(tensor) in first and name not in state
    }
    return state | ties | extra


def _beside_contents(value: object, contents: list[Part]) -> list[Part]:
    """A container's public attributes that hold tensors which its contents do not."""
    if isinstance(value, Tensor | nn.Module | Optimizer | LRScheduler):
        return []
    steps = {part.step for part in contents}
    extra = [
        part
        for part in named(attributes.of_instance(value), Role.ATTRIBUTE)
        if part.step not in steps and not part.key.startswith("_")
    ]
    known = tensor_ids([part.value for part in contents]) if extra else set()
    return [part for part in extra if tensor_ids(part.value) - known]


def _sort_key(flat: _Flat, break_ties: bool) -> tuple[Sequence[object], Sequence[object]]:
    """An order by value that rounding seldom changes. A mapping's own order breaks its ties."""
    rounded, exact = [], []
    for key, leaf in flat:
        value = leaf.value
        if type(value) in (Tensor, nn.Parameter) and not (value.is_meta or value.is_quantized):
            dense = value.detach().to_dense().flatten()[: None if break_ties else _SORTED_BY].cpu()
            elements = (dense.real if dense.is_complex() else dense).double().nan_to_num()
            first = elements[:_SORTED_BY].round(decimals=4).tolist()
            rounded.append((key, f"{value.shape} {value.dtype}", first))
            exact.append(elements.tolist())
        else:
            rounded.append((key, repr(value) if is_literal(value) else "", []))
    return rounded, exact if break_ties else []
