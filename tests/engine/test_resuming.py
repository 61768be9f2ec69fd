"""A resumed run loses nothing in silence: not the checkpoint, the rate, the gradients or its place."""

import resource
import shutil
import signal
import warnings
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.optim import lr_scheduler

import shardgate_engine
from shardgate_engine import CheckpointError
from shardgate_engine.checkpoint.store import Stored
from shardgate_engine.lr_schedules import WarmupDecayLR
from shardgate_engine.pipe import PipelineModule
from shardgate_engine.tensor_parallel import parallelize

from .test_checkpoints import ADAM, snapshot, toy
from .test_parallel import PLAN, even_toy, layers
from .toys import Toy, assert_close, assert_equal, config, cross_entropy, masters, start, tokens, train


def paths(folder):
    engine, out = toy(1), folder / "out"
    (folder / "logs").mkdir()
    (folder / "logs/manifest.json").write_text("{}")
    (folder / "global_step1" / f"shards-{'0' * 32}").mkdir(parents=True)  # a first save that was killed
    for first_run in (out, folder, folder / "logs"):
        with pytest.warns(UserWarning, match="holds no checkpoint"):
            assert engine.load_checkpoint(first_run) == (None, None)

    train(engine, 1)
    engine.save_checkpoint(out, save_latest=False)
    assert engine.load_checkpoint(out)[0] == str(out / "global_step1")
    train(engine, 1)
    engine.save_checkpoint(out)
    for own in (out / "global_step1", *out.glob("global_step1/shards-*")):
        assert engine.load_checkpoint(own)[0] == str(out / "global_step1") and engine.global_steps == 1

    def refused(path, message):
        with pytest.raises(CheckpointError, match=message):
            engine.load_checkpoint(path)

    refused(out / "global_stpe2", "Did you mean .*global_step2")
    refused(out / "latest", "Not a directory")
    refused(folder, "only in its subfolders: out/global_step1, out/global_step2")
    (out / "latest").write_text("\n")
    refused(out, "latest cannot be read: it is empty")
    (out / "latest").unlink()
    refused(out, "no file called latest to choose among global_step1, global_step2")
    (folder / "unmounted").symlink_to("nowhere")
    refused(folder / "unmounted", "No such file")
    (folder / "logs/mp_rank_00_model_states.pt").touch()
    refused(folder / "logs", "another library's checkpoint")
    with pytest.raises(CheckpointError, match=r"the model lacks embed\.weight"):
        start(nn.Sequential(Toy())).load_checkpoint(out, "global_step2", load_module_strict=False)


def test_a_path_with_checkpoints_loads_or_raises_and_a_first_run_starts(launcher, tmp_path):
    launcher.run(paths, tmp_path, world=1)


SCHEDULERS = [
    partial(lr_scheduler.ExponentialLR, gamma=0.5),
    partial(lr_scheduler.OneCycleLR, max_lr=0.1, total_steps=20),
    partial(lr_scheduler.LambdaLR, lr_lambda=lambda step: 1 / (1 + step)),
    partial(WarmupDecayLR, total_num_steps=20, warmup_num_steps=3),
]


def scheduled(scheduler):
    return shardgate_engine.initialize(model=Toy(), lr_scheduler=scheduler, config=config(optimizer=ADAM))[0]


def settings_of_next_steps(engine):
    seen = []
    for _ in range(3):
        seen.append([engine.optimizer.param_groups[0][key] for key in ("lr", "betas")])
        train(engine, 1)
    return seen


def rates(folder):
    for scheduler in SCHEDULERS:
        unbroken = scheduled(scheduler)
        from_the_start = settings_of_next_steps(unbroken)
        unbroken.save_checkpoint(folder)
        going_on = settings_of_next_steps(unbroken)
        for options, expected in (
            ({}, going_on),
            ({"load_optimizer_states": False}, going_on),
            ({"load_lr_scheduler_states": False}, from_the_start),
            ({"load_module_only": True}, from_the_start),
        ):
            resumed = scheduled(scheduler)
            resumed.load_checkpoint(folder, **options)
            assert settings_of_next_steps(resumed) == expected
    with pytest.raises(CheckpointError, match=r"scheduler WarmupSchedule .* the engine ExponentialLR"):
        scheduled(SCHEDULERS[0]).load_checkpoint(folder)
    with pytest.warns(UserWarning, match="the rate will not move"):
        scheduled(None).load_checkpoint(folder)


