"""plain_ddp.py, as Lightning runs it. Lightning starts the second rank itself."""

import pytorch_lightning as lightning
import torch
from plain_ddp import load


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)

    def training_step(self, batch):
        return self.layer(load(self.global_rank)).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0)


trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, barebones=True)
trainer.fit(Model(), torch.utils.data.DataLoader(range(100_000)))
