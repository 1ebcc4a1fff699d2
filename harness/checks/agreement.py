"""One outcome for all ranks, so that none is left waiting for a peer that has raised."""

from collections.abc import Callable
from typing import TypeVar

from harness._util.text import each_side
from harness.rank.world import World
from harness.wire import failures

__tracebackhide__ = True

Value = TypeVar("Value")


def check_world(check: str, world: object) -> None:
    if not isinstance(world, World):
        raise TypeError(
            f"{check} takes the world fixture first, not {type(world).__name__}. Call it on all "
            "ranks, in a test marked with @pytest.mark.ranks."
        )


def from_rank_zero(world: World, value: Value) -> Value:
    """Rank 0's ``value``. Each rank has its own seed, so random inputs would differ otherwise."""
    return world.gather(value if world.rank == 0 else None)[0]  # type: ignore[return-value]


def run_on_rank_zero(world: World, decide: Callable[[], Value]) -> Value:
    """Rank 0 calls ``decide``. All ranks return its result, or raise its exception."""
    if world.rank:
        result, failure = from_rank_zero(world, (None, None))
        if failure is not None:
            raise failure.rebuild()
        return result  # type: ignore[return-value]
    try:
        value = decide()
    except Exception as error:
        from_rank_zero(world, (None, failures.capture(error)))
        raise
    from_rank_zero(world, (value, None))
    return value


def fail_together(world: World, heading: str, problems: list[str]) -> None:
    found = {rank: "; ".join(own) for rank, own in enumerate(world.gather(problems)) if own}
    if found:
        raise AssertionError(f"{heading}:\n{each_side(found)}")
