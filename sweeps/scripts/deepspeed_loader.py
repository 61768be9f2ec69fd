"""Train for two epochs with the loader that DeepSpeed makes of a data set."""

import sys

import deepspeed
import torch

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))
engine, _, loader, _ = deepspeed.initialize(
    model=model,
    optimizer=torch.optim.AdamW(model.parameters(), lr=1e-2),
    training_data=torch.utils.data.TensorDataset(torch.randn(32, 8), torch.randn(32, 1)),
    config={"train_micro_batch_size_per_gpu": 4, "zero_optimization": {"stage": 1}},
)
for epoch in range(2):
    if "--set-epoch" in sys.argv:
        loader.data_sampler.set_epoch(epoch)
    for inputs, targets in loader:
        outputs = engine(inputs.to(engine.device))
        engine.backward(torch.nn.functional.mse_loss(outputs, targets.to(engine.device)))
        engine.step()
