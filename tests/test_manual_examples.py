"""The manual's fragments for the engine and the plugin, run as they are written."""

import json
import os
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

import shardgate_engine
from shardgate_compat.ranks import Launcher
from tests.manual import blocks

CONFIG = {
    "train_micro_batch_size_per_gpu": 2,
    "optimizer": {"type": "AdamW", "params": {"lr": 0.01}},
    "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0},
}
IDS = torch.arange(16).view(2, 8)


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=16, **sizes))


def engine_pages():
    from transformers import AutoModelForCausalLM

    gathered, init, split = blocks("parallelism.md")
    names = {
        "deepspeed": shardgate_engine,
        "AutoModelForCausalLM": AutoModelForCausalLM,
        "config": CONFIG,
        "loader": [{"input_ids": IDS, "labels": IDS}] * 3,
    }
    exec(init, names)
    assert names["model"].lm_head.weight.numel() == 0
    exec("\n".join([*blocks("usage.md"), gathered, *blocks("checkpoints.md")]), names)
    assert (names["engine"].global_steps, names["client_state"]) == (3, {"epoch": 3})
    assert load_file("model.safetensors")["lm_head.weight"].any(1).tolist() == [False] + [True] * 15

    wanted = llama()(IDS).logits
    exec(split, names := {"deepspeed": shardgate_engine, "model": llama()})
    assert names["model"].model.layers[0].mlp.up_proj.weight.shape == (64, 64)
    torch.testing.assert_close(names["model"](IDS).logits, wanted)

    (quantised,) = map(json.loads, blocks("parallelism.md", "json"))
    config = {"train_batch_size": 2, "zero_optimization": {"stage": 3}, **quantised}
    logits = shardgate_engine.initialize(model=llama(), config=config)[0](IDS).logits
    assert 0 < (logits - wanted).norm() < wanted.norm() / 4


def test_the_engines_pages(tmp_path, monkeypatch):
    pytest.importorskip("transformers")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "ds_config.json").write_text(json.dumps(CONFIG))
    llama().save_pretrained("distilbert/distilgpt2")  # A folder comes before the hub's model of that name.
    with Launcher(preload=["torch._dynamo", "transformers.models.llama.modeling_llama"]) as launcher:
        launcher.run(engine_pages)


def test_the_plugins_page(tmp_path):
    *tests, script = blocks("plugin.md")
    imports = "from hypothesis import given, settings, strategies as st"
    use = "@pytest.mark.ranks(2)\ndef test_mesh(mesh): assert (mesh.size(), torch.initial_seed()) == (2, 0)"
    (tmp_path / "test_page.py").write_text("\n".join([imports, *tests, use]))
    (tmp_path / "my_package.py").write_text(
        "import os\ndef train(config): return config + os.environ['RANK']"
    )
    (tmp_path / "script.py").write_text(f"import my_package\nconfig = 'rank '\n{script}\nprint(values)")
    variables = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    for command, words in ((["-m", "pytest"], "5 passed"), (["script.py"], "['rank 0', 'rank 1']")):
        done = subprocess.run(
            [sys.executable, *command], cwd=tmp_path, env=variables, capture_output=True, text=True
        )
        assert done.returncode == 0 and words in done.stdout, done.stdout + done.stderr
