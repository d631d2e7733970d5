"""DataLoader, where each rank has plain batches: divides them, at their indices where it can."""

from __future__ import annotations

import collections
import contextlib
import copy
import sys
import weakref
from typing import Any, Callable, Iterator

import torch
from torch.utils.data import DataLoader, IterableDataset, Subset, dataloader
from torch.utils.data._utils import collate, fetch, worker

from _hvdshim import model
from _hvdshim.batches import Cutter, Uncuttable, Undecided, mark
from _hvdshim.native import ALTERNATED, BY_AUTO, BY_INDICES, RESEED, SLICED, WHOLE, Batch, c, ok, ref
from _hvdshim.randomness import streams
from _hvdshim.state import call_site, job, replace, take_turn
from _hvdshim.tensors import SAMPLE_BYTES, digest, tensors_in


class OwnIndices:
    """Tells a worker that these samples are this rank's alone, and so need its own random numbers."""

    def __init__(self, indices: Any, seed: int) -> None:
        self.indices, self.seed = indices, seed


def digest_indices(indices: Any) -> int:
    if isinstance(indices, torch.Tensor):
        return digest([indices])
    try:
        return hash(tuple(map(int, indices)) if hasattr(indices, "__len__") else int(indices))
    except (TypeError, ValueError):
        return 0


class Feed:
    """A loader, as it is read from one place in the program."""

    def __init__(self, loader: Any) -> None:
        self.number = ok(c.feed_open())
        self.is_new = True
        self.streamed = isinstance(loader.dataset, IterableDataset)
        self.batched = loader.batch_sampler is not None
        self.stacked = self.batched and loader.collate_fn is collate.default_collate
        self.cutter: Cutter | None = Cutter(c.policy.batch_dim, self.stacked, self.streamed)
        # Equal indices into different splits are different samples.
        self.digest, dataset = 0, loader.dataset
        while isinstance(dataset, Subset):
            self.digest, dataset = hash((self.digest, digest_indices(dataset.indices))), dataset.dataset

    def cuts_indices(self) -> bool:
        by = c.policy.slice_by
        return self.batched and (by == BY_INDICES or (by == BY_AUTO and self.stacked))

    def plan(self, size: int) -> Batch:
        batch = Batch(WHOLE, size)
        granule = 2 if "timm.data.mixup" in sys.modules else 1  # it pairs the samples
        c.feed_plan(self.number, model.is_training(), granule, ref(batch))
        return batch


