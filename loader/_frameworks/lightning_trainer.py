"""Makes Lightning's `Trainer` resume a `StatefulDataLoader` exactly.

The trainer opens its loaders before it knows the epoch, loads their states from some checkpoints
only, and miscounts epochs after others. So here a loader is opened when its epoch begins, and its
own position says what comes next. A trainer with no such loader runs Lightning's code unchanged.
"""

import warnings
from collections import deque
from functools import partial
from typing import Any

from headrace._core.sources import keeps_state
from headrace._frameworks.checkpoints import gathered
from headrace._frameworks.hooks import Original, wrap
from headrace._resume.positions import Position
from headrace._resume.run import Run, run_of

# Lightning is not imported here, so its loops and fetchers have no types.
Loop = Any
DataFetcher = Any


def install(fit_loop: Any) -> None:
    if not hasattr(fit_loop._FitLoop, "is_resuming"):  # a release from before these loops
        wrap(fit_loop._FitLoop, "on_run_start", _refuse_old_release, "self")
        return
    # The module calls `iter` once, to open the loaders. A global hides the built-in function.
    fit_loop.iter = partial(_defer_opening, fit_loop._SUPPORTED_MODES)
    wrap(fit_loop, "_set_sampler_epoch", leave_unnamed, "dataloader epoch")
    wrap(fit_loop._FitLoop, "reset", _prepare_restart, "self")
    wrap(fit_loop._FitLoop, "on_save_checkpoint", _save_what_was_trained, "self")
    wrap(fit_loop._TrainingEpochLoop, "on_run_start", _begin_epoch, "self data_fetcher")
    wrap(fit_loop._DataFetcher, "__next__", _remember_passes, "self")


def _runs(combined: Any) -> list[Run]:
    loaders = combined.flattened if combined is not None else ()
    return [run for loader in loaders if (run := run_of(loader))]


def _defer_opening(modes: dict[str, Any], fetcher: DataFetcher) -> None:
    combined = fetcher.combined_loader
    if not _runs(combined):
        iter(fetcher)
        return
    # The trainer asks this iterator for its length, which it knows without being started.
    combined._iterator = modes[combined._mode]["iterator"](combined.flattened, combined.limits)


def leave_unnamed(original: Original, loader: object, epoch: int) -> None:
    """Their count misses a restart, and a shorter loader that cycles makes more passes than it."""
    if not run_of(loader):
        original(loader, epoch)


def _prepare_restart(original: Original, loop: Loop) -> None:
    if loop.is_resuming and _runs(loop._combined_loader):
        # The trainer would count the epochs between reloads from the restart.
        if every := loop.trainer.reload_dataloaders_every_n_epochs:
            loop._last_train_dl_reload_epoch -= loop._last_train_dl_reload_epoch % every
        # It knows a checkpoint from a batch's end by these totals, which an aborted step upsets.
        steps = loop.epoch_loop.batch_progress
        if steps.current.completed == steps.current.processed - 1:
            steps.total.ready = steps.total.started = steps.total.processed
            steps.total.completed = steps.total.processed - 1
    original(loop)


def _begin_epoch(original: Original, epoch_loop: Loop, fetcher: DataFetcher) -> None:
    trainer, loop = epoch_loop.trainer, epoch_loop.trainer.fit_loop
    if not (runs := _runs(loop._combined_loader)):
        original(epoch_loop, fetcher)
        return
    is_over = loop.is_resuming and _resume(loop, runs)
    are_new = fetcher.iterator is None or not trainer.current_epoch
    if not are_new:
        _return_to_training(fetcher)
    for run in runs if are_new and not is_over else ():
        if not run.is_chosen:
            run.name_epoch(trainer.current_epoch)
    fetcher.iterator = None
    fetcher.headrace_positions, fetcher.headrace_passes = deque(maxlen=2), []
    original(epoch_loop, fetcher)
    if is_over:
        fetcher.done = True
    elif fetcher.iterator is None:
        _open(fetcher, epoch_loop.batch_progress.current.ready)


