"""An idle thread does not hide a deadlock. One that may yet make the missing call is spared."""

import concurrent.futures
import multiprocessing
import os
import queue
import subprocess
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import harness

DELAY = 0.6  # one nap. A slow thread takes as many as the driver needs to search for a deadlock.


def start(target, *args):
    thread = threading.Thread(target=target, args=args, daemon=True)
    thread.start()
    return thread


def receive(world):
    dist.recv(torch.ones(1, device=world.device), 1 - world.rank)


def waiting_threads(world):
    waiter = start(threading.Event().wait)
    if sys.version_info < (3, 13):  # from then on, a stack does not show a join's timeout
        start(waiter.join)
    start(queue.Queue().get)
    start(threading.Semaphore(0).acquire)
    pool = concurrent.futures.ThreadPoolExecutor()
    pool.submit(int).result()
    receive(world)


def loading_data(world):
    is_pinned = world.device.type != "cpu"
    for _ in DataLoader(torch.ones(64, 2), num_workers=1, pin_memory=is_pinned):
        assert threading.active_count() >= 2 + is_pinned
        receive(world)


def in_a_thread_that_the_main_one_waits_for(world):
    concurrent.futures.ThreadPoolExecutor().submit(receive, world).result()


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
@pytest.mark.parametrize(
    ("program", "device"),
    [
        (waiting_threads, "cpu"),
        (waiting_threads, "simcuda"),
        (loading_data, "cpu"),
        (loading_data, "simcuda"),
        (in_a_thread_that_the_main_one_waits_for, "cpu"),
    ],
)
def test_idle_threads_leave_a_deadlock_provable(program, device):
    with pytest.raises(harness.Deadlock, match="ranks 0-1 wait for each other"):
        harness.run(program, device=device, timeout=30)


def poll_a_queue():
    with pytest.raises(queue.Empty):
        queue.Queue().get(timeout=DELAY)


def join_for_a_while():
    start((done := threading.Event()).wait).join(DELAY)
    done.set()


def be_woken_by_a_timer():
    threading.Timer(DELAY, (event := threading.Event()).set).start()
    event.wait()


def read_from_a_child():
    subprocess.run(["sleep", str(DELAY)], stdout=subprocess.PIPE, check=True)


def be_woken_by_a_child():
    event = multiprocessing.get_context("fork").Event()
    if not (child := os.fork()):
        time.sleep(DELAY)
        event.set()
        os._exit(0)
    event.wait()
    os.waitpid(child, 0)


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
@pytest.mark.parametrize(
    "delay",
    [
        lambda: time.sleep(DELAY),
        poll_a_queue,
        join_for_a_while,
        be_woken_by_a_timer,
        read_from_a_child,
        be_woken_by_a_child,
    ],
)
def test_a_thread_that_will_wake_up_is_not_accused(delay, searched):
    def send_late(world):
        while not searched.exists():
            delay()
        dist.send(torch.ones(1), 1 - world.rank)

    def exchange(world):
        sender = start(send_late, world)
        receive(world)
        sender.join()

    harness.run(exchange)


def test_a_thread_that_a_future_will_wake_is_not_accused(searched):
    def relay(world):
        group, x = world.group([0, 2]), torch.ones(1)
        if world.rank == 0:
            reduced = threading.Event()
            future = dist.all_reduce(x, group=group, async_op=True).get_future()
            future.then(lambda _: reduced.set())
            sender = start(lambda: (reduced.wait(), dist.send(x, 1)))
            receive(world)
            sender.join()
        elif world.rank == 1:
            dist.recv(x, 0)
            dist.send(x, 0)
        else:
            while not searched.exists():
                time.sleep(DELAY)
            dist.all_reduce(x, group=group)
        assert x.item() == 2

    harness.run(relay, world_size=3)
