"""Writes a faulty trial out as a script that needs no shardgate.

The script reads the gradient as a probe does, from one step of SGD at a large rate. Steps before the
faulty one have a rate of 0, so that neither master weights nor their restoring are needed.
"""

from __future__ import annotations

import dataclasses
import os
import pprint
from typing import Any
from unittest import mock

from shardgate_compat.checks.engine.scenarios.pipeline_model import layers_and_data
from shardgate_compat.checks.engine.scenarios.pipeline_trial import PipelineTrial, Reading
from shardgate_compat.hunt import loops
from shardgate_compat.hunt.messages import Script
from shardgate_compat.hunt.quotes import quote
from shardgate_compat.models import generated, miniatures
from shardgate_compat.models.specimen import make_checkable
from shardgate_compat.oracle.tolerance import MARGIN
from shardgate_compat.patches import when_imported
from shardgate_compat.protocol import Job, Result
from shardgate_compat.protocol.catalog import packages_needed
from shardgate_compat.protocol.shapes import parse_shape
from shardgate_compat.protocol.verdict import Unchecked
from shardgate_compat.shims import SHIMS
from shardgate_compat.subjects.deepspeed_config import deepspeed_config
from shardgate_compat.subjects.recipe import PROBE_LR
from shardgate_compat.subjects.recorder import Recorder
from shardgate_compat.subjects.trial import Trial

_MOST_SAMPLE_VALUES = 20_000
#: A script's truth lets a model cast to fp32 where it likes, so it is no sharper than this.
_LEAST_TOLERANCE = 1e-5

_FRAME = '''\
import faulthandler
import os
import sys
import tempfile

os.environ.update({environment})
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")

{imports}

{constants}


{model}


def micro_batch(step, index, replica, dtype={input_dtype}, device=DEVICE):
    first = ((step * ACCUMULATE + index) * REPLICAS + replica) * MICRO_BATCH
    rows = {{key: value[first : first + MICRO_BATCH] for key, value in SAMPLES.items()}}
    return {{key: v.to(device, dtype if v.is_floating_point() else None) for key, v in rows.items()}}


def begin_step(step, model, optimizer):
    """Only the last step moves the weights, so their change is LR times its gradient."""
    for group in optimizer.param_groups:
        group["lr"] = LR if step == STEPS - 1 else 0.0{idle}


def true_gradient():
    """The last step's mean gradient, in one process, in float64."""
    model = build().double()
    begin_step(STEPS - 1, model, torch.optim.SGD(model.parameters(), lr=LR))
    for index in range(ACCUMULATE):
        for replica in range(REPLICAS):
            batch = micro_batch(STEPS - 1, index, replica, torch.float64, "cpu")
            ({loss} / (ACCUMULATE * REPLICAS)).backward()
    if CLIP:
        torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP)
    return {{name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in model.named_parameters()}}


{train}


def run(rank, folder):
    faulthandler.dump_traceback_later({deadline:g}, exit=True)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    os.environ.update(WORLD_SIZE=str(RANKS), LOCAL_WORLD_SIZE=str(RANKS))
{prepare}    dist.init_process_group("{backend}", f"file://{{folder}}/store", rank=rank, world_size=RANKS)
    true, before = true_gradient(), dict(build().double().named_parameters())
    after = {{name: weight.double().cpu() for name, weight in train(build(), rank).items()}}
{join}    seen = {{name: (before[name].detach() - after[name]) / LR for name in true}}
    left, right = (torch.cat([each[name].flatten() for name in true]) for each in (seen, true))
    error, scale = float((left - right).norm() / right.norm()), float(left @ right / (right @ right))
    verdict = "right" if error <= TOLERANCE else "WRONG"
    lines = [f"  {{name}}: norm {{seen[name].norm():.4g}}, true {{true[name].norm():.4g}}" for name in true]
    lines.append(f"rank {{rank}}: {{verdict}}: error {{error:.4g}}, scale {{scale:.4g}}")
    print("\\n".join(lines) + "\\n", end="", flush=True)
    dist.barrier()
    os._exit(verdict == "WRONG")


{libraries}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        method = "fork" if sys.platform == "linux" and DEVICE == "cpu" else "spawn"
        torch.multiprocessing.start_processes(run, (folder,), nprocs=RANKS, start_method=method)
'''

