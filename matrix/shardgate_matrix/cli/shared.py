"""The options that several commands take, and what ``--json`` does."""

import functools
import inspect
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from datetime import datetime, timezone
from pathlib import Path
from typing import Annotated, Any, TextIO

from typer import Argument, Option

from shardgate_compat.protocol import BadInput, Plan, Status
from shardgate_compat.protocol.catalog import CHECKS, COMMAND_CHECKS, LAUNCH, MINIATURES, SUBJECTS
from shardgate_compat.protocol.wording import shortened
from shardgate_matrix.check.command import is_script, words_of
from shardgate_matrix.check.options import MAX_ACCUMULATE, MAX_WORLD, Options, TotalDeadline
from shardgate_matrix.common.files import json_text, require_writable, write_atomic
from shardgate_matrix.common.terminal import Line, emit, show, width_of


def _option(name: str, metavar: str, text: str) -> Any:
    return Option(name, metavar=metavar, help=text, show_default=False)


_Many = list[str] | None

ConfigFile = Annotated[
    Path | None,
    Argument(metavar="CONFIG", help="A DeepSpeed JSON or an accelerate YAML.", show_default=False),
]
ScriptOrConfig = Annotated[
    Path | None,
    Argument(
        metavar="[SCRIPT | CONFIG | -- COMMAND]",
        help="A training script, a DeepSpeed JSON, an accelerate YAML, or the command that starts your job.",
        show_default=False,
    ),
]
Place = Annotated[
    Path | None,
    Option("--project", metavar="PATH", help="A pyproject.toml or its folder. Default: the nearest."),
]
Until = Annotated[
    str | None,
    Option("--until", metavar="TIME", help="Ignore releases after this time: 2025-06-30T12:00:00Z."),
]
Requirements = Annotated[
    _Many,
    _option("--with", "REQUIREMENT", "Check in an environment built with this, such as deepspeed==0.18.9."),
]
LockFile = Annotated[
    Path | None,
    _option(
        "--lock", "FILE", "Take the versions from a uv.lock, pylock.toml, poetry.lock or requirements file."
    ),
]
Python = Annotated[
    str | None, _option("--python", "X.Y|PATH", "Check on this Python, or in its environment.")
]
JsonFile = Annotated[Path | None, _option("--json", "FILE", "Also write the results as JSON. - is stdout.")]
Html = Annotated[Path | None, Option("--html", metavar="FILE", help="Write a page that needs no network.")]
Markdown = Annotated[
    Path | None,
    Option("--markdown", metavar="FILE", help="Write Markdown for a pull request or a job summary."),
]
Junit = Annotated[Path | None, Option("--junit", metavar="FILE", help="Write JUnit XML.")]
Strict = Annotated[bool, Option("--strict", help="Count warnings as faults.")]
Accept = Annotated[
    _Many,
    _option(
        "--accept", "CHECK[:CAUSE],..", "A finding that is intended, or CHECK:unchecked. It is still shown."
    ),
]
Verbose = Annotated[bool, Option("--verbose", help="Show all that ran and was changed, and whole stacks.")]

STDOUT = Path("-")

#: How each field of `Options` is typed, but for the config: commands differ in how they take that.
_CHECK_OPTIONS: dict[str, Any] = {
    "via": Annotated[
        _Many,
        _option(
            "--via",
            "SUBJECT,..",
            f"{', '.join(SUBJECTS)}, {LAUNCH}. Default: all that fit and are installed.",
        ),
    ],
    "models": Annotated[
        _Many,
        _option(
            "--model",
            "M,..",
            f"{', '.join(MINIATURES)}, a transformers model type or class, a hub id, a folder "
            "or module:factory.",
        ),
    ],
    "lora": Annotated[bool, Option("--lora", help="Wrap each --model, or llama, in LoRA. Needs peft.")],
    "worlds": Annotated[
        _Many,
        _option(
            "--world", "N,..", f"Numbers of ranks, up to {MAX_WORLD}. Default: 2, or 1 for a one-process job."
        ),
    ],
    "accumulate": Annotated[
        int | None,
        _option(
            "--accumulate", "N", f"Micro-batches a step, up to {MAX_ACCUMULATE}. Default: the config's, or 4."
        ),
    ],
    "precision": Annotated[
        str | None, _option("--precision", "fp32|bf16|fp16", "Default: the config's, or fp32.")
    ],
    "settings": Annotated[
        _Many,
        _option(
            "--set",
            "KEY=VALUE",
            "Change a config key by its dotted path, or a Trainer argument: trainer.NAME.",
        ),
    ],
    "device": Annotated[str, _option("--device", "cpu|cuda", "Default: cpu.")],
    "only": Annotated[
        _Many,
        _option(
            "--only", "CHECK,..", f"{', '.join(CHECKS | COMMAND_CHECKS)}, or all. Default: those that apply."
        ),
    ],
    "requirements": Requirements,
    "lock": LockFile,
    "python": Python,
    "seed": Annotated[int, _option("--seed", "N", "Draws the weights and samples. Default: 0.")],
    "deadline": Annotated[
        float | None,
        _option(
            "--deadline", "SECONDS", f"When a launch of ranks counts as hung. Default: {Plan.deadline:g}."
        ),
    ],
    "strict": Strict,
    "unprotected": Annotated[
        bool, Option("--unprotected", help="Run a command although this machine cannot protect your files.")
    ],
}


