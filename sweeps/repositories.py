"""Checks public repositories with the command of their README, as they are and with a planted mistake.

python -m sweeps.repositories FOLDER [--only NAME,..] [--run clean|planted]

FOLDER holds the clones, each under its name on GitHub, and is left as it is. A clone is checked in its own
`.venv`, or else in FOLDER's, which must have what it imports. Reports go to FOLDER/.reports.
"""

import argparse
import contextlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

GIB = 1 << 30
MOST_BYTES, MOST_SECONDS = 6 * GIB, 240
DATA = Path(__file__).with_name("repository_data.py")


@dataclass(frozen=True)
class Mistake:
    #: Every match in the file is replaced.
    pattern: str
    replacement: str
    #: The check that must have a finding which the job does not have without the mistake.
    check: str


NOT_CLEARED = Mistake(r"[\w.]+\.zero_grad\(.*\)", "pass", "gradients")
NOT_DIVIDED = Mistake(r"\bloss / \w*accum\w*", "loss", "gradients")
NOT_REDUCED = Mistake(r"(require_backward_grad_sync = ).*", r"\1False", "gradients")
NO_EPOCH = Mistake(r"[\w.]+\.set_epoch\(\w+\)", "pass", "shuffling")
CLEARED_EARLY = Mistake(r"(?m)^( +)(\w*optim\w*)\.step\(\)", r"\1\2.zero_grad(False); \2.step()", "gradients")
RATE_TWICE = Mistake(r"(?m)^( +)([\w.]*schedulers?\.step\(\))", r"\1\2; \2", "lr")
CLEARED_OFTEN = Mistake(r"return (super\(\)\.training_step)", r"return model.zero_grad() or \1", "gradients")
LAYER_LEFT_OUT = Mistake(r"params=(\S+parameters\(\))", r"params=list(\1)[2:]", "ownership")
SHIFTED_TWICE = Mistake(r"labels=labels(,\s+attention_mask)", r"labels=labels.roll(-1, 1)\1", "targets")
LEFT_IN_EVAL = Mistake(r"(?m)^( +)(features, labels = )", r"\1model.eval()\n\1\2", "modes")


@dataclass(frozen=True)
class Repository:
    clone: str
    command: str
    mistake: Mistake
    #: Where the mistake is planted.
    file: str
    #: The function of `repository_data` that lays out the data, and the README's step that comes first.
    data: str = ""
    before: str = ""
    directory: str = "."


