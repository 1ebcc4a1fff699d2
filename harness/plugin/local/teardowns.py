"""What a fixture's teardown in the pytest process may read."""

import functools
import gc
from collections.abc import Iterable
from types import BuiltinFunctionType, CellType, GeneratorType, MethodType

from harness.plugin.common.reach import Reach, names_in


def reach_of_teardown(finalizers: Iterable[object], context: Iterable[object]) -> Reach:
    """``finalizers`` are pytest's for the fixture, one of which resumes it after its ``yield``."""
    reach = Reach(context)
    for finalizer in finalizers:
        arguments = finalizer.args if isinstance(finalizer, functools.partial) else ()
        generator = next((each for each in arguments if isinstance(each, GeneratorType)), None)
        if generator is None:
            reach.add(finalizer)
        else:
            _add_rest(reach, generator)
    return reach


def _add_rest(reach: Reach, generator: "GeneratorType[object, object, object] | None") -> None:
    while isinstance(generator, GeneratorType) and (frame := generator.gi_frame) is not None:
        names = names_in(frame.f_code, frame.f_lasti)
        held = [value for name, value in frame.f_locals.items() if name in names.read]
        reach.add_code(names, frame.f_globals, held)
        shares_variables = not names.read.isdisjoint(frame.f_code.co_cellvars)
        for each in gc.get_referents(generator):
            if _is_open_with_block(each):
                reach.add(each, each.__self__)
                _add_rest(reach, getattr(each.__self__, "gen", None))
            elif isinstance(each, CellType) and shares_variables:
                reach.add(each)
        generator = generator.gi_yieldfrom  # type: ignore[assignment]


def _is_open_with_block(held: object) -> bool:
    """Until the block ends, the frame holds the bound method that will end it."""
    is_bound = isinstance(held, MethodType | BuiltinFunctionType)
    return is_bound and held == getattr(held.__self__, "__exit__", None)  # type: ignore[attr-defined]
