"""The two random streams. One is shared, as in one process, and a rank's own serves its own samples."""

from __future__ import annotations

import _random
import contextlib
import os
import sys
from typing import Any, Iterator

from _hvdshim import imports
from _hvdshim.native import c

# These need names that no other process has.
NEEDS_ENTROPY = ("tempfile", "multiprocessing", "uuid", "wandb", "faker")


class Streams:
    """The global generators of PyTorch, `random` and NumPy."""

    def __init__(self) -> None:
        self.key = 0
        self.entropy = (
            _random.Random()
        )  # in place of the system's, for generators that are made without a seed
        self.torch: Any = None
        self.shared: tuple[Any, ...] | None = None  # set aside while the rank's own is in use
        self.paused: tuple[Any, ...] | None = None

    def generators(self) -> tuple[Any, ...]:
        """PyTorch's. A GPU's appears when the program first uses it, and its state is kept on the host."""
        return (self.torch.default_generator, *self.torch.cuda.default_generators) if self.torch else ()

    def torch_states(self) -> list[Any]:
        return [generator.get_state() for generator in self.generators()]

    def set_torch_states(self, states: list[Any]) -> None:
        for generator, state in zip(self.generators(), states):
            generator.set_state(state)

    def enter_own(self, seed: int | None = None) -> None:
        if self.shared:
            return
        random, numpy = sys.modules["random"], sys.modules.get("numpy.random")
        self.shared = self.paused or (
            self.torch_states(),
            random.getstate(),
            self.entropy,
            numpy and numpy.get_state(legacy=False),
        )
        states, self.paused = self.shared[0], None
        if seed is None:
            seed = c.replica_seed(
                c.digest(0, states[0].data_ptr(), states[0].numel())
                if states
                else hash(self.shared[1][1]) % 2**64
            )
        for generator in self.generators()[: len(states)]:
            generator.manual_seed(seed)
        # Each gets another seed, because all are the same kind of generator.
        random.seed(seed + 1)
        self.entropy = _random.Random(seed + 2)
        if numpy:
            numpy.seed((seed >> 32) % 2**32)

    @contextlib.contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        """Whatever happens inside, even seeding, leaves the shared stream as it was."""
        self.enter_own(seed)
        shared, self.shared = self.shared, None
        try:
            yield
        finally:
            self.shared = shared
            self.leave_own()

    def pause_own(self) -> None:
        """Where a step has probably ended. If it goes on instead, its draws meanwhile are taken back."""
        shared = self.shared or self.paused
        self.leave_own()
        self.paused = shared

    def drew_in_pause(self) -> bool:
        assert self.paused
        states, random_state, _, numpy_state = self.paused
        now = numpy_state and sys.modules["numpy.random"].get_state(legacy=False)
        numpy_moved = now and now["state"].get("pos") != numpy_state["state"].get("pos")
        return bool(
            numpy_moved
            or not all(then.equal(state) for then, state in zip(states, self.torch_states()))
            or random_state != sys.modules["random"].getstate()
        )

    def leave_own(self) -> None:
        self.paused = None
        if not self.shared:
            return
        states, random_state, self.entropy, numpy_state = self.shared
        self.shared = None
        self.set_torch_states(states)
        sys.modules["random"].setstate(random_state)
        if numpy_state:
            if hasattr(numpy_state["state"].get("key"), "tolist"):  # NumPy reads a list much faster
                numpy_state["state"]["key"] = numpy_state["state"]["key"].tolist()
            sys.modules["numpy.random"].set_state(numpy_state)

    @contextlib.contextmanager
    def shared_torch(self) -> Iterator[None]:
        """For noise that an optimizer adds to the weights. Switching all three would show in a small step."""
        entered = self.shared
        if not entered:
            yield
            return
        own = self.torch_states()
        self.set_torch_states(entered[0])
        try:
            yield
        finally:
            if self.shared is entered:
                self.shared = (self.torch_states(), *entered[1:])
                self.set_torch_states(own)

    def fresh_seed(self, purpose: int) -> int:
        return _random.Random(self.key + purpose).getrandbits(32)


streams = Streams()


def seed_random(random: Any) -> None:
    real_seed = random.Random.seed

    def seed(self: Any, a: Any = None, version: int = 2) -> None:
        caller = sys._getframe(1)
        while caller.f_back and caller.f_globals is vars(random):
            caller = caller.f_back
        if a is None and not caller.f_globals.get("__name__", "").startswith(NEEDS_ENTROPY):
            a = streams.entropy.getrandbits(128)
        real_seed(self, a, version)

    random.Random.seed = seed
    random.seed = random._inst.seed
    random.seed(streams.fresh_seed(1))
    os.register_at_fork(after_in_child=random.seed)


def seed_numpy(numpy_random: Any) -> None:
    numpy_random.bit_generator.randbits = lambda bits: streams.entropy.getrandbits(bits)
    numpy_random.seed(streams.fresh_seed(2))


def seed_torch(torch: Any) -> None:
    manual_seed = torch.manual_seed

    def seed_shared(seed: int) -> Any:
        streams.leave_own()
        return manual_seed(seed)

    def seed_afresh() -> int:
        streams.leave_own()
        seed_shared(seed := streams.entropy.getrandbits(63))
        return seed

    streams.leave_own()
    streams.torch = torch
    manual_seed(streams.fresh_seed(3))
    torch.manual_seed = torch.random.manual_seed = seed_shared
    torch.seed = torch.random.seed = seed_afresh


def share_seeds(key: int) -> None:
    forks = 0

    def count_fork() -> None:
        nonlocal forks
        forks += 1

    streams.key = key
    streams.entropy.seed(key)
    os.register_at_fork(
        before=count_fork,
        after_in_child=lambda: streams.entropy.seed(streams.entropy.getrandbits(64) + forks),
    )
    imports.after("random", seed_random)
    imports.after("numpy.random", seed_numpy)
