"""TRL's own command for its SFTTrainer, under FSDP2 and under ZeRO-3."""

import json
import re

import pytest
from one_process import llama, needs, only_our_warnings

from harness.cli.in_command.nodes import free_port

pytestmark = [needs("trl", "deepspeed"), only_our_warnings]
ZERO_3 = {
    "bf16": {"enabled": "auto"},
    "optimizer": {"type": "AdamW", "params": {"lr": "auto", "weight_decay": "auto"}},
    "zero_optimization": {"stage": 3, "overlap_comm": True, "reduce_bucket_size": "auto"},
    "gradient_clipping": "auto",
    "train_micro_batch_size_per_gpu": "auto",
}


def save_model_and_data(folder):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    tokenizer = Tokenizer(models.WordLevel({str(number): number for number in range(32)}, "0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="2", pad_token="0")
    model, tokens = llama()
    for each in (model, tokenizer):
        each.save_pretrained(folder / "model")
    (folder / "data").mkdir()
    rows = ({"text": " ".join(map(str, row))} for row in tokens.clamp(3).tolist())
    (folder / "data/train.jsonl").write_text("\n".join(map(json.dumps, rows)))


def test_fsdp2_and_zero_3_learn_alike(simulate, tmp_path):
    save_model_and_data(tmp_path)
    (tmp_path / "zero3.json").write_text(json.dumps(ZERO_3))
    port = free_port()

    def losses(sharding):
        given = "--model_name_or_path model --dataset_name data --output_dir out --max_steps 3"
        rates = "--learning_rate 0.02 --logging_steps 1 --save_strategy no"
        output = simulate("--gpus", "2", "trl", "sft", *f"{given} {rates} {sharding}".split())
        return [float(each) for each in re.findall(r"\{'loss': '(.*?)'", output)]

    fsdp = losses(f"--accelerate_config fsdp2 --num_processes 2 --main_process_port {port}")
    zero = losses(f"--nproc_per_node 2 --master_port {port} --deepspeed zero3.json")
    assert fsdp[2] < 0.8 * fsdp[0]
    assert zero == pytest.approx(fsdp, rel=2**-7)  # one step of bfloat16
