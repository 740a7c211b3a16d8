"""Seeded rounds of random kills, errors, interrupts, resumes, rollbacks and shared batches.

python tests/helpers/soak.py [--rounds 1000] [--seed 0]

Each round compares a disturbed run with a calm one, and checks that nothing is left behind.
"""

import argparse
import faulthandler
import gc
import itertools
import logging
import multiprocessing
import pickle
import random
import sys
import warnings
from collections import Counter
from contextlib import nullcontext
from pathlib import Path

import psutil
import torch
from interrupts import interrupted
from long_run_datasets import Augmented, Stream, StreamThatSkips, StreamWithCursor, StreamWithState

from headrace import StatefulDataLoader
from support import running

EPOCHS = 2
HANG_SECONDS = 60
MOST_GROWTH_BYTES = 32 * 2**20
WARM_UP_ROUNDS = 20
# A fork costs as much as a whole round without one, and a round with processes forks many times.
WORKER_TYPES = ["process", "thread", "thread", None, None]
END = object()


class Widen:
    """Fails for some samples, and makes the others large enough to cross in shared memory."""

    def __init__(self, bad, threaded):
        self.bad = bad
        self.threaded = threaded

    def __call__(self, index, sample):
        if int(sample[0]) in self.bad:
            raise ValueError("a bad sample")
        if self.threaded:
            sample[1:4] = 0  # on threads, draws from the global generators are not repeatable
        return sample.repeat(1000)


def outcomes(loader):
    """One epoch's batches, with None for each that raises."""
    iterator = iter(loader)
    while True:
        try:
            yield next(iterator)
        except StopIteration:
            return
        except ValueError:
            yield None


def at_random(rng):
    """Chooses a line to interrupt, or none."""
    lines = itertools.count()
    chosen = int(2 ** rng.uniform(0, 11))
    # An interrupt would take the place of a bad sample's error that is on its way out.
    return lambda line: next(lines) >= chosen and not isinstance(sys.exc_info()[1], ValueError)


class Round:
    """One dataset and one set of options, with any tuning that must not change the batches."""

    def __init__(self, rng, queue, events):
        self.rng, self.queue, self.events = rng, queue, events
        self.length = rng.randint(1, 16)
        worker_type = rng.choice(WORKER_TYPES)
        threaded = worker_type == "thread"
        streams = [StreamWithState, StreamThatSkips, StreamWithCursor, *[Stream] * (not threaded)]
        self.kind = rng.choice([Augmented, rng.choice(streams)])
        bad = {index for index in range(self.length) if rng.random() < 0.1}
        self.options = {
            "batch_size": rng.randint(1, 4),
            "drop_last": rng.random() < 0.3,
            "shuffle": self.kind is Augmented,
            "seed": rng.randrange(2**32),
            "transform": Widen(bad, threaded),
            "worker_type": worker_type or "process",
            "on_error": rng.choice(["raise", "skip", "replace"]),
        }
        self.counts = [0, 1, 2, 3, "auto"] if worker_type else [0]
        if worker_type and self.kind is not Augmented:  # it splits itself by the number of workers
            self.counts = [1 if threaded else rng.choice([1, 1, 2, 3])]

    def run(self):
        with self.make(self.counts[0], persistent=True) as calm:
            expected = [list(map(copied, outcomes(calm))) for _ in range(EPOCHS)]
        self.restart()
        for epoch in range(EPOCHS):
            got = self.disturbed(epoch)
            assert list(map(as_bytes, got)) == list(map(as_bytes, expected[epoch]))
            self.events["batches"] += len(got)
            self.events["errors"] += sum(outcome is None for outcome in got)
        self.loader.close()

    def make(self, workers, persistent):
        return StatefulDataLoader(
            self.kind(self.length),
            num_workers=workers,
            persistent_workers=persistent and workers != 0,
            prefetch_depth=self.rng.randint(1, 4),
            **self.options,
        )

    def restart(self):
        self.loader = self.make(self.rng.choice(self.counts), self.rng.random() < 0.5)

    def disturbed(self, epoch):
        rng, got, saved = self.rng, [], []
        self.kills = 2  # a third could be taken for a batch that kills its worker
        self.loader.set_epoch(epoch)
        while True:
            stretch = outcomes(self.loader)  # which stays alive while a state is loaded
            if not self.read(stretch, got):
                return got
            saved.append((len(got), pickle.dumps(self.loader.state_dict())))
            if len(saved) > 1 and rng.random() < 0.3:
                del saved[rng.randrange(1, len(saved)) :]
                self.events["rollbacks"] += 1
            elif rng.random() < 0.6:
                self.restart()
            delivered, state = saved[-1]
            del got[delivered:]
            self.loader.load_state_dict(pickle.loads(state))
            self.loader.set_epoch(epoch)
            if rng.random() < 0.1:
                iter(self.loader)  # and never read, as Lightning may
                self.loader.load_state_dict(pickle.loads(state))
                self.loader.set_epoch(epoch)
            self.events["resumes"] += 1

    def read(self, stretch, got):
        """Add some outcomes to `got`. Returns whether the epoch may have more."""
        rng, cut = self.rng, self.rng.randint(1, 12)
        is_chosen = at_random(rng) if rng.random() < 0.3 else None
        for _ in range(cut):
            with interrupted(is_chosen) if is_chosen else nullcontext([]) as hit:
                outcome = next(stretch, END)
            if hit:
                self.events["interrupts"] += 1
                return True
            if outcome is END:
                return False
            is_shared = outcome is not None and rng.random() < 0.1
            got.append(self.shared(outcome) if is_shared else copied(outcome))
            if self.kills and rng.random() < 0.3 and (workers := multiprocessing.active_children()):
                rng.choice(sorted(workers, key=lambda worker: worker.pid)).kill()
                self.kills -= 1
                self.events["kills"] += 1
        return True

    def shared(self, batch):
        """Have torch move the batch's storage, and return something that still reads it."""
        # Torch frees memory of its own under such a view. A worker's buffer must outlive it.
        kept = torch.from_numpy(batch.numpy()) if is_in_a_buffer(batch) else batch
        if self.rng.random() < 0.5:
            batch.share_memory_()
        else:
            self.queue.put(batch)
            assert torch.equal(self.queue.get(), kept)
        self.events["shared batches"] += 1
        return kept


