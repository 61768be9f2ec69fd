"""Step time and peak memory of the reference engine, DeepSpeed, FSDP2 and DDP, on two ranks.

python -m benchmarks.zero [MODEL ..] [--device cuda] [--seconds N] [--no-memory]
"""

import argparse
import gc
import re
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

import shardgate_engine

from . import turns

#: Width, layers, and tokens in each of 4 rows. The last two have ten times the base's parameters or tensors.
LLAMAS = {
    "small": (64, 2, 32),
    "larger": (384, 6, 64),
    "base": (128, 4, 32),
    "10x-parameters": (432, 4, 32),
    "10x-tensors": (40, 43, 32),
}
MODELS = [*LLAMAS, "distilgpt2"]
#: Elements, for both engines. Of 5e5, 5e6 and 5e7, DeepSpeed is fastest with this on the larger model.
BUCKET = 5_000_000


def build(name, device):
    """The model, its blocks, and this rank's batch."""
    from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    if name in LLAMAS:
        width, layers, length = LLAMAS[name]
        sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": layers}
        model = LlamaForCausalLM(LlamaConfig(vocab_size=1024, num_attention_heads=4, **sizes))
        blocks = model.model.layers
    else:
        dropouts = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)
        model, length = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", **dropouts).train(), 32
        blocks = model.transformer.h
        for parameter in model.parameters():
            parameter.data = parameter.data.clone()  # out of the mapped file, whose pages would count too
    generator = torch.Generator().manual_seed(dist.get_rank())
    return model.to(device), blocks, torch.randint(1024, (4, length), generator=generator).to(device)


def adam(model):
    # With the usual eps, the sign of a gradient that is only rounding decides a whole step.
    return torch.optim.AdamW(model.parameters(), lr=1e-4, eps=1e-6, fused=True)


def plain(wrap, model, blocks, ids):
    """Each contender returns a function that steps, and one that reads a parameter whole."""
    wrapped = wrap(model, blocks)
    optimizer = adam(model)

    def step():
        wrapped(input_ids=ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step, lambda p: p.full_tensor() if hasattr(p, "full_tensor") else p


def ddp(model, blocks):
    return torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)


def fsdp2(model, blocks):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(model.device.type, (dist.get_world_size(),))
    for module in (*blocks, model):
        fully_shard(module, mesh=mesh)
    return model


def zero(library, stage, model, blocks, ids, **more):
    library, width = library(), model.config.hidden_size
    sizes = {"reduce_bucket_size": BUCKET}
    if stage == 3:  # as transformers fills "auto"
        sizes |= {
            "stage3_param_persistence_threshold": 10 * width,
            "stage3_prefetch_bucket_size": int(0.9 * width**2),
        }
    config = {
        "train_micro_batch_size_per_gpu": len(ids),
        "gradient_clipping": 0,
        "steps_per_print": 10**9,
        "zero_optimization": {"stage": stage, **sizes, **more},
    }
    engine = library.initialize(model=model, optimizer=adam(model), config=config)[0]

    def step():
        engine.backward(engine(input_ids=ids, labels=ids, use_cache=False).loss)
        engine.step()

    return step, library.utils.safe_get_full_fp32_param


CONTENDERS = {
    "floor": partial(plain, lambda model, blocks: model),
    "DDP": partial(plain, ddp),
    "FSDP2": partial(plain, fsdp2),
    **{
        f"{name} {stage}": partial(zero, library, stage)
        for stage in (1, 2, 3)
        for name, library in (("DeepSpeed", turns.deepspeed), ("ours", lambda: shardgate_engine))
    },
    # DeepSpeed keeps gathered weights for the backward pass. By default ours gathers them again, like FSDP2.
    "ours 3 keeping": partial(zero, lambda: shardgate_engine, 3, stage3_max_reuse_distance=10**9),
}
PEERS = [*((f"ours {n}", f"DeepSpeed {n}") for n in (1, 2, 3)), ("ours 3", "FSDP2")]
#: Each takes turns with the floor. All at once would need 20 GB for distilgpt2.
HEATS = [
    ("DDP", "DeepSpeed 1", "ours 1"),
    ("DeepSpeed 2", "ours 2"),
    ("FSDP2", "DeepSpeed 3", "ours 3", "ours 3 keeping"),
]


def sample(model, read):
    return torch.cat([read(p).detach().flatten()[::7].clone() for p in model.parameters()])


def times(name, heat, seconds, device):
    before, steps, after = sample(build(name, device)[0], lambda p: p), {}, {}
    for contender in ("floor", *heat):
        model, blocks, ids = build(name, device)
        steps[contender], read = CONTENDERS[contender](model, blocks, ids)
        for _ in range(3):
            steps[contender]()
        if contender != "floor":  # which never hears of the other rank's gradient
            after[contender] = sample(model, read)
    turns.assert_same_update(before, after)
    gc.collect()
    gc.freeze()
    return turns.median_seconds(steps, seconds, device)


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def peak_bytes(name, contender, device):
    """Of steps 2 and 3, in a process of its own. A small model runs first, so that code is paged in."""
    CONTENDERS[contender](*build("small", device))[0]()
    gc.collect()
    floor = torch.cuda.memory_allocated() if device == "cuda" else resident("VmRSS")
    step = CONTENDERS[contender](*build(name, device))[0]
    step()
    gc.collect()
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    else:
        Path("/proc/self/clear_refs").write_text("5")
    step()
    step()
    return (torch.cuda.max_memory_allocated() if device == "cuda" else resident("VmHWM")) - floor


def show(title, figures, unit, ratio):
    print(f"  {title}:", ", ".join(f"{name} {value / unit:.2f}" for name, value in figures.items()))
    pairs = (f"{ours} over {peer} {figures[peer] / figures[ours]:.2f}" for ours, peer in PEERS)
    print(f"    {ratio}:", ", ".join(pairs), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"of {', '.join(MODELS)}; by default, all")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--seconds", type=float, default=20, help="of timing, for each heat")
    parser.add_argument("--no-memory", action="store_true")
    options = parser.parse_args()
    if unknown := set(options.models) - set(MODELS):
        parser.error(f"no such model: {min(unknown)}")
    modules = ("deepspeed", "torch.distributed.fsdp", "transformers.models.llama.modeling_llama")
    # With this, malloc hands a freed tensor back at once, and resident memory is what is in use.
    exact = {"MALLOC_MMAP_THRESHOLD_": "16384"}
    with (
        turns.launcher(options.device, modules) as ranks,
        turns.launcher(options.device, modules, exact) as weighing,
    ):
        for name in options.models or MODELS:
            heats = [ranks(times, name, heat, options.seconds)[0] for heat in HEATS]
            print(f"{name}: the floor takes", ", ".join(f"{1000 * heat['floor']:.1f} ms" for heat in heats))
            over = {each: taken / heat["floor"] for heat in heats for each, taken in heat.items()}
            show("time over the floor", over, 1, "speed-up")
            if not options.no_memory:
                peaks = {each: max(weighing(peak_bytes, name, each)) for each in CONTENDERS}
                show("peak MiB a rank", peaks, 2**20, "saving")


if __name__ == "__main__":
    main()