#: `cli.main` passes the words after ``--`` on as this option.
COMMAND_OPTION = "--command"
_COMMAND_OPTIONS: dict[str, Any] = {
    "command": Annotated[str | None, Option(COMMAND_OPTION, hidden=True)],
    "resume": Annotated[
        str | None,
        _option("--resume-args", "ARGS", "What makes your own loop resume, if that is not found."),
    ],
    "total_deadline": Annotated[
        float | None,
        _option("--total-deadline", "SECONDS", "Stop then, with no pass. Builds do not count."),
    ],
}


def takes_a_command(command: Callable[..., Status]) -> Callable[..., Status]:
    """As `takes_check_options`, and a script or ``-- COMMAND`` may stand in place of the config."""

    @functools.wraps(command)
    def run(options: Options, **given: Any) -> Status:
        typed, resume = given.pop("command"), given.pop("resume")
        if typed is not None:
            options = replace(options, command=words_of(typed, "The command after --"))
        elif is_script(script := str(options.config)):
            options = replace(options, config=None, command=(f"./{script}" if script[0] == "-" else script,))
        require_apart(options, [path for name, path in given.items() if name != "config"])
        if resume is not None:
            options = replace(options, resume=words_of(resume, "--resume-args"))
        if (seconds := given.pop("total_deadline")) is not None:
            options = replace(options, total_deadline=TotalDeadline(seconds))
        return command(options, **given)

    more = (
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=kind)
        for name, kind in _COMMAND_OPTIONS.items()
    )
    run.__signature__ = inspect.Signature([*inspect.signature(command).parameters.values(), *more])  # type: ignore[attr-defined]
    return takes_check_options(run)


def require_apart(options: Options, outputs: Iterable[object]) -> None:
    named = {os.path.realpath(word.rpartition("=")[2]) for word in (*options.command, str(options.lock))}
    for path in outputs:
        if isinstance(path, Path) and os.path.realpath(path) in named:
            raise BadInput(f"{path}: is a part of what is checked. Write the results to another file.")


def takes_check_options(command: Callable[..., Status]) -> Callable[..., Status]:
    """Add the options of ``check`` to a command, whose first parameter receives them as `Options`.

    Its parameter ``config`` declares the config, and goes into the options too.
    """
    defaults = Options()
    parameters = list(inspect.signature(command).parameters.values())[1:]
    for name, kind in _CHECK_OPTIONS.items():
        default = None if (value := getattr(defaults, name)) == () else value
        parameters.append(
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=kind)
        )

    @functools.wraps(command)
    def run(**given: Any) -> Status:
        typed = {name: given.pop(name) for name in _CHECK_OPTIONS}
        fields: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value
            for name, value in typed.items()
            if value is not None
        }
        return command(Options(given["config"], **fields), **given)

    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def accepting(options: Options, accept: list[str] | None) -> Options:
    """With what ``--accept`` names, and with the project's waivers."""
    from shardgate_matrix.gate.policy import waivers_here

    return replace(options, accept=tuple(accept or ()), waivers=waivers_here())


def prepare_files(config: Path | None = None, **asked: Path | None) -> dict[str, Path]:
    """The file of each format that has one. A bad one is refused now, and not after the run."""
    files = {name: path for name, path in asked.items() if path is not None}
    owners: dict[str, str] = {}
    for name, path in files.items():
        if path != STDOUT:
            require_writable(path)
        if config is not None and path.exists() and config.exists() and path.samefile(config):
            raise BadInput(f"--{name}: {path} is the config. Name another file.")
        if path.name == "pyproject.toml":
            raise BadInput(f"--{name}: {path} is a project's own file. Name another.")
        if (owner := owners.setdefault(os.path.realpath(path), name)) != name:
            raise BadInput(f"--{owner} and --{name} both name {path}. Give each a file of its own.")
    return files


def text_stream(files: Mapping[str, Path]) -> TextIO:
    return sys.stderr if STDOUT in files.values() else sys.stdout


def write_files(files: Mapping[str, Path], text_of: Callable[[str], str]) -> None:
    """No file is lost because another cannot be written."""
    errors = []
    for name, path in files.items():
        try:
            emit(text_of(name), sys.stdout) if path == STDOUT else write_atomic(path, text_of(name))
        except BadInput as error:
            errors.append(str(error))
    if errors:
        raise BadInput("\n".join(errors))


def publish(
    render: Callable[[int], Iterable[Line]],
    files: Mapping[str, Path],
    data: dict[str, Any],
    stream: TextIO | None = None,
    **formats: Callable[[], str],
) -> None:
    """Give the results as text of the right width, and as files. Neither is lost because the other fails."""
    stream = stream or text_stream(files)
    try:
        show(render(width_of(stream)), stream)
    finally:
        write_files(files, lambda name: json_text(data) if name == "json" else formats[name]())


def moment_of(text: str | None) -> datetime | None:
    """What ``--until`` names, in UTC."""
    if text is None:
        return None
    try:
        moment = datetime.fromisoformat(text.removesuffix("Z"))
    except ValueError:
        raise BadInput(f"--until: {shortened(text)} is not a time such as 2025-06-30T12:00:00Z.") from None
    return moment.astimezone(timezone.utc) if moment.tzinfo else moment.replace(tzinfo=timezone.utc)
