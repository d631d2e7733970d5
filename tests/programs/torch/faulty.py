"""Scripts that `distribute` must stop, or warn about."""

import os
import signal
import sys
import threading
import time

import torch
import torch.nn.functional as F
from common import RANK, cross_entropy, data, loader, mlp, train
from torch import nn, optim
from torch.utils.data import DataLoader

torch.manual_seed(0)
model = mlp()
optimizer = optim.SGD(model.parameters(), 0.1)


def at_step(number, action):
    steps = iter(range(1000))
    train(model, optimizer, before_step=lambda: action() if next(steps) == number else None)


def ddp():
    torch.distributed.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=0, world_size=1)
    train(nn.parallel.DistributedDataParallel(model))


def fsdp():
    from torch.distributed.fsdp import fully_shard

    train(fully_shard(model))


def mpi():
    __import__("mpi4py.MPI")


def functional():
    x, y = data().tensors
    gradients = torch.func.grad(
        lambda weights: F.cross_entropy(torch.func.functional_call(model, weights, x), y)
    )
    for parameter, gradient in zip(model.parameters(), gradients(dict(model.named_parameters())).values()):
        parameter.grad = gradient.detach()
    optimizer.step()


def thread():
    threading.Thread(target=plain).start()
    threading.Event().wait()


def step_in_backward():
    model[1].weight.register_post_accumulate_grad_hook(lambda _: optimizer.step())
    train(model)


def per_sample():
    for x, y in loader():
        shift = torch.zeros_like(x, requires_grad=True)
        inner = optim.SGD([shift], 1)
        cross_entropy(model, x + shift, y).backward()
        inner.step()


def other_device():
    train(model.to("meta"), loss_of=lambda model, x, y: model(x).sum())


def own_gradient():
    for x, _ in loader():
        model(x).backward(torch.ones(len(x), 4))


def drifting():
    at_step(5, lambda: model[1].weight.data.add_(RANK))


def rate_apart():
    at_step(5, lambda: optimizer.param_groups[0].update(lr=0.1 + RANK))


def shuffled_apart():
    train(model, batches=loader(generator=torch.Generator().manual_seed(os.getpid())))


def data_apart():
    torch.manual_seed(os.getpid())
    train(model, batches=loader(shuffle=False))


def leaving():
    at_step(5, lambda: RANK == 1 and sys.exit(0))


def raising():
    at_step(5, lambda: RANK == 1 and [][0])


def killed():
    at_step(5, lambda: RANK == 1 and os.kill(os.getpid(), signal.SIGKILL))


def never_training():
    RANK == 1 or train(model)


def fixed_size():
    train(model, loss_of=lambda model, x, y: cross_entropy(model, x.view(24, 10), y))


def no_loader():
    x, y = data().tensors
    train(
        model,
        batches=((x[chosen], y[chosen]) for chosen in (torch.randint(480, (24,)) for _ in range(40))),
        epochs=1,
    )


def flat_batches():
    def collate(samples):
        return torch.cat([x for x, _ in samples]), torch.stack([y for _, y in samples])

    train(
        model,
        batches=DataLoader(data(), 24, collate_fn=collate),
        loss_of=lambda model, x, y: cross_entropy(model, x.view(-1, 10), y),
    )


def scaling_the_loss():
    train(model, loss_of=lambda model, x, y: cross_entropy(model, x, y) * (1 + RANK))


def scaling_the_rows():
    train(model, loss_of=lambda model, x, y: cross_entropy(model, x * (1 + RANK), y))


def weighing_classes():
    x, y = next(iter(loader()))
    with torch.no_grad():
        print("finished", F.cross_entropy(model(x), y, torch.arange(4.0) + RANK))


class Shifted(nn.Linear):
    shift = torch.zeros(4)

    def forward(self, x):
        return super().forward(x) + self.shift * 2


def shifting_in_a_replay():
    steps = iter(range(1000))
    train(Shifted(10, 4), before_step=lambda: next(steps) == 9 and Shifted.shift.add_(RANK))


def reading_the_storage():
    output = model(data().tensors[0])
    with torch._C.DisableTorchFunction():
        output.untyped_storage().nbytes()


def reading_alone():
    def loss_of(model, x, y):
        out = model(x)
        if RANK == 0:
            print(out)
        return F.cross_entropy(out, y)

    train(model, loss_of=loss_of)


def reading_in_a_thread():
    x, _ = next(iter(loader()))
    thread = threading.Thread(target=x.tolist)
    thread.start()
    thread.join()


def reading_memory():
    output = model(data().tensors[0])
    with torch._C.DisableTorchFunction():
        output.data_ptr()


def old_backward_hook():
    nn.modules.module.register_module_backward_hook(print)


def hook_on_a_node():
    model(data().tensors[0]).grad_fn.register_hook(print)


def small_batches():
    train(model, batches=loader(data(40), 1), epochs=1)


def gathering_first():
    train(
        nn.Sequential(nn.Flatten(0), nn.Softmax(0), nn.Unflatten(0, (-1, 1, 10)), Turned(), mlp()),
        loss_of=lambda model, x, y: model(x).sum(),
    )


class Turned(nn.Module):
    def forward(self, x):
        return x.transpose(0, 1)


def inner_step():
    for x, y in loader():
        torch.autograd.grad(cross_entropy(model, x, y), model.parameters(), create_graph=True)[
            0
        ].sum().backward()


def interrupted():
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a test run in the background ignores it
    try:
        steps = iter(range(1000))
        train(
            model,
            before_step=lambda: next(steps) == 5 and RANK == 0 and os.killpg(0, signal.SIGINT),
            epochs=40,
        )
    except KeyboardInterrupt:
        with torch.no_grad():
            assert sum(len(model(x).tolist()) for x, _ in loader()) == 480
        print("saved")


def interrupted_in_backward():
    """Rank 1 is interrupted in the middle of a pass, while rank 0 waits for it at the end of that pass."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    steps = iter(range(1000))

    def interrupt(_):
        if next(steps) == 5 and RANK == 1:
            time.sleep(0.3)
            os.killpg(0, signal.SIGINT)
            time.sleep(60)

    model[1].weight.register_hook(interrupt)
    try:
        train(model, epochs=40)
    except KeyboardInterrupt:
        if not os.path.exists("model.pt"):
            torch.save(model.state_dict(), "model.pt")
        print("saved")


def plain():
    train(model)


with open("log.txt", "w") as log:
    log.write("buffered")
    globals()[sys.argv[1]]()
print("finished")
