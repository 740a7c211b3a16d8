"""Finds the bytes that a batch's tensors need, so that they keep their strides and aliasing."""

from collections.abc import Iterator

import torch

# A span is a range of memory to send, as its address and length.
Span = tuple[int, int]
# A view describes a tensor by the number of its span, and its dtype, storage offset, shape and
# strides. If the strides are None, the tensor is contiguous and fills the span.
View = tuple[int, torch.dtype, int, tuple[int, ...], tuple[int, ...] | None]

# Sending this many unused bytes is cheaper than cutting them out.
_SLACK_BYTES = 256 * 1024
# A span starts at a multiple of this, so that a view of any dtype has a whole storage offset.
_WIDEST_ELEMENT = 16


def lay_out(tensors: list[torch.Tensor]) -> tuple[list[Span], list[View]]:
    """Return the spans to send, and a view for each tensor.

    This may replace some of `tensors` with copies. The spans are valid while that list is alive.
    """
    sharing: dict[torch.UntypedStorage, list[int]] = {}
    for number, tensor in enumerate(tensors):
        sharing.setdefault(tensor.untyped_storage(), []).append(number)

    spans: list[Span] = []
    views: dict[int, View] = {}

    def send(members: list[int], start: int, end: int) -> None:
        for number in members:
            tensor = tensors[number]
            offset = max(0, int(tensor.storage_offset()) - start // tensor.element_size())
            views[number] = len(spans), tensor.dtype, offset, tuple(tensor.shape), tensor.stride()
        spans.append((tensors[members[0]].untyped_storage().data_ptr() + start, end - start))

    for storage, members in sharing.items():
        tensor = tensors[members[0]]
        if len(members) == 1 and tensor.nbytes == storage.nbytes() and _is_in_order(tensor):
            views[members[0]] = len(spans), tensor.dtype, 0, tuple(tensor.shape), None
            spans.append((tensor.data_ptr(), tensor.nbytes))
            continue
        if not _is_wasteful(storage.nbytes(), members, tensors):
            send(members, 0, storage.nbytes())
            continue
        # These may be rows of a whole dataset, which must not be sent with every batch.
        for cluster, start, end in _clusters(members, tensors):
            if not _is_wasteful(end - start, cluster, tensors):
                send(cluster, start, end)
                continue
            for number in cluster:
                tensors[number] = tensors[number].detach().clone()
                send([number], 0, tensors[number].nbytes)
    return spans, [views[number] for number in range(len(tensors))]


def _is_in_order(tensor: torch.Tensor) -> bool:
    # `is_contiguous` lets an axis of one element have any stride.
    return tensor.is_contiguous() and min(tensor.shape, default=2) > 1


def _is_wasteful(nbytes: int, members: list[int], tensors: list[torch.Tensor]) -> bool:
    """Whether `nbytes` is far more than the tensors numbered in `members` need."""
    return nbytes > _SLACK_BYTES and (
        nbytes - _SLACK_BYTES > 4 * sum(tensors[number].nbytes for number in members)
    )


def _clusters(
    members: list[int], tensors: list[torch.Tensor]
) -> Iterator[tuple[list[int], int, int]]:
    """Groups of views that overlap, with the range of bytes that each group covers."""
    cluster: list[int] = []
    start = end = 0
    for first, last, number in sorted((*_extent(tensors[n]), n) for n in members):
        if cluster and first >= end:
            yield cluster, start, end
            cluster = []
        if not cluster:
            start = first - first % _WIDEST_ELEMENT
        cluster.append(number)
        end = max(end, last)
    yield cluster, start, end


def _extent(tensor: torch.Tensor) -> tuple[int, int]:
    """The range of its storage's bytes that a tensor touches."""
    if not tensor.numel():
        return 0, 0
    first = int(tensor.storage_offset())
    reach = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return first * tensor.element_size(), (first + reach + 1) * tensor.element_size()
