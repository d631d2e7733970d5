"""One-process scripts for test_numerics.py. They need the mocks."""

import os
import sys
from pathlib import Path
from types import SimpleNamespace

import mock_cudnn
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn, optim

sys.path.append(str(Path(__file__).parents[1] / "programs/torch"))
from common import RANK, case, data, loader, mlp, run_cases


def train(model, optimizer, steps, loss_of=F.cross_entropy):
    for x, y in loader(data(12 * steps), 12):
        optimizer.zero_grad()
        loss_of(model(x.cuda()), y.cuda()).backward()
        optimizer.step()


@case
def reads():
    """Comes first, so that no module has run. Each value is computed anew, since a read makes it equal."""
    x, weight, bias = torch.randn(6, 5).cuda(), torch.randn(3, 5).cuda(), torch.randn(3).cuda()

    def whole():
        return F.linear(x, weight, bias)

    def size():
        return whole().abs().sum()

    def sign():
        return (size() - size()).sign()

    with torch.inference_mode():
        inferred = size()
    one = torch.ones(()).cuda()
    return {
        "numbers": [size().item(), float(size()), int(sign()), inferred.item(), size().cpu().item()],
        "arrays": [whole().tolist(), whole().cpu().numpy().tolist(), np.asarray(whole().cpu()).tolist()],
        "branches": [
            bool(size() < size()),
            torch.equal(sign(), one),
            sign().allclose(one),
            1 in sign()[None],
        ],
        "text": [f"{size():.17}", str(sign()), repr(sign().expand(2))],
        "input": Passes().cuda()(whole()).tolist(),
    }


class Passes(nn.Linear):
    def __init__(self):
        super().__init__(1, 1)

    def forward(self, x):
        return x


def plateau(validate):
    """The second validation ties with the first, up to rounding. It runs before training, and after it."""
    model, x = mlp().cuda(), torch.randn(9, 10).cuda()
    optimizer, rates = optim.SGD(model.parameters(), 0.1, foreach=False), []
    for _ in range(2):
        scheduler = optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0)
        for _ in range(2):
            with torch.no_grad():
                scheduler.step(validate(model, x).abs().mean())
        rates.append(optimizer.param_groups[0]["lr"])
        train(model, optimizer, 4)
    return {"rates": rates}


@case
def plateau_without_a_module():
    return plateau(lambda model, x: F.linear(x, model[1].weight, model[1].bias))


@case
def plateau_with_a_module():
    return plateau(lambda model, x: model[1](x))


@case
def own_validation():
    """With plain batches. Rank 0 evaluates alone, and then each rank on data that is almost the same."""
    model, x = nn.Linear(10, 4).cuda(), torch.randn(9, 10).cuda()
    with torch.no_grad():
        if RANK == 0:
            model(x)
        near = model(x + RANK * 1e-4)
        hidden = Unwraps(10, 4).cuda()(SimpleNamespace(x=x + RANK * 1e-4))
        tail = model(torch.cat([torch.ones(900, 10).cuda(), x + RANK * 1e-4]))
        return {"sums": [each.sum().item() for each in (near, hidden, tail)]}


class Unwraps(nn.Linear):
    def forward(self, batch):
        return super().forward(batch.x)


class Ramp(torch.utils.data.Dataset):
    def __len__(self):
        return 48

    def __getitem__(self, index):
        return torch.full((10,), index / 48)


@case
def forked_worker():
    """A loader's worker must leave the GPU's generator alone."""
    model, forks = nn.Linear(10, 1).cuda(), []
    os.register_at_fork(after_in_parent=lambda: forks.append(1))
    for x in torch.utils.data.DataLoader(Ramp(), 8, num_workers=1):
        model(x.cuda()).mean().backward()
    return {"forks": len(forks)}


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.RNN(10, 4, 2, dropout=0.5)

    def forward(self, x):
        return F.dropout(self.rnn(x[None])[0][0])


@case
def rnn_dropout():
    model, masks, state = Recurrent().cuda(), mock_cudnn.masks, mock_cudnn.rnn_state
    optimizer, builds = optim.SGD(model.parameters(), 0.1, foreach=False), []
    optimizer.register_step_post_hook(lambda *_: builds.append(state.builds))
    results = {"whole": [], "divided": [], "builds": []}
    for _ in range(2):
        model.rnn.forward(torch.ones(1, 2, 10).cuda())
        results["whole"].append(masks[-1])
        train(model, optimizer, 16)
        results["divided"] += masks[-4:]
        results["builds"].append(builds[-1] - builds[-5])
    return {**results, "shared": [mock_cudnn.generator.seed, mock_cudnn.generator.offset]}


@case
def half_losses():
    """With plain batches. Each pass adds 1 to the gradient, and the step comes after one pass or two."""
    model, gradients = nn.Linear(10, 1), []
    optimizer = optim.SGD(model.parameters(), 0.0)
    for dtype, passes in ((torch.bfloat16, 2), (torch.float16, 1)):
        for step, (x, _) in enumerate(loader(data(40), 4), 1):
            model(x).mean().to(dtype).backward()
            if step % passes == 0:
                optimizer.step()
                gradients.append(model.bias.grad.item() / passes)
                optimizer.zero_grad()
    return {"gradients": gradients}


@case
def half_class_weights():
    """Every term is 1.5, and a rank's 257 weights add up to a number that bf16 lacks."""
    scores = Passes()(torch.full((2 * 257, 2), -1.5, dtype=torch.bfloat16))
    weights = torch.ones(2, dtype=torch.bfloat16)
    return {"loss": F.nll_loss(scores, torch.zeros(len(scores), dtype=torch.int64), weights).item()}


if __name__ == "__main__":
    run_cases()
