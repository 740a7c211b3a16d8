"""`python -m headrace check`."""

import argparse
import faulthandler
import multiprocessing
import sys

from headrace._check import check

# The comparison holds a few copies of an epoch in memory, at 0.6 MB an image.
_MOST_IMAGES = 2048


def main() -> int:
    parser = argparse.ArgumentParser("python -m headrace")
    commands = parser.add_subparsers(dest="command", required=True)
    summary = "print the versions, and compare each backend and device with torch's loader"
    command = commands.add_parser("check", help=summary, description=summary)
    command.add_argument("--images", type=int, default=128, help="more give steadier speeds")
    images = parser.parse_args().images
    if not 1 <= images <= _MOST_IMAGES:
        command.error(f"--images must be from 1 to {_MOST_IMAGES}, not {images}")
    faulthandler.enable()  # A crash inside a driver or a codec then says where it happened.
    # Where a fork server starts the workers, each would otherwise import torch for itself.
    multiprocessing.set_forkserver_preload(["headrace._check"])
    return 0 if check(images) else 1


if __name__ == "__main__":
    sys.exit(main())
