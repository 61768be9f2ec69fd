"""Every collective of the engine. A call that returns a `Wait` has only been started."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor

Wait = Callable[[], Tensor]
HOST = torch.device("cpu")
#: Elements. Sending fewer costs more in waiting than in bytes, so smaller transfers are sent together.
WORTH_SENDING = 1 << 20
_TAG = 0x5347  # keeps our paired sends apart from the user's own on the same group
#: The groups made beside each default group. They have threads and sockets, so engines share them.
_MADE: WeakKeyDictionary[Any, dict[object, Any]] = WeakKeyDictionary()
# torch 2.13 renames these two, and deprecates the old names.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def init_distributed(
    dist_backend: str | None = None, timeout: timedelta | None = None, **options: Any
) -> None:
    """Join the process group that exists, or make one: torchrun's, or a group of one without a launcher."""
    if dist.is_initialized():
        return
    backend = dist_backend or ("nccl" if torch.cuda.is_available() else "gloo")
    known: dict[str, Any] = {
        key: options[key] for key in ("init_method", "rank", "world_size") if key in options
    }
    if not known.get("init_method") and "WORLD_SIZE" not in os.environ:
        known = {"store": torch._C._distributed_c10d.HashStore(), "rank": 0, "world_size": 1}
    dist.init_process_group(backend, timeout=timeout, **known)
    local_device()


def local_device() -> torch.device:
    """Where this rank computes: its own GPU under NCCL, otherwise the host."""
    # Not `get_backend`, which is "undefined" for a group that was made without naming one.
    if "nccl" not in dist.get_backend_config() or not torch.cuda.is_available():
        return HOST
    index = int(os.environ.get("LOCAL_RANK", torch.cuda.current_device()))
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


