"""The verdict, its JSON and its text."""

import io
import json
import shlex
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardgate_compat.protocol import Adjustment, Result, TensorError
from shardgate_matrix.check.display import render
from shardgate_matrix.check.options import Options
from shardgate_matrix.check.overview import changes_in_words
from shardgate_matrix.check.plan import make_plan
from shardgate_matrix.check.report import Report, report_data
from shardgate_matrix.check.request import repeat_command
from shardgate_matrix.common.layout import aligned
from shardgate_matrix.common.terminal import show
from tests.matrix.support import EVERYTHING, request_for, seeded

pytestmark = pytest.mark.usefixtures("empty_folder")

PASS = Result("gradients", "trainer", "llama", 2, "pass", engagement="2 ranks, ZeRO-2", shims=("no shm",))
FAULT = replace(
    PASS,
    status="fault",
    reason="Gradients are 4.00 times too large.",
    cause="scale",
    error=3.0,
    tolerance=4e-6,
    scale=4.0,
    effect="Adam hides it.",
)


def report_of(*results, config=None, **options):
    request = request_for(config, **options)
    planned = make_plan(request, EVERYTHING)
    return Report(request, planned, (*results, *planned.results), {"torch": "2.3.0"}, "3.10.0")


def text_of(report, width=80, stream=None, verbose=False):
    stream = stream or io.StringIO()
    show(render(report, width, verbose=verbose), stream)
    return stream.getvalue()


@seeded
@given(st.lists(st.sampled_from(["pass", "fault", "unchecked"]), max_size=4))
def test_only_passes_and_at_least_one_make_a_pass(statuses):
    report = report_of(*(replace(PASS, status=status, reason="why") for status in statuses))
    assert (report.status == "pass") == (set(statuses) == {"pass"})
    assert (report.status == "fault") == ("fault" in statuses)
    first, *_, last = text_of(report).splitlines()
    assert first == last and first.startswith(report.status.upper())


def test_a_key_that_was_not_exercised_keeps_passes_from_being_green():
    report = report_of(PASS, config={"zero_optimization": {"offload_param": {"device": "nvme"}}})
    assert report.status == "unchecked" and text_of(report).count("NVMe") == 1


def test_json_has_the_fixed_fields_and_no_nan():
    report = report_of(replace(FAULT, error=float("nan")), PASS, config={"gradient_clipping": 1})
    data = json.loads(json.dumps(report_data(report), allow_nan=False))
    assert (data["schema"], data["status"], data["versions"]) == (1, "fault", {"torch": "2.3.0"})
    fields = ("check", "subject", "model", "world", "status", "error", "tolerance", "scale")
    assert [data["results"][0][f] for f in fields] == [
        "gradients",
        "trainer",
        "llama",
        2,
        "fault",
        None,
        4e-6,
        4,
    ]
    repeat = "shardgate check ds.json --via trainer --model llama --world 2 --only gradients"
    assert [result["repeat"] for result in data["results"]] == [repeat, None]
    assert [each["subject"] for each in data["left_out"]] == ["ddp", "fsdp2"]


def test_a_fault_says_what_how_much_what_hides_it_and_how_to_repeat_it():
    fault = replace(
        FAULT,
        fix="Do this.",
        releases="transformers 5",
        links=("https://example.org/1",),
        tensors=(TensorError("w", 3, 4e-6),),
    )
    assert text_of(report_of(fault, seed=3)).split("\n\n")[-2].splitlines() == [
        "FAULT in trainer, llama, 2 ranks: gradients",
        "  Gradients are 4.00 times too large.",
        "  Size: 300% off. Rounding explains up to 0.0004%.",
        "  Impact: Adam hides it.",
        "  Fix: Do this.",
        "  Known in: transformers 5.",
        "  If intended: --accept gradients:scale",
        "  Reported: https://example.org/1",
        "  Repeat: shardgate check --via trainer --model llama --world 2 --only gradients --seed 3",
    ]


def test_faults_with_one_cause_share_a_paragraph_and_others_do_not():
    same = [
        replace(FAULT, check="loss", reason="The loss is too large."),
        replace(FAULT, subject="accelerate"),
    ]
    crashes = [replace(FAULT, cause="crash", reason=f"Crash {n}.", stacks="rank 0") for n in "AB"]
    other = replace(FAULT, cause="mean-of-means", reason="A mean of means.")
    text = text_of(report_of(FAULT, *same, other, *crashes))
    assert text.count("FAULT in") == 4 and text.count(FAULT.reason) == 1
    assert "Also in: loss and accelerate" in text and "--via trainer,accelerate" in text


def test_the_fine_print_stands_once():
    change = Adjustment("fp16.loss_scale", "capped", "To 256.")
    result = replace(PASS, notes=("By design.",), adjustments=(change,))
    text = text_of(
        report_of(result, replace(result, check="loss"), replace(result, subject="accelerate")), verbose=True
    )
    for words in ("By design.", "To 256.", "2 ranks, ZeRO-2", "no shm", "cannot see CUDA kernels"):
        assert text.count(words) == 1


