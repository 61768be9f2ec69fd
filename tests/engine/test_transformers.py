"""Unmodified transformers models: training, loading shard by shard, and generating."""

import gc
from importlib.util import find_spec

import pytest
import torch
import torch.distributed as dist

import shardgate_engine
from shardgate_compat.ranks import Launcher
from shardgate_engine import zero
from shardgate_engine.unit import split_of

from .toys import VOCABULARY, assert_close, assert_equal, config, live_bytes, masters, running, start, tokens

pytestmark = pytest.mark.skipif(not find_spec("transformers"), reason="needs transformers")
SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
WIDE = {**SIZES, "intermediate_size": 24}
MODELS = {
    "llama": ("AutoModelForCausalLM", WIDE),
    "mixtral": ("AutoModelForCausalLM", {**WIDE, "num_key_value_heads": 2, "num_local_experts": 4}),
    "gpt2": ("AutoModelForCausalLM", {**SIZES, "n_positions": 32}),
    "bert": ("AutoModelForMaskedLM", WIDE),
    "t5": ("AutoModelForSeq2SeqLM", {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 2, "num_heads": 2}),
}
TIGHT = {"stage3_max_live_parameters": 0}


@pytest.fixture(scope="module")
def ranks():
    modules = [f"transformers.models.{name}.modeling_{name}" for name in MODELS]
    with Launcher(preload=("torch", "torch._dynamo", "shardgate_engine", *modules)) as launcher:
        yield launcher


def build(name, **more):
    import transformers

    head, sizes = MODELS[name]
    special = {"bos_token_id": 0, "eos_token_id": None, "pad_token_id": 0, "decoder_start_token_id": 0}
    settings = transformers.AutoConfig.for_model(name, vocab_size=VOCABULARY, **{**sizes, **special, **more})
    torch.manual_seed(0)
    return getattr(transformers, head).from_config(settings)


def one_step(model, engine, plain):
    """Dropout is on: each replica draws what the plain model draws for that replica's samples."""
    replicas = engine.grid.data
    for replica in range(replicas.size):
        torch.manual_seed(replica)
        (plain(input_ids=tokens(replica), labels=tokens(replica)).loss / replicas.size).backward()
    torch.manual_seed(replicas.rank)
    engine.backward(engine(input_ids=tokens(replicas.rank), labels=tokens(replicas.rank)).loss)
    engine.step()
    expected = {name: param.detach() - param.grad / 8 for name, param in plain.named_parameters()}
    assert_close(
        masters(model), {name: split_of(p).cut(expected[name]) for name, p in model.named_parameters()}
    )


def train_everywhere(name):
    for stage, reentrant in [(0, None), (1, None), (2, True), (3, None), (3, True), (3, False)]:
        with zero.Init(config=config(stage), enabled=reentrant is None):
            model = build(name, use_cache=False)
        plain = build(name, use_cache=False)
        assert_equal(running(model), running(plain))
        if reentrant is not None:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        one_step(model, start(model, stage, zero=TIGHT, lr=1 / 8), plain)


@pytest.mark.parametrize("name", MODELS)
def test_it_trains_at_every_stage(ranks, name):
    ranks.run(train_everywhere, name, deadline=120)


def own_plan():
    model = build("llama")
    one_step(model, start(model, 3, lr=1 / 8, tensor_parallel={"autotp_size": 2}), build("llama"))
    assert model.model.layers[0].mlp.up_proj.weight.ds_shape == (12, 16)


def test_autotp_size_applies_the_models_own_plan(ranks):
    ranks.run(own_plan, world=4)


def generate(folder):
    import transformers

    rank = dist.get_rank()
    gc.freeze()
    for name in ("llama", "mixtral", "gpt2"):
        plain = build(name, initializer_range=0.5).eval()
        plain.save_pretrained(folder / name)
        dist.barrier()
        size = sum(param.nbytes for param in plain.parameters())
        gc.collect()
        before = live_bytes()
        with zero.Init(config=config(3)):
            model = transformers.AutoModelForCausalLM.from_pretrained(folder / name)
        engine, optimizer, *_ = shardgate_engine.initialize(model=model, config=config(3, zero=TIGHT))
        gc.collect()
        assert optimizer is None and live_bytes() - before < 0.4 * size
        prompt = tokens(rank, rows=1, length=2 + rank)
        options = {
            "attention_mask": torch.ones_like(prompt),
            "max_new_tokens": 1 + 4 * rank,
            "do_sample": False,
        }
        for synced in (True, False):
            made = engine.module.generate(prompt, synced_gpus=synced, **options)
            assert_equal(made, plain.generate(prompt, **options))
            assert made.shape[1] == 3 + 5 * rank
        padded = torch.cat([prompt, prompt * 0], 1)
        for kind in (torch.bool, torch.int64):
            mask = torch.cat([prompt * 0 + 1, prompt * 0], 1).to(kind)
            with torch.no_grad():
                logits = engine(padded, attention_mask=mask).logits[:, : prompt.shape[1]]
                torch.testing.assert_close(logits, plain(prompt).logits, rtol=1e-4, atol=1e-4)
        del model, engine


def test_each_rank_generates_what_one_process_would(ranks, tmp_path):
    ranks.run(generate, tmp_path, world=3, deadline=120)
