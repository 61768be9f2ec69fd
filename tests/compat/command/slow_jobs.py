"""Jobs that are too slow for every run of the tests, such as TRL's less usual trainers: nox -s slow_jobs."""

import pytest

from shardgate_compat.hunt.messages import JOB_SCRIPT
from tests.compat.command.mistakes import LORA
from tests.compat.command.running import alarms


@pytest.fixture
def check_job(check_command, tmp_path):
    def check(job, only, accumulate=1, **arguments):
        settings = {"job": job, "accumulate": accumulate} | {f"args.{k}": v for k, v in arguments.items()}
        (tmp_path / "job.py").write_text(JOB_SCRIPT.read_text().replace("Any] = {}", f"Any] = {settings}"))
        return check_command("python job.py", only=only)

    return check


@pytest.mark.parametrize(("accumulate", "status"), [(1, "pass"), (2, "fault")])
def test_gold_is_held_to_a_mean_over_the_steps_tokens(check_job, accumulate, status):
    found = check_job("gold", ["gradients"], accumulate, lmbda=0.0)["gradients"]
    assert (found.status, found.scale) == (status, pytest.approx(1 / accumulate, rel=1e-3))


def test_a_right_loss_is_not_blamed_for_a_gradient_that_is_too_large(check_job):
    found = check_job("online_dpo", ["gradients", "loss"], 2)
    assert (found["gradients"].status, found["gradients"].scale) == ("fault", pytest.approx(2, rel=1e-3))
    assert found["loss"].status == "pass"


def test_a_reference_model_moves_before_the_job_is_broken_off(check_job):
    found = check_job("dpo", ["resume"], sync_ref_model=True)["resume"]
    assert (found.status, found.cause) == ("fault", "values")


def test_a_resumed_run_that_takes_no_step_is_a_fault(check_job):
    found = check_job("iw_opd", ["resume"], 4, num_train_epochs=1)["resume"]
    assert (found.status, found.cause) == ("fault", "data")
    assert "without a step" in found.reason


def test_grpo_is_resumed_in_a_later_epoch_if_it_has_one(check_job):
    found = check_job("grpo", ["resume"], num_generations=2, num_train_epochs=2)["resume"]
    assert (found.status, found.cause) == ("fault", "data")


def test_grpo_is_not_broken_off_inside_a_batch_of_generations(check_job):
    assert not alarms(check_job("grpo", ["resume"], num_generations=2, num_train_epochs=1, num_iterations=4))


def test_an_adapter_that_is_not_averaged_is_not_blamed_on_tensor_parallelism(check_command):
    command = "torchrun --nproc-per-node 4 planned.py transformers fsdp=2 tp=2"
    found = check_command(command, only=["gradients"], edits=[LORA])["gradients"]
    assert found.cause == "missing-rank" and "data-parallel ranks" in found.reason
