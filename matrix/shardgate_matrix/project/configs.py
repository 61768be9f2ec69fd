"""Finds a repository's training configs, and the models that its code names."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable

from shardgate_compat.protocol import BadInput
from shardgate_compat.protocol.wording import capped
from shardgate_matrix.check.command import CONFIG_SUFFIXES
from shardgate_matrix.config import TrainingConfig, load_config
from shardgate_matrix.project.sources import texts_of

#: Each config multiplies the time that an environment takes, so the rest are only named in comments.
_MOST = 3
#: Each backend with its stage or version, the most telling first. The last ones run in one process.
_KINDS = (
    *("deepspeed3", "fsdp2", "deepspeed2", "fsdp1", "deepspeed1", "ddp0", "deepspeed0"),
    "deepspeed",
    "ddp",
)
_LLAMA = "LlamaForCausalLM"
_CONFIG_MARK = re.compile(r"zero_optimization|train_micro_batch_size_per_gpu|distributed_type")
#: Each starts with fixed text, which is found many times faster than the start of a line or of a word.
_IMPORTED = re.compile(r"\n[ \t]*from\s+transformers[\w.]*\s+import\s+(\([^)]*\)|.*)")
_ATTRIBUTE = re.compile(r"transformers(?<!\wtransformers)\.(\w+)")
_MODEL_CLASS = re.compile(r"\b(?!Auto|DataCollator)[A-Z]\w*(?:[A-Za-z0-9]For[A-Z]\w+|LMHeadModel)\b")
_HUB_ID = re.compile(r"""Model\w*\.from_pretrained\(\s*["']([\w-][\w.-]*(?:/[\w.-]+)?)["']""")


def find_configs() -> tuple[dict[str, TrainingConfig], list[str]]:
    """One of each kind of sharding, among those that a check can pass, and remarks on the others."""
    usable, refused, partly = {}, [], []
    for file, text in texts_of(*CONFIG_SUFFIXES).items():
        if not _CONFIG_MARK.search(text):
            continue
        try:
            config = load_config(file)
        except BadInput as error:
            refused.append("Not a valid config: " + str(error).partition("\n")[0])
            continue
        if gaps := (*config.gaps, *config.accelerate_gaps):
            partly.append(f"Left out, since its {gaps[0].key} cannot be checked: {file}")
        else:
            usable[file.as_posix()] = config
    kinds: dict[int, str] = {}
    # What needs a launch of its own takes longer to check.
    for name in sorted(usable, key=lambda name: (bool(usable[name].warnings), bool(usable[name].for_launch))):
        kinds.setdefault(_rank(usable[name]), name)
    chosen = {kinds[rank]: usable[kinds[rank]] for rank in sorted(kinds)[:_MOST]}
    others = [f"Also found: {name}" for name in usable if name not in chosen]
    return chosen, [*capped(others, _MOST, "... and {} more."), *partly[:_MOST], *refused[:_MOST]]


def _rank(config: TrainingConfig) -> int:
    version = config.fsdp.get("fsdp_version") or config.deepspeed.get("zero_optimization", {}).get("stage", 0)
    return _KINDS.index(f"{config.backend}{'' if config.batch.ranks == 1 and not version else version}")


def models_in(code: Iterable[str]) -> list[str]:
    """Text models first, by how many files name them. Classes come before hub ids, which need the network."""
    classes: Counter[str] = Counter()
    hub_ids: Counter[str] = Counter()
    for text in code:
        imported = " ".join(_IMPORTED.findall(f"\n{text}") + _ATTRIBUTE.findall(text))
        classes.update(sorted(set(_MODEL_CLASS.findall(imported))))
        hub_ids.update(_HUB_ID.findall(text))
    names = [name for name, _ in classes.most_common() or hub_ids.most_common()]
    names.sort(key=lambda name: not name.endswith(("LM", "LMHeadModel", "SequenceClassification")))
    # The oldest release in range may lack a recent architecture, and every release has Llama.
    if names and 0 < classes[names[0]] <= 2 * classes[_LLAMA]:
        names.sort(key=lambda name: name != _LLAMA)
    return names
