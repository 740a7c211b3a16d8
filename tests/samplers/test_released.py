"""Orders and states that users rely on. If one fails, mend the code and not the stored values."""

import json
import zlib
from pathlib import Path

import numpy as np
import pytest

from headrace.samplers import (
    LengthGroupedBatchSampler,
    MixtureSampler,
    ShardedSampler,
    TokenBudgetBatchSampler,
)

STATES = Path(__file__).parent / "states"
LENGTHS = np.arange(30_000) ** 2 % 9973 // 7
SAMPLERS = {
    "mixture": lambda: MixtureSampler([3, 500, 20_000], [0.1, 0.3, 0.6], seed=7),
    "weighted": lambda: ShardedSampler(30_000, 2, 1, seed=7, weights=LENGTHS / 10),
    "padded": lambda: TokenBudgetBatchSampler(LENGTHS, 4096, seed=7, num_replicas=7, rank=6),
    "unpadded": lambda: TokenBudgetBatchSampler(LENGTHS, 4096, seed=7, padded=False),
    "unpadded, resized": lambda: TokenBudgetBatchSampler(LENGTHS, 8192, seed=7, padded=False),
    "grouped, resized": lambda: LengthGroupedBatchSampler(LENGTHS, 8, seed=7),
    "blocks": lambda: ShardedSampler(30_000, 2, 1, seed=7, block=64, window=4),
}


def checksum(sampler):
    return zlib.crc32(str(list(sampler)).encode())


@pytest.mark.parametrize("name", SAMPLERS)
def test_stored_states_resume_to_the_same_order(name):
    file = STATES / ("blocks.json" if name == "blocks" else "states-0.2.0.json")
    stored = json.loads(file.read_text())[name]
    sampler = SAMPLERS[name]()
    sampler.load_state_dict(stored["state"])
    assert json.loads(json.dumps(sampler.state_dict())) == stored["state"]
    assert checksum(sampler) == stored["rest"]
    sampler.set_epoch(4)
    assert checksum(sampler) == stored["next epoch"]
