"""Async datasets, `event_loop` and `async for`."""

import asyncio
import sys
import threading
import time
from contextlib import suppress

import pytest
import torch
from sample_datasets import PATIENCE, Calls, Gate, failing_at, nothing_left, values
from torch.utils.data import Subset

from headrace import DataLoader, sample_rng

THREAD = {"num_workers": 1, "worker_type": "thread"}
PLACES = [{}, {"num_workers": 1}, THREAD]


class Awaits(Calls):
    async def __getitem__(self, index):
        await asyncio.sleep(0)
        result = self.make(index)
        return await result if asyncio.iscoroutine(result) else result


class Hangs(Awaits):
    """Samples from `good` on never come."""

    def __init__(self, good):
        self.good, self.length, self.waiting = good, 12, 0

    async def make(self, index):
        if index >= self.good:
            self.waiting += 1
            try:
                await asyncio.Event().wait()
            finally:
                self.waiting -= 1
        return index


class Ticks:
    closed = 0

    async def __aiter__(self):
        try:
            for tick in range(5):
                await asyncio.sleep(0)
                yield tick
        finally:
            self.closed += 1


async def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        await asyncio.sleep(0.002)


def run(main):
    """Run `main(loop)`, which must leave no task, thread or process."""

    async def checked():
        await main(asyncio.get_running_loop())
        await until(lambda: len(asyncio.all_tasks()) == 1)

    with nothing_left():
        asyncio.run(checked())


