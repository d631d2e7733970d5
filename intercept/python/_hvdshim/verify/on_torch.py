"""For `verify` on PyTorch and Keras: records the models that a backward pass has given gradients."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from _hvdshim import verify
from _hvdshim.native import Array, c, ref
from _hvdshim.patching import replace
from _hvdshim.step_state import job
from _hvdshim.torch import tensors
from _hvdshim.torch.tensors import graph_leaves, tensors_in
from _hvdshim.verify import BUFFER, GRADIENT, WEIGHT, differentiate, name_of, step

KERAS_PREFIX = "_torch_params."  # followed by the Keras variable's path

# These keep the order of creation, which is the same in every run.
_modules: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
_optimized: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
_has_news = False


def note(table: Any, item: Any) -> None:
    global _has_news
    _has_news = True
    table[id(item)] = item


def create_module(original: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> None:
    original(module, *args, **kwargs)
    note(_modules, module)


def add_param_group(original: Any, optimizer: Any, *args: Any, **kwargs: Any) -> None:
    original(optimizer, *args, **kwargs)
    for tensor in optimizer.param_groups[-1]["params"]:
        note(_optimized, tensor)


def outermost_modules() -> list[nn.Module]:
    global _has_news
    if _has_news:
        gc.collect()  # otherwise a model that the program has dropped might be recorded in one run only
        _has_news = False
    modules = list(_modules.values())
    inner = {id(child) for module in modules for child in nn.Module.children(module)}
    return [module for module in modules if id(module) not in inner]


def find_state(gradient_of: Any, leaves: Iterable[Tensor]) -> list[tuple[str, int, Tensor]]:
    found = []
    for module in outermost_modules():
        parameters = list(nn.Module.named_parameters(module))
        if any(gradient_of(tensor) is not None for _, tensor in parameters):
            found += [(name.rpartition(KERAS_PREFIX)[2], WEIGHT, tensor) for name, tensor in parameters]
            found += [(name, BUFFER, tensor) for name, tensor in nn.Module.named_buffers(module)]
    loose = [tensor for tensor in list(_optimized.values()) if gradient_of(tensor) is not None]
    if not (found or loose or _modules or _optimized):  # the program updates plain tensors by hand
        loose = sorted(leaves, key=lambda tensor: tuple(tensor.shape))
    return found + [(f"tensor {list(tensor.shape)}", WEIGHT, tensor) for tensor in loose]


def add(name: bytes, kind: int, tensor: Any) -> None:
    if tensor is None or nn.parameter.is_lazy(tensor) or tensor.is_meta or tensor.is_quantized:
        return
    if hasattr(tensor, "placement"):  # it has a row for each sample, and so is sharded
        from _hvdshim.torch.sharded.tensor import whole

        tensor = whole(tensor)
    dense = tensor.detach().to_dense().cpu().resolve_conj().contiguous()
    dense = dense if dense.dtype in tensors.TYPES else dense.double()
    c.recorder_add(name, kind, ref(Array(dense.data_ptr(), dense.numel(), tensors.TYPES[dense.dtype])))


def record(gradient_of: Any, leaves: Iterable[Tensor]) -> None:
    with step(), torch.no_grad():
        done = set()
        for name, kind, tensor in find_state(gradient_of, leaves):
            if id(tensor) not in done:
                done.add(id(tensor))
                add(name_of(tensor, name), kind, tensor)
                add(name_of(tensor, name), GRADIENT, gradient_of(tensor) if kind == WEIGHT else None)


def is_step(outputs: Any) -> bool:
    """False for a nested pass and for a traced one."""
    is_transformed = torch._C._functorch.peek_interpreter_stack() is not None
    return job.is_here() and not (verify.depth or is_transformed or tensors.has_fake(tensors_in(outputs)))


def accumulated(tensor: Tensor) -> Any:
    return tensor.grad if tensor.is_leaf else None


def backward(original: Any, tensors: Any, *args: Any, **kwargs: Any) -> None:
    differentiate(original, tensors, *args, **kwargs)
    if is_step(tensors):
        leaves = graph_leaves(tensors_in(tensors))
        record(accumulated, (leaf for leaf in leaves if not hasattr(leaf, "is_shard")))


def grad(original: Any, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
    inputs = list(inputs) if isinstance(inputs, Iterator) else inputs
    result = differentiate(original, outputs, inputs, *args, **kwargs)
    wanted = list(tensors_in(inputs))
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
