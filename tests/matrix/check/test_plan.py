"""Which jobs a request comes to, and how it is scaled down."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardgate_compat.protocol import BadInput
from shardgate_compat.protocol.catalog import CHECKS, SUBJECTS
from shardgate_matrix.check.plan import make_plan, needs_of
from shardgate_matrix.compare.drift import leading
from shardgate_matrix.config.deepspeed import BATCH_KEYS
from tests.matrix.support import EVERYTHING, planned_for, request_for, seeded

pytestmark = pytest.mark.usefixtures("empty_folder")

STAGE_2 = {"zero_optimization": {"stage": 2}}
FSDP = {"distributed_type": "FSDP", "fsdp_config": {"fsdp_version": 2}}


def subjects(planned):
    return [job.subject for job in planned.plan.jobs]


def changes(planned):
    return {change.key: change for change in planned.adjustments}


def test_a_config_of_nothing_but_logging_runs_at_deepspeeds_default_stage():
    for job in planned_for({"wandb": {"enabled": True}}).plan.jobs:
        assert "zero_optimization" not in job.setup.deepspeed


def test_a_warm_up_that_the_run_replaces_and_deepspeed_refuses_is_unchecked():
    (result,) = planned_for({"scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 0}}}).results
    assert (result.status, result.variant) == ("unchecked", "scheduler.params.warmup_num_steps")


@pytest.mark.parametrize(
    ("config", "key"),
    [
        ({"zero_optimization": {"sub_group_size": "auto"}}, "zero_optimization.sub_group_size"),
        ({"zero_optimization": {"prefetch_bucket_size": "auto"}}, "zero_optimization.prefetch_bucket_size"),
        (
            {"distributed_type": "DEEPSPEED", "deepspeed_config": {"gradient_clipping": "none"}},
            "deepspeed_config.gradient_clipping",
        ),
        (
            {
                "distributed_type": "DEEPSPEED",
                "deepspeed_config": {"deepspeed_config_file": "inner.json", "zero_stage": 2},
            },
            "deepspeed_config.zero_stage",
        ),
    ],
)
def test_what_accelerate_refuses_is_unchecked_only_where_accelerate_runs(config, key):
    Path("inner.json").write_text(json.dumps(STAGE_2))
    assert not planned_for(config, via=("reference", "deepspeed")).results
    for subject in ("accelerate", "trainer"):
        (result,) = planned_for(config, via=(subject,)).results
        assert (result.status, result.variant) == ("unchecked", key)


def test_with_no_config_every_subject_runs_on_the_defaults():
    planned = planned_for()
    assert subjects(planned) == list(SUBJECTS) and not planned.left_out and not planned.results
    for job in planned.plan.jobs:
        setup = job.setup
        assert (job.model, job.world) == (SUBJECTS[job.subject].default_model, 2)
        assert job.checks[:7] == tuple(CHECKS)[:7]
        assert job.checks[7:] == ("samples",) * (job.subject in ("accelerate", "trainer"))
        assert (setup.backend, setup.precision, setup.accumulate, setup.micro_batch) == ("ddp", "fp32", 4, 2)
        assert setup.deepspeed["zero_optimization"] == {"stage": 2}


@pytest.mark.parametrize(
    ("config", "installed", "expected"),
    [
        (STAGE_2, EVERYTHING, {"reference", "accelerate", "trainer", "deepspeed"}),
        (STAGE_2, ("torch", "transformers", "accelerate"), {"reference"}),
        (FSDP, EVERYTHING, {"fsdp2", "accelerate", "trainer"}),
        ({"distributed_type": "MULTI_GPU"}, ("torch", "accelerate"), {"ddp", "accelerate"}),
    ],
)
def test_default_subjects_fit_and_are_installed_and_the_rest_are_named(config, installed, expected):
    planned = planned_for(config, installed)
    assert set(subjects(planned)) == expected and not planned.results
    assert {each.subject for each in planned.left_out} == set(SUBJECTS) - expected


@pytest.mark.parametrize(
    ("config", "installed", "options", "reason"),
    [
        (STAGE_2, ["torch"], {"via": ("deepspeed",)}, "deepspeed is not installed. Add --with deepspeed."),
        (STAGE_2, ["torch"], {"models": ("llama",)}, "transformers is not installed"),
        (STAGE_2, ["torch"], {"settings": ("trainer.x=1",)}, "trainer.x: Only the trainer subject"),
        (STAGE_2, [], {}, "No subject"),
        ({"distributed_type": "FSDP"}, ["torch"], {}, "Version 1 runs only under accelerate"),
    ],
)
def test_what_was_asked_for_and_cannot_run_is_unchecked(config, installed, options, reason):
    results = planned_for(config, installed, **options).results
    assert results and all(result.status == "unchecked" and reason in result.reason for result in results)


def test_a_named_subject_runs_even_if_it_does_not_fit_and_says_so():
    planned = planned_for(STAGE_2, via=("ddp",))
    assert subjects(planned) == ["ddp"] and changes(planned)["backend"].kind == "not exercised"


def test_lists_multiply_and_repeats_do_not():
    options = {"via": ("ddp, fsdp2", "ddp"), "models": ("mlp,gpt2",), "worlds": ("1,3,03",)}
    plan = planned_for(**options, only=("loss,gradients",), seed=7, deadline=9).plan
    assert len({(job.subject, job.model, job.world) for job in plan.jobs}) == len(plan.jobs) == 8
    assert (plan.jobs[0].checks, plan.jobs[0].seed, plan.deadline) == (("gradients", "loss"), 7, 9)


def test_an_environment_needs_only_what_its_subjects_do():
    assert needs_of(request_for(STAGE_2), {"torch", "deepspeed"}) == ("torch", "deepspeed")
    assert set(needs_of(request_for(STAGE_2, via=("trainer",)), {"torch"})) == set(EVERYTHING)


def test_a_job_for_512_ranks_is_scaled_down_and_says_so():
    planned = planned_for(dict(zip(BATCH_KEYS, (65536, 8, 16), strict=True)))
    job = planned.plan.jobs[0]
    assert (job.world, job.setup.micro_batch, job.setup.accumulate) == (2, 4, 8)
    assert {key: change.detail for key, change in changes(planned).items()} == {
        "world size": "The job is written for 512 ranks, and ran on 2. --world sets it.",
        "train_micro_batch_size_per_gpu": "8 became 4.",
        "gradient_accumulation_steps": "16 became 8. --accumulate sets it.",
        "train_batch_size": "65536 became 64: 4 x 8 steps x 2 ranks.",
    }


@pytest.mark.parametrize(
    ("figures", "options", "expected"),
    [
        (("auto", "auto", "auto"), {}, (2, 2, 4)),
        (("auto", "auto", 1), {}, (2, 2, 1)),
        ((12, 2, "auto"), {}, (2, 2, 3)),
        ((12, "auto", 2), {}, (2, 3, 2)),
        ((12, 2, "auto"), {"worlds": ("3",)}, (3, 2, 2)),
        ((6, 2, 3), {}, (1, 2, 3)),
        ((6, 2, 3), {"worlds": ("4",), "accumulate": 32}, (4, 2, 32)),
    ],
)
def test_the_batch_triangle(figures, options, expected):
    job = planned_for(dict(zip(BATCH_KEYS, figures, strict=True)), **options).plan.jobs[0]
    assert (job.world, job.setup.micro_batch, job.setup.accumulate) == expected


def test_the_triangle_uses_the_jobs_own_process_count():
    config = {"distributed_type": "DEEPSPEED", "num_processes": 64}
    planned = planned_for(config, settings=("train_batch_size=384", "train_micro_batch_size_per_gpu=2"))
    assert planned.plan.jobs[0].setup.accumulate == 3


@seeded
@given(st.tuples(*[st.integers(1, 40)] * 3), st.tuples(*[st.booleans()] * 3), st.integers(1, 8))
def test_a_batch_figure_is_run_as_written_or_listed(factors, stated, world):
    micro, accumulate, ranks = factors
    figures = zip(BATCH_KEYS, (micro * accumulate * ranks, micro, accumulate), stated, strict=True)
    written = {key: value if is_stated else "auto" for key, value, is_stated in figures}
    planned = planned_for(written, worlds=(str(world),))
    setup = planned.plan.jobs[0].setup
    assert 1 <= setup.micro_batch <= 4 and 1 <= setup.accumulate <= 8
    run = (setup.micro_batch * setup.accumulate * world, setup.micro_batch, setup.accumulate)
    for key, value in zip(BATCH_KEYS, run, strict=True):
        if written[key] != "auto" or key != "train_batch_size":
            assert (key in changes(planned)) == (written[key] != value)


def test_auto_precision_is_fp32_and_names_the_option():
    planned = planned_for({"bf16": {"enabled": "auto"}})
    assert planned.plan.jobs[0].setup.precision == "fp32"
    assert "--precision" in changes(planned)["precision"].detail


def test_the_precision_option_overrules_the_config():
    planned = planned_for({"bf16": {"enabled": True}}, precision="fp16")
    config = planned.plan.jobs[0].setup.deepspeed
    assert (config["fp16"], config["bf16"]) == ({"enabled": True}, {"enabled": False})
    assert changes(planned)["precision"].detail == "bf16 became fp16 by --precision."


@pytest.mark.parametrize(("via", "listed"), [("trainer", True), ("deepspeed", False)])
def test_hjson_is_pointed_out_to_those_who_cannot_use_it(via, listed):
    assert ("syntax" in changes(planned_for("gradient_clipping: 1", via=(via,)))) == listed


def test_errors_in_the_options_and_the_config_come_together():
    options = {"via": ("trainr",), "only": ("",), "worlds": ("0,17,²",), "precision": "fp8", "device": "tpu"}
    with pytest.raises(BadInput, match=r"Did you mean trainer\?") as caught:
        request_for({"gradient_clipping": -1}, **options, accumulate=65, seed=-1, deadline=float("nan"))
    places = [line.split(":")[0] for line in str(caught.value).split("\n")]
    assert places == [
        *("--via", "--only", "--world", "--world", "--world", "--precision", "--device"),
        *("--accumulate", "--seed", "--deadline", "ds.json"),
    ]


@pytest.mark.parametrize("job", [{}, {"command": ("python", "-m", "train")}])
def test_all_checks_of_two_sides_include_drift(job, tmp_path):
    request = leading(request_for(only=("all",), **job), tmp_path)
    jobs = make_plan(request, EVERYTHING).plan.jobs
    assert {"drift", "gradients"} <= {check for job in jobs for check in job.checks}
