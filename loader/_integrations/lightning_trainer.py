"""Makes Lightning's `Trainer` resume a `StatefulDataLoader` exactly.

The trainer opens its loaders before it knows the epoch, loads their states from some checkpoints
only, and miscounts epochs after others. So here a loader is opened when its epoch begins, and its
own position says what comes next. A trainer with no such loader runs Lightning's code unchanged.
"""

import sys
import warnings
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from headrace._core.snapshots import keeps_state
from headrace._integrations.hooks import wrap
from headrace._resume import state
from headrace._resume.tracker import PositionTracker, tracker_of

# Lightning is not imported here, so its loops and fetchers have no types.
Loop = Any
Fetcher = Any
Original = Callable[..., Any]


def install() -> None:
    for package in ("lightning.pytorch", "pytorch_lightning"):
        if (module := sys.modules.get(f"{package}.loops.fit_loop")) is None:
            continue
        if not hasattr(module._FitLoop, "is_resuming"):  # a release from before these loops
            wrap(module._FitLoop, "on_run_start", _warn_of_old_release)
            continue
        # The module calls `iter` once, to open the loaders. A global hides the built-in function.
        module.iter = partial(_put_off_opening, module._SUPPORTED_MODES)  # type: ignore[attr-defined]
        wrap(module, "_set_sampler_epoch", _leave_ours_unnamed)
        wrap(module._FitLoop, "reset", _prepare_restart)
        wrap(module._FitLoop, "on_save_checkpoint", _save_what_was_trained)
        wrap(module._TrainingEpochLoop, "on_run_start", _begin_epoch)
        wrap(module._DataFetcher, "__next__", _remember_positions)


def _trackers(combined: Any) -> list[PositionTracker]:
    loaders = combined.flattened if combined is not None else ()
    return [tracker for loader in loaders if (tracker := tracker_of(loader))]


def _put_off_opening(modes: dict[str, Any], fetcher: Fetcher) -> None:
    combined = fetcher.combined_loader
    if not _trackers(combined):
        iter(fetcher)
        return
    # The trainer asks this iterator for its length, which it knows without being started.
    combined._iterator = modes[combined._mode]["iterator"](combined.flattened, combined.limits)


def _leave_ours_unnamed(original: Original, loader: object, epoch: int) -> None:
    """A shorter loader that cycles makes more passes than the trainer has epochs."""
    if not tracker_of(loader):
        original(loader, epoch)


def _prepare_restart(original: Original, loop: Loop) -> None:
    if loop.is_resuming and _trackers(loop._combined_loader):
        # The trainer would count the epochs between reloads from the restart.
        if every := loop.trainer.reload_dataloaders_every_n_epochs:
            loop._last_train_dl_reload_epoch -= loop._last_train_dl_reload_epoch % every
        # It knows a checkpoint from a batch's end by these totals, which an aborted step upsets.
        steps = loop.epoch_loop.batch_progress
        if steps.current.completed == steps.current.processed - 1:
            steps.total.ready = steps.total.started = steps.total.processed
            steps.total.completed = steps.total.processed - 1
    original(loop)


def _begin_epoch(original: Original, epoch_loop: Loop, fetcher: Fetcher) -> None:
    trainer, loop = epoch_loop.trainer, epoch_loop.trainer.fit_loop
    if not (trackers := _trackers(loop._combined_loader)):
        original(epoch_loop, fetcher)
        return
    is_over = loop.is_resuming and _resume(loop, trackers)
    are_new = fetcher.iterator is None or not trainer.current_epoch
    if are_new and not is_over:
        for tracker in trackers:
            if not tracker.is_chosen:
                tracker.name_epoch(trainer.current_epoch)
    fetcher.iterator = None
    fetcher.headrace_positions = deque(maxlen=2)
    original(epoch_loop, fetcher)
    if is_over:
        fetcher.done = True
    elif fetcher.iterator is None:
        _open(fetcher, epoch_loop.batch_progress.current.ready)


def _open(fetcher: Fetcher, batches_done: int) -> None:
    combined = fetcher.combined_loader
    trackers = list(map(tracker_of, combined.flattened))
    have_cycled = [bool(each and each.position.batches < batches_done) for each in trackers]
    iter(fetcher)
    fetcher.fetched += batches_done
    # Loaders that cycle end their epoch when each has run out once, which no checkpoint records.
    if consumed := getattr(combined._iterator, "_consumed", None):
        consumed[:] = map(max, consumed, have_cycled)
    if batches_done and len(trackers) > 1 and not (fetcher.length or hasattr(fetcher, "batches")):
        warnings.warn(
            "With dataloader_iter and several loaders of unknown length, a checkpoint from an "
            "epoch's last step resumes inexactly. Checkpoints from the end of an epoch are exact.",
            RuntimeWarning,
            stacklevel=2,
        )


