# Faults that were reproduced in real releases. The first entry that fits a finding adds its fix, links and
# releases to it. No entry decides a verdict. `python docs/tables.py` writes docs/faults.md from this file.
#
# An entry fits if its `package` ran at one of its `versions`, and the finding is of one of its `checks`.
# These narrow it further: `causes` (default: any but a crash), `subjects`, `stages` (of ZeRO, in the config),
# `offload`, `precision`, and `message` (a part of the exception's). So do `models`, `frameworks`, `settings`,
# `wrappers`, `parallelism` and `optimizers`: one pattern of each must match the finding's `Traits`.
# `releases` says where it was seen. Ranges were sampled, not run release by release.

- what: GKD's gradients are too large by about the accumulation count.
  package: trl
  versions: "==1.6.*"
  checks: &gradient [gradients, loss, clipping, optimizer]
  subjects: [command, launch]
  frameworks: [GKDTrainer]
  releases: 1.6.0
  fixed_in: 1.7.0
  links: [https://github.com/huggingface/trl/issues/6006]
- what: >-
    With tensor parallelism and accumulation, the gradient of norms such as Qwen3's `q_norm` is summed over the
    ranks again in each micro-batch.
  package: transformers
  versions: "==5.27.*"
  checks: [gradients]
  subjects: [command, launch]
  causes: [values]
  models: ["*Qwen3*"]
  parallelism: [tensor]
  releases: 5.27.1
  fix: Use no gradient accumulation with tensor parallelism on such a model.
- what: GRPO keeps the tokens of masked completions in its divisor.
  package: trl
  versions: "==1.8.*"
  checks: [gradients, loss]
  subjects: [command, launch]
  frameworks: [GRPOTrainer]
  releases: 1.8.0
  fixed_in: 1.9.0
  links: [https://github.com/huggingface/trl/issues/6439]
- what: GRPO's `dapo` loss is scaled by the accumulation count over `steps_per_generation`.
  package: trl
  versions: ">=1.7,<1.10"
  checks: [gradients, loss]
  causes: [scale]
  subjects: [command, launch]
  frameworks: [GRPOTrainer]
  releases: 1.7.0
  fixed_in: 1.10.0
  links: [https://github.com/huggingface/trl/issues/5619, https://github.com/huggingface/trl/pull/6024]
- what: With SFT's `dft` loss, a step that has no labels makes every weight NaN.
  package: trl
  versions: ">=1.7,<1.9"
  checks: [gradients]
  causes: [not-finite]
  frameworks: [SFTTrainer]
  releases: 1.7.0
  fixed_in: 1.9.0
  links: [https://github.com/huggingface/trl/issues/6668, https://github.com/huggingface/trl/pull/6671]
- what: Under ZeRO-3 the saved adapter holds no tensors.
  package: trl
  versions: "==1.3.*"
  checks: [saved-weights]
  releases: 1.3.0, with transformers 4.57.6
  fixed_in: 1.20.0
  fix: Upgrade transformers too, to 5.27.1.
  links: [https://github.com/huggingface/trl/issues/4416]
- what: With `bias="lora_only"`, the trained biases are left out of the saved adapter.
  package: peft
  versions: ">=0.19.1,<0.21"
  checks: [saved-weights]
  causes: [missing]
  releases: 0.19.1 and 0.20.0
  fixed_in: 0.21.0
  links: [https://github.com/huggingface/peft/issues/3306]
- what: Lightning does not call `set_epoch` of a batch sampler, so every epoch has the same order.
  package: lightning
  versions: ">=2.6.6"
  checks: [shuffling]
  causes: [same-order]
  frameworks: [Lightning]
  releases: 2.6.6
  fix: Call the batch sampler's `set_epoch` yourself, before each epoch's loader starts.
  links: [https://github.com/Lightning-AI/pytorch-lightning/issues/13316]
- what: Lightning divides an epoch's short last window by the whole accumulation count.
  package: lightning
  versions: ">=2.6.6"
  checks: [last-window]
  causes: [scale]
  frameworks: [Lightning]
  releases: 2.6.6
  fix: Set `limit_train_batches` to a multiple of `accumulate_grad_batches`.
  links: [https://github.com/Lightning-AI/pytorch-lightning/issues/19987]
- what: With `static_graph` and accumulation, gradients are never reduced over the ranks.
  package: lightning
  versions: "==2.5.*"
  checks: [gradients, agreement]
  subjects: [command, launch]
  releases: 2.5.6
  fixed_in: 2.6.6
  links: [https://github.com/Lightning-AI/pytorch-lightning/issues/20704]

- what: Trainer weights a mixture of experts' balancing loss too much, by the accumulation count times the ranks.
  package: transformers
  versions: ">=5.27.1"
  checks: *gradient
  causes: [balancing-loss]
  releases: 5.27.1
  fix: Divide `router_aux_loss_coef` by the accumulation count times the number of ranks.
  links: [https://github.com/huggingface/transformers/issues/48690]
- what: >-
    Trainer's gradients and loss are too large by the accumulation count times the ranks, for BERT, T5 and
    [many other models](classes.md).
  package: transformers
  versions: ">=5.0.0,!=5.5.3"
  checks: *gradient
  causes: [scale]
  subjects: [trainer, command, launch]
  models: [
    "*bert*", "*t5*", "*classification*", "*conditionalgeneration*", "*maskedlm*", "*questionanswering*", "*bart*",
    "*pegasus*", "*blenderbot*", "*cpmant*", "*encoderdecoder*", "*marian*", "*mvp*", "*prophetnet*", "*seamless*",
    "*trocr*", "*whisper*", "*xlm*", "*xlnet*",
  ]
  releases: from 5.0.0; 4.57.6 is right, and 5.5.3 is right on one rank
  fix: If the model's forward takes `**kwargs` and returns a plain mean, set `model.accepts_loss_kwargs = False` before building the Trainer.
  links: [https://github.com/huggingface/transformers/issues/47688]
- what: Trainer's accumulation is a mean of means for [some vision-language models](classes.md), such as Qwen3-VL and GLM-4V.
  package: transformers
  versions: ">=5.27.1"
  checks: *gradient
  causes: [mean-of-means]
  subjects: [trainer, command, launch]
  models: ["*conditionalgeneration*", "*vl*"]
  releases: 5.27.1
  fix: Give Trainer a `compute_loss_func` that divides the summed loss by `num_items_in_batch`.
  links: [https://github.com/huggingface/transformers/issues/37766]
- what: With Ulysses, Trainer's loss is a mean of the micro-batches' means, and without it the mean over all tokens.
  package: transformers
  versions: ">=5.27.1"
  checks: [gradients]
  causes: [values]
  subjects: [command, launch]
  frameworks: ["*Trainer"]
  wrappers: ["DeepSpeed*"]
  parallelism: [sequence]
  releases: 5.27.1
  fix: Pack the samples, so that every micro-batch has about as many labels.
  links: [https://github.com/huggingface/transformers/pull/41832]
- what: GKD's gradients and loss are too small by the number of ranks.
  package: trl
  versions: ">=1.7.0"
  checks: *gradient
  causes: [scale]
  subjects: [command]
  frameworks: [GKDTrainer]
  releases: 1.7.0 and 1.20.0
  fix: Set `average_tokens_across_devices=False`.
- what: >-
    Under FSDP2, Trainer's label smoothing does not shift the labels, so a causal model learns to repeat the token
    that it reads.
  package: transformers
  versions: ">=5.27.1"
  checks: [gradients]
  causes: [values]
  subjects: [command]
  wrappers: [FSDP2]
  settings: [label smoothing]
  releases: 5.27.1
  fix: Set `label_smoothing_factor=0` under FSDP2.
- what: >-
    With tensor parallelism and `average_tokens_across_devices=False`, Trainer's gradients are too large by the
    number of tensor-parallel ranks.
  package: transformers
  versions: ">=5.27.1"
  checks: [gradients]
  causes: [scale]
  subjects: [command]
  parallelism: [tensor]
  settings: [tokens counted by rank]
  releases: 5.27.1
  fix: Leave `average_tokens_across_devices` on.
- what: >-
    On a model that was loaded with both `fsdp_size` and `tp_size`, LoRA's gradients are not averaged over the
    data-parallel ranks.
  package: transformers
  versions: ">=5.27.1"
  checks: [gradients]
  causes: [missing-rank]
  subjects: [command]
  models: ["*Peft*"]
  parallelism: [tensor]
  releases: 5.27.1, with peft 0.22.0
  links: [https://github.com/huggingface/transformers/pull/48792]
- what: Online DPO's gradients are too large by the accumulation count. The loss that it logs is right.
  package: trl
  versions: ">=1.20.0"
  checks: [gradients, last-window]
  causes: [scale]
  subjects: [command]
  frameworks: [OnlineDPOTrainer]
  releases: 1.20.0
  fix: With AdamW, multiply `max_grad_norm` by the accumulation count.
- what: >-
    GOLD and IW-OPD divide by the wrong token count. Without generation, gradients and loss are too small by the
    accumulation count times the ranks.
  package: trl
  versions: ">=1.20.0"
  checks: *gradient
  causes: [scale]
  subjects: [command]
  frameworks: [GOLDTrainer, IWOPDTrainer]
  releases: 1.20.0
  fix: AdamW hides most of it. Set `max_grad_norm` from the norms that are logged.
  links: [https://github.com/huggingface/trl/pull/6452]
- what: With accumulation, an IW-OPD run that resumes inside an epoch skips too many batches.
  package: trl
  versions: ">=1.20.0"
  checks: [resume]
  causes: [data]
  subjects: [command]
  frameworks: [IWOPDTrainer]
  settings: [accumulation]
  releases: 1.20.0
- what: >-
    GRPO, RLOO and similar trainers resume a later epoch in the first epoch's order, which can repeat some prompts
    and skip others.
  package: trl
  versions: ">=1.20.0"
  checks: [resume]
  causes: [data]
  subjects: [command]
  frameworks: [GRPOTrainer, RLOOTrainer, GMPOTrainer, GOLDTrainer, SDPOTrainer, SDFTTrainer, IWOPDTrainer]
  releases: 1.20.0
  fix: Train for one epoch, or shuffle the data yourself and turn off `shuffle_dataset` if the trainer has it.
- what: >-
    A checkpoint does not hold a reference model that `sync_ref_model` moves, or SDPO's moving teacher, so a
    resume puts them back.
  package: trl
  versions: ">=1.20.0"
  checks: [resume]
  causes: [values]
  subjects: [command]
  frameworks: ["*DPOTrainer", KTOTrainer, GRPOTrainer, RLOOTrainer, SDFTTrainer]
  releases: 1.20.0
  fix: If the job has such a model, save it beside each checkpoint, and load it before you resume.
- what: With `use_seedable_sampler` off, a run that resumes inside an epoch repeats some samples and skips others.
  package: accelerate
  versions: ">=1.16.0"
  checks: [resume]
  causes: [data]
  subjects: [command]
  settings: [unseeded sampler]
  releases: 1.16.0
  fix: Leave `use_seedable_sampler` on, or save at the end of an epoch.
  links: [https://github.com/huggingface/accelerate/pull/4233]
- what: With `group_by_length`, a run that resumes inside a later epoch repeats some samples and skips others.
  package: transformers
  versions: ">=5.27.1"
  checks: [resume]
  causes: [data]
  subjects: [command]
  settings: [group_by_length]
  releases: 5.27.1
  fix: Save at the end of an epoch.
- what: With `batch_rebalance`, a run that resumes inside a later epoch repeats some samples and skips others.
  package: transformers
  versions: ">=5.27.1"
  checks: [resume]
  causes: [data]
  subjects: [command]
  settings: [batch_rebalance]
  releases: 5.27.1
  fix: Save at the end of an epoch.
- what: Under FSDP1 with `SHARDED_STATE_DICT`, a resume loads none of the optimizer's state, because it asks only for what the new optimizer has.
  package: accelerate
  versions: ">=1.16.0"
  checks: [resume]
  causes: [optimizer]
  subjects: [command]
  frameworks: ["*Trainer"]
  wrappers: [FSDP1]
  releases: 1.16.0
  fix: Use `FULL_STATE_DICT`.
- what: Under FSDP1, a resumed Trainer puts a LoRA adapter back to its initial values.
  package: accelerate
  versions: ">=1.16.0"
  checks: [resume]
  causes: [weights]
  subjects: [command]
  models: ["*Lora*"]
  wrappers: [FSDP1]
  releases: 1.16.0, with peft 0.22.0
- what: ZeRO hands torch's Adafactor flat shards, so it does not factor, and scales its step by the wrong tensors.
  package: deepspeed
  versions: ">=0.20.3"
  checks: [optimizer]
  subjects: [command]
  wrappers: ["DeepSpeed*"]
  optimizers: [Adafactor]
  releases: 0.20.3
  fix: Under ZeRO, use an optimizer that treats each element alone, such as AdamW.
- what: A resumed run puts every expert back to its initial values.
  package: transformers
  versions: ">=5.27.1"
  checks: [resume]
  causes: [weights]
  subjects: [trainer, command, launch]
  models: ["*moe*", "*mixtral*"]
  releases: 5.27.1
  links: [https://github.com/huggingface/transformers/issues/48805]
- what: With an attention mask of all ones, packed documents attend to each other.
  package: transformers
  versions: ">=5.27.1"
  checks: [packing]
  causes: [mask-of-ones]
  releases: 5.27.1
  fix: Pass `position_ids` and no `attention_mask`.
  links: [https://github.com/huggingface/transformers/issues/46634]
- what: The convolutions and linear attention of hybrid models ignore the boundaries that `position_ids` mark.
  package: transformers
  versions: ">=5.27.1"
  checks: [packing]
  causes: [documents]
  models: ["*qwen3next*", "*lfm2*"]
  releases: 5.27.1, with Qwen3-Next and LFM2
  fix: Pad, and do not pack. Their GPU kernels need `seq_idx` and `cu_seq_lens_q` in the batch to keep documents apart.
  links:
    - https://github.com/huggingface/transformers/issues/44717
    - https://github.com/huggingface/transformers/pull/46588
- what: RWKV ignores the attention mask, so padding on the left changes the real tokens.
  package: transformers
  versions: ">=5.27.1"
  checks: [packing]
  causes: [padding]
  models: ["*rwkv*"]
  releases: 5.27.1
  fix: Pad on the right.
  links: [https://github.com/huggingface/transformers/issues/27210]
- what: Under SDPA, Doge sees future tokens in a batch that has no padding.
  package: transformers
  versions: "<5.18"
  checks: [packing]
  causes: [future]
  models: ["*doge*"]
  releases: 5.17.0
  fixed_in: 5.18.0
  links: [https://github.com/huggingface/transformers/issues/48748]
- what: A compiled block is saved with `_orig_mod` in its names, and `from_pretrained` gives it new random weights.
  package: transformers
  versions: ">=5.27.1"
  checks: [saved-weights]
  causes: [missing]
  models: [OptimizedModule]
  releases: 5.27.1
  links: [https://github.com/huggingface/transformers/issues/28041]
- what: On a resume inside an epoch, Trainer fetches batches before it restores the random state, so random masks and noise differ.
  package: transformers
  versions: ">=5.27.1"
  checks: [resume]
  causes: [random]
  frameworks: ["*Trainer"]
  releases: 5.27.1
  fix: Use `save_strategy="epoch"`, or draw the noise from a generator that the sample and the epoch seed.
  links: [https://github.com/huggingface/transformers/pull/46628]
- what: An unmasked first label is counted, though it is never predicted.
  package: transformers
  versions: ">=4.48.3"
  checks: [first-label, gradients, loss]
  causes: [first-label]
  releases: from 4.48.3; Llama is right from 5.10.1, and GPT-2 is not
  fix: Set each row's first label to -100.
  links: [https://github.com/huggingface/transformers/issues/46204]
- what: transformers crashes on `keep_torch_compile` with an accelerate that its metadata allows.
  package: accelerate
  versions: "<1.3.0"
  checks: [together, gradients, loss, clipping, optimizer, lr, agreement, ownership, samples]
  causes: [crash]
  message: keep_torch_compile
  releases: 1.2.1, with transformers 4.52.1 or later
  fixed_in: 1.3.0
- what: Under expert parallelism the routers' gradients are wrong, though the ranks agree.
  package: transformers
  versions: "==5.17.*"
  checks: [gradients]
  causes: [values, partial-scale]
  subjects: [command, launch]
  releases: 5.17.0
  fixed_in: 5.18.0
  links: [https://github.com/huggingface/transformers/issues/48687]
- what: Trainer's accumulation is a mean of means.
  package: transformers
  versions: "<4.46"
  checks: *gradient
  causes: [mean-of-means]
  subjects: &trainers [trainer, command, launch]
  releases: 4.45.2
  fixed_in: 4.46.3
- what: Trainer's gradients are too large by the accumulation count.
  package: transformers
  versions: ">=4.47.0,<=4.48.0,!=4.47.1"
  checks: *gradient
  causes: [scale]
  subjects: *trainers
  releases: 4.47.0 and 4.48.0; 4.47.1 is right
  fixed_in: 4.48.1
- what: Trainer weights the ranks equally, not by token count.
  package: transformers
  versions: ">=4.48.3,<4.54"
  checks: *gradient
  causes: [mean-of-rank-means]
  subjects: *trainers
  releases: 4.48.3 to 4.53.3
  fixed_in: 4.54.0
- what: Trainer does not train an epoch's short last accumulation window.
  package: transformers
  versions: "<4.52"
  checks: [last-window, samples]
  causes: [dropped, missed]
  subjects: *trainers
  releases: 4.45.2 to 4.51.3
  fixed_in: 4.52.1
  links: [https://github.com/huggingface/transformers/issues/33455]
- what: A run that resumes inside its second epoch trains other samples.
  package: accelerate
  versions: ">=1.7,<1.15"
  checks: [resume]
  causes: [data]
  releases: 1.7.0 to 1.14.0
  fixed_in: 1.15.0
  links: [https://github.com/huggingface/accelerate/issues/4071]
- what: Under FSDP1 the outermost weights are saved as flat shards, and the model cannot be loaded.
  package: accelerate
  versions: "==0.34.*"
  checks: [saved-weights]
  causes: [unreadable, partial]
  wrappers: [FSDP1]
  releases: 0.34.2
  fixed_in: 1.0.0
  links: [https://github.com/huggingface/accelerate/pull/3096]
- what: "`gather_for_metrics` loses a sample with `drop_last`."
  package: accelerate
  versions: "<0.24"
  checks: [gather-metrics]
  releases: 0.23.0
  fixed_in: 0.24.0
  links: [https://github.com/huggingface/accelerate/issues/2007]

- what: At stage 0 in fp16, the update is divided by the loss scale once too often.
  package: deepspeed
  versions: ">=0.18.3"
  checks: *gradient
  causes: [scale]
  stages: [0]
  precision: fp16
  releases: from 0.18.3; 0.18.2 is right
  fix: Use ZeRO stage 1 or higher, or bf16.
- what: The loader that `deepspeed.initialize` returns has the same order in every epoch.
  package: deepspeed
  versions: ">=0.20.3"
  checks: [shuffling]
  causes: [same-order]
  subjects: [command, launch]
  wrappers: ["DeepSpeed*"]
  releases: 0.20.3
  fix: Call the sampler's `set_epoch(epoch)` before each epoch. In DeepSpeed's own loader it is `loader.data_sampler`.
  links: [https://github.com/deepspeedai/DeepSpeed/issues/1106]
- what: Every stage of a pipeline is clipped by the first stage's norm alone.
  package: deepspeed
  versions: ">=0.20.3"
  checks: [pipeline-clipping]
  releases: 0.20.3
- what: In bf16 with `round_robin_gradients`, `safe_get_full_fp32_param` returns another parameter. Training is right.
  package: deepspeed
  versions: ">=0.20.3"
  checks: [accessor]
  releases: 0.20.3
  fix: Turn `round_robin_gradients` off.
- what: "`zero.Init` ignores the persistence thresholds, and offloads shards that should stay. It costs transfers only."
  package: deepspeed
  versions: ">=0.20.3"
  checks: [persistence, persistence-offload]
  releases: 0.20.3
  links: [https://github.com/deepspeedai/DeepSpeed/issues/2953]
- what: An empty group with a torch scheduler crashes, and so does a wholly frozen group at stage 2.
  package: deepspeed
  versions: ">=0.20.3"
  checks: [groups]
  causes: [crash]
  releases: 0.20.3
  fix: Leave empty and wholly frozen groups out of the optimizer.
- what: "`DeepSpeedSelfAttention`, in its torch code, adds a boolean mask as a number."
  package: deepspeed
  versions: ">=0.20.3"
  checks: [attention-masks]
  releases: 0.20.3
  fix: Pass an additive mask.
- what: The quantiser is off by more than half a step in narrow groups.
  package: deepspeed
  versions: ">=0.20.3"
  checks: [quantisation]
  releases: 0.20.3
- what: At stage 3 without `reduce_scatter`, a bucket that is exactly full gives garbage.
  package: deepspeed
  versions: "<0.11.1"
  checks: [gradients]
  stages: [3]
  releases: 0.10.3
  fixed_in: 0.11.1
  links: [https://github.com/deepspeedai/DeepSpeed/pull/4321]
- what: A pipeline's timers grow for ever.
  package: deepspeed
  versions: "<0.11.1"
  checks: [growth]
  releases: 0.10.3
  fixed_in: 0.11.1
  links: [https://github.com/deepspeedai/DeepSpeed/issues/4308]
- what: A wholly frozen group crashes stage 3.
  package: deepspeed
  versions: "<0.11.1"
  checks: [groups]
  causes: [crash]
  stages: [3]
  releases: 0.10.3
  fixed_in: 0.11.1
  links: [https://github.com/deepspeedai/DeepSpeed/issues/4277]
- what: Stage 2 with optimizer offload loses micro-batches.
  package: deepspeed
  versions: ">=0.15.2,<0.19"
  checks: *gradient
  causes: [missing-micro-batch]
  stages: [2]
  offload: true
  releases: 0.15.2 to 0.18.9
  fixed_in: 0.19.0
  links: [https://github.com/deepspeedai/DeepSpeed/issues/7967]
- what: Stage 2 loses micro-batches when the caller sets the accumulation boundary, as accelerate does.
  package: deepspeed
  versions: ">=0.17.6,<0.18.4"
  checks: *gradient
  stages: [2]
  releases: 0.17.6 to 0.18.2
  fixed_in: 0.18.4
  links: [https://github.com/deepspeedai/DeepSpeed/issues/7718]
- what: A pipeline's first stage is divided by the accumulation count twice.
  package: deepspeed
  versions: ">=0.18.5,<0.19.3"
  checks: [pipeline]
  releases: 0.18.5 to 0.19.2
  fixed_in: 0.19.3
  links: [https://github.com/deepspeedai/DeepSpeed/issues/8154]
- what: "`WarmupLR` gives a second parameter group the wrong rate."
  package: deepspeed
  versions: "==0.19.3"
  checks: [schedules, lr]
  causes: [lr]
  releases: 0.19.3
  fixed_in: 0.19.4
  links: [https://github.com/deepspeedai/DeepSpeed/issues/8171]
- what: Gradients are divided twice if the model returns logits beside the loss.
  package: deepspeed
  versions: "==0.19.5"
  checks: [model-shapes]
  causes: [scale]
  releases: 0.19.5
  fixed_in: 0.19.6
- what: With offload, a layer that did not run keeps its last gradient.
  package: deepspeed
  versions: ">=0.19.5,<0.20.2"
  checks: [model-shapes, gradients]
  causes: [phantom]
  releases: 0.19.5 to 0.19.9
  fixed_in: 0.20.2
- what: After `from_pretrained`, a fixed table of positions is trained, as in Whisper, Qwen2-Audio and RoFormer.
  package: transformers
  versions: ">=5.27.1"
  checks: [drift]
  causes: [optimizer, gradient]
  models: ["Whisper*", "Qwen2Audio*", "RoFormer*"]
  releases: 5.27.1; 4.57.6 is right
  fix: Call `requires_grad_(False)` on `embed_positions` after loading.
  links: [https://github.com/huggingface/transformers/issues/25989]
- what: >-
    BigBirdPegasus's causal model, CpmAnt and FSMT no longer tie the head to the embeddings, so older checkpoints
    load with a random head.
  package: transformers
  versions: ">=5.27.1"
  checks: [drift]
  causes: [weights]
  models: [BigBirdPegasusForCausalLM, CpmAntForCausalLM, FSMTForConditionalGeneration]
  releases: 5.27.1; 4.57.6 is right
  fix: Give the head the embeddings' weight after loading.
- what: NLLB-MoE sends tokens only to the first two experts of each layer.
  package: transformers
  versions: ">=5.27.1"
  checks: [drift]
  causes: [forward]
  models: ["NllbMoe*"]
  releases: 5.27.1; 4.57.6 is right
