"""Turns a loader's `decode` option into the parts that carry it out."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader
from torchvision.datasets import VisionDataset

from headrace._decode import dali
from headrace._decode.decoding import Decoding
from headrace._decode.folders import Folders
from headrace._decode.graph_decoder import GraphDecoder
from headrace._decode.image_decoder import JOINT, ImageDecoder
from headrace._decode.inputs import as_array
from headrace._decode.stage import DecodeStage, GraphStage, ImageStage
from headrace._options import Options, parse_device
from headrace.collate._walk import replace_field


class Setup(NamedTuple):
    dataset: Any
    decoding: Decoding
    # None where nothing is decoded in the trainer's process.
    make_stage: Callable[[torch.device | None], DecodeStage] | None
    description: list[str]
    is_outdated: Callable[[], bool] | None = None


def set_up(loader: DataLoader[Any], options: Options) -> Setup:
    given, dataset = options.decode, loader.dataset
    make = partial(
        Decoding,
        collate_fn=loader.collate_fn,
        batched=loader.batch_sampler is not None,
        on_error=options.on_error,
        threads=1 if loader.num_workers else None,
    )
    if isinstance(given, GraphDecoder):
        wrap = partial(_graph_inputs, given._inputs, given._outputs)
        decoding = make(device=_device(options, [given]), wrap=wrap, is_graph=True)
        stage = partial(GraphStage, decoding, define=given._define, names=given._inputs)
        return Setup(dataset, decoding, stage, [given.explain()])

    if given is True:
        folders = Folders(dataset)
        _refuse_joint_transforms(folders.others)
        dataset, decoders, wrap_field = folders.dataset, folders.decoders, None
        hidden, is_outdated = bool(folders.others), folders.are_outdated
    else:
        decoders = [given if isinstance(given, ImageDecoder) else ImageDecoder(given)]
        wrap_field, hidden, is_outdated = partial(_decode_field, decoders[0]), False, None
    device = _device(options, decoders)
    needs_stage = (
        hidden  # decoders inside a dataset may want it
        or dali.gpu_or_none(device) is not None
        or any(decoder._plan.in_trainer for decoder in decoders)
    )
    decoding = make(
        device=device, wrap=wrap_field, needs_stage=needs_stage, has_decoder=bool(decoders)
    )
    description = [
        line for decoder in decoders for line in decoder._current_plan().describe(device)
    ]
    if hidden:
        description.append("the dataset's own decoders: see their explain()")
    make_stage = partial(ImageStage, decoding) if needs_stage else None
    return Setup(dataset, decoding, make_stage, description, is_outdated)


def _device(options: Options, decoders: list[Any]) -> torch.device | None:
    devices = [decoder._device for decoder in decoders if decoder._device is not None]
    if options.device is not None:
        devices.insert(0, parse_device(options.device))
    indexed = [device for device in devices if device.index is not None]
    if len({device.type for device in devices}) > 1 or len(set(indexed)) > 1:
        names = " and ".join(dict.fromkeys(map(str, devices)))
        raise ValueError(f"the loader and its decoder name different devices, {names}: give one")
    return next(iter(indexed + devices), None)


def _refuse_joint_transforms(datasets: list[Any]) -> None:
    for dataset in datasets:
        if isinstance(dataset, VisionDataset) and (joint := getattr(dataset, "transforms", None)):
            separate = dataset.transform is not None or dataset.target_transform is not None
            if not separate:
                raise TypeError(f"{type(dataset).__name__} has transforms={joint!r}, but {JOINT}")


def _decode_field(decoder: ImageDecoder, sample: Any) -> Any:
    field = decoder._field
    if not isinstance(sample, Mapping | list | tuple):
        return decoder(sample)
    if isinstance(field, str) and field in getattr(sample, "_fields", ()):
        field = sample._fields.index(field)  # type: ignore[union-attr]
    try:
        value = sample[field]  # type: ignore[index]
    except (LookupError, TypeError):
        fields = list(sample) if isinstance(sample, Mapping) else list(range(len(sample)))
        raise LookupError(
            f"the sample has no field {field!r}, but {fields}: "
            "name the image's with decode=ImageDecoder(transform, field=...)"
        ) from None
    return replace_field(sample, field, decoder(value))


def _graph_inputs(inputs: list[str], outputs: list[str], sample: Any) -> dict[Any, Any]:
    if not isinstance(sample, Mapping) or not all(name in sample for name in inputs):
        has = f"the keys {list(sample)}" if isinstance(sample, Mapping) else "no keys"
        raise TypeError(f"the graph needs dict samples with the keys {inputs}; this one has {has}")
    if clashes := [name for name in outputs if name in sample and name not in inputs]:
        raise ValueError(f"the graph's outputs {clashes} would overwrite the sample's own fields")
    return {key: as_array(value) if key in inputs else value for key, value in sample.items()}
