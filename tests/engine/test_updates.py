"""Optimizers, schedules, clipping and loss scaling."""

import math
import os
import random
import sys
from datetime import timedelta
from itertools import product
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardgate_engine
from shardgate_engine import ConfigError, lr_schedules
from shardgate_engine.config import Scaling
from shardgate_engine.grid import Grid
from shardgate_engine.loss_scale import LossScale
from shardgate_engine.utils import safe_get_full_grad

from .toys import Toy, assert_close, assert_equal, config, masters, start, tokens, train


def adam(w, g, s, t, decay, decoupled=True):
    g = g if decoupled else g + decay * w
    s["m"], s["v"] = 0.9 * s["m"] + 0.1 * g, 0.999 * s["v"] + 0.001 * g * g
    return s["m"] / (1 - 0.9**t) / ((s["v"] / (1 - 0.999**t)).sqrt() + 1e-3) + decay * w * decoupled


def lamb(w, g, s, t):
    s["m"], s["v"] = 0.9 * s["m"] + 0.1 * g, 0.999 * s["v"] + 0.001 * g * g
    update = s["m"] / (s["v"].sqrt() + 1e-3) + 0.1 * w
    trust = (w.norm() / update.norm()).clamp(0.01, 10) if w.any() else 1
    return math.sqrt(1 - 0.999**t) / (1 - 0.9**t) * trust * update


def lion(w, g, s, t):
    direction = (0.9 * s["m"] + 0.1 * g).sign()
    s["m"] = 0.999 * s["m"] + 0.001 * g
    return direction + 0.1 * w


def adagrad(w, g, s, t):
    s["v"] = s["v"] + g * g
    return g / (s["v"].sqrt() + 1e-3)


def momentum(w, g, s, t):
    s["m"] = 0.5 * s["m"] + g
    return s["m"]


EPS, DECAY = {"eps": 1e-3}, {"weight_decay": 0.1}
RULES = [
    ("Adam", {**EPS, **DECAY}, lambda *a: adam(*a, 0.1)),
    ("adam", {**EPS, **DECAY, "adam_w_mode": False}, lambda *a: adam(*a, 0.1, decoupled=False)),
    ("AdamW", EPS, lambda *a: adam(*a, 0)),
    ("AdamW", {**EPS, "torch_adam": True, "betas": [0.9, 0.999]}, lambda *a: adam(*a, 0.01)),
    ("Lamb", {**EPS, **DECAY}, lamb),
    ("Lion", DECAY, lion),
    ("Adagrad", EPS, adagrad),
    ("SGD", {"momentum": 0.5}, momentum),
]


def follow_rules():
    for stage, (name, params, rule) in product((0, 3), RULES):
        model = Toy()
        optimizer = {"type": name, "params": {"lr": 0.05, **params}}
        engine = start(model, stage, optimizer=optimizer, gradient_clipping=0.1)
        states = {key: {"m": 0, "v": 0} for key, _ in model.named_parameters()}
        for step, route in enumerate([(0, 1, 2), (1,), (0, 2)], 1):  # what did not run has a zero gradient
            before = masters(model)
            engine.backward(engine(tokens(step, dist.get_rank()), route))
            grads = {key: safe_get_full_grad(param).double() for key, param in model.named_parameters()}
            engine.step()
            norm = torch.cat([grad.flatten() for grad in grads.values()]).norm()
            assert norm > 0.1
            moves = {
                k: rule(w.double(), grads[k] * 0.1 / (norm + 1e-6), states[k], step)
                for k, w in before.items()
            }
            assert_close(masters(model), {key: before[key] - 0.05 * moves[key] for key in before})


def test_each_optimizer_follows_its_formula_on_clipped_gradients(launcher):
    launcher.run(follow_rules)


def client_optimizer():
    for stage in range(4):
        model = Toy(frozen=["head.bias"])
        trained = [param for param in model.parameters() if param.requires_grad]
        count = sum(param.numel() for param in trained)
        groups = [{"params": []}, {"params": trained, "lr": 0.5}, {"params": [model.head.bias]}]
        optimizer, held = torch.optim.SGD(groups, lr=0.1), []
        optimizer.register_step_pre_hook(
            lambda it, *_, held=held: held.append(
                sum(p.numel() for g in it.param_groups for p in g["params"])
            )
        )
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        engine, same, _, _ = shardgate_engine.initialize(
            model=model, optimizer=optimizer, lr_scheduler=scheduler, config_params=config(stage)
        )
        train(engine, 2)
        assert same is optimizer and engine.get_lr() == [0.025, 0.125, 0.025]
        assert (
            engine.grid.world.stack(torch.tensor(held)).sum(0).tolist() == [count * (1 if stage else 2)] * 2
        )


def test_the_clients_optimizer_steps_its_shard_with_empty_and_frozen_groups(launcher):
    launcher.run(client_optimizer)


def overflow():
    for stage, precision in product(range(4), ("fp16", "bf16")):
        model = Toy()
        engine = start(
            model, stage, precision, scheduler={"type": "WarmupLR", "params": {"warmup_min_lr": 0.1}}
        )
        before = masters(model)
        for _ in range(2):
            engine.backward(engine(tokens(0)) * (math.inf if dist.get_rank() else 1))
            engine.step()
        assert_equal(masters(model), before)
        assert (engine.skipped_steps, engine.lr_scheduler.last_batch_iteration) == (2, -1)
        assert engine.loss_scale == (64 if precision == "fp16" else 1) and not engine.was_step_applied()
        train(engine, 1)
        assert engine.was_step_applied() and 0 < engine.get_global_grad_norm() < 10


def test_an_overflow_on_one_rank_skips_the_step_on_all(launcher):
    launcher.run(overflow)


