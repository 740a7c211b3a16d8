"""Turns a loader's `decode` option into a `Decoder`."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any

import torch
from PIL import Image
from torch.utils.data import (
    ConcatDataset,
    Subset,
    default_collate,
    default_convert,
    get_worker_info,
)
from torch.utils.data.dataloader import DataLoader
from torchvision.datasets import DatasetFolder

from headrace._core.context import BatchContext
from headrace._core.decoder import DecodePlan, Decoder
from headrace._core.messages import Result, Route
from headrace._core.options import Options, parse_device
from headrace._core.stopwatch import COLLATE, call_as
from headrace._decode import recording
from headrace._decode.cache.store import Store
from headrace._decode.codecs import dali
from headrace._decode.images import ImageBatches, ImageSettings
from headrace._decode.recording import Recording
from headrace._decode.transforms.fields import transform_field
from headrace._decode.transforms.run import as_tensor
from headrace._decode.user_graph import GraphBatches
from headrace._fetch.datasets import is_async
from headrace._graph_decoder import GraphDecoder
from headrace._image_decoder import ImageDecoder
from headrace._integrations import image_arrays, pillow, reseeding, torchvision
from headrace.collate._walk import replace, replace_field

# Bounds on the search for `ImageDecoder`s inside a dataset, which may hold millions of paths.
_MOST_OBJECTS, _MOST_ITEMS = 2000, 32
_NO_PIL_IMAGES = (
    "With decode=True, an ImageFolder's PIL images are delivered as uint8 tensors of shape "
    "(C, H, W). To get PIL images, leave decode out."
)


def decoder_for(
    loader: DataLoader[Any], options: Options, store: Store | None, is_first: bool
) -> Decoder:
    """`is_first` says that the loader has not delivered a batch yet."""
    given, batched = options.decode, loader.batch_sampler is not None
    is_custom = loader.collate_fn is not (default_collate if batched else default_convert)
    collate_fn = partial(call_as, COLLATE, loader.collate_fn) if is_custom else loader.collate_fn
    if isinstance(given, GraphDecoder):
        if store is not None:
            raise ValueError("cache cannot see into a GraphDecoder: leave one of the two out")
        plan = DecodePlan(_device(options, [given]), True, "next" if is_custom else "stage")
        graph = given._define, given._inputs, given._outputs
        return GraphBatches(plan, *graph, collate_fn, batched, options.on_error)

    folders = list(_folders(loader.dataset)) if given is True else []
    if given is True:
        for_field = None
        named = [each.transform for each in folders if isinstance(each.transform, ImageDecoder)]
    else:
        for_field = given if isinstance(given, ImageDecoder) else ImageDecoder(given)
        named = [for_field]
    decoders = [*named, *_decoders_in(loader.dataset)]
    settings = ImageSettings.combined([decoder._settings for decoder in decoders])
    device = _device(options, named)
    in_stage = settings.needs_stage(device)
    threaded = (
        (options.worker_type == "thread" and loader.num_workers > 0)
        or options.item_concurrency > 1
        or is_async(loader.dataset)
    )
    # A `collate_fn` needs pixels. On threads its draws would also depend on their timing.
    is_late = is_custom and (in_stage or threaded)
    plan = DecodePlan(device, in_stage, "next" if is_late else "worker", bool(for_field or folders))
    threads = 1 if loader.num_workers else dali.default_threads()
    found = [(folder, _parts(folder)) for folder in folders]
    common = plan, settings, collate_fn, batched, threads, store
    takes_programs = batched and not (is_custom or for_field) and options.transform is None
    is_unproven = is_first and not decoders
    return _LoaderImages(*common, threaded, for_field, found, is_unproven, takes_programs)


@dataclass(eq=False)
class _LoaderImages(ImageBatches):
    """`ImageBatches`, with what it has to know of the dataset."""

    threaded: bool
    # What the loader calls on each sample's field. With `decode=True` there is none.
    for_field: ImageDecoder | None
    # Each `ImageFolder` in the dataset, and its parts as the workers have them.
    folders: list[tuple[DatasetFolder, tuple[object, ...]]]
    # Whether the next batch is to show that `decode` is of any use. An `ImageDecoder` always is.
    is_unproven: bool
    # Whether a sample may hold a bare program, since only our own collation will see it.
    takes_programs: bool

    def __post_init__(self) -> None:
        super().__post_init__()
        self._install_hooks()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._install_hooks()  # A spawned worker starts without them.

    def source_for(self, dataset: Any) -> Any:
        return image_arrays.stand_in(dataset) if self.takes_programs else dataset

    def prepare(self, sample: Any) -> Any:
        if (decoder := self.for_field) is not None:
            return transform_field(
                sample, decoder._field, decoder, decoder._open, decoder._transform
            )
        if not self.folders:
            return sample
        if self.collate_fn is default_collate:  # It would refuse a PIL image.
            return replace(sample, Image.Image, as_tensor)
        if type(sample) is tuple and sample and isinstance(sample[0], Image.Image):
            recording.warn(_NO_PIL_IMAGES)
            return replace_field(sample, 0, as_tensor(sample[0]))
        return sample

    def collate(self, batch: BatchContext, samples: list[Any]) -> Result:
        result, recorded = super().collate(batch, samples), self._recording(batch)
        worker = get_worker_info()
        if self.is_unproven and not recorded.has_helped and (worker is None or worker.id == 0):
            result = result._replace(notices=[*result.notices, _nothing_gained(recorded)])
        self.is_unproven = False
        return result

    def is_outdated(self) -> bool:
        return any(
            now is not then
            for folder, parts in self.folders
            for now, then in zip(_parts(folder), parts, strict=True)
        )

    def describe(self, taken: Mapping[Route, int]) -> list[str]:
        if taken or self.for_field is None:
            return super().describe(taken)
        return self.for_field._describe(self.settings, self.plan.device)

    def _install_hooks(self) -> None:
        torchvision.install()
        if self.caches:
            pillow.install_for_cache()
        if self.threaded:
            reseeding.install()


def _nothing_gained(recorded: Recording) -> str:
    reason = "the dataset opens no JPEG with Pillow, and gives torchvision no RGB or grey image"
    if recorded.routes:
        reason = "; ".join(recorded.routes.most_common(1)[0][0])
    return f"decode found nothing to speed up in the first batch, so it loads as usual: {reason}."


def _device(
    options: Options, decoders: Sequence[ImageDecoder | GraphDecoder]
) -> torch.device | None:
    devices = [decoder._device for decoder in decoders if decoder._device is not None]
    if options.device is not None:
        devices.insert(0, parse_device(options.device))
    indexed = [device for device in devices if device.index is not None]
    if len({device.type for device in devices}) > 1 or len(set(indexed)) > 1:
        names = " and ".join(dict.fromkeys(map(str, devices)))
        raise ValueError(f"the loader and its decoder name different devices, {names}: give one")
    return next(iter(indexed + devices), None)


def _folders(dataset: object) -> Iterator[DatasetFolder]:
    if isinstance(dataset, Subset):
        yield from _folders(dataset.dataset)
    elif isinstance(dataset, ConcatDataset):
        for part in dataset.datasets:
            yield from _folders(part)
    elif isinstance(dataset, DatasetFolder):
        yield dataset


def _parts(folder: DatasetFolder) -> tuple[object, ...]:
    return folder.transform, folder.target_transform, folder.loader


def _decoders_in(dataset: object) -> Iterator[ImageDecoder]:
    """Those that attributes and short containers lead to. Their options hold for the loader."""
    found, seen = [dataset], {id(dataset)}
    for value in itertools.islice(found, _MOST_OBJECTS):
        if isinstance(value, ImageDecoder):
            yield value
        elif not isinstance(value, ModuleType | type):
            for inner in itertools.islice(_contents(value), _MOST_ITEMS):
                if id(inner) not in seen:
                    seen.add(id(inner))
                    found.append(inner)


def _contents(value: Any) -> Iterable[object]:
    if type(value) in (list, tuple):
        return value  # type: ignore[no-any-return]
    attributes: dict[Any, object] = value if type(value) is dict else getattr(value, "__dict__", {})
    return attributes.values()
