"""Trains a timm model with timm's own dataset, transform and MixUp.

python examples/train_timm.py [FOLDER] [--model resnet10t]

FOLDER has a subfolder for each class. Without one, the example draws shapes to learn from.
Only the loader is ours.
"""

import argparse
import os
import tempfile
from pathlib import Path

import timm
import timm.optim
import timm.utils
import torch
from timm.data import ImageDataset, Mixup, create_transform
from timm.loss import SoftTargetCrossEntropy
from train_images import draw_shapes

from headrace import DataLoader


def train(folder: Path, model_name: str, size: int, epochs: int) -> None:
    timm.utils.random_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    transform = create_transform(
        size,
        is_training=True,
        scale=(0.5, 1.0),
        interpolation="bicubic",
        auto_augment="rand-m9-mstd0.5-inc1",
        re_prob=0.25,
        re_mode="pixel",
    )
    dataset = ImageDataset(str(folder), transform=transform)
    loader = DataLoader(
        dataset,
        batch_size=32,
        shuffle=True,
        drop_last=True,  # MixUp pairs the images of a batch.
        num_workers=min(4, os.cpu_count() or 1),
        persistent_workers=True,
        decode=True,
        device=device,
    )

    classes = len(dataset.reader.class_to_idx)
    mixup = Mixup(mixup_alpha=0.2, cutmix_alpha=1.0, prob=0.5, num_classes=classes)
    model = timm.create_model(model_name, num_classes=classes).to(device)
    optimizer = timm.optim.create_optimizer_v2(model, "adamw", lr=2e-3, weight_decay=0.05)
    criterion = SoftTargetCrossEntropy()
    with loader:
        for epoch in range(1, epochs + 1):
            losses = []
            for batch in loader:
                images, targets = mixup(*batch)
                loss = criterion(model(images), targets)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                losses.append(loss.detach())
            print(f"epoch {epoch}: loss {torch.stack(losses).mean().item():.3f} on {device}")
    print(loader.explain())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", nargs="?", type=Path, help="a subfolder for each class")
    parser.add_argument("--model", default="resnet10t", help="any of timm.list_models()")
    parser.add_argument("--size", type=int, default=64, help="of the images, in pixels")
    parser.add_argument("--epochs", type=int, default=6)
    arguments = parser.parse_args()
    if arguments.folder is not None and not arguments.folder.is_dir():
        parser.error(f"{arguments.folder} is not a folder")
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.folder is None:
            draw_shapes(Path(scratch), each=128)
        folder = arguments.folder or Path(scratch)
        train(folder, arguments.model, arguments.size, arguments.epochs)


if __name__ == "__main__":
    main()
