"""Acts on a module once the program has imported it. The adapter imports no framework by itself."""

from __future__ import annotations

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, Callable

Action = Callable[[Any], None]

_before: dict[str, Callable[[], None]] = {}
_after: dict[str, list[Action]] = {}


class Loader:
    """Wraps a module's real loader until the module runs."""

    def __init__(self, real: Any) -> None:
        self.real = real

    def __getattr__(self, name: str) -> Any:
        return getattr(self.real, name)

    def create_module(self, spec: ModuleSpec) -> Any:
        _before.get(spec.name, lambda: None)()
        return self.real.create_module(spec)

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        module.__loader__ = module.__spec__.loader = self.real  # type: ignore[union-attr]
        self.real.exec_module(module)
        for action in _after.pop(name, ()):
            action(sys.modules[name])


class Finder:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in _after and name not in _before:
            return None
        for finder in sys.meta_path:
            is_usable = finder is not self and hasattr(finder, "find_spec")
            spec = finder.find_spec(name, path, target) if is_usable else None
            if isinstance(spec, ModuleSpec):
                if spec.loader:
                    spec.loader = Loader(spec.loader)  # type: ignore[assignment]
                return spec
        return None


def before(name: str, action: Callable[[], None]) -> None:
    _before[name] = action


def after(name: str, action: Action) -> None:
    if name in sys.modules and name not in _after:  # a name in `_after` is still being imported
        action(sys.modules[name])
    else:
        _after.setdefault(name, []).append(action)


sys.meta_path.insert(0, Finder())
