"""DataLoader and its subclasses: a rank loads its own samples, and the program gets the whole batch."""

from __future__ import annotations

import contextlib
import copy
import io
import itertools
import os
import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import IterableDataset, Subset, TensorDataset, dataloader
from torch.utils.data._utils import collate, fetch, pin_memory

from _hvdshim import sites, tensors
from _hvdshim.loader import digest_indices
from _hvdshim.native import BY_AUTO, BY_INDICES, c, ok
from _hvdshim.state import forgetting, job, replace
from _hvdshim.torch import collectives, datasets, lockstep
from _hvdshim.torch.context import SAME_DRAWS, now
from _hvdshim.torch.placement import Placement, even, split_into
from _hvdshim.torch.sharded import Sharded, map_tensors, shard, wrap

_batch_numbers = itertools.count(int(os.environ.get("HVDSHIM_RESTARTS", 0)) << 40)


class Assignment(NamedTuple):
    """What a rank's fetcher gets in place of a batch's indices."""

    indices: Any  # of the whole batch
    own: slice
    ranks: int
    seed: int
    loads_all: bool


class Part:
    """This rank's samples, collated. It is no container, so that nothing on its way takes it apart."""

    def __init__(self, assignment: Assignment) -> None:
        self.assignment = assignment
        self.data: Any = None  # if loading has failed
        self.is_stateless = False  # loading all samples has not changed the data set
        self.sample_digest = 0

    def pin_memory(self) -> Part:
        self.data = pin_memory.pin_memory(self.data)
        return self


class Unjoinable(Exception):
    pass


class Feed:
    """What is known of one loader."""

    def __init__(self, loader: Any) -> None:
        self.loader = forgetting(_feeds, loader)
        # A data set may count, or keep a cursor. All ranks load all samples until it is seen not to.
        self.is_stateless = False
        self.stacks = loader.collate_fn is collate.default_collate
        by = c.policy.slice_by
        self.is_by_index = (
            loader.batch_sampler is not None
            and not SAME_DRAWS
            and not isinstance(loader.dataset, IterableDataset)
            and (by == BY_INDICES or (by == BY_AUTO and self.stacks))
        )
        # Equal indices into different splits are different samples.
        self.digest, dataset = 0, loader.dataset
        while isinstance(dataset, Subset):
            self.digest, dataset = hash((self.digest, digest_indices(dataset.indices))), dataset.dataset
        if now.has_sharded:
            datasets.mirror_all_in(loader.dataset)


_feeds: dict[int, Feed] = {}


def is_followed() -> bool:
    return job.is_here() and not job.nested and not job.fitting and lockstep.may_shard()


