"""Trains parameters with the names in a JSON file: train.py NAMES STEPS"""

import json
import sys
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader


class Model(nn.Module):
    def __init__(self, names):
        super().__init__()
        self.fc = nn.Linear(4, 4)
        for name in names:
            self.register_parameter(name, nn.Parameter(torch.randn(4)))

    def forward(self, x):
        return self.fc(x) + sum(self.parameters(recurse=False))


model = Model(json.loads(Path(sys.argv[1]).read_text()))
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for x in DataLoader(torch.randn(8 * int(sys.argv[2]), 4), 8):
    optimizer.zero_grad()
    model(x).square().mean().backward()
    optimizer.step()
