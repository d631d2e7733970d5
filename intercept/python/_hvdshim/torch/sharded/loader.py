"""DataLoader and its subclasses: a rank loads its own samples, and the program gets the whole batch."""

from __future__ import annotations

import contextlib
import copy
import io
import itertools
import os
import weakref
from collections.abc import Mapping
from typing import Any, Iterator, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import IterableDataset, TensorDataset, dataloader, get_worker_info
from torch.utils.data._utils import collate, fetch, pin_memory

from _hvdshim import call_sites, threads
from _hvdshim.native import LOADING_ALL, LOADING_NONE, LOADING_OWN, all_agree, c
from _hvdshim.patching import replace
from _hvdshim.step_state import job
from _hvdshim.torch import tensors
from _hvdshim.torch.loader_helpers import digest_indices, digest_subsets, may_cut_indices
from _hvdshim.torch.sharded import collectives, dataset_output, dataset_state, replica_sync
from _hvdshim.torch.sharded.context import SAME_DRAWS, now
from _hvdshim.torch.sharded.placement import Placement, even, split_into
from _hvdshim.torch.sharded.tensor import Sharded, map_tensors, shard, wrap
from _hvdshim.weak_tables import forgetting

# A data set may begin to use a hidden generator in a later epoch, or use it rarely. So each epoch's first
# batch is checked, and others at doubling intervals up to this one.
CHECK_INTERVAL = 128

_batch_numbers = itertools.count(int(os.environ.get("HVDSHIM_RESTARTS", 0)) << 40)


class Assignment(NamedTuple):
    """What a rank's fetcher gets in place of a batch's indices."""

    indices: Any  # of the whole batch
    own: slice
    ranks: int
    seed: int
    loads_all: bool
    is_checked: bool  # the rank loads its samples twice, to look for hidden state


class Part:
    """This rank's collated samples. It is not a container, so that the loader leaves it intact."""

    def __init__(self, assignment: Assignment) -> None:
        self.assignment = assignment
        self.data: Any = None  # stays None if loading fails
        self.is_stateless = False  # loading all samples has not changed the data set
        self.hides_state = False  # loading again with the same seeds has given other samples
        self.sample_digest = 0
        self.output: list[tuple[str, bytes]] = []  # see dataset_output.py

    def pin_memory(self) -> Part:
        self.data = pin_memory.pin_memory(self.data)
        return self


class Unjoinable(Exception):
    pass


class LoaderState:
    """What is known of one loader."""

    def __init__(self, loader: Any) -> None:
        self.loader = forgetting(_loader_states, loader)
        # A data set may keep a counter or a cursor. All ranks load all samples until it is seen not to.
        self.is_stateless = False
        self.count = self.next_check = 0  # in batches
        self.start_method = loader.multiprocessing_context
        self.stacks = loader.collate_fn is collate.default_collate
        has_indices = loader.batch_sampler is not None and not isinstance(loader.dataset, IterableDataset)
        self.is_by_index = has_indices and may_cut_indices(self.stacks) and not SAME_DRAWS
        self.digest = digest_subsets(loader.dataset)
        if now.has_sharded:
            dataset_state.mirror_all_in(loader.dataset)


_loader_states: dict[int, LoaderState] = {}


def is_followed() -> bool:
    return job.is_here() and not job.nested and not job.fitting and replica_sync.may_shard()


