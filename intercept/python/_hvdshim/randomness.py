"""The two random streams. The shared stream is the same on all ranks, as in one process. A rank's own stream
serves the samples that only this rank has."""

from __future__ import annotations

import _random
import contextlib
import ctypes
import os
import struct
import sys
from typing import Any, Iterator

from _hvdshim import import_hooks
from _hvdshim.native import c

# These packages draw names that must differ from those of every other process.
NEEDS_ENTROPY = ("tempfile", "multiprocessing", "uuid", "wandb", "faker")

# cuDNN's dropout state may outlast a change of streams only where intercept/libtorch/random.c watches RNNs.
WATCHES_RNNS = os.uname().machine == "x86_64"
GOLDEN_RATIO = 0x9E3779B97F4A7C15


def can_seek(generator: Any) -> bool:
    """Whether to change streams by the offset alone. shim/distribute/philox.h says what a seed would cost."""
    return bool(WATCHES_RNNS and generator.device.type == "cuda")


def seed_own(generator: Any, seed: int) -> None:
    """Puts one of PyTorch's default generators into the rank's own stream."""
    if can_seek(generator):  # seeds that are close must give offsets that are far apart
        c.philox_seek(generator._cdata, (seed * GOLDEN_RATIO % 2**64 >> 4) * 4, True)
    else:
        generator.manual_seed(seed)


def restore(generator: Any, state: Any, is_own: bool = False) -> None:
    """Gives one of PyTorch's default generators a state that it has had."""
    if not can_seek(generator):
        generator.set_state(state)
        return
    seed, offset = struct.unpack("QQ", ctypes.string_at(state.data_ptr(), state.numel()))
    if seed != generator.initial_seed():
        generator.manual_seed(seed)
    c.philox_seek(generator._cdata, offset, is_own)


class Streams:
    """The global generators of PyTorch, `random` and NumPy."""

    def __init__(self) -> None:
        self.key = 0  # the job's seed, which a forked child inherits
        self.lineage = 0  # sets a forked child's seeds apart from its parent's
        # Replaces the system's entropy for generators that are made without a seed.
        self.entropy = _random.Random()
        self.torch: Any = None
        self.shared: tuple[Any, ...] | None = None  # the shared state, while the rank's own is in use
        self.paused: tuple[Any, ...] | None = None

    def generators(self) -> tuple[Any, ...]:
        """PyTorch's generators. A GPU's appears when it is first used, and raises in a forked child."""
        if not self.torch:
            return ()
        cuda = self.torch.cuda
        return (self.torch.default_generator, *(() if cuda._is_in_bad_fork() else cuda.default_generators))

    def torch_states(self) -> list[Any]:
        return [generator.get_state() for generator in self.generators()]

    def set_torch_states(self, states: list[Any], is_own: bool = False) -> None:
        for generator, state in zip(self.generators(), states):
            restore(generator, state, is_own)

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
        if seed is None and states:
            seed = c.distribute_seed(c.digest(0, states[0].data_ptr(), states[0].numel()))
        elif seed is None:  # without PyTorch, the state of `random` stands for the shared stream
            seed = c.distribute_seed(hash(self.shared[1][1]) % 2**64)
        for generator in self.generators()[: len(states)]:
            seed_own(generator, seed)
        # Each library gets a different seed, because all three use the same algorithm.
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
        """Leaves the own stream at a step's likely end. If the step goes on, later draws are undone."""
        shared = self.shared or self.paused
        self.leave_own()
        self.paused = shared

    def drew_in_pause(self) -> bool:
        assert self.paused
        states, random_state, _, numpy_state = self.paused
        now = numpy_state and sys.modules["numpy.random"].get_state(legacy=False)
        numpy_moved = now and now["state"].get("pos") != numpy_state["state"].get("pos")
        torch_moved = not all(then.equal(state) for then, state in zip(states, self.torch_states()))
        return bool(numpy_moved or torch_moved or random_state != sys.modules["random"].getstate())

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
        """Lets an optimizer draw shared noise. Switching Python's and NumPy's too would slow a small step."""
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
                self.set_torch_states(own, is_own=True)

    def digest(self) -> int:
        """A digest of the shared stream's state."""
        random, numpy = sys.modules["random"], sys.modules.get("numpy.random")
        held = numpy and numpy.get_state(legacy=False)["state"].get("key")
        state = self.torch.default_generator.get_state()
        total = hash((random.getstate()[1], *(() if held is None else held.tolist()))) % 2**64
        return int(c.digest(total, state.data_ptr(), state.numel()))

    def fresh_seed(self, purpose: int) -> int:
        return _random.Random(self.key + self.lineage + purpose).getrandbits(32)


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
    os.register_at_fork(after_in_child=lambda: random.seed(streams.entropy.getrandbits(128)))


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

    def part_from_parent() -> None:
        streams.entropy.seed(streams.entropy.getrandbits(64) + forks)
        streams.lineage = streams.entropy.getrandbits(64)

    streams.key = key
    streams.entropy.seed(key)
    os.register_at_fork(before=count_fork, after_in_child=part_from_parent)
    import_hooks.after("random", seed_random)
    import_hooks.after("numpy.random", seed_numpy)
