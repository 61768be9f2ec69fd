"""Every form of ``--model``, and knowing when there is no truth."""

import json
import os

import pytest
import torch

from shardgate_compat.models import load_specimen
from shardgate_compat.models.shrink import shrink
from shardgate_compat.models.truth import Truth
from shardgate_compat.protocol import BadInput, Plan
from shardgate_compat.worker.main import import_libraries
from tests.compat.running import assert_passes, first_failure, job, results, stream

MINE = "tests.compat.user_models"


@pytest.mark.parametrize(
    ("name", "built", "task"),
    [
        ("llama", "LlamaForCausalLM", "causal language model"),
        ("gpt2", "GPT2LMHeadModel", "causal language model"),
        ("mixtral", "MixtralForCausalLM", "causal language model"),
        ("gemma2", "Gemma2ForCausalLM", "causal language model"),
        ("bert", "BertForMaskedLM", "masked language model"),
        ("t5", "T5ForConditionalGeneration", "sequence-to-sequence model"),
        ("vit", "ViTForImageClassification", "image classifier"),
        ("BertForTokenClassification", "BertForTokenClassification", "token classifier"),
        ("BertForQuestionAnswering", "BertForQuestionAnswering", "question-answering model"),
        ("BertForMultipleChoice", "BertForMultipleChoice", "multiple-choice model"),
        ("LlamaForSequenceClassification", "LlamaForSequenceClassification", "sequence classifier"),
        ("distilbert/distilgpt2", "GPT2LMHeadModel", "causal language model"),
    ],
)
def test_a_transformers_model_is_small_and_has_the_standard_loss(name, built, task):
    specimen = load_specimen(name, 0, ".")
    assert (type(specimen.template).__name__, specimen.task.name) == (built, task)
    assert sum(specimen.trainable_sizes()) < 100_000
    assert Truth(specimen).own_loss == ""


def test_a_folder_keeps_its_architecture(tmp_path):
    config = {
        "model_type": "llama",
        "architectures": ["LlamaForSequenceClassification"],
        "hidden_size": 8192,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "attention_bias": True,
        "attention_dropout": 0.1,
        "eos_token_id": [128001, 128009],
    }
    (tmp_path / "big").mkdir()
    (tmp_path / "big/config.json").write_text(
        json.dumps(config, indent=1), encoding="utf-8-sig", newline="\r\n"
    )
    model = load_specimen("big", 0, str(tmp_path)).template
    assert type(model).__name__ == "LlamaForSequenceClassification"
    assert model.config.num_key_value_heads < model.config.num_attention_heads
    assert model.model.layers[0].self_attn.q_proj.bias.unique().numel() > 1
    assert model.config.attention_dropout == 0


def test_truth_stays_in_float64_where_the_model_would_downcast():
    truth = Truth(load_specimen("llama", 0, "."))
    batch = truth.specimen.task.sample(2, torch.Generator().manual_seed(0), True)
    (at,) = truth.evaluate(truth.initial, [batch], 0)
    (up,), (down,) = (
        truth.evaluate(truth.initial + step * at.gradient, [batch], 0) for step in (1e-7, -1e-7)
    )
    assert (up.loss - down.loss) / 2e-7 == pytest.approx(float(at.gradient.square().sum()), rel=1e-7)


@pytest.mark.parametrize(
    ("name", "subject"),
    [
        ("mlp", "reference"),
        (f"{MINE}:language_model", "ddp"),
        ("tests/compat/user_models.py:with_samples", "trainer"),
    ],
)
def test_a_plain_module_is_checked(libraries, name, subject):
    assert_passes(results(libraries, job(subject, ("loss", "clipping"), model=name, precision="bf16")))


def test_dropout_by_call_and_tied_routing_get_a_verdict_that_names_what_never_ran(launcher):
    found = next(stream(launcher, job("ddp", "gradients", model=f"{MINE}:Awkward", precision="bf16")))
    assert found.status == "pass", found.reason
    assert found.notes[-1].endswith("no gradient: model.router, model.tower.")


