"""Batch norm on a GPU in each of its forms. As one process, it computes in float64 on the CPU instead."""

import contextlib
import ctypes
import os
import sys
from pathlib import Path

import torch
from torch import bfloat16, float16, float32, float64, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

sys.path.append(str(Path(__file__).parents[1] / "programs/torch"))
from common import RANK, Counted, record

ALONE, ON_MOCKS = "HVDSHIM_RANK" not in os.environ, "GPU_MOCKS" in os.environ
PLAIN = sys.argv[1:] == ["plain"]
DEVICE = "cpu" if ALONE else "cuda"
if ON_MOCKS and not ALONE:
    import mock_torch
if "ONE_GPU" in os.environ:  # NCCL takes the ranks for different hosts
    os.environ["NCCL_HOSTID"] = f"rank{RANK}"

ROWS, CHANNELS = 7, 3
ROUNDING = {float64: 1e-9, float32: 1e-4, float16: 1e-2, bfloat16: 5e-2}


class Model(nn.Module):
    def __init__(self, shape, dtype, state, arrange=lambda x: x, call=lambda norm, x: norm(x), **options):
        super().__init__()
        self.dtype, self.arrange, self.call, self.count = (
            float64 if ALONE else dtype,
            arrange,
            call,
            Counted(),
        )
        # Its gradient depends on all of the input's.
        self.scale = nn.Parameter(torch.rand(shape[-1], dtype=float64) + 0.5)
        self.shift = nn.Parameter(torch.rand(shape[-1], dtype=float64))
        self.norm = (nn.BatchNorm1d, nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)[len(shape) - 1](
            CHANNELS, momentum=0.9, **options
        )
        for weights in self.norm.parameters():
            nn.init.uniform_(weights, 0.5, 2)
        self.norm.to(float64 if ALONE else state)

    def forward(self, x):
        hidden = (self.count(x) * self.scale + x.square() * self.shift).to(self.dtype)
        return self.call(self.norm, self.arrange(hidden)).double()


def outcome(model, dtype, loss=None):
    found = {name: each.grad for name, each in model.named_parameters() if each.grad is not None}
    values = {**found, **dict(model.named_buffers()), **({} if loss is None else {"loss": loss})}
    values.pop("norm.num_batches_tracked", None)
    return {"values": values, "rows": Counted.rows, "rounding": ROUNDING[dtype]}


def backward(model, x, target, bounds, second_order=False):
    """With plain batches, `bounds` gives each rank's rows, and the ranks' gradients are averaged."""
    own, ranks = (slice(*bounds[RANK : RANK + 2]), len(bounds) - 1) if PLAIN else (slice(None), 1)
    loss = (model(x[own].to(DEVICE)) * target[own].to(DEVICE)).sum() * ranks
    if second_order:
        loss = torch.autograd.grad(loss, model.scale, create_graph=True)[0].square().sum()
    loss.backward()
    return None if PLAIN else loss


def run(shape, dtype=float64, state=None, bounds=(0, 1, 4, ROWS), second_order=False, change=None, **options):
    torch.manual_seed(0)
    Counted.rows = 0
    model = Model(shape, dtype, state or dtype, **options).to(DEVICE)
    if change:
        change(model)
    x, target = torch.randn(2, ROWS, *shape, dtype=float64)
    if PLAIN and len(bounds) - 1 == RANK:  # this rank ends before the others
        return {}
    return outcome(model, dtype, backward(model, x + 1, target / 8, bounds, second_order))


def in_format(memory_format):
    return lambda x: x.contiguous(memory_format=memory_format)


def checkpointed(norm, x):
    """train.py has the reentrant kind."""
    return checkpoint(norm, x, use_reentrant=False, preserve_rng_state=False)


def without_weight(model):
    model.norm.weight = None


def with_strided_weight(model):
    if not ALONE:  # the CPU's kernel ignores the strides
        model.norm.weight.data = model.norm.weight.data.repeat_interleave(2)[::2]


def with_fixed_input(model):
    model.scale.requires_grad = model.shift.requires_grad = False


