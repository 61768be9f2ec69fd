"""Each seeded change is found in its stage and in no other, and sides that compute the same thing pass."""

import functools
import json

import pytest
import torch

from shardgate_compat.protocol import Result, Side, from_data, to_data
from shardgate_matrix.matrix.sameness import compare_environments
from tests.compat.command import running
from tests.compat.command.running import TWO
from tests.matrix.gate.helpers import demand, evidence

LOOP, TRAINER = "python compared.py", "python finetuned.py 4"
AUTOTP = f"{TWO} planned.py autotp stage=2"
UNSEEDED = ("ids) / 8", "ids) / (9 + int.from_bytes(os.urandom(2), 'big') / 9999)")
#: The lead, the edit, the stage, and what the finding says.
CHANGES = {
    "a depth that scaling hides": (TRAINER, ("layers=12", "layers=24"), "settings", "from 12 to 24"),
    "a warm-up that scaling hides": (TRAINER, ("steps=100", "steps=500"), "settings", "from 100 to 500"),
    "dropout": (LOOP, ("Dropout(0.1)", "Dropout(0.2)"), "settings", "dropout of wide.2"),
    "dropout by a call": (
        LOOP,
        ("self.head(hidden)", "self.head(nn.functional.dropout(hidden, 0.3))"),
        "settings",
        "from [0.1] to [0.1, 0.3]",
    ),
    "a checkpoint that is not loaded": (
        LOOP,
        ('plain.head.load_state_dict(torch.load("head.pt"))', ""),
        "weights",
        "head.weight and 1 more: training no longer starts",
    ),
    "another checkpoint": (LOOP, ('"head.pt"', '"other.pt"'), "weights", "other values are loaded"),
    "another initialisation": (
        LOOP,
        ("plain = Model()", "plain = Model()\nnn.init.normal_(plain.embed.weight, std=0.02)"),
        "weights",
        "embed.weight: the first values come from another distribution",
    ),
    "a tokenizer that lowers the case": (
        TRAINER,
        ("backend.pre_", "backend.normalizer = tokenizers.normalizers.Lowercase()\nbackend.pre_"),
        "data",
        "sample 51, input_ids differs from position 5 on: [a | b | c | d | a | b | c | d] now",
    ),
    "a masked label": (TRAINER, ("list(ids)", "[*ids[:-1], -100]"), "data", "(masked)] now"),
    "shifted labels": (LOOP, ("roll(-1)", "roll(-2)"), "data", "In sample 1, item 1 differs"),
    "a norm's epsilon": (LOOP, ("eps=1e-5", "eps=1e-6"), "forward", "the layer norm"),
    "a pretrained norm's epsilon": (TRAINER, ("eps=1e-6", "eps=1e-5"), "forward", "0.input_layernorm"),
    "an approximate GELU": (LOOP, ("GELU()", "GELU('tanh')"), "forward", "the layer wide.1"),
    "label smoothing": (
        LOOP,
        ("labels.flatten()", "labels.flatten(), label_smoothing=0.01"),
        "loss",
        "same out",
    ),
    "a loss that clipping hides": (LOOP, ("(loss / args.accumulate)", "loss"), "loss", "is 2 times"),
    "a gradient that is cut off": (
        LOOP,
        ("return self.head(hidden)", "return self.head(hidden / 2 + hidden.detach() / 2)"),
        "gradient",
        "the loss is the same",
    ),
    "a micro-batch that is cleared": (
        LOOP,
        ("(loss / args.accumulate).backward()", "optimizer.zero_grad(); (loss / args.accumulate).backward()"),
        "gradient",
        "missing from the gradient",
    ),
    "weight decay": (LOOP, ("decay=0.1", "decay=0.0"), "optimizer", "weight_decay went from 0.1 to 0.0"),
    "betas": (LOOP, ("decay=0.1", "decay=0.1, betas=(0.9, 0.95)"), "optimizer", "betas went"),
    "a late change of the schedule": (
        LOOP,
        ("(1 + step)", "(1 + min(step, 5))"),
        "update",
        "step 7 the learn",
    ),
    "one more epoch": (LOOP, ("range(2)", "range(3)"), "update", "takes 12 steps, and took 8"),
    "a limit for clipping": (LOOP, ("parameters(), 0.25", "parameters(), 0.125"), "update", "clipped"),
    "decay that is not decoupled": (LOOP, ("optim.AdamW", "optim.Adam"), "update", "is Adam, and was AdamW"),
    "other saved values": (
        LOOP,
        (
            "    torch.save(plain.state_dict()",
            "    plain.head.weight.data *= 0.999\n    torch.save(plain.state_dict()",
        ),
        "saved",
        "last.pt has other values of head.weight",
    ),
    "a tensor that is not saved": (
        LOOP,
        ("save(plain.state_dict()", "save(dict(list(plain.state_dict().items())[:-1])"),
        "saved",
        "last.pt now lacks head.bias",
    ),
}
#: The lead, the other side, its edits, and the warnings.
SAME = {
    "itself": (LOOP, LOOP, [], set()),
    "recomputed": (LOOP, f"{LOOP} --recompute", [], set()),
    "bf16": (LOOP, f"{LOOP} --bf16", [], {"precision"}),
    "no accumulation": (LOOP, f"{LOOP} --accumulate 1", [], set()),
    "four ranks": (LOOP, "torchrun --nproc-per-node 4 compared.py", [], set()),
    "FSDP2": (LOOP, f"{TWO} compared.py --wrap fsdp2", [], set()),
    "FSDP1": (LOOP, f"{TWO} compared.py --wrap fsdp1", [], set()),
    "ZeRO-2": (LOOP, f"{TWO} compared.py --wrap zero2", [], set()),
    "another order": (LOOP, LOOP, [("seed=0", "seed=1")], {"order"}),
    "another seed": (LOOP, LOOP, [("manual_seed(0)", "manual_seed(1)")], {"draws"}),
    "renamed": (LOOP, LOOP, [("self.norm =", "self.ln ="), ("self.norm(", "self.ln(")], set()),
    "Trainer on two ranks": (TRAINER, f"{TWO} finetuned.py 2 --recompute", [], set()),
    "AutoTP": (AUTOTP, AUTOTP, [], set()),
}


