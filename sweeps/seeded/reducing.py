"""Faults between autograd and the optimizer: averaging, accumulation, buckets, shards and odd parameters."""

import torch

from shardgate_engine import gradients
from shardgate_engine.comm import Group
from shardgate_engine.engine import Engine
from shardgate_engine.gradients import Bucket
from shardgate_engine.lockstep import Lockstep
from shardgate_engine.optimizers import rebind
from shardgate_engine.unit import Unit

from .editing import edit


def predivide_not_undone():
    edit(gradients.averaging_factors, "config.predivide / ranks", "1 / ranks")


def third_rank_left_out_of_the_sum():
    edit(Group.reduce_scatter, "for term in terms:", "for term in terms[:1]:")


def all_reduce_hands_out_the_first_shard():
    edit(Bucket.reduce, "unit.own(total).clone()", "total[: unit.part].clone()")


def fp32_gradients_sent_as_bf16():
    edit(Bucket.reduce, "config.communication_dtype or unit.kind.dtype", "torch.bfloat16")


def last_reduction_lands_a_pass_late():
    edit(Lockstep.finish, "self._settle()", "pass")


def offload_keeps_only_the_last_micro_batch():
    edit(
        Bucket.reduce,
        "if unit.grad is None else",
        "if unit.grad is None or config.zero.offload_optimizer else",
    )


def loose_gradients_overwritten():
    edit(Bucket.add, "if slot in self.held:", "if slot in self.held and self.flat is not None:")


def window_one_short_after_the_first():
    edit(Engine.step, "self.micro_steps += 1", "self.micro_steps += 1 + self._applied")


def scale_wrt_gas_ignored():
    edit(Engine.backward, "self._accumulation if scale_wrt_gas else 1", "self._accumulation")


def declared_boundary_ignored():
    edit(Engine.set_gradient_accumulation_boundary, "= is_boundary", "= None")


def last_rank_never_clears_its_gradient():
    keep = "unit.grad = unit.grad if self.global_rank == self.world_size - 1 else None"
    edit(Engine._reduced_gradients, "unit.grad = None", keep)
    edit(Engine.forget_gradients, "unit.grad = None", keep)


def accumulation_dtype_ignored():
    edit(Bucket.__init__, "config.accumulation_dtype or unit.kind.dtype", "unit.kind.dtype")


def full_bucket_loses_its_last_gradient():
    full = "self.unit.numel == self.config.zero.reduce_bucket_size and slot is self.unit.slots[-1]"
    edit(Bucket.take, "if slot not in self.held:", f"if slot not in self.held or ({full}):")


def oversized_parameter_not_averaged():
    edit(
        Bucket.reduce,
        "unit.replicas.size)\n",
        "1 if unit.numel > config.zero.reduce_bucket_size else unit.replicas.size)\n",
    )


def padding_counts_in_the_norm():
    """The padding holds what the allocator left there."""
    edit(Unit.new_full, ":] = 0", ":] = 0.25")


def remainder_of_an_uneven_split_never_trains():
    dropped = "flat[self.unit.numel - self.unit.numel % self.unit.owners.size :] = 0"
    edit(Bucket.take, "self.clear()", f"self.clear(); {dropped}")


def first_element_of_later_shards_skipped():
    edit(
        Engine._update,
        "if divisor != 1:",
        "grad[: min(unit.owners.rank, 1)] = 0\n                if divisor != 1:",
    )


def idle_parameter_reuses_its_last_gradient():
    edit(
        Bucket.take,
        "slot.view(flat).zero_()",
        "slot.view(flat).copy_(slot.view(getattr(self, 'last', flat.new_zeros(len(flat)))))",
    )
    edit(Bucket.take, "self.clear()", "self.clear(); self.last = flat.clone()")


def gradient_dropped_unless_every_rank_has_it():
    take = Bucket.take

    def faulty(self):
        users = torch.tensor([slot in self.held for slot in self.unit.slots], dtype=torch.int32)
        self.unit.replicas.all_reduce(users)()
        flat = take(self)
        for slot, count in zip(self.unit.slots, users.tolist(), strict=True):
            if count < self.unit.replicas.size:
                slot.view(flat).zero_()
        return flat

    Bucket.take = faulty


def frozen_weights_decay():
    update = Engine._update

    def faulty(self, lr_kwargs):
        group = self.optimizer.param_groups[0]
        for unit in self.units:
            if not unit.kind.trained:
                unit.master.mul_(1 - group["lr"] * group.get("weight_decay", 0))
                unit.publish()()
        update(self, lr_kwargs)

    Engine._update = faulty


def tied_gradient_averaged_over_its_uses():
    start, add = Engine.__init__, Bucket.add

    def counting(self, module, *args):
        for _, param in module.named_parameters(remove_duplicate=False):
            param.uses = getattr(param, "uses", 0) + 1
        start(self, module, *args)

    Engine.__init__ = counting
    Bucket.add = lambda self, slot, grad: add(self, slot, grad / slot.param.uses)


def frozen_group_crashes():
    edit(rebind, 'if "param_names" in group:', 'if group["params"][0].is_leaf and "param_names" in group:')


def first_weights_not_broadcast():
    edit(Unit.__init__, "replicas.broadcast(full)", "full")
