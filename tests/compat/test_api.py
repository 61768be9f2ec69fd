"""The public API: a user's own step against truth, the strategies, and the manual's examples."""

import pickle
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from torch import nn

from shardgate_compat.api import Unchecked, WrongStep, assert_step_matches_truth
from shardgate_compat.libraries import install_shims
from shardgate_compat.protocol import BadInput
from shardgate_compat.protocol.shapes import parse_shape
from shardgate_compat.strategies import ModelShape, bucket_sizes, configs, models
from shardgate_engine.config import read_config
from tests.manual import blocks

SHAPE = ModelShape(width=5, depth=2, vocabulary=7, bias=True, tied=True, frozen=True, unused=True)
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=40)


def plain(weigh=lambda index, count: 1 / count, optimizer=torch.optim.SGD, clip=0, dtype=None):
    def step(model, batches, lr):
        for index, batch in enumerate(batches):
            with torch.autocast("cpu", dtype, enabled=dtype is not None):
                loss = model(**batch)["loss"]
            (loss * weigh(index, len(batches))).backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer(model.parameters(), lr=lr).step()
        return model

    return step


def judged(step, rank=0, **options):
    batches = [SHAPE.batch(rows, seed=10 * rank + rows) for rows in (1, 2, 5)]
    return assert_step_matches_truth(step, SHAPE.build(), batches, **options)


def by_tokens(index, count):
    return (1, 2, 5)[index] / 8


@pytest.mark.parametrize(
    ("step", "options"),
    [
        (plain(), {}),
        (plain(clip=0.01), {"clip": 0.01}),
        (plain(by_tokens), {"counts": [3, 6, 15]}),
        (plain(dtype=torch.bfloat16), {"precision": "bf16"}),
    ],
)
def test_a_right_step_passes(step, options):
    verdict = judged(step, **options)
    assert verdict.status == "pass" and 0 < verdict.error < verdict.tolerance


@pytest.mark.parametrize(
    ("step", "options", "cause", "words"),
    [
        (plain(lambda *_: 1), {}, "scale", "3.00 times too large, the accumulation count"),
        (plain(lambda *_: 1.03 / 3, dtype=torch.bfloat16), {"precision": "bf16"}, "scale", "too large"),
        (plain(lambda index, _: (index > 0) / 3), {}, "missing-micro-batch", "Micro-batch 1 is missing"),
        (plain(), {"counts": [3, 6, 15]}, "mean-of-means", "weighted equally"),
        (plain(by_tokens), {}, "token-mean", "weighted by token count"),
        (plain(), {"clip": 0.01}, "scale", "too large"),
        (lambda model, *_: model, {}, "no-update", "did not move"),
    ],
)
def test_a_wrong_step_is_diagnosed(step, options, cause, words):
    with pytest.raises(WrongStep, match=words) as caught:
        judged(step, **options)
    assert pickle.loads(pickle.dumps(caught.value)).verdict.cause == cause


def test_what_cannot_be_judged_is_no_pass():
    with pytest.raises(Unchecked, match="Adam stepped"):
        judged(plain(optimizer=torch.optim.Adam))
    with pytest.raises(Unchecked, match="two losses"):
        judged(plain(), loss=lambda model, batch: model(**batch)["loss"] * torch.rand(()))
    with pytest.raises(Unchecked, match="overflow"):
        judged(lambda model, *_: model, precision="fp16")


def test_the_model_is_left_alone():
    model = nn.Sequential(nn.Linear(3, 4), nn.Dropout(0.5), nn.Linear(4, 1))
    before = [p.clone() for p in model.parameters()]

    def step(model, batches, lr):
        model(*batches[0]).mean().backward()
        torch.optim.SGD(model.parameters(), lr=lr).step()
        return model

    assert_step_matches_truth(step, model, [(torch.ones(2, 3),)], loss=lambda m, batch: m(*batch).mean())
    assert all(map(torch.equal, before, model.parameters())) and model[1].p == 0.5