@dataclass(frozen=True)
class Group:
    """Some ranks and their collectives. The default is this rank alone, which needs no process group."""

    rank: int = 0
    size: int = 1
    handle: Any = None

    @staticmethod
    def world() -> Group:
        return Group(dist.get_rank(), dist.get_world_size(), dist.group.WORLD)

    @staticmethod
    def among(teams: Sequence[Sequence[int]], *, on_host: bool = False) -> Group:
        """This rank's team, out of teams that every rank lists alike. `on_host` is for host tensors."""
        mine = next((list(team) for team in teams if dist.get_rank() in team), [])
        world, device = Group.world(), local_device()
        backend = "gloo" if on_host and "gloo" not in dist.get_backend_config() else None
        if all(len(team) == 1 for team in teams):
            return Group()
        if len(teams[0]) == world.size and backend is None and device != HOST:
            return world  # a second NCCL group would only take memory
        made, key = _MADE.setdefault(world.handle, {}), (backend, *map(tuple, teams))
        if key not in made:
            # A new group would otherwise get torch's default timeout, not the one that the user chose.
            timeout = getattr(getattr(world.handle._get_backend(device), "options", None), "_timeout", None)
            with _patient_threads():
                made[key], _ = dist.new_subgroups_by_enumeration([list(t) for t in teams], timeout, backend)
        return Group(mine.index(world.rank), len(mine), made[key]) if mine else Group()

    def broadcast(self, tensor: Tensor, source: int = 0) -> Tensor:
        if self.size > 1 and tensor.numel():
            dense = tensor.contiguous()
            dist.broadcast(as_bytes(dense), dist.get_global_rank(self.handle, source), self.handle)
            if dense is not tensor:
                tensor.copy_(dense)
        return tensor

    def all_reduce(self, tensor: Tensor) -> Wait:
        """Sum over the ranks, in place."""
        works = [dist.all_reduce(tensor, group=self.handle, async_op=True)] if self.size > 1 else []
        return _after(works, lambda: tensor)

    def all_gather(self, full: Tensor) -> Wait:
        """Fill a flat tensor in which each rank has written its own equal part."""
        if self.size == 1 or not full.numel():
            return lambda: full
        parts = full.view(self.size, -1).unbind()
        if full.is_cpu:  # on gloo, paired sends take less than half the time of its own all-gather
            return _after(self._swap([parts[self.rank]] * self.size, parts), lambda: full)
        work = _all_gather(full, parts[self.rank], self.handle, async_op=True)
        return _after([work], lambda: full)

    def reduce_scatter(self, full: Tensor) -> Wait:
        """This rank's equal part of the sum of a flat tensor, in the tensor's precision or a higher one."""
        if self.size == 1 or not full.numel():
            return lambda: full
        parts = full.view(self.size, -1).unbind()
        if not full.is_cpu:
            mine = torch.empty_like(parts[0])
            work = _reduce_scatter(mine, full, group=self.handle, async_op=True)
            return _after([work], lambda: mine)
        terms = [part if rank == self.rank else torch.empty_like(part) for rank, part in enumerate(parts)]

        def add_up() -> Tensor:
            # The sum goes into a received tensor, so that `full` can be freed.
            total = terms.pop(self.rank - 1).to(torch.promote_types(full.dtype, torch.float32))
            for term in terms:
                total += term
            return total

        return _after(self._swap(parts, terms), add_up)

    def stack(self, tensor: Tensor) -> Tensor:
        """Every rank's tensor, along a new first dimension."""
        rows = tensor.new_empty((self.size, *tensor.shape))
        rows[self.rank] = tensor
        self.all_gather(rows.view(-1))()
        return rows

    def gather_json(self, value: Any, device: torch.device) -> list[Any]:
        """Every rank's small value. torch's own call for objects would unpickle them."""
        text = json.dumps(value).encode()
        longest = int(self.stack(torch.tensor(len(text), device=device)).max())
        rows = self.stack(torch.tensor(list(text.ljust(longest)), dtype=torch.uint8, device=device))
        return [json.loads(bytes(row)) for row in rows.tolist()]

    def send(self, tensor: Tensor, peer: int) -> Wait:
        works = [self.handle.send([as_bytes(tensor)], peer, _TAG)] if tensor.numel() else []
        return _after(works, lambda: tensor)

    def receive(self, tensor: Tensor, peer: int) -> Wait:
        works = [self.handle.recv([as_bytes(tensor)], peer, _TAG)] if tensor.numel() else []
        return _after(works, lambda: tensor)

    def _swap(self, outgoing: Sequence[Tensor], incoming: Sequence[Tensor]) -> list[Any]:
        if self.size == 2:
            # gloo's network thread can interrupt a busy sender, and spin for a time slice on its lock. A
            # collective is sent by a thread that has just woken. With more ranks, it would need a copy.
            into, data = as_bytes(incoming[1 - self.rank]), as_bytes(outgoing[1 - self.rank])
            sizes = [len(data) * (rank != self.rank) for rank in range(2)]
            return [self.handle.alltoall_base(into, data, sizes, sizes)]
        peers = [(self.rank + step) % self.size for step in range(1, self.size)]
        receives = [self.handle.recv([incoming[peer]], peer, _TAG) for peer in peers]
        return receives + [self.handle.send([outgoing[peer]], peer, _TAG) for peer in peers]


@contextmanager
def _patient_threads() -> Iterator[None]:
    """Threads that start inside wait for a core when they wake, and do not take one from a running thread.

    gloo's network thread spins on a lock that the sender holds. If it takes the sender's core, it spins for a
    whole time slice. That is why the engine has a gloo group of its own even for all ranks.
    """
    with ExitStack() as undo:
        if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
            with suppress(OSError):  # a sandbox may forbid it
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                undo.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


def _after(works: list[Any], result: Wait) -> Wait:
    def wait() -> Tensor:
        while works:
            works.pop().wait()
        return result()

    return wait


def as_bytes(tensor: Tensor) -> Tensor:
    return tensor.detach().view(-1).view(torch.uint8)