EIGHT = "torchrun --standalone --nproc_per_node=8"
REPOSITORIES = {
    "nanoGPT": Repository(
        "nanoGPT", f"{EIGHT} train.py config/train_gpt2.py", NOT_REDUCED, "train.py", "nanogpt"
    ),
    "llama2.c": Repository("llama2.c", "python train.py", NOT_DIVIDED, "train.py", "llama2_c"),
    "nanochat": Repository(
        "nanochat",
        f"OMP_NUM_THREADS=1 {EIGHT} -m scripts.base_train -- --depth=12 --run=d12 --model-tag=d12 "
        "--core-metric-every=999999 --sample-every=-1 --save-every=-1",
        NOT_CLEARED,
        "scripts/base_train.py",
        "nanochat",
        before="python -m scripts.tok_train --vocab-size 300",
    ),
    "build-nanogpt": Repository(
        "build-nanogpt", f"{EIGHT} train_gpt2.py", NOT_DIVIDED, "train_gpt2.py", "build_nanogpt"
    ),
    "x-transformers": Repository(
        "x-transformers", "python train_enwik8.py", NOT_DIVIDED, "train_enwik8.py", "x_transformers"
    ),
    "litgpt-pretrain": Repository(
        "litgpt",
        "litgpt pretrain EleutherAI/pythia-160m --tokenizer_dir EleutherAI/pythia-160m --data TextFiles "
        "--data.train_data_path custom_texts/ --train.max_tokens 10_000_000 --out_dir out/custom-model",
        NOT_CLEARED,
        "litgpt/pretrain.py",
        "litgpt_pretrain",
    ),
    "litgpt-finetune": Repository(
        "litgpt",
        "litgpt finetune microsoft/phi-2 --data JSON --data.json_path my_custom_dataset.json "
        "--data.val_split_fraction 0.1 --out_dir out/custom-model",
        RATE_TWICE,
        "litgpt/finetune/lora.py",
        "litgpt_finetune",
    ),
    "picotron": Repository(
        "picotron",
        "torchrun --nproc_per_node 8 train.py --config tmp/llama-1B/config.json",
        NOT_CLEARED,
        "train.py",
        "picotron",
    ),
    "torchtitan": Repository(
        "torchtitan", "./run_train.sh", RATE_TWICE, "torchtitan/trainer.py", "torchtitan"
    ),
    "ms-swift": Repository(
        "ms-swift",
        "CUDA_VISIBLE_DEVICES=0 swift sft --model Qwen/Qwen3-4B-Instruct-2507 --tuner_type lora --dataset "
        "'AI-ModelScope/alpaca-gpt4-data-zh#500' 'AI-ModelScope/alpaca-gpt4-data-en#500' "
        "'swift/self-cognition#500' --torch_dtype bfloat16 --num_train_epochs 1 "
        "--per_device_train_batch_size 1 --per_device_eval_batch_size 1 --learning_rate 1e-4 --lora_rank 8 "
        "--lora_alpha 32 --target_modules all-linear --gradient_accumulation_steps 16 --eval_steps 50 "
        "--save_steps 50 --save_total_limit 2 --logging_steps 5 --max_length 2048 --output_dir output "
        "--warmup_ratio 0.05 --dataloader_num_workers 4 --model_author swift --model_name swift-robot",
        CLEARED_OFTEN,
        "swift/trainers/seq2seq_trainer.py",
        "swift",
    ),
    "torchtune": Repository(
        "torchtune",
        "tune run lora_finetune_single_device --config llama3_1/8B_lora_single_device",
        NOT_CLEARED,
        "recipes/lora_finetune_single_device.py",
    ),
    "sentence-transformers": Repository(
        "sentence-transformers",
        "python training_stsbenchmark.py",
        LEFT_IN_EVAL,
        "sentence_transformers/base/trainer.py",
        "sentence_transformers",
        directory="examples/sentence_transformer/training/sts",
    ),
    "diffusers": Repository(
        "diffusers",
        "accelerate launch train_unconditional.py --dataset_name=huggan/flowers-102-categories "
        "--resolution=64 --center_crop --random_flip --output_dir=ddpm-ema-flowers-64 --train_batch_size=16 "
        "--num_epochs=100 --gradient_accumulation_steps=1 --use_ema --learning_rate=1e-4 "
        "--lr_warmup_steps=500 --mixed_precision=no --push_to_hub",
        NOT_CLEARED,
        "examples/unconditional_image_generation/train_unconditional.py",
        "diffusers",
        directory="examples/unconditional_image_generation",
    ),
    "lightning-hydra-template": Repository(
        "lightning-hydra-template",
        "python src/train.py trainer=gpu",
        LAYER_LEFT_OUT,
        "src/models/mnist_module.py",
        "mnist",
    ),
    "cleanrl": Repository(
        "cleanrl",
        "uv run python cleanrl/ppo.py --seed 1 --env-id CartPole-v0 --total-timesteps 50000",
        NOT_CLEARED,
        "cleanrl/ppo.py",
    ),
    "minGPT": Repository(
        "minGPT",
        "python chargpt.py",
        NOT_CLEARED,
        "mingpt/trainer.py",
        "chargpt",
        directory="projects/chargpt",
    ),
    "makemore": Repository(
        "makemore", "python makemore.py -i names.txt -o names", CLEARED_EARLY, "makemore.py"
    ),
    "examples": Repository(
        "examples",
        "python main.py --accel --epochs 6 --model Transformer --use-optimizer --lr 0.001",
        NOT_CLEARED,
        "word_language_model/main.py",
        "wikitext",
        directory="word_language_model",
    ),
    "minimind": Repository(
        "minimind",
        "python train_pretrain.py",
        NOT_CLEARED,
        "trainer/train_pretrain.py",
        "minimind",
        directory="trainer",
    ),
    "DiT": Repository(
        "DiT",
        "torchrun --nnodes=1 --nproc_per_node=8 train.py --model DiT-XL/2 --data-path imagenet/train",
        NO_EPOCH,
        "train.py",
        "dit",
    ),
    "timm": Repository(
        "pytorch-image-models",
        "./distributed_train.sh 4 --data-dir imagenet --model seresnet34 --sched cosine --epochs 150 "
        "--warmup-epochs 5 --lr 0.4 --reprob 0.5 --remode pixel --batch-size 256 --amp -j 4",
        NOT_CLEARED,
        "train.py",
        "large_imagenet",
    ),
    "LLMs-from-scratch": Repository(
        "LLMs-from-scratch",
        "python gpt_train.py",
        NOT_CLEARED,
        "ch05/01_main-chapter-code/gpt_train.py",
        "from_scratch",
        directory="ch05/01_main-chapter-code",
    ),
    "llm.c": Repository("llm.c", "python train_gpt2.py", NOT_CLEARED, "train_gpt2.py", "llm_c"),
    "simsiam": Repository(
        "simsiam",
        "python main_simsiam.py -a resnet50 --dist-url tcp://localhost:10001 --multiprocessing-distributed "
        "--world-size 1 --rank 0 --fix-pred-lr imagenet",
        NOT_CLEARED,
        "main_simsiam.py",
        "large_imagenet",
    ),
    "deit": Repository(
        "deit",
        "python -m torch.distributed.launch --nproc_per_node=4 --use_env main.py "
        "--model deit_small_patch16_224 --batch-size 256 --data-path imagenet --output_dir out",
        NOT_CLEARED,
        "engine.py",
        "large_imagenet",
    ),
    "open_clip": Repository(
        "open_clip",
        "python -m open_clip_train.main --save-frequency 1 --zeroshot-frequency 1 --report-to tensorboard "
        "--train-data=train.csv --val-data=val.csv --csv-img-key filepath --csv-caption-key title "
        "--warmup 10000 --batch-size=128 --lr=1e-3 --wd=0.1 --epochs=30 --workers=8 --model RN50",
        NOT_CLEARED,
        "src/open_clip_train/train.py",
        "captions",
        directory="src",
    ),
    "stanford_alpaca": Repository(
        "stanford_alpaca",
        "torchrun --nproc_per_node=4 --master_port=29517 train.py --model_name_or_path llama "
        "--data_path ./alpaca_data.json --bf16 True --output_dir out --num_train_epochs 3 "
        "--per_device_train_batch_size 4 --per_device_eval_batch_size 4 --gradient_accumulation_steps 8 "
        "--evaluation_strategy no --save_strategy steps --save_steps 2000 --save_total_limit 1 "
        "--learning_rate 2e-5 --weight_decay 0. --warmup_ratio 0.03 --lr_scheduler_type cosine "
        "--logging_steps 1 --fsdp 'full_shard auto_wrap' "
        "--fsdp_transformer_layer_cls_to_wrap LlamaDecoderLayer --tf32 True",
        SHIFTED_TWICE,
        "train.py",
        "alpaca",
    ),
}


