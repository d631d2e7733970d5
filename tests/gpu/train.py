"""One-process scripts that train on a GPU."""

import os
import sys
import threading
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset

sys.path.append(str(Path(__file__).parents[1] / "programs/torch"))
import common
from common import RANK, WIDE, Counted, case, data, loader, mlp, run_cases
from exact_models import Aliased, convolutions

ON_MOCKS = "GPU_MOCKS" in os.environ
if ON_MOCKS:
    import mock_torch
if "ONE_GPU" in os.environ:  # NCCL takes the ranks for different hosts
    os.environ["NCCL_HOSTID"] = f"rank{RANK}"
common.CASES.clear()


def train(model, optimizer=None, batches=None, loss_of=common.cross_entropy, **options):
    def on_gpu(model, x, y):
        return loss_of(model, x.cuda(), y.to("cuda", non_blocking=True))

    model.cuda()
    optimizer = optimizer or optim.SGD(model.parameters(), 0.02, momentum=0.9, foreach=False)
    return common.train(model, optimizer, batches or loader(data(250)), on_gpu, **options)


@case
def clipped_adam():
    model = mlp(nn.Linear(WIDE, WIDE), width=WIDE)
    adam = optim.Adam(model.parameters(), 0.01, foreach=False)
    return train(
        model, adam, before_step=lambda: nn.utils.clip_grad_norm_(model.parameters(), 0.3, foreach=False)
    )


@case
def batch_norm():
    images = TensorDataset(torch.randn(230, 3, 6, 6) + 2, torch.randint(4, (230,)))
    return train(convolutions(), batches=loader(images, 22))


class Rare(nn.Module):
    def __init__(self):
        super().__init__()
        norms = nn.Linear(10, 512), nn.BatchNorm1d(512), nn.Linear(512, WIDE), nn.BatchNorm1d(WIDE)
        self.first, self.last = nn.Sequential(Counted(), *norms), nn.Linear(WIDE, 4)
        self.rare = nn.Sequential(*(nn.Linear(WIDE, WIDE) for _ in range(3)))

    def forward(self, x):
        hidden, chosen = self.first(x), x[:, :1] > 1.8
        return self.last((hidden + chosen * self.rare(hidden) if chosen.any() else hidden).tanh())


@case
def unused_and_batch_norm():
    """A rank lacks the rare layers' gradients when batch norm needs a sum."""
    return train(Rare(), epochs=1)


class Kept(torch.Tensor):
    """As torchvision's do, it keeps its type in the calls of a table that was made at import."""

    CALLS = frozenset({torch.Tensor.to})

    @classmethod
    def __torch_function__(cls, function, types, arguments=(), options=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*arguments, **(options or {}))
        return result.as_subclass(cls) if function in cls.CALLS else result


@case
def subclasses_after_training():
    results = train(mlp(), epochs=1)
    nn.LazyLinear(3).to(torch.float32)
    return {**results, "kept": [type(torch.ones(2).as_subclass(Kept).to(torch.float32)) is Kept]}


@case
def aliased_gradients():
    return train(Aliased())


@case
def checkpoints():
    model = mlp(nn.Sequential(nn.Linear(WIDE, WIDE), nn.BatchNorm1d(WIDE), nn.Linear(WIDE, WIDE)), width=WIDE)

    def loss_of(model, x, y):
        hidden = model[:2](x)
        for _ in range(2):
            hidden = checkpoint(model[2], hidden, use_reentrant=True, preserve_rng_state=False)
        return F.cross_entropy(model[3:](hidden), y)

    return train(model, loss_of=loss_of)


@case
def losses():
    """Some slices have no label that counts."""
    weights = torch.tensor([0.0, 1, 2, 3]).cuda()

    def loss_of(model, x, y):
        out, rare = model(x), y.where(x[:, 0] > 1.2, -100)
        total = (
            F.cross_entropy(out, y, reduction="sum") / len(x) + F.mse_loss(out, x[:, :4]) + out.abs().mean()
        )
        return total + F.cross_entropy(out, y, weights, label_smoothing=0.1) + F.cross_entropy(out, rare)

    inputs, labels = data(240).tensors
    inputs[::24, 0] = 2
    return train(mlp(), batches=loader(TensorDataset(inputs, labels), shuffle=False), loss_of=loss_of)