@pytest.fixture(scope="module")
def check(frameworks, tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    for seed, name in enumerate(("head.pt", "other.pt")):
        torch.manual_seed(seed)
        torch.save(torch.nn.Linear(96, 23).state_dict(), folder / name)
    return functools.partial(running.check_command, frameworks, folder, only=["drift"])


@pytest.fixture(scope="module")
def compare(check, tmp_path_factory):
    """Each lead runs once."""

    @functools.cache
    def trace_of(command):
        trace = str(tmp_path_factory.mktemp("trace"))
        assert not running.alarms(check(command, side=Side(trace, leads=True)))
        return trace

    return lambda lead, other, edits: check(other, edits=edits, side=Side(trace_of(lead), leads=False))


def told(results):
    return [f"{result.status} {result.cause}: {result.reason}{result.stacks}" for result in results.every]


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_found_in_its_stage(compare, name):
    command, edit, stage, words = CHANGES[name]
    results = compare(command, command, [edit])
    found = [(result.status, result.cause) for result in results.every if result.status != "pass"]
    assert found == [("fault", stage)], told(results)
    assert words in results["drift"].reason
    assert ("Clipping hides it" in results["drift"].effect) == ("clipping hides" in name)


@pytest.mark.parametrize("name", SAME)
def test_the_same_computation_passes(compare, name):
    lead, other, edits, warnings = SAME[name]
    results = compare(lead, other, edits)
    assert (results["drift"].status, results.causes("drift")) == ("pass", warnings), told(results)


@pytest.mark.parametrize(("rate", "changes"), [("1e-2", []), ("1e-5", ["update"])])
def test_weights_in_16_bits_are_a_change_if_they_lose_the_updates(compare, rate, changes):
    command = f"{LOOP} --rate {rate}"
    results = compare(command, command, [("plain = Model()", "plain = Model().bfloat16()")])
    assert [result.cause for result in results.every if result.status != "pass"] == changes, told(results)


@pytest.mark.parametrize(("edits", "changes"), [([], []), ([("eps=1e-6", "eps=1e-5")], ["forward"])])
def test_fused_experts_get_the_weights_of_the_separate_ones(compare, edits, changes):
    results = compare("python mixtral.py separate", "python mixtral.py fused", edits)
    assert [result.cause for result in results.every if result.status != "pass"] == changes, told(results)


def test_every_step_under_trainer_starts_from_the_leads_weights(compare):
    results = compare(TRAINER, TRAINER, [("decay=0.1", "decay=5.0")])
    assert [result.cause for result in results.every] == ["optimizer"], told(results)


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (("optimizer.step()", "optimizer.zero_grad(False); optimizer.step()"), "The earlier side was wrong"),
        (("(loss / args", "(loss * (index > 2) / args"), "In step 1 the loss is"),
    ],
)
def test_a_gradient_where_the_lead_had_zeros_is_a_change(check, tmp_path, edit, words):
    check(LOOP, edits=[edit], side=Side(str(tmp_path), leads=True))
    results = check(LOOP, side=Side(str(tmp_path), leads=False))
    assert results["drift"].status == "fault", told(results)
    assert words in results["drift"].reason


