"""Sets no seed, and notes what it sees."""

import random

import numpy as np
import torch
import torch.nn.functional as F
from common import record
from torch import nn
from torch.utils.data import DataLoader, Dataset, random_split


def draws():
    return [
        torch.rand((), dtype=torch.float64).item(),
        random.random(),
        np.random.rand(),
        np.random.default_rng().random(),
    ]


class Augmented(Dataset):
    def __init__(self):
        self.x = torch.randn(300, 8)

    def __len__(self):
        return 300

    def __getitem__(self, index):
        return self.x[index], index, torch.tensor(draws(), dtype=torch.float64)


seen = {
    "vocabulary": list({f"word{i}" for i in range(30)}),
    "start": [*draws(), random.Random().random()],
    "steps": [],
}
training, validation = random_split(Augmented(), [250, 50])
model = nn.Sequential(nn.Linear(8, 64), nn.Dropout(0.5), nn.Linear(64, 2))
masks = []
model[1].register_forward_hook(lambda module, inputs, output: masks.append((output == 0).int().tolist()))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for epoch, workers in enumerate([0, 0, 1]):
    if epoch != 1:
        batches = DataLoader(training, 20, shuffle=True, num_workers=workers)
    for x, index, noise in batches:
        optimizer.zero_grad()
        F.cross_entropy(model.train()(x), index % 2).backward()
        noise = [*noise.flatten().tolist(), *draws()]
        optimizer.step()
        seen["steps"].append({"epoch": epoch, "samples": index, "masks": masks[-1], "noise": noise})
    with torch.no_grad():
        checked = [(index, model.eval()(x).sum()) for x, index, _ in DataLoader(validation, 20)]
    seen["validation"] = torch.cat([index for index, _ in checked])
    seen["score"] = sum(score for _, score in checked)
record({**seen, "weights": model[0].weight, "end": draws()})
