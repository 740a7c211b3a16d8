"""Trains a small Mask R-CNN to find discs and squares, with torchvision's joint transforms.

python examples/train_detection.py

One transform moves an image together with its boxes and masks. The images differ in size, so a
batch holds them in a list. Only the loader is ours.
"""

import argparse
import os
import random
import tempfile
from pathlib import Path

import torch
from PIL import Image, ImageDraw
from torch import nn
from torchvision import tv_tensors
from torchvision.io import decode_image
from torchvision.models.detection import MaskRCNN, faster_rcnn, mask_rcnn, rpn
from torchvision.ops import Conv2dNormActivation, MultiScaleRoIAlign, masks_to_boxes
from torchvision.transforms import v2

from headrace import DataLoader

CLASSES = ["background", "disc", "square"]
TRANSFORM = v2.Compose(
    [
        v2.RandomShortestSize([96, 112, 128]),
        v2.RandomHorizontalFlip(),
        v2.ColorJitter(0.2, 0.2),
        v2.SanitizeBoundingBoxes(),
        v2.ToImage(),
        v2.ToDtype(torch.float32, scale=True),
    ]
)


def draw_scenes(root: Path, count: int) -> None:
    """JPEGs with a disc and a square, each with a PNG that holds every pixel's class."""
    rng = random.Random(0)
    for number in range(count):
        size = rng.randint(300, 400), rng.randint(240, 300)
        image = Image.new("RGB", size, tuple(rng.randint(0, 100) for _ in range(3)))
        classes = Image.new("L", size)
        for label, left in zip((1, 2), rng.sample([20, 170], 2), strict=True):
            top, side = rng.randint(10, 110), rng.randint(60, 120)
            ink = tuple(rng.randint(150, 255) for _ in range(3))
            for draw, fill in (ImageDraw.Draw(image), ink), (ImageDraw.Draw(classes), label):
                paint = draw.ellipse if CLASSES[label] == "disc" else draw.rectangle
                paint((left, top, left + side, top + side), fill)
        image.save(root / f"{number}.jpg", quality=90)
        classes.save(root / f"{number}.png")


class Scenes(torch.utils.data.Dataset):
    def __init__(self, root: Path) -> None:
        self.paths = sorted(root.glob("*.jpg"))

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        image = Image.open(self.paths[index]).convert("RGB")
        classes = decode_image(self.paths[index].with_suffix(".png"))
        labels = classes.unique()[1:].long()
        masks = tv_tensors.Mask(classes == labels[:, None, None], dtype=torch.uint8)
        boxes = tv_tensors.BoundingBoxes(
            masks_to_boxes(masks), format="XYXY", canvas_size=(image.height, image.width)
        )
        return TRANSFORM(image, {"boxes": boxes, "masks": masks, "labels": labels})


def as_lists(samples: list[tuple]) -> list[list]:
    return [list(field) for field in zip(*samples, strict=True)]


def small_mask_rcnn(width: int = 32) -> MaskRCNN:
    layers = [Conv2dNormActivation(before, width, stride=2) for before in (3, width, width)]
    backbone = nn.Sequential(*layers)
    backbone.out_channels = width
    return MaskRCNN(
        backbone,
        min_size=112,
        rpn_anchor_generator=rpn.AnchorGenerator([[24, 48]], [[1.0]]),
        rpn_post_nms_top_n_train=32,
        box_roi_pool=MultiScaleRoIAlign(["0"], 7, 2),
        box_head=faster_rcnn.TwoMLPHead(width * 7 * 7, 64),
        box_predictor=faster_rcnn.FastRCNNPredictor(64, len(CLASSES)),
        box_batch_size_per_image=16,
        mask_roi_pool=MultiScaleRoIAlign(["0"], 7, 2),
        mask_head=mask_rcnn.MaskRCNNHeads(width, [width], 1),
        mask_predictor=mask_rcnn.MaskRCNNPredictor(width, width, len(CLASSES)),
    )


def train(folder: Path, epochs: int) -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    loader = DataLoader(
        Scenes(folder),
        batch_size=4,
        shuffle=True,
        collate_fn=as_lists,
        num_workers=min(4, os.cpu_count() or 1),
        persistent_workers=True,
        decode=True,
        device=device,
    )
    model = small_mask_rcnn().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    with loader:
        for epoch in range(1, epochs + 1):
            losses = []
            for images, targets in loader:
                loss = sum(model(images, targets).values())
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                losses.append(loss.detach())
            print(f"epoch {epoch}: loss {torch.stack(losses).mean().item():.3f} on {device}")
    print(loader.explain())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--images", type=int, default=128, help="how many scenes to draw")
    parser.add_argument("--epochs", type=int, default=4)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        draw_scenes(Path(folder), arguments.images)
        train(Path(folder), arguments.epochs)


if __name__ == "__main__":
    main()
