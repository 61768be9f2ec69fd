"""What is changed to fit a job does not break a healthy one."""

import pytest

from tests.compat.command.running import alarms, findings

BEST = """options |= {"eval_strategy": "epoch", "load_best_model_at_end": True}
    arguments = transformers.TrainingArguments(**options)"""
STOPS_EARLY = "else padding, rows, rows, callbacks=[transformers.EarlyStoppingCallback()])"
LAUNCHER = """
import os, subprocess
os.mkdir("logs")
subprocess.run(["torchrun", "--nproc-per-node", "2", "job.py"], check=True)
"""
JOB = """
import torch
open("logs/job.txt", "w")
torch.distributed.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
model(torch.randn(2, 2)).sum().backward()
optimizer.step()
"""
WORKERS = """
import numpy, torch

noise = numpy.random.default_rng()

class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 40

    def __getitem__(self, index):
        return torch.full([2], index + (noise.random() if "METHOD" == "spawn" else 0.0))

def endless(loader):
    while True:
        yield from loader

if __name__ == "__main__":
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 16)
    batches = endless(torch.utils.data.DataLoader(Rows(), 2, num_workers=2, multiprocessing_context="METHOD"))
    for step, batch in zip(range(16), batches):
        model(batch).square().mean().backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
"""


def test_a_trainer_stops_early_by_a_metric_and_names_its_folder_after_the_time(check_command):
    edits = [
        ("arguments = transformers.TrainingArguments(**options)", BEST),
        ("else padding, rows)", STOPS_EARLY),
        ('"output_dir": "out"', '"output_dir": f"out/{__import__(\'time\').time_ns()}"'),
        ("trainer.save_model()", "assert trainer.state.best_model_checkpoint\ntrainer.save_model()"),
    ]
    only = ["gradients", "saved-weights", "resume"]
    results = check_command("python tuned.py trainer --saves epoch", only=only, edits=edits)
    assert not alarms(results) and list(results) == only


def test_a_lightning_job_changes_its_folder_and_exports_on_one_rank(check_command):
    moves = 'import os\nos.makedirs("run", exist_ok=True)\nos.chdir("run")\nhardware = {'
    exports = "if fabric.global_rank == 0:\n        assert lightning.Fabric(devices=1).world_size == 1\n    "
    edits = [("hardware = {", moves), ("fabric.save(", f"{exports}fabric.save(")]
    assert not alarms(check_command("python lit.py fabric 2 32-true", only=["agreement"], edits=edits))


def test_a_folder_that_the_launcher_makes_is_there_for_the_ranks(check_command, tmp_path):
    (tmp_path / "launch.py").write_text(LAUNCHER)
    (tmp_path / "job.py").write_text(JOB)
    assert not alarms(check_command("python launch.py", only=["agreement"]))


def test_layers_that_were_thrown_away_do_not_count_towards_the_limit(check_command):
    layers = "for _ in range(3):\n    torch.nn.Embedding(1, 1, _weight=torch.empty(1, 1)).extra = big()\n"
    big = "big = lambda: torch.nn.Parameter(torch.empty(90_000_000))\n"
    edits = [("first_epoch = 0\n", f"{big}{layers}first_epoch = 0\n")]
    assert not alarms(check_command("python loop.py", only=["lr"], edits=edits))


def test_a_loss_inside_activation_checkpointing_is_read_without_harm(check_command, tmp_path):
    (tmp_path / "job.py").write_text(
        "import torch, torch.utils.checkpoint\n"
        "model = torch.nn.Linear(4, 4)\n"
        "optimizer = torch.optim.SGD(model.parameters(), 0.1)\n"
        "loss_of = lambda x: torch.nn.functional.cross_entropy(model(x), torch.arange(4))\n"
        "torch.utils.checkpoint.checkpoint(loss_of, torch.randn(4, 4), use_reentrant=False).backward()\n"
        "optimizer.step()\n"
    )
    assert not alarms(check_command("python job.py", only=["gradients"]))


def test_a_fused_optimizer_takes_the_loss_scale_off_by_itself(check_command, tmp_path):
    """On a GPU. On a CPU it is made a plain one, which this script undoes."""
    (tmp_path / "job.py").write_text(
        "import torch\n"
        "model = torch.nn.Linear(4, 4)\n"
        "optimizer = torch.optim.AdamW(model.parameters())\n"
        "del torch.optim.Optimizer._step_supports_amp_scaling\n"
        "optimizer.param_groups[0]['fused'] = optimizer._step_supports_amp_scaling = True\n"
        "scaler = torch.amp.GradScaler('cuda')\n"
        "scaler.scale(model(torch.randn(4, 4)).square().mean()).backward()\n"
        "scaler.step(optimizer)\n"
    )
    assert not alarms(check_command("python job.py", only=["gradients", "optimizer"]))


def test_playing_the_schedule_leaves_the_loaders_workers_running(check_command, tmp_path):
    (tmp_path / "job.py").write_text(WORKERS.replace("METHOD", "fork"))
    results = check_command("python job.py", only=["lr"], deadline=20)
    assert not alarms(results) and results["lr"].schedule


@pytest.mark.slow
def test_spawned_workers_share_nothing_that_a_module_makes(check_command, tmp_path):
    (tmp_path / "job.py").write_text(WORKERS.replace("METHOD", "spawn"))
    assert not findings(check_command("python job.py", only=["randomness", "lr"]))
