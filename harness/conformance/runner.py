"""The driver's half of the suite: choose each cell's calls, run them, and shrink what is new."""

import contextlib
import dataclasses
import fnmatch
import random
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import hypothesis
import torch
from hypothesis import strategies as st
from hypothesis.errors import Flaky, NoSuchExample

from harness import devices as device_kinds
from harness import seeds
from harness._util import scratch
from harness.conformance import faults, trial
from harness.conformance.apis import Api
from harness.conformance.features import FEATURES, space_of
from harness.conformance.report import AGREES, STATUSES, UNSUPPORTED, WRONG, Cell, Report, worst
from harness.conformance.trial import Finding
from harness.devices import named
from harness.driver import fleet, sharing
from harness.options import HAZARDS, parse_options
from harness.samples.collective_call import CollectiveCall
from harness.samples.spaces import Space
from harness.spawn import RankPool
from harness.strategies.collectives import draw_from

DEFAULT_EXAMPLES = 4
DEFAULT_TIMEOUT = 60.0
# A known fault counts as gone only after this many calls, however few were asked for.
_EXAMPLES_TO_ACQUIT = 60
_MOST_SHRUNK = 10  # in one world: a backend that is wrong everywhere must still get its table


def run(
    *,
    devices: str | Iterable[str] = "cpu",
    world_sizes: Iterable[int] = (2, 3),
    backend: str | None = None,
    collectives: Sequence[str] = ("*",),
    features: Sequence[str] = ("*",),
    examples: int = DEFAULT_EXAMPLES,
    seed: int = 0,
    compile_backend: str = "aot_eager",
    timeout: float = DEFAULT_TIMEOUT,
    progress: Callable[[Cell], object] = lambda cell: None,
) -> Report:
    """Run the suite. The arguments are the command's options; ``progress`` gets each cell."""
    if type(examples) is not int or examples < 1:
        raise ValueError(f"examples must be a count from 1 up, not {examples!r}.")
    scratch.require_temporary_folder()  # for torch.compile
    if compile_backend not in (known := torch.compiler.list_backends(exclude_tags=())):
        raise ValueError(f"unknown compile backend {compile_backend!r}: choose from {known}.")
    apis = [trial.APIS[name] for name in _matching("collective", trial.APIS, collectives)]
    columns = _matching("feature", FEATURES, features)
    kinds = device_kinds.parse_kinds(devices if isinstance(devices, str) else list(devices))
    # The hazard checks would keep from the backend the very calls that it gets wrong.
    options: dict[str, Any] = {"backend": backend, "timeout": timeout, "allow_hazards": HAZARDS}
    worlds = [
        parse_options(size, {"device": kind, **options}).world
        for size in dict.fromkeys(world_sizes)
        for kind in kinds
    ]
    for world in worlds:
        sharing.require_gpus(world, fleet.current().machines)

    skipped = [f"{api.name}: not in this torch" for api in apis if api.resolve() is None]
    if not any(world.kind.has_torch_cuda for world in worlds) and any(
        api.needs_gpus for api in apis
    ):
        skipped.append("comm.*: torch.cuda.comm needs a GPU: add simcuda or cuda to the devices")
    cells = []
    for world in worlds:
        with RankPool(world.size, device=world.device, **options) as pool:
            bench = _CellRunner(pool, examples, seed, compile_backend)
            for api in apis:
                if api.resolve() is None or (api.needs_gpus and not world.kind.has_torch_cuda):
                    continue
                for feature in columns:
                    if space := space_of(api, feature, world.size):
                        blank = Cell(
                            api.name, feature, world.device, world.backend, world.size, AGREES, 0
                        )
                        cells.append(bench.judge(api, space, faults.annotate(blank)))
                        progress(cells[-1])
    if not cells and not skipped:
        raise ValueError("none of those features applies to those collectives at those sizes.")
    is_simulated = any(named(cell.device).is_simulated_hardware for cell in cells)
    return Report(torch.__version__, tuple(cells), tuple(skipped), is_simulated)