@pytest.mark.parametrize(
    ("edits", "changes"),
    [([], []), ([("generator.parameters()", "generator[2].parameters()")], ["optimizer"])],
)
def test_the_second_optimizer_is_compared_too(compare, edits, changes):
    results = compare("python gan.py", "python gan.py", edits)
    assert [result.cause for result in results.every if result.status != "pass"] == changes, told(results)


def test_a_schedule_is_compared_beyond_the_steps_that_ran(check, tmp_path):
    long = ("range(2)", "range(500)")
    assert not running.alarms(check(LOOP, edits=[long], side=Side(str(tmp_path), leads=True)))
    edits = [long, ("(1 + step)", "(1 + min(step, 900))")]
    result = check(LOOP, edits=edits, side=Side(str(tmp_path), leads=False))["drift"]
    assert result.status == "fault" and "In step 902 the learning rate" in result.reason


def test_one_of_two_saved_files_may_not_go(check, tmp_path):
    both = ("elif rank == 0:", "    torch.save(Model().state_dict(), 'average.pt')\nelif rank == 0:")
    assert not running.alarms(check(LOOP, edits=[both], side=Side(str(tmp_path), leads=True)))
    assert "no longer saves average.pt" in check(LOOP, side=Side(str(tmp_path), leads=False))["drift"].reason


def test_independent_changes_are_each_told(compare):
    edits = [CHANGES[name][1] for name in ("shifted labels", "a norm's epsilon", "betas")]
    assert [result.cause for result in compare(LOOP, LOOP, edits).every] == ["data", "forward", "optimizer"]


def test_a_job_that_does_not_repeat_itself_is_not_blamed(compare):
    results = compare(LOOP, LOOP, [UNSEEDED])
    assert [(result.status, result.cause) for result in results.every] == [("unchecked", "not-repeatable")]


@pytest.fixture(scope="module")
def in_a_matrix(check):
    """What is found from the signatures alone, as evidence holds them."""

    @functools.cache
    def record(version, command, *edits):
        result = check(command, edits=edits, side=Side("", leads=True))["drift"]
        stored = from_data(Result, json.loads(json.dumps(to_data(result) | {"model": "job"})))
        return evidence(demand(version), signatures=(stored,))

    def findings(lead, other, edits):
        sameness = compare_environments([record("1", lead), record("2", other, *edits)])
        print(*sameness.sentences, sep="\n")
        return [result for _, result in sameness.findings]

    return findings


#: A signature holds no values of the files that are loaded or saved.
UNSIGNED = ("another checkpoint", "other saved values", "one more epoch")


@pytest.mark.parametrize("name", [name for name in CHANGES if name not in UNSIGNED])
def test_signatures_find_a_change_in_its_stage(in_a_matrix, name):
    command, edit, stage, _ = CHANGES[name]
    found = in_a_matrix(command, command, [edit])
    assert [result.cause for result in found if result.status == "fault"] == [stage], found


@pytest.mark.parametrize("name", ["itself", "recomputed", "bf16", "another order", "another seed", "AutoTP"])
def test_signatures_of_the_same_computation_agree(in_a_matrix, name):
    assert in_a_matrix(*SAME[name][:3]) == []


def test_signatures_agree_under_another_wrapper(in_a_matrix):
    assert in_a_matrix(f"{TWO} compared.py", f"{TWO} compared.py --wrap zero2", []) == []


@pytest.mark.parametrize(("edits", "cause"), [(SAME["renamed"][2], "unlike"), ([UNSEEDED], "not-repeatable")])
def test_signatures_blame_nothing_that_cannot_be_compared(in_a_matrix, edits, cause):
    assert [(one.status, one.cause) for one in in_a_matrix(LOOP, LOOP, edits)] == [("unchecked", cause)]
