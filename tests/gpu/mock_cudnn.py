"""Adds to the mock of PyTorch's CUDA backend: products that round differently on each rank, a generator with
a seed and an offset, and the dropout state of cuDNN's RNNs."""

import ctypes
import itertools
import os
import random
import struct

import mock_torch
import torch

RANK = int(os.environ.get("HVDSHIM_RANK", 0))
kernels = torch.library.Library("aten", "IMPL")
products = itertools.count(1)
PID = os.getpid()


def is_forked():
    return os.getpid() != PID


def addmm(*operands, **options):
    """The same product comes out a little smaller each time on rank 0, and larger on the others."""
    exact = torch.addmm(*(operand.to("cpu") for operand in operands), **options)
    return (exact * (1 + (RANK or -1) * 1e-14 * next(products))).to("cuda")


class Philox(ctypes.Structure):
    """As in CUDAGeneratorImpl.cpp, every setter that Python has makes cuDNN build its state anew."""

    _fields_ = [("seed", ctypes.c_uint64), ("offset", ctypes.c_uint64), ("keeps_rnn_state", ctypes.c_bool)]
    device = torch.device("cuda", 0)
    _cdata = property(ctypes.addressof)

    def initial_seed(self):
        return self.seed

    def manual_seed(self, seed):
        self.seed, self.offset, self.keeps_rnn_state = seed, 0, False

    def get_state(self):
        if is_forked():  # the real one asks for the current device
            raise RuntimeError("CUDA error: initialization error")
        return torch.frombuffer(bytearray(struct.pack("QQ", self.seed, self.offset)), dtype=torch.uint8)

    def set_state(self, state):
        seed, offset = struct.unpack("QQ", ctypes.string_at(state.data_ptr(), 16))
        self.manual_seed(seed)
        self.offset = offset

    def draw(self):
        self.offset += 4
        return hash((self.seed, self.offset))


class RnnState:
    """As get_dropout_state in cudnn/RNN.cpp. A build reads its seed from the GPU, and so waits for it."""

    builds = 0
    is_in_use = False

    def draw(self):
        if not generator.keeps_rnn_state:
            generator.keeps_rnn_state = True
            self.stream, self.builds = random.Random(generator.draw()), self.builds + 1
        return self.stream.getrandbits(60)


generator, rnn_state = Philox.in_dll(mock_torch.library, "mock_philox"), RnnState()
masks = []  # the seed of each mask, since the shim would give a script rank 0's values of the mask itself


def native_dropout(given, chance, _):
    masks.append((rnn_state if rnn_state.is_in_use else generator).draw())
    kept = (torch.rand(given.shape, generator=torch.Generator().manual_seed(masks[-1])) > chance).to("cuda")
    return given * kept / (1 - chance), kept


def rnn_tanh(*arguments):
    """PyTorch's own kernel, whose dropout between the layers stands for cuDNN's."""
    rnn_state.is_in_use = True
    try:
        return torch.ops.aten.rnn_tanh.input._op_dk(
            torch._C.DispatchKey.CompositeImplicitAutograd, *arguments
        )
    finally:
        rnn_state.is_in_use = False


kernels.impl("addmm", addmm, "CUDA")
kernels.impl("native_dropout", native_dropout, "CUDA")
kernels.impl("rnn_tanh.input", rnn_tanh, "AutogradCUDA")
vars(torch.cuda).update(
    _is_in_bad_fork=is_forked, default_generators=(generator,), manual_seed_all=generator.manual_seed
)

# What waits for the first use of a GPU runs now, except PyTorch's own checks of the device.
for call, _ in torch.cuda._queued_calls:
    if not call.__module__.startswith("torch."):
        call()
