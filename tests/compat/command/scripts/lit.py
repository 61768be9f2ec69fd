"""Lightning's Trainer, or its Fabric."""

import sys

import lightning
import torch
import toys

kind, devices, precision = sys.argv[1:]
loader = torch.utils.data.DataLoader(toys.rows(64), batch_size=2, shuffle=True)


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = toys.Model()

    def training_step(self, batch):
        return toys.entropy(self.model(batch[0]), batch[1])

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 1e-2)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]


hardware = {"accelerator": "gpu", "devices": int(devices), "precision": precision}
if kind == "trainer":
    lightning.Trainer(max_epochs=50, accumulate_grad_batches=2, gradient_clip_val=0.5, **hardware).fit(
        Module(), loader
    )
else:
    fabric = lightning.Fabric(**hardware)
    fabric.launch()
    model = toys.Model()
    model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.9))
    for ids, labels in fabric.setup_dataloaders(loader):
        fabric.backward(toys.entropy(model(ids), labels))
        optimizer.step()
        optimizer.zero_grad()
    fabric.save("fabric.ckpt", {"model": model})
