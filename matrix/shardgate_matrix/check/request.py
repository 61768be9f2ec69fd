"""From the options of ``shardgate check`` to a well-formed request, and back to a command."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from shardgate_compat.protocol import BadInput, Device, Precision, Result, Side
from shardgate_compat.protocol.catalog import CHECKS, COMMAND_CHECKS, DRIFT, LAUNCH, LORA, SUBJECTS
from shardgate_compat.protocol.imports import Footprint, footprint
from shardgate_compat.protocol.secrets import masked_command, remember
from shardgate_compat.protocol.wording import listed, shortened, suggestion
from shardgate_matrix.cells.interpreters import version_of
from shardgate_matrix.cells.locks import Lock, read_lock
from shardgate_matrix.check.command import command_errors, normalised
from shardgate_matrix.check.needs import modules_read
from shardgate_matrix.check.options import MAX_ACCUMULATE, MAX_DEADLINE, MAX_SEED, MAX_WORLD, Options
from shardgate_matrix.check.waivers import Waiver
from shardgate_matrix.config import TrainingConfig, load_config

#: The check of a result that is about the request as a whole. It has no subject, model or world size.
CONFIG_CHECK = "config"

_PRECISIONS: dict[str, Precision] = {"fp32": "fp32", "bf16": "bf16", "fp16": "fp16"}
_DEVICES: dict[str, Device] = {"cpu": "cpu", "cuda": "cuda"}


@dataclass(frozen=True)
class Request:
    """`subjects`, `models`, `worlds` and `checks` are empty where the user left the choice to us."""

    options: Options
    config: TrainingConfig
    subjects: tuple[str, ...]
    models: tuple[str, ...]
    worlds: tuple[int, ...]
    checks: tuple[str, ...]
    precision: Precision | None
    device: Device
    #: Whether the ranks are those that torchrun gave.
    torchrun: bool = False
    #: What the command imports from outside.
    modules: tuple[str, ...] = ()
    lock: Lock | None = None
    #: What ``--accept`` names.
    accepted: tuple[Waiver, ...] = ()
    #: Set for one of two runs that are compared.
    side: Side | None = None

    @property
    def compares(self) -> bool:
        """Whether the check `drift` runs."""
        is_asked = not self.checks or DRIFT in self.checks or "all" in self.options.named_checks
        return self.side is not None and is_asked


def make_request(options: Options) -> Request:
    """Raises one `BadInput` that lists everything wrong with the options and the config."""
    options = normalised(options)
    # This parses all of the project that the command imports, which can take seconds.
    found = footprint((*options.command, *options.resume), ".") if options.command else None
    _remember_secrets(options, found)
    errors = list(command_errors(options))

    def choose(option: str, values: Sequence[str], known: Mapping[str, object]) -> tuple[str, ...]:
        names = _split(option, values, errors)
        for name in names:
            if name not in known:
                hint = suggestion(name, known) or f" Choose from {listed(known)}."
                errors.append(f"{option}: {shortened(name)} is not known.{hint}")
        return names

    def require_within(option: str, value: float | None, least: int, most: int) -> None:
        if value is not None and not least <= value <= most:
            errors.append(f"{option}: {shortened(str(value))} is not from {least} to {most}.")

    subjects = choose("--via", options.via, {**SUBJECTS, LAUNCH: None})
    own, other = (COMMAND_CHECKS, CHECKS) if options.command else (CHECKS, COMMAND_CHECKS)
    checks = choose("--only", options.only, {**own, **other, DRIFT: None, "all": None})
    if options.command and "all" in checks:
        checks = ()  # It has all of its checks anyway, and one that is named must apply.
    for name in checks:
        if name in other and name not in own:
            kind = "a config, and not of a command" if options.command else "a command. Put one after --"
            errors.append(f"--only: {name} is a check of {kind}.")
    accepted = tuple(_accepted(word, errors) for word in _split("--accept", options.accept, errors))
    models = _split("--model", options.models, errors)
    if options.lora:
        models = tuple(dict.fromkeys(name.removesuffix(LORA) + LORA for name in models or ["llama"]))
    worlds = []
    for word in _split("--world", options.worlds, errors):
        if re.fullmatch("[0-9]{1,9}", word) and 1 <= int(word) <= MAX_WORLD:
            worlds.append(int(word))
        else:
            errors.append(f"--world: {shortened(word)} is not a number of ranks from 1 to {MAX_WORLD}.")
    for option, value, known in (
        ("--precision", options.precision, _PRECISIONS),
        ("--device", options.device, _DEVICES),
    ):
        if value is not None and value not in known:
            errors.append(f"{option}: {shortened(value)} is not {listed(known, 'or')}.")
    require_within("--accumulate", options.accumulate, 1, MAX_ACCUMULATE)
    require_within("--seed", options.seed, 0, MAX_SEED)
    require_within("--deadline", options.deadline, 1, MAX_DEADLINE)
    if options.total_deadline:
        require_within("--total-deadline", options.total_deadline.seconds, 1, MAX_DEADLINE)
    try:
        config = load_config(None) if options.command else load_config(options.config, options.settings)
        lock = read_lock(options.lock, version_of(options.python)) if options.lock else None
    except BadInput as error:
        errors.append(str(error))
    if errors:
        raise BadInput("\n".join(errors))
    return Request(
        options,
        config,
        subjects,
        models,
        tuple(dict.fromkeys(worlds)),
        tuple(name for name in (*own, DRIFT) if name in checks or ("all" in checks and name in own)),
        _PRECISIONS.get(options.precision or ""),
        _DEVICES[options.device],
        modules=modules_read(found) if found else (),
        lock=lock,
        accepted=accepted,
    )


def _remember_secrets(options: Options, found: Footprint | None) -> None:
    """A project's declaration gives options too, so the command line is not enough."""
    files = [*filter(None, (options.config, options.lock)), *(found.files if found else ())]
    remember([*options.command, *options.resume, *options.settings, *options.requirements], files)


