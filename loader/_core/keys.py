"""The key of every sequence of random numbers. `seeds.derive` turns a key into a seed.

A saved state resumes to the same batches only while these keys stay as they are.
"""

from headrace._core.seeds import Key


def workers(seed: int, rank: int) -> Key:
    """The base seed of a `StatefulDataLoader`'s worker processes."""
    return seed, rank, "workers"


def epoch(seed: int, epoch: int, rank: int) -> Key:
    """One rank's epoch in a `StatefulDataLoader`."""
    return seed, epoch, rank


def torch_epoch(base_seed: int, epoch: int) -> Key:
    """An epoch of a `DataLoader`'s iterator, whose base seed is drawn as torch draws it."""
    return base_seed, epoch


def of_workers(epoch: Key, count: int, streaming: bool) -> list[Key]:
    """Each worker's epoch. With an iterable dataset, each worker numbers its own batches."""
    return [(*epoch, "stream", worker) if streaming else epoch for worker in range(max(1, count))]


def batch(epoch: Key, number: int) -> Key:
    """The global generators, while a batch is loaded."""
    return *epoch, number


def sample(epoch: Key, number: int, slot: int, library: str) -> Key:
    """The own generator of the sample at position `slot`. `library` is "numpy" or "torch"."""
    return *epoch, number, slot, library


def source(epoch: Key, number: int, path: tuple[int, ...]) -> Key:
    """The global generators, for the source that `path` leads to in its epoch `number`."""
    return *epoch, "source", number, len(path), *path


def collate(epoch: Key, number: int) -> Key:
    """The global generators, for a `collate_fn` that follows a decoder."""
    return *epoch, "collate", number + 1


def substitute_index(epoch: Key, number: int, slot: int, attempt: int) -> Key:
    """The choice of a sample to replace one that failed."""
    return *epoch, number, slot, attempt


def substitute(epoch: Key, slot: int, attempt: int) -> Key:
    """The epoch key under which a replacement is loaded, so that it has draws of its own."""
    return *epoch, slot, attempt


# The keys below leave out the rank: ranks that split one order need the same draws.


def split_source(worker: int, epoch: int, path: tuple[int, ...]) -> Key:
    """The global generators, for a source that all ranks read and of which each keeps a share."""
    return source(("split", worker), epoch, path)


def pipe(seed: int, epoch: int) -> Key:
    """The shuffling of a DataPipe."""
    return seed, epoch, "pipe"


def sampler(seed: int, epoch: int, moment: int | str) -> Key:
    """The global generators, at the sampler's "start" or before it gives batch `moment`."""
    return seed, epoch, "sampler", moment


def sampler_generator(sampler: Key, initial_seed: int) -> Key:
    """A generator that the sampler owns."""
    return *sampler, initial_seed
