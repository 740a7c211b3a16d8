"""`decode=True` for an `ImageFolder`: a shallow copy that leaves its files encoded."""

import copy
from typing import Any

from PIL import Image
from torch.utils.data import ConcatDataset, Subset
from torchvision.datasets import DatasetFolder
from torchvision.datasets.folder import default_loader, pil_loader

from headrace import _scope
from headrace._decode import files
from headrace._decode.image_decoder import ImageDecoder
from headrace._decode.image_plan import sample_name


class Folders:
    """The folders in a dataset, and the dataset with each of them taken over."""

    def __init__(self, dataset: Any) -> None:
        self.decoders: list[ImageDecoder] = []
        self.others: list[Any] = []
        self._settings: list[tuple[DatasetFolder, tuple[Any, ...]]] = []
        self.dataset = self._take_over(dataset)

    def are_outdated(self) -> bool:
        """Whether the user has swapped a transform since the copies were made."""
        return any(
            now is not then
            for folder, settings in self._settings
            for now, then in zip(_settings(folder), settings, strict=True)
        )

    def _take_over(self, dataset: Any) -> Any:
        if not isinstance(dataset, Subset | ConcatDataset | DatasetFolder):
            self.others.append(dataset)
            return dataset
        clone: Any = copy.copy(dataset)
        if isinstance(dataset, Subset):
            clone.dataset = self._take_over(dataset.dataset)
        elif isinstance(dataset, ConcatDataset):
            clone.datasets = [self._take_over(part) for part in dataset.datasets]
        else:
            self._settings.append((dataset, _settings(dataset)))
            given = dataset.transform
            decoder = given if isinstance(given, ImageDecoder) else ImageDecoder(given)
            self.decoders.append(decoder)
            calls = _Calls(decoder)
            if decoder is not given:
                clone.transform = calls.transform
            if dataset.loader in (default_loader, pil_loader):
                clone.loader = calls.loader
        return clone


class _Calls:
    """Outside a loader's batch, as in a `worker_init_fn`, these do what the originals do."""

    def __init__(self, decoder: ImageDecoder) -> None:
        self._decoder = decoder

    def loader(self, path: str) -> Image.Image:
        """A real RGB image for an overridden `__getitem__`, which is read only if it is used."""
        scope = _scope.current.get()
        sample = "the image" if scope is None else sample_name(scope)
        image, name = files.open_image(path, sample, self._decoder._plan.max_pixels)
        return image if image.mode == "RGB" else files.load_rgb(image, name)

    def transform(self, *images: Any, **named: Any) -> Any:
        if named and self._decoder._transform is not None:  # as Albumentations is called
            return self._decoder._transform(*images, **named)
        scope = _scope.current.get()
        if scope is None or len(images) != 1:
            return self._decoder(*images)
        return self._decoder._plan_for(scope.draft).in_loader(scope, images[0], as_rgb=False)


def _settings(folder: DatasetFolder) -> tuple[Any, ...]:
    return folder.transform, folder.target_transform, folder.loader
