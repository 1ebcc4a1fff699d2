"""Does a collective of the user's own give what its reference computes?"""

import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from harness import reference as references
from harness._compat.eager import Future
from harness._compat.functional import unwrapped, waited
from harness._util.text import indent, shorten
from harness.checks import agreement, barriers
from harness.checks.differences import widen
from harness.collectives.comparison import wrong_elements
from harness.errors import add_note
from harness.rank.world import World
from harness.samples import numbers, parameters
from harness.samples.collective_call import CollectiveCall
from harness.samples.layouts import laid_out, written_outside
from harness.stand_ins import refuse_mode

Reference = Callable[[Sequence[Any]], Sequence[Any]]

_MOST_SHOWN = 16


class WrongResult(AssertionError):
    """A difference that the check found, as opposed to an assertion in the checked function."""


def check_collective(
    world: World,
    fn: Callable[..., object],
    call: CollectiveCall,
    *,
    in_place: bool | None = None,
    reference: Reference | None = None,
) -> None:
    """Fail unless ``fn`` gives, on every member of the group, what the call's reference does.

    All ranks must call it. It checks values, shape, dtype, device, the input, the memory around
    it and, if the call asks, the gradient.

    ``fn`` gets this rank's input, and by keyword those that it names of ``group``, ``op``, ``src``,
    ``dst``, ``group_src``, ``group_dst``, ``input_split_sizes``, ``output_split_sizes``,
    ``async_op`` and ``call``. It returns its output, or None or a work if that is its input.
    ``in_place`` says which of the two it must be. ``reference(inputs_by_rank)`` replaces the
    named reference, as for a gather along another dimension.
    """
    __tracebackhide__ = True
    refuse_mode("check_collective")
    agreement.check_world("check_collective", world)
    if not isinstance(call, CollectiveCall):
        raise TypeError(f"call must come from strategies.collective_calls, not be {call!r}.")
    if call.ranks[-1] >= world.size:
        raise ValueError(f"{call!r} needs {call.ranks[-1] + 1} ranks, and there are {world.size}.")
    parameters.check_accepts(fn, call, world.size)
    group = world.group(call.ranks)
    token = world.gather(uuid.uuid4().hex)[0] if call.name == "barrier" else ""
    if group is None:
        return
    check = _CallCheck(world, call, reference or call.outputs)
    try:
        problems = check.run_barrier(fn, group, token) if token else check.run(fn, group, in_place)
    except Exception as error:
        add_note(error, f"The call was {call!r}.")
        raise
    if problems:
        name = getattr(fn, "__name__", "the function")
        raise WrongResult(
            f"{name} differs from the reference on rank {world.rank}, for {call!r}:\n"
            + indent("\n".join([*problems, f"inputs by group rank: {_show(check.inputs)}"]))
        )


