"""A transformers language model under ZeRO-3, with no optimizer and no Trainer, and its truth."""

from __future__ import annotations

import importlib
import tempfile
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardgate_compat.checks.engine.scenarios import engines, rounding
from shardgate_compat.models import load_specimen
from shardgate_compat.models.tasks import FIRST_TOKEN
from shardgate_compat.oracle.layout import Layout
from shardgate_compat.oracle.tolerance import Comparison
from shardgate_compat.protocol import Job
from shardgate_compat.protocol.verdict import Unchecked
from shardgate_compat.templates.trial import DTYPES

MODEL = "llama"


def whole_model(job: Job, dtype: torch.dtype, device: torch.device | str = "cpu") -> Any:
    return load_specimen(MODEL, job.seed, ".").build().to(device, dtype).eval()


def prompt(model: Any, length: int, seed: int) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(FIRST_TOKEN, model.config.vocab_size, (1, length), generator=generator)


def sharded_model(job: Job) -> tuple[Any, Any]:
    """Collective: the model loaded from a checkpoint into shards, and what must stay alive beside it."""
    dtype = DTYPES[job.setup.precision]
    whole, folder = whole_model(job, dtype), tempfile.mkdtemp()
    # Not save_pretrained, which writes on rank 0 alone: other ranks may be on other machines.
    whole.config.save_pretrained(folder)
    weights = {name: weight.clone() for name, weight in whole.state_dict().items()}
    importlib.import_module("safetensors.torch").save_file(
        weights, f"{folder}/model.safetensors", {"format": "pt"}
    )
    written = engines.zero_of(job)
    zero = (written if written["stage"] == 3 else {}) | {"stage": 3, "reduce_bucket_size": 100_000}
    # Norms stay whole and matrices do not, as in a real model.
    zero["stage3_param_persistence_threshold"] = whole.config.hidden_size
    zero.pop("offload_optimizer", None)
    config = engines.plain_config(zero, job.setup.precision)
    library, settings = engines.library_of(job), None
    library.init_distributed()
    if engines.is_deepspeed(job):
        from transformers.integrations.deepspeed import HfDeepSpeedConfig

        # transformers keeps only a weak reference to it.
        settings = HfDeepSpeedConfig(config)
    model = type(whole).from_pretrained(folder, torch_dtype=dtype)
    if settings is not None and all(p.numel() for p in model.parameters()):
        raise Unchecked("from_pretrained did not shard the model, although HfDeepSpeedConfig came first.")
    engine = engines.start_engine(job, model, config)
    if all(p.numel() for p in model.parameters()):
        raise Unchecked(f"{job.subject} did not shard: every rank held all of the parameters.")
    return engine.module.eval(), (engine, settings)


def compare_logits(job: Job, observed: Tensor, logits_of: Callable[[Any], Tensor]) -> Comparison:
    """`logits_of` computes what should have been observed, from a plain model."""
    with torch.no_grad():
        truth = logits_of(whole_model(job, torch.float64))
        rounded = logits_of(whole_model(job, DTYPES[job.setup.precision], job.device))
    return compare(observed, truth, rounded, "logits")


def compare(observed: Tensor, truth: Tensor, rounded: Tensor, name: str) -> Comparison:
    """`rounded` is the computation of truth in the subject's precision."""
    layout = Layout((name,), (truth.shape,))
    seen, exact, inexact = (layout.flatten({name: tensor}) for tensor in (observed, truth, rounded))
    return Comparison.of(layout, seen, exact, inexact, rounding.roundoff(rounded.dtype))
