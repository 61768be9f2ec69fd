"""Step time of the reference engine and of DeepSpeed, over a floor that communicates nothing.

    python benchmarks/engine.py [--device cuda]

All take turns on the same two ranks, with one Llama, fused AdamW and one thread a rank.
"""

import argparse
import statistics
import time

import torch
import torch.distributed as dist

from shardgate_compat.ranks import Launcher

MODELS = {"width 64, 2 layers": (64, 2, 32), "width 384, 6 layers": (384, 6, 64)}
STAGES = (1, 2, 3)


def contender(library, stage, width, layers, ids):
    """A function that takes one step and returns its loss."""
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": layers}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=1024, num_attention_heads=4, **sizes)).to(ids.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    if library:
        config = {
            "train_micro_batch_size_per_gpu": len(ids),
            "gradient_clipping": 0,
            "zero_optimization": {
                "stage": stage,
                "reduce_bucket_size": 5_000_000,
                "stage3_param_persistence_threshold": 10 * width,
            },
        }
        model = library.initialize(model=model, optimizer=optimizer, config=config)[0]

    def step():
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        if library:
            model.backward(loss)
            model.step()
        else:
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return loss.item()

    return step


def measure(width, layers, length, device, rounds):
    import deepspeed

    import shardgate_engine

    deepspeed.comm.torch.build_shm_op = lambda: None  # it would compile for minutes
    ids = torch.randint(1024, (4, length), generator=torch.Generator().manual_seed(dist.get_rank())).to(
        device
    )
    steps = {"floor": contender(None, 0, width, layers, ids)}
    for stage in STAGES:
        for name, library in (("ours", shardgate_engine), ("DeepSpeed", deepspeed)):
            steps[name, stage] = contender(library, stage, width, layers, ids)
    losses = {name: [step() for _ in range(3)] for name, step in steps.items()}
    for name in steps.keys() - {"floor"}:
        torch.testing.assert_close(losses[name], losses["DeepSpeed", 1], rtol=1e-5, atol=0)
    times = {name: [] for name in steps}
    for _ in range(rounds):
        for name, step in steps.items():
            dist.barrier()
            start = time.perf_counter()
            step()
            dist.barrier()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(each) for name, each in times.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()
    options = {"device": args.device, "deadline": 3600, "env": {"DS_ACCELERATOR": args.device}}
    with Launcher(preload=("torch._dynamo", "transformers.models.llama.modeling_llama")) as launcher:
        for title, sizes in MODELS.items():
            times = launcher.run(measure, *sizes, args.device, args.rounds, **options)[0]
            print(f"{title}: floor {1000 * times['floor']:.1f} ms")
            for stage in STAGES:
                ours, theirs = (times[name, stage] / times["floor"] for name in ("ours", "DeepSpeed"))
                print(
                    f"  stage {stage}: ours {ours:.2f}, DeepSpeed {theirs:.2f}, speed-up {theirs / ours:.2f}"
                )


if __name__ == "__main__":
    main()
