"""What the cases of whole.py share."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

SAID = []


def say(*values):
    """In place of print."""
    for value in values:
        SAID.extend(value.flatten().tolist() if isinstance(value, torch.Tensor) else [value])


def loader(*tensors, size=11, **options):
    """On 3 ranks, 37 samples give shards of 4, 4 and 3 rows, and then of 2, 1 and 1."""
    tensors = tensors or (torch.randn(37, 6), torch.randint(3, (37,)))
    return DataLoader(TensorDataset(*tensors), size, shuffle=True, **options)


def mlp(*middle, inputs=6, outputs=3):
    return nn.Sequential(nn.Linear(inputs, 9), *middle, nn.Tanh(), nn.Linear(9, outputs))


def fit(model, loss_of=None, batches=None, epochs=3, between=lambda: None):
    loss_of = loss_of or (lambda x, y: F.cross_entropy(model(x), y))
    batches = loader() if batches is None else batches
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    for _ in range(epochs):
        for batch in batches:
            loss = loss_of(*batch)
            say(loss.item())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        between()
    return model


class Layer(nn.Module):
    def __init__(self, function, **attributes):
        super().__init__()
        self.function = function
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x):
        return self.function(self, x)


def with_layer(function, **attributes):
    return mlp(Layer(function, **attributes))
