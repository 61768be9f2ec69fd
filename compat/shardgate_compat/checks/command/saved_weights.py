"""What the script saves holds every trained tensor, whole, with its trained values."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import takewhile

import torch

from shardgate_compat.checks.command.case import CommandCase, NotApplicable
from shardgate_compat.checks.command.epochs import is_whole
from shardgate_compat.checks.command.verdicts import warning
from shardgate_compat.command.events import Shortened
from shardgate_compat.command.saved import Saved
from shardgate_compat.observe.buffers import Buffers
from shardgate_compat.observe.events import Model
from shardgate_compat.observe.fingerprints import Fingerprint, differing
from shardgate_compat.protocol.verdict import Unchecked, Verdict, some

_WRAPPING = re.compile(
    r"\b(module|_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module|default|modules_to_save)\.|\.default$|^\w+#\d+\."
)
_PREFIXED = re.compile(r"\b(module|_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_AVERAGE = re.compile(r"(\b|_)(ema|swa|avg|average|averaged|shadow)(\b|_)", re.IGNORECASE)
_ADAPTER = re.compile(r"lora_[AB]\..*")
_MODEL = re.compile(r"^\w+#\d+\.")
#: A model's own tensors may stand under "state" too.
_OPTIMIZERS = re.compile(r"optim|\bstate\.(\d+\.|.+\.)(step|exp_avg\w*|momentum_buffer|square_avg|sum)$")
#: Each trained tensor, at the start and after each step.
_History = dict[str, list[Fingerprint]]
_GATHER = "Gather the whole state dict on all ranks before one of them saves it."
_PROBLEMS = {
    "missing": (
        "lacks",
        "Save the state dict of the whole model that was trained. If it has compiled parts, use "
        "module.compile(), for torch.compile(module) changes their names.",
    ),
    "partial": ("holds only a part of", _GATHER),
    "untrained": ("holds the untrained values of", "Save the model that was trained, after it has been."),
    "wrong": ("holds values that training never had in", _GATHER),
}


def check(case: CommandCase) -> Iterator[Verdict]:
    everything, steps = case.saved, [window.step for window in case.run.ranks[0].windows]
    held = {name for step in steps for name in step.options}
    # Under join() or local SGD, what is saved may come from another rank's steps.
    taken = [window.step for rank in case.run.ranks[::-1] for window in rank.windows]
    # A second model, or a layer that was frozen at first, starts in a later step.
    starts = {name: start for step in reversed(steps) for name, start in step.before.items()}
    history = {
        name: [starts[name]] + [step.after[name] for step in taken if name in step.after]
        for name in held & starts.keys()
    }
    models = [[name for name in model.trainable if name in history] for model in case.run.ranks[0].of(Model)]
    if case.run.apart:  # Each rank saves its own part, and the parts may have the same names.
        models = [[name for names in models for name in names]]
    findings: list[tuple[Saved, dict[str, str]]] = []
    for saved in (_under_trained_names(file, models) for file in everything):
        if saved.error and saved.is_model:
            reason = f"{case.shown(saved.path)} cannot be loaded: {saved.error}"
            yield _fault(reason, "unreadable", _GATHER)
            continue
        late = saved.path.stat().st_mtime > steps[-1].time
        states = [
            {name: _state(name, history[name], saved, late) for name in names} for names in models if names
        ]
        best = min(states, key=_badness, default={})
        best = _without_namesakes(best, saved, history)
        if _AVERAGE.search(saved.path.name) and set(best.values()) == {"untrained"}:
            best = dict.fromkeys(best, "average")  # Whether it should have moved by now is asked below.
        if saved.is_model or set(best.values()) - {"missing"}:
            findings.append((saved, best | _buffer_states(case, saved, best)))
    yield from _dead_average(case, history)
    not_compared = [
        f"{case.shown(saved.path)} holds a split model, which DeepSpeed cannot join, so it was not read."
        for saved in everything
        if saved.is_split
    ]
    if findings or not_compared:
        yield from _verdicts(case, findings, not_compared)
    elif unread := [saved for saved in everything if saved.error and not saved.is_model]:
        raise Unchecked(f"{case.shown(unread[0].path)} could not be loaded: {unread[0].error}")
    elif any(saved.error for saved in everything):
        return
    elif any(run.may_save for run in case.run.of(Shortened)) or (case.framework and case.framework.resumes):
        raise Unchecked(
            "The run was cut short before the script saved any weights. Give it arguments that make it save "
            f"within {len(case.run.steps)} steps."
        )
    else:
        raise NotApplicable("The script saves no weights.")


def _under_trained_names(saved: Saved, models: list[list[str]]) -> Saved:
    """A model may be trained inside a wrapper of the script's own, and saved without it."""
    if any(_named(name, saved) for names in models for name in names):
        return saved
    for names in filter(None, models):
        wrapper, _, inner = max(names, key=len).partition(".")
        keys = [key for key in saved.tensors if f".{key}".endswith(f".{inner}")]
        if keys and all(name.startswith(f"{wrapper}.") for name in names):
            section = keys[0].removesuffix(inner)
            renamed = {}
            for key, tensor in saved.tensors.items():
                is_inside = key.startswith(section)
                renamed[f"{section}{wrapper}.{key.removeprefix(section)}" if is_inside else key] = tensor
            return replace(saved, tensors=renamed)
    return saved


