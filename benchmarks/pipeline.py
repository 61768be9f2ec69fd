"""Step time of a two-stage 1F1B pipeline: the reference engine, DeepSpeed and torch.distributed.pipelining.

python -m benchmarks.pipeline [--device cuda] [--seconds N]
"""

import argparse
from functools import partial

import torch
import torch.distributed as dist
from torch import nn

import shardgate_engine

from . import turns

MICRO_BATCHES = 4
#: Width, layers, and tokens in each of a micro-batch's 2 rows.
MODELS = {"small": (64, 2, 32), "larger": (384, 6, 64)}


def build(width, depth, length, device):
    torch.manual_seed(0)
    block = partial(nn.TransformerEncoderLayer, width, 4, 4 * width, 0.0, batch_first=True, norm_first=True)
    layers = [block().to(device) for _ in range(depth)]
    inputs, targets = torch.randn(2, 2 * MICRO_BATCHES, length, width).to(device)
    return layers, inputs, targets


def own_stage(layers):
    half = len(layers) // 2
    return nn.Sequential(*layers[half * dist.get_rank() :][:half])


def adam(module):
    return torch.optim.AdamW(module.parameters(), lr=1e-4, eps=1e-6, fused=True)


def engine(library, layers, inputs, targets):
    library = library()
    library.init_distributed()
    module = library.pipe.PipelineModule(layers, 2, loss_fn=nn.MSELoss(), partition_method="uniform")
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "gradient_accumulation_steps": MICRO_BATCHES,
        "gradient_clipping": 0,
        "steps_per_print": 10**9,
    }
    started = library.initialize(model=module, optimizer=adam(module), config=config)[0]
    return lambda: started.train_batch(zip(inputs.split(2), targets.split(2), strict=True))


def pipelining(reports, layers, inputs, targets):
    """With `reports` it does what the engines do: every rank gets the loss and the gradient's norm."""
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    module = own_stage(layers)
    stage = PipelineStage(module, dist.get_rank(), 2, inputs.device)
    schedule, optimizer = Schedule1F1B(stage, MICRO_BATCHES, nn.MSELoss()), adam(module)

    def step():
        losses = []
        if dist.get_rank():
            schedule.step(target=targets, losses=losses)
        else:
            schedule.step(inputs)
        if reports:
            norm = nn.utils.get_total_norm([each.grad for each in module.parameters()])
            loss = torch.stack(losses).detach().mean() if losses else torch.zeros_like(norm)
            dist.all_reduce(torch.stack([norm.square(), loss]))
        optimizer.step()
        optimizer.zero_grad()

    return step


CONTENDERS = {
    "torch": partial(pipelining, True),
    "torch with no loss or norm": partial(pipelining, False),
    "DeepSpeed": partial(engine, turns.deepspeed),
    "ours": partial(engine, lambda: shardgate_engine),
}


def times(sizes, seconds, device):
    def weights(layers):
        return nn.utils.parameters_to_vector(own_stage(layers).parameters()).detach()

    before, steps, after = weights(build(*sizes, device)[0]), {}, {}
    for name, start in CONTENDERS.items():
        layers, inputs, targets = build(*sizes, device)
        steps[name] = start(layers, inputs, targets)
        for _ in range(3):
            steps[name]()
        after[name] = weights(layers)
    turns.assert_same_update(before, after)
    return turns.median_seconds(steps, seconds, device)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--seconds", type=float, default=20, help="of timing, for each model")
    options = parser.parse_args()
    with turns.launcher(options.device, ("deepspeed", "torch.distributed.pipelining")) as ranks:
        for name, sizes in MODELS.items():
            taken = ranks(times, sizes, options.seconds)[0]
            ours = taken.pop("ours")
            ratios = ", ".join(f"{theirs / ours:.2f} over {peer}" for peer, theirs in taken.items())
            print(f"{name}: ours takes {1000 * ours:.1f} ms, a speed-up of {ratios}", flush=True)


if __name__ == "__main__":
    main()
