"""Distributed programs for torchrun. Each rank saves what every case gives, to be compared with stock's."""

import contextlib
import json
import threading
from pathlib import Path

import torch
from torch import distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

INTEGERS = [torch.int8, torch.uint8, torch.int32, torch.int64, torch.int16, torch.bool]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128]
OPERATIONS = ["SUM", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR", "AVG"]
CASES = []


def case(function):
    CASES.append(function)
    return function


def numbers(*shape):
    """Small whole numbers, so that no order of summing rounds."""
    return torch.randint(-3, 4, shape).double()


@case
def every_type_and_operation():
    results = []
    for dtype in INTEGERS + FLOATS:
        for name in OPERATIONS:
            tensor = numbers(70).long().to(dtype)
            with contextlib.suppress(RuntimeError, ValueError, TypeError):  # Gloo has no such pair
                dist.all_reduce(tensor, getattr(dist.ReduceOp, name))
                results.append(tensor)
    assert len(results) > 40
    return results


@case
def sizes():
    tensors = [numbers(count).float() for count in (0, 1, 5000, 3_000_001)] + [numbers(700_003)]
    for tensor in tensors:
        dist.all_reduce(tensor)
    return [(tensor * torch.arange(len(tensor)).double()).sum() for tensor in tensors]


@case
def many_at_once_in_subgroups():
    pair = dist.new_group([0, 2])
    groups = [None, dist.new_group()] + [pair] * (RANK != 1)
    tensors, works = [], []
    for turn in range(200):
        for group in groups:
            tensors.append(numbers(1 + turn % 7 * 3000))
            works.append(dist.all_reduce(tensors[-1], group=group, async_op=True))
            if turn % 9 == 0:
                works.append(dist.broadcast(numbers(3), 0, group=group, async_op=True))
    for work in reversed(works):
        work.wait()
    return [tensor[-5:] for tensor in tensors]


@case
def groups_that_form_in_opposite_orders():
    groups, tensors = [dist.new_group(), dist.new_group()], [numbers(9), numbers(11)]
    threads = [
        threading.Thread(target=dist.all_reduce, args=(tensor,), kwargs={"group": group})
        for group, tensor in zip(groups, tensors)
    ]
    for thread in threads[:: -1 if RANK else 1]:
        thread.start()
    for thread in threads:
        thread.join()
    for group in groups:
        dist.destroy_process_group(group)
    return tensors


@case
def first_allreduce_while_the_store_is_busy():
    group, tensor = dist.new_group(), numbers(5)
    work = dist.all_reduce(tensor, group=group, async_op=True)
    if RANK:
        work.wait()
    dist.new_group()
    work.wait()
    return [tensor]


@case
def futures_that_reduce_again():
    def again(future):
        return dist.all_reduce(future.value()[0] + RANK, async_op=True).get_future().wait()[0]

    return [dist.all_reduce(numbers(50), async_op=True).get_future().then(again).wait()]


@case
def point_to_point_around_an_allreduce():
    tensor, message = numbers(100_000), numbers(4)
    if RANK == 1:
        dist.recv(message, 0)
    work = dist.all_reduce(tensor, async_op=True)
    if RANK == 0:
        dist.send(message, 1)
    work.wait()
    return [tensor[:9], message]


@case
def strided_sparse_coalesced_and_listed():
    whole, turned, sparse = numbers(6, 8), numbers(6, 8).t(), numbers(5, 4).relu().to_sparse()
    several, listed = [numbers(3), numbers(4, 2)], [numbers(6), numbers(6)]
    for tensor in (whole[:, ::2], turned, sparse):
        dist.all_reduce(tensor)
    dist.all_reduce_coalesced(several)
    dist.group.WORLD.allreduce(listed).wait()
    return [whole, turned, sparse.to_dense(), *several, *listed]


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = nn.Sequential(nn.Linear(20, 300), nn.Tanh(), nn.Linear(300, 300), nn.Tanh())
        self.heads = nn.ModuleList(nn.Linear(300, 3) for _ in range(3))

    def forward(self, x, heads):
        hidden = self.trunk(x)
        return sum(self.heads[head](hidden) for head in heads)


def build():
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        return Branches().double()


def train(model, steps=6, heads=lambda step: range(3), syncs=lambda step: True):
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    for step in range(steps):
        with contextlib.nullcontext() if syncs(step) else model.no_sync():
            model(torch.randn(8, 20).double(), heads(step)).square().mean().backward()
        if syncs(step):
            optimizer.step()
            optimizer.zero_grad()


def weights(model):
    return [parameter.flatten()[:50] for parameter in model.parameters()]


def ddp(hook=None, state=None, training=None, **options):
    model = DistributedDataParallel(build(), bucket_cap_mb=0.1, **options)
    if hook:
        model.register_comm_hook(state, hook)
    train(model, **training or {})
    return weights(model)


@case
def ddp_unused_parameters():
    return ddp(training={"heads": lambda step: [(step + RANK) % 2]}, find_unused_parameters=True)


@case
def ddp_no_sync_with_bucket_views():
    return ddp(training={"syncs": lambda step: step % 3 == 2}, gradient_as_bucket_view=True)


@case
def ddp_join():
    model = DistributedDataParallel(build(), bucket_cap_mb=0.1)
    with model.join():
        train(model, steps=3 + 2 * RANK)
    return weights(model)


@case
def ddp_own_hook():
    def greatest(state, bucket):
        work = dist.all_reduce(bucket.buffer(), dist.ReduceOp.MAX, async_op=True)
        return work.get_future().then(lambda future: future.value()[0] / 2)

    return ddp(greatest)


@case
def ddp_power_sgd():
    """One bucket: the hook reduces from its callbacks, which with several is a race under stock Gloo too."""
    model = DistributedDataParallel(build().trunk[:2])
    model.register_comm_hook(
        powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2), powerSGD_hook.powerSGD_hook
    )
    for _ in range(4):
        model(torch.randn(8, 20).double()).square().mean().backward()
    return [parameter.grad.flatten()[:50] for parameter in model.parameters()]


@case
def ddp_fp16_hook():
    return ddp(default_hooks.fp16_compress_hook)


@case
def fsdp():
    from torch.distributed import fsdp

    if not hasattr(fsdp, "fully_shard"):  # older ones need a GPU
        return []
    model, mesh = build(), dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),))
    for part in (model.trunk, model):
        fsdp.fully_shard(part, mesh=mesh)
    train(model)
    return [parameter.full_tensor().flatten()[:50] for parameter in model.parameters()]


def as_numbers(tensor):
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).double().flatten().tolist()


dist.init_process_group("gloo")
RANK = dist.get_rank()
torch.manual_seed(RANK + 1)
found = {run.__name__: [value for tensor in run() for value in as_numbers(tensor)] for run in CASES}
Path(f"results/{RANK}.json").write_text(json.dumps(found))
dist.barrier()
dist.destroy_process_group()
