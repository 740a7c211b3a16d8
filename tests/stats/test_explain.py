"""`explain()` and `repr`: the stages, where each runs, and their bounds."""

from torchvision.transforms import v2

from headrace import DataLoader, ImageDecoder
from headrace.collate import as_list
from support import running


def stages(loader):
    lines = [line for line in loader.explain().splitlines() if not line.startswith(" ")]
    return [(line[:11].strip(), line[11:]) for line in lines]


def test_with_no_workers_everything_runs_in_next_and_there_is_no_queue():
    assert stages(DataLoader(range(8), 2)) == [
        ("sampler", "in next()"),
        ("fetch", "in next()"),
        ("collate", "in next()"),
    ]


def test_every_stage_in_order_with_its_bound_and_nothing_is_started():
    before = running()
    loader = (
        DataLoader.builder([b""])
        .num_workers(2)
        .item_concurrency(8)
        .transform(lambda index, sample: sample)
        .decode(ImageDecoder(v2.CenterCrop(8), backend="dali"))
        .prefetch_depth(3)
        .device_prefetch_depth(4)
        .build()
    )
    assert stages(loader) == [
        ("sampler", "in next(), 9 batches ahead"),
        ("fetch", "in worker processes: 2, with 8 threads each"),
        ("transform", "in worker processes"),
        ("collate", "in worker processes"),
        ("CPU queue", "at most 5 batches"),
        ("decode", "in the stage thread"),
        ("GPU queue", "at most 4 batches"),
    ]
    assert "crop: stage" in loader.explain()
    assert running() == before


def test_a_custom_collate_fn_runs_in_next_only_on_threads():
    def after_fetching(backend, **options):
        options |= {"decode": ImageDecoder(v2.CenterCrop(8), backend=backend), "num_workers": 1}
        return stages(DataLoader([b""], collate_fn=as_list, **options))[2:]

    assert [name for name, _ in after_fetching("auto")] == ["decode", "collate", "CPU queue"]
    assert after_fetching("dali")[0] == ("collate", "in worker processes")
    assert after_fetching("dali", worker_type="thread")[-1] == ("collate", "in next()")


def test_repr_is_the_same_on_one_line():
    assert repr(DataLoader(range(8), num_workers=1, worker_type="thread")) == (
        "DataLoader(sampler [in next(), 2 batches ahead] -> fetch [in worker threads: 1] -> "
        "collate [in worker threads] -> CPU queue [at most 2 batches])"
    )
