"""A script that is right on GPUs is right on the CPU that stands in for them."""

from tests.compat.command.mistakes import RESUME
from tests.compat.command.running import TWO, alarms


def test_everyday_idioms_behave_as_on_gpus(check_command):
    output = check_command(f"{TWO} idioms.py", only=["agreement"])["agreement"].stacks
    assert output.endswith("All idioms hold."), output


def test_an_average_that_one_rank_keeps_on_the_host_leaves_the_weights_alone(check_command):
    average = "average = [weight.detach().cpu() for weight in plain.parameters()]\nfirst_epoch = 0\n"
    update = "        scheduler.step()\n        for mean in average[rank:]:\n            mean.mul_(0.9)\n"
    edits = [("first_epoch = 0\n", average), ("        scheduler.step()\n", update)]
    assert not alarms(check_command(f"{TWO} loop.py", only=["agreement"], edits=edits))


def test_a_resume_may_restore_the_gpus_generator(check_command):
    edits = [("torch.set_rng_state", "torch.cuda.set_rng_state"), ("torch.get_rng", "torch.cuda.get_rng")]
    results = check_command("python loop.py --loss noisy", only=["resume"], edits=edits, **RESUME)
    assert (results["resume"].status, results["resume"].impact) == ("pass", None)


def test_a_cuda_graph_is_not_replayed_as_nothing(check_command):
    edits = [("first_epoch = 0", "torch.cuda.CUDAGraph().replay()")]
    found = check_command("python loop.py", only=["gradients"], edits=edits)["gradients"]
    assert found.status == "unchecked" and "CUDA graph" in found.reason


def test_hybrid_sharding_counts_the_ranks_of_a_host(check_command):
    hybrid = "sharding_strategy=fsdp.ShardingStrategy.HYBRID_SHARD, auto_wrap_policy=lambda **_: False"
    edits = [("model, device_id=rank", f"model, device_id=rank, {hybrid}")]
    assert not alarms(check_command(f"{TWO} loop.py --wrap fsdp1", only=["gradients"], edits=edits))
