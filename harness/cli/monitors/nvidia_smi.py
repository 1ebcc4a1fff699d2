"""The ``nvidia-smi`` that a command under harness-sim finds on its path."""

import argparse
import contextlib
import os
import re
import time
from collections.abc import Iterator

import psutil

from harness import devices
from harness.cli.monitors import CUDA_VERSION, DRIVER_VERSION, bus_id
from harness.cli.settings import Settings
from harness.sim.kind import gpu_names

_Row = dict[str, object]
_UNKNOWN = r"(utilization|temperature|power|clocks|fan|pcie|ecc|mig|vbios)[._].*|pstate|serial"
_ALIASES = {"gpu_name": "name", "gpu_uuid": "uuid", "gpu_bus_id": "pci.bus_id"}
_ALIASES |= {"used_memory": "used_gpu_memory"}
_IN_MIB = ("memory.total", "memory.used", "memory.free", "memory.reserved", "used_gpu_memory")
_PROCESS_FIELDS = ("pid", "process_name", "used_gpu_memory")


def _gpus(settings: Settings) -> Iterator[_Row]:
    model = settings.gpu
    for index, uuid in enumerate(gpu_names(settings.slots)):
        used = settings.shared_gpus().used(settings.slots[index])
        yield {
            "index": index,
            "count": settings.gpus,
            "name": model.device_name,
            "uuid": uuid,
            "pci.bus_id": bus_id(index),
            "driver_version": DRIVER_VERSION,
            "compute_cap": "{}.{}".format(*model.capability),
            "compute_mode": "Default",
            "timestamp": time.strftime("%Y/%m/%d %H:%M:%S.000"),
            "memory.total": model.memory >> 20,
            "memory.used": used >> 20,
            "memory.free": max(0, model.memory - used) >> 20,
            "memory.reserved": 0,
        }


def _processes(settings: Settings, gpus: list[_Row]) -> Iterator[_Row]:
    for gpu in gpus:
        for holder in settings.shared_gpus().holders(settings.slots[int(str(gpu["index"]))]):
            with contextlib.suppress(psutil.NoSuchProcess):
                figures = holder.pid, psutil.Process(holder.pid).name(), holder.nbytes >> 20
                yield gpu | dict(zip(_PROCESS_FIELDS, figures, strict=True))


def _csv(rows: list[_Row], fields: list[str], options: list[str]) -> Iterator[str]:
    if "noheader" not in options:
        yield ", ".join(f"{field} [MiB]" if field in _IN_MIB else field for field in fields)
    unit = "" if "nounits" in options else " MiB"
    for row in rows:
        yield ", ".join(f"{row.get(each, '[N/A]')}{unit * (each in _IN_MIB)}" for each in fields)


def _overview(settings: Settings, gpus: list[_Row]) -> Iterator[str]:
    cuda = "{}.{}".format(*CUDA_VERSION)
    yield f"NVIDIA-SMI of harness-sim   Driver Version: {DRIVER_VERSION}   CUDA Version: {cuda}"
    for gpu in gpus:
        memory = f"{gpu['memory.used']}MiB / {gpu['memory.total']}MiB"
        yield f"{gpu['index']:>3}  {gpu['name']}  {gpu['pci.bus_id']}  {memory}"
        for each in _processes(settings, [gpu]):
            yield f"     process {each['pid']} {each['process_name']}  {each['used_gpu_memory']}MiB"


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="nvidia-smi", description="Describe harness-sim's simulated GPUs.", allow_abbrev=False
    )
    parser.add_argument("-L", "--list-gpus", action="store_true")
    parser.add_argument("-i", "--id")
    parser.add_argument("--query-gpu", metavar="FIELDS")
    parser.add_argument("--query-compute-apps", metavar="FIELDS")
    parser.add_argument("--format", default="csv", metavar="csv[,noheader][,nounits]")
    given = parser.parse_args()
    settings = Settings.inherited(os.environ[devices.SIMULATION])
    gpus = everything = list(_gpus(settings))
    if given.id is not None:
        wanted, keys = set(given.id.split(",")), ("index", "uuid", "pci.bus_id")
        if not (gpus := [each for each in gpus if wanted & {str(each[key]) for key in keys}]):
            parser.exit(6, "No devices were found\n")
    if query := given.query_gpu or given.query_compute_apps:
        fields = [_ALIASES.get(each, each) for each in query.replace(" ", "").split(",")]
        known = {*everything[0], *(() if given.query_gpu else _PROCESS_FIELDS)}
        for field in fields:
            if field not in known and not re.fullmatch(_UNKNOWN, field):
                parser.exit(2, f'Field "{field}" is not a valid field to query.\n')
        rows = gpus if given.query_gpu else list(_processes(settings, gpus))
        lines = _csv(rows, fields, given.format.replace(" ", "").split(","))
    elif given.list_gpus:
        lines = (f"GPU {each['index']}: {each['name']} (UUID: {each['uuid']})" for each in gpus)
    else:
        lines = _overview(settings, gpus)
    for line in lines:
        print(line)


if __name__ == "__main__":
    main()
