"""PyTorch's own samples for its operators, on uneven shards and whole, forward and backward.

Operators that have a rule get many samples, and the others a few, for the gather behind the rules.
"""

import collections
import importlib.util
import itertools
import sys
import types
import unittest
import warnings

import torch
from common import record

from _hvdshim.torch.sharded import replica_sync
from _hvdshim.torch.sharded.placement import Placement, cut, even
from _hvdshim.torch.sharded.rules.table import NAMES
from _hvdshim.torch.sharded.tensor import Sharded, each_tensor, map_tensors, shard, whole, wrap

# PyTorch's samples import this package, but do not use it.
sys.modules.setdefault("expecttest", types.SimpleNamespace(TestCase=unittest.TestCase, ACCEPT=False))
if importlib.util.find_spec("packaging") is None:  # PyTorch 2.1 makes do with the one in setuptools
    sys.modules["packaging"] = importlib.import_module("pkg_resources").packaging
from torch.testing._internal import common_utils  # noqa: E402

# For each sample PyTorch searches the stack for a test case of its own, which would take half of the time.
common_utils.extract_test_fn = lambda: None
from torch.testing._internal.common_methods_invocations import op_db  # noqa: E402

RULED = {name.replace("linalg_", "") for name in NAMES.values()}
# Their results are not determined, or are read from memory outside the tensor.
LEFT_OUT = ("empty", "as_strided", "resize", "jiterator", "sparse", "_foreach")


def divide(tensor, dim, is_mirrored):
    placement = Placement(dim, 1, even(tensor.shape[dim]))
    return shard(tensor, placement) if is_mirrored else wrap(cut(tensor, placement).clone(), placement)


def compute(operator, sample, place, is_differentiable):
    """Results, inputs afterwards, and gradients. `place` gets each input and its number, and may shard it."""
    leaves, numbers = [], itertools.count()

    def prepare(tensor):
        if tensor.layout != torch.strided:
            return tensor
        leaf = tensor.detach().clone().requires_grad_(is_differentiable and tensor.requires_grad)
        leaves.extend([leaf] * leaf.requires_grad)
        return place(leaf.clone(), next(numbers))

    given = map_tensors(prepare, ([sample.input, *sample.args], sample.kwargs))
    torch.manual_seed(0)
    result = operator(*given[0], **given[1])
    stays_sharded = any(type(tensor) is Sharded for tensor in each_tensor(result))
    values = [whole(tensor) for tensor in each_tensor((result, given))]
    terms = [
        (value.real * torch.arange(value.numel()).view(value.shape).cos()).sum()
        for value in values
        if value.requires_grad and value.layout == torch.strided
    ]
    gradients = torch.autograd.grad(sum(terms), leaves, allow_unused=True) if terms else ()
    numbers = [] if isinstance(result, (torch.Tensor, tuple, list)) or result is None else [result]
    return [
        *numbers,
        *(value.detach() for value in (*values, *gradients) if value is not None),
    ], stays_sharded


def placings(sample):
    """Each input alone in each of its dimensions, and then all that have as many rows."""
    inputs = [
        each
        for each in each_tensor([sample.input, *sample.args, sample.kwargs])
        if each.layout == torch.strided
    ]
    turn = itertools.count()
    for number, tensor in enumerate(inputs[:3]):
        for dim in (dim for dim, length in enumerate(tensor.shape) if even(length) and tensor.numel()):
            mirrored = next(turn) % 4 == 3
            yield lambda each, at, n=number, d=dim, m=mirrored: divide(each, d, m) if at == n else each
            if number == 0 and len(inputs) > 1:
                rows = tensor.shape[dim : dim + 1]
                yield (
                    lambda each, _, d=dim, r=rows: (
                        divide(each, d, False) if each.shape[d : d + 1] == r else each
                    )
                )


def check(info, counts, faults):
    has_rule = info.name.rpartition(".")[2] in RULED
    torch.manual_seed(0)
    samples = itertools.islice(
        info.sample_inputs("cpu", torch.float64, requires_grad=info.supports_autograd), 150
    )
    samples = [sample for sample in samples if any(True for _ in placings(sample))]
    forms = [info.op, *filter(None, [info.method_variant, info.inplace_variant] * has_rule)]
    for at, sample in enumerate(samples[:: max(1, len(samples) // (SAMPLES if has_rule else 1))]):
        for operator in {0: forms}.get(at % 3, forms[:1]):
            try:
                expected = compute(operator, sample, lambda tensor, _: tensor, info.supports_autograd)[0]
            except (
                Exception
            ):  # such as a method with other arguments, or an operation that cannot be in place
                continue
            for place in placings(sample):
                counts["checks"] += 1
                try:
                    found, stays_sharded = compute(operator, sample, place, info.supports_autograd)
                    torch.testing.assert_close(found, expected, equal_nan=True, rtol=1e-6, atol=1e-6)
                    counts["sharded"] += stays_sharded
                except Exception as error:
                    shapes = map_tensors(
                        lambda each: tuple(each.shape), (sample.input, sample.args, sample.kwargs)
                    )
                    faults.setdefault(
                        info.name, f"{getattr(operator, '__name__', '')} {shapes}: {error!r}"[:600]
                    )
    counts["with a rule" if has_rule else "without"] += bool(samples)


SAMPLES = int(sys.argv[1])
warnings.simplefilter("ignore")
# torch.manual_seed also notes the stack for each kind of device, which takes a millisecond.
torch.manual_seed = torch.default_generator.manual_seed
replica_sync.meet()
counts, faults = collections.Counter(), {}
for info in op_db:
    is_wanted = info.name in sys.argv or not (sys.argv[2:] or any(word in info.name for word in LEFT_OUT))
    if is_wanted and torch.float64 in info.supported_dtypes("cpu"):
        check(info, counts, faults)
record({"counts": counts, "faults": faults})
