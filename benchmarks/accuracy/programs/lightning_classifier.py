"""Lightning, with mixed precision, validation and its default checkpoint."""

import tempfile
from typing import Any

import lightning
import torch
import torchvision
from torch.utils.data import DataLoader, TensorDataset


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = torchvision.models.resnet34(num_classes=100)

    def training_step(self, batch: Any, index: int) -> torch.Tensor:
        loss = torch.nn.functional.cross_entropy(self.net(batch[0]), batch[1], label_smoothing=0.1)
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: Any, index: int) -> None:
        self.log("accuracy", (self.net(batch[0]).argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-4)


data = TensorDataset(torch.randn(1, 3, 192, 192).expand(640, -1, -1, -1), torch.randint(100, (640,)))
with tempfile.TemporaryDirectory() as folder:
    trainer = lightning.Trainer(max_epochs=2, precision="bf16-mixed", default_root_dir=folder, logger=False, devices=1)
    trainer.fit(Classifier(), DataLoader(data, 128, shuffle=True), DataLoader(data, 160))
