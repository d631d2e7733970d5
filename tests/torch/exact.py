"""Scripts that must end with the weights of one process."""

import copy
import itertools
import pickle
import random

import numpy as np
import torch
import torch.nn.functional as F
from common import Counted, case, data, loader, mlp, run_cases, train
from torch import nn, optim
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

WIDE = 192  # layers whose gradients leave during backward, and lie in shared memory


@case
def sgd():
    return train(mlp())


@case
def adam():
    model = mlp(nn.Linear(WIDE, WIDE), nn.Tanh(), nn.Linear(WIDE, WIDE), width=WIDE)
    return train(model, optim.Adam(model.parameters(), 0.003))


@case
def adamw():
    model = mlp()
    groups = [{"params": model[1].parameters(), "weight_decay": 0.1}, {"params": model[3].parameters()}]
    return train(model, optim.AdamW(groups, 0.01))


@case
def lbfgs():
    model = mlp()
    optimizer = optim.LBFGS(
        model.parameters(), 0.5, max_iter=3, history_size=4, line_search_fn="strong_wolfe"
    )
    for x, y in loader(batch_size=48, dataset=data(960)):

        def closure(x=x, y=y):
            optimizer.zero_grad()
            loss = ((model(x) - F.one_hot(y, 4)) ** 2).mean()
            loss.backward()
            return loss

        optimizer.step(closure)
    return model.state_dict()


class NoisyRms(optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                square = self.state[p].setdefault("square", torch.ones_like(p))
                p -= group["lr"] * p.grad / square.lerp_(p.grad**2, 0.1).sqrt() + 1e-3 * torch.randn_like(p)


@case
def custom_optimizer():
    model = mlp()
    return train(model, NoisyRms(model.parameters()))


@case
def raw_tensors():
    weight, count = torch.randn(10, 4, requires_grad=True), Counted()
    for x, y in itertools.chain(*[loader()] * 2):
        F.cross_entropy(count(x) @ weight, y, reduction="sum").backward()
        with torch.no_grad():
            weight -= 0.01 * weight.grad
        weight.grad.zero_()
    return {"weight": weight}


@case
def returned_gradients():
    model = mlp()
    for x, y in itertools.chain(*[loader()] * 2):
        gradients = torch.autograd.grad(F.cross_entropy(model(x), y), model.parameters())
        for p, gradient in zip(model.parameters(), gradients):
            p.data -= 0.1 * gradient
    return model.state_dict()


@case
def clipping():
    model = mlp()
    return train(model, before_step=lambda: nn.utils.clip_grad_norm_(model.parameters(), 0.1))


@case
def accumulation():
    model, batches = mlp(nn.Linear(WIDE, WIDE), width=WIDE), loader()
    optimizer = optim.Adam(model.parameters(), 0.01)
    for step, (x, y) in enumerate(itertools.chain(batches, batches), 1):
        (F.cross_entropy(model(x), y) / 3).backward()
        if step % 3 == 0 or step == 20:
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad(set_to_none=step % 2 == 0)
    return model.state_dict()


@case
def step_scheduler():
    model = mlp()
    optimizer = optim.SGD(model.parameters(), 0.1, momentum=0.9)
    batches, schedule = loader(), optim.lr_scheduler.OneCycleLR(optimizer, 0.3, total_steps=40)
    for x, y in itertools.chain(batches, batches):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        schedule.step()
    return model.state_dict()


@case
def plateau_scheduler():
    model, batches = mlp(), loader()
    optimizer = optim.SGD(model.parameters(), 0.3)
    schedule = optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.8, patience=1)
    for x, y in itertools.chain(batches, batches):
        optimizer.zero_grad()
        loss = -model(x).log_softmax(1).gather(1, y[:, None]).mean()
        loss.backward()
        optimizer.step()
        schedule.step(loss.item())
    assert optimizer.param_groups[0]["lr"] < 0.2
    return model.state_dict()


@case
def early_stopping():
    training, validation = map(loader, torch.utils.data.random_split(data(560), [480, 80]))
    model, criterion = mlp(), nn.CrossEntropyLoss(reduction="sum")
    optimizer, best, history = optim.Adam(model.parameters(), 0.1), None, []
    for _ in range(30):
        train(model.train(), optimizer, training, epochs=1)
        with torch.no_grad():
            history.append(
                [sum(criterion(model(x), y).item() for x, y in part) for part in (validation, training)]
            )
        if history[-1] == min(history):
            best = copy.deepcopy(model.state_dict())
        elif min(history) not in history[-2:]:
            break
    assert len(history) < 30
    return {**best, "history": torch.tensor(history)}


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
    """Its noise comes with the batch, because draws inside a step are other draws."""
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


@case
def workers_fork():
    return train(mlp(), batches=loader(num_workers=2, multiprocessing_context="fork"))


@case
def workers_spawn():
    return train(
        mlp(), batches=loader(num_workers=1, multiprocessing_context="spawn", persistent_workers=True)
    )


