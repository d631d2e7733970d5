"""One model, trained by a one-process script, by a function and by a class."""

import sys
from pathlib import Path

import torch

sys.path.append(str(Path(__file__).parent.parent / "torch"))
from common import Counted, loader, mlp, record, train


class Trainer:
    def __init__(self, rate):
        torch.set_default_dtype(torch.float64)
        torch.manual_seed(0)
        Counted.rows = 0
        self.model, self.batches = mlp(), loader()
        self.optimizer = torch.optim.SGD(self.model.parameters(), rate, momentum=0.9)

    def epoch(self):
        train(self.model, self.optimizer, self.batches, epochs=1)

    def result(self):
        values = {name: tensor.flatten().tolist() for name, tensor in self.model.state_dict().items()}
        return {"model": {"values": values, "rows": Counted.rows}}


def fit(rate, epochs):
    trainer = Trainer(rate)
    for _ in range(epochs):
        trainer.epoch()
    return trainer.result()


if __name__ == "__main__":
    record(fit(0.1, 2))
