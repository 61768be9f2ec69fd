"""Sessions that are too slow for every commit, or need an environment of their own: `./run nox --list`."""

import sys

import nox

from shardgate_matrix.nox_sessions import add_cell_sessions

nox.options.error_on_missing_interpreters = True
nox.options.error_on_external_run = True
nox.options.default_venv_backend = "uv|virtualenv"
nox.options.sessions = ["tests"]

#: What Python is given in each session, and what the session is for.
SCRIPTS = {
    "benchmark_audit": ("benchmarks/audit.py", "An audit beside a collection, and merging a million tests."),
    "benchmark_check": ("benchmarks/check_time.py", "One check beside the imports that it needs."),
    "benchmark_command": ("-m benchmarks.command", "The check of a TRL job beside one launch of it."),
    "benchmark_drift": ("-m benchmarks.drift", "upgrade with and without drift, and diff beside a check."),
    "benchmark_everyday": ("benchmarks/everyday.py", "The commands that do not train, on two projects."),
    "benchmark_matrix": ("benchmarks/matrix.py", "A cell beside plain tox with pip and torchrun."),
    "benchmark_memory": ("-m benchmarks.memory", "The memory of a check beside that of the plain job."),
    "benchmark_pipeline": ("-m benchmarks.pipeline", "The engine's pipeline beside DeepSpeed's and torch's."),
    "benchmark_plugin": ("benchmarks/plugin.py", "The pytest plugin beside torch's MultiProcessTestCase."),
    "benchmark_watch": ("-m benchmarks.watch", "A watched job beside the plain one, and 1,024 ranks."),
    "benchmark_zero": ("-m benchmarks.zero", "The engine beside DeepSpeed, FSDP2 and DDP."),
    "browser": ("-m pytest tests/browser/page.py", "The report in Chromium, which must be on PATH."),
    "engine_proofs": ("-m pytest -rP tests/engine/proofs.py", "distilgpt2, and two hosts. Needs root."),
    "hunt": ("sweeps/hunt.py", "Ten minutes of hunting on DeepSpeed, and on the engine."),
    "hunt_jobs": ("-m shardgate_matrix hunt --jobs --seconds 3600", "An hour among fine-tuning jobs."),
    "slow_jobs": ("-m pytest tests/compat/command/slow_jobs.py", "Commands that are too slow for the tests."),
    "sweep_audit": ("sweeps/audit.py", "The prediction for a suite against a real run. Takes its folder."),
    "sweep_bump": ("sweeps/bump.py", "bump check on every release tag. Takes a clone."),
    "sweep_classes": ("-m sweeps.classes", "Every model class of transformers under Trainer. It resumes."),
    "sweep_commands": ("-m sweeps.commands", "Over 100 healthy commands, none of which may raise an alarm."),
    "sweep_drift": ("-m sweeps.drift.itself", "Each healthy command against itself, with no change found."),
    "sweep_drift_classes": ("-m sweeps.drift.classes", "100 model classes between two releases."),
    "sweep_drift_pairs": ("-m sweeps.drift.pairs", "Sides that differ and compute the same thing."),
    "sweep_drift_reports": ("-m sweeps.drift.reports", "upgrade over changes from public reports."),
    "sweep_healthy": ("sweeps/healthy.py", "200 healthy runs, none of which may raise an alarm."),
    "sweep_history": ("sweeps/history.py", "upgrade and bisect over real releases, against known answers."),
    "sweep_hosts": ("sweeps/hosts.py", "The checks across two network namespaces. Needs root and iproute2."),
    "sweep_interrupts": ("sweeps/interrupts.py", "Checks and matrix runs, stopped at random moments."),
    "sweep_pull_request": ("-m sweeps.pull_request", "upgrade --base on real dependency pull requests."),
    "sweep_known_scripts": ("sweeps/known_scripts.py", "Scripts with real faults, on bad and good releases."),
    "sweep_regressions": ("sweeps/regressions.py", "Every known fault on a bad and a good release."),
    "sweep_repositories": (
        "-m sweeps.repositories",
        "Public repositories as typed. Takes a folder of clones.",
    ),
    "sweep_watch": ("-m sweeps.watch", "Healthy jobs and late faults under watch, also on two hosts."),
    "sweep_workflow": ("-m sweeps.workflow", "The steps of the GitHub Actions example and of the action."),
    "sweep_seeded": ("-m sweeps.seeded", "Faults seeded in the engine, all of which must be caught."),
}


def install(session: nox.Session) -> None:
    """Install shardgate, editable, with the pinned libraries and the tools.

    Unlike `session.install`, this follows pip's settings and prefers a CPU torch.
    """
    # torch's test classes import expecttest, and the suites of accelerate and transformers parameterized.
    wanted = ["--editable", ".[all]", "--group=test", "--group=tasks", "expecttest", "parameterized"]
    session.run_install("python", "run", "install", f"{session.bin}/python", *wanted)


def add_script(name: str, arguments: str, purpose: str) -> None:
    def run(session: nox.Session) -> None:
        install(session)
        session.run("python", *arguments.split(), *session.posargs)

    run.__doc__ = purpose
    nox.session(name=name)(run)


@nox.session
def tests(session: nox.Session) -> None:
    """The tests, in a fresh environment. Add `--force-python 3.10` for another Python."""
    install(session)
    session.run("pytest", "--numprocesses", "auto", "--dist", "worksteal", *session.posargs)


@nox.session
def engine_sweep(session: nox.Session) -> None:
    """The engine's tests with 4 times the examples, 1,000 steps, and a kill at every point of a save."""
    install(session)
    session.run("pytest", "-rP", *(session.posargs or ["tests/engine"]), env={"SHARDGATE_ENGINE_SWEEP": "1"})


@nox.session
def gpu(session: nox.Session) -> None:
    """All that a machine with GPUs can show. Takes the machine's profile, such as 1xH100."""
    if not session.posargs:
        session.error("Name this machine: ./run nox -s gpu -- 1xH100")
    # Unlike the other sessions, this one wants PyPI's torch, which has CUDA.
    session.install("--editable", ".[all]", "--group=test", "parameterized")
    session.run("python", "sweeps/audit.py", "--profile", *session.posargs)
    session.run("python", "-m", "sweeps.gpu")
    session.run("python", "-m", "sweeps.watch", "--device", "cuda")
    session.run("python", "-m", "benchmarks.watch", "steps", "--device", "cuda")
    session.run("python", "-m", "benchmarks.zero", "small", "larger", "--device", "cuda")


@nox.session(python=False)
def workflow(session: nox.Session) -> None:
    """The GitHub Actions examples under actionlint, which must be on PATH."""
    session.run(
        "actionlint", "examples/github/shardgate.yml", "examples/github/dependencies.yml", external=True
    )


@nox.session(python=False)
def gate(session: nox.Session) -> None:
    """Whether shardgate itself may be released."""
    session.run(sys.executable, "-m", "shardgate_matrix", "gate", *session.posargs, external=True)


for name, script in SCRIPTS.items():
    add_script(name, *script)
add_cell_sessions()
