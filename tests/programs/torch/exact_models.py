"""Cases for exact.py: layers, and unusual gradients."""

import itertools

import torch
import torch.nn.functional as F
from common import WIDE, Counted, case, loader, mlp, train
from torch import nn, optim
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset


def convolutions():
    return nn.Sequential(
        Counted(),
        nn.Conv2d(3, 6, 3),
        nn.BatchNorm2d(6),
        nn.ReLU(inplace=True),
        nn.InstanceNorm2d(6, track_running_stats=True),
        nn.Flatten(),
        nn.Linear(96, 8),
        nn.BatchNorm1d(8, affine=False, momentum=None),
        nn.Linear(8, 4),
    )


def images():
    return loader(TensorDataset(torch.randn(490, 3, 6, 6) + 2, torch.randint(4, (490,))), 22)


@case
def batch_norm():
    model = convolutions()
    return train(model, optim.SGD(model.parameters(), 0.02), images())


@case
def channels_last():
    model = convolutions().to(memory_format=torch.channels_last)

    def loss_of(model, x, y):
        return F.cross_entropy(model(x.contiguous(memory_format=torch.channels_last)), y)

    return train(model, optim.SGD(model.parameters(), 0.02), images(), loss_of)


class Odd(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last, self.frozen = nn.Linear(10, WIDE), nn.Linear(WIDE, 4), nn.Linear(WIDE, WIDE)
        self.tied, self.twin, self.rare, self.never = (nn.Linear(WIDE, WIDE) for _ in range(4))
        self.twin.weight = self.tied.weight
        self.frozen.requires_grad_(False)
        self.count = Counted()

    def forward(self, x):
        hidden = self.twin(self.frozen(self.tied(self.first(self.count(x))).tanh()))
        chosen = x[:, 0] > 1.8  # in some slices, and in some batches in none
        if chosen.any():
            hidden = hidden + chosen[:, None] * self.rare(hidden)
        return self.last(hidden.tanh())


@case
def tied_frozen_unused():
    model = Odd()
    results = train(model, optim.AdamW(model.parameters(), 0.003, weight_decay=0.1))
    assert model.never.weight.grad is None
    return results


class Aliased(nn.Module):
    """Autograd hands one tensor to two parameters, and also passes it on."""

    def __init__(self):
        super().__init__()
        self.base = nn.Linear(WIDE, WIDE)
        self.a, self.b = (nn.Parameter(torch.randn(WIDE * WIDE) / 50) for _ in range(2))
        self.first, self.middle, self.last = nn.Linear(10, WIDE), nn.Linear(WIDE, WIDE), nn.Linear(WIDE, 4)

    def forward(self, x):
        early = self.base.weight.sin()
        hidden = self.middle(self.first(Counted()(x)))
        return self.last((hidden @ (early + self.a.view(WIDE, WIDE) + self.b.view(WIDE, WIDE))).tanh())


@case
def aliased_gradients():
    model = Aliased()
    return train(model, optim.SGD(model.parameters(), 0.02))


@case
def reentrant_checkpoints():
    model = mlp(nn.Sequential(nn.Linear(WIDE, WIDE), nn.BatchNorm1d(WIDE), nn.Linear(WIDE, WIDE)), width=WIDE)

    def loss_of(model, x, y):
        hidden = model[:2](x)
        for _ in range(2):  # the block's gradients arrive twice
            hidden = checkpoint(model[2], hidden, use_reentrant=True)
        return F.cross_entropy(model[3:](hidden), y)

    return train(model, optim.SGD(model.parameters(), 0.01), loss_of=loss_of)


@case
def sparse_embeddings():
    model = nn.Sequential(Counted(), nn.Embedding(200, 6, sparse=True), nn.Flatten(), nn.Linear(18, 4))
    dense, sparse = optim.Adam(model[3].parameters(), 0.01), optim.SparseAdam(model[1].parameters(), 0.01)
    batches = loader(TensorDataset(torch.randint(200, (480, 3)), torch.randint(4, (480,))))

    def step_sparse():
        assert model[1].weight.grad.is_sparse
        sparse.step()
        sparse.zero_grad()

    return train(model, dense, batches, before_step=step_sparse)


@case
def gan():
    maker = nn.Sequential(
        nn.Linear(5, WIDE), nn.BatchNorm1d(WIDE), nn.Linear(WIDE, WIDE), nn.Linear(WIDE, 10)
    )
    judge = nn.Sequential(Counted(), nn.Linear(10, WIDE), nn.BatchNorm1d(WIDE), nn.Tanh(), nn.Linear(WIDE, 1))
    making, judging = (optim.SGD(model.parameters(), 0.02, momentum=0.5) for model in (maker, judge))
    batches, criterion = (
        loader(TensorDataset(torch.randn(480, 10) + 1, torch.randn(480, 5))),
        nn.BCEWithLogitsLoss(),
    )
    for real, noise in itertools.chain(batches, batches):
        judging.zero_grad()
        criterion(judge(real), torch.ones(len(real), 1)).backward()
        fake = maker(noise)
        criterion(judge(fake.detach()), torch.zeros(len(real), 1)).backward()
        judging.step()
        making.zero_grad()
        criterion(judge(fake), torch.ones(len(real), 1)).backward()
        making.step()
    return {**maker.state_dict(prefix="maker."), **judge.state_dict()}


@case
def gradient_penalty():
    def loss_of(model, x, y):
        out = model(x.requires_grad_())
        (slope,) = torch.autograd.grad(out[:, 0].tanh().sum(), x, create_graph=True)
        return F.cross_entropy(out, y) + (slope.norm(dim=1) - 1).square().mean()

    return train(mlp(nn.BatchNorm1d(16)), loss_of=loss_of)


@case
def adversarial():
    def loss_of(model, x, y):
        (slope,) = torch.autograd.grad(2 * F.cross_entropy(model(x.requires_grad_()), y), x)
        return F.cross_entropy(model(x.detach() + 3 * slope), y)

    return train(mlp(), loss_of=loss_of)