def _fault(reason: str, cause: str, fix: str) -> Verdict:
    return Verdict("fault", reason, cause, effect="It changes the files that you get.", fix=fix)


def _buffer_states(case: CommandCase, saved: Saved, weights: dict[str, str]) -> dict[str, str]:
    """Of those that training changes, in the model that the file is of. Only their first values are known."""
    early = case.run.ranks[0].of(Buffers)
    if len(early) < 2 or not weights or case.run.apart:
        return {}
    states = {}
    for name in differing(early[0].values, early[1].values):
        if _MODEL.findall(name) == _MODEL.findall(next(iter(weights))):
            found = _named(name, saved)
            # A statistic that training has moved is no longer the same in every channel.
            is_initial = [tensor.sample.unique().numel() == 1 for tensor in found]
            has_moved = early[1].values[name].sample.unique().numel() > 1
            states[name] = "untrained" if has_moved and all(is_initial) else "right"
            if not found:
                states[name] = "missing"
    return states


def _dead_average(case: CommandCase, history: _History) -> Iterator[Verdict]:
    """It is found by its name and its values, for it may be a list. Only the last file counts."""
    moved = [values[0] for values in history.values() if not _equal(values[0], values[-1])]
    starts = [start for start in moved if start.sample.unique().numel() > 1]
    for saved in sorted(case.saved, key=lambda saved: -saved.path.stat().st_mtime):
        keys = [key for key in saved.tensors if not _OPTIMIZERS.search(key) and "exp_avg" not in key]
        keys = [key for key in keys if _AVERAGE.search(f"{saved.path.name} {key}")]
        keys = [key for key in keys if any(saved.tensors[key].shape == start.shape for start in starts)]
        dead = [start for start in starts if any(_equal(saved.tensors[key], start) for key in keys)]
        if len(dead) > len(starts) / 2:
            reason = (
                f"The average in {case.shown(saved.path)} ({some(keys)}) still has the untrained weights "
                f"after {len(case.run.steps)} steps."
            )
            fix = "Update the average in place after each step, and keep it in float32."
            # It may be meant to start later than our run has ended.
            yield (_fault if is_whole(case.run) else warning)(reason, "average", fix)
        if keys:
            return


def _prefixed(where: str, saved: Saved, states: dict[str, str]) -> Iterator[Verdict]:
    """A checkpoint with an optimizer's state is for the same script, which wraps its model alike."""
    if any(_OPTIMIZERS.search(key) or key.endswith("n_averaged") for key in saved.tensors):
        return
    own = {prefix for name in states for prefix in _PREFIXED.findall(name)} - {"_orig_mod"}
    keys = [key for key in saved.tensors if set(_PREFIXED.findall(key)) - own and not _AVERAGE.search(key)]
    if keys:
        reason = f"{where} has a wrapper's names, which the plain model cannot load: {some(keys)}."
        yield warning(reason, "names", "Save the state dict of the model inside the wrapper.")


def _saved_submodule(case: CommandCase, saved: Saved, states: dict[str, str]) -> str:
    """Its name, if the file has all of one submodule, frozen weights too, and nothing else."""
    kept = [name.split(".")[:-1] for name, state in states.items() if state != "missing"]
    shared = takewhile(lambda level: len(set(level)) == 1, zip(*kept, strict=False))
    part = ".".join(level[0] for level in shared)
    is_sound = set(states.values()) <= {"right", "average", "missing"}
    if not part or not is_sound or (saved.is_model and not saved.is_complete):
        return ""
    starts = {name: start for model in case.run.ranks[0].of(Model) for name, start in model.start.items()}
    for name in {*starts, *states}:
        if name.startswith(f"{part}."):
            state = states.get(name) or _state(name, [starts[name]], saved, late=False)
            if state == "missing":
                return ""
    return part


def _without_namesakes(states: dict[str, str], saved: Saved, history: _History) -> dict[str, str]:
    """A tensor of the file that is rightly one part's says nothing of another part's with the same name."""
    if set(states.values()) <= {"right"}:
        return states
    taken: set[int] = set()
    for name, state in states.items():
        for tensor in _named(name, saved):
            if state == "right" and any(_equal(tensor, value) for value in history[name]):
                taken.add(id(tensor))
    return {
        name: state if state == "right" or {*map(id, _named(name, saved))} - taken else "missing"
        for name, state in states.items()
    }


def _badness(states: dict[str, str]) -> tuple[float, float]:
    """To tell which of several models a file is of."""
    values = list(states.values())
    return -values.count("right") / len(values), values.count("missing") / len(values)


