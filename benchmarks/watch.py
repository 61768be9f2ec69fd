"""Times a job alone, under watch and under TrainCheck, and simulates what 1,024 ranks write.

python -m benchmarks.watch [steps] [ranks] [--traincheck FOLDER] [--device cuda]

TrainCheck is installed apart, and with no torch of its own:
pip install --target FOLDER --no-deps traincheck astor orjson watchdog numba llvmlite polars polars-runtime-32
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import torch

from shardgate_compat.observe.events import Backward, Model, Optimizer, Step, Term
from shardgate_compat.observe.fingerprints import Fingerprint
from shardgate_compat.observe.parts import SAMPLE, Part
from shardgate_compat.observe.sketches import ORDERS, WIDTH, Summary
from shardgate_compat.protocol.verdict import Verdict
from shardgate_compat.ranks.system import ONE_THREAD
from shardgate_compat.watch.folder import About, Run, Tally, write_record
from shardgate_compat.watch.judge import judged
from shardgate_compat.watch.pace import Pace
from shardgate_compat.watch.spans import encoded, packed

JOB = """
import json, os, time
import torch

width, layers, rows, steps = map(int, os.environ["SIZES"].split())
device = os.environ["DEVICE"]
torch.manual_seed(0)
parts = [part for _ in range(layers) for part in (torch.nn.Linear(width, width), torch.nn.Tanh())]
model = torch.nn.Sequential(*parts).to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
clock = time.process_time if device == "cpu" else time.perf_counter
times = [clock()]
for step in range(steps):
    inputs = torch.randn(rows, width, device=device)
    torch.nn.functional.mse_loss(model(inputs), inputs.sin()).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    if device == "cuda":
        torch.cuda.synchronize()
    times.append(clock())
with open(os.environ["TIMES"], "w") as file:
    json.dump([later - earlier for earlier, later in zip(times, times[1:])], file)
"""
#: The width, the layers, the rows of a batch, and the steps: ours, and those under TrainCheck.
MODELS = {"1M": (512, 4, 64, 10_000, 200), "120M": (2048, 29, 64, 24, 3)}
#: glibc raises these by itself once a large block is freed. Our first span frees one, which would make the
#: watched job a third faster than the plain one.
STEADY_MALLOC = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(64 << 20)}
WATCH = [sys.executable, "-m", "shardgate_matrix", "watch", "--json", "out.json", "--", sys.executable]
WORLD, TENSORS, STEP_SECONDS = 1024, 100, 2.0


def step_times(folder, prefix, sizes, device, variables=()):
    given = {"SIZES": " ".join(map(str, sizes)), "DEVICE": device, "TIMES": str(folder / "times.json")}
    variables = os.environ | ONE_THREAD | STEADY_MALLOC | given | dict(variables)
    subprocess.run([*prefix, "job.py"], cwd=folder, env=variables, check=True, stdout=subprocess.DEVNULL)
    return json.loads((folder / "times.json").read_text())


def spans_in(steps, step_seconds, span_seconds, size):
    """How many the recorder takes after its first, at these costs."""
    with mock.patch("time.monotonic") as clock:
        clock.return_value, count = 0.0, 0
        pace = Pace()
        for step in range(3, steps):
            clock.return_value = step * step_seconds
            if step == 3 or pace.is_due(step):
                pace.paid(step, span_seconds, size)
                count += 1
    return count - 1


def time_hooks(device):
    """What a step between spans pays. That is the same for any model, and shows best on the smallest."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "job.py").write_text(JOB)
        medians = {"plain": [], "watched": []}
        for _ in range(3):
            for name, prefix in (("plain", [sys.executable]), ("watched", WATCH)):
                # The machine's speed wanders by more than the difference, so the fastest stretch counts.
                times = step_times(folder, prefix, (2, 1, 1, 20_000), device)
                medians[name] += (statistics.median(times[at : at + 200]) for at in range(0, len(times), 200))
    plain, watched = (1e6 * min(own) for own in medians.values())
    print(f"Between spans a step takes {watched - plain:.0f} µs more: {watched:.0f} against {plain:.0f}")


def time_steps(name, device, traincheck):
    *sizes, steps, few = MODELS[name]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "job.py").write_text(JOB)
        plain = step_times(folder, [sys.executable], (*sizes, steps), device)
        watched = step_times(folder, WATCH, (*sizes, steps), device)
        spans = json.loads((folder / "out.json").read_text())["judged"][0]["spans"]
        usual = statistics.median(plain)
        print(f"{name}, {steps} steps of {1000 * usual:.1f} ms")
        print(f"  watched: in all {sum(watched) / sum(plain):.3f} times as long as alone")
        print(f"  its median step: {statistics.median(watched) / usual:.3f} times")
        # Two processes differ by more than that, so a span is also held against its own job's steps.
        costs = [sum(watched[last - 3 : last]) - 3 * statistics.median(watched) for _, last in spans]
        costs[0] -= sum(plain[:3]) - 3 * usual
        share = sum(costs) / (sum(watched) - sum(costs))
        print(f"  its {len(spans)} spans: {share:.1%}. First {costs[0]:.2f} s, last {costs[-1]:.2f} s")
        for longer in (1_000, 10_000, 100_000):
            spent = costs[0] + costs[-1] * spans_in(longer, usual, costs[-1], 1)
            print(f"  worked out from those for {longer} steps: {spent / (longer * usual):.2%}")
        if traincheck:
            # It replaces PYTHONPATH with the script's folder.
            for package in traincheck.absolute().iterdir():
                (folder / package.name).symlink_to(package)
            collect = [sys.executable, "-m", "traincheck.collect_trace", "--models-to-track", "model", "-p"]
            theirs = step_times(folder, collect, (*sizes, few), device)
            print(f"  TrainCheck's median step: {statistics.median(theirs) / usual:.1f} times")


