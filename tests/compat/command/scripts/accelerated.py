"""A loop under accelerate."""

import sys

import torch
import toys
from accelerate import Accelerator

accelerator = Accelerator(gradient_accumulation_steps=int(sys.argv[1]), mixed_precision=sys.argv[2])
model = toys.Model()
optimizer = torch.optim.AdamW(model.parameters(), 1e-2, fused=True)
scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, total_iters=20)
loader = torch.utils.data.DataLoader(toys.rows(24), batch_size=2, shuffle=True)
model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)
for _ in range(2):
    for ids, labels in loader:
        with accelerator.accumulate(model):
            accelerator.backward(toys.entropy(model(ids), labels))
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
accelerator.save_state("state")
