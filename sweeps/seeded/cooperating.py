"""Faults between ranks that do different things: pipelines, generation and process groups."""

import itertools

import torch.distributed as dist

from shardgate_engine import comm
from shardgate_engine.engine import Engine
from shardgate_engine.fetch import Fetcher
from shardgate_engine.grid import Grid
from shardgate_engine.pipe import wire
from shardgate_engine.pipe.engine import PipelineEngine
from shardgate_engine.pipe.timers import Timer

from .editing import edit


def tied_stages_do_not_share_gradients():
    edit(PipelineEngine._reduced_gradients, "if unit.kind.tie == key:", "if False:")


def each_stage_clipped_by_its_own_norm():
    edit(Engine._global_norm, "self.grid.world.stack", "self.grid.data.stack")


def earlier_stages_divide_by_accumulation_again():
    edit(PipelineEngine._backward, "else each.grad for", "else each.grad / self.schedule.micro_batches for")


def pipeline_reports_its_last_loss():
    edit(PipelineEngine._mean_loss, "torch.stack(batch.losses)", "batch.losses[-1]")


def activations_sent_in_half_precision():
    rounded = "(tensor.detach().half().to(tensor.dtype) if tensor.is_floating_point() else tensor)"
    edit(wire.Wire.send, "tensor.to(self.device)", rounded)


def later_stages_keep_every_timing():
    keep = "vars(self).setdefault('records', []).extend([start] * bool(dist.get_rank()))"
    edit(Timer.running, "self.count += 1", f"self.count += 1; import torch.distributed as dist; {keep}")


def finished_rank_stops_serving_weights():
    edit(Fetcher._generate, "torch.no_grad(), self.one_pass()", "torch.no_grad()")


def process_group_made_again():
    """The new one has torch's default timeout."""
    create = Grid.create

    def faulty(*args, **kwargs):
        if dist.is_initialized():
            store = dist.PrefixStore(f"again-{next(attempts)}", dist.distributed_c10d._get_default_store())
            backend, rank, size = dist.get_backend(), dist.get_rank(), dist.get_world_size()
            dist.destroy_process_group()
            dist.init_process_group(backend, store=store, rank=rank, world_size=size)
        return create(*args, **kwargs)

    attempts = itertools.count()
    Grid.create = staticmethod(faulty)


def timeout_not_passed_on():
    edit(comm.init_distributed, "timeout=timeout, ", "")
