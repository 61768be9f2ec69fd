"""Faults in accelerate, transformers and DeepSpeed. Each imports its library only when it is applied."""

from .editing import edit


def every_rank_reads_the_first_shard():
    from accelerate.data_loader import BatchSamplerShard

    edit(BatchSamplerShard.__init__, "self.process_index = process_index", "self.process_index = 0")


def every_epoch_has_the_same_order():
    from accelerate.data_loader import SeedableRandomSampler

    SeedableRandomSampler.set_epoch = lambda self, epoch: None


def resume_repeats_a_batch():
    from accelerate.data_loader import SkipBatchSampler

    edit(SkipBatchSampler.__init__, "= skip_batches", "= max(skip_batches - 1, 0)")


def token_count_guessed_from_one_rank():
    from transformers import Trainer

    gathered = "self.accelerator.gather(num_items_in_batch.to(device)).sum()"
    edit(Trainer._get_num_items_in_batch, gathered, "num_items_in_batch * self.args.world_size")


def boolean_mask_added_as_a_number():
    import torch

    attend = torch.nn.functional.scaled_dot_product_attention

    def faulty(query, key, value, attn_mask=None, *args, **kwargs):
        return attend(
            query, key, value, None if attn_mask is None else attn_mask.to(query.dtype), *args, **kwargs
        )

    torch.nn.functional.scaled_dot_product_attention = faulty


def launcher_splits_arguments_at_spaces():
    from deepspeed.launcher import runner

    edit(
        runner.main,
        "[args.user_script] + args.user_args",
        "[args.user_script] + ' '.join(args.user_args).split()",
    )