_IDLE = """
    for module in model.modules():
        if isinstance(module, Sometimes):
            module.active = step % 2 == 0"""

_JOIN = """\
    stages = [None] * RANKS
    dist.all_gather_object(stages, after)
    after = {name: weight for stage in (*stages, after) for name, weight in stage.items()}
"""

_ROUNDED = """\
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16().half().float()  # values that every precision holds
    return model"""


def write_script(trial: Trial, result: Result, reading: Reading, deadline: float) -> Script:
    """`reading` is empty if the fault is not a wrong gradient."""
    # The clipping checks describe their worst step, and the others their first wrong one.
    steps = sorted(reading, key=lambda pair: -pair[1].excess) if trial.recipe.clip else reading
    wrong = next(((step, seen) for step, seen in steps if seen.excess > 1), None)
    # The script reads weights in the subject's precision, which adds one rounding.
    roundoff = trial.arithmetic.roundoff
    tolerance = max(wrong[1].tolerance + roundoff if wrong else 4 * MARGIN * roundoff, _LEAST_TOLERANCE)
    # Shims are named by the ranks, and ranks that failed have named none.
    shims = result.shims or shims_for(trial.job)
    try:
        code = script_code(trial, wrong[0].number if wrong else trial.steps, tolerance, shims, deadline)
    except Unchecked as unchecked:
        return Script(missing=str(unchecked))
    return Script(code, error=wrong[1].error, scale=wrong[1].scale) if wrong else Script(code)


def shims_for(job: Job) -> tuple[str, ...]:
    """Those of the job's libraries."""
    packages = packages_needed(job.subject, job.setup.backend, job.model)
    return tuple(name for name, shim in SHIMS.items() if shim.module.partition(".")[0] in packages)


def script_code(trial: Trial, steps: int, tolerance: float, shims: tuple[str, ...], deadline: float) -> str:
    """A script that judges the step of this number. Raises `Unchecked` if it cannot be written."""
    job, piped = trial.job, isinstance(trial, PipelineTrial)
    if job.subject not in loops.SCRIPTED:
        raise Unchecked(f"The subject {job.subject} comes from another package.")
    if job.subject == "trainer" and job.setup.trainer.get("label_smoothing_factor"):
        raise Unchecked("A script's truth is the model's own loss, which has no label smoothing.")
    chosen = [SHIMS[name] for name in shims if name in SHIMS] if job.device == "cpu" else []
    classes, build = _model(trial)
    model_imports, model = quote(classes)
    shim_imports, shim_code = quote([*[when_imported] * bool(chosen), *(shim.apply for shim in chosen)])
    imports = {"import torch", "import torch.distributed as dist", *model_imports, *shim_imports}
    imports -= {"import os", "import sys", "from torch import distributed as dist"}
    libraries = {*packages_needed(job.subject, job.setup.backend, job.model)} - {"torch"}
    libraries |= {loops.library_of(trial)} if trial.backend == "deepspeed" else set()
    # The libraries come last, because old releases cannot be imported before their shim.
    loading = ["# These let it run on a CPU. They touch no arithmetic."] * bool(chosen)
    loading += [f'# {shim.summary}\nwhen_imported("{shim.module}", {shim.apply.__name__})' for shim in chosen]
    loading += [f"import {name}" for name in sorted(libraries)]
    return _FRAME.format(
        environment=_literal(_environment(trial), len("os.environ.update(")),
        imports="\n".join(sorted(imports, key=lambda line: (line.startswith("from"), line))),
        constants=_constants(trial, steps, tolerance),
        model="\n\n\n".join([*model, build]),
        input_dtype="DTYPE" if trial.backend == "deepspeed" else "torch.float32",
        idle=_IDLE * (trial.specimen.phase(1) != 0),
        loss='loss_fn(model(batch["inputs"]), batch["labels"])' if piped else 'model(**batch)["loss"]',
        train=loops.train_function(trial),
        libraries="\n\n\n".join([*shim_code, "\n".join(loading)]),
        deadline=deadline,
        prepare="    torch.cuda.set_device(rank)\n" * (job.device == "cuda"),
        backend="gloo" if job.device == "cpu" else "nccl",
        join=_JOIN * piped,
    )


