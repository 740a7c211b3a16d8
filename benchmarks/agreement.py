"""Does a pretrained classifier see the same images through both loaders?

python -m benchmarks.agreement FOLDER

Needs timm, and downloads the model's weights.
"""

import argparse

import timm
import torch
from torchvision import transforms
from torchvision.datasets import ImageFolder

import headrace


def recipes(config):
    """The model's own evaluation transform, which is bicubic, and usual training ones."""
    side = config["input_size"][-1]
    mode = transforms.InterpolationMode(config["interpolation"])
    resize = transforms.Resize(int(side / config["crop_pct"]), mode)
    crop = [transforms.RandomResizedCrop(side), transforms.RandomHorizontalFlip()]
    steps = {
        "evaluation": [resize, transforms.CenterCrop(side)],
        "training": crop,
        "ColorJitter": [*crop, transforms.ColorJitter(0.4, 0.4, 0.4, 0.1)],
        "RandAugment": [*crop, transforms.RandAugment(interpolation=mode)],
        "TrivialAugmentWide": [*crop, transforms.TrivialAugmentWide(interpolation=mode)],
    }
    finish = [transforms.ToTensor(), transforms.Normalize(config["mean"], config["std"])]
    return {name: transforms.Compose(start + finish) for name, start in steps.items()}


def epoch(loader):
    torch.manual_seed(0)
    return torch.cat([images for images, _ in loader])


@torch.inference_mode()
def top_classes(model, images):
    return torch.cat([model(batch).argmax(1) for batch in images.split(16)])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", help="an ImageFolder that fits in memory once decoded")
    root = parser.parse_args().folder
    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    config = timm.data.resolve_model_data_config(model)
    levels = 255 * torch.tensor(config["std"])[:, None, None]

    for name, transform in recipes(config).items():
        theirs = epoch(torch.utils.data.DataLoader(ImageFolder(root, transform), 16))
        expected = top_classes(model, theirs)
        for backend in ("auto", "dali"):
            folder = ImageFolder(root, headrace.ImageDecoder(transform, backend=backend))
            ours = epoch(headrace.DataLoader(folder, 16, decode=True))
            same = int((top_classes(model, ours) == expected).sum())
            distances = ((ours - theirs).abs() * levels).mean((1, 2, 3))
            print(
                f"{name:<19}{backend:<7} same top class: {same} of {len(ours)}; "
                f"mean: {distances.mean():.3f}/255; worst image: {distances.max():.3f}/255",
                flush=True,
            )


if __name__ == "__main__":
    main()