@pytest.mark.parametrize(
    ("batches", "options", "words"),
    [
        ([], {}, "at least one"),
        (SHAPE.batch(1), {}, "must be a list"),
        ([torch.ones(2)], {}, r"batches\[0\] must be a dict or a tuple"),
        ([SHAPE.batch(1)], {"precision": "fp8"}, "precision is 'fp8'"),
        ([SHAPE.batch(1)], {"counts": [1, 2]}, "for each micro-batch"),
        ([SHAPE.batch(1)], {"clip": -1}, "clip is -1"),
    ],
)
def test_bad_arguments_are_named(batches, options, words):
    with pytest.raises(ValueError, match=words):
        assert_step_matches_truth(plain(), SHAPE.build(), batches, **options)


def test_a_step_must_return_its_model():
    with pytest.raises(TypeError, match="step returned NoneType"):
        judged(lambda *_: None)


def _on_ranks():
    rank = dist.get_rank()
    with pytest.raises(WrongStep) as caught:
        judged(plain(), rank)

    def one_rank_lags(model, batches, lr):
        model = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
        return plain()(model, batches, lr / (1 + rank))

    with pytest.raises(WrongStep, match="Seen on rank 1"):
        judged(one_rank_lags, rank)

    def sharded(model, batches, lr):
        from torch.distributed.fsdp import fully_shard

        return plain()(fully_shard(model, mesh=dist.init_device_mesh("cpu", (2,))), batches, lr)

    def on_deepspeed(model, batches, lr):
        import deepspeed

        install_shims(set())
        config = {
            "train_micro_batch_size_per_gpu": 1,
            "gradient_accumulation_steps": len(batches),
            "gradient_clipping": 0,
            "zero_allow_untested_optimizer": True,
            "bf16": {"enabled": True},
            "zero_optimization": {"stage": 3, "reduce_bucket_size": 50, "param_persistence_threshold": 0},
        }
        optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=lr)
        engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
        for batch in batches:
            engine.backward(engine(**batch)["loss"])
            engine.step()
        return engine

    passed = judged(sharded, rank), judged(on_deepspeed, rank, precision="bf16")
    return caught.value.verdict.reason, *(verdict.status for verdict in passed)


def test_on_ranks(libraries):
    missing = "Rank 1 is missing from the gradient."
    assert libraries.run(_on_ranks, world=2) == [(missing, "pass", "pass")] * 2


def test_the_examples_of_the_page(tmp_path):
    tests = [block for block in blocks("api.md") if "def test_" in block]
    wrong = tests[0].replace(" / len(batches)", "")
    for index, block in enumerate([*tests, wrong]):
        (tmp_path / f"test_{index}.py").write_text(block)
    command = [sys.executable, "-m", "pytest", "-q", "-o", "ranks_preload=torch._dynamo"]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    assert "1 failed, 2 passed" in output, output
    assert "The gradient is 4.00 times too large, the accumulation count" in output


@seeded
@given(models())
def test_a_shape_knows_its_sizes_and_name(shape):
    assert shape.sizes == tuple(p.numel() for p in shape.build().parameters() if p.requires_grad)
    assert vars(parse_shape(shape.name)) == vars(shape)


@pytest.mark.parametrize(
    ("name", "words"), [("shape:wide", "'wide' is not known"), ("shape:width1", "from 2")]
)
def test_a_bad_shape_is_bad_input(name, words):
    with pytest.raises(BadInput, match=words):
        parse_shape(name)


def test_bucket_sizes_are_the_boundaries_and_their_neighbours():
    drawn = set()
    seeded(given(bucket_sizes([1, 10, 100]))(lambda size: drawn.add(size) and None))()
    assert drawn == {1, 2, 9, 10, 11, 12, 99, 100, 101, 109, 110, 111, 112}


@seeded
@given(configs(sizes=SHAPE.sizes))
def test_configs_are_valid(config):
    assert read_config(config).batch_sizes(2)[0] == 1


WRITTEN = {"train_batch_size": 8, "zero_optimization": {"stage": 3, "prefetch_bucket_size": 7}}


@seeded
@given(configs(WRITTEN, sizes=SHAPE.sizes))
def test_configs_around_one_keep_the_rest_of_it(config):
    assert config["train_batch_size"] == 8
    assert not {"prefetch_bucket_size", "stage3_prefetch_bucket_size"} <= config["zero_optimization"].keys()
    assert WRITTEN["zero_optimization"] == {"stage": 3, "prefetch_bucket_size": 7}


def test_the_strategies_import_no_torch():
    code = "import sys, shardgate_compat.strategies as s; s.ModelShape().sizes; exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