def _split(option: str, values: Sequence[str], errors: list[str]) -> tuple[str, ...]:
    words = [word.strip() for value in values for word in value.split(",") if word.strip()]
    if values and not words:
        # An empty shell variable must not quietly widen or change what is checked.
        errors.append(f"{option}: is empty.")
    return tuple(dict.fromkeys(words))


def _accepted(word: str, errors: list[str]) -> Waiver:
    check, colon, cause = (part.strip() for part in word.partition(":"))
    known = [*CHECKS | COMMAND_CHECKS, DRIFT, CONFIG_CHECK]
    if check not in known:
        hint = suggestion(check, known) or f" Choose from {listed(known)}."
        errors.append(f"--accept: {shortened(check or word)} is not a check.{hint}")
    elif colon and not re.fullmatch(r"[\w.-]+", cause):
        errors.append(f"--accept: {shortened(word)} is not CHECK, CHECK:CAUSE or CHECK:unchecked.")
    return Waiver(place=f"--accept {word}", checks=(check,), cause=cause)


def narrowed(request: Request, like: Sequence[Result]) -> Request:
    """Only what gave the results `like`, or everything if there are none."""
    if not like:
        return request
    subjects, models, worlds, checks = (
        tuple(dict.fromkeys(getattr(result, name) for result in like))
        for name in ("subject", "model", "world", "check")
    )
    if request.options.command:
        return replace(request, worlds=worlds if request.worlds else (), checks=checks)
    # Left to the default, each subject keeps its own model.
    models = models if request.models else ()
    return replace(request, subjects=subjects, models=models, worlds=worlds, checks=checks)


def repeat_command(options: Options, results: Sequence[Result]) -> str:
    """A shell command that runs again what gave these results, from the same working directory.

    Empty for a change, which only the comparison that found it shows again.
    """
    if {result.check for result in results} == {DRIFT}:
        return ""

    def joined(values: Iterable[object]) -> tuple[str]:
        return (",".join(dict.fromkeys(map(str, values))),)

    if options.command:
        worlds = joined(result.world for result in results) if options.worlds else ()
        return _command(replace(options, worlds=worlds, only=joined(result.check for result in results)))
    return _command(
        replace(
            options,
            via=joined(result.subject for result in results),
            models=joined(result.model for result in results),
            worlds=joined(result.world for result in results),
            only=joined(result.check for result in results),
        )
    )


def _command(options: Options) -> str:
    words = ["shardgate", "watch" if options.is_watched else "check"]
    if options.config is not None:
        name = str(options.config)
        words.append(f"./{name}" if name.startswith("-") else name)
    default = Options()
    for flag, name in (
        ("--via", "via"),
        ("--model", "models"),
        ("--world", "worlds"),
        ("--only", "only"),
        ("--accumulate", "accumulate"),
        ("--precision", "precision"),
        ("--set", "settings"),
        ("--device", "device"),
        ("--with", "requirements"),
        ("--lock", "lock"),
        ("--python", "python"),
        ("--seed", "seed"),
        ("--deadline", "deadline"),
    ):
        value = getattr(options, name)
        if value != getattr(default, name):
            for item in value if isinstance(value, tuple) else (value,):
                words += [flag, f"{item:g}" if isinstance(item, float) else str(item)]
    switches = {"--strict": options.strict, "--lora": options.lora, "--unprotected": options.unprotected}
    words += (flag for flag, is_set in switches.items() if is_set)
    if options.resume:
        words += ["--resume-args", masked_command(options.resume)]
    return masked_command([*words, "--", *options.command] if options.command else words)
