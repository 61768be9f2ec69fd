"""What counts as a fault, what the table of known faults adds, and the files that a check writes."""

from dataclasses import replace
from xml.etree import ElementTree

import pytest
from packaging.specifiers import SpecifierSet

from shardgate_compat.protocol.results import Traits
from shardgate_matrix.check.exports import report_html, report_junit, report_markdown
from shardgate_matrix.check.findings import enforced
from shardgate_matrix.check.known import known_faults, with_known
from shardgate_matrix.check.options import Options
from shardgate_matrix.check.report import report_data
from shardgate_matrix.project.declaration import read_project
from shardgate_matrix.project.toml import parse_toml
from tests.matrix.check.test_report import FAULT, PASS, report_of, text_of
from tests.matrix.gate.helpers import HOSTILE
from tests.matrix.support import load

pytestmark = pytest.mark.usefixtures("empty_folder")

COST = replace(PASS, check="persistence", impact="cost", cause="offloaded", reason="It is offloaded.")
DESIGN = replace(PASS, impact="design", cause="mean-of-means", reason="A mean of means.", place="train.py:31")
BERT = replace(FAULT, model="BertForSequenceClassification")


@pytest.mark.parametrize(
    ("result", "options", "status"),
    [
        (COST, {}, "pass"),
        (COST, {"only": ("all",)}, "pass"),
        (COST, {"only": ("loss, persistence",)}, "fault"),
        (COST, {"strict": True}, "fault"),
        (DESIGN, {"only": ("gradients",)}, "pass"),
        (DESIGN, {"strict": True}, "fault"),
        (PASS, {"strict": True}, "pass"),
        (replace(COST, status="unchecked"), {"strict": True}, "unchecked"),
    ],
)
def test_a_warning_is_a_fault_only_on_request(result, options, status):
    assert enforced(result, Options(**options)) == replace(result, status=status)


def test_a_warning_is_shown_with_its_place_and_passes():
    text = text_of(report_of(DESIGN, replace(PASS, check="loss")))
    assert "WARNING in trainer, llama, 2 ranks: gradients, at train.py:31" in text
    assert text.endswith("PASS: 1 warning, 2 checks passed.\n")


def test_a_strict_fault_is_repeated_strictly():
    (result,) = report_data(report_of(replace(DESIGN, status="fault"), strict=True))["results"]
    assert result["repeat"].endswith("--strict") and result["impact"] == "design"


def test_causes_and_models_are_counted_and_not_runs():
    results = [
        replace(FAULT if n < 2 else PASS, model=f"m{n}", check=check)
        for n in range(11)
        for check in ("gradients", "loss")
    ]
    text = text_of(report_of(*results))
    assert text.endswith("FAULT: 1 fault, 9 of 11 models passed.\n") and len(text.splitlines()) < 38


@pytest.mark.parametrize(
    ("result", "version", "is_known"),
    [
        (BERT, "5.5.4", True),
        (BERT, "5.0.0+local", True),
        (BERT, "5.5.3", False),
        (BERT, "4.57.6", False),
        (BERT, "", False),
        (FAULT, "5.5.4", False),
        (replace(BERT, subject="ddp"), "5.5.4", False),
        (replace(BERT, cause="stale"), "5.5.4", False),
        (replace(PASS, model=BERT.model, cause="scale"), "5.5.4", False),
    ],
)
def test_a_known_fault_adds_to_a_finding_and_changes_no_verdict(result, version, is_known):
    found = with_known(result, {"transformers": version}, load(None))
    assert replace(found, fix=None, links=(), releases="") == result
    assert ("accepts_loss_kwargs" in (found.fix or ""), bool(found.links)) == (is_known, is_known)


def test_the_config_tells_two_known_faults_apart():
    lost = replace(FAULT, subject="deepspeed", cause="missing-micro-batch")

    def link(**zero):
        return with_known(lost, {"deepspeed": "0.18.2"}, load({"zero_optimization": zero})).links

    assert link(stage=2, offload_optimizer={"device": "cpu"})[0].endswith("7967")
    assert link(stage=2)[0].endswith("7718") and not link(stage=3)


