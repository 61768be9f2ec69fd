"""Faults in what is held and for how long: stage 3, checkpoints, quantised weights and growing state."""

from shardgate_engine import construction, quantization, zero
from shardgate_engine.checkpoint import loading, saving
from shardgate_engine.engine import Engine
from shardgate_engine.fetch import Fetcher
from shardgate_engine.placement import Placer
from shardgate_engine.unit import Unit

from .editing import edit


def gathered_copy_outlives_the_update():
    edit(Fetcher.backward, "self.release()", "pass")
    edit(Fetcher.deliver, "self._drop(unit)", "pass")
    edit(Unit.publish, "self.version += 1", "pass")


def persistent_parameters_not_refreshed():
    edit(
        Engine._update,
        "[unit.publish() for unit in grads]",
        "[u.publish() for u in grads if u.full is None or self.settings.zero.stage < 3]",
    )


def persistence_threshold_is_exclusive():
    edit(Placer.place, "numel <= min", "numel < min")


def model_persistence_not_divided_by_ranks():
    edit(Placer.__init__, " // ranks", "")


def init_ignores_persistence():
    edit(construction._Sharder.adopt, "place(param.numel())", "place(param.numel(), may_persist=False)")


def edit_under_gathered_parameters_lost():
    edit(zero.GatheredParameters, "if modifier_rank is not None:", "if modifier_rank:")


def moments_restored_on_rank_0_only():
    edit(loading._Loader._restore_optimizer, "piece.clone()", "piece * (engine.global_rank == 0)")


def schedule_restarts_on_resume():
    edit(loading._Loader._restore_scheduler, "engine.lr_scheduler.load_state_dict(", "bool(")


def loss_scale_restarts_on_resume():
    edit(loading._Loader._restore_progress, "engine.scale = LossScale(", "_ = LossScale(")


def checkpoint_holds_rounded_weights():
    edit(saving._pieces, "{WEIGHT: master,", "{WEIGHT: master.to(slot.unit.kind.dtype).to(master.dtype),")


def dequantised_with_a_neighbours_scale():
    """An index is masked where it should be divided, which is right for a power of two."""
    index = "torch.arange(count) & (count - 1)"
    edit(quantization.decode, ".mul_(step)", f".mul_(step[{index}])")


def quantised_by_rounding_down():
    edit(quantization.encode, ".round()", ".floor()")


def every_loss_is_kept():
    edit(
        Engine._backpropagate, "return loss", "vars(self).setdefault('history', []).append(loss); return loss"
    )
