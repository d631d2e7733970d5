"""One model, trained by a one-process script, by a function and by a class."""

import itertools
import sys
from pathlib import Path

import torch

sys.path.append(str(Path(__file__).parents[2] / "programs/torch"))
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


def fit_from_checkpoint(path, mishap):
    """As fit(0.1, 2). Also returns the epoch that it began with."""
    trainer, first = Trainer(0.1), 0
    if Path(path).exists():
        weights, slots, random, Counted.rows, first = torch.load(path)
        trainer.model.load_state_dict(weights)
        trainer.optimizer.load_state_dict(slots)
        torch.set_rng_state(random)
    for epoch in range(first, 2):
        if epoch:  # after its second step, when rank 0 is sure to have saved
            steps = itertools.count()
            trainer.optimizer.register_step_post_hook(lambda *_, n=steps: mishap() if next(n) == 1 else None)
        trainer.epoch()
        states = trainer.model.state_dict(), trainer.optimizer.state_dict(), torch.get_rng_state()
        torch.save([*states, Counted.rows, epoch + 1], path)
    return trainer.result(), first


if __name__ == "__main__":
    record(fit(0.1, 2))
