"""Command-line options and their ini twins."""

import configparser
import dataclasses
import re
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import TypeVar

import pytest

from harness import devices, gpu_models
from harness._util import offers, sizes
from harness._util.text import words
from harness.driver import fleet
from harness.options import DEFAULT_TIMEOUT, parse_hazards, parse_seconds, parse_sizes

Value = TypeVar("Value")

DEFAULT_SHRINK_SECONDS = 60.0
_OPTIONS = {
    "devices": (
        "KINDS",
        "devices for tests that name none, such as cpu,simcuda; other kinds are deselected "
        "(default: cpu, and cuda where a GPU is visible)",
    ),
    "ranks": ("SIZES", "world sizes, such as 2,4, in place of those in every marker"),
    "no-skip": ("KINDS", "fail a test on these devices that would be skipped, such as cuda"),
    "seed": ("NUMBER", "world.seed for every test, in place of one derived from its id"),
    "example": ("BLOB", "the one Hypothesis example to run, as a failure's replay command has it"),
    "torchrun": (
        "BOOLEAN",
        "whether, under torchrun, all nodes run one session (default: if a file uses the marker)",
    ),
    "start": (
        "METHOD",
        "fork (default) copies ranks from a server that has imported torch; "
        "spawn gives each its own interpreter and hash seed",
    ),
    "preload": ("MODULES", "modules to import once, before ranks are forked"),
    "idle-ranks": (
        "COUNT",
        f"most ranks kept warm between tests (default: {fleet.DEFAULT_IDLE_RANKS})",
    ),
    "timeout": ("SECONDS", f"timeout of tests that name none (default: {DEFAULT_TIMEOUT:g})"),
    "allow-hazards": ("NAMES", "hazards to let through, in tests that name none"),
    "gpu-model": ("CARD", "simcuda's card, such as H100, in tests that name none"),
    "gpu-memory": ("SIZE", "each GPU's memory, such as 24GiB, in tests that name none"),
    "packages": (
        "NAMES",
        f"offer simcuda's equivalents of these where not installed: {', '.join(offers.NAMES)}",
    ),
    "trace": ("DIR", "write a Chrome trace of each test's ranks to this folder, for Perfetto"),
    "shrink-time": (
        "SECONDS",
        f"longest that Hypothesis may shrink one test (default: {DEFAULT_SHRINK_SECONDS:g})",
    ),
}

_FLAGS = {
    "verify": "recompute every collective, in tests that do not set verify",
    "same-line": "require that all ranks reach each collective from the same line",
    "check-leaks": "fail a test on simcuda or cuda that leaves device memory allocated",
}


@dataclasses.dataclass(frozen=True)
class Settings:
    """The ``--harness-`` options of one session, validated."""

    devices: tuple[str, ...] | None
    ranks: tuple[int, ...] | None
    no_skip: tuple[str, ...]
    seed: int | None
    example: str | None
    fleet: fleet.Settings
    timeout: float
    shrink_seconds: float
    verify: bool
    same_line: bool
    allow_hazards: tuple[str, ...]
    check_leaks: bool
    gpu_model: str | None
    gpu_memory: int | None
    trace: Path | None


def add_options(parser: pytest.Parser) -> None:
    group = parser.getgroup("harness", "tests on several ranks")
    for name, (metavar, description) in _OPTIONS.items():
        group.addoption(f"--harness-{name}", metavar=metavar, help=description)
        parser.addini(_ini_name(name), description)
    for name, description in _FLAGS.items():
        group.addoption(f"--harness-{name}", action="store_const", const="true", help=description)
        parser.addini(_ini_name(name), description)


def read_torchrun(config: pytest.Config) -> bool | None:
    return _option(config, "torchrun", _parse_flag, None)


def read_packages(config: pytest.Config) -> tuple[str, ...]:
    """Read it before conftests are imported, when the command line is only half parsed."""
    config.option.harness_packages = config.known_args_namespace.harness_packages
    return _option(config, "packages", offers.parse, ())


def given_on_command_line(config: pytest.Config, but: Collection[str]) -> Iterator[str]:
    for name in (*_OPTIONS, *_FLAGS):
        if name not in but and (text := config.getoption(f"--harness-{name}")) is not None:
            yield f"--harness-{name}" if name in _FLAGS else f"--harness-{name}={text}"