def _matching(kind: str, names: Iterable[str], patterns: Sequence[str]) -> list[str]:
    """Select the names that match the patterns.

    A collective's pattern may leave out the namespace.
    """

    def matches(name: str, pattern: str) -> bool:
        forms = (name, name.partition(".")[2])
        return any(fnmatch.fnmatchcase(form, pattern.strip().lower()) for form in forms if form)

    patterns = [patterns] if isinstance(patterns, str) else patterns
    for pattern in patterns:
        if not any(matches(name, pattern) for name in names):
            raise ValueError(f"no {kind} matches {pattern!r}. There are: {'; '.join(names)}.")
    return [name for name in names if any(matches(name, pattern) for pattern in patterns)]


@dataclasses.dataclass
class _CellRunner:
    """Judges the cells of one world, in the driver, by running their calls on that world's pool."""

    pool: RankPool
    examples: int
    seed: int
    compile_backend: str
    shrunk: int = 0

    def judge(self, api: Api, space: Space, cell: Cell) -> Cell:
        generator = random.Random(seeds.derive(self.seed, cell.collective, cell.feature))

        def sample(count: int) -> list[CollectiveCall]:
            return [space.choose(generator.choice) for _ in range(count)]

        calls = [space.choose(lambda options: options[0]), *sample(self.examples - 1)]
        found = self._try(api, calls)
        so_far = dataclasses.replace(cell, status=worst(found.values()).status)
        if cell.expected is not None and so_far.is_surprise:
            found |= self._try(api, sample(_EXAMPLES_TO_ACQUIT))
        call = max(sorted(found, key=_size), key=lambda c: STATUSES.index(found[c].status))
        cell = dataclasses.replace(cell, status=found[call].status, examples=len(found))
        if cell.status == AGREES:
            return cell
        finding = found[call]
        if cell.status == WRONG and cell.is_surprise and self.shrunk < _MOST_SHRUNK:
            call, finding = self._shrink(api, space) or (call, finding)
        return dataclasses.replace(cell, call=repr(call), message=finding.message)

    def _try(self, api: Api, calls: list[CollectiveCall]) -> dict[CollectiveCall, Finding]:
        calls = list(dict.fromkeys(calls))
        with contextlib.suppress(Exception):
            by_rank = self.pool.run(trial.try_each, api.name, calls, self.compile_backend)
            by_call = dict(zip(calls, zip(*by_rank, strict=True), strict=True))
            if all(_stayed_in_step(call, findings) for call, findings in by_call.items()):
                return {call: worst(findings) for call, findings in by_call.items()}
        # Some ranks raised, hung or died. Alone, the call that did it shows its root cause.
        found: dict[CollectiveCall, Finding] = {}
        for call in sorted(calls, key=_size):
            try:
                self.pool.run(trial.try_one, api.name, call, self.compile_backend)
            except Exception as error:
                return {**found, call: Finding.of(error)}
            found[call] = Finding(AGREES)
        return {**found, call: Finding(WRONG, "the calls fail together, though not one by one")}

    def _shrink(self, api: Api, space: Space) -> tuple[CollectiveCall, Finding] | None:
        self.shrunk += 1
        found: dict[CollectiveCall, Finding] = {}

        def is_wrong(call: CollectiveCall) -> bool:
            if call not in found:
                found.update(self._try(api, [call]))
            # A hang costs a whole timeout each time, so it is not shrunk.
            if found[call].message.startswith("RankTimeout"):
                raise NoSuchExample("a quick failure")
            return found[call].status == WRONG

        settings = hypothesis.settings(
            database=None,
            phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink],
            deadline=None,
            derandomize=True,
            max_examples=100,
        )
        strategy: Any = st.composite(draw_from)(space)
        with contextlib.suppress(NoSuchExample, Flaky):
            call = hypothesis.find(strategy, is_wrong, settings=settings)
            return call, found[call]
        return None


def _stayed_in_step(call: CollectiveCall, by_rank: Sequence[Finding]) -> bool:
    ends = call.routes[0] if len(call.routes) == 1 else range(len(call.ranks))
    return len({by_rank[call.ranks[end]].status == UNSUPPORTED for end in ends}) == 1


def _size(call: CollectiveCall) -> tuple[int, int]:
    return len(repr(call)), sum(call.shape)
