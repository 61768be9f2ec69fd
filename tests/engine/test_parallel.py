"""Pipeline and tensor parallelism, alone and with ZeRO, against one process in float64."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardgate_engine
from shardgate_engine import zero
from shardgate_engine.comm import Group
from shardgate_engine.optimizers import Lamb
from shardgate_engine.pipe import LayerSpec, PipelineModule, TiedLayerSpec
from shardgate_engine.pipe.wire import Wire
from shardgate_engine.tensor_parallel import parallelize
from shardgate_engine.unit import split_of

from .toys import (
    VOCABULARY,
    Block,
    Toy,
    assert_close,
    assert_equal,
    config,
    cross_entropy,
    masters,
    start,
    tensor_bytes,
    tokens,
)

PLAN = {"up": "colwise", "down": "rowwise"}
MICRO_BATCHES, STEPS, CLIP = 3, 2, 0.25


def with_mask(x):
    return x, x > 0, torch.ones(()).expand(2)


def use_mask(values):
    return values[0].mul_(values[1] + 0.5)


def project(embedding, x):
    return x @ embedding.weight.T


def layers(head="same"):
    heads = {
        "same": TiedLayerSpec("words", nn.Embedding, VOCABULARY, 6, forward_fn=project),
        "linear": TiedLayerSpec("words", nn.Linear, 6, VOCABULARY),
    }
    blocks = [LayerSpec(Block, 6, inner) for inner in (4, 10, 6)]
    embedding = TiedLayerSpec("words", nn.Embedding, VOCABULARY, 6)
    return [embedding, blocks[0], with_mask, use_mask, blocks[1], blocks[2], nn.Identity(), heads[head]]


def batches(step, replica):
    rows = [tokens(step, replica, micro, length=4 + micro) for micro in range(MICRO_BATCHES)]
    return [(each, each.roll(1, -1)) for each in rows]


def plain_model(head):
    """The same layers as an ordinary model, under the names that a pipeline gives them."""
    model, calls = nn.ModuleDict({"tied_modules": nn.ModuleDict()}), []
    for index, spec in enumerate(layers(head)):
        torch.manual_seed(1234 + index)
        calls.append(spec.build() if isinstance(spec, LayerSpec) else spec)
        if isinstance(spec, TiedLayerSpec) and head == "same":
            if index:
                calls[-1] = partial(project, calls[0])
            else:
                model.tied_modules["words"] = calls[0]
        elif isinstance(calls[-1], nn.Module):
            model[str(index)] = calls[-1]
    if head == "linear":
        calls[-1].weight = calls[0].weight

    def loss(inputs, labels):
        for call in calls:
            inputs = call(inputs)
        return cross_entropy(inputs, labels)

    return model.double(), loss


def truth(model, losses_of, make=torch.optim.SGD):
    optimizer, history = make(model.parameters(), lr=0.5), []
    for step in range(STEPS):
        for param in model.parameters():
            param.grad = torch.zeros_like(param)
        loss = torch.stack(losses_of(step)).mean()
        loss.backward()
        history.append((loss.item(), nn.utils.clip_grad_norm_(model.parameters(), CLIP).item()))
        assert history[-1][1] > CLIP
        optimizer.step()
    return model.state_dict(), history


def pipeline(stages=2, tensor=1, stage=0, head="same", top=None, **options):
    options = {"seed_layers": True, "tensor_parallel": tensor, "partition_method": "uniform", **options}
    model = PipelineModule(layers(head), stages, loss_fn=cross_entropy, **options)
    if tensor > 1:
        parallelize(model, PLAN)
    top = {"gradient_accumulation_steps": MICRO_BATCHES, "gradient_clipping": CLIP, **(top or {})}
    return start(model, stage, zero={"reduce_bucket_size": 50}, lr=0.5, **top)


def report(engine, history):
    splits = {name: split_of(param) for name, param in engine.module.named_parameters()}
    return masters(engine.module), splits, history


def run_pipelines(variants):
    reports = []
    for variant in variants:
        engine, history = pipeline(**variant), []
        for step in range(STEPS):
            data = batches(step, engine.grid.data.rank)
            evaluated = engine.eval_batch(iter(data))
            loss = engine.train_batch(
                iter(data) if engine.is_first_stage() or engine.is_last_stage() else None
            )
            assert_close(evaluated, loss)
            history.append((loss.item(), engine.get_global_grad_norm()))
        reports.append(report(engine, history))
    return reports


def compare(by_rank, weights, true_history):
    for held, splits, history in by_rank:
        assert_close(history, true_history)
        assert_close(held, {name: splits[name].cut(weights[name]) for name in held})
    assert {weights[name].data_ptr() for held, *_ in by_rank for name in held} == {
        value.data_ptr() for value in weights.values()
    }


def check_pipelines(launcher, world, variants):
    reports = launcher.run(run_pipelines, variants, world=world, deadline=120)
    for variant, *by_rank in zip(variants, *reports, strict=True):
        replicas = range(world // variant.get("stages", 2) // variant.get("tensor", 1))
        model, loss = plain_model(variant.get("head", "same"))

        def losses_of(step, loss=loss, replicas=replicas):
            return [loss(*batch) for replica in replicas for batch in batches(step, replica)]

        compare(by_rank, *truth(model, losses_of))


def test_pipelines_match_truth(launcher):
    reentrant = partial(checkpoint, use_reentrant=True)
    variants = [
        {"stages": 4},
        {"stages": 4, "chunks": 2, "head": "linear"},
        {"stage": 1, "partition_method": "parameters"},
        {"stage": 1, "chunks": 3, "top": {"pipeline": {"schedule": "gpipe"}}},
        {"chunks": 2, "partition_method": "type:block", "activation_checkpoint_interval": 4},
        {"stages": 1, "chunks": 2, "stage": 1, "head": "linear"},
        {"activation_checkpoint_interval": 4, "activation_checkpoint_func": reentrant},
    ]
    check_pipelines(launcher, 4, variants)


def test_data_pipeline_and_tensor_parallel_on_8_ranks_match_truth(launcher):
    check_pipelines(launcher, 8, [{"tensor": 2, "stage": 1}, {"tensor": 2, "chunks": 2}])


def even_toy():
    model = Toy(width=6)
    model.blocks = nn.ModuleList(Block(6, inner) for inner in (4, 10, 6))
    return model


def decay_groups(params, make, lr):
    params = list(params)
    decayed = [param for param in params if len(getattr(param, "ds_shape", param.shape)) > 1]
    rest = [param for param in params if all(param is not each for each in decayed)]
    return make([{"params": decayed, "weight_decay": 0.1}, {"params": rest}], lr=lr)


def run_tensor_parallel(variants):
    reports = []
    for stage, plan, make in variants:
        with zero.Init(config=config(stage)):
            model = even_toy()
        optimizer = decay_groups(model.parameters(), make, 0.5)  # before wrapping
        parallelize(model, plan, 2)
        settings = config(stage, gradient_clipping=CLIP)
        engine, history = (
            shardgate_engine.initialize(model=model, optimizer=optimizer, config=settings)[0],
            [],
        )
        for step in range(STEPS):
            loss = engine(tokens(step, engine.grid.data.rank))
            engine.backward(loss)
            engine.step()
            history.append(
                (engine.grid.data.stack(loss.detach()).mean().item(), engine.get_global_grad_norm())
            )
        reports.append(report(engine, history))
    return reports


def test_tensor_parallel_with_zero_matches_truth_and_keeps_decay_groups(launcher):
    whole = {"blocks.*.up": "colwise_gather_output", "blocks.1.down": "rowwise_split_input"}
    variants = [
        *((stage, PLAN, torch.optim.SGD) for stage in range(4)),
        (3, whole, torch.optim.SGD),
        (2, PLAN, Lamb),
    ]
    reports = launcher.run(run_tensor_parallel, variants, world=4)
    for (_, _, make), *by_rank in zip(variants, *reports, strict=True):
        model = even_toy().double()

        def losses_of(step, model=model):
            return [model(tokens(step, replica)) for replica in range(2)]

        compare(by_rank, *truth(model, losses_of, partial(decay_groups, make=make)))


def refusals():
    with pytest.raises(ValueError, match="does not fit") as caught:
        parallelize(
            Toy(), {"head": "colwise", "up": "colwise", "gone": "rowwise", "embed": "colwise", "x": "y"}, 2
        )
    for part in ("head has a tied", "1.up has 7 features", "gone matches no", "is a Embedding", "style 'y'"):
        assert part in str(caught.value)
    with pytest.raises(shardgate_engine.ConfigError, match="2 ranks cannot be split into 3"):
        pipeline(stages=3)
    with pytest.raises(shardgate_engine.ConfigError, match="stage 0 or 1"):
        pipeline(stage=2)
    with pytest.raises(ValueError, match="Layers 0 and 1 share a parameter"):
        PipelineModule([nn.Linear(2, 2)] * 2, 2)
    with pytest.raises(RuntimeError, match="Call train_batch"):
        pipeline().step()
    with pytest.raises(ValueError, match="no data for micro-batch 1"):
        pipeline(stages=1).train_batch(iter(batches(0, 0)[:1]))


def test_what_cannot_work_is_refused(launcher):
    launcher.run(refusals)


def long_pipeline():
    rows = tokens(0, rows=12)
    model = PipelineModule(layers(), 2, loss_fn=cross_entropy, seed_layers=True)
    adam = {"type": "Adam", "params": {"lr": 0.01}}
    engine, *_ = shardgate_engine.initialize(
        model=model,
        training_data=torch.utils.data.TensorDataset(rows, rows.roll(1, -1)),
        config=config(1, "fp16", gradient_accumulation_steps=2, optimizer=adam),
    )
    losses, sizes = [], []
    for _ in range(30):
        losses.append(engine.train_batch().item())
        sizes.append(tensor_bytes(engine))
    outputs = engine.eval_batch(iter(batches(0, 0)), compute_loss=False, num_micro_batches=3)
    assert [each.shape[1] for each in outputs or ()] == [4, 5, 6] * dist.get_rank()
    assert set(sizes) == {sizes[0]}
    timer = engine.timers("train_batch")
    assert (timer.count, engine.timers("backward").count) == (30, 60)
    assert 0 < timer.mean() < timer.elapsed() and timer.elapsed() == 0
    return losses


def test_a_pipeline_learns_from_its_own_loader_and_every_rank_reads_timers(launcher):
    first, second = launcher.run(long_pipeline)
    assert_equal(first, second)
    assert sum(first[-3:]) < 0.7 * sum(first[:3])


def messages():
    growing_and_shrinking = [torch.arange(count, dtype=torch.float64) for count in (3, 3, 1, 0, 9, 3)]
    return [*growing_and_shrinking, (), (torch.tensor(True), torch.eye(3).bfloat16().t().requires_grad_())]


def pass_messages():
    wire = Wire(Group.world(), torch.device("cpu"))
    if dist.get_rank():
        return [wire.receive(0) for _ in messages()]
    return [wait() for message in messages() for wait in wire.send(1, message)]


def test_shapes_and_dtypes_may_change_between_stages(launcher):
    received = launcher.run(pass_messages)[1]
    torch.testing.assert_close(received, messages(), rtol=0, atol=0)
    assert received[-1][1].requires_grad
