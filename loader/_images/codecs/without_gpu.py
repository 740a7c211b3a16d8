"""Keeps a worker's DALI pipelines away from the GPU.

Even for a CPU pipeline, DALI loads all of nvImageCodec's extensions, and nvJPEG's asks the driver
for a hardware decoder. A worker that was forked after CUDA started must not call the driver, and
any other would start CUDA on GPU 0. To hide the GPUs would hide them from the dataset too.
"""

import os
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from torch.utils.data import get_worker_info

_VARIABLE = "NVIMGCODEC_EXTENSIONS_PATH"
_FOR_GPUS = "libnvjpeg", "libnvtiff"
# Only workers take it, so none is forked while it is held.
_lock = threading.Lock()


@contextmanager
def only_cpu_codecs() -> Iterator[None]:
    """Surround the build of a pipeline that has no device."""
    # In the trainer's process, another thread may be building a pipeline for a GPU.
    if get_worker_info() is None:
        yield
        return
    with _lock, tempfile.TemporaryDirectory(prefix="headrace-codecs-") as folder:
        given = os.environ.get(_VARIABLE)
        extensions = {path.name: path for each in _folders(given) for path in each.glob("*.so*")}
        for name, path in extensions.items():
            if not name.startswith(_FOR_GPUS):
                Path(folder, name).symlink_to(path.resolve())
        if extensions:  # Otherwise they are where only nvImageCodec can find them.
            os.environ[_VARIABLE] = folder
        try:
            yield
        finally:
            os.environ.pop(_VARIABLE, None)
            if given is not None:
                os.environ[_VARIABLE] = given


def _folders(given: str | None) -> list[Path]:
    """Conda names the extensions' folder in the variable. A wheel has them in its package."""
    if given:
        return [Path(each) for each in given.split(":") if each]
    spec = find_spec("nvidia.nvimgcodec")
    return [Path(each, "extensions") for each in (spec and spec.submodule_search_locations) or ()]
