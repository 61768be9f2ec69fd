"""Proofs that need a download, minutes or root. They run by name: `nox -s engine_proofs`."""

import inspect
import os
import re
import subprocess
import sys
from contextlib import ExitStack

import pytest
import torch
import torch.distributed as dist

import shardgate_engine
from shardgate_compat.ranks import Launcher
from shardgate_engine.checkpoint.store import Stored

from .test_examples import run_example
from .toys import Toy, assert_equal, config, start, train

MODEL, STEPS = "distilbert/distilgpt2", 30
ADAM = {"lr": 5e-5, "weight_decay": 0.01}
CPU_DEEPSPEED = {"DS_ACCELERATOR": "cpu"}


@pytest.fixture(scope="module")
def ranks():
    from huggingface_hub import snapshot_download

    snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    with Launcher(preload=("torch._dynamo", "transformers.models.gpt2.modeling_gpt2")) as launcher:
        yield launcher


def pretrained():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    return AutoModelForCausalLM.from_pretrained(MODEL).eval(), AutoTokenizer.from_pretrained(MODEL)


def text_rows(tokenizer):
    ids = tokenizer(inspect.getsource(inspect), verbose=False, return_tensors="pt").input_ids
    return ids[0, : STEPS * 2 * 32].view(STEPS, 2, 1, 32)


def loss_of(model, rows):
    return torch.nn.functional.cross_entropy(model(rows).logits[0, :-1], rows[0, 1:])


def sharded_losses(library):
    if library == "deepspeed":
        import deepspeed
        from deepspeed.comm import torch as backend

        backend.build_shm_op = lambda: None  # it would compile for minutes
    model, tokenizer = pretrained()
    optimizer = {"type": "AdamW", "params": {**ADAM, "torch_adam": True}}
    settings = config(3, optimizer=optimizer, gradient_clipping=1.0, train_micro_batch_size_per_gpu=1)
    initialize = deepspeed.initialize if library == "deepspeed" else shardgate_engine.initialize
    engine, losses = initialize(model=model, model_parameters=model.parameters(), config=settings)[0], []
    assert not any(param.numel() for param in model.parameters())
    for rows in text_rows(tokenizer)[:, dist.get_rank()]:
        loss = loss_of(engine, rows)
        engine.backward(loss)
        engine.step()
        losses.append(loss.item())
    return losses


def plain_losses(dtype):
    model, tokenizer = pretrained()
    optimizer, losses = torch.optim.AdamW(model.to(dtype).parameters(), **ADAM, fused=True), []
    for pair in text_rows(tokenizer):
        both = torch.stack([loss_of(model, rows) for rows in pair])
        both.mean().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(both.tolist())
    return torch.tensor(losses, dtype=torch.float64).T


def test_distilgpt2_follows_deepspeeds_losses_within_the_noise_floor(ranks):
    ours, theirs = (
        torch.tensor(ranks.run(sharded_losses, name, deadline=1800, env=CPU_DEEPSPEED), dtype=torch.float64)
        for name in ("shardgate", "deepspeed")
    )
    truth, plain = (
        ranks.run(plain_losses, t, world=1, deadline=1800)[0] for t in (torch.float64, torch.float32)
    )
    pairs = {
        "floor": (plain, truth),
        "ours": (ours, truth),
        "theirs": (theirs, truth),
        "between": (ours, theirs),
    }
    gaps = {name: (one - other).abs().max().item() for name, (one, other) in pairs.items()}
    print("largest difference in loss:", gaps)
    assert max(gaps["ours"], gaps["between"]) <= 4 * gaps["floor"]


def generated():
    rank, settings = dist.get_rank(), config(3, zero={"stage3_max_live_parameters": 0})
    with shardgate_engine.zero.Init(config=settings):
        model, tokenizer = pretrained()
    engine = shardgate_engine.initialize(model=model, config=settings)[0]
    assert not any(param.numel() for param in model.parameters())
    prompt = tokenizer(
        ["Hello, my name is", "The first thing that we saw in the harbour was"][rank], return_tensors="pt"
    )
    return [each.generate(**prompt, max_new_tokens=8 + 16 * rank) for each in (engine, pretrained()[0])]


