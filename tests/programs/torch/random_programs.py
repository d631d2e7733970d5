"""Random one-process programs: random_programs.py FIRST_SEED COUNT

Each is a chain of operations on a batch, in a module or in the loop, with views and writes among them.
"""

import random
import sys

import torch
import torch.nn.functional as F
from common import record
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

WIDTH = 4


def write_through(view_of):
    def operation(x, other, weight):
        x = x + 0
        view = view_of(x)
        x.mul_(1.5)
        view.add_(weight[0, 0])
        return x + view.sum() / x.numel()

    return operation


def assign(x, other, weight):
    x = x.clone()
    x[:, 1] = other[:, 2]
    x[-1] = weight[0]
    x[other > 0.5] = 0.25
    return x


def fill_a_buffer(x, other, weight):
    buffer = torch.zeros(2, *x.shape)
    buffer[0] = x
    buffer[1] += other
    return buffer.prod(0)


# Each takes two tensors of the batch's shape and a weight, and gives another.
OPERATIONS = [
    lambda x, other, weight: x * other.sigmoid(),
    lambda x, other, weight: torch.where(x > other, x, other * 0.5),
    lambda x, other, weight: x @ weight,
    lambda x, other, weight: (weight @ x.t()).t(),
    lambda x, other, weight: F.linear(x, weight, weight[0]),
    lambda x, other, weight: x @ (x.T @ other) / len(x),
    lambda x, other, weight: (x @ other.T).softmax(1) @ other,
    lambda x, other, weight: (x @ other.T).softmax(0) @ other,
    lambda x, other, weight: torch.einsum("bi,bj,ij->bj", x, other, weight),
    lambda x, other, weight: x - x.mean(0),
    lambda x, other, weight: x / (1 + other.square().sum()),
    lambda x, other, weight: x / (1 + other.flatten().std()),
    lambda x, other, weight: x - other.amax(0) + other.detach().min(),
    lambda x, other, weight: x / len(x) + x.numel() / 100,
    lambda x, other, weight: x.cumsum(0) / 3 + other.cumsum(1),
    lambda x, other, weight: x.roll(1, 0) + other.flip(1),
    lambda x, other, weight: x[torch.randperm(len(x))],
    lambda x, other, weight: x + torch.randn_like(other.t()).t() + torch.rand(len(x), 1),
    lambda x, other, weight: x.view(-1, WIDTH) if x.is_contiguous() else x.reshape(-1).flip(0).view(x.shape),
    lambda x, other, weight: x.t().reshape(-1).tanh().view(WIDTH, -1).t(),
    lambda x, other, weight: x.reshape(WIDTH, -1).softmax(1).view(x.shape),
    lambda x, other, weight: x[:, None].expand(-1, 3, -1).flatten(0, 1).sin().view(-1, 3, WIDTH).mean(1),
    lambda x, other, weight: torch.mul(*torch.cat([x, other]).tanh().chunk(2)),
    lambda x, other, weight: torch.cat([x[1:], other[:1]]),
    lambda x, other, weight: torch.cat([x, other], 1)[:, 1::2],
    lambda x, other, weight: torch.stack([x, other]).repeat(1, 2, 1).sum(0)[: len(x)],
    lambda x, other, weight: x.unsqueeze(0).squeeze().reshape(x.shape),
    lambda x, other, weight: x.gather(1, (other + torch.arange(WIDTH) / 7).argsort(1)),
    lambda x, other, weight: x + other[other[:, 0] > 0].sum(0),
    lambda x, other, weight: x * 2 if other.mean().item() > 0.03 else x,
    lambda x, other, weight: x + F.mse_loss(x, other) + F.cross_entropy(x, other.softmax(1)),
    lambda x, other, weight: (
        F.batch_norm(x, None, None, weight[0], training=True, eps=0.1) if len(x) > 1 else x
    ),
    lambda x, other, weight: F.layer_norm(x, x.shape, eps=0.1),
    lambda x, other, weight: F.conv1d(x[:, None], weight[:1, None, :3], padding=1)[:, 0],
    lambda x, other, weight: F.conv1d(x.t()[None], weight[..., None])[0].t(),
    lambda x, other, weight: x + torch.from_numpy(other.detach().numpy() * 2),
    lambda x, other, weight: torch.stack([row * (at + 1) / 9 for at, row in enumerate(x)]),
    write_through(lambda x: x[0]),
    write_through(lambda x: x[:, :2]),
    write_through(lambda x: x.t()[1:, ::2]),
    write_through(lambda x: x.t().contiguous()),
    write_through(lambda x: x.reshape(-1)),
    assign,
    fill_a_buffer,
]


class Chain(nn.Module):
    def __init__(self, steps):
        super().__init__()
        self.steps, self.weight = steps, nn.Parameter(torch.randn(WIDTH, WIDTH) / 2)

    def forward(self, x):
        values = [x, x @ self.weight]
        for operation, other in self.steps:
            values.append(operation(values[-1], values[other % len(values)], self.weight))
        return values[-1].tanh()


def run(seed):
    choice = random.Random(seed)
    torch.manual_seed(seed)
    inside, outside = (
        Chain([(choice.choice(OPERATIONS), choice.randrange(9)) for _ in range(choice.randrange(1, 5))])
        for _ in range(2)
    )
    size = choice.choice([1, 2, 3, 4, 5, 6, 7, 8, 12])
    samples = torch.randn(5 * size + choice.randrange(size), WIDTH)
    batches = (
        samples.split(size)
        if choice.random() < 0.3
        else (x for (x,) in DataLoader(TensorDataset(samples), size))
    )
    optimizer, seen = torch.optim.SGD([inside.weight, outside.weight], 0.05), []
    for x in batches:
        optimizer.zero_grad()
        out = outside.forward(inside(x))
        (out * x).mean().backward()
        optimizer.step()
        seen.append(out.detach())
    return {"values": {"inside": inside.weight, "outside": outside.weight, "seen": torch.cat(seen)}}


torch.set_default_dtype(torch.float64)
first, count = map(int, sys.argv[1:])
record({seed: run(seed) for seed in range(first, first + count)})
