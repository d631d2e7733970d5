"""Rules for matrix products."""

from __future__ import annotations

import string
from typing import Any

import torch
from torch import Tensor

from _hvdshim import call_sites
from _hvdshim.torch.sharded import collectives
from _hvdshim.torch.sharded.placement import at_dim
from _hvdshim.torch.sharded.rules.table import NAMES, broadcast, divided_along, leader, need, rule
from _hvdshim.torch.sharded.tensor import Sharded, fit, whole, wrap


def contract(function: Any, a: Sharded, b: Tensor) -> Tensor:
    """For a product that sums over the sharded dimension, as x.T @ x does."""
    need(b.dim() >= 2 and b.shape[-2] == a.shape[-1] and a.dtype in (torch.float32, torch.float64))
    part = function(a.rows, fit(b, at_dim(a.placement, b.dim() - 2)))
    return collectives.allreduce(part, call_sites.site())


@rule("matmul T.__matmul__ mm bmm")
def matmul(function: Any, args: Any, kwargs: Any) -> Any:
    need(len(args) == 2 and all(isinstance(each, Tensor) and each.layout == torch.strided for each in args))
    a, b = args
    need(a.dim() >= 2 and b.dim() >= 1)
    x = leader(args)
    placement, from_end = x.placement, x.dim() - x.placement.dim
    if from_end > 2 and b.dim() >= 2:
        length = x.global_shape[placement.dim]
        need(NAMES[function] != "bmm" or len(a) == len(b))
        rows = function(*(broadcast(value, placement, from_end, length) for value in args))
    elif x is a and from_end == 1:
        return contract(function, a, b)
    else:  # a's rows meet all of b, as in the scores of a contrastive loss
        placement = a.placement if x is a else divided_along(a, a.dim() - 2)
        from_end = a.dim() - placement.dim
        rows = function(fit(a, placement), whole(b))
        from_end -= b.dim() == 1
    return wrap(rows, at_dim(placement, rows.dim() - from_end))


@rule("addmm baddbmm")
def add_product(function: Any, args: Any, kwargs: Any) -> Any:
    need(len(args) == 3 and type(args[1]) is Sharded and args[1].placement.dim == 0)
    bias, a, b = args
    need(b.layout == torch.strided and (a.dim() == 2 or len(a) == len(b)))
    bias = broadcast(bias, a.placement, a.dim(), len(a))
    rows = function(bias, a.rows, whole(b) if a.dim() == 2 else fit(b, a.placement), **kwargs)
    return wrap(rows, a.placement)


def spell_out(equation: str, operands: Any) -> tuple[list[str], str]:
    """The labels of each operand and of the result, with letters in place of an ellipsis."""
    need(equation.count("->") == 1)
    left, result = equation.replace(" ", "").split("->")
    terms = left.split(",")
    need(len(terms) == len(operands))
    spare = "".join(letter for letter in string.ascii_letters if letter not in equation)
    widths = [tensor.dim() - len(term) + 3 if "..." in term else 0 for term, tensor in zip(terms, operands)]
    letters = spare[: max(0, *widths)]
    terms = [term.replace("...", letters[len(letters) - width :]) for term, width in zip(terms, widths)]
    need(all(len(term) == tensor.dim() for term, tensor in zip(terms, operands)))
    return terms, result.replace("...", letters)


@rule("torch.einsum")
def einsum(function: Any, args: Any, kwargs: Any) -> Any:
    need(isinstance(args[0], str) and len(args) > 1)
    operands = args[1] if isinstance(args[1], (tuple, list)) else args[1:]
    x, (terms, result) = leader(operands), spell_out(args[0], operands)
    label = next(term for term, tensor in zip(terms, operands) if tensor is x)[x.placement.dim]
    need(result.count(label) == 1 and all(term.count(label) <= 1 for term in terms))
    need(len(operands) > 1)  # with one operand, the result may be a view
    length = x.global_shape[x.placement.dim]
    parts = [
        broadcast(tensor, x.placement, len(term) - term.index(label), length)
        if label in term
        else whole(tensor)
        for term, tensor in zip(terms, operands)
    ]
    return wrap(function(args[0], *parts), at_dim(x.placement, result.index(label)))
