"""For each subject, the function ``train(model, rank)`` of a standalone script, as its users would write it.

It trains for STEPS steps and returns the weights by name. `script` has the rest, and names the constants.
"""

from __future__ import annotations

from shardgate_compat.checks.engine.scenarios.pipeline_trial import PipelineTrial
from shardgate_compat.subjects.trial import LOSS_SCALE, Trial

_CALLS = {
    "direct": """\
            engine.backward(loss)
            engine.step()""",
    "boundaries": """\
            engine.set_gradient_accumulation_boundary(index == ACCUMULATE - 1)  # as accelerate does
            engine.backward(loss)
            if index == ACCUMULATE - 1:
                engine.step()""",
    "prescaled": """\
            engine.set_gradient_accumulation_boundary(index == ACCUMULATE - 1)  # as Trainer does
            engine.backward(loss / ACCUMULATE, scale_wrt_gas=False)
            if index == ACCUMULATE - 1:
                engine.step()""",
}

_SGD = """\
    trained = [p for p in model.parameters() if p.requires_grad]
    groups = [[p for p in trained if p.dim() > 1], [p for p in trained if p.dim() <= 1]]
    optimizer = torch.optim.SGD([{"params": group} for group in groups if group], lr=LR)"""

_ENGINE = """\
{sgd}
    engine = {library}.initialize(model=model.to(DEVICE), optimizer=optimizer, config=CONFIG)[0]
    for step in range(STEPS):
        begin_step(step, model, engine.optimizer)
        for index in range(ACCUMULATE):
            loss = engine(**micro_batch(step, index, rank))["loss"]
{calls}
{weights}"""

_PIPELINE = """\
    {library}.init_distributed()
    layers = list(model)
{tie}    module = {library}.PipelineModule(
        layers, num_stages=RANKS // REPLICAS, loss_fn=loss_fn, partition_method="uniform"{checkpoints}
    )
{load}    optimizer = torch.optim.SGD(module.parameters(), lr=LR)
    engine = {library}.initialize(model=module, optimizer=optimizer, config=CONFIG)[0]
    for step in range(STEPS):
        begin_step(step, model, engine.optimizer)
        batches = [micro_batch(step, index, rank % REPLICAS) for index in range(ACCUMULATE)]
        engine.train_batch((batch["inputs"], batch["labels"]) for batch in batches)
    return {{name.replace("tied_modules.ends", "0"): p.detach() for name, p in module.named_parameters()}}"""

_LOAD_TIED = """\
    for tied in module.tied_modules.values():
        tied.load_state_dict(model[0].state_dict())
"""

_TORCH = """\
{wrap}
{sgd}
    scaler = torch.amp.GradScaler(DEVICE, init_scale={scale}, enabled=DTYPE == torch.float16)
    for step in range(STEPS):
        begin_step(step, model, optimizer)
        for index in range(ACCUMULATE):
{backward}
        if CLIP:
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
{weights}"""

_DDP = """\
    wrapped = torch.nn.parallel.DistributedDataParallel(
        model.to(DEVICE), find_unused_parameters=True, bucket_cap_mb={megabytes}
    )"""

_DDP_BACKWARD = """\
            wrapped.require_backward_grad_sync = index == ACCUMULATE - 1  # what no_sync sets
            with torch.autocast(DEVICE, DTYPE, enabled=DTYPE != torch.float32):
                loss = wrapped(**micro_batch(step, index, rank))["loss"]
            scaler.scale(loss.float() / ACCUMULATE).backward()"""

_FSDP2 = """\
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    options = dict(mesh=dist.init_device_mesh(DEVICE, (RANKS,)), mp_policy=MixedPrecisionPolicy(DTYPE))
    for blocks in [m for m in model.to(DEVICE).modules() if isinstance(m, torch.nn.ModuleList)]:
        for block in blocks:
            fully_shard(block, **options)
    fully_shard(model, **options)"""

_FSDP2_BACKWARD = """\
            loss = model(**micro_batch(step, index, rank))["loss"]
            scaler.scale(loss.float() / ACCUMULATE).backward()"""

_ACCELERATE = """\
    accelerate.PartialState(cpu=DEVICE == "cpu")
    accelerator = accelerate.Accelerator(
        gradient_accumulation_steps=ACCUMULATE,{plugin}
        kwargs_handlers=[
            accelerate.DistributedDataParallelKwargs(find_unused_parameters=True),
            accelerate.GradScalerKwargs(init_scale={scale}),
        ],
    )
{sgd}
    wrapped, optimizer = accelerator.prepare(model, optimizer)
    for step in range(STEPS):
        begin_step(step, model, optimizer)
        for index in range(ACCUMULATE):
            with accelerator.accumulate(wrapped):
                accelerator.backward(wrapped(**micro_batch(step, index, rank))["loss"])
                if accelerator.sync_gradients and CLIP:
                    accelerator.clip_grad_norm_(wrapped.parameters(), CLIP)
                optimizer.step()
                optimizer.zero_grad()
{weights}"""

