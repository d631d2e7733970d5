"""Scripts that use all of the mock's memory, which MOCK_MEMORY limits. The ranks connect only once, so each
case needs a job of its own."""

import ctypes
import os

import torch
from cuda_api import cu, cuda_library, made
from torch import nn
from train import RANK, case, data, loader, mlp, run_cases, train

SPARE_BYTES = 400 << 10  # for the small model's tensors, and less than NCCL needs
cuda_library.mock_allocated.restype = ctypes.c_size_t


def take_the_rest():
    free = int(os.environ["MOCK_MEMORY"]) - cuda_library.mock_allocated()
    return made(cu.MemAlloc_v2, max(free - SPARE_BYTES, 1))


class Greedy(nn.Module):
    """Stands for activations that fill the GPU in the first forward pass, and then stay in the cache."""

    taken = None

    def forward(self, x):
        if x.is_cuda and not self.taken:
            self.taken = take_the_rest()
        return x


@case
def after_filling_the_cache():
    model = mlp(Greedy()).cuda()
    cache = [take_the_rest()]
    torch.cuda.empty_cache = lambda: cache and cu.MemFree_v2(cache.pop())
    return train(model, batches=loader(data(48)), epochs=1)


@case
def moved_after_a_dry_run():
    """One rank alone has another model on its GPU for a while."""
    model, other = mlp(Greedy()), mlp()
    x, _ = next(iter(loader()))
    (model(x) + other(x)).sum().backward()
    if RANK == 1:
        other.cuda().cpu()
    model(x).sum().backward()
    return train(model, batches=loader(data(48)), epochs=1)


if __name__ == "__main__":
    run_cases()
