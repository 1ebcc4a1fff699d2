"""Libraries on the paths that they take with flash_attn, hub kernels and Apex.

Each test has ranks of its own, since a library remembers which packages it has found.
"""

import os
import sys

import pytest
import torch
from one_process import needs, only_our_warnings

import harness
from harness._util import offers

pytestmark = pytest.mark.thorough
# tox installs flash-attn there, without its extension, and where no other test finds it.
REAL_FLASH_ATTN = os.path.join(sys.prefix, "flash-attn")


def on_fresh_ranks(*libraries):
    def mark(test):
        ranks = pytest.mark.ranks(1, device="simcuda", fresh=True, timeout=600)
        return needs(*libraries)(only_our_warnings(ranks(test)))

    return mark


@pytest.mark.parametrize("source", ["installed", "offered", "hub"])
@on_fresh_ranks("transformers", "kernels")
def test_flash_attention_2_matches_eager(world, source):
    if source == "installed" and not os.path.isdir(REAL_FLASH_ATTN):
        pytest.skip("run ./dev libraries")
    folders = {"installed": [REAL_FLASH_ATTN], "offered": offers.folders(["flash_attn"])}
    sys.path += folders.get(source, [])
    from transformers import Gemma2Config, Gemma2ForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "head_dim": 16}
    config = Gemma2Config(**sizes, vocab_size=32, sliding_window=3, attn_logit_softcapping=0.5)
    config.initializer_range, config.query_pre_attn_scalar = 0.2, 16
    model = Gemma2ForCausalLM(config).to(world.device, torch.float16)
    tokens = torch.randint(1, 32, (2, 8), device=world.device)

    def outcome(implementation, mask):
        model.set_attn_implementation(implementation)
        logits = model(tokens, attention_mask=mask).logits[mask.bool()]
        weight = model.model.layers[0].self_attn.q_proj.weight
        return logits, *torch.autograd.grad(logits.square().mean(), weight)

    for padding in (0, 3):  # which takes the dense function, and the one for variable lengths
        (mask := torch.ones_like(tokens))[0, :padding] = 0
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            fused = outcome("flash_attention_2", mask)
        op = f"flash_attn::_flash_attn_{'varlen_' if padding else ''}backward"
        assert op in {each.name for each in profile.events()}
        for ours, eager in zip(fused, outcome("eager", mask), strict=True):
            assert (ours - eager).norm() < 0.01 * eager.norm()  # ten roundings of float16
    assert ("flash_attn" in sys.modules) == (source != "hub")


@on_fresh_ranks("transformers", "kernels")
def test_another_hub_kernel_says_what_to_do(world, tmp_path):
    from one_process import llama
    from transformers import AutoModelForCausalLM

    model, tokens = llama()
    model.save_pretrained(tmp_path)
    with pytest.warns(harness.HarnessWarning, match="kernels from the Hugging Face hub"):
        loaded = AutoModelForCausalLM.from_pretrained(tmp_path, device_map=world.device)
    harness.assert_matches(loaded(tokens.to(world.device)).logits, model(tokens).logits)
    with pytest.raises(ValueError, match=r"flash-attn3' of the kernels.*implementation='sdpa'"):
        loaded.set_attn_implementation("kernels-community/flash-attn3")


@on_fresh_ranks("megatron")
def test_megatron_with_apex_steps_as_torch_does(world):
    sys.path += offers.folders(["apex"])
    from megatron.core import distributed, optimizer, parallel_state, tensor_parallel, transformer
    from megatron.core.models.gpt import GPTModel, gpt_layer_specs

    parallel_state.initialize_model_parallel(1)
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    config = transformer.TransformerConfig(num_layers=1, hidden_size=8, num_attention_heads=2)
    gpt = GPTModel(config, gpt_layer_specs.get_gpt_layer_local_spec(), 32, 8).to(world.device)
    ddp = distributed.DistributedDataParallelConfig(use_distributed_optimizer=True)
    model = distributed.DistributedDataParallel(config, ddp, gpt)
    chosen = {"use_distributed_optimizer": True, "weight_decay": 0, "clip_grad": 0.1}
    adam = optimizer.OptimizerConfig(lr=0.01, adam_eps=1e-3, **chosen)
    updater = optimizer.get_megatron_optimizer(adam, [model])
    assert type(updater.optimizer).__module__ == "apex.optimizers"
    assert type(gpt.decoder.final_layernorm).__name__ == "FusedLayerNorm"

    ids = torch.arange(8, device=world.device)[None]
    model(ids, ids, None, labels=ids).mean().backward()
    model.finish_grad_sync()
    copies = [each.detach().clone() for each in gpt.parameters()]
    for copy, own in zip(copies, gpt.parameters(), strict=True):
        copy.grad = own.main_grad.clone()
    norm = torch.nn.utils.clip_grad_norm_(copies, 0.1).item()
    torch.optim.Adam(copies, lr=0.01, eps=1e-3).step()
    assert updater.step()[1] == pytest.approx(norm) and norm > 0.1
    harness.assert_matches([*gpt.parameters()], copies)
