"""The text of a ``StreamRace``: both accesses, where the tensor was made, and the fix."""

import linecache
from typing import NamedTuple

from harness._util import callers
from harness.sim.machine.clocks import Launch
from harness.sim.races.buffers import Access, Buffer


class Report(NamedTuple):
    rule: str
    text: str


def between_streams(buffer: Buffer, earlier: Access, later: Access) -> Report:
    first, second = earlier.launch.stream, later.launch.stream
    accesses = [_describe(earlier), _describe(later)]
    if first.is_collective:
        return _report(
            "missing-wait",
            f"{later.launch.name} {later.verb} a buffer of {earlier.launch.name}, which may "
            "still be running.",
            accesses,
            buffer,
            f"Call wait() first, on the collective's work, future or result, with {second.name} "
            "current: a wait orders only the stream that calls it.",
        )
    waiter = "the stream that launches the collective" if second.is_collective else second.name
    fix = (
        f"Make {waiter} wait for {first.name} between the two: second.wait_stream(first), or "
        "record an event on the first and call second.wait_event(event)."
    )
    if earlier.verb == "allocates":
        problem = (
            "a stream writes to new memory of another stream, whose earlier work may still be "
            "using it: the caching allocator hands a freed block out again at once."
        )
    else:
        problem = "two streams use the same memory, and a GPU could run them in either order."
    return _report("stream-race", problem, accesses, buffer, fix + _about_threads(earlier.launch))


def _about_threads(earlier: Launch) -> str:
    if earlier.tick > earlier.stream.finished:
        return ""
    return (
        "\nAnother thread has waited for the first, but nothing makes this thread wait for that "
        "one. Use a lock, a queue, an Event or a future: a plain flag is not seen."
    )


def with_the_host(buffer: Buffer, copy: Access, name: str, verb: str, site: callers.Site) -> Report:
    return _host_race(buffer, copy, verb, f"{name} {verb} it on the host, {_at(site)}")


def through_an_array(buffer: Buffer, copy: Access, site: callers.Site) -> Report:
    use = f"the host writes it through its NumPy array, before this was noticed {_at(site)}"
    return _host_race(buffer, copy, "writes", use)


def _host_race(buffer: Buffer, copy: Access, verb: str, hosts_use: str) -> Report:
    return _report(
        "host-race",
        f"the host {verb} pinned memory that a non_blocking copy may still be "
        f"{'filling' if copy.verb == 'writes' else 'reading'}.",
        [_describe(copy), hosts_use],
        buffer,
        f"Make the host wait first: call synchronize() on {copy.launch.stream.name}, or on an "
        "event recorded there after the copy. Or drop non_blocking=True."
        + _about_threads(copy.launch),
    )


def freed_early(buffer: Buffer, use: Access, site: callers.Site, reuse: Launch) -> Report:
    own, other = buffer.made.stream, use.launch.stream
    accesses = [_describe(use), f"it goes back to the pool of {own.name}, {_at(site)}"]
    accesses.append(f"{reuse.name} writes new memory from that pool, {_at(reuse.site)}")
    if other.is_collective:
        fix = (
            f"Call the work's wait() with {own.name} current, or call tensor.record_stream(stream) "
            "with the stream that waits."
        )
    else:
        fix = (
            f"Before the free, call tensor.record_stream(stream) with {other.name}, or make "
            f"{own.name} wait for that one with wait_stream."
        )
    problem = "memory is freed while another stream may still use it, so a new tensor could get it."
    return _report("early-free", problem, accesses, buffer, fix)


def _report(rule: str, problem: str, accesses: list[str], buffer: Buffer, fix: str) -> Report:
    made = buffer.made
    lines = [
        problem,
        *(f"  {number}. {access}" for number, access in enumerate(accesses, 1)),
        f"  The tensor was made by {made.name}, {_at(made.site)}",
        fix,
        f"To go on regardless, pass allow_hazards=[{rule!r}].",
    ]
    return Report(rule, "\n".join(lines))


def _describe(access: Access) -> str:
    launch = access.launch
    return f"{launch.name} {access.verb} it on {launch.stream.name}, {_at(launch.site)}"


def _at(site: callers.Site) -> str:
    line = callers.line_of(site)
    if line is None:
        return "outside the program's own code"
    source = linecache.getline(*line).strip()
    return f"at {callers.describe(line)}" + (source and f"\n       {source}")
