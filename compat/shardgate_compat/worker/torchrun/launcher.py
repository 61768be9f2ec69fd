"""A launch of fresh ranks, one under each of torchrun's processes."""

from __future__ import annotations

import itertools
import os
import socket
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed import PrefixStore, Store, TCPStore  # type: ignore[attr-defined,unused-ignore]

from shardgate_compat.protocol.verdict import Unchecked
from shardgate_compat.ranks import Launcher, Outcome, RanksFailed, pickling
from shardgate_compat.ranks.outcomes import root_cause
from shardgate_compat.ranks.rank import BACKENDS
from shardgate_compat.worker.torchrun.channel import Channel

T = TypeVar("T")
#: The files of a pickle, by name.
Packed = dict[str, bytes]

#: The launcher sets these for ranks on one machine. Here they must be as torchrun and the user set them.
_INHERITED = ("LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")


@dataclass(frozen=True)
class Order:
    """Rank 0 asks a worker to take part in a launch."""

    number: int
    call: Packed
    world: int
    deadline: float
    device: str
    join: bool
    #: Free on rank 0's host, for a call that sets up a group of its own.
    port: int


class TorchrunLauncher:
    """Rank 0 calls `run`, and the others `take_part` for each `Order` that they receive."""

    def __init__(self, local: Launcher, channel: Channel) -> None:
        self._local, self._channel = local, channel
        self._launches = itertools.count()

    def run(
        self, fn: Callable[..., T], *args: Any, world: int, deadline: float, device: str, join: bool = True
    ) -> list[T]:
        """As `Launcher.run`. A smaller world takes the first of torchrun's ranks."""
        if world > self._channel.world:
            raise Unchecked(f"This needs {world} ranks, and torchrun gave {self._channel.world}.")
        with socket.socket() as reserved:
            # Bound but not listening, so that rank 0's child can still listen here.
            reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            reserved.bind(("", 0))
            port = reserved.getsockname()[1]
            order = Order(next(self._launches), _pack((fn, args)), world, deadline, device, join, port)
            for rank in range(1, world):
                self._channel.send(order, rank)
            answers = [self.take_part(order), *(self._channel.receive(rank) for rank in range(1, world))]
        outcomes = tuple(outcome for outcome, _ in answers)
        # Hosts share no clock, but whatever else happened came before the deadline.
        if worst := root_cause(sorted(outcomes, key=lambda outcome: outcome.kind == "hung")):
            raise RanksFailed(outcomes, worst)
        return [_unpack(value) for _, value in answers]

    def take_part(self, order: Order) -> tuple[Outcome, Packed]:
        rank = self._channel.rank
        variables = {name: os.environ.get(name) for name in _INHERITED}
        variables.update(RANK=str(rank), WORLD_SIZE=str(order.world), MASTER_PORT=str(order.port))
        store = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), self._channel.prefix
        try:
            (value,) = self._local.run(
                _child, order, rank, variables, store, world=1, deadline=order.deadline, join=False
            )
        except RanksFailed as failed:
            self._channel.store.set(f"{order.number}/ended/{rank}", "")
            outcome = replace(failed.worst, rank=rank)
            if outcome.kind == "hung" and f"in {_outlast_others.__name__}" in outcome.traceback:
                outcome = Outcome(rank, "stopped", message="it had returned, and another rank had not")
            return outcome, {}
        return Outcome(rank, "returned"), value


def _child(order: Order, rank: int, variables: dict[str, str | None], place: tuple[str, int, str]) -> Packed:
    for name, setting in variables.items():
        if setting is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = setting
    host, port, prefix = place
    # Later than the deadline, which gives stacks where the backend's own timeout gives none.
    wait = timedelta(seconds=order.deadline + 60)
    try:
        store = PrefixStore(prefix, TCPStore(host, port, timeout=wait))
        if order.device == "cuda":
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        if order.join:
            dist.init_process_group(
                BACKENDS[order.device],
                store=PrefixStore(f"{order.number}/group", store),
                rank=rank,
                world_size=order.world,
                timeout=wait,
            )
    except RuntimeError as error:
        # Raised from here, so that the network's failure is not laid at the subject's door.
        raise ConnectionError(f"could not join the other ranks: {error}") from error
    function, arguments = _unpack(order.call)
    value = _pack(function(*arguments))
    _outlast_others(store, order, rank)
    return value


def _outlast_others(store: Store, order: Order, rank: int) -> None:
    """Leaving now would close connections that a slower rank still reads."""
    store.set(f"{order.number}/ended/{rank}", "")
    store.wait([f"{order.number}/ended/{other}" for other in range(order.world)])


def _pack(value: object) -> Packed:
    with tempfile.TemporaryDirectory() as folder:
        pickling.dump(value, Path(folder, "value.pickle"))
        return {file.name: file.read_bytes() for file in Path(folder).iterdir()}


def _unpack(files: Packed) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        for name, content in files.items():
            Path(folder, name).write_bytes(content)
        return pickling.load(Path(folder, "value.pickle"))
