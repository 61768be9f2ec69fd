"""Faults of the update: master weights, loss scaling, clipping, optimizers, schedules and stale weights."""

from shardgate_engine import lr_schedules, optimizers
from shardgate_engine.engine import Engine
from shardgate_engine.loss_scale import LossScale
from shardgate_engine.unit import Unit

from .editing import edit

CLIP = "max((self._norm + 1e-6) / clip, 1.0)"


def master_weights_rounded_each_step():
    edit(Unit.publish, "self.shard.copy_(self.master)", "self.master.copy_(self.shard.copy_(self.master))")


def running_weights_truncated_not_rounded():
    truncated = "(self.master.view(torch.int32) & -65536).view(torch.float32)"
    edit(Unit.publish, "copy_(self.master)", f"copy_({truncated})")


def moments_kept_in_bf16():
    update = Engine._update

    def faulty(self, lr_kwargs):
        update(self, lr_kwargs)
        for state in self.optimizer.state.values():
            for key in state.keys() & {"exp_avg", "exp_avg_sq"}:
                state[key].copy_(state[key].bfloat16())

    Engine._update = faulty


def unscaled_by_the_next_loss_scale():
    following = "self.scale.after_step(self.settings.scaling, overflow=False).value"
    edit(Engine._update, "divisor = self.loss_scale *", f"divisor = {following} *")


def overflow_seen_only_by_its_own_rank():
    edit(Engine._global_norm, "stack(total).sum()", "stack(total).nan_to_num(0, 0).sum() + 0 * total")
    # The weights are still gathered, so nothing hangs.
    edit(
        Engine._update,
        "self.skipped_steps += 1",
        "self.skipped_steps += 1; [unit.publish()() for unit in grads]",
    )


def overflow_step_still_moves_the_optimizer():
    """The gradients are zeroed instead, so momentum and decay go on."""
    step = "[setattr(p, 'grad', torch.zeros_like(p)) for p in self.pieces.values()]; self.optimizer.step()"
    edit(
        Engine._update,
        "self.skipped_steps += 1",
        f"self.skipped_steps += 1; {step}; [u.publish()() for u in grads]",
    )


def overflow_test_misses_nan():
    edit(Engine._update, "not math.isfinite(self._norm)", "math.isinf(self._norm)")


def loss_scale_never_grows():
    edit(LossScale.after_step, "self.value * 2", "self.value")


def loss_scale_never_backs_off():
    edit(LossScale.after_step, "self.patience > 1", "self.patience > 0")
    edit(LossScale.after_step, "self.patience - 1", "max(self.patience - 1, 1)")


def schedule_advances_on_overflow():
    edit(
        Engine._update,
        "self.skipped_steps += 1",
        "self.skipped_steps += 1; self.lr_scheduler and self.lr_scheduler.step()",
    )


def clipped_by_the_scaled_norm():
    edit(Engine._update, CLIP, "max((self._norm * self.loss_scale + 1e-6) / clip, 1.0)")


def each_shard_clipped_by_its_own_norm():
    edit(Engine._global_norm, "self.grid.world.stack(total).sum()", "total")


def norm_counts_every_replica():
    edit(Engine._global_norm, " / holders", "")


def small_gradients_scaled_up_to_the_limit():
    edit(Engine._update, CLIP, "(self._norm + 1e-6) / clip")


def clipped_by_the_previous_norm():
    edit(
        Engine._update,
        "grads = self._reduced_gradients()",
        "grads, last = self._reduced_gradients(), self._norm",
    )
    edit(Engine._update, CLIP, "max(((last or self._norm) + 1e-6) / clip, 1.0)")


def norm_reported_after_clipping():
    edit(
        Engine.get_global_grad_norm,
        "return self._norm",
        "return self._norm and min(self._norm, self.settings.clipping or math.inf)",
    )


def adamw_decay_added_to_the_gradient():
    edit(optimizers._adam, "torch.optim.AdamW if decoupled else torch.optim.Adam", "torch.optim.Adam")


def second_beta_ignored():
    edit(
        optimizers.build_optimizer, 'tuple(map(float, params["betas"]))', '(float(params["betas"][0]), 0.999)'
    )


def no_decay_group_decays():
    edit(
        optimizers.rebind,
        "slots = [",
        'group["weight_decay"] = optimizer.param_groups[0].get("weight_decay", 0); slots = [',
    )


def trust_ratio_taken_per_shard():
    edit(Engine.__init__, "optimizer.over_ranks = self._sum_over_pieces", "pass")


def schedule_advances_each_micro_batch():
    tick = "self.lr_scheduler and not self._applied and self.lr_scheduler.step()"
    edit(Engine.step, "self.micro_steps += 1", f"self.micro_steps += 1; {tick}")


def decay_forgets_the_warm_up():
    edit(lr_schedules.WarmupDecayLR._warmth, "self.total - self.warmup", "self.total")


def every_group_warms_to_the_first_rate():
    edit(lr_schedules.WarmupLR.__init__, 'own = [group["lr"]', 'own = [optimizer.param_groups[0]["lr"]')


def last_bucket_not_gathered():
    skipping = "[unit.publish() for unit in list(grads)[:-1] or grads]"
    edit(Engine._update, "[unit.publish() for unit in grads]", skipping)


def weights_gathered_before_the_copy():
    """Each rank runs on its own new shard and on everyone else's old one."""

    def faulty(self):
        self.version += 1
        if self.full is not None:
            self.owners.all_gather(self.full)()
        self.shard.copy_(self.master)
        return lambda: self.shard

    Unit.publish = faulty