def test_sharded_generation_gives_one_processs_tokens(ranks):
    results = ranks.run(generated, deadline=900)
    for sharded, alone in results:
        assert_equal(sharded, alone)
    print("tokens:", [sharded.shape[1] for sharded, _ in results])


def test_the_pretrained_examples_run(ranks, tmp_path):
    from transformers import AutoModelForCausalLM

    def example(*args, world=2):
        return "".join(ranks.run(run_example, *args, join=False, world=world, deadline=900))

    assert re.findall(r"step (\d)", example("finetune.py", "--steps", 2, "--output", tmp_path)) == ["0", "1"]
    assert re.findall(r"step (\d)", example("finetune.py", "--steps", 3, "--output", tmp_path, world=1)) == [
        "2"
    ]
    tuned = AutoModelForCausalLM.from_pretrained(tmp_path).lm_head.weight
    assert 0 < (tuned - pretrained()[0].lm_head.weight).abs().max() < 1e-3
    assert "rank 1: 'Once upon a time" in example("inference.py", "--bits", 8)


def train_and_save(folder):
    from .test_parallel import batches, pipeline

    engine = start(Toy(), 3, "bf16", optimizer={"type": "Adam"})
    train(engine, 10)
    engine.save_checkpoint(folder, "zero")
    engine = pipeline(stage=1)
    for step in range(5):
        engine.train_batch(iter(batches(step, engine.grid.data.rank)))
    engine.save_checkpoint(folder, "pipeline")
    dist.destroy_process_group()


def test_two_network_namespaces_give_what_one_host_does(tmp_path):
    """Needs root and iproute2. Each namespace is a host with two ranks, and a cable joins them."""
    hosts = [f"sg{os.getpid()}{side}" for side in "ab"]

    def ip(*args):
        return subprocess.run(["ip", *args], check=True, capture_output=True, text=True).stdout

    def torchrun(host, interface, address, folder, *layout):
        command = ["ip", "netns", "exec", host, sys.executable, "-m", "torch.distributed.run", *layout]
        command += ["--master-addr", address, "-m", __name__, tmp_path / folder]
        process = subprocess.Popen(command, env={**os.environ, "GLOO_SOCKET_IFNAME": interface})
        cleanup.callback(process.wait)
        cleanup.callback(process.terminate)
        return process

    with ExitStack() as cleanup:
        for host in hosts:
            ip("netns", "add", host)
            cleanup.callback(ip, "netns", "delete", host)
        ip("-n", hosts[0], "link", "add", "cable", "type", "veth", "peer", "cable", "netns", hosts[1])
        for number, host in enumerate(hosts, 1):
            ip("-n", host, "address", "add", f"192.0.2.{number}/24", "dev", "cable")
            for interface in ("lo", "cable"):
                ip("-n", host, "link", "set", interface, "up")
        assert torchrun(hosts[0], "lo", "127.0.0.1", "one", "--nproc-per-node=4").wait(600) == 0
        nodes = [
            torchrun(
                host, "cable", "192.0.2.1", "two", "--nproc-per-node=2", "--nnodes=2", f"--node-rank={n}"
            )
            for n, host in enumerate(hosts)
        ]
        assert [node.wait(600) for node in nodes] == [0, 0]
        carried = int(ip("netns", "exec", hosts[0], "cat", "/sys/class/net/cable/statistics/tx_bytes"))
    print("bytes over the cable:", carried)
    assert carried > 100_000
    for tag in ("zero", "pipeline"):
        one, two = (Stored(tmp_path / folder / tag) for folder in ("one", "two"))
        assert_equal(*({name: each.whole(name) for name in each.pieces} for each in (one, two)))


if __name__ == "__main__":
    train_and_save(sys.argv[1])
