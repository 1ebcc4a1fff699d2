"""What a test sets in torch never reaches the next test on the same ranks."""

import os

import pytest
import torch

import harness

# How to change each, and a public way to read it.
RESTORED = {
    "torch.use_deterministic_algorithms(True, warn_only=True)": (
        "torch.get_deterministic_debug_mode(), torch._inductor.config.deterministic"
    ),
    "torch.set_float32_matmul_precision('medium')": "torch.get_float32_matmul_precision()",
    "backends.cuda.matmul.allow_tf32 = True": "backends.cuda.matmul.allow_tf32",
    "backends.cudnn.allow_tf32 = False": "backends.cudnn.allow_tf32",
    "backends.fp32_precision = 'tf32'": "backends.cuda.matmul.fp32_precision",
    "backends.cudnn.conv.fp32_precision = 'ieee'": "backends.cudnn.conv.fp32_precision",
    "backends.cudnn.benchmark = True": "backends.cudnn.benchmark",
    "backends.mkldnn.enabled = False": "backends.mkldnn.enabled",
    "backends.cuda.enable_flash_sdp(False)": "backends.cuda.flash_sdp_enabled()",
    "backends.mha.set_fastpath_enabled(False)": "backends.mha.get_fastpath_enabled()",
    "backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False": (
        "backends.cuda.matmul.allow_bf16_reduced_precision_reduction"
    ),
    "torch.autograd.set_detect_anomaly(True)": "torch.is_anomaly_enabled()",
    "torch.set_autocast_enabled('cpu', True)": "torch.is_autocast_enabled('cpu')",
    "torch.set_autocast_dtype('cpu', torch.half)": "torch.get_autocast_dtype('cpu')",
    "torch.set_num_threads(3)": "torch.get_num_threads()",
    "torch.set_printoptions(precision=1)": "str(torch.tensor(1 / 3))",
    "torch.set_warn_always(True)": "torch.is_warn_always_enabled()",
    "torch.set_default_device('meta')": "torch.ones(1).device",
    "torch.__future__.set_swap_module_params_on_conversion(True)": (
        "torch.__future__.get_swap_module_params_on_conversion()"
    ),
    "torch._dynamo.config.suppress_errors = True": "torch._dynamo.config.suppress_errors",
}
# The ranks are replaced after these.
LASTING = {
    "torch.nn.modules.module.register_module_forward_hook(lambda *_: 7)": "torch.nn.Identity()(1)",
    "torch.kept = torch.inference_mode(); torch.kept.__enter__()": "torch.ones(1).is_inference()",
    "torch._dynamo.config.reorderable_logging_functions.add(print)": (
        "len(torch._dynamo.config.reorderable_logging_functions)"
    ),
}


def around(world, change, read):
    import torch._dynamo
    import torch._inductor.config

    names = {"torch": torch, "backends": torch.backends}
    before = eval(read, names)
    exec(change, names)
    return before, eval(read, names), os.getpid()


@pytest.mark.parametrize(("change", "read"), [*RESTORED.items(), *LASTING.items()])
def test_a_setting_does_not_outlast_its_test(change, read):
    [(before, changed, process)] = harness.run(around, change, read, world_size=1)
    [(afterwards, _, next_process)] = harness.run(around, "", read, world_size=1)
    assert changed != before == afterwards
    assert (next_process == process) == (change in RESTORED)


def test_training_and_compiling_leave_the_ranks_warm():
    def work(world):
        model = torch.compile(torch.nn.Linear(2, 2, device=world.device), backend="aot_eager")
        model(torch.ones(2, device=world.device)).sum().backward()
        torch.optim.Adam(model.parameters()).step()
        return os.getpid()

    for device in ("cpu", "simcuda"):
        with harness.RankPool(1, device=device) as pool:
            assert pool.run(work) == pool.run(work)


def test_a_wide_fixtures_setting_lasts_as_long_as_it_does(suite):
    source = """
        pytestmark = pytest.mark.ranks(2)

        class TestWide:
            @pytest.fixture(scope="class", autouse=True)
            @staticmethod
            def deterministic(world):
                torch.use_deterministic_algorithms(True)

            @pytest.mark.parametrize("turn", range(2))
            def test_inside(self, turn):
                assert torch.get_deterministic_debug_mode() == 2
                torch.set_deterministic_debug_mode(1)

        def test_afterwards():
            assert torch.get_deterministic_debug_mode() == 0
    """
    suite(source).assert_outcomes(passed=3)
