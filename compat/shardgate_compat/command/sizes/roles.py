"""What a number in a script is for, read from its name, and how large it may be in a scaled job."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass

DEPTH, WIDTH, BATCH, ACCUMULATION = "depth", "width", "batch", "accumulation"
LENGTH, IMAGE, EVALUATION = "length", "image size", "length of an evaluation"
SAVING, EVALUATING, LOOP = "interval of saves", "interval of evaluations", "end of the loop"
#: The change that cuts a length further, to this. It may leave a fine-tuning job nothing but its prompts.
SHORT, SHORT_LENGTH = "shortest length", 32
#: The change that cuts a batch to its size in `_SIZES`. Without it, a batch may be this many times as large.
SMALL_BATCH, LARGER_BATCH = "smallest batch", 4
RANKS = "number of ranks"
MODEL = frozenset({DEPTH, WIDTH})
#: These bring forward what a long job does only late.
LATE = frozenset({SAVING, EVALUATING, LOOP})

_ACCUMULATED, EVALUATED, _INTERVAL = 4, 4, 4
_EVALUATES = r"(eval\w*|val|valid\w*|test)"
_OFTEN = r"(every\w*|interval\w*|freq|frequency|period|steps)"


@dataclass(frozen=True)
class Size:
    role: str
    most: int
    #: Is searched for in a name such as "train_args.batch_size", whose first part says where it stands.
    pattern: str
    #: A larger number with such a name is something else, as a batch that is counted in tokens is.
    below: float = float("inf")


HEADS = Size(WIDTH, 4, r"[._](n|num)_?(\w+_)?heads?$|[._]heads$")
SHARED_HEADS = Size(WIDTH, 2, r"(kv|key_value)_heads?$|heads?_kv$|query_groups$")
HIDDEN = Size(
    WIDTH,
    64,
    r"[._](n_?embd2?|n_?embed|[nd]_?(model|ffn?|hid|hidden|inner)|em(b|bed|bedding)?_?size|width|hidden)$"
    r"|(hidden|hid|model|emb|embed|embedding|inter|intermediate|inner|mlp|ffn?)_?(dim|size|unit|channel)s?$"
    r"|\.dims?$|\.dim_(feedforward|model|hidden)$|\.block_out_channels$",
)
LAYERS = Size(DEPTH, 2, r"[._](n|num)_?(\w+_)?(layers?|blocks)$|[._](?<!max_)(depths?|layers)$", below=200)
SAVES = Size(SAVING, _INTERVAL, rf"(save|ckpt|checkpoint|snapshot)\w*[._]{_OFTEN}$")
EVALUATIONS = Size(EVALUATING, _INTERVAL, rf"(^|[._]){_EVALUATES}[._](?!steps){_OFTEN}$")
#: The step with which a loop ends. No name has this role, for a schedule may be built from the same number.
LAST_STEP = Size(LOOP, 12, "")
#: Counts only if it equals the ranks that the command asks for, and then becomes the ranks of the run.
RANK_COUNT = Size(RANKS, 0, r"[._](dp|data_parallel)_(size|degree)$|[._](n|num)_?gpus?$")
#: The first that is found in a name counts. Widths, heads and their size are made to fit each other.
_SIZES = (
    RANK_COUNT,
    SAVES,
    EVALUATIONS,
    Size(
        EVALUATION,
        EVALUATED,
        rf"(^|[._]){_EVALUATES}[._](max_|num_|loss_)?(iters|iterations|steps|batches)$"
        r"|max_new_tokens$|generat\w+_(len|length)$|(inference|sampling)_(time)?steps$",
    ),
    Size(
        ACCUMULATION,
        _ACCUMULATED,
        r"[._](acc|accum|accumulate|accumulation)_(steps|iters?|every|grad_batches)$|grad(ient)?_accum(ulation)?$",
    ),
    Size(LENGTH, 256, r"tokens_per_(micro_?)?batch"),
    Size(BATCH, 16, r"(global|total|effective)\w*_batch(_size)?$", below=1 << 14),
    Size(BATCH, 2, r"(micro|device|gpu|local)_?\w*batch_?size$|batch_size_per_\w+$|\.mbs$"),
    Size(BATCH, 4, r"(?<!mini)batch_?size$|\.(b|bs|bsz|batch)$", below=1 << 14),
    Size(
        LENGTH,
        256,
        r"(seq|sequence|context|ctx|max)_?len(gth)?$|\.(block_size|n_ctx|n_positions|context_size|bptt|t)$",
    ),
    Size(IMAGE, 32, r"(image|img|crop)_size$|\.resolution$|(crop|resize)\.size$"),
    Size(IMAGE, 32, r"\.input_size$", below=513),
    Size(WIDTH, 16, r"head_?(dim|size)$|[._](d|dim)_(head|kv|k|v)$"),
    SHARED_HEADS,
    HEADS,
    HIDDEN,
    Size(WIDTH, 2, r"experts?_per_tok\w*$|activated_experts$"),
    Size(WIDTH, 4, r"[._](n|num)_(local_|routed_)?experts?$"),
    Size(DEPTH, 1, r"first_k_dense\w*$|dense_layers$"),
    LAYERS,
)


@functools.cache
def size_of(name: str) -> Size | None:
    """`name` may be a flag, or in camel case. What stands before its last dot is its class or section."""
    place, _, own = name.lstrip("-+").rpartition(".")
    if own in ("b", "t"):  # Only in capitals do these stand for a batch and its length.
        return None
    place = re.sub(r"\W", "_", place)
    own = re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", own).strip("_")
    return next((size for size in _SIZES if re.search(size.pattern, f"{place}.{own}".lower())), None)
