"""DeepSpeed, or the engine that takes its calls, driven directly."""

import functools
import importlib
import sys

import torch
import toys

name, stage, precision, optimizer, *_ = *sys.argv[1:], "AdamW"
config = {
    "train_micro_batch_size_per_gpu": 2,
    "gradient_accumulation_steps": 2,
    "gradient_clipping": 0.5,
    "optimizer": {"type": optimizer, "params": {"lr": 1e-2}},
    "zero_optimization": {"stage": int(stage), "stage3_param_persistence_threshold": 0},
    "bf16": {"enabled": precision == "bf16"},
    "fp16": {"enabled": precision == "fp16", "initial_scale_power": 8},
}
torch.distributed.init_process_group("nccl")
model = torch.nn.Sequential(
    torch.nn.Embedding(toys.VOCABULARY, 16), torch.nn.Tanh(), torch.nn.Linear(16, toys.VOCABULARY)
)
schedule = functools.partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.9)
engine = importlib.import_module(name).initialize(
    model=model, model_parameters=model.parameters(), config=config, lr_scheduler=schedule
)[0]
data = toys.rows(24)
for ids, labels in torch.utils.data.DataLoader(data, 2, sampler=torch.utils.data.DistributedSampler(data)):
    engine.backward(toys.entropy(engine(ids.to(engine.device)), labels.to(engine.device)))
    engine.step()
engine.save_checkpoint("checkpoints")
