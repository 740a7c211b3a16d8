"""Workers end with the trainer, however it ends, even when they are stuck."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest
from sample_datasets import PATIENCE

from support import run_python, wait_until

# One interpreter forks a trainer for each line that it reads, since a new one takes seconds.
TRAINERS = """
import ctypes, json, multiprocessing, os, sys, time
from headrace import DataLoader
from headrace._engine.workers import lifeline

multiprocessing.set_start_method("fork")

def say(value):
    os.write(1, f"{json.dumps(value)}\\n".encode())

class Stuck:
    def __init__(self, native):
        self.native = native

    def __len__(self):
        return 9

    def __getitem__(self, index):
        say(os.getpid())
        while True:  # a `PyDLL` call keeps the GIL
            (ctypes.PyDLL(None).sleep if self.native else time.sleep)(100)

for line in sys.stdin:
    if trainer := os.fork():
        say(os.waitstatus_to_exitcode(os.waitpid(trainer, 0)[1]))
        continue
    case = json.loads(line)
    os.setpgid(0, 0)
    os.dup2(os.open(case["log"], os.O_WRONLY | os.O_CREAT), 2)
    say(os.getpid())
    lifeline.BY_KERNEL = case["kernel"]
    if case["then"] == "spawn":
        sys.modules["__main__"].__file__ = "missing.py"  # the worker fails as it imports this
        iter(DataLoader([bytes(2**22)], num_workers=1, multiprocessing_context="spawn"))
    batches = iter(DataLoader(Stuck(case["kernel"]), num_workers=2, persistent_workers=True))
    if case["then"] == "next":
        next(batches)
    while not os.path.exists(case["log"] + ".exit"):
        time.sleep(0.01)
    break
"""

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks, and reads /proc")


@pytest.fixture(scope="module")
def server():
    def default_interrupt():  # a test run in the background ignores it
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command = [sys.executable, "-c", TRAINERS]
    with subprocess.Popen(command, preexec_fn=default_interrupt, **pipes) as process:
        yield process
        process.kill()


class Trainer:
    def __init__(self, server, log):
        self.server, self.log, self.workers = server, log, []

    def start(self, then, kernel=True):
        case = {"then": then, "kernel": kernel, "log": str(self.log)}
        print(json.dumps(case), file=self.server.stdin, flush=True)
        self.process = psutil.Process(self.read())
        if then != "spawn":
            self.workers = [psutil.Process(self.read()) for _ in range(2)]

    def read(self):
        return json.loads(self.server.stdout.readline())

    def seconds_until_no_worker(self):
        began = time.monotonic()
        wait_until(lambda: not any(map(is_alive, self.workers)), PATIENCE)
        return time.monotonic() - began


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def limit():
    """Two seconds, and more where processes are queueing for a core."""
    return 2 * max(1, os.getloadavg()[0] / len(os.sched_getaffinity(0)))


@pytest.fixture
def trainer(server, tmp_path):
    trainer = Trainer(server, tmp_path / "log")
    yield trainer
    for process in (trainer.process, *trainer.workers):
        with suppress(psutil.NoSuchProcess):
            process.kill()


@pytest.mark.parametrize("kernel", [True, False], ids=["linux", "elsewhere"])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_killed_trainer_takes_its_workers_along(trainer, number, kernel):
    trainer.start("next", kernel)
    trainer.process.send_signal(number)
    assert trainer.seconds_until_no_worker() < limit()
    assert trainer.read() == -number


@pytest.mark.parametrize("then", ["next", "train"])
def test_ctrl_c_prints_one_traceback(trainer, then):
    trainer.start(then)
    os.killpg(trainer.process.pid, signal.SIGINT)
    assert trainer.seconds_until_no_worker() < limit()
    assert trainer.read() == -signal.SIGINT
    assert trainer.log.read_text().count("Traceback") == 1


def test_interpreter_exit_is_clean(trainer):
    trainer.start("train")
    trainer.log.with_suffix(".exit").touch()
    assert trainer.read() == 0
    assert not any(map(is_alive, trainer.workers))
    assert "Traceback" not in trainer.log.read_text()


def test_ctrl_c_ends_the_wait_for_a_spawned_worker_that_crashed(trainer):
    trainer.start("spawn")
    with suppress(psutil.NoSuchProcess, ProcessLookupError):
        wait_until(lambda: not all(map(is_alive, trainer.process.children())), PATIENCE)
        os.killpg(trainer.process.pid, signal.SIGINT)
    wait_until(lambda: not is_alive(trainer.process), PATIENCE)
    # Recent versions of Python notice the crash themselves.
    assert trainer.read() == -signal.SIGINT or "BrokenPipeError" in trainer.log.read_text()


SIGNAL_IN_A_FORK = """
import multiprocessing, os, signal, sys
from headrace import DataLoader

def signal_the_trainer():
    signal.raise_signal(int(sys.argv[1]))
    for _ in range(100):  # Python runs a handler in here, and ignores what it raises.
        pass

multiprocessing.set_start_method("fork")
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
os.register_at_fork(after_in_parent=signal_the_trainer)
try:
    list(DataLoader(range(4), num_workers=1))
except (KeyboardInterrupt, SystemExit):
    print("stopped")
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_during_a_fork_is_not_lost(number):
    assert run_python(SIGNAL_IN_A_FORK, int(number)).stdout == "stopped\n"
