"""The trainer lets go of a buffer and its file, wherever an interrupt meets them."""

import os
import socket
import weakref

import numpy as np
import psutil
import pytest
import torch
from interrupts import at_each_line

from headrace._engine.transport import codec
from headrace._engine.transport.channel import TrainerEnd, WorkerEnd
from headrace._engine.transport.leases import Leases
from headrace._engine.transport.memory import CAN_SHARE, Manifest, create_file

SIZE = 2**16


def new_buffer():
    os.ftruncate(descriptor := create_file(), SIZE)
    return descriptor


@pytest.mark.skipif(not CAN_SHARE, reason="no file is sent on this system")
def test_an_interrupt_at_any_line_leaves_no_descriptor_open():
    before = psutil.Process().num_fds()
    for interrupt in at_each_line():
        ours, theirs = socket.socketpair()
        channel, leases = TrainerEnd(ours), Leases(2)
        with theirs:
            WorkerEnd(theirs).send(b"batch", [new_buffer(), new_buffer()])
        with interrupt as hit:
            messages = channel.receive()
            lent = leases.open(Manifest([(0, SIZE), (1, SIZE)], [], [1]), channel.descriptors)
        channel.close()
        leases.close()
        assert psutil.Process().num_fds() <= before, hit
    assert (messages, list(lent)) == ([b"batch"], [1])


def test_an_interrupt_at_any_line_of_unpacking_keeps_no_buffer():
    packet = codec.pack(torch.empty(SIZE, dtype=torch.uint8), lambda address, size: (0, 0, size))
    for interrupt in at_each_line():
        buffers = {0: np.zeros(SIZE, np.uint8)}
        with interrupt as hit:
            assert codec.unpack(packet, buffers).data_ptr() == buffers[0].ctypes.data
        buffer = weakref.ref(buffers.pop(0))
        assert buffer() is None, hit
