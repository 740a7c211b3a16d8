"""The stage's graph beside a hand-written one, for the same crops, through DALI's CPU operators.

The hand-written graph decodes each window and resizes it. Ours also makes the edges as Pillow does.
"""

import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision.transforms import RandomResizedCrop

from benchmarks import session
from benchmarks.report import table
from headrace._images.codecs import dali
from headrace._images.codecs.files import File, Name
from headrace._images.codecs.windows import decode_windows
from headrace._images.plan import Read, Resize
from headrace._images.run.graph import Geometry, Layout, edge_gains, mend_edges

SIDE = 224


def by_hand(reads: list[Read]) -> Callable[[], object]:
    def define(gpu: bool) -> dict[str, Any]:
        fn = dali.library().fn
        windows = decode_windows(fn.external_source(name="jpeg", no_copy=True))
        return {"images": fn.resize(windows, size=[SIDE, SIDE])}

    graph, boxes = dali.Graph(define, None, 1), np.array([each.window for each in reads], np.int32)
    inputs = {"jpeg": _jpegs(reads), "anchor": boxes[:, :2], "shape": boxes[:, 2:]}
    return lambda: _images(graph, inputs)


def ours(reads: list[Read]) -> Callable[[], object]:
    layout, geometry = Layout(1, False, 0), Geometry.of(reads)
    graph, gains = dali.Graph(layout.define, None, 1), torch.tensor([*map(edge_gains, reads)])
    rows = np.arange(len(reads), dtype=np.int32)
    return lambda: mend_edges(_images(graph, layout.inputs(_jpegs(reads), rows, geometry)), gains)


def _jpegs(reads: list[Read]) -> list[Any]:
    return [np.frombuffer(each.file.data, np.uint8) for each in reads]


def _images(graph: dali.Graph, inputs: dali.Inputs) -> torch.Tensor:
    count = len(inputs["jpeg"]) * SIDE * SIDE * 3
    return graph.start(inputs)()["images"].flat(count, torch.uint8, None).view(-1, SIDE, SIDE, 3)


def main() -> None:
    args = session.parser("benchmarks.stage", __doc__, ["crop"]).parse_args()
    with session.start(args) as run:
        torch.manual_seed(0)
        torch.set_num_threads(1)
        reads = []
        for path in run.photos.files[: 4 if run.quick else 64]:
            with Image.open(path) as image:
                box = RandomResizedCrop.get_params(image, [0.08, 1], [3 / 4, 4 / 3])
                file = File(path.read_bytes(), image.height, image.width, Name(path.name))
            reads.append(
                Read(file, box, [Resize((SIDE, SIDE), "bilinear", False, (0, 0, SIDE, SIDE))])
            )
        graphs = {"hand-written": by_hand(reads), "headrace": ours(reads)}
        rates: dict[str, list[float]] = {name: [] for name in graphs}
        for _ in range(1 + 5 * run.rounds):
            for name, graph in graphs.items():
                began = time.perf_counter()
                graph()
                rates[name].append(len(reads) / (time.perf_counter() - began))
        medians = {name: statistics.median(each[1:]) for name, each in rates.items()}
        rows = [
            [name, f"{rate:,.0f}", f"{rate / medians['hand-written']:.2f}"]
            for name, rate in medians.items()
        ]
        print(f"{run.hardware}\n\n{table(['Graph', 'Images/s', 'Ratio'], rows)}")
        run.save("stage.json", medians)


if __name__ == "__main__":
    main()
