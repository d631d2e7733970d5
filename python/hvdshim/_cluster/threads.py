"""Threads that never keep a process from ending."""

import threading
from typing import Any, Callable


def in_background(function: Callable[..., object], *arguments: Any) -> threading.Thread:
    thread = threading.Thread(target=function, args=arguments, name="hvdshim", daemon=True)
    thread.start()
    return thread
