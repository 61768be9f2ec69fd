"""zero.Init, placement, what a rank holds, and quantised inference."""

import copy
import gc
from itertools import product
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from hypothesis import example, given
from hypothesis import strategies as st
from torch import nn

import shardgate_engine
from shardgate_engine import zero
from shardgate_engine.comm import Group
from shardgate_engine.config import Quantization, read_config
from shardgate_engine.layout import plan_units
from shardgate_engine.placement import Placer
from shardgate_engine.quantization import decode, encode

from .toys import (
    SWEEP,
    Toy,
    assert_close,
    assert_equal,
    config,
    examples,
    live_bytes,
    masters,
    running,
    start,
    tensor_bytes,
    tokens,
    train,
)

GPU, HOST = torch.device("cuda", 1), torch.device("cpu")


def test_persistence_has_two_thresholds_and_a_persistent_parameter_is_never_offloaded():
    limits = {"stage3_param_persistence_threshold": 10, "stage3_model_persistence_threshold": 50}
    placer = Placer(read_config(config(3, zero={**limits, "offload_param": {"device": "cpu"}})).zero, 2, GPU)
    placed = [placer.place(numel) for numel in (10, 11, 10, 6, 5, 1)]
    assert [each.persistent for each in placed] == [True, False, True, False, True, False]
    for each in placed:
        assert (each.shard, each.pinned) == ((GPU, False) if each.persistent else (HOST, True))
        assert each.compute == each.optimizer == GPU


@pytest.mark.parametrize("stage", range(4))
def test_offload_applies_from_the_stage_that_shards_it(stage):
    both = {"offload_param": {"device": "cpu"}, "offload_optimizer": {"device": "cpu"}}
    placed = Placer(read_config(config(stage, zero=both)).zero, 2, GPU).place(100)
    assert (placed.optimizer, placed.shard) == (HOST if stage else GPU, HOST if stage == 3 else GPU)


def stack(depth=8, width=64):
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(width, width) for _ in range(depth)))


def model_state_bytes(stage, precision="bf16"):
    """Every tensor alive in the process, in the middle of accumulation, over the paper's figure."""
    gc.collect()
    before, model = live_bytes(), stack()
    count, ranks = sum(param.numel() for param in model.parameters()), dist.get_world_size()
    engine = start(model, stage, precision, optimizer={"type": "Adam"}, gradient_accumulation_steps=2)
    for _ in range(3):
        engine.backward(engine(torch.ones(1, 64, dtype=torch.bfloat16)).sum())
        engine.step()
    paper = {1: 4 + 12 / ranks, 2: 2 + 14 / ranks, 3: 16 / ranks}[stage] * count
    return (live_bytes() - before) / paper


def all_stages():
    gc.freeze()
    return [model_state_bytes(stage) for stage in (1, 2, 3)]


@pytest.mark.parametrize("world", [2, 4, 8])
def test_model_state_is_as_small_as_the_zero_paper_says(launcher, world):
    ratios = launcher.run(all_stages, world=world, deadline=120)
    print(world, "ranks, stages 1 to 3:", [round(max(stage), 4) for stage in zip(*ratios, strict=True)])
    assert all(0.9 < ratio < 1.1 for rank in ratios for ratio in rank)


def growth(steps):
    gc.freeze()
    for stage in (1, 2, 3):
        engine, sizes = start(Toy(), stage, "bf16", optimizer={"type": "Adam"}), []
        for count in (5, 5, steps):
            train(engine, count)
            gc.collect()
            sizes.append((live_bytes(), len(gc.get_objects()) - len(sizes)))
        assert sizes[2][0] == sizes[1][0]
        assert sizes[2][1] - sizes[1][1] < 5, sizes


def test_nothing_grows_with_the_step_count(launcher):
    launcher.run(growth, 1000 if SWEEP else 20, deadline=600)


