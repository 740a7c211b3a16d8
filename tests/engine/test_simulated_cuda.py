"""The simulated device can fail: it notices each mistake that it is there to notice."""

import ctypes

import numpy as np
import pytest
import torch
from sample_datasets import Calls, large

from headrace import DataLoader
from headrace._engine import transfer
from support import needs_simulated_cuda

pytestmark = needs_simulated_cuda


def take_races(gpu):
    """Races that are left in the record fail the test."""
    races, gpu.races = set(gpu.races), []
    return races


def train(workers):
    with DataLoader(Calls(large, 4), device="cuda", num_workers=workers) as loader:
        return [batch.mean() for batch in loader]


@pytest.mark.parametrize("workers", [0, 1])
class TestMutations:
    def test_the_loader_as_it_is_has_no_race(self, gpu, workers):
        train(workers)
        assert gpu.races == []

    def test_the_host_waits_only_for_a_device_that_falls_behind(self, gpu, workers, monkeypatch):
        waits, synchronize = [], torch.cuda.Event.synchronize
        monkeypatch.setattr(torch.cuda.Event, "synchronize", lambda event: waits.append(event))
        monkeypatch.setattr(torch.cuda.Event, "query", lambda event: synchronize(event) or True)
        train(workers)
        assert (waits, gpu.races) == ([], [])

    def test_without_record_stream(self, gpu, workers, monkeypatch):
        with monkeypatch.context() as patch:
            patch.setattr(torch.Tensor, "record_stream", lambda *_: None)
            train(workers)
        assert take_races(gpu) == {
            "a tensor is freed while stream 0 of cuda:0 may use it: it needs record_stream"
        }

    def test_without_the_wait_for_the_event(self, gpu, workers, monkeypatch):
        monkeypatch.setattr(torch.cuda.Stream, "wait_event", lambda *_: None)
        train(workers)
        assert any("mean.default uses a tensor without waiting" in r for r in take_races(gpu))

    def test_without_the_wait_for_the_buffers(self, gpu, workers, monkeypatch):
        monkeypatch.setattr(torch.cuda.Event, "synchronize", lambda _: None)
        train(workers)
        assert any(race.startswith("pinned memory is freed while") for race in take_races(gpu))

    def test_without_keeping_the_pinned_source(self, gpu, workers, monkeypatch):
        monkeypatch.setattr(transfer.Upload, "keep", lambda *_: None)
        train(workers)
        (race,) = take_races(gpu)
        assert race.startswith("pinned memory is freed while stream")


def test_refilling_pinned_memory_during_its_copy_is_a_race(gpu):
    source = torch.ones(3).pin_memory()
    source.to("cuda", non_blocking=True)
    source.sum()
    assert gpu.races == []
    source.zero_()
    torch.cuda.synchronize()
    assert take_races(gpu) == {
        "aten.zero_.default uses pinned memory without waiting for stream 0 of cuda:0"
    }


def test_reading_a_copy_to_the_host_too_early_is_a_race(gpu):
    result = torch.ones(3, device="cuda").to("cpu", non_blocking=True)
    result.numpy()
    assert len(take_races(gpu)) == 1
    torch.cuda.current_stream().synchronize()
    assert result.tolist() == [1, 1, 1] and gpu.races == []


def test_one_stream_may_wait_for_another(gpu):
    side, tensor = torch.cuda.Stream(), torch.ones(3, device="cuda")
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        tensor[1:].add_(1)
    torch.cuda.current_stream().wait_event(side.record_event())
    assert tensor.tolist() == [1, 2, 2] and gpu.races == []


WAITS = {
    "x[0].item()": ["_local_scalar_dense"],
    "bool(x.any())": ["_local_scalar_dense"],
    "x.cpu()": ["copy to host"],
    "x.tolist()": ["copy to host"],
    "host.copy_(x)": ["copy to host"],
    "host.cuda()": ["copy to device"],
    "x.copy_(host)": ["copy to device"],
    "x.new_tensor([1])": ["copy to device"],
    "torch.tensor([1], device='cuda')": ["copy to device"],
    "host.to('cuda', non_blocking=True)": ["unpinned copy to device"],
    "torch.cuda.synchronize()": ["synchronize"],
    "x.nonzero()": ["nonzero"],
    "x[x > 0]": ["index"],
    "x[[0, 1]]": ["index"],
    "x[x > 0] = -x": ["index_put_"],
    "x[x > 0] = 0": [],
    "x[1:] = 0": [],
    "x[x.long()] = x * torch.tensor(2)": [],
    "torch.where(x > 0, x, torch.arange(3, device=x.device)).double().repeat_interleave(2)": [],
}


@pytest.mark.parametrize("statement", WAITS)
def test_waits_for_the_device_are_counted(gpu, statement):
    exec(statement, {"torch": torch, "x": torch.ones(3, device="cuda"), "host": torch.ones(3)})
    assert gpu.waits == WAITS[statement]


def test_devices_do_not_mix(gpu):
    tensor = torch.ones(3, device="cuda:1")
    assert (tensor + 1)[1:].device == torch.device("cuda:1") and gpu.contexts == {1}
    for other in (torch.ones(3), torch.ones(3, device="cuda:0")):
        with pytest.raises(RuntimeError, match="same device"):
            tensor + other
    with pytest.raises(TypeError, match="to numpy"):
        tensor.numpy()


@pytest.mark.parametrize("waits", [True, False])
def test_dalis_output_must_outlive_its_copy(gpu, waits):
    from nvidia import dali

    with dali.Pipeline(2, 1, 1, prefetch_queue_depth=1) as pipeline:
        pipeline.set_outputs(dali.fn.external_source(name="rows").gpu() + 1)
    pipeline.feed_input("rows", np.arange(6, dtype=np.int32).reshape(2, 3))
    pipeline.schedule_run()
    (output,) = pipeline.share_outputs()
    pipeline.release_outputs()
    assert isinstance(output, dali.tensors.TensorListGPU) and output.device_id() == 1
    with torch.cuda.stream(stream := torch.cuda.Stream(1)):
        tensor = torch.empty(2, 3, dtype=torch.int32, device="cuda:1")
        pointer, handle = ctypes.c_void_p(tensor.data_ptr()), ctypes.c_void_p(stream.cuda_stream)
        output.copy_to_external(pointer, cuda_stream=handle, non_blocking=True)
        if waits:
            stream.synchronize()
        del output
        assert tensor.tolist() == [[1, 2, 3], [4, 5, 6]]
    early = {f"DALI's output is freed while {stream} may use it"}
    assert take_races(gpu) == (set() if waits else early)
