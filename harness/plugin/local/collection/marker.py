"""Reading the ``ranks`` marker: which worlds a test runs in."""

import contextlib
import dataclasses
from collections.abc import Callable

import pytest
from _pytest.nodes import Node

from harness import devices
from harness.options import DEFAULT_WORLD_SIZE, Options, parse_options
from harness.plugin.local.settings import Settings

PARAMETER = "_harness_world"
_TAKERS: dict[str, Callable[[devices.DeviceKind], bool]] = {
    "gpu_memory": lambda kind: kind.is_accelerator,
    "gpu_model": lambda kind: kind.has_gpu_model,
}


@dataclasses.dataclass(frozen=True)
class Variant:
    """One world that a marked test runs in."""

    options: Options
    marks: list[pytest.Mark] = dataclasses.field(compare=False, repr=False)

    @property
    def id(self) -> str:
        return f"{self.options.world.device}-ws{self.options.world.size}"


def closest_marks(node: Node) -> list[pytest.Mark]:
    """The markers on the function or else its class or module. Stacked ones all count."""
    found = list(node.iter_markers_with_node("ranks"))
    return [mark for owner, mark in found if owner is found[0][0]]


def variants(node: Node, settings: Settings) -> list[Variant]:
    """List the worlds that a test runs in. Raises TypeError or ValueError if a marker is wrong."""
    found = []
    marks = closest_marks(node)
    for mark in marks:
        given: dict[str, object] = {
            "timeout": settings.timeout,
            "same_line": settings.same_line,
            "allow_hazards": settings.allow_hazards,
            "check_leaks": settings.check_leaks,
            **mark.kwargs,
        }
        if settings.verify and given.get("verify") is None and not given.get("shapes_only"):
            given["verify"] = True
        if (named := given.pop("device", None)) is not None:
            kinds = devices.parse_kinds(named)
        elif given.get("shapes_only"):  # which would fill any other device's memory
            kinds = ("simcuda",)
        else:
            kinds = settings.devices or devices.default_kinds(settings.no_skip)
            if given.get("nodes", 1) != 1:  # real GPUs cannot pose as another node's
                kinds = tuple(k for k in kinds if not devices.named(k).is_hardware) or ("simcuda",)
        memory = settings.gpu_memory and f"{settings.gpu_memory}B"
        defaults = {"gpu_memory": memory, "gpu_model": settings.gpu_model}
        for kind in kinds:
            own = given | _for_kind(kind, kinds, defaults | given)
            found += [
                Variant(parse_options(size, own | {"device": kind}), marks)
                for size in settings.ranks or mark.args or (DEFAULT_WORLD_SIZE,)
            ]
    return list(dict.fromkeys(found))


def _for_kind(kind: str, kinds: tuple[str, ...], given: dict[str, object]) -> dict[str, object]:
    """Give each kind the options that it can take. Another may run beside one that can."""
    own = {}
    for option, can_take in _TAKERS.items():
        if takers := [each for each in kinds if can_take(devices.named(each))]:
            own[option] = given.get(option) if kind in takers else None
    return own


def _parametrized_variant(item: pytest.Item) -> Variant | None:
    variant: Variant | None = getattr(getattr(item, "callspec", None), "params", {}).get(PARAMETER)
    return variant


def variant_of(item: pytest.Item, settings: Settings) -> Variant:
    """The world that a marked item runs in. Raises TypeError or ValueError if there is none."""
    if (variant := _parametrized_variant(item)) is not None:
        if all(any(mark is used for used in variant.marks) for mark in closest_marks(item)):
            return variant
    elif len(possible := variants(item, settings)) == 1:
        return possible[0]
    raise ValueError(
        "this marker was added after the test was parametrized (by pytest.param or a hook), too "
        "late to make one test for each world. Put it on the function, class or module."
    )


def variant_if_any(item: pytest.Item, settings: Settings) -> Variant | None:
    with contextlib.suppress(TypeError, ValueError):
        return variant_of(item, settings) if item.get_closest_marker("ranks") else None
    return None
