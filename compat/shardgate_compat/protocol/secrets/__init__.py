"""Keeps secrets out of all that shardgate prints or writes. Imports no torch.

A secret is masked in two ways. Text may give it away, by a name or a shape (`finding`). Or this process
knows its value, from where the job gets it (`places`), and then masks it wherever it stands, even in part.
Text is masked before it is shortened, wrapped or escaped, and masking it again changes nothing.
"""

from __future__ import annotations

import functools
import json
import os
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from shardgate_compat.protocol.secrets import places
from shardgate_compat.protocol.secrets.finding import Span, spans_in, spans_in_words
from shardgate_compat.protocol.secrets.names import is_opaque, is_secret, is_wording

__all__ = [
    "forget",
    "masked",
    "masked_command",
    "masked_data",
    "masked_words",
    "remember",
    "without_known",
]

MASK = "****"
#: A shorter value would be found in all sorts of text. It is masked only after its name.
_SHORTEST = 6
#: A value that was cut is known by this many characters of its start or end, or twice as many of its middle.
_PIECE = 8
#: Fields of JSON that hold only our own words and figures, on which programs rely.
_OUR_FIELDS = ("status", "check", "subject", "cause", "impact", "device", "commit", "time")


class _Known:
    """Values, and their pieces by which they are looked for."""

    def __init__(self) -> None:
        self._pieces: dict[str, set[tuple[str, int]]] = {}

    def add(self, secrets: Iterable[str]) -> None:
        for value in {form for secret in secrets for form in _forms(secret) if len(form) >= _SHORTEST}:
            last = max(len(value) - _PIECE, 0)
            for offset in (*range(0, last, _PIECE), last):
                piece = value[offset : offset + _PIECE]
                self._pieces[piece] = self._pieces.get(piece, set()) | {(value, offset)}

    def spans_in(self, text: str) -> Iterator[Span]:
        for piece in [piece for piece in list(self._pieces) if piece in text]:
            for found in re.finditer(re.escape(piece), text):
                for value, offset in self._pieces[piece]:
                    yield from _match(text, found.start(), value, offset)


def _forms(secret: str) -> Iterator[str]:
    """As a script may print it. Of a URL's login, that is also the password alone."""
    secret = secret.strip().strip("\"'")
    user, _, password = secret.partition(":")
    for value in (secret, password, user if is_opaque(user) else ""):
        if MASK not in value:
            yield from (value, repr(value)[1:-1], json.dumps(value)[1:-1])
            yield from (quote(value, safe="", errors="replace"), unquote(value))


def _match(text: str, at: int, value: str, offset: int) -> Iterator[Span]:
    """As much of `value` as stands around `at`, which is where its `offset` was found, if that is enough."""
    before = _alike(text[max(at - offset, 0) : at][::-1], value[:offset][::-1])
    after = _alike(text[at : at + len(value) - offset], value[offset:])
    start, end = at - before, at + after
    if end - start >= 2 * _PIECE:
        is_enough = True
    elif is_wording(text[start:end]):
        # A password such as "train" is no secret within a longer name or a path.
        is_within = re.match(r"[\w/]", text[start - 1 : start]) or re.match(r"\.?[\w/]", text[end : end + 2])
        is_enough = end - start == len(value) and not is_within
    else:
        is_enough = before == offset or offset + after == len(value)
    if is_enough:
        yield start, end


def _alike(one: str, other: str) -> int:
    """How many of their first characters are the same."""
    return len(os.path.commonprefix([one, other]))  # noqa: RUF071 - They are no paths.


@functools.cache
def _known() -> _Known:
    """One for the process, since any text may reach any output."""
    known = _Known()
    known.add([*places.in_variables(os.environ), *places.in_logins()])
    return known


def remember(
    words: Sequence[str] = (), files: Iterable[Path] = (), variables: Mapping[str, str] | None = None
) -> None:
    """From now on, mask the secrets of a command, of its scripts and configs, and of its variables."""
    known = _known()
    known.add(places.in_words(words))
    known.add(secret for file in files for secret in places.in_file(file))
    known.add(places.in_variables(variables or {}))
    masked.cache_clear()


def forget() -> None:
    """Start again from the variables and logins as they are now."""
    _known.cache_clear()
    masked.cache_clear()


@functools.lru_cache(maxsize=4096)
def masked(text: str) -> str:
    return _covered(text, [*spans_in(text), *_known().spans_in(text)])


def without_known(text: str) -> str:
    """For code and the names of tests, where what only looks like a secret must stay as it is."""
    return _covered(text, _known().spans_in(text))


def masked_words(words: Sequence[str]) -> list[str]:
    return [
        _covered(word, [*spans, *_known().spans_in(word)])
        for word, spans in zip(words, spans_in_words(words), strict=True)
    ]


def masked_command(words: Sequence[str]) -> str:
    """Quoted for a shell. Results, evidence and waivers know a command by this."""
    return masked(shlex.join(masked_words(words)))


def masked_data(data: Any, *, keep: Sequence[str] = ()) -> Any:
    """Plain data, before it is written as JSON. The fields that `keep` names stay as they are."""
    if isinstance(data, str):
        return masked(data)
    if isinstance(data, (list, tuple)):
        return [masked_data(item, keep=keep) for item in data]
    if not isinstance(data, dict):
        return data
    fields = {}
    for name, value in data.items():
        if name in _OUR_FIELDS or name in keep:
            fields[name] = value
        elif isinstance(value, str) and is_secret(str(name), value):
            fields[name] = MASK
        else:
            fields[name] = masked_data(value, keep=keep)
    return fields


def _covered(text: str, spans: Iterable[Span]) -> str:
    pieces: list[str] = []
    done = 0
    for start, end in sorted(spans):
        if start > done or not pieces:
            pieces += [text[done:start], MASK]
        done = max(done, end)
    return "".join(pieces) + text[done:]
