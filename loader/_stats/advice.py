"""The words of every piece of advice. Each says what the change asks of the user's code.

Each entry of `CURES` has a case of the same name in benchmarks/advice.py.
"""

_OWN_FILES = "Each worker must open its own files, and a stream must split itself among them."

CURES = {
    "workers": "try num_workers={workers}. " + _OWN_FILES,
    "no workers": "try num_workers=0. Then worker_init_fn does not run.",
    "processes": 'threads share the GIL, so try worker_type="process". ' + _OWN_FILES,
    "persistent": (
        "try persistent_workers=True. Workers then miss later changes to the dataset object."
    ),
    "threads": (
        "try item_concurrency={concurrency}, but only if that code is thread-safe. Threads that "
        "seek and read one shared file get wrong records."
    ),
    "tasks": (
        "try item_concurrency={concurrency}, but only if samples share no cursor or connection "
        "across an await."
    ),
    "prefetch": "try prefetch_depth={depth}, which takes memory for that many batches.",
    "keys": (
        "yield keys, load them in a thread-safe transform, and then raise item_concurrency. "
        "From __aiter__, yield awaitables."
    ),
    "shards": "split the stream into {workers} or more shards of similar size.",
    "sampler": "it runs in the training loop, where workers cannot help. Draw indices in bulk.",
    "snapshots": (
        "try snapshot_every_n_steps={steps}. A resume then reads up to that many batches again."
    ),
    "tensors": "have collate_fn return a few tensors in place of many Python objects.",
    "early collate": "with decode it runs inside next(), so move work on samples to transform.",
    "decode": "if it decodes images, try decode=True. Pixels can then differ slightly.",
    "cache": "try cache=True, which keeps decoded images on disk for later epochs.",
    "decode in workers": 'on the CPU, backend="auto" spreads it over the workers.',
    "gpu": 'try device="cuda".',
    "bytes": "send fewer bytes, such as uint8 images that are converted on the GPU.",
}

# These ask for no change to the loader.
NOT_STARTED = "no batch has been delivered yet."
KEEPS_UP = "the loader keeps up; the training step sets the pace."
NO_CURE = "no option would change that."
CORES_FULL = "the cores are full, so only less work for each sample would help."
