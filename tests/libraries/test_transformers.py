"""The Trainer, tensor parallelism by tp_plan, and peft."""

import pytest
import torch
from one_process import RATE, STEPS, llama, next_token_loss, on_simcuda, trained
from torch.nn.parallel import DistributedDataParallel

import harness

pytestmark = on_simcuda("transformers", "accelerate")


def with_lora(model):
    peft = pytest.importorskip("peft", reason="run ./dev libraries")

    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"]))


@pytest.mark.parametrize("adapt", [lambda model: model, with_lora], ids=["whole", "lora"])
def test_the_trainer(world, tmp_path, adapt):
    from transformers import Trainer, TrainingArguments

    model, tokens = llama()
    model = adapt(model)
    expected = trained(model, tokens, next_token_loss, lambda own: torch.optim.SGD(own, lr=RATE))
    arguments = TrainingArguments(
        output_dir=str(tmp_path),
        max_steps=STEPS,
        per_device_train_batch_size=len(tokens) // world.size,
        optim="sgd",
        learning_rate=RATE,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        save_steps=STEPS,
        disable_tqdm=True,
    )
    rows = [{"input_ids": row, "labels": row} for row in tokens]
    trainer = Trainer(model=model, args=arguments, train_dataset=rows)
    with world.collectives() as log:
        trainer.train()
    assert isinstance(trainer.model_wrapped, DistributedDataParallel)
    assert log.counts["all_reduce"] >= STEPS
    harness.assert_on_device(model.parameters(), world.device)
    harness.assert_matches(model.state_dict(), expected)
    saved = torch.load(
        tmp_path / f"checkpoint-{STEPS}/rng_state_{world.rank}.pth", weights_only=False
    )
    assert len(saved["cuda"]) == world.size


def test_a_tp_plan(world, tmp_path):
    from transformers import AutoModelForCausalLM

    whole, tokens = llama()
    whole.save_pretrained(tmp_path)  # which writes on rank 0 only
    torch.distributed.barrier()
    model = AutoModelForCausalLM.from_pretrained(tmp_path, tp_plan="auto")
    weight = model.model.layers[0].mlp.up_proj.weight
    local = weight.to_local() if hasattr(weight, "to_local") else weight
    assert (local.shape, local.device) == ((32 // world.size, 16), world.device)
    with world.collectives() as log:
        loss = next_token_loss(model, tokens.to(world.device))
        loss.backward()
    assert log.counts["all_reduce"] >= 4
    (expected := next_token_loss(whole, tokens)).backward()
    harness.assert_matches(loss, expected)
    harness.assert_matches(
        model.get_input_embeddings().weight.grad, whole.get_input_embeddings().weight.grad
    )
