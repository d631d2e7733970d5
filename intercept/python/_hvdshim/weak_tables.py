"""Tables keyed by id(), for objects that compare by value, such as tensors, and must not be kept alive."""

from __future__ import annotations

import weakref
from typing import Any


def forgetting(table: dict[int, Any], target: Any) -> weakref.ref[Any]:
    """A weak reference that removes `table[id(target)]` when the target is collected."""
    key = id(target)
    return weakref.ref(target, lambda _: table.pop(key, None))
