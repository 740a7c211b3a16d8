"""Every option, declared and checked once, and all else that the engine may know of a loader."""

from __future__ import annotations

import asyncio
import difflib
import inspect
import numbers
import os
from collections.abc import Callable, Iterable
from dataclasses import Field, dataclass, field, fields, replace
from functools import cached_property, partial
from typing import Any, Literal, NoReturn

import torch
from torch.utils import data
from torch.utils.data.dataloader import DataLoader

from headrace._cache.store import Store
from headrace._core import torch_private
from headrace._core.datasets import is_async
from headrace._core.decoder import Decoder
from headrace._core.errors import OnError

Device = torch.device | str | int
# It gets an option's name and value, and raises `ValueError` if that is not allowed.
Check = Callable[[str, Any], object]


def check_count(name: str, value: object, *, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(f"{name} must be an integer of at least {least}, not {value!r}")


def check_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def count(least: int) -> Check:
    return partial(check_count, least=least)


def optional(check: Check) -> Check:
    return lambda name, value: value is None or check(name, value)


def must_be(description: str, is_valid: Callable[[Any], object]) -> Check:
    def check(name: str, value: object) -> None:
        if not is_valid(value):
            raise ValueError(f"{name} must be {description}, not {value!r}")

    return check


def instance(kind: Any) -> Check:
    return must_be(f"None or of type {kind.__name__}", lambda v: v is None or isinstance(v, kind))


def parse_device(device: Device) -> torch.device:
    try:
        return torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise ValueError(f"device must name a torch device, such as 'cuda:0': {error}") from None


def available_device(device: Device) -> torch.device:
    parsed = parse_device(device)
    if parsed.type == "cuda" and (parsed.index or 0) >= (found := torch.cuda.device_count()):
        raise RuntimeError(
            f"device={str(parsed)!r} needs a CUDA GPU, and torch finds {found or 'none'}. "
            "Leave device out to get batches on the CPU."
        )
    return parsed


def accelerator_type() -> str | None:
    accelerator = torch.accelerator.is_available() and torch.accelerator.current_accelerator()
    return accelerator.type if accelerator else None


def refuse_unknown(name: str, known: Iterable[str], error: type[Exception]) -> NoReturn:
    """Raise `error` for a misspelt option, and say what to write."""
    options = sorted(known)
    if close := difflib.get_close_matches(name, options, n=1):
        raise error(f"there is no option {name!r}: did you mean {close[0]!r}?")
    raise error(f"there is no option {name!r}. The options are {', '.join(options)}")


def _check_transform(name: str, transform: Callable[..., object]) -> None:
    if any(kind.__module__.startswith("torchvision.") for kind in type(transform).__mro__):
        raise ValueError(
            "transform is called as transform(index, sample). "
            "Pass a torchvision transform as decode=... instead."
        )
    if inspect.iscoroutinefunction(transform):
        raise ValueError("transform is never awaited: await in the dataset's `__getitem__` instead")
    try:
        inspect.signature(transform).bind(0, None)
    except TypeError:
        raise ValueError(
            f"transform must be callable as transform(index, sample), and {transform!r} is not"
        ) from None
    except ValueError:
        pass  # This is a built-in function, which has no signature to check.


def _option(default: object, check: Check, meaning: str, *, stateful: bool = False) -> Any:
    """This gives the loaders a keyword, an attribute and its help, and the builder a method."""
    return field(default=default, metadata={"check": check, "help": meaning, "stateful": stateful})


@dataclass(frozen=True)
class Config:
    """A loader keeps one with its options, and `bound` adds torch's attributes for each engine."""

    prefetch_depth: int | None = _option(
        None,
        optional(count(1)),
        "At most `num_workers + prefetch_depth` batches are being loaded or waiting.",
    )
    prefetch_bytes: int | None = _option(
        None, optional(count(1)), "The batches in flight take at most this much, or are just one."
    )
    device_prefetch_depth: int = _option(
        2, count(1), "At most this many batches are in or past the device stage."
    )
    item_concurrency: int = _option(
        1, count(1), "Samples in flight in each worker, on threads or as asyncio tasks."
    )
    worker_type: Literal["process", "thread"] = _option(
        "process", partial(check_choice, choices=("process", "thread")), "'process' or 'thread'."
    )
    transform: Callable[[Any, Any], Any] | None = _option(
        None, optional(_check_transform), "`transform(index, sample)` runs on each sample."
    )
    decode: Any = _option(
        None,
        must_be(
            "True, a torchvision transform, an ImageDecoder or a GraphDecoder",
            lambda v: isinstance(v, bool | None) or callable(v) or hasattr(v, "run"),
        ),
        "True to decode and transform images by batch, or a transform or decoder for files.",
    )
    cache: bool | str | os.PathLike[str] | None = _option(
        False,
        must_be(
            "True or the path of a folder",
            lambda v: isinstance(v, bool | str | os.PathLike | None) and v != "",
        ),
        "Keep what was decoded on disk: True until `close()`, or in this folder for good.",
    )
    cache_bytes: int | None = _option(None, optional(count(0)), "The most that the cache holds.")
    device: Device | None = _option(
        None, optional(lambda _, device: parse_device(device)), "Deliver batches on this device."
    )
    event_loop: asyncio.AbstractEventLoop | None = _option(
        None, instance(asyncio.AbstractEventLoop), "Await an async dataset on this running loop."
    )
    on_error: OnError = _option(
        "raise",
        partial(check_choice, choices=("raise", "skip", "replace")),
        "'raise', 'skip' or 'replace' a sample that fails.",
    )
    max_errors: int = _option(100, count(0), "How many samples may fail in an epoch.")
    seed: int | None = _option(
        None,
        optional(count(0)),
        "By default it is drawn as torch draws its own, and a loaded state brings its own.",
        stateful=True,
    )
    snapshot_every_n_steps: int | None = _option(
        1,
        optional(count(0)),
        "With workers, how often the state of a stream or sampler is taken.",
        stateful=True,
    )
    batches_per_epoch: int | None = _option(
        None,
        optional(count(1)),
        "Every epoch has this many batches, and goes on where the last one stopped.",
        stateful=True,
    )
    rank: int | None = _option(
        None,
        optional(count(0)),
        "The data-parallel rank. By default the framework's, the sampler's or the job's.",
        stateful=True,
    )
    num_replicas: int | None = _option(
        None,
        optional(count(1)),
        "The number of such ranks. It is the sampler that splits the data among them.",
        stateful=True,
    )

    # These are torch's attributes of the loader, which a program may change between two epochs.
    dataset: Any = None
    sampler: Any = None
    batch_size: int | None = None
    drop_last: bool = False
    collate_fn: Any = None
    generator: torch.Generator | None = None
    num_workers: int = 0
    worker_init_fn: Callable[[int], None] | None = None
    multiprocessing_context: Any = None
    persistent_workers: bool = False
    prefetch_factor: int | None = None
    pin_memory: bool = False
    pin_memory_device: str = ""
    timeout: float = 0
    in_order: bool = True

    # The batch sampler, or the sampler if samples are not batched.
    index_sampler: Any = None
    batched: bool = False
    # Whether the sampler may draw any sample of the dataset, so that any can replace a bad one.
    samples_all: bool = False
    decoder: Decoder | None = None
    store: Store | None = None

    @classmethod
    def checked(cls, **options: Any) -> Config:
        for name, value in options.items():
            OPTIONS[name].metadata["check"](name, value)
        return cls(**options)

    def changed(self) -> dict[str, Any]:
        """The options that differ from their defaults."""
        values = {name: getattr(self, name) for name in OPTIONS}
        return {name: value for name, value in values.items() if value != OPTIONS[name].default}

    def bound(self, loader: DataLoader[Any]) -> Config:
        """With the loader's attributes as they are now. It refuses what cannot work together."""
        config = replace(
            self,
            **{name: getattr(loader, name) for name in _TORCHS},
            index_sampler=torch_private.index_sampler(loader),
            batched=loader.batch_sampler is not None,
            samples_all=_samples_all(loader),
        )
        config._check_combination()
        return config

    @cached_property
    def for_workers(self) -> Config:
        """Without the parts that stay in the trainer, which may not pickle or may be large."""
        kept_back = "sampler", "index_sampler", "generator", "multiprocessing_context", "decode"
        return replace(self, **dict.fromkeys(kept_back), num_workers=int(self.num_workers))  # type: ignore[arg-type]

    @cached_property
    def streaming(self) -> bool:
        return isinstance(self.dataset, data.IterableDataset)

    @property
    def threaded(self) -> bool:
        return self.worker_type == "thread" and self.num_workers > 0

    @property
    def has_lanes(self) -> bool:
        """Whether a worker loads several samples at once."""
        return self.item_concurrency > 1 or is_async(self.dataset)

    @property
    def destination(self) -> torch.device | None:
        """Where batches are delivered. A decoder may name the device too."""
        if self.decoder:
            return self.decoder.device
        return None if self.device is None else parse_device(self.device)

    @property
    def on_cuda(self) -> bool:
        return self.destination is not None and self.destination.type == "cuda"

    @property
    def pins(self) -> bool:
        on_host = self.destination is None or self.destination.type == "cpu"
        return on_host and self.pin_memory and accelerator_type() not in (None, "mps")

    @property
    def depth_per_worker(self) -> int:
        """How much `cpu_depth` and `window` grow with each further worker."""
        if self.prefetch_depth is not None:
            return 1
        return 2 if self.prefetch_factor is None else self.prefetch_factor

    @property
    def cpu_depth(self) -> int:
        extra = (self.prefetch_depth or 0) if self.num_workers else 0
        return self.depth_per_worker * self.num_workers + extra

    @property
    def gpu_depth(self) -> int:
        """0 where the device stage has no thread."""
        is_staged = self.pins or self.on_cuda or (self.decoder and self.decoder.in_stage)
        return self.device_prefetch_depth if is_staged and self.num_workers else 0

    @property
    def window(self) -> int:
        """How many tasks are pulled ahead of the trainer. Torch's factor covers both queues."""
        return self.cpu_depth + (0 if self.prefetch_depth is None else self.gpu_depth)

    def _check_combination(self) -> None:
        if self.cache_bytes is not None and not self.cache:
            raise ValueError("cache_bytes bounds a cache: pass cache=True or cache=folder too")
        if self.event_loop is not None and self.num_workers and not self.threaded:
            raise ValueError(
                "a worker process cannot use the trainer's event_loop: "
                "pass worker_type='thread', or leave event_loop out"
            )
        if self.event_loop is not None and not is_async(self.dataset):
            raise ValueError(
                "event_loop needs a dataset with `async def __getitem__` or `__aiter__`: "
                "leave it out"
            )
        if self.worker_type == "thread" and self.multiprocessing_context is not None:
            raise ValueError("thread workers have no multiprocessing_context: leave one out")
        if self.threaded and self.num_workers > 1 and self.streaming:
            raise ValueError(
                "get_worker_info() cannot tell threads apart, so each would yield the whole "
                "stream: pass num_workers=1, or worker_type='process'"
            )


OPTIONS: dict[str, Field[Any]] = {each.name: each for each in fields(Config) if each.metadata}
STATEFUL_OPTIONS = [name for name, each in OPTIONS.items() if each.metadata["stateful"]]
_TORCHS = [
    each.name for each in fields(Config) if each.name in inspect.signature(DataLoader).parameters
]


def _samples_all(loader: DataLoader[Any]) -> bool:
    """Any other sampler may be keeping a validation split out of training."""
    sampler, stock = (
        loader.sampler,
        (data.SequentialSampler, data.RandomSampler, data.DistributedSampler),
    )
    if type(sampler) not in stock or (
        loader.batch_sampler is not None and loader.batch_size is None
    ):
        return False
    return getattr(sampler, "data_source", getattr(sampler, "dataset", None)) is loader.dataset
