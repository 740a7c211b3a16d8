"""Cuts a run at every batch, resumes it, and compares with the run that was not cut."""

import io
import itertools

import torch

from support import assert_same


def saved(loader):
    file = io.BytesIO()
    torch.save(loader.state_dict(), file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def check_every_cut(make, cut_with=None, resume_with=({},), epochs=3):
    """`make(**options)` gives a new loader, as a restarted job would."""
    batches, cuts = [], []
    with make(**(cut_with or {})) as loader:
        cuts.append((0, saved(loader)))
        for _ in range(epochs):
            iterator = iter(loader)
            cuts.append((len(batches), saved(loader)))
            for batch in iterator:
                batches.append(batch)
                cuts.append((len(batches), saved(loader)))
            cuts.append((len(batches), saved(loader)))
    assert len(batches) >= 2 * epochs

    for (done, state), options in zip(cuts, itertools.cycle(resume_with)):
        with make(**options) as resumed:
            resumed.load_state_dict(state)
            assert_same(resumed.state_dict(), state)
            rest = []
            for _ in range(state["epoch"] + state["finished"], epochs):
                rest += resumed
        assert_same(rest, batches[done:])

        # A loop that counts its own epochs.
        with make() as resumed:
            resumed.load_state_dict(state)
            rest = []
            for epoch in range(state["epoch"], epochs):
                resumed.set_epoch(epoch)
                rest += resumed
        assert_same(rest, batches[done:])
