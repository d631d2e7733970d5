"""torch.autograd.backward and grad. The program gives and gets true gradients, and autograd carries parts."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from _hvdshim import backward as passes
from _hvdshim import gradients, parameters, sites, tensors
from _hvdshim.backward import as_list
from _hvdshim.native import Pass, c, ok, ref, refuse
from _hvdshim.state import job, replace
from _hvdshim.torch import collectives, hooks, lockstep
from _hvdshim.torch.context import forbid_replay, now
from _hvdshim.torch.native.plan import SHORTCUT
from _hvdshim.torch.placement import cut
from _hvdshim.torch.sharded import Sharded, fit, mirror, whole, wrap

_summed: dict[int, Any] = {}  # the hooks of leaves that the reducer does not know, in this pass
_returning: list[bool] = []  # not empty in autograd.grad, which sums what it returns by itself


def is_ours(outputs: list[Any]) -> bool:
    """Not a pass that tracing makes. What has no graph is left to raise its error."""
    return bool(job.thread and outputs) and all(
        not isinstance(output, Tensor)
        or (output.requires_grad and (type(output) is Sharded or not tensors.is_stand_in(output)))
        for output in outputs
    )


def is_local() -> bool:
    """A data set's or a transform's own gradients need no other rank."""
    return job.nested and job.is_here()


def seeds(outputs: list[Any], given: Any, factor: float) -> tuple[list[Any], list[Any]]:
    """The plain tensors that a pass starts from, and this rank's parts of their gradients."""
    roots, parts, share = [], [], c.shards_seed() * factor
    for output, gradient in zip(outputs, [None] * len(outputs) if given is None else as_list(given)):
        if type(output) is Sharded and not output.mirrored and gradient is not None:
            part = fit(gradient, output.placement)
            roots.append(output.rows)
            parts.append(part if factor == 1 else part * factor)
            continue
        roots.append(mirror(output))
        if gradient is None:
            is_scalar = isinstance(output, Tensor) and output.numel() == 1
            parts.append(torch.full_like(roots[-1], share) if is_scalar else None)
        else:
            parts.append(whole(gradient) * share)
    return roots, parts


def leaves_of(roots: list[Any]) -> Iterator[Tensor]:
    """The replicated ones. Those that a replay has used are known to the reducer, and may be left out."""
    waiting = [getattr(root, "node", None) or root.grad_fn or root for root in roots]
    seen: dict[int, Any] = {}
    while waiting:
        node = waiting.pop()
        if node is None or id(node) in seen:
            continue
        seen[id(node)] = node
        if isinstance(node, Tensor):
            if not hasattr(node, "is_shard"):
                yield node
            continue
        edges = node.next_functions
        if not edges:
            waiting.append(getattr(node, "variable", None))
        elif SHORTCUT in node.metadata:
            waiting += node.metadata[SHORTCUT]
        else:
            waiting += [edge for edge, _ in edges]


def sum_gradient(site: int, gradient: Any) -> Any:
    return gradient if _returning or gradient is None else collectives.allreduce(gradient, site)


def sum_on_arrival(leaves: list[Tensor]) -> None:
    for leaf in leaves:
        if id(leaf) not in _summed:
            _summed[id(leaf)] = hooks.register_plain(leaf, functools.partial(sum_gradient, sites.site()))


@contextlib.contextmanager
def seeded() -> Iterator[None]:
    now.seed = c.shards_seed()
    try:
        yield
    finally:
        now.seed = 0.0
        while _summed:
            _summed.popitem()[1].remove()


def begin_pass(accumulates: bool) -> Pass:
    lockstep.meet()
    c.site_enter(sites.site())
    plan = passes.describe()
    plan.divided = now.divided
    ok(c.step_backward_sharded(ref(plan), accumulates))
    return plan


def end_pass(plan: Pass) -> None:
    lockstep.settle_buffers()
    ok(c.step_backward_end(ref(plan)))
    now.divided = now.has_batch = False
    job.passes += 1


