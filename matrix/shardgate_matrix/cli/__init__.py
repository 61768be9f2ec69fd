"""The ``shardgate`` command. A command's file imports what does the work only when it runs."""

from __future__ import annotations

import contextlib
import functools
import gc
import importlib
import io
import shlex
import signal
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from shardgate_compat.protocol import BadInput, Status
from shardgate_compat.protocol.secrets import forget, remember
from shardgate_matrix.common.terminal import say

__all__ = ["main"]

#: Each is a module here. Its function ``command`` returns a verdict, or else the exit status itself.
#: A module with subcommands has instead ``COMMANDS``, their functions by name, and ``HELP``.
_TAKE_A_COMMAND = ("check", "watch", "upgrade", "diff", "bisect")
_OTHERS = ("hunt", "init", "validate", "schema", "matrix", "audit", "bump", "gate", "report", "cache")
_COMMANDS = (*_TAKE_A_COMMAND, *_OTHERS)
_BAD_INPUT = 2
_INTERNAL_ERROR = 70
_INTERRUPTED = 128 + signal.SIGINT
#: At Python's own 700, a command that reads a large project spends half its time looking for garbage.
_OBJECTS_BETWEEN_COLLECTIONS = 100_000


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command line and return its exit status."""
    previous, thresholds = signal.signal(signal.SIGTERM, _terminate), gc.get_threshold()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        return _guarded(arguments)
    finally:
        gc.set_threshold(*thresholds)
        # A handler that the command put in its place is meant to last until the process ends.
        if signal.getsignal(signal.SIGTERM) is _terminate:
            signal.signal(signal.SIGTERM, previous)


def _terminate(number: int, _frame: object) -> NoReturn:
    # Unwinding stops the worker and removes what is half written, as it does after Ctrl-C.
    raise SystemExit(128 + number)


def _guarded(arguments: Sequence[str] | None) -> int:
    """Python exits with 1 on an exception, and 1 must only ever mean a fault."""
    try:
        return _dispatch(arguments)
    except KeyboardInterrupt:
        say("Interrupted.")
        return _INTERRUPTED
    except BadInput as error:
        say(str(error))
        return _BAD_INPUT
    except Exception:
        import traceback

        say(f"{traceback.format_exc()}shardgate itself failed. This says nothing about your training.")
        return _INTERNAL_ERROR


def _dispatch(arguments: Sequence[str] | None) -> int:
    import typer

    arguments = sys.argv[1:] if arguments is None else arguments
    forget()
    remember(arguments)
    chosen: list[Callable[[], Status | int]] = []
    app = typer.Typer(
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )

    @app.callback(no_args_is_help=True)
    def shardgate(
        version: bool = typer.Option(
            False, "--version", is_eager=True, callback=_print_version, help="Print the version."
        ),
    ) -> None:
        """Does your training job compute the right thing, and will it after an upgrade?"""

    # To set up a command's options takes time, so only --help and a mistyped name get all of them.
    for name in arguments[:1] if arguments and arguments[0] in _COMMANDS else _COMMANDS:
        module = importlib.import_module(f"{__name__}.{name}")
        if hasattr(module, "COMMANDS"):
            group = typer.Typer(help=module.HELP, no_args_is_help=True, rich_markup_mode=None)
            for inner, command in module.COMMANDS.items():
                group.command(inner)(_deferred(command, chosen))
            app.add_typer(group, name=name)
        else:
            app.command(name)(_deferred(module.command, chosen))
    status, complaint = _INTERNAL_ERROR, io.StringIO()
    try:
        # The parser quotes the words that it cannot place.
        with contextlib.redirect_stderr(complaint):
            app(args=_with_command(arguments), prog_name="shardgate")
    except SystemExit as stop:
        status = _status_of(stop)
    if complaint.getvalue():
        say(complaint.getvalue().rstrip("\n"))
    try:
        outcome = chosen[0]() if chosen else status
    except SystemExit as stop:
        return _status_of(stop)
    if isinstance(outcome, int):
        return outcome
    from shardgate_matrix.check.report import EXIT_STATUS

    return EXIT_STATUS[outcome]


def _status_of(stop: SystemExit) -> int:
    return stop.code if isinstance(stop.code, int) else _INTERNAL_ERROR


def _with_command(arguments: Sequence[str]) -> list[str]:
    """The parser would mix the words after ``--`` with the other arguments, so they become one option."""
    from shardgate_matrix.check.command import is_command
    from shardgate_matrix.cli.shared import COMMAND_OPTION

    if "--" in arguments and arguments[0] in _TAKE_A_COMMAND:
        at = arguments.index("--")
        if is_command(words := arguments[at + 1 :]) or arguments[0] == "watch":
            return [arguments[0], f"{COMMAND_OPTION}={shlex.join(words)}", *arguments[1:at]]
    return list(arguments)


def _deferred(command: Callable[..., Any], chosen: list[Callable[[], Any]]) -> Callable[..., None]:
    """For the parser to call. The command itself runs once the parser is done."""

    @functools.wraps(command)
    def choose(**options: Any) -> None:
        chosen.append(functools.partial(command, **options))

    return choose


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"shardgate {version('shardgate')}")
        raise SystemExit(0)
