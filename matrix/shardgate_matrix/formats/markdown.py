"""Pieces of GitHub's Markdown, short enough for a comment."""

from __future__ import annotations

import re
from collections.abc import Iterable

from shardgate_compat.protocol.wording import shortened
from shardgate_matrix.common.terminal import safe

#: Four sections of this many characters and the head fit into a comment, which takes 65,536.
_SECTION = 15_000
_LONGEST = 1000
#: A backslash does not stop @mentions, #references or links, so any other word is set as code.
_PLAIN = re.compile(r"""[("']*(?!www\.|GH-\d)[^\W_]+([-.,'][^\W_]+)*%?[)"'.,:;?!]*""", re.IGNORECASE)
_ADDRESS = re.compile(r"https://[\w./#?=-]+", re.ASCII)


def document(blocks: Iterable[str]) -> str:
    return "\n\n".join(filter(None, blocks)) + "\n"


def folded(summary: str, blocks: Iterable[str]) -> str:
    """`summary` must be our own words."""
    body = document(blocks).strip()
    return f"<details><summary>{summary}</summary>\n\n{body}\n\n</details>" if body else ""


def bullets(title: str, items: Iterable[str]) -> str:
    return section(prose(title), (f"- {prose(item)}" for item in items))


def command(text: str) -> str:
    """An indented block has no fence that its text could close."""
    return f"Repeat it with:\n\n    {safe(text)}" if text else ""


def link(address: str) -> str:
    return f"<{address}>" if _ADDRESS.fullmatch(address) else code(address)


def section(title: str, items: Iterable[str], between: str = "\n") -> str:
    kept, room, rest = [], _SECTION, iter(items)
    for item in rest:
        if (room := room - len(item) - len(between)) < 0:
            kept.append(f"\n{1 + sum(1 for _ in rest)} more are left out here, and --json has them.")
            break
        kept.append(item)
    return f"### {title}\n\n{between.join(kept)}" if kept else ""


def status_word(status: str) -> str:
    return f"**{status}**" if status in ("fault", "unchecked") else status


def table_head(titles: list[str]) -> str:
    return table_row(titles) + "\n" + table_row(["---"] * len(titles))


def table_row(cells: list[str]) -> str:
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def prose(text: str) -> str:
    """On one line, which it must not start: "1." would begin a list."""
    words = re.findall(r"`[^`]+`[.,:;]?(?!\S)|\S+", shortened(safe(text.replace("\n", " ")), _LONGEST))
    return " ".join(map(_word, words))


def _word(word: str) -> str:
    if _PLAIN.fullmatch(word) or re.fullmatch(r"`[^`]+`[.,:;]?", word):
        return word
    # The sentence's punctuation and brackets are no part of a name.
    name = word.rstrip(".,:;") or word
    opening = ""
    if name.startswith("(") and name.count("(") > name.count(")"):
        opening = "("
    elif name.endswith(")") and name.count(")") > name.count("("):
        name = name[:-1]
    elif re.fullmatch(r"\([^()]+\)", name):
        opening, name = "(", name[:-1]
    inner = name[len(opening) :]
    return f"{opening}{code(inner)}{word[len(name) :]}" if inner else code(word)


def code(text: str) -> str:
    text = shortened(safe(text), _LONGEST)
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if len(fence) > 1 else f"`{text}`"
