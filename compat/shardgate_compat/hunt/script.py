"""Writes a faulty trial out as a script that needs no shardgate: the subject's own loop, in `standalone`."""

from __future__ import annotations

import dataclasses
import importlib
import os
import pprint
import re
from typing import Any
from unittest import mock

from shardgate_compat.checks.engine.scenarios import pipeline_trial
from shardgate_compat.checks.engine.scenarios.pipeline_trial import PipelineTrial, pipeline_layers
from shardgate_compat.checks.expected.case import ComparedStep
from shardgate_compat.hunt import standalone
from shardgate_compat.hunt.messages import Script
from shardgate_compat.hunt.quotes import quote
from shardgate_compat.libraries import SHIMS
from shardgate_compat.libraries.library import Shim
from shardgate_compat.models import generated, miniatures
from shardgate_compat.models.specimen import make_checkable
from shardgate_compat.oracle.tolerance import MARGIN
from shardgate_compat.patches import after_import
from shardgate_compat.protocol import Job, Result
from shardgate_compat.protocol.catalog import packages_needed
from shardgate_compat.protocol.shapes import parse_shape
from shardgate_compat.protocol.verdict import Unchecked
from shardgate_compat.ranks.rank import BACKENDS
from shardgate_compat.templates.deepspeed_config import deepspeed_config
from shardgate_compat.templates.environment import set_launch_environment
from shardgate_compat.templates.recipe import READING_LR
from shardgate_compat.templates.supplies import Supplies
from shardgate_compat.templates.trial import Trial

_MOST_SAMPLE_VALUES = 20_000
#: A script's truth lets a model cast to fp32 where it likes, so it is no sharper than this.
_LEAST_TOLERANCE = 1e-5

_FRAME = """\
import os
import sys

os.environ.update({environment})
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")

{shims}{imports}

trial = {trial}


{build}


{definitions}


if __name__ == "__main__":
    main(trial, build, train)
"""

_ROUNDED = """\
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16().half().float()  # values that every precision holds
    return model"""


def write_script(trial: Trial, result: Result, steps: list[ComparedStep], deadline: float) -> Script:
    """`steps` is empty if the fault is not a wrong gradient."""
    # The clipping checks describe their worst step, and the others their first wrong one.
    if trial.recipe.clip:
        steps = sorted(steps, key=lambda step: -step.seen.excess)
    wrong = next((step for step in steps if step.seen.excess > 1), None)
    # The script reads weights in the subject's precision, which adds one rounding.
    roundoff = trial.arithmetic.roundoff
    tolerance = max(wrong.seen.tolerance + roundoff if wrong else 4 * MARGIN * roundoff, _LEAST_TOLERANCE)
    # Shims are named by the ranks, and ranks that failed have named none.
    shims = result.shims or shims_for(trial.job)
    try:
        code = script_code(trial, wrong.expected.number if wrong else trial.steps, tolerance, shims, deadline)
    except Unchecked as unchecked:
        return Script(missing=str(unchecked))
    return Script(code, error=wrong.seen.error, scale=wrong.seen.scale) if wrong else Script(code)


def shims_for(job: Job) -> tuple[str, ...]:
    """Those of the job's libraries."""
    packages = packages_needed(job.subject, job.setup.backend, job.model)
    return tuple(name for name, shim in SHIMS.items() if shim.module.partition(".")[0] in packages)


def script_code(trial: Trial, steps: int, tolerance: float, shims: tuple[str, ...], deadline: float) -> str:
    """A script that judges the step of this number. Raises `Unchecked` if it cannot be written."""
    job, trial = trial.job, dataclasses.replace(trial, steps=steps)
    if not trial.subject.module.startswith("shardgate_compat."):
        raise Unchecked(f"The subject {job.subject} comes from another package.")
    if trial.subject.is_trainer and job.setup.trainer.get("label_smoothing_factor"):
        raise Unchecked("A script compares with the model's own loss, which has no label smoothing.")
    loop = (
        pipeline_trial if isinstance(trial, PipelineTrial) else importlib.import_module(trial.subject.module)
    )
    classes, build = _model(trial)
    imports, definitions = quote([*classes, loop.train, standalone.main], standalone.STAND_INS)
    imports |= {"from types import SimpleNamespace", *(["import transformers"] * ("transformers." in build))}
    read = set(re.findall(r"\.(\w+)", "".join(definitions)))
    return _FRAME.format(
        environment=_literal(_environment(trial), len("os.environ.update(")),
        # They come first, because old releases cannot be imported before their shim.
        shims=_shims([SHIMS[name] for name in shims if name in SHIMS and job.device == "cpu"]),
        imports=_imports(imports),
        trial=_namespace(_fields(trial, read, tolerance, deadline), 0),
        build=build,
        definitions="\n\n\n".join(definitions),
    )


