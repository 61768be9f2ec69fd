"""Resuming, resharding, exporting, and surviving a kill."""

import os
import pickle
import shutil
import signal
import sys

import pytest
import torch
import torch.distributed as dist

from shardgate_compat.ranks import RanksFailed
from shardgate_engine import CheckpointError, export_safetensors
from shardgate_engine.checkpoint.store import Stored, latest_tag
from shardgate_engine.pipe import PipelineModule
from shardgate_engine.tensor_parallel import parallelize
from shardgate_engine.unit import slot_of

from .test_parallel import PLAN, batches, even_toy, layers, pipeline, plain_model
from .toys import SWEEP, Toy, assert_close, assert_equal, masters, start, train

ADAM = {"type": "AdamW", "params": {"lr": 0.05, "weight_decay": 0.1}}
SCHEDULE = {"type": "WarmupCosineLR", "params": {"warmup_num_steps": 2, "total_num_steps": 9}}
CLIENT = {"epoch": 3, 7: (1.5, None, "é"), "seen": [torch.arange(3)], "best": float("inf")}


def toy(stage, precision="fp32", seed=0, optimizer=ADAM, **zero):
    model = Toy(frozen=["blocks.1.up.weight"], dropout=0.2, seed=seed)
    model.register_buffer("count", torch.tensor(seed))
    top = {"optimizer": optimizer, "scheduler": SCHEDULE, "gradient_accumulation_steps": 2}
    top["fp16"] = {"enabled": precision == "fp16", "initial_scale_power": 16, "loss_scale_window": 2}
    return start(model, stage, precision, zero, **top)


def snapshot(engine):
    moments = {
        (name, key): slot.join(value) if key != "step" else value.clone()
        for name, param in engine.module.named_parameters()
        if (slot := slot_of(param)) in engine.pieces
        for key, value in sorted(engine.optimizer.state[engine.pieces[slot]].items())
    }
    return masters(engine.module), moments, engine.get_lr(), engine.loss_scale, engine.global_steps


def resume(folder):
    momentum = {"type": "SGD", "params": {"lr": 0.1, "momentum": 0.9}}
    for stage, precision, optimizer in [
        (0, "fp32", momentum),
        (1, "bf16", ADAM),
        (2, "fp16", ADAM),
        (3, "bf16", ADAM),
    ]:
        unbroken = toy(stage, precision, optimizer=optimizer)
        torch.manual_seed(dist.get_rank())
        train(unbroken, 3)
        unbroken.module.count += dist.get_rank()
        unbroken.save_checkpoint(folder, client_state=CLIENT)
        losses = train(unbroken, 4, first=3)

        resumed = toy(stage, precision, seed=9, optimizer=optimizer)
        path, client = resumed.load_checkpoint(folder)
        assert (path, repr(client)) == (str(folder / "global_step3"), repr(CLIENT))
        assert resumed.module.count == dist.get_rank()
        assert train(resumed, 4, first=3) == losses
        assert_equal(snapshot(resumed), snapshot(unbroken))
        assert resumed.skipped_steps == unbroken.skipped_steps
        assert (0 < resumed.skipped_steps < 5) == (precision == "fp16")


def resume_without_pickle(folder):
    def refuse(*args, **kwargs):
        raise AssertionError("something was unpickled")

    pickle.loads = pickle.load = pickle.Unpickler = torch.load = refuse
    resume(folder)


def test_a_resumed_run_equals_the_unbroken_one_bit_for_bit(launcher, tmp_path):
    launcher.run(resume_without_pickle, tmp_path)


def save(folder, steps=2, tag=None):
    engine = toy(3, "bf16", reduce_bucket_size=50)
    train(engine, steps)
    engine.save_checkpoint(folder, tag)
    return snapshot(engine)


def load_at_every_stage(folder):
    engines = [toy(stage, "bf16", seed=5) for stage in range(4)]
    snapshots = []
    for engine in engines:
        engine.load_checkpoint(folder)
        snapshots.append(snapshot(engine))
        train(engine, 1)
    return snapshots