def test_the_rate_goes_with_the_scheduler(launcher, tmp_path):
    launcher.run(rates, tmp_path, world=1)


def feed(engine, micro_batches):
    for micro in micro_batches:
        engine.backward(engine(tokens(engine.grid.data.rank, micro)))
        engine.step()


def interrupted(folder):
    for stage, precision in [(0, "fp32"), (1, "bf16"), (2, "fp16"), (3, "bf16")]:
        unbroken = toy(stage, precision)
        feed(unbroken, range(7))
        unbroken.save_checkpoint(folder, "after step")
        unbroken.backward(unbroken(tokens(dist.get_rank(), 7)))
        unbroken.save_checkpoint(folder, "before step")
        unbroken.step()
        assert unbroken.was_step_applied()
        feed(unbroken, range(8, 10))

        resumed = toy(stage, precision, seed=9)
        resumed.load_checkpoint(folder, "after step")
        feed(resumed, range(resumed.micro_steps, 10))
        assert_equal(snapshot(resumed), snapshot(unbroken))

        resumed.load_checkpoint(folder, "before step")
        with pytest.raises(RuntimeError, match="saved between backward and step"):
            resumed.backward(torch.ones((), requires_grad=True))
        resumed.step()
        feed(resumed, range(resumed.micro_steps, 10))
        assert_equal(snapshot(resumed), snapshot(unbroken))


def test_a_save_between_updates_keeps_the_gradients_bit_for_bit(launcher, tmp_path):
    launcher.run(interrupted, tmp_path)


def across_layouts(folder):
    """One update from eight micro-batches, of which one layout does four and another the rest."""

    def engine_of(stage, tensor):
        model = parallelize(even_toy(), PLAN, tensor) if tensor > 1 else even_toy()
        return start(model, stage, gradient_accumulation_steps=4 * tensor)

    def work(engine, micro_batches):
        for micro in micro_batches[engine.grid.data.rank :: engine.grid.data.size]:
            engine.backward(engine(tokens(micro)))
            engine.step()

    def weights(engine):
        engine.save_checkpoint(folder, "end")
        stored = Stored(folder / "end")
        return {name: stored.whole(name) for name in stored.pieces}

    unbroken = engine_of(0, 1)
    work(unbroken, range(8))
    expected = weights(unbroken)
    for before, after in [((0, 1), (3, 1)), ((3, 1), (1, 1)), ((1, 1), (0, 2)), ((0, 2), (2, 1))]:
        first, second = engine_of(*before), engine_of(*after)
        work(first, range(4))
        first.save_checkpoint(folder)
        second.load_checkpoint(folder)
        work(second, range(4, 8))
        assert second.global_steps == 1
        assert_close(weights(second), expected)
    with pytest.raises(CheckpointError, match=r"after 4 of an update's 8 .* a multiple of 2, not 3"):
        start(even_toy(), gradient_accumulation_steps=3).load_checkpoint(folder, "global_step0")


def test_the_gradients_go_on_under_another_layout(launcher, tmp_path):
    launcher.run(across_layouts, tmp_path)


def broken_pass(folder):
    engine = toy(0)
    feed(engine, range(3))
    with pytest.raises(ValueError, match="one number"):
        engine.backward(torch.ones(2, requires_grad=True))
    with pytest.warns(UserWarning, match="broke off"):
        engine.save_checkpoint(folder)
    with pytest.warns(UserWarning, match="starts again at its last update"):
        engine.load_checkpoint(folder)
    assert engine.micro_steps == 2


def test_a_save_after_a_failed_pass_is_of_the_last_update(launcher, tmp_path):
    launcher.run(broken_pass, tmp_path, world=1)


def full_disk(folder):
    engine = toy(2)
    engine.save_checkpoint(folder, "old")
    before = sorted(folder.rglob("*"))
    if dist.get_rank() == 1:
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
    for tag in ("old", "new"):
        with pytest.raises(CheckpointError, match="File too large"):
            engine.save_checkpoint(folder, tag)
        assert sorted(folder.rglob("*")) == before
        dist.barrier()


