"""The keywords that headrace adds to torch's, and the checks on their values.

A new option needs an entry in the two classes here, and a method on the builder.
"""

import asyncio
import dataclasses
import difflib
import inspect
import numbers
import os
from collections.abc import Callable, Iterable
from inspect import Parameter
from typing import Any, Literal, NoReturn, TypedDict, TypeVar

import torch

WorkerType = Literal["process", "thread"]
OnError = Literal["raise", "skip", "replace"]
Device = torch.device | str | int
CacheOption = bool | str | os.PathLike[str] | None
Constructor = TypeVar("Constructor", bound=Callable[..., None])


class OptionKeywords(TypedDict, total=False):
    """The options that both loaders take by keyword.

    Args:
        prefetch_depth: The CPU queue. At most `num_workers + prefetch_depth` batches are being
            loaded or waiting. It overrides `prefetch_factor`.
        device_prefetch_depth: The GPU queue. At most this many batches are in or past the decode
            and transfer stage.
        item_concurrency: Samples in flight in each worker, on threads or as asyncio tasks.
        worker_type: `"process"` or `"thread"`.
        transform: Called as `transform(index, sample)` where the sample is loaded.
        decode: `True` to decode and transform the dataset's images by batch; or a torchvision
            transform, `ImageDecoder` or `GraphDecoder` for a dataset of encoded images or paths.
        cache: Keep decoded images on disk: `True` until `close()`, or in this folder for good.
        cache_bytes: The most that the cache may hold. By default, half of the free space.
        device: Deliver batches on this device.
        event_loop: Await an async dataset on this running loop, instead of the loader's own.
        on_error: `"raise"`, `"skip"` or `"replace"` a sample that fails.
        max_errors: How many samples may be skipped or replaced in an epoch.
    """

    prefetch_depth: int | None
    device_prefetch_depth: int
    item_concurrency: int
    worker_type: WorkerType
    transform: Callable[[Any, Any], Any] | None
    decode: Any
    cache: CacheOption
    cache_bytes: int | None
    device: Device | None
    event_loop: asyncio.AbstractEventLoop | None
    on_error: OnError
    max_errors: int


@dataclasses.dataclass(frozen=True)
class Options:
    """The checked values of `OptionKeywords`, with their defaults."""

    prefetch_depth: int | None = None
    device_prefetch_depth: int = 2
    item_concurrency: int = 1
    worker_type: WorkerType = "process"
    transform: Callable[[Any, Any], Any] | None = None
    decode: Any = None
    cache: CacheOption = False
    cache_bytes: int | None = None
    device: Device | None = None
    event_loop: asyncio.AbstractEventLoop | None = None
    on_error: OnError = "raise"
    max_errors: int = 100

    def __post_init__(self) -> None:
        if self.prefetch_depth is not None:
            check_count("prefetch_depth", self.prefetch_depth, least=1)
        check_count("device_prefetch_depth", self.device_prefetch_depth, least=1)
        check_count("item_concurrency", self.item_concurrency, least=1)
        check_count("max_errors", self.max_errors, least=0)
        check_choice("worker_type", self.worker_type, ("process", "thread"))
        check_choice("on_error", self.on_error, ("raise", "skip", "replace"))
        if self.cache_bytes is not None:
            check_count("cache_bytes", self.cache_bytes, least=0)
        if not isinstance(self.cache, bool | str | os.PathLike | None) or self.cache == "":
            raise ValueError(f"cache must be True or the path of a folder, not {self.cache!r}")
        if self.transform is not None:
            _check_transform(self.transform)
        if self.device is not None:
            parse_device(self.device)
        if not isinstance(self.event_loop, asyncio.AbstractEventLoop | None):
            raise ValueError(f"event_loop must be an asyncio event loop, not {self.event_loop!r}")
        if not (
            isinstance(self.decode, bool | None)
            or callable(self.decode)
            or hasattr(self.decode, "run")
        ):
            raise ValueError(
                "decode must be True, a torchvision transform, an ImageDecoder or a GraphDecoder, "
                f"not {self.decode!r}"
            )

    def changed(self) -> dict[str, Any]:
        """The options that differ from their defaults."""
        return {
            field.name: value
            for field in dataclasses.fields(self)
            if (value := getattr(self, field.name)) != field.default
        }


def with_options(constructor: Constructor) -> Constructor:
    """Spell out a constructor's `**options` in its signature, for `help()` and for frameworks.

    Lightning rebuilds a loader with only those keywords that the signature names.
    """
    signature = inspect.signature(constructor)
    *named, _ = signature.parameters.values()
    options = inspect.signature(Options).parameters.values()
    named += [option.replace(kind=Parameter.KEYWORD_ONLY) for option in options]
    named.append(Parameter("unknown", Parameter.VAR_KEYWORD, annotation=NoReturn))
    vars(constructor)["__signature__"] = signature.replace(parameters=named)
    return constructor


def check_count(name: str, value: object, *, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(f"{name} must be an integer of at least {least}, not {value!r}")


def check_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def parse_device(device: Device) -> torch.device:
    try:
        return torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise ValueError(f"device must name a torch device, such as 'cuda:0': {error}") from None


def available_device(device: Device) -> torch.device:
    parsed = parse_device(device)
    if parsed.type == "cuda" and (parsed.index or 0) >= (count := torch.cuda.device_count()):
        raise RuntimeError(
            f"device={str(parsed)!r} needs a CUDA GPU, and torch finds {count or 'none'}. "
            "Leave device out to get batches on the CPU."
        )
    return parsed


def refuse_unknown(name: str, known: Iterable[str], error: type[Exception]) -> NoReturn:
    """Raise `error` for a misspelt option, and say what to write."""
    options = sorted(known)
    if close := difflib.get_close_matches(name, options, n=1):
        raise error(f"there is no option {name!r}: did you mean {close[0]!r}?")
    raise error(f"there is no option {name!r}. The options are {', '.join(options)}")


def _check_transform(transform: Callable[..., object]) -> None:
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
