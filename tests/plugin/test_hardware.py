"""What a run says about its hardware, and what it does around a body on an accelerator."""

import re

import pytest
import torch

import harness
from harness.cuda import gpus

NO_GPU = pytest.mark.skipif(torch.cuda.is_available(), reason="it needs a machine without a GPU")
SOURCE = """
    @pytest.mark.ranks(2, 4, device="cuda")
    @pytest.mark.parametrize("n", range(2))
    def test_a(n): pass

    @pytest.mark.ranks(4, device="cuda", backend="gloo", share_gpu=True)
    def test_b(): pass
"""


def test_the_header(suite):
    result = suite("def test_a(): pass", "--harness-devices=cpu,simcuda")
    result.stdout.fnmatch_lines(
        [f"harness: torch {torch.__version__[:4]}*, devices cpu (gloo), simcuda (nccl), GPUs: *"]
    )


@NO_GPU
def test_the_summary_counts_what_lacked_hardware(suite):
    suite(SOURCE, "-o", "harness_devices=").stdout.fnmatch_lines(
        [
            "*= skipped for lack of hardware =*",
            "1 test: needs 1 GPU, 0 present",
            "2 tests: needs 2 GPUs, 0 present",
            "2 tests: needs 4 GPUs, 0 present",
        ],
        consecutive=True,
    )


@NO_GPU
def test_a_job_can_demand_that_no_cuda_test_is_skipped(suite):
    result = suite(SOURCE, "-o", "harness_devices=", "--harness-no-skip=cuda")
    result.assert_outcomes(errors=5)
    result.stdout.fnmatch_lines(["*needs 4 GPUs, 0 present. --harness-no-skip=cuda makes that a*"])


def test_that_covers_any_skip_but_no_xfail_and_no_other_device(suite):
    source = """
        pytestmark = pytest.mark.ranks(1)
        def test_a(): pytest.skip("why")
        def test_b(): pytest.xfail("known")
    """
    result = suite(source, "--harness-devices=cpu,simcuda", "--harness-no-skip=simcuda")
    result.assert_outcomes(failed=1, skipped=1, xfailed=2)


def test_that_covers_skipped_files_and_marked_parameters(suite):
    source = """
        @pytest.mark.parametrize("n", [pytest.param(1, marks=pytest.mark.ranks(1))])
        def test_a(n): pytest.skip("why")
    """
    suite(source, "--harness-no-skip=cpu").assert_outcomes(failed=1)
    source = "pytest.importorskip('absent')\n@pytest.mark.ranks(2)\ndef test_a(): pass"
    suite(source, "--harness-no-skip=cpu").assert_outcomes(errors=1)


def test_that_covers_skipped_folders_and_imported_markers(suite, pytester):
    skip = "import pytest\npytest.importorskip('absent')\n"
    pytester.makepyfile(
        **{
            "gpu/conftest": skip,
            "gpu/test_a": "@pytest.mark.ranks(2)\ndef test_a(): pass",
            "test_b": f"{skip}from marks import gpu\n@gpu\ndef test_b(world): pass",
            "test_unrelated": f"{skip}def test_c(): pass",
        }
    )
    suite(None, "--harness-no-skip=cpu").assert_outcomes(errors=2, skipped=1)


@NO_GPU
def test_that_demand_cannot_be_met_by_running_no_cuda_test(suite):
    source = "@pytest.mark.ranks(1)\ndef test_a(): pass"
    result = suite(source, "-o", "harness_devices=", "--harness-no-skip=cuda")
    result.assert_outcomes(passed=1, errors=1)
    suite(None, "--harness-no-skip=cuda").stderr.fnmatch_lines(["*Add cuda to --harness-devices*"])


def test_ini_values_may_have_quotes_and_comments(suite, pytester):
    pytester.makeini('[pytest]\nharness_devices = cpu  # for now\nharness_seed = "7"')
    suite("@pytest.mark.ranks(1)\ndef test_a(world): assert world.seed == 7").assert_outcomes(
        passed=1
    )


def test_nccl_cannot_share_a_gpu():
    with pytest.raises(ValueError, match="share_gpu=True needs backend='gloo'"):
        harness.run(print, device="cuda", share_gpu=True)


@pytest.mark.ranks(2, device="cuda", backend="gloo", share_gpu=True)
def test_ranks_share_one_gpu(world):
    torch.distributed.all_reduce(x := torch.ones(1, device=world.device))
    assert (x.item(), world.device.index, torch.cuda.device_count()) == (2, 0, 1)


def test_a_late_error_belongs_to_its_test_which_runs_in_a_range(suite):
    source = """
        @pytest.fixture(autouse=True)
        def device_with_a_late_error(monkeypatch):
            def synchronize(device):
                raise RuntimeError(f"a kernel failed within {ranges}")

            ranges = []
            monkeypatch.setattr(torch.cuda.nvtx, "range_push", ranges.append)
            monkeypatch.setattr(torch.cuda.nvtx, "range_pop", ranges.pop)
            monkeypatch.setattr(harness.devices.current(), "synchronize", synchronize)
            yield
            assert not ranges

        @pytest.mark.ranks(1)
        def test_a(): pass
    """
    result = suite(source, "--harness-devices=simcuda")
    result.assert_outcomes(failed=1)
    assert "a kernel failed within ['test_it.py::test_a[simcuda-ws1]']" in result.stdout.str()


@pytest.mark.parametrize("is_sticky", [False, True], ids=["a failed assert", "a device error"])
def test_shrinking_replaces_ranks_only_if_their_device_is_spoilt(suite, pytester, is_sticky):
    source = f"""
        def kernel_error(device=None):
            raise RuntimeError("device-side assert triggered")

        @pytest.mark.ranks(1)
        @settings(database=None, derandomize=True)
        @given(st.integers(0, 3))
        def test_a(n):
            kind = harness.devices.current()
            assert kind.synchronize is not kernel_error, "an earlier example's error"
            with open("pids", "a") as log:
                print(os.getpid(), file=log)
            if n > 1 and {is_sticky}:
                kind.synchronize = kernel_error
            assert n < 2
    """
    result = suite(source, "--harness-devices=simcuda")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["E * assert 2 < 2"])
    assert (len(set((pytester.path / "pids").read_text().split())) > 1) == is_sticky


@pytest.mark.parametrize(
    ("arguments", "outcomes"),
    [([], {"xfailed": 2}), (["--min-gpus=4"], {"errors": 2})],
    ids=["by default", "where four are promised"],
)
def test_our_suite_counts_the_cuda_tests_that_a_runner_is_too_small_for(
    suite, pytester, pytestconfig, monkeypatch, arguments, outcomes
):
    monkeypatch.setattr(gpus, "count", lambda: 2)
    ours = (pytestconfig.rootpath / "conftest.py").read_text()
    pytester.makeconftest(re.sub(r"(?m)^settings\..*", "", ours))  # keeps this run's profile
    options = ["-o", "harness_devices=", "--harness-no-skip=cuda", "-k", "ws4 and test_a"]
    result = suite(SOURCE, *options, *arguments)
    result.assert_outcomes(**outcomes)
    assert ("2 tests: needs 4 GPUs, 2 present" in result.stdout.lines) == (not arguments)