def _open(fetcher: DataFetcher, batches_done: int) -> None:
    combined = fetcher.combined_loader
    runs = list(map(run_of, combined.flattened))
    have_cycled = [bool(each and each.current().seen.batches < batches_done) for each in runs]
    iter(fetcher)
    fetcher.fetched += batches_done
    # Loaders that cycle end their epoch when each has run out once, which no checkpoint records.
    if consumed := getattr(combined._iterator, "_consumed", None):
        consumed[:] = map(max, consumed, have_cycled)
    if batches_done and len(runs) > 1 and not (fetcher.length or hasattr(fetcher, "batches")):
        raise RuntimeError(
            "with dataloader_iter over several loaders of unknown length, a checkpoint does not "
            "say whether its epoch was over: resume from a checkpoint of an epoch's end"
        )


def _resume(loop: Loop, runs: list[Run]) -> bool:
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
    for run in runs:
        position = run.reading.position.seen
        if run.reading.is_loaded and position.batches and (is_over or not is_midway):
            run.name_epoch(position.epoch + 1)
        elif position.finished and is_midway:
            run.name_epoch(position.epoch)
    return is_over


def _load(loop: Loop, states: list[dict[str, Any]]) -> None:
    """Load the states that Lightning has passed over."""
    loaders = _stateful(loop)
    if states and len(states) != len(loaders):
        raise ValueError(f"the checkpoint has {len(states)} states for {len(loaders)} loaders")
    for loader, saved in zip(loaders, states, strict=False):
        if run_of(loader):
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


def _remember_passes(original: Original, fetcher: DataFetcher) -> object:
    if (positions := getattr(fetcher, "headrace_positions", None)) is None:
        return original(fetcher)
    # Where the length is unknown, the trainer is a batch ahead of every checkpoint. Elsewhere that
    # is rare, and not worth taking a dataset's state for.
    runs = _runs(fetcher.combined_loader)
    passes = fetcher.headrace_passes or [run.reading for run in runs]
    before = [each.position if fetcher.length else each.settle() for each in passes]
    batch = original(fetcher)
    positions.append(before)
    fetcher.headrace_passes = [run.reading for run in runs]
    _return_to_training(fetcher)
    return batch


def _return_to_training(fetcher: DataFetcher) -> None:
    """Only the trainer's own passes count, whatever a hook or a validation loop has read since."""
    passes = getattr(fetcher, "headrace_passes", ())
    for run, bookmark in zip(_runs(fetcher.combined_loader), passes, strict=False):
        run.confirm(bookmark)


def _save_what_was_trained(original: Original, loop: Loop) -> dict[str, Any]:
    """Leave out any batch that has been fetched and not trained on, and keep every rank's state."""
    fetcher = loop._data_fetcher
    passes = getattr(fetcher, "headrace_passes", ())
    earlier: list[Position] = []
    if passes:
        _return_to_training(fetcher)
        ahead = fetcher.fetched - loop.epoch_loop.batch_progress.current.processed
        # Without `batches`, `training_step` fetches for itself.
        if hasattr(fetcher, "batches") and 0 < ahead <= len(fetcher.headrace_positions):
            earlier = fetcher.headrace_positions[-ahead]
    try:
        for bookmark, position in zip(passes, earlier, strict=False):
            bookmark.held = position
        checkpoint: dict[str, Any] = original(loop)
    finally:
        for bookmark in passes:
            bookmark.held = None
    for number, loader in enumerate(_stateful(loop) if _runs(loop._combined_loader) else ()):
        if run_of(loader):
            checkpoint["combined_loader"][number] = gathered(checkpoint["combined_loader"][number])
    return checkpoint


def _stateful(loop: Loop) -> list[Any]:
    """The loaders that have a state in the checkpoint, in its order."""
    return [loader for loader in loop._combined_loader.flattened if keeps_state(loader)]


def _refuse_old_release(original: Original, loop: Loop) -> None:
    if loop.trainer.ckpt_path and _runs(loop._combined_loader):
        raise RuntimeError(
            "this release of Lightning may resume a StatefulDataLoader at the wrong batch. "
            "Upgrade to Lightning 2.6 or later."
        )
    original(loop)
