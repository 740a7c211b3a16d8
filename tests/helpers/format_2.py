"""The loaders whose states of format 2 are in tests/resume/states."""

from long_run_datasets import Augmented, OwnIterator, StreamWithState, Windows
from released import LOADERS as OF_FORMAT_1
from released import stateful

from headrace import StatefulDataLoader

LOADERS = {
    **OF_FORMAT_1,
    "drawn-seed": lambda: StatefulDataLoader(Augmented(), 3, shuffle=True),
    "dataset-state": lambda: stateful(Windows(), num_workers=2, persistent_workers=True),
    "rare-snapshots": lambda: stateful(StreamWithState(), num_workers=1, snapshot_every_n_steps=9),
    "own-iterator": lambda: stateful(OwnIterator()),
}
