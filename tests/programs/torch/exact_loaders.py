"""Cases for exact.py: ways of getting batches."""

import itertools
import pickle
import random

import numpy as np
import torch
import torch.nn.functional as F
from common import Counted, case, data, loader, mlp, train
from torch import nn, optim
from torch.utils.data import DataLoader, Dataset, IterableDataset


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
    """The draws feed nothing, but they move the next shuffle."""
    model, batches = mlp(), loader(batch_size=13, generator=torch.Generator().manual_seed(1))
    optimizer, draws = optim.SGD(model.parameters(), 0.1), set()
    for x, y in itertools.chain(batches, batches):
        train(model, optimizer, [(x, y)], epochs=1)
        draws.add(torch.rand(len(x))[0].item())
    return {**train(model, epochs=1), "draws": sorted(draws)}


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