def begin(original: Any, iterator: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
    if is_followed():
        lockstep.meet()
        if id(loader) not in _feeds:
            _feeds[id(loader)] = Feed(loader)
        _readers[iterator] = _feeds[id(loader)], loader.batch_size or 0
    original(iterator, loader, *args, **kwargs)


_readers: weakref.WeakKeyDictionary[Any, tuple[Feed, int]] = weakref.WeakKeyDictionary()


def reset(original: Any, iterator: Any, *args: Any, **kwargs: Any) -> None:
    iterator._in_order = True  # otherwise each rank would have an order of its own
    original(iterator, *args, **kwargs)


def next_index(original: Any, iterator: Any) -> Any:
    indices = original(iterator)
    feed = _readers.get(iterator, (None, 0))[0] if job.is_here() else None
    if not feed or not feed.is_by_index or not hasattr(indices, "__len__") or not lockstep.may_shard():
        return indices
    split = even(len(indices))
    if split is None:
        return indices
    inner = len(indices) // split.total
    own = slice(split.first * inner, (split.first + split.own) * inner)
    seed = hash((torch.initial_seed(), next(_batch_numbers), c.policy.rank if feed.is_stateless else -1))
    return Assignment(indices, own, c.policy.size, seed % 2**63, not feed.is_stateless)


def fetch_all(original: Any, fetcher: Any, part: Part) -> None:
    held = datasets.holdings(fetcher.dataset)
    before = datasets.state_of(held)
    samples = original(fetch._MapDatasetFetcher(fetcher.dataset, True, list, False), part.assignment.indices)
    part.is_stateless = datasets.state_of(held) == before
    part.sample_digest = tensors.digest(tensors.tensors_in(samples), tensors.SAMPLE_BYTES)
    part.data = fetcher.collate_fn(samples[part.assignment.own])


def fetch_own(original: Any, fetcher: Any, assignment: Any) -> Any:
    if type(assignment) is not Assignment:
        return original(fetcher, assignment)
    if not hasattr(fetcher, "generators"):
        fetcher.generators = datasets.generators_in(datasets.holdings(fetcher.dataset))
    part, was_alone, now.alone = Part(assignment), now.alone, True
    with contextlib.ExitStack() as stack:
        stack.callback(setattr, now, "alone", was_alone)
        if type(fetcher.dataset) is not TensorDataset:  # it draws nothing, and switching streams would show
            stack.enter_context(datasets.seeded(fetcher.generators, assignment.seed))
        stack.enter_context(contextlib.suppress(Exception))  # all ranks then load the batch, and meet it too
        if assignment.loads_all:
            fetch_all(original, fetcher, part)
        else:
            part.data = original(fetcher, assignment.indices[assignment.own])
    return part


def join_tensor(rows: Tensor, size: int, own: int, stacked: bool) -> Sharded:
    split = even(size)
    if type(rows) is not Tensor or not tensors.is_plain(rows) or not rows.dim() or split is None:
        raise Unjoinable
    if stacked and len(rows) == own:
        return wrap(rows, Placement(0, 1, split))
    shapes = collectives.gather_objects((tuple(rows.shape), own))
    dims = range(rows.dim()) if c.policy.batch_dim < 0 else [c.policy.batch_dim]
    for dim in sorted(dims, key=lambda dim: any(shape[dim] != count for shape, count in shapes)):
        if len({shape[:dim] + shape[dim + 1 :] for shape, _ in shapes}) == 1 and all(
            shape[dim] for shape, _ in shapes
        ):
            return wrap(rows, Placement(dim, 1, split_into([shape[dim] for shape, _ in shapes])))
    raise Unjoinable


def join(data: Any, size: int, own: int, stacked: bool, is_field: bool = False) -> Any:
    """The whole batch, from this rank's part."""
    if isinstance(data, Tensor):
        return join_tensor(data, size, own, stacked)
    if isinstance(data, Mapping):
        joined: Any = copy.copy(data)
        joined.update({key: join(value, size, own, stacked, True) for key, value in data.items()})
        return joined
    if not isinstance(data, (list, tuple)):
        raise Unjoinable
    if data and isinstance(data[0], (str, bytes) if stacked else (str, bytes, int, float)):
        if not job.is_here():
            raise Unjoinable
        return type(data)(itertools.chain.from_iterable(collectives.gather_objects(data)))
    if is_field and not stacked:
        raise Unjoinable  # it could have an item for each sample, or be a structure
    return getattr(type(data), "_make", type(data))([join(item, size, own, stacked, True) for item in data])


def is_joinable(part: Part, feed: Feed) -> bool:
    """Python numbers may be collated to other types on another rank."""
    found = list(tensors.tensors_in(part.data))
    kinds = [
        (each.is_floating_point(), each.itemsize, *(each.shape[1:] if feed.stacks else ())) for each in found
    ]
    agrees = not job.is_here() or ok(c.replica_agree(hash((part.data is None, *kinds)) % 2**64))
    # A rank may have been lost since the batch was read ahead.
    return bool(agrees and part.data is not None and part.assignment.ranks == c.shards_ranks())


def deliver_part(part: Part, iterator: Any, feed: Feed) -> Any:
    indices, own = part.assignment.indices, part.assignment.own.stop - part.assignment.own.start
    feed.is_stateless |= part.is_stateless
    if is_joinable(part, feed):
        try:
            data = join(part.data, len(indices), own, feed.stacks)
        except Unjoinable:
            feed.is_by_index = False
        else:
            if job.is_here():
                lockstep.note_batch(len(indices), own, hash((feed.digest, digest_indices(indices))) % 2**64)
                job.sample_digest = part.sample_digest or job.sample_digest
            return data
    return deliver_whole(load_whole(iterator, indices), len(indices))


def load_whole(iterator: Any, indices: Any) -> Any:
    with job.set_for_now(nested=job.is_here() or job.nested):
        return fetch._MapDatasetFetcher(iterator._dataset, True, iterator._collate_fn, False).fetch(indices)


def equalise(data: Any) -> Any:
    """Loading may draw from a generator that the ranks do not share. Rank 0's batch is as good as any."""
    on_host = [tensor for tensor in tensors.tensors_in(data) if type(tensor) is Tensor and tensor.is_cpu]
    if ok(c.replica_agree(tensors.digest(on_host, tensors.SAMPLE_BYTES))):
        return data
    saved = io.BytesIO()
    torch.save(data, saved)
    of_rank_0 = collectives.gather_objects(b"" if c.policy.rank else saved.getvalue())[0]
    return torch.load(io.BytesIO(of_rank_0), weights_only=False) if c.policy.rank else data


def deliver_whole(data: Any, size: int) -> Any:
    """Every rank has loaded all of it, so that it is padded as in one process."""
    if not is_followed():
        return data
    data, split = equalise(data), even(size)
    lockstep.note_batch(size, size if split is None else size // split.total * split.own, 0)

    def take(tensor: Tensor) -> Tensor:
        dims = [dim for dim, length in enumerate(tensor.shape[:2]) if length == size]
        if split is None or not dims or type(tensor) is not Tensor or not tensors.is_plain(tensor):
            return tensor
        return shard(
            tensor, Placement(c.policy.batch_dim if c.policy.batch_dim in dims else dims[0], 1, split)
        )

    return map_tensors(take, data) if type(data) in (Tensor, tuple, list, dict) else data


def next_batch(original: Any, iterator: Any) -> Any:
    if iterator not in _readers:
        return original(iterator)
    feed, size = _readers[iterator]
    if job.is_here():
        before, job.nested = job.nested, True  # transforms are modules too
        try:
            data = original(iterator)
        finally:
            job.nested = before
        c.site_enter(sites.site())
    else:
        data = original(iterator)
    return deliver_part(data, iterator, feed) if type(data) is Part else deliver_whole(data, size)


def install_in_workers() -> None:
    replace(fetch._MapDatasetFetcher, "fetch", fetch_own)


def install() -> None:
    base = dataloader._BaseDataLoaderIter
    replace(base, "__init__", begin)
    replace(base, "_reset", reset)
    replace(base, "_next_index", next_index)
    replace(base, "__next__", next_batch)
