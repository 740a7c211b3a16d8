"""Two real ranks on gloo. A job is slow to start, so every check judges a part of the same one."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from support import ROOT, assert_same

pytestmark = pytest.mark.timeout(600)

EXAMPLE = ROOT / "examples" / "distributed.py"
FATAL_STEP, LAST_SAVE = 23, 20  # an epoch has 16 steps


def torchrun(*arguments):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen([*command, *map(str, arguments)], env=environment, **pipes) as job:
        try:
            output, _ = job.communicate(timeout=280)
        finally:
            job.terminate()  # which torchrun passes on to the ranks, as it cannot a kill
    return job.returncode, output


def assert_each_sample_once(batches):
    assert sorted(torch.cat([batch[0] for batch in batches]).tolist()) == list(range(512))


def check_plain_loader(ranks):
    for seen in ranks:
        assert_same(*seen["plain"])
    for epoch in range(2):
        assert_each_sample_once([batch for seen in ranks for batch in seen["plain"][0][epoch]])


def check_distributed_checkpoint(ranks):
    for seen in ranks:
        for name, batches in ("dcp, one key", 2 + 4), ("dcp, a key for each rank", 3 + 5):
            assert_same(*seen[name])
            assert len(seen[name][0]) == batches


def check_accelerate(ranks):
    for seen in ranks:
        for (is_ours, ours), (_, stock) in zip(*seen["prepared"], strict=True):
            assert is_ours
            assert_same(ours, stock)
        assert_same(*seen["prepared stateful"])
        assert "dispatch_batches=False" in seen["refusal"]
    assert_each_sample_once([b for seen in ranks for b in seen["prepared stateful"][0][2:]])


def check_restart(folder):
    assert torch.load(folder / "cut.pt")["step"] == LAST_SAVE
    code, output = torchrun(EXAMPLE, "--checkpoint", folder / "cut.pt", "--workers", 2)
    assert code == 0, output
    assert f"resuming after step {LAST_SAVE}" in output
    assert [f"epoch {n}: every sample came once" in output for n in range(3)] == [False, True, True]
    assert_same(torch.load(folder / "cut.pt")["model"], torch.load(folder / "whole.pt")["model"])


# One test, since xdist would run a shared fixture's job again in each of its processes.
def test_two_ranks_share_the_samples_and_resume_after_a_kill(tmp_path):
    _, output = torchrun(Path(__file__).with_name("two_ranks.py"), EXAMPLE, tmp_path, FATAL_STEP)
    assert "SIGKILL" in output and (tmp_path / "cut.pt").exists(), output
    ranks = [torch.load(tmp_path / f"seen-{rank}.pt") for rank in range(2)]
    check_plain_loader(ranks)
    check_distributed_checkpoint(ranks)
    check_accelerate(ranks)
    check_restart(tmp_path)
