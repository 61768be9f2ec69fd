"""Runs real jobs from a test, on a healthy subject or with a fault patched into its ranks."""

from shardgate_compat.protocol import Job, Judged, Plan, Setup
from shardgate_compat.worker.jobs import run_jobs

CORE = ("gradients", "loss", "clipping", "optimizer", "lr", "agreement")


def job(subject="reference", checks=CORE, *, model="miniature", world=2, seed=0, zero=None, **setup):
    """`zero` is a ZeRO stage or a whole ``zero_optimization`` section. The rest are fields of `Setup`."""
    checks = (checks,) if isinstance(checks, str) else tuple(checks)
    if zero is not None or subject in ("reference", "deepspeed"):
        section = zero if isinstance(zero, dict) else {"stage": 2 if zero is None else zero}
        setup["deepspeed"] = {"zero_optimization": section, **setup.get("deepspeed", {})}
        setup["backend"] = "deepspeed"
    elif subject == "fsdp2" or "fsdp" in setup:
        setup["backend"] = "fsdp"
    return Job(subject, model, world, checks, Setup(**{"accumulate": 2, **setup}), seed=seed)


class Patched:
    """A launcher whose ranks call `fault()` before anything else. Truth, in this process, stays healthy."""

    def __init__(self, launcher, fault):
        self.launcher, self.fault = launcher, fault

    def run(self, fn, *args, **options):
        return self.launcher.run(_after, self.fault, fn, *args, **options)


def _after(fault, fn, *args):
    fault()
    return fn(*args)


def stream(launcher, job, fault=None, **plan):
    events = run_jobs(Plan((job,), **plan), Patched(launcher, fault) if fault else launcher, {})
    return (event.result for event in events if isinstance(event, Judged))


def results(launcher, job, fault=None, **plan):
    found = list(stream(launcher, job, fault, **plan))
    assert {result.check for result in found} == set(job.checks)
    return found


def _is_clean(result):
    return result.status == "pass" and result.impact != "cost"


def first_failure(launcher, job, fault=None, **plan):
    """The first result that is no pass, or that costs. What comes after it is not run."""
    return next((r for r in stream(launcher, job, fault, **plan) if not _is_clean(r)), None)


def assert_passes(found):
    assert found
    assert [(r.check, r.variant, r.status, r.reason, r.stacks) for r in found if not _is_clean(r)] == []
