"""A torchvision transform that takes encoded images, and can leave its work to a loader."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import torch
from torchvision.transforms.functional import pil_to_tensor

from headrace import _scope
from headrace._decode import dali, files
from headrace._decode.batches import Renderer
from headrace._decode.draws import Draws
from headrace._decode.image_plan import ImagePlan
from headrace._decode.inputs import check_inputs
from headrace._decode.jpegs import Jpegs, or_raise
from headrace._decode.placeholder import Placeholder
from headrace._decode.spares import Spares
from headrace._decode.steps import Step, compile_steps
from headrace._options import Device, available_device, check_choice, check_count

JOINT = (
    "joint (image, target) transforms are not supported: a decoder's transform takes one image, "
    "and cannot move boxes or masks with it"
)


class ImageDecoder:
    """Decodes an image to RGB and runs a torchvision transform on it.

    Call it like the transform, on bytes, a path or an unread `Image.open()`. In a loader whose
    `decode` is on, the call only draws the augmentations, and the loader does the work by batch.

    Args:
        transform: Any transform of one image. Without one, images are uint8 tensors.
        field: Which position or key of a sample holds the image, when this is a loader's `decode`.
        device: Where the images are made. By default, the loader's `device` or else the CPU.
        backend: `"auto"`, `"dali"` or `"pillow"`.
        threads: DALI's threads, in each process that runs it.
        max_pixels: Larger images are refused from their header. The default is Pillow's limit.
        strict: Refuse a transform that has a step which would run in the workers.
    """

    def __init__(
        self,
        transform: Callable[[Any], Any] | None = None,
        *,
        field: int | str = 0,
        device: Device | None = None,
        backend: Literal["auto", "dali", "pillow"] = "auto",
        threads: int | None = None,
        max_pixels: int = 178_956_970,
        strict: bool = False,
    ) -> None:
        check_choice("backend", backend, ("auto", "dali", "pillow"))
        check_count("max_pixels", max_pixels, least=1)
        if threads is not None:
            check_count("threads", threads, least=1)
        if transform is not None:
            _check_takes_one_image(transform)
        self._transform, self._strict = transform, strict
        steps = self._steps()
        if backend == "dali":
            dali.library()
        uses_dali = backend == "dali" or (backend == "auto" and dali.is_installed_or_warn())
        self._field = field
        self._device = None if device is None else available_device(device)
        self._plan = ImagePlan(steps, uses_dali, backend == "dali", threads, max_pixels)
        gpu = dali.gpu_or_none(self._device)
        self._graphs = Spares(partial(Jpegs, gpu, threads, gpu is not None or backend == "dali"))
        self._cpu_graphs = Spares(partial(Jpegs, None, 1, False))

    def __call__(self, image: Any, *target: Any) -> Any:
        if target:
            raise TypeError(JOINT)
        scope = _scope.current.get()
        if scope is not None and scope.draft.decoding is not None:
            return self._plan_for(scope.draft).in_loader(scope, image)
        rgb = files.load_rgb(*files.open_image(image, "the image", self._plan.max_pixels))
        return (pil_to_tensor if self._transform is None else self._transform)(rgb)

    def run(self, **inputs: Sequence[Any]) -> torch.Tensor:
        """Decode and transform `images=[...]` now, as one batch."""
        check_inputs(inputs, ["images"])
        plan, draws = self._current_plan(), Draws(None)
        with self._cpu_graphs.one() as on_cpu:
            values = [
                plan.apply(plan.open(image, f"image {number}"), draws, on_cpu.one)
                for number, image in enumerate(inputs["images"])
            ]
        if not all(isinstance(value, Placeholder | torch.Tensor) for value in values):
            raise TypeError("run() needs a transform that returns one image or one tensor")
        images = [v if isinstance(v, Placeholder) else Placeholder(v) for v in values]
        with self._graphs.one() as graph:
            decoded = [or_raise(image) for image in graph.start(images)()]
        batch = Renderer(dali.gpu_or_none(self._device)).stack(decoded)
        return dali.settled(batch if self._device is None else batch.to(self._device))

    def explain(self) -> str:
        """Where each step runs."""
        return "\n".join(self._current_plan().describe(self._device))

    def __repr__(self) -> str:
        return f"ImageDecoder({', '.join(step.name for step in self._steps())})"

    def _plan_for(self, draft: _scope.Draft) -> ImagePlan:
        if self not in draft.plans:
            draft.plans[self] = self._current_plan()
        plan: ImagePlan = draft.plans[self]
        return plan

    def _current_plan(self) -> ImagePlan:
        """The user may edit a `Compose` in place, as for progressive resizing."""
        return replace(self._plan, steps=self._steps())

    def _steps(self) -> tuple[Step, ...]:
        steps = () if self._transform is None else tuple(compile_steps(self._transform))
        if self._strict and (unknown := [step.name for step in steps if not step.is_known]):
            raise ValueError(
                f"strict=True, but {', '.join(unknown)} would run in the workers, and the decoding "
                "with it. Remove the step, or pass strict=False."
            )
        return steps


def _check_takes_one_image(transform: Any) -> None:
    if not callable(transform):
        raise TypeError(f"transform must be callable, not {transform!r}")
    try:
        function = transform.forward if isinstance(transform, torch.nn.Module) else transform
        inspect.signature(function).bind(None)
    except TypeError:
        raise TypeError(f"{transform!r} does not take one image: {JOINT}") from None
    except ValueError:
        pass  # a built-in with no signature to check
