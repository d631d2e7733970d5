"""The C sources depend only on their own layer and on those below it."""

import graphlib
import re
import subprocess
from collections import defaultdict
from pathlib import Path

from conftest import BUILD, ROOT

# From the bottom up. A folder's subfolders belong to its layer.
LAYERS = [
    "config",
    "shim/base",
    "shim/bindings",
    "shim/job",
    "shim/kernel",
    "shim/transport",
    "shim/collective",
    "shim/engine",
    "shim/observe",
    "shim/join",
    "shim/distribute",
    "shim/lifecycle",
    "intercept",
    "launch",
]
# These subfolders and their parents still include each other. Add none.
PARTS_OF_THEIR_PARENT = {
    Path("intercept/libc/tracer"),
    Path("intercept/libtorch/sharded"),
    Path("shim/collective/net"),
    Path("shim/collective/shm"),
    Path("shim/distribute/elastic"),
    Path("shim/distribute/gradients"),
    Path("shim/engine/autotune"),
}
SOURCES = [
    path.relative_to(ROOT)
    for top in ("config", "shim", "intercept", "launch")
    for path in (ROOT / top).rglob("*")
    if path.suffix in (".c", ".h", ".inc", ".cu", ".def")
]
INCLUDES = [
    (source, Path(header))
    for source in SOURCES
    for header in re.findall(r'^#include "(.+)"', (ROOT / source).read_text(), re.MULTILINE)
]


def is_allowed(user, used):
    if user.parts[0] == used.parts[0] == "intercept":
        return user.parts[1] == used.parts[1]  # no interceptor uses another
    heights = [[path.is_relative_to(layer) for layer in LAYERS].index(True) for path in (user, used)]
    return heights[0] >= heights[1]


def test_nothing_includes_upward():
    assert INCLUDES
    assert [pair for pair in INCLUDES if not is_allowed(*pair)] == []


def test_sibling_folders_form_no_cycle():
    graph = defaultdict(set)
    for source, header in INCLUDES:
        for depth, (ours, theirs) in enumerate(
            zip(source.parent.parts, header.parent.parts, strict=False), 1
        ):
            if ours != theirs:
                graph[source.parts[:depth]].add(header.parts[:depth])
                break
    graphlib.TopologicalSorter(graph).prepare()  # raises CycleError


def test_a_folder_and_its_subfolders_form_no_cycle():
    graph = defaultdict(set)
    for paths in INCLUDES:
        user, used = (
            path.parent.parent if path.parent in PARTS_OF_THEIR_PARENT else path.parent for path in paths
        )
        if user != used:
            graph[user].add(used)
    graphlib.TopologicalSorter(graph).prepare()  # raises CycleError


def test_nothing_is_defined_above_its_users():
    objects = {
        str(BUILD / "obj" / source.with_suffix(".o")): source for source in SOURCES if source.suffix == ".c"
    }
    listing = subprocess.check_output(
        ["nm", "-APg", *(path for path in objects if Path(path).exists())], text=True
    )
    symbols = [
        (objects[path], name, kind) for path, name, kind in re.findall(r"(.+): (hvd_\w+) (\w)", listing)
    ]
    homes = {name: source for source, name, kind in symbols if kind != "U"}
    assert homes
    assert [
        (source, name)
        for source, name, kind in symbols
        if kind == "U" and not is_allowed(source, homes[name])
    ] == []
