"""The conformance command, as a user runs it."""

import dataclasses
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from harness import conformance
from harness.conformance import command, faults, trial
from harness.samples.spaces import REAL_ON_NCCL

HERE = Path(__file__).parent
SAVED = HERE / "report-v1.json"


@pytest.mark.parametrize(
    ("rows", "features"),
    [
        ("*", ["basic", "strided", "gradient, subgroup", "gradient, avg"]),
        *(
            pytest.param(rows, ["*"], marks=pytest.mark.thorough)
            for rows in ("dist.*", "nn.*", "*ops.*", "funcol.*")
        ),
    ],
)
def test_the_installed_torch_holds_no_surprise(rows, features):
    report = conformance.run(world_sizes=[3], collectives=[rows], features=features, examples=2)
    assert report.passed, str(report)
    # A fault in the suite's own call of a function would read as that function being unsupported.
    plain = [c for c in report.cells if c.feature in ("basic", "compiled", "compiled gradient")]
    refused = {c.collective for c in plain if c.status != "agrees" and not c.fault}
    not_in_gloo = {"dist.gather_single", "dist.gather_into_tensor"}
    not_in_gloo |= {"dist.all_to_all"} if torch.__version__ < "2.12" else set()
    assert plain and refused <= not_in_gloo


def test_simcuda_takes_stacked_buffers_as_nccl_does():
    report = conformance.run(devices="simcuda", world_sizes=[2], collectives=["*:stacked"])
    assert {cell.status for cell in report.cells} == {"agrees"}


@pytest.mark.skipif(not torch.cuda.is_available(), reason="torch.cuda.comm needs a GPU")
def test_cuda_comm():
    sizes = [min(2, torch.cuda.device_count())]
    report = conformance.run(devices="cuda", world_sizes=sizes, collectives=["comm.*"])
    assert report.passed, report


def test_a_third_partys_backend(tmp_path):
    arguments = ["--backend", "third", "--preload", "third_backend", "--world-sizes", "2"]
    arguments += ["--collectives", "dist.all_reduce", "dist.broadcast", "comm.gather"]
    arguments += ["--features", "basic", "integers", "--examples", "12"]
    result = subprocess.run(
        [sys.executable, "-m", "harness.conformance", *arguments, "--json", tmp_path / "r.json"],
        cwd=HERE,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 1, result.stderr
    assert "dist.all_reduce  . X\ndist.broadcast   - -\n" in result.stdout
    assert "Skipped: comm.*: torch.cuda.comm needs a GPU" in result.stdout
    shrunk = "CollectiveCall('all_reduce', ranks=(0, 1), dtype=torch.int32)"
    assert f"{shrunk}:\n    output: [2], expected [3]" in result.stdout
    cells = json.loads((tmp_path / "r.json").read_text())["cells"]
    assert [cell["status"] for cell in cells] == ["agrees", "wrong", "unsupported", "unsupported"]
    assert cells[1]["call"] == shrunk


def test_known_faults_are_strict_in_both_directions(monkeypatch):
    def run():
        return conformance.run(
            world_sizes=[2], collectives=["dist.broadcast"], features=["basic", "strided"]
        )

    assert "dist.broadcast  . x\n" in str(report := run())
    assert report.passed and "issues/192920" in str(report)
    fixed = dataclasses.replace(faults.FAULTS[0], cells={"*": ("basic",)})
    monkeypatch.setattr(faults, "FAULTS", [fixed])
    assert "dist.broadcast  ! X\n" in str(report := run())
    assert not report.passed and "Has torch changed it?" in str(report)


def test_every_fault_names_real_rows_and_has_a_reproducer():
    headings = re.findall(r"^## (.*)", (HERE / "../../docs/faults.md").read_text(), re.MULTILINE)
    assert [fault.name for fault in faults.FAULTS] == headings[: len(faults.FAULTS)]
    for fault in faults.FAULTS:
        for rows in " ".join(fault.cells).split():
            assert "*" in rows or rows in trial.APIS


@pytest.mark.parametrize("device", ["cpu", "sim"])  # earlier releases had a kind named sim
def test_a_report_of_the_first_format_opens_whole(capsys, tmp_path, device):
    (saved := tmp_path / "r.json").write_text(SAVED.read_text().replace('"cpu"', f'"{device}"'))
    assert command.main(["--show", str(saved), "--json", "-"]) == 0
    assert json.loads(capsys.readouterr().out) == json.loads(saved.read_text())
    shown = str(conformance.Report.load(saved))
    assert f" on {device}, " in shown and "dist.broadcast  . x -\n" in shown


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--collectives", "allreduce"], "no collective matches 'allreduce'. There are: dist.all"),
        (["--collectives", "dist.barrier", "--features", "avg"], "none of those features applies"),
        (["--world-sizes", "two"], "such as 2,4"),
        (["--devices", "gpu"], "GPUs are 'cuda'"),
        (["--devices", "cuda", "--world-sizes", "200"], "needs 200 GPUs"),
        (["--backend", "glue"], "no backend 'glue'"),
        (["--json", "/no/such/folder/r.json"], "a folder that exists"),
        (["--show", __file__], "is not a report that --json wrote"),
    ],
)
def test_bad_arguments(arguments, message, capsys, monkeypatch):
    monkeypatch.setattr(command, "configure", lambda preload: None)  # keeps this session's ranks
    with pytest.raises(SystemExit, match="2"):
        command.main(arguments)
    assert message in capsys.readouterr().err


