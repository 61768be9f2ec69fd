"""Train with Lightning, on batches from a batch sampler of one's own that shuffles by the epoch."""

import argparse

import lightning
import torch
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--accumulate", type=int, default=1)
parser.add_argument("--set-epoch", action="store_true")
args = parser.parse_args()


class Batches:
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return len(data) // 4

    def __iter__(self):
        order = torch.randperm(len(data), generator=torch.Generator().manual_seed(self.epoch))
        return iter(order.view(-1, 4).tolist())


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))

    def training_step(self, batch):
        return torch.nn.functional.mse_loss(self.net(batch[0]), batch[1])

    def on_train_epoch_end(self):
        if args.set_epoch:
            batches.set_epoch(self.current_epoch + 1)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


lightning.seed_everything(0)
data, batches = TensorDataset(torch.randn(52, 8), torch.randn(52, 1)), Batches()
trainer = lightning.Trainer(
    devices=1, max_epochs=2, accumulate_grad_batches=args.accumulate, logger=False, enable_checkpointing=False
)
trainer.fit(Regression(), DataLoader(data, batch_sampler=batches))
