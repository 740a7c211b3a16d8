"""Makes accelerate, which rebuilds every loader as torch's, rebuild it as ours."""

import copy
import functools
from typing import Any

import torch

from headrace._dataloader import DataLoader
from headrace._resume.loader import StatefulDataLoader
from headrace._resume.sampling import chain

# accelerate copies the attributes that its table names from the old loader to the new one's
# keywords. Adding to that table reaches callers that have already imported its functions by name.
_OWN, _RUN = "_headrace", "_headrace_run"


def enable_accelerate() -> None:
    """Make `Accelerator.prepare`, `skip_first_batches` and the transformers `Trainer` use headrace.

    A headrace loader keeps its options, and a stock one becomes a `headrace.DataLoader`. Call it
    before preparing a loader. It holds for the whole process, and a second call does nothing.
    """
    from accelerate import data_loader

    module: Any = data_loader
    if module.DataLoader is _rebuild:
        return
    module._PYTORCH_DATALOADER_KWARGS = {
        **module._PYTORCH_DATALOADER_KWARGS,
        _OWN: None,
        _RUN: None,
    }
    module.DataLoader = _rebuild
    adapter = module.DataLoaderAdapter
    adapter.__init__ = functools.partialmethod(_adapt, adapter.__init__)


def _adapt(
    self: Any, stock_init: Any, dataset: Any, use_stateful_dataloader: bool = False, **keywords: Any
) -> None:
    from accelerate import PartialState
    from accelerate.data_loader import DataLoaderDispatcher

    own, run = keywords.pop(_OWN, None), keywords.pop(_RUN, None)
    if own is None:  # with `use_stateful_dataloader`, a stock loader is left to torchdata
        stock_init(self, dataset, use_stateful_dataloader, **keywords)
        return
    if use_stateful_dataloader and run is None:
        raise ValueError(
            "use_stateful_dataloader=True needs a loader that can resume: "
            "prepare a headrace.StatefulDataLoader(..., seed=n)"
        )
    dispatches = issubclass(type(self), DataLoaderDispatcher)
    if run is not None and dispatches and PartialState().num_processes > 1:
        raise ValueError(
            "a StatefulDataLoader cannot resume while one process reads ahead for all the others: "
            "pass DataLoaderConfiguration(dispatch_batches=False)"
        )
    stock_init(self, dataset, False, **keywords, **{_OWN: own, _RUN: run})
    if run is not None:  # accelerate may yet swap the sampler for its own
        self.base_dataloader._headrace_run.expect_a_call()
    self.use_stateful_dataloader = use_stateful_dataloader  # which `save_state` goes by


def _rebuild(dataset: Any, **keywords: Any) -> DataLoader[Any]:
    from accelerate.data_loader import BatchSamplerShard, SkipBatchSampler

    own, run = keywords.pop(_OWN, None), copy.deepcopy(keywords.pop(_RUN, None))
    if own is not None:
        keywords.update(own.options.changed())
    if run is None:
        return DataLoader(dataset, **keywords)

    name = "sampler" if keywords.get("batch_sampler") is None else "batch_sampler"
    sampler = keywords.get(name)
    if isinstance(sampler, SkipBatchSampler):
        # Augmentations follow a batch's position, so the skipped batches must still count.
        keywords[name] = sampler.batch_sampler
        run.skip += sampler.skip_batches
    elif isinstance(sampler, BatchSamplerShard):
        # accelerate seeds the sampler's generator at random, which a restart would not repeat.
        for link in chain(sampler):
            if isinstance(generator := getattr(link, "generator", None), torch.Generator):
                generator.manual_seed(run.seed)
    loader = StatefulDataLoader(dataset, seed=run.seed, **keywords)
    loader._headrace_run = run
    return loader
