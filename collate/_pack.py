"""Joins a batch into one row, without padding."""

from collections.abc import Callable, Container, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from headrace.samplers._checks import MAX_SIZE, integer

from . import _memory, _records
from ._numbers import Tokens, as_tokens
from ._records import Field, Values
from ._rows import is_sequence, join_rows

IGNORE_INDEX = -100  # the label that torch's and transformers' losses leave out


def pack(*, ignore_index: int = IGNORE_INDEX) -> Callable[[Values], dict[str, Any]]:
    """A picklable `collate_fn` that joins the samples' tokens into one row.

    A sample is a row of token ids, or a dict that has one under "input_ids". The batch has the keys
    that transformers' models take: "input_ids", "labels" and "position_ids" of shape (1, tokens),
    and "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q" and "max_length_k" for flash attention.

    Args:
        ignore_index: the label of each document's first token, which the document before it must
            not learn to predict.
    """
    return partial(_pack, ignore_index=integer("ignore_index", ignore_index, -MAX_SIZE))


def check_unpadded(attention_mask: Container[object]) -> None:
    if 0 in attention_mask:
        raise ValueError("an attention_mask has zeros, so a sample is padded: tokenize without")


def _pack(samples: Values, ignore_index: int) -> dict[str, Any]:
    if len(samples) == 0:
        raise ValueError("cannot pack a batch of no samples")
    is_dict = isinstance(samples[0], Mapping)
    columns = _records.split(samples, "sample") if is_dict else {"input_ids": samples}
    if "input_ids" not in columns:
        raise ValueError(f"pack needs the key 'input_ids', but the samples have {list(columns)}")
    tokens = _token_rows(columns.pop("input_ids"), "input_ids")
    lengths = [len(row) for row in tokens]
    for mask in columns.pop("attention_mask", ()):  # with one, transformers ignores boundaries
        check_unpadded(mask)

    batch: dict[Any, Any] = {"input_ids": _join(tokens)}
    fields: dict[Field, Values] = {"labels": tokens}
    for key, column in (fields | columns).items():
        if key in ("labels", "position_ids"):
            batch[key] = _join(_one_for_each_token(_token_rows(column, key), key, lengths))
        elif is_sequence(column):
            batch[key] = _join_any(_one_for_each_token(column, key, lengths), key)
        else:
            batch[key] = _records.stack(column, f"sample[{key!r}] is not packed")

    bounds = np.cumsum([0, *lengths])
    if "position_ids" in batch:  # a sample may hold several documents
        bounds = np.append(bounds, np.flatnonzero(batch["position_ids"].numpy() == 0))
    else:
        batch["position_ids"] = _join([np.arange(length) for length in lengths])
    bounds = np.unique(bounds)
    batch["labels"].numpy()[0, bounds[:-1]] = ignore_index
    batch["cu_seq_lens_q"] = batch["cu_seq_lens_k"] = torch.from_numpy(bounds.astype(np.int32))
    batch["max_length_q"] = batch["max_length_k"] = int(np.diff(bounds).max(initial=0))
    return batch


def _token_rows(column: Sequence[object], key: Field) -> list[Tokens]:
    try:
        return [as_tokens(row) for row in column]
    except ValueError as error:
        raise ValueError(f"cannot pack a sample's {key}: {error}") from None


def _one_for_each_token(rows: Values, key: Field, lengths: list[int]) -> Values:
    for row, length in zip(rows, lengths, strict=True):
        if len(row) != length:
            raise ValueError(
                f"cannot pack sample[{key!r}]: it has length {len(row)} beside {length} tokens"
            )
    return rows


def _join(rows: Sequence[Tokens]) -> torch.Tensor:
    out = _memory.empty((1, sum(map(len, rows))), torch.int64)
    np.concatenate(rows, out=out.numpy()[0], casting="unsafe")  # an empty row may be of floats
    return out


def _join_any(rows: Values, key: Field) -> torch.Tensor:
    """Join rows of any dtype and shape, with the conversions and checks of `pad`."""
    try:
        return join_rows(rows)
    except ValueError as error:
        raise ValueError(f"cannot pack sample[{key!r}]: {error}") from None
