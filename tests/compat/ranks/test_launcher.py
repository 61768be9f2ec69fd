"""What a launch gives back, when all goes well and when it does not."""

import ctypes
import os
import pickle
import signal
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from shardgate_compat.ranks import Launcher, LauncherError, RanksFailed
from shardgate_compat.ranks.outcomes import OUTPUT_BYTES

# A deadline that no test may reach: one that waited for it would never finish.
NEVER = 3600


def failure_of(launcher, *args, **options):
    with pytest.raises(RanksFailed) as caught:
        launcher.run(*args, **{"deadline": NEVER, **options})
    return caught.value


def kinds(failure):
    return [outcome.kind for outcome in failure.outcomes]


def sum_ranks():
    total = torch.tensor(dist.get_rank() + 1)
    dist.all_reduce(total)
    return dist.get_rank(), total.item()


@pytest.mark.parametrize("world", [1, 2, 5])
def test_ranks_share_a_process_group(launcher, world):
    assert launcher.method == "fork"
    assert launcher.run(sum_ranks, world=world) == [(rank, world * (world + 1) // 2) for rank in range(world)]


def join_as_under_torchrun():
    assert not dist.is_initialized()
    dist.init_process_group("gloo")
    return sum_ranks()


def test_unjoined_ranks_can_meet_on_the_master_port(launcher, monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_USE_AGENT_STORE", "True")
    assert launcher.run(join_as_under_torchrun, join=False) == [(0, 3), (1, 3)]


def surroundings():
    import written_after_the_server_started

    return written_after_the_server_started.VALUE, Path.cwd(), dict(os.environ), torch.get_num_threads()


def test_ranks_get_the_callers_surroundings_as_they_are_now(launcher, tmp_path, monkeypatch):
    (tmp_path / "written_after_the_server_started.py").write_text("VALUE = 7")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("INHERITED", "yes")
    monkeypatch.setenv("RANK", "40")
    monkeypatch.delenv("PATH")
    value, cwd, env, threads = launcher.run(surroundings, env={"ASKED": "é"})[1]
    assert (value, cwd, threads) == (7, tmp_path, 1)
    names = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "INHERITED", "ASKED", "PATH")
    assert [env.get(name) for name in names] == ["1", "1", "2", "2", "yes", "é", None]


def leave_a_trace():
    seen = hasattr(torch, "trace_of_a_launch")
    torch.trace_of_a_launch = True
    return seen, torch.rand(4).tolist()


def test_every_rank_is_fresh_and_has_its_own_random_state(launcher):
    values = launcher.run(leave_a_trace) + launcher.run(leave_a_trace)
    assert not any(seen for seen, _ in values)
    assert len({tuple(drawn) for _, drawn in values}) == 4


def echo(value):
    return value


def test_tensors_travel_by_value(launcher):
    flat = torch.arange(5_000_000, dtype=torch.float32)
    sent = {
        "flat": flat,
        "view": flat[7:19].view(3, 4).t(),
        "empty": torch.empty(0, 3),
        "parameter": torch.nn.Parameter(torch.ones(3)),
        **{dtype: torch.ones(3).to(dtype) for dtype in (torch.bfloat16, torch.bool, torch.complex64)},
    }
    (back,) = launcher.run(echo, sent, world=1)
    for name, tensor in sent.items():
        assert type(back[name]) is type(tensor)
        assert (back[name].dtype, back[name].stride()) == (tensor.dtype, tensor.stride())
        assert torch.equal(back[name], tensor)
        assert not back[name].is_shared()
    # A view is not sent with a copy of its whole buffer, and a storage can be resized as FSDP does.
    assert back["view"].untyped_storage().data_ptr() == back["flat"].untyped_storage().data_ptr()
    assert back["flat"].untyped_storage().resize_(0).nbytes() == 0


def test_unusual_tensors_travel_too(launcher):
    dense = torch.tensor([0.0, 1.0, 2.0])
    sent = [dense.to(torch.float8_e4m3fn), dense.to(torch.uint16), dense.to_sparse()]
    (back,) = launcher.run(echo, [*sent, torch.empty(2, device="meta")], world=1)
    assert back.pop().is_meta
    assert [(tensor.dtype, tensor.layout) for tensor in back] == [(each.dtype, each.layout) for each in sent]
    assert all(torch.equal(tensor.float().to_dense(), dense) for tensor in back)


def on_last_rank(action, *args):
    """The others wait in a collective."""
    print("to stdout from", dist.get_rank())
    os.write(2, b"to stderr \xff")
    dist.barrier()
    if dist.get_rank() == dist.get_world_size() - 1:
        action(*args)
    dist.barrier()


def complain():
    raise ValueError("no such layer")


def hang_up_then_complain():
    dist.destroy_process_group()
    time.sleep(0.8)  # longer than the others get after a failure whose cause is known
    complain()


@pytest.mark.parametrize("action", [complain, hang_up_then_complain])
def test_a_ranks_own_exception_beats_those_that_it_causes(launcher, capfd, action):
    failure = failure_of(launcher, on_last_rank, action, world=3)
    worst = failure.worst
    assert (worst.rank, worst.kind, worst.exception, worst.message) == (
        2,
        "raised",
        "ValueError",
        "no such layer",
    )
    assert "in complain" in worst.traceback
    assert worst.output == "to stdout from 2\nto stderr \ufffd"
    assert [outcome.secondary for outcome in failure.outcomes] == [True, True, False]
    assert str(failure).startswith("rank 2 raised ValueError: no such layer\nTraceback")
    assert pickle.loads(pickle.dumps(failure)).outcomes == failure.outcomes
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("leave", [os._exit, sys.exit])
@pytest.mark.parametrize("status", [0, 3])
def test_exiting_without_returning_is_a_crash(launcher, leave, status):
    worst = failure_of(launcher, on_last_rank, leave, status).worst
    assert (worst.rank, worst.kind, worst.exit_status, worst.signal) == (1, "crashed", status, None)


def read_address_zero():
    ctypes.string_at(0)


def test_a_segfault_comes_with_its_stack(launcher):
    worst = failure_of(launcher, on_last_rank, read_address_zero).worst
    assert (worst.rank, worst.kind, worst.signal) == (1, "crashed", "SIGSEGV")
    assert "in read_address_zero\n    ctypes.string_at(0)" in worst.traceback


def get_stuck():
    rank = dist.get_rank()
    dist.barrier()
    if rank == 1:
        dist.recv(torch.ones(1), src=0)
    elif rank == 2:
        ctypes.PyDLL(None).sleep(NEVER)  # holds the GIL
    elif rank == 3:
        signal.raise_signal(signal.SIGSTOP)


def test_a_hang_gives_every_stuck_ranks_stack(launcher):
    for deadline in (1, 4, 16):  # On a busy machine the first may pass before the ranks have met.
        failure = failure_of(launcher, get_stuck, world=4, deadline=deadline)
        if kinds(failure)[0] == "returned" and "SIGSTOP" in failure.outcomes[3].traceback:
            break
    assert kinds(failure) == ["returned", "hung", "hung", "hung"]
    for outcome, line in zip(failure.outcomes[1:], ["dist.recv(", "holds the GIL", "SIGSTOP"], strict=True):
        assert line in outcome.traceback
        assert line in str(failure)
        assert "server.py" not in outcome.traceback
    assert launcher.run(sum_ranks) == [(0, 3), (1, 3)]


def die_beside_a_sleeper():
    if os.environ["RANK"] == "0":
        time.sleep(NEVER)
    signal.raise_signal(signal.SIGKILL)


def test_a_death_does_not_wait_for_the_deadline(launcher):
    failure = failure_of(launcher, die_beside_a_sleeper, join=False)
    assert kinds(failure) == ["stopped", "crashed"]
    assert (failure.worst.rank, failure.worst.signal) == (1, "SIGKILL")


def fork_and_return_in_the_child():
    if os.fork():
        os.wait()
        os._exit(0)


def test_a_ranks_child_cannot_return_for_it(launcher):
    assert kinds(failure_of(launcher, fork_and_return_in_the_child, world=1, join=False)) == ["crashed"]


def test_a_value_that_cannot_be_pickled_fails_its_rank(launcher):
    assert "pickle" in failure_of(launcher, threading.Lock, world=1).worst.message


def test_long_output_keeps_its_start_and_end(launcher):
    printed = {}
    launcher.run(print, "start", "x" * 3 * OUTPUT_BYTES, "end", world=1, on_output=printed.__setitem__)
    assert printed[0].startswith("start")
    assert printed[0].endswith("end\n")
    assert "bytes left out" in printed[0]
    assert len(printed[0]) < OUTPUT_BYTES + 100


def test_too_few_gpus_are_named(launcher):
    failure = failure_of(launcher, sum_ranks, device="cuda", env={"CUDA_VISIBLE_DEVICES": ""})
    assert failure.worst.message == "2 ranks need a GPU each, and torch sees 0."


@pytest.mark.parametrize(
    "options",
    [
        {"world": 0},
        {"world": 2.0},
        {"deadline": 0},
        {"deadline": float("nan")},
        {"device": "tpu"},
        {"env": {"A": 1}},
    ],
)
def test_bad_options_are_refused(launcher, options):
    with pytest.raises(ValueError, match=f"^{next(iter(options))}"):
        launcher.run(sum_ranks, **options)


def test_a_preload_that_fails_is_the_launchers_error():
    with (
        Launcher(["no_such_module"]) as launcher,
        pytest.raises(LauncherError, match="No module named 'no_such"),
    ):
        launcher.run(os.getpid)


def test_a_preload_that_starts_a_thread_means_spawn(tmp_path, monkeypatch):
    source = "import threading as t; t.Thread(target=t.Event().wait, daemon=True, name='pet').start()"
    (tmp_path / "threaded.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    with Launcher(["threaded"]) as launcher:
        assert launcher.method == "spawn"
        assert "the thread 'pet' is running since threaded was imported" in launcher.slow_start
        assert launcher.run(threading.active_count, join=False) == [2, 2]
        assert failure_of(launcher, os._exit, 3, join=False).worst.exit_status == 3
    with pytest.raises(LauncherError, match="closed"):
        launcher.run(os.getpid)
