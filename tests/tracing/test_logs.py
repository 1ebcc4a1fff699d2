"""Logs that are long, torn or without a home."""

import pytest
from trace_files import Trace

from harness.tracing import chrome, logs
from harness.tracing.records import Allocated, Called, Returned, Seat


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


def test_a_long_run_keeps_its_end_and_says_so(folder, monkeypatch):
    monkeypatch.setattr(logs, "RECORDS_A_FILE", 10)
    write_rank(folder, 0, calls=3)
    write_rank(folder, 1, calls=3, allocations=100)
    trace = draw(folder)
    assert len(list(folder.iterdir())) == 3
    assert trace.counters["rank 1", "cuda:0 memory"] == list(range(83, 100))
    assert trace.names_on("rank 1", "note") == ["Earlier events of this process were dropped"]
    assert trace.names_on("rank 0", "all") == 3 * ["barrier"]  # whose other sides are just gone
    assert trace.names_on("rank 0", "note") == []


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
