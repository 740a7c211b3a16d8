"""Devices, streams and events, and the order that they put on the uses of memory.

Each stream numbers its operations. A clock maps each stream to its last operation that is known to
have finished. The host has one, and so does each stream, for the moment at which its next
operation starts. Two uses of a block race if one writes and the later one's clock lacks the first.
"""

import threading
import weakref

import torch

DEVICES = 2


class Machine:
    """What a test can look at. `simulate()` starts each record afresh."""

    def __init__(self):
        self.running = False
        self.lock = threading.RLock()
        self.streams = []
        self.host_clock = {}
        self.blocks = weakref.WeakSet()

    def start(self):
        self.races = []  # in words
        self.waits = []  # the name of each call that made the host wait for a device
        self.launches = 0  # kernels and copies
        self.contexts = set()  # the devices on which the process would have a CUDA context
        self.initialized = False
        self.thread = _ThreadState()
        for stream in self.streams:  # caches keep streams and tensors from one test to the next
            _merge(self.host_clock, stream.clock)
        self.running = True

    def use(self, index):
        if not 0 <= index < DEVICES:
            raise RuntimeError("CUDA error: invalid device ordinal")
        self.initialized = True
        self.contexts.add(index)

    def wait(self, name, *clocks):
        with self.lock:
            self.waits.append(name)
            for clock in clocks:
                _merge(self.host_clock, clock)

    def block_at(self, address, size):
        with self.lock:
            for block in self.blocks:
                if block.address <= address and address + size <= block.address + block.size:
                    return block
        raise RuntimeError(f"CUDA error: no tensor on a device holds {size} bytes at {address:#x}")


class _ThreadState(threading.local):
    def __init__(self):
        self.device = 0
        self.streams = list(DEFAULT_STREAMS)


machine = Machine()


def _merge(clock, other):
    with machine.lock:
        for stream, tick in other.items():
            clock[stream] = max(tick, clock.get(stream, 0))


class Stream:
    def __init__(self, device=None, priority=0):
        self._open(index_of(device))
        machine.use(self.device_index)

    def _open(self, index):
        self.device_index, self.device = index, torch.device("cuda", index)
        self.cuda_stream = len(machine.streams) if len(machine.streams) >= DEVICES else 0
        self.clock = {self: 0}
        machine.streams.append(self)
        return self

    def launch(self, name, reads=(), writes=()):
        with machine.lock:
            machine.launches += 1
            _merge(self.clock, machine.host_clock)
            self.clock[self] += 1
            for block in reads:
                block.check(name, self.clock, writes=False)
                block.uses[self] = self.clock[self]
            for block in writes:
                block.check(name, self.clock, writes=True)
                block.uses[self] = self.clock[self]
                block.written = {self: self.clock[self]}

    def synchronize(self):
        machine.wait("Stream.synchronize", self.clock)

    def wait_stream(self, stream):
        _merge(self.clock, stream.clock)

    def wait_event(self, event):
        _merge(self.clock, event.clock)

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def is_capturing(self):
        return False

    def __repr__(self):
        return f"stream {self.cuda_stream} of {self.device}"


DEFAULT_STREAMS = [Stream.__new__(Stream)._open(index) for index in range(DEVICES)]


class Event:
    def __init__(self, enable_timing=False, blocking=False, interprocess=False):
        self.clock = {}

    def record(self, stream=None):
        self.clock = {}
        _merge(self.clock, (stream or current_stream()).clock)

    def wait(self, stream=None):
        (stream or current_stream()).wait_event(self)

    def query(self):
        """The device is as slow as it may be: it finishes only what the host waits for."""
        return not _pending(self.clock, machine.host_clock)

    def synchronize(self):
        machine.wait("Event.synchronize", self.clock)


def _pending(uses, *clocks):
    """The streams whose use none of the clocks knows to have finished."""
    return [s for s, tick in uses.items() if all(tick > clock.get(s, 0) for clock in clocks)]


class Block:
    """An allocation on the device `index`, or in pinned memory if that is None.

    Its allocator gives it out again as soon as it is dropped: for work on `stream`, or for any
    work if it has no stream.
    """

    def __init__(self, kind, index, stream, address=0, size=0):
        self.kind, self.index, self.stream = kind, index, stream
        self.address, self.size = address, size
        self.uses, self.written, self.recorded = {}, {}, set()
        machine.use(machine.thread.device if index is None else index)
        if index is not None:
            with machine.lock:
                machine.blocks.add(self)

    def check(self, name, clock, writes):
        with machine.lock:
            for stream in _pending(self.uses if writes else self.written, clock):
                machine.races.append(f"{name} uses {self.kind} without waiting for {stream}")

    def __del__(self):
        if not machine.running:
            return
        with machine.lock:
            clocks = machine.host_clock, self.stream.clock if self.stream else {}
            for stream in set(_pending(self.uses, *clocks)) - self.recorded:
                advice = ": it needs record_stream" if self.kind == "a tensor" else ""
                machine.races.append(f"{self.kind} is freed while {stream} may use it{advice}")


def index_of(device):
    if isinstance(device, str | torch.device):
        device = torch.device(device).index
    return current_device() if device is None else device


def current_device():
    machine.initialized = True
    return machine.thread.device


def set_device(device):
    machine.use(index_of(device))
    machine.thread.device = index_of(device)


def current_stream(device=None):
    machine.initialized = True
    return machine.thread.streams[index_of(device)]


def set_stream(stream):
    if stream.device_index != current_device():
        set_device(stream.device_index)
    machine.thread.streams[stream.device_index] = stream


def synchronize(device=None):
    index = index_of(device)
    machine.use(index)
    machine.wait("synchronize", *(s.clock for s in machine.streams if s.device_index == index))


def _exchange_device(index):
    """Makes no context, like the call with which torch leaves `torch.cuda.device`."""
    if index < 0:
        return -1
    previous, machine.thread.device = machine.thread.device, index
    return previous


def install(patches):
    """The context managers `torch.cuda.stream` and `torch.cuda.device` stay torch's own."""
    shared = {
        "is_available": lambda: True,
        "device_count": lambda: DEVICES,
        "current_stream": current_stream,
        "set_stream": set_stream,
        "synchronize": synchronize,
    }
    cuda = {
        "Stream": Stream,
        "Event": Event,
        "init": current_device,
        "is_initialized": lambda: machine.initialized,
        "current_device": current_device,
        "set_device": set_device,
        "_exchange_device": _exchange_device,
        "_maybe_exchange_device": _exchange_device,
        "default_stream": lambda device=None: DEFAULT_STREAMS[index_of(device)],
        "get_device_name": lambda device=None: "simulated GPU",
        "is_current_stream_capturing": lambda: False,
        "manual_seed_all": lambda seed: None,  # the devices draw from the CPU's generator
    }
    accelerator = {
        "current_accelerator": lambda check_available=False: torch.device("cuda"),
        "current_device_index": current_device,
        "set_device_index": set_device,
    }
    for module, functions in ((torch.cuda, cuda), (torch.accelerator, accelerator)):
        for name, function in (shared | functions).items():
            patches.setattr(module, name, function, raising=False)
    module_of = torch.get_device_module
    patches.setattr(torch, "get_device_module", lambda device=None: module_of(device or "cuda"))
