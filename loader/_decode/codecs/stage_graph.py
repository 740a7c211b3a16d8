"""The stage's one DALI graph: it decodes, crops and resizes a batch of JPEGs as Pillow would."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace._decode.codecs import dali
from headrace._decode.codecs.files import blank_jpeg

# For each filter that the graph has: DALI's name for it, and its radius in pixels.
FILTERS = {"bilinear": ("LINEAR", 1), "bicubic": ("CUBIC", 2), "lanczos": ("LANCZOS3", 3)}
# Past this ratio the filter, and the margin that it needs, grow too wide for a GPU.
STEEPEST = 64

Numbers = NDArray[np.int32]


class Geometry(NamedTuple):
    """What the graph does to N images: R times a crop and a resize, and then one more crop."""

    windows: Numbers  # (N, R + 1, 4): top, left, height, width
    sizes: Numbers  # (N, R, 2)
    filters: Numbers  # (N, R): positions in `FILTERS`
    height_first: Numbers  # (N, R)

    def rows(self, rows: slice) -> "Geometry":
        return Geometry(*(part[rows] for part in self))


class Layout(NamedTuple):
    """What tells one build of the graph from another."""

    resizes: int
    shares_files: bool
    hw_decoder_load: float

    def define(self, gpu: bool) -> dict[str, Any]:
        """The graph. On the CPU it is the same, apart from the decoder's device."""
        fn, types = dali.library().fn, dali.library().types

        def given(name: str) -> Any:
            return fn.external_source(name=name)

        # Older releases of nvJPEG cannot decode a region with libjpeg's upsampling.
        images = fn.decoders.image(
            fn.external_source(name="jpeg", no_copy=True),
            device="mixed" if gpu else "cpu",
            adjust_orientation=False,  # as Pillow
            jpeg_fancy_upsampling=True,  # as libjpeg
            affine=False,  # The workers need those cores too.
            hw_decoder_load=self.hw_decoder_load,
            # Without these, a larger image makes the decoder reallocate in mid-run.
            preallocate_width_hint=5980,
            preallocate_height_hint=6430,
            device_memory_padding=64 * 2**20,
            host_memory_padding=32 * 2**20,
        )
        if self.shares_files:
            images = fn.permute_batch(images, indices=given("file"))

        def sliced(name: str, fill: int) -> Any:
            start, shape = given(f"{name} start"), given(f"{name} shape")
            padding = {"out_of_bounds_policy": "pad", "fill_values": fill}
            return fn.slice(images, start=start, shape=shape, axis_names="HWC", **padding)

        # At an edge DALI repeats the last pixel, where Pillow leaves the missing ones out. So the
        # image gets a fourth channel of ones and a margin of zeros. After a resize that channel
        # holds the share of the filter that lay on the image, and we divide by it.
        for resize in range(self.resizes):
            images = sliced(f"window {resize}", fill=1)
            # NumPy has no type for the enum, and the operator takes no other.
            kind = fn.reinterpret(given(f"filter {resize}"), dtype=types.DALIDataType.INTERP_TYPE)
            for name in f"pass {resize}.0", f"pass {resize}.1":
                images = fn.resize(
                    sliced(name, fill=0),
                    size=given(f"{name} size"),
                    roi_start=given(f"{name} from"),
                    roi_end=given(f"{name} to"),
                    interp_type=kind,
                    dtype=types.FLOAT,
                )
                # Pillow rounds to bytes after each pass too.
                images = fn.cast(images / images[:, :, 3:], dtype=types.UINT8)
        return {"images": sliced(f"window {self.resizes}", fill=0)}

    def inputs(
        self, files: Sequence[NDArray[np.uint8]], file_of: Numbers, geometry: Geometry
    ) -> dali.Inputs:
        """`file_of` says which of `files` each image comes from, in the order of first use."""
        inputs: dict[str, Any] = {"jpeg": files}
        if self.shares_files:
            # Every input needs an entry for each image, so the spare places get a tiny file.
            inputs["jpeg"] = [
                *files,
                *[np.frombuffer(blank_jpeg(16), np.uint8)] * (len(file_of) - len(files)),
            ]
            inputs["file"] = file_of

        def slice_of(name: str, start: Numbers, shape: Numbers, channels: int) -> None:
            inputs[f"{name} start"] = np.pad(start, [(0, 0), (0, 1)])
            inputs[f"{name} shape"] = np.pad(shape, [(0, 0), (0, 1)], constant_values=channels)

        types = dali.library().types
        kinds = np.array([getattr(types, f"INTERP_{name}").value for name, _ in FILTERS.values()])
        radii = np.array([radius for _, radius in FILTERS.values()])
        for resize in range(self.resizes):
            window, new = geometry.windows[:, resize], geometry.sizes[:, resize]
            old, chosen = window[:, 2:], geometry.filters[:, resize]
            slice_of(f"window {resize}", window[:, :2], old, channels=4)
            inputs[f"filter {resize}"] = kinds[chosen].astype(np.int32)
            goes_first = geometry.height_first[:, resize, None] == [1, 0]
            between = np.where(goes_first, new, old)
            for number, (before, after) in enumerate([(old, between), (between, new)]):
                name = f"pass {resize}.{number}"
                reach = np.ceil(radii[chosen, None] * np.maximum(1, before / after)) + 1
                margin = np.where(before == after, 0, reach).astype(np.int32)
                slice_of(name, -margin, before + 2 * margin, channels=4)
                for key, value in ("size", after), ("from", margin), ("to", margin + before):
                    inputs[f"{name} {key}"] = value.astype(np.float32)
        last = geometry.windows[:, -1]
        slice_of(f"window {self.resizes}", last[:, :2], last[:, 2:], channels=3)
        return inputs
