"""The one change that is most likely to help, in terms of the loader's options."""

from headrace._machine import usable_cores
from headrace._options import Options
from headrace._stats.tally import Tally

# Below this share of waiting, a faster loader would change nothing that matters.
LITTLE_WAITING = 0.05


def advise(bottleneck: str, wait_share: float, tally: Tally, options: Options) -> str:
    if not tally.batches:
        return "no batch has been delivered yet."
    if bottleneck == "consumer":
        return _for_consumer(wait_share, tally)
    if bottleneck == "transfer":
        return (
            "moving batches takes longest: send fewer bytes, such as uint8 images that decode=True "
            "converts on the GPU."
        )
    if bottleneck == "collate" and tally.late_collate:
        return "with decode, a custom collate_fn runs inside next(): move work to transform."
    if bottleneck == "decode" and tally.staged_decode > tally.loading[-1]:
        if options.device is None:
            return 'decoding takes longest: pass device="cuda", or on the CPU use backend="auto".'
        return "decoding takes longest: give it more threads, with ImageDecoder(threads=...)."
    if bottleneck in ("fetch", "transform") and _loading_waits(tally):
        if bottleneck == "fetch" and tally.streaming:
            return (
                "the stream waits, and gives one item at a time: yield keys and load them in "
                "transform (or yield awaitables from __aiter__), then raise item_concurrency."
            )
        return _for_waiting("the dataset" if bottleneck == "fetch" else "transform", tally, options)
    cure = _more_workers(tally, options)
    if bottleneck == "fetch":
        images = "" if options.decode else " If it decodes images, pass decode=True."
        return f"the dataset computes: {cure}.{images}"
    if bottleneck == "decode":
        return f'decoding takes longest: {cure}. If there is a GPU, pass device="cuda".'
    return f"{'collate_fn' if bottleneck == 'collate' else 'transform'} takes longest: {cure}."


def _for_consumer(wait_share: float, tally: Tally) -> str:
    if wait_share <= LITTLE_WAITING:
        return "the loader keeps up; the training step sets the pace."
    if not tally.num_workers:
        return "loading and training take turns: pass num_workers=1 or more to overlap them."
    return (
        "the loader keeps up on average: raise prefetch_depth for uneven batches, and pass "
        "persistent_workers=True for the start of each epoch."
    )


def _loading_waits(tally: Tally) -> bool:
    # Workers that outnumber the cores also wait, but for a core.
    fair_share = min(1.0, usable_cores() / (tally.num_workers + 1))
    fetch, cpu, transform = tally.loading[:3]
    return cpu < 0.35 * fair_share * (fetch + transform)


def _for_waiting(who: str, tally: Tally, options: Options) -> str:
    batches_each = tally.cpu_depth / tally.num_workers if tally.num_workers else 1
    most = round(batches_each * tally.samples / tally.batches)
    if options.item_concurrency < most:
        wanted = min(most, max(16, 4 * options.item_concurrency))
        return f"{who} waits rather than computes: try item_concurrency={wanted}."
    room = "raise prefetch_depth" if tally.num_workers else "pass num_workers=1"
    return (
        f"{who} waits rather than computes, and every sample that is asked for is in flight: "
        f"{room}, then raise item_concurrency."
    )


def _more_workers(tally: Tally, options: Options) -> str:
    if options.worker_type == "thread" and tally.num_workers:
        return 'threads share the GIL, so try worker_type="process" with more num_workers'
    if tally.num_workers < usable_cores():
        return f"try num_workers={min(usable_cores(), max(4, 2 * tally.num_workers))}"
    return "num_workers already covers every core, so do less for each sample"