def is_in_a_buffer(tensor):
    maps = Path("/proc/self/maps").read_text().splitlines()
    spans = (line.split()[0].split("-") for line in maps if "memfd:headrace" in line)
    return any(int(start, 16) <= tensor.data_ptr() < int(end, 16) for start, end in spans)


def copied(outcome):
    """A copy lets the loader fill the batch's buffer again."""
    return None if outcome is None else outcome.clone()


def as_bytes(outcome):
    return None if outcome is None else (outcome.shape, outcome.numpy().tobytes())


def soak(rounds, seed=0):
    process, events = psutil.Process(), Counter()
    queue = torch.multiprocessing.SimpleQueue()
    queue.put(torch.zeros(1))  # the first tensor opens a socket that stays
    queue.get()
    gc.collect()
    before, descriptors = set(running()), process.num_fds()
    settled = process.memory_info().rss
    for number in range(rounds):
        faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
        try:
            Round(random.Random(f"{seed} {number}"), queue, events).run()
            gc.collect()
            assert set(running()) <= before, f"left behind: {running()}"
            assert process.num_fds() <= descriptors, "a descriptor was left open"
        except BaseException:
            print(f"round {number} of seed {seed} failed")
            raise
        finally:
            faulthandler.cancel_dump_traceback_later()
        if number < WARM_UP_ROUNDS:
            gc.freeze()  # What has been imported stays out of later collections.
            settled = process.memory_info().rss
    growth = process.memory_info().rss - settled
    assert growth < MOST_GROWTH_BYTES, f"memory grew by {growth} bytes"
    counts = ", ".join(f"{count} {name}" for name, count in sorted(events.items()))
    print(f"{rounds} rounds passed: {counts}; memory grew by {growth / 2**20:.1f} MiB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    # Replaced workers and bad samples are what this is for.
    warnings.simplefilter("ignore")
    logging.getLogger("headrace").setLevel(logging.ERROR)
    torch.set_num_threads(1)
    multiprocessing.set_start_method("fork")  # Other ways take seconds to start each worker.
    soak(arguments.rounds, arguments.seed)
