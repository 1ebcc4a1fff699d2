"""Reading a Chrome trace as a viewer does, and refusing what a viewer would drop."""

import collections
import itertools
import json
from typing import NamedTuple


class Slice(NamedTuple):
    process: str
    track: str
    name: str
    start: int
    end: int
    args: dict

    @property
    def line(self):
        return int(self.args["line"].rpartition(":")[2])


class Trace:
    def __init__(self, path):
        whole = json.loads(path.read_text())
        self.note = whole["otherData"]["times"]
        by_phase = collections.defaultdict(list)
        for event in whole["traceEvents"]:
            assert event.get("ts", 0) >= 0
            by_phase[event["ph"]].append(event)
        assert set(by_phase) <= set("MXiCsf")
        names = {(e["pid"], e.get("tid")): e["args"].get("name") for e in by_phase["M"][::-1]}
        self.processes = [name for (_, tid), name in sorted(names.items(), key=_pid) if tid is None]

        def as_slice(event):
            place = names[event["pid"], None], names[event["pid"], event["tid"]]
            end = event["ts"] + event.get("dur", 0)
            return Slice(*place, event["name"], event["ts"], end, event["args"])

        tracks = collections.defaultdict(list)
        for event in by_phase["X"]:
            tracks[event["pid"], event["tid"]].append(as_slice(event))
        for slices in tracks.values():
            assert all(a.end <= b.start for a, b in itertools.pairwise(slices))
        self.slices = [each for slices in tracks.values() for each in slices]
        self.faults = [*map(as_slice, by_phase["i"])]

        def around(event):
            slices = tracks[event["pid"], event["tid"]]
            (found,) = (each for each in slices if each.start < event["ts"] < each.end)
            return found

        ends = {event["id"]: event for event in by_phase["f"]}
        assert len(ends) == len(by_phase["f"]) == len(by_phase["s"])
        self.arrows = collections.defaultdict(list)
        for start in by_phase["s"]:
            end = ends[start["id"]]
            assert start["ts"] <= end["ts"] and start["cat"] == end["cat"] and end["bp"] == "e"
            self.arrows[start["cat"]].append((around(start), around(end)))

        self.counters = collections.defaultdict(list)
        for event in by_phase["C"]:
            self.counters[names[event["pid"], None], event["name"]].append(event["args"]["bytes"])

    def on(self, process, track):
        return [each for each in self.slices if (each.process, each.track) == (process, track)]

    def names_on(self, process, track):
        return [each.name for each in self.on(process, track)]


def _pid(item):
    return item[0][0]