_TRAINER = """\
    class Trainer(transformers.Trainer):
        def _get_train_sampler(self, *args, **kwargs):
            return torch.utils.data.SequentialSampler(self.train_dataset)

        def training_step(self, *args, **kwargs):
            begin_step(self.state.global_step, model, self.optimizer)
            return super().training_step(*args, **kwargs)

    arguments = transformers.TrainingArguments(
        tempfile.gettempdir(), use_cpu=DEVICE == "cpu", max_steps=STEPS, save_strategy="no", report_to=[],
        per_device_train_batch_size=MICRO_BATCH, gradient_accumulation_steps=ACCUMULATE,
        optim="sgd", learning_rate=LR, lr_scheduler_type="constant", max_grad_norm=CLIP,
        bf16=DTYPE == torch.bfloat16, fp16=DTYPE == torch.float16, remove_unused_columns=False,{more}
    )
    rows = [{{key: SAMPLES[key][row] for key in SAMPLES}} for row in range(len(SAMPLES["labels"]))]
    trainer = Trainer(model, arguments, data_collator=torch.utils.data.default_collate, train_dataset=rows)
    if scaler := trainer.accelerator.scaler:
        scaler.load_state_dict(scaler.state_dict() | {{"scale": {scale}}})
    trainer.train()
    wrapped = trainer.model_wrapped
{weights}"""

_GATHERED = """\
    with {library}.zero.GatheredParameters(list(model.parameters())):
        return {{name: p.detach().clone() for name, p in model.named_parameters()}}"""
_WHOLE = "    return {name: p.detach().clone() for name, p in model.named_parameters()}"
_SHARDED = "    return {name: p.detach().full_tensor() for name, p in model.named_parameters()}"
_SUMMONED = """\
    with wrapped.summon_full_params(wrapped):
        named = model.named_parameters()
        return {name.replace("_fsdp_wrapped_module.", ""): p.detach().clone() for name, p in named}"""

#: The subjects that have a loop here.
SCRIPTED = ("reference", "deepspeed", "ddp", "fsdp2", "accelerate", "trainer")


def library_of(trial: Trial) -> str:
    return "shardgate_engine" if trial.job.subject == "reference" else "deepspeed"


def train_function(trial: Trial) -> str:
    return f"def train(model, rank):\n{_body(trial)}"


def _body(trial: Trial) -> str:
    subject, library = trial.job.subject, library_of(trial)
    on_deepspeed = trial.backend == "deepspeed"
    common = {"library": library, "sgd": _SGD, "scale": LOSS_SCALE, "weights": _weights(trial)}
    if isinstance(trial, PipelineTrial):
        spec = f'{library}.pipe.TiedLayerSpec("ends", nn.Linear, *model[0].weight.shape, bias=False)'
        interval = trial.job.setup.deepspeed.get("pipeline", {}).get("activation_checkpoint_interval")
        return _PIPELINE.format(
            tie=f"    layers[0] = layers[-1] = {spec}\n" * trial.tied,
            load=_LOAD_TIED * trial.tied,
            checkpoints=f", activation_checkpoint_interval={interval}" if interval else "",
            **common,
        )
    if subject == "ddp":
        bucket = trial.thresholds.get("reduce_bucket_size")
        wrap = _DDP.format(megabytes=f"{bucket} * 4 / 2**20" if bucket else 25)
        return _TORCH.format(wrap=wrap, backward=_DDP_BACKWARD, **common)
    if subject == "fsdp2":
        return _TORCH.format(wrap=_FSDP2, backward=_FSDP2_BACKWARD, **common)
    if subject == "accelerate":
        plugin = "\n        deepspeed_plugin=accelerate.DeepSpeedPlugin(hf_ds_config=CONFIG),"
        return _ACCELERATE.format(plugin=plugin * on_deepspeed, **common)
    if subject == "trainer":
        own = {key: value for key, value in trial.job.setup.trainer.items() if f" {key}=" not in _TRAINER}
        more = [*["deepspeed=CONFIG"] * on_deepspeed, *(f"{key}={value!r}" for key, value in own.items())]
        return _TRAINER.format(more="".join(f"\n        {each}," for each in more), **common)
    return _ENGINE.format(calls=_CALLS[trial.calls], **common)


def _weights(trial: Trial) -> str:
    if trial.backend == "deepspeed" and trial.stage == 3:
        return _GATHERED.format(library=library_of(trial))
    if trial.backend != "fsdp":
        return _WHOLE
    second = trial.job.subject == "fsdp2" or int(trial.job.setup.fsdp.get("fsdp_version") or 1) == 2
    return _SHARDED if second else _SUMMONED