def peaks():
    gc.freeze()
    layer, seen = 4 * (64 * 64 + 64), []
    with zero.Init(config=config(3)):
        model = nn.Sequential()
        for _ in range(24):
            model.append(nn.Linear(64, 64))
            seen.append(live_bytes())
        for param in model.parameters():
            nn.init.normal_(param, std=0.1)
            seen.append(live_bytes())
    assert max(seen) < (24 / 4 + 2) * layer
    engine = start(model, 3, zero={"stage3_max_live_parameters": 9000, "stage3_prefetch_bucket_size": 1})
    assert live_bytes() == pytest.approx(24 / 4 * layer, rel=0.01)
    gathered = []  # storages, not tensors: autograd could keep one alive unseen

    def note(module, _):
        gathered.append(torch.multiprocessing.reductions.StorageWeakRef(module.weight.untyped_storage()))
        assert sum(not each.expired() for each in gathered) <= 2
        assert len(engine.fetcher.live) == (3 if 1 < len(gathered) < 24 else 2)  # one is prefetched

    for each in model:
        each.register_forward_pre_hook(note)
    engine.backward(engine(torch.ones(1, 64)).sum())
    assert len(gathered) == 24 and all(each.expired() for each in gathered)


def test_no_rank_ever_holds_the_whole_model(launcher):
    launcher.run(peaks, world=4)


def gathered_after_a_forward_pass(settings):
    model = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(8)))
    engine = start(model, 3, zero={"reduce_bucket_size": 1, "stage3_prefetch_bucket_size": 0, **settings})
    engine(torch.ones(1, 64))
    return len(engine.fetcher.live)


@pytest.mark.parametrize(("settings", "kept"), [({}, 2), ({"stage3_max_reuse_distance": 10**9}, 8)])
def test_weights_are_kept_for_the_backward_pass_only_on_request(launcher, settings, kept):
    assert launcher.run(gathered_after_a_forward_pass, settings, world=2) == [kept, kept]


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(11, 4, padding_idx=0)
        early = self.embed.weight.data[1]
        layer = nn.TransformerEncoderLayer(4, 2, 7, dropout=0.0, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2)  # copied layers, and weights read by a parent
        self.memory = nn.GRU(4, 4, batch_first=True)
        for param in list(self.encoder.parameters()):
            param.data.uniform_(-0.5, 0.5)
        early.fill_(0.25)

    def forward(self, ids):
        penalty = sum(param.square().sum() for param in self.encoder.parameters())
        return self.memory(self.encoder(self.embed(ids)))[0].square().mean() + penalty / 100


def built_under_init():
    settings = {"stage3_param_persistence_threshold": 4, "stage3_max_live_parameters": 0}
    adagrad = {"type": "Adagrad", "params": {"initial_accumulator_value": 0.5}}
    with zero.Init(config_dict_or_path=config(3, zero=settings)):
        model = Awkward()
        with zero.GatheredParameters(model.memory.parameters(), modifier_rank=1):
            if dist.get_rank() == 1:
                for param in model.memory.parameters():
                    param.data.mul_(2)
    plain = Awkward()
    for param in plain.memory.parameters():
        param.data.mul_(2)
    assert [p.numel() for p in model.parameters()] == [
        p.numel() * (p.numel() <= 4) for p in plain.parameters()
    ]
    assert_equal(running(model), running(plain))
    train(start(model, 3, zero=settings, optimizer=adagrad), 2)
    train(start(plain, 0, optimizer=adagrad), 2)
    assert_close(masters(model), masters(plain))


def test_a_model_built_under_init_is_the_ordinary_one(launcher):
    launcher.run(built_under_init)


