"""Seeds the random number generators, either once for each worker as torch does, or from a key.

A key says where in the run the numbers are drawn, so they do not depend on who draws them. The
global generators are those of torch on the CPU, of NumPy and of Python's `random`.
"""

import hashlib
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

# A key names one sequence of random numbers. An example is (seed, epoch, rank, batch number).
Key = tuple[int | str, ...]


def derive(key: Key) -> int:
    """A 62-bit seed for `key`. Saved states depend on this function: it must never change."""
    digest = hashlib.blake2b(" ".join(map(str, key)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 2


def draw(generator: torch.Generator | None) -> int:
    """One seed, drawn as torch's loader draws it."""
    return int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator))


def seed_worker(base: int, worker: int) -> None:
    """Seed a new worker process as torch does."""
    random.seed(base + worker)
    torch.manual_seed(base + worker)
    words = np.random.SeedSequence([worker, base & 0xFFFFFFFF, base >> 32, 0]).generate_state(4)
    np.random.seed(words)


def seed_generators(key: Key) -> None:
    """Seed the three global CPU generators. `torch.manual_seed` would reach CUDA's too."""
    seed = derive(key)
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    # Python and NumPy share an algorithm, so equal words would give equal numbers.
    np.random.seed([seed & 0xFFFFFFFF, seed >> 32, 1])


def _numpy_state() -> Any:
    """NumPy takes the words back one by one, which is four times as fast from a list."""
    state: Any = np.random.get_state(legacy=False)
    if state["bit_generator"] == "MT19937":
        state["state"]["key"] = state["state"]["key"].tolist()
    return state


@contextmanager
def generators_kept(others: Sequence[torch.Generator] = ()) -> Iterator[None]:
    """Leave the global CPU generators, and `others`, as they were found."""
    torch_states = [(each, each.get_state()) for each in (torch.default_generator, *others)]
    python_state, numpy_state = random.getstate(), _numpy_state()

    def restore() -> None:
        for generator, state in torch_states:
            generator.set_state(state)
        random.setstate(python_state)
        np.random.set_state(numpy_state)

    try:
        yield
        restore()
    except BaseException:  # Unlike `finally`, this also covers an interrupt of the line above.
        restore()
        raise


@contextmanager
def seeded(key: Key | None) -> Iterator[None]:
    """Seed the global CPU generators inside the block only. None leaves them alone."""
    if key is None:
        yield
        return
    with generators_kept():
        seed_generators(key)
        yield