@pytest.mark.parametrize("place", PLACES, ids=str)
def test_exactly_that_many_tasks_are_in_flight(place):
    arrived, left = [], []

    async def meet(index):
        arrived.append(index)
        assert len(arrived) - len(left) <= 4
        await until(lambda: len(arrived) >= index // 4 * 4 + 4)
        left.append(index)
        return index

    with nothing_left():
        loader = DataLoader(Awaits(meet, 16), batch_size=8, item_concurrency=4, **place)
        assert values(loader) == [list(range(8)), list(range(8, 16))]


@pytest.mark.parametrize("place", PLACES, ids=str)
def test_an_async_stream(place):
    with nothing_left():
        loader = DataLoader(Ticks(), batch_size=2, transform=lambda i, tick: i + tick, **place)
        assert values(loader) == values(loader) == [[0, 2], [4, 6], [8]]


def test_an_abandoned_async_stream_is_closed(monkeypatch):
    monkeypatch.setattr("headrace._core.lifetime.GRACE_SECONDS", PATIENCE)  # for a busy machine
    stream = Ticks()
    with nothing_left():
        next(iter(DataLoader(stream)))
    assert stream.closed == 1


def test_a_stream_that_is_its_own_iterator_is_not_closed():
    class Session:
        is_open = True

        def __aiter__(self):
            self.left = 2
            return self

        async def __anext__(self):
            if not (self.left and self.is_open):
                raise StopAsyncIteration
            self.left -= 1
            return self.left

        async def aclose(self):
            self.is_open = False

    loader = DataLoader(Session(), batch_size=None)
    assert list(loader) == list(loader) == [1, 0]


def test_async_datasets_inside_torchs_wrappers():
    dataset = Subset(Awaits(int, 2) + Calls(lambda i: 10 + i, 2), [3, 1])
    assert values(DataLoader(dataset, batch_size=2)) == [[11, 1]]


def test_the_own_loop_is_the_same_in_every_epoch_and_runs_no_transform():
    loader = DataLoader(
        Awaits(lambda _: (id(asyncio.get_running_loop()), threading.get_ident()), 1),
        batch_size=None,
        transform=lambda _, sample: (sample[0], sample[1] != threading.get_ident()),
    )
    (one,), (two,) = list(loader), list(loader)
    assert one == two and one[1]


def test_sample_rng_follows_a_task():
    def numbers(kind, **options):
        torch.manual_seed(0)
        return values(DataLoader(kind(lambda _: sample_rng().random(), 6), 3, **options))

    assert numbers(Awaits, item_concurrency=3) == numbers(Calls)


@pytest.mark.parametrize("place", PLACES, ids=str)
def test_an_error_comes_at_its_turn(place):
    loader = DataLoader(Awaits(failing_at(2), 6), batch_size=2, item_concurrency=3, **place)
    with nothing_left():
        batches = iter(loader)
        assert next(batches).tolist() == [0, 1]
        with pytest.raises(ValueError, match="While loading sample 2"):
            next(batches)
        assert values(batches) == [[4, 5]]


@pytest.mark.skipif(sys.version_info < (3, 11), reason="needs Task.cancelling")
def test_a_sample_that_awaits_something_cancelled_fails_only_its_own_batch():
    last_is_queued = Gate()

    async def make(index):
        if index == 0:
            await asyncio.to_thread(last_is_queued.wait)
            raise asyncio.CancelledError
        return index

    def indices():  # read where the batch is started
        yield 2
        last_is_queued.open()

    sampler = [[0], [1], indices()]
    batches = iter(DataLoader(Awaits(make, 3), batch_sampler=sampler, prefetch_factor=3, **THREAD))
    with pytest.raises(RuntimeError, match="cancelled"):
        next(batches)
    assert values(batches) == [[1], [2]]


@pytest.mark.parametrize("place", PLACES, ids=str)
def test_async_for(place):
    async def main(_):
        loader = DataLoader(range(5), batch_size=2, **place)
        for _ in range(2):
            assert values([batch async for batch in loader]) == [[0, 1], [2, 3], [4]]

    run(main)


def test_async_for_leaves_the_loop_free():
    gate = Gate()

    async def main(loop):
        def make(index):
            loop.call_soon_threadsafe(gate.open)
            return gate.wait() or index

        assert values([batch async for batch in DataLoader(Calls(make, 1))]) == [[0]]

    run(main)


@pytest.mark.parametrize("place", [{}, THREAD], ids=str)
def test_samples_are_awaited_on_the_users_loop(place):
    async def main(loop):
        dataset = Awaits(lambda _: asyncio.get_running_loop() is loop, 2)
        loader = DataLoader(dataset, batch_size=2, event_loop=loop, **place)
        assert values([batch async for batch in loader]) == [[True, True]]
        with pytest.raises(RuntimeError, match="async for"):
            iter(loader)

    run(main)


def test_a_loop_that_is_not_running_is_an_error():
    loop = asyncio.new_event_loop()
    loader = DataLoader(Awaits(int, 2), event_loop=loop)
    with loader, pytest.raises(RuntimeError, match="not running"):
        list(loader)
    loop.close()


@pytest.mark.parametrize("place", [{}, THREAD], ids=str)
@pytest.mark.parametrize("users_loop", [False, True])
def test_cancellation_leaves_no_task(place, users_loop):
    async def main(loop):
        dataset, chosen = Hangs(0), loop if users_loop else None
        loader = DataLoader(dataset, 4, item_concurrency=3, event_loop=chosen, **place)
        consumer = asyncio.ensure_future(anext(aiter(loader)))
        await until(lambda: dataset.waiting == 3)
        consumer.cancel()
        with pytest.raises(asyncio.CancelledError):
            await consumer
        await until(lambda: dataset.waiting == 0)

    run(main)


def test_break_leaves_no_task_and_does_not_wait_on_the_loop(monkeypatch):
    monkeypatch.setattr("headrace._core.lifetime.GRACE_SECONDS", PATIENCE)
    monkeypatch.setattr("headrace._engine.workers.worker.GRACE_SECONDS", PATIENCE)

    async def main(loop):
        dataset = Hangs(2)
        async for _ in DataLoader(dataset, 2, item_concurrency=2, event_loop=loop, **THREAD):
            await until(lambda: dataset.waiting == 2)
            began = time.monotonic()
            break
        await until(lambda: dataset.waiting == 0)
        assert time.monotonic() - began < PATIENCE / 2

    run(main)


@pytest.mark.parametrize("place", PLACES[1:], ids=str)
def test_an_error_out_of_async_for_leaves_nothing(place):
    async def main(_):
        with suppress(ValueError):
            async for _ in DataLoader(Awaits(failing_at(0), 9), **place):
                pytest.fail("no error")

    run(main)


@pytest.mark.parametrize("options", PLACES)
def test_a_stream_may_start_a_task_in_aiter(options):
    class Produces:
        def __aiter__(self):
            self.tasks = [asyncio.create_task(asyncio.sleep(0, tick)) for tick in range(3)]
            return self

        async def __anext__(self):
            if not self.tasks:
                raise StopAsyncIteration
            return await self.tasks.pop(0)

    assert list(DataLoader(Produces(), None, **options)) == [0, 1, 2]


def test_to_thread_is_as_wide_as_item_concurrency_and_leaves_no_thread():
    barrier, before = threading.Barrier(48, timeout=PATIENCE), set(threading.enumerate())
    dataset = Awaits(lambda _: asyncio.to_thread(barrier.wait), 48)
    with DataLoader(dataset, 48, item_concurrency=48) as loader:
        assert [sorted(batch.tolist()) for batch in loader] == [list(range(48))]
    assert set(threading.enumerate()) <= before
