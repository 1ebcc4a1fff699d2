"""What ``st.data()`` gives a rank."""

import contextlib
import functools
from types import FunctionType
from typing import TYPE_CHECKING, Any, TypeVar, cast

from harness import seeds
from harness._util.text import shorten
from harness.errors import PeerLeft
from harness.plugin.common import messages
from harness.wire import link
from harness.wire.parcels import pack

if TYPE_CHECKING:
    from hypothesis.strategies import SearchStrategy

Drawn = TypeVar("Drawn")


def _note_what_repr_hides(hidden: list[str], value: Any) -> object:
    """Collect what a strategy's repr leaves out.

    Two ranks' strategies can read alike, and differ in a closure or deep inside a tensor.
    """
    if isinstance(value, FunctionType) and not value.__globals__["__name__"].startswith(
        "hypothesis."
    ):
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # not assigned yet
                if isinstance(cell.cell_contents, int | float | str | tuple | list):
                    hidden.append(f"{name}={shorten(repr(cell.cell_contents), 200)}")
    elif type(value).__name__ == "Tensor" and not (value.is_meta or value.is_sparse):
        hidden.append(f"tensor #{seeds.derive(value.tolist()):x}")
    return NotImplemented


class RankData:
    """Lives in a rank, and asks the pytest process for each draw."""

    def draw(self, strategy: "SearchStrategy[Drawn]", label: object = None) -> Drawn:
        from hypothesis.strategies._internal.strategies import check_strategy

        __tracebackhide__ = True
        check_strategy(strategy, "strategy")
        description = repr(strategy) + ("" if label is None else f", label={label!r}")
        hidden: list[str] = []
        request = pack(
            (strategy, label),
            f"the strategy {description}",
            "It is drawn in the pytest process, so draw an index and look the object up here.",
            functools.partial(_note_what_repr_hides, hidden),
        )
        if hidden:
            description += f" with {', '.join(hidden)}"
        drawn = link.current().ask(messages.Draw(description, request))
        if drawn is None:
            raise PeerLeft
        return cast(Drawn, drawn.open())

    __call__ = draw  # newer Hypothesis lets data stand for the draw function of a composite

    def __repr__(self) -> str:
        return "data(...)"