def failed_latest(folder):
    (folder / "latest").unlink()
    (folder / "latest").mkdir()
    engine = toy(2)
    train(engine, 1)
    with pytest.raises(CheckpointError, match="Is a directory"):
        engine.save_checkpoint(folder, "old")
    assert Stored(folder / "old").state(0, "counters")["global_steps"] == 1


def test_a_failed_save_takes_its_shards_away_unless_they_are_the_checkpoint(launcher, tmp_path):
    launcher.run(full_disk, tmp_path)
    launcher.run(failed_latest, tmp_path, world=1)


def damaged(folder):
    """Each tensor in turn: whichever is read last, nothing has changed by then."""
    engine, fresh = start(nn.Linear(2, 2), optimizer=ADAM), start(nn.Linear(2, 2), optimizer=ADAM)
    engine.backward(engine(torch.ones(2)).sum())
    engine.step()
    engine.save_checkpoint(folder / "whole", client_state={"seen": torch.ones(2)})
    untouched, (file,) = snapshot(fresh), Stored(folder / "whole/global_step1").files
    for key in file.header.keys() - {"__metadata__"}:
        copy = shutil.copytree(folder / "whole", folder / key)
        data = bytearray(file.path.read_bytes())
        data[file.start + file.header[key]["data_offsets"][0]] ^= 1
        (copy / file.path.relative_to(folder / "whole")).write_bytes(data)
        with pytest.raises(CheckpointError, match=r"checksum\.$"):
            fresh.load_checkpoint(copy)
        assert_equal(snapshot(fresh), untouched)


def test_a_damaged_tensor_leaves_the_engine_as_it_was(launcher, tmp_path):
    launcher.run(damaged, tmp_path, world=1)


def save_by_rank(folder):
    toy(0).save_checkpoint(folder, client_state={"rows": torch.tensor(dist.get_rank())})


def draws_after_loading(folder):
    engine, draws = toy(0), []
    for seed in (0, dist.get_rank()):
        torch.manual_seed(seed)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            engine.load_checkpoint(folder)
        assert dist.get_rank() or "all get rank 0's" in str(caught[0].message)
        draws.append(torch.rand(()).item())
        assert draws[-1] != torch.rand((), generator=torch.Generator().manual_seed(seed)).item()
    return draws


def test_another_world_size_does_not_repeat_the_first_random_draws(launcher, tmp_path):
    launcher.run(save_by_rank, tmp_path, world=3)
    first, second = launcher.run(draws_after_loading, tmp_path)
    assert first[0] == second[0] and first[1] != second[1]


def own_loader(folder):
    def engine_of():
        rows = tokens(0, rows=10)
        model = PipelineModule([*layers(), nn.Dropout(0.2)], 2, loss_fn=cross_entropy, seed_layers=True)
        data = torch.utils.data.TensorDataset(rows, rows.roll(1, -1))
        settings = config(1, gradient_accumulation_steps=2, optimizer=ADAM)
        return shardgate_engine.initialize(model=model, training_data=data, config=settings)[0]

    unbroken = engine_of()
    for _ in range(3):
        unbroken.train_batch()
    unbroken.save_checkpoint(folder)
    expected = [unbroken.train_batch() for _ in range(3)]
    resumed = engine_of()
    resumed.load_checkpoint(folder)
    assert_equal([resumed.train_batch() for _ in range(3)], expected)


def test_a_pipeline_goes_on_in_its_own_data(launcher, tmp_path):
    launcher.run(own_loader, tmp_path)


def plain_weights():
    for stage in (0, 2):
        engine = start(Toy(), stage, "bf16", lr=0.0)
        weights = Toy(seed=5).bfloat16()
        engine.module.load_state_dict(weights.state_dict())
        train(engine, 1)
        assert_equal(masters(engine.module), dict(weights.named_parameters()))
    with pytest.warns(UserWarning, match="An update was skipped"):
        engine.backward(engine(tokens(0)) * torch.nan)
        engine.step()


def test_neither_loaded_weights_nor_an_update_are_dropped_in_silence(launcher):
    launcher.run(plain_weights)