def test_simcuda_follows_nccl_where_gloo_has_a_fault():
    features = ["large", "transposed", "strided", "bool", "wide unsigned"]
    rows = ["dist.reduce*", "dist.send"]
    report = conformance.run(
        devices="simcuda", world_sizes=[2], collectives=rows, features=features
    )
    assert report.passed, str(report)
    agreeing = {(c.collective, c.feature) for c in report.cells if c.status == "agrees"}
    assert {
        ("dist.reduce:other_buffers", "large"),
        ("dist.reduce_scatter", "transposed"),
    } < agreeing


@pytest.mark.parametrize(
    ("rows", "features"),
    [
        (["dist.*"], ["uneven", "channels_last", "complex", "premul_sum", "min and max of nan"]),
        pytest.param(["*"], ["*"], marks=pytest.mark.thorough),
    ],
)
def test_no_fault_of_gloos_shows_on_simcuda(rows, features):
    report = conformance.run(
        devices="simcuda", world_sizes=[2], collectives=rows, features=features, examples=2
    )
    assert report.passed, str(report)
    of_nccl = {"nan-min-max", *(fault.name for fault in faults.FAULTS if not fault.gloo_only)}
    assert {cell.fault for cell in report.cells} <= {None, *of_nccl}
    lacking = {
        cell.collective
        for cell in report.cells
        if cell.feature in ("uneven", "complex", "premul_sum")
        and cell.status != "agrees"
        and not (cell.feature == "complex" and cell.collective[5:].startswith(REAL_ON_NCCL))
    }
    assert {row for row in lacking if row.startswith("dist.")} <= {"dist.all_gather_coalesced"}
    refused = {
        c.collective for c in report.cells if (c.feature, c.status) == ("complex", "unsupported")
    }
    assert {"dist.gather", "dist.reduce_scatter"} <= refused


def test_on_nccl_only_its_own_faults_are_excused_and_none_is_demanded():
    def annotated(row, feature):
        return faults.annotate(conformance.Cell(row, feature, "cuda", "nccl", 2, "wrong", 1))

    excused = annotated("dist.gather", "strided")
    assert (excused.fault, excused.expected, excused.is_surprise) == (
        "strides-ignored",
        None,
        False,
    )
    assert annotated("dist.broadcast", "strided").is_surprise
    assert annotated("dist.reduce:other_buffers", "large").is_surprise


def test_every_damaged_value_in_a_report_is_named(tmp_path, capsys):
    def show(content):
        (path := tmp_path / "r.json").write_text(content)
        with pytest.raises(SystemExit, match="2"):
            command.main(["--show", str(path)])
        shown = capsys.readouterr()
        assert not shown.out and "has been damaged" in shown.err
        return shown.err

    text = SAVED.read_text()
    for content in ("", text[:300], "[]", "null", "[" * 100_000):
        show(content)
    report = json.loads(text)
    for owner, place in ((report, ""), (report["cells"][1], "cells[1].")):
        for name, value in list(owner.items()):
            for damaged in (1.5, {}, [[]], True):
                owner[name] = damaged
                assert f"{place}{name}" in show(json.dumps(report))
            owner[name] = value
    assert "has no 'status'" in show(text.replace('"status": "agrees",', ""))
    assert "'fine', which is no status" in show(text.replace('"agrees"', '"fine"'))


def test_cuda_comm_on_simcuda():
    report = conformance.run(devices="simcuda", world_sizes=[2], collectives=["comm.*"], examples=2)
    assert {cell.status for cell in report.cells} == {"agrees"}, str(report)
