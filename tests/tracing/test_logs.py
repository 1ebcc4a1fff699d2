"""Logs that are long, torn or without a home."""

import gc
import os
import sys

import pytest
from trace_files import Trace

from harness.tracing import chrome, logs
from harness.tracing.records import (
    Allocated,
    Called,
    Computed,
    Launched,
    Returned,
    Seat,
    Stream,
    now,
)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "logs").mkdir()
    return tmp_path / "logs"


def draw(folder):
    chrome.write(folder.with_name("trace.json"), str(folder), [])
    return Trace(folder.with_name("trace.json"))


def write_rank(folder, rank, calls, allocations=0, job=1):
    log = logs.Log(str(folder))
    log.take_seat(Seat(job, rank))
    for position in range(calls):
        time = 10 * (1 + position)
        log.write(Called(time, 0, "barrier", "", 0, None, "all", rank, (0, 1), (job, 7), position))
        log.write(Returned(time + 1, 0, False))
    for count in range(allocations):
        log.write(Allocated(10 * (1 + calls) + count, "cuda:0", count))
    log.close()


def test_a_long_run_is_drawn_whole_and_its_logs_are_deleted(folder, monkeypatch):
    monkeypatch.setattr(logs, "RECORDS_A_FILE", 10)
    write_rank(folder, 0, calls=3)
    write_rank(folder, 1, calls=3, allocations=2000)
    trace = draw(folder)
    assert len(list(folder.iterdir())) == 2
    assert trace.counters["rank 1", "cuda:0 memory"] == list(range(2000))
    assert trace.names_on("rank 0", "all") == 3 * ["barrier"]
    assert len(trace.arrows["collective"]) == 3


def call(log, position):
    who = log.seat.rank, (0, 1), (1, 7), position
    log.write(Called(now(), 0, "barrier", "", 0, None, "all", *who))
    log.write(Returned(now(), 0, False))


@pytest.fixture
def ranks(folder):
    both = [logs.Log(str(folder)) for _ in range(2)]
    for rank, log in enumerate(both):
        log.take_seat(Seat(1, rank))
    yield both
    for log in both:
        log.close()


def test_the_file_is_whole_as_it_grows_and_a_call_waits_for_its_members(folder, ranks):
    growing = chrome.Trace(path := folder.with_name("trace.json"), str(folder))
    for rank, position in ((0, 0), (1, 0), (0, 1), (0, 2)):
        call(ranks[rank], position)
    assert growing.catch_up(60)
    assert Trace(path).names_on("rank 0", "all") == ["barrier"]
    call(ranks[1], 1)
    assert growing.catch_up(60)
    assert len(Trace(path).arrows["collective"]) == 2
    growing.finish([])
    names = Trace(path).names_on("rank 0", "all")
    assert names == ["barrier", "barrier", "barrier (never joined by rank 1)"]


def test_drawing_keeps_no_more_for_a_longer_run(folder, ranks):
    growing, held = chrome.Trace(folder.with_name("trace.json"), str(folder)), []
    stream = Stream(0, "stream", False)
    for position in range(2001):
        for log in ranks:
            call(log, position)
        for tick in range(10 * position, 10 * position + 10):
            ranks[0].write(Launched(now(), 0, "add", None, stream, tick))
            ranks[0].write(Computed(now(), 0, tick))
        if position % 200 == 0:
            assert growing.catch_up(60)
            gc.collect()
            held.append(sys.getallocatedblocks())
    growing.finish([])
    assert held[-1] - held[2] < 500  # and 19,200 records lie between


def test_a_pipe_gets_the_same_trace(folder, ranks):
    reading, writing = os.pipe()
    growing = chrome.Trace(f"/dev/fd/{writing}", str(folder))
    for position in range(2):
        for log in ranks:
            call(log, position)
        growing.catch_up(60)
    growing.finish([])
    os.close(writing)
    with open(reading) as pipe:
        (path := folder.with_name("trace.json")).write_text(pipe.read())
    assert len(Trace(path).arrows["collective"]) == 2


def test_a_record_that_is_cut_anywhere_is_left_out(folder):
    write_rank(folder, 0, calls=0, allocations=2)
    (path,) = folder.iterdir()
    whole = path.read_bytes()
    seen = set()
    for length in range(len(whole) + 1):
        path.write_bytes(whole[:length])
        seen.add(tuple(draw(folder).counters["rank 0", "cuda:0 memory"]))
    assert seen == {(), (0,), (0, 1)}


def test_jobs_are_kept_apart(folder):
    write_rank(folder, 0, calls=1, job=1)
    write_rank(folder, 1, calls=1, job=2)
    trace = draw(folder)
    assert trace.names_on("job 2, rank 1", "all") == ["barrier (never joined by rank 0)"]
    assert not trace.arrows


def test_a_process_goes_on_when_the_folder_has_gone(tmp_path):
    write_rank(tmp_path / "gone", 0, calls=1)
    assert not list(tmp_path.iterdir())
