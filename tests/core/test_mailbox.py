"""A mailbox loses nothing, and its timeout holds where `SimpleQueue`'s does not."""

import signal
import threading
import time

import pytest

from headrace._core.mailbox import Mailbox


@pytest.mark.parametrize("timeout", [0, 1e-6])
def test_a_timeout_that_passes_at_once_ends_the_wait(timeout):
    assert not any(Mailbox().take(timeout) for _ in range(20_000))


def test_a_timeout_that_passes_during_a_signal_handler_ends_the_wait():
    before = signal.signal(signal.SIGUSR1, lambda *_: time.sleep(0.1))
    sender = threading.Timer(0.01, signal.pthread_kill, [threading.get_ident(), signal.SIGUSR1])
    try:
        sender.start()
        assert Mailbox().take(0.05) is None
    finally:
        sender.join()
        signal.signal(signal.SIGUSR1, before)


def test_the_items_of_several_threads_all_arrive_in_order():
    mailbox, count = Mailbox(), 2000

    def send(sender):
        for number in range(count):
            mailbox.put((sender, number))

    senders = [threading.Thread(target=send, args=[sender]) for sender in range(3)]
    for sender in senders:
        sender.start()
    taken = [mailbox.take(20) for _ in range(3 * count)]
    for sender, thread in enumerate(senders):
        thread.join()
        assert [number for who, number in taken if who == sender] == list(range(count))
    assert len(mailbox) == 0
