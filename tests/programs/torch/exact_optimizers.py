"""Cases for exact.py: optimizers, clipping and schedules."""

import copy
import itertools

import torch
import torch.nn.functional as F
from common import WIDE, Counted, case, data, loader, mlp, train
from torch import nn, optim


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
