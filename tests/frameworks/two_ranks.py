"""One rank of the job that test_torchrun.py starts. It records what it sees, then is killed."""

import functools
import itertools
import multiprocessing
import os
import runpy
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from accelerate import Accelerator, DataLoaderConfiguration
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DistributedSampler, IterableDataset

import headrace

EXAMPLE = runpy.run_path(sys.argv[1])
FOLDER, FATAL_STEP = Path(sys.argv[2]), int(sys.argv[3])
POINTS = EXAMPLE["NoisyPoints"]()


class Counter(IterableDataset):
    """A stream that has a state, which differs between the ranks."""

    start = at = 0

    def __iter__(self):
        self.at, self.start = self.start or 100 * dist.get_rank(), 0
        while self.at % 100 < 40:
            self.at += 1
            yield self.at, torch.rand(())

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.start = state["at"] if state["at"] % 100 < 40 else 0


def two_epochs(kind):
    torch.manual_seed(dist.get_rank())
    sampler = DistributedSampler(POINTS)
    loader, epochs = kind(POINTS, 64, sampler=sampler, num_workers=2), []
    for epoch in range(2):
        sampler.set_epoch(epoch)
        epochs.append(list(loader))
    return epochs


def rest_and_next_epoch(make, save, load):
    """What an uncut run and a resumed one see after the second batch of epoch 1."""
    loader = make()
    list(loader)
    batches = iter(loader)
    next(batches), next(batches)
    save(loader)
    uncut = [*batches, *loader]
    loader = make()
    load(loader)
    return [*loader, *loader], uncut


def through_dcp(name, key, make):
    return rest_and_next_epoch(
        make,
        lambda loader: dcp.save({key: loader}, checkpoint_id=FOLDER / name),
        lambda loader: dcp.load({key: loader}, checkpoint_id=FOLDER / name),
    )


def prepare(loader, **configuration):
    configuration = DataLoaderConfiguration(**configuration)
    return Accelerator(cpu=True, dataloader_config=configuration).prepare(loader)


def prepared_epoch(kind, dispatch):
    torch.manual_seed(0)
    loader = prepare(kind(POINTS, 64, shuffle=True), dispatch_batches=dispatch)
    return isinstance(loader, headrace.DataLoader), list(loader)


def with_accelerate():
    stock = [prepared_epoch(torch.utils.data.DataLoader, dispatch) for dispatch in (False, True)]
    headrace.enable_accelerate()
    ours = [prepared_epoch(headrace.DataLoader, dispatch) for dispatch in (False, True)]

    def stateful(seed=1, **configuration):
        loader = headrace.StatefulDataLoader(POINTS, 64, shuffle=True, seed=seed)
        return prepare(loader, use_stateful_dataloader=True, **configuration)

    state = {}
    torch.manual_seed(dist.get_rank())  # so that the ranks would draw different seeds
    resumed = [
        rest_and_next_epoch(
            functools.partial(stateful, seed),
            lambda loader: state.update(loader.state_dict()),
            lambda loader: loader.load_state_dict(state),
        )
        for seed in (1, None)
    ]
    try:
        refusal = repr(stateful(dispatch_batches=True))
    except ValueError as error:
        refusal = str(error)
    return {"prepared": (ours, stock), "prepared stateful": resumed, "refusal": refusal}


def die_at(step):
    steps = itertools.count(1)

    def count(*_):
        if next(steps) == step and dist.get_rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)

    register_optimizer_step_post_hook(count)


if __name__ == "__main__":
    multiprocessing.set_start_method("fork")  # No other worker could import the example's classes.
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    seen = {
        "plain": (two_epochs(headrace.DataLoader), two_epochs(torch.utils.data.DataLoader)),
        "dcp, one key": through_dcp(
            "map",
            "loader",
            lambda: headrace.StatefulDataLoader(
                POINTS, 64, sampler=DistributedSampler(POINTS), seed=1
            ),
        ),
        "dcp, a key for each rank": through_dcp(
            "stream", f"loader-{rank}", lambda: headrace.StatefulDataLoader(Counter(), 8, seed=1)
        ),
        **with_accelerate(),
    }
    torch.save(seen, FOLDER / f"seen-{rank}.pt")
    EXAMPLE["train"](FOLDER / "whole.pt")
    die_at(FATAL_STEP)
    EXAMPLE["train"](FOLDER / "cut.pt")
