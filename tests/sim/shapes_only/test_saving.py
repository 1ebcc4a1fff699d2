"""Under ``shapes_only`` saving and resuming work, and no real checkpoint comes to harm."""

import json
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

import harness
from harness.stand_ins import lacks_values

safetensors = pytest.importorskip("safetensors.torch")


def run(function, *args, world_size=1):
    return harness.run(function, *args, world_size=world_size, device="simcuda", shapes_only=True)


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def test_a_save_holds_shapes_and_opens_only_in_this_mode(tmp_path):
    def save_and_load(world):
        weight, step = torch.randn(2**15, 2**15, device="cuda"), torch.tensor(5)
        torch.save({"a": weight, "row": weight[1], "step": step}, tmp_path / "a.pt")
        torch.save(weight.mean(), tmp_path / "loss.pt")
        safetensors.save_file({"a": weight, "step": step}, tmp_path / "a.safetensors")
        loaded, on_host = torch.load(tmp_path / "a.pt"), torch.load(tmp_path / "a.pt", "cpu")
        assert loaded["row"].data_ptr() == loaded["a"][1].data_ptr() and on_host["a"].is_cpu
        for each in (loaded, safetensors.load_file(tmp_path / "a.safetensors", "cuda")):
            assert (each["a"].shape, each["a"].device, each["step"]) == (
                weight.shape,
                weight.device,
                5,
            )
            assert lacks_values(each["a"]) and not lacks_values(each["step"])

    run(save_and_load)
    assert sum(map(len, contents(tmp_path).values())) < 2**15
    for name in ("a.pt", "loss.pt"):
        with pytest.raises(pickle.UnpicklingError, match=r"stand_ins\.saved_"):
            torch.load(tmp_path / name, "cpu")
        with pytest.raises(harness.HarnessError, match="no true values"):
            torch.load(tmp_path / name, "cpu", weights_only=False)
    with pytest.raises(Exception, match="header"):
        safetensors.load_file(tmp_path / "a.safetensors")


def test_of_a_real_checkpoint_only_the_small_tensors_are_read(tmp_path):
    real = {"weight": torch.randn(1024, 1024), "ids": torch.arange(2**18), "bias": torch.randn(4)}
    torch.save(real, tmp_path / "a.pt"), safetensors.save_file(real, tmp_path / "a.safetensors")

    def load(world):
        for loaded in (
            torch.load(tmp_path / "a.pt", mmap=True),
            torch.load(tmp_path / "a.pt", "cuda"),
            safetensors.load_file(tmp_path / "a.safetensors"),
        ):
            assert lacks_values(loaded.pop("weight") + 1)
            harness.assert_matches(loaded, {name: real[name] for name in ("ids", "bias")})

    run(load)


def test_a_distributed_checkpoint_resumes_on_other_ranks(tmp_path):
    def train(world, is_first):
        model = fully_shard(nn.Linear(2**14, 2**14))
        optimizer = torch.optim.Adam(model.parameters())
        state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
        if not is_first:
            dcp.load(state, checkpoint_id=tmp_path)
            set_state_dict(
                model,
                optimizer,
                model_state_dict=state["model"],
                optim_state_dict=state["optimizer"],
            )
        model(torch.randn(8, 2**14, device="cuda")).sum().backward()
        optimizer.step()
        if is_first:
            dcp.save(state, checkpoint_id=tmp_path)
        return int(optimizer.state[model.weight]["step"])

    first = run(train, True, world_size=2)
    assert run(train, False) == [first[0] + 1]
    assert sum(map(len, contents(tmp_path).values())) < 2**21
    with pytest.raises(BaseException, match=r"stand_ins\.saved_"), pytest.warns():
        dcp.load({"model": {"bias": torch.empty(2**14)}}, checkpoint_id=tmp_path)


@pytest.fixture
def real(tmp_path):
    """A folder with real checkpoints of three kinds."""
    (folder := tmp_path / "out/step-1").mkdir(parents=True)
    weights = {"weight": torch.randn(4)}
    torch.save(weights, folder.with_name("last"))
    safetensors.save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text("{}")
    (folder.parent / "latest").write_text("step-1")
    with pytest.warns():
        dcp.save(weights, checkpoint_id=folder.with_name("dcp"))
    return folder.parent


def test_no_rotation_harms_a_real_checkpoint(real, capfd):
    def rotate(world):
        os.chdir(real)
        state = {"weight": torch.randn(1024, 1024, device="cuda"), "step": torch.tensor(9)}
        torch.save(state, "last")
        assert torch.load("last")["step"] == 9
        torch.save(state, "last.tmp")
        os.replace("last.tmp", "last")
        os.rename("last", "last.old"), os.remove("last.old"), Path("last").unlink()
        safetensors.save_file(state, "step-1/model.safetensors")
        safetensors.save_file({"step": state["step"]}, "step-1/model.safetensors")
        Path("step-1/config.json").write_text("[]"), Path("latest").write_text("step-2")
        with pytest.warns(match="existing checkpoint"):
            dcp.save(state, checkpoint_id="dcp")
        shutil.move("step-1", "gone"), shutil.rmtree("gone")
        shutil.rmtree("step-1"), os.makedirs("step-1"), os.truncate("last", 0)
        for name in ("step-2", "step-3"):  # its own are rotated as usual
            os.mkdir(name)
            torch.save({"step": 2}, f"{name}/scheduler.pt"), Path(name, "state.json").write_text("")
        shutil.rmtree("step-2")

    before = contents(real)
    run(rotate)
    after = contents(real)
    assert {path: after.pop(path, None) for path in before} == before
    assert {path.parts[0] for path in after} == {"step-3"}
    assert "is a real checkpoint or part of one, so it was not deleted" in capfd.readouterr().err


def test_a_command_reports_its_guesses_and_its_shell_harms_nothing(real):
    (real.parent / "job.py").write_text(
        "import torch\n"
        "scores = torch.nn.Linear(2**15, 2**15).cuda().weight\n"
        "print(scores.sum().item())\n"
        "scores[scores[:, 0] > 0]\n"
    )
    (real / "notes.txt").write_text("")
    tidy = "rm -r out/step-1 out/notes.txt; mv out/last old; cp job.py out/last"
    without_torch = f"{sys.executable} -c \"import shutil; shutil.rmtree('out')\""
    script = f"set -e; {tidy}; {without_torch}; {sys.executable} job.py"
    before, flags = contents(real), ["--shapes-only", "--report", "report.json"]
    command = [sys.executable, "-m", "harness.simulate", *flags, "sh", "-c", script]
    result = subprocess.run(command, cwd=real.parent, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert before.pop(Path("notes.txt")) == b"" and contents(real) == before
    report = json.loads((real.parent / "report.json").read_text())
    reads = [(each["line"][-8:], each["decides_shape"]) for each in report["stand_ins_read"]]
    assert reads == [("job.py:4", True), ("job.py:3", False)]
    assert report["ranks"][0]["peak_host_bytes"] == 2**32
    assert "job.py:4: indexing by a mask, which may have decided a shape" in result.stderr
