"""What travels between the trainer and a worker."""

import pickle
import reprlib
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from headrace._core.seeds import Key
from headrace._core.sources import SavedState


class Progress(NamedTuple):
    """How far one worker has read its copy of the dataset."""

    batches: int = 0
    samples: int = 0  # counted for a stream only
    ended: bool = False
    # The dataset's latest state. A resume loads it, and reads on from there to `batches`.
    saved: SavedState | None = None
    # The fingerprint of a stream's last samples, at which a replay must arrive.
    checksum: int | None = None
    # Without workers, takes that state on demand. It gives None once the dataset has moved on.
    save_now: Callable[[], SavedState | None] | None = None

    def after(self, earlier: "Progress") -> "Progress":
        """A worker sends each state once, so the earlier one stands until there is another."""
        return self if self.saved else self._replace(saved=earlier.saved)

    def settled(self) -> "Progress":
        """With the state that was left to be taken on demand."""
        if self.save_now is None:
            return self
        return self._replace(saved=self.save_now() or self.saved)


class StreamQuirks(NamedTuple):
    """What a stream from another library needs. Each function must be one that can be pickled."""

    # Called in each worker process before it touches the dataset.
    set_up_worker: Callable[[], None]
    # Says why the dataset's state is of no use in the middle of a pass, if that is so.
    state_flaw: Callable[[object], str | None]
    # Called at the end of a pass that began from a state, so that the next pass does not.
    forget_state: Callable[[object], None]
    # Given the dataset and its iterator, gives one that goes on after a sample that fails.
    outlast_errors: Callable[[object, Any], Any]


class Startup(NamedTuple):
    """What a worker needs once, when it starts."""

    # A worker process seeds its generators from this and its number, as in torch.
    seed: int
    # The seed of a DataPipe, and the place in the job by which one is sharded.
    pipe_seed: int | None
    rank: int
    world_size: int
    # Called in each worker process before it touches the dataset.
    setup: Callable[[], None] | None = None
    # In place of a dead worker, it loads one batch at a time, so that a death has one suspect.
    is_replacement: bool = False


class Begin(NamedTuple):
    """Starts an epoch. With its defaults, a worker behaves as one of torch's."""

    # The root of all that this worker derives in the epoch, such as `sample_rng()`.
    key: Key
    pipe_seed: int | None = None
    # Whether to seed the global generators from `key`, now and before each batch.
    seeded: bool = False
    # Whether the run began under state format 1 or 2, and keeps that release's draws and orders.
    is_old: bool = False
    # A new base for `get_worker_info().seed`, by which streams shuffle.
    worker_seed: int | None = None
    # What to pass to the dataset's `set_epoch`.
    epoch: int | None = None
    # Whether the worker's copy of a map-style dataset was made after the trainer's got that epoch.
    # It is then not told again, since `set_epoch` may shuffle in place.
    has_epoch: bool = False
    # Where to pick the dataset up. If it is given, each result says how far the worker has got.
    progress: Progress | None = None
    # Whether the worker's copy of a map-style dataset stands there already.
    has_state: bool = False
    # A stream's state is taken at its end, and once in this many batches unless that is 0.
    save_every: int = 1
    quirks: StreamQuirks | None = None

    @property
    def ended(self) -> bool:
        """Whether the worker's stream has nothing left for this epoch."""
        return self.progress is not None and self.progress.ended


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
    """Samples that wait for a `collate_fn` that runs inside `next()`."""

    samples: list[Any]
    # What to seed the global generators with for the call, if anything.
    key: Key | None = None


# A line of `explain()` about a decoder's work, after the number by which it is sorted.
Line = tuple[int, str]


class Result(NamedTuple):
    """A batch, an error or the end of a stream: all three travel the same way."""

    batch: Any = None
    size: int = 0  # samples
    # What the worker has spent since its last result, as `stopwatch.Times`.
    times: Sequence[float] = ()
    # The error of each sample that `on_error` left out or replaced.
    tolerated: Sequence["Failure"] = ()
    progress: Progress | None = None
    # The exception itself where there are no workers.
    error: "Failure | Exception | None" = None
    ended: bool = False
    # What the decoder has done, and to how many of the batch's images.
    lines: Sequence[tuple[Line, int]] = ()
    # Warnings for the user. The trainer gives each text once for each loader.
    notices: Sequence[str] = ()
    # Set by the device stage: the event after which the batch is complete on its GPU.
    ready: Any = None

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