def run_measured(words, directory, variables, output):
    """Seconds, seconds of CPU time, and the most memory of all its processes, shared pages counted once."""
    started, cpu, peak = time.monotonic(), {}, 0
    with output.open("w") as file:
        process = psutil.Popen(words, cwd=directory, env=variables, stdout=file, stderr=subprocess.STDOUT)
    while process.poll() is None:
        memory = 0
        with contextlib.suppress(psutil.Error):
            for member in [process, *process.children(recursive=True)]:
                cpu[member.pid] = sum(member.cpu_times()[:2])
                memory += member.memory_full_info().pss
        peak = max(peak, memory)
        if peak > MOST_BYTES or time.monotonic() - started > MOST_SECONDS:
            process.terminate()
        time.sleep(2)
    return time.monotonic() - started, sum(cpu.values()), peak


def check(folder, name, copy, variables, python):
    """Prints a line, and returns each finding as its status, check and cause."""
    report = folder / ".reports" / f"{name}.json"
    report.unlink(missing_ok=True)
    repository = REPOSITORIES[name.removesuffix("+mistake")]
    words = [sys.executable, "-m", "shardgate_matrix", "check", "--python", python, "--json", report]
    if name.endswith("+mistake"):
        words += ["--only", repository.mistake.check]
    words += ["--", *shlex.split(repository.command)]
    seconds, cpu, peak = run_measured(
        words, copy / repository.directory, variables, report.with_suffix(".txt")
    )
    data = json.loads(report.read_text()) if report.exists() else {"status": "stopped", "results": []}
    if data["status"] == "unchecked" and any(result["status"] == "pass" for result in data["results"]):
        data["status"] = "partly"
    found = [result for result in data["results"] if result["status"] != "pass" or result["impact"]]
    print(
        f"{name:34} {data['status']:9} {seconds:4.0f} s, {cpu:4.0f} s of CPU, {peak / GIB:.1f} GiB",
        flush=True,
    )
    for reason, result in {result["reason"]: result for result in reversed(found)}.items():
        print(f"    {result['check']} {result['status'].replace('pass', 'warning')}: {reason}", flush=True)
    return data["status"], {(result["status"], result["check"], result["cause"]) for result in found}


