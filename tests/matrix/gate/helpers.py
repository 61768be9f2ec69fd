"""Evidence that is written down instead of run, to put the gate in any state at no cost."""

from dataclasses import replace
from datetime import datetime, timezone
from pathlib import Path

from shardgate_compat.protocol import Result, TensorError
from shardgate_matrix.audit.outcome import Audit, AuditRow, Column, Finding, JobAnswer
from shardgate_matrix.bump.results import BumpReport, BumpResult
from shardgate_matrix.gate.decision import Gathered, judge
from shardgate_matrix.gate.policy import read_policy
from shardgate_matrix.gate.proof import Demand
from shardgate_matrix.gate.verdict import Checkout
from shardgate_matrix.matrix.evidence import Evidence, EvidenceFolder, EvidenceUnit, Inputs
from shardgate_matrix.matrix.spec import CellSpec
from shardgate_matrix.project.toml import parse_toml

NOW = datetime(2026, 6, 1, 12, tzinfo=timezone.utc)
CHECKOUT = Checkout("sample", "c0ffee" * 6, False, NOW)
INPUTS = Inputs("config", "code", "shardgate")

PASS = Result("gradients", "trainer", "llama", 2, "pass")
FOUR_TIMES = "The gradient is 4.00 times too large, the accumulation count."
FAULT = replace(
    PASS,
    status="fault",
    reason=FOUR_TIMES,
    cause="scale",
    error=3.0,
    tolerance=2e-6,
    scale=4.0,
    tensors=(TensorError("lm_head.weight", 3.0, 2e-6), TensorError("norm.weight", 1e-7, 2e-6)),
    weights=((0.5, 0.5), (0.125, 0.0)),
    expected_weights=((0.125, 0.125), (0.125, 0.125)),
)
UNCHECKED = replace(PASS, status="unchecked", reason="This machine lacks something.")
CRASH = replace(PASS, status="fault", cause="crash", reason="Rank 1 raised TypeError: no /a/b.py", stacks="!")

SEEN, PREDICTED = JobAnswer("runs", "observed"), JobAnswer("runs", "predicted")
AUDIT = Audit((Column("cpu", "cpu", reports=("cpu.audit",)),), (AuditRow("test_a.py::test", (SEEN,)),))
BUMP = BumpReport("sample", "1.1.0", "1.0.0", CHECKOUT.commit, (BumpResult("step", "pass", "One step."),))

#: Text that each format would obey, if it were not kept as text.
HOSTILE = (
    "</script><img src=x onerror=alert(1)> <!-- ]]> &amp; {{ 7*7 }} \x1b[31m\x1b]0;title\x07\x00\u202e\udc80 "
    "| **bold** [link](http://localhost/) ``` `code` @mention #12 $x$ \\| \r\n# heading"
)


def demand(version="5.0.0", profile="cpu", task="checks", **pins):
    spec = CellSpec("3.11", (("transformers", version), *pins.items()))
    return Demand(
        spec,
        EvidenceUnit(spec.name, profile, task),
        INPUTS,
        frozenset([("gradients", "trainer", "llama", 2)]),
    )


def evidence(wanted, *results, **changes):
    count, _, model = wanted.unit.profile.partition("x")
    device = "cuda" if model else "cpu"
    found = Evidence(
        unit=wanted.unit,
        inputs=wanted.inputs,
        results=tuple(replace(each, device=device) for each in results),
        repeats=tuple("shardgate check --via trainer" if each.status == "fault" else "" for each in results),
        versions={"torch": "2.13.0+cpu", **dict(wanted.spec.pins)},
        environment="environment",
        python="3.11.7",
        device=device,
        gpus=(f"NVIDIA {model}",) * int(count) if model else (),
        commit=CHECKOUT.commit,
        dirty=False,
        time="2026-06-01T11:00:00.000+00:00",
        seconds=1.0,
    )
    return replace(found, **changes)


def waiver(**changes):
    """As TOML. A key whose value is None is left out."""
    keys = {
        "check": '"gradients"',
        "subject": '"trainer"',
        "model": '"llama"',
        "cause": '"scale"',
        "scale": 4,
        "versions": '"transformers>=5,<6"',
        "reason": '"Reported upstream."',
        "expires": "2026-09-01",
        **changes,
    }
    lines = [f"{name.replace('_', '-')} = {value}" for name, value in keys.items() if value is not None]
    return "\n".join(["[[tool.shardgate.gate.waivers]]", *lines, ""])


def policy(table=""):
    return read_policy(parse_toml(f"[tool.shardgate.gate]\n{table}", "pyproject.toml"))


def verdict(demands, found, table="", unreadable=(), **changes):
    folder = EvidenceFolder(
        {Path(str(i)): each for i, each in enumerate(found)}, {Path(x): x for x in unreadable}
    )
    gathered = Gathered(CHECKOUT, tuple(demands), (), folder, AUDIT, BUMP)
    return judge(replace(gathered, **changes), policy(table))


def hostile_verdict():
    """With `HOSTILE` wherever a user's text can stand."""
    text = HOSTILE
    faulty, waived, lacking = (demand(version, task=text, fork=text) for version in ("4.0", "5.0", "6.0"))
    fault = replace(FAULT, reason=text, variant=text, effect=text, stacks=text, notes=(text,))
    fault = replace(fault, tensors=(TensorError(text, None, 0.0),))
    found = [
        evidence(faulty, fault, repeats=(text,), notes=(text,)),
        evidence(waived, FAULT),
        evidence(lacking, replace(UNCHECKED, reason=text)),
    ]
    finding = Finding(text, "skipped-everywhere", text, text, 1, "observed")
    audit = Audit(
        (Column(text, text),),
        (AuditRow(text, (JobAnswer("skipped", "observed", text, text, 1),)),),
        (finding, replace(finding, standing="accepted", remark=text)),
        gaps=(text,),
        notes=(text,),
    )
    bump = BumpReport(text, text, text, "", (BumpResult("api", "fault", text, (text,)),), (text,))
    reason = "".join(f"\\u{ord(char):04x}" for char in text.replace("\udc80", ""))
    return verdict(
        [faulty, waived, lacking], found, waiver(reason=f'"{reason}"'), [text], audit=audit, bump=bump
    )


def large_verdict():
    """200 cells, of which 40 have a fault of their own, and 20,000 tests on three profiles."""
    demands = [demand(f"4.{t}.0", accelerate=f"1.{a}.0") for t in range(20) for a in range(10)]
    found = [
        evidence(
            each,
            replace(FAULT, reason=f"Micro-batch {i} is missing.", cause=f"missing-{i}")
            if i % 5 == 0
            else PASS,
        )
        for i, each in enumerate(demands[:-3])
    ]
    skip = JobAnswer("skipped", "observed", "It needs 8 GPUs.", "conftest.py", 7)
    answers = [(skip, skip, skip), (skip, skip, PREDICTED), *[(SEEN, SEEN, PREDICTED)] * 8]
    rows = tuple(
        AuditRow(f"tests/test_{i // 100}.py::test_case[{i}]", answers[i % 10]) for i in range(20_000)
    )
    findings = (Finding(r.test, "skipped-everywhere", skip.reason, "t.py", 1, "observed") for r in rows[::10])
    columns = tuple(
        Column(name, name, reports=reports)
        for name, reports in (("cpu", ("a",)), ("1xT4", ("b",)), ("8xH100", ()))
    )
    return verdict(demands, found, audit=Audit(columns, rows, tuple(findings)))
