import grain
from absl import flags

from benchmarks.streams.corpus import BATCH_SIZE, LENGTH, WEIGHTS, Job
from benchmarks.streams.readers import Running

flags.FLAGS.mark_as_parsed()  # Grain's workers read flags, as under `absl.app.run`
# Reading threads, of which Grain starts 16 by default, only slow down a source that never waits.
READ = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)


def start(job: Job, state: object) -> Running:
    files = [grain.MapDataset.source(file) for file in job.files]
    if job.window:
        windows = [
            grain.experimental.WindowShuffleIterDataset(
                file.repeat().to_iter_dataset(READ), window_size=job.window, seed=0
            )
            for file in files
        ]
        documents = grain.IterDataset.mix(windows, WEIGHTS)
    else:
        shuffled = [file.shuffle(seed=0).repeat() for file in files]
        documents = grain.MapDataset.mix(shuffled, WEIGHTS).to_iter_dataset(READ)
    dataset = grain.experimental.ConcatThenSplitIterDataset(
        documents, length_struct={"input_ids": LENGTH}
    ).batch(BATCH_SIZE)
    if job.workers:
        dataset = dataset.mp_prefetch(grain.MultiprocessingOptions(num_workers=job.workers))
    batches = iter(dataset)
    if state is not None:
        batches.set_state(state)
    return Running(batches, batches.get_state)