def test_it_resumes_at_another_world_size_and_stage_and_exports(launcher, tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    saved = launcher.run(save, tmp_path, world=3)[0]
    for world in (1, 2):
        for snapshots in launcher.run(load_at_every_stage, tmp_path, world=world):
            assert_equal(snapshots, [saved] * 4)
    export_safetensors(tmp_path, tmp_path / "model.safetensors")
    expected = {**saved[0], "head.weight": saved[0]["embed.weight"], "count": torch.tensor(0)}
    assert_equal(safetensors.load_file(tmp_path / "model.safetensors"), expected)


def across_pipelines(folder):
    top = {"optimizer": ADAM}
    first = pipeline(tensor=2, top=top)
    first.train_batch(iter(batches(0, 0)))
    first.save_checkpoint(folder)
    expected = [first.train_batch(iter(batches(step, 0))) for step in (1, 2)]
    for layout, same in (
        ({"tensor": 2}, assert_equal),
        ({"stages": 4}, assert_close),
        ({"stage": 1}, assert_close),
    ):
        other = pipeline(**layout, top=top, base_seed=1)
        other.load_checkpoint(folder)
        same([other.train_batch(iter(batches(step, 0))) for step in (1, 2)], expected)
    with pytest.raises(CheckpointError, match=r"the model lacks 5\.gain"):
        start(PipelineModule(layers()[:5], 2)).load_checkpoint(folder, load_module_only=True)
    return expected[0]


def test_it_resumes_under_another_pipeline_and_tensor_layout(launcher, tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    next_loss = launcher.run(across_pipelines, tmp_path, world=4)[0]
    export_safetensors(tmp_path, tmp_path / "model.safetensors")
    model, loss = plain_model("same")
    model.load_state_dict(safetensors.load_file(tmp_path / "model.safetensors"))
    assert_close(torch.stack([loss(*batch) for batch in batches(1, 0)]).mean(), next_loss)


def one_file(folder):
    model = parallelize(even_toy(), PLAN, 2)
    engine = start(model, 3, "bf16")
    for name in ("model.bin", "model.safetensors"):
        engine.save_16bit_model(folder / "new", name)


def test_the_running_weights_can_be_saved_as_one_file(launcher, tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    launcher.run(one_file, tmp_path, world=4)
    expected = dict(even_toy().bfloat16().state_dict())
    assert_equal(torch.load(tmp_path / "new/model.bin", weights_only=True), expected)
    assert_equal(safetensors.load_file(tmp_path / "new/model.safetensors"), expected)


def save_and_die(folder, tag, victim, point):
    """Killed just before its nth call that writes, renames, removes or talks to another rank."""
    engine = toy(3, "bf16", reduce_bucket_size=50)
    train(engine, 3)
    calls = []

    def count(frame, event, called):
        name = called.__name__ if event == "c_call" else frame.f_code.co_name if event == "call" else None
        if name == "mkdir" and name in calls:  # how many it takes depends on which rank is there first
            return
        if name in ("mkdir", "write", "fsync", "replace", "unlink", "rmdir", "gather_json"):
            if len(calls) == point:
                os.kill(os.getpid(), signal.SIGKILL)
            calls.append(name)

    sys.setprofile(count if dist.get_rank() == victim else None)
    engine.save_checkpoint(folder, tag)
    sys.setprofile(None)
    return calls


def contents(folder):
    stored = Stored(folder / latest_tag(folder))
    tensors = {
        (name, field): stored.whole(name, field) for name in stored.pieces for field in stored.pieces[name]
    }
    return stored.state(0, "counters")["global_steps"], tensors


@pytest.mark.parametrize(("tag", "victim"), [("same", 0), (None, 0), ("same", 1)])
def test_a_kill_at_any_point_of_a_save_leaves_a_whole_checkpoint(launcher, tmp_path, tag, victim):
    old, new = tmp_path / "old", tmp_path / "new"
    launcher.run(save, old, 2, tag)
    calls = launcher.run(save_and_die, shutil.copytree(old, new), tag, victim, None)[victim]
    whole = dict([contents(old), contents(new)])
    points = range(len(calls))
    if not SWEEP:  # otherwise only the steps at which a file changes its name
        points = [
            n for n in points if calls[n] in ("rmdir", "gather_json") or calls[n : n + 2] == ["replace"] * 2
        ]
    found = []
    for point in points:
        folder = shutil.copytree(old, tmp_path / str(point))
        with pytest.raises(RanksFailed):
            launcher.run(save_and_die, folder, tag, victim, point)
        step, tensors = contents(folder)
        assert_equal(tensors, whole[step])
        found.append(step)
    print(f"{len(found)} kills")
    assert found == sorted(found) and found[0] == 2 and (victim or found[-1] == 3)
    launcher.run(save, folder, 4, tag)
    assert len(list((folder / latest_tag(folder)).glob("shards-*"))) == 1


def failures(folder):
    engine = toy(2)
    train(engine, 1)
    fresh = toy(2, seed=4)
    untouched = snapshot(fresh)
    damage = {
        "rank 1's shard .* is missing": lambda path, data: path.unlink(),
        r"rank 1's shard .* has \d+ bytes, not": lambda path, data: path.write_bytes(data[:-1]),
        "does not match its checksum": lambda path, data: path.write_bytes(data[:-5500] + bytes(5500)),
        "header has changed": lambda path, data: path.write_bytes(data.replace(b"F32", b"I32", 1)),
        "has format 2": lambda path, data: (path.parents[1] / "manifest.json").write_text('{"format": 2}'),
        "not a whole checkpoint": lambda path, data: (path.parents[1] / "manifest.json").write_text("[]"),
    }
    for message, spoil in damage.items():
        engine.save_checkpoint(folder, "t")
        if dist.get_rank() == 0:
            (path,) = folder.glob("t/shards-*/1.safetensors")
            spoil(path, path.read_bytes())
        with pytest.raises(CheckpointError, match=message):
            fresh.load_checkpoint(folder)
        assert_equal(snapshot(fresh), untouched)

    engine.save_checkpoint(folder, "t")
    with pytest.raises(CheckpointError, match=r"client_state\['x'\] is a set"):  # on both, from one
        engine.save_checkpoint(folder, "t", {"x": {1} if dist.get_rank() else 1})
    with pytest.raises(CheckpointError, match="disagree on the checkpoint's tag: 0, 1"):
        engine.save_checkpoint(folder, dist.get_rank())
    with pytest.raises(CheckpointError, match="plain folder name"):
        engine.save_checkpoint(folder, "a/b")
    with pytest.raises(CheckpointError, match="cannot see every rank's shard"):
        engine.save_checkpoint(folder / f"host{dist.get_rank()}")
    assert not any((folder / f"host{dist.get_rank()}").iterdir())
    with pytest.raises(CheckpointError, match=r"rank 0 finds t/shards-\w+ and rank 1 none"):
        engine.load_checkpoint(folder / "host1" if dist.get_rank() else folder)
    with pytest.raises(CheckpointError, match=r"embed.weight has the shape \[11, 5\]"):
        start(Toy(width=4)).load_checkpoint(folder)
    other = start(Toy(seed=3))
    with pytest.raises(CheckpointError, match="the model lacks count"):
        other.load_checkpoint(folder)
    with pytest.raises(CheckpointError, match="has the optimizer AdamW"):
        other.load_checkpoint(folder, load_module_strict=False)
    other.load_checkpoint(folder, load_module_strict=False, load_module_only=True)
    assert_equal(masters(other.module), masters(engine.module))
    assert other.global_steps == 0


def test_damage_and_misuse_give_a_clear_error_on_every_rank(launcher, tmp_path):
    launcher.run(failures, tmp_path)
