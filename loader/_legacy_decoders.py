"""What the classes in a decoder's pickle from release 0.1.0 turn into."""

from typing import Any

from headrace import _graph_decoder, _image_decoder


class ImageDecoder:
    def __setstate__(self, state: dict[str, Any]) -> None:
        plan = state["_plan"]
        decoder: Any = self
        decoder.__class__ = _image_decoder.ImageDecoder
        decoder.__init__(
            state["_transform"],
            field=state["_field"],
            device=state["_device"],
            backend="dali" if plan.in_trainer else "auto" if plan.uses_dali else "pillow",
            threads=plan.threads,
            max_pixels=plan.max_pixels,
            strict=state["_strict"],
        )


class GraphDecoder:
    def __setstate__(self, state: dict[str, Any]) -> None:
        decoder: Any = self
        decoder.__class__ = _graph_decoder.GraphDecoder
        decoder.__init__(state["_define"], device=state["_device"])


class _Part:
    """Takes the place of any private class or function. The decoders make their parts anew."""

    def __init__(self, *arguments: object) -> None:
        pass


def __getattr__(name: str) -> type:
    if name.startswith("__"):
        raise AttributeError(name)
    return _Part
