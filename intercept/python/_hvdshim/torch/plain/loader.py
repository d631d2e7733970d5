"""DataLoader with plain batches. Divides each batch, by its indices where that is possible."""

from __future__ import annotations

import collections
import copy
import sys
import weakref
from typing import Any, Callable

import torch
from torch.utils.data import DataLoader, IterableDataset, dataloader
from torch.utils.data._utils import collate, fetch, worker

from _hvdshim.call_sites import stack_digest
from _hvdshim.native import ALTERNATED, RESEED, SLICED, WHOLE, Batch, c, note_not_sharded, ok, ref
from _hvdshim.patching import replace
from _hvdshim.plain_step_state import plain, ranks_own_data, take_turn
from _hvdshim.randomness import streams
from _hvdshim.step_state import job
from _hvdshim.torch.loader_helpers import digest_indices, digest_subsets, may_cut_indices
from _hvdshim.torch.plain import module_call
from _hvdshim.torch.plain.batches import Cutter, Uncuttable, Undecided, mark
from _hvdshim.torch.tensors import SAMPLE_BYTES, digest, tensors_in


class OwnIndices:
    """Tells a worker that these samples are this rank's alone, and so need the rank's own random stream."""

    def __init__(self, indices: Any, seed: int) -> None:
        self.indices, self.seed = indices, seed


class LoaderState:
    """A loader, as read from one place in the program."""

    def __init__(self, loader: Any) -> None:
        self.number = ok(c.loader_state_open())
        self.is_new = True
        self.streamed = isinstance(loader.dataset, IterableDataset)
        self.batched = loader.batch_sampler is not None
        self.stacked = self.batched and loader.collate_fn is collate.default_collate
        self.cutter: Cutter | None = Cutter(c.policy.batch_dim, self.stacked, self.streamed)
        self.digest = digest_subsets(loader.dataset)

    def plan(self, size: int) -> Batch:
        batch = Batch(WHOLE, size)
        granule = 2 if "timm.data.mixup" in sys.modules else 1  # mixup pairs the samples
        c.loader_state_plan(self.number, module_call.is_training(), granule, ref(batch))
        return batch


class Reading:
    """One iteration over a loader."""

    def __init__(self, state: LoaderState, batch_size: int) -> None:
        self.state, self.batch_size = state, batch_size
        self.planned: collections.deque[tuple[Batch, int]] = collections.deque()
        self.latest: Any = None
        self.has_cut = False

    def __del__(self) -> None:
        if job and job.is_here() and not job.nested:
            plain.open_loaders.discard(self.state.number)
            c.loader_state_pause(self.state.number, False)
            if c.policy.partition != RESEED:
                streams.leave_own()

    def choose(self, next_indices: Callable[[], Any], in_workers: bool) -> Any:
        indices = every = next_indices()
        state = self.state
        size = len(indices) if state.batched and hasattr(indices, "__len__") else 0
        batch = state.plan(size)
        if batch.division == ALTERNATED:
            indices, turns = take_turn(indices, iter(next_indices, object()), batch)
            every = [digest_indices(turn) for turn in turns]
        elif batch.division == SLICED and state.batched and may_cut_indices(state.stacked):
            indices = indices[batch.first : batch.first + batch.count]
        else:
            batch = Batch(WHOLE, size, 0, size)
        self.planned.append((batch, hash((state.digest, digest_indices(every)))))
        if batch.division != WHOLE and in_workers:
            return OwnIndices(indices, c.distribute_seed(torch.initial_seed() + self.planned[-1][1]))
        if batch.division != WHOLE:
            streams.enter_own()
        return indices

    def divide(self, data: Any, size: int, next_data: Callable[[], Any]) -> tuple[Any, Batch]:
        """Divides a batch that was loaded whole."""
        state = self.state
        try:
            if not state.batched and state.cutter and c.policy.batch_dim >= 0:
                size = state.cutter.size_of(data)
            batch = state.plan(size)
            if batch.division == ALTERNATED and state.streamed:
                return take_turn(data, iter(next_data, object()), batch)[0], batch
            if batch.division == SLICED and state.cutter:
                part, self.has_cut = state.cutter.cut(data, batch), True
                return part, batch
            if not size and state.cutter and not state.is_new:
                state.cutter.size_of(data)
        except Uncuttable as why:
            note_not_sharded(str(why))
            if not isinstance(why, Undecided) and not (state.streamed and self.has_cut):
                state.cutter = None  # give up, or a later batch could be cut by chance
        return data, Batch(WHOLE, size, 0, size)

    def load(self, next_data: Callable[[], Any]) -> tuple[Any, Batch, int]:
        try:
            data = next_data()
        finally:
            batch, indices_digest = self.planned.popleft() if self.planned else (None, 0)
        if self.state.is_new:
            sample_digest[:] = [digest(tensors_in(data), SAMPLE_BYTES)]
        if batch is None:
            # A stream has no indices. Its last batch is short in every field, and so is not cut.
            full = all(
                self.batch_size in tensor.shape[: 1 if self.state.stacked else 2]
                for tensor in tensors_in(data)
                if tensor.dim()
            )
            size = self.batch_size if full or self.state.is_new else len(next(tensors_in(data)))
            batch = Batch(WHOLE, size)
        if batch.division == WHOLE:
            whole = data
            data, batch = self.divide(whole, batch.size, next_data)
            if self.state.streamed and batch.division != WHOLE:
                indices_digest = digest(tensors_in(whole), SAMPLE_BYTES)
        return data, batch, indices_digest

    def deliver(self, next_data: Callable[[], Any]) -> Any:
        state, training = self.state, module_call.is_training()
        try:
            data, batch, indices_digest = self.load(next_data)
            ok(c.loader_state_continues(state.number, training, True))
            self.latest = [data] if ranks_own_data() else None
        except StopIteration:
            if not (self.latest and ok(c.loader_state_continues(state.number, training, False))):
                c.loader_state_pause(state.number, True)
                raise
            data, batch, indices_digest = copy.deepcopy(self.latest[0]), Batch(WHOLE, 1), 0
        state.is_new = False
        module_call.note_progress()
        plain.note_batch(batch)
        plain.open_loaders.add(state.number)
        mark(data, batch)
        plain.set_divided(c.loader_state_deliver(state.number, training, ref(batch), indices_digest % 2**64))
        return data