def _literal(value: Any, column: int) -> str:
    text = pprint.pformat(value, width=110 - column, compact=True, sort_dicts=False)
    return text.replace("\n", "\n" + " " * column)


def _environment(trial: Trial) -> dict[str, str]:
    found = {"OMP_NUM_THREADS": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}
    if trial.backend == "deepspeed":
        found["DS_ACCELERATOR"] = trial.job.device
    if trial.job.device == "cpu":
        found["CUDA_VISIBLE_DEVICES"] = ""
    if trial.job.subject in ("accelerate", "trainer"):
        from shardgate_compat.subjects.launch import set_launch_environment

        with mock.patch.dict(os.environ, clear=True):
            recorder = mock.Mock(Recorder, model=trial.specimen.template, adjustments=[])
            set_launch_environment(trial, recorder)
            found |= os.environ
    return found


def _constants(trial: Trial, steps: int, tolerance: float) -> str:
    job, setup = trial.job, trial.job.setup
    ranks = job.world * (trial.stages if isinstance(trial, PipelineTrial) else 1)
    lines = [
        f"RANKS, REPLICAS = {ranks}, {job.world}",
        f"ACCUMULATE, MICRO_BATCH = {setup.accumulate}, {setup.micro_batch}",
        f"STEPS, LR, CLIP = {steps}, {PROBE_LR}, {trial.recipe.clip}",
        f'DEVICE, DTYPE = "{job.device}", {trial.dtype}',
        f"TOLERANCE = {tolerance:.2g}  # several times the error of rounding alone",
    ]
    if trial.backend == "deepspeed":
        lines.append(f"CONFIG = {_literal(deepspeed_config(trial, []), len('CONFIG = '))}")
    if not isinstance(trial, PipelineTrial):
        samples = dataclasses.replace(trial, steps=steps).samples()
        if sum(value.numel() for value in samples.values()) > _MOST_SAMPLE_VALUES:
            raise Unchecked("The samples are too large to write out.")
        rows = [
            f'    "{key}": torch.tensor({_literal(value.tolist(), len(key) + 21)}),'
            for key, value in samples.items()
        ]
        lines += ["SAMPLES = {", *rows, "}"]
    return "\n".join(lines)


def _model(trial: Trial) -> tuple[list[Any], str]:
    """What to quote, and the code of ``build()``."""
    template, seed = trial.specimen.template, trial.job.seed
    start = f"def build():\n    torch.manual_seed({seed})\n"
    if isinstance(trial, PipelineTrial):
        call = f"layers_and_data({trial.stages}, {{}}, seed={seed}{', tied=True' * trial.tied})"
        return [layers_and_data], (
            f'SAMPLES = dict(zip(("inputs", "labels"), {call.format(trial.size)}[1:]))\n\n\n'
            f"def build():\n    return nn.Sequential(*{call.format(0)}[0])\n\n\n"
            "def loss_fn(output, labels):\n    return nn.functional.mse_loss(output.float(), labels.float())"
        )
    if isinstance(template, generated.Model):
        shape = parse_shape(trial.job.model)
        given = {
            "width": shape.width,
            "depth": shape.depth,
            "vocabulary": shape.vocabulary,
        } | shape.features()
        arguments = ", ".join(f"{key}={value}" for key, value in given.items())
        return [generated.Model], f"{start}    model = Model({arguments})\n{_ROUNDED}"
    if isinstance(template, miniatures.LanguageModel):
        flags = f"idle={trial.specimen.phase(1) != 0}, logits={template.returns_logits}"
        return [type(template), make_checkable], f"{start}    return make_checkable(LanguageModel({flags}))"
    if type(template).__module__.startswith("transformers.") and ":" not in trial.job.model:
        config: Any = template.config
        return [make_checkable], (
            f"{start}    config = {_literal(config.to_diff_dict(), 13)}\n"
            "    config = transformers.AutoConfig.for_model(**config)\n"
            f"    return make_checkable(transformers.{type(template).__name__}(config))"
        )
    raise Unchecked(f"The fault needs the model {trial.job.model}, which a script cannot build by itself.")
