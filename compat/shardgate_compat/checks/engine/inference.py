"""Under ZeRO-3, each rank generates from its own prompt what one process would, whichever finishes first."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardgate_compat.checks.bench import Bench
from shardgate_compat.checks.engine.scenarios import engines, language_model
from shardgate_compat.oracle.tolerance import MARGIN
from shardgate_compat.protocol import Job, Result
from shardgate_compat.protocol.verdict import Verdict, percent


def check(bench: Bench) -> Iterator[Result]:
    decide = partial(_decide, bench.job)
    yield bench.scenario("inference", "uneven lengths", _generate, decide=decide, model=language_model.MODEL)


def _lengths(rank: int) -> tuple[int, int]:
    """Of the prompt, and of what is generated from it."""
    return 3 + rank % 3, 2 + 3 * (rank % 2)


def _generate(job: Job) -> tuple[Tensor, Tensor, Tensor]:
    """The prompt, the whole sequence, and the logits that each new token was chosen from."""
    model, _alive = language_model.sharded_model(job)
    length, new = _lengths(dist.get_rank())
    prompt = language_model.prompt(model, length, job.seed + dist.get_rank()).to(engines.device_of(job))
    model.generation_config.eos_token_id = None
    output = model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=new,
        do_sample=False,
        synced_gpus=True,
        output_scores=True,
        return_dict_in_generate=True,
    )
    return prompt[0].cpu(), output.sequences[0].cpu(), torch.cat(output.scores).cpu()


def _decide(job: Job, ranks: list[tuple[Tensor, Tensor, Tensor]]) -> Verdict:
    verdicts = [_judge(job, rank, *seen) for rank, seen in enumerate(ranks)]
    return max(verdicts, key=lambda verdict: (verdict.status == "fault", verdict.error or 0))


def _judge(job: Job, rank: int, prompt: Tensor, sequence: Tensor, scores: Tensor) -> Verdict:
    length, new = _lengths(rank)
    if len(sequence) != length + new or len(scores) < new or not torch.equal(sequence[:length], prompt):
        reason = f"Rank {rank} asked for {new} tokens after {prompt.tolist()}, and got {sequence.tolist()}."
        return Verdict("fault", reason, "length")

    def logits_of(model: Any) -> Tensor:
        # From the tokens that the rank chose, so that one near tie does not change all that follows.
        logits: Tensor = model(sequence[None, :-1].to(model.device)).logits[0, length - 1 :]
        return logits

    seen = language_model.compare_logits(job, scores[:new], logits_of)
    if seen.excess > 1:
        reason = f"Rank {rank}'s logits are {percent(seen.error)} from those of one process."
        return dataclasses.replace(seen.verdict(), cause="logits", reason=reason)
    truth = seen.truth.view(new, -1)
    tie = 2 * MARGIN * float(seen.noise.floors.norm()) / truth.numel() ** 0.5
    for index, (row, token) in enumerate(zip(truth, sequence[length:].tolist(), strict=True)):
        if row.max() - row[token] > tie:
            best = int(row.argmax())
            reason = f"Rank {rank}'s new token {index + 1} is {token}, where one process chooses {best}."
            return Verdict("fault", reason, "tokens")
    return seen.verdict()
