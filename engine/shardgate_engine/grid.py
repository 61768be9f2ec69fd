"""Which ranks work together: pipeline x data x tensor, with tensor-parallel ranks side by side."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from .comm import Group, init_distributed, local_device
from .config import ConfigError


@dataclass(frozen=True)
class Grid:
    """This rank's group along each axis. Ranks with the same `data.rank` must be fed the same samples."""

    device: torch.device
    world: Group
    pipe: Group
    data: Group
    tensor: Group
    control: Group  # the ranks of `data`, for messages on the host that must not wait for a GPU

    @staticmethod
    def create(pipe: int = 1, tensor: int = 1) -> Grid:
        """Collective. The ranks that are left over form the data-parallel axis."""
        init_distributed()
        world = Group.among([range(Group.world().size)])
        if pipe < 1 or tensor < 1 or world.size % (pipe * tensor):
            raise ConfigError(
                f"{world.size} ranks cannot be split into {pipe} pipeline stages x {tensor} tensor ranks."
            )
        ranks = torch.arange(world.size, device="cpu").view(pipe, -1, tensor)
        teams = [ranks.movedim(axis, -1).flatten(0, 1).tolist() for axis in range(3)]
        pipes, data, tensors = (Group.among(axis) for axis in teams)
        device = local_device()
        control = data if device.type == "cpu" else Group.among(teams[1], on_host=True)
        return Grid(device, world, pipes, data, tensors, control)

    def random_state(self) -> list[torch.Tensor]:
        on_gpu = [torch.cuda.get_rng_state(self.device)] if self.device.type == "cuda" else []
        return [torch.get_rng_state(), *on_gpu]

    def set_random_state(self, state: list[torch.Tensor]) -> None:
        torch.set_rng_state(state[0])
        if self.device.type == "cuda":
            torch.cuda.set_rng_state(state[1], self.device)
