"""Lightning's mean of a loss over an epoch, and an accuracy from torchmetrics."""

import lightning
import torch
import torch.nn.functional as F
import torchmetrics
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
torch.set_default_dtype(torch.float64)


class Net(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.acc = torch.nn.Linear(4, 3), torchmetrics.Accuracy("multiclass", num_classes=3)

    def training_step(self, batch, index):
        z = self.net(batch[0])
        loss = F.cross_entropy(z, batch[1])
        self.acc(z, batch[1])
        self.log_dict({"loss": loss, "acc": self.acc}, on_step=False, on_epoch=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.5)


x = torch.randn(52, 4)
trainer = lightning.Trainer(
    max_epochs=3,
    precision="64-true",
    accelerator="cpu",
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
    enable_model_summary=False,
)
trainer.fit(Net(), DataLoader(TensorDataset(x, x[:, :3].argmax(1)), 8))
print("loss {loss:.6f} acc {acc:.6f}".format(**trainer.callback_metrics))
