"""A large pretrained model becomes a miniature, and flash attention is computed in plain torch."""

import json

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from shardgate_compat.libraries.flash_attn.plain import flash_attn_func, flash_attn_varlen_func
from tests.compat.command.running import alarms

LARGE = {
    "model_type": "llama",
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 1000,
}
JOB = """
import torch, transformers

model = transformers.AutoModelForCausalLM.from_pretrained("large", {options})
model.train()
head = {head}
optimizer = torch.optim.SGD([*model.parameters(), *head.parameters()], 0.01)
for _ in range(3):
    ids = torch.randint(900, 1000, (1, 12)).cuda()
    output = model(input_ids=ids, labels=ids, use_cache=False, output_hidden_states=True, {marks})
    (output.loss + head(output.hidden_states[-1]).square().mean()).backward()
    optimizer.step()
    optimizer.zero_grad()
"""


@pytest.fixture
def check_job(check_command, tmp_path):
    def check(only, options="", head="torch.nn.Identity()", marks="", config=LARGE):
        (tmp_path / "large").mkdir()
        (tmp_path / "large/config.json").write_text(json.dumps(config))
        (tmp_path / "job.py").write_text(JOB.format(options=options, head=head, marks=marks))
        return check_command("python job.py", only=[only])

    return check


def test_a_quantised_model_with_no_weights_runs_as_a_miniature_and_says_so(check_job):
    options = "device_map='auto', quantization_config=transformers.BitsAndBytesConfig(load_in_8bit=True)"
    results = check_job("gradients", options)
    assert not alarms(results)
    listed = {each.key for each in results["gradients"].adjustments}
    assert listed >= {"large", "device_map", "quantization_config"}


def test_a_head_of_the_real_width_gets_a_model_of_that_width(check_job):
    config = LARGE | {"hidden_size": 128, "intermediate_size": 64, "num_attention_heads": 8}
    results = check_job("gradients", head="torch.nn.Linear(128, 2)", config=config)
    assert not alarms(results)
    assert any("real widths" in each.detail for each in results["gradients"].adjustments)


@pytest.mark.parametrize(
    ("marks", "status"),
    [
        ("position_ids=torch.arange(12)[None] % 6", "pass"),
        # TRL fills the list of boundaries up with empty sequences.
        (
            "position_ids=torch.arange(12)[None] % 6, max_length_q=6, max_length_k=6, "
            "**dict.fromkeys(('cu_seq_lens_q', 'cu_seq_lens_k'), torch.tensor([0, 6, 12, 12]).int())",
            "pass",
        ),
        # Llama does not pass these on to the kernel, so on a GPU its documents see each other too.
        ("seq_idx=torch.arange(12)[None] // 6", "fault"),
    ],
)
def test_flash_attention_neither_causes_nor_hides_a_leak(check_job, marks, status):
    options = "attn_implementation='flash_attention_2', dtype=torch.bfloat16"
    assert check_job("packing", options, marks=marks)["packing"].status == status


def test_a_model_may_have_several_tokens_that_end_a_text(check_job):
    config = LARGE | {"eos_token_id": list(range(900, 950))}
    results = check_job("packing", config=config)
    assert not alarms(results) and results.causes("packing") == {"unmarked"}


@pytest.mark.parametrize(("causal", "window"), [(True, -1), (False, -1), (True, 2)])
def test_the_plain_kernel_attends_as_torch_does(causal, window):
    generator = torch.Generator().manual_seed(0)
    q, k, v = (torch.randn(9, heads, 8, generator=generator) for heads in (4, 2, 2))
    document, behind = torch.arange(9) >= 4, torch.arange(9)[:, None] - torch.arange(9)
    seen = ((behind >= 0) | (not causal)) & ((behind <= window) | (window < 0))

    def expected(mask):
        by_head = (each.transpose(0, 1) for each in (q, k, v))
        return scaled_dot_product_attention(*by_head, mask, enable_gqa=True).transpose(0, 1)

    options, ends = {"causal": causal, "window_size": (window, window)}, torch.tensor([0, 4, 9])
    torch.testing.assert_close(flash_attn_func(q[None], k[None], v[None], **options)[0], expected(seen))
    torch.testing.assert_close(
        flash_attn_varlen_func(q, k, v, ends, ends, **options),
        expected(seen & (document[:, None] == document)),
    )
