"""One-process scripts that choose among several GPUs."""

import ctypes
import os
import sys
import threading

import torch
import torch.nn.functional as F
from torch import nn, optim
from train import ON_MOCKS, case, common, data, loader, mlp, run_cases

if ON_MOCKS:
    import mock_devices  # noqa: F401

os.environ["CUDA_VISIBLE_DEVICES"] = os.environ["TWO_GPUS"]
HOME = 0 if ON_MOCKS else 1  # the mock keeps all tensors on cuda:0
BOTH = [HOME, 1 - HOME]
common.CASES.clear()


def train(model, loss_of=common.cross_entropy):
    def on_gpu(model, x, y):
        return loss_of(model, x.cuda(HOME), y.to(torch.device("cuda", HOME)))

    optimizer = optim.SGD(model.to(f"cuda:{HOME}").parameters(), 0.02, foreach=False)
    return common.train(model, optimizer, loader(data(85), 25), on_gpu, epochs=1)


@case
def batch_norm_in_chunks():
    return train(nn.DataParallel(mlp(nn.BatchNorm1d(16)), BOTH))


class WithLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.calls = mlp(), 1

    def forward(self, x, y):
        self.calls += 1  # is lost with the replica
        return F.cross_entropy(self.body(x), y) * self.calls


@case
def loss_of_each_chunk():
    return train(nn.DataParallel(WithLoss(), BOTH), lambda model, x, y: model(x, y=y).square().sum())


@case
def one_device():
    return train(nn.DataParallel(mlp(nn.BatchNorm1d(16)), [HOME]))


class Noise(nn.Module):
    def forward(self, x):
        return torch.native_dropout(torch.ones(1, 64, device=x.device), 0.5, True)[0]


def uuid_of(ordinal):
    uuid = (ctypes.c_ubyte * 16)()
    assert not ctypes.CDLL("libcuda.so.1").cuDeviceGetUuid_v2(uuid, ordinal)
    return list(uuid)


@case
def facts():
    torch.cuda.get_device_properties(1)
    torch.save(torch.ones(2), "ones.pt")
    loaded = torch.load("ones.pt", map_location="cuda:1") if not ON_MOCKS else None
    with torch.no_grad():
        noise = nn.DataParallel(Noise(), BOTH)(torch.ones(2).cuda(HOME)).cpu()
    return {
        "uuids": [uuid_of(0), uuid_of(1)],
        "loaded on": torch.serialization.validate_cuda_device("cuda:1") if ON_MOCKS else loaded.get_device(),
        "counted": [torch.cuda.device_count(), len(nn.DataParallel(nn.Identity()).device_ids)],
        "seeds": [generator.initial_seed() for generator in torch.cuda.default_generators[:2]],
        "replicas draw alike": noise[0].equal(noise[1]),  # as their GPUs have the same seed
    }


@case
def replicas_that_wait():
    class Meets(nn.Linear):
        def forward(self, x):
            barrier.wait()
            return super().forward(x)

    barrier = threading.Barrier(2)
    sys.modules["_hvdshim.torch.data_parallel"].LONGEST_WAIT = 0.1
    return train(nn.DataParallel(Meets(10, 4), BOTH))


if __name__ == "__main__":
    run_cases()
