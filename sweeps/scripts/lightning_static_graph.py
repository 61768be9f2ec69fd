"""A text classifier on two processes, with manual optimisation."""

import argparse
import random

import lightning as L
import torch
import torch.nn.functional as F
from lightning.pytorch.strategies import DDPStrategy

parser = argparse.ArgumentParser()
parser.add_argument("--dynamic-graph", action="store_true")
args = parser.parse_args()


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.embed = torch.nn.Embedding(64, 16)
        self.hidden = torch.nn.Linear(16, 32)
        self.head = torch.nn.Linear(32, 4)

    def forward(self, ids):
        mask = (ids != 0).unsqueeze(-1)
        return self.head((torch.tanh(self.hidden(self.embed(ids))) * mask).sum(1) / mask.sum(1))

    def training_step(self, batch):
        optimizer = self.optimizers()
        optimizer.zero_grad()
        loss = F.cross_entropy(self(batch[0]), batch[1])
        self.manual_backward(loss)
        optimizer.step()
        self.log("loss", loss)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-2)


def collate(rows):
    ids, labels = zip(*rows, strict=False)
    return torch.nn.utils.rnn.pad_sequence(ids, batch_first=True), torch.stack(labels)


L.seed_everything(0)
rows = [(torch.randint(1, 64, (random.randint(4, 12),)), torch.randint(4, ())) for _ in range(24)]
model = Classifier()
trainer = L.Trainer(
    accelerator="cpu",
    devices=2,
    strategy=DDPStrategy(static_graph=not args.dynamic_graph),
    max_epochs=1,
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
)
trainer.fit(model, torch.utils.data.DataLoader(rows, batch_size=4, collate_fn=collate))
