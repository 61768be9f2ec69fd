"""Messages between the workers, over gloo, which notices at once when a worker has gone."""

from __future__ import annotations

import os
import pickle
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import PrefixStore  # type: ignore[attr-defined,unused-ignore]
from torch.distributed.rendezvous import rendezvous

#: A worker waits for rank 0 for as long as its command lets it live.
_PATIENCE = timedelta(days=7)


class ChannelLost(Exception):
    """The workers did not all meet, or one has gone. The message is for the user."""


class Channel:
    """Not a default process group, so that the model that computes truth still sees a single process."""

    def __init__(self, seconds: float) -> None:
        """Waits up to `seconds` for all of torchrun's processes."""
        wait = timedelta(seconds=seconds)
        # torchrun keeps its store when it restarts the ranks.
        self.prefix = f"shardgate/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}"
        try:
            store, self.rank, self.world = next(rendezvous("env://", timeout=wait))
            self.store = PrefixStore(self.prefix, store)
            self._group: Any = dist.ProcessGroupGloo(
                PrefixStore("workers", self.store), self.rank, self.world, wait
            )
        except (RuntimeError, OSError) as error:
            raise ChannelLost(
                f"Not all ranks could be reached within {seconds:g} s. Read each host's output, and set "
                f"GLOO_SOCKET_IFNAME to the interface that joins the hosts. ({_first_line(error)})"
            ) from None

    def send(self, message: object, rank: int) -> None:
        body = torch.frombuffer(bytearray(pickle.dumps(message)), dtype=torch.uint8)
        self._move(self._group.send, torch.tensor([len(body)]), rank)
        self._move(self._group.send, body, rank)

    def receive(self, rank: int) -> Any:
        size = torch.tensor([0])
        self._move(self._group.recv, size, rank)
        body = bytearray(int(size))
        self._move(self._group.recv, torch.frombuffer(body, dtype=torch.uint8), rank)
        return pickle.loads(body)

    def _move(self, operation: Any, tensor: torch.Tensor, rank: int) -> None:
        try:
            operation([tensor], rank, 0).wait(_PATIENCE)
        except RuntimeError as error:
            raise ChannelLost(f"The connection to rank {rank} was lost. ({_first_line(error)})") from None


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