def _resume(loop: Loop, trackers: list[PositionTracker]) -> bool:
    """Put the loaders where the checkpoint stands. Returns whether its epoch has no batch left."""
    _mend_counters(loop)
    is_over: bool = loop.epoch_loop._num_ready_batches_reached()
    is_midway = loop.epoch_loop.batch_progress.current.ready > 0
    states, loop._combined_loader_states_to_load = loop._combined_loader_states_to_load, []
    every = loop.trainer.reload_dataloaders_every_n_epochs
    # Where an uncut run would have new loaders, the states belong to the earlier ones.
    if is_midway or not every or loop.trainer.current_epoch % every:
        try:
            _load(loop, states)
        except ValueError as error:
            if is_midway and not is_over:
                raise
            # Between epochs, Lightning lets a run go on with another batch size or dataset.
            warnings.warn(f"The loader starts its next epoch afresh, as {error}", RuntimeWarning, 2)
    for tracker in trackers:
        if tracker.position.restored and tracker.position.batches and (is_over or not is_midway):
            tracker.name_epoch(tracker.position.epoch + 1)
        elif tracker.position.finished and is_midway:
            tracker.name_epoch(tracker.position.epoch)
    return is_over


def _load(loop: Loop, states: list[dict[str, Any]]) -> None:
    """Load the states that Lightning has passed over."""
    loaders = _stateful(loop)
    if states and len(states) != len(loaders):
        raise ValueError(f"the checkpoint has {len(states)} states for {len(loaders)} loaders")
    for loader, saved in zip(loaders, states, strict=False):
        if tracker_of(loader):
            loader.load_state_dict(saved)


def _mend_counters(loop: Loop) -> None:
    """Lightning counts some epochs twice, and then stops early or cannot resume again."""
    epochs = loop.epoch_progress
    if loop.restarted_on_epoch_end:  # it is about to end this epoch for a second time
        epochs.total.processed -= 1
        epochs.current.processed -= 1
    elif loop.restarted_mid_epoch and epochs.total.processed == epochs.total.started:
        # It has moved on from the checkpoint's epoch, without starting the next.
        epochs.increment_ready()
        epochs.increment_started()
        loop.epoch_loop.batch_progress.reset_on_run()


def _remember_positions(original: Original, fetcher: Fetcher) -> object:
    if (positions := getattr(fetcher, "headrace_positions", None)) is None:
        return original(fetcher)
    # Where the length is unknown, the trainer is a batch ahead of every checkpoint. Elsewhere that
    # is rare, and not worth taking a dataset's state for.
    trackers = _trackers(fetcher.combined_loader)
    before = [each.position if fetcher.length else each.bookmark.settle() for each in trackers]
    batch = original(fetcher)
    positions.append(before)
    return batch


def _save_what_was_trained(original: Original, loop: Loop) -> dict[str, Any]:
    """Leave out of the states any batch that has been fetched, and not trained on."""
    checkpoint: dict[str, Any] = original(loop)
    fetcher = loop._data_fetcher
    positions = getattr(fetcher, "headrace_positions", ())
    if not positions or not hasattr(fetcher, "batches"):  # or `training_step` fetches for itself
        return checkpoint
    ahead = fetcher.fetched - loop.epoch_loop.batch_progress.current.processed
    if 0 < ahead <= len(positions):
        earlier = iter(positions[-ahead])
        for number, loader in enumerate(_stateful(loop)):
            if tracker := tracker_of(loader):
                checkpoint["combined_loader"][number] = state.save(next(earlier), loader, tracker)
    return checkpoint


def _stateful(loop: Loop) -> list[Any]:
    """The loaders that have a state in the checkpoint, in its order."""
    return [loader for loader in loop._combined_loader.flattened if keeps_state(loader)]


def _warn_of_old_release(original: Original, loop: Loop) -> None:
    if loop.trainer.ckpt_path and _trackers(loop._combined_loader):
        warnings.warn(
            "With this release of Lightning, a StatefulDataLoader may resume at the wrong batch. "
            "Upgrade to Lightning 2.6 or later.",
            RuntimeWarning,
            stacklevel=2,
        )
    original(loop)
