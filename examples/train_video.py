"""Trains a small video classifier on random clips.

    python examples/train_video.py [FOLDER]

FOLDER has a subfolder of videos for each class. Without one, it makes videos of a square that moves
down or up, which no single frame tells apart.
"""

import argparse
import tempfile
from pathlib import Path

import av
import numpy as np
import torch
from torch import nn
from torch.utils.data import Dataset
from torchvision.transforms import v2

from headrace import DataLoader
from headrace.video import Video

FRAMES, STRIDE, SIDE = 8, 2, 32


class Clips(Dataset[tuple[torch.Tensor, int]]):
    def __init__(self, folder: Path) -> None:
        self.classes = sorted(path for path in folder.iterdir() if path.is_dir())
        self.videos = [
            (path, label)
            for label, each in enumerate(self.classes)
            for path in sorted(each.iterdir())
        ]
        self.transform = v2.Compose(
            [
                v2.RandomCrop(SIDE),
                v2.RandomHorizontalFlip(),
                v2.ToDtype(torch.float32, scale=True),
                v2.Normalize([0.45] * 3, [0.225] * 3),
            ]
        )

    def __len__(self) -> int:
        return len(self.videos)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        path, label = self.videos[index]
        video = Video(path, size=SIDE + 4)
        start = torch.randint(max(1, len(video) - FRAMES * STRIDE), ())
        # A short video repeats its last frame.
        numbers = (start + STRIDE * torch.arange(FRAMES)).clamp(max=len(video) - 1)
        return self.transform(video[numbers]), label


def make_videos(folder: Path, count: int = 32) -> None:
    for number in range(count):
        name, step = [("down", 1), ("up", -1)][number % 2]
        (folder / name).mkdir(exist_ok=True)
        pixels = np.zeros((64, 64, 3), np.uint8)
        pixels[:24, 20:44] = np.random.default_rng(number).integers(150, 256, 3)
        with av.open(folder / name / f"{number}.mp4", "w") as container:
            stream = container.add_stream("libx264", 25, width=64, height=64)
            for time in range(32):
                moved = np.roll(pixels, 5 * number + 2 * step * time, 0)
                container.mux(stream.encode(av.VideoFrame.from_ndarray(moved, "rgb24")))
            container.mux(stream.encode())


def train(folder: Path, epochs: int, workers: int) -> None:
    torch.manual_seed(0)
    clips, device = Clips(folder), "cuda" if torch.cuda.is_available() else "cpu"
    model = nn.Sequential(
        nn.Conv3d(3, 16, (3, 5, 5), stride=(1, 2, 2)),
        nn.BatchNorm3d(16),
        nn.ReLU(),
        nn.AdaptiveAvgPool3d(1),
        nn.Flatten(),
        nn.Linear(16, len(clips.classes)),
    ).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    builder = DataLoader.builder(clips).batch_size(8).shuffle().num_workers(workers)
    with builder.decode().cache().device(device).on_error("skip").build() as loader:
        for epoch in range(epochs):
            losses = []
            for batch, labels in loader:
                # The model wants (N, C, T, H, W). Turning the batch leaves the steps deferred.
                loss = nn.functional.cross_entropy(model(batch.transpose(1, 2)), labels)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                losses.append(loss.item())
            print(f"epoch {epoch}: loss {np.mean(losses):.3f}")
        print(loader.stats())


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a small video classifier.")
    parser.add_argument("folder", type=Path, nargs="?", help="a subfolder of videos for each class")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--workers", type=int, default=2)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.folder is None:
            make_videos(Path(scratch))
        train(arguments.folder or Path(scratch), arguments.epochs, arguments.workers)


if __name__ == "__main__":
    main()
