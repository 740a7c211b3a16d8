"""`device="cuda"`: what a copy keeps, and which streams and devices the loader uses."""

import asyncio
from collections import UserDict
from types import SimpleNamespace

import image_files as files
import pytest
import torch
from sample_datasets import Calls, first
from torchvision import tv_tensors

from headrace import DataLoader, ImageDecoder
from support import needs_cuda, needs_simulated_cuda, needs_two_gpus

pytestmark = needs_cuda
workers = pytest.mark.parametrize("workers", [0, 1])


def moved(sample, workers):
    (batch,) = DataLoader([sample], device="cuda", num_workers=workers, collate_fn=first)
    return batch


def waited_only_at_the_end(gpu):
    """When the iterator is closed, it waits until its pinned buffers have been read."""
    return gpu is None or gpu.waits == ["Event.synchronize"]


@workers
def test_a_tensor_subclass_keeps_its_type_and_metadata_and_is_copied_ahead(gpu, workers):
    boxes = tv_tensors.BoundingBoxes([[1, 2, 3, 4]], format="XYWH", canvas_size=(8, 9))
    mask = tv_tensors.Mask(torch.ones(1, 1).expand(2, 3))
    batch = moved({"boxes": boxes, "mask": mask}, workers)
    assert waited_only_at_the_end(gpu)
    assert [type(value) for value in batch.values()] == [tv_tensors.BoundingBoxes, tv_tensors.Mask]
    assert (batch["boxes"].format, batch["boxes"].canvas_size) == (boxes.format, (8, 9))
    assert batch["boxes"].is_cuda and batch["boxes"].tolist() == [[1, 2, 3, 4]]
    assert batch["mask"].is_cuda and batch["mask"].tolist() == mask.tolist()


class Tagged(torch.Tensor):
    def to(self, device):
        result = super().to(device)
        result.tag = self.tag
        return result


class WithLengths(UserDict):
    def to(self, device):
        return WithLengths(self, tokens=self["tokens"].to(device))


@workers
def test_a_class_with_its_own_to_method_is_moved_by_it(workers):
    tagged = torch.ones(2).as_subclass(Tagged)
    tagged.tag = "kept"
    mapping = WithLengths(tokens=torch.ones(2), lengths=torch.ones(1))
    tagged, mapping = moved((tagged, mapping), workers)
    assert tagged.is_cuda and tagged.tag == "kept"
    assert mapping["tokens"].is_cuda and mapping["lengths"].is_cpu


@workers
@pytest.mark.parametrize("name", ["BatchEncoding", "BatchFeature"])
def test_a_hugging_face_batch_is_copied_ahead(gpu, workers, name):
    import transformers

    sample = getattr(transformers, name)({"input_ids": torch.arange(3), "text": ["a"]})
    batch = moved(sample, workers)
    assert waited_only_at_the_end(gpu)
    assert type(batch) is type(sample) and batch["text"] == ["a"]
    assert batch.input_ids.is_cuda and batch.input_ids.tolist() == [0, 1, 2]
    assert sample.input_ids.is_cpu


@needs_simulated_cuda
@workers
def test_images_decoded_into_plain_objects_are_kept_for_the_trainers_stream(gpu, workers):
    decoder, jpegs = ImageDecoder(files.recipe()), files.jpegs(4)
    dataset = Calls(lambda index: SimpleNamespace(image=decoder(jpegs[index])), 4)
    options = {"decode": True, "device": "cuda", "num_workers": workers, "collate_fn": list}
    means = [each.image.mean() for batch in DataLoader(dataset, 2, **options) for each in batch]
    assert [mean.is_cuda for mean in means] == [True] * 4
    assert gpu.races == []


@workers
def test_every_epoch_and_loader_copies_on_the_same_side_stream(monkeypatch, workers):
    streams, record = set(), torch.cuda.Event.record

    def noting(event, stream):
        streams.add(stream.cuda_stream)
        record(event, stream)

    monkeypatch.setattr(torch.cuda.Event, "record", noting)
    for _ in range(3):
        moved(torch.ones(2), workers)
    assert len(streams - {torch.cuda.default_stream().cuda_stream}) == len(streams) == 1


@needs_two_gpus
class TestOnRankOne:
    @pytest.fixture(autouse=True)
    def gpu_0_is_left_alone(self, gpu):
        with torch.cuda.device(0):
            yield
        assert gpu is None or gpu.contexts == {1}

    @workers
    def test_naming_the_device_is_enough(self, workers):
        batches = DataLoader(range(2), device="cuda:1", num_workers=workers)
        assert [batch.device.index for batch in batches] == [1, 1]
        assert torch.cuda.current_device() == 0

    @workers
    def test_pinning(self, workers):
        torch.cuda.set_device(1)
        (batch,) = DataLoader([0], pin_memory=True, num_workers=workers)
        assert batch.is_pinned()

    @workers
    def test_decoding(self, workers):
        torch.cuda.set_device(1)
        options = {"decode": files.recipe(), "device": "cuda", "num_workers": workers}
        ((images, _),) = DataLoader(files.Files(files.jpegs(2)), 2, **options)
        assert images.device.index == 1

    @workers
    def test_async_for(self, workers):
        async def indices():
            loader = DataLoader(range(2), device="cuda", num_workers=workers)
            return [(batch + 1).device.index async for batch in loader]

        torch.cuda.set_device(1)
        with torch.cuda.stream(torch.cuda.Stream()):
            assert asyncio.run(indices()) == [1, 1]

    @pytest.mark.parametrize(
        "options", [{"item_concurrency": 2}, {"num_workers": 1, "worker_type": "thread"}], ids=str
    )
    def test_a_dataset_on_our_threads_has_the_trainers_device(self, options):
        torch.cuda.set_device(1)
        (batch,) = DataLoader(Calls(lambda _: torch.cuda.current_device(), 2), 2, **options)
        assert batch.tolist() == [1, 1]

    def test_an_async_dataset_has_the_trainers_device(self):
        class Devices(Calls):
            async def __getitem__(self, index):
                return self.make(), await asyncio.to_thread(self.make)

        torch.cuda.set_device(1)
        assert list(DataLoader(Devices(torch.cuda.current_device, 1), None)) == [[1, 1]]
