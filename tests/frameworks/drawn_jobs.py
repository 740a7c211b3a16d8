"""Draws training jobs at random, and runs each on real gloo ranks: whole, with a look, and resumed.

`python drawn_jobs.py FIRST COUNT` runs the jobs with those seeds, and prints a line for each.
"""

import contextlib
import io
import logging
import os
import random
import sys
import tempfile
import traceback
import warnings
from dataclasses import dataclass
from pathlib import Path

import accelerate
import lightning
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils import data

import headrace
from headrace import samplers, streams

SIZE, BATCH, EPOCHS = 24, 2, 3
FRAMEWORKS = "torch.save", "dcp", "accelerate", "lightning", "fabric", "transformers"
MAP_STYLE = "map", "map with a state"
STREAMS = "stream", "stream with a state", "our stream", "our list"
SPLITTING = "DistributedSampler", "ShardedSampler", "blocks", "split batches"
WHOLE = "shuffle", "sequential", "ShuffleSampler", "whole batches"


@dataclass
class Job:
    seed: int
    ranks: int
    framework: str
    data: str
    sampler: str | None
    workers: int
    persistent: bool
    has_seed: bool
    names_epochs: bool
    stop: int  # the step after which it saves
    look: int  # the step after which rank `looker` looks at a batch
    looks_after_epoch: bool  # instead, it looks when that step's epoch has ended
    looker: int
    is_cut: bool  # Its epochs have `batches_per_epoch`, and are half as long.

    @property
    def steps(self):
        return SIZE // BATCH // self.ranks // (1 + self.is_cut)

    @classmethod
    def draw(cls, seed):
        draw = random.Random(seed)
        ranks, framework = draw.choice([1, 2, 2, 3]), FRAMEWORKS[seed % len(FRAMEWORKS)]
        # The transformers Trainer keeps no state of its loader, and resumes by skipping.
        kind = "map" if framework == "transformers" else draw.choice(["map", *MAP_STYLE, *STREAMS])
        is_split = ranks == 1 or framework not in ("torch.save", "dcp")
        sampler = draw.choice(SPLITTING + WHOLE * is_split) if kind in MAP_STYLE else None
        is_cut = ranks < 3 and draw.random() < 0.25
        workers, steps = draw.choice([0, 0, 1, 2]), SIZE // BATCH // ranks // (1 + is_cut)
        flags = [draw.random() < 0.5 for _ in range(4)]
        stop, look = draw.randrange(1, EPOCHS * steps), draw.randrange(EPOCHS * steps)
        if draw.random() < 0.3:
            look = stop
        names = flags[2] or framework == "transformers"
        if ranks == 1 and not names and framework != "lightning":
            look, flags[3] = look - look % steps + 2, False  # Between epochs it would take one.
        has_seed = flags[1] or framework == "transformers"
        options = workers, flags[0] and workers > 0, has_seed, names, stop, look, flags[3]
        return cls(seed, ranks, framework, kind, sampler, *options, draw.randrange(ranks), is_cut)


def sample(index, extra=0):
    return {"index": index, "noise": torch.rand(()) + random.random() + extra}


class Map:
    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        return sample(index)


class MapWithState(Map):
    total = 0

    def __getitem__(self, index):
        self.total += index
        return sample(index, self.total)

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


class Stream(data.IterableDataset):
    def __init__(self, indices):
        self.indices = indices

    def share(self):
        worker = data.get_worker_info()
        return self.indices[worker.id :: worker.num_workers] if worker else self.indices

    def __iter__(self):
        yield from map(sample, random.sample(self.share(), len(self.share())))


class StreamWithState(Stream):
    epoch = done = start = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        self.done, self.start = self.start, 0
        order = random.Random(self.epoch).sample(self.share(), len(self.share()))
        while self.done < len(order):
            self.done += 1
            yield sample(order[self.done - 1])

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = self.start = state["done"]


