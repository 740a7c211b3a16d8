from benchmarks.streams.corpus import BATCH_SIZE, LENGTH, WEIGHTS, Job
from benchmarks.streams.readers import InOrder, Running, run_loader
from headrace import StatefulDataLoader, streams


def start(job: Job, state: object) -> Running:
    sources = [
        streams.shuffle(InOrder(file), job.window)
        if job.window
        else streams.shuffle(file, len(file))
        for file in job.files
    ]
    sequences = streams.pack(streams.mix(sources, WEIGHTS, on_end="cycle"), LENGTH)
    loader = StatefulDataLoader(sequences, BATCH_SIZE, num_workers=job.workers, seed=0)
    return run_loader(loader, state)