class Halves(nn.Sequential):
    def cuda(self):
        self[2].cuda()
        self[3].cuda()

    def forward(self, x):
        return self[3](self[2](self[1](self[0](x.cpu())).cuda()))


@case
def partly_on_the_cpu():
    return train(Halves(Counted(), nn.Linear(10, 1000), nn.Linear(1000, 40), nn.Linear(40, 4)))


@case
def returned_gradients():
    model = mlp().cuda()
    for x, y in loader():
        loss = F.cross_entropy(model(x.cuda() / 2), y.cuda())
        for weights, gradient in zip(model.parameters(), torch.autograd.grad(loss, model.parameters())):
            weights.data.sub_(gradient, alpha=0.1)
    return model.state_dict()


EXACT = list(common.CASES)


@case
def large():
    """One gradient takes several buckets, and one is summed where it lies."""
    model = nn.Sequential(
        Counted(), nn.Linear(10, 2100), nn.Linear(2100, 2100), nn.Linear(2100, 300), nn.Linear(300, 4)
    )
    results = train(model, optim.SGD(model.parameters(), 0.01, foreach=False), loader(data(48), 12), epochs=1)
    return {name: values.flatten()[:: 1 + values.numel() // 500] for name, values in results.items()}


@case
def single_precision():
    torch.set_default_dtype(torch.float32)
    return clipped_adam()


@case
def dropout():
    masks, model = [], mlp(nn.Dropout())
    model[2].register_forward_hook(lambda layer, given, out: masks.append((out == 0).cpu().tolist()))
    train(model)
    return {
        "halves": [masks[1][0], masks[1][12]],
        "afterwards": F.dropout(torch.ones(64).cuda()),
        "weights": model[1].weight,
    }


@case
def own_loops():
    """For partition = off: rank 0 has the most batches."""
    model, size = mlp(nn.BatchNorm1d(16)).cuda(), int(os.environ.get("HVDSHIM_SIZE", 1))
    inputs, labels = data(80).tensors
    parts = [(inputs[at : at + 8], labels[at : at + 8]) for at in range(0, 80, 8)]
    if size == 1:
        parts = [[torch.cat(pair) for pair in zip(a, b)] for a, b in zip(parts[:4], parts[6:])] + parts[4:6]
    return train(model, batches=parts if size == 1 else [parts[:6], parts[6:]][RANK], epochs=1)


@case
def never_waits():
    """Counts what a step reads from the device, between two checks of the weights."""
    model = nn.Sequential(
        convolutions(), nn.Linear(4, WIDE), nn.Linear(WIDE, WIDE), nn.Linear(WIDE, 4)
    ).cuda()
    model[0][4], model[0][7] = nn.Identity(), nn.BatchNorm1d(8).cuda()
    optimizer, reads = optim.SGD(model.parameters(), 0.01, foreach=False), []
    for step, (x, y) in enumerate(
        loader(TensorDataset(torch.randn(192, 3, 6, 6), torch.randint(4, (192,))), 12)
    ):
        x, y = x.cuda() / 2 if step % 2 else x.cuda(), y.cuda()
        if not ON_MOCKS:
            torch.cuda.set_sync_debug_mode("error" if step >= 12 else "default")
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        reads.append(mock_torch.library.mock_torch_reads() if ON_MOCKS else 0)
        if not ON_MOCKS:
            torch.cuda.set_sync_debug_mode("default")
    return {"reads": [reads[-1] - reads[11]]}


@case
def dry_run_first():
    """The parameters are first seen on the CPU."""
    model, threads = mlp(), []
    x, y = next(iter(loader()))
    F.cross_entropy(model(x), y).backward()
    out = model.cuda()(x.cuda())
    out.register_hook(lambda _: threads.append(threading.current_thread()))
    out.sum().backward()
    return {"in_main_thread": [threads == [threading.main_thread()]]}


@case
def broken_network():
    model = mlp().cuda()
    train(model, epochs=1)
    Path(os.environ["MOCK_BREAK"]).touch()
    return train(model, epochs=10000)


if __name__ == "__main__":
    sys.argv[1:] = sys.argv[1:] or EXACT
    run_cases()