def _imports(lines: set[str]) -> str:
    return "\n".join(sorted(lines - {"import os", "import sys"}, key=lambda line: (line[0] == "f", line)))


def _shims(shims: list[Shim]) -> str:
    if not shims:
        return ""
    imports, definitions = quote([after_import, *(shim.apply for shim in shims)], standalone.STAND_INS)
    calls = [f'# {shim.summary}\nafter_import("{shim.module}", {shim.apply.__name__})' for shim in shims]
    title = "# This part lets the libraries run on a CPU. It touches no arithmetic.\n"
    parts = [title + _imports(imports | {"import importlib.util"}), *definitions, "\n".join(calls)]
    return "\n\n\n".join(parts) + "\n\n"


def _literal(value: Any, column: int) -> str:
    text = pprint.pformat(value, width=100 - column, compact=True, sort_dicts=False)
    return text.replace("\n", "\n" + " " * column)


def _environment(trial: Trial) -> dict[str, str]:
    found = {"OMP_NUM_THREADS": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}
    if trial.backend == "deepspeed":
        found["DS_ACCELERATOR"] = trial.job.device
    if trial.job.device == "cpu":
        found["CUDA_VISIBLE_DEVICES"] = ""
    if trial.subject.follows_backend:
        with mock.patch.dict(os.environ, clear=True):
            set_launch_environment(trial, Supplies(trial, trial.specimen.build(), trial.samples()))
            found |= os.environ
    return found


class _Namespace(dict[str, Any]):
    """Fields by name, each as its code or as a further namespace."""


def _namespace(fields: _Namespace, depth: int) -> str:
    indent = "    " * (depth + 1)
    lines = []
    for name, value in fields.items():
        code = (
            _namespace(value, depth + 1)
            if isinstance(value, _Namespace)
            else value.replace("\n", "\n" + indent)
        )
        lines.append(f"{indent}{name}={code},\n")
    return f"SimpleNamespace(\n{''.join(lines)}{indent[4:]})"


def _plain_fields(owner: Any, read: set[str]) -> _Namespace:
    """Those of its attributes that the script's code may read."""
    fields = _Namespace()
    for name in sorted(read.intersection(dir(owner))):
        value = getattr(owner, name)
        if dataclasses.is_dataclass(value):
            fields[name] = _plain_fields(value, read)
        elif not callable(value) and name != "adjustments":
            fields[name] = _literal(value, len(name) + 1)
    return fields


def _fields(trial: Trial, read: set[str], tolerance: float, deadline: float) -> _Namespace:
    job, samples = trial.job, trial.samples()
    if sum(value.numel() for value in samples.values()) > _MOST_SAMPLE_VALUES:
        raise Unchecked("The samples are too large to write out.")
    fields = _plain_fields(trial, read - {"subject", "module"})
    fields["job"].update(subject=repr(job.subject), engine=repr(trial.subject.engine or "deepspeed"))
    own = {
        "ranks": job.world * getattr(trial, "stages", 1),
        "process_group": BACKENDS[job.device],
        "deadline": deadline,
        "lr": READING_LR,
        "tolerance": float(f"{tolerance:.2g}"),
    }
    if trial.backend == "deepspeed":
        own["config"] = deepspeed_config(trial, [], keep_auto=trial.subject.is_trainer)
    fields.update({name: _literal(value, len(name) + 1) for name, value in own.items()})
    fields["windows"] = f"{_literal(trial.windows(), 8)}.copy"
    rows = [f'    "{k}": torch.tensor({_literal(v.tolist(), len(k) + 21)}),\n' for k, v in samples.items()]
    fields["data"] = f"{{\n{''.join(rows)}}}"
    return fields


def _model(trial: Trial) -> tuple[list[Any], str]:
    """What to quote, and the code of ``build()``."""
    template, seed = trial.specimen.template, trial.job.seed
    start = f"def build():\n    torch.manual_seed({seed})\n"
    if isinstance(trial, PipelineTrial):
        layers = f"pipeline_layers({trial.stages}, seed={seed}, tied={trial.tied})"
        return [pipeline_layers, standalone.Layers], f"def build():\n    return Layers({layers})"
    if isinstance(template, generated.Model):
        shape = parse_shape(trial.job.model)
        given = {name: getattr(shape, name) for name in ("width", "depth", "vocabulary")} | shape.features()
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
