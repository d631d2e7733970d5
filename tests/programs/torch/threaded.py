"""Scripts that train outside the main thread, or whose ranks differ in their data."""

import multiprocessing
import os
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import torch
from common import RANK, case, cross_entropy, data, loader, mlp, run_cases, train
from torch import nn


class Clipped(torch.autograd.Function):
    """Its backward is wrong for a rank's part of a gradient."""

    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient.clamp(-0.01, 0.01)


def with_clipping(model, x, y):
    shift = Clipped.apply(model[1].bias)
    return cross_entropy(model, x, y) + shift.square().sum()


def in_thread(function, **options):
    results = []
    thread = threading.Thread(target=lambda: results.append(function()), **options)
    thread.start()
    thread.join()
    return results[0]


def joined(*results):
    return {f"{index} {key}": value for index, result in enumerate(results) for key, value in result.items()}


def batches(count=40):
    """They draw nothing later, so threads that use them give the same in any order."""
    x, y = data(24 * count).tensors
    return list(zip(x.split(24), y.split(24)))


@case
def divided_in_a_thread():
    return in_thread(lambda: train(mlp(nn.BatchNorm1d(16)), loss_of=with_clipping))


@case
def divided_in_a_daemon_and_then_here():
    model = mlp()
    in_thread(lambda: train(model), daemon=True)
    output = in_thread(lambda: model(data().tensors[0]))
    return {**train(model), "output": output.detach()[-5:]}


@case
def divided_in_a_pool():
    model, scores = mlp(), []
    with ThreadPoolExecutor(1) as pool:
        for _ in range(2):
            pool.submit(train, model).result()
            with torch.no_grad():
                scores.append(cross_entropy(model, *data().tensors))
        results = list(
            pool.map(lambda rate: train(mlp(), loss_of=lambda *a: rate * cross_entropy(*a)), [1, 2])
        )
        last = pool.submit(train, model)
    return {**joined(*results, last.result()), "scores": torch.stack(scores)}


@case
def divided_while_a_thread_zeroes_another_model():
    first, second = mlp(), mlp()
    train(second, epochs=1)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()  # it has its thread from now on
        first[1].weight.register_hook(lambda _: pool.submit(second.zero_grad).result())
        values = train(first, epochs=1)
    return {**values, "left": [sum(each.grad is not None for each in second.parameters())]}


@case
def whole_for_another_shuffle():
    return train(mlp(), batches=loader(generator=torch.Generator().manual_seed(RANK)))


@case
def whole_for_another_seed():
    random.seed(RANK)
    return train(mlp(), loss_of=lambda *given: random.random() * cross_entropy(*given))


@case
def taking_rank_0s_samples():
    samples = data()
    samples.tensors[0].add_(RANK)
    return train(mlp(), batches=loader(samples))


@case
def whole_for_other_inputs():
    given = batches()
    return train(mlp(), batches=[*given[:5], *((x + RANK, (y + RANK) % 4) for x, y in given[5:])])


@case
def whole_in_a_search():
    """As with Optuna's n_jobs, the trials differ from rank to rank, and the best is then trained."""
    trials = [(mlp(width=8 + RANK + trial), batches()) for trial in range(4)]
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda trial: train(trial[0], batches=trial[1]), trials))
    best = mlp(width=8 + RANK)
    torch.save(train(best, epochs=2 + RANK), "best.pt")
    best.load_state_dict(torch.load("best.pt"), strict=False)
    return joined(*results, best.state_dict())


@case
def whole_beside_a_busy_main_thread():
    model = mlp()
    thread = threading.Thread(target=train, args=[model])
    thread.start()
    while thread.is_alive():
        thread.join(0.01)
    return train(model)


@case
def whole_in_the_middle_of_a_loop():
    """The other thread begins at another step on each rank, with a model that the main one has used."""
    first, second, given = mlp(), mlp(), batches()
    train(second)
    begin, steps = threading.Event(), iter(range(10**6))
    with ThreadPoolExecutor(2) as pool:
        pool.submit(begin.wait)  # with a second thread in the pool, the first does not wait for its turn
        other = pool.submit(lambda: begin.wait() and train(second, batches=given))
        own = train(first, epochs=20, before_step=lambda: next(steps) == 5 + 3 * RANK and begin.set())
    return joined(own, other.result())


@case
def whole_after_a_divided_forward_pass():
    model, (x, y) = mlp(), next(iter(loader()))
    loss = with_clipping(model, x, y)
    with ThreadPoolExecutor(2) as pool:
        meeting = threading.Barrier(2)
        list(
            pool.map(lambda trial: (meeting.wait(), train(*trial)), [(mlp(), None, batches()) for _ in "ab"])
        )
    loss.backward()
    gradients = {name: each.grad.clone() for name, each in model.named_parameters()}
    return joined(gradients, train(model, batches=[(x, y)]))


def train_in_child(model):
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(RANK)
    for x, y in batches():
        model.zero_grad()
        cross_entropy(model, x, y).backward()
        for parameter in model.parameters():
            parameter.data -= 0.1 * parameter.grad


def with_child(method):
    """The child changes the rank's weights through shared memory, and by other amounts on each rank."""
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    model = mlp()
    train(model)
    child = multiprocessing.get_context(method).Process(target=train_in_child, args=[model.share_memory()])
    child.start()
    child.join()
    assert child.exitcode == os.EX_OK
    return train(model)


@case
def whole_in_a_forked_child():
    return with_child("fork")


@case
def whole_in_a_spawned_child():
    return with_child("spawn")


if __name__ == "__main__":
    run_cases()