def _option(
    config: pytest.Config, name: str, parse: Callable[[str], Value], default: Value
) -> Value:
    source, text = f"--harness-{name}", config.getoption(f"--harness-{name}")
    try:
        if text is None:
            source, text = _ini_name(name), _read_ini(config, _ini_name(name))
            if not text:
                return default
        return parse(text)
    except (TypeError, ValueError) as error:
        raise pytest.UsageError(f"{source}: {error}") from None


def read(config: pytest.Config) -> Settings:
    def option(name: str, parse: Callable[[str], Value], default: Value) -> Value:
        return _option(config, name, parse, default)

    read_torchrun(config)  # so that a typo shows without torchrun too
    settings = Settings(
        devices=option("devices", _parse_devices, None),
        ranks=option("ranks", parse_sizes, None),
        no_skip=option("no-skip", devices.parse_kinds, ()),
        seed=option("seed", _parse_seed, None),
        example=option("example", str.strip, None),
        fleet=fleet.Settings(
            start=option("start", lambda t: fleet.Settings(start=t.strip().lower()).start, "fork"),
            preload=option("preload", lambda t: fleet.Settings(preload=words(t)).preload, ()),
            idle_ranks=option("idle-ranks", _parse_count, fleet.DEFAULT_IDLE_RANKS),
        ),
        timeout=option("timeout", _parse_seconds, DEFAULT_TIMEOUT),
        shrink_seconds=option("shrink-time", _parse_seconds, DEFAULT_SHRINK_SECONDS),
        verify=option("verify", _parse_flag, False),
        same_line=option("same-line", _parse_flag, False),
        allow_hazards=option("allow-hazards", parse_hazards, ()),
        check_leaks=option("check-leaks", _parse_flag, False),
        gpu_model=option("gpu-model", lambda text: gpu_models.parse("it", text).name, None),
        gpu_memory=option("gpu-memory", lambda text: sizes.parse("it", text), None),
        trace=option("trace", lambda text: _parse_folder(config, text), None),
    )
    demanded = settings.no_skip if config.getoption("--harness-no-skip") else ()
    if absent := [kind for kind in demanded if kind not in (settings.devices or demanded)]:
        raise pytest.UsageError(
            f"--harness-no-skip demands the {absent[0]} tests, but the chosen devices deselect "
            f"them. Add {absent[0]} to --harness-devices."
        )
    return settings


def _ini_name(name: str) -> str:
    return f"harness_{name.replace('-', '_')}"


def _read_ini(config: pytest.Config, name: str) -> str:
    # pytest 9 holds TOML to one type per option, but "cpu,cuda", ["cpu"] and 30 are all clear.
    entry = getattr(config, "_inicfg", {}).get(name)
    value = config.getini(name) if entry is None else entry.value
    text = " ".join(map(str, value)) if isinstance(value, list) else str(value)
    return re.sub(r"\s#.*", "", text).strip().strip("'\"")  # ini files keep comments and quotes


def _parse_devices(text: str) -> tuple[str, ...]:
    kinds = devices.parse_kinds(text)
    for kind in map(devices.named, kinds):
        if kind.is_hardware and not kind.count():
            raise ValueError(
                f"{kind.name} was asked for, but torch sees no GPU. {kind.why_absent}, or leave "
                f"{kind.name} out."
            )
    return kinds


def _parse_folder(config: pytest.Config, text: str) -> Path:
    if not text.strip():
        raise ValueError("expected a folder, such as traces.")
    is_typed = config.getoption("--harness-trace") is not None
    return (config.invocation_params.dir if is_typed else config.rootpath) / Path(text).expanduser()


def _parse_flag(text: str) -> bool:
    states = configparser.ConfigParser.BOOLEAN_STATES
    if (word := text.strip().lower()) not in states:
        raise ValueError(f"expected true or false, not {text!r}.")
    return states[word]


def _parse_count(text: str) -> int:
    if not text.strip().isdecimal():
        raise ValueError(f"expected a whole number from 0 up, not {text!r}.")
    return int(text)


def _parse_seed(text: str) -> int:
    if (seed := _parse_count(text)) >= 2**31:
        raise ValueError(f"expected a seed below {2**31}, not {text}.")
    return seed


def _parse_seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        raise ValueError(f"expected a number of seconds, such as 30, not {text!r}.") from None
    return parse_seconds("it", seconds)
