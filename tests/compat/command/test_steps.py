"""Every step of any loop is judged, and to depart from the plain gradient on purpose is no fault."""

import sys

import pytest

from tests.compat.command.running import TWO, alarms, line_at

PLAIN = f"{TWO} plain.py"
SET_UP, EDIT = "# Set up.", "# Edit the gradient."
BACKWARD, STEP, CLEAR = "cross_entropy(model(x), y).backward()", "optimizer.step()", "optimizer.zero_grad()"
UNWRAPPED = ("nn.parallel.DistributedDataParallel(net)", "net")
ON_WEIGHTS = ("gradients", "clipping", "optimizer", "lr", "agreement", "saved-weights")

JOIN = [
    (SET_UP, "loader = DataLoader(TensorDataset(*data[:24] if rank == 0 else data[24:]), batch_size=8)"),
    ("    epoch(number)", "    with model.join():\n        epoch(number)"),
]
POWER_SGD = (
    SET_UP,
    "from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as power\n"
    "model.register_comm_hook(power.PowerSGDState(None, 2, start_powerSGD_iter=2), power.powerSGD_hook)",
)
SAM = f"""{BACKWARD}
    ascent = [0.05 * p.grad for p in net.parameters()]
    net.zero_grad()
    torch._foreach_add_([p.data for p in net.parameters()], ascent)
    {BACKWARD}
    torch._foreach_sub_([p.data for p in net.parameters()], ascent)"""
TOGETHER = f"""{CLEAR}
    for p in net.parameters() if step % 4 == 0 else ():
        dist.%s"""
OWN_CLIP = """factor = %s / torch.nn.utils.get_total_norm([p.grad for p in net.parameters()])
    torch._foreach_mul_([p.grad for p in net.parameters()], %s)"""
REDUCE = """for p in net.parameters():
        dist.all_reduce(p.grad)
        p.grad /= world"""
CLIP = "nn.utils.clip_grad_norm_(net.parameters(), 0.1)"
COUNTED = """dist.all_reduce(count := (y > 0).sum())
    ((cross_entropy(model(x), y, reduction="none") * (y > 0)).sum() * %s / count).backward()"""
NO_LOADER = (SET_UP, "loader = list(zip(torch.randn(4, 8, 32), torch.randint(4, (4, 8))))")
STREAM = """stream = torch.randn(400, 32, generator=torch.Generator().manual_seed(0)).split(8)
loader = [(x, x[:, :4].argmax(1)) for x in stream[rank :: %s][:12]]"""
NEGATIVES = """views = x.repeat(2, 1) + 0.1 * torch.randn(2 * len(x), 32)
    a, b = nn.functional.normalize(model(views)).chunk(2)
    cross_entropy(gather(a) @ gather(b).T / 0.1, torch.arange(world * len(x))).backward()"""
GATHER = """import torch.distributed.nn
def gather(mine):
    parts = list(torch.distributed.nn.all_gather(%s))
    parts[rank] = %s
    return torch.cat(parts)"""
SECOND_MODEL = """other = nn.parallel.DistributedDataParallel(nn.Linear(32, 4))
for_other = torch.optim.SGD(other.parameters(), 0.1)
schedules = [torch.optim.lr_scheduler.LinearLR(one) for one in (optimizer, for_other)]"""
BOTH = """(cross_entropy(model(x), y) / 2).backward()
    (cross_entropy(other(x), y) / %s).backward()
    if step %% 2:
        return
    for_other.step()
    for_other.zero_grad()"""
SPARSE = [
    ("nn.Linear(32, 128), nn.GELU(), nn.Linear(128, 4)", "nn.EmbeddingBag(500, 4, sparse=True)"),
    ("model(x)", "model((50 * x.abs()).long())"),
    ("AdamW(model.parameters()", "SparseAdam(list(model.parameters())"),
]
SCHEDULES = f"{CLEAR}\n    for schedule in schedules[:%d]:\n        schedule.step()"


def together(call):
    return CLEAR, TOGETHER.replace("%s", call)


@pytest.mark.parametrize(
    ("edits", "warnings"),
    [
        ([*JOIN, ("AdamW", "SGD")], set()),
        (JOIN, {"joined"}),
        ([POWER_SGD, (EDIT, CLIP)], {"compressed"}),
        ([(BACKWARD, SAM)], set()),
        ([UNWRAPPED, together("all_reduce(p.data.div_(world))")], {"local-sgd"}),
        ([(EDIT, OWN_CLIP % (0.7, "factor.clamp(max=1)"))], set()),
        ([(EDIT, "for p in net.parameters():\n        p.grad.clamp_(-0.01, 0.01)")], set()),
        ([UNWRAPPED, (EDIT, f"{REDUCE}\n    nn.utils.clip_grad_value_(net.parameters(), 0.01)")], set()),
        ([NO_LOADER, (BACKWARD, COUNTED % "world")], set()),
        ([(SET_UP, GATHER % ("mine", "parts[rank]")), (BACKWARD, NEGATIVES)], set()),
        ([(SET_UP, SECOND_MODEL), (BACKWARD, BOTH % 2), (CLEAR, SCHEDULES % 2)], set()),
        ([("torch.optim.AdamW(", "torch.optim.Adafactor(")], set()),
        (SPARSE, set()),
        ([(EDIT, CLIP), (BACKWARD, "(cross_entropy(model(x), y) * 0.001**step).backward()")], set()),
        ([(STEP, f"step == 7 or {STEP}")], set()),
        ([(STEP, f"{STEP}\n    step == 6 and optimizer.state.clear()")], set()),
    ],
)
def test_what_is_meant_is_no_fault(check_command, edits, warnings):
    results = check_command(PLAIN, only=ON_WEIGHTS, edits=edits)
    assert not alarms(results)
    assert {result.cause for result in results.every if result.impact} == warnings


