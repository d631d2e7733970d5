"""Rules for PyTorch's loss functions: PyTorch's own kernel on the rows, and then one collective."""

from __future__ import annotations

import math
from typing import Any, Callable

import torch
from torch import Tensor
from torch.nn import _reduction

from _hvdshim import call_sites
from _hvdshim.torch.sharded import collectives
from _hvdshim.torch.sharded.placement import Placement, at_dim
from _hvdshim.torch.sharded.rules.reductions import HALVES
from _hvdshim.torch.sharded.rules.table import NAMES, broadcast, leader, need, replicated, rule
from _hvdshim.torch.sharded.tensor import fit, wrap


def take_reduction(kwargs: Any) -> tuple[str, dict[str, Any]]:
    options = dict(kwargs)
    how, legacy = options.pop("reduction"), (options.pop("size_average", None), options.pop("reduce", None))
    return how if legacy == (None, None) else _reduction.legacy_get_string(*legacy), options


def reduce(
    function: Any, parts: Any, options: Any, how: str, placement: Placement, count: Callable[[], Any]
) -> Tensor:
    """`placement` is that of the loss's terms. `count` returns this rank's part of a mean's divisor."""
    need(how in ("none", "sum", "mean"))
    if how == "none":
        return wrap(function(*parts, reduction="none", **options), placement)
    if parts[0].dtype in HALVES:  # a half-precision sum could overflow where the mean does not
        terms = function(*parts, reduction="none", **options)
        total, dtype = terms.sum(dtype=torch.float32), terms.dtype
    else:
        total, dtype = function(*parts, reduction="sum", **options), None
    site = call_sites.site()
    result = collectives.allreduce(total, site) if how == "sum" else collectives.mean(total, count(), site)
    return result if dtype is None else result.to(dtype)


@rule("F.mse_loss F.l1_loss F.smooth_l1_loss F.huber_loss F.kl_div F.poisson_nll_loss F.soft_margin_loss")
@rule(
    "F.binary_cross_entropy F.binary_cross_entropy_with_logits F.margin_ranking_loss F.hinge_embedding_loss"
)
def by_element(function: Any, args: Any, kwargs: Any) -> Any:
    x, name, (how, options) = leader(args), NAMES[function], take_reduction(kwargs)
    need(all(tensor.shape == x.shape for tensor in args) and x.numel() and not x.rows.is_complex())
    need(name.startswith("binary") or options.get("weight") is None)
    from_end, length = x.dim() - x.placement.dim, x.global_shape[x.placement.dim]
    options = {key: broadcast(value, x.placement, from_end, length) for key, value in options.items()}
    parts = [fit(tensor, x.placement) for tensor in args]
    if how == "batchmean" and name == "kl_div":
        return reduce(function, parts, options, "sum", x.placement, int) / len(x)
    return reduce(function, parts, options, how, x.placement, parts[0].numel)


@rule("F.cross_entropy F.nll_loss")
def by_class(function: Any, args: Any, kwargs: Any) -> Any:
    (scores, target), (how, options) = args, take_reduction(kwargs)
    need(scores.dim() > 1 and scores.numel())
    is_soft, shape = target.is_floating_point(), scores.shape
    need(target.shape == (shape if is_soft else (shape[0], *shape[2:])))
    x = leader(args)
    is_whole_shape = x.dim() == len(shape)
    need(not is_whole_shape or x.placement.dim != 1)
    of_terms = at_dim(x.placement, x.placement.dim - (is_whole_shape and x.placement.dim > 1))
    of_scores = at_dim(of_terms, of_terms.dim + (of_terms.dim > 0))
    parts = [fit(scores, of_scores), fit(target, of_scores if is_soft else of_terms)]
    options = replicated((), options)[1]

    def count() -> Any:
        if is_soft:
            return parts[0].numel() // shape[1]
        counted, weight = parts[1] != options["ignore_index"], options["weight"]
        weights = counted if weight is None else weight.take(parts[1].long() * counted) * counted
        return weights.sum(dtype=torch.float64)  # a sum of 16-bit weights would round

    need(options["weight"] is None or not options["weight"].requires_grad)
    return reduce(function, parts, options, how, of_terms, count)


@rule("F.multi_margin_loss F.multilabel_soft_margin_loss F.cosine_embedding_loss F.triplet_margin_loss")
def by_sample(function: Any, args: Any, kwargs: Any) -> Any:
    x, (how, options) = leader(args), take_reduction(kwargs)
    need(x.placement.dim == 0 and args[0].dim() == 2 and math.prod(args[0].shape))
    need(all(tensor.dim() in (1, 2) and len(tensor) == len(x) for tensor in args))
    need(args[1].dim() == 2 or NAMES[function] == "multi_margin_loss")
    need(NAMES[function] != "triplet_margin_loss" or args[2].dim() == 2)
    need(options.get("weight") is None or options["weight"].dim() == 1)
    parts = [fit(tensor, x.placement) for tensor in args]
    return reduce(function, parts, replicated((), options)[1], how, x.placement, parts[0].__len__)