def forgetting():
    for stage, call in product(range(4), ("zero_grad", "forget_gradients")):
        model = Toy()
        engine, before = start(model, stage), masters(model)
        engine.backward(engine(tokens(0)))
        getattr(engine, call)()
        engine.step()
        moved = not torch.equal(masters(model)["head.bias"], before["head.bias"])
        assert moved == (call == "zero_grad" and stage >= 2)


def test_zero_grad_spares_sharded_gradients_as_in_deepspeed(launcher):
    launcher.run(forgetting)


def misuse():
    model = Toy()
    stale = torch.optim.SGD(model.parameters(), lr=1)
    model.never = nn.Linear(2, 3)
    with pytest.raises(ValueError, match=r"number \d+ of group 0.*never\.weight, never\.bias"):
        shardgate_engine.initialize(model=model, optimizer=stale, config=config())
    for section, message in [
        ({"optimizer": {"type": "OneBitAdam"}}, "'OneBitAdam' is not implemented"),
        ({"optimizer": {"type": "Adam", "params": {"rate": 1}}}, "cannot be built.*rate"),
        ({"optimizer": {"type": "LBFGS"}}, "needs whole tensors"),
        ({"scheduler": {"type": "OneCycle"}}, "'OneCycle' is not implemented"),
        ({"scheduler": {"type": "WarmupDecayLR"}}, "total_num_steps"),
    ]:
        with pytest.raises(ConfigError, match=message):
            start(Toy(), 1, **section)
    with pytest.raises(RuntimeError, match=r"Call engine\.backward"):
        start(Toy())(tokens(0)).backward()

    with pytest.raises(RuntimeError, match="was replaced after initialize"):
        train(start(Toy()).double(), 1)

    once, twice = Toy(), Toy()
    start(twice, 3)
    for each in (once, twice):  # the second engine of a model takes it over from the first
        train(start(each, 2), 2)
    assert_equal(masters(twice), masters(once))


def test_misuse_is_refused_by_name(launcher):
    launcher.run(misuse)


def join_or_make(made_first):
    timeout = timedelta(seconds=77)
    if made_first:
        dist.init_process_group("gloo", timeout=timeout)
    else:
        shardgate_engine.init_distributed(timeout=timeout)
    group = dist.group.WORLD
    shardgate_engine.init_distributed(timeout=timedelta(seconds=5))
    own = start(Toy()).grid.world.handle
    assert group is dist.group.WORLD and start(Toy()).grid.data.handle is own
    return [
        each._get_backend(torch.device("cpu")).options._timeout
        for each in (group, own, Grid.create(2).pipe.handle)
    ]


@pytest.mark.parametrize("made_first", [True, False])
def test_there_is_one_process_group_and_the_users_timeout_survives(launcher, made_first):
    timeouts = launcher.run(join_or_make, made_first, world=4, join=False)
    assert timeouts == [[timedelta(seconds=77)] * 3] * 4


def policies_of_new_threads():
    os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))  # as under torchrun
    before = set(Path("/proc/self/task").iterdir())
    Grid.create()
    started = set(Path("/proc/self/task").iterdir()) - before
    return os.sched_getscheduler(0), {os.sched_getscheduler(int(thread.name)) for thread in started}


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux has the batch policy.")
def test_only_the_engines_own_threads_wait_their_turn(launcher):
    assert launcher.run(policies_of_new_threads) == [(os.SCHED_OTHER, {os.SCHED_BATCH})] * 2


def two_groups():
    return torch.optim.SGD([{"params": [nn.Parameter(torch.ones(1))], "lr": lr} for lr in (0.1, 0.01)], lr=1)


def test_schedules_match_deepspeeds_step_for_step():
    theirs = pytest.importorskip("deepspeed.runtime.lr_schedules")
    recipes = [
        ("WarmupLR", {}),
        ("WarmupLR", {"warmup_min_lr": [0.01, 0.02], "warmup_max_lr": 0.3}),
        ("WarmupDecayLR", {"total_num_steps": 9, "warmup_min_lr": 1e-4}),
        ("WarmupCosineLR", {"total_num_steps": 9, "warmup_min_ratio": 0.2, "cos_min_ratio": 0.1}),
    ]
    for (name, params), shape, warmup in product(recipes, ("log", "linear"), (1, 4, 10)):
        options = {**params, "warmup_type": shape, "warmup_num_steps": warmup}
        pair = [getattr(module, name)(two_groups(), **options) for module in (lr_schedules, theirs)]
        for _ in range(14):
            assert pair[0].get_last_lr() == pytest.approx(pair[1].get_last_lr(), rel=1e-12), (name, options)
            for each in pair:
                each.step()


def test_the_loss_scale_matches_deepspeeds_step_for_step(monkeypatch):
    theirs = pytest.importorskip("deepspeed.runtime.fp16.loss_scaler")
    monkeypatch.setattr(theirs.dist, "get_rank", lambda: 1)  # it asks only to decide whether to log
    chance = random.Random(0)
    for window, hysteresis, consecutive in product((1, 3), (1, 2, 3), (False, True)):
        rule, ours = Scaling(2.0**90, True, window, hysteresis, consecutive), LossScale(2.0**90, hysteresis)
        args = {"init_scale": 2.0**90, "scale_window": window, "delayed_shift": hysteresis, "min_scale": 1}
        other = theirs.CreateLossScaler(torch.half, 0, True, {**args, "consecutive_hysteresis": consecutive})
        for overflowed in (chance.random() < 0.3 for _ in range(100)):
            other.update_scale(overflowed)
            ours = ours.after_step(rule, overflow=overflowed)
            assert ours.value == other.cur_scale
    with pytest.raises(FloatingPointError, match="min_loss_scale"):
        LossScale(1.0, 1).after_step(rule, overflow=True)
