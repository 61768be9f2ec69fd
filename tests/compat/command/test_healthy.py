"""Healthy jobs raise no alarm, and those that cannot be checked say why. sweeps/commands.py has many more."""

import re

import pytest

from shardgate_compat.run.runs import Runs
from tests.compat.command.mistakes import CLIP, LORA, MATRICES, NOISY, OWN_CLIP, RESUME
from tests.compat.command.running import TWO, alarms, line_at

USUAL = {"gradients", "optimizer", "lr", "ownership", "targets"}
ON_RANKS = {"agreement", "samples"}


@pytest.mark.parametrize(
    ("command", "checked"),
    [
        (
            f"{TWO} loop.py --wrap fsdp2 --precision float16",
            {*ON_RANKS, "clipping", "shuffling", "packing", "saved-weights"},
        ),
        (f"{TWO} loop.py --wrap fsdp1 --loss noisy", ON_RANKS),
        (f"{TWO} engine.py deepspeed 3 bf16", {*ON_RANKS, "clipping", "saved-weights"}),
        (f"{TWO} engine.py shardgate_engine 3 fp16", {*ON_RANKS, "clipping", "saved-weights"}),
        (f"{TWO} engine.py deepspeed 2 fp32 Muon", ON_RANKS),
        ("python lit.py trainer 8 32-true", {*ON_RANKS, "clipping", "saved-weights", "resume"}),
        ("python lit.py fabric 1 32-true", {"saved-weights"}),
        ("python gan.py", {"saved-weights"}),
        (
            f"{TWO} tuned.py sft --lora --saves epoch",
            {*ON_RANKS, "loss", "clipping", "last-window", "packing", "resume"},
        ),
        ("python tuned.py dpo", {"loss"}),
        ("python tuned.py grpo", {"loss"}),
        (f"{TWO} tuned.py rloo", {"loss"}),
        (f"{TWO} meshed.py --cp 2", ON_RANKS),
        (f"{TWO} meshed.py --pp 2", {*ON_RANKS, "saved-weights"}),
        (f"{TWO} pieces.py", set()),
        (f"{TWO} planned.py transformers tp=2 ep=2", {"loss", "clipping", "saved-weights"}),
    ],
)
def test_a_healthy_job_passes(check_command, command, checked):
    results = check_command(command)
    assert not alarms(results)
    assert results.keys() >= USUAL | checked


def test_a_loss_that_couples_its_samples_is_a_warning_with_its_size(check_command):
    found = check_command(f"{TWO} loop.py --loss contrastive", only=["gradients"])["gradients"]
    assert (found.status, found.impact, found.cause) == ("pass", "design", "coupled")
    assert found.error > 0.01


@pytest.mark.parametrize("job", ["sft", "grpo"])
def test_the_documented_loss_draws_the_jobs_dropout_again(check_command, monkeypatch, job):
    purposes, again = [], Runs.again
    monkeypatch.setattr(Runs, "again", lambda *args: purposes.append(args[1]) or again(*args))
    edits = [
        ("(r=2)", "(r=2, lora_dropout=0.3)"),
        ("initializer_range", "attention_dropout=0.2, initializer_range"),
    ]
    results = check_command(f"{TWO} tuned.py {job} --lora", only=["gradients", "loss"], edits=edits)
    assert not alarms(results) and set(purposes) == {"reference"}


@pytest.mark.parametrize("split", ["--tp", "--cp"])
def test_a_split_model_may_have_dropout(check_command, split):
    edits = [("is_causal=True", "is_causal=True, dropout_p=0.2")]
    assert not alarms(check_command(f"{TWO} meshed.py {split} 2", edits=edits))


def test_muon_may_round_otherwise_on_shards(check_command):
    command = f"{TWO} loop.py --wrap fsdp2 --optimizer Muon"
    found = check_command(command, only=["optimizer"], edits=[MATRICES])["optimizer"]
    assert found.status == "pass" and found.error > 1e-3


