"""Small awkward models, and what plain torch makes of them."""

import gc
import os
import types

import torch
import torch.distributed as dist
from hypothesis import HealthCheck, Phase, settings
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardgate_engine
from shardgate_engine.utils import safe_get_full_fp32_param
from shardgate_engine.zero import GatheredParameters

SWEEP = "SHARDGATE_ENGINE_SWEEP" in os.environ
VOCABULARY = 11
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def examples(count):
    """Seeded settings. The nox session engine_sweep multiplies the count."""
    return settings(
        max_examples=count * (4 if SWEEP else 1),
        derandomize=True,
        deadline=None,
        database=None,
        phases=[
            Phase.explicit,
            Phase.generate,
            *[Phase.shrink] * SWEEP,
        ],  # shrinking starts hundreds of ranks
        suppress_health_check=list(HealthCheck),
    )


class Block(nn.Module):
    def __init__(self, width, inner):
        super().__init__()
        self.up, self.down = nn.Linear(width, inner), nn.Linear(inner, width)
        self.gain = nn.Parameter(torch.tensor(0.75))
        self.nothing = nn.Parameter(torch.empty(0))

    def forward(self, x):
        return x + self.gain * self.down(torch.tanh(self.up(x)))


class Toy(nn.Module):
    """`route` lists the blocks to run: in any order, twice or not at all."""

    def __init__(self, width=5, tied=True, frozen=(), reentrant=None, dropout=0.0, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.reentrant = reentrant
        self.embed = nn.Embedding(VOCABULARY, width)
        self.blocks = nn.ModuleList(Block(width, width + 1 + index) for index in range(3))
        self.never = nn.Linear(2, 3)
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(width, VOCABULARY)
        if tied:
            self.head.weight = self.embed.weight
        for name, param in self.named_parameters():
            param.requires_grad_(name not in frozen)

    def forward(self, tokens, route=(0, 1, 2)):
        x = self.embed(tokens)
        for block in (self.blocks[index] for index in route):
            if self.reentrant is None or not x.requires_grad:
                x = block(x)
            else:
                x = checkpoint(block, x, use_reentrant=self.reentrant)
        return cross_entropy(self.head(self.dropout(x)), tokens.roll(1, -1))


def cross_entropy(logits, labels):
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return nn.functional.cross_entropy(logits.flatten(0, -2), labels.flatten())


def tokens(*key, rows=2, length=6):
    return torch.randint(
        VOCABULARY, (rows, length), generator=torch.Generator().manual_seed(hash(key) % 2**32)
    )


def config(stage=0, precision="fp32", zero=None, **top):
    return {
        "train_micro_batch_size_per_gpu": 2,
        "gradient_clipping": 0,
        "zero_optimization": {"stage": stage, "stage3_param_persistence_threshold": 0, **(zero or {})},
        "bf16": {"enabled": precision == "bf16"},
        "fp16": {"enabled": precision == "fp16", "initial_scale_power": 7},
        **top,
    }


def start(model, *args, lr=1.0, **kwargs):
    """An engine with the config's optimizer, or else plain SGD."""
    chosen = {"optimizer": {"type": "SGD", "params": {"lr": lr}}, **config(*args, **kwargs)}
    return shardgate_engine.initialize(model=model, config=chosen)[0]


def train(engine, steps, first=0):
    losses = []
    for step in range(first, first + steps):
        for micro in range(engine.gradient_accumulation_steps()):
            losses.append(engine(tokens(step, dist.get_rank(), micro)))
            engine.backward(losses[-1])
            engine.step()
    return [loss.item() for loss in losses]


def running(model):
    with GatheredParameters(model.parameters()):
        return {name: param.detach().clone() for name, param in model.named_parameters()}


def masters(model):
    found = {name: safe_get_full_fp32_param(param) for name, param in model.named_parameters()}
    return {name: value if found[name] is None else found[name] for name, value in running(model).items()}


def assert_equal(one, other):
    torch.testing.assert_close(one, other, rtol=0, atol=0, check_dtype=False)


def assert_close(one, other):
    """For fp32 results of a few steps against float64."""
    torch.testing.assert_close(one, other, rtol=2e-5, atol=2e-6, check_dtype=False)


def tensor_bytes(root):
    """The bytes of every tensor storage that can be reached from an object."""
    storages, seen, queue = {}, set(), [root]
    while queue:
        item = queue.pop()
        if id(item) in seen or isinstance(item, type | types.ModuleType):
            continue
        seen.add(id(item))
        if isinstance(item, torch.Tensor):
            storages[item.untyped_storage().data_ptr()] = item.untyped_storage().nbytes()
            queue += [vars(item), item.grad if item.is_leaf else None]
        elif isinstance(item, types.FunctionType):
            queue += item.__closure__ or ()
        else:
            queue += gc.get_referents(item)
    return sum(storages.values())


def live_bytes():
    """The bytes of every tensor in the process."""
    tensors = [each for each in gc.get_objects() if type(each) in (torch.Tensor, nn.Parameter)]
    with torch._C.DisableTorchFunction():
        return sum({t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}.values())
