"""The transformers Trainer builds a stock loader, which `enable_accelerate` puts on our engine."""

import traceback

import pytest
import torch

import headrace


class Masked(torch.utils.data.Dataset):
    def __len__(self):
        return 16

    def __getitem__(self, index):
        tokens = (torch.arange(6) + index) % 20
        return {"input_ids": tokens * (torch.rand(6) > 0.3), "labels": tokens}


@pytest.fixture
def train(accelerate, tmp_path):
    import transformers

    def collate(samples):
        # The caller tells which engine is loading.
        frames = (frame.f_globals["__name__"] for frame, _ in traceback.walk_stack(None))
        ours = any(name.startswith("headrace.") for name in frames)
        return {**torch.utils.data.default_collate(samples), "ours": torch.tensor(ours)}

    def run(folder, resume=None, stateful=False):
        losses, engines = [], set()

        class Trainer(transformers.Trainer):
            def compute_loss(self, model, inputs, **keywords):
                engines.add("headrace" if inputs.pop("ours") else "torch")
                losses.append(super().compute_loss(model, inputs, **keywords))
                return losses[-1]

            def get_train_dataloader(self):
                if not stateful:
                    return super().get_train_dataloader()
                return self.accelerator.prepare(
                    headrace.StatefulDataLoader(Masked(), 4, True, collate_fn=collate, seed=0)
                )

        transformers.set_seed(0)
        sizes = {"n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 1, "vocab_size": 20}
        config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
        arguments = transformers.TrainingArguments(
            tmp_path / folder,
            use_cpu=True,
            num_train_epochs=3,
            per_device_train_batch_size=4,
            dataloader_num_workers=1,
            save_strategy="no" if resume else "steps",
            save_steps=6,
            report_to="none",
            disable_tqdm=True,
        )
        trainer = Trainer(transformers.GPT2LMHeadModel(config), arguments, collate, Masked())
        trainer.train(resume and str(tmp_path / folder / resume))
        return [loss.item() for loss in losses], engines

    return run


def test_the_losses_are_the_same_on_resume_too(train):
    stock = train("stock"), train("stock", "checkpoint-6")
    headrace.enable_accelerate()
    ours = train("ours"), train("ours", "checkpoint-6")
    assert [len(losses) for losses, _ in ours] == [12, 6]
    assert [engines for _, engines in stock] == [{"torch"}] * 2
    assert list(ours) == [(losses, {"headrace"}) for losses, _ in stock]


def test_a_stateful_loader_resumes_with_the_losses_of_an_uninterrupted_run(train):
    headrace.enable_accelerate()
    whole, _ = train("run", stateful=True)
    assert train("run", "checkpoint-6", stateful=True) == (whole[6:], {"headrace"})