@pytest.mark.parametrize(
    ("check", "cause", "traits", "package"),
    [
        ("resume", "random", Traits(framework="Trainer"), "transformers"),
        ("resume", "random", Traits(framework="GKDTrainer", wrapper="DDP"), "transformers"),
        ("resume", "random", Traits(framework="Lightning"), ""),
        ("optimizer", "values", Traits(wrapper="DeepSpeed ZeRO-1", optimizers=("Adafactor",)), "deepspeed"),
        ("optimizer", "values", Traits(wrapper="FSDP1", optimizers=("Adafactor",)), ""),
        ("resume", "weights", Traits(classes=("MixtralForCausalLM",), framework="Trainer"), "transformers"),
        ("resume", "weights", Traits(classes=("LlamaForCausalLM",), framework="Trainer"), ""),
    ],
)
def test_what_ran_decides_whose_known_fault_it_is_and_the_scripts_name_does_not(
    check, cause, traits, package
):
    command = "python moe_trainer.py --optim adafactor"
    result = replace(FAULT, subject="command", model=command, check=check, cause=cause, traits=traits)
    found = with_known(result, {"transformers": "5.27.1", "deepspeed": "0.20.3"}, load(None))
    assert found.releases.partition(" ")[0] == package


def test_no_known_fault_advises_a_release_that_has_it():
    fixed = [each for each in known_faults() if each.fixed_in]
    assert fixed and [each.what for each in fixed if each.fixed_in in SpecifierSet(each.versions)] == []


def test_every_format_has_the_finding_and_its_fix():
    fault = with_known(BERT, {"transformers": "5.27.1"}, load(None))
    report = report_of(fault, COST, replace(PASS, check="lr", status="unchecked", reason="No time."))
    markdown = report_markdown(report)
    assert markdown.startswith("## shardgate: FAULT") and markdown.count("#### ") == 2
    for text in (markdown, report_html(report), report_junit(report)):
        assert all(words in text for words in ("4.00 times", "accepts_loss_kwargs", "47688", "No time."))
    counts = ElementTree.fromstring(report_junit(report)).attrib
    assert [counts[name] for name in ("tests", "failures", "errors")] == ["4", "2", "1"]


def test_the_page_draws_the_schedule():
    page = report_html(report_of(replace(PASS, check="lr", schedule=((1, 0.0), (101, 0.002), (1001, 0.001)))))
    assert '<polyline points="0.0,100.0 10.0,0.0 100.0,50.0"/>' in page
    assert "Peak 0.002" in page and "0.001 at step 1,001" in page


def test_users_text_stays_text_in_every_format():
    texts = dict.fromkeys(("model", "reason", "variant", "effect", "fix", "place", "engagement"), HOSTILE)
    report = report_of(replace(FAULT, **texts, links=(HOSTILE, "javascript:alert(1)"), notes=(HOSTILE,)))
    page, markdown = report_html(report), report_markdown(report)
    assert "<img" not in page and 'href="javascript' not in page
    assert all(text.replace("\n", "").isprintable() for text in (page, markdown))
    assert "\n# heading" not in markdown and "`@mention`" in markdown
    assert ElementTree.fromstring(report_junit(report)).get("failures") == "2"


def test_a_project_can_be_strict():
    project = read_project(parse_toml("[tool.shardgate]\nstrict = true", "pyproject.toml"))
    assert [enforced(COST, request.options).status for request in project.requests] == ["fault"]


@pytest.mark.parametrize(("framework", "is_known"), [("SFTTrainer", True), ("", False)])
def test_a_fault_of_trainers_is_not_that_of_a_loop_that_only_imports_transformers(framework, is_known):
    dropped = replace(DESIGN, subject="command", check="last-window", cause="dropped")
    found = with_known(
        replace(dropped, traits=Traits(framework=framework)), {"transformers": "4.47.0"}, load(None)
    )
    assert bool(found.releases) == is_known