def repeated_batch(device):
    """With plain batches, rank 1 runs out first. It repeats a batch, which must not count."""
    torch.manual_seed(0)
    Counted.rows = 0
    model = Model((CHANNELS, 4), float64, float64).to(device)
    x, target = torch.randn(2, 10, CHANNELS, 4, dtype=float64)
    own = ([0, 1, 6, 7], [2, 3], [4, 5, 8, 9])[RANK] if PLAIN else slice(None)
    batches = DataLoader(TensorDataset(x[own], target[own]), 2 if PLAIN else 6)
    for (rows, wanted), ranks in zip(batches, (3, 2)):
        ((model(rows.to(device)) * wanted.to(device)).sum() * (ranks if PLAIN else 1)).backward()
    return outcome(model, float64)


class Meter(TorchDispatchMode):
    """Counts the operators that compute on the GPU, and their results in float32 of an activation's size."""

    kernels = copies = 0

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        result = operator(*arguments, **(options or {}))
        first = result[0] if isinstance(result, (tuple, list)) and result else result
        if isinstance(first, torch.Tensor) and first.is_cuda and not operator.is_view:
            self.kernels += 1
            self.copies += first.dtype == float32 and first.dim() == 4
        return result

    def counts(self):
        found = {"kernels": self.kernels, "copies": self.copies} if PLAIN else {}
        if ON_MOCKS:
            found["reads"] = mock_torch.library.mock_torch_reads()
            found["collectives"] = ctypes.CDLL("libnccl.so.2").mock_collectives()
        return found


def cost_of_a_layer():
    """Passes 12 and 14 lie between two checks of the weights, and the second has one more layer. The types
    are those under autocast."""
    norms = nn.ModuleList(nn.BatchNorm2d(CHANNELS) for _ in range(2))
    model = Model((CHANNELS, 4, 4), bfloat16, float32, call=lambda _, x: stack(x))
    model.norm = norms
    model.to(DEVICE)
    x, costs = torch.randn(ROWS, CHANNELS, 4, 4, dtype=float64), []
    for step in range(15):
        stack = norms[0] if step < 13 else nn.Sequential(norms[0], norms[1])
        model.zero_grad()
        meter = Meter()
        with (
            meter if PLAIN else contextlib.nullcontext()
        ):  # a model in a dispatch mode gets no sharded tensors
            before = meter.counts()
            backward(model, x, x, (0, 1, 4, ROWS))
            costs.append({name: count - before[name] for name, count in meter.counts().items()})
    return {name: costs[14][name] - costs[12][name] for name in costs[0]}


IMAGE, LAST = (CHANNELS, 4, 5), in_format(torch.channels_last)
results = {} if ALONE else {"cost": cost_of_a_layer()}
results.update(
    float64=run(IMAGE),
    float32=run((CHANNELS, 5), float32),
    autocast=run(IMAGE, float16, float32),
    autocast_channels_last=run(IMAGE, bfloat16, float32, arrange=LAST),
    bfloat16=run(IMAGE, bfloat16),
    more_values_than_float16_can_count=run((CHANNELS, 100, 100), float16),
    bare=run((CHANNELS, 100, 100), float16, affine=False, track_running_stats=False),
    volumes=run((CHANNELS, 2, 2, 3), arrange=in_format(torch.channels_last_3d)),
    transposed=run((CHANNELS, 5), arrange=lambda x: x.transpose(1, 2).contiguous().transpose(1, 2)),
    one_value_and_no_eps=run((CHANNELS,), eps=1e-300 if ALONE else 0),
    only_a_bias=run(IMAGE, change=without_weight),
    strided_weight=run((CHANNELS,), change=with_strided_weight),
    fixed_input=run(IMAGE, change=with_fixed_input),
    first_rank_without_rows=run(IMAGE, float16, float32, bounds=(0, 0, 2, ROWS)),
    repeated_batch=repeated_batch(DEVICE),
    repeated_batch_on_the_cpu=repeated_batch("cpu"),
)
if not PLAIN:
    results["second_order"] = run(IMAGE, second_order=True)
    results["checkpointed"] = run(IMAGE, call=checkpointed)
results["last_rank_has_ended"] = run(IMAGE, bounds=(0, 3, ROWS))
record(results)
