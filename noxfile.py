"""Sessions that are too slow for every commit, or need an environment of their own: `./run nox --list`."""

import nox

nox.options.error_on_missing_interpreters = True
nox.options.error_on_external_run = True
nox.options.default_venv_backend = "uv|virtualenv"
nox.options.sessions = ["tests"]


def install(session: nox.Session, *more: str) -> None:
    """Install shardgate, editable, with the pinned libraries, the test tools and `more`.

    Unlike `session.install`, this follows pip's settings and prefers a CPU torch.
    """
    python = f"{session.bin}/python"
    session.run_install("python", "run", "install", python, "--editable", ".[all]", "--group", "test", *more)


@nox.session
def tests(session: nox.Session) -> None:
    """The tests, in a fresh environment. Add `--force-python 3.10` for another Python."""
    install(session)
    session.run("pytest", "--numprocesses", "auto", "--dist", "worksteal", *session.posargs)


@nox.session
def benchmark_plugin(session: nox.Session) -> None:
    """Two-rank tests under the pytest plugin and under torch's MultiProcessTestCase. Takes six minutes."""
    install(session, "expecttest")  # torch's test classes import it
    session.run("python", "benchmarks/plugin.py", *session.posargs)


@nox.session
def engine_sweep(session: nox.Session) -> None:
    """The engine's tests with 4 times the examples, 1,000 steps, and a kill at every point of a save."""
    install(session)
    session.run("pytest", "-rP", *(session.posargs or ["tests/engine"]), env={"SHARDGATE_ENGINE_SWEEP": "1"})


@nox.session
def engine_proofs(session: nox.Session) -> None:
    """Pretrained distilgpt2 against DeepSpeed, the examples, and two network namespaces (needs root)."""
    install(session)
    session.run("pytest", "-rP", "tests/engine/proofs.py", *session.posargs)


@nox.session
def sweep_history(session: nox.Session) -> None:
    """upgrade and bisect over real releases of transformers and DeepSpeed, against the known answers."""
    install(session)
    session.run("python", "sweeps/history.py", *session.posargs)


@nox.session
def sweep_hosts(session: nox.Session) -> None:
    """The checks under torchrun across two network namespaces. Needs root and iproute2."""
    install(session)
    session.run("python", "sweeps/hosts.py", *session.posargs)


@nox.session
def hunt(session: nox.Session) -> None:
    """Ten minutes of `shardgate hunt` on DeepSpeed, which must find two faults, and on our engine."""
    install(session)
    session.run("python", "sweeps/hunt.py", *session.posargs)


@nox.session
def sweep_regressions(session: nox.Session) -> None:
    """Every known fault on a real release that has it and one that does not. Downloads torch 2.3.0."""
    install(session)
    session.run("python", "sweeps/regressions.py", *session.posargs)


@nox.session
def sweep_healthy(session: nox.Session) -> None:
    """200 healthy runs, none of which may raise an alarm."""
    install(session)
    session.run("python", "sweeps/healthy.py", *session.posargs)