def simulated_span(rank, parts, mean, generator):
    """What a rank of FSDP writes, with drawn numbers. Its own gradient is `mean`, and noise that cancels."""

    def drawn(count, dtype=torch.float32):
        return torch.randn(count, generator=generator, dtype=dtype)

    def weights(step):
        return {name: Fingerprint(part, drawn(SAMPLE // WORLD), step) for name, part in parts.items()}

    names, noise = tuple(parts), torch.Generator().manual_seed(rank // 2)
    yield Model(
        rank=rank, world=WORLD, title="Simulated", wrapper="FSDP2", stage=3, trainable=names, training=True,
        causal=False, sums=(), start={}, weights=(), hook="",
    )  # fmt: skip
    yield Optimizer("", names)
    for step in range(3):
        own = mean[step] + (-1) ** rank * torch.randn(mean[step].shape, generator=noise, dtype=torch.float64)
        yield Backward(
            place="", gradient=dict(zip(names, own, strict=True)), gradient_dtypes=frozenset([torch.float32]),
            scale=1.0, loss=1.0, terms=(Term("mean", 1.0),), dtype=torch.float32, direct=True, batch=None,
            inputs="", random="", rows=(), draws=False, tokens=False, gathers=False,
        )  # fmt: skip
        norms = dict.fromkeys(ORDERS, 1.0)
        gradient = {
            name: Summary(
                sketch=sketch / WORLD, is_whole=False, part=parts[name], sample=drawn(1), norms=norms
            )
            for name, sketch in zip(names, own, strict=True)
        }
        yield Step(
            place="", optimizer=0, identity=0, kind="torch.optim.AdamW", time=0.0, engine_clip=None,
            options={name: {"lr": 1e-4} for name in names}, state=0.0, state_after=0.0,
            before=weights(step), after=weights(step + 1),
            gradient=gradient, weights=(), updates=(Verdict("pass"),),
        )  # fmt: skip


def simulate_ranks():
    generator, shape = torch.Generator().manual_seed(0), (8192, 8192)
    mean, size = (
        torch.randn(3, TENSORS, WIDTH, generator=generator, dtype=torch.float64),
        8192 * 8192 // WORLD,
    )
    with tempfile.TemporaryDirectory() as scratch:
        run, unpacked = Run(Path(scratch)), 0
        write_record(
            run.path / "run.json", About(world=WORLD, launch="", device="cpu", python="", versions={})
        )
        run.span(1).mkdir()
        for rank in range(WORLD):
            parts = {
                f"layers.{index}.weight": Part(shape, rank * size, (rank + 1) * size)
                for index in range(TENSORS)
            }
            content = encoded(simulated_span(rank, parts, mean, generator))
            unpacked += len(content)
            (run.span(1) / str(rank)).write_bytes(packed(content))
        written = sum(file.stat().st_size for file in run.span(1).iterdir())
        started = time.process_time()
        tally = judged(run, Tally())
        seconds = time.process_time() - started
    assert tally.steps == 3 and {result.status for result in tally.results} == {"pass"}, tally
    day = int(24 * 3600 / STEP_SECONDS)
    hourly = spans_in(day, STEP_SECONDS, 0.0, unpacked) / 24
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(f"{WORLD} ranks, {TENSORS} tensors of {shape}, a step in {STEP_SECONDS:g} s")
    print(f"  a span is {written / 1e9:.2f} GB, judged in {seconds:.0f} s and {memory:.1f} GB")
    print(
        f"  an hour: {hourly:.1f} spans, {hourly * written / 1e9:.2f} GB, {hourly * seconds:.0f} s to judge"
    )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "parts", nargs="*", default=["steps", "ranks"], help="steps, ranks, hooks, 1M or 120M"
    )
    parser.add_argument("--traincheck", type=Path, metavar="FOLDER")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    args = parser.parse_args()
    torch.set_num_threads(1)
    if {"hooks", "steps"} & set(args.parts):
        time_hooks(args.device)
    for name in MODELS:
        if {name, "steps"} & set(args.parts):
            time_steps(name, args.device, args.traincheck)
    if "ranks" in args.parts:
        simulate_ranks()


if __name__ == "__main__":
    main()
