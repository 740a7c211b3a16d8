"""Transforms the image in one field of a sample, and moves its boxes and masks with it."""

from collections.abc import Callable, Mapping
from typing import Any

from torchvision import tv_tensors
from torchvision.transforms import v2

from headrace._decode import recording
from headrace._decode.codecs import files
from headrace._decode.transforms.compile import compile_steps
from headrace._decode.transforms.run import Run, as_tensor
from headrace.collate._walk import replace, replace_field


def transform_field(
    sample: Any,
    field: int | str,
    decode: Callable[[Any], Any],
    open_image: Callable[[Any], Any],
    transform: Callable[..., Any] | None,
) -> Any:
    """`decode` is `open_image` and then `transform`, for an image that nothing has to follow."""
    if not isinstance(sample, Mapping | list | tuple) or files.is_record(sample):
        return decode(sample)
    if isinstance(field, str) and field in getattr(sample, "_fields", ()):
        field = sample._fields.index(field)  # type: ignore[union-attr]
    try:
        value = sample[field]  # type: ignore[index]
    except (LookupError, TypeError):
        fields = list(sample) if isinstance(sample, Mapping) else list(range(len(sample)))
        raise LookupError(
            f"the sample has no field {field!r}, but {fields}: "
            "name the image's with decode=ImageDecoder(transform, field=...)"
        ) from None
    targets = _targets(sample)
    if not (targets and any(step.may_move for step in compile_steps(transform))):
        return replace_field(sample, field, decode(value))

    current = recording.current()
    assert current is not None
    sample = replace_field(sample, field, open_image(value))
    for step in compile_steps(transform):
        if isinstance(step.transform, v2.Transform):
            sample = Run(current).call(step.transform, (sample,))
        elif step.may_move:
            raise TypeError(
                f"{step.name} takes only the image, so the sample's {' and '.join(targets)} would "
                "be left behind. Use the steps of torchvision.transforms.v2, which move them too."
            )
        else:
            sample = replace_field(
                sample, field, Run(current).call(step.transform, (sample[field],))
            )
    return replace_field(sample, field, as_tensor(sample[field]))


def _targets(sample: Any) -> list[str]:
    """The kinds of things in a sample that have a place on its image."""
    kinds: dict[str, Any] = {}

    def note(value: tv_tensors.TVTensor) -> Any:
        if not isinstance(value, tv_tensors.Image | tv_tensors.Video):
            kinds[type(value).__name__] = None
        return value

    replace(sample, tv_tensors.TVTensor, note)
    return list(kinds)
