"""What `shuffle`, `mix` and `pack` yield, and the arguments that they refuse."""

from collections import Counter
from itertools import chain, groupby, islice

import numpy as np
import pytest
import torch
from document_streams import OwnIterator, Stateful, Stateless, documents, plain, tokens

from headrace import collate
from headrace.streams import mix, pack, shuffle


@pytest.mark.parametrize("count", [0, 1, 9, 10, 11, 25])
def test_shuffle_reorders_each_window(count):
    order = list(shuffle(Stateless(range(count)), 10, seed=1))
    assert [n for start in (0, 10, 20) for n in sorted(order[start : start + 10])] == [
        *range(count)
    ]
    windows = [[*each] for _, each in groupby(shuffle(range(count), 10, seed=1), lambda n: n // 10)]
    assert sorted(windows, key=min) == [order[start : start + 10] for start in range(0, count, 10)]


def test_the_windows_of_a_list_come_in_another_order_in_each_epoch():
    stream, firsts = shuffle(range(95), 10), set()
    for epoch in range(60):
        stream.set_epoch(epoch)
        assert sorted(stream) == list(range(95))
        firsts.add(next(iter(stream)) // 10)
    assert firsts == set(range(10))


def test_shuffle_depends_on_seed_and_epoch_alone():
    def order(seed, epoch):
        stream = shuffle(range(100), 50, seed=seed)
        stream.set_epoch(epoch)
        assert list(stream) == list(stream)
        return tuple(stream)

    assert len({order(seed, epoch) for seed in range(3) for epoch in range(3)}) == 9
    assert [n % 50 for n in order(0, 0)[:50]] != [n % 50 for n in order(0, 0)[50:]]


def test_a_shuffled_map_style_dataset_is_read_one_sample_at_a_time():
    class Huge(torch.utils.data.Dataset):
        reads = 0

        def __len__(self):
            return 10**12

        def __getitem__(self, index):
            self.reads += 1
            return index

    assert max(islice(shuffle(dataset := Huge(), 10**12), 50)) > 10**11
    assert dataset.reads == 50


def test_a_mix_has_its_proportions_in_any_stretch():
    weights = np.array([0.6, 0, 0.39, 0.01])
    stream = mix([[number] * 7 for number in range(4)], 5 * weights, on_end="cycle")
    so_far = np.cumsum(np.fromiter(stream, int, 5000)[:, None] == np.arange(4), axis=0)
    assert np.abs(so_far[300:] - so_far[:-300] - 300 * weights).max() <= 3
    assert so_far[-1, 1] == 0


def test_what_a_mix_does_when_a_source_runs_out():
    def counts(on_end):
        stream = mix([["a"] * 10, ["b"] * 100, ["never"]], [1, 1, 0], on_end=on_end)
        return Counter(islice(stream, 1000))

    assert counts("drop") == {"a": 10, "b": 100}
    assert counts("stop") == {"a": 10, "b": pytest.approx(10, abs=2)}
    assert counts("restart") == {"a": pytest.approx(100, abs=3), "b": 100}
    assert counts("cycle") == pytest.approx({"a": 500, "b": 500}, abs=3)


def test_a_source_that_starts_again_has_a_new_order_in_every_epoch():
    stream, passes = mix([shuffle(OwnIterator(range(20)), 20)], [1], on_end="cycle"), []
    for epoch in range(3):
        stream.set_epoch(epoch)
        passes += np.fromiter(stream, int, 60).reshape(3, 20).tolist()
    assert all(sorted(order) == list(range(20)) for order in passes)
    assert len(set(map(tuple, passes))) == 9


@pytest.mark.parametrize("on_end", ["stop", "restart", "cycle"])
def test_an_empty_source_is_refused_unless_sources_may_run_out(on_end):
    with pytest.raises(RuntimeError, match="source 0 of a mix, <0 samples>, yields nothing"):
        list(mix([[], [1, 2, 3]], [9, 1], on_end=on_end))
    assert list(mix([[], [1, 2, 3]], [9, 1])) == [1, 2, 3]


def test_pack_marks_each_piece_of_a_document():
    stream = pack([[1, 2], [], {"input_ids": [3, 4, 5], "labels": [-100, -100, 5]}], 5, eos=9)
    assert [plain(sequence) for sequence in stream] == [
        {
            "input_ids": [1, 2, 9, 9, 3],
            "labels": [-100, 2, 9, -100, -100],
            "position_ids": [0, 1, 2, 0, 0],
        },
        {"input_ids": [4, 5, 9], "labels": [-100, 5, 9], "position_ids": [0, 1, 2]},
    ]


@pytest.mark.parametrize("length", [1, 5, 12, 1000])
@pytest.mark.parametrize("convert", [list, torch.tensor, lambda row: np.array(row, np.uint16)])
def test_pack_keeps_every_token_unless_told_to_drop_the_last(length, convert):
    rows = documents(0, 30)
    expected = list(chain(*rows))
    source = [{"ids": convert(row), "text": "left out"} for row in rows]
    sequences = list(pack(source, length, field="ids"))
    assert tokens(sequences) == expected
    assert all(len(sequence["labels"]) == length for sequence in sequences[:-1])
    assert {row.dtype for sequence in sequences for row in sequence.values()} == {torch.int64}
    whole = len(expected) // length * length
    assert tokens(pack(source, length, field="ids", drop_last=True)) == expected[:whole]


def test_packed_sequences_collate_as_their_documents_do():
    rows = [[1, 2, 3], [4], [5, 6], [7, 8], [9]]
    ours, theirs = collate.pack()(list(pack(rows, 4))), collate.pack()(rows)
    assert plain(ours) == plain(theirs)


def test_a_sources_error_is_raised_and_its_window_is_not_passed_over():
    class Failing(Stateful):
        def read(self, position):
            if position == 7:
                raise OSError("disk")
            return position

    stream, seen = shuffle(Failing(range(20)), 5), []
    with pytest.raises(OSError, match="disk"):
        seen.extend(stream)
    mended = shuffle(Stateful(range(20)), 5)
    mended.load_state_dict(stream.state_dict())
    assert sorted([*seen, *mended]) == list(range(20))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: shuffle(iter([1]), 5), "read again for every epoch, not <list_iter"),
        (lambda: shuffle({"train": [1]}, 5), "must be a dataset or a list"),
        (lambda: shuffle("data.txt", 5), "not 'data.txt'"),
        (lambda: shuffle([1], 0), "size must be .* not 0"),
        (lambda: shuffle([1], 5, seed=-1), "seed must be .* not -1"),
        (lambda: shuffle([1], 5).set_epoch(1.5), "epoch must be .* not 1.5"),
        (lambda: mix(Stateless([1]), [1]), "must be a list of datasets"),
        (lambda: mix([[1], [2]], [1]), "one number for each stream, so 2"),
        (lambda: mix([[1], [2]], [1, -2]), r"weights\[1\] is -2"),
        (lambda: mix([], []), "at least one weight"),
        (lambda: mix([[1]], [1], on_end="wrap"), "not 'wrap'"),
        (lambda: mix([one := Stateful([1]), shuffle(one, 2)], [1, 1]), "in the mix twice"),
        (lambda: pack([[1]], 2.5), "length must be .* not 2.5"),
        (lambda: pack([[1]], 2, eos="</s>"), "eos must be .* not '</s>'"),
        (lambda: list(pack([{"text": "a"}], 2)), r"keys \['text'\] and no 'input_ids'"),
        (lambda: list(pack([[0.5]], 2)), "not a row of integers"),
        (lambda: list(pack([{"input_ids": [1, 2], "labels": [1]}], 2)), "1 labels for 2 tokens"),
        (lambda: list(pack([{"input_ids": [1], "attention_mask": [0]}], 2)), "is padded"),
    ],
)
def test_bad_input(make, message):
    with pytest.raises(ValueError, match=message):
        make()