def test_lora_in_bf16_with_label_smoothing_under_tensor_parallelism(check_command):
    edits = [LORA, ('"learning_rate"', '"bf16": True, "label_smoothing_factor": 0.1, "learning_rate"')]
    results = check_command(
        f"{TWO} planned.py transformers tp=2", only=["gradients", "clipping"], edits=edits
    )
    assert not alarms(results) and len(results) == 2


def test_samples_that_ranks_share_do_not_count_twice_towards_a_shuffle(check_command):
    edits = [('"gradient_accumulation_steps": 2', '"data_seed": 7')]
    assert not check_command(f"{TWO} planned.py transformers tp=2", only=["shuffling"], edits=edits)


def test_what_was_saved_before_training_is_not_its_result(check_command):
    other = 'torch.save(toys.Model().state_dict(), "model-base.pt")\nfirst_epoch = 0\n'
    assert not alarms(
        check_command("python loop.py", only=["saved-weights"], edits=[("first_epoch = 0\n", other)])
    )


def test_three_ranks_may_sum_in_another_order_after_a_resume(check_command):
    command = "torchrun --nproc-per-node 3 loop.py"
    found = check_command(command, only=["resume"], world=3, **RESUME)["resume"]
    assert (found.status, found.tolerance < 1e-3) == ("pass", True)


def test_clipping_by_hand_is_no_fault(check_command):
    results = check_command(f"{TWO} loop.py", only=["gradients", "clipping"], edits=[(CLIP, OWN_CLIP)])
    assert not alarms(results) and len(results) == 2


def test_a_job_that_saves_between_epochs_is_not_broken_off_inside_one(check_command):
    results = check_command("python tuned.py trainer --saves epoch", only=["resume"], edits=[NOISY])
    assert results["resume"].status == "pass"


@pytest.mark.parametrize(("launcher", "steps"), [("python", 4), (TWO, 1)])
def test_grpo_keeps_a_batch_of_generations_that_is_not_a_step(check_command, launcher, steps):
    edits = [("beta=0.0", f"steps_per_generation={steps}, num_train_epochs=1")]
    edits += [("trainer.save_model()", f"assert trainer.args.steps_per_generation == {steps}")]
    edits += [("trainer.train()", "trainer.compute_loss_func = 'no scaling'\ntrainer.train()")]
    command = f"{launcher} tuned.py grpo --saves steps"
    assert not alarms(check_command(command, only=["gradients", "resume"], edits=edits))


def test_fsdp1_does_not_add_to_an_offloaded_gradient(check_command):
    fsdp = '{"version": 1, "cpu_offload": True, "sync_module_states": False}'
    edits = [('"gradient_accumulation_steps": 2', f'"fsdp": "full_shard", "fsdp_config": {fsdp}')]
    results = check_command(f"{TWO} planned.py none", only=["gradients"], edits=edits)
    assert results["gradients"].status == "pass"


def test_fsdp1_saves_and_resumes_through_a_full_state_dict(check_command):
    fsdp = '{"version": 1, "state_dict_type": "FULL_STATE_DICT", "use_orig_params": True}'
    edits = [('"learning_rate"', f'"fsdp": "full_shard", "fsdp_config": {fsdp}, "learning_rate"')]
    edits += [('save_strategy="no"', 'save_strategy="epoch"')]
    results = check_command(f"{TWO} planned.py none", only=["saved-weights", "resume"], edits=edits)
    assert [each.status for each in results.values()] == ["pass", "pass"]
    assert {"fsdp1-offload-on-cpu", "fsdp1-optimizer-state-on-cpu"} <= set(results["resume"].shims)


def test_a_loop_that_restores_everything_resumes(check_command):
    assert check_command("python loop.py --loss noisy", only=["resume"], **RESUME)["resume"].status == "pass"