_loader_states: weakref.WeakKeyDictionary[Any, dict[int, LoaderState]] = weakref.WeakKeyDictionary()
_opening: list[Reading] = []
sample_digest: list[int] = []  # of a loader's first batch, until the next pass takes it to compare


def loading() -> Any:
    plain.set_divided(False)
    return job.set_for_now(nested=True)  # transforms are modules too, and a data set may read another loader


def is_watched() -> bool:
    if job.thread and not job.is_here():
        note_not_sharded("the data loader is read by another thread than the main one")
    return job.is_here() and not job.nested and not job.fitting


def open_loader(original: Any, loader: Any) -> Any:
    if not is_watched():
        return original(loader)
    states, site = _loader_states.setdefault(loader, {}), stack_digest()
    if site not in states:
        states[site] = LoaderState(loader)
    _opening.append(Reading(states[site], loader.batch_size or 0))
    try:
        with loading():
            iterator = original(loader)
        iterator._hvdshim = _opening[-1]
        return iterator
    finally:
        _opening.pop()


def reset(original: Any, iterator: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
    """With workers, this asks for the first indices before the program has the iterator."""
    iterator._hvdshim = _opening[-1] if _opening and job.is_here() and loader in _loader_states else None
    iterator._in_order = True  # otherwise each rank would have an order of its own
    original(iterator, loader, *args, **kwargs)


def next_index(original: Any, iterator: Any) -> Any:
    reading = getattr(iterator, "_hvdshim", None)
    if not reading or reading.state.streamed or not job.is_here():
        return original(iterator)
    return reading.choose(lambda: original(iterator), iterator._num_workers > 0)


def next_batch(original: Any, iterator: Any) -> Any:
    reading = getattr(iterator, "_hvdshim", None)
    if not reading or not is_watched():
        if reading and reading.planned:
            reading.planned.popleft()
        return original(iterator)
    plain.note_loop()
    with loading():
        return reading.deliver(lambda: original(iterator))


def fetch_in_worker(original: Any, fetcher: Any, indices: Any) -> Any:
    if not isinstance(indices, OwnIndices):
        return original(fetcher, indices)
    streams.enter_own(indices.seed)
    try:
        return original(fetcher, indices.indices)
    finally:
        streams.leave_own()


def create_fetcher(original: Any, *args: Any, **kwargs: Any) -> Any:
    """A new worker has been seeded by now."""
    if worker._worker_info is not None:
        streams.shared = None
        streams.entropy.seed(streams.key + worker._worker_info.seed)
    return original(*args, **kwargs)


def install_in_workers() -> None:
    replace(fetch._MapDatasetFetcher, "fetch", fetch_in_worker)
    replace(dataloader._DatasetKind, "create_fetcher", create_fetcher)


def install() -> None:
    base = dataloader._BaseDataLoaderIter
    replace(DataLoader, "__iter__", open_loader)
    replace(base, "_reset", reset)
    replace(base, "_next_index", next_index)
    replace(base, "__next__", next_batch)
