"""The rules that say which operations can run on part of a dimension. A rule is asked about one dimension of
one input, and returns the matching dimensions of the other inputs and of the outputs."""

from __future__ import annotations

import math
import string
from typing import Any, Callable, NamedTuple, Optional, Sequence

import numpy as np

SUM = -1  # in place of an output's dimension: the ranks' outputs add up to the true one


class Operation(NamedTuple):
    type: str
    attr: Callable[[str], Any]
    shapes: Sequence[Any]  # of the whole inputs; None for an input with an unknown length
    constant: Callable[[int], Any]  # an input's value, or None


class Sharding(NamedTuple):
    inputs: dict[int, int]  # the split dimension of each sharded input; the others are whole
    outputs: Sequence[int]
    lengths: tuple[int, int] | None = None  # the input that is a shape, and its entry to split
    is_mean: bool = False
    whole: int = 0  # the length of the outputs' split dimension, if it differs from the inputs'


class NoRule(Exception):
    pass


Rule = Callable[[Operation, int, int], Optional[Sharding]]
RULES: dict[str, Rule] = {}


def rule(names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


def need(condition: Any) -> None:
    if not condition:
        raise NoRule


def shape_of(op: Operation, index: int) -> Any:
    need(op.shapes[index] is not None)
    return op.shapes[index]


def numbers(op: Operation, index: int) -> list[int]:
    value = op.constant(index)
    need(value is not None)
    return [int(number) for number in np.ravel(value)]


def axes_in(op: Operation, index: int, rank: int) -> list[int]:
    given = numbers(op, index)
    need(all(-rank <= axis < rank for axis in given))
    return [axis % rank for axis in given]


def find(op: Operation, index: int, dim: int, samples: int) -> Sharding | None:
    try:
        sharding = RULES[op.type](op, index, dim) if op.type in RULES else None
        if sharding is None or sharding.inputs.get(index) != dim:
            return None
        length = op.shapes[index][dim]
        need(all(shape_of(op, at)[its : its + 1] == (length,) for at, its in sharding.inputs.items()))
        need(sharding.whole % samples == 0)
        if sharding.lengths:
            need(numbers(op, sharding.lengths[0])[sharding.lengths[1]] in (sharding.whole or length, -1))
        return sharding
    except NoRule:
        return None


# ---- Elements


@rule(
    "Abs Acos Acosh Add AddN AddV2 Asin Asinh Atan Atan2 Atanh Cast Ceil ClipByValue Conj Cos "
    "Cosh Digamma Div DivNoNan Elu EluGrad Equal Erf Erfc Exp Expm1 Floor FloorDiv FloorMod Greater "
    "GreaterEqual Inv IsFinite IsInf IsNan LeakyRelu LeakyReluGrad Less LessEqual Lgamma Log Log1p "
    "LogicalAnd LogicalNot LogicalOr Maximum Minimum Mul MulNoNan Neg NotEqual OnesLike Pow RealDiv "
    "Reciprocal ReciprocalGrad Relu Relu6 Relu6Grad ReluGrad Rint Round Rsqrt RsqrtGrad SelectV2 Selu "
    "SeluGrad Sigmoid SigmoidGrad Sign Sin Sinh Softplus SoftplusGrad Softsign SoftsignGrad Sqrt "
    "SqrtGrad Square SquaredDifference Sub Tan Tanh TanhGrad Xdivy Xlog1py Xlogy ZerosLike"
)
def pointwise(op: Operation, index: int, dim: int) -> Sharding:
    shapes = [shape_of(op, at) for at in range(len(op.shapes))]
    back = len(shapes[index]) - dim
    inputs = {at: len(shape) - back for at, shape in enumerate(shapes) if shape[-back:][:1] not in ((), (1,))}
    return Sharding({at: its for at, its in inputs.items() if its >= 0}, [max(map(len, shapes)) - back])


@rule("Select")
def select(op: Operation, index: int, dim: int) -> Sharding | None:
    need(len(shape_of(op, 0)) in (0, len(shape_of(op, 1))))  # a vector condition would select whole rows
    return pointwise(op, index, dim)


@rule("BiasAdd BiasAddGrad")
def bias(op: Operation, index: int, dim: int) -> Sharding:
    need(dim != (1 if op.attr("data_format") == b"NCHW" else len(shape_of(op, 0)) - 1))
    return Sharding({0: dim}, [dim if op.type == "BiasAdd" else SUM])


# ---- Along other dimensions


@rule("Sum Mean Max Min Prod All Any EuclideanNorm ArgMax ArgMin")
def reduction(op: Operation, index: int, dim: int) -> Sharding:
    axes = set(axes_in(op, 1, len(shape_of(op, 0))))
    if dim in axes:
        need(op.type in ("Sum", "Mean"))
        return Sharding({0: dim}, [SUM], is_mean=op.type == "Mean")
    keeps = not op.type.startswith("Arg") and op.attr("keep_dims")
    return Sharding({0: dim}, [dim if keeps else dim - sum(axis < dim for axis in axes)])


@rule("Cumsum Cumprod ReverseV2")
def along_axis(op: Operation, index: int, dim: int) -> Sharding:
    need(dim not in axes_in(op, 1, len(shape_of(op, 0))))
    return Sharding({0: dim}, [dim])


@rule("Softmax LogSoftmax TopKV2")
def along_last(op: Operation, index: int, dim: int) -> Sharding:
    need(dim < len(shape_of(op, 0)) - 1)
    return Sharding({0: dim}, [dim, dim])


# ---- Shapes


@rule("Reshape")
def reshape(op: Operation, index: int, dim: int) -> Sharding:
    before, after = shape_of(op, 0), numbers(op, 1)
    given = abs(math.prod(after))
    need(given)
    after = [math.prod(before) // given if length < 0 else length for length in after]
    outer = math.prod(before[:dim])
    place = next((at for at, its in enumerate(after) if its > 1 and math.prod(after[:at]) == outer), None)
    if place is None:
        raise NoRule
    return Sharding({0: dim}, [place], (1, place), whole=after[place])


@rule("ExpandDims")
def expand_dims(op: Operation, index: int, dim: int) -> Sharding:
    return Sharding({0: dim}, [dim + (axes_in(op, 1, len(shape_of(op, 0)) + 1)[0] <= dim)])


@rule("Squeeze")
def squeeze(op: Operation, index: int, dim: int) -> Sharding:
    axes = {axis % len(shape_of(op, 0)) for axis in op.attr("squeeze_dims")}
    need(axes and dim not in axes)  # without axes, a rank with one row would lose that dimension
    return Sharding({0: dim}, [dim - sum(axis < dim for axis in axes)])


@rule("Transpose")
def transpose(op: Operation, index: int, dim: int) -> Sharding:
    order = axes_in(op, 1, len(shape_of(op, 0)))
    need(dim in order)
    return Sharding({0: dim}, [order.index(dim)])


@rule("BroadcastTo")
def broadcast_to(op: Operation, index: int, dim: int) -> Sharding:
    place = dim + len(numbers(op, 1)) - len(shape_of(op, 0))
    return Sharding({0: dim}, [place], (1, place))


@rule("Tile")
def tile(op: Operation, index: int, dim: int) -> Sharding:
    need(index == 0 and numbers(op, 1)[dim] == 1)
    return Sharding({0: dim}, [dim])


@rule("Pad PadV2 MirrorPad MirrorPadGrad")
def pad(op: Operation, index: int, dim: int) -> Sharding:
    need(not any(numbers(op, 1)[2 * dim : 2 * dim + 2]))
    return Sharding({0: dim}, [dim])


@rule("ConcatV2")
def concat(op: Operation, index: int, dim: int) -> Sharding:
    count = len(op.shapes) - 1
    need(dim not in axes_in(op, count, len(op.shapes[index])))
    return Sharding(dict.fromkeys(range(count), dim), [dim])


@rule("Pack")
def pack(op: Operation, index: int, dim: int) -> Sharding:
    axis = op.attr("axis") % (len(op.shapes[index]) + 1)
    return Sharding(dict.fromkeys(range(len(op.shapes)), dim), [dim + (axis <= dim)])


@rule("Unpack")
def unpack(op: Operation, index: int, dim: int) -> Sharding:
    axis = op.attr("axis") % len(op.shapes[0])
    need(axis != dim)
    return Sharding({0: dim}, [dim - (axis < dim)] * op.attr("num"))


@rule("Split SplitV")
def split(op: Operation, index: int, dim: int) -> Sharding:
    value, axis = (1, 0) if op.type == "Split" else (0, 2)
    need(dim not in axes_in(op, axis, len(shape_of(op, value))))
    return Sharding({value: dim}, [dim] * op.attr("num_split"))


@rule("Slice")
def slice_(op: Operation, index: int, dim: int) -> Sharding:
    need(index == 0 and numbers(op, 1)[dim] == 0)
    return Sharding({0: dim}, [dim], (2, dim))


def untouched(op: Operation, rank: int) -> dict[int, int]:
    """The dimensions that a strided slice takes as `:`, and where its output has them."""
    strides = numbers(op, 3)

    def has(mask: str, at: int) -> bool:
        return bool(op.attr(f"{mask}_mask") >> at & 1)

    named = sum(not (has("ellipsis", at) or has("new_axis", at)) for at in range(len(strides)))
    found, source, target = {}, 0, 0
    for at, stride in enumerate(strides):
        if has("ellipsis", at):
            found.update({source + step: target + step for step in range(rank - named)})
            source, target = source + rank - named, target + rank - named
        elif has("new_axis", at):
            target += 1
        elif has("shrink_axis", at):
            source += 1
        else:
            if stride == 1 and has("begin", at) and has("end", at):
                found[source] = target
            source, target = source + 1, target + 1
    return {**found, **{source + step: target + step for step in range(rank - source)}}


@rule("StridedSlice")
def strided_slice(op: Operation, index: int, dim: int) -> Sharding | None:
    places = untouched(op, len(shape_of(op, 0)))
    return Sharding({0: dim}, [places[dim]]) if dim in places else None


@rule("StridedSliceGrad")
def strided_slice_gradient(op: Operation, index: int, dim: int) -> Sharding | None:
    places = {target: source for source, target in untouched(op, len(numbers(op, 0))).items()}
    return Sharding({4: dim}, [places[dim]], (0, places[dim])) if dim in places else None


# ---- Indices


@rule("OneHot")
def one_hot(op: Operation, index: int, dim: int) -> Sharding:
    return Sharding({0: dim}, [dim + (0 <= op.attr("axis") <= dim)])


@rule("GatherV2 ResourceGather")
def gather(op: Operation, index: int, dim: int) -> Sharding:
    shared, in_variable = op.attr("batch_dims"), op.type == "ResourceGather"
    axis = 0 if in_variable else axes_in(op, 2, len(shape_of(op, 0)))[0]
    need(shared == 0 or (shared > 0 and not in_variable))
    if dim < shared:
        return Sharding({0: dim, 1: dim}, [dim])
    if index == 1:
        return Sharding({1: dim}, [axis + dim - shared])
    need(dim != axis)
    return Sharding({0: dim}, [dim if dim < axis else dim + len(shape_of(op, 1)) - shared - 1])


# ---- Products


def contract(op: Operation, terms: Sequence[str], result: str, index: int, dim: int) -> Sharding:
    """The rule for an einsum of `terms`. Capital letters are dimensions that may be broadcast."""
    need(all(len(set(term)) == len(term) == len(shape_of(op, at)) for at, term in enumerate(terms)))
    label = terms[index][dim]
    inputs = {at: term.index(label) for at, term in enumerate(terms) if label in term}
    inputs = {at: its for at, its in inputs.items() if op.shapes[at][its] != 1 or not label.isupper()}
    return Sharding(inputs, [result.index(label) if label in result else SUM])


def leading(count: int) -> str:
    return string.ascii_uppercase[: max(count, 0)][::-1]


@rule("MatMul BatchMatMul BatchMatMulV2 BatchMatMulV3")
def matmul(op: Operation, index: int, dim: int) -> Sharding:
    flags = ("transpose_a", "transpose_b") if op.type == "MatMul" else ("adj_x", "adj_y")
    counts = [len(shape_of(op, at)) - 2 for at in range(2)]
    terms = [
        leading(count) + (pair[::-1] if op.attr(flag) else pair)
        for count, pair, flag in zip(counts, ("mk", "kn"), flags)
    ]
    return contract(op, terms, leading(max(counts)) + "mn", index, dim)


@rule("Einsum")
def einsum(op: Operation, index: int, dim: int) -> Sharding:
    equation = op.attr("equation").decode()
    letters = sorted(set(filter(str.isalpha, equation)))
    need(len(letters) <= len(string.ascii_lowercase))
    equation = equation.translate(dict(zip(map(ord, letters), string.ascii_lowercase)))
    given, result = equation.split("->")
    named = given.split(",")
    counts = [len(shape_of(op, at)) - len(term.replace("...", "")) for at, term in enumerate(named)]
    terms = [term.replace("...", leading(count)) for term, count in zip(named, counts)]
    need(len(set(letters := result.replace("...", ""))) == len(letters))
    return contract(op, terms, result.replace("...", leading(max(counts))), index, dim)


# ---- Layers whose first dimension counts the samples. In a signature, an input is r for rows, s for a shape
# that begins with the batch size, or - for anything else. An output is r, or + for a sum over the samples.

LAYERS = {
    "r-:r": "Conv2D Conv3D DepthwiseConv2dNative ResizeBilinear ResizeBicubic ResizeNearestNeighbor "
    "ResizeNearestNeighborGrad",
    "s-r:r": "Conv2DBackpropInput Conv3DBackpropInputV2 DepthwiseConv2dNativeBackpropInput",
    "r-r:+": "Conv2DBackpropFilter Conv3DBackpropFilterV2 DepthwiseConv2dNativeBackpropFilter",
    "r:r": "MaxPool MaxPool3D AvgPool AvgPool3D LRN DepthToSpace SpaceToDepth",
    "rrr:r": "MaxPoolGrad MaxPool3DGrad MaxPoolGradGrad LRNGrad",
    "sr:r": "AvgPoolGrad AvgPool3DGrad",
    "rr:r": "ResizeBilinearGrad ResizeBicubicGrad",
    "rr-:r": "InTopKV2",
    "rr:rr": "SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits",
}
SIGNATURES = {name: signature.split(":") for signature, names in LAYERS.items() for name in names.split()}


@rule(" ".join(SIGNATURES))
def layer(op: Operation, index: int, dim: int) -> Sharding:
    inputs, outputs = SIGNATURES[op.type]
    need(len(inputs) == len(op.shapes))
    if "Pool" in op.type:
        need(op.attr("ksize")[0] == op.attr("strides")[0] == 1)
    if op.type.startswith("Softmax"):  # this operation broadcasts its inputs
        need(len(shape_of(op, 0)) == len(shape_of(op, 1)) == 2)
    lengths = (inputs.index("s"), 0) if "s" in inputs else None
    need(not lengths or len(numbers(op, lengths[0])) > 2)  # a pair holds only height and width
    rows = {at: 0 for at, kind in enumerate(inputs) if kind == "r"}
    return Sharding(rows, [0 if kind == "r" else SUM for kind in outputs], lengths)


# The operations that are worth dividing even if their inputs are whole, each with the input to cut.
HEAVY = {
    **dict.fromkeys(("MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3", "Einsum"), 0),
    **{name: inputs.index("r") for name, (inputs, _) in SIGNATURES.items() if "Conv" in name},
}
