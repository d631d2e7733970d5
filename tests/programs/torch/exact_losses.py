"""Cases for exact.py: loss functions."""

import itertools

import torch
import torch.nn.functional as F
from common import case, loader, mlp, train
from torch import nn, optim


def with_loss(loss_of, rate=0.1):
    model = mlp()
    return train(model, optim.SGD(model.parameters(), rate), loader(batch_size=22), loss_of)


@case
def summed_loss():
    def loss_of(model, x, y):
        decay = F.mse_loss(model[1].weight, torch.zeros(16, 10), reduction="sum")
        return F.cross_entropy(model(x), y, reduction="sum") + 0.1 * decay + model[3].weight.abs().sum()

    return with_loss(loss_of, 0.004)


@case
def sum_over_own_count():
    def loss_of(model, x, y):
        out = model(x)
        loss = F.cross_entropy(out, y, reduction="sum") + 0.1 * out.square().sum()
        loss /= len(x)
        return loss + F.l1_loss(out, x[:, :4], reduction="sum") / 11 / 8

    return with_loss(loss_of)


@case
def arithmetic_on_a_sum():
    steps = itertools.count(1)

    def loss_of(model, x, y):
        out = model(torch.cat([x, -x]))  # on two ranks, as many rows as the whole batch
        loss, other = (F.cross_entropy(out, torch.cat([y, y]), reduction="sum") for _ in range(2))
        loss.mul_(0.3)
        loss.add_(model[1].weight.square().sum())
        loss.div_(len(x))
        weight = torch.tensor(min(next(steps) / 10, 1.0))
        weight *= other
        return loss + weight / len(out) + 0.01 * other * min(1.0, next(steps) / 12)

    return with_loss(loss_of)


@case
def count_from_the_collate_function():
    def collate(samples):
        x, y = torch.utils.data.default_collate(samples)
        return x, y, (y != 0).sum()

    def loss_of(model, x, y, count):
        return F.cross_entropy(model(x), y, ignore_index=0, reduction="sum") / count.double()

    return train(mlp(), batches=loader(collate_fn=collate), loss_of=loss_of)


@case
def token_masked_loss():
    def loss_of(model, x, y):
        y = y.masked_fill(x[:, 0] < 0.6, -100)  # some slices keep no label
        out = model(x)
        mean = F.cross_entropy(out, y, torch.tensor([1.0, 2.0, 0.5, 3.0]), label_smoothing=0.1)
        return mean + F.nll_loss(out.log_softmax(1), y, reduction="sum") / (y >= 0).sum()

    return with_loss(lambda model, x, y: loss_of(model, x + 0.0, y))  # a batch that is not recognised


@case
def other_losses():
    def loss_of(model, x, y):
        out, chosen = model(x), x[:, 1] > 0
        divergence = F.kl_div(out.log_softmax(1), x[:, :4].softmax(1), reduction="batchmean")
        return divergence + F.mse_loss(out[chosen], x[chosen, :4]).sqrt() + nn.MultiMarginLoss()(out, y)

    return with_loss(loss_of)
