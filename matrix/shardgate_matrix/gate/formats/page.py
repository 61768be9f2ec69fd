"""The verdict as one HTML file that asks for nothing else."""

from __future__ import annotations

import base64
import hashlib
import json
import re
from collections import Counter
from importlib.resources import files
from typing import Any

from jinja2 import Environment, StrictUndefined
from markupsafe import Markup

from shardgate_matrix.audit.outcome import KINDS, Answer, Audit
from shardgate_matrix.common.terminal import safe
from shardgate_matrix.common.wording import counted, listed
from shardgate_matrix.gate.formats.pivot import pivot
from shardgate_matrix.gate.formats.plots import error_plot, weight_table
from shardgate_matrix.gate.formats.text import safe_lines
from shardgate_matrix.gate.verdict import Verdict
from shardgate_matrix.project import LIBRARIES

__all__ = ["as_html"]


def as_html(verdict: Verdict) -> str:
    environment = Environment(
        autoescape=True, undefined=StrictUndefined, finalize=_visible, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(counted=counted, listed=listed, prose=_prose)
    style, script = _asset("page.css"), _asset("page.js")
    audit = verdict.audit or Audit()
    return environment.from_string(_asset("page.html")).render(
        verdict=verdict,
        grid=pivot(verdict.cells),
        audit=audit,
        tallies=[Counter(row.answers[i].state for row in audit.rows) for i in range(len(audit.columns))],
        tests=_tests(audit),
        kinds=KINDS,
        libraries=LIBRARIES,
        error_plot=error_plot,
        weight_table=weight_table,
        style=Markup(style),
        script=Markup(script),
        # Should escaping ever fail, the browser still runs and fetches nothing.
        policy=f"default-src 'none'; style-src {_source(style)}; script-src {_source(script)}; img-src data:",
    )


def _asset(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")


def _source(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


def _visible(value: Any) -> Any:
    return safe_lines(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def _prose(text: str) -> Markup:
    """With what stands between backticks as code."""
    pieces = re.split(r"`([^`\n]+)`", safe_lines(text))
    return Markup().join(Markup("<code>%s</code>") % each if i % 2 else each for i, each in enumerate(pieces))


def _tests(audit: Audit) -> Markup:
    """As data, for the page shows a hundred at a time. Each answer stands once."""
    answers: dict[Answer, int] = {}
    rows = [
        [safe(row.test), *(answers.setdefault(each, len(answers)) for each in row.answers)]
        for row in sorted(audit.rows, key=lambda row: (row.runs, row.is_proven))
    ]
    data = {
        "rows": rows,
        "answers": [
            [each.state, each.basis, safe(each.reason + (f" ({each.file}:{each.line})" if each.file else ""))]
            for each in answers
        ],
    }
    return Markup(json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"))