def test_a_cell_shows_its_worst_variant():
    row = text_of(report_of(PASS, replace(FAULT, variant="ragged"), PASS)).split("\n\n")[2].splitlines()[1]
    assert row.split() == ["trainer", "llama", "2", "FAULT"]


@pytest.mark.parametrize("failing", [0, 1, 12, 25])
def test_25_checks_fit_80_columns_and_no_fault_is_folded_away(failing):
    model = "some-organisation/a-model-with-a-very-long-name-7b-instruct"
    results = [replace(FAULT if n < failing else PASS, check=f"check-{n:02}", model=model) for n in range(25)]
    table = text_of(report_of(*results)).split("Ran ")[0].partition("\n")[2]
    assert max(map(len, table.splitlines())) <= 80
    assert table.count("FAULT") == failing and all(f"check-{n:02}" in table for n in range(failing))


def test_wide_characters_keep_columns_aligned_and_markup_stays_text():
    rows = [[("模型", ""), ("a", "")], [("[red]", ""), ("b", "")], [("模型", ""), ("a", "")]]
    show(aligned(rows), stream := io.StringIO())
    assert stream.getvalue() == "模型   a\n[red]  b\n模型   a\n"


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_colour_is_for_terminals_that_want_it(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    report = report_of(FAULT)
    assert "\x1b[" in text_of(report, stream=Terminal()) and "\x1b" not in text_of(report)
    monkeypatch.setenv("NO_COLOR", "1")
    assert "\x1b" not in text_of(report, stream=Terminal())


@seeded
@given(st.text(st.sampled_from("a \n\r\t\x1b\x9b\x07\u202e\ud800é[]"), min_size=1))
def test_users_text_stays_text(odd):
    texts = dict.fromkeys(("model", "reason", "variant", "effect", "stacks", "engagement"), odd)
    fault = replace(FAULT, **texts, notes=(odd,), shims=(odd,), tensors=(TensorError(odd, 1, 0),))
    text = text_of(report_of(fault, replace(fault, status="unchecked"), config={"bf16": {}, odd: 1}))
    assert text.replace("\n", "").isprintable()


@seeded
@given(st.text(min_size=1))
def test_the_repeat_command_survives_a_shell(odd):
    options = Options(config=Path("-my config.json"), settings=(odd,), requirements=("torch>=2.3", odd))
    words = shlex.split(repeat_command(options, [FAULT]))
    assert words[2] == "./-my config.json"
    assert words[-6:] == ["--set", odd, "--with", "torch>=2.3", "--with", odd]


def command_report(*results):
    Path("train.py").touch()
    ran = "GPT under DDP on 2 ranks in bf16, for 7 steps of 4 micro-batches"
    own = {"subject": "command", "model": "python train.py", "engagement": ran}
    return report_of(*(replace(result, **own) for result in results), command=("python", "train.py"))


def test_a_command_gets_a_line_for_each_check_and_its_changes_in_words():
    changes = (
        Adjustment("ranks", "capped", "2, from 8"),
        Adjustment("dropout", "changed", "off, so that runs can be compared"),
        Adjustment("torch.compile", "not exercised", "the model runs uncompiled"),
    )
    report = command_report(replace(FAULT, adjustments=changes), replace(PASS, check="lr"))
    ran, checks, changed = (block.splitlines() for block in text_of(report).split("\n\n")[2:5])
    assert ran == ["Ran GPT under DDP on 2 ranks in bf16, for 7 steps of 4 micro-batches."]
    assert checks == ["gradients  FAULT  Gradients are 4.00 times too large.", "lr         pass"]
    assert changed[:3] == [
        "Scaled down: ranks from 8 to 2.",
        "Also changed: dropout (off).",
        "Not exercised: torch.compile.",
    ]


def test_a_commands_crash_is_told_once_with_the_users_own_line():
    library = '  File "/env/site-packages/torch/module.py", line 1, in call\n    return forward()\n'
    stacks = f'Traceback:\n  File "train.py", line 3, in main\n    model(x)\n{library * 20}KeyError: 1'
    crash = replace(PASS, status="unchecked", cause="command", reason="It failed.", stacks=stacks)
    text = text_of(command_report(crash, replace(crash, check="lr")))
    assert text.count("It failed.") == 1 and "unchecked" not in text
    assert "model(x)" in text and "KeyError: 1" in text and text.count("module.py") == 1


def test_a_long_stack_shows_the_rank_that_failed():
    frames = "".join(f"  frame {number}\n" for number in range(60))
    stacks = (
        f"rank 1 raised KeyError\n{frames}KeyError: culprit\n\nrank 0 lost its connection\n{frames}bystander"
    )
    text = text_of(report_of(replace(FAULT, cause="crash", stacks=stacks)))
    assert "culprit" in text and "bystander" not in text


def test_dozens_of_sizes_do_not_hide_the_other_changes():
    changes = [Adjustment(f"size{number}", "capped", "2, from 9") for number in range(40)]
    (line,) = changes_in_words([*changes, Adjustment("ranks", "capped", "2, from 8")])
    assert "27 more" in line and line.endswith("ranks from 8 to 2.") and len(line) < 400