def backward(
    original: Any,
    tensors: Any,
    grad_tensors: Any = None,
    retain_graph: Any = None,
    create_graph: bool = False,
    grad_variables: Any = None,
    inputs: Any = None,
    **kwargs: Any,
) -> None:
    outputs, given = as_list(tensors), grad_tensors if grad_variables is None else grad_variables
    forbid_replay("it runs backward")
    if not is_ours(outputs) or is_local():
        original(outputs, given, retain_graph, create_graph, inputs=inputs, **kwargs)
        return
    if inputs is not None:
        listed = (
            inputs.values()
            if isinstance(inputs, Mapping)
            else [inputs]
            if isinstance(inputs, Tensor)
            else inputs
        )
        inputs = [target for tensor in listed for target in hooks.targets_of(tensor)]
    run = functools.partial(
        original, retain_graph=retain_graph, create_graph=create_graph, inputs=inputs, **kwargs
    )
    if job.in_backward:  # of a reentrant checkpoint, for one
        roots, parts = seeds(outputs, given, 1)
        sum_on_arrival([leaf for leaf in leaves_of(roots) if not gradients.is_awaited(leaf)])
        run(roots, parts)
        return
    passes.join()
    leaves = list(leaves_of([hooks.unwrap(each)[0] for each in outputs]))
    parameters.adopt(leaf for leaf in leaves if isinstance(leaf, nn.Parameter))
    plan = begin_pass(not create_graph)
    roots, parts = seeds(outputs, given, plan.root)
    with seeded():
        if create_graph:  # the reducer's sums cannot be differentiated
            sum_on_arrival([*leaves, *parameters.trained()])
            with passes.in_backward():
                run(roots, parts)
        else:
            sum_on_arrival([leaf for leaf in leaves if not parameters.is_adopted(leaf)])
            with passes.exchanging(plan):
                run(roots, parts)
    end_pass(plan)
    hooks.run_deferred()


def true_gradient(tensor: Any, found: list[tuple[Any, Any]], site: int) -> Any:
    """From the gradients of the plain tensors that stand for it."""
    total = None
    for target, part in found:
        if part is None:
            continue
        if type(tensor) is not Sharded or target is tensor.whole:
            part = collectives.allreduce(part, site)
            part = cut(part, tensor.placement) if len(found) > 1 else part
        total = part if total is None else total + part
    has_rows = type(tensor) is Sharded and found[0][0] is not tensor.whole
    return wrap(total, tensor.placement) if has_rows and total is not None else total


def derive(original: Any, outputs: list[Any], wanted: list[Any], given: Any, options: Any) -> list[Any]:
    targets = [hooks.targets_of(tensor) for tensor in wanted]
    roots, parts = seeds(outputs, given, 1)
    if any(len(group) > 1 for group in targets):
        options = {**options, "allow_unused": True}
    _returning.append(True)
    try:
        with passes.in_backward():
            found = iter(original(roots, [target for group in targets for target in group], parts, **options))
    finally:
        _returning.pop()
    site = sites.site()
    with torch.set_grad_enabled(bool(options.get("create_graph"))):
        return [
            true_gradient(tensor, [(target, next(found)) for target in group], site)
            for tensor, group in zip(wanted, targets)
        ]


def derive_each(original: Any, outputs: list[Any], wanted: list[Any], given: Any, options: Any) -> list[Any]:
    """For is_grads_batched, since vmap cannot pass through a collective."""
    options = {**options, "is_grads_batched": False, "retain_graph": True}
    rounds = [derive(original, outputs, wanted, list(row), options) for row in zip(*as_list(given))]
    return [None if column[0] is None else torch.stack(column) for column in zip(*rounds)]


GRAD_OPTIONS = (
    "retain_graph",
    "create_graph",
    "only_inputs",
    "allow_unused",
    "is_grads_batched",
    "materialize_grads",
)


def grad(
    original: Any, outputs: Any, inputs: Any, grad_outputs: Any = None, *args: Any, **kwargs: Any
) -> Any:
    forbid_replay("it takes a gradient")
    if not is_ours(as_list(outputs)) or is_local():
        return original(outputs, inputs, grad_outputs, *args, **kwargs)
    if not job.is_here():
        refuse("the program takes gradients in another thread than the main one, which cannot be followed")
    options = {**dict(zip(GRAD_OPTIONS, args)), **kwargs}
    is_single = isinstance(inputs, Tensor) or hasattr(inputs, "output_nr")
    wanted = list(inputs.values()) if isinstance(inputs, Mapping) else [inputs] if is_single else list(inputs)
    trained = [tensor for tensor in wanted if type(tensor) is nn.Parameter]
    run = derive_each if options.get("is_grads_batched") else derive
    if job.in_backward:
        found = run(original, as_list(outputs), wanted, grad_outputs, options)
    else:
        lockstep.meet()
        parameters.adopt(trained)
        plan = begin_pass(False) if trained and not options.get("create_graph") else None
        with seeded():
            found = run(original, as_list(outputs), wanted, grad_outputs, options)
        if plan is not None:
            factor = plan.before_sum * plan.after_sum
            found = [each if each is None or factor == 1 else each * factor for each in found]
            passes.recent[:] = trained
            end_pass(plan)
    return dict(zip(inputs, found)) if isinstance(inputs, Mapping) else tuple(found)


def install() -> None:
    replace(torch.autograd, "backward", backward)
    replace(torch.autograd, "grad", grad)