def begin(original: Any, iterator: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
    if is_followed() and threads.may_divide():
        replica_sync.meet()
        if id(loader) not in _loader_states:
            _loader_states[id(loader)] = LoaderState(loader)
        _loader_states[id(loader)].next_check = 0
        _readers[iterator] = _loader_states[id(loader)], loader.batch_size or 0
    original(iterator, loader, *args, **kwargs)


_readers: weakref.WeakKeyDictionary[Any, tuple[LoaderState, int]] = weakref.WeakKeyDictionary()


def reset(original: Any, iterator: Any, *args: Any, **kwargs: Any) -> None:
    if iterator in _readers:
        _readers[iterator][0].next_check = 0
    iterator._in_order = True  # otherwise each rank would have an order of its own
    original(iterator, *args, **kwargs)


def next_index(original: Any, iterator: Any) -> Any:
    indices = original(iterator)
    state = _readers.get(iterator, (None, 0))[0] if job.is_here() else None
    if not state or not state.is_by_index or not hasattr(indices, "__len__") or not replica_sync.may_shard():
        return indices
    split = even(len(indices))
    if split is None:
        return indices
    inner = len(indices) // split.total
    own = slice(split.first * inner, (split.first + split.own) * inner)
    seed = hash((torch.initial_seed(), next(_batch_numbers), c.policy.rank if state.is_stateless else -1))
    state.count = number = state.count + 1
    is_checked = number >= state.next_check
    if is_checked:
        state.next_check = number + min(number, CHECK_INTERVAL)
    return Assignment(indices, own, c.policy.size, seed % 2**63, not state.is_stateless, is_checked)


def is_inert(fetcher: Any) -> bool:
    """A TensorDataset draws nothing, and is so fast that switching the random streams would be measurable."""
    return type(fetcher.dataset) is TensorDataset


def flush(fetcher: Any) -> list[int]:
    return [] if is_inert(fetcher) else dataset_output.flush(in_worker=bool(get_worker_info()))


def seeded(fetcher: Any, assignment: Assignment) -> Any:
    if is_inert(fetcher):
        return contextlib.nullcontext()
    return dataset_state.seeded(fetcher.generators, assignment.seed)


def fetch_samples(original: Any, fetcher: Any, assignment: Assignment) -> tuple[list[Any], int]:
    """Returns the samples that this rank loads, and their digest."""
    indices = assignment.indices if assignment.loads_all else assignment.indices[assignment.own]
    with seeded(fetcher, assignment):
        samples = original(fetch._MapDatasetFetcher(fetcher.dataset, True, list, False), indices)
    return samples, dataset_state.digest_samples(samples)


def fetch_and_check(original: Any, fetcher: Any, part: Part, logs: list[int]) -> None:
    """Loads a second time, to look for hidden state, unless that would repeat an effect of the first."""
    held, assignment = dataset_state.holdings(fetcher.dataset), part.assignment
    before = dataset_state.state_of(held)
    samples, digest = fetch_samples(original, fetcher, assignment)
    part.sample_digest = digest if assignment.loads_all else 0
    flush(fetcher)
    part.output = dataset_output.take(logs)
    for fd in logs:
        c.files_divert(fd)
    has_written = c.files_has_changed() or part.output
    if dataset_state.state_of(held) == before and not has_written and not hasattr(fetcher, "hides_state"):
        # If the second load differs, there is a hidden generator, which would give all ranks equal draws.
        with dataset_output.without_stderr():
            if not is_inert(fetcher) and fetch_samples(original, fetcher, assignment)[1] != digest:
                fetcher.hides_state = part.hides_state = True
        part.is_stateless = assignment.loads_all and not part.hides_state
    if assignment.loads_all or not part.hides_state:
        with seeded(fetcher, assignment):
            part.data = fetcher.collate_fn(samples[assignment.own] if assignment.loads_all else samples)


@contextlib.contextmanager
def loading(fetcher: Any, part: Part) -> Iterator[list[int]]:
    """Yields the descriptors whose writes are diverted."""
    is_own, logs = not part.assignment.loads_all, flush(fetcher)
    logs = logs if is_own else []
    was_alone, now.alone, job.loads_own_samples = now.alone, True, is_own
    c.files_loading(LOADING_OWN if is_own else LOADING_ALL)
    for fd in logs:
        c.files_divert(fd)
    try:
        yield logs
    finally:
        flush(fetcher)
        part.output += dataset_output.take(logs)
        if is_own and c.files_has_changed():
            part.data = None  # the data set may have swallowed the error of a refused write
        c.files_loading(LOADING_NONE)
        now.alone, job.loads_own_samples = was_alone, False


def fetch_own(original: Any, fetcher: Any, assignment: Any) -> Any:
    if type(assignment) is not Assignment:
        return original(fetcher, assignment)
    if not hasattr(fetcher, "generators"):
        fetcher.generators = dataset_state.generators_in(dataset_state.holdings(fetcher.dataset))
        if not (get_worker_info() or is_inert(fetcher)):
            dataset_output.find_files()
    part = Part(assignment)
    # After an error all ranks load the whole batch, and so raise it together.
    with loading(fetcher, part) as logs, contextlib.suppress(Exception):
        if assignment.loads_all or (assignment.is_checked and not is_inert(fetcher)):
            fetch_and_check(original, fetcher, part, logs)
        else:
            with seeded(fetcher, assignment):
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
        is_rest_alike = len({shape[:dim] + shape[dim + 1 :] for shape, _ in shapes}) == 1
        if is_rest_alike and all(shape[dim] for shape, _ in shapes):
            return wrap(rows, Placement(dim, 1, split_into([shape[dim] for shape, _ in shapes])))
    raise Unjoinable


def join(data: Any, size: int, own: int, stacked: bool, is_field: bool = False) -> Any:
    """Builds the whole batch, as sharded tensors, from this rank's part."""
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
        raise Unjoinable  # the list could have an item for each sample, or be a structure
    return getattr(type(data), "_make", type(data))([join(item, size, own, stacked, True) for item in data])


def is_joinable(part: Part, state: LoaderState) -> bool:
    """Whether the ranks' parts form one batch. Python numbers may be collated to other types on another rank,
    and a sample may differ by an unseeded draw. If even the shuffles differ, the ranks run whole."""
    if job.is_whole or (job.is_here() and not state.is_by_index):
        return False
    order = hash((state.digest, digest_indices(part.assignment.indices))) % 2**64
    found = list(tensors.tensors_in(part.data))
    kinds = [
        (each.is_floating_point(), each.itemsize, *(each.shape[1:] if state.stacks else ())) for each in found
    ]
    digest = hash((order, part.sample_digest, part.data is None, *kinds))
    # A rank that captured output changes its digest. The comparison then fails, and all gather the output.
    agrees = not job.is_here() or all_agree(digest + bool(part.output) * (1 + c.policy.rank))
    if not agrees:
        part.output = list(itertools.chain.from_iterable(collectives.gather_objects(part.output)))
        agrees = all_agree(digest)
    if not (agrees or all_agree(order)):
        threads.run_whole(
            f"the ranks shuffle in other ways at {call_sites.line()}; seed that with a fixed number"
        )
    elif job.is_here() and (not agrees or part.data is None):
        # Once a hidden generator has drawn for a rank's own samples, its state differs from rank to rank.
        has_drawn = part.hides_state and not part.assignment.loads_all
        state.is_by_index = all_agree(part.sample_digest + has_drawn * (1 + c.policy.rank))
    if not agrees or part.data is None:
        state.is_stateless = False  # the data set may have begun to write files
    # A rank may have been lost since the batch was read ahead.
    return bool(agrees and part.data is not None and part.assignment.ranks == c.shards_ranks())


def deliver_part(part: Part, iterator: Any, state: LoaderState) -> Any:
    indices, own = part.assignment.indices, part.assignment.own.stop - part.assignment.own.start
    state.is_stateless |= part.is_stateless
    if is_joinable(part, state):
        try:
            data = join(part.data, len(indices), own, state.stacks)
        except Unjoinable:
            state.is_by_index = False
        else:
            if job.is_here():
                replica_sync.note_batch(len(indices), own)
            if part.output:
                dataset_output.write(part.output)
            return data
    return deliver_whole(load_whole(iterator, indices, state), len(indices))


def load_whole(iterator: Any, indices: Any, state: LoaderState) -> Any:
    """If the loader has workers, a temporary worker loads the batch, so that `worker_init_fn` has run."""
    dataset, collate_fn = iterator._dataset, iterator._collate_fn
    with job.set_for_now(nested=True) if job.is_here() else contextlib.nullcontext():
        if not iterator._num_workers:
            return fetch._MapDatasetFetcher(dataset, True, collate_fn, False).fetch(indices)
        seed = hash((iterator._base_seed, digest_indices(indices))) % 2**63
        (batch,) = dataloader.DataLoader(
            dataset,
            batch_sampler=[indices],
            num_workers=1,
            collate_fn=collate_fn,
            worker_init_fn=iterator._worker_init_fn,
            multiprocessing_context=state.start_method,
            generator=torch.Generator().manual_seed(seed),
        )
        return batch


def make_equal(data: Any) -> Any:
    """Takes rank 0's batch if the ranks' batches differ, as when loading uses an unshared generator."""
    on_host = [tensor for tensor in tensors.tensors_in(data) if type(tensor) is Tensor and tensor.is_cpu]
    if all_agree(tensors.digest(on_host, tensors.SAMPLE_BYTES)):
        return data
    saved = io.BytesIO()
    torch.save(data, saved)
    of_rank_0 = collectives.gather_objects(b"" if c.policy.rank else saved.getvalue())[0]
    return torch.load(io.BytesIO(of_rank_0), weights_only=False) if c.policy.rank else data


def deliver_whole(data: Any, size: int) -> Any:
    """Shards a batch that every rank has loaded whole, and that is therefore padded as in one process."""
    if not is_followed():
        return data
    data, split = make_equal(data), even(size)
    replica_sync.note_batch(size, size if split is None else size // split.total * split.own)

    def take(tensor: Tensor) -> Tensor:
        dims = [dim for dim, length in enumerate(tensor.shape[:2]) if length == size]
        if split is None or not dims or type(tensor) is not Tensor or not tensors.is_plain(tensor):
            return tensor
        dim = c.policy.batch_dim if c.policy.batch_dim in dims else dims[0]
        return shard(tensor, Placement(dim, 1, split))

    return map_tensors(take, data) if type(data) in (Tensor, tuple, list, dict) else data


def next_batch(original: Any, iterator: Any) -> Any:
    if iterator not in _readers:
        return original(iterator)
    state, size = _readers[iterator]
    if job.is_here() and (job.nested or threads.may_divide()):
        before, job.nested = job.nested, True  # transforms are modules too
        try:
            data = original(iterator)
        finally:
            job.nested = before
        c.site_enter(call_sites.site())
    else:
        data = original(iterator)
    return deliver_part(data, iterator, state) if type(data) is Part else deliver_whole(data, size)


def load_own_samples_in_workers() -> None:
    replace(fetch._MapDatasetFetcher, "fetch", fetch_own)


def install() -> None:
    base = dataloader._BaseDataLoaderIter
    replace(base, "__init__", begin)
    replace(base, "_reset", reset)
    replace(base, "_next_index", next_index)
    replace(base, "__next__", next_batch)
