"""What keeping the figures for `stats()` costs on the dicts workload.

The cost is below the noise of a run with it against one without, so this repeats one batch's
bookkeeping by itself, and compares that with the CPU time that a batch takes.
"""

import pickle
import timeit
from time import perf_counter, thread_time

from benchmarks import isolation
from benchmarks.workloads import catalogue
from headrace._messages import Result
from headrace._scope import Draft
from headrace._stats.tally import Tally

REPEATS = 20_000


def bookkeeping(tally: Tally, draft: Draft, result: Result) -> None:
    began, cpu = perf_counter(), thread_time()
    draft.seconds += perf_counter() - began
    draft.cpu_seconds += thread_time() - cpu
    pickle.loads(pickle.dumps((*draft.times(), perf_counter())))
    tally.looks += 1
    tally.cpu_ready += 1
    tally.add_batch(result)
    tally.add_wait(perf_counter(), perf_counter())


def main() -> None:
    parts = Tally(), Draft((), 0, private=False, decoding=None), Result()
    cost = timeit.timeit(lambda: bookkeeping(*parts), number=REPEATS) / REPEATS
    job = catalogue(2, "cpu")["dicts"].job
    timing = isolation.run("benchmarks.trials:timing", job, "ours:stock", {"num_workers": 2}, 2.0)
    batch = timing["cpu_seconds_per_sample"] * job.batch_size
    print(f"{cost * 1e6:.1f} µs of a batch's {batch * 1e6:.0f} µs of CPU time: {cost / batch:.1%}")


if __name__ == "__main__":
    main()
