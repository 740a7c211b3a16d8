"""Joins documents, and cuts them into sequences of one length."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from headrace._core.errors import FailedSample
from headrace.collate._numbers import Tokens, as_tokens
from headrace.collate._pack import IGNORE_INDEX, check_unpadded
from headrace.samplers._checks import integer

from ._source import Input, as_stream
from ._state import COUNT, Form, Place
from ._stream import Reader, Reading, Split, Stream, ended_early, read_again

Example = dict[str, torch.Tensor]


def pack(
    stream: Input[object],
    length: int,
    *,
    field: str = "input_ids",
    eos: int | None = None,
    drop_last: bool = False,
) -> Stream[Example]:
    """Sequences of `length` tokens. A document that does not fit goes on in the next sequence.

    Each is a dict of int64 tensors: "input_ids"; "position_ids", which count from 0 in each piece
    of a document; and "labels", which are -100 at the start of each piece.

    Args:
        stream: a dataset or list of documents: lists, arrays or tensors of token ids, or dicts.
        length: the tokens in a sequence.
        field: the key of a dict's token ids. Its "labels", if any, are packed beside them,
            and its other keys are left out.
        eos: a token to put after each document.
        drop_last: leave out the last sequence if it is short.
    """
    eos = None if eos is None else integer("eos", eos, 0)
    return _Pack(as_stream(stream), integer("length", length, 1), field, eos, bool(drop_last))


class _Pack(Stream[Example]):
    """Its place is the source's before the latest document, that document's tokens used, and the
    failed documents that it has passed on since."""

    def __init__(
        self, source: Stream[object], length: int, field: str, eos: int | None, drop_last: bool
    ) -> None:
        description = f"pack({source}, {length}, eos={eos}, drop_last={drop_last})"
        super().__init__(description)
        self._sources = [source]
        self._source, self._length, self._field = source, length, field
        self._eos = None if eos is None else np.array([eos])
        self._drop_last = drop_last
        self._ramp = np.arange(length, dtype=np.int64)

    def _form(self, is_old: bool) -> Form:
        return self._source._form(is_old), COUNT, *([] if is_old else [COUNT])

    def _with_split(self, split: Split) -> Stream[Example]:
        eos = None if self._eos is None else int(self._eos[0])
        return _Pack(
            self._source._with_split(split), self._length, self._field, eos, self._drop_last
        )

    def _read(self, reading: Reading, place: Place) -> Reader[Example]:
        source, size = self._source._read(read_again(reading), place[0]), len(place)
        place = previous = (*place, 0)[:3]

        def items() -> Iterator[Any]:
            nonlocal place, previous
            used, room, failures = place[1], self._length, 0
            pieces: list[Tokens] = []
            labelled: list[tuple[int, Tokens]] = []  # labels of pieces, each with its start
            for document in source.items:
                if type(document) is FailedSample:
                    if (failures := failures + 1) > place[2]:
                        place, previous = (*place[:2], failures), place
                        yield document
                    used = 0
                    continue
                tokens, labels = self._unwrap(document)
                while used < len(tokens):
                    pieces.append(piece := tokens[used : used + room])
                    if labels is not None:
                        labelled.append((self._length - room, labels[used : used + room]))
                    used, room = used + len(piece), room - len(piece)
                    if not room:
                        place, previous, failures = (source.place(True), used, 0), place, 0
                        yield self._sequence(pieces, labelled)
                        pieces, labelled, room = [], [], self._length
                used = 0
            if used:
                raise ended_early(self._source)
            place, previous = (source.place(False), 0, 0), place
            if pieces and not self._drop_last:
                yield self._sequence(pieces, labelled)

        return Reader(items(), lambda again: (previous if again else place)[:size])

    def _sequence(self, pieces: list[Tokens], labelled: list[tuple[int, Tokens]]) -> Example:
        ids = _join(pieces)
        labels, positions = ids.copy(), self._ramp[: len(ids)].copy()
        for start, own in labelled:
            labels[start : start + len(own)] = own
        start = 0
        for size in map(len, pieces):
            labels[start] = IGNORE_INDEX
            if start:
                positions[start : start + size] = self._ramp[:size]
            start += size
        return {
            "input_ids": torch.from_numpy(ids),
            "labels": torch.from_numpy(labels),
            "position_ids": torch.from_numpy(positions),
        }

    def _unwrap(self, document: object) -> tuple[Tokens, Tokens | None]:
        """A document's tokens and its labels, each with `eos`."""
        if not isinstance(document, (dict, Mapping)):
            return self._row(document), None
        if self._field not in document:
            raise ValueError(
                f"cannot pack a document with keys {list(document)} and no {self._field!r}: "
                "tokenize it first, or name its token ids with field="
            )
        if "attention_mask" in document:
            check_unpadded(document["attention_mask"])
        tokens = self._row(document[self._field])
        if "labels" not in document:
            return tokens, None
        if len(labels := self._row(document["labels"])) != len(tokens):
            counts = len(document["labels"]), len(document[self._field])
            raise ValueError("a document has {} labels for {} tokens".format(*counts))
        return tokens, labels

    def _row(self, row: object) -> Tokens:
        try:
            tokens = as_tokens(row)
        except ValueError as error:
            raise ValueError(f"cannot pack a document: {error}") from None
        return tokens if self._eos is None else _join([tokens, self._eos])


def _join(rows: list[Tokens]) -> Tokens:
    return np.concatenate(rows, dtype=np.int64, casting="unsafe")  # an empty row may be of floats