def make_loader(job):
    own = range(SIZE) if job.framework == "accelerate" else range(dist.get_rank(), SIZE, job.ranks)
    dataset = {
        "map": Map,
        "map with a state": MapWithState,
        "stream": lambda: Stream(own),
        "stream with a state": lambda: StreamWithState(own),
        "our stream": lambda: streams.shuffle(Stream(own), 5),
        "our list": lambda: streams.shuffle(
            Map() if job.framework == "accelerate" else streams.split(Map()), 5
        ),
    }[job.data]()
    lengths, order = [index % 5 for index in range(SIZE)], {"batch_size": BATCH}
    if job.sampler == "shuffle":
        order["shuffle"] = True
    elif job.sampler in ("split batches", "whole batches"):
        count = None if job.sampler in SPLITTING else 1
        batches = samplers.LengthGroupedBatchSampler(lengths, BATCH, window=3, num_replicas=count)
        order = {"batch_sampler": batches}
    elif job.sampler == "blocks":
        order["sampler"] = samplers.ShardedSampler(dataset, block=3)
    elif job.sampler not in (None, "sequential"):
        order["sampler"] = getattr(samplers, job.sampler)(dataset)
    return headrace.StatefulDataLoader(
        dataset,
        **order,
        num_workers=job.workers,
        persistent_workers=job.persistent,
        multiprocessing_context="fork" if job.workers else None,
        seed=job.seed if job.has_seed else None,
        batches_per_epoch=job.steps if job.is_cut else None,
    )


