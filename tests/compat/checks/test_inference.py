"""The checks of a model that only runs forward: inference, quantisation and attention-masks."""

import pytest
import torch
import torch.distributed as dist

from shardgate_engine import quantization
from shardgate_engine.unit import Unit
from tests.compat.faults import after
from tests.compat.running import assert_passes, first_failure, job, results


def test_our_engine_passes(libraries):
    assert_passes(results(libraries, job("reference", ("inference", "quantisation", "attention-masks"))))


def test_deepspeed_generates_what_one_process_would(libraries):
    assert_passes(results(libraries, job("deepspeed", "inference", precision="bf16")))


def test_deepspeed_quantises_well_except_narrow_groups_and_its_kernel_is_unchecked(libraries):
    found = results(libraries, job("deepspeed", "quantisation"))
    assert [(result.status, result.cause) for result in found] == [
        ("pass", ""),
        ("unchecked", ""),
        ("fault", "collapsed"),
    ]


def test_deepspeed_adds_a_boolean_mask_to_the_scores_outside_bloom(libraries):
    sharded, bloom, other = results(libraries, job("deepspeed", "attention-masks"))
    assert_passes([sharded, bloom])
    assert (other.status, other.cause) == ("fault", "mask-type")
    assert other.reason.startswith("With a boolean mask")
    assert "deepspeed-no-inference-kernels" in other.shims


def rank_1_gathers_wrongly():
    if dist.get_rank() == 1:
        after(Unit, "gather", lambda _, wait: lambda: wait().roll(1))


def all_stop_with_the_first():
    from transformers import GenerationMixin

    original = GenerationMixin.generate
    GenerationMixin.generate = lambda *args, **options: original(*args, **options | {"max_new_tokens": 2})


def groups_take_their_neighbours_step():
    original = quantization.decode

    def decode(data, shape, rule):
        count, data = shape.numel() // rule.group_size, data.clone()
        data[4 * count : 8 * count] = data[4 * count : 8 * count].roll(4)
        return original(data, shape, rule)

    quantization.decode = decode


def on_masks(change):
    from transformers import LlamaModel

    original = LlamaModel.forward
    LlamaModel.forward = lambda *args, attention_mask, **options: original(
        *args, attention_mask=None if attention_mask is None else change(attention_mask), **options
    )


def a_boolean_mask_is_a_number():
    def as_number(mask):
        causal = torch.full((mask.shape[-1],) * 2, -1e9).triu(1)
        return mask[:, None, None, :] + causal if mask.dtype == torch.bool else mask

    on_masks(as_number)


def masks_are_dropped():
    on_masks(lambda mask: None)


@pytest.mark.parametrize(
    ("check", "fault", "cause", "words"),
    [
        ("inference", rank_1_gathers_wrongly, "logits", "Rank 1's logits are"),
        ("inference", all_stop_with_the_first, "length", "Rank 1 asked for 5 tokens"),
        ("quantisation", groups_take_their_neighbours_step, "values", "groups are out"),
        ("attention-masks", a_boolean_mask_is_a_number, "mask-type", "With a boolean mask"),
        ("attention-masks", masks_are_dropped, "padding", "without padding"),
    ],
)
def test_a_seeded_fault_is_named(libraries, check, fault, cause, words):
    found = first_failure(libraries, job("reference", check), fault)
    assert (found.status, found.cause) == ("fault", cause), found.reason
    assert words in found.reason
