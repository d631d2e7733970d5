"""Reads the definitions of TensorFlow's functions."""

from __future__ import annotations

import contextlib
import functools
import itertools
from typing import Any, Iterator

import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.framework import op_def_registry

from _hvdshim import sites
from _hvdshim.tensorflow.rules import HEAVY

MARK = "_gradients_of"  # an attribute of the operation that a tape's gradients pass through
HIDDEN_DRAW = "a random operation inside tf.switch_case or XLA"
LOOPS = ("While", "StatelessWhile")
CHECKS = ("Assert", "CheckNumerics", "CheckNumericsV2")
CALLS = ("PartitionedCall", "StatefulPartitionedCall")


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# What these put out can differ between the ranks.
SOURCES = names(
    "unseeded PyFunc PyFuncStateless EagerPyFunc IteratorGetNext IteratorGetNextSync OptionalGetValue "
    "OptionalHasValue ReduceDataset DatasetToSingleElement Timestamp ReadFile QueueDequeueV2"
)
# The kernel of each such operation has a stream of its own.
RANDOM = names(
    "RandomUniform RandomUniformInt RandomStandardNormal TruncatedNormal ParameterizedTruncatedNormal "
    "RandomShuffle Multinomial RandomGamma RandomPoissonV2 SampleDistortedBoundingBoxV2 "
    "UniformCandidateSampler LogUniformCandidateSampler LearnedUnigramCandidateSampler "
    "FixedUnigramCandidateSampler"
)


def value_of(attribute: Any) -> Any:
    kind = attribute.WhichOneof("value")
    if kind != "list":
        return getattr(attribute, kind)
    return [item for _, items in attribute.list.ListFields() for item in items]


class Node:
    def __init__(self, proto: Any, function: Function) -> None:
        self.proto, self.name, self.type, self.function = proto, proto.name, proto.op, function
        self.inputs = [name for name in proto.input if not name.startswith("^")]
        self.follows = [name[1:] for name in proto.input if name.startswith("^")]
        self.signature = op_def_registry.get(self.type)  # None if the type names a function

    def attr(self, name: str) -> Any:
        if name in self.proto.attr:
            return value_of(self.proto.attr[name])
        return next(value_of(known.default_value) for known in self.signature.attr if known.name == name)

    def outputs(self) -> list[str]:
        """The names that other nodes know them by."""

        def count(argument: Any) -> int:
            if argument.type_list_attr:
                return len(self.attr(argument.type_list_attr))
            return int(self.attr(argument.number_attr)) if argument.number_attr else 1

        return [
            f"{self.name}:{out.name}:{at}" for out in self.signature.output_arg for at in range(count(out))
        ]

    def callee(self, attribute: str) -> Function:
        return self.function.child(self.attr(attribute).name)

    def callees(self) -> Iterator[Function]:
        for attribute in self.proto.attr.values():
            kind = attribute.WhichOneof("value")
            for named in (
                [attribute.func] if kind == "func" else attribute.list.func if kind == "list" else ()
            ):
                yield self.function.child(named.name)

    @property
    def is_inlined(self) -> bool:
        return self.type in CALLS and not self.callee("f").has_attribute("_XlaMustCompile")

    @property
    def is_branch(self) -> bool:
        return self.type in ("If", "StatelessIf") and self.attr("Tcond") == tf.bool

    @functools.cached_property
    def contents(self) -> frozenset[str]:
        """Its type, and the types of all that it calls. A mark counts as one."""
        own = {self.type if self.signature else "", *([MARK] if MARK in self.proto.attr else [])}
        if self.type in RANDOM and not (self.attr("seed") or self.attr("seed2")):
            own.add("unseeded")
        inner = {kind for each in self.callees() for kind in each.contents}
        if not RANDOM.isdisjoint(inner) and not (self.is_inlined or self.is_branch or self.type in LOOPS):
            own.add(HIDDEN_DRAW)
        # AutoGraph puts the body of a loop over a data set into the pipeline. Nothing else there is ours.
        is_pipeline = "Dataset" in self.type and self.type not in SOURCES
        return frozenset({self.type} | inner & {MARK} if is_pipeline else own | inner)

    def line(self) -> str:
        """The line of the program that has made it."""
        frames = []
        with contextlib.suppress(KeyError, AttributeError):  # the graph has gone, or has named it otherwise
            stack = self.function.graph.get_operation_by_name(self.name).traceback
            frames = [frame for frame in stack or () if not sites.is_framework(frame.filename)]
        return f"{frames[-1].filename}:{frames[-1].lineno}" if frames else sites.line()


class Function:
    def __init__(self, name: str | bytes, graph: Any) -> None:
        self.definition = context.context().get_function_def(name)
        self.graph = graph  # only for the lines of the program
        self.children: dict[str, Function] = {}
        signature = self.definition.signature
        self.inputs = [argument.name for argument in signature.input_arg]
        self.outputs = [self.definition.ret[argument.name] for argument in signature.output_arg]
        self.nodes = self.sort({proto.name: Node(proto, self) for proto in self.definition.node_def})
        self.awaited = {name for node in self.nodes for name in node.follows}
        self.contents: frozenset[str] = frozenset().union(*(node.contents for node in self.nodes))

    def child(self, name: str) -> Function:
        if name not in self.children:
            known = self.graph._get_function(name) if self.graph is not None else None
            self.children[name] = Function(name, getattr(known, "_cached_graph", None))
        return self.children[name]

    def sort(self, nodes: dict[str, Node]) -> list[Node]:
        """Those that run, each after all that it depends on."""

        def needs(inputs: Any) -> list[str]:
            return [node for name in inputs if (node := name.lstrip("^").partition(":")[0]) in nodes]

        ends = set(needs(itertools.chain(self.outputs, self.definition.control_ret.values())))
        ordered: dict[str, Node] = {}
        waiting = [name for name in reversed(nodes) if name in ends]
        while waiting:
            node = nodes[waiting[-1]]
            missing = [name for name in needs(node.proto.input) if name not in ordered]
            waiting += reversed(missing)
            if not missing:
                ordered.setdefault(waiting.pop(), node)
        return list(ordered.values())

    def has_attribute(self, name: str) -> bool:
        return name in self.definition.attr and bool(self.definition.attr[name].b)

    def is_worth_rewriting(self) -> bool:
        is_readable = "" not in self.contents and not self.has_attribute("_XlaMustCompile")
        return is_readable and not self.contents.isdisjoint([MARK, *HEAVY])