def _verdicts(
    case: CommandCase, findings: list[tuple[Saved, dict[str, str]]], not_compared: list[str]
) -> Iterator[Verdict]:
    right = {name for _, states in findings for name, state in states.items() if state == "right"}
    compared = False
    for saved, states in findings:
        where = case.shown(saved.path)
        if _is_merged(case, saved, states):
            not_compared.append(f"{where} has the adapter merged in, and its values were not compared.")
            continue
        siblings = [other for other, _ in findings if other.path.parent == saved.path.parent]
        if "partial" in states.values() and _one_for_each_rank(saved, siblings, len(case.run.ranks)):
            not_compared.append(f"{where} is one rank's shard, and loads only on as many ranks.")
            continue
        compared = True
        if "average" in states.values():
            yield Verdict("pass", notes=(f"{where} holds an average of the trained weights.",))
        yield from _prefixed(where, saved, states)
        part = _saved_submodule(case, saved, states)
        for problem, (words, fix) in _PROBLEMS.items():
            # A script may save each part of a model to a file of its own.
            elsewhere = right if problem == "missing" and (case.run.apart or not saved.is_model) else ()
            names = [name for name, state in states.items() if state == problem and name not in elsewhere]
            if names:
                reason = f"{where} {words} {len(names)} of the {len(states)} trained tensors: {some(names)}."
                if problem == "missing" and part:
                    reason = f"{where} holds only the submodule {part}, and so lacks {some(names)}."
                    yield warning(reason, "submodule", "If the rest is needed, save the whole model.")
                else:
                    yield _fault(reason, problem, fix)
    if not compared:
        raise Unchecked(
            f"{not_compared[0]} To have the weights checked, also save them as they were trained."
        )
    yield Verdict("pass", notes=tuple(not_compared))


def _one_for_each_rank(saved: Saved, siblings: Sequence[Saved], world: int) -> bool:
    pattern = re.sub(r"\d+", "", saved.path.name)
    by_rank = re.search(r"rank|shard", pattern) is not None
    return by_rank and sum(re.sub(r"\d+", "", sibling.path.name) == pattern for sibling in siblings) >= world


def _is_merged(case: CommandCase, saved: Saved, states: dict[str, str]) -> bool:
    """Whether it is the base model, with other values than the frozen ones where the adapters were."""
    frozen = case.run.ranks[0].of(Model)[-1].start
    bases = [_ADAPTER.sub("base_layer.weight", name) for name in states if _ADAPTER.search(name)]
    is_unchanged = []
    for name in bases:
        if name in frozen:
            tensors = _named(name.replace("base_layer.", ""), saved)
            is_unchanged += [_equal(tensor, frozen[name]) for tensor in tensors]
    return bool(is_unchanged) and not any(is_unchanged)


def _named(name: str, saved: Saved) -> list[Fingerprint]:
    plain = _plain(name)
    found = []
    for key, tensor in saved.tensors.items():
        plain_key = _plain(key)
        matches = plain_key.endswith(plain) or (plain.endswith(plain_key) and plain_key.count(".") > 1)
        if matches and not _OPTIMIZERS.search(key):
            found.append(tensor)
    return found


@cache
def _plain(name: str) -> str:
    return "." + _WRAPPING.sub("", name)


def _equal(saved: Fingerprint, trained: Fingerprint) -> bool:
    """Either may have been cast to a coarser dtype."""
    if saved.shape != trained.shape:
        return False
    if saved.sample.dtype == trained.sample.dtype:
        return saved.digest == trained.digest
    return torch.equal(saved.sample, trained.sample.to(saved.sample.dtype))


def _state(name: str, history: list[Fingerprint], saved: Saved, late: bool) -> str:
    """`history` starts with the initial value. `late` says that the file was written after the last step."""
    named = _named(name, saved)
    distinct = history[0].sample.unique().numel() > 1
    candidates = named or [
        tensor for tensor in saved.tensors.values() if tensor.shape == history[0].shape and distinct
    ]
    allowed = history[1:] if late else history
    if any(_equal(tensor, trained) for tensor in candidates for trained in allowed):
        return "right"
    if not named:
        return "missing"
    if not (whole := [tensor for tensor in named if tensor.shape == history[0].shape]):
        return "partial"
    if _equal(whole[0], history[0]):
        return "untrained"
    samples, sample = torch.stack([tensor.sample for tensor in history]).double(), whole[0].sample.double()
    slack = 4 * torch.finfo(whole[0].sample.dtype).eps * samples.abs().amax(0)
    between = ((samples.amin(0) - slack <= sample) & (sample <= samples.amax(0) + slack)).all()
    # An average rounds away its share of a weight's movement in the last bits.
    has_moved = (samples[-1] - samples[0]).abs() > len(history) * slack
    stale = ((sample == samples[0]) & has_moved).double().mean() > 0.25
    return "average" if between and not stale else "wrong"
