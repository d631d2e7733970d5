"""PyTorch, and Keras on it: records the models that a pass has given gradients."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from _hvdshim import randomness, rank, tensors
from _hvdshim.native import Array, c, ref
from _hvdshim.state import forgetting, job, replace
from _hvdshim.verify import BUFFER, GRADIENT, WEIGHT, step, unique

KERAS_PREFIX = "_torch_params."  # what follows is the variable's path

# In the order in which the program has made them, which is the same in every run.
_modules: dict[int, weakref.ref[nn.Module]] = {}
_optimized: dict[int, weakref.ref[Tensor]] = {}
_names: dict[int, tuple[weakref.ref[Tensor], bytes]] = {}
_has_news = False
_depth = 0


def attach_alone() -> None:
    """In place of the adapter."""
    rank.claim(f"PyTorch {torch.__version__}")
    randomness.seed_torch(torch)


def note(table: dict[int, Any], item: Any) -> None:
    global _has_news
    _has_news = True
    table[id(item)] = forgetting(table, item)


def alive(table: dict[int, Any]) -> list[Any]:
    return [item for reference in list(table.values()) if (item := reference()) is not None]


def create_module(original: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> None:
    original(module, *args, **kwargs)
    note(_modules, module)


def add_param_group(original: Any, optimizer: Any, *args: Any, **kwargs: Any) -> None:
    original(optimizer, *args, **kwargs)
    for tensor in optimizer.param_groups[-1]["params"]:
        note(_optimized, tensor)


def leaves_of(outputs: Any) -> Iterator[Tensor]:
    waiting = [output.grad_fn for output in tensors.tensors_in(outputs)]
    seen = set()
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [edge for edge, _ in node.next_functions]
            if hasattr(node, "variable"):
                yield node.variable


def outermost_modules() -> list[nn.Module]:
    global _has_news
    if _has_news:
        gc.collect()  # or a model that the program has dropped would be there in one run only
        _has_news = False
    modules = alive(_modules)
    inner = {id(child) for module in modules for child in nn.Module.children(module)}
    return [module for module in modules if id(module) not in inner]


def find_state(gradient_of: Any, leaves: Iterable[Tensor]) -> list[tuple[str, int, Tensor]]:
    found = []
    for module in outermost_modules():
        parameters = list(nn.Module.named_parameters(module))
        if any(gradient_of(tensor) is not None for _, tensor in parameters):
            found += [(name.rpartition(KERAS_PREFIX)[2], WEIGHT, tensor) for name, tensor in parameters]
            found += [(name, BUFFER, tensor) for name, tensor in nn.Module.named_buffers(module)]
    loose = [tensor for tensor in alive(_optimized) if gradient_of(tensor) is not None]
    if not (found or loose or _modules or _optimized):  # the program updates plain tensors by hand
        loose = sorted(leaves, key=lambda tensor: tuple(tensor.shape))
    return found + [(f"tensor {list(tensor.shape)}", WEIGHT, tensor) for tensor in loose]


def add(name: bytes, kind: int, tensor: Any) -> None:
    if tensor is None or nn.parameter.is_lazy(tensor) or tensor.is_meta or tensor.is_quantized:
        return
    if hasattr(tensor, "placement"):  # it has a row for each sample, and so is sharded
        from _hvdshim.torch.sharded import whole

        tensor = whole(tensor)
    dense = tensor.detach().to_dense().cpu().resolve_conj().contiguous()
    dense = dense if dense.dtype in tensors.TYPES else dense.double()
    c.recorder_add(name, kind, ref(Array(dense.data_ptr(), dense.numel(), tensors.TYPES[dense.dtype])))


def record(gradient_of: Any, leaves: Iterable[Tensor]) -> None:
    with step(), torch.no_grad():
        done = set()
        for name, kind, tensor in find_state(gradient_of, leaves):
            if id(tensor) in done:
                continue
            done.add(id(tensor))
            if id(tensor) not in _names:
                _names[id(tensor)] = forgetting(_names, tensor), unique(name)
            add(_names[id(tensor)][1], kind, tensor)
            add(_names[id(tensor)][1], GRADIENT, gradient_of(tensor) if kind == WEIGHT else None)


def is_step(outputs: Any) -> bool:
    """Not a pass inside another, or one that tracing makes."""
    is_traced = torch._C._functorch.peek_interpreter_stack() is not None or any(
        tensors.is_stand_in(output) and not hasattr(output, "placement")
        for output in tensors.tensors_in(outputs)
    )
    return job.is_here() and not _depth and not is_traced


def differentiate(original: Any, *args: Any, **kwargs: Any) -> Any:
    global _depth
    _depth += 1
    try:
        return original(*args, **kwargs)
    finally:
        _depth -= 1


def accumulated(tensor: Tensor) -> Any:
    return tensor.grad if tensor.is_leaf else None


def backward(original: Any, tensors: Any, *args: Any, **kwargs: Any) -> None:
    differentiate(original, tensors, *args, **kwargs)
    if is_step(tensors):
        record(accumulated, (leaf for leaf in leaves_of(tensors) if not hasattr(leaf, "is_shard")))


def grad(original: Any, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
    inputs = list(inputs) if isinstance(inputs, Iterator) else inputs
    result = differentiate(original, outputs, inputs, *args, **kwargs)
    wanted = list(tensors.tensors_in(inputs))
    by_hand = not (_modules or _optimized)
    trained = [
        tensor
        for tensor in wanted
        if isinstance(tensor, nn.Parameter) or id(tensor) in _optimized or (by_hand and tensor.is_leaf)
    ]
    if trained and is_step(outputs):
        gradients = dict(zip(map(id, wanted), result.values() if isinstance(result, Mapping) else result))
        record(lambda tensor: gradients.get(id(tensor)), trained)
    return result


def install() -> None:
    replace(nn.Module, "__init__", create_module)
    replace(nn.Module, "__setstate__", create_module)
    replace(torch.optim.Optimizer, "add_param_group", add_param_group)
    replace(torch.autograd, "backward", backward)
    replace(torch.autograd, "grad", grad)
