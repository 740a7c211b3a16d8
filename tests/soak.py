"""Seeded rounds of random kills, errors, breaks and resumes.

python tests/soak.py [--rounds 1000] [--seed 0]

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
import warnings
from collections import Counter

import psutil
import torch
from long_run_datasets import Augmented, Stream, StreamThatSkips, StreamWithCursor, StreamWithState

from headrace import StatefulDataLoader
from support import assert_same, running

EPOCHS = 2
HANG_SECONDS = 60
MOST_GROWTH_BYTES = 32 * 2**20
WARM_UP_ROUNDS = 20


class Widen:
    """Fails for some samples, and makes the others large enough to cross in shared memory."""

    def __init__(self, bad):
        self.bad = bad

    def __call__(self, index, sample):
        if int(sample[0]) in self.bad:
            raise ValueError("a bad sample")
        return sample.repeat(2000)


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


def one_round(rng, events):
    length = rng.randint(1, 30)
    kind = rng.choice(
        [Augmented] * 3 + [Stream, StreamWithState, StreamThatSkips, StreamWithCursor]
    )
    fixed = {
        "batch_size": rng.randint(1, 5),
        "drop_last": rng.random() < 0.3,
        "shuffle": kind is Augmented,
        "seed": rng.randrange(2**32),
        "transform": Widen({index for index in range(length) if rng.random() < 0.1}),
        "on_error": rng.choice(["raise", "skip", "replace"]),
    }
    # A stream splits itself by the number of workers.
    counts = [0, 1, 2, 3] if kind is Augmented else [rng.randint(0, 3)]

    def make(workers):
        persistent = workers > 0 and rng.random() < 0.5
        tuning = {"prefetch_depth": rng.randint(1, 4), "persistent_workers": persistent}
        return StatefulDataLoader(kind(length), num_workers=workers, **fixed, **tuning)

    with make(counts[0]) as calm:
        expected = [list(outcomes(calm)) for _ in range(EPOCHS)]

    loader = make(rng.choice(counts))
    for epoch in range(EPOCHS):
        loader.set_epoch(epoch)
        kills, got = 2, []  # a third could be taken for a batch that kills its worker
        while True:
            cut = rng.randint(1, 8)
            stretch = outcomes(loader)
            for outcome in itertools.islice(stretch, cut):
                got.append(outcome)
                cut -= 1
                if kills and rng.random() < 0.2 and (workers := multiprocessing.active_children()):
                    rng.choice(sorted(workers, key=lambda worker: worker.pid)).kill()
                    kills -= 1
                    events["kills"] += 1
            stretch.close()
            if cut:
                break
            state = pickle.loads(pickle.dumps(loader.state_dict()))
            if rng.random() < 0.7:  # a restart; otherwise a `break`, and the same loader again
                loader = make(rng.choice(counts))
            loader.load_state_dict(state)
            loader.set_epoch(epoch)
            if rng.random() < 0.2:
                iter(loader)  # and never read, as Lightning may
            events["resumes"] += 1
        assert_same(got, expected[epoch])
        events["batches"] += len(got)
        events["errors"] += sum(outcome is None for outcome in got)
    loader.close()


def soak(rounds, seed=0):
    process, events = psutil.Process(), Counter()
    gc.collect()
    before, descriptors = set(running()), process.num_fds()
    settled = process.memory_info().rss
    for number in range(rounds):
        faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
        try:
            one_round(random.Random(f"{seed} {number}"), events)
            gc.collect()
            assert set(running()) <= before, f"left behind: {running()}"
            assert process.num_fds() <= descriptors, "a descriptor was left open"
        except BaseException:
            print(f"round {number} of seed {seed} failed")
            raise
        finally:
            faulthandler.cancel_dump_traceback_later()
        if number < WARM_UP_ROUNDS:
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
    gc.freeze()  # keeps each round's collection short
    soak(arguments.rounds, arguments.seed)
