"""Another tool's file is never checked as if it were a config of defaults."""

import pytest

from tests.matrix.support import errors_of, load

pytestmark = pytest.mark.usefixtures("empty_folder")

SHARED = "gradient_accumulation_steps: 8\n"
OTHERS = {
    "lora.yaml": (
        SHARED + "model_name_or_path: a/b\nfinetuning_type: lora\ndeepspeed: z{3}.json",
        "LLaMA-Factory",
        "check -- llamafactory-cli train lora.yaml\n"
        "Or check only its DeepSpeed config: shardgate check 'z{3}.json'",
    ),
    "my job.yml": (SHARED + "base_model: a/b\nfsdp_config: {}", "axolotl", "-- axolotl train 'my job.yml'"),
    "sft.yaml": (SHARED + "model_name_or_path: a/b\nbf16: true", "TRL", "-- trl sft --config sft.yaml"),
    "dpo_7b.yaml": (SHARED + "dataset_name: a/b", "TRL", "-- trl dpo --config dpo_7b.yaml"),
    "tune.yaml": (SHARED + "checkpointer: {dir: '${out}'}\noptimizer: {}", "torchtune", "-- tune run"),
    "fit.yaml": ("trainer: {devices: 8}\noptimizer: {}", "Lightning", "fit --config fit.yaml"),
    "args.json": ('{"fp16": false, "num_train_epochs": 1}', "Trainer arguments", "SCRIPT args.json"),
    "config.json": ('{"model_type": "llama", "bf16": {}}', "model's config", "check --model /"),
    "train.py": ("x = 1\n" * 20_000, "Python script", "-- python train.py"),
    "train.sh": ("torchrun train.py", "shell script", "-- bash train.sh"),
    "submit": ("#!/bin/bash\nzero_optimization: {}", "shell script", "-- bash submit"),
    "own.yaml": (
        SHARED + "gradient_clipping: 1\nwandb: {}\nepochs: 3\nlr: 1",
        "with epochs and lr",
        "check --`",
    ),
    "own.json": ('{"train_batch_size": 8, "epochs": 3, "lr": 1}', "with epochs and lr", "check --`"),
    "list.json": ('{"epochs": 3}', "holds no key", "check --`"),
}


@pytest.mark.parametrize("name", OTHERS)
def test_it_says_what_the_file_looks_like_and_what_to_run(name):
    text, kind, advice = OTHERS[name]
    first, *rest = errors_of(text, name=name)
    assert first.startswith(f"{name}: ") and kind in first and advice in "\n".join(rest)


def test_nor_can_it_stand_in_for_accelerates_deepspeed_config_file(tmp_path):
    (tmp_path / "sft.yaml").write_text(OTHERS["sft.yaml"][0])
    text = "distributed_type: DEEPSPEED\ndeepspeed_config: {deepspeed_config_file: sft.yaml}"
    assert "looks like a TRL config" in errors_of(text, name="a.yaml")[0]


@pytest.mark.parametrize(
    "content",
    [
        {"train_batch_size": 8, "_comment": "a", "// note": "b", "gradient_cliping": 1, "author": "c"},
        {"zero_optimization": {"stage": 1}, "model_type": "gpt", "num_layers": 2, "hidden_size": 8},
    ],
)
def test_a_deepspeed_config_may_hold_other_keys(content):
    config = load(content)
    assert config.backend == "deepspeed" and len(config.warnings) == len(content) - 1
