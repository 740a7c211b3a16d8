"""An interrupt at any line of `iter()` or `next()`, or a rollback, leaves a loader whole."""

import signal
import threading
from itertools import chain, cycle, islice, repeat

import pytest
import torch
from interrupts import interrupted
from long_run_datasets import Augmented, StreamWithCursor, StreamWithState, indices
from PIL import Image
from sample_datasets import nothing_left
from torchvision import datasets, transforms

from headrace import DataLoader, StatefulDataLoader, _config, sample_rng
from headrace._engine import engines
from headrace._engine.auto import Scaler

THREAD = {"num_workers": 1, "worker_type": "thread"}


class Rows:
    def __init__(self, bad=()):
        self.rows = {index: torch.tensor([index]) for index in range(4) if index not in bad}

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.rows[index]


def widen(index, sample):
    """Large enough to cross in shared memory."""
    return sample.repeat(10_000)


def each_line_in_turn(make, tried, twice=False):
    """Yields a loader and its batches, after an interrupt at each line that is not in `tried`.

    With `twice`, each line is interrupted before the first batch and again after it.
    """
    mask, generator = signal.pthread_sigmask(signal.SIG_BLOCK, []), torch.get_rng_state()
    lines = 0
    with nothing_left():
        while True:
            with make() as loader:
                got = []

                def is_new(line, got=got):
                    return (line, twice and bool(got)) not in tried

                with interrupted(is_new) as hit:
                    for batch in chain(loader, loader):
                        got.append(batch)
                if not hit:
                    break
                lines += 1
                tried.add((*hit, twice and bool(got)))
                print("interrupted at", *hit)
                assert signal.pthread_sigmask(signal.SIG_BLOCK, []) == mask
                if loader.num_workers == 0:
                    assert torch.equal(torch.get_rng_state(), generator)
                with pytest.raises(RuntimeError, match="only while"):
                    sample_rng()
                yield loader, got
        batch = None  # batches hold shared buffers
        got.clear()
    assert lines


def endless(loader, count):
    return indices(islice(chain.from_iterable(repeat(loader)), count))


def check_every_line(dataset, options, tried, twice=False, **tuning):
    def make(**tuning):
        return StatefulDataLoader(dataset(), 2, seed=0, **options, **tuning)

    calm = make()
    epochs = [indices(calm) for _ in range(2)]
    expected = list(chain(*epochs))
    for loader, got in each_line_in_turn(lambda: make(**tuning), tried, twice):
        resumed = make()
        resumed.load_state_dict(loader.state_dict())
        assert indices(got) + endless(resumed, len(expected) - len(got)) == expected
        loader.set_epoch(1)
        assert indices(loader) == epochs[1]
        got.clear()


def test_without_workers_the_state_counts_only_what_was_delivered():
    # Each case leaves out the lines that earlier ones have tried.
    tried = set()
    check_every_line(Rows, {"shuffle": True}, tried, twice=True)
    check_every_line(lambda: Rows(bad=(0, 1, 2)), {"on_error": "skip"}, tried, twice=True)
    check_every_line(lambda: StreamWithCursor(3), {}, tried, twice=True)
    check_every_line(Rows, {"item_concurrency": 2}, tried)


def test_with_workers_the_state_counts_only_what_was_delivered(monkeypatch):
    tried = set()

    def check(**tuning):
        check_every_line(Rows, {"shuffle": True}, tried, **tuning)

    check(**THREAD, persistent_workers=True, item_concurrency=2)
    check(num_workers=1, transform=widen)
    counts = cycle([3, 1, 1])
    monkeypatch.setattr(Scaler, "observe", lambda self, _: self._change(next(counts), "told"))
    monkeypatch.setattr(Scaler, "end_epoch", lambda self, **_: None)
    check(num_workers="auto", worker_type="thread")
    check(num_workers="auto", persistent_workers=True)
    for module in (engines, _config):  # pinning brings in the device stage's thread
        monkeypatch.setattr(module, "accelerator_type", lambda: "cuda")
    monkeypatch.setattr(torch, "get_device_module", lambda: torch.cpu)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor, *_: tensor)
    check(**THREAD, pin_memory=True)


def test_a_persistent_dataloader_gives_whole_epochs_again():
    def make():
        return DataLoader(Rows(), 2, **THREAD, persistent_workers=True)

    for loader, _ in each_line_in_turn(make, set(), twice=True):
        assert indices(loader) == [[0, 1], [2, 3]]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_batch_that_is_interrupted_in_a_late_collate_fn_is_not_counted(tmp_path, workers):
    for label in range(4):
        (tmp_path / str(label)).mkdir()
        Image.new("RGB", (8, 8)).save(tmp_path / str(label) / "0.jpg")
    folder = datasets.ImageFolder(tmp_path, transforms.Compose([transforms.ToTensor()]))
    in_handler = []

    def labels(samples):
        if samples[0][1] == 1 and not in_handler:
            in_handler.append(loader.state_dict())
            raise KeyboardInterrupt
        return samples[0][1]

    tuning = {**THREAD, "num_workers": workers}
    with StatefulDataLoader(folder, seed=0, decode=True, collate_fn=labels, **tuning) as loader:
        batches = iter(loader)
        assert next(batches) == 0
        with pytest.raises(KeyboardInterrupt):
            next(batches)
        assert loader.state_dict() == in_handler[0]
        loader.load_state_dict(loader.state_dict())
        assert list(loader) == [1, 2, 3]


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("worker_type", ["process", "thread"])
def test_loading_a_state_stops_the_iterators_that_it_outdates(worker_type, persistent):
    tuning = {"num_workers": 1, "worker_type": worker_type, "persistent_workers": persistent}
    with nothing_left() as started, StatefulDataLoader(Augmented(), seed=0, **tuning) as loader:
        batches = iter(loader)
        with pytest.raises(ValueError, match="expected a dict"):
            loader.load_state_dict({"epoch": 1})
        next(batches)
        loader.load_state_dict(loader.state_dict())
        assert not started()
        with pytest.raises(RuntimeError, match="loaded a state"):
            next(batches)
        assert indices(loader) == [[index] for index in range(1, 10)]


def test_a_rollback_waits_for_a_thread_that_is_still_reading_the_stream(monkeypatch):
    monkeypatch.setattr("headrace._core.lifetime.GRACE_SECONDS", 0)
    reading, go_on = threading.Event(), threading.Event()

    class Slow(StreamWithState):
        def __iter__(self):
            while self.done < self.length:
                if self.done == 2 and not reading.is_set():
                    reading.set()
                    assert go_on.wait(20)
                self.done += 1
                yield torch.tensor([self.done - 1])

    loader = StatefulDataLoader(Slow(), seed=0, **THREAD, timeout=0.2)
    batches = iter(loader)
    next(batches)
    assert reading.wait(20)
    loader.load_state_dict(loader.state_dict())
    batches = iter(loader)
    with pytest.raises(RuntimeError, match="timed out"):
        next(batches)
    go_on.set()
    assert indices(batches) == [[index] for index in range(1, 11)]