def edits():
    for stage, precision in product(range(4), ("fp32", "bf16")):
        model = Toy()
        engine = start(model, stage, precision, lr=0.01)
        train(engine, 1)
        expected = masters(model)
        with zero.GatheredParameters(model.head.weight, modifier_rank=0):
            if dist.get_rank() == 0:
                model.head.weight.data[0] = expected["embed.weight"][0] = 9
        expected["embed.weight"][0] = 9
        assert_equal(masters(model), expected)
        assert (model.head.weight.numel() == 0) == (stage == 3)

        engine(tokens(0))  # leaves gathered copies behind, which must not be used again
        for param in model.parameters():
            shardgate_engine.utils.safe_set_full_fp32_param(param, torch.zeros(param.ds_shape))
        assert_close(engine(tokens(0)), torch.tensor(11.0).log())
    with pytest.raises(RuntimeError, match="outside the model's forward"):
        engine.backward(engine(tokens(0)) + model.head.bias.sum())
    with pytest.raises(TypeError, match="cannot be copied"):
        copy.deepcopy(model.head)


def test_edits_reach_every_rank_and_spare_the_other_master_weights(launcher):
    launcher.run(edits)


@examples(60)
@given(
    shape=st.lists(st.integers(1, 12), min_size=2, max_size=3),
    rule=st.builds(Quantization, st.sampled_from([4, 8]), st.integers(1, 13), st.sampled_from([0, 1, -1])),
)
@example(shape=[768, 768], rule=Quantization(4, 24, 1))
@example(shape=[768, 768], rule=Quantization(8, 16, 0))
def test_every_element_is_within_half_a_step_of_its_own_group(shape, rule):
    generator = torch.Generator().manual_seed(0)
    weight = (
        torch.randn(shape, generator=generator)
        * 10 ** torch.randint(-3, 3, shape, generator=generator).float()
    )
    restored = decode(encode(weight, rule), weight.shape, rule)
    for group, back in zip(
        *(each.split(rule.group_size, rule.group_dim) for each in (weight, restored)), strict=True
    ):
        low, high = group.aminmax(dim=rule.group_dim, keepdim=True)
        rounding = 4 * torch.finfo().eps * torch.maximum(low.abs(), high.abs())
        assert ((back - group).abs() <= (high - low) / (2**rule.bits - 1) / 2 + rounding).all()


def quantised():
    for stage, bits in ((3, 4), (3, 8), (0, 4)):
        rule = {"post_init_quant": {"": {"num_bits": bits, "group_size": 64, "group_dim": 1}}}
        model, plain = stack(), stack()
        engine, *_ = shardgate_engine.initialize(model=model, config=config(stage, weight_quantization=rule))
        for layer in plain:
            chosen = Quantization(bits, 64, 1)
            layer.weight.data = decode(
                encode(layer.weight.data, chosen), layer.weight.shape, chosen
            ).contiguous()
        with torch.no_grad():
            assert_close(engine(torch.ones(2, 64)), plain(torch.ones(2, 64)))
        assert_equal(running(model), running(plain))
        stored = 8 * 64 * (64 * bits / 8 + 8 + 4) / (dist.get_world_size() if stage else 1)
        assert tensor_bytes(engine) == pytest.approx(stored, rel=0.01)
    with pytest.raises(shardgate_engine.ConfigError, match=r"matches 0\.weight, which is trained"):
        start(stack(), 3, weight_quantization=rule)


def test_quantised_weights_are_stored_small_and_used_restored(launcher):
    launcher.run(quantised, world=3)


@pytest.mark.parametrize(("live", "sizes"), [(10**9, [4]), (800, [2, 2]), (799, [1] * 4), (0, [1] * 4)])
def test_small_blocks_are_gathered_together_within_the_limit(live, sizes):
    model = nn.Sequential(*(nn.Linear(10, 10, bias=False) for _ in range(4)))
    settings = read_config(config(3, zero={"stage3_max_live_parameters": live}))
    grid = SimpleNamespace(data=Group(), tensor=Group(), device=torch.device("cpu"))
    assert [len(params) for _, params in plan_units(model, (), settings, grid)] == sizes
