"""Says which rank a loader is, and refuses an order that nobody has split among the ranks."""

from typing import Any

from torch.utils import data

from headrace._core import torch_private
from headrace._resume.run import Run
from headrace._resume.sampling import chain, source_of
from headrace.samplers._ranks import Claim, Ranks, find_ranks, has_process_group
from headrace.samplers._resumable import ResumableSampler


def ranks_of(run: Run, sampler: object) -> Ranks:
    return find_ranks(run.given_ranks, run.framework_ranks, claim_of(sampler))


def recorded_ranks(run: Run, sampler: object) -> Ranks:
    """Those that the draws and the state go by. Up to version 2, they were the process's."""
    return find_ranks() if run.is_old else ranks_of(run, sampler)


def claim_of(sampler: object) -> Claim:
    """The ranks that a sampler was made for."""
    for link in chain(sampler):
        if isinstance(link, ResumableSampler):
            return link._share.own if splits_itself(link) else Claim()
        if isinstance(link, data.DistributedSampler):
            return Claim(getattr(link, "rank", None), getattr(link, "num_replicas", None))
    return Claim()


def splits_itself(sampler: object) -> bool:
    is_told_to = isinstance(sampler, ResumableSampler) and sampler._share.own.num_replicas != 1
    return is_told_to or isinstance(sampler, data.DistributedSampler)


def refuse_unsplit_stream(dataset: Any, count: int) -> None:
    if count > 1 and hasattr(type(dataset), "_unsplit") and (whole := dataset._unsplit()):
        raise ValueError(
            f"all {count} ranks would get the same samples from {whole}. Pass each list or "
            "map-style dataset through streams.split(source). If it is this rank's own already, "
            "or all ranks are meant to get the same, write streams.split(source, num_replicas=1)."
        )


def refuse_shared_order(run: Run, dataset: object) -> None:
    source, (rank, count) = source_of(run.sampler), ranks_of(run, run.sampler)
    if not (run.is_old or run.shares_draws):
        refuse_unsplit_stream(dataset, count)
    if count > 1 and _is_shared(source, run, rank):
        raise ValueError(
            f"all {count} ranks would get the same order from {type(source).__name__}, and nothing "
            "splits it among them. To split it, use DistributedSampler or "
            "headrace.samplers.ShardedSampler, which takes weights, or give a batch sampler "
            "num_replicas=None. For an order of each rank's own, give a random sampler "
            "generator=torch.Generator().manual_seed(rank). If each process has its own data, or "
            "all are meant to get the same, give the loader num_replicas=1."
        )


def _is_shared(source: Any, run: Run, rank: int) -> bool:
    if type(source) not in (data.RandomSampler, data.WeightedRandomSampler):
        return isinstance(source, ResumableSampler) and not splits_itself(source)
    if source.generator is None and (run.given_seed is not None or run.has_borrowed_seed):
        return True
    if not has_process_group():
        return False
    # Seeds that are drawn may be equal too. The first rank that uses them puts its number down.
    own_seed = source.generator and source.generator.initial_seed()
    key = f"headrace order {run.seed} {own_seed} {len(source)}"
    return int(torch_private.default_store().compare_set(key, "", str(rank))) != rank
