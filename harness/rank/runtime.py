"""The state of one rank between its start and its end."""

import contextlib
import functools
import importlib
import math
import os
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar, cast

import torch.distributed as dist

from harness import devices, seeds
from harness._compat import groups as torch_groups
from harness._util import host_names
from harness.collectives import ledger
from harness.collectives.in_rank import relay
from harness.collectives.in_rank.intercept import Interceptor
from harness.collectives.in_rank.tracker import Tracker
from harness.errors import HarnessError, PicklingError
from harness.options import Options
from harness.protocol import Health, Start, Task, Update, Warned
from harness.rank import dynamo, groups, memory, tracing
from harness.rank.scopes import Scope
from harness.rank.world import World
from harness.tracing.records import Seat
from harness.wire import mirror, parcels
from harness.wire.link import Link

Made = TypeVar("Made")
_current: "Runtime | None" = None


def current() -> "Runtime | None":
    """This process's runtime, or None outside a rank."""
    return _current


@functools.singledispatch
def performer(task: Task, runtime: "Runtime") -> object:
    """Each kind of task registers its function here. That returns the rank's result."""
    raise HarnessError(f"a rank was sent a task that it does not know: {task!r}")


class Runtime:
    """The state of one rank's process. Every task that the driver sends gets it first."""

    world: World
    tracker: Tracker
    interceptor: Interceptor

    def __init__(self, link: Link, shared_descriptors: Sequence[int]) -> None:
        global _current
        _current = self
        self.link = link
        self.kind = devices.current()
        self.hang_up_thread = 0  # its id, so that the driver can leave it out of stacks
        self.last_error: BaseException | None = None  # kept for a post-mortem
        self.after_each_task: list[Callable[[], None]] = []
        self._shared_descriptors = shared_descriptors
        self._own_variables: dict[str, str] = {}
        self._filters: list[object] = []
        self._store: dist.Store | None = None
        self._default_group: dist.ProcessGroup | None = None
        self._test: Scope | None = None
        self._open_scopes: list[Scope] = []
        self._mesh_owners: list[Scope] = []
        self._reusable = True
        self._memory_before: int | None = None
        self._gpu_memory: int | None = None
        self._recording: tracing.Recording | None = None

    def perform(self, task: Task) -> object:
        # Not by calling it, which would put a frame of functools into every traceback.
        return performer.dispatch(type(task))(task, self)

    def start(self, start: Start) -> None:
        seat, spec, descriptors = start.seat, start.spec, list(self._shared_descriptors)
        self._own_variables = start.variables
        here = mirror.ProcessState.current()
        if start.inherited is not None:
            here = here._replace(environment=start.inherited)
        start.surroundings.changes_since(here).apply()
        for name, value in start.defaults.items():
            os.environ.setdefault(name, value)
        os.environ.update(start.variables)
        # For traces. Its store's port tells this crew from one that replaces it.
        self._seat = Seat(start.variables["MASTER_PORT"], seat.rank)
        tracing.take_seat(*self._seat)
        _share_cores_politely()
        shown = spec.simulated_seat(seat)
        if spec.nodes > 1:
            host_names.become(shown.node)
            tempfile.tempdir = None  # so that it reads the node's variable
        self.kind, index = spec.kind, 0 if spec.share_gpu else shown.local_rank
        self.kind.set_up(index, shown, has_group=spec.init)
        devices.make_current(self.kind)
        self._between_tests = memory.Sweeper(self.kind)
        self._between_examples = memory.Sweeper(self.kind)
        device = self.kind.device(index)
        gpus = None
        if seat.nodes == 1:
            pages, gpus = ledger.Ledger(descriptors.pop(0)).pages, descriptors.pop(0)
            page, peers = pages[seat.rank], ledger.Peers(pages)
        else:
            page, peers = relay.own_page(self.link), relay.RelayedPeers(self.link)
        self.kind.choose_gpus(spec.gpu, gpus)
        if spec.inductor is not None:
            self.kind.choose_compiler(spec.inductor)
        if spec.shapes_only:
            self.kind.leave_out_values(spec.routing)
        self.tracker = Tracker(self.link, seat.rank, spec.size, page, peers)
        self.interceptor = Interceptor(self.tracker, self.kind)
        warnings.showwarning = self._forward_warning
        for name in start.preload:
            importlib.import_module(name)
        groups.lift_default_timeouts()
        dynamo.skip_our_frames()
        if spec.init or descriptors:
            self._store = groups.open_store(next(iter(descriptors), None))
        if spec.init:
            assert self._store is not None
            arguments = self.kind.group_arguments(spec.backend, device)
            groups.init_default(arguments, self._store, seat.rank, spec.size)
            self._default_group = dist.group.WORLD
        self.world = World(seat.rank, spec.size, device, spec.backend, self)

    @contextlib.contextmanager
    def on_the_device(self, name: str) -> Iterator[None]:
        """Run a body, then wait for the device, so that a kernel's late error fails this test."""
        with self.kind.named_range(name):
            yield
            self.synchronize()
            self.interceptor.injector.require_all_injected()

    def synchronize(self) -> None:
        self.kind.synchronize(self.world.device)

    def follow_driver(self, update: Update) -> None:
        self.end_test()
        groups.destroy_retired()
        self._record_into(update.options.trace_folder)
        self.interceptor.begin_epoch(update.options)
        self.kind.configure_checks(
            verify=update.options.verify is not False, allow_hazards=update.options.allow_hazards
        )
        update.changes.apply(keep=self._own_variables)
        with self.link.untimed_imports():
            if update.initializer is not None:
                self.perform(update.initializer)
            if update.filters is not None:
                self._filters = mirror.open_filters(update.filters)
        mirror.install_filters(self._filters)
        self._between_tests.sweep()
        self._between_examples.expect_garbage()
        if update.options.gpu_memory or self._gpu_memory:
            self._gpu_memory = update.options.gpu_memory
            self.kind.limit_memory(self.world.device, self._gpu_memory)

    def _record_into(self, folder: str | None) -> None:
        if self._recording is not None and self._recording.folder != folder:
            self._recording.stop()
            self._recording = None
        if self._recording is None and folder is not None:
            self._recording = tracing.Recording(folder, self.kind, self._seat)

    def begin_test(self, seed: int, options: Options) -> None:
        self._memory_before = None
        if options.check_leaks and self.kind.is_accelerator:
            memory.settle(self.kind)
            self._memory_before = self.kind.allocated()
        self._test = Scope()
        self._open_scopes.append(self._test)
        self._mesh_owners.append(self._test)
        self.world.seed = seed
        seeds.seed_all(seeds.derive(seed, self.world.rank))
        torch_groups.forget_dtensor_seed()

    def end_test(self) -> None:
        if (test := self._test) is not None:
            self._test = None
            self._open_scopes.remove(test)
            self._mesh_owners.remove(test)
            self._close(test)
            self.kind.reset(self.world.device)

    def check_for_leaks(self) -> None:
        """Call it after ``end_test``, once the test's own references are gone."""
        before, self._memory_before = self._memory_before, None
        self.interceptor.works.let_go_of_tensors()
        if before is None or self.kind.allocated() <= before:
            return
        torch_groups.forget_dtensor_seed()
        groups.forget_meshes()
        if leaked := memory.growth_since(before, self.kind):
            raise AssertionError(
                f"the test leaked {leaked} bytes of device memory. Something that outlives "
                "it, such as a global, a cache or a wider fixture, still holds a tensor made in "
                "it. Release that, or pass check_leaks=False. (torch itself keeps an FSDP1 model "
                "alive after backward.)"
            )

    @contextlib.contextmanager
    def example(self) -> Iterator[None]:
        """One Hypothesis example. Its meshes belong to the test, so they are made only once."""
        groups.destroy_retired()
        scope = Scope()
        self._open_scopes.append(scope)
        torch_groups.forget_dtensor_seed()
        self._between_examples.sweep()
        try:
            yield
        finally:
            self._open_scopes.remove(scope)
            self._close(scope)

    @contextlib.contextmanager
    def outliving_the_test(self, scope: Scope, seed: int) -> Iterator[None]:
        """Give what the block makes to ``scope``, with numbers that no test has influenced."""
        test_seed, self.world.seed = self.world.seed, seed
        self._mesh_owners.append(scope)
        try:
            with seeds.seeded(seeds.derive(seed, self.world.rank)):
                yield
            memory.Sweeper(self.kind).sweep()  # or only its first test would see its garbage
        finally:
            self._mesh_owners.remove(scope)
            self.world.seed = test_seed
            scope.seal()
            for inner in (*self._open_scopes, *self._mesh_owners):
                inner.exempt += scope.made

    def close_scope(self, scope: Scope) -> None:
        """End one that has outlived its test."""
        self._between_tests.expect_garbage()
        self._close(scope)

    def _close(self, scope: Scope) -> None:
        if not scope.close() or any(map(groups.has_reusable_name, scope.made)):
            self._reusable = False

    def once_per_test(self, key: object, build: Callable[[], Made]) -> Made:
        """A mesh or a group, kept for the test or the wider fixture that asks for it."""
        if not self._mesh_owners:
            return build()
        owner = self._mesh_owners[-1]
        if key in owner.meshes:
            return cast(Made, owner.meshes[key])
        before = torch_groups.alive()
        owner.meshes[key] = build()
        for scope in self._open_scopes:
            if scope is not owner:
                scope.exempt += [group for group in torch_groups.alive() if group not in before]
        return cast(Made, owner.meshes[key])

    def give_warnings(self, error: BaseException | None) -> None:
        """Give the deferred warnings at the end of a task, which raised ``error``."""
        if hasattr(self, "tracker"):
            self.tracker.deferred_warnings.warn(error)

    def health(self) -> Health:
        # Without a default group of our own, its keys in the store would mislead the next one.
        intact = dist.group.WORLD is self._default_group and self._default_group is not None
        if intact and self._default_group is not None:
            has_timeout = self.interceptor.timeout_of(self._default_group) < math.inf  # a test's
            intact = not (
                has_timeout or groups.has_too_many_held() or self.tracker.may_have_broken_group
            )
        traffic = self.tracker.traffic() if hasattr(self, "tracker") else None
        counters = {
            "groups": torch_groups.made_so_far(),
            **({} if traffic else groups.calls_made()),
        }
        return Health(
            self._reusable and intact and not (sys.stdout.closed or sys.stderr.closed),
            counters,
            traffic,
        )

    def hang_up(self) -> None:
        self._reusable = False
        groups.hang_up()

    def _forward_warning(
        self,
        message: Warning | str,
        category: type[Warning],
        filename: str,
        lineno: int,
        *_: object,
        **__: object,
    ) -> None:
        try:
            kind = parcels.pack(category, "a warning's category")
        except PicklingError:
            kind = parcels.pack(UserWarning, "a warning's category")
        self.link.tell(Warned(str(message), kind, filename, lineno))


def _share_cores_politely() -> None:
    """With more ranks than cores, gloo's threads preempt each other; SCHED_BATCH stops that."""
    if hasattr(os, "SCHED_BATCH"):
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
