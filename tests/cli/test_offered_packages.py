"""A CUDA-only package is there only if it is installed or asked for."""

import importlib.util

import pytest

pytestmark = pytest.mark.skipif(
    any(map(importlib.util.find_spec, ("flash_attn", "apex"))), reason="they are installed"
)


def test_only_what_is_asked_for_is_offered(machine):
    source = """
        import importlib.metadata, importlib.util
        print(importlib.metadata.version("flash_attn"))
        from flash_attn import flash_attn_func
        import torch, flash_attn_2_cuda
        q = torch.ones(1, 2, 1, 8, dtype=torch.bfloat16, device="cuda")
        others = map(importlib.util.find_spec, ["apex", "amp_C"])
        print(flash_attn_func(q, q, q).sum().item(), *others)
        try:
            flash_attn_2_cuda.fwd_kvcache()
        except NotImplementedError as error:
            print(error)
        import apex
    """
    machine.write("train.py", source)
    result = machine.run("--packages", "flash-attn", "python", "train.py")
    assert result.stdout.startswith("2.8.3\n16.0 None None\nflash_attn's flash_attn_2_cuda.fwd_kv")
    assert "or run this without harness-sim, on a GPU" in result.stdout
    assert "No module named 'apex'. For an equivalent, give harness-sim --packages" in result.stderr


@pytest.mark.thorough
def test_an_installed_package_keeps_its_own_code(pytester):
    pytester.makepyfile(
        apex="import amp_C\nis_installed = True",
        amp_C="raise ImportError('libcudart.so.12: cannot open shared object file')",
        test_it="""
            import flash_attn, pytest

            @pytest.mark.ranks(1, device="simcuda")
            def test_it():
                import apex
                assert apex.is_installed and apex.amp_C.multi_tensor_adam.__module__
                assert flash_attn.__version__
        """,
    )
    pytester.runpytest_subprocess("--harness-packages=apex,flash_attn").assert_outcomes(passed=1)


def test_an_unknown_package_is_refused(pytester):
    result = pytester.runpytest("--harness-packages=xformers")
    assert (
        "expected apex or flash_attn, or both with a comma, not 'xformers'" in result.stderr.str()
    )
