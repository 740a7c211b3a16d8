"""Workers that a fork server starts, as it does by default from Python 3.14 on."""

import signal
import subprocess
import sys
from contextlib import suppress

import psutil
from sample_datasets import PATIENCE

from support import wait_until

TRAINER = """
import multiprocessing, os, signal, time, warnings
import torch
from headrace import StatefulDataLoader

class Samples:
    def __len__(self):
        return 32

    def __getitem__(self, index):
        return torch.rand(2**14)

class Stuck(Samples):
    def __getitem__(self, index):
        print(os.getpid(), flush=True)
        time.sleep(600)

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    multiprocessing.set_start_method("forkserver")
    multiprocessing.set_forkserver_preload(["headrace"])  # This saves seconds for each worker.
    expected = torch.cat(list(StatefulDataLoader(Samples(), 2, seed=0)))
    with StatefulDataLoader(Samples(), 2, seed=0, num_workers=1) as loader:
        batches = iter(loader)
        first = next(batches)
        (worker,) = multiprocessing.active_children()
        assert type(worker).__name__ == "ForkServerProcess"
        worker.kill()
        assert torch.equal(torch.cat([first, *batches]), expected)
        assert loader.stats().replaced_workers == 1
    assert not multiprocessing.active_children()
    list(StatefulDataLoader(Stuck(), seed=0, num_workers=1))
"""


def has_ended(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def test_a_killed_worker_is_replaced_and_a_killed_trainer_leaves_none(tmp_path):
    (script := tmp_path / "train.py").write_text(TRAINER)
    with subprocess.Popen([sys.executable, script], stdout=subprocess.PIPE) as trainer:
        try:
            worker = psutil.Process(int(trainer.stdout.readline()))
        finally:
            trainer.kill()
    assert trainer.returncode == -signal.SIGKILL
    wait_until(lambda: has_ended(worker), PATIENCE)