class _CallCheck:
    """Makes one call on one member's rank, and lists how its results differ from the reference."""

    def __init__(self, world: World, call: CollectiveCall, reference: Reference) -> None:
        self.inputs = call.inputs()
        self._call = call
        self._device = world.device
        self._member = call.ranks.index(world.rank)
        self._reference = reference
        size = len(call.ranks)
        # NCCL multiplies by a rounded 1/size, so a mean is exact only for a power of two.
        self._rounds = not call.exact or (call.op == "avg" and size.bit_count() > 1)

    def run(
        self, fn: Callable[..., Any], group: dist.ProcessGroup, in_place: bool | None
    ) -> list[str]:
        __tracebackhide__ = True
        call, original = self._call, self.inputs[self._member]
        outputs = self._reference(_each_tensor(Tensor.clone, self.inputs))
        expected = outputs[self._member]
        given = _each_tensor(self._place, original)
        buffers = _tensors(given)
        for buffer in buffers if call.requires_grad else ():
            buffer.requires_grad_()
        # An in-place function may not touch a leaf that requires its gradient.
        argument = _each_tensor(self._place, given) if call.requires_grad else given
        buffers = _tensors(argument)
        with torch.set_grad_enabled(call.requires_grad or torch.is_grad_enabled()):
            result = fn(argument, **parameters.arguments(fn, call, self._member, group))
        if isinstance(result, dist.Work | Future):
            result.wait()
            result = None
        got = argument if result is None else result
        is_in_place = got is argument or _shares_memory(_tensors(got), buffers)

        problems = list(self._compare_output(got, expected))
        if in_place and buffers and _is_specified(expected) and not is_in_place:
            problems.append("it returned a new tensor, though in_place=True")
        if in_place is False or not is_in_place:
            for buffer, before in zip(buffers, _tensors(original), strict=True):
                problems += self._compare("the input afterwards", buffer, before, op="")
        if any(map(written_outside, buffers)):
            problems.append("it overwrote memory outside its input, which is a view")
        if call.requires_grad:
            problems += self._compare_gradient(given, got, outputs)
        return problems

    def run_barrier(
        self, fn: Callable[..., Any], group: dist.ProcessGroup, token: str
    ) -> list[str]:
        """Call a barrier, and check that no member returns before all have arrived."""
        __tracebackhide__ = True
        call, size = self._call, len(self._call.ranks)

        def enter() -> None:
            __tracebackhide__ = True
            work = fn(None, **parameters.arguments(fn, call, self._member, group))
            if work is not None:
                work.wait()

        arrived = barriers.count_arrivals(enter, token, self._member, size, last=call.root)
        return [] if arrived == size else [f"it returned when {arrived} of {size} had arrived"]

    def _place(self, tensor: Tensor) -> Tensor:
        return laid_out(tensor, self._call.layout, self._device)

    def _compare_output(self, got: object, expected: object) -> Iterator[str]:
        call = self._call
        if not _is_specified(expected):
            return
        is_wrong = got != expected if call.form.objects else _nesting(got) != _nesting(expected)
        if is_wrong:
            yield f"output: {_show(got)}, expected {_show(expected)}"
        if is_wrong or call.form.objects:
            return
        magnitudes, dtype = None, None
        if call.form.reduces and self._rounds and call.op not in ("min", "max"):
            expected, magnitudes = (
                self._reference(_each_tensor(convert, self.inputs))[self._member]
                for convert in (widen, _magnitude)
            )
            dtype = call.dtype
        op = call.op if call.form.reduces else ""
        yield from self._compare_all("output", got, expected, op, magnitudes, dtype)

    def _compare_gradient(
        self, given: object, got: object, outputs: Sequence[object]
    ) -> Iterator[str]:
        call = self._call
        seeds = [self._output_gradient(output, member) for member, output in enumerate(outputs)]
        results = _tensors(got)
        if not _is_specified(outputs[self._member]):  # backward may still have to communicate
            own = [torch.zeros_like(result) for result in results]
        elif [t.shape for t in results] == [t.shape for t in _tensors(seeds[self._member])]:
            own = [self._place(seed) for seed in _tensors(seeds[self._member])]
        else:
            return  # the output is reported
        pairs = [pair for pair in zip(results, own, strict=True) if pair[0].requires_grad]
        torch.autograd.backward(
            [result for result, _ in pairs], [seed.to(result.dtype) for result, seed in pairs]
        )

        def by_reference(convert: Callable[[Tensor], Tensor]) -> object:
            inputs, gradients = _each_tensor(convert, (self.inputs, seeds))
            return references.gradients(self._reference, inputs, gradients)[self._member]

        magnitudes = None
        if self._rounds or call.op == "product":
            magnitudes = by_reference(_magnitude)
        actual = _each_tensor(lambda t: torch.zeros_like(t) if t.grad is None else t.grad, given)
        expected = by_reference(widen)
        problems = [*self._compare_all("gradient", actual, expected, "sum", magnitudes, call.dtype)]
        yield from problems
        if problems:
            yield f"output gradients by group rank: {_show(seeds)}"
        if problems and not pairs:
            yield "the output does not require a gradient, so backward never reached the input"

    def _output_gradient(self, output: object, member: int) -> object:
        call, shapes = self._call, [tensor.shape for tensor in _tensors(output)]
        counts = [shape.numel() for shape in shapes]
        values = numbers.addends(sum(counts), call.dtype, call.seed, member + 1, len(call.ranks))
        parts = iter(values.split_with_sizes(counts))
        return _each_tensor(lambda tensor: next(parts).view(tensor.shape), output)

    def _compare_all(
        self,
        label: str,
        got: object,
        expected: object,
        op: str,
        magnitudes: object,
        dtype: torch.dtype | None,
    ) -> Iterator[str]:
        for index, pair in enumerate(zip(_tensors(got), _tensors(expected), strict=True)):
            place = label if isinstance(got, Tensor) else f"{label} {index}"
            magnitude = None if magnitudes is None else _tensors(magnitudes)[index]
            yield from self._compare(place, *pair, op, magnitude, dtype)

    def _compare(
        self,
        label: str,
        got: Tensor,
        wanted: Tensor,
        op: str,
        magnitude: Tensor | None = None,
        dtype: torch.dtype | None = None,
    ) -> Iterator[str]:
        """Yield each way in which ``got`` differs from ``wanted``.

        ``dtype`` is the one expected, if ``wanted`` was computed in double precision.
        """
        dtype = dtype or wanted.dtype
        got = waited(got)
        if got.device != self._device:
            yield f"{label}: on {got.device}, expected {self._device}"
        got = got.detach().cpu()
        if got.dtype != dtype:
            yield f"{label}: dtype {got.dtype}, expected {dtype}"
        elif got.shape != wanted.shape:
            yield f"{label}: shape {tuple(got.shape)}, expected {tuple(wanted.shape)}"
        elif dtype is torch.bool and (stored := got.view(torch.uint8)).gt(1).any():
            yield f"{label}: bools stored as the bytes {_show(stored)}, which are not all 0 or 1"
        elif op and torch.equal(got, wanted):
            return
        elif (wrong := wrong_elements(got, wanted, op, len(self._call.ranks), magnitude)).any():
            if got.numel() > _MOST_SHOWN:
                first = int(wrong.nonzero()[0])
                label += f", {int(wrong.sum())} of {got.numel()} differ, from flat index {first}"
                got, wanted = (t.flatten()[first : first + _MOST_SHOWN] for t in (got, wanted))
            yield f"{label}: {_show(got)}, expected {_show(wanted)}"


def _is_specified(output: object) -> bool:
    return output is not None and output is not references.UNSPECIFIED


def _each_tensor(convert: Callable[[Tensor], object], tree: object) -> Any:
    if isinstance(tree, list | tuple):
        return [_each_tensor(convert, each) for each in tree]
    return convert(tree) if isinstance(tree, Tensor) else tree


def _tensors(tree: object) -> list[Tensor]:
    if isinstance(tree, list | tuple):
        return [tensor for each in tree for tensor in _tensors(each)]
    return [tree] if isinstance(tree, Tensor) else []


def _nesting(tree: object) -> object:
    return [*map(_nesting, tree)] if isinstance(tree, list | tuple) else isinstance(tree, Tensor)


def _shares_memory(results: list[Tensor], buffers: list[Tensor]) -> bool:
    own = [buffer.untyped_storage() for buffer in buffers]
    return any(unwrapped(t).untyped_storage() is storage for t in results for storage in own)


def _magnitude(tensor: Tensor) -> Tensor:
    return widen(tensor).abs()


def _show(tree: object) -> str:
    return shorten(repr(_each_tensor(Tensor.tolist, tree)), 400)
