"""Libraries under ``shapes_only``, with layers of a real width."""

import os

import psutil
import pytest
import torch
from one_process import on_simcuda

GIB = 2**30
WIDE = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32}
WIDE |= {"num_key_value_heads": 8, "num_hidden_layers": 1, "vocab_size": 32_000}


def without_values(*libraries):
    def mark(test):
        installed, _, _, warnings = on_simcuda(*libraries)
        ranks = pytest.mark.ranks(2, shapes_only=True, fresh=True, timeout=600)
        return installed(warnings(ranks(test)))

    return mark


def assert_big_on_the_gpu_and_small_in_ram():
    assert torch.cuda.max_memory_allocated() > 2 * GIB > psutil.Process().memory_info().rss * 2


def trainer_for(model_of, folder, **options):
    from transformers import Trainer, TrainingArguments

    ids = torch.arange(2048)
    arguments = TrainingArguments(
        os.fspath(folder),
        per_device_train_batch_size=1,
        bf16=True,
        save_steps=1,
        save_total_limit=1,
        report_to=[],
        disable_tqdm=True,
        **options,
    )
    return Trainer(model_of(), arguments, train_dataset=[{"input_ids": ids, "labels": ids}] * 8)


@without_values("transformers", "accelerate")
def test_the_trainer_loads_saves_and_resumes(world, tmp_path):
    from transformers import LlamaConfig, LlamaForCausalLM

    LlamaForCausalLM(LlamaConfig(**WIDE)).save_pretrained(tmp_path / "pretrained")
    world.gather(None)

    def load():
        return LlamaForCausalLM.from_pretrained(tmp_path / "pretrained")

    trainer_for(load, tmp_path / "out", max_steps=1).train()
    resumed = trainer_for(load, tmp_path / "out", max_steps=2)
    assert resumed.train(resume_from_checkpoint=True).global_step == 2
    world.gather(None)
    assert [each.name for each in (tmp_path / "out").glob("checkpoint-*")] == ["checkpoint-2"]
    assert_big_on_the_gpu_and_small_in_ram()


@pytest.mark.thorough
@without_values("transformers", "accelerate")
def test_experts_train_and_generate(world):
    from transformers import MixtralConfig, MixtralForCausalLM

    model = MixtralForCausalLM(MixtralConfig(**WIDE)).to(world.device, torch.bfloat16)
    ids = torch.arange(4096, device=world.device)[None]
    model(ids, labels=ids, output_router_logits=True).loss.backward()
    assert model.generate(ids[:, :100], max_new_tokens=3, do_sample=True).shape == (1, 103)
    assert_big_on_the_gpu_and_small_in_ram()


@pytest.mark.parametrize("offloads", [False, True])
@without_values("deepspeed", "transformers")
def test_the_trainer_under_deepspeed(world, tmp_path, offloads):
    from transformers import AutoModelForCausalLM, LlamaConfig

    zero = {"stage": 3, "stage3_gather_16bit_weights_on_model_save": True}
    zero |= {"offload_optimizer": {"device": "cpu", "pin_memory": True}} if offloads else {}
    config = {"zero_optimization": zero, "bf16": {"enabled": True}, "train_batch_size": "auto"}
    config |= {"optimizer": {"type": "AdamW"}, "train_micro_batch_size_per_gpu": "auto"}

    def build():
        return AutoModelForCausalLM.from_config(LlamaConfig(**WIDE))

    trainer = trainer_for(build, tmp_path, max_steps=2, deepspeed=config)
    assert trainer.train().global_step == 2
    assert_big_on_the_gpu_and_small_in_ram()


@without_values("megatron")
def test_a_gpt_of_megatron(world, tmp_path):
    from megatron.core import dist_checkpointing, distributed, optimizer, parallel_state
    from megatron.core.models.gpt import GPTModel, gpt_layer_specs
    from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
    from megatron.core.transformer import TransformerConfig

    parallel_state.initialize_model_parallel(world.size)
    model_parallel_cuda_manual_seed(0)
    sizes = {"num_layers": 2, "hidden_size": 4096, "num_attention_heads": 32}
    config = TransformerConfig(
        **sizes, tensor_model_parallel_size=world.size, bf16=True, params_dtype=torch.bfloat16
    )
    spec = gpt_layer_specs.get_gpt_layer_local_spec()
    gpt = GPTModel(config, spec, 32_000, 2048).to(world.device, torch.bfloat16)
    chosen = {"use_distributed_optimizer": True}
    ddp = distributed.DistributedDataParallelConfig(**chosen)
    model = distributed.DistributedDataParallel(config, ddp, gpt)
    adam = optimizer.OptimizerConfig(lr=0.01, bf16=True, params_dtype=torch.bfloat16, **chosen)
    updater = optimizer.get_megatron_optimizer(adam, [model])
    ids = torch.arange(2048, device=world.device)[None]
    mask = torch.ones(1, 1, 2048, 2048, dtype=torch.bool, device=world.device).triu(1)
    model(ids, ids, mask, labels=ids).mean().backward()
    model.finish_grad_sync()
    assert updater.step()[0]
    dist_checkpointing.save(gpt.sharded_state_dict(), str(tmp_path))
    gpt.load_state_dict(dist_checkpointing.load(gpt.sharded_state_dict(), str(tmp_path)))
    assert_big_on_the_gpu_and_small_in_ram()
