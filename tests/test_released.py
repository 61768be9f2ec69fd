"""All that the release offered still works, and all that it wrote still opens. More may be added."""

import datetime
import json
import shutil
from pathlib import Path

import pytest

import shardgate_engine
from shardgate_compat.protocol import to_data
from shardgate_matrix.audit.exemptions import read_baseline
from shardgate_matrix.audit.reports import read_report
from shardgate_matrix.matrix.evidence import Inputs, read_folder
from tests.released import surface

RELEASED = json.loads((surface.HERE / "surface.json").read_text())
PROJECT = surface.HERE / "project"


def broken_calls(old, new):
    """The parameters through which a call that fitted `old` would now fail, or mean something else."""

    def positional(parameters):
        return [name for name, kind, _ in parameters if "POSITIONAL" in kind]

    defaults = {name: default for name, _, default in new}
    gone_or_changed = [n for n, _, default in old if n not in defaults or default not in (None, defaults[n])]
    moved = [name for at, name in enumerate(positional(old)) if positional(new)[at : at + 1] != [name]]
    known = {name for name, _, _ in old}
    required = [n for n, kind, default in new if n not in known and default is None and "VAR" not in kind]
    return sorted({*gone_or_changed, *moved, *required})


def test_a_break_in_a_signature_is_seen():
    a, b, c = (
        [name, "POSITIONAL_OR_KEYWORD", default]
        for name, default in zip("abc", (None, "1", None), strict=True)
    )
    assert broken_calls([a], [a, b]) == []
    assert broken_calls([a, b], [b, a]) == ["a", "b"]
    assert broken_calls([a, b], [a, ["b", "POSITIONAL_OR_KEYWORD", "2"], c]) == ["b", "c"]


def test_every_name_takes_the_same_arguments():
    today = surface.signatures()
    broken = {name: broken_calls(old, today[name]) for name, old in RELEASED["signatures"].items()}
    assert {name: some for name, some in broken.items() if some} == {}


def test_entry_points_and_extras():
    assert set(RELEASED["entry points"]) <= set(surface.entry_points())


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_flags(command):
    assert set(RELEASED["flags"][command]) <= set(surface.flags(command))


@pytest.fixture
def fresh_evidence(monkeypatch):
    """Another shardgate's evidence is stale, and would be passed over."""
    monkeypatch.setattr(Inputs, "changes_to", lambda *_: [])


@pytest.mark.parametrize("command", RELEASED["json"])
def test_json_fields_and_exit_status(command, fresh_evidence):
    old, new = RELEASED["json"][command], surface.json_fields(command)
    assert (sorted(set(old["fields"].split()) - set(new["fields"].split())), new["status"]) == (
        [],
        old["status"],
    )


def test_every_key_and_check_can_be_declared(capsys):
    text = (surface.HERE / "every_key.toml").read_text().replace('"all"', json.dumps(RELEASED["checks"]))
    with surface.in_project():
        Path("pyproject.toml").write_text(text)
        assert surface.shardgate("gate --no-run")[0] == 3, capsys.readouterr().err


def test_a_checkpoint_resumes_to_the_same_weights(launcher, tmp_path):
    folder = shutil.copytree(surface.HERE / "checkpoint", tmp_path / "checkpoint")
    expected = RELEASED["training"]
    resumed = launcher.run(surface.train, str(folder), True, world=2)[0]
    # The later weights need the optimizer's, the schedule's and the random state too.
    assert resumed == {**expected, "later": pytest.approx(expected["later"], rel=1e-5)}
    shardgate_engine.export_safetensors(folder, tmp_path / "model.safetensors")
    assert b'"noise"' in (tmp_path / "model.safetensors").read_bytes()


def within(old, new):
    """`new`, less the fields that have been added since."""
    if isinstance(old, dict):
        return {name: within(value, new[name]) for name, value in old.items()}
    return [within(*pair) for pair in zip(old, new, strict=True)] if isinstance(old, list) else new


def test_evidence_opens_whole():
    folder = read_folder(PROJECT / "evidence")
    [(file, evidence)] = folder.files.items()
    written = json.loads(file.read_text())
    del written["format"], written["checksum"]
    assert within(written, {"status": evidence.status, **to_data(evidence)}) == written


def test_the_waiver_that_the_release_drafted_covers_its_fault(fresh_evidence):
    waiver = f"""
        [[tool.shardgate.gate.waivers]]
        check = "gradients"
        subject = "trainer"
        model = "BertForSequenceClassification"
        profile = "cpu"
        cause = "scale"
        scale = 8.0
        versions = ["torch==2.13.0", "transformers==5.27.1", "accelerate==1.16.0"]
        reason = "It is open upstream."
        expires = {datetime.date.today() + datetime.timedelta(days=9)}
    """
    with surface.in_project():
        Path("pyproject.toml").write_text(Path("pyproject.toml").read_text() + waiver)
        verdict = json.loads(surface.shardgate("gate --no-run --json -")[1])
    assert [bool(each["waiver"]) for each in verdict["results"] if each["status"] == "fault"] == [True]


def test_an_audit_record_opens_whole():
    written = json.loads((PROJECT / "cpu.audit").read_text())
    record = read_report(PROJECT / "cpu.audit", [], "").record
    assert [list(entry[:6]) for entry in record.entries] == written["entries"]
    assert (record.commit, record.dirty) == (written["commit"], False)


def test_a_baseline_opens_whole():
    written, baseline = (
        json.loads((PROJECT / "baseline.json").read_text()),
        read_baseline(PROJECT / "baseline.json"),
    )
    assert (sorted(baseline.known), sorted(baseline.ran)) == (written["known"], written["ran"])
