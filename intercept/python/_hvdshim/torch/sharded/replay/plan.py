"""Turns a recording into a plan: a straight-line Python function of plain tensors."""

from __future__ import annotations

import math
from typing import Any, Callable, Iterator

import torch
from torch import Tensor

from _hvdshim import call_sites
from _hvdshim.native import c, refuse
from _hvdshim.step_state import job
from _hvdshim.torch import parameters
from _hvdshim.torch.sharded import operand_check
from _hvdshim.torch.sharded.context import now
from _hvdshim.torch.sharded.placement import Placement
from _hvdshim.torch.sharded.replay.guards import CONSTANTS, Guards, Unguardable
from _hvdshim.torch.sharded.replay.recorder import Recorder, Slot, Step, name_of, plain_of
from _hvdshim.torch.sharded.rules.pointwise import with_own_stream
from _hvdshim.torch.sharded.tensor import Sharded, Source, as_view, shard, wrap

SHORTCUT = "hvdshim inputs"  # key in an autograd node's metadata: where the search for leaves continues

Builder = Callable[[Any, Any, Any], Any]  # takes the inputs, the results, and the tensors made so far


def slots_in(value: Any) -> Iterator[Slot]:
    if type(value) is Slot:
        yield value
    elif isinstance(value, (tuple, list, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from slots_in(item)


def reshaped(name: str) -> None:
    refuse(
        f"the shape that {name} gives depends on the data, which the model called at "
        f"{call_sites.line()} hides"
    )


class Writer:
    """Writes the source of a plan's function. Every value but a literal goes into the function's globals."""

    def __init__(self, outside: dict[Slot, Tensor]) -> None:
        self.outside = outside
        self.scope: dict[str, Any] = {
            "__name__": __name__,
            **{f"t{slot.number}": tensor for slot, tensor in outside.items()},
        }

    def name(self, value: Any) -> str:
        name = f"k{len(self.scope)}"
        self.scope[name] = value
        return name

    def spell(self, value: Any, is_ours: bool) -> str:
        kind = type(value)
        if kind is Slot:
            return f"t{value.number}"
        if kind in (type(None), bool, int, str) or (kind is float and math.isfinite(value)):
            return repr(value)
        if kind is slice:
            return f"slice{self.spell((value.start, value.stop, value.step), is_ours)}"
        if kind is dict:
            items = "".join(f"{key!r}: {self.spell(item, is_ours)}, " for key, item in value.items())
            return "{" + items + "}"
        if kind is tuple or kind is list:
            items = "".join(f"{self.spell(item, is_ours)}, " for item in value)
            return f"({items})" if kind is tuple else f"[{items}]"
        is_constant = kind in CONSTANTS or kind is Placement or Guards.is_numpy_constant(value)
        if is_constant or (is_ours and callable(value)):
            return self.name(value)
        raise Unguardable(f"it passes a {kind.__name__} to an operation")

    def target(self, result: Any) -> str:
        if isinstance(result, (tuple, list)) and type(result) is not Slot:
            return "[" + "".join(f"{self.target(item)}, " for item in result) + "]"
        if result is not None and type(result) is not Slot:
            raise Unguardable("an operation returns more than tensors")
        return "_" if result is None else f"t{result.number}"

    def statement(self, step: Step, wraps: Callable[[Any], Any]) -> str:
        function, name = step.function, name_of(step.function)
        is_ours = hasattr(function, "is_primitive")
        words = [self.spell(value, is_ours) for value in step.args]
        words += [f"{key}={self.spell(value, is_ours)}" for key, value in step.kwargs.items()]
        if function.__name__ == "__get__":
            call = f"{words[0]}.{name}"
        elif name == "__getitem__":
            call = f"{words[0]}[{words[1]}]"
        elif name == "__setitem__":
            return f"{words[0]}[{words[1]}] = {words[2]}"
        elif getattr(Tensor, name, None) is function:
            call = f"{words[0]}.{name}({', '.join(words[1:])})"
        else:
            call = f"{self.name(wraps(function) if is_ours else function)}({', '.join(words)})"
        return f"{self.target(step.result)} = {call}"

    def function(self, inputs: int, steps: list[Step], results: list[Slot], wraps: Any) -> Any:
        """Compiles the steps. Each tensor is dropped after its last use, as in the module's own code."""
        needed, lines = {*results, *self.outside}, []
        for step in reversed(steps):
            ending = sorted(set(slots_in(step[1:4])) - needed)
            needed.update(ending)
            lines += [f"del t{slot.number}" for slot in ending]
            for slot, shape in zip(slots_in(step.result), step.shapes or ()):
                lines.append(
                    f"if t{slot.number}.shape != {shape}: {self.name(reshaped)}({name_of(step.function)!r})"
                )
            lines.append(self.statement(step, wraps))
        head = f"def replay({', '.join(f't{number}' for number in range(inputs))}):"
        source = "\n    ".join([head, *reversed(lines), f"return {self.spell(tuple(results), False)}"])
        exec(compile(source, "<replay>", "exec"), self.scope)
        return self.scope.pop("replay")


class Plan:
    def __init__(self, recorder: Recorder, guards: Guards, result: Any) -> None:
        self.guards, self.work, self.divided_work = guards, recorder.work, recorder.divided_work
        self.results: list[Slot] = []
        self.build = self.builder(result, recorder)
        self.result_count, self.reads = len(self.results), recorder.reads
        self.results += [slot for slot, _, _ in self.reads]
        self.factor, self.term = operand_check.combine(recorder.digests)
        guarded = set(map(id, guards.tensors))
        if not guarded.issuperset(map(id, recorder.outside.values())):
            raise Unguardable("it uses a tensor from elsewhere")
        if not guarded.isdisjoint(id(plain_of(tensor)) for tensor in recorder.inputs):
            raise Unguardable("an input is also part of its state")
        self.recording = len(recorder.inputs), recorder.steps, recorder.outside
        self.compiler, self.draws_shared = recorder.compiler, recorder.draws_shared
        self.run = self.compile()
        self.has_known_leaves = all(
            parameters.is_registered(tensor) for tensor in recorder.outside.values() if tensor.requires_grad
        )

    def compile(self) -> Any:
        inputs, steps, outside = self.recording
        if self.compiler is None:
            return Writer(outside).function(inputs, steps, self.results, lambda function: function)
        # Switching streams for each dropout would cut the graph into pieces.
        own = with_own_stream.__wrapped__  # type: ignore[attr-defined]
        devices = [step.args[1] for step in steps if step.function is own]
        is_joined = devices and not self.draws_shared
        if is_joined:
            steps = [
                Step(step.args[0], step.args[2], step.args[3], step.result) if step.function is own else step
                for step in steps
            ]
        compiled = self.compiler(Writer(outside).function(inputs, steps, self.results, torch._dynamo.disable))

        def run(*given: Tensor) -> Any:
            with job.set_for_now(nested=True):  # compiled graphs are modules too
                return own(compiled, devices[0], given, {}) if is_joined else compiled(*given)

        return run

    def builder(self, value: Any, recorder: Recorder) -> Builder:
        """Returns a function that rebuilds the call's result from a replay's tensors."""
        kind = type(value)
        if isinstance(value, Tensor):
            return self.tensor_builder(value, recorder)
        if kind in CONSTANTS:
            return lambda *_: value
        if kind is dict and all(type(key) in CONSTANTS for key in value):
            fields = {key: self.builder(item, recorder) for key, item in value.items()}
            return lambda *given: {key: build(*given) for key, build in fields.items()}
        if kind in (tuple, list) or (isinstance(value, tuple) and hasattr(kind, "_make")):
            items, make = [self.builder(item, recorder) for item in value], getattr(kind, "_make", kind)
            return lambda *given: make([build(*given) for build in items])
        raise Unguardable(f"it returns a {kind.__name__}")

    def tensor_builder(self, tensor: Any, recorder: Recorder) -> Builder:
        for number, given in enumerate(recorder.inputs):
            if given is tensor:
                return lambda inputs, *_: inputs[number]
        if vars(tensor):
            raise Unguardable("it sets an attribute of a tensor")
        at, key = len(self.results), id(tensor)
        self.results.append(recorder.slot_of(plain_of(tensor)))
        if type(tensor) is not Sharded:
            return lambda _, results, made: results[at]
        placement, shape, depth = tensor.placement, tensor.global_shape, tensor.depth
        is_mirrored = bool(tensor.mirrored)
        parent = tensor.source and self.tensor_builder(tensor.source.parent, recorder)
        way = tensor.source[1:] if tensor.source else ()

        def build(inputs: Any, results: Any, made: dict[int, Sharded]) -> Sharded:
            if key not in made:
                plain = results[at]
                made[key] = shard(plain, placement) if is_mirrored else wrap(plain, placement, shape)
                made[key].depth = depth
                if parent:
                    as_view(made[key], Source(parent(inputs, results, made), *way))
            return made[key]

        return build

    def replay(self, inputs: list[Tensor]) -> Any:
        if now.compiler is not None and self.compiler is None:
            self.compiler = now.compiler
            self.run = self.compile()
        plain = [plain_of(tensor) for tensor in inputs]
        edges = [tensor.grad_fn or tensor for tensor in plain if tensor.requires_grad]
        results = self.run(*plain)
        c.operands.digest = c.operands.digest * self.factor + self.term
        if self.reads:
            for tensor, (_, most, site) in zip(results[self.result_count :], self.reads):
                operand_check.read(tensor, most, site)
            results = results[: self.result_count]
        now.work += self.work
        now.divided_work += self.divided_work
        for result in results if self.has_known_leaves else ():
            node = result.grad_fn
            if node is not None and not any(node is edge for edge in edges):
                node.metadata[SHORTCUT] = edges
        return self.build(inputs, results, {})