class Reading:
    """One pass over a feed."""

    def __init__(self, feed: Feed) -> None:
        self.feed = feed
        self.planned: collections.deque[tuple[Batch, int]] = collections.deque()
        self.latest: Any = None
        self.has_cut = False

    def __del__(self) -> None:
        if job and job.is_here() and not job.nested:
            job.open_feeds.discard(self.feed.number)
            c.feed_pause(self.feed.number, False)
            if c.policy.partition != RESEED:
                streams.leave_own()

    def choose(self, next_indices: Callable[[], Any], in_workers: bool) -> Any:
        indices = every = next_indices()
        feed = self.feed
        size = len(indices) if feed.batched and hasattr(indices, "__len__") else 0
        batch = feed.plan(size)
        if batch.division == ALTERNATED:
            indices, turns = take_turn(indices, iter(next_indices, object()), batch)
            every = [digest_indices(turn) for turn in turns]
        elif batch.division == SLICED and feed.cuts_indices():
            indices = indices[batch.first : batch.first + batch.count]
        else:
            batch = Batch(WHOLE, size, 0, size)
        self.planned.append((batch, hash((feed.digest, digest_indices(every)))))
        if batch.division != WHOLE and in_workers:
            return OwnIndices(indices, c.replica_seed(torch.initial_seed() + self.planned[-1][1]))
        if batch.division != WHOLE:
            streams.enter_own()
        return indices

    def divide(self, data: Any, size: int, next_data: Callable[[], Any]) -> tuple[Any, Batch]:
        """For a batch that was loaded whole."""
        feed = self.feed
        try:
            if not feed.batched and feed.cutter and c.policy.batch_dim >= 0:
                size = feed.cutter.size_of(data)
            batch = feed.plan(size)
            if batch.division == ALTERNATED and feed.streamed:
                return take_turn(data, iter(next_data, object()), batch)[0], batch
            if batch.division == SLICED and feed.cutter:
                part, self.has_cut = feed.cutter.cut(data, batch), True
                return part, batch
            if not size and feed.cutter and not feed.is_new:
                feed.cutter.size_of(data)
        except Uncuttable as why:
            c.feed_obstacle(str(why).encode())
            if not isinstance(why, Undecided) and not (feed.streamed and self.has_cut):
                feed.cutter = None  # a later batch could fit by chance
        return data, Batch(WHOLE, size, 0, size)

    def load(self, next_data: Callable[[], Any], batch_size: int) -> tuple[Any, Batch, int]:
        try:
            data = next_data()
        finally:
            batch, indices_digest = self.planned.popleft() if self.planned else (None, 0)
        if self.feed.is_new:
            job.sample_digest = digest(tensors_in(data), SAMPLE_BYTES)
        if batch is None:
            # A stream has no indices. Its last batch is short in every field, and so is not cut.
            full = all(
                batch_size in tensor.shape[: 1 if self.feed.stacked else 2]
                for tensor in tensors_in(data)
                if tensor.dim()
            )
            batch = Batch(WHOLE, batch_size if full or self.feed.is_new else len(next(tensors_in(data))))
        if batch.division == WHOLE:
            whole = data
            data, batch = self.divide(whole, batch.size, next_data)
            if self.feed.streamed and batch.division != WHOLE:
                indices_digest = digest(tensors_in(whole), SAMPLE_BYTES)
        return data, batch, indices_digest

    def deliver(self, next_data: Callable[[], Any], batch_size: int) -> Any:
        feed, training = self.feed, model.is_training()
        try:
            data, batch, indices_digest = self.load(next_data, batch_size)
            ok(c.feed_continues(feed.number, training, True))
            self.latest = [data] if c.policy.partition >= RESEED else None
        except StopIteration:
            if not (self.latest and ok(c.feed_continues(feed.number, training, False))):
                c.feed_pause(feed.number, True)
                raise
            data, batch, indices_digest = copy.deepcopy(self.latest[0]), Batch(WHOLE, 1), 0
        feed.is_new = False
        job.progress += 1
        job.stepped = None
        job.batch = batch
        job.open_feeds.add(feed.number)
        mark(data, batch)
        job.set_divided(c.feed_deliver(feed.number, training, ref(batch), indices_digest % 2**64))
        return data


_feeds: weakref.WeakKeyDictionary[Any, dict[int, Feed]] = weakref.WeakKeyDictionary()
_opening: list[Reading] = []


@contextlib.contextmanager
def loading() -> Iterator[None]:
    job.set_divided(False)
    job.nested = True  # transforms are modules too, and a data set may read another loader
    try:
        yield
    finally:
        job.nested = False


def is_watched() -> bool:
    if job.thread and not job.is_here():
        c.feed_obstacle(b"the data loader is read by another thread than the main one")
    return job.is_here() and not job.nested and not job.fitting


def open_loader(original: Any, loader: Any) -> Any:
    if not is_watched():
        return original(loader)
    feeds, site = _feeds.setdefault(loader, {}), call_site()
    if site not in feeds:
        feeds[site] = Feed(loader)
    _opening.append(Reading(feeds[site]))
    try:
        with loading():
            iterator = original(loader)
        iterator._hvdshim, iterator._hvdshim_size = _opening[-1], loader.batch_size or 0
        return iterator
    finally:
        _opening.pop()


def reset(original: Any, iterator: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
    """With workers, this asks for the first indices before the program has the iterator."""
    iterator._hvdshim = _opening[-1] if _opening and job.is_here() and loader in _feeds else None
    iterator._in_order = True  # otherwise each rank would have an order of its own
    original(iterator, loader, *args, **kwargs)


def next_index(original: Any, iterator: Any) -> Any:
    reading = getattr(iterator, "_hvdshim", None)
    if not reading or reading.feed.streamed or not job.is_here():
        return original(iterator)
    return reading.choose(lambda: original(iterator), iterator._num_workers > 0)


def next_batch(original: Any, iterator: Any) -> Any:
    reading = getattr(iterator, "_hvdshim", None)
    if not reading or not is_watched():
        if reading and reading.planned:
            reading.planned.popleft()
        return original(iterator)
    job.note_loop()
    with loading():
        return reading.deliver(lambda: original(iterator), iterator._hvdshim_size)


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