class Log:
    """What one run of a job has trained on."""

    def __init__(self, job, folder, *, looks=False, saves=False, resumes=False):
        self.job, self.folder, self.saves, self.resumes = job, folder, saves, resumes
        self.looks = looks and dist.get_rank() == job.looker
        self.step, self.batches = job.stop if resumes else 0, []
        torch.manual_seed(100 * resumes + dist.get_rank())

    def train(self, batch, loader):
        self.batches.append((batch["index"].tolist(), batch["noise"].tolist()))
        self.step += 1
        self.look(loader)

    def look(self, loader, *, after_epoch=False):
        job = self.job
        step = -(-job.look // job.steps) * job.steps if after_epoch else job.look
        if self.looks and after_epoch == job.looks_after_epoch and self.step == step:
            next(iter(loader), None)

    def loop(self, batches, loader, save, load):
        job = self.job
        if self.resumes:
            load()
        epoch = max(0, self.step - 1) // job.steps
        if self.step % job.steps or not self.resumes:
            self.look(batches)
        while self.step < EPOCHS * job.steps:
            assert epoch <= EPOCHS, "the epochs are too short"
            if job.names_epochs:
                loader.set_epoch(epoch)
            for batch in batches:
                self.train(batch, batches)
                if self.saves and self.step == job.stop:
                    save()
            self.look(batches, after_epoch=True)
            epoch += 1
        loader.close()


def with_torch_save(log):
    loader, path = make_loader(log.job), log.folder / f"{dist.get_rank()}.pt"
    save = lambda: torch.save(loader.state_dict(), path)  # noqa: E731
    log.loop(loader, loader, save, lambda: loader.load_state_dict(torch.load(path)))


def with_dcp(log):
    loader = make_loader(log.job)
    save = lambda: dcp.save({"loader": loader}, checkpoint_id=log.folder)  # noqa: E731
    log.loop(loader, loader, save, lambda: dcp.load({"loader": loader}, checkpoint_id=log.folder))


def with_accelerate(log):
    configuration = accelerate.DataLoaderConfiguration(
        dispatch_batches=False,
        use_stateful_dataloader=True,
        use_seedable_sampler=log.job.has_seed and log.job.stop % 2 == 0,
    )
    accelerator = accelerate.Accelerator(cpu=True, dataloader_config=configuration)
    loader = accelerator.prepare(make_loader(log.job))
    folder = str(log.folder)
    log.loop(
        loader,
        loader,
        lambda: accelerator.save_state(folder),
        lambda: accelerator.load_state(folder),
    )


def with_fabric(log):
    fabric = lightning.Fabric(
        accelerator="cpu", strategy="ddp" if log.job.ranks > 1 else "auto", devices=log.job.ranks
    )
    fabric.launch()
    loader, path = make_loader(log.job), log.folder / "fabric.ckpt"
    batches, state = fabric.setup_dataloaders(loader), {"loader": loader}
    log.loop(batches, loader, lambda: fabric.save(path, state), lambda: fabric.load(path, state))


def with_lightning(log):
    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(()))

        def training_step(self, batch):
            log.train(batch, self.trainer.train_dataloader)
            return self.weight * 0

        def on_train_start(self):
            if not log.resumes:
                log.look(self.trainer.train_dataloader)

        def on_train_epoch_end(self):
            log.look(self.trainer.train_dataloader, after_epoch=True)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    job = log.job
    at_end = job.stop % job.steps == 0 and job.names_epochs
    saver = ModelCheckpoint(
        log.folder, "{step}", save_top_k=-1, every_n_train_steps=None if at_end else job.stop
    )
    lightning.Trainer(
        accelerator="cpu",
        strategy="ddp" if job.ranks > 1 else "auto",
        devices=job.ranks,
        max_epochs=EPOCHS,
        callbacks=[saver] if log.saves else [],
        enable_checkpointing=log.saves,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(
        Model(),
        make_loader(job),
        ckpt_path=log.folder / f"step={job.stop}.ckpt" if log.resumes else None,
    )


def with_transformers(log):
    class Trainer(transformers.Trainer):
        def get_train_dataloader(self):
            self.loader = self.accelerator.prepare(make_loader(log.job))
            return self.loader

        def compute_loss(self, model, inputs, **keywords):
            log.train(inputs, self.loader)
            return model(torch.zeros(1)).sum()

        def _load_optimizer_and_scheduler(self, checkpoint):
            """On CPU ranks it asks for a device that `torch.load` does not know."""

    arguments = transformers.TrainingArguments(
        log.folder,
        use_cpu=True,
        ddp_backend="gloo" if log.job.ranks > 1 else None,
        num_train_epochs=EPOCHS,
        per_device_train_batch_size=BATCH,
        save_strategy="steps" if log.saves else "no",
        save_steps=log.job.stop,
        report_to="none",
        disable_tqdm=True,
    )
    checkpoint = str(log.folder / f"checkpoint-{log.job.stop}")
    Trainer(torch.nn.Linear(1, 1), arguments).train(checkpoint if log.resumes else None)


def run(job, folder, **how):
    log = Log(job, folder, **how)
    with contextlib.redirect_stdout(io.StringIO()):
        globals()[f"with_{job.framework.replace('.', '_')}"](log)
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerate.state.GradientState._reset_state()
    dist.barrier()
    return log.batches


def faults_of(job, folder):
    whole = run(job, folder)
    looked = run(job, folder, looks=True, saves=True)
    resumed = run(job, folder, looks=True, resumes=True)
    everyone = [None] * job.ranks
    dist.all_gather_object(everyone, (whole, looked, resumed))
    length = job.steps * (1 + job.is_cut)
    for epoch in range(EPOCHS * job.steps // length):
        steps = slice(epoch * length, (epoch + 1) * length)
        seen = [index for whole, _, _ in everyone for batch in whole[steps] for index in batch[0]]
        if sorted(seen) != list(range(SIZE)):
            yield f"epoch {epoch} has {sorted(seen)}"
    for rank, (whole, looked, resumed) in enumerate(everyone):
        if len({tuple(batch[1]) for batch in whole}) != EPOCHS * job.steps:
            yield f"rank {rank} repeats its draws"
        if looked != whole:
            yield f"the look changed rank {rank}"
        if resumed != whole[job.stop :]:
            yield f"rank {rank} resumed to other batches"


def work(rank, jobs, folder):
    ranks = str(jobs[0].ranks)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), GROUP_RANK="0", OMP_NUM_THREADS="1")
    os.environ.update(WORLD_SIZE=ranks, LOCAL_WORLD_SIZE=ranks, GLOO_SOCKET_IFNAME="lo")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", TORCHELASTIC_RUN_ID="jobs")
    dist.init_process_group("gloo", f"file://{folder}/group", rank=rank, world_size=int(ranks))
    headrace.enable_accelerate()
    for job in jobs:
        Path(folder, str(job.seed)).mkdir(exist_ok=True)
        try:
            faults = list(faults_of(job, Path(folder, str(job.seed))))
        except Exception:
            print(f"FAILED {job}: {traceback.format_exc()}", flush=True)
            raise
        if not rank:
            print(f"FAILED {job}: {faults}" if faults else f"ok {job}", flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    first, count = map(int, sys.argv[1:])
    drawn = [Job.draw(seed) for seed in range(first, first + count)]
    for ranks in sorted({job.ranks for job in drawn}):
        with tempfile.TemporaryDirectory() as folder:
            jobs = [job for job in drawn if job.ranks == ranks]
            torch.multiprocessing.start_processes(work, (jobs, folder), ranks, start_method="fork")
