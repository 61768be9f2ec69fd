"""An ordinary fine-tuning job on a tiny model. A hunt fills in `SETTINGS`, and checks it as a command."""

import importlib
import os
import random
from typing import Any

import datasets
import peft
import tokenizers
import torch
import transformers
import trl

SETTINGS: dict[str, Any] = {}

WORDS = ["<pad>", "<eos>", *"abcdefghijklmn"]
SIZES = {
    **{"vocab_size": len(WORDS), "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 1},
    **{"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "initializer_range": 0.1},
    **{"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8},
}
TAUGHT = ("gkd", "gold", "iw_opd", "distillation")
REWARDED = ("grpo", "rloo", "gmpo", "sdpo", "online_dpo")


def section(name: str) -> dict[str, Any]:
    return {key.partition(".")[2]: value for key, value in SETTINGS.items() if key.startswith(f"{name}.")}


def make_tokenizer() -> Any:
    # A byte-level tokenizer, which some trainers insist on, writes a leading space as Ġ.
    vocabulary = {word if "<" in word else f"Ġ{word}": number for number, word in enumerate(WORDS)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], ignore_merges=True))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel()
    backend.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token="<pad>",
        eos_token="<eos>",
        model_input_names=["input_ids", "attention_mask"],
        chat_template="{% for m in messages %}{{ m.content }} {{ '<eos>' * (m.role != 'user') }}{% endfor %}",
    )


def save_model(name: str, kind: Any) -> str:
    """Stands for a pretrained one."""
    config = transformers.AutoConfig.for_model(SETTINGS.get("model", "llama"), **SIZES | section("model"))
    config.num_labels = 1
    kind.from_config(config).save_pretrained(folder := f"{name}-{os.environ.get('RANK', 0)}")
    make_tokenizer().save_pretrained(folder)
    return folder


def make_arguments(kind: Any) -> Any:
    options = {
        "output_dir": "out",
        "per_device_train_batch_size": SETTINGS.get("micro_batch", 2),
        "gradient_accumulation_steps": SETTINGS.get("accumulate", 1),
        "learning_rate": 1e-2,
        "bf16": SETTINGS.get("precision") == "bf16",
        "fp16": SETTINGS.get("precision") == "fp16",
        "gradient_checkpointing": False,
        "save_only_model": "mesh" in SETTINGS,  # Trainer refuses to save the optimizer of such a model.
    }
    if "fsdp" in SETTINGS:
        version = {"version": SETTINGS["fsdp"], "sync_module_states": False}
        options |= {"fsdp": True, "fsdp_config": version | section("fsdp")}
    if "zero" in SETTINGS:
        zero = {"stage": SETTINGS["zero"], "stage3_gather_16bit_weights_on_model_save": True}
        options["deepspeed"] = {
            "zero_optimization": zero | section("zero"),
            **{name: {"enabled": "auto"} for name in ("bf16", "fp16")},
            **dict.fromkeys(("train_micro_batch_size_per_gpu", "gradient_accumulation_steps"), "auto"),
            **{"gradient_clipping": "auto", "zero_allow_untested_optimizer": True},
            **section("deepspeed"),
        }
    return kind(**options | section("args"))


def text() -> str:
    return " " + " ".join(random.choices(WORDS[2:], k=random.randint(2, 12)))


def make_row(job: str, number: int) -> dict[str, Any]:
    if job in ("dpo", "cpo", "orpo", "reward"):
        return {"prompt": text(), "chosen": text(), "rejected": text()}
    if job == "kto":
        return {"prompt": text(), "completion": text(), "label": number % 3 > 0}
    if job == "sdft":
        return {"prompt": text(), "privileged_context": text()}
    if job in ("gkd", "gold", "iw_opd"):
        return {"messages": [{"role": role, "content": text()} for role in ("user", "assistant")]}
    return {"prompt": text()} | ({"completion": text()} if job == "sft" else {})


def variety(completions: list[str], **_: Any) -> list[float]:
    return [float(len(set(each.split()))) for each in completions]


def classes_of(job: str) -> tuple[Any, Any]:
    if job == "trainer":
        return transformers.Trainer, transformers.TrainingArguments
    names = {"reward": "Reward", "distillation": "Distillation", "online_dpo": "OnlineDPO", "iw_opd": "IWOPD"}
    name = names.get(job, job.upper())
    home = trl if hasattr(trl, f"{name}Trainer") else importlib.import_module(f"trl.experimental.{job}")
    return getattr(home, f"{name}Trainer"), getattr(home, f"{name}Config")


def main() -> None:
    transformers.set_seed(0)
    job, tokenizer = SETTINGS.get("job", "trainer"), make_tokenizer()
    auto = transformers.AutoModelForCausalLM
    auto = transformers.AutoModelForSequenceClassification if job == "reward" else auto
    base, other = save_model("base", auto), save_model("other", auto)
    kind, arguments = classes_of(job)
    given = {"args": make_arguments(arguments), "processing_class": tokenizer}
    loading = section("load")
    if "mesh" in SETTINGS and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        loading["distributed_config"] = transformers.distributed.DistributedConfig(**SETTINGS["mesh"])
    model = auto.from_pretrained(base, **loading)
    if "peft" in SETTINGS:
        task = "SEQ_CLS" if job == "reward" else "CAUSAL_LM"
        config = getattr(peft, f"{SETTINGS['peft']}Config")(task_type=task, **section("peft"))
        if job == "trainer":
            model = peft.get_peft_model(model, config)
        else:
            given["peft_config"] = config
    rows = [make_row(job, number) for number in range(64)]
    if job == "trainer":
        rows = [dict(tokenizer(row["prompt"])) for row in rows]
        given["data_collator"] = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
        if SETTINGS.get("flatten"):
            given["data_collator"] = transformers.DataCollatorWithFlattening()
    if job in REWARDED:
        given["reward_funcs"] = variety
    if job in TAUGHT or (job in ("dpo", "kto", "online_dpo") and "peft" not in SETTINGS):
        given["teacher_model" if job in TAUGHT else "ref_model"] = auto.from_pretrained(other)
    trainer = kind(model=model, train_dataset=datasets.Dataset.from_list(rows), **given)
    if name := SETTINGS.get("optimizer"):
        for parameter in trainer.model.parameters():
            parameter.requires_grad &= name != "Muon" or parameter.dim() == 2
        trainer.optimizer_cls_and_kwargs = getattr(torch.optim, name), {"lr": 1e-2}
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    main()
