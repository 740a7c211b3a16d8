"""Turns a loader's `decode` option into a `Decoder`."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch.utils.data import (
    ConcatDataset,
    Subset,
    default_collate,
    default_convert,
    get_worker_info,
)
from torchvision.datasets import DatasetFolder

from headrace._config import Config, parse_device
from headrace._core.context import BatchContext
from headrace._core.decoder import Decoder
from headrace._core.messages import Line, Result
from headrace._core.stopwatch import COLLATE, call_as
from headrace._images.batches import ImageBatches, ImageSettings
from headrace._images.codecs import dali
from headrace._images.decoder import ImageDecoder
from headrace._images.fields import transform_field
from headrace._images.graph_decoder import GraphBatches, GraphDecoder
from headrace._images.plan import BY_GROUP, EARLY

# Bounds on the search for `ImageDecoder`s inside a dataset, which may hold millions of paths.
_MOST_OBJECTS, _MOST_ITEMS = 2000, 32


def decoder_for(config: Config, is_first: bool) -> Decoder:
    """`is_first` says that the loader has not delivered a batch yet."""
    given, batched, store = config.decode, config.batched, config.store
    is_custom = config.collate_fn is not (default_collate if batched else default_convert)
    collate_fn = partial(call_as, COLLATE, config.collate_fn) if is_custom else config.collate_fn
    if isinstance(given, GraphDecoder):
        if store is not None:
            raise ValueError("cache cannot see into a GraphDecoder: leave one of the two out")
        graph = given._define, given._inputs, given._outputs, collate_fn, batched, config.on_error
        return GraphBatches(_device(config, [given]), "next" if is_custom else "stage", *graph)

    folders = list(_folders(config.dataset)) if given is True else []
    if given is True:
        for_field = None
        named = [each.transform for each in folders if isinstance(each.transform, ImageDecoder)]
    else:
        for_field = given if isinstance(given, ImageDecoder) else ImageDecoder(given)
        named = [for_field]
    decoders = [*named, *_decoders_in(config.dataset)]
    settings = ImageSettings.combined([decoder._settings for decoder in decoders])
    threads = 1 if config.num_workers else dali.default_threads()
    return _LoaderImages(
        *(_device(config, named), settings, collate_fn, batched, threads, store),
        # On threads, the draws of a `collate_fn` would depend on their timing.
        collates_in="next" if is_custom and (config.threaded or config.has_lanes) else "worker",
        prepares=for_field is not None,
        for_field=for_field,
        folders=[(folder, _parts(folder)) for folder in folders],
        is_unproven=is_first and not decoders,
    )


@dataclass(eq=False, kw_only=True)
class _LoaderImages(ImageBatches):
    """`ImageBatches`, with what it has to know of the dataset."""

    # What the loader calls on each sample's field. With `decode=True` there is none.
    for_field: ImageDecoder | None
    # Each `ImageFolder` in the dataset, and its parts as the workers have them.
    folders: list[tuple[DatasetFolder, tuple[object, ...]]]
    # Whether the next batch is to show that `decode` is of any use. An `ImageDecoder` always is.
    is_unproven: bool

    def prepare(self, sample: Any) -> Any:
        if (decoder := self.for_field) is None:
            return sample
        return transform_field(sample, decoder._field, decoder, decoder._open, decoder._transform)

    def collate(self, batch: BatchContext, samples: list[Any]) -> Result:
        result, worker = super().collate(batch, samples), get_worker_info()
        if (
            self.is_unproven
            and (worker is None or worker.id == 0)
            and not self.store
            and (why := _no_gain(result))
        ):
            text = (
                f"decode found nothing to speed up in the first batch, so it loads as usual: {why}."
            )
            result = result._replace(notices=[*result.notices, text])
        self.is_unproven = False
        return result

    def is_outdated(self) -> bool:
        return any(
            now is not then
            for folder, parts in self.folders
            for now, then in zip(_parts(folder), parts, strict=True)
        )

    def describe(self, lines: Mapping[Line, int]) -> list[str]:
        if lines or self.for_field is None:
            return super().describe(lines)
        return self.for_field._describe(self.settings, self.device)


def _no_gain(result: Result) -> str | None:
    """Why nothing of a batch was gained by deferring, if that is so."""
    lines = [line for line, _ in result.lines]
    gains = "with DALI", "resize"
    if any(rank == BY_GROUP or any(gain in text for gain in gains) for rank, text in lines):
        return None
    nothing = "the dataset opens no JPEG with Pillow, and gives torchvision no image or clip"
    return next((text for rank, text in lines if rank == EARLY), nothing)


def _device(config: Config, decoders: Sequence[ImageDecoder | GraphDecoder]) -> torch.device | None:
    devices = [decoder._device for decoder in decoders if decoder._device is not None]
    if config.device is not None:
        devices.insert(0, parse_device(config.device))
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
