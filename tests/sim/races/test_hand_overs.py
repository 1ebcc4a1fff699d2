"""A thread knows of another's wait through a hand-over, and never by the luck of the timing."""

import concurrent.futures
import queue
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import cuda
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

import harness

on_one_rank = pytest.mark.ranks(1, device="simcuda")


def copy_on_a_side_stream(weight):
    with cuda.stream(side := cuda.Stream()):
        weight.clone()
    side.synchronize()


def new_weight():
    weight = torch.ones(4, device="cuda")
    cuda.synchronize()
    return weight


def spin_until(condition):
    while not condition():
        pass


def under(lock):
    box = []

    def give():
        with lock:
            box.append(True)

    def has_come():
        with lock:
            return bool(box)

    return give, lambda: spin_until(has_come)


def by_condition():
    condition, box = threading.Condition(), []

    def give():
        with condition:
            box.append(True)
            condition.notify()

    def take():
        with condition:
            condition.wait_for(lambda: box)

    return give, take


def by_task_done():
    (tasks := queue.Queue()).put(None)
    return tasks.task_done, tasks.join


def by_future(wait):
    future = concurrent.futures.Future()
    return lambda: future.set_result(None), lambda: wait(future)


HAND_OVERS = {
    "Lock": lambda: under(threading.Lock()),
    "RLock": lambda: under(threading.RLock()),
    "Condition": by_condition,
    "Event": lambda: ((event := threading.Event()).set, event.wait),
    "Semaphore": lambda: ((count := threading.Semaphore(0)).release, count.acquire),
    "Barrier": lambda: (threading.Barrier(2).wait,) * 2,
    "Queue": lambda: (lambda q: (lambda: q.put(1), q.get))(queue.Queue()),
    "SimpleQueue": lambda: (lambda q: (lambda: q.put_nowait(1), q.get))(queue.SimpleQueue()),
    "task_done": by_task_done,
    "result": lambda: by_future(concurrent.futures.Future.result),
    "done": lambda: by_future(lambda future: spin_until(future.done)),
    "wait": lambda: by_future(lambda future: concurrent.futures.wait([future])),
    "as_completed": lambda: by_future(lambda f: list(concurrent.futures.as_completed([f]))),
}


@on_one_rank
@pytest.mark.parametrize("name", HAND_OVERS)
def test_a_hand_over_passes_the_wait_on(world, name):
    weight, (give, take) = new_weight(), HAND_OVERS[name]()
    thread = threading.Thread(target=lambda: (copy_on_a_side_stream(weight), give()))
    thread.start()
    take()
    weight.add_(1)
    thread.join()
    assert weight.tolist() == [2] * 4


NO_WAITS = {
    "submit": lambda pool, future: pool.submit(int),
    "one look at done": lambda pool, future: future.done(),
    "add_done_callback": lambda pool, future: future.add_done_callback(lambda done: done.result()),
}


@on_one_rank
@pytest.mark.parametrize("name", NO_WAITS)
def test_what_waits_for_nothing_passes_nothing_on(world, name):
    weight = new_weight()
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(copy_on_a_side_stream, weight)
        spin_until(lambda: "finished" in repr(future))
        NO_WAITS[name](pool, future)
        with pytest.raises(harness.StreamRace, match="nothing makes this thread wait for that"):
            weight.add_(1)


@on_one_rank
def test_locks_are_still_locks(world):
    lock, reentrant = threading.Lock(), threading.RLock()
    assert isinstance(lock, type(threading.Lock()))
    with lock, reentrant, reentrant:
        assert lock.locked()
        assert not lock.acquire(blocking=False)
    with (condition := threading.Condition(lock)):
        assert not condition.wait(0)


@pytest.mark.ranks(1, device="simcuda", backend="cpu:gloo,cuda:nccl")
@pytest.mark.parametrize("attempt", range(4))
def test_a_step_must_wait_for_a_checkpoints_staging(world, tmp_path, attempt):
    def save_and_step(waits):
        stager, weight = DefaultStager(StagingOptions(use_shared_memory=False)), new_weight()
        saving = dcp.async_save(
            {"w": weight}, checkpoint_id=tmp_path / str(waits), async_stager=stager
        )
        try:
            if waits:
                saving.staging_completion.result()
            weight.add_(1)
        finally:
            saving.upload_completion.result()
            stager.close()

    save_and_step(True)
    with pytest.raises(BaseException, match="two streams use the same memory"):
        save_and_step(False)


def test_threads_that_share_a_communicator_in_no_order_get_a_warning():
    def reduce_twice(world, is_ordered):
        x, is_done = torch.ones(1, device=world.device), []

        def reduce():
            cuda.set_device(world.device)
            dist.all_reduce(x)
            is_done.append(True)

        (thread := threading.Thread(target=reduce)).start()
        thread.join() if is_ordered else spin_until(lambda: is_done)
        dist.all_reduce(x)
        thread.join()

    harness.run(reduce_twice, True, device="simcuda")
    with pytest.warns(harness.CollectiveWarning, match="two threads call one NCCL communicator"):
        harness.run(reduce_twice, False, device="simcuda")


@on_one_rank
@pytest.mark.parametrize("use", ["synchronize", "launch"])
def test_a_thread_that_happens_to_use_our_stream_orders_nothing(world, use):
    weight, is_done = new_weight(), []

    def copy_and_use_the_default_stream():
        copy_on_a_side_stream(weight)
        cuda.default_stream().synchronize() if use == "synchronize" else weight.new_ones(1)
        is_done.append(True)

    with ThreadPoolExecutor() as pool:
        pool.submit(copy_and_use_the_default_stream)
        while not is_done:
            time.sleep(0.001)
        with pytest.raises(harness.StreamRace):
            weight.add_(1)
