"""Dropping a batch, an iterator or a loader never swallows an interrupt."""

import asyncio
import functools
import inspect
import os
import signal
import sys
import threading
import time
from contextlib import contextmanager

import pytest
from sample_datasets import PATIENCE, Calls, Gate, Stream, large, nothing_left

from headrace import DataLoader, StatefulDataLoader
from headrace._core import finalizers, lifetime
from support import run_python

MODES = [
    {},
    {"item_concurrency": 2},
    {"num_workers": 2},
    {"num_workers": 2, "persistent_workers": True, "device": "meta"},
    {"num_workers": 2, "worker_type": "thread", "item_concurrency": 2},
]


class Owner:
    pass


def python_run_by(drop):
    """The Python functions that run on this thread, and so could be interrupted, in `drop()`."""
    calls = []
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code))
    drop()
    sys.setprofile(None)
    return calls


@contextmanager
def exiting_on(number):
    before = signal.signal(number, lambda *_: sys.exit(143))
    try:
        yield
    finally:
        signal.signal(number, before)


def test_dropping_a_batch_runs_no_python():
    with nothing_left():
        batches = iter(DataLoader(Calls(large, 9), num_workers=1))
        held = [next(batches), next(batches).share_memory_(), next(batches).numpy()]
        assert python_run_by(held.clear) == []
        del batches


@pytest.mark.parametrize("mode", MODES, ids=str)
@pytest.mark.parametrize("kind", [DataLoader, functools.partial(StatefulDataLoader, seed=0)])
def test_dropping_an_iterator_runs_no_python(kind, mode):
    with nothing_left():
        held = [loader := kind(Calls(large, 40), batch_size=2, **mode), iter(loader)]
        del loader
        next(held[1])
        calls = python_run_by(held.clear)
    # Closing a sampler's generator is reported as a call, but handles no signal.
    assert [code for code in calls if not code.co_flags & inspect.CO_GENERATOR] == []


@pytest.mark.parametrize("how", ["dropped", "closed"])
def test_a_signal_during_a_shutdown_arrives_and_the_workers_still_end(how):
    trainer = os.getpid()

    def generate():
        try:
            yield from range(100)
        finally:
            os.kill(trainer, signal.SIGUSR1)
            Gate().wait()

    with exiting_on(signal.SIGUSR1), nothing_left():
        held = [iter(DataLoader(Stream(generate), num_workers=2))]
        next(held[0])
        with pytest.raises(SystemExit, match="143"):
            held.clear() if how == "dropped" else held[0].close()
            time.sleep(0)


@pytest.mark.skipif(sys.version_info < (3, 14), reason="calls through ctypes are not audited")
def test_no_audit_hook_runs_after_the_wait_where_it_would_swallow_a_signal():
    script = """
        import sys
        from threading import get_ident
        from headrace._core.finalizers import call_when_collected

        events, owner, main = [], set(), get_ident()
        reference = call_when_collected(owner, list, 30)
        sys.addaudithook(lambda event, _: get_ident() == main and events.append(event))
        del owner
        print(*events[events.index("_thread.start_new_thread") + 1 :])
    """
    assert run_python(script).stdout == "ctypes.call_function\n"  # This one is the wait itself.


def test_the_wait_for_a_finalizer_has_a_limit():
    go_on, done = threading.Event(), threading.Event()
    owner = Owner()
    reference = finalizers.call_when_collected(owner, lambda: go_on.wait() and done.set(), 0.01)
    del owner
    assert reference() is None and not done.is_set()
    go_on.set()
    assert done.wait(PATIENCE)


def test_a_service_whose_own_thread_drops_its_owner_does_not_wait_for_that_thread(monkeypatch):
    monkeypatch.setattr(lifetime, "GRACE_SECONDS", PATIENCE)

    class Service:
        def stop(self):
            stopped.append(True)

        def join(self, deadline):
            lifetime.join_thread(thread, deadline)

    held, stopped = [Owner()], []
    thread = threading.Thread(target=held.clear)
    lifetime.watch(held[0], Service())
    thread.start()
    thread.join(PATIENCE / 2)
    assert stopped and not thread.is_alive()


def test_an_iterator_that_is_dropped_on_its_event_loop_does_not_wait_for_it(monkeypatch):
    monkeypatch.setattr(lifetime, "GRACE_SECONDS", PATIENCE)

    class Remote:
        def __len__(self):
            return 9

        async def __getitem__(self, index):
            return index

    async def main():
        loader = DataLoader(Remote(), event_loop=asyncio.get_running_loop())
        held = [await asyncio.to_thread(iter, loader)]
        await asyncio.to_thread(next, held[0])
        await asyncio.sleep(0.01)
        began = time.monotonic()
        held.clear()
        return time.monotonic() - began

    assert asyncio.run(main()) < PATIENCE / 2


def test_a_weak_set_forgets_without_running_python():
    members, held = finalizers.WeakSet(), [Owner(), Owner()]
    members.add(held[0])
    members.add(held[1])
    assert held[1] in members
    assert python_run_by(held.pop) == []
    assert list(members) == held
