"""The verdict as one HTML file that asks for nothing else."""

from __future__ import annotations

import json
from collections import Counter

from markupsafe import Markup

from shardgate_compat.protocol.catalog import LIBRARIES
from shardgate_matrix.audit.outcome import KINDS, Audit, JobAnswer
from shardgate_matrix.check.findings import account, links_of
from shardgate_matrix.common.terminal import safe
from shardgate_matrix.formats.page import render_page
from shardgate_matrix.gate.verdict import GateVerdict
from shardgate_matrix.matrix.pivot import pivot


def as_html(verdict: GateVerdict) -> str:
    audit = verdict.audit or Audit()
    return render_page(
        __package__,
        account=account,
        links_of=links_of,
        verdict=verdict,
        grid=pivot(verdict.cells),
        audit=audit,
        tallies=[Counter(row.answers[i].state for row in audit.rows) for i in range(len(audit.columns))],
        tests=_tests(audit),
        kinds=KINDS,
        libraries=LIBRARIES,
    )


def _tests(audit: Audit) -> Markup:
    """As data, for the page shows a hundred at a time. Each answer stands once."""
    answers: dict[JobAnswer, int] = {}
    rows = [
        [safe(row.test), *(answers.setdefault(answer, len(answers)) for answer in row.answers)]
        for row in sorted(audit.rows, key=lambda row: (row.runs, row.is_proven))
    ]
    data = {
        "rows": rows,
        "answers": [
            [
                answer.state,
                answer.basis,
                safe(answer.reason + (f" ({answer.file}:{answer.line})" if answer.file else "")),
            ]
            for answer in answers
        ],
    }
    return Markup(json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"))