def test_a_miniature_routes_to_some_experts_only():
    config = load_specimen("mixtral", 0, ".").template.config
    assert config.num_experts_per_tok == 2 < config.num_local_experts


def test_an_unknown_model_is_bad_input_only_if_all_are(monkeypatch, tmp_path):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    (tmp_path / "config.json").write_text('{"model_type": "nonesuch"}')
    known, unknown = (job("ddp", "together", model=name) for name in ("mlp", str(tmp_path)))
    obstacles = import_libraries(Plan((unknown, known)))[1]
    assert {i: (v.status, v.cause) for i, v in obstacles.items()} == {0: ("unchecked", "unknown-model")}
    with pytest.raises(BadInput, match="no model_type 'nonesuch'"):
        import_libraries(Plan((unknown,)))


@pytest.mark.parametrize(
    ("factory", "words"),
    [("noisy", "the same batch gave two losses"), ("cancelling", "Rounding alone errs by")],
)
def test_without_truth_the_result_is_unchecked(launcher, factory, words):
    found = first_failure(
        launcher, job("reference", "gradients", model=f"{MINE}:{factory}", precision="bf16")
    )
    assert found.status == "unchecked"
    assert words in found.reason


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("BertModel", "has no loss that shardgate knows"),
        ("./nowhere/at/all", "there is no such folder"),
        ("no_such_module:make", "there is no module no_such_module"),
        (f"{MINE}:absent", "has no function or class called absent"),
        (f"{MINE}:broken", r"raised ValueError at .*user_models.py:\d+: no such layer"),
        (f"{MINE}:no_model", "returned int"),
        (f"{MINE}:no_hint", r"Return \(model, samples\)"),
        (f"{MINE}:too_large", "the limit is 5,000,000"),
    ],
)
def test_a_bad_model_is_refused(name, words):
    with pytest.raises(BadInput, match=words):
        load_specimen(name, 0, ".")


@pytest.mark.parametrize("text", ["", "[]", "{", '{"model_type": "nonesuch"}', "[" * 100_000])
def test_a_bad_config_json_is_refused(tmp_path, text):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(BadInput, match="--model"):
        load_specimen(str(tmp_path), 0, ".")


@pytest.mark.parametrize(
    ("name", "argument"),
    [
        ("LlavaForConditionalGeneration", "pixel_values"),
        ("qwen2_vl", "pixel_values"),
        ("minicpmv4_6", "pixel_values"),
        ("molmo2", "pixel_values"),
        ("whisper", "input_features"),
    ],
)
def test_a_model_that_sees_or_hears_is_given_something_to(name, argument):
    specimen = load_specimen(name, 0, ".")
    batch = specimen.task.sample(2, torch.Generator().manual_seed(0), True)
    model = specimen.build()
    model(**batch | {argument: batch[argument].requires_grad_()}).loss.backward()
    assert batch[argument].grad.any()


def test_the_top_k_of_sampling_is_not_taken_for_that_of_experts():
    assert shrink({"top_k": 50, "router": {"top_k": 8}}) == {"top_k": 50, "router": {"top_k": 2}}


def test_a_miniature_keeps_one_layer_of_each_kind():
    kinds = ["linear"] * 3 + ["full"] + ["sliding"] * 8
    real = {"depth": 12, "layer_types": kinds, "first_k_dense_replace": 1, "d_model": 512, "ffn_dim": 2048}
    assert shrink(real) == {
        "depth": 4,
        "layer_types": ["linear", "linear", "full", "sliding"],
        "first_k_dense_replace": 1,
        "d_model": 32,
        "ffn_dim": 128,
    }


@pytest.mark.parametrize("name", ["miniature", "gpt2"])
def test_lora_trains_adapters_alone_and_hides_none_of_their_gradients(name):
    specimen = load_specimen(f"{name}+lora", 0, ".")
    trained = {name: each for name, each in specimen.template.named_parameters() if each.requires_grad}
    assert trained and all("lora_" in name and each.any() for name, each in trained.items())