@pytest.mark.parametrize(
    ("edits", "check", "cause", "words"),
    [
        ([(CLEAR, f"step >= 8 or {CLEAR}")], "gradients", "stale", "starts at step 9"),
        ([POWER_SGD, (CLEAR, f"step >= 8 or {CLEAR}")], "gradients", "values", "step 9"),
        ([UNWRAPPED, together("broadcast(p.data, 0)")], "gradients", "missing-rank", "not reduced"),
        ([(EDIT, OWN_CLIP % (100, "factor"))], "clipping", "scaled-up", "limit of 100"),
        ([UNWRAPPED, (EDIT, f"{CLIP}\n    {REDUCE}")], "clipping", "local-norm", "over all ranks"),
        ([NO_LOADER, (BACKWARD, COUNTED % 1)], "gradients", "scale", "2.00 times too small"),
        ([(SET_UP, STREAM % 1)], "samples", "overlap", "repeat each other"),
        (
            [(SET_UP, GATHER % ("mine.detach()", "mine")), (BACKWARD, NEGATIVES)],
            *("gradients", "scale", "2.00 times too small"),
        ),
        ([(SET_UP, SECOND_MODEL), (BACKWARD, BOTH % 1)], "gradients", "scale", "the accumulation count"),
        ([(SET_UP, SECOND_MODEL), (BACKWARD, BOTH % 2), (CLEAR, SCHEDULES % 1)], "lr", "never", "never"),
        (
            [
                (
                    SET_UP,
                    "optimizer.register_step_post_hook(lambda *_: spoil and net[0].weight.data.mul_(0.99))",
                ),
                (EDIT, "globals()['spoil'] = step == 10"),
            ],
            *("optimizer", "values", "0.weight"),
        ),
    ],
)
def test_a_mistake_is_found_wherever_it_is(check_command, edits, check, cause, words):
    results = check_command(PLAIN, only=[check], edits=edits)
    assert results.causes(check) - {"compressed"} == {cause}
    assert results[check].status == "fault" and words in results[check].reason


def test_ranks_that_share_out_a_stream_do_not_overlap(check_command):
    assert (
        check_command(PLAIN, only=["samples"], edits=[(SET_UP, STREAM % "world")])["samples"].status == "pass"
    )


def test_clipping_before_the_reduction_is_not_blamed_on_the_gradient(check_command, tmp_path):
    edits = [UNWRAPPED, (EDIT, f"{CLIP}\n    {REDUCE}")]
    results = check_command(PLAIN, only=["gradients", "clipping"], edits=edits)
    assert alarms(results).keys() == {"clipping"}
    assert (
        "after the all-reduce" in results["clipping"].fix and line_at(tmp_path, results["clipping"]) == CLIP
    )


def test_one_lost_row_of_a_large_gradient_is_found_and_located(check_command):
    lose = """def send(state, bucket):
    for parameter, gradient in zip(bucket.parameters(), bucket.gradients()):
        if parameter is net[0].weight:
            gradient[100] = 0
    sent = dist.all_reduce(bucket.buffer().div_(world), async_op=True)
    return sent.get_future().then(lambda f: f.value()[0])
model.register_comm_hook(None, send)"""
    found = check_command(PLAIN, only=["gradients"], edits=[(SET_UP, lose)])["gradients"]
    assert found.cause == "zeros" and "0.weight[3200:3232]" in found.reason


def test_the_steps_before_a_crash_are_judged(check_command):
    results = check_command(PLAIN, edits=[(EDIT, "assert step < 6")])
    assert results["gradients"].status == "pass" and "5 steps before" in results["gradients"].notes[-1]
    assert "AssertionError" in alarms(results)["saved-weights"]


@pytest.mark.parametrize(("ends", "cause"), [("index + 1 == len(loader)", ""), ("False", "dropped")])
def test_the_last_window_of_an_epoch_that_is_too_long_to_run_is_judged(check_command, ends, cause):
    windows = f"""        count = min(4, len(loader) - index // 4 * 4)
        (cross_entropy(model(x), y) / count).backward()
        if index % 4 == 3 or {ends}:
            optimizer.step()
            model.zero_grad()"""
    edits = [
        ("randn(64, 32)", "randn(16 * 402, 32)"),
        ("        train(x, y, 4 * number + index + 1)", windows),
    ]
    found = check_command(PLAIN, only=["last-window"], edits=edits)["last-window"]
    assert (found.status, found.cause) == ("pass", cause)


LARGE = """
import resource, torch

def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024

start = peak_megabytes()
model = torch.nn.Sequential(*(torch.nn.Linear(2000, 2000, bias=False) for _ in range(8)))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for _ in range(4):
    (model(torch.randn(1, 2000)).square().mean() / 4).backward()
optimizer.step()
# The weights and the gradients take 128 MB each.
assert peak_megabytes() - start < 3 * 256
"""


@pytest.mark.skipif(sys.platform != "linux", reason="ru_maxrss is in kilobytes only on Linux")
def test_a_model_of_32_million_parameters_is_judged_in_little_memory(check_command, tmp_path):
    (tmp_path / "large.py").write_text(LARGE)
    results = check_command("python large.py", only=["gradients", "optimizer"])
    assert not alarms(results) and len(results) == 2
