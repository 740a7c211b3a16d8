"""Two real ranks on gloo. A job is slow to start, so every check judges a part of the same one."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from support import ROOT, assert_same

pytestmark = pytest.mark.timeout(600)

EXAMPLE = ROOT / "examples" / "distributed.py"
FATAL_STEP, LAST_SAVE = 23, 20  # an epoch has 16 steps


def torchrun(*arguments, ranks=2):
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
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
        assert "dispatch_batches=False" in seen["refusal"]
    for runs in zip(*(seen["prepared stateful"] for seen in ranks), strict=True):
        for resumed, uncut in runs:
            assert_same(resumed, uncut)
        assert_each_sample_once([batch for resumed, _ in runs for batch in resumed[2:]])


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


WHOLE_AND_KILLED = """
import os, signal, sys
from pathlib import Path
import torch.distributed as dist

sys.path.insert(0, sys.argv[1])
import pretrain_text as example

def report_and_die(message, report=example.report):
    report(message)
    dist.barrier()
    if message.startswith("step 27:"):
        os.kill(os.getpid(), signal.SIGKILL)

if __name__ == "__main__":
    dist.init_process_group("gloo")
    example.train(Path(sys.argv[2], "whole"), steps=40)
    example.report = report_and_die
    example.train(Path(sys.argv[2], "cut"), steps=40)
"""


def test_pretraining_gives_the_losses_of_an_uncut_run_after_a_kill(tmp_path):
    def losses(output):
        return [float(loss) for loss in re.findall(r"step \d+: loss (\S+)", output)]

    (script := tmp_path / "whole_and_killed.py").write_text(WHOLE_AND_KILLED)
    _, output = torchrun(script, ROOT / "examples", tmp_path)
    assert "SIGKILL" in output, output
    whole, killed = losses(output)[:40], losses(output)[40:]
    assert killed == whole[:27]
    assert whole[-1] < whole[0] / 2

    example = ROOT / "examples" / "pretrain_text.py"
    code, output = torchrun(example, "--folder", tmp_path / "cut", "--steps", 40)
    assert code == 0, output
    assert "resuming after step 20" in output
    assert losses(output) == whole[20:]
    assert_same(
        *(torch.load(tmp_path / run / "checkpoint.pt")["model"] for run in ("cut", "whole"))
    )


KILLED_IN_MID_EPOCH = """
import os, signal, sys
from pathlib import Path

sys.path.insert(0, sys.argv[1])
import train_shards as example

def replace_and_die(partial, checkpoint, replace=os.replace, saves=iter(range(26, -1, -1))):
    replace(partial, checkpoint)
    if str(checkpoint).endswith(".pt") and not next(saves):
        os.kill(os.getpid(), signal.SIGKILL)

if __name__ == "__main__":
    os.replace = replace_and_die
    example.train(Path(sys.argv[2]), sys.argv[3], epochs=3)
"""


def test_training_from_shards_over_http_resumes_on_other_ranks(tmp_path):
    example, script = EXAMPLE.with_name("train_shards.py"), tmp_path / "killed.py"
    script.write_text(KILLED_IN_MID_EPOCH)
    command = [sys.executable, example, "serve", "--port=0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            urls = re.search(r"http://[\d.:]+", server.stdout.readline())[0] + "/{0..2}.tar"
            _, output = torchrun(script, example.parent, tmp_path / "run.pt", urls)
            assert "SIGKILL" in output and "epoch 1" not in output, output
            code, output = torchrun(example, "train", tmp_path / "run.pt", "--urls", urls, ranks=3)
        finally:
            server.terminate()
    assert code == 0 and "resuming epoch 1 after 84 samples" in output, output
    assert output.count("240 samples, 240 distinct, of 240") == 2