@pytest.mark.parametrize(
    ("edit", "words", "line"),
    [
        (("scaler.step(optimizer)\n        scaler.update()", "pass"), "no optimizer steps", "backward"),
        (("first_epoch = 0", "first_epoch = 2"), "trains nothing", ""),
        (("first_epoch = 0", "first_epoch = int(input())"), "waits for input", "input"),
        (
            ("first_epoch = 0", "try:\n    {}['key']\nexcept KeyError:\n    raise SystemExit(1)"),
            "The command failed with KeyError: 'key'",
            "'key'",
        ),
        (("first_epoch = 0", "raise SystemExit(2)"), "The command exited with 2.", "SystemExit"),
        (("first_epoch = 0", "open('data.txt')"), "lacks a file", "data.txt"),
        (("first_epoch = 0", "torch.nn.Linear(50_000, 60_000)"), "too large", "Linear"),
        (("    state = get", "    print('so far'); 1 / 0\n    state = get"), "ZeroDivisionError", "1 / 0"),
    ],
)
def test_a_job_that_does_not_end_well_is_unchecked(check_command, tmp_path, edit, words, line):
    results = check_command("python loop.py", edits=[edit])
    assert {result.status for result in results.every} - {"pass"} == {"unchecked"}
    assert line == "1 / 0" or results["gradients"].status == "unchecked"
    found = results["resume"]
    assert words in found.reason
    assert not line or line in line_at(tmp_path, found)
    assert line != "1 / 0" or "so far" in found.stacks
    assert not re.search(r'File ".*(shardgate_compat|runpy)', found.stacks)


@pytest.mark.parametrize("world", [2, 4])
def test_a_model_that_the_script_splits_gets_the_checks_that_need_no_rerun(check_command, world):
    results = check_command(f"torchrun --nproc-per-node {world} by_hand.py", world=world)
    assert "collectives of the script's own" in alarms(results)["gradients"]
    passed = {result.check for result in results.every if result.status == "pass" and not result.impact}
    assert passed >= {"optimizer", "lr", "agreement", "ownership", "samples", "modes", "randomness"}


def test_a_job_that_hangs_is_unchecked_with_its_line(check_command, tmp_path):
    idle = "import threading, time\nthreading.Thread(target=threading.Event().wait, daemon=True).start()\n"
    edit = ("first_epoch = 0", f"{idle}time.sleep(600)")
    found = check_command("python loop.py", only=["gradients"], edits=[edit], deadline=4)["gradients"]
    assert found.status == "unchecked"
    assert "sleep" in line_at(tmp_path, found) and found.stacks.endswith("time.sleep(600)")


def test_a_failure_of_our_own_is_not_blamed_on_the_script(check_command):
    edit = ("first_epoch = 0", "first_epoch = 0\n__import__('sys').modules[LOSSES]._MAX_NODES = None")
    edits = [edit, ("parser = ", "LOSSES = 'shardgate_compat.observe.losses'\nparser = ")]
    found = check_command("python loop.py", only=["gradients"], edits=edits)["gradients"]
    assert found.status == "unchecked" and found.reason.startswith("shardgate failed") and not found.place


def test_a_job_that_moves_no_weight_is_no_pass(check_command):
    results = check_command("python loop.py", only=["optimizer"], edits=[("lr=1e-2", "lr=0.0")])
    assert "nothing was trained" in alarms(results)["optimizer"]


def test_a_long_job_is_cut_short_and_still_saves(check_command):
    edits = [("rows(4 * world * args.accumulate)", "rows(5000)"), ("list(loader)", "loader")]
    edits += [("start in range(0, len(batches), args.accumulate)", "batch in batches")]
    edits += [("batches[start : start + args.accumulate]", "[batch]")]
    results = check_command("python loop.py", only=["saved-weights", "shuffling"], edits=edits)
    assert [result.status for result in results.values()] == ["pass", "pass"]
    assert "epochs" in [change.key for change in results["shuffling"].adjustments]
