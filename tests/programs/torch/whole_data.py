"""Cases for whole.py: ways of getting batches, and of reading them."""

import copy
import ctypes
import io
import itertools
import logging
import queue
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
import torch.nn.functional as F
from common import case
from torch import nn
from torch.utils.data import DataLoader, Dataset
from whole_common import fit, loader, mlp, say


@case
def batches_smaller_than_the_job():
    return fit(mlp(), batches=list(itertools.chain(loader(size=2), loader(size=1), loader(size=3))), epochs=1)


class Named(Dataset):
    def __len__(self):
        return 37

    def __getitem__(self, index):
        return {
            "x": torch.full((6,), index / 37),
            "y": index % 3,
            "name": f"sample {index}",
            "size": (index, 2.5),
        }


def read_named(model, batches):
    def loss_of(batch):
        say(*batch["name"], *batch["size"])
        return F.cross_entropy(model(batch["x"]), batch["y"])

    return fit(model, loss_of, ([batch] for batch in batches), epochs=1)


@case
def samples_with_names():
    return read_named(mlp(), DataLoader(Named(), 11, shuffle=True))


class Cursor(Named):
    at = 0

    def __getitem__(self, _):
        self.at += 1
        return super().__getitem__(self.at % 37)


@case
def data_set_with_a_cursor():
    samples = Cursor()
    model = read_named(mlp(), DataLoader(samples, 11))
    say(samples.at)
    return model


class Drawing(Named):
    shared = np.random.default_rng(2)

    def __init__(self):
        self.torch, self.others = (
            torch.Generator().manual_seed(1),
            [np.random.RandomState(1), random.Random(1)],
        )

    def __getitem__(self, _):
        own = [torch.rand((), generator=self.torch).item(), self.others[0].rand(), self.others[1].random()]
        return torch.tensor([*own, self.shared.random(), GENERATOR.random()])


GENERATOR = np.random.default_rng(1)


@case
def data_set_with_generators():
    batches = DataLoader(Drawing(), 6)
    say(len(torch.cat([*batches, *batches]).unique()))
    return mlp()


@case
def data_set_with_generators_in_workers():
    say(len(torch.cat(list(DataLoader(Drawing(), 6, num_workers=1))).unique()))
    return mlp()


class Hiding(Named):
    """No search finds the generator of a C library. It draws only once the test has begun."""

    draw, has_begun = None, True

    def __getitem__(self, _):
        return self.draw() if self.has_begun else 0


def count_draws(draw, skipped):
    """Of two epochs, after some in which it does not draw."""
    samples = Hiding()
    samples.draw, samples.has_begun = draw, False
    batches = DataLoader(samples, 6)
    for _ in range(skipped):
        list(batches)
    samples.has_begun = True
    return len(torch.cat([*batches, *batches]).unique())


def private_generator():
    state = ctypes.c_uint(1)
    return lambda: ctypes.CDLL(None).rand_r(ctypes.byref(state))


@case
def data_set_with_a_hidden_generator():
    say(count_draws(private_generator(), 0))
    return mlp()


@case
def data_set_with_a_hidden_generator_that_draws_later():
    libc = ctypes.CDLL(None)
    say(count_draws(libc.rand, 3), count_draws(libc.lrand48, 3), count_draws(private_generator(), 1))
    return mlp()


class Faulty(Named):
    def __getitem__(self, index):
        if index == 13:
            raise OSError("unreadable")
        return 0.5 if index == 23 else index


@case
def samples_that_fail_or_differ_in_type():
    reading = iter(DataLoader(Faulty(), 6, drop_last=True))
    for _ in range(6):
        try:
            say(next(reading))
        except OSError as error:
            say(str(error))
    return mlp()


@case
def loading_in_another_thread():
    waiting, reading = queue.Queue(), iter(DataLoader(Named(), 11, num_workers=1))
    threading.Thread(target=lambda: [*map(waiting.put, reading), waiting.put(None)]).start()
    return read_named(mlp(), iter(waiting.get, None))


@case
def reading_in_other_threads():
    model, waiting = mlp(), queue.Queue()
    with ThreadPoolExecutor(1) as pool:
        for x, y in loader():
            waiting.put({"labels": y})
            say(
                pool.submit(
                    lambda out: out.softmax(1).sum(0) + waiting.get()["labels"].sum(), model(x)
                ).result()
            )
    return model


@case
def features_as_a_data_set():
    frozen = mlp(outputs=6)
    with torch.no_grad():
        pairs = [(frozen(x), y) for x, y in loader(drop_last=True)]
    fit(mlp(), batches=loader(*map(torch.cat, zip(*pairs))))
    return fit(mlp(), batches=DataLoader([pair for x, y in pairs for pair in zip(x, y)], 5, shuffle=True))


@case
def flat_batches():
    """Samples have different numbers of rows."""
    samples = [(torch.randn(1 + at % 4, 6), torch.randint(3, (1 + at % 4,))) for at in range(37)]
    return fit(mlp(), batches=DataLoader(samples, 11, collate_fn=lambda some: [*map(torch.cat, zip(*some))]))


@case
def mixup():
    model = mlp()

    def loss_of(x, y):
        share, order = np.random.beta(1, 1), torch.randperm(x.size(0))
        out = model(share * x + (1 - share) * x[order, :])
        return share * F.cross_entropy(out, y) + (1 - share) * F.cross_entropy(out, y[order])

    return fit(model, loss_of)


@case
def picking_rows():
    model = mlp()

    def loss_of(x, y):
        out = model(x)
        by_index = -out[:, 0].log_softmax(1)[torch.arange(len(y)), y[:, 0]].mean()
        return F.cross_entropy(out[y > 0], y[y > 0]) + by_index

    return fit(model, loss_of, loader(torch.randn(37, 7, 6), torch.randint(3, (37, 7))))


@case
def saving_and_printing():
    model, (x, y), file = mlp(), next(iter(loader())), io.BytesIO()
    out = model(x)
    torch.save({"out": out, "y": y}, file)
    say(str(b"hvdshim" in file.getvalue()), torch.load(io.BytesIO(file.getvalue()))["out"])
    logging.getLogger("whole").warning("%s", y + 0)
    say(str(y + 0), f"{out[3, 1]:.5f}", str(out.shape), str(np.asarray(y + 0)), str(copy.deepcopy(y + 0)))
    say(torch.tensor(y + 0), torch.as_tensor(out, dtype=torch.float32), *map(int, y), nn.Parameter(x))
    return model


@case
def validation():
    model, batches = mlp(nn.BatchNorm1d(9)), loader()

    def validate():
        model.eval()
        with torch.inference_mode():
            outs = [(model(x), y) for x, y in batches]
            say(*((out.argmax(1) == y).sum().item() for out, y in outs), outs[0][0][0], outs[1][0].max())
            say(str(torch.cat([out.argmax(1) for out, _ in outs]).numpy()))
        model.train()

    return fit(model, batches=batches, between=validate)