class Stream(IterableDataset):
    def __iter__(self):
        for _ in range(490):
            x = torch.tensor(np.random.randn(10))
            yield x, int(x[0] > 0) + random.randrange(2)


@case
def iterable_dataset():
    np.random.seed(1)
    random.seed(1)
    return {
        **train(mlp(), batches=DataLoader(Stream(), 24)),
        **{
            f"worker.{key}": value
            for key, value in train(mlp(), batches=DataLoader(Stream(), 24, num_workers=1)).items()
        },
    }


class Squares(IterableDataset):
    def __iter__(self):
        return iter(torch.randn(12 * 20 + 5, 12, 10))


@case
def as_long_as_the_batch_is_large():
    return train(
        mlp(),
        batches=([x] for _ in range(2) for x in DataLoader(Squares(), 12)),
        loss_of=lambda model, x: model(x)[:, -1].square().mean(),
        epochs=1,
    )


@case
def shuffling_with_the_loader_open():
    samples, model = list(data()), mlp()
    batches, optimizer = DataLoader(samples, 24), optim.SGD(model.parameters(), 0.1)
    random.seed(0)

    def epochs():
        for _ in range(2):
            random.shuffle(samples)
            reading = iter(batches)
            yield from (next(reading) for _ in range(len(batches)))

    return train(model, optimizer, epochs(), epochs=1)


@case
def drawing_after_the_step():
    """The draws feed nothing, but the next shuffle must still be the same on all ranks."""
    model, batches = mlp(), loader(batch_size=13, generator=torch.Generator().manual_seed(1))
    optimizer, draws = optim.SGD(model.parameters(), 0.1), set()
    for x, y in itertools.chain(batches, batches):
        train(model, optimizer, [(x, y)], epochs=1)
        draws.add(torch.rand(len(x))[0].item())
    assert len(draws) >= 2 * len(batches) - 1  # the first draw after a sliced step is taken back
    weights = copy.deepcopy(model.state_dict())
    train(model, epochs=1)
    return weights


@case
def saliency_afterwards():
    model, batches, maps = mlp(), loader(), []
    results = train(model, batches=batches)
    layers = model[1:].eval()
    for x, _ in batches:
        layers(x.requires_grad_()).sum().backward()
        maps.append(x.grad)
    return {**results, "maps": torch.cat(maps)}


class Sentences(Dataset):
    def __len__(self):
        return 480

    def __getitem__(self, index):
        return torch.arange(index, index + 3 + index % 10) % 20, index % 4


def pad(samples):
    return {
        "text": nn.utils.rnn.pad_sequence([text for text, _ in samples]),
        "labels": [y for _, y in samples],
    }


@case
def time_first_padding():
    model = nn.ModuleList([nn.Embedding(20, 6), nn.GRU(6, 4)])
    batches = DataLoader(Sentences(), 12, shuffle=True, collate_fn=pad)

    def loss_of(model, batch):  # the padding counts, so a rank must pad as far as the whole batch does
        return F.cross_entropy(
            Counted()(model[1](model[0](batch["text"]))[0][-1]), torch.tensor(batch["labels"])
        )

    return train(model, batches=([batch] for batch in batches), loss_of=loss_of, epochs=1)


@case
def uneven_batches():
    return train(mlp(), batches=loader(data(500), 13))


def read_ahead(batches):
    batches = ((x * 2, y + 0) for x, y in batches)
    waiting = [next(batches), next(batches)]
    for batch in batches:
        waiting.append(batch)
        yield waiting.pop(0)
    yield from waiting


@case
def reading_ahead():
    """The last batch has 12 samples, as a slice has on two ranks."""
    model, batches = mlp(nn.BatchNorm1d(16)), loader(data(492))
    epochs = itertools.chain.from_iterable(read_ahead(batches) for _ in range(3))
    summed = nn.CrossEntropyLoss(reduction="sum")
    return train(model, optim.SGD(model.parameters(), 0.004), epochs, lambda m, x, y: summed(m(x), y), 1)


@case
def two_loaders():
    inputs, targets = loader(data().tensors[0], num_workers=1), loader(torch.randn(480, 4))
    return train(
        mlp(),
        batches=itertools.chain.from_iterable(zip(inputs, targets) for _ in range(2)),
        loss_of=lambda model, x, y: (model(x) - y).abs().mean(),
        epochs=1,
    )


@case
def one_batch_at_a_time():
    batches = loader()
    return train(mlp(), batches=(next(iter(batches)) for _ in range(40)), epochs=1)


@case
def resuming():
    batches, model = loader(), mlp()
    optimizer = optim.Adam(model.parameters(), 0.01)
    train(model, optimizer, batches, epochs=1)
    with open("checkpoint.pickle", "wb") as file:
        pickle.dump((model, optimizer.state_dict()), file)
    with open("checkpoint.pickle", "rb") as file:
        assert b"hvdshim" not in file.read()
        file.seek(0)
        model, state = pickle.load(file)
    optimizer = optim.Adam(model.parameters())
    optimizer.load_state_dict(state)
    return train(model, optimizer, batches, epochs=1)


if __name__ == "__main__":
    run_cases()
