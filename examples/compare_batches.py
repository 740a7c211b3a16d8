"""Saves one batch from torch's loader and the same batch from ours, side by side.

python examples/compare_batches.py [FOLDER] [--output batches.png]
"""

import argparse
import random
import tempfile
from pathlib import Path

import torch
from PIL import Image, ImageDraw
from torchvision import transforms
from torchvision.datasets import ImageFolder
from torchvision.utils import make_grid

import headrace

TRANSFORM = transforms.Compose(
    [
        transforms.RandomResizedCrop(128),
        transforms.RandomHorizontalFlip(),
        transforms.ColorJitter(0.4, 0.4, 0.4, 0.1),
        transforms.ToTensor(),
    ]
)


def generate(folder):
    rng = random.Random(0)
    (folder / "shapes").mkdir()
    for number in range(16):
        image = Image.new("RGB", (400, 300), tuple(rng.randbytes(3)))
        for _ in range(25):
            circle = rng.randrange(400), rng.randrange(300), rng.randrange(10, 60)
            ImageDraw.Draw(image).regular_polygon(
                circle, rng.randrange(3, 9), fill=tuple(rng.randbytes(3))
            )
        image.save(folder / "shapes" / f"{number}.jpg", quality=90)
    return folder


def first_batch(loader):
    torch.manual_seed(0)
    images, _ = next(iter(loader))
    return images


def side_by_side(panels):
    grids = [transforms.functional.to_pil_image(make_grid(x, nrow=4)) for x in panels.values()]
    width, height = grids[0].width + 12, grids[0].height + 24
    picture = Image.new("RGB", (width * len(grids), height), "white")
    for column, (title, grid) in enumerate(zip(panels, grids, strict=True)):
        ImageDraw.Draw(picture).text((column * width + 6, 4), title, fill="black")
        picture.paste(grid, (column * width + 6, 18))
    return picture


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", nargs="?", help="an ImageFolder; by default, generated images")
    parser.add_argument("--output", default="batches.png")
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        folder = ImageFolder(arguments.folder or generate(Path(scratch)), TRANSFORM)
        theirs = first_batch(torch.utils.data.DataLoader(folder, 16, shuffle=True))
        ours = first_batch(headrace.DataLoader(folder, 16, shuffle=True, decode=True))

    difference = (ours - theirs).abs()
    panels = {"torch": theirs, "headrace": ours, "difference x 32": (32 * difference).clamp(max=1)}
    side_by_side(panels).save(arguments.output)
    worst = 255 * difference.mean((1, 2, 3)).max()
    print(f"Saved {arguments.output}. The worst image differs by a mean of {worst:.3f}/255.")


if __name__ == "__main__":
    main()
