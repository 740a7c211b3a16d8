"""Trains a small torchvision model on a folder of images, decoded through DALI.

python examples/train_images.py [FOLDER]

FOLDER has a subfolder for each class. Without one, the example draws shapes to learn from.
"""

import argparse
import os
import random
import tempfile
import time
from pathlib import Path

import torch
from PIL import Image, ImageDraw
from torchvision import transforms
from torchvision.datasets import ImageFolder
from torchvision.models.resnet import BasicBlock, ResNet
from tqdm import tqdm

from headrace import DataLoader, ImageDecoder


def draw_shapes(root: Path, each: int) -> None:
    """JPEGs of discs, squares and stripes, in random colours and places."""
    rng = random.Random(0)
    for shape in ("disc", "square", "stripes"):
        (root / shape).mkdir()
        for number in range(each):
            size = rng.randint(240, 320), rng.randint(240, 320)
            image = Image.new("RGB", size, tuple(rng.randint(0, 100) for _ in range(3)))
            draw, ink = ImageDraw.Draw(image), tuple(rng.randint(150, 255) for _ in range(3))
            left, top, side = rng.randint(40, 90), rng.randint(40, 90), rng.randint(100, 150)
            if shape == "stripes":
                for y in range(top, top + side, 30):
                    draw.rectangle((left, y, left + side, y + 12), ink)
            else:
                paint = draw.ellipse if shape == "disc" else draw.rectangle
                paint((left, top, left + side, top + side), ink)
            image.save(root / shape / f"{number}.jpg", quality=90)


def train(folder: Path, epochs: int) -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    transform = transforms.Compose(
        [
            transforms.RandomResizedCrop(64, scale=(0.5, 1.0)),
            transforms.RandomHorizontalFlip(),
            transforms.ToTensor(),
            transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
        ]
    )
    try:
        # This runs the GPU's stage on the CPU too. The default, "auto", is faster there.
        decoder = ImageDecoder(transform, backend="dali")
    except ImportError:
        decoder = ImageDecoder(transform)  # with Pillow, and a warning that says how to get DALI
    dataset = ImageFolder(folder, decoder)
    loader = (
        DataLoader.builder(dataset)
        .batch_size(32)
        .shuffle()
        .num_workers(min(4, os.cpu_count() or 1))
        .prefetch_depth(3)
        .decode()
        .device(device)
        .build()
    )
    print(loader.explain())

    model = ResNet(BasicBlock, [1, 1, 1, 1], num_classes=len(dataset.classes)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    with loader:
        for epoch in range(1, epochs + 1):
            began, total = time.perf_counter(), torch.zeros((), device=device)
            for images, labels in tqdm(loader, desc=f"epoch {epoch}", leave=False):
                loss = torch.nn.functional.cross_entropy(model(images), labels)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                total += loss.detach() * len(labels)
            mean = total.item() / len(dataset)
            rate = len(dataset) / (time.perf_counter() - began)
            print(f"epoch {epoch}: loss {mean:.3f}, {rate:.0f} images/s on {device}")
    print(loader.stats())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", nargs="?", type=Path, help="a subfolder for each class")
    parser.add_argument("--epochs", type=int, default=4)
    arguments = parser.parse_args()
    if arguments.folder is not None:
        if not arguments.folder.is_dir():
            parser.error(f"{arguments.folder} is not a folder")
        train(arguments.folder, arguments.epochs)
        return
    with tempfile.TemporaryDirectory() as folder:
        draw_shapes(Path(folder), each=128)
        train(Path(folder), arguments.epochs)


if __name__ == "__main__":
    main()
