"""What travels between the trainer and a worker."""

import pickle
import reprlib
import sys
import traceback
from collections.abc import Sequence
from typing import Any, NamedTuple

from headrace._seeds import Key


class Progress(NamedTuple):
    """How far one worker has read an iterable dataset."""

    batches: int = 0
    samples: int = 0
    ended: bool = False
    # The states of the dataset and of its iterator, where either keeps one.
    snapshot: tuple[Any, Any] | None = None


class Begin(NamedTuple):
    """Starts an epoch."""

    epoch: int
    key: Key
    pipe_seed: int | None = None
    progress: Progress = Progress()


class Task(NamedTuple):
    """Asks for one batch. A worker answers each task with one `Result`, in order."""

    number: int
    indices: Any


class Failure(NamedTuple):
    """An exception as text, since neither tracebacks nor all exceptions can be pickled."""

    kind: type[BaseException]
    text: str

    @classmethod
    def of(cls, error: BaseException, where: str, *, remote: bool = True) -> "Failure":
        lines = traceback.format_exception(error)
        if sys.version_info < (3, 11):
            lines += getattr(error, "__notes__", ())
        kind = type(error)
        text = f"Caught {kind.__name__} {where}.\nOriginal {''.join(lines)}"
        # Another process cannot import a class that was defined in a function.
        bases = (base for base in kind.__mro__ if issubclass(base, BaseException))
        return cls(next(filter(_can_pickle, bases)) if remote else kind, text)

    def exception(self) -> BaseException:
        try:
            if getattr(self.kind, "message", None):
                return self.kind(message=self.text)  # type: ignore[call-arg]
            return self.kind(_Verbatim(self.text) if issubclass(self.kind, KeyError) else self.text)
        except Exception:
            return RuntimeError(self.text)


class Uncollated(NamedTuple):
    """A batch that the trainer has yet to decode or collate."""

    samples: list[Any]
    indices: list[Any]


class Result(NamedTuple):
    """A batch, an error or the end of a stream: all three travel the same way."""

    batch: Any = None
    size: int = 0  # samples
    # Seconds: fetching, the CPU time within that and the next, transforming, collating, decoding.
    times: tuple[float, ...] = (0.0,) * 5
    # The error of each sample that `on_error` left out or replaced.
    tolerated: Sequence["Failure"] = ()
    progress: Progress | None = None
    # The exception itself where there are no workers.
    error: "Failure | Exception | None" = None
    ended: bool = False
    # Seconds in the trainer's stage: decoding, transferring.
    staged: tuple[float, float] | None = None

    @property
    def is_blank(self) -> bool:
        """Whether `on_error` left nothing of the batch."""
        return bool(self.tolerated) and not self.size and self.error is None


def add_note(error: BaseException, note: str) -> None:
    """`BaseException.add_note`, which Python 3.10 lacks."""
    vars(error).setdefault("__notes__", []).append(note)


_brief = reprlib.Repr()
_brief.maxlist = _brief.maxtuple = 256
_brief.maxstring = _brief.maxother = 200


def show(indices: Any) -> str:
    """An index or a list of them, for a message."""
    if type(indices) is int:  # the decoder names every sample, just in case
        return str(indices)
    return _brief.repr(indices.tolist() if hasattr(indices, "tolist") else indices)


class _Verbatim(str):
    """`KeyError` shows its argument's `repr`, which would put a traceback on one line."""

    def __repr__(self) -> str:
        return self


def _can_pickle(kind: type) -> bool:
    try:
        pickle.dumps(kind)
    except Exception:
        return False
    return True
