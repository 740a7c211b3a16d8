"""The loaders whose states of format 3 are in tests/resume/states."""

from format_2 import LOADERS as OF_FORMAT_2
from long_run_datasets import Augmented, Stream, augmented
from released import stateful

from headrace import streams
from headrace.samplers import ShardedSampler


class Documents:
    """They draw, so a resume must read them again with the same seeds."""

    def __len__(self):
        return 300

    def __getitem__(self, index):
        return (100 * augmented(index)).long()


def mixed(*sources):
    return streams.mix([streams.shuffle(each, 4) for each in sources], [2, 1])


LOADERS = {
    **OF_FORMAT_2,
    "blocks": lambda: stateful(Augmented(), sampler=ShardedSampler(10, block=2, window=2)),
    "fixed-epochs": lambda: stateful(Augmented(), shuffle=True, batches_per_epoch=5),
    "shared-order": lambda: stateful(mixed(Augmented(), Augmented(7)), num_workers=2),
    "split": lambda: stateful(streams.split(mixed(Augmented(), Stream()), 2, 1)),
    "packed": lambda: stateful(streams.pack(streams.shuffle(Documents(), 50), 125), num_workers=2),
}
