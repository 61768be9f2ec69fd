"""The gate's verdict as a file. In each format, what users wrote stays text."""

from __future__ import annotations

from collections.abc import Callable

from shardgate_matrix.gate.formats.data import as_json
from shardgate_matrix.gate.formats.junit import as_junit
from shardgate_matrix.gate.formats.markdown import as_markdown
from shardgate_matrix.gate.formats.page import as_html
from shardgate_matrix.gate.verdict import GateVerdict

#: By the name of its option.
FORMATS: dict[str, Callable[[GateVerdict], str]] = {
    "html": as_html,
    "json": as_json,
    "junit": as_junit,
    "markdown": as_markdown,
}