def sweep(folder, name, runs):
    """Whether it got a verdict, and whether its mistake was caught."""
    repository = REPOSITORIES[name]
    clone, mistake = folder / repository.clone, repository.mistake
    python = (clone if (clone / ".venv").exists() else folder).joinpath(".venv").resolve() / "bin/python"
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        copy = Path(scratch, repository.clone)
        shutil.copytree(clone, copy, True, shutil.ignore_patterns(".git", ".venv"), os.link)
        directory = copy / repository.directory
        variables = os.environ | {
            "PATH": f"{python.parent}{os.pathsep}{os.environ['PATH']}",
            # In the place of `pip install -e .`, so that a mistake in the copy counts.
            "PYTHONPATH": str(copy),
            # Older repositories load their own checkpoints in the way that torch 2.6 stopped.
            "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "1",
            "TIKTOKEN_CACHE_DIR": str(directory / ".tiktoken"),
            "NANOCHAT_BASE_DIR": str(directory / ".base"),
        }
        for step in filter(None, [repository.data and f"python {DATA} {repository.data}", repository.before]):
            with (folder / ".reports" / f"{name}.log").open("w") as log:
                subprocess.run(
                    shlex.split(step), cwd=directory, env=variables, check=True, stdout=log, stderr=log
                )
        status, known, is_caught = "", set(), False
        if "clean" in runs:
            status, known = check(folder, name, copy, variables, python)
        if "planted" in runs and status in ("", "pass", "fault", "partly"):
            file = copy / repository.file
            planted, count = re.subn(mistake.pattern, mistake.replacement, file.read_text())
            assert count, f"{repository.file} has no {mistake.pattern}"
            file.unlink()
            file.write_text(planted)
            _, found = check(folder, f"{name}+mistake", copy, variables, python)
            is_caught = any(
                finding[0] != "unchecked" and finding[1] == mistake.check for finding in found - known
            )
    return status in ("pass", "fault"), is_caught


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", type=lambda text: text.split(","), default=list(REPOSITORIES))
    parser.add_argument("--run", nargs="+", choices=["clean", "planted"], default=["clean", "planted"])
    options = parser.parse_args()
    (options.folder / ".reports").mkdir(exist_ok=True)
    answers = [sweep(options.folder.resolve(), name, options.run) for name in options.only]
    verdicts, caught = map(sum, zip(*answers, strict=True))
    print(f"{len(answers)} commands: {verdicts} got a verdict, and {caught} planted mistakes were caught.")
    return int(
        any(has_verdict and not is_caught for has_verdict, is_caught in answers) and "planted" in options.run
    )


if __name__ == "__main__":
    sys.exit(main())
